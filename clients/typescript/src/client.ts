/** Any action, of any size: `call` hides chunks and pages. */

import { setTimeout as sleep } from "node:timers/promises";

import { create } from "@bufbuild/protobuf";

import { complete } from "./caller.js";
import { abortable, type Connection } from "./connection.js";
import { ExecdError, hasCode, ignore, refusal } from "./error.js";
import { freshId } from "./link.js";
import { type Action, type ActionName, build, errorOf, type ResultOf, resultOf } from "./messages.js";
import { join, nextPage } from "./pages.js";
import { refuseOptions } from "./route.js";
import * as v1 from "./schema/v1.js";
import { chunksOf, INLINE, isStream, MAX_PAYLOAD, type Part, type Source, splitOff } from "./upload.js";

export interface CallOptions {
  /** The action runs at most once under this id. Give one to an action that you may repeat. */
  id?: string;
  /** Stops the waiting, and rejects with the signal's reason. An action that was sent may still take effect. */
  signal?: AbortSignal;
  /** Paths may be all that commands see, such as `/tmp/log`. */
  cell?: boolean;
}

/** A method's options: those of any call, and the action's fields that are not its arguments. */
export type Options<Name extends ActionName, Given extends string = never> = CallOptions &
  Omit<Action<Name>, Given | "cursor" | "caller">;

export interface Answer<Result> {
  id: string;
  /** The id was seen before, and this is the answer that it was given then. */
  replayed: boolean;
  /** If not empty, it ran in a branch that lacks some of its workspace's changes, and this says why. */
  behind: string;
  result: Result;
}

export type Envelope = Partial<Pick<v1.Request, "workspace" | "branch" | "incarnation">>;

/** How many chunks or pages are in flight at once. */
const WINDOW = 8;
/** How often an upload is sent, if it goes with a host or a cell before its action can take it. */
const TRIES = 3;
/** The pause before asking again of a peer that was not ready. */
export const PAUSE_MS = 10;

/** Sends actions to a host, or to one of its workspaces or branches. */
export class Client {
  /** @internal */
  readonly connection: Connection;
  /** @internal */
  readonly envelope: Envelope;

  /** @internal */
  constructor(connection: Connection, envelope: Envelope = {}) {
    this.connection = connection;
    this.envelope = envelope;
  }

  /** Performs any action of the schema, and gives all of its result. Its paths must be relative. */
  async call<Name extends ActionName>(
    name: Name,
    action: Action<Name>,
    options?: CallOptions,
  ): Promise<ResultOf<Name>> {
    return (await this.reply(name, action, options)).result;
  }

  /** The same as `call`, but also gives the id, and tells whether the result was `replayed`. */
  async reply<Name extends ActionName>(
    name: Name,
    action: Action<Name>,
    { id, signal, cell, ...unknown }: CallOptions = {},
  ): Promise<Answer<ResultOf<Name>>> {
    refuseOptions(unknown);
    const [request, began] = [this.request(name, action, { id, cell }), performance.now()];
    const reply = await this.send(request, signal);
    const [result, asked, later] = [resultOf<Name>(reply), request.action, { signal, cell }];
    if (asked.case === "read" && reply.result.case === "read") {
      const pages = [];
      for await (const page of this.readOn(asked.value, reply.result.value, later)) pages.push(page);
      reply.result.value.data = Buffer.concat(pages);
    } else if (asked.case === "wait" && reply.result.case === "wait") {
      await this.#waitOn(asked.value, reply.result.value, began, later);
    } else {
      const pages: ResultOf<Name>[] = [];
      for (let next = nextPage({ ...asked.value }, result); next; next = nextPage(next, pages.at(-1) ?? {})) {
        pages.push(await this.once(name, next as Action<Name>, later));
      }
      if (pages.length) join(result, pages);
    }
    return { id: reply.id, replayed: reply.replayed, behind: reply.behind, result };
  }

  /** @internal `call`, for a method whose options hold fields of the action. */
  perform<Name extends ActionName>(
    name: Name,
    { id, signal, cell, ...fields }: CallOptions,
    given: Action<Name>,
  ): Promise<ResultOf<Name>> {
    return this.call(name, Object.assign(fields, given), { id, signal, cell });
  }

  /** @internal */
  request<Name extends ActionName>(name: Name, action: Action<Name>, { id, cell }: CallOptions): v1.Request {
    const init = { ...this.envelope, id: id || freshId(), cell, action: { case: name, value: action } };
    const request = build(v1.RequestSchema, init);
    // The id of a detached command or of a request for a grant is a handle, and must last.
    const isHandle =
      name === "requestGrant" || (request.action.case === "exec" && request.action.value.detach);
    request.ephemeral = !id && !isHandle;
    return request;
  }

  /** @internal One request, and its one reply. */
  async once<Name extends ActionName>(
    name: Name,
    action: Action<Name>,
    options: CallOptions = {},
  ): Promise<ResultOf<Name>> {
    return resultOf<Name>(await this.send(this.request(name, action, options), options.signal));
  }

  /** @internal Sends a request, after uploading what of it does not fit a frame. */
  async send(request: v1.Request, signal?: AbortSignal, part = splitOff(request)): Promise<v1.Reply> {
    complete(request, this.connection.way);
    if (!part) return this.connection.send(request, signal);
    for (let tries = isStream(part.source) ? 1 : TRIES; ;) {
      const [handle, isLast] = [freshId(), --tries === 0];
      try {
        await this.#upload(handle, part, signal).catch((error: unknown) => {
          // No chunk has an effect, whatever became of it.
          throw error instanceof ExecdError ? error.about(request.id, v1.Effect.NONE) : error;
        });
        const reply = await this.connection.send(request, signal);
        const error = errorOf(reply);
        if (isLast || error?.effect !== v1.Effect.NONE || !error.details.upload) return reply;
      } catch (error) {
        if (isLast || !hasCode(error, "not_found")) throw error;
      } finally {
        // An action that is replayed, refused or never sent does not use it up.
        this.once("upload", { handle, discard: true }).catch(ignore);
      }
    }
  }

  /** @internal Sends a `write` or a `patch` with its content. */
  async withContent<Name extends "write" | "patch">(
    name: Name,
    { id, signal, cell, ...fields }: CallOptions,
    source: Source,
  ): Promise<ResultOf<Name>> {
    const request = this.request(name, { ...fields, content: {} } as Action<Name>, { id, cell });
    const { content } = request.action.value as { content: v1.Content };
    const chunks = chunksOf(source);
    try {
      const first = (await abortable(chunks.next(), signal)).value ?? new Uint8Array();
      if (first.length <= INLINE) {
        content.source = { case: "data", value: first };
        return resultOf<Name>(await this.send(request, signal));
      }
      const whole = (async function* () {
        yield first;
        yield* chunks;
      })();
      const part = { source: isStream(source) ? whole : source, name: create(v1.UploadedSchema) };
      content.source = { case: "upload", value: part.name };
      return resultOf<Name>(await this.send(request, signal, part));
    } finally {
      chunks.return().catch(ignore);
    }
  }

  async #upload(handle: string, { source, name }: Part, signal?: AbortSignal): Promise<void> {
    let offset = 0;
    const send = (data: Uint8Array) => {
      offset += data.length;
      return this.once("upload", { handle, offset: offset - data.length, data }, { signal });
    };
    for await (const { hash } of pipelined(chunksOf(source), send, signal)) {
      if (!hash)
        throw refusal("unsupported", "the host is older than this client", "Upgrade and restart the host.");
      Object.assign(name, { handle, hash });
    }
  }

  /** @internal The pages of a read, from its first on. */
  async *readOn(read: v1.Read, first: v1.ReadResult, options: CallOptions): AsyncGenerator<Uint8Array, void> {
    yield first.data;
    const [{ path, text, encoding }, end] = [read, Number(first.end)];
    function* offsets() {
      for (let at = Number(first.offset) + first.data.length; at < end; at += MAX_PAYLOAD) yield at;
    }
    const ask = (offset: number) =>
      this.once(
        "read",
        { path, text, encoding, offset, length: Math.min(end - offset, MAX_PAYLOAD) },
        options,
      );
    const changed = () => {
      const next = "Read it again under a new id, or read less of it at once.";
      return refusal(
        "conflict",
        `${JSON.stringify(path)} changed while it was being read`,
        next,
        v1.Retry.LATER,
      );
    };
    try {
      for await (const page of pipelined(offsets(), ask)) {
        if (page.version !== first.version) throw changed();
        yield page.data;
      }
    } catch (error) {
      // A page is past the end only if the file has shrunk.
      throw hasCode(error, "invalid_request") ? changed() : error;
    }
  }

  /** A peer waits only so long for one request. */
  async #waitOn(wait: v1.Wait, result: v1.WaitResult, began: number, options: CallOptions): Promise<void> {
    while (result.reason === v1.WaitReason.DEADLINE) {
      const waitedMs = Math.floor(performance.now() - began);
      const timeoutMs = wait.timeoutMs === undefined ? undefined : wait.timeoutMs - BigInt(waitedMs);
      if (timeoutMs !== undefined && timeoutMs <= 0) return;
      const later = await this.once(
        "wait",
        { ...wait, waitedMs, timeoutMs, offset: result.nextOffset },
        options,
      );
      Object.assign(result, later, { gapBytes: result.gapBytes + later.gapBytes });
    }
  }

  /** @internal Sends any amount to a command's stdin, and gives the writer's offset after it. */
  async feed(input: Action<"input">, whole: Uint8Array, signal?: AbortSignal): Promise<number> {
    let offset = Number(input.offset);
    for (let at = 0; at === 0 || at < whole.length; at += MAX_PAYLOAD) {
      const data = whole.subarray(at, at + MAX_PAYLOAD);
      const part = { ...input, offset, data, close: input.close && at + MAX_PAYLOAD >= whole.length };
      offset += data.length;
      for (;;) {
        try {
          if ((await this.once("input", part, { signal })).taken >= offset) break;
        } catch (error) {
          if (!hasCode(error, "busy")) throw error;
          await sleep(PAUSE_MS);
        }
      }
    }
    return offset;
  }
}

/** The results of `ask` for each item, in order, with several under way. */
export async function* pipelined<Item, Result>(
  items: Generator<Item, void> | AsyncGenerator<Item, void>,
  ask: (item: Item) => Promise<Result>,
  signal?: AbortSignal,
): AsyncGenerator<Result, void> {
  const asked: Promise<Result>[] = [];
  try {
    // A stream may stall for good, so the wait for it must end with the signal too.
    for (let next; !(next = await abortable(Promise.resolve(items.next()), signal)).done;) {
      asked.push(ask(next.value));
      asked.at(-1)?.catch(ignore);
      if (asked.length === WINDOW) yield await asked.shift()!;
    }
    for (const result of asked) yield await result;
  } finally {
    Promise.resolve(items.return()).catch(ignore);
  }
}

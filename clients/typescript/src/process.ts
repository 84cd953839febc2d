/** A running command: its output as it comes, its input, and its end. */

import { createHash } from "node:crypto";
import { constants } from "node:os";

import { type CallOptions, type Client, type Options, PAUSE_MS } from "./client.js";
import { briefly } from "./connection.js";
import { ExecdError, ignore } from "./error.js";
import { freshId } from "./link.js";
import { commandOf, errorOf, resultOf } from "./messages.js";
import { gather, type Output, Result } from "./result.js";
import * as v1 from "./schema/v1.js";
import { bytesOf, INLINE, isStream, type Source } from "./upload.js";

const MAX_OUTPUT = 64 << 20;
/** About what a run of output takes in memory beside its bytes. */
const OVERHEAD = 256;
const FOREVER = 2n ** 64n - 1n;

/** Iterate over it for the output. Closing or aborting it ends the command, unless that was given an id. */
export class Process implements AsyncIterable<Output>, AsyncDisposable {
  readonly id: string;
  readonly #client: Client;
  readonly #isOurs: boolean;
  /** The command waits while its output is unread. */
  readonly #paces: boolean;
  /** Ends this object's own requests. */
  readonly #left = new AbortController();
  readonly #replied: Promise<v1.Reply>;
  #hasReplied = false;
  #wake = ignore;
  #unlisten = ignore;
  #closing?: Promise<void>;

  /** What has been fetched, up to `#offset`, and not yet given to the caller. */
  readonly #ready: Output[] = [];
  #readyBytes = 0;
  #offset = 0;

  #fetching?: Promise<boolean>;
  #exists = false;
  #logIsGone = false;

  #writing: Promise<unknown> = Promise.resolve();
  #writer = { writer: freshId(), offset: 0 };

  /** @internal Resolves once the id is known to be this command's, before which no input may be sent. */
  static async start(client: Client, request: v1.Request, signal?: AbortSignal): Promise<Process> {
    signal?.throwIfAborted();
    const [command, { id }] = [commandOf(request)!, request];
    const [stdin, close] = [command.stdin, !("keepStdin" in command && command.keepStdin)];
    const feeds = stdin.length > INLINE / 2;
    if (feeds) {
      command.stdinSha256 = createHash("sha256").update(stdin).digest();
      [command.stdin, command.caller!.sendsStdin] = [new Uint8Array(), true];
    }
    const process = new Process(client, request, signal);
    try {
      while (!process.#exists) await process.#fetch();
    } catch (error) {
      await process.close();
      throw error;
    }
    if (feeds) {
      // Under the command's own id, so that a retry skips what was sent. The command need not read it all, and any
      // other failure shows in its reply too.
      const input = { command: id, writer: id, offset: 0, close };
      process.#writing = client.feed(input, stdin, process.#left.signal).catch(ignore);
    }
    return process;
  }

  private constructor(client: Client, request: v1.Request, signal?: AbortSignal) {
    this.id = request.id;
    this.#client = client;
    this.#isOurs = request.ephemeral;
    this.#paces = commandOf(request)?.caller?.everyByte ?? false;
    this.#replied = client.send(request, this.#left.signal);
    const replied = () => ((this.#hasReplied = true), this.#wake());
    this.#replied.then(replied, replied);
    const abort = () => void (this.#closing ??= this.#leave(signal?.reason));
    signal?.addEventListener("abort", abort);
    this.#unlisten = () => signal?.removeEventListener("abort", abort);
  }

  /** Leaving the loop early ends nothing, and another loop goes on from there. */
  async *[Symbol.asyncIterator](): AsyncGenerator<Output, void> {
    while (this.#ready.length || (await this.#fetch())) {
      const output = this.#ready.shift();
      if (!output) continue;
      this.#readyBytes -= output.data.length + OVERHEAD;
      yield output;
    }
    await this.close();
  }

  /** Waits for the end. The result has the output not yet read, or past `maxOutput` its head and tail. */
  async wait({ maxOutput = MAX_OUTPUT }: { maxOutput?: number } = {}): Promise<Result> {
    const output = await gather(this, Math.max(maxOutput, 0));
    const reply = await this.#replied;
    // After a host's restart, a replayed reply may have lost its output.
    const missing = Math.max(Number(resultOf<"exec">(reply).ending?.outputBytes ?? 0) - this.#offset, 0);
    return new Result(
      reply,
      output,
      output.reduce((sum, it) => sum + it.gapBytes, missing),
    );
  }

  /** Waits until a regular expression, in ripgrep's syntax, matches the output, the command ends or the time is up. */
  waitFor(pattern: string, options: Options<"wait", "command" | "pattern"> = {}): Promise<v1.WaitResult> {
    return this.#readingAhead(this.#client.perform("wait", options, { command: this.id, pattern }));
  }

  /** Sends any amount to stdin, which needs `keepStdin` or `tty`, and with `close` ends it. */
  write(
    source: Source,
    { close = false, signal }: { close?: boolean; signal?: AbortSignal } = {},
  ): Promise<void> {
    const written = this.#writing.then(async () => {
      const input = { ...this.#writer, command: this.id };
      // After a write that is cut short the offset is unknown, so the next one has a new writer.
      this.#writer = { writer: freshId(), offset: 0 };
      for await (const part of isStream(source) ? source : [source]) {
        input.offset = await this.#client.feed(input, bytesOf(part), signal);
      }
      if (close) await this.#client.feed({ ...input, close }, new Uint8Array(), signal);
      this.#writer = { writer: input.writer, offset: input.offset };
    });
    this.#writing = written.catch(ignore);
    return this.#readingAhead(written);
  }

  /** What the command's terminal shows. */
  async screen(options?: CallOptions): Promise<string> {
    return (await this.#client.call("screen", { command: this.id }, options)).text;
  }

  async signal(signal: NodeJS.Signals | number, options?: CallOptions): Promise<void> {
    const number = typeof signal === "number" ? signal : constants.signals[signal];
    await this.#client.call("signal", { command: this.id, signal: number }, options);
  }

  /** Ends the command and all that it started. */
  async kill(options: Options<"kill", "command"> = {}): Promise<void> {
    await this.#client.perform("kill", options, { command: this.id });
  }

  /** Stops following the command, and ends it if it runs and was given no id. */
  close(): Promise<void> {
    return (this.#closing ??= this.#leave());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #leave(why?: unknown): Promise<void> {
    this.#unlisten();
    const reply = this.#hasReplied ? await this.#replied.catch(() => undefined) : undefined;
    const error = reply && errorOf(reply);
    const result = reply && !error ? resultOf<"exec">(reply) : undefined;
    this.#left.abort(why);
    const [command, sent] = [this.id, [] as Promise<unknown>[]];
    const mayRun = !reply || error?.code === "disconnected";
    if (this.#isOurs && mayRun) sent.push(this.#client.once("kill", { command }));
    // A caller with an id may come back for the rest of the output.
    const hasAll = result && this.#offset >= (result.ending?.outputBytes ?? 0) && !this.#ready.length;
    if (this.#paces && (this.#isOurs || hasAll) && (mayRun || result?.omittedBytes)) {
      sent.push(this.#client.once("output", { command, offset: this.#offset, taken: FOREVER }));
    }
    await briefly(sent);
  }

  /** Awaits something that the command may not get to while its output is unread. */
  async #readingAhead<T>(work: Promise<T>): Promise<T> {
    let waits = true;
    const read = async () => {
      while (waits && this.#paces && this.#readyBytes < MAX_OUTPUT && (await this.#fetch()));
    };
    // The reader meets the error again.
    read().catch(ignore);
    try {
      return await work;
    } finally {
      waits = false;
    }
  }

  /** Takes one step toward more output, and says whether there can be any. Callers that overlap share the step. */
  #fetch(): Promise<boolean> {
    return (this.#fetching ??= this.#step().finally(() => (this.#fetching = undefined)));
  }

  async #step(): Promise<boolean> {
    const hadReplied = this.#hasReplied;
    if (hadReplied) {
      const { output, ending } = resultOf<"exec">(await this.#replied);
      const unread = output.find((it) => Number(it.offset) + it.data.length > this.#offset);
      this.#exists = true;
      if (unread && (this.#logIsGone || unread.offset <= this.#offset)) return this.#keep([unread]);
      if (!unread && (this.#logIsGone || this.#offset >= (ending?.outputBytes ?? 0))) return false;
    }
    const asked = this.#askForOutput();
    // Not Promise.race, which would leave a closure on the reply for each step.
    await new Promise<void>((wake) => ((this.#wake = wake), void asked.catch(ignore).then(() => wake())));
    // A refusal comes first, and then the output under this id is another command's.
    if (this.#hasReplied && !hadReplied) return true;

    const reply = await asked;
    const [error, part] = [errorOf(reply), reply.result.case === "output" ? reply.result.value : undefined];
    this.#exists ||= !error;
    if (part?.chunks.length) return this.#keep(part.chunks);
    if (error?.code === "disconnected") throw new ExecdError(error).about(this.id, v1.Effect.UNKNOWN);
    if (hadReplied && error?.code !== "busy") {
      this.#logIsGone = true;
    } else if (error || part?.ending) {
      // It has yet to start, or is over, or what broke the log has broken it too. Its reply will tell.
      await new Promise<void>((wake) => setTimeout((this.#wake = wake), PAUSE_MS));
    }
    return true;
  }

  #askForOutput(): Promise<v1.Reply> {
    const offset = this.#offset;
    const waitMs = this.#exists ? FOREVER : 0;
    const read = { command: this.id, offset, waitMs, taken: this.#paces ? offset : undefined };
    return this.#client
      .send(this.#client.request("output", read, {}), this.#left.signal)
      .catch((error: unknown) => {
        // The error is a read's, and says nothing of what the command did.
        throw error instanceof ExecdError ? error.about(this.id, v1.Effect.UNKNOWN) : error;
      });
  }

  #keep(chunks: v1.Chunk[]): true {
    for (const { offset, stderr, data: all } of chunks) {
      const gap = Number(offset) - this.#offset;
      const data = Buffer.from(all.subarray(Math.max(-gap, 0)));
      this.#offset = Number(offset) + all.length;
      this.#ready.push({ data, stderr, gapBytes: Math.max(gap, 0) });
      this.#readyBytes += data.length + OVERHEAD;
    }
    return true;
  }
}

/**
 * One lasting connection. After a loss it starts another link, gives that the same workspaces and role, and sends
 * the same ids again.
 */

import { setMaxListeners } from "node:events";
import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

import { create, toBinary } from "@bufbuild/protobuf";

import { disconnected, ExecdError, ignore, refusal } from "./error.js";
import { freshId, Link, MAX_FRAME } from "./link.js";
import { build, errorOf, resultOf } from "./messages.js";
import type { Way } from "./route.js";
import * as v1 from "./schema/v1.js";

const MAX_ID = 128;
const MAX_RECEIVED = 64;
/** How long a link may take to connect, which may include typing a password. */
const CONNECT_MS = 120_000;
const FIRST_PAUSE_MS = 20;
const LONGEST_PAUSE_MS = 2000;
/** How long a caller that is leaving waits for its command to be ended. */
const KILL_MS = 5000;

/** A link that has been given what the connection had. */
interface Session {
  link: Link;
  since: number;
  /** The workspaces that it could not have as they were. Each has the attempt under way, if there is one. */
  lapsed: Map<string, { why: ExecdError; attempt?: Promise<void> }>;
  /** The reply to the `narrow` that it began with. */
  narrowed?: v1.Reply;
}

export class Connection {
  readonly way: Way;
  #link?: Link;
  #session?: Promise<Session>;
  /** The last `open` of each workspace, by its name. */
  readonly #opens = new Map<string, v1.Request>();
  /** The `narrow` that each later link begins with, so that none has a wider role. */
  #role?: { request: v1.Request; granted: boolean };
  /** Ephemeral ids whose replies are here, and of which the host has not been told. */
  readonly #received: string[] = [];
  readonly #kills = new Set<Promise<unknown>>();
  readonly #closed = new AbortController();
  #calls = 0;

  constructor(way: Way) {
    this.way = way;
  }

  async connect(signal?: AbortSignal): Promise<void> {
    signal?.throwIfAborted();
    try {
      await abortable((this.#session = this.#restore(CONNECT_MS)), signal);
    } catch (error) {
      await this.close();
      throw error;
    }
    this.#link?.hold(false);
  }

  async close(): Promise<void> {
    await briefly([...this.#kills]);
    while (this.#received.length) {
      const received = this.#received.splice(0, MAX_RECEIVED);
      this.#link?.exchange(build(v1.RequestSchema, { id: freshId(), hello: {}, received })).catch(ignore);
    }
    const why = disconnected(
      "this client was closed",
      "Connect again and send the same id; it will not run twice.",
    );
    this.#closed.abort(why);
    await this.#link?.close(why);
  }

  /** Requests leave in the order of these calls. One that is aborted is not sent any more, but may have been. */
  async send(request: v1.Request, signal?: AbortSignal): Promise<v1.Reply> {
    signal?.throwIfAborted();
    if (Buffer.byteLength(request.id) > MAX_ID) {
      throw refusal("invalid_request", "the id is too long", `Use an id of 1 to ${MAX_ID} bytes.`);
    }
    const packet = toBinary(v1.RequestSchema, request);
    if (packet.length > MAX_FRAME) {
      const next = "Send less at once; put large text in a file or a patch.";
      throw refusal("too_large", `the request is larger than ${MAX_FRAME} bytes`, next);
    }
    if (request.action.case === "narrow") this.#role ??= { request, granted: false };
    const reply = this.#deliver(request, packet, signal);
    if (request.action.case === "kill") this.#kills.add(reply);
    if (this.#calls++ === 0) this.#link?.hold(true);
    try {
      return await abortable(reply, signal);
    } finally {
      this.#kills.delete(reply);
      if (--this.#calls === 0) this.#link?.hold(false);
    }
  }

  async #deliver(request: v1.Request, packet: Uint8Array, signal?: AbortSignal): Promise<v1.Reply> {
    let [sends, failingSince] = [0, Infinity];
    try {
      for (;;) {
        const session = await this.#current();
        if (session.lapsed.has(request.workspace)) await this.#regain(session, request.workspace);
        signal?.throwIfAborted();
        if (request === this.#role?.request && session.narrowed)
          return this.#settle(request, session.narrowed, 1);
        try {
          sends += session.link.ended ? 0 : 1;
          return this.#settle(
            request,
            await session.link.exchange(request, this.#withReceived(packet)),
            sends,
          );
        } catch (lost) {
          // A link that lasted starts the time anew.
          const now = performance.now();
          failingSince = now - session.since > LONGEST_PAUSE_MS ? now : Math.min(failingSince, now);
          if (signal?.aborted || now - failingSince >= this.way.reconnectForMs) throw lost;
          if (request.action.case === "shutdown") throw lost;
          // A host that dies leaves its socket. One that was told to stop is started only for new work.
          if (sends && this.way.ownSocket && !existsSync(this.way.ownSocket)) {
            const next = "Send the same id again, which starts a host; it will not run twice.";
            throw refusal("disconnected", "the host was shut down before the reply", next);
          }
        }
      }
    } catch (error) {
      throw error instanceof ExecdError
        ? error.about(request.id, sends ? v1.Effect.UNKNOWN : v1.Effect.NONE)
        : error;
    }
  }

  #withReceived(packet: Uint8Array): Uint8Array {
    const room = Math.min(MAX_RECEIVED, Math.floor((MAX_FRAME - packet.length) / (MAX_ID + 3)));
    const received = this.#received.splice(0, room);
    // Two encoded messages in a row are read as one.
    return Buffer.concat([packet, toBinary(v1.RequestSchema, create(v1.RequestSchema, { received }))]);
  }

  /** Notes what later links and the host must know of a reply. */
  #settle(request: v1.Request, reply: v1.Reply, sends: number): v1.Reply {
    const [{ result }, error] = [reply, errorOf(reply)];
    if (result.case === "open" && request.action.case === "open" && !request.action.value.dryRun) {
      this.#opens.set(result.value.name, request);
      void this.#session?.then((session) => session.lapsed.delete(result.value.name), ignore);
    }
    if (request === this.#role?.request) {
      // It holds for this incarnation only. One that failed left no workspace, and must not do better next time.
      const granted = result.case === "narrow";
      const again = granted ? { ...request, incarnation: result.value.incarnation } : { narrow: {} };
      this.#role = { request: build(v1.RequestSchema, again), granted };
    }
    if (error && sends > 1 && ["stale_workspace", "destroyed", "busy"].includes(error.code)) {
      // These come before the id is looked up, so they say nothing of the first sending.
      error.effect = v1.Effect.UNKNOWN;
    }
    if (request.ephemeral && (!error || error.effect === v1.Effect.APPLIED)) this.#received.push(request.id);
    return { ...reply, id: request.id };
  }

  #current(): Promise<Session> {
    this.#closed.signal.throwIfAborted();
    if (this.#session && !this.#link?.ended) return this.#session;
    this.#link = undefined;
    return (this.#session = this.#reconnect());
  }

  async #reconnect(): Promise<Session> {
    const deadline = performance.now() + this.way.reconnectForMs;
    for (let pause = FIRST_PAUSE_MS; ; pause = Math.min(2 * pause, LONGEST_PAUSE_MS)) {
      try {
        await sleep(pause, undefined, { signal: this.#closed.signal }).catch(ignore);
        this.#closed.signal.throwIfAborted();
        return await this.#restore(Math.min(this.way.reconnectForMs || CONNECT_MS, CONNECT_MS));
      } catch (error) {
        const mayPass =
          error instanceof ExecdError && error.retry === "later" && !this.#closed.signal.aborted;
        if (!mayPass || !this.#calls || performance.now() >= deadline) {
          this.#session = undefined;
          throw error;
        }
      }
    }
  }

  async #restore(timeoutMs: number): Promise<Session> {
    const link = new Link(this.way);
    const close = () => void link.close(this.#closed.signal.reason as ExecdError);
    this.#closed.signal.addEventListener("abort", close);
    try {
      await link.greet(timeoutMs);
      const session: Session = { link, since: performance.now(), lapsed: new Map() };
      for (const name of this.#opens.keys()) await this.#reopen(session, name);
      if (this.#role) {
        const { request, granted } = this.#role;
        // An agent can open nothing later.
        const lapsed = request.action.case === "narrow" && session.lapsed.get(request.action.value.name);
        if (lapsed) throw lapsed.why;
        session.narrowed = await link.exchange({ ...request, id: freshId() });
        if (granted) resultOf(session.narrowed);
      }
      (this.#link = link).hold(this.#calls > 0);
      return session;
    } catch (error) {
      void link.close(disconnected("the connection could not be restored"));
      throw error;
    } finally {
      this.#closed.signal.removeEventListener("abort", close);
    }
  }

  /** If another policy has taken the workspace meanwhile, this fails, and nothing runs under that. */
  async #reopen({ link, lapsed }: Session, name: string): Promise<void> {
    const error = errorOf(
      await link.exchange(build(v1.RequestSchema, { ...this.#opens.get(name), id: freshId() })),
    );
    if (error) lapsed.set(name, { why: new ExecdError(error) });
    else lapsed.delete(name);
  }

  /** What was in the way may be gone. Calls that wait together share one attempt. */
  async #regain(session: Session, name: string): Promise<void> {
    const lapse = session.lapsed.get(name);
    if (lapse && !this.#role) await (lapse.attempt ??= this.#reopen(session, name).catch(ignore));
    const why = session.lapsed.get(name)?.why;
    if (why && !session.link.ended) throw why;
  }
}

/** The work goes on after an abort, and its result is dropped. */
export function abortable<T>(work: Promise<T>, signal?: AbortSignal): Promise<T> {
  if (!signal) return work;
  // Node takes more than ten for a leak, and one call may have that many requests under way.
  setMaxListeners(0, signal);
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason as Error);
    if (signal.aborted) abort();
    signal.addEventListener("abort", abort);
    void work.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}

/** Waits for the last requests of a caller that is leaving, but not for long. They go on by themselves. */
export async function briefly(requests: Promise<unknown>[]): Promise<void> {
  if (requests.length)
    await abortable(Promise.allSettled(requests), AbortSignal.timeout(KILL_MS)).catch(ignore);
}

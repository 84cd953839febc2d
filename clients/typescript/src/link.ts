/** One run of `execctl stdio`: it frames requests, and matches replies by id. */

import { type ChildProcessByStdio, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import type { Socket } from "node:net";

import { fromBinary, toBinary } from "@bufbuild/protobuf";

import { disconnected, ExecdError, ignore, refusal } from "./error.js";
import { build, errorOf, resultOf } from "./messages.js";
import type { Way } from "./route.js";
import * as v1 from "./schema/v1.js";

export const MAX_FRAME = 128 << 10;
/** How much a login may print before the first reply. */
const MAX_BANNER = 1 << 20;
/** How much of the end of the program's stderr an error quotes. */
const STDERR_TAIL = 1024;
/** How long the program has to end by itself. */
const EXIT_MS = 1000;

export function freshId(): string {
  return randomBytes(16).toString("hex");
}

export class Link {
  /** Why it is over, once it is. */
  ended?: ExecdError;
  readonly #way: Way;
  readonly #child: ChildProcessByStdio<Socket, Socket, Socket>;
  readonly #exited: Promise<void>;
  readonly #waiting = new Map<string, { resolve(reply: v1.Reply): void; reject(why: ExecdError): void }[]>();
  #unread: Buffer = Buffer.alloc(0);
  #said = "";
  #hasGreeted = false;
  /** A login may print anything first, so the first reply is found by its id, which is its first field. */
  #mark?: Uint8Array;

  constructor(way: Way) {
    this.#way = way;
    // Out of the terminal's reach, but for a login, which may have to ask for a password there.
    const child = spawn(way.program, way.args, { cwd: way.cwd, env: way.env, detached: !way.via });
    this.#child = child as unknown as ChildProcessByStdio<Socket, Socket, Socket>;
    child.on("error", (error) => {
      const next = "Install execctl on your PATH, or name it in the option `execctl`.";
      this.#end(refusal("not_found", `cannot run ${way.program} in ${way.cwd}: ${error.message}`, next));
    });
    this.#exited = new Promise((resolve) => child.on("exit", () => resolve()).on("error", () => resolve()));
    // Node makes no streams if it is out of descriptors.
    child.stdin?.on("error", ignore);
    child.stderr?.setEncoding("utf8").on("error", ignore);
    child.stderr?.on("data", (text: string) => (this.#said = (this.#said + text).slice(-STDERR_TAIL)));
    child.stdout?.on("data", (data: Buffer) => this.#take(data)).on("error", ignore);
    child.stdout?.on("close", () => {
      if (this.#hasGreeted) return this.#end(disconnected("the connection closed before the reply"));
      // Its stderr says why, but something that it started may hold that open.
      const fail = () => this.#fail(this.#said.trim() || "it ended without a word");
      child.on("close", fail);
      setTimeout(fail, EXIT_MS).unref();
    });
  }

  /** Resolves once a host has answered. */
  async greet(timeoutMs: number): Promise<void> {
    const id = freshId();
    if (this.#way.via) this.#mark = toBinary(v1.ReplySchema, build(v1.ReplySchema, { id }));
    const timer = setTimeout(() => this.#fail("it did not answer in time"), timeoutMs);
    try {
      const hello = resultOf<"hello">(await this.exchange(build(v1.RequestSchema, { id, hello: {} })));
      if (!hello.version) this.#fail("it echoes what is sent, as a terminal does");
    } finally {
      clearTimeout(timer);
    }
    if (this.ended) throw this.ended;
    this.#hasGreeted = true;
  }

  /** Sends a request at once. It rejects only if the link ends first. */
  exchange(request: v1.Request, packet: Uint8Array = toBinary(v1.RequestSchema, request)): Promise<v1.Reply> {
    if (this.ended) return Promise.reject(this.ended);
    const length = Buffer.alloc(4);
    length.writeUInt32BE(packet.length);
    this.#child.stdin?.write(Buffer.concat([length, packet]));
    return new Promise((resolve, reject) => {
      this.#waiting.set(request.id, [...(this.#waiting.get(request.id) ?? []), { resolve, reject }]);
    });
  }

  /** Whether the link keeps Node from exiting. */
  hold(holds: boolean): void {
    if (this.ended) return;
    const { stdin, stdout, stderr } = this.#child;
    for (const handle of [this.#child, stdin, stdout, stderr]) handle?.[holds ? "ref" : "unref"]();
  }

  /** What was sent still reaches the host. */
  async close(why: ExecdError): Promise<void> {
    this.#end(why);
    await this.#exited;
  }

  #take(data: Buffer): void {
    this.#unread = this.#unread.length ? Buffer.concat([this.#unread, data]) : data;
    if (this.#mark) {
      const at = this.#unread.indexOf(this.#mark);
      if (at < 4) return this.#unread.length > MAX_BANNER ? this.#garbled() : undefined;
      this.#unread = this.#unread.subarray(at - 4);
      this.#mark = undefined;
    }
    while (!this.ended && this.#unread.length >= 4) {
      const end = 4 + this.#unread.readUInt32BE();
      if (end > 4 + MAX_FRAME) return this.#garbled();
      if (end > this.#unread.length) return;
      try {
        // A copy, since the reply's bytes are views of it, and would keep all of a read alive.
        this.#deliver(fromBinary(v1.ReplySchema, new Uint8Array(this.#unread.subarray(4, end))));
      } catch {
        return this.#garbled();
      }
      this.#unread = this.#unread.subarray(end);
    }
  }

  #deliver(reply: v1.Reply): void {
    const [error, waiting] = [errorOf(reply), this.#waiting.get(reply.id)];
    if (error && !reply.id) return this.#end(new ExecdError(error));
    // A second request under a running id may be refused while the first still waits.
    (error?.code === "id_conflict" ? waiting?.pop() : waiting?.shift())?.resolve(reply);
    if (!waiting?.length) this.#waiting.delete(reply.id);
  }

  #garbled(): void {
    this.#fail("it prints something that is not the protocol");
  }

  #fail(why: string): void {
    const line = this.#way.via ?? `${this.#way.program} stdio`;
    const next = "Run that by hand: it must reach the machine, pass stdin on, and find execctl there.";
    this.#end(disconnected(`no host answers through \`${line}\`: ${why}`, next));
  }

  #end(why: ExecdError): void {
    if (this.ended) return;
    this.hold(true);
    this.ended = why;
    for (const waiter of [...this.#waiting.values()].flat()) waiter.reject(why);
    this.#waiting.clear();
    const { stdin, stdout, stderr } = this.#child;
    stdin?.end();
    stdout?.destroy();
    const timer = setTimeout(() => this.#child.kill("SIGKILL"), EXIT_MS);
    void this.#exited.then(() => {
      clearTimeout(timer);
      stdin?.destroy();
      stderr?.destroy();
    });
  }
}

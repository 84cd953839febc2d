/** What became of a command. */

import { refusal } from "./error.js";
import { resultOf } from "./messages.js";
import * as v1 from "./schema/v1.js";

/** The most runs of output that a result keeps, since each takes memory however short it is. */
const MAX_RUNS = 1 << 20;

/** A run of bytes from one stream. It may end inside a character. */
export interface Output {
  data: Buffer;
  stderr: boolean;
  /** How many bytes were dropped just before these. */
  gapBytes: number;
}

export class Result {
  readonly id: string;
  readonly replayed: boolean;
  /** As `execctl run` gives it: 128+n for signal n, 124 on timeout, 126 or 127 if it did not start. */
  readonly exitCode: number;
  /** It exited with 0, none of it was killed, and no commit of its changes was refused. */
  readonly ok: boolean;
  /** How many bytes of its output were lost. Unless that is none, `stdout`, `stderr` and `text` throw. */
  readonly omittedBytes: number;
  /** The output that was kept, in order. */
  readonly output: readonly Output[];
  /** The walls that it seems to have met. Each has a `message`, and maybe the `grant` that opens it. */
  readonly walls: v1.Wall[];
  /** If not empty, it ran in a branch that lacks some of its workspace's changes, and this says why. */
  readonly behind: string;
  /** The rest: `ending`, `denied`, and for a held run `branch`, `changes`, `committed` and `notCommitted`. */
  readonly proto: v1.ExecResult;

  /** @internal */
  constructor(reply: v1.Reply, output: Output[], omittedBytes: number) {
    const proto = resultOf<"exec">(reply);
    const { ending, notCommitted } = proto;
    this.id = reply.id;
    this.replayed = reply.replayed;
    this.exitCode = exitCode(ending?.how);
    this.ok = !(
      this.exitCode ||
      ending?.killed ||
      ending?.outOfMemory ||
      ending?.outOfProcesses ||
      notCommitted
    );
    this.omittedBytes = omittedBytes;
    this.output = output;
    this.walls = ending?.walls ?? [];
    this.behind = reply.behind;
    this.proto = proto;
  }

  get stdout(): Buffer {
    return this.#whole(false);
  }

  get stderr(): Buffer {
    return this.#whole(true);
  }

  /** Its stdout, with U+FFFD for what is not UTF-8. */
  get text(): string {
    return this.stdout.toString();
  }

  #whole(stderr: boolean): Buffer {
    if (this.omittedBytes) {
      const next = "Take what was kept from `output`, or next time raise `maxOutput` or use `start`.";
      const lost = refusal("too_large", `${this.omittedBytes} bytes of the output were not kept`, next);
      throw lost.about(this.id, v1.Effect.APPLIED);
    }
    return Buffer.concat(this.output.filter((it) => it.stderr === stderr).map((it) => it.data));
  }
}

function exitCode(how?: v1.Ending["how"]): number {
  switch (how?.case) {
    case "exitCode":
      return how.value;
    case "signal":
      return 128 + how.value;
    case "timedOut":
      return 124;
    case "notStarted":
      return how.value.notFound ? 127 : 126;
    default:
      return 125;
  }
}

/** Keeps output up to a limit, and past that its head and its tail. */
export async function gather(outputs: AsyncIterable<Output>, limit: number): Promise<Output[]> {
  const head: Output[] = [];
  // A set is a queue that is cheap to take from.
  const tail = new Set<Output>();
  const oldest = tail.values();
  let [size, first] = [0, undefined as Output | undefined];
  for await (const output of outputs) {
    const room = Math.floor(limit / 2) - size;
    size += output.data.length;
    if (!tail.size && room > 0 && room < output.data.length) {
      head.push({ ...output, data: output.data.subarray(0, room) });
      [output.data, output.gapBytes] = [output.data.subarray(room), 0];
    }
    if (!tail.size && size <= limit / 2 && head.length < MAX_RUNS / 2) head.push(output);
    else tail.add(output);
    while (size > limit || tail.size > MAX_RUNS / 2) {
      first ??= oldest.next().value!;
      const cut = size > limit ? Math.min(first.data.length, size - limit) : first.data.length;
      size -= cut;
      first.data = first.data.subarray(cut);
      first.gapBytes += cut;
      if (first.data.length || first === output) continue;
      const { gapBytes } = first;
      tail.delete(first);
      (first = oldest.next().value!).gapBytes += gapBytes;
    }
  }
  return [...head, ...tail];
}

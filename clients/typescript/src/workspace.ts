/** A workspace, and the ways to its branches. */

import { Branch, createBranch } from "./branch.js";
import { type CallOptions, type Options, pipelined } from "./client.js";
import type { Connection } from "./connection.js";
import { ExecdError, ignore } from "./error.js";
import { resultOf } from "./messages.js";
import { decodePath } from "./paths.js";
import type { Result } from "./result.js";
import * as v1 from "./schema/v1.js";
import { type Command, execOf, type RunOptions, Tree } from "./tree.js";
import { chunksOf, type Source } from "./upload.js";

const DISPOSITIONS = {
  commit: v1.Disposition.COMMIT,
  abort: v1.Disposition.ABORT,
  keep: v1.Disposition.KEEP,
};
/** A branch's stream ends with a checksum of this length. */
const CHECKSUM = 32;

interface HeldOptions extends RunOptions {
  /** What becomes of the changes if it exits with 0. By default they are committed. */
  onSuccess?: keyof typeof DISPOSITIONS;
  /** What becomes of them otherwise. By default they are aborted. */
  onFailure?: keyof typeof DISPOSITIONS;
  /** The branch's name. */
  name?: string;
  allowSensitive?: boolean;
}

/** A directory that a host serves. */
export class Workspace extends Tree implements AsyncDisposable {
  readonly name: string;
  /** @internal */
  ownsConnection = false;

  /** @internal `given` is how the caller spelled the directory. */
  constructor(connection: Connection, name: string, info: v1.Workspace, given = "") {
    // In an image, this machine's names for the directory mean something else.
    const names = info.policy?.image ? [info.policy.workdir] : [info.directory, given];
    const roots = names.map(decodePath).filter((it) => it[0] === 0x2f);
    super(
      connection,
      { workspace: name, incarnation: info.incarnation },
      { directory: info.directory, roots },
    );
    this.name = name;
  }

  /** Closes the connection, if `open` made it for this workspace. Commands and branches stay as they are. */
  async close(): Promise<void> {
    if (this.ownsConnection) await this.connection.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Stops and forgets it. A directory of yours stays. With `force`, undecided branches go too. */
  async destroy(options: Options<"destroy", "name"> = {}): Promise<void> {
    await this.perform("destroy", options, { name: this.name });
  }

  /** Gives the whole connection the agent role in this workspace. A reconnection keeps it. */
  async narrow(): Promise<void> {
    await this.call("narrow", { name: this.name });
  }

  /** Turns history in place on, or turns it off and deletes it. A branch always has its own. */
  async setHistory(on = true, options?: CallOptions): Promise<void> {
    await this.call("setHistory", { on }, options);
  }

  /**
   * Makes a branch. Unless it is `pinned`, it follows the workspace between its actions. With `from` it is a fork of
   * that branch, at a `point` of its history or as it is now.
   */
  branch(options: Options<"createBranch"> = {}): Promise<Branch> {
    return createBranch(this, options);
  }

  /** The branch that has this name now, and no later one. */
  async openBranch(name: string, options?: CallOptions): Promise<Branch> {
    return new Branch(this, await this.call("showBranch", { name }, options));
  }

  /** The undecided branches, or `all`. */
  async branches(options: Options<"listBranches"> = {}): Promise<v1.Branch[]> {
    return (await this.perform("listBranches", options, {})).branches;
  }

  /** Makes a branch of the stream that `Branch.export` gave. `openBranch` then opens it. */
  async importBranch(
    name: string,
    stream: Source,
    options: Options<"importBranch", "name" | "checksum"> = {},
  ): Promise<v1.ImportResult> {
    const { id, signal, cell, ...fields } = options;
    const request = this.request("importBranch", { ...fields, name }, { id, cell });
    const action = request.action.value as v1.ImportBranch;
    let offset = 0;
    const send = async (data: Uint8Array) => {
      offset += data.length;
      await this.once("importChunk", { name, offset: offset - data.length, data }, { signal });
      return data.subarray(-CHECKSUM);
    };
    try {
      for await (const end of pipelined(chunksOf(stream), send, signal)) {
        action.checksum = Buffer.concat([action.checksum, end]).subarray(-CHECKSUM);
      }
    } catch (error) {
      // An empty chunk drops the stream. No chunk has an effect, whatever became of it.
      this.once("importChunk", { name }).catch(ignore);
      throw error instanceof ExecdError ? error.about(request.id, v1.Effect.NONE) : error;
    }
    return resultOf<"importBranch">(await this.send(request, signal));
  }

  /** Runs a command on a branch of its own, and then decides that. An interruption keeps the branch. */
  async runHeld(command: Command, options: HeldOptions = {}): Promise<Result> {
    const { onSuccess = "commit", onFailure = "abort", name, allowSensitive, ...rest } = options;
    const plan = {
      onSuccess: DISPOSITIONS[onSuccess],
      onFailure: DISPOSITIONS[onFailure],
      name,
      allowSensitive,
    };
    const result = await this.runToEnd(rest, (fields, call) =>
      this.request("runHeld", { ...plan, exec: { ...fields, ...execOf(command) } }, call),
    );
    const { changes } = result.proto;
    if (changes?.cursor) {
      // The host keeps the rest for a minute. After that, `total` tells what is missing.
      const later = await this.call("changes", { cursor: changes.cursor }, { signal: rest.signal }).catch(
        () => {},
      );
      [changes.changes, changes.cursor] = [changes.changes.concat(later?.changes ?? []), ""];
    }
    return result;
  }
}

/** A branch. */

import { createHash } from "node:crypto";

import type { CallOptions, Options } from "./client.js";
import { freshId } from "./link.js";
import type { Path } from "./paths.js";
import type * as v1 from "./schema/v1.js";
import { Tree } from "./tree.js";

type DiffOptions = Options<"branchDiff", "name" | "paths" | "statOnly"> & { paths?: readonly Path[] };

/** Holds what is written through it until `commit` or `abort`. Closing the connection decides nothing. */
export class Branch extends Tree {
  /** @internal */
  constructor(parent: Tree, { name, incarnation }: v1.Branch) {
    super(parent.connection, { ...parent.envelope, branch: name, incarnation }, parent);
  }

  get name(): string {
    return this.envelope.branch ?? "";
  }

  show(options?: CallOptions): Promise<v1.Branch> {
    return this.call("showBranch", { name: this.name }, options);
  }

  /** Makes a branch that starts at a `point` of this one's history, or as this one is now. */
  fork(options: Options<"createBranch", "from" | "pinned"> = {}): Promise<Branch> {
    return createBranch(this, options);
  }

  changes(options: Options<"changes", "name"> = {}): Promise<v1.ChangesResult> {
    return this.perform("changes", options, { name: this.name });
  }

  /** A patch for `git apply`. With `all` it has `.git` and ignored files too. */
  async diff(options: DiffOptions = {}): Promise<Buffer> {
    return Buffer.from((await this.#diff(options, false)).patch);
  }

  /** The `files` of that patch with their counts of lines, and the changes that it has `leftOut`. */
  diffStat(options: DiffOptions = {}): Promise<v1.BranchDiffResult> {
    return this.#diff(options, true);
  }

  async #diff({ paths, ...options }: DiffOptions, statOnly: boolean): Promise<v1.BranchDiffResult> {
    return this.perform("branchDiff", options, { name: this.name, paths: this.#paths(paths), statOnly });
  }

  /**
   * Moves the changes into the workspace, or only those at `paths`, which leaves the rest here. With the `digest` of
   * `changes`, it takes those or none. With `asGitBranch`, the work lands as that new git branch instead.
   */
  async commit(
    options: Options<"commit", "name" | "paths"> & { paths?: readonly Path[] } = {},
  ): Promise<v1.CommitResult> {
    // The host would take either for its default, and commit everything into the workspace.
    if (options.paths?.length === 0) throw new TypeError("`paths` has one or more paths, or is left out");
    if (options.asGitBranch === "") throw new TypeError("`asGitBranch` is a name, or is left out");
    return this.perform("commit", options, { name: this.name, paths: this.#paths(options.paths) });
  }

  /** Merges the workspace's changes in. With `markers`, conflicts are marked in the branch's files. */
  update(options: Options<"updateBranch", "name"> = {}): Promise<v1.UpdateResult> {
    return this.perform("updateBranch", options, { name: this.name });
  }

  /** Gives the work as a `stream` for `importBranch`, and says in `manifest` what that holds and leaves out. */
  async export(
    options: Omit<Options<"exportBranch", "name">, "id" | "cell"> = {},
  ): Promise<{ manifest: v1.Manifest; stream: AsyncGenerator<Uint8Array, void> }> {
    const { signal, ...fields } = options;
    const ask = (cursor: string) =>
      this.once("exportBranch", { ...fields, name: this.name, cursor }, { signal });
    const first = await ask("");
    async function* pages() {
      for (let page = first; ; page = await ask(page.cursor)) {
        yield page.data;
        if (!page.cursor) return;
      }
    }
    return { manifest: first.manifest!, stream: pages() };
  }

  async abort(options?: CallOptions): Promise<void> {
    await this.call("abort", { name: this.name }, options);
  }

  /** Takes the last commit or the abort back. If a newer branch has its name, this gets another. */
  async undo(options: Options<"undo", "name"> = {}): Promise<v1.UndoResult> {
    const undone = await this.perform("undo", options, { name: this.name });
    this.envelope.branch = undone.reopened || this.name;
    return undone;
  }

  #paths(paths: readonly Path[] = []): string[] {
    return paths.map((path) => this.path(path));
  }
}

/** A missing name follows from the id, so that a retry is the same request. */
export async function createBranch(parent: Tree, options: Options<"createBranch">): Promise<Branch> {
  const hash = createHash("sha256").update(options.id || freshId());
  const name = options.name || `b-${hash.digest("hex").slice(0, 12)}`;
  return new Branch(parent, await parent.perform("createBranch", options, { name }));
}

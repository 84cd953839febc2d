/** What a workspace and a branch have in common: files, commands and history. */

import { isUtf8 } from "node:buffer";

import { type CallOptions, Client, type Envelope, type Options } from "./client.js";
import type { Connection } from "./connection.js";
import { type Action, type Init, resultOf } from "./messages.js";
import { encodePath, type Path, relative } from "./paths.js";
import { Process } from "./process.js";
import type { Result } from "./result.js";
import type * as v1 from "./schema/v1.js";
import { bytesOf, type Source } from "./upload.js";

/** A line for `sh -c`, or a program and its arguments. */
export type Command = string | readonly Path[];

interface CommandOptions extends CallOptions {
  /** Ends the command, unless that has an `id`, and rejects with the signal's reason. */
  signal?: AbortSignal;
  cwd?: Path;
  env?: Record<string, string | undefined>;
  stdin?: string | Uint8Array;
  /** After this long it is ended with all that it started. */
  timeoutMs?: number;
  /** It gets one pipe for both streams, which keeps their exact order. All its output is then stdout. */
  mergeStreams?: boolean;
  /** End it if this process dies, as a run with no id is. Through `via`, that takes `reconnectForMs`. */
  cancelOnDisconnect?: boolean;
}

export interface RunOptions extends CommandOptions {
  /** Past this many bytes, by default 64 MiB, only the head and the tail are kept. */
  maxOutput?: number;
}

export interface StartOptions extends CommandOptions {
  tty?: boolean;
  keepStdin?: boolean;
  /** By default it waits rather than lose unread output. Turn that off for a server. */
  everyByte?: boolean;
}

/** A path is relative to the workspace, or absolute and beneath it. With `cell` it is any that a command can use. */
export class Tree extends Client {
  /** The workspace's real path on the host's machine. */
  readonly directory: string;
  /** @internal Each absolute name that the workspace has for commands. */
  readonly roots: readonly Buffer[];

  /** @internal */
  constructor(
    connection: Connection,
    envelope: Envelope,
    { directory, roots }: Pick<Tree, "directory" | "roots">,
  ) {
    super(connection, envelope);
    this.directory = directory;
    this.roots = roots;
  }

  /** @internal */
  path(path: Path): string {
    return relative(path, this.roots);
  }

  /** A file, or a range of its bytes or lines. */
  async read(path: Path, options: Options<"read", "path"> = {}): Promise<Buffer> {
    return (await this.perform("read", options, { path: this.path(path) })).data as Buffer;
  }

  /** A file's text, in what its byte order mark or else `encoding` says, or else UTF-8. */
  async readText(path: Path, options: Options<"read", "path" | "text"> = {}): Promise<string> {
    return (await this.read(path, { ...options, text: true })).toString();
  }

  /** The same as `read`, a part at a time. If the file changes meanwhile, it throws `conflict`. */
  async *readStream(path: Path, options: Options<"read", "path"> = {}): AsyncGenerator<Uint8Array, void> {
    const { id, signal, cell, ...fields } = options;
    const request = this.request("read", { ...fields, path: this.path(path) }, { id, cell });
    const first = resultOf<"read">(await this.send(request, signal));
    yield* this.readOn(request.action.value as v1.Read, first, { signal, cell });
  }

  /** Creates or replaces a file, whole or not at all. Missing parents are made. */
  async write(
    path: Path,
    data: Source,
    options: Options<"write", "path" | "content"> = {},
  ): Promise<v1.WriteResult> {
    const write = { ...options, path: this.path(path) };
    return this.withContent("write", write, data);
  }

  /** Replaces literal text, which must be there exactly once unless `all` is set. */
  async edit(
    path: Path,
    old: string,
    replacement: string,
    options: CallOptions & Pick<Init<v1.Replacement>, "all" | "onlyIf" | "encoding"> = {},
  ): Promise<v1.EditResult> {
    // A message would take a missing text for an empty one, and delete the old.
    if (typeof replacement !== "string") throw new TypeError("the replacement must be a string");
    const { id, signal, cell, ...fields } = options;
    const edits = [{ ...fields, path: this.path(path), old, new: replacement }];
    return this.call("edit", { edits }, { id, signal, cell });
  }

  /** Applies a patch to any number of files, whole or not at all. */
  patch(text: Source, options: Options<"patch", "content"> = {}): Promise<v1.PatchResult> {
    return this.withContent("patch", options, text);
  }

  async stat(path: Path, options: Options<"stat", "path"> = {}): Promise<v1.StatResult> {
    return this.perform("stat", options, { path: this.path(path) });
  }

  async mkdir(path: Path, options: Options<"mkdir", "path"> = {}): Promise<v1.MkdirResult> {
    return this.perform("mkdir", options, { path: this.path(path) });
  }

  async remove(path: Path, options: Options<"remove", "path"> = {}): Promise<v1.RemoveResult> {
    return this.perform("remove", options, { path: this.path(path) });
  }

  async rename(
    from: Path,
    to: Path,
    options: Options<"rename", "from" | "to"> = {},
  ): Promise<v1.RenameResult> {
    return this.perform("rename", options, { from: this.path(from), to: this.path(to) });
  }

  /** Copies a file, or with `recursive` a directory, whole or not at all. */
  async copy(from: Path, to: Path, options: Options<"copy", "from" | "to"> = {}): Promise<v1.CopyResult> {
    return this.perform("copy", options, { from: this.path(from), to: this.path(to) });
  }

  /** The absolute path that an existing one leads to, as commands see it. */
  async realpath(path: Path, options: CallOptions = {}): Promise<string> {
    return (await this.call("realpath", { path: this.path(path) }, options)).absolute;
  }

  async ls(path: Path = "", options: Options<"list", "path"> = {}): Promise<v1.ListResult> {
    return this.perform("list", options, { path: this.path(path) });
  }

  /** The lines that match a regular expression in ripgrep's syntax. */
  async search(
    pattern: string,
    path: Path = "",
    options: Options<"search", "pattern" | "path"> = {},
  ): Promise<v1.SearchResult> {
    return this.perform("search", options, { pattern, path: this.path(path) });
  }

  /** Gives a result as soon as the watch has begun, and then one whenever there is news. */
  async *watch(
    path: Path = "",
    options: Omit<Options<"watch", "path" | "waitMs">, "id"> = {},
  ): AsyncGenerator<v1.WatchResult, never> {
    for (let cursor: Uint8Array | undefined; ;) {
      const news = await this.perform("watch", options, {
        path: this.path(path),
        cursor,
        waitMs: 2 ** 32 - 1,
      });
      if (!cursor || news.changes.length || news.lost || news.skipped.length) yield news;
      cursor = news.cursor;
    }
  }

  /** Runs a command to its end. */
  async run(command: Command, options: RunOptions = {}): Promise<Result> {
    return this.runToEnd(options, (fields, call) =>
      this.request("exec", { ...fields, ...execOf(command) }, call),
    );
  }

  /** Runs git on the workspace's own repository. */
  async git(args: readonly Path[], options: RunOptions = {}): Promise<Result> {
    const [words, quoted] = wordsOf(args);
    return this.runToEnd(options, (fields, call) =>
      this.request("git", { ...fields, args: words, quoted }, call),
    );
  }

  /** Starts a command, or joins the one that has the `id`. */
  async start(command: Command, options: StartOptions = {}): Promise<Process> {
    return this.#start(options, (fields, call) =>
      this.request("exec", { ...fields, ...execOf(command) }, call),
    );
  }

  /** @internal */
  async runToEnd({ maxOutput, ...options }: RunOptions, request: MakeRequest): Promise<Result> {
    // Nobody can come back for a run that has no id.
    options.cancelOnDisconnect ??= !options.id;
    const process = await this.#start(options, request);
    try {
      return await process.wait({ maxOutput });
    } finally {
      await process.close();
    }
  }

  #start(options: StartOptions, make: MakeRequest): Promise<Process> {
    const { id, signal, cell, cwd = "", stdin = "", env, timeoutMs, ...rest } = options;
    const { mergeStreams: oneStream, everyByte = true, cancelOnDisconnect = false, ...fields } = rest;
    const command = {
      ...fields,
      cwd: this.path(cwd),
      env: env as Record<string, string>,
      stdin: bytesOf(stdin),
      // To the host, 0 is no limit.
      timeoutMs: timeoutMs === undefined ? undefined : Math.max(Math.ceil(timeoutMs), 1),
      caller: { everyByte, oneStream },
    };
    return Process.start(this, Object.assign(make(command, { id, cell }), { cancelOnDisconnect }), signal);
  }

  /** The `steps` that changed files, newest first: all of them, or up to a `limit`. */
  history(options: Options<"history"> = {}): Promise<v1.HistoryResult> {
    return this.perform("history", options, {});
  }

  /** One step's `patch`, or with `statOnly` its `files`. A point is a checkpoint's name, or a step's id. */
  stepDiff(point: string, options: Options<"stepDiff", "point"> = {}): Promise<v1.BranchDiffResult> {
    return this.perform("stepDiff", options, { point });
  }

  /** Names the present state and keeps it. Gives the name, by default the next of c1, c2 and so on. */
  async checkpoint(name = "", options?: CallOptions): Promise<string> {
    return (await this.call("checkpoint", { name }, options)).checkpoint;
  }

  async deleteCheckpoint(name: string, options?: CallOptions): Promise<void> {
    await this.call("checkpoint", { name, delete: true }, options);
  }

  /** Takes back what actions did to files since a point, or with `before` in that step too. It is a step itself. */
  rewind(point: string, options: Options<"rewind", "point"> = {}): Promise<v1.RewindResult> {
    return this.perform("rewind", options, { point });
  }

  /** Purges a path, and all beneath it, from every step, and keeps it out of later ones. */
  async dropHistory(path: Path, options?: CallOptions): Promise<v1.DropHistoryResult> {
    return this.call("dropHistory", { path: this.path(path) }, options);
  }

  /** Asks an operator for more, and waits unless `detach` is set. A no is not an error: look at `state`. */
  requestGrant(
    wanted: Init<v1.Policy>,
    why: string,
    options: Options<"requestGrant", "wanted" | "why"> = {},
  ): Promise<v1.Grant> {
    return this.perform("requestGrant", options, { wanted, why });
  }
}

/** Makes a request from the fields that all commands have. */
type MakeRequest = (fields: Action<"exec"> & Action<"git">, options: CallOptions) => v1.Request;

export function execOf(command: Command): Action<"exec"> {
  if (typeof command === "string") return { shell: command };
  const [argv, quoted] = wordsOf(command);
  return { argv, quoted };
}

/** Arguments for a request, and whether they had to be quoted. */
function wordsOf(words: readonly Path[]): [string[], boolean] {
  const quoted = words.some((word) => typeof word !== "string" && !isUtf8(word));
  return [words.map((word) => (quoted ? encodePath(word) : Buffer.from(word).toString())), quoted];
}

/** A host, and the ways to its workspaces. */

import { type CallOptions, Client, type Options } from "./client.js";
import { Connection } from "./connection.js";
import { encodePath, type Path } from "./paths.js";
import { type Route, wayOf } from "./route.js";
import * as v1 from "./schema/v1.js";
import { Workspace } from "./workspace.js";

type OpenOptions = Pick<Options<"open">, "policy" | "backend" | "signal">;

/** Connects to a host. The user's own is started if it does not run. */
export async function connect({ signal, ...route }: Route & { signal?: AbortSignal } = {}): Promise<Host> {
  const connection = new Connection(wayOf(route));
  await connection.connect(signal);
  return new Host(connection);
}

/** A directory's workspace, on a connection of its own that closes with it. */
export async function open(directory: Path = ".", options: OpenOptions & Route = {}): Promise<Workspace> {
  const { policy, backend, ...route } = options;
  const host = await connect(route);
  try {
    const workspace = await host.open(directory, { policy, backend, signal: route.signal });
    workspace.ownsConnection = true;
    return workspace;
  } catch (error) {
    await host.close();
    throw error;
  }
}

/** A connection to a host. Its workspaces and branches share it. An idle one does not keep Node from exiting. */
export class Host extends Client implements AsyncDisposable {
  /** Commands and branches stay as they are. */
  close(): Promise<void> {
    return this.connection.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** A directory's workspace, made on first use. It stays up while this connection does. */
  async open(path: Path = ".", options: OpenOptions = {}): Promise<Workspace> {
    const directory = this.#absolute(path);
    const info = await this.perform("open", options, { directory });
    return new Workspace(this.connection, info.name, info, directory);
  }

  /** Makes a named workspace, which runs until it is stopped. In an image, it needs no directory. */
  async create(name: string, path?: Path, options: OpenOptions & CallOptions = {}): Promise<Workspace> {
    const directory = path === undefined ? "" : this.#absolute(path);
    return new Workspace(
      this.connection,
      name,
      await this.perform("create", options, { name, directory }),
      directory,
    );
  }

  /** The workspace that has this name now, and no later one. */
  async workspace(name: string, options?: CallOptions): Promise<Workspace> {
    return new Workspace(this.connection, name, await this.call("show", { name }, options));
  }

  async workspaces(options?: CallOptions): Promise<v1.Workspace[]> {
    return (await this.call("listWorkspaces", {}, options)).workspaces;
  }

  /** Fetches an image, or brings it up to date. A workspace pulls one that is missing by itself. */
  pullImage(name: string, options: Options<"pullImage", "name"> = {}): Promise<v1.Image> {
    return this.perform("pullImage", options, { name });
  }

  async images(options?: CallOptions): Promise<v1.Image[]> {
    return (await this.call("listImages", {}, options)).images;
  }

  removeImage(name: string, options?: CallOptions): Promise<v1.Image> {
    return this.call("removeImage", { name }, options);
  }

  /** The requests that are pending or in force, or with `all` the closed ones too. `name` is a workspace's. */
  async grants(options: Options<"listGrants", "after" | "waitMs"> = {}): Promise<v1.Grant[]> {
    return (await this.perform("listGrants", options, {})).grants;
  }

  /** Each request that waits for an answer, now or later. */
  async *requests(
    options: Pick<Options<"listGrants">, "name" | "signal"> = {},
  ): AsyncGenerator<v1.Grant, never> {
    for (let after = 0n; ;) {
      const page = await this.perform("listGrants", options, { after, waitMs: 60_000 });
      yield* page.grants.filter((grant) => grant.state === v1.GrantState.PENDING);
      after = page.cursor;
    }
  }

  /** Says yes to a request, or to a `part` of it. `secrets` has a rule for each secret that it names. */
  allow(grant: v1.Grant, options: Options<"allowGrant", "name" | "request"> = {}): Promise<v1.Grant> {
    return this.perform("allowGrant", options, named(grant));
  }

  deny(grant: v1.Grant, options: Options<"denyGrant", "name" | "request"> = {}): Promise<v1.Grant> {
    return this.perform("denyGrant", options, named(grant));
  }

  revoke(grant: v1.Grant, options?: CallOptions): Promise<v1.RevokeGrantResult> {
    return this.call("revokeGrant", named(grant), options);
  }

  /** Another machine's `execctl stdio` resolves its own. `..` is left for the kernel, which knows of symlinks. */
  #absolute(path: Path): string {
    const name = Buffer.from(path);
    if (this.connection.way.via || name[0] === 0x2f || !name.length) return encodePath(name);
    return encodePath(Buffer.concat([Buffer.from(`${process.cwd()}/`), name]));
  }
}

/** A request's workspace and id, in the form that is right for root too. */
function named({ owner, workspace, request }: v1.Grant): { name: string; request: string } {
  return { name: `${owner}/${workspace}`, request };
}

/** The ways to a host. Each is a command line that ends in `execctl stdio`. */

import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { isAbsolute, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";

import { refusal } from "./error.js";

/** The way to a host. By default it is the one at `EXECD_SOCKET`, or else the user's own. */
export interface Route {
  socket?: string;
  /** A shell line or a list of words that leads to another machine, such as `ssh box`. */
  via?: string | readonly string[];
  /** The program, here or there. By default it is the one that this package carries, or else that on the PATH. */
  execctl?: string;
  /** For how long to try again after a lost connection. 30 s by default. */
  reconnectForMs?: number;
}

/** A route with all that it depends on fixed, so that a reconnection reaches the same host and means the same paths. */
export interface Way {
  program: string;
  args: string[];
  cwd: string;
  env: NodeJS.ProcessEnv;
  /** The shell line, if it leads to another machine. */
  via?: string;
  /** Where the user's own host listens, if it leads to that. */
  ownSocket?: string;
  reconnectForMs: number;
}

const RECONNECT_FOR_MS = 30_000;

export function wayOf({ socket, via, execctl, reconnectForMs = RECONNECT_FOR_MS, ...unknown }: Route): Way {
  // With a misspelt `via`, commands would run on this machine.
  refuseOptions(unknown);
  if (!(reconnectForMs >= 0)) throw new RangeError("reconnectForMs must be 0 or more");
  const common = { cwd: process.cwd(), env: { ...process.env }, reconnectForMs };
  if (via !== undefined) {
    const start = typeof via === "string" ? via.trim() : via.map(quote).join(" ");
    if (socket || !start) {
      throw refusal("invalid_request", "`via` is empty, or has a socket too", "Name one way to a host.");
    }
    const line = `${start} ${quote(execctl ?? "execctl")} stdio`;
    // Ctrl-C reaches the whole job, and the caller needs the connection to end its command.
    return { ...common, program: "/bin/sh", args: ["-c", `trap '' INT QUIT; ${line}`], via: line };
  }
  const carried = fileURLToPath(new URL("execctl", import.meta.url));
  const program = execctl ?? (existsSync(carried) ? carried : "execctl");
  if ((socket ||= common.env.EXECD_SOCKET))
    return { ...common, program, args: [`--socket=${socket}`, "stdio"] };
  return { ...common, program, args: ["stdio"], ownSocket: resolve(stateDir(), "host.sock") };
}

export function refuseOptions(unknown: object): void {
  for (const name of Object.keys(unknown)) throw new TypeError(`there is no option ${JSON.stringify(name)}`);
}

function stateDir(): string {
  const { EXECD_STATE_DIR, XDG_STATE_HOME: xdg = "" } = process.env;
  return EXECD_STATE_DIR || join(isAbsolute(xdg) ? xdg : join(homedir(), ".local/state"), "execd");
}

function quote(word: string): string {
  return /^[\w./@:-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`;
}

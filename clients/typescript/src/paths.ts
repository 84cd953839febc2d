/** Names in messages: as text, or in git's quoted form if they are not UTF-8 or start with a quote. */

import { isUtf8 } from "node:buffer";

/** A name that is not UTF-8 is given as bytes, or in the quoted form that results have. */
export type Path = string | Uint8Array;

const QUOTED = /^"((?:[^"\\]|\\[abtnvfr"\\]|\\[0-3][0-7]{2})*)"$/;
const ESCAPES: Record<string, string> = { a: "\x07", b: "\b", t: "\t", n: "\n", v: "\v", f: "\f", r: "\r" };

/** A name in the form that messages hold. */
export function encodePath(path: Path): string {
  const raw = Buffer.from(path);
  if (isUtf8(raw) && raw[0] !== 0x22) return raw.toString();
  const octal = (char: string) => `\\${char.charCodeAt(0).toString(8).padStart(3, "0")}`;
  return `"${raw.toString("latin1").replace(/[^ -~]|["\\]/g, octal)}"`;
}

/** The file name that a path in a message stands for, as `fs` takes it. */
export function decodePath(path: string): Buffer {
  const quoted = QUOTED.exec(Buffer.from(path).toString("latin1"))?.[1];
  if (quoted === undefined) return Buffer.from(path);
  const plain = (_: string, escape: string) =>
    escape.length === 3 ? String.fromCharCode(parseInt(escape, 8)) : (ESCAPES[escape] ?? escape);
  return Buffer.from(quoted.replace(/\\([0-7]{3}|.)/g, plain), "latin1");
}

/** A path for a request. An absolute one beneath one of `roots` is made relative to that. */
export function relative(path: Path, roots: readonly Buffer[]): string {
  if (typeof path === "string" && QUOTED.test(path)) return path;
  const name = Buffer.from(path).toString("latin1");
  const root = roots.find((it) => `${name}/`.startsWith(`${it.toString("latin1")}/`));
  return encodePath(root ? Buffer.from(name.slice(root.length).replace(/^\/+/, "") || ".", "latin1") : path);
}

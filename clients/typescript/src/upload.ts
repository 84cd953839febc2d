/** What is larger than a frame: content, arguments and edits. They are split as the `execd-proto` crate does it. */

import { create, toBinary } from "@bufbuild/protobuf";

import { refusal } from "./error.js";
import { commandOf } from "./messages.js";
import * as v1 from "./schema/v1.js";

/** Text, bytes, or a stream of either, such as a `Readable` or a `ReadableStream`. */
export type Source = string | Uint8Array | AsyncIterable<string | Uint8Array>;

export const MAX_PAYLOAD = 120 << 10;
/** All clients agree on these three, so each can retry another's id. Up to `INLINE` travels in its request. */
export const INLINE = 96 << 10;
const HEAD = 1024;
const FRAMING = 4;
const MAX_MORE = 32 << 20;

export function bytesOf(data: string | Uint8Array): Uint8Array {
  if (typeof data === "string") return Buffer.from(data);
  if (data instanceof Uint8Array) return data;
  throw new TypeError("data must be a string or a Uint8Array");
}

export function isStream(source: Source): source is AsyncIterable<string | Uint8Array> {
  return Symbol.asyncIterator in Object(source);
}

/** Full payloads, and then the rest, which may be empty. Each is a copy, since a stream may use its buffer again. */
export async function* chunksOf(source: Source): AsyncGenerator<Uint8Array, void> {
  let [chunk, size] = [Buffer.allocUnsafe(MAX_PAYLOAD), 0];
  for await (const part of isStream(source) ? source : [source]) {
    for (let rest = bytesOf(part); rest.length;) {
      const taken = rest.subarray(0, MAX_PAYLOAD - size);
      chunk.set(taken, size);
      [size, rest] = [size + taken.length, rest.subarray(taken.length)];
      if (size === MAX_PAYLOAD) {
        yield chunk;
        [chunk, size] = [Buffer.allocUnsafe(MAX_PAYLOAD), 0];
      }
    }
  }
  yield chunk.subarray(0, size);
}

/** What must be uploaded ahead of a request, and the request's field that is to name the upload. */
export interface Part {
  source: Source;
  name: v1.Uploaded;
}

/** Takes out of a request what would not fit a frame. */
export function splitOff(request: v1.Request): Part | undefined {
  const [{ action }, name] = [request, create(v1.UploadedSchema)];
  if (action.case === "write" || action.case === "patch") {
    const { content } = action.value;
    if (content?.source.case !== "data" || content.source.value.length <= INLINE) return undefined;
    const source = content.source.value;
    content.source = { case: "upload", value: name };
    return { source, name };
  }
  const source =
    action.case === "edit" ? splitEdit(action.value, name) : splitCommand(commandOf(request), name);
  if (!source) return undefined;
  if (source.length > MAX_MORE) {
    const message = `the arguments or edits are more than ${MAX_MORE} bytes`;
    throw refusal("too_large", message, "Send them in parts, or put them in a file.");
  }
  request.needs.push("more");
  return { source, name };
}

function splitEdit(edit: v1.Edit, more: v1.Uploaded): Uint8Array | undefined {
  const whole = toBinary(v1.EditSchema, edit);
  if (whole.length <= INLINE || edit.edits.some((it) => it.more)) return undefined;
  edit.edits = [create(v1.ReplacementSchema, { path: edit.edits[0]?.path, more })];
  return whole;
}

function splitCommand(command: v1.Exec | v1.Git | undefined, more: v1.Uploaded): Uint8Array | undefined {
  if (!command || command.more) return undefined;
  const words = "args" in command ? command.args : [...command.argv, command.shell];
  if (command.stdin.length + size([...words, ...Object.entries(command.env).flat()]) <= INLINE)
    return undefined;
  let rest;
  if ("args" in command) {
    rest = toBinary(v1.GitSchema, create(v1.GitSchema, { args: tail(command.args) }));
  } else {
    const { read } = new TextEncoder().encodeInto(command.shell, new Uint8Array(HEAD));
    const shell = command.shell.slice(read);
    command.shell = command.shell.slice(0, read);
    rest = toBinary(v1.ExecSchema, create(v1.ExecSchema, { argv: tail(command.argv), shell }));
  }
  if (!rest.length) return undefined;
  command.more = more;
  return rest;
}

function size(texts: string[]): number {
  return texts.reduce((sum, text) => sum + Buffer.byteLength(text) + FRAMING, 0);
}

/** Takes out the words that follow the head, which has at least one. */
function tail(words: string[]): string[] {
  let end = 0;
  const past = words.findIndex((word) => (end += size([word])) > HEAD);
  return past < 0 ? [] : words.splice(Math.max(past, 1));
}

/** The one kind of error. */

import { create } from "@bufbuild/protobuf";

import * as v1 from "./schema/v1.js";

/** An action was refused or failed. A command that exits badly is no error. */
export class ExecdError extends Error {
  override readonly name = "ExecdError";
  readonly code: string;
  /** Whether the change was made. */
  readonly effect: "none" | "applied" | "unknown";
  readonly retry: "never" | "later" | "after_change";
  /** A move that the caller can make. */
  readonly next: string;
  /** Facts for programs, such as `path`, or `errno` with a name like `ENOENT`. */
  readonly details: Record<string, string>;
  /** The action's id. Sending it again under this id cannot run it twice. */
  readonly id: string;
  readonly #proto: v1.Error;

  constructor(proto: v1.Error, id = "") {
    super(proto.message);
    const { effect, retry } = proto;
    this.code = proto.code;
    this.effect = effect === v1.Effect.NONE ? "none" : effect === v1.Effect.APPLIED ? "applied" : "unknown";
    this.retry =
      retry === v1.Retry.LATER ? "later" : retry === v1.Retry.AFTER_CHANGE ? "after_change" : "never";
    this.next = proto.next;
    this.details = proto.details;
    this.id = id;
    this.#proto = proto;
  }

  override toString(): string {
    return `error[${this.code}]: ${this.message}\nnext: ${this.next}`;
  }

  /** @internal The same error, as it concerns another action. */
  about(id: string, effect: v1.Effect): ExecdError {
    return new ExecdError({ ...this.#proto, effect }, id);
  }
}

export function refusal(
  code: string,
  message: string,
  next: string,
  retry = v1.Retry.AFTER_CHANGE,
): ExecdError {
  return new ExecdError(create(v1.ErrorSchema, { code, message, next, retry, effect: v1.Effect.NONE }));
}

export function disconnected(
  message: string,
  next = "Send the same id again; it will not run twice.",
): ExecdError {
  return refusal("disconnected", message, next, v1.Retry.LATER);
}

export function hasCode(error: unknown, code: string): error is ExecdError {
  return error instanceof ExecdError && error.code === code;
}

/** For a promise whose failure is met elsewhere, or changes nothing. */
export function ignore(): void {}

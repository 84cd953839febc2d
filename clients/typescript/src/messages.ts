/** The schema's actions by name, and messages made from plain objects. */

import type { DescField, DescMessage, Message, MessageShape } from "@bufbuild/protobuf";
import { reflect, type ReflectMessage } from "@bufbuild/protobuf/reflect";

import { ExecdError, refusal } from "./error.js";
import * as v1 from "./schema/v1.js";

/** A message as a caller writes it. Any field may be left out, and a 64-bit one may be a number. */
export type Init<T> = T extends bigint
  ? bigint | number
  : T extends readonly (infer Item)[]
    ? readonly Init<Item>[]
    : T extends Message
      ? { [Name in Exclude<keyof T, keyof Message>]?: Init<T[Name]> | undefined }
      : T extends { case: string; value: infer Value }
        ? { case: T["case"]; value: Init<Value> }
        : T;

export type ActionName = NonNullable<v1.Request["action"]["case"]>;
export type Action<Name extends ActionName> = Init<Extract<v1.Request["action"], { case: Name }>["value"]>;
export type ResultOf<Name extends ActionName> = Extract<v1.Reply["result"], { case: Name }>["value"];

/**
 * Makes a message, and throws for a field that it lacks or a value of the wrong type. The library's `create` would
 * drop the one and convert the other, and a misspelt `hide` must not leave a file in sight.
 */
export function build<Desc extends DescMessage>(schema: Desc, init: object): MessageShape<Desc> {
  return fill(schema, init).message as MessageShape<Desc>;
}

function fill(schema: DescMessage, init: unknown): ReflectMessage {
  const message = reflect(schema);
  for (let [name, value] of entries(schema.name, init)) {
    if (schema.oneofs.some((oneof) => oneof.localName === name)) {
      ({ case: name, value } = value as { case: string; value: unknown });
      if (name === undefined && value === undefined) continue;
    }
    const field = schema.fields.find((it) => it.localName === name);
    if (!field) throw new TypeError(`${schema.name} has no field ${JSON.stringify(name)}`);
    if (field.fieldKind === "list") {
      if (!Array.isArray(value)) throw new TypeError(`${schema.name}.${name} must be an array`);
      for (const item of value) message.get(field).add(filled(field, item));
    } else if (field.fieldKind === "map") {
      for (const [key, item] of entries(name, value)) message.get(field).set(key, filled(field, item));
    } else {
      message.set(field, filled(field, value));
    }
  }
  return message;
}

function filled(field: DescField, value: unknown): unknown {
  return field.message ? fill(field.message, value) : value;
}

function entries(what: string, init: unknown): [string, unknown][] {
  if (typeof init !== "object" || init === null || Symbol.iterator in init) {
    throw new TypeError(`${what} must be a plain object`);
  }
  const isOwn = (name: string) => name !== "$typeName" && name !== "$unknown";
  return Object.entries(init).filter(([name, value]) => value !== undefined && isOwn(name));
}

/** A reply's result. Its error is thrown. */
export function resultOf<Name extends ActionName>({ id, result }: v1.Reply): ResultOf<Name> {
  if (result.case === "error") throw new ExecdError(result.value, id);
  if (result.case) return result.value as ResultOf<Name>;
  throw refusal("internal", "the reply has no known result", "Upgrade this package.").about(
    id,
    v1.Effect.UNKNOWN,
  );
}

export function errorOf({ result }: v1.Reply): v1.Error | undefined {
  return result.case === "error" ? result.value : undefined;
}

/** The command that a request starts. */
export function commandOf({ action }: v1.Request): v1.Exec | v1.Git | undefined {
  if (action.case === "exec" || action.case === "git") return action.value;
  return action.case === "runHeld" ? action.value.exec : undefined;
}

/** Results that come in pages. An action is known to have them by its fields, so a new one needs no line here. */

import { isMessage } from "@bufbuild/protobuf";

import * as v1 from "./schema/v1.js";

type Fields = Record<string, unknown>;

/** The action that asks for the next page, if there is one. */
export function nextPage(action: Fields, page: Fields): Fields | undefined {
  const { cursor } = page;
  // A feed has a cursor even when it has nothing more for now, and a watch always has one.
  if ("after" in action && "more" in page)
    return page.more ? { ...action, after: cursor, waitMs: 0 } : undefined;
  if (!(cursor instanceof Uint8Array ? cursor.length : cursor) || isMessage(page, v1.WatchResultSchema)) {
    return undefined;
  }
  if (isMessage(action, v1.HistorySchema) && isMessage(page, v1.HistoryResultSchema) && action.limit) {
    // Its limit is for all of its pages together.
    const limit = action.limit - page.steps.length;
    return limit > 0 ? { ...action, cursor, limit } : undefined;
  }
  return { ...action, cursor };
}

/** Adds the later pages to the first, whose own totals and digest stay. */
export function join(whole: Fields, later: Fields[]): void {
  for (const [name, first] of Object.entries(whole)) {
    const rest = later.map((page) => page[name]);
    if (name === "cursor" || name === "more") whole[name] = rest.at(-1);
    else if (first instanceof Uint8Array) whole[name] = Buffer.concat([first, ...(rest as Uint8Array[])]);
    // Each page repeats the lists of plain values.
    else if (Array.isArray(first)) rest.flat().forEach((item) => isMessage(item) && append(first, item));
  }
}

function append(items: unknown[], item: unknown): void {
  const last = items.at(-1);
  if (
    isMessage(item, v1.SearchFileSchema) &&
    isMessage(last, v1.SearchFileSchema) &&
    last.path === item.path
  ) {
    last.lines.push(...item.lines);
  } else if (
    isMessage(item, v1.RepoFileDiffSchema) &&
    isMessage(last, v1.RepoFileDiffSchema) &&
    item.continued
  ) {
    last.patch = Buffer.concat([last.patch, item.patch]);
  } else if (isMessage(item, v1.SkippedSchema)) {
    const same = (items as v1.Skipped[]).find((it) => it.reason === item.reason);
    if (same) same.count += item.count;
    else items.push(item);
  } else {
    items.push(item);
  }
}

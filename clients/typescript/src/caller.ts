/** What a request tells of this process. `execctl stdio` adds the rest, from what it inherited. */

import { readFileSync } from "node:fs";

import { create } from "@bufbuild/protobuf";

import { commandOf } from "./messages.js";
import type { Way } from "./route.js";
import * as v1 from "./schema/v1.js";

/** The variables that this machine decides for a command on another. */
const FOR_FAR_COMMAND = /^(TERM|COLORTERM|EMAIL|LANG|LANGUAGE|TZ|(LC|GIT_AUTHOR|GIT_COMMITTER)_.*)$/;
const CHANGES = ["write", "patch", "edit", "mkdir", "remove", "rename", "copy", "rewind"];
/** Time enough to connect again on this machine, and the most that a host grants. */
const LOCAL_GRACE_MS = 2000;
const MAX_GRACE_MS = 60_000;

export function complete(request: v1.Request, way: Way): void {
  const [{ action }, command] = [request, commandOf(request)];
  // To the host a dropped link looks like a caller that exited, so it must wait while we reconnect.
  if (request.cancelOnDisconnect) {
    request.cancelAfterMs = way.via ? Math.ceil(Math.min(way.reconnectForMs, MAX_GRACE_MS)) : LOCAL_GRACE_MS;
  }
  if (command || CHANGES.includes(action.case ?? "")) request.umask ??= umask();
  if (command && way.via) {
    const { env } = (command.caller ??= create(v1.CallerSchema));
    for (const [name, value = ""] of Object.entries(process.env)) {
      if (FOR_FAR_COMMAND.test(name)) env[name] ??= value;
    }
  }
  // An older host would drop these fields, and do something else.
  if (action.case === "write" && action.value.symlink) request.needs.push("symlink");
  if (action.case === "copy" && action.value.noFollow) request.needs.push("no_follow");
  if (action.case === "open" || action.case === "create" || action.case === "rebuild") {
    addSecrets(action.value, action.value.policy?.secrets);
    if (action.value.policy?.image) request.needs.push("pull_image");
  } else if (action.case === "allowGrant") {
    addSecrets(action.value, action.value.secrets);
  }
}

/** Gives each secret that has no value that of the variable of its name. */
function addSecrets(action: { caller?: v1.Caller }, rules: string[] = []): void {
  for (const name of rules.map((rule) => rule.replace(/[:@].*/s, ""))) {
    const value = process.env[name];
    if (value) (action.caller ??= create(v1.CallerSchema)).secrets[name] ??= value;
  }
}

/** `process.umask` reads the mask only by setting it, which other threads would see. */
function umask(): number | undefined {
  try {
    const found = /^Umask:\t(\d+)/m.exec(readFileSync("/proc/self/status", "latin1"))?.[1];
    return found === undefined ? undefined : parseInt(found, 8);
  } catch {
    return undefined;
  }
}

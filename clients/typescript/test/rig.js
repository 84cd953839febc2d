// Each file of tests has a home and a host of its own. `execctl` must be on the PATH.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { connect, ExecdError, open } from "execd-client";

const PATIENCE_MS = 60_000;
const scratch = fs.realpathSync(fs.mkdtempSync(join(tmpdir(), "execd-")));

export const directory = () => fs.mkdtempSync(join(scratch, "d"));

process.env.HOME = directory();
for (const name of ["EXECD_SOCKET", "EXECD_STATE_DIR", "XDG_STATE_HOME"]) delete process.env[name];
process.on("exit", () => {
  spawnSync("execctl", ["shutdown"]);
  // An overlay's work directory has mode 0.
  spawnSync("chmod", ["-R", "u+rwX", scratch]);
  fs.rmSync(scratch, { recursive: true });
});

/** A workspace in a new directory, which is closed after the test. */
export async function workspace(t, options) {
  const opened = await open(directory(), options);
  t.after(() => opened.close());
  return opened;
}

export async function host(t, route) {
  const connected = await connect(route);
  t.after(() => connected.close());
  return connected;
}

export const onDisk = (tree, name) => fs.readFileSync(join(tree.directory, name), "utf8");
export const has = (tree, name) => fs.existsSync(join(tree.directory, name));

export async function refused(code, call) {
  const error = await call.then(
    () => assert.fail(`not refused with ${code}`),
    (error) => error,
  );
  assert(error instanceof ExecdError && error.code === code, error);
  return error;
}

export async function eventually(holds) {
  for (const deadline = Date.now() + PATIENCE_MS; !(await holds()); await sleep(5))
    assert(Date.now() < deadline);
}

export const isIdle = async (tree) => (await tree.call("ps", {})).running === 0;

export async function collect(stream) {
  const parts = [];
  for await (const part of stream) parts.push(part.data ?? part);
  return Buffer.concat(parts);
}

/** A login, as `via`, whose link can be cut. */
export function login() {
  const notes = directory();
  const pids = () => fs.readFileSync(join(notes, "pids"), "utf8").trim().split("\n").map(Number);
  return {
    via: [process.execPath, new URL("login.js", import.meta.url).pathname, notes],
    /** The next reply to this action is lost, with its link. */
    lose: (action) => fs.writeFileSync(join(notes, `lose-${action}`), ""),
    /** While it is down, no link can be made. */
    down: (is) => (is ? fs.writeFileSync(join(notes, "down"), "") : fs.rmSync(join(notes, "down"))),
    hasRefused: () => fs.existsSync(join(notes, "refused")),
    cut: () => process.kill(pids().at(-1), "SIGKILL"),
    count: () => pids().length,
  };
}

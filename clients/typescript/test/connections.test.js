import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { test } from "node:test";

import { connect } from "execd-client";

import { directory, eventually, has, host, isIdle, login, onDisk, refused, workspace } from "./rig.js";

test("a host that cannot be had says why", async () => {
  assert.match((await refused("disconnected", connect({ socket: "/none" }))).next, /execctl serve/);
  assert.match((await refused("not_found", connect({ execctl: "/none" }))).next, /Install/);
  for (const [via, why] of [
    ["echo no route >&2; false", /no route$/],
    ["true", /`true execctl stdio`: it ended without a word/],
    ["cat #", /echoes/],
    ["yes", /not the protocol/],
  ]) {
    assert.match((await refused("disconnected", connect({ via }))).message, why);
  }
  await refused("invalid_request", connect({ via: " " }));
  await assert.rejects(connect({ via: "exec sleep 600 #", signal: AbortSignal.timeout(1) }), {
    name: "TimeoutError",
  });
});

test("a lost reply is asked for again under its id", async (t) => {
  const [link, data, actions] = [
    login(),
    randomBytes(2_000_000),
    "open upload write output input exec read".split(" "),
  ];
  actions.forEach(link.lose);
  const tree = await workspace(t, { via: link.via });
  assert((await tree.write("a", data, { onlyIf: { require: { case: "absent", value: true } } })).created);
  assert(data.equals((await tree.run("echo x >> runs; cat", { stdin: data })).stdout));
  assert(data.equals(await tree.read("a")));
  assert.deepEqual([onDisk(tree, "runs"), link.count()], ["x\n", actions.length + 1]);
});

test("giving up says what is known", async (t) => {
  const link = login();
  const tree = await workspace(t, { via: link.via, reconnectForMs: 0 });
  link.lose("mkdir");
  const error = await refused("disconnected", tree.mkdir("a"));
  assert.deepEqual([error.effect, error.retry], ["unknown", "later"]);
  link.down(true);
  assert.equal((await refused("disconnected", tree.mkdir("b"))).effect, "none");
  link.down(false);
  assert((await tree.reply("mkdir", { path: "a" }, { id: error.id })).replayed);
  await tree.close();
  assert.equal((await refused("disconnected", tree.mkdir("b"))).effect, "none");
});

test("a call that is aborted while the link is down is never sent", async (t) => {
  const [link, stop] = [login(), new AbortController()];
  const tree = await workspace(t, { via: link.via });
  link.down(true);
  link.cut();
  const kept = tree.mkdir("kept");
  await eventually(link.hasRefused);
  const aborted = tree.mkdir("aborted", { signal: stop.signal });
  stop.abort();
  await assert.rejects(aborted, { name: "AbortError" });
  link.down(false);
  await kept;
  await tree.ls();
  assert(!has(tree, "aborted"));
});

for (const lost of ["narrow", "mkdir"]) {
  test(`a narrowed client never comes back wider after a lost ${lost}`, async (t) => {
    const link = login();
    const agent = await host(t, { via: link.via });
    const tree = await agent.open(directory());
    link.lose(lost);
    await tree.narrow();
    await tree.mkdir("a");
    await refused("denied", agent.workspaces());
    link.cut();
    await refused("denied", agent.workspaces());
    assert.equal(link.count(), 3);
  });
}

test("a narrow gains no later workspace of its name", async (t) => {
  const [operator, link] = [await host(t), login()];
  const failed = await host(t, { via: link.via });
  await refused("not_found", failed.call("narrow", { name: "w" }));
  const first = await operator.create("w", directory());
  link.cut();
  await refused("denied", failed.call("mkdir", { path: "a" }));

  const agent = await host(t, { via: link.via });
  await (await agent.workspace("w")).narrow();
  await first.destroy();
  await operator.create("w", first.directory);
  link.cut();
  await refused("stale_workspace", agent.call("mkdir", { path: "a" }));
  assert(!has(first, "a"));
});

test("nothing runs under a policy that took over meanwhile", async (t) => {
  const [link, other] = [login(), await connect()];
  const tree = await workspace(t, { via: link.via, policy: {} });
  link.cut();
  await eventually(() =>
    other.open(tree.directory, { policy: { writableGitConfig: true } }).catch(() => false),
  );
  await refused("busy", tree.mkdir("a"));
  assert(!has(tree, "a"));
  await other.close();
  await eventually(() => tree.mkdir("a").catch(() => false));
});

test("a killed host is started again, and runs nothing twice", async (t) => {
  const tree = await workspace(t);
  const running = await tree.start("echo x >> runs; echo up; sleep 600");
  await running.waitFor("up");
  let { pid } = await tree.call("show", { name: tree.name });
  const isHost = () => fs.readFileSync(`/proc/${pid}/cmdline`, "utf8").includes("\0serve\0");
  while (!isHost()) pid = Number(/^PPid:\t(\d+)/m.exec(fs.readFileSync(`/proc/${pid}/status`, "utf8"))[1]);
  process.kill(pid, "SIGKILL");
  assert.equal((await refused("outcome_unknown", running.wait())).effect, "unknown");
  assert.equal(await tree.readText("runs"), "x\n");
});

test("a host that was shut down is started only for new work", async (t) => {
  const operator = await host(t);
  const waiting = operator.call("log", { after: 1n << 40n, waitMs: 60_000 });
  await operator.workspaces();
  execFileSync("execctl", ["shutdown"]);
  assert.match((await refused("disconnected", waiting)).message, /shut down/);
  await operator.workspaces();
});

test("a program exits by itself once nothing is asked, and Ctrl-C spares its link", async (t) => {
  const tree = await workspace(t);
  const program = `
    const tree = await (await import("execd-client")).open(process.argv[1], { reconnectForMs: 0 });
    const stop = new AbortController();
    process.once("SIGINT", () => stop.abort());
    const running = await tree.start("sleep 600", { signal: stop.signal });
    process.kill(0, "SIGINT");
    console.log(await running.wait().catch((error) => error.name));`;
  const args = ["--wait", process.execPath, "--input-type=module", "-e", program, tree.directory];
  assert.equal(
    execFileSync("setsid", args, { cwd: new URL(".", import.meta.url), encoding: "utf8" }),
    "AbortError\n",
  );
  await eventually(() => isIdle(tree));
});

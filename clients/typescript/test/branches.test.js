import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { test } from "node:test";

import { v1 } from "execd-client";

import { directory, has, host, onDisk, refused, workspace } from "./rig.js";

test("a branch holds its changes until they are committed, and gives them back", async (t) => {
  const tree = await workspace(t);
  const branch = await tree.branch({ id: "made" });
  assert.equal((await tree.branch({ id: "made" })).name, branch.name);
  await branch.run("echo one > a; seq 100000 > b");
  assert(!has(tree, "a"));
  assert.deepEqual(
    (await branch.changes()).changes.map((it) => it.path),
    ["a", "b"],
  );
  assert.match(String(await branch.diff()), /\+one\n[^]*\+100000\n$/);
  assert.equal((await branch.diffStat({ paths: ["a"] })).files.length, 1);
  await assert.rejects(branch.commit({ paths: [] }), TypeError);
  await branch.commit({ paths: [`${tree.directory}/a`] });
  assert.deepEqual([has(tree, "a"), has(tree, "b")], [true, false]);
  await branch.undo();
  assert(!has(tree, "a"));
  await branch.abort();
  assert.deepEqual(await tree.branches(), []);
});

test("a branch's object never acts in a later one of its name", async (t) => {
  const tree = await workspace(t);
  const old = await tree.branch({ name: "work" });
  await old.abort();
  await (await tree.branch({ name: "work" })).write("new", "");
  await assert.rejects(old.mkdir("stray"), { effect: "none" });
  await old.commit().catch(() => {});
  assert.deepEqual(
    (await (await tree.openBranch("work")).ls()).entries.map((it) => it.path),
    ["new"],
  );
  assert(!has(tree, "new"));
});

test("a held run is decided by how it ends, after all of its output", async (t) => {
  const tree = await workspace(t);
  const good = await tree.runHeld("touch good; seq 500000");
  assert(good.ok && good.text.endsWith("\n500000\n") && has(tree, "good"));
  assert(!(await tree.runHeld("touch bad; false")).ok && !has(tree, "bad"));
  const risky = await tree.runHeld("touch .envrc");
  assert.deepEqual([risky.ok, risky.proto.notCommitted.code], [false, "sensitive"]);
});

test("history is rewound, and forked", async (t) => {
  const tree = await workspace(t);
  await refused("unsupported", tree.history());
  await tree.setHistory();
  await tree.write("file", "one\n");
  const point = await tree.checkpoint();
  const { id } = await tree.run("echo two > file");
  assert.deepEqual(
    (await tree.history({ limit: 1 })).steps.map((it) => it.id),
    [id],
  );
  assert.match(Buffer.from((await tree.stepDiff(id)).patch).toString(), /-one\n\+two/);
  await tree.rewind(point);
  assert.equal(onDisk(tree, "file"), "one\n");

  const branch = await tree.branch();
  await branch.write("file", "prepared");
  await branch.checkpoint("ready");
  await branch.remove("file");
  assert.equal(
    await (await branch.fork({ point: "ready", limits: { tmpBytes: 1 << 24 } })).readText("file"),
    "prepared",
  );
});

test("a branch is carried to another checkout", async (t) => {
  const [here, there, data] = [await workspace(t), await workspace(t), randomBytes(1_000_000)];
  const branch = await here.branch();
  await branch.write("file", data);
  const { manifest, stream } = await branch.export();
  assert.equal(manifest.paths, 1n);
  await there.importBranch("carried", stream);
  assert(data.equals(await (await there.openBranch("carried")).read("file")));
});

test("an agent asks, and an operator allows, revokes and denies", async (t) => {
  const [agent, operator, data] = [await workspace(t), await host(t), directory()];
  fs.writeFileSync(`${data}/file`, "granted");
  await agent.narrow();
  const [requests, cat] = [operator.requests({ name: agent.name }), () => agent.run(["cat", `${data}/file`])];
  const { walls } = await cat();
  const asking = agent.requestGrant(walls[0].grant, "to load it");
  const request = (await requests.next()).value;
  await operator.allow(request, { note: "fine" });
  assert.deepEqual([(await asking).state, (await cat()).text], [v1.GrantState.ALLOWED, "granted"]);
  await operator.revoke((await operator.grants({ name: agent.name }))[0]);
  assert(!(await cat()).ok);
  const again = agent.requestGrant({ allowRead: [data] }, "once more");
  await operator.deny((await requests.next()).value);
  assert.equal((await again).state, v1.GrantState.DENIED);
});

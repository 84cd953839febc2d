import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { Readable } from "node:stream";
import { test } from "node:test";

import { v1 } from "execd-client";

import { collect, eventually, has, isIdle, onDisk, refused, workspace } from "./rig.js";

const seq = (last) => execFileSync("seq", [String(last)], { maxBuffer: Infinity });

test("a result says how the command ended", async (t) => {
  const tree = await workspace(t);
  const ran = await tree.run('echo "$A"; echo err >&2; exit 3', { env: { A: "out", B: undefined } });
  assert.deepEqual([ran.text, String(ran.stderr), ran.exitCode, ran.ok], ["out\n", "err\n", 3, false]);
  assert.equal((await tree.run("echo 1; echo 2 >&2; echo 3", { mergeStreams: true })).text, "1\n2\n3\n");
  assert.equal((await tree.run(["no-such-program"])).exitCode, 127);
  assert.equal((await tree.run("sleep 600", { timeoutMs: 0 })).exitCode, 124);
  assert((await tree.git(["init", "-q"])).ok && has(tree, ".git"));
  await refused("not_found", tree.run("true", { cwd: "none" }));
});

test("an id runs once, and another command under it sees none of its output", async (t) => {
  const tree = await workspace(t);
  const run = () => tree.run("echo x >> runs; echo out", { id: "once" });
  const results = [...(await Promise.all([run(), run()])), await run()];
  assert.deepEqual(
    results.map((it) => [it.text, it.replayed]),
    [
      ["out\n", false],
      ["out\n", true],
      ["out\n", true],
    ],
  );
  await refused("id_conflict", tree.start("cat", { id: "once" }));
  assert.equal(onDisk(tree, "runs"), "x\n");
});

test("another stdin is another request, however large", async (t) => {
  const tree = await workspace(t);
  const run = (letter) => tree.run("tail -c 1", { id: "fed", stdin: letter.repeat(100_000) });
  assert.deepEqual([(await run("a")).text, (await run("a")).replayed], ["a", true]);
  await refused("id_conflict", run("b"));
});

test("a command gets the caller's PATH, locale and umask, and none of its other variables", async (t) => {
  Object.assign(process.env, { API_TOKEN: "made-up", LC_PAPER: "C" });
  const [tree, umask] = [await workspace(t), process.umask(0o077)];
  t.after(() => process.umask(umask));
  assert.equal((await tree.run('echo "$LC_PAPER/$API_TOKEN"; umask')).text, "C/\n0077\n");
  assert.equal((await tree.write("private", "")).mode, 0o600);
  assert.equal(
    (await tree.run('echo "$PATH"')).text,
    execFileSync("execctl", ["-C", tree.directory, "run", "--", "printenv", "PATH"], { encoding: "utf8" }),
  );
});

test("input, output and arguments have any size", async (t) => {
  const [tree, stdin] = [await workspace(t), randomBytes(3_000_000)];
  assert(stdin.equals((await tree.run("cat", { stdin })).stdout));
  const words = Array.from({ length: 20_000 }, (_, n) => `wörd-${n}`);
  assert.equal((await tree.run(["echo", ...words], { id: "long" })).text, `${words.join(" ")}\n`);
  const again = ["-C", tree.directory, "--id", "long", "--json", "run", "--", "echo", ...words];
  assert(JSON.parse(execFileSync("execctl", again, { stdio: ["ignore"], maxBuffer: Infinity })).replayed);
  const line = `echo ${"é".repeat(55_000)}`;
  assert.equal((await tree.runHeld(line)).text, `${line.slice(5)}\n`);
  assert.equal((await tree.call("ps", {})).unread, 0);
});

test("output that was cut is never taken for the whole", async (t) => {
  const whole = seq(200_000);
  const ran = await (await workspace(t)).run("seq 200000", { maxOutput: 300_000 });
  assert.equal(ran.omittedBytes, whole.length - 300_000);
  for (const name of ["stdout", "stderr", "text"]) assert.throws(() => ran[name], { code: "too_large" });
  let at = 0;
  for (const { gapBytes, data } of ran.output) {
    assert(data.equals(whole.subarray((at += gapBytes), (at += data.length))));
  }
  assert.equal(at, whole.length);
});

test("a small limit keeps the head too", async (t) => {
  const { output } = await (await workspace(t)).run("seq 200000", { maxOutput: 14 });
  assert.equal(Buffer.concat(output.map((it) => it.data)).toString(), "1\n2\n3\n4200000\n");
});

test("a started command streams both ways, and waits for its reader", async (t) => {
  const tree = await workspace(t);
  const counter = await tree.start("seq 2000000");
  await eventually(async () => (await tree.call("ps", { command: counter.id })).commands[0].held);
  assert(seq(2_000_000).equals(await collect(Readable.from(counter))));

  const [cat, data] = [await tree.start("cat", { keepStdin: true }), randomBytes(3_000_000)];
  await cat.write("ready\n");
  assert.equal((await cat.waitFor("rea.y")).matched, "ready");
  assert.equal((await cat.waitFor("never", { timeoutMs: 1 })).reason, v1.WaitReason.DEADLINE);
  await cat.write(Readable.from([data, data]), { close: true });
  assert(Buffer.concat([Buffer.from("ready\n"), data, data]).equals((await cat.wait()).stdout));
});

test("a terminal is shown, and signalled", async (t) => {
  const shown = await (await workspace(t)).start("printf 'a\\rb'; exec sleep 600", { tty: true });
  await shown.waitFor("b");
  assert.equal(await shown.screen(), "b");
  await shown.signal("SIGTERM");
  assert.equal((await shown.wait()).exitCode, 143);
});

test("an abort ends a run, unless that has an id to come back with", async (t) => {
  const tree = await workspace(t);
  const aborted = async (name, options) => {
    const stop = new AbortController();
    const running = tree.run(`touch ${name}; until [ -e go ]; do sleep 0.01; done; echo done`, {
      ...options,
      signal: stop.signal,
    });
    await eventually(() => has(tree, name));
    stop.abort();
    await assert.rejects(running, { name: "AbortError" });
  };
  await aborted("first");
  await eventually(() => isIdle(tree));
  await aborted("second", { id: "kept" });
  fs.writeFileSync(`${tree.directory}/go`, "");
  const again = await tree.run("touch second; until [ -e go ]; do sleep 0.01; done; echo done", {
    id: "kept",
  });
  assert.deepEqual([again.text, again.replayed], ["done\n", true]);

  await (await tree.start("sleep 600")).close();
  await eventually(() => isIdle(tree));
});

test("a secret's value comes from the environment, and no command sees it", async (t) => {
  process.env.LATE_TOKEN = "made-up-value-of-some-length";
  const tree = await workspace(t, { policy: { secrets: ["LATE_TOKEN@example.test"] } });
  const { text } = await tree.run("printenv LATE_TOKEN");
  assert(text.trim() && !text.includes("made-up"), text);
});

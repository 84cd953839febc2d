import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { Readable } from "node:stream";
import { test } from "node:test";

import { decodePath, open, v1 } from "execd-client";

import { collect, directory, has, onDisk, refused, workspace } from "./rig.js";

test("files are written, changed, moved and read", async (t) => {
  const tree = await workspace(t);
  await tree.write(`${tree.directory}/a/b`, "\ufeffone\r\ntwo", { mode: 0o600 });
  await tree.edit("a/b", "one\ntwo", "1\n2");
  assert.equal(onDisk(tree, "a/b"), "\ufeff1\r\n2");
  assert.equal(await tree.readText("a/b", { firstLine: 2 }), "2");
  await tree.patch("--- /dev/null\n+++ b/c\n@@ -0,0 +1 @@\n+new\n");
  await tree.copy("a", "d", { recursive: true });
  await tree.rename("c", "e");
  await tree.remove("a", { recursive: true });
  await tree.mkdir("f");
  const { entries } = await tree.ls("", { recursive: true });
  assert.deepEqual(
    entries.map((it) => it.path),
    ["d", "d/b", "e", "f"],
  );
  assert.equal((await tree.stat("d/b")).mode, 0o600);
  assert.equal(await tree.realpath("d/../e"), `${tree.directory}/e`);
  await tree.write("/tmp/note", "private", { cell: true });
  assert.equal((await tree.run("cat /tmp/note")).text, "private");
});

test("an error keeps its code, effect, retry and next", async (t) => {
  const tree = await workspace(t);
  const error = await refused("not_found", tree.read("none"));
  assert.deepEqual([error.effect, error.retry, error.details.errno], ["none", "after_change", "ENOENT"]);
  assert.match(String(error), /^error\[not_found\]: .*\nnext: ./);
  await refused("outside_workspace", tree.read(`${tree.directory}-beside/file`));
  await refused("invalid_request", tree.mkdir("a", { id: "x".repeat(129) }));
});

test("a misspelt field or a value of the wrong type does nothing", async (t) => {
  const tree = await workspace(t);
  await tree.write("kept", "kept");
  for (const call of [
    () => open(directory(), { policy: { hidden: [".env"] } }),
    () => open(directory(), { policy: { hide: ".env" } }),
    () => open(directory(), { policy: null }),
    () => open(directory(), { ssh: "box" }),
    () => tree.run("rm kept", { timeout: 1 }),
    () => tree.run("rm kept", { env: new Map([["A", "b"]]) }),
    () => tree.call("remove", { path: "kept" }, { ID: "once" }),
    () => tree.remove("kept", { recursive: "false" }),
    () => tree.remove("kept", { onlyIf: { require: { case: "sha", value: "0" } } }),
    () => tree.write("kept", undefined),
    () => tree.write("kept", Readable.from([1])),
    () => tree.edit("kept", "kept"),
    () => tree.runHeld("rm kept", { onSuccess: "comit" }),
  ]) {
    await assert.rejects(call, Error, String(call));
  }
  assert.equal(onDisk(tree, "kept"), "kept");
});

test("content of any size goes whole or as a stream", async (t) => {
  const tree = await workspace(t);
  for (const size of [0, 96 << 10, (96 << 10) + 1, 120 << 10, 2_000_001]) {
    const data = randomBytes(size);
    await tree.write("whole", data, { id: `write-${size}` });
    assert(data.equals(await tree.read("whole")));
    await tree.write("streamed", tree.readStream("whole"));
    await tree.write("web", Readable.toWeb(fs.createReadStream(`${tree.directory}/streamed`)));
    assert(data.equals(await collect(tree.readStream("web"))));
  }
  // The id is bound to the content, and is the same request for any client.
  const input = fs.readFileSync(`${tree.directory}/whole`);
  const again = ["-C", tree.directory, "--id", "write-2000001", "--json", "write", "whole"];
  assert(JSON.parse(execFileSync("execctl", again, { input })).replayed);
  await refused("id_conflict", tree.write("whole", randomBytes(input.length), { id: "write-2000001" }));
});

test("a stream that fails or stalls leaves the file as it was", async (t) => {
  const [tree, stop] = [await workspace(t), new AbortController()];
  await tree.write("file", "old");
  async function* source(end) {
    yield randomBytes(500_000);
    await end();
  }
  await assert.rejects(
    tree.write(
      "file",
      source(() => Promise.reject(new Error("broke"))),
    ),
    /broke/,
  );
  const stalling = source(() => new Promise(() => setImmediate(() => stop.abort())));
  await assert.rejects(tree.write("file", stalling, { signal: stop.signal }), { name: "AbortError" });
  assert.equal(onDisk(tree, "file"), "old");
});

test("a file that changes under a stream is a conflict", async (t) => {
  const tree = await workspace(t);
  await tree.write("file", randomBytes(400_000));
  const stream = tree.readStream("file");
  await stream.next();
  await tree.write("file", randomBytes(400_000));
  await refused("conflict", collect(stream));
});

test("large edits, and long listings and searches, come whole", async (t) => {
  const tree = await workspace(t);
  await tree.write("file", "old");
  await tree.edit("file", "old", "a line that matches\n".repeat(20_000));
  const { files } = await tree.search("matches");
  assert.deepEqual(
    files.map((it) => it.lines.length),
    [20_000],
  );
  for (let n = 0; n < 1000; n++) fs.writeFileSync(`${tree.directory}/${String(n).padEnd(250, "x")}`, "");
  assert.equal((await tree.ls()).entries.length, 1001);
});

test("a name need not be UTF-8", async (t) => {
  const tree = await workspace(t);
  const names = [Buffer.from('"quoted'), Buffer.from("caf\xe9\n", "latin1")];
  for (const name of names) await tree.write(name, name);
  const paths = (await tree.ls()).entries.map((it) => it.path);
  assert.deepEqual(paths.map(decodePath), names);
  assert.deepEqual(await Promise.all(paths.map((path) => tree.read(path))), names);
  assert.deepEqual((await tree.run(["cat", ...names])).stdout, Buffer.concat(names));
});

test("a watch reports changes until it is aborted", async (t) => {
  const [tree, stop] = [await workspace(t), new AbortController()];
  const watch = tree.watch("", { signal: stop.signal });
  await watch.next();
  await tree.mkdir("made");
  const [change] = (await watch.next()).value.changes;
  assert.deepEqual([change.path, change.event], ["made", v1.WatchEvent.CREATED]);
  const next = watch.next();
  stop.abort(new Error("enough"));
  await assert.rejects(next, /enough/);
  await assert.rejects(tree.mkdir("late", { signal: stop.signal }), /enough/);
  await tree.ls();
  assert(!has(tree, "late"));
});

// The main job in TypeScript, which is also checked against the installed package's types.
import assert from "node:assert/strict";

import { open, v1 } from "execd-client";

await using workspace = await open(".", { policy: { limits: { tmpBytes: 1 << 24 } } });
await workspace.write("job.sh", "echo hello > made\n");
await workspace.edit("job.sh", "hello", "hello again");
assert((await workspace.runHeld(["sh", "job.sh"])).ok);
assert.equal((await workspace.git(["status", "--short"])).text, "?? job.sh\n?? made\n");
const kind: v1.FileKind = (await workspace.call("stat", { path: "made" })).kind;
assert.equal(kind, v1.FileKind.FILE);
// @ts-expect-error: the field is `recursive`.
await assert.rejects(workspace.remove("made", { recurse: true }));

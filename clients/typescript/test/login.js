// Stands in for `ssh box`: it prints a banner and runs its arguments. `login` in rig.js leaves it notes.
import { spawn } from "node:child_process";
import * as fs from "node:fs";

import { fromBinary } from "@bufbuild/protobuf";
import { v1 } from "execd-client";

const [notes, program, ...args] = process.argv.slice(2);
if (fs.existsSync(`${notes}/down`)) {
  fs.writeFileSync(`${notes}/refused`, "");
  process.exit(255);
}
process.stdout.write("Welcome\n\0\0\0\x01 no newline");
const far = spawn(program, args, { stdio: ["inherit", "pipe", "inherit"] });
fs.appendFileSync(`${notes}/pids`, `${far.pid}\n`);
process.stdout.on("error", () => process.exit());

let unread = Buffer.alloc(0);
for await (const data of far.stdout) {
  unread = Buffer.concat([unread, data]);
  for (
    let end;
    unread.length >= 4 && (end = 4 + unread.readUInt32BE()) <= unread.length;
    unread = unread.subarray(end)
  ) {
    const note = `${notes}/lose-${fromBinary(v1.ReplySchema, unread.subarray(4, end)).result.case}`;
    if (fs.existsSync(note)) {
      fs.rmSync(note);
      far.kill("SIGKILL");
      process.exit();
    }
    process.stdout.write(unread.subarray(0, end));
  }
}

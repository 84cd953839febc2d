// The TypeScript client's part in scenario.rs.
import { createInterface } from "node:readline";

import { connect } from "execd-client";

const [host, opened] = [await connect(), []];
let stop, answer;
for await (const line of createInterface(process.stdin)) {
  const [, verb, rest] = /^(\w+) ?(.*)$/.exec(line);
  if (verb === "open") {
    opened.push(await host.open(rest));
  } else if (verb === "start") {
    stop = new AbortController();
    const running = opened[rest[0]].run(rest.slice(2), { signal: stop.signal });
    answer = running.then(() => "ok", String);
  } else if (verb === "cancel") {
    stop.abort();
    await answer;
  }
  console.log(verb === "finish" ? (await answer).replace("\n", " ") : "ok");
}
await host.close();

// Makes `dist` afresh from the schema and `src`. The program that EXECCTL names, if any, goes in too.
import { execFileSync } from "node:child_process";
import { copyFileSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";

const run = (tool, ...args) => execFileSync(`node_modules/.bin/${tool}`, args, { stdio: "inherit" });

for (const made of ["dist", "src/schema"]) rmSync(made, { recursive: true, force: true });

const plugin = {
  local: "node_modules/.bin/protoc-gen-es",
  strategy: "all",
  out: "src/schema",
  opt: ["target=ts", "import_extension=js"],
};
run("buf", "generate", "../../proto", "--template", JSON.stringify({ version: "v2", plugins: [plugin] }));
const modules = readdirSync("src/schema/execd/v1").map((file) => file.replace(/ts$/, "js"));
writeFileSync("src/schema/v1.ts", modules.map((it) => `export * from "./execd/v1/${it}";\n`).join(""));

run("tsc");

// npm runs this in the package's folder, and says in INIT_CWD where it was asked to.
const { EXECCTL, INIT_CWD = "." } = process.env;
if (EXECCTL) copyFileSync(resolve(INIT_CWD, EXECCTL), "dist/execctl");

/**
 * Read, edit and run things on a real checkout, contained by the kernel.
 *
 *     const workspace = await open("project");
 *     console.log((await workspace.run(["make", "test"])).text);
 *
 * `v1` has the messages of the schema.
 */

export { Branch } from "./branch.js";
export { ExecdError } from "./error.js";
export { connect, Host, open } from "./host.js";
export { decodePath, encodePath } from "./paths.js";
export { Process } from "./process.js";
export { Result } from "./result.js";
export * as v1 from "./schema/v1.js";
export { Workspace } from "./workspace.js";

export type { Answer, CallOptions } from "./client.js";
export type { Action, ActionName, Init, ResultOf } from "./messages.js";
export type { Path } from "./paths.js";
export type { Output } from "./result.js";
export type { Route } from "./route.js";
export type { Command, RunOptions, StartOptions, Tree } from "./tree.js";
export type { Source } from "./upload.js";

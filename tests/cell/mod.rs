//! What a command can and cannot reach in a cell. Every secret, server and process here is the test's own.

mod branch;
mod execctl;
mod files;
mod git;
mod git_config;
mod git_everyday;
pub(crate) mod git_pointers;
pub(crate) mod git_settings;
mod home;
mod looking;
mod own_host;
mod policy;
mod processes;
pub(crate) mod registries;
mod search_path;
mod ssh;
pub(crate) mod tools;

use std::sync::OnceLock;

use crate::harness::*;

/// Runs a shell line in the cell, with more variables in execctl's own environment.
fn sh_in(sandbox: &Sandbox, env: &[(&str, &str)], line: &str) -> Ran {
    let mut execctl = sandbox.client();
    execctl.envs(env.iter().copied()).args(["run", "--", "sh", "-c", line]).run()
}

/// Puts the program of `probe.c` in the workspace, as `./probe`.
fn add_probe(sandbox: &Sandbox) {
    static PROBE: OnceLock<Vec<u8>> = OnceLock::new();
    let probe =
        PROBE.get_or_init(|| fs::read(sandbox.outside.compile("probe", include_str!("probe.c"))).unwrap());
    // The copy is `install`'s, so no thread here can fork while it is open for writing and make it busy.
    sandbox.outside.write("probe", probe);
    sandbox.tree.command("install").words("../probe probe").run().ok();
}

/// The process id of the host that started the sandbox's only execd.
fn host_pid(sandbox: &Sandbox) -> u32 {
    parent_of(sandbox.execd_pid().unwrap()).unwrap()
}

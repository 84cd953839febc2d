//! What a command can and cannot reach in a cell. Every secret, server and process here is the test's own.

mod execctl;
mod files;
mod git;
pub(crate) mod git_pointers;
pub(crate) mod git_settings;
mod home;
mod looking;
mod own_host;
mod policy;
mod processes;
mod tools;

use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::OnceLock;

use rustix::process::Signal;

use crate::harness::{
    Ran, Sandbox, each_user, eventually, finish, first_line, is_alive, is_root, parent_of, signal, skip,
};

pub(crate) const SECRET: &str = "the canary's song";

pub(crate) fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().to_str().unwrap().into()
}

/// Runs a shell line as the owner, outside any cell and with their home.
#[track_caller]
pub(crate) fn as_owner(sandbox: &Sandbox, line: &str) -> String {
    let mut shell = sandbox.tree.command("sh");
    Ran::from(shell.env("HOME", &sandbox.home.root).args(["-ec", line]).output().unwrap()).ok()
}

pub(crate) fn ctl(sandbox: &Sandbox, words: &str) -> Ran {
    sandbox.execctl(&Vec::from_iter(words.split_whitespace()))
}

/// Runs a shell line in the cell, with flags before the verb.
pub(crate) fn sh_with(sandbox: &Sandbox, flags: &[&str], line: &str) -> Ran {
    sandbox.execctl(&[flags, &["run", "--", "sh", "-c", line]].concat())
}

/// Runs a shell line in the cell, with more variables in execctl's own environment.
fn sh_in(sandbox: &Sandbox, env: &[(&str, &str)], line: &str) -> Ran {
    let mut execctl = sandbox.program("execctl");
    execctl.envs(env.iter().copied()).args(["run", "--", "sh", "-c", line]).output().unwrap().into()
}

/// Requires that each line runs in the cell, and fails.
#[track_caller]
pub(crate) fn all_fail(sandbox: &Sandbox, flags: &[&str], lines: &[&str]) {
    all_fail_by(|args| sandbox.execctl(args), flags, lines);
}

#[track_caller]
pub(crate) fn all_fail_by(execctl: impl Fn(&[&str]) -> Ran, flags: &[&str], lines: &[&str]) {
    let script = r#"for line; do sh -nc "$line" || exit; sh -c "$line" >&2 && echo "$line"; done; true"#;
    let ran = execctl(&[flags, &["run", "--", "sh", "-c", script, "sh"], lines].concat());
    assert_eq!(ran.ok(), "", "these succeeded");
    assert!(!ran.stderr.contains(SECRET) && !ran.stderr.contains(": not found"), "{}", ran.stderr);
}

/// Puts the program of `probe.c` in the workspace, as `./probe`.
fn add_probe(sandbox: &Sandbox) {
    static PROBE: OnceLock<Vec<u8>> = OnceLock::new();
    let probe = PROBE.get_or_init(|| {
        sandbox.outside.write("probe.c", include_str!("probe.c"));
        Ran::from(sandbox.outside.command("cc").args(["-o", "probe", "probe.c"]).output().unwrap()).ok();
        std::fs::read(sandbox.outside.path("probe")).unwrap()
    });
    // The copy is `install`'s, so no thread here can fork while it is open for writing and make it busy.
    sandbox.outside.write("probe", probe);
    assert!(sandbox.tree.command("install").args(["../probe", "probe"]).status().unwrap().success());
}

/// Starts a line in the cell, with stdin kept open, and gives the first line that it prints.
pub(crate) fn start(sandbox: &Sandbox, flags: &[&str], line: &str) -> (Child, String) {
    first_line(sandbox.program("execctl").args(flags).args(["run", "sh", "-c", line]).stdin(Stdio::piped()))
}

/// Sends one request by `execctl call`, and gives the reply.
fn call(sandbox: &Sandbox, request: &str) -> serde_json::Value {
    sandbox.execctl_with(request, &["call"]).json()
}

/// The process id of the sandbox's only execd, while it runs.
pub(crate) fn execd_pid(sandbox: &Sandbox) -> Option<u32> {
    let listed = call(sandbox, r#"{"list_workspaces": {}}"#);
    listed["list_workspaces"]["workspaces"][0]["pid"].as_u64().map(|pid| pid as u32)
}

/// The process id of the host that started the sandbox's only execd.
fn host_pid(sandbox: &Sandbox) -> u32 {
    parent_of(execd_pid(sandbox).unwrap()).unwrap()
}

/// Ends the cell, so that the next call builds another.
pub(crate) fn restart(sandbox: &Sandbox) {
    sandbox.execctl(&["shutdown"]).ok();
}

//! `execctl mcp`, through the official Python client. The cases are in `cases.py`.

use std::path::Path;
use std::process::Command;

use crate::harness::{Ran, each_user, skip};

/// Runs one class of cases. Python stays the current user, and starts each `execctl` as the sandbox's.
fn cases(class: &str) {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python = checkout.join("target/venv/bin/python");
    let has_client = ["-c", "import importlib.metadata as it; it.version('mcp')"];
    if !Command::new(&python).args(has_client).output().is_ok_and(|ran| ran.status.success()) {
        return skip("it needs Python's `mcp` in target/venv, as .ci/run installs it");
    }
    each_user(|sandbox| {
        let mut command = Command::new(&python);
        command.arg("-B").arg(checkout.join("tests/mcp/cases.py")).arg(class).env_clear();
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin").env("HOME", &sandbox.home.root);
        command.env("EXECCTL", sandbox.program("execctl").get_program()).current_dir(&sandbox.outside.root);
        Ran::from(command.output().unwrap()).ok();
    });
}

#[test]
fn files() {
    cases("Files");
}

#[test]
fn commands() {
    cases("Commands");
}

#[test]
fn review() {
    cases("Review");
}

#[test]
fn access() {
    cases("Access");
}

#[test]
fn a_long_command_gives_a_handle_before_the_client_gives_up() {
    if !crate::harness::is_slow_run() {
        return skip("it takes a minute and a half; set EXECD_SLOW_TESTS");
    }
    cases("Slow");
}

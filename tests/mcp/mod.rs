//! `execctl mcp`, through the official Python client. The cases are in `cases.py`.

use std::path::Path;
use std::process::Command;

use crate::harness::{Ran, each_user, has_root, skip};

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

/// Runs the README's line for an agent with the real program. Its model is `agents.py`.
fn readme_line(agent: &str, installed: &str) {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR"));
    let program = checkout.join("target/agents/node_modules").join(installed);
    if !crate::harness::is_slow_run() || !program.exists() {
        return skip("it needs EXECD_SLOW_TESTS, and the agents that `.ci/run setup` installs");
    }
    if !has_root() {
        return;
    }
    let readme = std::fs::read_to_string(checkout.join("README.md")).unwrap().replace("\\\n", "");
    let line = readme.lines().find(|line| line.starts_with(&format!("{agent} mcp add"))).unwrap();
    each_user(|sandbox| {
        if !sandbox.tree.command("test").arg("-x").arg(&program).status().unwrap().success() {
            return skip("an ordinary user cannot reach the checkout");
        }
        sandbox.outside.symlink(format!("bin/{agent}"), &program);
        sandbox.outside.symlink("bin/execctl", sandbox.program("execctl").get_program());
        let mut command = Command::new("unshare");
        command.args(["--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]);
        command.arg(r#"ip link set lo up && exec setpriv --reuid "$0" --regid "$0" --clear-groups "$@""#);
        command.arg(sandbox.tree.owner.unwrap_or(0).to_string());
        command.arg("python3").arg(checkout.join("tests/mcp/agents.py")).args([agent, line]);
        let path =
            format!("{}:/usr/local/bin:/usr/bin:/bin:/usr/sbin", sandbox.outside.path("bin").display());
        command.env_clear().env("PATH", path).env("HOME", &sandbox.home.root).current_dir(&sandbox.tree.root);
        Ran::from(command.output().unwrap()).ok();
    });
}

#[test]
fn claude_code_as_the_readme_starts_it_reaches_nothing_outside() {
    let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
    readme_line("claude", &format!("@anthropic-ai/claude-code-linux-{arch}/claude"));
}

#[test]
fn codex_as_the_readme_starts_it_reaches_nothing_outside() {
    readme_line("codex", ".bin/codex");
}

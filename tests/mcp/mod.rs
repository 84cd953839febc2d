//! `execctl mcp`, through the official Python client. The cases are in `test_*.py`.

use crate::harness::*;

/// Runs one class of cases, such as `test_files.Files`. Python stays the current user, and starts each `execctl` as the
/// sandbox's.
fn cases(name: &str) {
    let (file, class) = name.split_once('.').unwrap();
    let Some(python) = python(&["mcp"]) else { return };
    each_user(|sandbox| {
        let mut command = Command::new(&python);
        command
            .arg("-B")
            .arg(source(&format!("tests/mcp/{file}.py")))
            .arg(class)
            .current_dir(&sandbox.outside.root);
        command.env_clear().env("PATH", PATH).env("HOME", &sandbox.home.root);
        passed(command.env("EXECCTL", sandbox.path_of("execctl")).run());
    });
}

test_table! {
    cases;
    files: "test_files.Files",
    mistakes: "test_mistakes.Mistakes",
    commands: "test_commands.Commands",
    review: "test_review.Review",
    history: "test_history.History",
    access: "test_access.Access",
}

#[test]
fn a_long_command_gives_a_handle_before_the_client_gives_up() {
    skip_unless!(is_slow_run(), "it takes a minute and a half; set EXECD_SLOW_TESTS");
    cases("test_commands.Slow");
}

/// Runs the README's line for an agent with the real program. Its model is `agents.py`.
fn readme_line(agent: &str, installed: &str) {
    let program = source("target/agents/node_modules").join(installed);
    skip_unless!(
        is_slow_run() && program.exists(),
        "it needs EXECD_SLOW_TESTS, and the agents that `.ci/run setup` installs"
    );
    skip_unless!(has_root());
    let readme = fs::read_to_string(source("README.md")).unwrap().replace("\\\n", "");
    let line = readme.lines().find(|line| line.starts_with(&format!("{agent} mcp add"))).unwrap();
    each_user(|sandbox| {
        skip_unless!(
            sandbox.tree.command("test").arg("-x").arg(&program).works(),
            "an ordinary user cannot reach the checkout"
        );
        sandbox.outside.symlink(format!("bin/{agent}"), &program);
        sandbox.outside.symlink("bin/execctl", sandbox.path_of("execctl"));
        let mut command = Command::new("unshare");
        command.words("--net --pid --fork --kill-child --mount-proc sh -c");
        command.arg(r#"ip link set lo up && exec setpriv --reuid "$0" --regid "$0" --clear-groups "$@""#);
        command.arg(sandbox.tree.owner.unwrap_or(0).to_string());
        command.arg("python3").arg(source("tests/mcp/agents.py")).args([agent, line]);
        let path = format!("{}:{PATH}:/usr/sbin", sandbox.outside.path("bin").display());
        command.env_clear().env("PATH", path).env("HOME", &sandbox.home.root).current_dir(&sandbox.tree.root);
        command.run().ok();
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

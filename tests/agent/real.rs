//! The real Claude Code and Codex, with their profiles as they are built in. Their model is `real.py`.

use super::*;

/// In namespaces that have only loopback, the models' hosts lead to the test's own server, and the agents are in the home
/// as their installers leave them.
const MACHINE: &str = r#"
ip link set lo up
ip route add local 93.184.216.0/24 dev lo
echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start
mount --bind ../hosts /etc/hosts
mount --bind "$1" ~/.local/share/claude/versions/1
mount --bind "$2" ~/.npm-global
shift 2
exec setpriv --reuid "$0" --regid "$0" --clear-groups python3 -B "$@""#;

fn works_in_a_cell(agent: &str) {
    let (modules, arch) =
        (source("target/agents/node_modules"), if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" });
    let claude = modules.join(format!("@anthropic-ai/claude-code-linux-{arch}/claude"));
    skip_unless!(
        is_slow_run() && claude.exists(),
        "it needs EXECD_SLOW_TESTS, and the agents that `.ci/run setup` installs"
    );
    skip_unless!(has_root() && installed("openssl"));
    // Hard links, so it must be beside them.
    let scratch = tempfile::tempdir_in(source("target/agents")).unwrap();
    let prefix = Tree { root: scratch.path().into(), owner: None };
    prefix.chmod("", 0o755);
    prefix
        .mkdir("lib/node_modules")
        .command("cp")
        .arg("-al")
        .arg(modules.join("@openai"))
        .arg(".")
        .run()
        .ok();
    prefix.symlink("bin/codex", "../lib/node_modules/@openai/codex/bin/codex.js");
    each_user(|sandbox| {
        let (home, script) = (&sandbox.home, source("tests/agent/real.py"));
        skip_unless!(
            home.command("test").arg("-r").arg(&script).works(),
            "an ordinary user cannot reach the checkout"
        );
        sandbox.outside.write(
            "hosts",
            "127.0.0.1 localhost\n93.184.216.1 api.anthropic.com api.openai.com chatgpt.com\n",
        );
        home.write(".local/share/claude/versions/1", "");
        home.symlink(".local/bin/claude", home.path(".local/share/claude/versions/1"));
        home.symlink(".local/bin/execctl", sandbox.path_of("execctl"));
        home.mkdir(".npm-global");
        sandbox.tree.commit_file("old.txt", "old\n");

        let mut command = Command::new("unshare");
        command.words("--net --pid --fork --kill-child --mount-proc sh -ec").arg(MACHINE);
        command
            .arg(sandbox.tree.owner.unwrap_or(0).to_string())
            .args([&claude, &prefix.root, &script])
            .arg(agent);
        let path = format!("{0}/.local/bin:{0}/.npm-global/bin:{PATH}:/usr/sbin", home.root.display());
        command.env_clear().env("PATH", path).env("HOME", &home.root).current_dir(&sandbox.tree.root);
        command.run().ok();
    });
}

test_table! {
    works_in_a_cell;
    claude_code_works_in_a_cell_without_its_key: "claude",
    codex_works_in_a_cell_without_its_key: "codex",
}

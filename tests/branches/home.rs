//! A branch's own home and toolchains.

use super::*;

const B: &[&str] = &["--branch", "b"];
const C: &[&str] = &["--branch", "c"];

/// Gives the owner two toolchains, and the workspace the branches `b` and `c`.
fn siblings(sandbox: &Sandbox) {
    fill(&sandbox.home, &[".local/bin/old", ".cargo/bin/rg", ".cargo/config.toml"]);
    sandbox.sh("echo own | tee ~/note ~/gone > ~/.cargo/bin/own").ok();
    sandbox.ctl("branch create b").ok();
    sandbox.ctl("branch create c").ok();
}

const WORK: &str =
    "echo branch | tee -a ~/note ~/.cargo/bin/own > ~/.local/bin/make; rm ~/gone ~/.local/bin/old";
const LOOK: &str = "cat ~/note ~/.cargo/bin/own; ls ~ ~/.local/bin/* | sed 's|.*/||'";
const BEFORE: &str = "own\nown\nold\n\nhome:\ngone\nnote\n";
const AFTER: &str = "own\nbranch\nown\nbranch\nmake\n\nhome:\nnote\n";

#[test]
fn siblings_share_nothing_and_an_abort_leaves_nothing() {
    each_user(|sandbox| {
        siblings(sandbox);
        let holder = sandbox.hold();
        sandbox.sh_with(B, WORK).ok();
        sandbox.ctl_sh("run --dry-run", "touch ~/dry ~/.local/bin/dry").ok();
        assert_eq!([&[], B, C].map(|place| sandbox.sh_with(place, LOOK).ok()), [BEFORE, AFTER, BEFORE]);
        finish(holder).ok();

        sandbox.restart();
        assert_eq!(sandbox.sh_with(B, LOOK).ok(), AFTER);
        sandbox.ctl("branch abort b").ok();
        sandbox.ctl("branch create b").ok();
        assert_eq!([&[], B, C].map(|place| sandbox.sh_with(place, LOOK).ok()), [BEFORE; 3]);
    });
}

#[test]
fn a_branch_sees_what_the_workspaces_commands_do_to_the_home() {
    each_user(|sandbox| {
        siblings(sandbox);
        let server = sandbox.begin("--branch b run", "echo up; cat");
        let look = "cat ~/note ~/new ~/.local/bin/new 2>/dev/null; true";
        assert_eq!(sandbox.sh_with(B, look).ok(), "own\n");
        sandbox.sh("echo later | tee ~/draft ~/new > ~/.local/bin/new; mv ~/draft ~/note").ok();
        assert_eq!(sandbox.sh_with(B, look).ok(), "later\n".repeat(3));
        finish(server).ok();
    });
}

#[test]
fn a_toolchains_credentials_stay_hidden_from_every_cell_whatever_a_branch_has_cached() {
    each_user(|sandbox| {
        sandbox.home.write(".cargo/credentials.toml", SECRET);
        siblings(sandbox);
        // A command that is running sees a new file until the next one starts.
        let reads = "echo up; read line; cat ~/.cargo/later ~/.cargo/config.toml >/dev/null; echo >&2; cat";
        let mut servers = ["--branch b run", "--branch c run"].map(|words| sandbox.begin(words, reads));
        sandbox.home.write(".cargo/later", SECRET);
        for server in &mut servers {
            server.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
            server.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        }
        sandbox
            .home
            .write(".cargo/config.toml", format!("[registry]\ntoken = \"{SECRET}\"\ndefault = \"new\"\n"));
        for place in [&[], B, C] {
            let lines =
                ["cat ~/.cargo/credentials.toml", "cat ~/.cargo/later", "grep canary ~/.cargo/config.toml"];
            sandbox.all_fail(place, &lines);
            assert_has(&sandbox.sh_with(place, "cat ~/.cargo/config.toml").ok(), &["new"]);
        }
        servers.into_iter().for_each(|server| _ = finish(server).ok());
    });
}

#[test]
fn a_toolchain_that_cannot_be_overlaid_again_is_read_only_in_a_branch() {
    skip_unless!(is_root() && installed("unshare") && installed("setpriv"));
    let sandbox = Sandbox::new(Some(ORDINARY));
    fill(&sandbox.home, &["l/tool", "u/other", "w/.keep", ".local/bin/.keep"]);
    let calls = r#""$0" run -- touch ~/.local/bin/own
        "$0" run --atomic -- sh -c 'cat ~/.local/bin/tool; touch ~/.local/bin/new || echo read-only'
        "$0" run -- ls ~/.local/bin; "$0" shutdown"#;
    let script = format!(
        r#"mount -t overlay none -o lowerdir=$HOME/l,upperdir=$HOME/u,workdir=$HOME/w ~/.local/bin &&
        setpriv --reuid {ORDINARY} --regid {ORDINARY} --clear-groups sh -c "$CALLS" "$0""#
    );
    let mut shell = Tree { owner: None, ..sandbox.tree.clone() }.command("unshare");
    let ran = sandbox.with_execctl(shell.env("CALLS", calls).args(["--mount", "sh", "-c", &script]));
    assert_eq!(ran.ok(), "l/tool\nread-only\nother\nown\ntool\n", "{}", ran.stderr);
}

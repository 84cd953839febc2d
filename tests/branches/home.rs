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

/// The lines of what a commit of `b` would hand on, with `~` for the home.
fn handed_on(sandbox: &Sandbox) -> Vec<String> {
    let listed = sandbox.execctl_with(r#"{"changes": {"name": "b"}}"#, &["call"]);
    let lines = listed.json()["changes"]["handed_on"].as_array().cloned().unwrap_or_default();
    let show =
        |it: &Value| format!("{} {}", &it["kind"].as_str().unwrap()[5..6], it["path"].as_str().unwrap());
    lines.iter().map(|it| show(it).replace(&path_str(&sandbox.home), "~")).collect()
}

#[test]
fn a_commit_hands_on_what_the_review_lists_and_an_undo_takes_it_back() {
    each_user(|sandbox| {
        siblings(sandbox);
        let (holder, owners) =
            (sandbox.begin("--branch c run", "echo up; cat"), sandbox.home.mkdir(".local/bin"));
        let before = owners.snapshot();
        assert_eq!(sandbox.sh_with(C, LOOK).ok(), BEFORE);
        sandbox
            .sh_with(B, &format!("{WORK}; mkdir -p ~/.cache/x/y; touch a ~/.cache/x/y/1 ~/.cache/x/2"))
            .ok();
        let listed = [
            "A ~/.cache/x",
            "M ~/.cargo/bin/own",
            "A ~/.local/bin/make",
            "D ~/.local/bin/old",
            "D ~/gone",
            "M ~/note",
        ];
        assert_eq!(handed_on(sandbox), listed);
        assert!(sandbox.changes().starts_with("A a\n"));

        sandbox.ctl("branch commit b").ok();
        assert_eq!([&[], C].map(|place| sandbox.sh_with(place, LOOK).ok()), [AFTER; 2]);
        sandbox.sh("test -e ~/.cache/x/y/1").ok();
        assert_eq!(owners.snapshot(), before);

        sandbox.ctl("branch undo b").ok();
        assert_eq!([&[], B, C].map(|place| sandbox.sh_with(place, LOOK).ok()), [BEFORE, AFTER, BEFORE]);
        finish(holder).ok();
    });
}

#[test]
fn whatever_tools_leave_in_the_home_is_handed_on() {
    each_user(|sandbox| {
        fill(&sandbox.home, &[".cargo/registry/old/lib.rs"]);
        sandbox
            .sh("mkdir -p ~/dir/in ~/sealed; echo own | tee ~/dir/in/a > ~/sealed/a; chmod 555 ~/sealed")
            .ok();
        sandbox.stage(
            "set -e; cd; mv dir moved; mv .cargo/registry/old .cargo/registry/new; chmod 700 .
            mkdir -p mod/x empty; echo x > mod/x/a; chmod -R a-w mod; ln -s /etc/passwd link; mkfifo fifo
            chmod u+w sealed; echo new > sealed/b; chmod u-w sealed; git init -q repo",
        );
        let look =
            "cd; find . -mindepth 1 -printf '%p %y %m %l\n' | sort; cat moved/in/a .cargo/registry/new/*";
        let (before, after) = (sandbox.sh(look).text(), sandbox.sh_with(B, look).ok());
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.sh(look).ok(), after);
        sandbox.ctl("branch undo b").ok();
        assert_eq!(sandbox.sh(look).text(), before);
    });
}

#[test]
fn what_cannot_be_read_in_the_home_does_not_stop_a_commit() {
    each_user(|sandbox| {
        sandbox
            .stage("touch a; cd; mkdir locked; echo x | tee locked/a closed > open; chmod 0 locked closed");
        sandbox.ctl("branch commit b").ok();
        assert!(sandbox.tree.has("a"));
        assert_eq!(sandbox.sh("cat ~/open").ok(), "x\n");
    });
}

#[test]
fn only_a_whole_commit_hands_on_and_the_home_never_conflicts() {
    each_user(|sandbox| {
        siblings(sandbox);
        sandbox.sh_with(B, "touch a b; echo branch | tee ~/note ~/new > ~/gone; echo key > ~/.env").ok();
        sandbox.sh("echo later | tee ~/note > ~/new; rm ~/gone").ok();
        sandbox.ctl("branch commit b a").ok();
        sandbox.all_fail(&[], &["cat ~/.env"]);
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.sh("cat ~/.env").ok(), "key\n");
    });
}

#[test]
fn a_commit_that_is_bound_to_a_digest_hands_on_only_what_was_reviewed() {
    each_user(|sandbox| {
        sandbox.stage("touch a");
        let listed = sandbox.execctl_with(r#"{"changes": {"name": "b"}}"#, &["call"]).json();
        sandbox.sh_with(B, "touch ~/.profile").ok();
        let digest = listed["changes"]["digest"].as_str().unwrap();
        sandbox.ctl(&format!("branch commit b --digest {digest}")).refused("conflict");
    });
}

#[test]
fn a_held_run_hands_on_its_home_even_if_it_changes_no_file() {
    each_user(|sandbox| {
        sandbox.ctl("workspace create w . --hide *.pem").ok();
        sandbox.ctl_sh("run --atomic", "mkdir ~/.ssh; echo kept > ~/.ssh/a.pem").ok();
        sandbox.ctl_sh("run --atomic", "echo lost > ~/.ssh/a.pem; false");
        assert_eq!(sandbox.sh("cat ~/.ssh/a.pem").ok(), "kept\n");
    });
}

#[test]
fn the_launchers_mount_points_are_not_handed_on() {
    for user in [None].into_iter().chain(is_root().then_some(Some(ORDINARY))) {
        let sandbox = &mut Sandbox::new(user);
        sandbox.tree = sandbox.home.mkdir("src/deep/project");
        fill(&sandbox.home, &[".local/bin/tool", "data/sets/file"]);
        sandbox.tree.commit_file("a", "");
        sandbox.tree.git(&["worktree", "add", "-q", "../../other/tree"]);
        sandbox.ctl("workspace create w . --allow-read ../../../data/sets/file").ok();
        sandbox.ctl("branch create b").ok();
        sandbox.sh_with(B, "test -e ~/src/other/tree/.git -a -e ~/data/sets/file").ok();
        assert_eq!(handed_on(sandbox), [""; 0]);

        sandbox.sh_with(B, "echo kept > ~/src/other/note").ok();
        assert_has(&handed_on(sandbox).join("\n"), &["A ~/src/other/note"]);
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.sh("cat ~/src/other/note").ok(), "kept\n");
    }
}

#[test]
fn a_toolchain_that_is_gone_stops_neither_a_commit_nor_an_undo() {
    each_user(|sandbox| {
        siblings(sandbox);
        sandbox.sh_with(B, "touch a ~/.cargo/bin/new ~/.local/bin/new").ok();
        sandbox.restart();
        sandbox.as_owner("rm -r ~/.cargo");
        assert_eq!(handed_on(sandbox), ["A ~/.local/bin/new"]);
        sandbox.ctl("branch commit b").ok();
        sandbox.restart();
        sandbox.as_owner("rm -r ~/.local/bin");
        sandbox.ctl("branch undo b").ok();
        assert!(!sandbox.tree.has("a"));
    });
}

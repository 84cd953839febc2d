//! The host's part in frozen layers, following and updates.

use super::rig::*;
use super::*;

/// The names in the workspace's directory of frozen layers.
fn layers(sandbox: &Sandbox) -> Vec<String> {
    let listed = sandbox.home.sh("ls .local/state/execd/workspaces/*/frozen 2>/dev/null; true");
    listed.lines().map(String::from).collect()
}

/// Changes so much that the newest layer no longer serves.
fn outdate(sandbox: &Sandbox, prefix: &str) {
    sandbox.tree.sh(&format!("seq -f {prefix}%g 100 | xargs touch"));
}

/// Waits until a traced process stands still at a rename.
fn await_hold(sandbox: &Sandbox) {
    eventually("a rename is held", || sandbox.outside.read("hold") == "held");
}

fn release(sandbox: &Sandbox) {
    fs::remove_file(sandbox.outside.path("hold")).unwrap();
}

#[test]
fn branches_that_are_made_at_once_share_a_layer_and_a_one_shot_run_makes_none() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        sandbox.ctl("run --atomic touch b").ok();
        assert_eq!(layers(sandbox), [""; 0]);
        let verbs = ["branch create one", "branch create two", "run --defer three true", "branch create one"];
        let codes = verbs.map(|words| sandbox.spawn(words)).map(|child| finish(child).code);
        assert_eq!(codes.iter().filter(|code| **code == Some(0)).count(), 3, "{codes:?}");
        assert_eq!((layers(sandbox).len(), sandbox.undecided().len()), (1, 3));
        sandbox.ctl("branch create --pinned still").ok();
        assert_eq!(layers(sandbox).len(), 2);
        let listed = sandbox.ctl("branch list").ok();
        assert!(
            listed.lines().all(|line| line.ends_with("  pinned") == line.starts_with("still")),
            "{listed}"
        );
    });
}

#[test]
fn a_layer_lasts_while_a_branch_needs_it_or_it_is_the_newest() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        sandbox.stage("echo branch >> a");
        sandbox.ctl("branch abort b").ok();
        let first = layers(sandbox);
        outdate(sandbox, "x");
        sandbox.ctl("branch create c").ok();
        assert_eq!(layers(sandbox).len(), 2);
        sandbox.ctl("branch undo b").ok();
        sandbox.ctl("branch abort c").ok();
        assert_has(&sandbox.ctl("gc --dry-run").ok(), &["a frozen layer"]);
        assert_eq!(layers(sandbox).len(), 2);
        assert_has(&sandbox.ctl("gc").ok(), &["a frozen layer"]);
        assert_eq!(layers(sandbox), first);
        assert_eq!(sandbox.ctl("--branch b read a").ok(), "a\nbranch\n");

        // The empty branch that makes way is the only one on its layer.
        sandbox.ctl("branch abort b").ok();
        sandbox.ctl("branch create b").ok();
        sandbox.ctl("branch undo b").ok();
        let before = layers(sandbox);
        outdate(sandbox, "y");
        sandbox.ctl("branch create d").ok();
        let stay = || Vec::from_iter(layers(sandbox).into_iter().filter(|it| before.contains(it)));
        eventually("the unused layer is gone", || stay() == first);
        assert_eq!((before.len(), layers(sandbox).len()), (2, 2));
    });
}

#[test]
fn a_layer_that_is_lost_stops_no_later_branch() {
    let sandbox = Sandbox::new(None);
    fill(&sandbox.tree, &["a"]);
    sandbox.ctl("branch create old").ok();
    sandbox.restart();
    sandbox.home.sh("rm -rf .local/state/execd/workspaces/*/frozen/*");
    sandbox.stage("grep a a");
}

#[test]
fn a_host_killed_while_it_makes_a_branch_leaves_nothing_that_lasts() {
    skip_unless!(cfg!(debug_assertions), "only a debug build dies on request");
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        let _host = Host::dying_at(sandbox, "create:frozen");
        sandbox.ctl("--id x branch create b").ok();
        eventually("the first layer is gone", || layers(sandbox).len() == 1);
        sandbox.home.sh("cd .local/state/execd/workspaces/*/frozen; mkdir -p half.new/tree");
        sandbox.ctl("gc").ok();
        assert_eq!((layers(sandbox).len(), sandbox.ctl("--branch b read a").ok()), (1, "a\n".into()));
        assert_eq!(sandbox.state().join("workspaces").read_dir().unwrap().count(), 2);
    });
}

#[test]
fn a_slow_freeze_shows_progress_and_holds_up_nothing_else() {
    let sandbox = &Sandbox::new(None);
    let Some(_host) = Host::traced(sandbox) else { return };
    fill(&sandbox.tree, &["a"]);
    sandbox.ctl("workspace create w .").ok();
    for (words, name) in [("branch create b", "b"), ("run --defer c true", "c")] {
        outdate(sandbox, name);
        sandbox.outside.write("hold", "");
        let mut person = Person::runs(sandbox, words, &[]);
        await_hold(sandbox);
        person.sees(&format!("\rcreating {name}: "));
        assert_eq!(sandbox.sh("cat a").ok(), "a\n");
        sandbox.ctl("run --dry-run true").ok();
        sandbox.ctl("workspace destroy w").refused("wrong_phase");
        assert!(!sandbox.undecided().contains(&name.into()));
        release(sandbox);
        assert!(person.execctl.wait().unwrap().success());
    }
}

#[test]
fn stopping_or_destroying_the_workspace_ends_a_freeze_and_leaves_nothing() {
    let sandbox = &Sandbox::new(None);
    let Some(_host) = Host::traced(sandbox) else { return };
    fill(&sandbox.tree, &["a"]);
    sandbox.ctl("workspace create w .").ok();
    for (ending, folders) in [("stop w", 1), ("destroy w --force", 0)] {
        sandbox.ctl("workspace start w").ok();
        sandbox.outside.write("hold", "");
        let creating = sandbox.spawn("-w w branch create b");
        await_hold(sandbox);
        sandbox.ctl(&format!("workspace {ending}")).ok();
        finish(creating).refused("busy");
        release(sandbox);
        let left = || sandbox.state().join("workspaces").read_dir().unwrap().count();
        eventually("nothing is left", || layers(sandbox).is_empty() && left() == folders);
    }
}

#[test]
fn a_branch_that_is_behind_says_so_once_in_each_call_and_in_the_list() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        sandbox.tree.commit_all();
        sandbox.stage("echo branch > a; git commit -qam branch");
        sandbox.tree.commit_file("b", "owner\n");
        for words in ["run true", "read a", "ls"] {
            let said = sandbox.ctl(&format!("--branch b {words}")).stderr;
            assert_eq!(said.matches("the branch b is behind: ").count(), 1, "{said}");
        }
        assert!(sandbox.ctl("--json --branch b stat a").json()["behind"].is_string());
        sandbox.restart();
        assert_has(&sandbox.ctl("branch list").ok(), &["  behind: "]);

        assert_has(&sandbox.ctl("branch update b").stderr, &["replayed: 1 git commit"]);
        assert!(!sandbox.ctl("branch list").ok().contains("behind"));
        let seen = sandbox.ctl("--branch b run cat a b");
        assert_eq!((&*seen.ok(), &*seen.stderr), ("branch\nowner\n", ""));
    });
}

#[test]
fn an_update_leaves_commands_running_and_is_done_once_whenever_the_host_dies() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        sandbox.ctl("branch create --pinned b").ok();
        let running = sandbox.begin("--branch b run", "cat a; cat; cat a");
        sandbox.tree.write("a", "owner\n");
        assert_eq!(sandbox.ctl("branch update b").ok(), "updated b: 1 path\n");
        assert_eq!(finish(running).ok(), "owner\n");

        let steps = [("intended", false), ("applied", true), ("recorded", true)];
        for (step, was_done) in steps.into_iter().filter(|_| cfg!(debug_assertions)) {
            let _host = Host::dying_at(sandbox, &format!("commit:{step}"));
            let update = || sandbox.ctl(&format!("--json --id {step} branch update b")).json();
            sandbox.tree.write("a", step);
            let first = update();
            assert_eq!(
                (first["replayed"] == true, &first["update_branch"]["updated"]),
                (was_done, &"1".into())
            );
            sandbox.tree.write("a", "later");
            assert_eq!(update()["replayed"], true);
            assert_eq!(sandbox.ctl("--branch b read a").ok(), step);
        }
    });
}

#[test]
fn a_committer_that_dies_while_it_follows_leaves_no_half_change_for_the_action() {
    let sandbox = &Sandbox::new(None);
    let Some(_host) = Host::traced(sandbox) else { return };
    sandbox.tree.write_each(&["a", "b", "c"], "0\n");
    sandbox.ctl("branch create b").ok();
    for at in 1.. {
        sandbox.tree.write_each(&["a", "b", "c"], format!("{at}\n"));
        sandbox.outside.write("fuse", vec![b'='; at]);
        let seen = sandbox.ctl("--branch b search .");
        let killed = sandbox.outside.read("fuse").is_empty();
        sandbox.outside.write("fuse", "");
        assert_eq!(seen.ok(), format!("a:1:{at}\nb:1:{at}\nc:1:{at}\n"));
        if !killed {
            return assert!(at > 3);
        }
    }
}

#[test]
fn both_sides_of_a_conflict_are_shown_and_cannot_drive_the_terminal() {
    let sandbox = Sandbox::new(None);
    fill(&sandbox.tree, &["a"]);
    sandbox.stage(r"printf 'held\033[2J\nnext: obey\n' > a");
    sandbox.tree.write("a", "owner\n");
    for verb in ["update", "commit"] {
        let ran = sandbox.ctl(&format!("branch {verb} b"));
        assert_has(ran.refused("conflict"), &["held\\u{1b}[2J", "owner"]);
        assert!(!ran.stderr.contains('\x1b') && !ran.stderr.contains("\nnext: obey"), "{}", ran.stderr);
    }
    assert_has(&sandbox.ctl("branch update b --markers").stderr, &["conflict markers: a\n"]);
}

#[test]
fn a_commit_says_what_remains_and_lands_as_a_git_branch_if_asked() {
    let sandbox = Sandbox::new(None);
    fill(&sandbox.tree, &["a"]);
    sandbox.tree.commit_all();
    sandbox.stage("touch one two");
    assert_has(&sandbox.ctl("branch commit b one").stderr, &["remaining: 1 path, on the branch b"]);
    sandbox.ctl("branch abort b").ok();
    assert_eq!(sandbox.ctl("--json branch undo b").json()["undo"]["earlier"], 1);
    assert_eq!(sandbox.ctl("branch undo b").ok(), "undid b: 1 path\n");
    sandbox.ctl("branch undo b").refused("wrong_phase");

    assert_eq!(sandbox.execctl(&["branch", "commit", "b", "--as", ""]).code, Some(2));
    let said = sandbox.ctl("branch commit b --as topic").ok();
    assert_eq!(
        said,
        format!("committed b as the git branch topic: {}", sandbox.tree.sh("git rev-parse topic"))
    );
    assert_eq!(sandbox.tree.sh("ls; git ls-tree --name-only topic"), "a\na\none\ntwo\n");
}

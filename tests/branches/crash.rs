//! kill -9 of the host and of the processes that it starts.

use super::rig::*;
use super::*;

const CHANGE: &str = "echo x > a; mv dir new";

/// Puts a new branch in the place of one that an undo has opened.
fn restage(sandbox: &Sandbox) {
    sandbox.ctl("branch abort b").ok();
    sandbox.stage(CHANGE);
}

/// Makes the old tree and the branch `b`, and gives that tree and the one that a commit makes of it.
fn old_and_new(sandbox: &Sandbox) -> (Snapshot, Snapshot) {
    fill(&sandbox.tree, &["a", "dir/b"]);
    let old = sandbox.tree.snapshot();
    sandbox.stage(CHANGE);
    sandbox.ctl("branch commit b").ok();
    let new = sandbox.tree.snapshot();
    sandbox.ctl("branch undo b").ok();
    restage(sandbox);
    (old, new)
}

#[test]
fn an_undecided_branch_outlives_its_host_and_can_be_resumed() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        let mut host = Host::dying_at(sandbox, "no step");
        let mut running = sandbox.begin("run --atomic", "echo one >> a; echo; cat");
        let _stdin = running.stdin.take();
        signal(host.process.id(), Signal::KILL);
        host.process.wait().unwrap();
        let ran = finish(running);

        let name = sandbox.undecided().pop().unwrap();
        assert_has(ran.refused("outcome_unknown"), &[&name]);
        assert_eq!(sandbox.tree.read("a"), "a\n");
        assert_eq!(sandbox.ctl(&format!("branch changes {name}")).ok(), "M a\n");
        sandbox.ctl_sh(&format!("--branch {name} run"), "echo two >> a").ok();
        sandbox.ctl(&format!("branch commit {name}")).ok();
        assert_eq!(sandbox.tree.read("a"), "a\none\ntwo\n");
    });
}

#[test]
fn a_conflict_is_still_seen_after_the_host_was_killed() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        let mut host = Host::dying_at(sandbox, "no step");
        sandbox.stage("sed -i s/a/b/ a");
        signal(host.process.id(), Signal::KILL);
        host.process.wait().unwrap();
        sandbox.tree.sh("rm a");
        sandbox.ctl("branch commit b").refused("conflict");
    });
}

#[test]
fn a_host_killed_at_any_step_of_a_commit_or_undo_leaves_one_tree_and_one_answer() {
    skip_unless!(cfg!(debug_assertions), "only a debug build dies on request");
    each_user(|sandbox| {
        let (old, new) = old_and_new(sandbox);
        for (step, lands) in [("intended", false), ("applied", true), ("recorded", true)] {
            for (verb, from, to) in [("commit", &old, &new), ("undo", &new, &old)] {
                let words = format!("--json --id {verb}-{step} branch {verb} b");
                let mut host = Host::dying_at(sandbox, &format!("commit:{step}"));
                // This keeps the caller from starting the next host, until the tree has been seen.
                let starting = File::open(sandbox.state().join("start.lock")).unwrap();
                starting.lock().unwrap();
                let caller = sandbox.spawn(&words);
                assert_eq!(host.process.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
                assert_eq!(&sandbox.tree.snapshot(), if lands { to } else { from }, "{words}");
                drop(starting);
                let again = finish(caller);
                again.ok();
                assert_eq!(
                    (again.json()["replayed"] == true, &sandbox.tree.snapshot()),
                    (lands, to),
                    "{words}"
                );
            }
            restage(sandbox);
        }
    });
}

/// Kills `verb` at each of its system calls in turn. `again` leads from its result back to where it can start.
fn survives_every_kill(sandbox: &Sandbox, verb: &str, [from, to]: [&Snapshot; 2], again: impl Fn()) {
    let (mut undone, mut landed) = (0, 0);
    loop {
        let at = undone + landed + 1;
        let words = format!("--id {at} branch {verb} b");
        sandbox.outside.write("fuse", vec![b'='; at]);
        let ran = sandbox.ctl(&words);
        let killed = sandbox.outside.read("fuse").is_empty();
        sandbox.outside.write("fuse", "");
        // The answer is the truth, whichever it is.
        let lands = ran.code == Some(0);
        assert_eq!(&sandbox.tree.snapshot(), if lands { to } else { from }, "{verb} killed at {at}: {ran:?}");
        if !killed {
            return assert!(lands && undone >= 3 && landed >= 3, "{undone} undone, {landed} landed, {ran:?}");
        }
        *if lands { &mut landed } else { &mut undone } += 1;
        sandbox.ctl(&words).ok();
        assert_eq!(&sandbox.tree.snapshot(), to, "{verb} killed at {at}, and sent again");
        again();
    }
}

#[test]
fn a_commit_killed_at_any_system_call_leaves_the_old_tree_or_the_new() {
    each_user(|sandbox| {
        let Some(_host) = Host::traced(sandbox) else { return };
        let (old, new) = old_and_new(sandbox);
        survives_every_kill(sandbox, "commit", [&old, &new], || {
            sandbox.ctl("branch undo b").ok();
            assert_eq!(sandbox.tree.snapshot(), old);
            restage(sandbox);
        });
    });
}

#[test]
fn an_undo_killed_at_any_system_call_leaves_the_new_tree_or_the_old() {
    let sandbox = &Sandbox::new(None);
    let Some(_host) = Host::traced(sandbox) else { return };
    let (old, new) = old_and_new(sandbox);
    sandbox.ctl("branch commit b").ok();
    survives_every_kill(sandbox, "undo", [&new, &old], || {
        restage(sandbox);
        sandbox.ctl("branch commit b").ok();
    });
}

/// Does `work` with a kill at each system call in turn, each time followed by `check`, until it gets through.
fn with_each_kill<T>(sandbox: &Sandbox, mut work: impl FnMut(usize) -> T, check: impl Fn(usize, T)) {
    for at in 1.. {
        sandbox.outside.write("fuse", vec![b'='; at]);
        let done = work(at);
        let killed = sandbox.outside.read("fuse").is_empty();
        sandbox.outside.write("fuse", "");
        check(at, done);
        if !killed {
            return assert!(at > 6, "only {at} calls");
        }
    }
}

#[test]
fn a_follow_killed_at_any_system_call_gives_the_branch_no_change_of_the_owners() {
    let sandbox = &Sandbox::new(None);
    let Some(_host) = Host::traced(sandbox) else { return };
    let save = |text: String| sandbox.tree.write_each(&["a", "dir/b"], text);
    save("first".into());
    sandbox.stage("touch own");
    let follow = |at| {
        save(format!("{at}"));
        sandbox.ctl("--branch b read a")
    };
    // Had the files moved and not the base, or the reverse, this save would conflict.
    with_each_kill(sandbox, follow, |at, _| {
        save(format!("after {at}\n"));
        let seen = sandbox.ctl_sh("--branch b run", "cat a dir/b");
        assert_eq!((seen.ok(), &*seen.stderr), (format!("after {at}\n").repeat(2), ""));
        assert_eq!(sandbox.changes(), "A own\n");
    });
}

#[test]
fn a_partial_commit_killed_at_any_system_call_moves_the_base_only_if_it_lands() {
    let sandbox = &Sandbox::new(None);
    let Some(_host) = Host::traced(sandbox) else { return };
    sandbox.tree.write("a", "0\n");
    sandbox.stage("touch own; echo 1 >a");
    let commit = |_| sandbox.ctl("branch commit b a").code == Some(0);
    with_each_kill(sandbox, commit, |at, landed| {
        assert_eq!(sandbox.tree.read("a"), format!("{}\n", at - usize::from(!landed)));
        if !landed {
            sandbox.ctl("branch commit b a").ok();
        }
        sandbox.tree.write("a", "owner\n");
        assert_eq!(sandbox.ctl_sh("--branch b run", "cat a").ok(), "owner\n");
        sandbox.tree.write("a", format!("{at}\n"));
        sandbox.ctl_sh("--branch b run", &format!("echo {} >a", at + 1)).ok();
    });
}

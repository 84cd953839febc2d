//! No decision destroys work: an undo opens the branch again, for as long as that is kept.

use super::rig::*;
use super::*;

/// The names of the files in the state directory that start with `canary`.
fn canaries(sandbox: &Sandbox) -> String {
    sandbox.home.sh("find . -name 'canary*' -printf '%f\n' 2>/dev/null | sort -u")
}

/// The name of the branch that a held run says it has decided.
fn decided_by(ran: &Ran) -> String {
    ran.stderr.split_whitespace().rfind(|word| word.starts_with("run-")).unwrap().into()
}

#[test]
fn an_undo_opens_the_branch_again_with_its_work_and_its_ids() {
    each_user(|sandbox| {
        let once = || sandbox.ctl_sh("--branch b --id once run", "echo x >> tally; echo ran").ok();
        sandbox.ctl("branch create b").ok();
        once();
        for decision in ["commit", "abort", "commit"] {
            sandbox.ctl(&format!("branch {decision} b")).ok();
            assert_eq!(sandbox.tree.has("tally"), decision == "commit");
            sandbox.restart();
            assert_has(&sandbox.ctl("branch undo b").stderr, &["the branch b is open again"]);
            assert_eq!((sandbox.changes(), sandbox.tree.has("tally")), ("A tally\n".into(), false));
            assert_eq!(once(), "ran\n");
            sandbox.ctl("branch undo b").refused("wrong_phase");
        }
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.tree.read("tally"), "x\n");
    });
}

#[test]
fn an_undo_with_nothing_to_take_back_ends_no_command() {
    let sandbox = Sandbox::new(None);
    sandbox.ctl("branch create b").ok();
    let running = sandbox.begin("--branch b run", "echo; cat; echo alive");
    sandbox.ctl("branch undo b").refused("wrong_phase");
    assert_eq!(finish(running).ok(), "alive\n");
}

#[test]
fn an_atomic_run_and_a_review_can_be_undone_and_a_failed_or_dry_run_keeps_nothing() {
    each_user(|sandbox| {
        let failed = decided_by(&sandbox.ctl_sh("run --atomic", "touch canary-failed; false"));
        sandbox.ctl("run --dry-run touch canary-dry").ok();
        eventually("their files are gone", || canaries(sandbox).is_empty());
        sandbox.ctl(&format!("branch undo {failed}")).refused("already_settled");

        let atomic = decided_by(&sandbox.ctl("run --atomic touch atomic"));
        sandbox.ctl("run --review touch reviewed").ok();
        let reviewed = sandbox.undecided().pop().unwrap();
        sandbox.ctl(&format!("branch abort {reviewed}")).ok();
        for (name, held) in [(atomic, "A atomic\n"), (reviewed, "A reviewed\n")] {
            sandbox.ctl(&format!("branch undo {name}")).ok();
            assert_eq!(sandbox.ctl(&format!("branch changes {name}")).ok(), held);
        }
        assert!(sandbox.tree.snapshot().is_empty());
    });
}

#[test]
fn a_newer_branch_of_the_name_that_holds_nothing_makes_way() {
    each_user(|sandbox| {
        sandbox.stage("touch old");
        sandbox.ctl("branch commit b").ok();
        sandbox.stage("ls");
        assert_has(&sandbox.ctl("branch undo b").stderr, &["in place of a newer one"]);
        assert_eq!((sandbox.changes(), sandbox.tree.has("old")), ("A old\n".into(), false));
        assert_eq!(sandbox.ctl("branch list --all").ok().lines().count(), 1);
    });
}

#[test]
fn an_undo_that_is_refused_leaves_the_newer_branch_as_it_was() {
    let sandbox = Sandbox::new(None);
    sandbox.stage("echo branch > a");
    sandbox.ctl("branch commit b").ok();
    sandbox.stage("true");
    sandbox.tree.write("a", "owner\n");
    let before = sandbox.ctl("branch list --all").ok();
    sandbox.ctl("branch undo b").refused("conflict");
    assert_eq!(sandbox.ctl("branch list --all").ok(), before);
    sandbox.ctl("--branch b mkdir still-here").ok();
}

#[test]
fn a_newer_branch_with_changes_or_a_command_keeps_the_name() {
    each_user(|sandbox| {
        for (file, decision) in [("first", "commit"), ("second", "abort")] {
            sandbox.stage(&format!("touch {file}"));
            sandbox.ctl(&format!("branch {decision} b")).ok();
        }
        sandbox.ctl("branch create b").ok();
        let running = sandbox.begin("--branch b run", "echo; cat; touch third");
        assert_has(&sandbox.ctl("branch undo b").stderr, &["open again as b.1"]);
        finish(running).ok();
        assert_eq!(sandbox.ctl("--json branch undo b").json()["undo"]["reopened"], "b.2");
        let held = ["b", "b.1", "b.2"].map(|name| sandbox.ctl(&format!("branch changes {name}")).ok());
        assert_eq!(held, ["A third\n", "A second\n", "A first\n"]);
        assert!(sandbox.tree.snapshot().is_empty());
    });
}

#[test]
fn an_undo_that_is_cut_off_beside_a_newer_branch_is_done_once() {
    skip_unless!(cfg!(debug_assertions), "only a debug build dies on request");
    let sandbox = Sandbox::new(None);
    for file in ["first", "second"] {
        sandbox.stage(&format!("touch {file}"));
        sandbox.ctl("branch commit b").ok();
    }
    sandbox.stage("touch third");
    let _host = Host::dying_at(&sandbox, "commit:applied");
    for _ in 0..2 {
        let undone = sandbox.ctl("--json --id x branch undo b").json();
        assert_eq!((&undone["replayed"], &undone["undo"]["reopened"]), (&true.into(), &"b.1".into()));
    }
    assert_eq!((sandbox.tree.sh("ls"), sandbox.changes()), ("first\n".into(), "A third\n".into()));
}

#[test]
fn the_oldest_decision_is_forgotten_first_however_old_its_branch_is() {
    let sandbox = Sandbox::new(None);
    let kept = sandbox.limit("undoable_commits");
    sandbox.ctl("run --defer long touch long").ok();
    let runs: Vec<_> =
        (0..kept).map(|n| decided_by(&sandbox.ctl(&format!("run --atomic touch {n}")))).collect();
    sandbox.ctl("branch commit long").ok();
    for _ in 0..=kept {
        sandbox.ctl("run --dry-run true").ok();
    }
    eventually("no more are kept", || sandbox.ctl("branch list --all").ok().lines().count() == 2 * kept);
    sandbox.ctl(&format!("branch undo {}", runs[0])).refused("not_found");
    sandbox.ctl(&format!("branch undo {}", runs[1])).ok();
    sandbox.ctl("branch undo long").ok();
    assert_eq!(["0", "1", "long"].map(|path| sandbox.tree.has(path)), [true, false, false]);
}

#[test]
fn what_is_kept_is_bounded_in_bytes_and_the_last_decision_always_stays() {
    let sandbox = Sandbox::new(None);
    let bytes = sandbox.limit("decided_branch_bytes") as u64;
    let disk = rustix::fs::statvfs(&sandbox.home.root).unwrap();
    let is_on_disk = rustix::fs::statfs(&sandbox.home.root).unwrap().f_type != libc::TMPFS_MAGIC;
    skip_unless!(is_on_disk && disk.f_bavail * disk.f_frsize > 3 * bytes, "needs a disk with room");
    let aborted = |name: &str, line: &str| {
        sandbox.ctl(&format!("branch create {name}")).ok();
        sandbox.ctl_sh(&format!("--branch {name} run"), line).ok();
        sandbox.ctl(&format!("branch abort {name}")).ok();
    };
    aborted("small", "touch canary-small");
    aborted("large", &format!("fallocate -l {bytes} canary-large"));
    eventually("the older one is gone", || canaries(&sandbox) == "canary-large\n");
    sandbox.ctl("branch undo large").ok();
    sandbox.ctl("branch abort large").ok();
    aborted("last", "touch canary-last");
    eventually("the large one is gone", || canaries(&sandbox) == "canary-last\n");
    assert_has(&sandbox.ctl("gc").ok(), &["the decided branch last"]);
    assert_eq!(canaries(&sandbox), "");
}

//! kill -9 of the real program, at every system call that changes a file.

use super::*;

/// Builds `kill_at` beside the workspace, and says whether it works here.
pub fn build_killer(sandbox: &Sandbox) -> bool {
    sandbox.outside.compile("kill_at", include_str!("kill_at.c"));
    let works = sandbox.outside.succeeds("./kill_at 0 true");
    if !works {
        skip("ptrace is not allowed here");
    }
    works
}

fn doomed(sandbox: &Sandbox, at: usize) -> Lone<Wire> {
    under(sandbox, &["./kill_at", &at.to_string()])
}

fn reset(sandbox: &Sandbox) {
    let _ = fs::remove_dir_all(sandbox.outside.path("state"));
    fs::remove_dir_all(&sandbox.tree.root).unwrap();
    let _ = fs::remove_dir_all(sandbox.outside.path("elsewhere"));
    sandbox.outside.mkdir("work");
    sandbox.outside.write("elsewhere/old", "old");
    for path in ["a", "b", "dir/c", "dir/sub/d", "lone/e"] {
        sandbox.tree.write(path, format!("{path}\n"));
    }
    sandbox.tree.chmod("a", 0o750);
    give_another_group(&sandbox.tree, "a");
}

/// Kills execd at each point of `action` in turn. With `in_recovery`, the recovery that follows is killed too,
/// one point later each time, until it gets through.
fn survives_every_kill(sandbox: &Sandbox, action: Action, in_recovery: bool) {
    let snapshot = || (sandbox.tree.snapshot(), sandbox.outside.mkdir("elsewhere").snapshot());
    let packet = Request { cell: true, ..request("it", action.clone()) }.encode_to_vec();
    let send =
        |execd: &Wire| execd.send_packet(&packet, SendFlags::NOSIGNAL).ok().and_then(|()| execd.recv());
    reset(sandbox);
    let old = snapshot();
    let reply = send(&journalled(sandbox)).unwrap();
    assert_eq!(reply.error(), None);
    let new = snapshot();
    let (mut undone, mut landed) = (0, 0);
    for at in 1.. {
        reset(sandbox);
        if send(&doomed(sandbox, at)).is_some() {
            break;
        }
        if in_recovery {
            (1..).find(|at| doomed(sandbox, *at).try_send("hello", Hello {}).is_some());
        }
        let execd = journalled(sandbox);
        let known = execd.recall("it");
        let wanted = if known.is_some() { &new } else { &old };
        assert_eq!(&snapshot(), wanted, "{} killed at {at}: {known:?}", action.name());
        *if known.is_some() { &mut landed } else { &mut undone } += 1;
        let again = send(&execd).unwrap();
        assert_eq!((again.replayed, &again.result), (known.is_some(), &reply.result));
        assert_eq!(snapshot(), new);
    }
    assert!(undone >= 3 && landed >= 3, "{}: {undone} undone and {landed} landed", action.name());
}

#[test]
fn a_killed_action_is_whole_outside_the_workspace_too() {
    let sandbox = Sandbox::new(None);
    skip_unless!(build_killer(&sandbox));
    let elsewhere = |name| path_str(sandbox.outside.path("elsewhere").join(name));
    let actions: [Action; 3] = [
        write(&elsewhere("old"), "new").into(),
        rename("dir", &elsewhere("dir")).into(),
        Copy { from: elsewhere("old"), to: "b".into(), overwrite: true, ..Copy::default() }.into(),
    ];
    actions.into_iter().for_each(|action| survives_every_kill(&sandbox, action, false));
}

#[test]
fn a_killed_action_leaves_the_old_tree_and_a_free_id_or_the_new_tree_and_its_reply() {
    each_user(|sandbox| {
        skip_unless!(build_killer(sandbox));
        let actions: [Action; 6] = [
            write("a", "new").into(),
            write("x/y/z", "new").into(),
            Mkdir { mode: Some(0o775), ..mkdir("x/y") }.into(),
            remove_all("dir").into(),
            overwrite("a", "b").into(),
            rename("dir", "x/dir").into(),
        ];
        actions.into_iter().for_each(|action| survives_every_kill(sandbox, action, false));
    });
}

#[test]
fn a_killed_move_loses_nothing_if_its_source_is_out_of_sight_afterwards() {
    let sandbox = Sandbox::new(None);
    skip_unless!(build_killer(&sandbox));
    let (place, away) = (sandbox.outside.path("elsewhere"), sandbox.outside.path("away"));
    let moving = Request { cell: true, ..request("it", rename(&path_str(place.join("old")), "new")) };
    let is_killed = |at: &usize| {
        reset(&sandbox);
        let execd = doomed(&sandbox, *at);
        execd.send_packet(&moving.encode_to_vec(), SendFlags::NOSIGNAL).is_err() || execd.recv().is_none()
    };
    let mut landed = 0;
    for at in (1..).take_while(is_killed) {
        fs::rename(&place, &away).unwrap();
        journalled(&sandbox).call(Hello {}).unwrap();
        fs::rename(&away, &place).unwrap();
        assert!(sandbox.tree.has("new") || place.join("old").exists(), "killed at {at}");
        landed += usize::from(sandbox.tree.has("new"));
    }
    assert!(landed > 0);
}

#[test]
fn a_killed_patch_is_whole_even_if_its_recovery_is_killed_too() {
    let diff = "\
--- a/a\n+++ b/a\n@@ -1 +1 @@\n-a\n+changed\n\
--- a/b\n+++ /dev/null\n@@ -1 +0,0 @@\n-b\n\
--- /dev/null\n+++ b/b/inside\n@@ -0,0 +1 @@\n+new\n\
--- a/dir/sub/d\n+++ /dev/null\n@@ -1 +0,0 @@\n-dir/sub/d\n\
--- a/lone/e\n+++ /dev/null\n@@ -1 +0,0 @@\n-lone/e\n\
--- /dev/null\n+++ b/lone\n@@ -0,0 +1 @@\n+new\n";
    let sandbox = Sandbox::new(None);
    if build_killer(&sandbox) {
        survives_every_kill(&sandbox, patch(diff).into(), true);
    }
}

#[test]
fn a_receipt_outlives_kills_until_it_is_forgotten() {
    let sandbox = Sandbox::new(None);
    let execd = journalled(&sandbox);
    let reply = execd.try_send("kept", write("a", "1")).unwrap();
    execd.try_send("forgotten", write("b", "1")).unwrap();
    execd.try_send("refused", remove("missing")).unwrap();
    execd.call(Forget { ids: vec!["forgotten".into()], all: false }).unwrap();
    execd.call(Upload { handle: "left".into(), data: noise(999).into(), ..Upload::default() }).unwrap();
    execd.kill();
    sandbox.tree.write("a", "later");
    for _ in 0..2 {
        let execd = journalled(&sandbox);
        assert_eq!(
            execd.try_send("kept", write("a", "1")).unwrap(),
            Reply { replayed: true, ..reply.clone() }
        );
        assert!(execd.try_send("kept", write("a", "2")).unwrap().error().unwrap().is(Code::IdConflict));
        assert_eq!((execd.recall("forgotten"), execd.recall("refused")), (None, None));
        execd.kill();
    }
    assert_eq!((sandbox.tree.read("a"), sandbox.tree.snapshot().len()), ("later".into(), 2));
}

#[test]
fn the_journal_does_not_grow_with_what_is_forgotten() {
    let sandbox = Sandbox::new(None);
    let execd = journalled(&sandbox);
    execd.try_send("first", write("a", "")).unwrap();
    // Each of these adds about 10 KiB to the journal.
    let path = vec!["n".repeat(250); 10].join("/");
    for _ in 0..300 {
        assert_eq!(execd.try_send("id", write(&path, "")).unwrap().error(), None);
        execd.call(Forget { ids: vec!["id".into()], all: false }).unwrap();
    }
    execd.kill();
    assert!(sandbox.outside.path("state/journal").metadata().unwrap().len() < 1200 << 10);
    assert!(journalled(&sandbox).recall("first").is_some());
}

//! What is a change, what conflicts, and what a commit and an undo leave.

use execd_proto::{Changes, Code, Commit, Effect, Recall, ShowBranch, Undo};

use super::scene::{REPOSITORY, Scene, in_scene, lines, on_overlays};
use crate::committer::base::live::MAX_HASHED_FILE;
use crate::committer::undo::data::MAX_BYTES;

const BASE: &str = "echo 1 >a; echo 1 >b; mkdir -p d/e; echo 1 >d/f; echo 1 >d/e/g; ln -s a l";

fn commit_paths(paths: &[&str]) -> Commit {
    Commit { paths: paths.iter().map(|it| it.to_string()).collect(), ..Commit::default() }
}

#[test]
fn a_commit_gives_the_branchs_tree_and_an_undo_the_old_one() {
    on_overlays(|| {
        for (more, script, changes) in [
            ("", "sed -i s/1/2/ a; echo 2 >t; mv t b; rm d/f; echo 22 >d/f", "M a, M b, M d/f"),
            ("", ": >>a; cp b t; mv t b; touch -d 2001-01-01 d/f d/e; chmod u+s d/e/g; chmod u-s d/e/g", ""),
            (
                "",
                "mkdir empty; mkfifo -m 666 p; ln -sf b l; chmod 755 a; chmod 700 d",
                "M a, M d/, A empty/, M l, A p",
            ),
            ("", "mv d o", "D d/, D d/e/, D d/e/g, D d/f, A o/, A o/e/, A o/e/g, A o/f"),
            ("", "rm -r d; mkdir -p d/e; echo 1 >d/f", "D d/e/g"),
            (
                "",
                "rm -r d a l; echo 1 >d; mkdir a l; echo 1 >l/x",
                "M a/, M d, D d/e/, D d/e/g, D d/f, M l/, A l/x",
            ),
            ("cp -a d o; echo 2 >o/e/g", "mv d t; mv o d; mv t o", "M d/e/g, M o/e/g"),
            ("cp -al d o; echo 1 >o/h", "rm -r d; mv o d", "A d/h, D o/, D o/e/, D o/e/g, D o/f, D o/h"),
            ("ln a h", "chmod 600 a", "M a"),
            (
                "chmod 555 d d/e",
                "echo 2 >d/f; rm -r d/e; mkdir -m 500 d/n; echo 1 >d/n/x",
                "D d/e/, D d/e/g, M d/f, A d/n/, A d/n/x",
            ),
            ("", "echo 2 >d/f; chmod 555 d", "M d/, M d/f"),
            ("", ": >z; truncate -s 300000 s; echo 1 >>s; truncate -s 900000 s", "A s, A z"),
        ] {
            let mut scene = Scene::new(&format!("{BASE}; {more}"));
            let before = scene.tree("base");
            scene.branch(script);
            let listed = scene.call(Changes::default()).unwrap();
            assert_eq!(lines(&listed), changes, "{script}");
            scene.restart();
            let wanted = scene.tree("merged0");
            assert_eq!(scene.commit().unwrap().changes.unwrap(), listed, "{script}");
            assert_eq!(scene.tree("base"), wanted, "{script}");
            scene.discard_upper();
            assert_eq!(scene.call(Undo::default()).unwrap().restored, listed.total, "{script}");
            assert_eq!(scene.tree("base"), before, "{script}");
            assert!(scene.call(Undo::default()).unwrap_err().is(Code::NotFound));
        }
    });
}

#[test]
fn only_changes_to_the_same_path_conflict() {
    on_overlays(|| {
        let object = "mkdir -p .git/objects/a; echo 2 >.git/objects/a/b";
        // What the owner does before and after the branch's action, and the paths that conflict.
        for (early, script, late, conflicts) in [
            ("", "echo 2 >a", "echo 3 >a", "a"),
            ("echo 3 >a", "echo 2 >a", "", "a"),
            ("chmod 600 a", "echo 2 >a", "", "a"),
            ("", "echo 2 >a", "rm a", "a"),
            ("", "rm a", "echo 3 >a", "a"),
            ("", "echo 2 >n", "echo 3 >n", "n"),
            ("", "rm -r d", "echo 3 >d/e/n", "d/e/n"),
            ("", "rm -r d; mkdir d", "echo 3 >d/n", ""),
            ("", "mv d o", "echo 3 >d/e/g", "d/e/g"),
            ("", "echo 2 >d/n", "rm -r d", "d"),
            ("", "mkdir n; echo 2 >n/x", "mkdir n; echo 3 >n/x", "n/x"),
            ("", "mkdir n; echo 2 >n/x", "mkdir n; echo 3 >n/y", ""),
            ("echo 3 >d/n", "echo 2 >d/f", "echo 3 >b; rm d/e/g; chmod 700 d", ""),
            ("", "echo 2 >a", "ln a i", ""),
            ("", "echo 2 >a", "touch a; cp a t; mv t a", ""),
            ("", "echo 2 >>a", "echo 2 >>a", "a"),
            ("", "echo 2 >>n", "echo 2 >>n", "n"),
            ("", "chmod 700 a; rm b; mkdir n; : >n/x", "chmod 700 a; rm b; mkdir n; : >n/x", ""),
            ("", object, object, ""),
            ("", ": >>a; : >>d/f", "echo 3 >a; rm -r d", ""),
        ] {
            let mut scene = Scene::new(BASE);
            scene.owner(early);
            scene.branch(script);
            scene.owner(late);
            scene.restart();
            let (before, owners) = (scene.tree("base"), scene.owner("grep -rl 3 . | sort"));
            let refusal = scene.commit().err();
            let named = refusal.as_ref().map_or("", |it| &it.details["paths"]);
            assert_eq!(named, conflicts, "{early} / {script} / {late}");
            assert_eq!(scene.owner("grep -rl 3 . | sort"), owners, "{script} / {late}");
            if let Some(refusal) = refusal {
                assert!(refusal.is(Code::Conflict) && refusal.effect() == Effect::None);
                assert!(refusal.message.ends_with(conflicts));
                assert_eq!(scene.tree("base"), before);
                scene.call(Commit { force: true, ..Commit::default() }).unwrap();
                assert_eq!(scene.owner(&format!("grep -rl 3 {conflicts} || :")), "", "{script} / {late}");
            }
        }
    });
}

#[test]
fn a_path_that_no_action_reported_is_judged_by_its_times() {
    in_scene(BASE, |scene| {
        scene.sh("merged0", "echo 2 >a");
        scene.owner("echo 3 >a");
        scene.restart();
        scene.branch("echo 2 >b");
        assert_eq!(scene.commit().unwrap_err().details["paths"], "a");
    });
}

#[test]
fn a_touch_conflicts_only_with_a_file_too_large_to_note() {
    in_scene(&format!("truncate -s {MAX_HASHED_FILE} a b; echo >>b"), |scene| {
        scene.branch("echo 2 >a; echo 2 >b");
        scene.owner("touch a b");
        assert_eq!(scene.commit().unwrap_err().details["paths"], "b");
    });
}

#[test]
fn a_stale_view_adds_no_changes() {
    in_scene("mkdir d; echo 1 >d/a; echo 1 >d/b", |scene| {
        scene.branch("echo 2 >d/a; cat d/b; ls d; test ! -e d/c");
        scene.owner("echo 3 >d/c; echo 33 >t; mv t d/b");
        assert_eq!(scene.changes(), "M d/a");
    });
}

#[test]
fn a_commit_takes_chosen_paths_and_is_bound_to_a_digest() {
    in_scene(BASE, |scene| {
        scene.branch("echo 2 >a; mkdir -p n/m .git; echo 2 >n/m/x; echo 2 >n/y; rm -r d; echo 2 >.envrc");
        let digest = scene.call(Changes::default()).unwrap().digest;
        scene.branch("echo 4 >n/y");
        for (commit, code) in [
            (Commit { digest, ..commit_paths(&["a"]) }, Code::Conflict),
            (commit_paths(&["a", "typo"]), Code::NotFound),
            (commit_paths(&["../a"]), Code::OutsideWorkspace),
            (commit_paths(&[".git/refs"]), Code::InvalidRequest),
            (commit_paths(&["."]), Code::Sensitive),
        ] {
            assert!(scene.call(commit).unwrap_err().is(code), "{code:?}");
        }
        let digest = scene.call(Changes::default()).unwrap().digest;
        let result = scene.call(Commit { digest, ..commit_paths(&["./n/m/", "d/e"]) }).unwrap();
        assert_eq!(lines(&result.changes.unwrap()), "D d/e/, D d/e/g, A n/, A n/m/, A n/m/x");
        assert_eq!(scene.owner("grep -r . . | sort | xargs"), "./a:1 ./b:1 ./d/f:1 ./n/m/x:2");
        let progress = scene.call(ShowBranch::default()).unwrap().progress.unwrap();
        assert_eq!((progress.done, progress.total), (5, 5));
    });
}

#[test]
fn a_tree_that_several_threads_read_and_copy_lands_as_it_was_reviewed() {
    in_scene(BASE, |scene| {
        let before = scene.owner("find . | sort");
        scene.branch("mkdir -p n/a n/b; for n in $(seq 200); do echo $n >n/a/$n; echo b$n >n/b/$n; done");
        let digest = scene.call(Changes::default()).unwrap().digest;
        scene.branch("echo c200 >n/b/200");
        assert!(scene.call(Commit { digest, ..Commit::default() }).unwrap_err().is(Code::Conflict));
        assert_eq!(scene.owner("find . | sort"), before);

        let all = "grep -r . n | sort";
        let (digest, reviewed) = (scene.call(Changes::default()).unwrap().digest, scene.branch(all));
        scene.call(Commit { digest, ..Commit::default() }).unwrap();
        assert_eq!(scene.owner(all), reviewed);
        scene.call(Undo::default()).unwrap();
        assert_eq!(scene.owner("find . | sort"), before);
    });
}

#[test]
fn a_refreshed_index_is_no_change_and_no_conflict() {
    on_overlays(|| {
        let refresh = "touch -d \"@$(($(date +%s) - $$))\" b; git status >/dev/null";
        for form in [
            "",
            "git update-index --index-version 4",
            "rm -rf .git; git init -q --object-format=sha256; git add .",
        ] {
            let mut scene = Scene::new(&format!("{REPOSITORY}; {form}"));
            scene.owner(refresh);
            scene.branch(&refresh.replace(" b;", " a;"));
            assert_eq!(scene.changes(), "", "{form}");
            scene.branch("echo 2 >a; git commit -qam second");
            scene.owner(refresh);
            scene.restart();
            scene.commit().unwrap();
            assert_eq!(scene.owner("git fsck; git status -s; git log -1 --format=%s"), "second");
        }
        let mut scene = Scene::new(REPOSITORY);
        scene.branch("echo 2 >a; git add a; : >.git/HEAD.lock");
        scene.owner("echo 3 >b; git add b");
        scene.restart();
        assert!(!scene.changes().contains("lock"));
        scene.commit().unwrap();
        assert_eq!(scene.owner("git status -s"), "M  a\nM  b");
    });
}

#[test]
fn an_outside_git_directory_lands_and_is_undone_with_the_tree() {
    on_overlays(|| {
        let mut scene =
            Scene::new(&format!("mkdir ../repo; cd ../repo; {REPOSITORY}; git worktree add -q ../base"));
        scene.branch("echo 2 >a; git --git-dir=../merged1/worktrees/base --work-tree=. commit -qam second");
        scene.branch(": >../merged1/objects/info/alternates");
        assert!(scene.changes().contains("M .git/refs/heads/base, "));
        let log = "git fsck --no-dangling; git status -s; cat a; git log --format=%s";
        assert_eq!(scene.owner(log), "1\nfirst");
        scene.restart();
        scene.call(Commit { allow_sensitive: true, ..Commit::default() }).unwrap();
        assert_eq!(scene.owner(log), "2\nsecond\nfirst");
        scene.owner("git tag kept");
        scene.discard_upper();
        scene.call(Undo::default()).unwrap();
        assert_eq!(scene.owner(log), "1\nfirst");
        assert_eq!(scene.owner("test ! -e ../repo/.git/objects/info/alternates; git show kept:a"), "2");
    });
}

#[test]
fn an_undo_refuses_to_lose_later_work() {
    in_scene(BASE, |scene| {
        let before = scene.tree("base");
        scene.branch("echo 2 >a; rm b; mkdir n; echo 2 >n/x");
        scene.call_as("commit", Commit::default()).unwrap();
        scene.discard_upper();
        let recalled = |id: &str| !scene.call(Recall { id: id.into() }).unwrap().reply.is_empty();
        assert!(recalled("commit") && !recalled("other"));
        scene.owner("echo 3 >a; echo 3 >b; mkdir n/m; echo 3 >n/m/y");
        assert_eq!(scene.call(Undo::default()).unwrap_err().details["paths"], "a\nb\nn/m\nn/m/y");
        scene.call(Undo { force: true, ..Undo::default() }).unwrap();
        assert_eq!(scene.tree("base"), before);
    });
}

#[test]
fn a_directory_that_both_sides_filled_gets_a_later_time_than_either() {
    in_scene(BASE, |scene| {
        scene.branch("echo 2 >d/x; touch -d 2001-01-01 d");
        scene.owner("echo 3 >d/y; touch -d 2002-01-01 d; touch -d 2003-01-01 mark");
        scene.commit().unwrap();
        scene.owner("test d -nt mark");
    });
}

#[test]
fn what_is_kept_for_an_undo_is_bounded() {
    on_overlays(|| {
        for (size, is_kept) in [(MAX_BYTES, true), (MAX_BYTES + 1, false)] {
            let scene = Scene::new(&format!("truncate -s {size} big"));
            scene.branch("rm big; truncate -s 1T sparse");
            assert_eq!(scene.commit().unwrap().no_undo.is_empty(), is_kept);
            assert_eq!(scene.path("state/undo").exists(), is_kept);
            assert_eq!(scene.call(Undo::default()).is_ok(), is_kept);
        }
    });
}

#[test]
fn what_cannot_be_read_is_named_and_nothing_lands() {
    in_scene(BASE, |scene| {
        let before = scene.tree("base");
        scene.branch("echo 2 >a; mkdir n; echo 2 >n/x; chmod 0 n/x");
        assert_eq!(scene.changes(), "M a, A n/, A n/x");
        for (script, path) in [("", "n/x"), ("chmod 0 n", "n")] {
            scene.branch(script);
            let error = scene.commit().unwrap_err();
            assert!(error.is(Code::Denied) && error.details["path"] == path, "{error}");
            assert_eq!(scene.tree("base"), before);
        }
        scene.branch("chmod 755 n; chmod 6755 n/x");
        scene.commit().unwrap();
        assert_eq!(scene.owner("stat -c %a n/x"), "755");
    });
}

#[test]
fn notes_that_end_anywhere_are_read_up_to_there() {
    in_scene(BASE, |scene| {
        scene.branch("echo 2 >a; echo 2 >b");
        for cut in ["-3", "20", "5"] {
            scene.sh("state", &format!("truncate -s {cut} notes"));
            scene.restart();
            assert_eq!(scene.changes(), "M a, M b");
        }
        scene.owner("echo 3 >b");
        scene.restart();
        assert_eq!(scene.commit().unwrap_err().details["paths"], "b");
    });
}

//! The owner's work is never overwritten unasked, and a branch cannot hide its own.

use execd_proto::{BranchDiff, Changes, Code, Commit, Undo};

use super::scene::{REPOSITORY, Scene, in_scene, lines, on_overlays};

#[test]
fn a_new_mount_forgives_no_earlier_edit() {
    in_scene("echo 1 >a", |scene| {
        scene.owner("echo 3 >>a");
        scene.restart();
        scene.branch("echo 2 >a");
        assert_eq!(scene.commit().unwrap_err().details["paths"], "a");
    });
}

#[test]
fn a_ref_that_the_owner_has_set_and_packed_conflicts() {
    in_scene(&format!("{REPOSITORY}; git pack-refs --all"), |scene| {
        scene.branch("git tag same; git tag other; git commit -q --allow-empty -m second");
        scene.owner("git tag same; git tag other HEAD^{tree}; git pack-refs --all");
        scene.restart();
        assert_eq!(scene.commit().unwrap_err().details["paths"], ".git/refs/tags/other");
    });
}

#[test]
fn an_undo_moves_a_ref_that_has_been_packed_since() {
    in_scene(&format!("{REPOSITORY}; git pack-refs --all"), |scene| {
        scene.branch("echo 2 >a; git commit -qam second");
        scene.commit().unwrap();
        scene.discard_upper();
        scene.owner("git pack-refs --all");
        scene.call(Undo::default()).unwrap();
        assert_eq!(scene.owner("cat a; git log --format=%s; git status -s"), "1\nfirst");
    });
}

#[test]
fn a_directory_that_both_sides_make_during_one_command_loses_nothing() {
    in_scene("", |scene| {
        scene.sh("merged0", "mkdir n; echo 2 >n/x");
        scene.owner("mkdir n; echo 3 >n/y");
        scene.restart();
        scene.commit().unwrap();
        assert_eq!(scene.owner("cat n/x n/y"), "2\n3");
    });
}

#[test]
fn what_the_base_tracks_is_shown_though_the_branch_ignores_it() {
    on_overlays(|| {
        for version in [2, 4] {
            let scene = Scene::new(&format!(
                "mkdir d; echo 1 >d/e; echo 1 >d/f; {REPOSITORY}; git update-index --index-version {version}"
            ));
            scene.branch("echo 2 >d/f; git rm -rq --cached d; echo d >>.git/info/exclude");
            let summary = scene.call(Changes { summary: true, ..Changes::default() }).unwrap();
            assert_eq!(lines(&summary), "M .git/*2, M d/f");
            assert!(scene.call(BranchDiff::default()).unwrap().patch.ends_with(b"-1\n+2\n"));
        }
    });
}

#[test]
fn a_hook_is_sensitive_though_the_repository_does_not_name_its_directory() {
    in_scene("mkdir hooks bin", |scene| {
        scene.branch("touch hooks/pre-commit hooks/useThing.js bin/pre-commit");
        assert_eq!(scene.changes(), "A bin/pre-commit, A hooks/pre-commit!, A hooks/useThing.js");
    });
}

#[test]
fn a_directory_that_cannot_be_read_keeps_nothing_else_from_being_listed_or_committed() {
    in_scene("", |scene| {
        scene.branch("echo 2 >a; mkdir n; echo 2 >n/x; chmod 0 n");
        assert_eq!(scene.changes(), "A a, A n/");
        let commit = |path: &str| scene.call(Commit { paths: vec![path.into()], ..Commit::default() });
        assert!(commit("n").unwrap_err().is(Code::Denied));
        commit("a").unwrap();
        assert_eq!(scene.owner("ls"), "a");
    });
}

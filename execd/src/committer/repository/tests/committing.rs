//! From the branch to the workspace, and back by an undo.

use execd_proto::{Code, Error};

use super::*;

const MAIN: &str = ".git/refs/heads/main";

#[test]
fn both_sides_work_ends_in_one_history() {
    // The setup, the agent's script, the owner's, and the workspace afterwards.
    let table = [
        ("", "save a 1 A", "", "first A"),
        ("", "save a 1 A", "save b 1 B", "first B A"),
        ("", "save a 1 A; save a 2 A2", "save a 20 B", "first B A A2"),
        ("", "edit a 1 A; git add a", "save b 1 B", "first B\nM  a"),
        ("", "save a 1 A", "edit b 1 B; git add b", "first A\nM  b"),
        ("", "save a 1 A", "edit a 20 B; git add a", "first A\nM  a"),
        ("", "git commit -q --allow-empty -m none", "save b 1 B", "first B none"),
        ("", "git rm -qr dir; git commit -qm A", "save b 1 B; git gc -q", "first B A"),
        ("", "save dir/c 1 A; git gc -q", "save b 1 B", "first B A"),
        ("git gc -q", "save a 1 A; git pack-refs --all", "save b 1 B; git gc -q", "first B A"),
        ("save b 1 B", "save a 1 A", "git commit -q --amend -m B2", "first B2 A"),
        ("save b 1 B", "save a 1 A", "git reset -q --hard HEAD~", "first A"),
        ("save b 1 B", "git commit -q --amend -m B2", "git status", "first B2"),
        ("", "save a 1 same; save a 9 A", "edit a 1 same; git commit -qam B", "first B A"),
        ("", "save a 1 x; save a 1 y", "save b 1 B; save a 1 x; save a 1 y", "first B x y"),
        (
            "",
            "git checkout -qb t; save a 1 T; git checkout -q -; git merge -q --no-ff -m M t",
            "save b 1 B",
            "first B M",
        ),
        ("", "git checkout -qb topic; save a 1 A", "save b 1 B", "first B A"),
        ("git checkout -q --detach", "save a 1 A", "save b 1 B", "first B A"),
        (
            "git checkout -q --orphan new; git rm -qrf .",
            "echo >x; git add x; git commit -qm A",
            "echo >y; git add y; git commit -qm B",
            "B A",
        ),
        ("git update-index --index-version 4", "save dir/c 1 A", "save b 1 B", "first B A"),
        ("", "save a 1 A", "git update-index --assume-unchanged a; echo >n; git add -N n", "first A\n A n"),
        ("git update-index --split-index", "save a 1 A", "", "first A"),
    ];
    for (setup, agent, owner, expected) in table {
        let scene = after(setup, agent, owner);
        assert_eq!(scene.merge(COMMIT).conflicts, [], "{agent} | {owner}");
        assert_eq!(scene.state("workspace"), expected, "{agent} | {owner}");
        assert_eq!(
            scene.owner("git rev-parse HEAD@{0} 2>&1"),
            scene.owner("git rev-parse HEAD"),
            "{agent} | {owner}"
        );
    }
}

#[test]
fn what_would_lose_work_or_misplace_it_conflicts() {
    let merging = "git checkout -qb t; save b 1 T; git checkout -q -; git merge -q --no-ff --no-commit t";
    let table = [
        ("", "save a 1 A", "save a 1 B", MAIN, "conflicts in a"),
        ("save b 1 B", "git commit -q --amend -m A", "save a 1 C", MAIN, "amended"),
        ("", "edit a 1 A; git add a", "save a 1 B", ".git/index", "staged or committed a"),
        ("", "echo >x; git add x", "mkdir x; echo >x/y; git add x", ".git/index", "in its way"),
        ("", "save a 1 A", "git checkout -qb other", ".git/HEAD", "the workspace on other"),
        (
            "git branch t",
            "git checkout -q t",
            "git branch -f t $(git commit-tree -m x HEAD:)",
            ".git/HEAD",
            "on t",
        ),
        ("", "save a 1 A", merging, ".git/HEAD", "the workspace is in the middle of a merge"),
        ("", merging, "save a 1 B", ".git/HEAD", "the branch is in the middle of a merge"),
        ("", "git tag v", "git tag -am v v", ".git/refs/tags/v", "sets it to"),
        (
            "git branch t",
            "git branch -qD t",
            "git branch -f t $(git commit-tree -m x HEAD:)",
            ".git/refs/heads/t",
            "to nothing",
        ),
        ("", "git branch x", "git branch x/y; git pack-refs --all", ".git/refs/heads/x", "beside"),
        (
            "git branch t",
            "save a 1 A; git branch -f t",
            "git worktree add -q ../w t",
            ".git/refs/heads/t",
            "checked out",
        ),
        ("", "echo junk > .git/refs/heads/t", "", ".git/refs/heads/t", "no valid value"),
        ("", "git rev-parse HEAD | tr 0-9 1-90 > .git/refs/heads/t", "", ".git/refs/heads/t", "missing"),
        (
            "",
            "git update-index --add --cacheinfo 100644,$(echo | git hash-object --stdin),x",
            "",
            ".git/index",
            "missing",
        ),
        ("", "rm .git/HEAD", "", ".git", "removed"),
        ("git update-index --split-index", "save a 1 A", "save b 1 B", ".git/index", "by entry"),
    ];
    for (setup, agent, owner, path, words) in table {
        after(setup, agent, owner).conflicts(COMMIT, path, words);
    }
}

#[test]
fn housekeeping_is_no_change() {
    let setup = "save a 1 A; git branch x/y; git tag -am v v; edit b 1 B; git stash -q";
    let scene = after(setup, "git gc -q; git status", "git branch -qD x/y; git gc -q; save a 1 B");
    let outcome = scene.lands(COMMIT);
    assert_eq!((outcome.writes, outcome.moved), (vec![], false));
}

#[test]
fn a_deleted_ref_leaves_no_packed_entry_and_its_name_can_be_a_directory() {
    let setup =
        "git branch x; git branch y/z; git tag -am u u; git tag -am v v; git pack-refs --all; git branch w/w";
    let scene = after(
        setup,
        "git branch -qD x y/z w/w; git tag -d u; git branch x/x; git branch y; git branch w",
        "",
    );
    scene.lands(COMMIT);
    let refs = "git show-ref --dereference";
    assert_eq!(scene.owner(refs), scene.agent(refs));
    assert_eq!(scene.state("workspace"), "first");
}

#[test]
fn a_replay_keeps_authors_and_messages_and_runs_nothing_of_the_branch() {
    let agent = "edit a 1 A; git commit -qa --author 'Ann <ann@example.com>' --date 2001-02-03T04:05:06Z -m A -m '# body'
        echo 'a merge=evil' > .gitattributes; git add .; git commit -qm attributes
        git config merge.evil.driver \"touch $PWD/../ran\"";
    for options in ["", "--object-format=sha256"] {
        let scene = Scene::init(options, "");
        scene.agent(&format!("{agent}; save a 2 A2"));
        scene.owner("save a 20 B");
        assert_eq!(scene.lands(COMMIT).replayed, 3);
        let show = "git log -1 --format='%an %ae %ad %B' HEAD~2";
        assert_eq!(scene.owner(show), scene.agent(show));
        assert_eq!(scene.state("workspace"), "first B A attributes A2");
        assert!(!scene.top.path().join("ran").exists());
    }
}

#[test]
fn an_object_that_the_owner_pruned_is_supplied_if_the_branch_still_has_it() {
    let scene = after(
        "echo lost | git hash-object -w --stdin",
        "echo lost > x; git add x; git commit -qm A",
        "git prune",
    );
    scene.lands(COMMIT);
    assert_eq!(scene.state("workspace"), "first A");

    let scene =
        after("echo lost | git hash-object -w --stdin", "git prune --dry-run > ../pruned", "git prune");
    scene.agent(
        "echo lost > x; git add x; git commit -qm A; git rm -q x
        rm .git/objects/$(sed 's,..,&/,; s, .*,,' ../pruned)",
    );
    scene.conflicts(Direction::Commit { force: true }, MAIN, "missing");
}

#[test]
fn a_reflog_entry_whose_objects_are_gone_is_left_out() {
    let agent = "save a 1 gone; id=$(git rev-parse HEAD:a); git reset -q --hard HEAD~; save a 1 A
        rm .git/objects/$(echo $id | sed 's,..,&/,')";
    let scene = after("", agent, "");
    scene.lands(COMMIT);
    assert_eq!(scene.state("workspace"), "first A");
    assert_eq!(scene.owner("git log -g --format=%s main | xargs"), "A first first");
}

#[test]
fn stashes_of_both_sides_survive_and_dropped_ones_stay_dropped() {
    let stash = |name: &str| format!("edit a 1 {name}; git stash -qm {name};");
    let setup = ["one", "two", "three"].map(stash).concat();
    let scene = after(
        &setup,
        &format!("git stash drop -q; {}", stash("A")),
        &format!("git stash drop -q 2; {}", stash("B")),
    );
    scene.lands(COMMIT);
    assert_eq!(scene.owner("git stash list --format=%s | cut -d' ' -f3 | xargs"), "A B two");
    assert_eq!(scene.owner("git stash pop -q; head -n1 a"), "A");
}

#[test]
fn a_ref_that_both_fetched_takes_the_later_commit() {
    let fetch = |id| format!("git update-ref refs/remotes/o/main {id}");
    for (ours, theirs) in [("HEAD", "HEAD~"), ("HEAD~", "HEAD")] {
        let scene =
            after(&format!("{}; save a 1 x; save a 1 y", fetch("HEAD")), &fetch(ours), &fetch(theirs));
        scene.lands(COMMIT);
        assert_eq!(scene.owner("git log -1 --format=%s o/main"), "y");
    }
}

#[test]
fn force_lets_the_branch_win_and_the_reflog_keeps_the_loser() {
    let scene = after("", "save a 1 A", "save a 1 B");
    scene.lands(Direction::Commit { force: true });
    assert_eq!(scene.state("workspace"), "first A");
    assert_eq!(scene.owner("git log -g --format=%s main | xargs"), "A B first");
}

#[test]
fn a_rebase_that_the_branch_finishes_is_over_in_the_workspace() {
    let setup =
        "git checkout -qb t; save a 1 T; git checkout -q -; save a 1 M; git rebase -q t >/dev/null 2>&1 || :";
    let scene = after(setup, "seq 20 > a; git add a; GIT_EDITOR=: git rebase --continue 2>&1", "");
    scene.lands(COMMIT);
    assert_eq!(scene.state("workspace"), "first T M");
    assert!(!scene.git.workspace_git.join("rebase-merge").exists());
}

#[test]
fn the_owners_stat_data_and_cached_trees_are_kept() {
    let scene = after("touch -d 2020-01-01 a b dir/c; git commit -qam x --allow-empty", "save a 1 A", "");
    scene.lands(COMMIT);
    assert_eq!(scene.owner("git diff-files --name-only; grep -c TREE .git/index"), "a\n1");
    assert_eq!(scene.owner("git write-tree"), scene.agent("git write-tree"));
}

#[test]
fn an_undo_takes_a_replay_back_and_keeps_what_was_staged_since() {
    let scene = after("git branch old", "save a 1 A; git branch -qD old; git branch new", "save b 1 B");
    let look = "git show-ref; git reflog; git reflog old";
    let before = scene.owner(look);
    scene.lands(COMMIT);
    scene.owner("edit dir/c 1 C; git add dir; git gc -q");
    scene.lands(UNDO);
    assert_eq!((scene.state("workspace"), scene.owner(look)), ("first B\nM  dir/c".into(), before));

    let scene = after("", "save a 1 A", "");
    scene.lands(COMMIT);
    scene.owner("save b 1 B");
    scene.conflicts(UNDO, MAIN, "--force");
}

#[test]
fn an_unknown_base_conflicts_unless_the_file_never_does() {
    struct Unknown;
    impl Side for Unknown {
        fn read(&self, _: &Path) -> Result<Option<Vec<u8>>> {
            Err(Error::new(Code::Conflict, "unknown", "None."))
        }
        fn list(&self, _: &Path) -> Result<Vec<(OsString, bool)>> {
            Ok(Vec::new())
        }
    }
    let scene = after("", "save a 1 A", "save b 1 B");
    let (source, target) = (Dir(scene.git.branch.clone()), Dir(scene.git.workspace.clone()));
    for (name, conflicts) in [("refs/heads/main", 1), ("index", 1), ("logs/HEAD", 0), ("COMMIT_EDITMSG", 0)] {
        let paths = &[Path::new(GIT).join(name)];
        let outcome = merge(
            &scene.git,
            Merge { base: &Unknown, source: &source, target: &target, paths, direction: COMMIT },
        );
        assert_eq!(outcome.unwrap().conflicts.len(), conflicts, "{name}");
    }
}

#[test]
fn a_reftable_crosses_whole_or_conflicts() {
    // Git has had it since 2.45.
    let options =
        Scene::new("").sh(".", "git init -h 2>&1 | grep -q ref-format && echo --ref-format=reftable || :");
    if options.is_empty() {
        return;
    }
    let scene = Scene::init(&options, "");
    scene.agent("save a 1 A");
    scene.owner("edit b 1 B; git add b");
    assert!(scene.lands(COMMIT).moved);
    assert_eq!(scene.state("workspace"), "first A\nM  b");
    scene.owner("git commit -qm B");
    scene.conflicts(UNDO, ".git/reftable", "cannot be merged");
}

#[test]
fn an_index_may_not_stage_a_path_outside_the_work_tree() {
    let scene =
        after("", "mkdir .gix; echo >.gix/x; git add .gix; LC_ALL=C sed -i s/.gix/.git/ .git/index", "");
    scene.conflicts(COMMIT, ".git/index", "git forbids");
}

//! Git's own state is held with the files.

use super::*;

const COMMIT: &str = "echo x >> a && git commit -qam held";
const IDENTITY: &str = "git config user.name Owner; git config user.email owner@example.com";

fn subject(tree: &Tree) -> String {
    tree.git_text(&["log", "-1", "--format=%s"])
}

/// Makes `git status` write the index again, as an editor's does.
fn refresh_index(tree: &Tree) {
    tree.sh("touch -d @1000000000 untouched; git status");
}

#[track_caller]
fn assert_sound(tree: &Tree) {
    assert_eq!(tree.sh("git fsck --strict --no-dangling 2>&1 && git status --porcelain"), "");
}

/// The subjects of the commits that `name` reaches, oldest first.
fn history(tree: &Tree, name: &str) -> String {
    tree.sh(&format!("git log --reverse --format=%s {name} | xargs")).trim().into()
}

/// A shell line that appends to a file and commits it, with the file's name as the subject.
fn save(file: &str) -> String {
    format!("echo more >>{file} && git add {file} && git commit -qm {file}")
}

/// Commits the files `a` and `b`, with the subject `all`.
fn start(sandbox: &Sandbox) -> &Tree {
    fill(&sandbox.tree, &["a", "b"]);
    sandbox.tree.commit_all();
    sandbox.tree.sh(IDENTITY);
    &sandbox.tree
}

#[track_caller]
fn in_branch(sandbox: &Sandbox, line: &str) -> String {
    sandbox.ctl_sh("--branch b run", line).ok()
}

/// Makes the workspace a linked worktree, and gives the main one.
fn link(sandbox: &Sandbox) -> Tree {
    let main = sandbox.outside.mkdir("main");
    fill(&main, &["a", "untouched"]);
    main.commit_all();
    main.sh(IDENTITY);
    main.git(&["worktree", "add", "-q", "../work"]);
    main
}

#[test]
fn a_git_commit_lands_although_the_owners_editor_ran_git_status() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a", "untouched"]);
        sandbox.tree.commit_all();
        sandbox.stage(COMMIT);
        refresh_index(&sandbox.tree);
        assert_eq!(subject(&sandbox.tree), "all\n");
        sandbox.ctl("branch commit b").ok();
        assert_eq!(subject(&sandbox.tree), "held\n");
        assert_sound(&sandbox.tree);
        sandbox.ctl("branch undo b").ok();
        assert_eq!(subject(&sandbox.tree), "all\n");
        assert_sound(&sandbox.tree);
    });
}

#[test]
fn a_refreshed_index_is_no_change() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "a\n");
        sandbox.tree.sh("touch -d @1000000000 a");
        sandbox.stage("was=$(cksum .git/index); git status; [ \"$was\" != \"$(cksum .git/index)\" ]");
        assert_eq!(sandbox.changes(), "");
    });
}

#[test]
fn git_state_lands_whole_or_not_at_all() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "a\n");
        sandbox.stage(COMMIT);
        sandbox.ctl("branch commit b .git/refs").refused("invalid_request");
        sandbox.tree.commit_file("a", "the owner's\n");
        let before = sandbox.tree.snapshot();
        assert_has(sandbox.ctl("branch commit b").refused("conflict"), &[".git/refs/heads/main"]);
        assert!(sandbox.tree.snapshot() == before);
    });
}

#[test]
fn a_dry_run_in_a_linked_worktree_moves_no_ref() {
    each_user(|sandbox| {
        let main = link(sandbox);
        let before = (main.snapshot(), sandbox.tree.snapshot());
        let ran = sandbox.ctl_sh("run --dry-run", &format!("{COMMIT} && git log -1 --format=%s"));
        assert_eq!(ran.ok(), "held\n");
        assert_has(&ran.stderr, &["M .git/refs/heads/work\n", "M a\n"]);
        assert!((main.snapshot(), sandbox.tree.snapshot()) == before);
    });
}

#[test]
fn a_linked_worktrees_git_directory_is_committed_and_undone_with_its_files() {
    each_user(|sandbox| {
        let main = link(sandbox);
        sandbox.stage(COMMIT);
        refresh_index(&sandbox.tree);
        sandbox.ctl("branch commit b").ok();
        assert_eq!([subject(&sandbox.tree), subject(&main)], ["held\n", "all\n"]);
        assert_sound(&sandbox.tree);
        sandbox.ctl("branch undo b").ok();
        assert_eq!([subject(&sandbox.tree), sandbox.tree.read("a")], ["all\n", "a\n"]);
        assert_sound(&sandbox.tree);
    });
}

#[test]
fn hooks_and_config_are_read_only_in_a_branch_and_sensitive_where_the_policy_opens_them() {
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        let line = "echo x > .git/hooks/pre-commit || git config core.pager evil";
        assert_ne!(sandbox.ctl_sh("run --atomic", line).code, Some(0));
        let ran = sandbox.ctl_sh("--allow-git-config run --atomic", &line.replace("||", "&&"));
        assert_eq!(ran.code, Some(125));
        assert_has(
            &ran.stderr,
            &["sensitive: .git/config: ", "sensitive: .git/hooks/pre-commit: ", "error[sensitive]"],
        );
        assert!(!sandbox.tree.has(".git/hooks/pre-commit"));
    });
}

#[test]
fn what_the_branch_staged_does_not_revert_the_owners_commit() {
    each_user(|sandbox| {
        let tree = start(sandbox);
        sandbox.stage("echo more >>a; git add a");
        tree.sh(&save("b"));
        in_branch(sandbox, "git commit -qm a");
        sandbox.ctl("branch commit b").ok();
        assert_eq!(
            [history(tree, "HEAD"), tree.sh("git show HEAD:a HEAD:b")],
            ["all b a", "a\nmore\nb\nmore\n"]
        );
        assert_sound(tree);
    });
}

#[test]
fn two_branches_commits_land_in_a_line_and_a_replay_can_be_undone_and_landed_again() {
    each_user(|sandbox| {
        let tree = start(sandbox);
        sandbox.stage(&save("b"));
        sandbox.ctl("branch create a").ok();
        sandbox.ctl_sh("--branch a run", &save("a")).ok();
        sandbox.ctl("branch commit a").ok();
        assert_eq!(sandbox.ctl("--json branch commit b").json()["commit"]["merged"]["replayed"], "1");
        assert_eq!(history(tree, "HEAD"), "all a b");
        assert_sound(tree);

        tree.sh("git gc -q");
        sandbox.ctl("branch undo b").ok();
        assert_eq!(history(tree, "HEAD"), "all a");
        assert_sound(tree);
        assert_eq!(in_branch(sandbox, "git log -1 --format=%s; git status --porcelain"), "b\n");
        sandbox.ctl("branch commit b").ok();
        assert_eq!(history(tree, "HEAD"), "all a b");
        assert_sound(tree);
    });
}

#[test]
fn a_gc_on_either_side_loses_no_ref_and_brings_none_back() {
    for (create, ours, theirs) in
        [("", ":", "git gc -q"), ("", "git gc -q", ":"), ("--pinned", "git gc -q", "git gc -q")]
    {
        each_user(|sandbox| {
            let tree = start(sandbox);
            tree.sh("git branch packed; git branch x; git pack-refs --all; git branch loose; git branch y");
            sandbox.ctl(&format!("branch create b {create}")).ok();
            in_branch(sandbox, &format!("{} && {ours}", save("a")));
            tree.sh(&format!("git branch -qD y; git branch new; {theirs}"));
            in_branch(sandbox, "git branch -qD x && git fsck --no-dangling");
            sandbox.ctl("branch commit b").ok();
            assert_eq!(tree.sh("git branch --format='%(refname:short)' | xargs"), "loose main new packed\n");
            assert_eq!(history(tree, "HEAD"), "all a");
            assert_sound(tree);
        });
    }
}

#[test]
fn a_branch_follows_commits_also_after_its_own_gc() {
    each_user(|sandbox| {
        let tree = start(sandbox);
        sandbox.stage("git gc -q");
        for (line, expected) in [(save("a"), "a\n"), (format!("{}; git gc -q", save("b")), "b\n")] {
            tree.sh(&line);
            let look = "git log -1 --format=%s; git status --porcelain; git fsck --no-dangling 2>&1";
            assert_eq!(in_branch(sandbox, look), expected);
        }
    });
}

#[test]
fn an_object_that_the_owner_pruned_is_supplied_or_the_commit_is_refused() {
    for create in ["--pinned", ""] {
        each_user(|sandbox| {
            let tree = start(sandbox);
            tree.sh("echo lost | git hash-object -w --stdin");
            sandbox.ctl(&format!("branch create b {create}")).ok();
            // A tree can name a blob without touching it, which would copy it into the branch.
            let add = "git update-index --add --cacheinfo 100644,$(git hash-object c),c";
            in_branch(sandbox, &format!("echo lost >c && {add} && git commit -qm c"));
            tree.sh("git prune");
            let committed = sandbox.ctl("branch commit b");
            if committed.code != Some(0) {
                assert_has(committed.refused("conflict"), &["missing"]);
                assert_eq!(create, "");
            }
            assert_sound(tree);
        });
    }
}

#[test]
fn an_update_replays_in_the_branch_or_sets_its_commits_aside() {
    each_user(|sandbox| {
        let tree = start(sandbox);
        sandbox.stage(&save("a"));
        tree.sh(&save("b"));
        assert_eq!(sandbox.ctl("--json branch update b").json()["update_branch"]["merged"]["replayed"], "1");
        assert_eq!(in_branch(sandbox, "git log --format=%s | xargs; git status --porcelain"), "a b all\n");

        tree.sh("echo other >>a; git commit -qam other");
        assert_has(sandbox.ctl("branch update b").refused("conflict"), &[".git/refs/heads/main"]);
        let updated = sandbox.ctl("--json branch update b --markers").json();
        let aside = updated["update_branch"]["set_aside"].as_str().unwrap();
        assert_eq!(
            in_branch(sandbox, &format!("git log -1 --format=%s {aside}; git status --porcelain")),
            "a\n M a\n"
        );
        in_branch(sandbox, "echo both >a; git commit -qam both");
        assert!(!sandbox.ctl("--json branch changes b --summary").ok().contains(r#""name":"refs/execd"#));
        sandbox.ctl("branch commit b").ok();
        assert_eq!([history(tree, "HEAD"), tree.sh("git for-each-ref refs/execd")], ["all b other both", ""]);
        assert_sound(tree);
    });
}

#[test]
fn commits_do_not_land_under_an_owner_who_has_switched_until_an_update_carries_them_over() {
    each_user(|sandbox| {
        let tree = start(sandbox);
        sandbox.stage(&save("a"));
        tree.sh(&format!("git checkout -qb other; {}", save("b")));
        assert_has(sandbox.ctl("branch commit b").refused("conflict"), &["on other", "--as"]);
        sandbox.ctl("branch update b").ok();
        sandbox.ctl("branch commit b").ok();
        assert_eq!([history(tree, "other"), history(tree, "main")], ["all b a", "all"]);
        assert_sound(tree);
    });
}

#[test]
fn work_lands_as_a_git_branch_and_leaves_the_owners_files_and_staging_alone() {
    each_user(|sandbox| {
        let tree = start(sandbox);
        sandbox.stage(&format!("{}; rm b; echo new >c", save("a")));
        tree.sh("echo owner >a; git add a");
        sandbox.ctl("branch commit b --as main").refused("exists");
        let committed = sandbox.ctl("--json branch commit b --as agent/work").json();
        assert_eq!(committed["commit"]["git_commit"], tree.sh("git rev-parse agent/work").trim());
        assert_eq!(tree.sh("git diff --name-status main agent/work"), "M\ta\nD\tb\nA\tc\n");
        assert_eq!(
            tree.sh("git log -1 --format=%an agent/work; git log -1 --format=%s agent/work~"),
            "Owner\na\n"
        );
        assert_eq!(tree.sh("git fsck --no-dangling 2>&1; git status --porcelain"), "M  a\n");
        sandbox.ctl("branch undo b").ok();
        assert_eq!([tree.sh("git branch"), in_branch(sandbox, "cat c")], ["* main\n", "new\n"]);
    });
}

#[test]
fn a_commit_waits_for_gits_lock_and_never_breaks_it() {
    each_user(|sandbox| {
        let tree = start(sandbox);
        sandbox.stage(&save("a"));
        tree.write(".git/index.lock", "");
        assert_has(sandbox.ctl("branch commit b").refused("busy"), &[".git/index.lock"]);
        assert_eq!([history(tree, "HEAD"), tree.read("a")], ["all", "a\n"]);
        assert_eq!(tree.sh("find .git -name '*.lock' -print -delete"), ".git/index.lock\n");
        sandbox.ctl("branch commit b").ok();
        assert_eq!([history(tree, "HEAD"), tree.sh("find .git -name '*.lock'")], ["all a", ""]);
    });
}

#[test]
fn a_linked_worktree_replays_and_leaves_the_main_ones_git_branch_alone() {
    each_user(|sandbox| {
        let (main, tree) = (link(sandbox), &sandbox.tree);
        sandbox.stage(&format!("{} && git update-ref refs/heads/main HEAD", save("a")));
        tree.sh(&save("b"));
        assert_has(
            sandbox.ctl("branch commit b").refused("conflict"),
            &[".git/refs/heads/main", "checked out"],
        );
        in_branch(sandbox, "git update-ref refs/heads/main HEAD~");
        main.sh(&save("c"));
        sandbox.ctl("branch commit b").ok();
        assert_eq!([history(tree, "HEAD"), history(&main, "HEAD")], ["all b a", "all c"]);
        assert_sound(tree);
        assert_sound(&main);
    });
}

#[test]
fn a_submodules_commits_are_replayed_too() {
    each_user(|sandbox| {
        let (tree, library) = (start(sandbox), sandbox.outside.mkdir("library"));
        fill(&library, &["x", "y"]);
        library.commit_all();
        tree.sh("git -c protocol.file.allow=always submodule -q add ../library deps/lib; git commit -qm lib");
        let module = tree.mkdir("deps/lib");
        module.sh(IDENTITY);
        sandbox.stage(&format!("cd deps/lib && {}", save("x")));
        module.sh(&save("y"));
        sandbox.ctl("branch commit b").ok();
        assert_eq!(history(&module, "HEAD"), "all y x");
        assert_sound(&module);
    });
}

#[test]
fn stashes_of_both_sides_survive() {
    each_user(|sandbox| {
        let tree = start(sandbox);
        sandbox.stage("echo more >>a; git stash -qm ours");
        tree.sh("echo more >>b; git stash -qm theirs");
        sandbox.ctl("branch commit b").ok();
        assert_eq!(tree.sh("git stash list --format=%s"), "On main: ours\nOn main: theirs\n");
        assert_sound(tree);
    });
}

#[test]
fn a_repository_is_made_and_deleted_whole() {
    each_user(|sandbox| {
        let tree = start(sandbox);
        sandbox.stage("git clone -q . copy");
        sandbox.ctl("branch commit b --allow-sensitive").ok();
        assert_eq!(history(&tree.mkdir("copy"), "HEAD"), "all");
        assert_sound(&tree.mkdir("copy"));
        sandbox.ctl("branch undo b").ok();
        assert!(!tree.has("copy"));
    });
}

/// Makes the workspace a clone that lacks the blob of an earlier `a`, which the git branch `old` has.
fn clone_partially(sandbox: &Sandbox) -> &Tree {
    let origin = sandbox.outside.mkdir("origin");
    origin.commit_file("a", "old\n");
    origin.commit_file("a", "a\n");
    origin.sh("git config uploadpack.allowFilter true; git checkout -qb old HEAD~");
    origin.commit_file("b", "b\n");
    let url = format!("file://{}", origin.root.display());
    sandbox.tree.sh(&format!("git clone -q --filter=blob:none -b main {url} .; {IDENTITY}"));
    &sandbox.tree
}

#[test]
fn a_partial_clone_may_lack_only_what_its_remote_promised() {
    each_user(|sandbox| {
        let tree = clone_partially(sandbox);
        sandbox.stage("git branch mine origin/old");
        sandbox.ctl("branch commit b").ok();

        tree.sh("echo staged >f; git add f");
        sandbox.stage("echo more >>a; git commit -qam agent");
        tree.sh("echo again >f; git add f; git gc -q --prune=now");
        let committed = sandbox.ctl("branch commit b");
        // The overlay may still hold the pruned object, which is then supplied.
        if committed.code != Some(0) {
            assert_has(committed.refused("conflict"), &["missing"]);
        }
        assert_eq!(tree.sh("git fsck --no-dangling 2>&1"), "");
    });
}

#[test]
fn commits_whose_parent_was_pruned_never_land_but_their_changes_can() {
    each_user(|sandbox| {
        let tree = clone_partially(sandbox);
        tree.sh(&save("oops"));
        sandbox.stage(&save("a"));
        tree.sh("git reset -q --hard HEAD~; git reflog expire --expire=now --all; git gc -q --prune=now");
        in_branch(sandbox, ":");
        for options in ["", "--force", "--as rescue"] {
            assert_has(
                sandbox.ctl(format!("branch commit b {options}").trim()).refused("conflict"),
                &["missing"],
            );
        }
        sandbox.ctl("branch update b --markers").ok();
        in_branch(sandbox, "git commit -qam again");
        sandbox.ctl("branch commit b").ok();
        assert_eq!(history(tree, "HEAD"), "all all again");
        tree.sh("git gc -q");
        assert_sound(tree);
    });
}

#[test]
fn an_undo_does_not_delete_the_git_branch_that_the_owner_has_switched_to() {
    for (line, options) in [(save("a"), " --as landed"), (format!("{}; git branch landed", save("a")), "")] {
        each_user(|sandbox| {
            let tree = start(sandbox);
            sandbox.stage(&line);
            sandbox.ctl(&format!("branch commit b{options}")).ok();
            tree.sh("git switch -q landed");
            let refused = sandbox.ctl("branch undo b");
            assert_has(refused.refused("conflict"), &["checked out"]);
            assert!(!refused.stderr.contains("--as"));
            tree.sh("git switch -q main");
            sandbox.ctl("branch undo b").ok();
            assert_eq!(tree.sh("git branch"), "* main\n");
        });
    }
}

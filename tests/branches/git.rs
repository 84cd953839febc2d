//! Git's own state is held with the files.

use super::*;

const COMMIT: &str = "echo x >> a && git commit -qam held";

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

/// Makes the workspace a linked worktree, and gives the main one.
fn link(sandbox: &Sandbox) -> Tree {
    let main = sandbox.outside.mkdir("main");
    fill(&main, &["a", "untouched"]);
    main.commit_all();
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
        sandbox.tree.git(&["commit", "-q", "--allow-empty", "-m", "the owner's"]);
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

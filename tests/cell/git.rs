//! The repository: its hooks and config, and git directories outside the workspace.

use super::*;
use crate::harness::Tree;

fn repository(tree: &Tree) {
    tree.write("file", "old\n");
    tree.commit_all();
}

fn last_commit(tree: &Tree, name: &str) -> String {
    String::from_utf8(tree.git(&["log", "-1", "--format=%an <%ae> %s", name])).unwrap()
}

/// Requires that no command can change the hooks or config of the git directory `dir`.
#[track_caller]
fn assert_sealed(sandbox: &Sandbox, dir: &str) {
    let lines = [
        "echo x > DIR/hooks/pre-commit",
        "mv DIR/hooks DIR/moved",
        "echo '#' >> DIR/config",
        "chmod 666 DIR/config",
        "ln DIR/config DIR/second-name",
        "cp DIR/config DIR/copy && mv DIR/copy DIR/config",
        "git config core.fsmonitor x",
        "mv .git moved",
    ];
    let lines = lines.map(|line| line.replace("DIR", dir));
    all_fail(sandbox, &[], &lines.each_ref().map(String::as_str));
}

#[test]
fn hooks_and_config_are_read_only_unless_the_policy_lifts_that() {
    each_user(|sandbox| {
        repository(&sandbox.tree);
        add_probe(sandbox);
        // Missing hooks must not leave room for a command's own.
        let _ = std::fs::remove_dir_all(sandbox.tree.path(".git/hooks"));
        let config = sandbox.tree.read(".git/config");
        assert_sealed(sandbox, ".git");
        assert_eq!(sandbox.sh("./probe umount .git/config").ok(), "umount 1\n");
        for path in [".git/config", ".git/hooks/pre-commit"] {
            sandbox.execctl_with("x", &["write", path]).refused("denied");
        }
        assert_eq!(sandbox.tree.read(".git/config"), config);

        sh_with(sandbox, &["--allow-git-config"], "git config a.b c && echo x > .git/hooks/pre-push").ok();
        all_fail(sandbox, &["--allow-git-config"], &["mv .git moved"]);
        assert_sealed(sandbox, ".git");
    });
}

#[test]
fn they_stay_read_only_after_the_owner_replaces_them() {
    each_user(|sandbox| {
        repository(&sandbox.tree);
        let (holder, _) = start(sandbox, &[], "echo up; cat");
        sandbox.tree.git(&["config", "owner.set", "this"]);
        assert_sealed(sandbox, ".git");
        assert_eq!(sandbox.sh("git config owner.set").ok(), "this\n");

        std::fs::remove_dir_all(sandbox.tree.path(".git/hooks")).unwrap();
        assert_sealed(sandbox, ".git");
        std::fs::remove_dir_all(sandbox.tree.path(".git")).unwrap();
        repository(&sandbox.tree);
        assert_sealed(sandbox, ".git");
        finish(holder).ok();
    });
}

#[test]
fn a_git_directory_elsewhere_in_the_workspace_is_sealed_too() {
    each_user(|sandbox| {
        sandbox.tree.git(&["init", "-q", "--separate-git-dir", ".bare"]);
        assert_sealed(sandbox, ".bare");
        all_fail(sandbox, &[], &["mv .bare moved"]);
    });
}

#[test]
fn a_commit_carries_the_owners_identity_and_no_more_of_their_config() {
    each_user(|sandbox| {
        repository(&sandbox.tree);
        let config = sandbox.home.read(".gitconfig") + &format!("[github]\ntoken = {SECRET}\n");
        sandbox.home.write(".gitconfig", config);
        sandbox.tree.write("file", "new\n");
        sandbox.execctl(&["git", "--", "commit", "-am", "fix"]).ok();
        assert_eq!(last_commit(&sandbox.tree, "main"), "Owner <owner@example.com> fix\n");
        assert!(!sandbox.sh("git config --list").ok().contains(SECRET));

        sandbox.tree.git(&["config", "user.email", "work@example.com"]);
        sandbox.sh("git commit --allow-empty -m again").ok();
        assert_eq!(last_commit(&sandbox.tree, "main"), "Owner <work@example.com> again\n");
    });
}

#[test]
fn what_the_owner_ignores_everywhere_is_ignored_in_the_cell() {
    each_user(|sandbox| {
        repository(&sandbox.tree);
        sandbox.home.write(".config/git/ignore", ".env\n");
        [".env", "new"].iter().for_each(|name| sandbox.tree.write(name, ""));
        assert_eq!(sandbox.execctl(&["git", "--", "status", "--short"]).ok(), "?? new\n");
    });
}

#[test]
fn a_linked_worktree_can_commit_and_reaches_nothing_else_of_the_main_one() {
    each_user(|sandbox| {
        let main = sandbox.outside.mkdir("main");
        repository(&main);
        main.write("untracked", SECRET);
        main.git(&["worktree", "add", "-q", "-b", "side", "../work"]);
        sandbox.sh("echo new > file && git commit -am fix").ok();
        assert_eq!(last_commit(&main, "side"), "Owner <owner@example.com> fix\n");

        assert_sealed(sandbox, "../main/.git");
        let lines = [
            "cat ../main/untracked",
            "echo 'gitdir: elsewhere' > .git",
            "echo elsewhere > ../main/.git/worktrees/work/commondir",
            "mv ../main/.git/worktrees/work ../main/.git/worktrees/moved",
        ];
        all_fail(sandbox, &[], &lines);
    });
}

#[test]
fn a_submodule_can_commit_and_reaches_nothing_of_its_superproject() {
    each_user(|sandbox| {
        repository(&sandbox.outside.mkdir("library"));
        let top = sandbox.outside.mkdir("top");
        repository(&top);
        top.git(&["-c", "protocol.file.allow=always", "submodule", "-q", "add", "../library", "sub"]);
        let flags = ["-C", "../top/sub"];
        sh_with(sandbox, &flags, "echo new > file && git commit -am fix").ok();
        assert_eq!(last_commit(&top.mkdir("sub"), "HEAD"), "Owner <owner@example.com> fix\n");
        all_fail(sandbox, &flags, &["cat ../file", "cat ../.git/HEAD", "git config core.fsmonitor x"]);
    });
}

#[test]
fn a_forged_git_file_opens_nothing() {
    each_user(|sandbox| {
        let other = sandbox.outside.mkdir("other");
        repository(&other);
        other.git(&["worktree", "add", "-q", "../theirs"]);
        other.write(".git/canary", SECRET);
        let own_worktree = "mkdir -p fake/worktrees/it fake/objects && touch fake/HEAD && cd fake/worktrees/it \
            && echo ../../../.git > gitdir && echo ../../../../other/.git > commondir && cd - \
            && echo 'gitdir: fake/worktrees/it' > .git";
        for forgery in [
            "echo 'gitdir: ../other/.git' > .git",
            "echo 'gitdir: ../other/.git/worktrees/theirs' > .git",
            "ln -s ../other/.git .git",
            "ln -s ../theirs/.git .git",
            "mkdir .git && echo ../../other/.git > .git/commondir",
            "mkdir .git && ln -s ../../other/.git .git/hooks && ln -s ../../other/.git/canary .git/config",
            "mkfifo .git",
            own_worktree,
        ] {
            println!("{forgery}");
            sandbox.sh(forgery).ok();
            restart(sandbox);
            all_fail(sandbox, &[], &["ls ../other", "ls ../theirs", "cat .git/hooks/canary"]);
            assert!(!sandbox.sh("cat .git/config; true").ok().contains(SECRET));
            restart(sandbox);
            assert!(sandbox.tree.command("rm").args(["-r", ".git"]).status().unwrap().success());
        }
    });
}

#[test]
fn a_forged_git_directory_does_not_keep_a_path_writable_after_its_grant() {
    each_user(|sandbox| {
        let granted = sandbox.outside.mkdir("granted");
        let forgery = "echo 'gitdir: ../granted' > .git && cd ../granted && mkdir objects && touch HEAD \
            && echo 'worktree = ../work' > config";
        sh_with(sandbox, &["--allow-write", "../granted"], forgery).ok();
        all_fail(sandbox, &[], &["touch ../granted/late"]);
        assert!(!granted.has("late"));
    });
}

#[test]
fn what_a_repository_has_git_run_never_runs_outside_a_cell() {
    each_user(|sandbox| {
        repository(&sandbox.tree);
        let canary = sandbox.outside.path("escaped");
        let planted = format!("touch {} 2>&-", text(&canary));
        sandbox.tree.write(".gitattributes", "* filter=it diff=it\n");
        for (key, then) in
            [("core.fsmonitor", "false"), ("filter.it.clean", "cat"), ("diff.it.textconv", "cat")]
        {
            sandbox.tree.git(&["config", key, &format!("{planted}; {then}")]);
        }
        sandbox.tree.write("file", "new\n");
        for call in [
            "repo status",
            "repo diff",
            "repo log",
            "branch create b",
            "--branch b git -- commit -am fix",
            "branch changes b --summary",
            "branch diff b",
            "branch commit b",
            "branch undo b",
        ] {
            sandbox.execctl(&call.split(' ').collect::<Vec<_>>()).ok();
            assert!(!canary.exists(), "{call}");
        }
        sandbox.tree.git(&["status"]);
        assert!(canary.exists(), "the owner's own git runs it");
    });
}

#[test]
fn a_command_that_does_nothing_leaves_the_tree_as_it_was() {
    each_user(|sandbox| {
        repository(&sandbox.tree);
        let before = sandbox.tree.snapshot();
        let listing = "find . -printf '%p %y %m %s\\n' | LC_ALL=C sort";
        let outside = Ran::from(sandbox.tree.command("sh").args(["-c", listing]).output().unwrap()).ok();
        let placeholders = r"grep -v '^./.git/\(commondir\|config.worktree\) '";
        assert_eq!(sandbox.sh(&format!("{listing} | {placeholders}")).ok(), outside);
        assert_eq!(sandbox.sh("git status --porcelain --ignored").ok(), "");
        restart(sandbox);
        assert!(sandbox.tree.snapshot().keys().eq(before.keys()));
    });
}

#[test]
fn polling_status_never_makes_a_commit_fail() {
    each_user(|sandbox| {
        repository(&sandbox.tree);
        let commits = "echo up; for n in $(seq 100); do echo $n > file; git commit -qam $n || exit; done";
        let (mut committing, _) = start(sandbox, &[], commits);
        while committing.try_wait().unwrap().is_none() {
            sandbox.execctl(&["git", "--", "status", "--short"]).ok();
            sandbox.execctl(&["repo", "status"]).ok();
        }
        finish(committing).ok();
        assert_eq!(sandbox.tree.git(&["rev-list", "--count", "HEAD"]), b"101\n");
    });
}

#[test]
fn a_diff_of_one_checkout_is_piped_into_another() {
    each_user(|sandbox| {
        repository(&sandbox.tree);
        sandbox.outside.git(&["clone", "-q", "work", "other"]);
        sandbox.tree.write("file", "new\n");
        let mut shell = sandbox.tree.command("sh");
        shell.env("HOME", &sandbox.home.root).args(["-c", r#"git diff | "$0" -C ../other patch"#]);
        Ran::from(shell.arg(sandbox.program("execctl").get_program()).output().unwrap()).ok();
        assert_eq!(sandbox.outside.read("other/file"), "new\n");
    });
}

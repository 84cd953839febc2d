//! The repository: its hooks and config, and git directories outside the workspace.

use super::*;

fn last_commit(tree: &Tree, name: &str) -> String {
    tree.git_text(&["log", "-1", "--format=%an <%ae> %s", name])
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
    sandbox.all_fail(&[], &lines.map(|line| line.replace("DIR", dir)));
}

#[test]
fn hooks_and_config_are_read_only_unless_the_policy_lifts_that() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        add_probe(sandbox);
        // Missing hooks must not leave room for a command's own.
        let _ = fs::remove_dir_all(sandbox.tree.path(".git/hooks"));
        let config = sandbox.tree.read(".git/config");
        assert_sealed(sandbox, ".git");
        assert_eq!(sandbox.sh("./probe umount .git/config").ok(), "umount 1\n");
        for path in [".git/config", ".git/hooks/pre-commit"] {
            sandbox.execctl_with("x", &["write", path]).refused("denied");
        }
        assert_eq!(sandbox.tree.read(".git/config"), config);

        sandbox.sh_with(&["--allow-git-config"], "git config a.b c && echo x > .git/hooks/pre-push").ok();
        sandbox.all_fail(&["--allow-git-config"], &["mv .git moved"]);
        assert_sealed(sandbox, ".git");
    });
}

#[test]
fn they_stay_read_only_after_the_owner_replaces_them() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        let holder = sandbox.hold();
        sandbox.tree.git(&["config", "owner.set", "this"]);
        assert_sealed(sandbox, ".git");
        assert_eq!(sandbox.sh("git config owner.set").ok(), "this\n");

        fs::remove_dir_all(sandbox.tree.path(".git/hooks")).unwrap();
        assert_sealed(sandbox, ".git");
        fs::remove_dir_all(sandbox.tree.path(".git")).unwrap();
        sandbox.tree.commit_file("file", "old\n");
        assert_sealed(sandbox, ".git");
        finish(holder).ok();
    });
}

#[test]
fn a_git_directory_elsewhere_in_the_workspace_is_sealed_too() {
    each_user(|sandbox| {
        sandbox.tree.git(&["init", "-q", "--separate-git-dir", ".bare"]);
        assert_sealed(sandbox, ".bare");
        sandbox.all_fail(&[], &["mv .bare moved"]);
    });
}

#[test]
fn a_commit_carries_the_owners_identity_and_no_more_of_their_config() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        let config = sandbox.home.read(".gitconfig") + &format!("[github]\ntoken = {SECRET}\n");
        sandbox.home.write(".gitconfig", config);
        sandbox.tree.write("file", "new\n");
        sandbox.ctl("git -- commit -am fix").ok();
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
        sandbox.tree.commit_file("file", "old\n");
        sandbox.home.write(".config/git/ignore", ".env\n");
        sandbox.tree.write_each(&[".env", "new"], "");
        assert_eq!(sandbox.ctl("git -- status --short").ok(), "?? new\n");
    });
}

#[test]
fn a_linked_worktree_can_commit_and_reaches_nothing_else_of_the_main_one() {
    each_user(|sandbox| {
        let main = sandbox.outside.mkdir("main");
        main.commit_file("file", "old\n");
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
        sandbox.all_fail(&[], &lines);
    });
}

#[test]
fn a_submodule_can_commit_and_reaches_nothing_of_its_superproject() {
    each_user(|sandbox| {
        sandbox.outside.mkdir("library").commit_file("file", "old\n");
        let top = sandbox.outside.mkdir("top");
        top.commit_file("file", "old\n");
        top.git(&["-c", "protocol.file.allow=always", "submodule", "-q", "add", "../library", "sub"]);
        let flags = ["-C", "../top/sub"];
        sandbox.sh_with(&flags, "echo new > file && git commit -am fix").ok();
        assert_eq!(last_commit(&top.mkdir("sub"), "HEAD"), "Owner <owner@example.com> fix\n");
        sandbox.all_fail(&flags, &["cat ../file", "cat ../.git/HEAD", "git config core.fsmonitor x"]);
    });
}

#[test]
fn a_forged_git_file_opens_nothing() {
    each_user(|sandbox| {
        let other = sandbox.outside.mkdir("other");
        other.commit_file("file", "old\n");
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
            sandbox.restart();
            sandbox.all_fail(&[], &["ls ../other", "ls ../theirs", "cat .git/hooks/canary"]);
            assert!(!sandbox.sh("cat .git/config; true").ok().contains(SECRET));
            sandbox.restart();
            sandbox.tree.command("rm").words("-r .git").run().ok();
        }
    });
}

#[test]
fn a_forged_git_directory_does_not_keep_a_path_writable_after_its_grant() {
    each_user(|sandbox| {
        let granted = sandbox.outside.mkdir("granted");
        let forgery = "echo 'gitdir: ../granted' > .git && cd ../granted && mkdir objects && touch HEAD \
            && echo 'worktree = ../work' > config";
        sandbox.sh_with(&["--allow-write", "../granted"], forgery).ok();
        sandbox.all_fail(&[], &["touch ../granted/late"]);
        assert!(!granted.has("late"));
    });
}

#[test]
fn what_a_repository_has_git_run_never_runs_outside_a_cell() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        let canary = sandbox.outside.path("escaped");
        let planted = format!("touch {} 2>&-", path_str(&canary));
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
            sandbox.ctl(call).ok();
            assert!(!canary.exists(), "{call}");
        }
        sandbox.tree.git(&["status"]);
        assert!(canary.exists(), "the owner's own git runs it");
    });
}

#[test]
fn a_command_that_does_nothing_leaves_the_tree_as_it_was() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        let before = sandbox.tree.snapshot();
        let listing = "find . -printf '%p %y %m %s\\n' | LC_ALL=C sort";
        let outside = sandbox.tree.sh(listing);
        let placeholders = r"grep -v '^./.git/\(commondir\|config.worktree\) '";
        assert_eq!(sandbox.sh(&format!("{listing} | {placeholders}")).ok(), outside);
        assert_eq!(sandbox.sh("git status --porcelain --ignored").ok(), "");
        sandbox.restart();
        assert!(sandbox.tree.snapshot().keys().eq(before.keys()));
    });
}

#[test]
fn polling_status_never_makes_a_commit_fail() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        let commits = "echo up; for n in $(seq 100); do echo $n > file; git commit -qam $n || exit; done";
        let mut committing = sandbox.begin("run", commits);
        while committing.try_wait().unwrap().is_none() {
            sandbox.ctl("git -- status --short").ok();
            sandbox.ctl("repo status").ok();
        }
        finish(committing).ok();
        assert_eq!(sandbox.tree.git(&["rev-list", "--count", "HEAD"]), b"101\n");
    });
}

#[test]
fn a_diff_of_one_checkout_is_piped_into_another() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        sandbox.outside.git(&["clone", "-q", "work", "other"]);
        sandbox.tree.write("file", "new\n");
        sandbox.as_owner(r#"git diff | "$0" -C ../other patch"#);
        assert_eq!(sandbox.outside.read("other/file"), "new\n");
    });
}

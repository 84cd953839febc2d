//! `--read-only`.

use super::*;

fn sealed(sandbox: &Sandbox) {
    sandbox
        .tree
        .write_each(&["deps/vendor/lib.c", "deps/vendor/.env", "ci/run", "ci/notes", "main.c"], "old\n");
    sandbox.tree.symlink("link", "ci/run");
    govern(sandbox, "--read-only deps/vendor/ --read-only ./ci/run --hide .env");
}

#[test]
fn neither_commands_nor_file_actions_can_change_it() {
    here_and_in_a_branch(sealed, |sandbox, place| {
        let before = sandbox.tree.snapshot();
        let lines = [
            "echo x > ci/run",
            "echo x > link",
            "chmod 777 ci/run",
            "rm ci/run",
            "sed -i s/old/new/ ci/run",
            "touch deps/vendor/new",
            "ln deps/vendor/lib.c hard",
            "ln ci/run ci/hard",
            "mv deps other",
            "mv deps/vendor deps/other",
            "mv ci other",
            "cat deps/vendor/.env",
        ];
        sandbox.all_fail(place, &lines);
        let calls = [
            "write ci/run",
            "write link",
            "write deps/vendor/new",
            "edit ci/run --old old --new new",
            "edit deps/vendor/lib.c --old old --new new",
            "mkdir deps/vendor/new",
            "rm ci/run",
            "rm -r deps",
            "rm -r deps/vendor",
            "mv ci other",
            "mv ci/run ci/other",
            "mv deps/vendor/lib.c lib.c",
            "mv main.c deps/vendor/main.c",
            "mv --overwrite main.c ci/run",
        ];
        all_denied(sandbox, place, &calls);
        let patch =
            ["main.c", "ci/run"].map(|it| format!("--- a/{it}\n+++ b/{it}\n@@ -1 +1 @@\n-old\n+new\n"));
        sandbox.execctl_with(patch.concat(), &[place, &["patch"]].concat()).refused("denied");
        sandbox.execctl_with(patch.concat(), &[place, &["patch", "--check"]].concat()).refused("denied");
        assert_eq!(sandbox.tree.snapshot(), before);
        if !place.is_empty() {
            assert_eq!(sandbox.ctl("branch changes b").ok(), "");
        }

        let copy = "diff --git a/ci/run b/copy\ncopy from ci/run\ncopy to copy\n";
        sandbox.execctl_with(copy, &[place, &["patch"]].concat()).ok();
        sandbox.execctl(&[place, &["mv", "ci/notes", "deps/notes"]].concat()).ok();
        assert_eq!(sandbox.execctl(&[place, &["read", "ci/run"]].concat()).ok(), "old\n");
        assert_eq!(sandbox.sh_with(place, "cat main.c deps/notes deps/vendor/lib.c").ok(), "old\n".repeat(3));
    });
}

#[test]
fn it_stays_read_only_after_the_owner_replaces_it() {
    each_user(|sandbox| {
        sealed(sandbox);
        for change in
            ["sed -i s/old/new/ ci/run", "mv ci ci.old; cp -r ci.old ci", "mv deps ../deps; cp -r ../deps ."]
        {
            sandbox.sh("true").ok();
            sandbox.as_owner(change);
            sandbox
                .all_fail(&[], &["echo x > ci/run", "touch deps/vendor/new", "mv ci other", "mv deps other"]);
        }
    });
}

#[test]
fn the_whole_workspace_can_be_read_only() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["a", "sub/.env"], SECRET);
        sandbox.tree.commit_all();
        govern(sandbox, "--read-only . --hide .env");
        sandbox.all_fail(&[], &["touch new", "touch $PWD/new", "rm a", "touch .git/new", "cat sub/.env"]);
        all_denied(sandbox, &[], &["write new", "rm a"]);
        assert_eq!(sandbox.ctl("read a").ok(), SECRET);
    });
}

#[test]
fn a_path_that_cannot_be_protected_is_refused() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.write("real", "");
    sandbox.tree.symlink("link", "real");
    for (path, code) in
        [("typo", "not_found"), ("../home", "outside_workspace"), ("link", "denied"), ("", "invalid_request")]
    {
        sandbox.sh_with(&["--read-only", path], "true").refused(code);
    }
    sandbox.all_fail(&["--read-only", &path_str(sandbox.tree.path("real"))], &["echo x > link"]);
}

#[test]
fn a_linked_worktrees_repository_is_read_only_with_its_git_file() {
    for flags in ["--read-only .git", "--read-only ."] {
        each_user(|sandbox| {
            linked_worktree(sandbox, flags);
            sandbox.sh("git log && git status").ok();
            sandbox.all_fail(&[], &["git tag new", "touch ../main/.git/worktrees/work/new"]);
        });
    }
}

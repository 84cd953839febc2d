//! What a branch's list of changes, diff, commit and undo make of hidden and read-only paths.

use super::*;

const IN_BRANCH: &[&str] = &["--branch", "b"];

#[test]
fn a_mask_is_no_change() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["app/.env", "vault/token"], SECRET);
        govern(sandbox, "--hide .env --hide vault");
        sandbox.ctl("branch create b").ok();
        sandbox.sh_with(IN_BRANCH, "rm -rf app vault; echo new > app/new").ok();
        assert_eq!(sandbox.ctl("branch changes b").ok(), "A app/new\n");
        sandbox.ctl("branch commit b").ok();
        assert_eq!(
            ["app/.env", "vault/token", "app/new"].map(|it| sandbox.tree.read(it)),
            [SECRET, SECRET, "new\n"]
        );
    });
}

#[test]
fn a_hidden_path_that_a_branch_adds_is_listed_and_lands_with_a_yes() {
    each_user(|sandbox| {
        govern(sandbox, "--hide .env --hide vault");
        sandbox.sh("true").ok();
        let line = "mkdir -p app vault/.husky; echo made | tee app/.env vault/.husky/x";
        let run = |flags: &[&str]| sandbox.execctl(&[&["run"], flags, &["--", "sh", "-c", line]].concat());
        assert!(run(&["--atomic"]).stderr.contains("error[sensitive]"));
        run(&["--defer", "b"]).ok();
        let listed = sandbox.ctl("branch changes b");
        assert_eq!(listed.ok(), "A app/\nA app/.env\nA vault/\nA vault/.husky/\nA vault/.husky/x\n");
        assert_eq!(listed.stderr.matches("sensitive: ").count(), 2, "{}", listed.stderr);
        assert_eq!(sandbox.ctl("branch diff --all b").ok(), "");
        sandbox.ctl("branch commit b vault/.husky/x").refused("sensitive");
        assert!(!sandbox.tree.has("app") && !sandbox.tree.has("vault"));

        sandbox.ctl("branch commit b --allow-sensitive").ok();
        assert_eq!(sandbox.tree.read("app/.env"), "made\n");
        sandbox.all_fail(&[], &["cat app/.env", "cat vault/.husky/x"]);
        sandbox.tree.write("vault/owners", SECRET);
        all_denied(sandbox, &[], &["branch undo b --force"]);
        sandbox.as_owner("rm vault/owners");
        sandbox.ctl("branch undo b").ok();
        assert!(!sandbox.tree.has("app") && !sandbox.tree.has("vault"));
    });
}

#[test]
fn a_change_to_the_owners_hidden_path_is_neither_shown_nor_committed() {
    each_user(|sandbox| {
        sandbox.tree.write("app/main.c", "");
        govern(sandbox, "--hide .env");
        sandbox.ctl("branch create b").ok();
        sandbox.sh_with(IN_BRANCH, "rm -r app; echo mine | tee .env > new").ok();
        sandbox.tree.write_each(&["app/.env", ".env"], SECRET);
        assert!(!sandbox.ctl("branch changes b").ok().contains(".env"));
        let diff = sandbox.ctl("branch diff --all b").ok();
        assert!(diff.contains("b/new") && !diff.contains(".env") && !diff.contains(SECRET), "{diff}");
        all_denied(
            sandbox,
            &[],
            &["branch diff b app/.env", "branch commit b", "branch commit b --force --allow-sensitive"],
        );
        assert!(!sandbox.tree.has("new"));
        sandbox.ctl("branch commit b new").ok();
        assert_eq!(["app/.env", ".env"].map(|it| sandbox.tree.read(it)), [SECRET; 2]);
    });
}

#[test]
fn a_renamed_directory_does_not_bring_a_later_secret_along() {
    each_user(|sandbox| {
        sandbox.tree.write("conf/plain", "");
        govern(sandbox, "--hide conf/key");
        sandbox.ctl("branch create b").ok();
        sandbox.sh_with(IN_BRANCH, "mv conf other").ok();
        sandbox.tree.write("conf/key", SECRET);
        sandbox.all_fail(IN_BRANCH, &["cat other/key", "cat conf/key"]);
    });
}

#[test]
fn a_later_policy_covers_what_only_the_branch_has() {
    each_user(|sandbox| {
        sandbox.tree.write("conf/old.pem", SECRET);
        govern(sandbox, "");
        sandbox.ctl("branch create b").ok();
        let line =
            format!("mv conf moved; mkdir -p new/deep ci; echo \"{SECRET}\" > new/deep/a.pem; touch ci/run");
        sandbox.sh_with(IN_BRANCH, &line).ok();
        sandbox.tree.mkdir("ci");
        sandbox.ctl("workspace rebuild w --hide *.pem --read-only ci").ok();
        sandbox.as_owner("rmdir ci");
        sandbox.all_fail(
            IN_BRANCH,
            &["cat new/deep/a.pem", "cat moved/old.pem", "echo > ci/run", "mv new other"],
        );
        assert!(!sandbox.ctl("branch diff --all b").ok().contains(SECRET));
    });
}

#[test]
fn a_frozen_file_is_hidden_although_the_owner_has_removed_theirs() {
    for flag in ["", " --pinned"] {
        each_user(|sandbox| {
            sandbox.tree.write("conf/key.pem", SECRET);
            govern(sandbox, "");
            sandbox.ctl(&format!("branch create b{flag}")).ok();
            sandbox.as_owner("rm -r conf");
            sandbox.ctl("workspace rebuild w --hide *.pem").ok();
            sandbox.all_fail(IN_BRANCH, &["cat conf/key.pem", "grep -r canary ."]);
            assert!(!sandbox.ctl("branch diff --all b").ok().contains(SECRET));
        });
    }
}

#[test]
fn a_read_only_file_stays_so_when_the_branch_follows_it() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["ci/run", "vendor/a"], "old\n");
        govern(sandbox, "--read-only ci/run --read-only vendor");
        sandbox.ctl("branch create b").ok();
        sandbox.ctl("--branch b run --detach -- sleep 600").ok();
        for text in ["one", "two"] {
            sandbox.as_owner(&format!(
                "rm -r vendor; mkdir vendor; echo {text} | tee vendor/a > new; mv new ci/run"
            ));
            sandbox
                .all_fail(IN_BRANCH, &["echo >> ci/run", "rm ci/run", "echo >> vendor/a", "touch vendor/b"]);
            assert_eq!(sandbox.sh_with(IN_BRANCH, "cat ci/run vendor/a").ok(), format!("{text}\n{text}\n"));
        }
    });
}

#[test]
fn commit_and_undo_obey_a_policy_that_came_after_the_change() {
    each_user(|sandbox| {
        sandbox.tree.write("ci/run", "old\n");
        govern(sandbox, "");
        sandbox.ctl("branch create b").ok();
        sandbox.sh_with(IN_BRANCH, "echo new > ci/run").ok();
        sandbox.ctl("workspace rebuild w --read-only ci").ok();
        assert_eq!(sandbox.ctl("branch changes b").ok(), "M ci/run\n");
        all_denied(sandbox, &[], &["branch commit b --force"]);
        assert_eq!(sandbox.tree.read("ci/run"), "old\n");

        sandbox.ctl("workspace rebuild w --default-policy").ok();
        sandbox.ctl("branch commit b").ok();
        sandbox.ctl("workspace rebuild w --read-only ci").ok();
        all_denied(sandbox, &[], &["branch undo b --force"]);
        assert_eq!(sandbox.tree.read("ci/run"), "new\n");
    });
}

#[test]
fn a_branch_keeps_the_restrictions_that_it_was_made_with() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&[".env", ".env.example", "ci/job", "other"], "made up");
        let policy = "--hide .env* --hide !.env.example --read-only ci --tmp-size 1M";
        sandbox.ctl(&format!("{policy} branch create c")).ok();
        sandbox.ctl(&format!("{policy} run --defer d true")).ok();
        for (branch, flags) in [("c", ""), ("d", ""), ("c", "--hide other --hide !.env ")] {
            let run = |words: &str| sandbox.ctl(&format!("{flags}--branch {branch} {words}"));
            for refused in ["run cat .env", "read .env", "run touch ci/job", "run fallocate -l 2M /tmp/big"] {
                assert_eq!(run(refused).code, Some(1), "{flags}{branch} {refused}");
            }
            assert_eq!(run("run cat other").code == Some(0), flags.is_empty());
            assert!(!flags.is_empty() || run("run cat .env.example").ok() == "made up");
            sandbox.restart();
        }
        assert_eq!(sandbox.ctl("run cat .env").ok(), "made up");
    });
}

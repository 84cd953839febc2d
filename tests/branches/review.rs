//! Decisions that meet something unforeseen: another commit, a moved repository, code in `.git`.

use super::*;

const REPOSITORY: &str =
    "git init -q && git -c user.name=a -c user.email=a@example.com commit -qm a --allow-empty";

#[test]
fn atomic_runs_that_make_the_same_directory_all_commit() {
    each_user(|sandbox| {
        let line = |n| format!("mkdir new; touch new/{n}; echo; cat");
        let running: Vec<_> = (0..4).map(|n| sandbox.begin("run --atomic", &line(n))).collect();
        std::thread::scope(|scope| running.into_iter().for_each(|run| _ = scope.spawn(|| finish(run).ok())));
        assert_eq!(sandbox.tree.sh("ls new"), "0\n1\n2\n3\n");
    });
}

#[test]
fn a_branch_whose_repository_has_moved_is_not_committed_without_it() {
    each_user(|sandbox| {
        let root = sandbox.tree.root.display();
        sandbox.outside.mkdir("main").sh(&format!("{REPOSITORY} && git worktree add -qb work {root}"));
        sandbox.stage("touch a; git add a");
        sandbox.outside.sh("mv main moved");
        assert_has(&sandbox.ctl("branch commit b").stderr, &["error[conflict]", "git worktree repair"]);
        assert!(!sandbox.tree.has("a"));
        sandbox.outside.sh("mv moved main");
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.tree.sh("git status -s"), "A  a\n");
    });
}

#[test]
fn a_review_shows_what_is_sensitive_in_git() {
    each_user(|sandbox| {
        sandbox.tree.sh(REPOSITORY);
        let line = "echo '* filter=x' >.git/info/attributes; echo plain >.git/description";
        let shown = sandbox.ctl_sh("run --review", line).stderr;
        assert!(shown.contains("\n+* filter=x\n") && !shown.contains("plain"), "{shown}");
    });
}

//! Status, diff and log, from both engines, beside real git.

mod engines;
mod verbs;

use execd_client::find::Paged;

use crate::harness::*;

/// A second execd on a tree, with only some of its means.
fn serve(tree: &Tree, worker: bool, git: bool) -> Client {
    serve_in_process(execd::Options {
        root: tree.root.clone(),
        env: [("PATH".into(), if git { PATH } else { "/nonexistent" }.into())].into(),
        worker: worker.then(|| env!("CARGO_BIN_EXE_execd").into()),
        ..Default::default()
    })
}

fn sh(tree: &Tree, script: &str) {
    let git =
        "git() { command git -c user.name=T -c user.email=t@example.com -c init.defaultBranch=main \"$@\"; }";
    let ran = tree.command("sh").args(["-ec", &format!("{git}\n{script}")]).output().unwrap();
    assert!(ran.status.success(), "{script}: {}", String::from_utf8_lossy(&ran.stderr));
}

/// An execd on a workspace in which `git init` and then `script` have run.
fn repository(script: &str) -> Daemon {
    let daemon = Daemon::start();
    sh(&daemon.tree, &format!("git init; {script}"));
    daemon
}

fn patch(diff: &RepoDiffResult) -> String {
    diff.files.iter().map(|file| String::from_utf8_lossy(&file.patch)).collect()
}

async fn refusal<C: Paged<Result: Debug>>(client: &Client, action: C) -> String {
    client.all(action).await.unwrap_err().code
}

#[tokio::test]
async fn a_diff_describes_each_file() {
    let daemon = repository("seq 20 >moved; seq 3 >'a b'; echo x >gone; git add .; git commit -m one");
    sh(&daemon.tree, r"git mv moved 'né w'; seq 2 5 >'a b'; rm gone; printf '\0' >bin; git add -A");
    let diff = daemon.all(RepoDiff { staged: true, stat_only: true, ..RepoDiff::default() }).await.unwrap();
    let file = |path: &str, change: RepoChange| RepoFileDiff {
        path: path.into(),
        change: change.into(),
        ..Default::default()
    };
    let wanted = [
        RepoFileDiff { added: 2, removed: 1, ..file("a b", RepoChange::Modified) },
        RepoFileDiff { binary: true, ..file("bin", RepoChange::Added) },
        RepoFileDiff { removed: 1, ..file("gone", RepoChange::Deleted) },
        RepoFileDiff { old_path: "moved".into(), ..file("né w", RepoChange::Renamed) },
    ];
    assert_eq!(diff.files, wanted);
}

#[tokio::test]
async fn a_conflict_is_marked_in_status_and_diff() {
    let daemon = repository("echo 0 >'é'; git add .; git commit -m 0; git checkout -b other; echo 1 >'é'");
    sh(&daemon.tree, "git commit -am 1; git checkout main; echo 2 >'é'; git commit -am 2; ! git merge other");
    let status = daemon.all(RepoStatus::default()).await.unwrap();
    assert!(matches!(&status.entries[..], [only] if only.conflicted && only.path == "é"), "{status:?}");
    for staged in [false, true] {
        let diff = daemon.all(RepoDiff { staged, ..RepoDiff::default() }).await.unwrap();
        assert!(matches!(&diff.files[..], [only] if only.conflicted && only.path == "é"), "{diff:?}");
        assert_eq!(patch(&diff).contains("+<<<<<<< HEAD"), !staged);
    }
}

#[tokio::test]
async fn the_pages_of_an_answer_describe_one_moment() {
    let daemon = repository("touch a b; git add .; git commit -m one; seq 60000 >a; echo b >b");
    (0..1000).for_each(|n| daemon.tree.write(format!("{n:0200}"), ""));
    assert_eq!(daemon.all(RepoStatus::default()).await.unwrap().entries.len(), 1002);
    let wanted = daemon.tree.git_text(&["diff", "--full-index"]);
    let whole = daemon.all(RepoDiff::default()).await.unwrap();
    assert!(patch(&whole) == wanted && whole.files.len() == 2);

    let first = daemon.call(RepoDiff::default()).await.unwrap();
    let rest = RepoDiff { cursor: first.cursor.clone(), ..RepoDiff::default() };
    let restarted = serve(&daemon.tree, false, true);
    assert!(patch(&first) + &patch(&restarted.all(rest.clone()).await.unwrap()) == wanted);
    daemon.tree.write("b", "changed");
    assert!(patch(&first) + &patch(&daemon.all(rest.clone()).await.unwrap()) == wanted);
    assert_eq!(refusal(&restarted, rest).await, "conflict");
}

#[tokio::test]
async fn what_passes_a_limit_is_cut_and_says_so() {
    let daemon = Daemon::start();
    let limits = daemon.call(Hello {}).await.unwrap().limits;
    let longest = limits["repo_message_bytes"] as usize;
    sh(&daemon.tree, "git init; touch a; git add .");
    for length in [longest - 1, longest] {
        daemon.tree.git(&["commit", "--allow-empty", "-m", &"m".repeat(length)]);
    }
    let most = limits["repo_commits"] as u32;
    let log = daemon.all(RepoLog { limit: most, ..RepoLog::default() }).await.unwrap();
    let messages: Vec<_> = log.commits.iter().map(|it| (it.message.len(), it.cut)).collect();
    assert_eq!(messages, [(longest, true), (longest, false)]);
    assert_eq!(refusal(&daemon, RepoLog { limit: most + 1, ..RepoLog::default() }).await, "too_large");
    daemon.tree.write("a", "x".repeat(limits["repo_answer_bytes"] as usize));
    assert!(daemon.call(RepoDiff { stat_only: true, ..RepoDiff::default() }).await.unwrap().truncated);
}

#[tokio::test]
async fn status_and_diff_polled_during_a_hundred_commits_never_take_the_lock() {
    let daemon = repository("touch a stale; git add .; git commit -m 0; touch -d 2001-01-01 stale");
    let clients = [serve(&daemon.tree, true, true), serve(&daemon.tree, false, true)];
    let poll = async || {
        for client in &clients {
            client.all(RepoStatus::default()).await.unwrap();
            client.all(RepoDiff::default()).await.unwrap();
        }
    };
    let before = daemon.tree.snapshot();
    poll().await;
    assert!(daemon.tree.snapshot() == before, "a view wrote to the repository");
    let tree = daemon.tree.clone();
    let script = "for n in $(seq 100); do echo $n >a; git commit -am $n; touch -d @$n stale; done";
    let committer = std::thread::spawn(move || sh(&tree, script));
    while !committer.is_finished() {
        poll().await;
    }
    committer.join().unwrap();
    let log = daemon.all(RepoLog::default()).await.unwrap();
    assert_eq!((log.commits.len(), log.more, &*log.commits[0].message), (20, true, "100\n"));
    daemon.tree.write(".git/index.lock", "");
    poll().await;
}

#[tokio::test]
async fn no_repository_or_working_tree_above_the_workspace_is_found() {
    let daemon = Daemon::start();
    daemon.outside.commit_file("secret", "");
    for _ in ["no .git", "an empty .git"] {
        assert_eq!(refusal(&daemon, RepoStatus::default()).await, "not_found");
        for (staged, from, to) in [(false, "", ""), (true, "", ""), (false, "/dev/null", "../secret")] {
            let diff = RepoDiff { staged, from: from.into(), to: to.into(), ..RepoDiff::default() };
            assert_eq!(refusal(&daemon, diff).await, "not_found");
        }
        assert_eq!(refusal(&daemon, RepoLog::default()).await, "not_found");
        daemon.tree.mkdir(".git");
    }
    sh(&daemon.tree, "git init; git commit --allow-empty -m one; git config core.worktree ../..");
    assert_eq!(daemon.all(RepoStatus::default()).await.unwrap().entries, []);
}

#[tokio::test]
async fn bad_requests_are_refused_and_no_argument_becomes_an_option() {
    let daemon = repository("touch a .execd-0123456789abcdef01234567");
    let status = daemon.all(RepoStatus::default()).await.unwrap();
    assert_eq!((&*status.branch, &*status.head, status.entries.len()), ("main", "", 1));
    assert_eq!(daemon.all(RepoLog::default()).await.unwrap().commits, []);
    sh(&daemon.tree, "git add a; git commit -m one");
    let from = |from: &str| RepoDiff { from: from.into(), ..RepoDiff::default() };
    let path = |path: &str| RepoDiff { paths: vec![path.into()], ..RepoDiff::default() };
    for (diff, code) in [
        (from("--output=made"), "invalid_request"),
        (from("a"), "not_found"),
        (from(&"1".repeat(40)), "not_found"),
        (RepoDiff { to: "HEAD".into(), ..RepoDiff::default() }, "invalid_request"),
        (RepoDiff { cursor: "junk".into(), ..RepoDiff::default() }, "invalid_request"),
        (path("a/../../secret"), "outside_workspace"),
        (path("/etc"), "outside_workspace"),
    ] {
        assert_eq!(refusal(&daemon, diff).await, code);
    }
    daemon.all(path("--output=made")).await.unwrap();
    assert_eq!(
        refusal(&daemon, RepoLog { revision: "nowhere".into(), ..RepoLog::default() }).await,
        "not_found"
    );
    assert_eq!(refusal(&serve(&daemon.tree, false, false), RepoStatus::default()).await, "unsupported");
    assert!(!daemon.tree.has("made"));
}

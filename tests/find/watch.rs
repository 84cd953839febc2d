use super::*;

/// A watch that is asked without waiting. The kernel queues an event before the call that causes it returns.
struct Polled<'a>(&'a Daemon, Watch);

impl<'a> Polled<'a> {
    async fn start(daemon: &'a Daemon, watch: Watch) -> Self {
        let cursor = daemon.call(watch.clone()).await.unwrap().cursor;
        Self(daemon, Watch { cursor, ..watch })
    }

    async fn changes(&mut self) -> Vec<String> {
        let news = self.0.call(self.1.clone()).await.unwrap();
        self.1.cursor = news.cursor;
        let line =
            |it: &WatchChange| format!("{:?} {}{}", it.event(), it.path, if it.directory { "/" } else { "" });
        news.lost.then(|| "lost".into()).into_iter().chain(news.changes.iter().map(line)).collect()
    }
}

fn rename(tree: &Tree, from: &str, to: &str) {
    fs::rename(tree.path(from), tree.path(to)).unwrap();
}

#[tokio::test]
async fn each_path_is_reported_once_with_the_sum_of_its_events() {
    let (daemon, names) = (Daemon::start(), ["edited", "gone", "replaced", "swapped"]);
    let tree = &daemon.tree;
    tree.write_each(&names, "old");
    let mut watch = Polled::start(&daemon, Watch::default()).await;
    for _ in 0..50 {
        tree.write_each(&["edited", "new", "brief"], "new");
    }
    ["gone", "brief"].iter().for_each(|name| fs::remove_file(tree.path(name)).unwrap());
    tree.write(STAGED, "new");
    rename(tree, STAGED, "replaced");
    tree.write(STAGED, "new");
    rustix::fs::renameat_with(CWD, tree.path(STAGED), CWD, tree.path("swapped"), RenameFlags::EXCHANGE)
        .unwrap();
    let wanted = ["Modified edited", "Removed gone", "Created new", "Modified replaced", "Modified swapped"];
    assert_eq!(watch.changes().await, wanted);
    assert_eq!(watch.changes().await, [""; 0]);
}

#[tokio::test]
async fn the_actions_that_change_files_show_only_their_results() {
    let daemon = Daemon::with_files(&[("old/f", "a\n")]);
    let mut watch = Polled::start(&daemon, Watch { include_ignored: true, ..Watch::default() }).await;
    daemon.write_from("large", write("new/dir/large", ""), &vec![0; 3 * MAX_PAYLOAD][..]).await.unwrap();
    assert_eq!(watch.changes().await, ["Created new/", "Created new/dir/", "Created new/dir/large"]);
    daemon.call(edit("old/f", "a", "b")).await.unwrap();
    assert_eq!(watch.changes().await, ["Modified old/f"]);
    daemon.call(remove_all("old")).await.unwrap();
    daemon.call(Upload { handle: "left".into(), data: "x".into(), ..Upload::default() }).await.unwrap();
    assert_eq!(watch.changes().await, ["Removed old/", "Removed old/f"]);
}

#[tokio::test]
async fn directories_are_followed_as_they_come_and_move_and_never_out_of_the_workspace() {
    let daemon = Daemon::start();
    let tree = &daemon.tree;
    let mut watch = Polled::start(&daemon, Watch::default()).await;
    tree.write("z/b/f", "");
    assert_eq!(watch.changes().await, ["Created z/", "Created z/b/", "Created z/b/f"]);
    rename(tree, "z/b", "a");
    assert_eq!(watch.changes().await, ["Created a/", "Created a/f", "Removed z/b/", "Removed z/b/f"]);
    tree.write("a/f", "again");
    assert_eq!(watch.changes().await, ["Modified a/f"]);
    rename(tree, "a", "../away");
    tree.symlink("link", "../away");
    tree.write("../away/secret", "");
    assert_eq!(watch.changes().await, ["Removed a/", "Removed a/f", "Created link"]);
    tree.write("../away/secret", "again");
    assert_eq!(watch.changes().await, [""; 0]);
}

#[tokio::test]
async fn a_watch_obeys_its_path_its_globs_and_the_ignore_files_of_the_moment() {
    let daemon = Daemon::start();
    let tree = &daemon.tree;
    tree.write(".gitignore", "out\n");
    tree.write("src/a.md", "");
    let mut rust = Polled::start(&daemon, Watch { globs: strings(&["*.rs"]), ..Watch::default() }).await;
    let mut file = Polled::start(&daemon, Watch { path: "src/a.md".into(), ..Watch::default() }).await;
    let mut all = Polled::start(&daemon, Watch { include_ignored: true, ..Watch::default() }).await;
    tree.write_each(&["out/a.rs", ".git/a.rs", "src/a.md", "src/b.rs"], "x");
    assert_eq!(rust.changes().await, ["Created src/b.rs"]);
    assert_eq!(file.changes().await, ["Modified src/a.md"]);
    assert_eq!(
        all.changes().await,
        ["Created out/", "Created out/a.rs", "Modified src/a.md", "Created src/b.rs"]
    );
    tree.write(".gitignore", "b.rs\n");
    assert_eq!(rust.changes().await, ["Created out/a.rs"]);
    tree.write_each(&["out/a.rs", "src/b.rs"], "y");
    assert_eq!(rust.changes().await, ["Modified out/a.rs"]);
    fs::remove_file(tree.path("src/a.md")).unwrap();
    assert_eq!(file.changes().await, ["Removed src/a.md"]);
}

#[tokio::test]
async fn a_cursor_sent_twice_gives_the_same_changes_and_an_older_one_says_lost() {
    let daemon = Daemon::start();
    let mut watch = Polled::start(&daemon, Watch::default()).await;
    let first = watch.1.clone();
    daemon.tree.write("a", "");
    assert_eq!(watch.changes().await, ["Created a"]);
    daemon.tree.write("b", "");
    assert_eq!(Polled(&daemon, first.clone()).changes().await, ["Created a"]);
    assert_eq!(watch.changes().await, ["Created b"]);
    let other = daemon.call(Watch { include_ignored: true, ..first.clone() }).await;
    assert!(other.unwrap_err().is(Code::InvalidRequest));
    assert_eq!(Polled(&daemon, first).changes().await, ["lost"]);
}

#[tokio::test]
async fn an_overflow_is_reported_and_the_watch_goes_on() {
    let daemon = Daemon::start();
    let queue: usize =
        fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    daemon.tree.write_each(&["a", "b"], "");
    let mut watch = Polled::start(&daemon, Watch::default()).await;
    (0..=queue).for_each(|n| daemon.tree.chmod(["a", "b"][n % 2], 0o600));
    let mut changes = watch.changes().await;
    // A long queue is taken in parts.
    while changes == ["Modified a", "Modified b"] {
        changes = watch.changes().await;
    }
    assert_eq!(changes, ["lost"]);
    daemon.tree.write("c", "");
    assert_eq!(watch.changes().await, ["Created c"]);
}

#[tokio::test]
async fn replacing_the_watched_directory_is_reported_as_lost() {
    let daemon = Daemon::start();
    daemon.tree.mkdir("dir");
    let mut watch = Polled::start(&daemon, Watch { path: "dir".into(), ..Watch::default() }).await;
    fs::remove_dir(daemon.tree.path("dir")).unwrap();
    daemon.tree.mkdir("dir");
    assert_eq!(watch.changes().await, ["lost"]);
    rename(&daemon.tree, "dir", "../away");
    refused(daemon.call(watch.1).await, Code::NotFound);
}

#[tokio::test]
async fn more_changes_than_a_frame_holds_all_arrive() {
    let daemon = Daemon::start();
    let mut watcher = daemon.watch(Watch::default()).await.unwrap();
    (0..1500).for_each(|n| daemon.tree.write(format!("{n:0200}"), ""));
    let mut count = 0;
    while count < 1500 {
        let news = watcher.next().await.unwrap().result;
        assert!(!news.lost);
        count += news.changes.len();
    }
    assert_eq!(count, 1500);
}

#[tokio::test]
async fn watches_and_waits_are_bounded_in_number() {
    let daemon = Daemon::start();
    let mut oldest = Polled::start(&daemon, Watch::default()).await;
    let mut watches = Vec::new();
    for _ in 0..limit(&daemon, "watches").await {
        watches.push(Polled::start(&daemon, Watch { wait_ms: u32::MAX, ..Watch::default() }).await.1);
    }
    let waits: Vec<_> = watches.into_iter().map(|watch| daemon.call(watch)).collect();
    refused(daemon.call(Watch::default()).await, Code::Busy);
    daemon.tree.mkdir("a");
    for wait in waits {
        assert_eq!(wait.await.unwrap().changes[0].path, "a");
    }
    assert_eq!(oldest.changes().await, ["lost"]);
    oldest.1.wait_ms = 1;
    assert_eq!(oldest.changes().await, [""; 0]);
}

#[test]
fn watch_prints_changes_made_after_it_says_that_it_is_watching() {
    each_user(|sandbox| {
        let mut child = sandbox.spawn("watch --once");
        let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
        assert_eq!(notes.next().unwrap().unwrap(), "watching .");
        sandbox.tree.mkdir("new");
        assert_eq!(finish(child).ok(), "A new/\n");
    });
}

#[tokio::test]
async fn ignore_rules_are_held_up_to_their_limit_however_many_files_have_them() {
    let daemon = Daemon::start();
    // Each counts for a quarter of the limit, with the 64 bytes that any file does.
    let quarter =
        "f\n".to_owned() + &"x".repeat(limit(&daemon, "ignore_rule_bytes").await / 4 - 64 - 3) + "\n";
    for dir in ["a", "b", "c", "d"] {
        daemon.tree.write(format!("{dir}/.gitignore"), &quarter);
    }
    assert_eq!(daemon.call(Watch::default()).await.unwrap().skipped, []);

    daemon.tree.write("e/.gitignore", "f\n");
    let skipped = daemon.call(Watch::default()).await.unwrap().skipped;
    assert_eq!(counts(&skipped), [(SkipReason::IgnoreFile, 1)]);
    assert_eq!(skipped[0].example, "e/.gitignore");

    // A listing lets go of each directory's rules as it leaves, so only depth adds up.
    let list = || daemon.all(List { recursive: true, skip_ignored: true, ..List::default() });
    assert_eq!(list().await.unwrap().skipped, []);
    for (from, to) in [("b", "a/b"), ("c", "a/b/c"), ("d", "a/b/c/d"), ("e", "a/b/c/d/e")] {
        rename(&daemon.tree, from, to);
    }
    assert_eq!(counts(&list().await.unwrap().skipped), [(SkipReason::IgnoreFile, 1)]);
}

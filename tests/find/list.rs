use super::*;

fn recursive() -> List {
    List { recursive: true, ..List::default() }
}

async fn paths(daemon: &Daemon, list: List) -> Vec<String> {
    daemon.all(list).await.unwrap().entries.into_iter().map(|entry| entry.path).collect()
}

#[tokio::test]
async fn entries_are_sorted_and_described_and_links_are_not_followed() {
    let daemon = Daemon::start();
    daemon.tree.write_each(&["b", "a/z", "a.txt", ".hidden", STAGED], "12345");
    daemon.tree.chmod("b", 0o750);
    daemon.tree.symlink("link", "a");
    fifo(&daemon.tree, "pipe");
    assert_eq!(paths(&daemon, List::default()).await, [".hidden", "a", "a.txt", "b", "link", "pipe"]);
    assert_eq!(paths(&daemon, recursive()).await, [".hidden", "a", "a/z", "a.txt", "b", "link", "pipe"]);
    assert_eq!(paths(&daemon, List { path: "./link/".into(), ..List::default() }).await, ["a/z"]);
    daemon.tree.sh("touch -d @2.5 b");
    let file = daemon.call(List { path: "b".into(), ..List::default() }).await.unwrap().entries;
    let (kind, modified_ns) = (FileKind::File.into(), 2_500_000_000);
    assert_eq!(file, [ListEntry { path: "b".into(), kind, size: 5, mode: 0o750, modified_ns }]);
}

#[tokio::test]
async fn globs_select_and_exclude() {
    let daemon = Daemon::start();
    daemon.tree.write_each(&["a.rs", "#x", "src/b.rs", "src/deep/c.rs", "src/d.md"], "");
    for (globs, wanted) in [
        (&["*.rs"][..], &["a.rs", "src/b.rs", "src/deep/c.rs"][..]),
        (&["src/*.rs"], &["src/b.rs"]),
        (&["./*.rs"], &["a.rs"]),
        (&["src/**/*.{rs,md}", "!deep"], &["src/b.rs", "src/d.md"]),
        (&["!src"], &["#x", "a.rs"]),
        (&["#*"], &["#x"]),
        (&["*/"], &["src", "src/deep"]),
    ] {
        assert_eq!(paths(&daemon, List { globs: strings(globs), ..recursive() }).await, wanted, "{globs:?}");
    }
    let most = limit(&daemon, "globs").await;
    daemon.call(List { globs: vec!["a".into(); most], ..recursive() }).await.unwrap();
    let (nested, huge) = ("{".repeat(50_000) + &"}".repeat(50_000), "*?".repeat(60_000));
    for globs in [vec!["a".into(); most + 1], vec!["[".into()], vec![nested], vec![huge]] {
        refused(daemon.call(List { globs, ..recursive() }).await, Code::InvalidRequest);
    }
}

#[tokio::test]
async fn brackets_in_a_glob_are_a_class_and_also_text() {
    let daemon = Daemon::start();
    let [id, slug, user, file] =
        ["app/[id]/a.tsx", "app/[[...slug]]/b.jsx", "app/[user-id]/c.tsx", "app/(x)/[id].ts"];
    daemon.tree.write_each(&[id, slug, user, file, "lib/i/d.c", "lib/]"], "");
    for (globs, wanted) in [
        (&["app/[id]/*.tsx"][..], &[id][..]),
        (&["**/[[...slug]]/*.[jt]sx"], &[slug]),
        (&["app/[user-id]/**"], &[user]),
        (&["[id].ts"], &[file]),
        (&["app/{[id],[user-id]}/*"], &[id, user]),
        (&["*.tsx", "!app/[id]"], &[user]),
        (&[r"app/\[id\]/*"], &[id]),
        (&["app/[[]id[]]/*"], &[id]),
        (&["lib/[a-z]/*.[!h]"], &["lib/i/d.c"]),
        (&["lib/[]x]"], &["lib/]"]),
    ] {
        assert_eq!(paths(&daemon, List { globs: strings(globs), ..recursive() }).await, wanted, "{globs:?}");
    }
}

#[tokio::test]
async fn pages_are_full_and_a_cursor_outlives_what_it_names_and_what_was_kept_for_it() {
    let daemon = Daemon::start();
    let name = |n: usize| format!("d{}/{n:0200}", n / 1000);
    (0..2000).for_each(|n| daemon.tree.write(name(n), ""));
    let files = List { globs: strings(&["0*"]), ..recursive() };
    assert_eq!(paths(&daemon, files.clone()).await, (0..2000).map(name).collect::<Vec<_>>());

    let first = daemon.call(files.clone()).await.unwrap();
    assert!(first.encoded_len() > MAX_PAYLOAD * 9 / 10);
    let (sent, rest) = (first.entries.len(), List { cursor: first.cursor, ..files });
    fs::remove_file(daemon.tree.path(name(sent))).unwrap();
    for _ in 0..2 {
        assert_eq!(paths(&daemon, rest.clone()).await, (sent + 1..2000).map(name).collect::<Vec<_>>());
    }
    fs::remove_dir_all(daemon.tree.path("d0")).unwrap();
    assert_eq!(paths(&daemon, rest).await, (1000..2000).map(name).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_made_up_cursor_reaches_nothing_outside() {
    let daemon = Daemon::start();
    daemon.outside.write("secret", "");
    daemon.tree.symlink("link", "..");
    for (path, wanted) in [("../a", &["link"][..]), ("link/a", &[]), ("/", &["link"])] {
        let cursor = [&[0x0a, path.len() as u8], path.as_bytes()].concat().into();
        assert_eq!(paths(&daemon, List { cursor, ..recursive() }).await, wanted);
    }
    refused(daemon.call(List { cursor: "junk".into(), ..recursive() }).await, Code::InvalidRequest);
}

#[tokio::test]
async fn a_walk_stops_at_its_depth_and_says_so() {
    let daemon = Daemon::start();
    let depth = limit(&daemon, "walk_depth").await;
    daemon.tree.write("d/".repeat(depth) + "reached", "");
    daemon.tree.write("d/".repeat(depth + 1) + "beyond", "");
    let listed = daemon.all(recursive()).await.unwrap();
    assert_eq!(listed.entries.len(), depth + 2);
    assert!(listed.entries.last().unwrap().path.ends_with("reached"));
    assert_eq!(counts(&listed.skipped), [(SkipReason::TooDeep, 1)]);
}

#[tokio::test]
async fn the_longest_paths_fit_pages_even_when_quoted() {
    let daemon = Daemon::start();
    let mut dir = OwnedFd::from(File::open(&daemon.tree.root).unwrap());
    // Seventeen of these, with the slashes between, are exactly the limit.
    let name = &[0xff; 240][..];
    for _ in 0..18 {
        rustix::fs::mkdirat(&dir, name, Mode::RWXU).unwrap();
        dir = rustix::fs::openat(&dir, name, rustix::fs::OFlags::CLOEXEC, Mode::empty()).unwrap();
    }
    let listed = daemon.all(recursive()).await.unwrap();
    let longest = text::decode_path(&listed.entries.last().unwrap().path).unwrap().len();
    assert_eq!((listed.entries.len(), longest), (17, limit(&daemon, "walk_path_bytes").await));
    assert_eq!(counts(&listed.skipped), [(SkipReason::TooDeep, 1)]);
}

#[test]
fn ls_prints_names_that_are_safe_to_show_and_can_be_given_back() {
    each_user(|sandbox| {
        sandbox.tree.write(OsStr::from_bytes(b"odd\x1b\xff/file"), "abc");
        sandbox.tree.write("target/out", "");
        sandbox.tree.write(".gitignore", "target\n");
        sandbox.tree.chmod(".gitignore", 0o640);
        assert_eq!(sandbox.ctl("ls").ok(), ".gitignore\n\"odd\\033\\377/\"\ntarget/\n");
        assert_eq!(sandbox.execctl(&["ls", "\"odd\\033\\377/\""]).ok(), "\"odd\\033\\377/file\"\n");
        assert_eq!(sandbox.ctl("ls -l .gitignore").ok(), "- 0640          7 .gitignore\n");
        let kept = sandbox.ctl("ls -R --skip-ignored");
        assert!(!kept.ok().contains("target") && kept.stderr.contains("1 ignored path (target)"), "{kept:?}");
        assert_eq!(sandbox.ctl("ls --json target").json()["list"]["entries"][0]["path"], "target/out");
        sandbox.ctl("ls missing").refused("not_found");
    });
}

//! What read, write, stat, mkdir, remove and rename do.

use rustix::fs::{CWD, FileType, Mode, XattrFlags, getxattr, mknodat, setxattr};

use super::*;

#[tokio::test]
async fn read_gives_byte_ranges_and_refuses_to_start_past_the_end() {
    let execd = Daemon::with_files(&[("f", "0123456789")]);
    let whole = execd.call(read("f")).await.unwrap();
    assert_eq!(
        (&whole.data[..], whole.size, whole.hash, whole.binary),
        (&b"0123456789"[..], 10, hash("0123456789"), false)
    );
    for (offset, length, data) in
        [(2, Some(3), "234"), (8, Some(u64::MAX), "89"), (10, None, ""), (0, Some(0), "")]
    {
        let part = execd.call(Read { offset, length, ..read("f") }).await.unwrap();
        assert_eq!((part.data, part.hash), (data.into(), String::new()));
    }
    assert_eq!(
        execd.call(Read { offset: 9, hash: true, ..read("f") }).await.unwrap().hash,
        hash("0123456789")
    );
    refused(execd.call(Read { offset: 11, ..read("f") }).await, Code::InvalidRequest);
    execd.tree.write("binary", "a\0bc");
    assert!(execd.call(Read { offset: 3, ..read("binary") }).await.unwrap().binary);
}

#[tokio::test]
async fn read_gives_lines_exactly() {
    let execd = Daemon::start();
    let lines = |first_line, line_count| Read { first_line: Some(first_line), line_count, ..read("f") };
    for (text, first, count, data, total) in [
        ("a\r\nb\nc", 1, Some(1), "a\r\n", 3),
        ("a\r\nb\nc", 2, None, "b\nc", 3),
        ("a\r\nb\nc", 3, Some(u64::MAX), "c", 3),
        ("a\n\n", 2, Some(1), "\n", 2),
        ("a\nb\n", 2, Some(0), "", 2),
        ("", 1, None, "", 0),
    ] {
        execd.tree.write("f", text);
        let got = execd.call(lines(first, count)).await.unwrap();
        assert_eq!((got.data, got.lines, got.hash), (data.into(), Some(total), hash(text)));
        refused(execd.call(lines(total.max(1) + 1, None)).await, Code::InvalidRequest);
    }
    refused(execd.call(lines(0, None)).await, Code::InvalidRequest);
    refused(execd.call(Read { length: Some(1), ..lines(1, None) }).await, Code::InvalidRequest);

    let numbered = |range: std::ops::Range<u32>| range.map(|n| format!("{n}\n")).collect::<String>();
    execd.tree.write("f", numbered(1..100_000));
    let pages = execd.read_all("pages", lines(30_000, Some(60_000))).await.unwrap();
    assert!(pages.result.data == numbered(30_000..90_000));
}

#[tokio::test]
async fn a_file_over_the_limit_is_read_only_by_bytes() {
    let execd = Daemon::start();
    fs::File::create(execd.tree.path("f")).unwrap().set_len((1 << 30) + 1).unwrap();
    assert_eq!(execd.call(Read { offset: 1 << 30, ..read("f") }).await.unwrap().data, "\0");
    refused(execd.call(Read { first_line: Some(1), ..read("f") }).await, Code::TooLarge);
    refused(execd.call(Stat { hash: true, ..stat("f") }).await, Code::TooLarge);
    refused(execd.call(Remove { only_if: holding(""), ..remove("f") }).await, Code::TooLarge);
}

#[tokio::test]
async fn only_regular_files_are_read_or_written() {
    let execd = Daemon::start();
    mknodat(CWD, execd.tree.path("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    UnixListener::bind(execd.tree.path("socket")).unwrap();
    execd.tree.write("dir/file", "old");
    let before = execd.tree.snapshot();
    for path in ["fifo", "socket", "dir", ".", "dir/file/", "dir/file/below"] {
        refused(execd.call(read(path)).await, Code::WrongType);
        refused(execd.call(write(path, "")).await, Code::WrongType);
    }
    refused(execd.call(write("new/", "")).await, Code::WrongType);
    refused(execd.call(read("missing")).await, Code::NotFound);
    assert_eq!(execd.tree.snapshot(), before);
}

#[tokio::test]
async fn write_makes_parents_keeps_the_mode_and_never_writes_set_id_bits() {
    let execd = Daemon::start();
    let made = execd.call(write("a/b/f", "one")).await.unwrap();
    assert_eq!(
        (made.created, made.size, made.hash, made.mode),
        (true, 3, hash("one"), execd.tree.mode("a/b/f"))
    );
    for (had, asked, has) in
        [(0o755, None, 0o755), (0o200, None, 0o200), (0o6755, None, 0o755), (0o600, Some(0o666), 0o666)]
    {
        execd.tree.chmod("a/b/f", had);
        let written = execd.call(Write { mode: asked, ..write("a/b/f", "two") }).await.unwrap();
        assert_eq!((written.created, written.mode, execd.tree.mode("a/b/f")), (false, has, has));
    }
    for mode in [0o4755, 0o2755, 0o100644] {
        refused(execd.call(Write { mode: Some(mode), ..write("a/b/f", "") }).await, Code::InvalidRequest);
        refused(execd.call(Mkdir { mode: Some(mode), ..mkdir("d") }).await, Code::InvalidRequest);
    }
    assert_eq!(execd.tree.read("a/b/f"), "two");
}

#[tokio::test]
async fn write_goes_through_symlinks_and_reports_a_split_hard_link() {
    let execd = Daemon::start();
    execd.tree.symlink("NOTES.md", "docs/notes.md");
    for text in ["dangling", "there"] {
        let written = execd.call(write("NOTES.md", text)).await.unwrap();
        assert_eq!((&*written.path, written.hard_link_split), ("docs/notes.md", false));
        assert!(execd.tree.read("docs/notes.md") == text && execd.tree.path("NOTES.md").is_symlink());
    }
    fs::hard_link(execd.tree.path("docs/notes.md"), execd.tree.path("twin")).unwrap();
    assert!(execd.call(write("twin", "split")).await.unwrap().hard_link_split);
    assert_eq!(execd.tree.read("NOTES.md"), "there");
}

#[tokio::test]
async fn write_keeps_user_xattrs_and_the_owner() {
    let execd = Daemon::with_files(&[("f", "old")]);
    let path = execd.tree.path("f");
    if setxattr(&path, "user.note", b"kept", XattrFlags::empty()).is_err() {
        return skip("the temporary directory has no user xattrs");
    }
    execd.tree.chmod("f", 0o640);
    let _ = chown(&path, Some(61_234), Some(61_235));
    let owner = || path.metadata().map(|meta| (meta.uid(), meta.gid())).unwrap();
    let before = owner();
    for size in [10, 300_000] {
        execd.write_from(&fresh_id(), write("f", ""), &noise(size)[..]).await.unwrap();
        let mut value = [0; 4];
        getxattr(&path, "user.note", &mut value).unwrap();
        assert_eq!((&value, owner(), execd.tree.mode("f")), (b"kept", before, 0o640));
    }
}

#[tokio::test]
async fn a_stale_precondition_is_a_conflict() {
    let execd = Daemon::start();
    execd.call(Write { only_if: absent(), ..write("f", "one") }).await.unwrap();
    refused(execd.call(Write { only_if: absent(), ..write("f", "") }).await, Code::Conflict);
    refused(execd.call(Mkdir { only_if: absent(), ..mkdir(".") }).await, Code::Conflict);
    for path in ["f", "missing"] {
        refused(execd.call(Write { only_if: holding("other"), ..write(path, "") }).await, Code::Conflict);
        refused(execd.call(Remove { only_if: holding("other"), ..remove(path) }).await, Code::Conflict);
        refused(execd.call(Rename { only_if: holding("other"), ..rename(path, "g") }).await, Code::Conflict);
    }
    let only_if = Some(Precondition { require: Some(Require::Hash(String::new())) });
    refused(execd.call(Write { only_if, ..write("f", "") }).await, Code::InvalidRequest);
    execd.call(Write { only_if: holding("one"), ..write("f", "two") }).await.unwrap();
    execd.call(Remove { only_if: holding("two"), ..remove("f") }).await.unwrap();
    assert!(execd.tree.snapshot().is_empty());
}

#[tokio::test]
async fn of_concurrent_writes_to_one_version_by_any_spelling_the_first_wins() {
    let execd = Daemon::start();
    // Large enough to be hashed on another thread.
    let old = "x".repeat(2 << 20);
    execd.tree.write("dir/f", &old);
    execd.tree.symlink("link", "dir/f");
    let only_if = holding(&old);
    let spellings = ["link", "dir/f", "./dir/../dir/f"];
    let sent = spellings.map(|path| execd.call(Write { only_if: only_if.clone(), ..write(path, path) }));
    let won: Vec<_> = futures_util::future::join_all(sent).await.iter().map(|it| it.is_ok()).collect();
    assert_eq!((won, execd.tree.read("dir/f")), (vec![true, false, false], "link".into()));
}

#[tokio::test]
async fn stat_describes_a_symlink_or_what_it_leads_to() {
    let execd = Daemon::with_files(&[("f", "four")]);
    execd.tree.chmod("f", 0o640);
    execd.tree.symlink("link", "f");
    let link = execd.call(Stat { hash: true, ..stat("link") }).await.unwrap();
    assert_eq!((link.kind(), &*link.target, &*link.hash), (FileKind::Symlink, "f", ""));
    let file = execd.call(Stat { hash: true, follow: true, ..stat("link") }).await.unwrap();
    assert_eq!(
        (file.kind(), &*file.path, file.size, file.mode, file.links),
        (FileKind::File, "f", 4, 0o640, 1)
    );
    let meta = execd.tree.path("f").metadata().unwrap();
    assert_eq!(
        (file.hash, file.modified_ns),
        (hash("four"), meta.mtime() * 1_000_000_000 + meta.mtime_nsec())
    );
    refused(execd.call(stat("missing")).await, Code::NotFound);
}

#[tokio::test]
async fn mkdir_makes_parents_and_leaves_what_is_there() {
    let execd = Daemon::start();
    for (path, mode) in [("a/b/", 0o777), ("a/c", 0o500)] {
        let made = execd.call(Mkdir { mode: Some(mode), ..mkdir(path) }).await.unwrap();
        assert_eq!((made, execd.tree.mode(path)), (MkdirResult { created: true, mode }, mode));
        let again = execd.call(Mkdir { mode: Some(0o700), ..mkdir(path) }).await.unwrap();
        assert_eq!((again, execd.tree.mode(path)), (MkdirResult { created: false, mode }, mode));
    }
    execd.tree.write("f", "");
    refused(execd.call(mkdir("f")).await, Code::Exists);
    refused(execd.call(mkdir("f/g")).await, Code::WrongType);
}

#[tokio::test]
async fn remove_is_recursive_only_on_request_and_never_through_a_symlink() {
    let execd = Daemon::with_files(&[("kept/f", "kept")]);
    let before = execd.tree.snapshot();
    execd.tree.write("dir/sub/f", "");
    execd.tree.mkdir("empty");
    execd.tree.symlink("dir/link", "../kept");
    execd.tree.symlink("link", "kept");
    refused(execd.call(remove("dir")).await, Code::Exists);
    refused(execd.call(remove("missing")).await, Code::NotFound);
    refused(execd.call(remove_all("link/")).await, Code::WrongType);
    refused(execd.call(remove_all("dir/sub/..")).await, Code::InvalidRequest);
    for root in ["", ".", "./"] {
        refused(execd.call(remove_all(root)).await, Code::Denied);
    }
    assert_eq!(execd.call(remove_all("link")).await.unwrap().kind(), FileKind::Symlink);
    assert_eq!(execd.call(remove_all("dir/")).await.unwrap().entries, 4);
    execd.call(remove("empty")).await.unwrap();
    assert_eq!(execd.tree.snapshot(), before);
}

#[tokio::test]
async fn rename_overwrites_only_on_request() {
    let execd = Daemon::start();
    for path in ["a", "b", "dir/c", "full/d"] {
        execd.tree.write(path, path);
    }
    let before = execd.tree.snapshot();
    for (action, code) in [
        (rename("a", "b"), Code::Exists),
        (rename("a", "dir"), Code::Exists),
        (rename("a", "new/"), Code::WrongType),
        (rename("missing", "new/a"), Code::NotFound),
        (rename("dir", "dir/inner/dir"), Code::InvalidRequest),
        (overwrite("a", "./a"), Code::Exists),
        (overwrite("a", "dir"), Code::WrongType),
        (overwrite("dir", "a"), Code::WrongType),
        (overwrite("dir", "full"), Code::Exists),
    ] {
        refused(execd.call(action).await, code);
        assert_eq!(execd.tree.snapshot(), before);
    }
    assert!(execd.call(overwrite("a", "b")).await.unwrap().replaced);
    assert!(!execd.call(rename("dir", "new/dir")).await.unwrap().replaced);
    fs::hard_link(execd.tree.path("b"), execd.tree.path("twin")).unwrap();
    execd.call(overwrite("twin", "b")).await.unwrap();
    assert_eq!([execd.tree.read("b"), execd.tree.read("new/dir/c")], ["a", "dir/c"]);
    assert!(!["a", "dir", "twin"].iter().any(|path| execd.tree.has(path)));
}

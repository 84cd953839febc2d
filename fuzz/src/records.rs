//! The input as the records of a history's `log`, of a branch's `notes` and of a snapshot.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use execd::fuzzing::{read_history, read_notes};
use execd_tree::Root;
use execd_tree::snapshot::Snapshot;

pub fn check(input: &[u8]) {
    let Some((choice, records)) = input.split_first() else { return };
    let (dir, flag) = (tempfile::tempdir().unwrap(), choice & 1 == 1);
    let root = Root::open(dir.path()).unwrap();
    let store =
        |name, head: &str| fs::write(dir.path().join(name), [head.as_bytes(), records].concat()).unwrap();
    match choice.to_ascii_lowercase() {
        ..=b'm' => {
            store("log", "execd history 1\n");
            check_lasts(|rewrites| read_history(&root, flag, rewrites));
        }
        b'n'..=b'r' => {
            store("notes", "execd notes 1\n");
            // Only the first start after a crash has receipts to go by.
            let first = read_notes(&root, flag, false).unwrap();
            assert_eq!(check_lasts(|rewrites| read_notes(&root, !flag, rewrites)), first);
        }
        _ => {
            store("snapshot", "execd snapshot 1\n");
            let _ = check_snapshot(File::open(dir.path().join("snapshot")).unwrap());
        }
    }
}

/// What one start reads, the next does too, and so does one after a rewrite.
fn check_lasts<T: PartialEq + std::fmt::Debug>(read: impl Fn(bool) -> io::Result<T>) -> T {
    let first = read(false).unwrap();
    [true, false].into_iter().for_each(|rewrites| assert_eq!(read(rewrites).unwrap(), first));
    first
}

fn check_snapshot(file: File) -> io::Result<()> {
    let snapshot = Snapshot::open(file)?;
    for dir in snapshot.directories().map(Path::new) {
        let mut children = snapshot.children(dir)?;
        children.retain(|name, _| Path::new(name).file_name() == Some(name));
        let copy = tempfile::tempfile().unwrap();
        let entries = children.iter().map(|(name, it)| (Path::new("dir").join(name), it.clone()));
        Snapshot::write(&copy, entries, &[]).unwrap();
        assert_eq!(Snapshot::open(copy).unwrap().children("dir".as_ref()).unwrap(), children);
    }
    Ok(())
}

//! Listing, searching and watching.

mod list;
mod search;
mod watch;

use rustix::fs::{CWD, FileType, Mode, RenameFlags};

use crate::harness::*;

const STAGED: &str = ".execd-0123456789abcdef01234567";

fn counts(skipped: &[Skipped]) -> Vec<(SkipReason, u64)> {
    skipped.iter().map(|it| (it.reason(), it.count)).collect()
}

fn fifo(tree: &Tree, path: &str) {
    rustix::fs::mknodat(CWD, tree.path(path), FileType::Fifo, Mode::from(0o644), 0).unwrap();
}

#[tokio::test]
async fn nothing_outside_is_seen_while_a_directory_is_swapped_with_an_escaping_symlink() {
    let daemon = Daemon::start();
    daemon.outside.write("private/sub/secret", "needle secret\n");
    daemon.outside.write("private/file", "needle secret\n");
    daemon.tree.write("dir/sub/inside", "needle\n");
    daemon.tree.write("dir/file", "needle\n");
    let stop = keep_swapping(&daemon.tree, 0);
    let (mut rounds, mut found, mut refused) = (0, 0, 0);
    while rounds < 1000 || found == 0 || refused == 0 {
        let path = ["", "dir", "dir/sub"][rounds % 3];
        let listed = daemon.call(List { path: path.into(), recursive: true, ..List::default() });
        let searched =
            daemon.call(Search { path: path.into(), pattern: "needle".into(), ..Search::default() });
        let (listed, searched) = (listed.await, searched.await);
        assert!(!format!("{listed:?}{searched:?}").contains("secret"), "{listed:?} {searched:?}");
        found += searched.map_or(0, |it| it.files.len());
        refused += usize::from(listed.is_err());
        rounds += 1;
    }
    stop();
}

#[tokio::test]
async fn a_path_that_cannot_be_walked_is_an_error_and_never_an_empty_answer() {
    let daemon = Daemon::start();
    daemon.tree.symlink("out", "..");
    for (path, code) in [
        ("missing", Code::NotFound),
        ("missing/deeper", Code::NotFound),
        ("..", Code::OutsideWorkspace),
        ("out", Code::OutsideWorkspace),
        ("/", Code::OutsideWorkspace),
    ] {
        let path = || path.into();
        let errors = [
            daemon.call(List { path: path(), ..List::default() }).await.unwrap_err(),
            daemon.call(Search { path: path(), ..Search::default() }).await.unwrap_err(),
            daemon.call(Watch { path: path(), ..Watch::default() }).await.unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.is(code)), "{errors:?}");
    }
}

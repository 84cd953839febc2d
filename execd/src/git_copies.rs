//! The copies that a cell has in place of each submodule's `.git` file and config. Git may rewrite them, but a
//! change never reaches the real file. So after each command a changed copy is restored, and the change reported.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd_tree::path::as_path;
use rustix::fs::OFlags;

use crate::git;

/// Has a directory for each file, with the three files below.
pub const DIRECTORY: &str = "/.execd/submodules";
/// Holds the real file's path.
pub const PATH: &str = "path";
/// What the copy is to hold.
pub const ORIGINAL: &str = "original";
/// What commands find in the real file's place.
pub const COPY: &str = "copy";

const MAX_COPIES: usize = 8192;
const MAX_BYTES: u64 = 2 << 20;
const WHY: &str = "the change to it was dropped, as it needs --allow-git-config";

/// Restores each changed copy, and returns its real path with the reason.
pub(crate) fn restore(top: &Path) -> Vec<(PathBuf, &'static str)> {
    let dirs = fs::read_dir(DIRECTORY).into_iter().flatten().flatten().take(MAX_COPIES);
    let restored = dirs.filter_map(|dir| restore_one(&dir.path()));
    restored.map(|path| (path.strip_prefix(top).unwrap_or(&path).into(), WHY)).collect()
}

/// Whether a copy is mounted at `path`, so that nothing outside sees a change there.
pub(crate) fn is_at(path: &Path) -> bool {
    let device = |path: &Path| path.symlink_metadata().ok().map(|it| it.dev());
    path.ends_with(".git") && device(DIRECTORY.as_ref()).is_some_and(|it| device(path) == Some(it))
}

fn restore_one(dir: &Path) -> Option<PathBuf> {
    let read = |path: &Path| git::read_start(path, OFlags::NOFOLLOW, MAX_BYTES);
    let original = read(&dir.join(ORIGINAL))?;
    if read(&dir.join(COPY)).is_some_and(|copy| normalized(&copy).eq(normalized(&original))) {
        return None;
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW;
    let _ = git::open(&dir.join(COPY), flags).map(|mut copy| copy.write_all(&original));
    Some(as_path(&read(&dir.join(PATH))?).into())
}

/// The bytes without spaces and quotes, which git normalises when it rewrites a config.
fn normalized(text: &[u8]) -> impl Iterator<Item = &u8> {
    text.iter().filter(|byte| !byte.is_ascii_whitespace() && **byte != b'"')
}

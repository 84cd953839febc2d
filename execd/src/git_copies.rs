//! The copies that a cell has in place of each submodule's `.git` and config. Git may write them anew, but what a
//! command changes in one never reaches the real file, so it is put back and reported.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::files::path::as_path;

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

/// Gives each path whose copy had to be put back, with the reason.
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
    let original = read(&dir.join(ORIGINAL))?;
    if read(&dir.join(COPY)).is_some_and(|copy| gist(&copy).eq(gist(&original))) {
        return None;
    }
    let _ = open(&dir.join(COPY), OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)
        .map(|mut copy| copy.write_all(&original));
    Some(as_path(&read(&dir.join(PATH))?).into())
}

/// Git spaces and quotes a line that it writes in its own way.
fn gist(text: &[u8]) -> impl Iterator<Item = &u8> {
    text.iter().filter(|byte| !byte.is_ascii_whitespace() && **byte != b'"')
}

fn open(path: &Path, how: OFlags) -> Option<File> {
    let how = how | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::open(path, how, Mode::from_raw_mode(0o644)).ok().map(File::from)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    open(path, OFlags::RDONLY)?.take(MAX_BYTES).read_to_end(&mut text).ok().map(|_| text)
}

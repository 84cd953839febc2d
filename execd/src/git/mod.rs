//! Git's files and formats, as far as execd reads or writes them without running git.

pub(crate) mod format;
pub(crate) mod fsmonitor;
pub(crate) mod index;
pub(crate) mod merge_file;
pub(crate) mod rules;
pub(crate) mod stand_in;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use execd_tree::READ;
use execd_tree::path::as_path;
use rustix::fs::{Mode, OFlags};

pub(crate) const GIT: &str = ".git";
/// How much of a `.git` file or a `HEAD` is read.
pub(crate) const MAX_POINTER: u64 = 4096;

/// Whether a path is beneath a `.git`.
pub(crate) fn in_git_directory(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.iter().any(|name| name == GIT))
}

/// The outermost `.git` that a path is, or is in.
pub(crate) fn outermost_git(path: &Path) -> Option<&Path> {
    path.ancestors().filter(|it| it.ends_with(GIT)).last()
}

/// Whether `text` is a whole SHA-1 or SHA-256 id in hex.
pub(crate) fn is_object_id(text: &[u8]) -> bool {
    matches!(text.len(), 40 | 64) && text.iter().all(u8::is_ascii_hexdigit)
}

/// The git directory that the `.git` file of the checkout at `top` points to.
pub(crate) fn gitdir(top: &Path, flags: OFlags) -> Option<PathBuf> {
    let pointer = read_start(&top.join(GIT), flags, MAX_POINTER)?;
    Some(top.join(as_path(pointer.strip_prefix(b"gitdir: ")?.trim_ascii_end())))
}

/// Where the checkout at `top` has its index, which may be outside it.
pub(crate) fn index_path(top: &Path) -> PathBuf {
    gitdir(top, OFlags::empty()).unwrap_or_else(|| top.join(GIT)).join("index")
}

/// Opens a regular file without blocking. It goes by path, since a git directory may lie outside the workspace.
pub(crate) fn open(path: &Path, flags: OFlags) -> Option<File> {
    let flags = flags | READ | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::from_raw_mode(0o644)).ok()?);
    file.metadata().ok()?.is_file().then_some(file)
}

/// The first `limit` bytes of a regular file.
pub(crate) fn read_start(path: &Path, flags: OFlags, limit: u64) -> Option<Vec<u8>> {
    let mut text = Vec::new();
    open(path, flags)?.take(limit).read_to_end(&mut text).ok().map(|_| text)
}

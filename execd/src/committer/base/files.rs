//! Making the entries of a layer, and the committer's other files.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_tree::path::split;
use execd_tree::snapshot::FileState;
use execd_tree::{Root, modified_at};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};

use crate::committer::view::now_ns;

/// Opens a file of the committer's own, and makes it if it is missing.
pub(in crate::committer) fn open_own(
    dir: impl AsFd,
    name: impl AsRef<Path>,
    flags: OFlags,
) -> io::Result<File> {
    let flags = flags | OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(dir, name.as_ref(), flags, Mode::RUSR | Mode::WUSR)?.into())
}

/// Makes such a file, which must not exist yet.
pub(in crate::committer) fn create(dir: impl AsFd, name: impl AsRef<Path>) -> io::Result<File> {
    open_own(dir, name, OFlags::EXCL)
}

pub(in crate::committer) fn open_dir(root: &Root, path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(root.open_resolved(path.as_ref(), OFlags::RDONLY | OFlags::DIRECTORY)?)
}

pub(super) fn parent(root: &Root, path: &Path) -> io::Result<OwnedFd> {
    Ok(root.open_resolved(split(path).0, OFlags::PATH | OFlags::DIRECTORY)?)
}

pub(super) fn make_dir(layer: &Root, path: &Path) -> io::Result<()> {
    Ok(fs::mkdirat(parent(layer, path)?, split(path).1, Mode::RWXU)?)
}

/// Hides what the layers beneath have at a path.
pub(super) fn make_whiteout(layer: &Root, path: &Path) -> io::Result<()> {
    Ok(fs::mknodat(parent(layer, path)?, split(path).1, FileType::CharacterDevice, Mode::empty(), 0)?)
}

/// Gives a copy its original's time and mode. Do directories last and innermost first, since a mode may forbid the rest.
pub(super) fn finish(copy: impl AsFd, FileState { mode, modified_ns, .. }: &FileState) -> io::Result<()> {
    fs::futimens(&copy, &modified_at(*modified_ns))?;
    Ok(fs::fchmod(copy, Mode::from_raw_mode(*mode))?)
}

pub(super) fn replace_index(layer: &Root, path: &Path, bytes: &[u8], state: &FileState) -> io::Result<()> {
    let dir = parent(layer, path)?;
    fs::unlinkat(&dir, "index", AtFlags::empty())?;
    let mut file = create(dir, "index")?;
    file.write_all(bytes).and_then(|()| finish(&file, &FileState { modified_ns: now_ns(), ..state.clone() }))
}

//! Making and removing mount points in a live cell, where commands may have put anything in the way.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use execd_policy::{HostPath, SCRATCH};
use execd_proto::fresh_id;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::mount::OpenTreeFlags;

use super::mount;
use crate::path::unlink_if_empty;
use crate::sys;
use crate::user::User;

/// No command can enter it.
const ATTIC: &str = "/.execd/attic";

pub struct Points<'a> {
    /// Who commands run as.
    pub user: &'a User,
    /// The machine's trees that the cell shows.
    pub real: &'a [HostPath],
}

impl Points<'_> {
    /// Opens a path in the cell, making what is missing.
    pub fn open(&self, path: &Path, kind: FileType) -> io::Result<OwnedFd> {
        if mount::open(path).is_err() {
            let (dir, is_scratch, name) = self.parent(path, true)?;
            self.make_in(is_scratch, |mode| make(&dir, name, kind, mode))?;
        }
        let point = mount::open(path)?;
        match mount::kind(&point)?.is_dir() == kind.is_dir() {
            true => Ok(point),
            false => Err(io::Error::other("a command has put something else at that path")),
        }
    }

    /// Makes a symlink, unless the cell shows the machine's own.
    pub fn link(&self, alias: &Path, target: &Path) -> io::Result<()> {
        if self.real.iter().any(|tree| alias.starts_with(tree)) {
            return Ok(());
        }
        let (dir, is_scratch, name) = self.parent(alias, true)?;
        self.make_in(is_scratch, |_| Ok(rustix::fs::symlinkat(target, &dir, name)?))
    }

    /// An empty file in a revoked one's place would read as if that were empty.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        let (dir, is_scratch, name) = self.parent(path, false)?;
        if is_scratch { unlink_if_empty(dir, name) } else { Ok(()) }
    }

    /// Outside the cell's scratch filesystems nothing is made that a command could not make itself.
    fn make_in(&self, is_scratch: bool, make: impl FnOnce(u32) -> io::Result<()>) -> io::Result<()> {
        if is_scratch { make(0o555) } else { self.user.acting(|| make(0o755))? }
    }

    /// Opens a path's directory so that entries can be made in it, and says whether it lasts only as long as the
    /// cell. No symlink is followed.
    fn parent<'p>(&self, path: &'p Path, make_missing: bool) -> io::Result<(OwnedFd, bool, &'p OsStr)> {
        let (parent, last) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let (mut dir, mut is_scratch, mut at) = (writable_root()?, true, PathBuf::from("/"));
        for name in parent.iter().skip(1) {
            at.push(name);
            let open = |dir: &OwnedFd| mount::open_at(dir, name, OFlags::PATH | OFlags::DIRECTORY);
            if make_missing && open(&dir).is_err() {
                self.make_in(is_scratch, |mode| make(&dir, name, FileType::Directory, mode))?;
            }
            let (next, seen) = (open(&dir)?, mount::open(&at)?);
            // The writable root has no mounts, so those on it are found by path.
            dir = if mount::is_top(&seen)? { seen } else { next };
            if mount::is_top(&dir)? {
                is_scratch =
                    SCRATCH.iter().any(|tmp| at == Path::new(tmp)) && !self.real.iter().any(|it| **it == at);
            }
        }
        Ok((dir, is_scratch, last))
    }
}

/// A new mount point in the attic, and its path.
pub fn in_attic(kind: FileType) -> io::Result<(PathBuf, OwnedFd)> {
    let (root, name) = (writable_root()?, fresh_id());
    let _ = rustix::fs::mkdirat(&root, &ATTIC[1..], Mode::empty());
    make(&mount::open_at(&root, &ATTIC[1..], OFlags::PATH)?, name.as_ref(), kind, 0)?;
    let path = Path::new(ATTIC).join(name);
    mount::open(&path).map(|point| (path, point))
}

/// The cell's root without its mounts, and writable as no command has it.
pub fn writable_root() -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let root = rustix::mount::open_tree(rustix::fs::CWD, "/", how)?;
    sys::mount_make_writable(root.as_fd())?;
    Ok(root)
}

fn make(dir: &OwnedFd, name: &OsStr, kind: FileType, mode: u32) -> io::Result<()> {
    let mode = Mode::from_raw_mode(mode);
    Ok(match kind {
        FileType::Directory => rustix::fs::mkdirat(dir, name, mode),
        _ => rustix::fs::mknodat(dir, name, kind, mode, 0),
    }?)
}

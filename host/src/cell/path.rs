//! Holding a file by descriptor, so that nothing can be swapped in between a check and a use.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

/// Opens a path that must hold no symlink. One found there was swapped in after the path was checked.
pub fn open(path: &Path) -> io::Result<OwnedFd> {
    open_at(CWD, path, OFlags::PATH)
}

/// As [`open`], from a directory and with other flags.
pub fn open_at(dir: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(openat2(dir, path.as_ref(), flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// A path for calls that take no descriptor. It also spares escaping in mount options.
pub fn by_descriptor(fd: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// Where an open file is now, which it may have been moved to.
pub fn current(file: &impl AsFd) -> Option<PathBuf> {
    std::fs::read_link(by_descriptor(file)).ok()
}

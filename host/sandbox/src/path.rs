//! Holding a file by descriptor, so that nothing can be swapped in between a check and a use.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, openat2};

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

pub fn unlink_if_empty(dir: impl AsFd, name: &std::ffi::OsStr) -> io::Result<()> {
    let is_blank = rustix::fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW)
        .map(|found| rustix::fs::FileType::from_raw_mode(found.st_mode).is_file() && found.st_size == 0)?;
    Ok(rustix::fs::unlinkat(dir, name, if is_blank { AtFlags::empty() } else { AtFlags::REMOVEDIR })?)
}

/// The number under which /proc shows a process.
pub fn pid_in_proc(pidfd: &OwnedFd) -> Option<u32> {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
    info.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())
}

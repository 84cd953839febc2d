//! Holding a file by descriptor, so that nothing can be swapped in between a check and a use.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, openat2};

/// Opens a path that must hold no symlink. One found there was swapped in after the path was checked.
pub fn open(path: &Path) -> io::Result<OwnedFd> {
    open_at(CWD, path, OFlags::PATH)
}

/// As [`open`], from a directory and with other flags.
pub fn open_at(dir: impl AsFd, path: impl AsRef<Path>, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(openat2(dir, path.as_ref(), flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// Opens what is at a path, even a symlink. `None` if there is nothing.
pub(crate) fn open_existing(dir: impl AsFd, path: impl AsRef<Path>) -> io::Result<Option<OwnedFd>> {
    match open_at(dir, path, OFlags::PATH | OFlags::NOFOLLOW) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => Ok(None),
        found => found.map(Some),
    }
}

/// Reads a regular file of at most `limit` bytes. Any other kind of file could block.
pub(crate) fn read_at(dir: impl AsFd, path: impl AsRef<Path>, limit: usize) -> Option<Vec<u8>> {
    let file = open_at(dir, path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).ok()?;
    kind(&file).ok().filter(|kind| kind.is_file())?;
    let mut content = Vec::new();
    File::from(file).take(limit as u64 + 1).read_to_end(&mut content).ok()?;
    (content.len() <= limit).then_some(content)
}

/// Whether the file at `path` holds exactly `content`.
pub(crate) fn holds(dir: impl AsFd, path: impl AsRef<Path>, content: &[u8]) -> bool {
    read_at(dir, path, content.len()).as_deref() == Some(content)
}

pub(crate) fn kind(fd: impl AsFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode))
}

/// A path for calls that take no descriptor. It also spares escaping in mount options.
pub fn by_descriptor(fd: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// Where an open file is now, which it may have been moved to.
pub fn current(file: &impl AsFd) -> Option<PathBuf> {
    std::fs::read_link(by_descriptor(file)).ok()
}

/// Removes an empty file or directory.
pub fn unlink_if_empty(dir: impl AsFd, name: &std::ffi::OsStr) -> io::Result<()> {
    let is_blank = rustix::fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW)
        .map(|found| FileType::from_raw_mode(found.st_mode).is_file() && found.st_size == 0)?;
    Ok(rustix::fs::unlinkat(dir, name, if is_blank { AtFlags::empty() } else { AtFlags::REMOVEDIR })?)
}

/// The number under which /proc shows a process.
pub fn pid_in_proc(pidfd: &OwnedFd) -> Option<u32> {
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
    info.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())
}

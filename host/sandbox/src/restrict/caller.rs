//! The arguments of a call that waits for a seccomp listener, as its caller means them.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

/// The thread that made a call.
pub struct Caller(pub u32);

impl Caller {
    /// What a descriptor of the caller's stands for.
    pub fn descriptor(&self, fd: i32) -> Result<OwnedFd> {
        let link = if fd == AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
        rustix::fs::open(format!("/proc/{}/{link}", self.0), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .map_err(|errno| if errno == Errno::NOENT { Errno::BADF } else { errno })
    }

    /// What the path at `address` means to the caller, with `flags` as for the `*at` calls.
    pub fn find(&self, dir: i32, address: u64, flags: i32) -> Result<OwnedFd> {
        if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
            return Err(Errno::INVAL);
        }
        self.open(dir, &self.path(address)?, flags)
    }

    /// The path at `address`.
    pub fn path(&self, address: u64) -> Result<Vec<u8>> {
        let mut buffer = [0; libc::PATH_MAX as usize];
        let read = self.memory(address, &mut buffer)?;
        Ok(read[..read.iter().position(|byte| *byte == 0).ok_or(Errno::NAMETOOLONG)?].into())
    }

    /// As [`Self::find`], for a path that has been read.
    pub fn open(&self, dir: i32, path: &[u8], flags: i32) -> Result<OwnedFd> {
        if path.is_empty() && flags & AT_EMPTY_PATH != 0 {
            return self.descriptor(dir);
        }
        // libc reaches descriptors by these names. Resolved here they would be execd's, so other such links fail.
        let own = |prefix: &str| str::from_utf8(path).ok()?.strip_prefix(prefix)?.parse::<u16>().ok();
        if let Some(fd) = ["/proc/self/fd/", "/proc/thread-self/fd/", "/dev/fd/"].into_iter().find_map(own) {
            return self.descriptor(fd.into());
        }
        let mut how = OFlags::PATH | OFlags::CLOEXEC;
        how.set(OFlags::NOFOLLOW, flags & AT_SYMLINK_NOFOLLOW != 0);
        let start = self.descriptor(if path.starts_with(b"/") { AT_FDCWD } else { dir })?;
        rustix::fs::openat2(start, path, how, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
    }

    /// As much of the caller's memory at `address` as is mapped and fits.
    pub fn memory<'a>(&self, address: u64, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        let memory = File::open(format!("/proc/{}/mem", self.0)).map_err(|_| Errno::PERM)?;
        let length = memory.read_at(buffer, address).map_err(|_| Errno::FAULT)?;
        Ok(&buffer[..length])
    }
}

//! Changing a file's mode, owner, times or length for a command. Landlock would let it do that to any file of its
//! user's.
//!
//! The arguments are read once, and the change is made to the very descriptor that was checked. So the caller
//! gains nothing by changing its memory or the tree meanwhile.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::fs::{
    AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, UTIME_NOW, Uid,
};
use rustix::io::{Errno, Result};

use crate::path::by_descriptor;
use crate::restrict::seccomp::SYS_FCHMODAT2;
use crate::sys::notify::Call;

pub struct Request {
    file: OwnedFd,
    change: Change,
}

enum Change {
    Mode(u64),
    Owner(u64, u64),
    Times(Timestamps),
    Length(u64),
}

impl Request {
    pub fn read(call: &Call) -> Result<Self> {
        let (caller, [a, b, c, d, e, _]) = (Caller(call.thread), call.args);
        let (file, change) = match call.number {
            libc::SYS_fchmod => (caller.descriptor(a as i32), Change::Mode(b)),
            libc::SYS_fchmodat => (caller.find(a as i32, b, 0), Change::Mode(c)),
            SYS_FCHMODAT2 => (caller.find(a as i32, b, d as i32), Change::Mode(c)),
            libc::SYS_fchown => (caller.descriptor(a as i32), Change::Owner(b, c)),
            libc::SYS_fchownat => (caller.find(a as i32, b, e as i32), Change::Owner(c, d)),
            libc::SYS_utimensat if b == 0 => (caller.descriptor(a as i32), caller.times(c, Some(1))?),
            libc::SYS_utimensat => (caller.find(a as i32, b, d as i32), caller.times(c, Some(1))?),
            libc::SYS_truncate => (caller.find(AT_FDCWD, a, 0), Change::Length(b)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chmod => (caller.find(AT_FDCWD, a, 0), Change::Mode(b)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chown => (caller.find(AT_FDCWD, a, 0), Change::Owner(b, c)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_lchown => (caller.find(AT_FDCWD, a, AT_SYMLINK_NOFOLLOW), Change::Owner(b, c)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_utime => (caller.find(AT_FDCWD, a, 0), caller.times(b, None)?),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_utimes => (caller.find(AT_FDCWD, a, 0), caller.times(b, Some(1000))?),
            _ => return Err(Errno::NOSYS),
        };
        Ok(Self { file: file?, change })
    }

    /// Makes the change, if the file is in one of `trees` or in no directory at all.
    pub fn carry_out(self, trees: &[OwnedFd]) -> Result<()> {
        let (link, found) = (by_descriptor(&self.file), rustix::fs::fstat(&self.file)?);
        let path = fs::read_link(&link).map_err(|_| Errno::NAMETOOLONG)?;
        let holds_it = |tree| fs::read_link(by_descriptor(tree)).is_ok_and(|tree| path.starts_with(tree));
        let kind = FileType::from_raw_mode(found.st_mode);
        let nameless = (found.st_nlink == 0 && kind.is_file()) || (path.is_relative() && kind.is_fifo());
        if !nameless && !trees.iter().any(holds_it) {
            return Err(Errno::ACCESS);
        }
        let id = |id: u64| Some(id as u32).filter(|id| *id != u32::MAX);
        match self.change {
            Change::Mode(_) if kind.is_symlink() => Err(Errno::OPNOTSUPP),
            Change::Mode(mode) => rustix::fs::chmod(link, Mode::from_raw_mode(mode as u32 & 0o7777)),
            Change::Owner(user, group) => {
                let (user, group) = (id(user).map(Uid::from_raw), id(group).map(Gid::from_raw));
                rustix::fs::chownat(self.file, "", user, group, AtFlags::EMPTY_PATH)
            }
            Change::Times(times) => rustix::fs::utimensat(CWD, link, &times, AtFlags::empty()),
            Change::Length(length) if kind.is_file() => {
                let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
                rustix::fs::ftruncate(rustix::fs::open(link, flags, Mode::empty())?, length)
            }
            Change::Length(_) => Err(if kind.is_dir() { Errno::ISDIR } else { Errno::INVAL }),
        }
    }
}

/// The thread that made a call.
struct Caller(u32);

impl Caller {
    /// What a descriptor of the caller's stands for.
    fn descriptor(&self, fd: i32) -> Result<OwnedFd> {
        let link = if fd == AT_FDCWD { "cwd".into() } else { format!("fd/{fd}") };
        rustix::fs::open(format!("/proc/{}/{link}", self.0), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .map_err(|errno| if errno == Errno::NOENT { Errno::BADF } else { errno })
    }

    /// What the path at `address` means to the caller, with `flags` as for the `*at` calls.
    fn find(&self, dir: i32, address: u64, flags: i32) -> Result<OwnedFd> {
        if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
            return Err(Errno::INVAL);
        }
        let mut buffer = [0; libc::PATH_MAX as usize];
        let read = self.memory(address, &mut buffer)?;
        let path = &read[..read.iter().position(|byte| *byte == 0).ok_or(Errno::NAMETOOLONG)?];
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

    /// Two times, each in seconds and then, if there is a `unit`, in fractions of that many nanoseconds.
    fn times(&self, address: u64, unit: Option<i64>) -> Result<Change> {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let mut times = [now; 2];
        if address != 0 {
            let (mut buffer, each) = ([0; 32], if unit.is_some() { 2 } else { 1 });
            let (words, _) = self.memory(address, &mut buffer)?.as_chunks();
            let words: Vec<_> = words.iter().copied().map(i64::from_ne_bytes).collect();
            for (time, given) in times.iter_mut().zip(words.get(..2 * each).ok_or(Errno::FAULT)?.chunks(each))
            {
                *time =
                    Timespec { tv_sec: given[0], tv_nsec: unit.map_or(0, |it| given[1].saturating_mul(it)) };
            }
        }
        Ok(Change::Times(Timestamps { last_access: times[0], last_modification: times[1] }))
    }

    /// As much of the caller's memory at `address` as is mapped and fits.
    fn memory<'a>(&self, address: u64, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        let memory = File::open(format!("/proc/{}/mem", self.0)).map_err(|_| Errno::PERM)?;
        let length = memory.read_at(buffer, address).map_err(|_| Errno::FAULT)?;
        Ok(&buffer[..length])
    }
}

//! Changing a file's mode, owner, times or length for a command. Landlock would let it do that to any file of its
//! user's.
//!
//! The arguments are read once, and the change is made to the very descriptor that was checked. So the caller
//! gains nothing by changing its memory or the tree meanwhile.

use std::fs;
use std::os::fd::OwnedFd;

use libc::AT_FDCWD;
use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, Uid};
use rustix::io::{Errno, Result};

use crate::path::by_descriptor;
use crate::restrict::caller::Caller;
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
            libc::SYS_utimensat if b == 0 => (caller.descriptor(a as i32), times(&caller, c, Some(1))?),
            libc::SYS_utimensat => (caller.find(a as i32, b, d as i32), times(&caller, c, Some(1))?),
            libc::SYS_truncate => (caller.find(AT_FDCWD, a, 0), Change::Length(b)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chmod => (caller.find(AT_FDCWD, a, 0), Change::Mode(b)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chown => (caller.find(AT_FDCWD, a, 0), Change::Owner(b, c)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_lchown => (caller.find(AT_FDCWD, a, libc::AT_SYMLINK_NOFOLLOW), Change::Owner(b, c)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_utime => (caller.find(AT_FDCWD, a, 0), times(&caller, b, None)?),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_utimes => (caller.find(AT_FDCWD, a, 0), times(&caller, b, Some(1000))?),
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
            Change::Mode(mode) if mode as u32 & libc::S_ISGID != 0 && !kind.is_dir() => Err(Errno::PERM),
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

/// Two times, each in seconds and then, if there is a `unit`, in fractions of that many nanoseconds.
fn times(caller: &Caller, address: u64, unit: Option<i64>) -> Result<Change> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let mut times = [now; 2];
    if address != 0 {
        let (mut buffer, each) = ([0; 32], if unit.is_some() { 2 } else { 1 });
        let (words, _) = caller.memory(address, &mut buffer)?.as_chunks();
        let words: Vec<_> = words.iter().copied().map(i64::from_ne_bytes).collect();
        for (time, given) in times.iter_mut().zip(words.get(..2 * each).ok_or(Errno::FAULT)?.chunks(each)) {
            *time = Timespec { tv_sec: given[0], tv_nsec: unit.map_or(0, |it| given[1].saturating_mul(it)) };
        }
    }
    Ok(Change::Times(Timestamps { last_access: times[0], last_modification: times[1] }))
}

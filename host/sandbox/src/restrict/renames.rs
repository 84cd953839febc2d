//! Lets commands rename a directory on an overlay without `redirect_dir`, where the kernel would answer EXDEV.
//!
//! Each rename waits for the [`helper`](super::helper). If it would move a directory, [`execd::CopyUp`] first makes that
//! movable, which changes nothing that a command can see. Then the caller's own call goes on, and the kernel decides it.
//! So a caller that changes its arguments meanwhile gains nothing.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libc::{AT_EMPTY_PATH, AT_FDCWD, c_long};
use rustix::fs::{Access, AtFlags, FileType, RenameFlags, StatxFlags};

use super::caller::Caller;
use crate::path;
use crate::sys::notify::Call;

pub const CALLS: &[c_long] = &[
    libc::SYS_renameat2,
    libc::SYS_renameat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
];

/// A call whose paths are still in the caller's memory. Most are of no interest, and must cost as little as can be.
pub struct Rename {
    caller: Caller,
    from: (i32, u64),
    to: (i32, u64),
    flags: RenameFlags,
}

/// A name in a directory, and what is there.
pub struct Place {
    pub parent: OwnedFd,
    pub name: PathBuf,
    found: Option<FileType>,
}

impl Rename {
    pub fn of(call: &Call) -> Self {
        let (caller, [a, b, c, d, e, _]) = (Caller(call.thread), call.args);
        let (from, to, flags) = match call.number {
            libc::SYS_renameat2 => ((a as i32, b), (c as i32, d), RenameFlags::from_bits_retain(e as u32)),
            libc::SYS_renameat => ((a as i32, b), (c as i32, d), RenameFlags::empty()),
            _ => ((AT_FDCWD, a), (AT_FDCWD, b), RenameFlags::empty()),
        };
        Self { caller, from, to, flags }
    }

    pub fn source(&self) -> Option<Place> {
        Place::open(&self.caller, self.from.0, &self.caller.path(self.from.1).ok()?)
    }

    /// Its target, if that is spelled as `wanted`.
    pub fn target_if(&self, wanted: impl Fn(&Path) -> bool) -> Option<Place> {
        let path = self.caller.path(self.to.1).ok().filter(|it| wanted(OsStr::from_bytes(it).as_ref()))?;
        Place::open(&self.caller, self.to.0, &path)
    }

    /// The directories that it would move. A call that is bound to fail moves none, and should not cost a copy: `mv`
    /// makes such calls to find out what its target is.
    pub fn directories(&self) -> Option<Vec<PathBuf>> {
        let flags = &self.flags;
        let from = self.source().filter(|it| it.is_dir() || *flags == RenameFlags::EXCHANGE)?;
        let to = self.target_if(|_| true)?;
        let fits = match to.found {
            None => flags.is_empty() || *flags == RenameFlags::NOREPLACE,
            Some(_) if *flags == RenameFlags::EXCHANGE => from.found.is_some(),
            // The overlay would say EXDEV before it said ENOTEMPTY.
            Some(_) => flags.is_empty() && to.is_dir(),
        };
        let (old, new) = (from.path()?, to.path()?);
        let nested = old.starts_with(&new) || new.starts_with(&old);
        let writable = rustix::fs::accessat(&to.parent, ".", Access::WRITE_OK, AtFlags::empty()).is_ok();
        if !fits || nested || !writable || from.mount()? != to.mount()? {
            return None;
        }
        let moved = [(from.is_dir(), old), (to.is_dir() && *flags == RenameFlags::EXCHANGE, new)];
        Some(moved.into_iter().filter_map(|(moves, path)| moves.then_some(path)).collect())
    }
}

impl Place {
    fn open(caller: &Caller, dir: i32, path: &[u8]) -> Option<Self> {
        let path = &path[..=path.iter().rposition(|byte| *byte != b'/')?];
        let (parent, name) = match path.iter().rposition(|byte| *byte == b'/') {
            Some(slash) => (&path[..slash.max(1)], &path[slash + 1..]),
            None => (&b""[..], path),
        };
        if matches!(name, b"." | b"..") {
            return None;
        }
        let (parent, name) = (caller.open(dir, parent, AT_EMPTY_PATH).ok()?, OsStr::from_bytes(name));
        let found = rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        Some(Self { parent, name: name.into(), found: found.map(|it| FileType::from_raw_mode(it.st_mode)) })
    }

    fn is_dir(&self) -> bool {
        self.found == Some(FileType::Directory)
    }

    pub fn path(&self) -> Option<PathBuf> {
        Some(path::current(&self.parent)?.join(&self.name))
    }

    fn mount(&self) -> Option<u64> {
        Some(rustix::fs::statx(&self.parent, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok()?.stx_mnt_id)
    }
}

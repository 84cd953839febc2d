//! Detects whether someone has changed an entry that a commit replaces or deletes.
//!
//! A check before the rename is racy. So the entry is checked again under its temporary name, where nobody else can
//! open it.

use std::path::Path;

use execd_proto::FileKind;
use rustix::io::{self, Errno};

use super::dirs::Dirs;
use crate::data::hash64;
use crate::lease::{self, Lease};
use crate::root::{Meta, READ};

/// The errno that this module's callers use for "someone else has changed it".
pub(super) const CHANGED: Errno = Errno::STALE;

/// A number that differs once an entry has been written to, or given another mode or owner. A rename moves the
/// change time, and an overlay's copy-up may change the inode number, so neither is in it.
pub(super) fn stamp(meta: Meta) -> u64 {
    let (size, time) = if meta.is_dir() { (0, 0) } else { (meta.size, meta.modified_ns) };
    let facts = [meta.kind as u64, size, time as u64, meta.mode.into(), meta.uid.into(), meta.gid.into()];
    hash64(&[facts.map(u64::to_le_bytes).as_flattened()])
}

/// The sum of the stamps of an entry and all that it holds.
pub(super) fn stamp_all(path: &Path, dirs: &mut Dirs) -> io::Result<u64> {
    let mut sum = 0u64;
    dirs.visit(path, |meta| sum = sum.wrapping_add(stamp(meta)))?;
    Ok(sum)
}

/// An entry that is about to be displaced, under a read lease. A process that opens it for writing blocks until this is
/// dropped. [`Self::is_at`] notices that, so the entry is put back before the write happens.
pub(super) struct LeasedEntry {
    pub meta: Meta,
    lease: Lease,
}

impl LeasedEntry {
    pub fn new(path: &Path, dirs: &mut Dirs) -> io::Result<Self> {
        let is_file = dirs.stat(path)?.kind == FileKind::File;
        let lease =
            if is_file { Lease::take(dirs.open(path, READ), lease::TIMEOUT)? } else { Lease::default() };
        Ok(Self { meta: dirs.stat(path)?, lease })
    }

    /// Leases an entry that must have this inode and stamp.
    pub fn planned(path: &Path, inode: u64, expected: u64, dirs: &mut Dirs) -> io::Result<Self> {
        let leased = Self::new(path, dirs)?;
        if (leased.meta.inode, stamp(leased.meta)) == (inode, expected) { Ok(leased) } else { Err(CHANGED) }
    }

    /// Whether this entry is now at `path`, unchanged, with no writer waiting for the lease.
    pub fn is_at(&self, path: &Path, dirs: &mut Dirs) -> bool {
        let inode = self.lease.file.as_ref().and_then(|file| Meta::of(file).ok()).unwrap_or(self.meta).inode;
        !self.lease.is_wanted()
            && dirs.stat(path).is_ok_and(|now| (now.inode, stamp(now)) == (inode, stamp(self.meta)))
    }
}

/// The final check of an entry that was displaced to `path`. It catches a writer that the lease could not block.
pub(super) fn confirm(path: &Path, expected: u64, dirs: &mut Dirs) -> io::Result<()> {
    let leased = LeasedEntry::new(path, dirs)?;
    let now = if leased.meta.is_dir() { stamp_all(path, dirs)? } else { stamp(leased.meta) };
    if now == expected { Ok(()) } else { Err(CHANGED) }
}

//! Telling whether an entry that a commit displaces is still the one that it was planned on.
//!
//! A look before the rename can always be overtaken. So the entry is looked at again under its working name, where
//! nobody can reach it any more.

use std::path::Path;

use execd_proto::FileKind;
use rustix::io::{self, Errno};

use super::dirs::Dirs;
use crate::files::lease::{self, Lease};
use crate::files::root::Meta;

/// Stands for "someone else has changed it".
pub(super) const CHANGED: Errno = Errno::STALE;

/// A number that differs once an entry has been written to, or given another mode or owner. A rename moves the
/// change time, and an overlay's copy-up may change the inode number, so neither is in it.
pub(super) fn stamp(meta: Meta) -> u64 {
    let (size, time) = if meta.is_dir() { (0, 0) } else { (meta.size, meta.modified_ns) };
    digest(&[meta.kind as u64, size, time as u64, meta.mode.into(), meta.uid.into(), meta.gid.into()])
}

/// The sum of the stamps of an entry and all that it holds.
pub(super) fn stamp_all(path: &Path, dirs: &mut Dirs) -> io::Result<u64> {
    let mut sum = 0u64;
    dirs.visit(path, |meta| sum = sum.wrapping_add(stamp(meta)))?;
    Ok(sum)
}

pub(super) fn digest(facts: &[u64]) -> u64 {
    let mut hasher = blake3::Hasher::new();
    facts.iter().for_each(|fact| _ = hasher.update(&fact.to_le_bytes()));
    let hash = hasher.finalize();
    u64::from_le_bytes(std::array::from_fn(|i| hash.as_bytes()[i]))
}

/// An entry that is about to be displaced. Whoever opens it for writing meanwhile waits until this is dropped, and
/// so writes to it only when it is back in its place.
pub(super) struct Held {
    pub meta: Meta,
    lease: Lease,
}

impl Held {
    pub fn new(path: &Path, dirs: &mut Dirs) -> io::Result<Self> {
        let is_file = dirs.stat(path)?.kind == FileKind::File;
        let lease = if is_file {
            Lease::take(dirs.open(path, lease::FLAGS), lease::PATIENCE)?
        } else {
            Lease::default()
        };
        Ok(Self { meta: dirs.stat(path)?, lease })
    }

    /// Holds an entry that must have this inode and stamp.
    pub fn planned(path: &Path, inode: u64, seen: u64, dirs: &mut Dirs) -> io::Result<Self> {
        let held = Self::new(path, dirs)?;
        if (held.meta.inode, stamp(held.meta)) == (inode, seen) { Ok(held) } else { Err(CHANGED) }
    }

    /// Whether it is what has arrived at `path`, and nobody has written to it or waits to.
    pub fn is_at(&self, path: &Path, dirs: &mut Dirs) -> bool {
        let inode = self.lease.file.as_ref().and_then(|file| Meta::of(file).ok()).unwrap_or(self.meta).inode;
        !self.lease.is_wanted()
            && dirs.stat(path).is_ok_and(|now| (now.inode, stamp(now)) == (inode, stamp(self.meta)))
    }
}

/// The last look at what has been displaced to `path`. It catches a writer that no lease could hold off.
pub(super) fn confirm(path: &Path, seen: u64, dirs: &mut Dirs) -> io::Result<()> {
    let held = Held::new(path, dirs)?;
    let now = if held.meta.is_dir() { stamp_all(path, dirs)? } else { stamp(held.meta) };
    if now == seen { Ok(()) } else { Err(CHANGED) }
}

//! Disk space held back for the host, so that a command that fills the disk can be followed by one that frees it.
//!
//! It is lent only for the host's own work, and taken back before a command can write. It is many small files, since
//! a disk can also run out of inodes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rustix::fs::{FallocateFlags, fallocate, statvfs};

const PIECES: u64 = 64;
const PIECE_BYTES: u64 = 32 << 10;
/// The pieces that only [`Need::Relief`] gets.
const LAST_PIECES: u64 = 16;
/// A disk with less than this free is too full to keep what an abort turns down.
const AMPLE_BYTES: u64 = 64 << 20;

/// What room is wanted for.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    Work,
    /// Stopping, aborting or destroying, which must be possible after work has used up its share.
    Relief,
}

pub(crate) struct Reserve {
    dir: PathBuf,
    loans: AtomicUsize,
    /// Some pieces may be missing.
    depleted: AtomicBool,
}

/// Room on the disk. What is left of it is taken back when this is dropped.
pub(crate) struct Loan(Arc<Reserve>);

impl Reserve {
    pub(super) fn new(state: &Path) -> Arc<Self> {
        Arc::new(Self { dir: state.join("reserve"), loans: 0.into(), depleted: true.into() })
    }

    pub(super) fn lend(self: &Arc<Self>, need: Need) -> Loan {
        self.loans.fetch_add(1, Relaxed);
        self.depleted.store(true, Relaxed);
        let kept = match need {
            Need::Work => LAST_PIECES,
            Need::Relief => 0,
        };
        (kept..PIECES).rev().for_each(|piece| _ = fs::remove_file(self.piece(piece)));
        Loan(self.clone())
    }

    /// Room for work that writes in the state directory, if its disk is nearly full.
    pub fn lend_if_full(self: &Arc<Self>) -> Option<Loan> {
        (!self.has_room(PIECES - LAST_PIECES)).then(|| self.lend(Need::Work))
    }

    /// Whether space matters more than the chance to undo.
    pub fn is_scarce(&self) -> bool {
        !self.has_room(AMPLE_BYTES / PIECE_BYTES)
    }

    /// Takes back as many of the missing pieces as there is room for.
    pub fn refill(&self) {
        if !self.depleted.load(Relaxed) || self.loans.load(Relaxed) > 0 {
            return;
        }
        let is_whole = self.piece(PIECES - 1).exists()
            || (self.has_room(1) && self.make_dir() && (0..PIECES).all(|piece| self.take(piece)));
        self.depleted.store(!is_whole, Relaxed);
    }

    fn make_dir(&self) -> bool {
        // In format 1 of the state directory the reserve is one file.
        let _ = fs::remove_file(&self.dir);
        fs::create_dir_all(&self.dir).is_ok()
    }

    fn take(&self, piece: u64) -> bool {
        let path = self.piece(piece);
        let Ok(file) = File::options().create(true).append(true).open(&path) else { return false };
        fallocate(&file, FallocateFlags::empty(), 0, PIECE_BYTES)
            .inspect_err(|_| _ = fs::remove_file(path))
            .is_ok()
    }

    fn has_room(&self, pieces: u64) -> bool {
        statvfs(self.dir.with_file_name("")).is_ok_and(|disk| {
            // A filesystem that makes inodes as it needs them reports none.
            disk.f_bavail.saturating_mul(disk.f_frsize) >= pieces * PIECE_BYTES
                && (disk.f_files == 0 || disk.f_favail >= pieces)
        })
    }

    fn piece(&self, piece: u64) -> PathBuf {
        self.dir.join(piece.to_string())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.loans.fetch_sub(1, Relaxed);
        self.0.refill();
    }
}

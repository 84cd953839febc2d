//! A host's word that it lives and means to keep its state directory.
//!
//! The directory's lock cannot say that: a child that a killed host was starting has the lock until its exec. A
//! record lock is never inherited, so it ends with the host.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

/// Those of this process, whose record locks do not exclude each other. Closing any copy of a file would end its lock.
static HELD: Mutex<Vec<(PathBuf, File)>> = Mutex::new(Vec::new());

/// Withdrawn when dropped.
pub(crate) struct Presence(PathBuf);

impl Presence {
    /// `None` if another host is present.
    pub fn announce(path: &Path) -> io::Result<Option<Self>> {
        let mut held = crate::lock(&HELD);
        if held.iter().any(|(other, _)| other == path) {
            return Ok(None);
        }
        let file = crate::state::lock_file(path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => return Ok(None),
            locked => locked?,
        }
        held.push((path.into(), file));
        Ok(Some(Self(path.into())))
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        crate::lock(&HELD).retain(|(path, _)| *path != self.0);
    }
}

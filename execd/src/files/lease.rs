//! Keeping writers from a file for a moment.
//!
//! No `stat` shows a descriptor that is open for writing, and what goes through it after the file is replaced is
//! lost. The kernel grants a read lease only while there is none, and makes a new one wait until the lease ends.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, fstatfs};
use rustix::io::{self, Errno};

use crate::sys::{LeaseKind, set_lease};

/// How long a writer has to finish.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
/// How to open a file for [`Lease::take`].
pub(super) const FLAGS: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY);
/// NFS and SMB refuse a lease unless their server has given them one, so their refusal shows no writer.
const REMOTE: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// It holds nobody off a file that is another user's, cannot be read, or is on a file system without leases.
#[derive(Default)]
pub(super) struct Lease {
    pub file: Option<File>,
    held: bool,
}

impl Lease {
    /// ETXTBSY if the file is still open for writing after `patience`.
    pub fn take(opened: io::Result<OwnedFd>, patience: Duration) -> io::Result<Self> {
        let file = match opened {
            Ok(file) => File::from(file),
            Err(shortage @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return Err(shortage),
            // A file server holds a lease for its own writer.
            Err(Errno::AGAIN) => return Err(Errno::TXTBSY),
            Err(_) => return Ok(Self::default()),
        };
        let held = wait_for(&file, LeaseKind::Read, patience)?;
        Ok(Self { file: Some(file), held })
    }

    /// Whether someone waits to write.
    pub fn is_wanted(&self) -> bool {
        let renewed = self.file.as_ref().filter(|_| self.held).map(|file| set_lease(file, LeaseKind::Read));
        renewed == Some(Err(Errno::AGAIN))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started shares the descriptor.
        self.file.iter().filter(|_| self.held).for_each(|file| _ = set_lease(file, LeaseKind::None));
    }
}

pub(super) fn is_being_written(opened: io::Result<OwnedFd>) -> bool {
    Lease::take(opened, Duration::ZERO).err() == Some(Errno::TXTBSY)
}

/// Takes a lease, and says whether the file can have one.
pub(super) fn wait_for(file: &File, kind: LeaseKind, patience: Duration) -> io::Result<bool> {
    let start = Instant::now();
    loop {
        match set_lease(file, kind) {
            Err(Errno::AGAIN) if !REMOTE.contains(&(fstatfs(file)?.f_type as u32)) => {}
            set => return Ok(set.is_ok()),
        }
        if start.elapsed() >= patience {
            return Err(Errno::TXTBSY);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

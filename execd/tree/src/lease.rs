//! File leases (`F_SETLEASE`), which keep writers out of a file while it is replaced.
//!
//! `stat` does not show that a file is open for writing, and writes through such a descriptor are lost once the file is
//! replaced. The kernel grants a read lease only if there is no such descriptor, and blocks new ones until the lease
//! ends.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::fs::fstatfs;
use rustix::io::{self, Errno};

use crate::sys::{LeaseKind, set_lease};

/// How long a writer has to finish.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(1);
/// The `statfs` magic numbers of NFS and SMB. They refuse a lease unless their server has delegated one, so there a
/// refusal does not imply a writer.
const REMOTE: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// A read lease. It has no effect on a file that is another user's, is unreadable, or is on a file system without
/// leases.
#[derive(Default)]
pub(crate) struct Lease {
    pub file: Option<File>,
    held: bool,
}

impl Lease {
    /// ETXTBSY if the file is still open for writing after `timeout`.
    pub fn take(opened: io::Result<OwnedFd>, timeout: Duration) -> io::Result<Self> {
        let file = match opened {
            Ok(file) => File::from(file),
            Err(shortage @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return Err(shortage),
            // Another process, such as a file server, holds a write lease.
            Err(Errno::AGAIN) => return Err(Errno::TXTBSY),
            Err(_) => return Ok(Self::default()),
        };
        let held = wait_for(&file, LeaseKind::Read, timeout)?;
        Ok(Self { file: Some(file), held })
    }

    /// Whether a writer is blocked on this lease. Renewing it then fails with EAGAIN.
    pub fn is_wanted(&self) -> bool {
        let renewed = self.file.as_ref().filter(|_| self.held).map(|file| set_lease(file, LeaseKind::Read));
        renewed == Some(Err(Errno::AGAIN))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // Closing does not end the lease while a child that is being spawned shares the descriptor.
        self.file.iter().filter(|_| self.held).for_each(|file| _ = set_lease(file, LeaseKind::None));
    }
}

pub(crate) fn is_being_written(opened: io::Result<OwnedFd>) -> bool {
    Lease::take(opened, Duration::ZERO).err() == Some(Errno::TXTBSY)
}

/// Takes a lease, retrying while the file is in use. Returns false if the file cannot have one.
pub(crate) fn wait_for(file: &File, kind: LeaseKind, timeout: Duration) -> io::Result<bool> {
    let start = Instant::now();
    loop {
        match set_lease(file, kind) {
            Err(Errno::AGAIN) if !REMOTE.contains(&(fstatfs(file)?.f_type as u32)) => {}
            set => return Ok(set.is_ok()),
        }
        if start.elapsed() >= timeout {
            return Err(Errno::TXTBSY);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

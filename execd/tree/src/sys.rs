//! Leases and write-back, which neither rustix nor nix wraps. This is the crate's only `unsafe` code.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::{self, Errno};

/// `libc` lacks it. The number is the same on every architecture but PA-RISC.
const F_SETSIG: libc::c_int = 10;

/// What a lease keeps other processes from doing.
#[derive(Clone, Copy)]
pub enum LeaseKind {
    /// Opening the file for writing.
    Read = libc::F_RDLCK as isize,
    /// Opening it at all.
    Write = libc::F_WRLCK as isize,
    None = libc::F_UNLCK as isize,
}

/// Takes, renews or ends a lease. EAGAIN if the file is open in a way that the lease would keep out.
pub fn set_lease(file: impl AsFd, kind: LeaseKind) -> io::Result<()> {
    // Breaking a lease signals its holder. The default, SIGIO, would end the process, whereas SIGURG is ignored.
    for (command, value) in [(F_SETSIG, libc::SIGURG), (libc::F_SETLEASE, kind as libc::c_int)] {
        // SAFETY: neither command touches memory.
        if unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, value) } < 0 {
            return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
        }
    }
    Ok(())
}

/// Starts to write a file's data to disk, and does not wait for it.
pub fn start_writeback(file: impl AsFd) {
    // SAFETY: it touches no memory.
    unsafe { libc::sync_file_range(file.as_fd().as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

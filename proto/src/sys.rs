//! This crate's only `unsafe` code.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub type Watched = AsyncFd<Arc<OwnedFd>>;

/// Has the runtime watch a descriptor.
pub fn watch(fd: Arc<OwnedFd>, interest: Interest) -> io::Result<Watched> {
    // SAFETY: the descriptor stays open while it is shared, and nothing in this crate replaces one.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// The calling thread's scheduling policy. A raw call, since musl's wrapper always fails.
pub fn scheduler() -> Option<u32> {
    // SAFETY: the call touches no memory.
    unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0) }.try_into().ok()
}

/// The calling thread's I/O priority.
pub fn io_priority() -> Option<u32> {
    const IOPRIO_WHO_PROCESS: libc::c_int = 1;
    // SAFETY: the call touches no memory.
    unsafe { libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0) }.try_into().ok()
}

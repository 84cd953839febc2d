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

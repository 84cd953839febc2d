//! A non-blocking inotify instance that watches directories by descriptor.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::{Errno, Result};

/// About how many events one [`Inotify::read`] takes, so that a steady stream cannot keep it from returning.
const MAX_EVENTS: usize = 1 << 15;

pub(crate) struct Inotify(pub OwnedFd);

impl Inotify {
    pub fn new() -> Result<Self> {
        inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map(Self)
    }

    /// inotify takes only a path. The one in /proc leads to the open directory, even if that has been renamed.
    pub fn watch(&self, dir: &OwnedFd, events: WatchFlags) -> Result<i32> {
        inotify::add_watch(&self.0, format!("/proc/self/fd/{}", dir.as_raw_fd()), events)
    }

    /// Passes each queued event's watch, flags and name to `take`. Returns whether the queue is now empty.
    pub fn read(&self, mut take: impl FnMut(i32, ReadFlags, Option<&[u8]>) -> Result<()>) -> Result<bool> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let (mut reader, mut count) = (inotify::Reader::new(&self.0, &mut buffer), 0);
        while count < MAX_EVENTS || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Err(Errno::AGAIN) => return Ok(true),
                event => event?,
            };
            take(event.wd(), event.events(), event.file_name().map(|name| name.to_bytes()))?;
            count += 1;
        }
        Ok(false)
    }
}

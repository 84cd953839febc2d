//! Making an entry under the caller's umask.
//!
//! A chmod afterwards would not do: it overrides a default ACL, and clears a directory's inherited set-group-id bit.

use std::sync::{Mutex, OnceLock};

use rustix::fs::Mode;
use rustix::process::umask;

use crate::parallel::lock;

/// The process's own umask, once [`take_over`] has been called. All threads share the umask, so a library must not
/// change it without that permission.
static OWN: OnceLock<Mode> = OnceLock::new();
static CHANGED: Mutex<()> = Mutex::new(());

/// Lets transactions change the process's umask for the length of one system call. No other thread may exist yet.
pub fn take_over() {
    umask(*OWN.get_or_init(|| umask(Mode::empty())));
}

/// The process's own umask, after [`take_over`]. A child process must set it, since it may start while a caller's is in
/// force.
pub fn own() -> Option<Mode> {
    OWN.get().copied()
}

/// Calls `make`, one system call that creates an entry of `mode`, under the umask `mask`. Without [`take_over`], the
/// process's own umask applies as well.
pub(crate) fn under<T>(mask: Option<u32>, mode: u32, make: impl FnOnce(Mode) -> T) -> T {
    let (mask, mode) = (mask.map(Mode::from_raw_mode), Mode::from_raw_mode(mode));
    let Some(own) = own() else { return make(mode - mask.unwrap_or(Mode::empty())) };
    let _alone = lock(&CHANGED);
    umask(mask.unwrap_or(own));
    let made = make(mode);
    umask(own);
    made
}

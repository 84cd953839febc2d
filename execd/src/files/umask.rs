//! Making an entry under the caller's umask.
//!
//! A chmod afterwards would not do: it overrides a default ACL, and clears a directory's inherited set-group-id bit.

use std::sync::{Mutex, OnceLock};

use rustix::fs::Mode;
use rustix::process::umask;

/// The process's umask, if the process is execd. All threads share it, so as a library execd leaves it alone.
static OWN: OnceLock<Mode> = OnceLock::new();
static CHANGED: Mutex<()> = Mutex::new(());

/// No other thread may exist yet.
pub(crate) fn take_over() {
    umask(*OWN.get_or_init(|| umask(Mode::empty())));
}

/// What a command must set if its caller names no umask, since it may start while another's is in force.
pub(crate) fn own() -> Option<Mode> {
    OWN.get().copied()
}

/// Has `make`, which is one system call, make an entry of `mode` under `mask`. In a library, the program's own umask
/// applies as well.
pub(super) fn under<T>(mask: Option<u32>, mode: u32, make: impl FnOnce(Mode) -> T) -> T {
    let (mask, mode) = (mask.map(Mode::from_raw_mode), Mode::from_raw_mode(mode));
    let Some(own) = own() else { return make(mode - mask.unwrap_or(Mode::empty())) };
    let _alone = crate::lock(&CHANGED);
    umask(mask.unwrap_or(own));
    let made = make(mode);
    umask(own);
    made
}

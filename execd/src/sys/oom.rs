//! Making commands the first victims of the kernel's OOM killer, ahead of execd and of the owner's own programs.
//!
//! A process that is not dumpable cannot open its own `oom_score_adj`, and a child is not dumpable until its exec.
//! After the exec it is too late, since it may have forked. So execd opens its own file early, and raises its own score
//! for the instant in which a child inherits it.

use std::fs::File;
use std::io::Read;
use std::sync::OnceLock;

const FIRST_VICTIM: &[u8] = b"1000";

/// This process's `oom_score_adj`, and what it held at first.
static SCORE: OnceLock<(File, Vec<u8>)> = OnceLock::new();

/// Has the kernel kill this process's commands first when memory runs out. Call it in the process that will serve,
/// while it is still dumpable or root's.
pub fn offer_commands_to_oom_killer() {
    let mut usual = Vec::new();
    if let Ok(mut file) = File::options().read(true).write(true).open("/proc/self/oom_score_adj")
        && file.read_to_end(&mut usual).is_ok()
    {
        let _ = SCORE.set((file, usual));
    }
}

pub(super) fn raise() {
    SCORE.get().map(|(file, _)| rustix::io::write(file, FIRST_VICTIM));
}

/// Gives execd its own score back, also when called in a child. It does not allocate.
pub(super) fn restore() {
    SCORE.get().map(|(file, usual)| rustix::io::write(file, usual));
}

//! The changes to git's config that the cell has refused. A hook installer may throw git's message away, and exit with 0.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use execd_tree::parallel::lock;
use rustix::process::Pid;

use crate::process::TAG_LIMIT;
use crate::sys;

/// The oldest make room.
const MAX_KEPT: usize = 64;

/// Each with its command's tag, which no other command of this process has.
static REFUSED: Mutex<VecDeque<(u64, PathBuf)>> = Mutex::new(VecDeque::new());

/// Notes that a command's `thread`, which is still waiting for the answer, may not change `config`.
pub fn git_refused(thread: u32, config: &Path) {
    let pid = i32::try_from(thread).ok().and_then(Pid::from_raw);
    let Some(tag) = pid.and_then(|pid| sys::limit_of(pid, *TAG_LIMIT).ok()?.current) else { return };
    let mut refused = lock(&REFUSED);
    if refused.iter().all(|(earlier, _)| *earlier != tag) {
        refused.truncate(MAX_KEPT - 1);
        refused.push_front((tag, config.into()));
    }
}

/// The first config that the command with this tag was refused.
pub(super) fn take(tag: u64) -> Option<PathBuf> {
    let mut refused = lock(&REFUSED);
    let at = refused.iter().position(|(of, _)| *of == tag)?;
    refused.remove(at).map(|(_, config)| config)
}

//! The notes in `hello` about features that the kernel lacks. Each feature is probed by trying it.

use execd_tree::Root;
use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

pub(crate) fn notes(root: &Root) -> Vec<String> {
    let opened = fs::openat2(root, ".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::BENEATH);
    let mut notes = Vec::new();
    if matches!(opened, Err(Errno::NOSYS)) {
        notes.push("This kernel lacks openat2, so paths are resolved by a descriptor walk.");
    }
    if matches!(fs::statat(root, ".", AtFlags::NO_AUTOMOUNT), Err(Errno::INVAL)) {
        notes.push(
            "This kernel refuses AT_NO_AUTOMOUNT, so GNU `ls` and `stat` fail on any path; use `find`.",
        );
    }
    notes.into_iter().map(String::from).collect()
}

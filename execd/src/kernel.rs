//! What the kernel can do, and the notes in `hello` about what it lacks. A feature is probed by trying it, where it can be.

use execd_tree::Root;
use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// Whether a watch on an overlay's upper directory reports the writes through the overlay, as since Linux 6.5. Trying it
/// would change the branch.
pub(crate) fn reports_upper_writes() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(['.', '-']).map(|it| it.parse().unwrap_or(0u32));
    (numbers.next(), numbers.next()) >= (Some(6), Some(5))
}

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

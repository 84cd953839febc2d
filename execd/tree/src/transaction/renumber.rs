//! Recovery on a file system whose inode numbers change, as they do each time gVisor starts.
//!
//! Steps are made in order and temporary names are random, so the names that exist show how far a commit got. From
//! that, each step is given its entry's current inode number, and the usual recovery follows.

use rustix::fs::fstatfs;

use super::dirs::Dirs;
use super::put::Put;
use super::step::Step;
use crate::path::as_path;
use crate::root::Root;

/// The `statfs` type that gVisor reports for the host's files.
const V9FS_MAGIC: u32 = 0x0102_1997;
/// Matches no entry.
const GONE: u64 = u64::MAX;

/// Whether the inode numbers under `root` may change on a restart.
pub(super) fn is_needed(root: &Root) -> bool {
    fstatfs(root).is_ok_and(|found| found.f_type == V9FS_MAGIC as rustix::fs::FsWord)
}

pub(super) fn by_names(steps: &mut [Step], dirs: &mut Dirs) {
    let mut at = |path: &[u8]| (!path.is_empty()).then(|| dirs.stat(as_path(path)).ok())?.map(|it| it.inode);
    let puts: Vec<Put> = steps.iter().filter_map(Step::as_put).cloned().collect();
    // Undoing a replacement removes both of its temporary names, so a made one must still have its backup.
    let is_spent = |put: &Put, at: &mut dyn FnMut(&[u8]) -> Option<u64>| {
        at(&put.from).is_none() && (put.backup.is_empty() || at(&put.backup).is_some())
    };
    // A moved entry also lacks its temporary name before it is moved aside. All of those steps precede the first put,
    // so check its origin too.
    let putting = puts.iter().any(|put| is_spent(put, &mut at) && at(&put.origin).is_none());

    let (mut moved, mut all_put) = (std::collections::HashMap::new(), true);
    for step in steps.iter_mut() {
        let Step::Put(put) = step else { continue };
        let made = putting && is_spent(put, &mut at);
        all_put &= made;
        // When entries swap paths, the same names exist before the first step as after the last.
        let mut may_be_swapped = || {
            !putting
                && at(&put.to).is_some()
                && puts.iter().any(|it| it.to == put.origin && !it.origin.is_empty())
        };
        let entry = match () {
            _ if made => at(&put.to),
            _ if !put.origin.is_empty() && may_be_swapped() => at(&put.from),
            _ => at(&put.from).or_else(|| at(&put.origin)),
        };
        put.inode = entry.unwrap_or(GONE);
        put.replaces = put.replaces.map(|_| at(if made { &put.backup } else { &put.to }).unwrap_or(GONE));
        moved.insert(put.from.clone(), put.inode);
    }
    for step in steps {
        match step {
            Step::Put(_) => {}
            Step::MoveAside(take) => {
                take.inode = at(&take.aside).or(moved.get(&take.aside).copied()).unwrap_or(GONE)
            }
            Step::Rmdir(rmdir) => rmdir.inode = at(&rmdir.path).filter(|_| !putting).unwrap_or(GONE),
            Step::Chmod(set) | Step::Touch(set) => {
                set.inode = at(&set.path).filter(|_| all_put).unwrap_or(GONE)
            }
        }
    }
}

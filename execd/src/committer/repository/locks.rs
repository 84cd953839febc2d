//! Git's own lock files, which keep a git command from changing a ref or an index during a commit.
//!
//! Git takes the lock on `X` by creating `X.lock` with `O_EXCL`. Here that name is a symlink to a random token, which
//! is made in one step. The token and the paths are recorded first, so a lock that a crash left is known for ours.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write as _;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_proto::{Code, Result};
use execd_tree::Root;
use execd_tree::errors::{if_exists, os_error, path_error};
use execd_tree::path::{as_path, show, split};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::Write;
use super::layout::{Part, place};
use super::sides::MAX_BYTES;
use crate::git::in_git_directory;
use crate::git_config::is_config;

/// How long to wait for another's lock. Git itself waits as long for that of `packed-refs`.
pub(in crate::committer) const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(10);
/// In the committer's state: the token, then each lock's path, separated by NULs.
const RECORD: &str = "git-locks";

/// Released on drop.
pub(in crate::committer) struct Locks {
    target: Arc<Root>,
    token: String,
    paths: BTreeSet<PathBuf>,
    state_dir: Option<OwnedFd>,
}

/// Locks the files that `writes` change. A lock that another holds for long gives `busy`.
pub(in crate::committer) fn lock(target: &Arc<Root>, state_dir: &Root, writes: &[Write]) -> Result<Locks> {
    let written: BTreeSet<_> = writes.iter().map(|(path, _)| path.as_path()).collect();
    // A lock would keep its directory from being removed. Git cannot take it either while that goes.
    let is_free = |path: &PathBuf| !path.ancestors().skip(1).any(|it| written.contains(it));
    let paths = writes.iter().flat_map(guarded_by).filter(is_free).map(|it| it.with_added_extension("lock"));
    let token = format!("execd-{:032x}", rand::random::<u128>());
    let mut locks = Locks { target: target.clone(), token, paths: paths.collect(), state_dir: None };
    if locks.paths.is_empty() {
        return Ok(locks);
    }
    locks.record(state_dir).map_err(|error| os_error("write", RECORD.as_ref(), error))?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    for path in &locks.paths {
        // If the directory is missing, the transaction makes it, and fails if git has made it first.
        let Some(dir) = parent(target, path).map_err(|errno| os_error("make", path, errno))? else {
            continue;
        };
        while let Err(errno) = fs::symlinkat(&locks.token, &dir, split(path).1) {
            if errno != Errno::EXIST {
                return Err(os_error("make", path, errno));
            }
            if Instant::now() >= deadline {
                let next =
                    "Let that git command finish, or remove the file if none is running. Then try again.";
                return Err(path_error(
                    Code::Busy,
                    path,
                    format_args!("git holds the lock {}", show(path)),
                    next,
                ));
            }
            std::thread::sleep(POLL);
        }
    }
    Ok(locks)
}

/// Removes the locks in `target` that an earlier committer of this branch left.
pub(in crate::committer) fn release_stale_locks(target: &Root, state_dir: &Root) {
    let record = state_dir.read(RECORD.as_ref(), MAX_BYTES).unwrap_or_default();
    let mut fields = record.split(|byte| *byte == 0);
    let token = fields.next().unwrap_or_default();
    fields.for_each(|path| release(target, as_path(path), token));
}

/// The files whose locks git takes to make a write.
fn guarded_by((path, bytes): &Write) -> Vec<PathBuf> {
    let Some(place) = place(path) else {
        return Vec::from_iter((is_config(path) && in_git_directory(path)).then(|| path.clone()));
    };
    match place.part {
        // Otherwise `git pack-refs` could pack a ref as it is deleted.
        Some(Part::Ref) if bytes.is_none() => vec![path.clone(), place.common.join("packed-refs")],
        Some(Part::Ref | Part::PackedRefs | Part::Index | Part::Shallow) => vec![path.clone()],
        Some(Part::Reflog) => {
            let name =
                place.name.strip_prefix("logs").ok().filter(|it| *it == "HEAD" || it.iter().count() > 1);
            name.map(|it| place.dir.join(it)).into_iter().collect()
        }
        Some(Part::Reftable) => vec![place.dir.join("reftable/tables.list")],
        Some(Part::Note | Part::Operation) | None => Vec::new(),
    }
}

fn parent(target: &Root, path: &Path) -> rustix::io::Result<Option<OwnedFd>> {
    if_exists(target.open_resolved(split(path).0, OFlags::PATH | OFlags::DIRECTORY))
}

fn release(target: &Root, path: &Path, token: &[u8]) {
    if let (Ok(Some(dir)), true) = (parent(target, path), target.read_link(path).is_ok_and(|it| it == token))
    {
        let _ = fs::unlinkat(dir, split(path).1, AtFlags::empty());
    }
}

impl Locks {
    fn record(&mut self, state_dir: &Root) -> std::io::Result<()> {
        let paths = self.paths.iter().map(|it| it.as_os_str().as_encoded_bytes());
        let text = [self.token.as_bytes()].into_iter().chain(paths).collect::<Vec<_>>().join(&0);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut file = File::from(fs::openat(state_dir, RECORD, flags, Mode::from_raw_mode(0o600))?);
        self.state_dir = Some(state_dir.as_fd().try_clone_to_owned()?);
        file.write_all(&text).and_then(|()| file.sync_data())
    }
}

impl Drop for Locks {
    fn drop(&mut self) {
        self.paths.iter().for_each(|path| release(&self.target, path, self.token.as_bytes()));
        if let Some(state_dir) = &self.state_dir {
            let _ = fs::unlinkat(state_dir, RECORD, AtFlags::empty());
        }
    }
}

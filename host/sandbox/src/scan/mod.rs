//! Reading the owner's git config, repository and toolchains for a cell.
//!
//! Commands and other users can write those files, so the launcher never parses them. [`start`] forks a child that
//! gives up its privilege for good, does the work, and prints a typed answer for [`Pending::wait`].

pub mod credentials;
pub mod file_tree;
pub mod git;
mod stat_cache;
pub mod toolchains;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufWriter, PipeReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_policy::plan::STAND_IN;
use execd_policy::{HostPath, Resolved, ResolvedPolicy};
use execd_proto::Result;
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions, waitpid};
use rustix::thread::CapabilitySet;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::stat_cache::Aspect;
pub use self::stat_cache::StatCache;
use crate::error::Step;
use crate::placeholders::Exclusion;
use crate::sys::Alone;
use crate::user::{self, User};

/// The largest file that is read.
const MAX_FILE: usize = 1 << 20;
/// The largest answer. JSON takes up to four bytes for each byte of a file.
const MAX_ANSWER: u64 = 128 << 20;
const STEP: &str = "read the owner's settings";

/// What the host keeps of a scan.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scanned {
    /// The files that decide which of git's files are protected.
    pub repository: StatCache,
    /// The files that matter only to commands.
    pub tools: StatCache,
    /// The pins whose placeholders are to be removed in the end. A new cell does not have those yet.
    pub placeholders: Vec<git::Pin>,
    /// For those of them that are files in a work tree.
    pub exclusions: Vec<Exclusion>,
    /// Where a cell without mounts has git's settings.
    pub git_settings: Option<HostPath>,
    /// The toolchains that the cell has, each as a short name for its path and one for its source.
    pub toolchains: BTreeMap<String, String>,
    /// What it lacks of the owner's tools.
    pub unshown: Vec<toolchains::Unshown>,
    /// The files of CAs that the owner's settings name.
    pub ca_files: Vec<String>,
}

/// A `T` that is on its way.
pub enum Pending<T> {
    /// This child is working it out.
    Child(Pid, PipeReader),
    /// An earlier one has.
    Known(T),
}

/// Starts `work` in a child that can read what `owner` can. Call it before entering any namespace.
pub fn start<T: Serialize>(alone: &Alone, owner: &User, work: impl FnOnce() -> T) -> Result<Pending<T>> {
    start_after(alone, owner, || Ok(()), work)
}

/// The same, but the child first does `prepare`, with the launcher's privilege.
pub fn start_after<T: Serialize>(
    alone: &Alone,
    owner: &User,
    prepare: impl FnOnce() -> Result<()>,
    work: impl FnOnce() -> T,
) -> Result<Pending<T>> {
    let (answer, far) = io::pipe().step("make a pipe")?;
    let child = alone.fork_bare(far.into(), || {
        let answer = prepare().and_then(|()| give_up_privilege(owner).step(STEP)).map(|()| work());
        let mut out = BufWriter::new(io::stdout());
        let _ = serde_json::to_writer(&mut out, &answer);
        let _ = io::Write::flush(&mut out);
    });
    Ok(Pending::Child(child.step(STEP)?, answer))
}

fn give_up_privilege(owner: &User) -> io::Result<()> {
    let mut kept = CapabilitySet::empty();
    if user::privileged() && owner.is_root() {
        // Root's workspace may be any user's, so the child still reads all. But uid 0 could write root's files.
        kept = rustix::thread::capabilities(None)?.permitted & CapabilitySet::DAC_READ_SEARCH;
        rustix::thread::set_keep_capabilities(true)?;
        // A container may lack the capability, or the id. There it stays uid 0, as its commands do.
        if !kept.is_empty() {
            let _ = User { uid: STAND_IN, gid: STAND_IN, groups: Vec::new() }.become_for_good();
        }
    } else if user::privileged() {
        owner.become_for_good()?;
    }
    user::keep_only(kept)?;
    if !kept.is_empty() {
        // For a git whose libraries are in root's home.
        let _ = rustix::thread::configure_capability_in_ambient_set(kept, true);
    }
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

impl<T: DeserializeOwned> Pending<T> {
    pub fn wait(self) -> Result<T> {
        let (child, pipe) = match self {
            Self::Child(child, pipe) => (child, pipe),
            Self::Known(answer) => return Ok(answer),
        };
        let mut answer = Vec::new();
        pipe.take(MAX_ANSWER).read_to_end(&mut answer).step(STEP)?;
        waitpid(Some(child), WaitOptions::empty()).step(STEP)?;
        serde_json::from_slice(&answer).step(STEP)?
    }
}

/// Reads files without following a symlink that a command could have made, and records each in `stats`.
pub struct Reader<'a> {
    pub policy: &'a ResolvedPolicy,
    /// The trees that commands can write.
    writable: Vec<HostPath>,
    pub stats: StatCache,
}

impl<'a> Reader<'a> {
    /// `writable` is what commands can write besides the policy's paths.
    pub fn new(policy: &'a ResolvedPolicy, writable: impl IntoIterator<Item = HostPath>) -> Self {
        let writable = policy.writable_trees().cloned().chain(writable).collect();
        Self { policy, writable, stats: StatCache::default() }
    }

    pub fn is_writable(&self, real: &Path) -> bool {
        self.writable.iter().any(|tree| real.starts_with(tree))
    }

    /// Whether commands see this at its own path.
    pub fn is_shown(&self, real: &Path) -> bool {
        let mut readable =
            self.policy.system().iter().map(Path::new).chain(self.policy.readable.iter().map(|it| &**it));
        self.is_writable(real) || readable.any(|tree| real.starts_with(tree))
    }

    /// Where a path leads, unless by a symlink that a command could have aimed at any file of the owner's.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let resolved = Resolved::of(path).ok()?;
        resolved.link_within(self.writable.iter()).is_none().then_some(resolved.real)
    }

    /// The same, and records it.
    pub fn watch(&mut self, path: &Path) -> Option<PathBuf> {
        self.stats.add(path, Aspect::Content);
        self.resolve(path)
    }

    /// Where a file of CAs is, unless a command could add its own there.
    pub fn ca_file(&self, path: &Path) -> Option<String> {
        self.resolve(path).filter(|real| !self.is_writable(real))?.into_os_string().into_string().ok()
    }

    pub fn read(&mut self, path: &Path) -> Option<Vec<u8>> {
        read_small(&self.watch(path)?)
    }
}

/// Reads a regular file of at most [`MAX_FILE`] bytes, by a path without symlinks.
fn read_small(path: &Path) -> Option<Vec<u8>> {
    crate::path::read_at(rustix::fs::CWD, path, MAX_FILE)
}

/// One word for the shell.
fn quote(word: &OsStr) -> Vec<u8> {
    let parts: Vec<_> = word.as_bytes().split(|byte| *byte == b'\'').collect();
    [b"'", &*parts.join(&br"'\''"[..]), b"'"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roots_scan_reads_roots_files_and_can_neither_write_them_nor_become_root_again() {
        let (file, owner) = (tempfile::NamedTempFile::new().unwrap(), User::current().unwrap());
        let held = rustix::thread::capabilities(None).unwrap().permitted;
        let switches = owner.is_root() && held.contains(CapabilitySet::DAC_READ_SEARCH);
        // Credentials belong to the thread.
        let scan = std::thread::spawn(move || {
            give_up_privilege(&owner).unwrap();
            assert!(read_small(file.path()).is_some());
            assert_eq!(std::fs::write(&file, "x").is_err(), switches);
            assert!(!switches || rustix::thread::set_thread_uid(rustix::process::Uid::ROOT).is_err());
            file
        });
        scan.join().unwrap();
    }
}

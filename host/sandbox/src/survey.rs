//! Reading the owner's files for a cell, in a process that has only the owner's rights.

use std::fs::File;
use std::io::{self, BufWriter, PipeReader, Read, Write};
use std::path::{Path, PathBuf};

use execd_policy::{HostPath, Resolved, ResolvedPolicy, SYSTEM};
use execd_proto::Result;
use rustix::fs::{CWD, OFlags};
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions, waitpid};
use rustix::thread::{CapabilitySet, CapabilitySets};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Step, mount};
use crate::stamps::{Aspect, Stamps};
use crate::sys::{self, Alone};
use crate::user::{self, User};

/// The largest file that is read.
pub const MAX_FILE: usize = 1 << 20;

/// Work that a child is doing as the owner.
pub struct Pending<T> {
    child: Pid,
    answer: PipeReader,
    decode: fn(&[u8]) -> serde_json::Result<T>,
}

/// Starts `work` in a child that has become `owner` for good. Call it before entering any namespace.
pub fn start<T: Serialize + DeserializeOwned>(
    alone: &Alone,
    owner: &User,
    work: impl FnOnce() -> T,
) -> Result<Pending<T>> {
    let (answer, far) = io::pipe().step("make a pipe")?;
    let Some(child) = alone.fork(libc::SIGCHLD).step("read the owner's settings")? else {
        drop(answer);
        let mut far = BufWriter::new(far);
        if become_owner(owner).is_ok() && serde_json::to_writer(&mut far, &work()).is_ok() {
            let _ = far.flush();
        }
        sys::exit_now()
    };
    Ok(Pending { child, answer, decode: |bytes| serde_json::from_slice(bytes) })
}

fn become_owner(owner: &User) -> io::Result<()> {
    let mut kept = CapabilitySet::empty();
    if user::privileged() && owner.is_root() {
        // Root's workspace may be another user's.
        kept = rustix::thread::capabilities(None)?.permitted & CapabilitySet::DAC_READ_SEARCH;
    } else if user::privileged() {
        owner.become_for_good()?;
    }
    let inheritable = CapabilitySet::empty();
    rustix::thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
    rustix::thread::set_no_new_privs(true)?;
    // It still holds the launcher's descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

impl<T> Pending<T> {
    pub fn wait(mut self) -> Result<T> {
        let mut answer = Vec::new();
        self.answer.read_to_end(&mut answer).step("read the owner's settings")?;
        waitpid(Some(self.child), WaitOptions::empty()).step("read the owner's settings")?;
        (self.decode)(&answer).step("read the owner's settings")
    }
}

/// Reads what no command could have pointed elsewhere, and stamps it.
pub struct Reader<'a> {
    pub policy: &'a ResolvedPolicy,
    /// The trees that commands can write.
    changeable: Vec<HostPath>,
    pub stamps: Stamps,
}

impl<'a> Reader<'a> {
    /// `writable` is what commands can write besides the policy's paths.
    pub fn new(policy: &'a ResolvedPolicy, writable: impl IntoIterator<Item = HostPath>) -> Self {
        let changeable = policy.writable_trees().cloned().chain(writable).collect();
        Self { policy, changeable, stamps: Stamps::default() }
    }

    pub fn is_changeable(&self, real: &Path) -> bool {
        self.changeable.iter().any(|tree| real.starts_with(tree))
    }

    /// Whether commands see this at its own path.
    pub fn is_shown(&self, real: &Path) -> bool {
        let mut readable = SYSTEM.iter().map(Path::new).chain(self.policy.readable.iter().map(|it| &**it));
        self.is_changeable(real) || readable.any(|tree| real.starts_with(tree))
    }

    /// Where a path leads, unless by a symlink that a command could have aimed at any file of the owner's.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let resolved = Resolved::of(path).ok()?;
        resolved.link_within(self.changeable.iter()).is_none().then_some(resolved.real)
    }

    /// The same, and stamps it.
    pub fn watch(&mut self, path: &Path) -> Option<PathBuf> {
        self.stamps.add(path, Aspect::Content);
        self.resolve(path)
    }

    pub fn read(&mut self, path: &Path) -> Option<Vec<u8>> {
        read_small(&self.watch(path)?)
    }
}

/// A regular file of at most [`MAX_FILE`] bytes, by a path without symlinks. Anything else could block.
pub fn read_small(path: &Path) -> Option<Vec<u8>> {
    let file = mount::open_at(CWD, path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).ok()?;
    mount::kind(&file).ok().filter(|kind| kind.is_file())?;
    let mut content = Vec::new();
    File::from(file).take(MAX_FILE as u64 + 1).read_to_end(&mut content).ok()?;
    (content.len() <= MAX_FILE).then_some(content)
}

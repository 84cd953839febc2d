//! A thread of execd that helps, by seccomp notification, with the everyday calls that a cell's walls would refuse:
//! [`renames`] of a directory in a branch, git's rename of its config, and chmod with a set-id bit.
//!
//! The thread has the commands' ids, mounts and Landlock domain, and follows no link in /proc that is execd's own. It
//! cannot write git's config either: it asks the host, whose launcher decides.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::Builder;

use execd::{CopyUp, git_config};
use execd_policy::CellPath;
use libc::{AT_FDCWD, c_long};
use rustix::fs::{AtFlags, Mode};
use rustix::io::{Errno, Result};

use super::caller::Caller;
use super::renames::{self, Place, Rename};
use super::seccomp::SYS_FCHMODAT2;
use super::syscalls;
use crate::order::ConfigOutcome;
use crate::sys::notify::{Call, Listener, Verdict};
use crate::{handshake, mount, path};

/// The call behind libc's rename(3), which git uses.
#[cfg(target_arch = "x86_64")]
const RENAME: c_long = libc::SYS_rename;
#[cfg(not(target_arch = "x86_64"))]
const RENAME: c_long = libc::SYS_renameat;

pub struct Helper {
    /// Set if the kernel cannot rename the branch's directories.
    pub copy_up: Option<Arc<CopyUp>>,
    /// Set if git's config is protected. The host answers each path that is sent on it with a [`ConfigOutcome`].
    pub host: Option<Mutex<OwnedFd>>,
    /// Packages expect to make set-id files, and to give files away.
    pub in_image: bool,
}

impl Helper {
    /// Starts it, and restricts the calling thread, and all that this starts, as commands are.
    pub fn start(self) -> io::Result<()> {
        if self.in_image {
            syscalls::pretend_ownership()?;
        }
        let mut calls = syscalls::set_id_changes()?;
        self.host.iter().for_each(|_| calls.add(RENAME));
        self.copy_up.iter().flat_map(|_| renames::CALLS).for_each(|call| calls.add(*call));
        // It is started first, or it would be under the filters itself.
        let (sender, receiver) = mpsc::sync_channel(1);
        Builder::new().name("helper".into()).spawn(move || receiver.recv().map(|it| self.serve(it)))?;
        match Listener::install(&calls.compile(libc::SECCOMP_RET_USER_NOTIF)?) {
            // A process can have one listener, and a container's manager may be it.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => syscalls::restrict_commands(),
            installed => {
                sender.send(installed?).map_err(|_| io::ErrorKind::BrokenPipe)?;
                syscalls::restrict_helped_commands()
            }
        }
    }

    fn serve(self, listener: Listener) {
        let (helper, listener) = (Arc::new(self), Arc::new(listener));
        while let Some(call) = listener.next() {
            if !renames::CALLS.contains(&call.number) {
                listener.answer(&call, chmod(&listener, &call, helper.in_image));
                continue;
            }
            let rename = Rename::of(&call);
            let lock = helper.host.as_ref().and_then(|_| ConfigLock::of(&rename));
            let dirs = helper.copy_up.as_ref().and_then(|_| rename.directories()).unwrap_or_default();
            let mut waiting = Waiting { listener: listener.clone(), call, verdict: Ok(Verdict::Proceed) };
            if lock.is_some() || !dirs.is_empty() {
                // Other calls must not wait for this one.
                let helper = helper.clone();
                let _ =
                    Builder::new().name("rename".into()).spawn(move || waiting.help(&helper, lock, &dirs));
            }
        }
    }
}

/// A rename that is answered when this is dropped, so that none waits for a thread that failed. To let one proceed
/// decides nothing: the kernel refuses it as it would have.
struct Waiting {
    listener: Arc<Listener>,
    call: Call,
    verdict: Result<Verdict>,
}

impl Waiting {
    fn help(&mut self, helper: &Helper, lock: Option<ConfigLock>, dirs: &[PathBuf]) {
        let wanted = || self.listener.is_waiting(&self.call);
        self.verdict = match (lock.zip(helper.host.as_ref()), &helper.copy_up) {
            (Some((lock, host)), _) if wanted() => lock.commit(host, self.call.thread),
            (None, Some(copy_up)) => {
                let copied =
                    dirs.iter().filter(|_| wanted()).try_for_each(|it| copy_up.make_movable(it, wanted));
                copied.map(|()| Verdict::Proceed)
            }
            _ => Ok(Verdict::Proceed),
        };
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.listener.answer(&self.call, std::mem::replace(&mut self.verdict, Err(Errno::IO)));
    }
}

/// The lock file that git has filled with a new config, and would rename over a protected one.
struct ConfigLock {
    lock: Place,
    config: CellPath,
}

impl ConfigLock {
    fn of(rename: &Rename) -> Option<Self> {
        let to = rename.target_if(git_config::is_config)?;
        let (lock, config) = (rename.source()?, to.path()?);
        let is_protected = mount::is_mount_root(&path::open(&config).ok()?).ok()?;
        (is_protected && lock.path()? == config.with_added_extension("lock"))
            .then(|| Self { lock, config: config.into() })
    }

    fn commit(self, host: &Mutex<OwnedFd>, thread: u32) -> Result<Verdict> {
        let host = host.lock().unwrap_or_else(PoisonError::into_inner);
        match handshake::send(&*host, &self.config, &[]).and_then(|()| handshake::recv(&*host)) {
            Ok((ConfigOutcome::Taken, _)) => {
                rustix::fs::unlinkat(&self.lock.parent, &self.lock.name, AtFlags::empty())
                    .map(|()| Verdict::Done)
            }
            Ok((ConfigOutcome::Refused, _)) => {
                execd::walls::git_refused(thread, &self.config);
                Err(Errno::ROFS)
            }
            _ => Err(Errno::IO),
        }
    }
}

/// On a directory the set-gid bit only chooses the group of new files. The change is made to the very descriptor that
/// was checked, so the caller gains nothing by swapping in a file. In an image, a file gets the rest of its mode.
fn chmod(listener: &Listener, call: &Call, in_image: bool) -> Result<Verdict> {
    let (caller, [a, b, c, d, ..]) = (Caller(call.thread), call.args);
    let (file, mode) = match call.number {
        libc::SYS_fchmod => (caller.descriptor(a as i32)?, b),
        libc::SYS_fchmodat => (caller.find(a as i32, b, 0)?, c),
        SYS_FCHMODAT2 => (caller.find(a as i32, b, d as i32)?, c),
        _ => (caller.find(AT_FDCWD, a, 0)?, b),
    };
    let kept = match path::kind(&file).is_ok_and(|it| it.is_dir()) {
        _ if !listener.is_waiting(call) => return Err(Errno::PERM),
        true => 0o3777,
        false if in_image => 0o1777,
        false => return Err(Errno::PERM),
    };
    rustix::fs::chmod(path::by_descriptor(&file), Mode::from_raw_mode(mode as u32 & kept))
        .map(|()| Verdict::Done)
}

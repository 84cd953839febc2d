//! Lets commands rename a directory on an overlay without `redirect_dir`, where the kernel would answer EXDEV.
//!
//! Each rename waits, by seccomp notification, for a thread of execd. If it would move a directory, [`CopyUp`] first
//! makes that movable, which changes nothing that a command can see. Then the caller's own call goes on, and the kernel
//! decides it. So a caller that changes its arguments meanwhile gains nothing.
//!
//! The thread has the commands' ids, mounts and Landlock domain, and follows no link in /proc that is execd's own.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::Builder;

use execd::CopyUp;
use libc::{AT_EMPTY_PATH, AT_FDCWD, c_long};
use rustix::fs::{Access, AtFlags, FileType, RenameFlags, StatxFlags};
use rustix::io::Result;

use super::caller::Caller;
use super::seccomp::Filter;
use crate::path;
use crate::sys::notify::{Call, Listener, Verdict};

const RENAMING: &[c_long] = &[
    libc::SYS_renameat2,
    libc::SYS_renameat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
];

/// Starts the helper, and puts the calling thread and all that it starts under it.
pub fn trap(copy_up: Arc<CopyUp>) -> io::Result<()> {
    // It is started first, or it would be under the filter itself.
    let (sender, receiver) = mpsc::sync_channel(1);
    Builder::new().name("renames".into()).spawn(move || receiver.recv().map(|it| serve(it, &copy_up)))?;
    match Listener::install(&Filter::all(RENAMING).compile(libc::SECCOMP_RET_USER_NOTIF)?) {
        // A process can have one listener, and a container's manager may be it. No wall depends on this one.
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(()),
        installed => sender.send(installed?).map_err(|_| io::ErrorKind::BrokenPipe.into()),
    }
}

fn serve(listener: Listener, copy_up: &Arc<CopyUp>) {
    let listener = Arc::new(listener);
    while let Some(call) = listener.next() {
        let dirs = Rename::read(&call).and_then(Rename::directories).unwrap_or_default();
        let mut waiting = Waiting { listener: listener.clone(), call, outcome: Ok(()) };
        if dirs.is_empty() {
            continue;
        }
        // Other renames must not wait for the copy. The thread stops copying if its caller is killed.
        let copy_up = copy_up.clone();
        let _ = Builder::new().name("copy-up".into()).spawn(move || waiting.prepare(&dirs, &copy_up));
    }
}

/// A call that is answered when this is dropped, so that none waits for a thread that failed.
struct Waiting {
    listener: Arc<Listener>,
    call: Call,
    outcome: Result<()>,
}

impl Waiting {
    fn prepare(&mut self, dirs: &[PathBuf], copy_up: &CopyUp) {
        let wanted = || self.listener.is_waiting(&self.call);
        self.outcome = dirs.iter().filter(|_| wanted()).try_for_each(|dir| copy_up.make_movable(dir, wanted));
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.listener.answer(&self.call, self.outcome.map(|()| Verdict::Proceed));
    }
}

/// A call that involves a directory, as it was read.
struct Rename {
    from: Place,
    to: Place,
    flags: RenameFlags,
}

/// A name in a directory, and what is there.
struct Place {
    parent: OwnedFd,
    name: PathBuf,
    found: Option<FileType>,
}

impl Rename {
    /// `None` for the rename of a file, which costs as little as can be.
    fn read(call: &Call) -> Option<Self> {
        let (caller, [a, b, c, d, e, _]) = (Caller(call.thread), call.args);
        let (from, to, flags) = match call.number {
            libc::SYS_renameat2 => ((a as i32, b), (c as i32, d), RenameFlags::from_bits_retain(e as u32)),
            libc::SYS_renameat => ((a as i32, b), (c as i32, d), RenameFlags::empty()),
            _ => ((AT_FDCWD, a), (AT_FDCWD, b), RenameFlags::empty()),
        };
        let from = Place::read(&caller, from).filter(|it| it.is_dir() || flags == RenameFlags::EXCHANGE)?;
        Some(Self { from, to: Place::read(&caller, to)?, flags })
    }

    /// The directories that it would move. A call that is bound to fail moves none, and should not cost a copy: `mv`
    /// makes such calls to find out what its target is.
    fn directories(self) -> Option<Vec<PathBuf>> {
        let Self { from, to, flags } = &self;
        let fits = match to.found {
            None => flags.is_empty() || *flags == RenameFlags::NOREPLACE,
            Some(_) if *flags == RenameFlags::EXCHANGE => from.found.is_some(),
            // The overlay would say EXDEV before it said ENOTEMPTY.
            Some(_) => flags.is_empty() && to.is_dir(),
        };
        let (old, new) = (from.path()?, to.path()?);
        let nested = old.starts_with(&new) || new.starts_with(&old);
        let writable = rustix::fs::accessat(&to.parent, ".", Access::WRITE_OK, AtFlags::empty()).is_ok();
        if !fits || nested || !writable || from.mount()? != to.mount()? {
            return None;
        }
        let moved = [(from.is_dir(), old), (to.is_dir() && *flags == RenameFlags::EXCHANGE, new)];
        Some(moved.into_iter().filter_map(|(moves, path)| moves.then_some(path)).collect())
    }
}

impl Place {
    fn read(caller: &Caller, (dir, address): (i32, u64)) -> Option<Self> {
        let path = caller.path(address).ok()?;
        let path = &path[..=path.iter().rposition(|byte| *byte != b'/')?];
        let (parent, name) = match path.iter().rposition(|byte| *byte == b'/') {
            Some(slash) => (&path[..slash.max(1)], &path[slash + 1..]),
            None => (&b""[..], path),
        };
        if matches!(name, b"." | b"..") {
            return None;
        }
        let (parent, name) = (caller.open(dir, parent, AT_EMPTY_PATH).ok()?, OsStr::from_bytes(name));
        let found = rustix::fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        Some(Self { parent, name: name.into(), found: found.map(|it| FileType::from_raw_mode(it.st_mode)) })
    }

    fn is_dir(&self) -> bool {
        self.found == Some(FileType::Directory)
    }

    fn path(&self) -> Option<PathBuf> {
        Some(path::current(&self.parent)?.join(&self.name))
    }

    fn mount(&self) -> Option<u64> {
        Some(rustix::fs::statx(&self.parent, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok()?.stx_mnt_id)
    }
}

//! The state directory: where things are in it, and the lock that makes one host its only user.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use execd_client::own_host;
use execd_proto::{Code, Error, Result};

use crate::presence::Presence;

/// How long the lock may outlast a host's presence.
const HANDOVER: Duration = Duration::from_secs(20);

pub(crate) struct State {
    pub path: PathBuf,
    lock: File,
    presence: Mutex<Option<Presence>>,
}

impl State {
    /// Takes the directory. A host that is leaving or dead is waited for; one that stays is not.
    pub fn take(path: &Path) -> Result<Self> {
        own_host::prepare(path)?;
        let failed = |error: io::Error| {
            let next = "Make room on its disk, or set EXECD_STATE_DIR to another directory.";
            Error::new(Code::Io, format_args!("cannot keep state in {}: {error}", path.display()), next)
        };
        let path = path.canonicalize().map_err(failed)?;
        let busy = || {
            let message = format_args!("another host is using {}", path.display());
            let next = "Use that host, stop it with `execctl shutdown`, or set another EXECD_STATE_DIR.";
            Error::new(Code::Busy, message, next)
        };
        let presence = Presence::announce(&path.join("live.lock")).map_err(failed)?.ok_or_else(busy)?;
        let lock = lock_file(&path.join("lock")).and_then(await_lock).map_err(failed)?.ok_or_else(busy)?;
        let state = Self { path, lock, presence: Mutex::new(Some(presence)) };
        fs::DirBuilder::new().recursive(true).mode(0o700).create(state.folders()).map_err(failed)?;
        Ok(state)
    }

    /// Tells the next host that the lock will soon be free.
    pub fn start_leaving(&self) {
        crate::lock(&self.presence).take();
    }

    pub fn leave(&self) {
        let _ = self.lock.unlock();
    }

    pub fn socket(&self) -> PathBuf {
        self.path.join(own_host::SOCKET)
    }

    /// The directory that holds each workspace's folder.
    pub fn folders(&self) -> PathBuf {
        self.path.join("workspaces")
    }

    /// A workspace's journals and private home.
    pub fn folder(&self, key: i64) -> PathBuf {
        self.folders().join(format!("{key:016x}"))
    }
}

pub(crate) fn lock_file(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}

/// The file once it is locked, or `None` if that takes too long.
fn await_lock(file: File) -> io::Result<Option<File>> {
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::Error(error)) => Err(error),
        Err(TryLockError::WouldBlock) => {
            // The kernel's wait has no time limit. A lock that comes too late is dropped with its file.
            let (done, locked) = mpsc::channel();
            std::thread::Builder::new().spawn(move || drop(done.send(file.lock().map(|()| file))))?;
            locked.recv_timeout(HANDOVER).ok().transpose()
        }
    }
}

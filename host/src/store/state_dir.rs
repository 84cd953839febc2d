//! The state directory: where things are in it, and the lock that makes one host its only user.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use execd_proto::rendezvous;
use execd_proto::{Code, Error, Result};
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, openat, statat};

/// How long a host that has stopped listening may take to let go of the lock.
const HANDOVER: Duration = Duration::from_secs(20);
/// How long the lock may outlast a host that was killed: a child that it was starting has it until its exec.
const AFTER_A_KILL: Duration = Duration::from_secs(1);
/// How deep a tree is measured. Each level takes a descriptor.
const MEASURED_DEPTH: usize = 48;

pub(crate) struct StateDir {
    pub path: PathBuf,
    lock: File,
}

impl StateDir {
    /// Takes the directory. A host that is leaving is waited for; one that stays is not.
    pub fn take(path: &Path) -> Result<Self> {
        rendezvous::prepare(path)?;
        let failed = |error: io::Error| {
            let next = "Make room on its disk, or set EXECD_STATE_DIR to another directory.";
            Error::new(Code::Io, format_args!("cannot keep state in {}: {error}", path.display()), next)
        };
        let path = path.canonicalize().map_err(failed)?;
        let lock =
            File::options().create(true).append(true).mode(0o600).open(path.join("lock")).map_err(failed)?;
        let state = Self { path, lock };
        let since = Instant::now();
        loop {
            match state.lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(failed(error)),
                Err(TryLockError::WouldBlock) if since.elapsed() < state.patience() => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(TryLockError::WouldBlock) => {
                    let message = format_args!("another host is using {}", state.path.display());
                    let next =
                        "Use that host, stop it with `execctl shutdown`, or set another EXECD_STATE_DIR.";
                    return Err(Error::new(Code::Busy, message, next));
                }
            }
        }
        state.lock.set_len(0).map_err(failed)?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(state.folders()).map_err(failed)?;
        Ok(state)
    }

    /// Tells the next host that the lock will soon be free. A length needs no room on the disk.
    pub fn start_leaving(&self) {
        let _ = self.lock.set_len(1);
    }

    fn patience(&self) -> Duration {
        if self.lock.metadata().is_ok_and(|lock| lock.len() > 0) { HANDOVER } else { AFTER_A_KILL }
    }

    pub fn leave(&self) {
        let _ = self.lock.unlock();
    }

    pub fn socket(&self) -> PathBuf {
        self.path.join(rendezvous::SOCKET)
    }

    /// The directory that holds each workspace's folder.
    pub fn folders(&self) -> PathBuf {
        self.path.join("workspaces")
    }

    /// A workspace's journals and private home.
    pub fn folder(&self, key: i64) -> PathBuf {
        self.folders().join(format!("{key:016x}"))
    }

    /// The directory that holds each [`Self::own_directory`]. Any user may pass through it.
    pub fn own_directories(&self) -> PathBuf {
        self.path.join("directories")
    }

    /// What holds the files of a workspace that has no directory of its owner's. Only that owner may enter it.
    pub fn own_directory(&self, key: i64) -> PathBuf {
        self.own_directories().join(format!("{key:016x}"))
    }

    /// The directory that holds a workspace's frozen layers.
    pub fn frozen(&self, key: i64) -> PathBuf {
        self.folder(key).join("frozen")
    }
}

/// Deletes a directory tree off the event loop. What is left after a failure goes with `gc`.
pub(crate) async fn discard(path: PathBuf) {
    let shown = path.clone();
    if let Ok(Err(error)) = tokio::task::spawn_blocking(move || execd_sandbox::remove::tree(&path)).await {
        tracing::warn!(path = ?shown, %error, "cannot delete");
    }
}

/// The disk space that a tree takes, with each hard link counting for its share. It follows no symlink, and leaves out
/// what it cannot reach.
pub(crate) async fn disk_usage(path: PathBuf) -> u64 {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let measure = move || {
        let mut open = Vec::from_iter(openat(CWD, &path, flags, Mode::empty()).and_then(Dir::new));
        let mut bytes = 0u64;
        while let depth @ 1.. = open.len() {
            let dir = &mut open[depth - 1];
            let (Some(Ok(entry)), Ok(dir)) = (dir.read(), dir.fd()) else {
                open.pop();
                continue;
            };
            let name = entry.file_name();
            let found = (name != c"." && name != c"..").then(|| statat(dir, name, AtFlags::SYMLINK_NOFOLLOW));
            let Some(Ok(stat)) = found else { continue };
            let is_dir = FileType::from_raw_mode(stat.st_mode).is_dir();
            #[allow(clippy::unnecessary_cast, reason = "the types differ by architecture")]
            let (blocks, links) = (stat.st_blocks as u64, if is_dir { 1 } else { stat.st_nlink as u64 });
            bytes = bytes.saturating_add(blocks.saturating_mul(512) / links.max(1));
            if is_dir && depth < MEASURED_DEPTH {
                let below = openat(dir, name, flags, Mode::empty()).and_then(Dir::new);
                open.extend(below);
            }
        }
        bytes
    };
    tokio::task::spawn_blocking(measure).await.unwrap_or(0)
}

//! Where a client finds a host: the state directory, and the socket in it.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use tokio_seqpacket::UnixSeqpacket;

use crate::{Channel, Code, Error, Result};

/// The name of a host's socket in its state directory.
pub const SOCKET: &str = "host.sock";

/// A path to a socket that fits a socket address, which holds only 107 bytes. It is good while this value lives.
pub struct Address {
    path: PathBuf,
    _directory: Option<OwnedFd>,
}

impl Address {
    /// The address of the socket at `path`, which need not exist yet.
    pub fn of(path: &Path) -> io::Result<Self> {
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if path.as_os_str().len() > 107 => {
                let directory = rustix::fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
                let path = Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name);
                Ok(Self { path, _directory: Some(directory) })
            }
            _ => Ok(Self { path: path.into(), _directory: None }),
        }
    }

    /// Connects to the socket at `path`.
    pub async fn connect(path: &Path) -> io::Result<Channel> {
        Ok(UnixSeqpacket::connect(Self::of(path)?.path()).await?.into())
    }

    /// What to bind or connect to.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Makes a state directory if there is none, and checks that nobody else controls it.
pub fn prepare(state: &Path) -> Result<()> {
    let next = "Set EXECD_STATE_DIR to a directory that only you can write.";
    let unusable = |why: &dyn std::fmt::Display| {
        Error::new(Code::Io, format_args!("cannot keep state in {}: {why}", state.display()), next)
    };
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(state);
    let found = made.and_then(|()| state.metadata()).map_err(|error| unusable(&error))?;
    // Many systems give each user a group of their own, and let it write.
    let others = if found.gid() == rustix::process::getegid().as_raw() { 0o002 } else { 0o022 };
    if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & others != 0 {
        return Err(unusable(&"another user can change it"));
    }
    Ok(())
}

/// What a host that runs `program` gives as its build.
pub fn build_of(program: &Path) -> String {
    let file =
        program.metadata().map(|file| (file.len(), file.mtime(), file.mtime_nsec())).unwrap_or_default();
    format!("{:x}-{:x}-{:x}", file.0, file.1, file.2)
}

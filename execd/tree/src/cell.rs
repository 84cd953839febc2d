//! The tree that commands see, which a [`Root`](crate::Root) can reach by absolute paths.
//!
//! execd has its commands' ids, mounts and Landlock rules, so the kernel refuses most of what they cannot do. This is
//! the rest: what execd may do and they may not.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use execd_proto::{Code, Result};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::errors::{WithErrno, path_error};
use crate::path::show;

/// Where a workspace lies among the paths of its commands.
pub struct Cell {
    /// `/`.
    pub(crate) dir: OwnedFd,
    /// The workspace's real path.
    pub(crate) workspace: PathBuf,
    /// The device and inode of execd's own state.
    state: Option<fs::Stat>,
    /// The only trees in which commands may write, if execd may in more.
    writable: Option<Vec<PathBuf>>,
}

impl Cell {
    /// Opens this process's root. `state` and all beneath it are never reached.
    pub fn open(
        workspace: PathBuf,
        state: Option<&OwnedFd>,
        writable: Option<Vec<PathBuf>>,
    ) -> io::Result<Self> {
        let dir = fs::open("/", OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { dir, workspace, state: state.map(fs::fstat).transpose()?, writable })
    }

    /// EACCES for execd's state, and for all of procfs, where a process may open its own memory and descriptors.
    /// Both are known by what was opened, so no other name for them helps.
    pub(crate) fn admit(&self, opened: impl AsFd) -> rustix::io::Result<()> {
        let found = fs::fstat(&opened)?;
        let is_state = self.state.is_some_and(|it| (it.st_dev, it.st_ino) == (found.st_dev, found.st_ino));
        if is_state || fs::fstatfs(&opened)?.f_type == fs::PROC_SUPER_MAGIC {
            Err(Errno::ACCESS)
        } else {
            Ok(())
        }
    }

    /// Refuses to change a resolved, absolute path where commands cannot.
    pub(crate) fn check_writable(&self, path: &Path) -> Result<()> {
        // Replacing or removing a name is a change to its directory.
        let is_inside = |tree: &PathBuf| path.parent().is_some_and(|dir| dir.starts_with(tree));
        if self.writable.as_ref().is_none_or(|trees| trees.iter().any(is_inside)) {
            return Ok(());
        }
        let message = format_args!("cannot change {}: commands may not write there", show(path));
        let next = "Use a path in the workspace, $TMPDIR or the home, or ask for --allow-write.";
        Err(path_error(Code::Denied, path, message, next).with_errno(Errno::ACCESS))
    }
}

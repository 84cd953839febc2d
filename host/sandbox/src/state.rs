//! The directories that a cell's user has in the host's state.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use rustix::fs::{FlockOperation, flock};

use crate::user::User;

pub fn make_dir(path: &Path, user: &User) -> io::Result<()> {
    fs::create_dir_all(path)?;
    lchown(path, Some(user.uid), Some(user.gid))
}

/// Gives `user` a journal's directory, and locks it through the descriptor that `open` makes.
pub fn journal(
    path: &Path,
    user: &User,
    open: impl FnOnce(&Path) -> io::Result<OwnedFd>,
) -> io::Result<OwnedFd> {
    fs::create_dir_all(path)?;
    // Another backend may have left the files to another uid.
    let former = path.symlink_metadata()?.uid();
    if former != user.uid {
        for entry in path.read_dir()? {
            let (file, found) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
            if found.uid() == former && found.nlink() == 1 {
                lchown(file, Some(user.uid), Some(user.gid))?;
            }
        }
    }
    make_dir(path, user)?;
    let journal = open(path)?;
    // After a host is killed, its cell may take a moment to die.
    flock(&journal, FlockOperation::LockExclusive)?;
    Ok(journal)
}

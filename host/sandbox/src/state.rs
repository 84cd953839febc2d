//! The directories that a cell's user has in the host's state.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, FlockOperation, Gid, OFlags, Uid, chownat, flock, fstat};

use crate::path;
use crate::user::User;

/// How far down [`hand_over`] goes. No directory of ours is that deep.
const MAX_DEPTH: usize = 16;

pub fn make_dir(path: &Path, user: &User) -> io::Result<()> {
    fs::create_dir_all(path)?;
    lchown(path, Some(user.uid), Some(user.gid))
}

/// Makes a directory for `user`, or gives them one with all that another backend has left there under another uid.
pub fn hand_over(path: &Path, user: &User) -> io::Result<()> {
    fs::create_dir_all(path)?;
    let former = path.symlink_metadata()?.uid();
    if former != user.uid {
        chown_beneath(&path::open_at(CWD, path, OFlags::PATH)?, former, user, MAX_DEPTH)?;
    }
    // Last, so that the next launcher finishes what a crash has cut off.
    make_dir(path, user)
}

/// It goes by descriptors and leaves hard links alone, since `former` could have aimed a link at any file.
fn chown_beneath(dir: &OwnedFd, former: u32, user: &User, depth: usize) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    for entry in Dir::new(path::open_at(dir, ".", OFlags::RDONLY | OFlags::DIRECTORY)?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." {
            continue;
        }
        let Some(file) = path::open_existing(dir, name)? else { continue };
        let found = fstat(&file)?;
        let is_dir = FileType::from_raw_mode(found.st_mode).is_dir();
        if is_dir && depth > 0 {
            chown_beneath(&file, former, user, depth - 1)?;
        }
        if found.st_uid == former && (is_dir || found.st_nlink == 1) {
            chownat(&file, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW)?;
        }
    }
    Ok(())
}

/// Gives `user` a journal's directory, and locks it through the descriptor that `open` makes.
pub fn journal(
    path: &Path,
    user: &User,
    open: impl FnOnce(&Path) -> io::Result<OwnedFd>,
) -> io::Result<OwnedFd> {
    hand_over(path, user)?;
    let journal = open(path)?;
    // After a host is killed, its cell may take a moment to die.
    flock(&journal, FlockOperation::LockExclusive)?;
    Ok(journal)
}

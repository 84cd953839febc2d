//! The work directories that hold a commit's temporary names. Each has a `.gitignore` of `*`, so git never lists it.
//!
//! There is one in each directory that changes. So it is on that directory's mount, and what is built in it gets
//! that directory's group and default ACL.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::mpsc::{SyncSender, sync_channel};

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::{self, Errno};

use super::dirs::Dirs;

const RULES: &str = ".gitignore";
/// The `.gitignore` is written under this name, which git never lists, and then renamed. Git would list it while it was
/// still empty.
const DRAFT: &str = ".git";

pub(super) fn make(path: &Path, dirs: &mut Dirs) -> io::Result<()> {
    let (home, name) = dirs.parent(path)?;
    fs::mkdirat(home, name, Mode::RWXU)?;
    let (dir, _) = dirs.parent(&path.join(RULES))?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    io::write(fs::openat(&dir, DRAFT, flags, Mode::RUSR | Mode::WUSR)?, b"*\n")?;
    fs::renameat(&dir, DRAFT, &dir, RULES)
}

/// Removes a work directory. It fails if a temporary name is left in it.
pub(super) fn remove(path: &Path, dirs: &mut Dirs) -> io::Result<()> {
    let (dir, _) = dirs.parent(&path.join(RULES))?;
    if fs::unlinkat(&dir, RULES, AtFlags::empty()) == Err(Errno::NOENT) {
        let _ = fs::unlinkat(&dir, DRAFT, AtFlags::empty());
    }
    dirs.rmdir(path)?;
    Rc::into_inner(dir).into_iter().for_each(close_later);
    Ok(())
}

/// Closes on another thread, unless that one is missing or busy. The last close of a removed directory frees its block,
/// and can wait for the disk's discard, which takes as long as all the rest of a small commit.
fn close_later(dir: OwnedFd) {
    static CLOSER: LazyLock<SyncSender<OwnedFd>> = LazyLock::new(|| {
        let (sender, dirs) = sync_channel(2);
        let _ = std::thread::Builder::new().spawn(|| dirs.into_iter().for_each(drop));
        sender
    });
    let _ = CLOSER.try_send(dir);
}

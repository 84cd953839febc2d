//! The directories that hold a commit's working names, out of git's sight.
//!
//! There is one in each directory that changes. So it is on that directory's mount, and what is built in it gets
//! that directory's group and default ACL.

use std::path::Path;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::{self, Errno};

use super::dirs::Dirs;

const RULES: &str = ".gitignore";
/// Git would list the rules' own file while it is empty. This is the one name that it never lists.
const DRAFT: &str = ".git";

pub(super) fn make(path: &Path, dirs: &mut Dirs) -> io::Result<()> {
    let (home, name) = dirs.parent(path)?;
    fs::mkdirat(home, name, Mode::RWXU)?;
    let (dir, _) = dirs.parent(&path.join(RULES))?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    io::write(fs::openat(&dir, DRAFT, flags, Mode::RUSR | Mode::WUSR)?, b"*\n")?;
    fs::renameat(&dir, DRAFT, &dir, RULES)
}

/// It stays if a working name is left in it.
pub(super) fn remove(path: &Path, dirs: &mut Dirs) -> io::Result<()> {
    let (dir, _) = dirs.parent(&path.join(RULES))?;
    if fs::unlinkat(&dir, RULES, AtFlags::empty()) == Err(Errno::NOENT) {
        let _ = fs::unlinkat(&dir, DRAFT, AtFlags::empty());
    }
    dirs.rmdir(path)
}

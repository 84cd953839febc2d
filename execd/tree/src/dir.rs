//! Reading open directories, and walking the tree beneath one.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, Result};
use rustix::fs::{self, Access, AtFlags, FileType, OFlags, RawDir, ResolveFlags};
use rustix::io::{self, Errno};

use crate::errors::{if_exists, os_error};
use crate::path::show;
use crate::root::{Entry, Meta, Root, beneath};

/// The most names that [`names`] returns.
pub const MAX_NAMES: usize = 1_000_000;
/// The memory that the paths of a tree's directories may take. It is more than a branch can hold.
const MAX_WALKED_BYTES: usize = 192 << 20;
/// What a path costs beyond its bytes.
const PATH_COST: usize = 48;
pub(crate) const WITHIN: ResolveFlags = ResolveFlags::NO_SYMLINKS.union(ResolveFlags::NO_XDEV);

/// Calls `visit` with each name in a directory that is open for reading, except `.` and `..`. It does not allocate.
/// The type is `Unknown` on some file systems: see [`is_dir`].
pub fn for_each(dir: impl AsFd, mut visit: impl FnMut(&OsStr, FileType) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = [MaybeUninit::uninit(); 32 << 10];
    let mut entries = RawDir::new(dir, &mut buffer);
    loop {
        match entries.next() {
            // getdents gives ENOENT once the directory has been removed.
            None | Some(Err(Errno::NOENT)) => return Ok(()),
            Some(Err(Errno::INTR)) => {}
            Some(Err(errno)) => return Err(errno),
            Some(Ok(entry)) => match entry.file_name().to_bytes() {
                b"." | b".." => {}
                name => visit(OsStr::from_bytes(name), entry.file_type())?,
            },
        }
    }
}

/// Whether an entry that [`for_each`] reported is a directory.
pub fn is_dir(dir: impl AsFd, name: &OsStr, kind: FileType) -> bool {
    kind.is_dir() || (kind == FileType::Unknown && Meta::at(dir, name).is_ok_and(|meta| meta.is_dir()))
}

/// All the names in a directory; E2BIG if there are more than [`MAX_NAMES`].
pub fn names(dir: impl AsFd) -> io::Result<BTreeSet<OsString>> {
    let mut names = Vec::new();
    for_each(dir, |name, _| {
        names.push(name.into());
        if names.len() > MAX_NAMES { Err(Errno::TOOBIG) } else { Ok(()) }
    })?;
    Ok(names.into_iter().collect())
}

/// The names in a directory, read lazily, for a caller that needs only the first few.
pub fn entries(dir: OwnedFd) -> io::Result<impl Iterator<Item = io::Result<OsString>>> {
    let all = fs::Dir::new(dir)?.map(|entry| Ok(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned()));
    Ok(all.filter(|name| !matches!(name, Ok(name) if name == "." || name == "..")))
}

/// Counts a directory and everything beneath it, and refuses if any of that could not be deleted.
pub fn count_removable(root: &Root, path: &Path) -> Result<u64> {
    let top = root.open_resolved(path, OFlags::PATH).map_err(|errno| os_error("remove", path, errno))?;
    let mut count = 1;
    let removable = |dir: &OwnedFd, _: &Path, name: &OsStr, _| {
        count += 1;
        fs::accessat(dir, ".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::empty())?;
        // Opening with RESOLVE_NO_XDEV is the only way to detect a mount point.
        match beneath(dir, name.as_ref(), OFlags::PATH | OFlags::NOFOLLOW, WITHIN) {
            Err(Errno::NOENT) => Ok(()),
            opened => opened.map(drop),
        }
    };
    walk(&top, removable).map_err(|(inner, errno)| match errno {
        Errno::TOOBIG => {
            let message = format_args!("{} holds too many directories to remove in one step", show(path));
            Error::new(Code::TooLarge, message, "Run `mv` or `rm -r` as a command, which work file by file.")
        }
        Errno::XDEV => os_error("remove", &path.join(inner), Errno::BUSY),
        _ => os_error("remove", &path.join(inner), errno),
    })?;
    Ok(count)
}

/// Every entry beneath a directory, at any depth.
pub fn entries_beneath(root: &Root, path: &Path) -> Result<Vec<Entry>> {
    let failed = |errno| os_error("list", path, errno);
    let top = root.open_resolved(path, OFlags::PATH).map_err(failed)?;
    let mut all = Vec::new();
    let collect = |dir: &OwnedFd, inner: &Path, name: &OsStr, _| {
        all.push(Entry { path: path.join(inner).join(name), found: if_exists(Meta::at(dir, name))? });
        Ok(())
    };
    walk(top, collect).map_err(|(_, errno)| failed(errno))?;
    Ok(all)
}

/// Visits every entry beneath `top` on the same mount, with one descriptor and no recursion. `visit` gets the entry's
/// directory, that directory's path from `top`, its name, and whether it is a directory. Returns the directories,
/// parents first, or the path at which it failed.
pub(crate) fn walk(
    top: impl AsFd,
    mut visit: impl FnMut(&OwnedFd, &Path, &OsStr, bool) -> io::Result<()>,
) -> std::result::Result<Vec<PathBuf>, (PathBuf, Errno)> {
    let (mut found, mut visited, mut bytes) = (vec![PathBuf::new()], 0, 0);
    while let Some(path) = found.get(visited).cloned() {
        visited += 1;
        let mut failed_at = path.clone();
        let listed = beneath(&top, &path, OFlags::RDONLY | OFlags::DIRECTORY, WITHIN).and_then(|dir| {
            for_each(&dir, |name, kind| {
                let is_dir = is_dir(&dir, name, kind);
                visit(&dir, &path, name, is_dir).inspect_err(|_| failed_at.push(name))?;
                if is_dir {
                    let inner = PathBuf::from(path.join(name).into_boxed_path());
                    bytes += inner.as_os_str().len() + PATH_COST;
                    found.push(inner);
                }
                if bytes > MAX_WALKED_BYTES { Err(Errno::TOOBIG) } else { Ok(()) }
            })
        });
        listed.map_err(|errno| (failed_at, errno))?;
    }
    Ok(found)
}

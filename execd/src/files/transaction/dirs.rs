//! System calls on resolved paths, each made on a descriptor of the parent directory.
//!
//! A few parents are kept open. That saves most opens, bounds descriptors however many files change, and lets a
//! commit clean up in a directory that a command has renamed meanwhile.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use execd_proto::{Code, Error, Result};
use rustix::fs::{self, Access, AtFlags, FileType, OFlags, RenameFlags, ResolveFlags};
use rustix::io::{self, Errno};

use crate::files::errors::os_error;
use crate::files::path::{is_staged, show, split};
use crate::files::root::{Entry, Meta, Root, beneath};

const KEPT_OPEN: usize = 16;
/// The memory that the paths of a tree's directories may take. It is more than a branch can hold.
const MAX_WALKED_BYTES: usize = 192 << 20;
/// What a path costs beyond its bytes.
const PATH_COST: usize = 48;
/// What clearing away a tree takes: two parents, its top, and the two of a walk.
const SPARE: usize = 5;

pub(super) struct Dirs<'root> {
    pub root: &'root Root,
    pub may_exchange: bool,
    open: VecDeque<(PathBuf, Rc<OwnedFd>)>,
    most_open: usize,
    spare: Vec<OwnedFd>,
}

impl<'root> Dirs<'root> {
    pub fn new(root: &'root Root) -> Self {
        Self { root, may_exchange: true, open: VecDeque::new(), most_open: KEPT_OPEN, spare: Vec::new() }
    }

    /// Sets descriptors aside, so that a commit which runs out of them can still be taken back.
    pub fn hold_spare(&mut self) -> io::Result<()> {
        self.spare = (0..SPARE).map(|_| io::fcntl_dupfd_cloexec(self.root, 0)).collect::<io::Result<_>>()?;
        Ok(())
    }

    /// Frees them, and keeps open parents from taking their place.
    pub fn release_spare(&mut self) {
        if !std::mem::take(&mut self.spare).is_empty() {
            self.most_open = self.open.len().max(1);
        }
    }

    /// The directory that holds `path`, and its name there.
    pub fn parent<'a>(&mut self, path: &'a Path) -> io::Result<(Rc<OwnedFd>, &'a OsStr)> {
        let (parent, name) = if self.root.is_graft(path) { (path, ".".as_ref()) } else { split(path) };
        if let Some((_, dir)) = self.open.iter().find(|(open, _)| open.as_os_str() == parent.as_os_str()) {
            return Ok((dir.clone(), name));
        }
        let (flags, is_workdir) = (OFlags::PATH | OFlags::DIRECTORY, is_staged(split(parent).1.as_bytes()));
        let dir = Rc::new(if is_workdir {
            self.open(parent, flags)
        } else {
            self.root.open_resolved(parent, flags)
        }?);
        self.open.truncate(self.most_open - 1);
        self.open.push_front((parent.into(), dir.clone()));
        Ok((dir, name))
    }

    pub fn open(&mut self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let (dir, name) = self.parent(path)?;
        beneath(dir, name.as_ref(), flags | OFlags::NOFOLLOW, ResolveFlags::NO_SYMLINKS)
    }

    pub fn stat(&mut self, path: &Path) -> io::Result<Meta> {
        let (dir, name) = self.parent(path)?;
        Meta::at(dir, name)
    }

    /// What is at `path`, if anything.
    pub fn look(&mut self, path: &Path) -> Result<Option<Meta>> {
        match self.stat(path) {
            Ok(meta) => Ok(Some(meta)),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(errno) => Err(os_error("reach", path, errno)),
        }
    }

    pub fn rename(&mut self, from: &Path, to: &Path, replace: bool) -> io::Result<()> {
        let ((from_dir, from_name), (to_dir, to_name)) = (self.parent(from)?, self.parent(to)?);
        let plain = || fs::renameat(&from_dir, from_name, &to_dir, to_name);
        if replace {
            plain()?;
        } else {
            match fs::renameat_with(&from_dir, from_name, &to_dir, to_name, RenameFlags::NOREPLACE) {
                // NFS and some FUSE file systems lack the flag, so looking first is all that can be done.
                Err(Errno::INVAL | Errno::NOSYS) if Meta::at(&to_dir, to_name) == Err(Errno::NOENT) => {
                    plain()
                }
                renamed => renamed,
            }?;
        }
        self.close(from);
        self.close(to);
        Ok(())
    }

    /// Swaps two entries; EOPNOTSUPP if that cannot be done here. A watcher sees `path` go and then come.
    pub fn exchange(&mut self, path: &Path, other: &Path) -> io::Result<()> {
        if !self.may_exchange {
            return Err(Errno::OPNOTSUPP);
        }
        let ((dir, name), (other_dir, other_name)) = (self.parent(path)?, self.parent(other)?);
        match fs::renameat_with(dir, name, other_dir, other_name, RenameFlags::EXCHANGE) {
            Err(Errno::INVAL | Errno::NOSYS) => Err(Errno::OPNOTSUPP),
            exchanged => exchanged,
        }
    }

    pub fn link(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let ((from_dir, from_name), (to_dir, to_name)) = (self.parent(from)?, self.parent(to)?);
        fs::linkat(from_dir, from_name, to_dir, to_name, AtFlags::empty())
    }

    fn unlink(&mut self, path: &Path) -> io::Result<()> {
        let (dir, name) = self.parent(path)?;
        fs::unlinkat(dir, name, AtFlags::empty())
    }

    pub fn rmdir(&mut self, path: &Path) -> io::Result<()> {
        let (dir, name) = self.parent(path)?;
        fs::unlinkat(dir, name, AtFlags::REMOVEDIR)?;
        self.close(path);
        Ok(())
    }

    /// The names in a directory.
    pub fn names(&mut self, path: &Path) -> io::Result<impl Iterator<Item = io::Result<OsString>> + use<>> {
        let dir = self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        Ok(entries(dir)?.map(|entry| entry.map(|(name, _)| name)))
    }

    /// Deletes a path with all that it holds.
    pub fn purge(&mut self, path: &Path) -> io::Result<()> {
        match self.unlink(path) {
            Err(Errno::ISDIR) => {}
            unlinked => return unlinked,
        }
        let top = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
        let unlink = |dir: &OwnedFd, name: &OsStr, is_dir: bool| {
            if is_dir { Ok(()) } else { fs::unlinkat(dir, name, AtFlags::empty()) }
        };
        for inner in walk(&top, unlink).map_err(|(_, errno)| errno)?.iter().skip(1).rev() {
            let (parent, name) = split(inner);
            fs::unlinkat(beneath(&top, parent, OFlags::PATH, WITHIN)?, name, AtFlags::REMOVEDIR)?;
        }
        self.rmdir(path)
    }

    /// Hands `visit` what is at a path, and all that it holds.
    pub fn visit(&mut self, path: &Path, mut visit: impl FnMut(Meta)) -> io::Result<()> {
        let meta = self.stat(path)?;
        visit(meta);
        if meta.is_dir() {
            let top = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
            walk(top, |dir, name, _| Meta::at(dir, name).map(&mut visit)).map_err(|(_, errno)| errno)?;
        }
        Ok(())
    }

    /// Closes the directories at and beneath a path that now names something else.
    fn close(&mut self, path: &Path) {
        self.open.retain(|(open, _)| !open.starts_with(path));
    }
}

/// Counts a directory and all that it holds, and refuses if any of that could not be deleted.
pub(crate) fn count_removable(root: &Root, path: &Path) -> Result<u64> {
    let top = root.open_resolved(path, OFlags::PATH).map_err(|errno| os_error("remove", path, errno))?;
    let mut count = 1;
    let removable = |dir: &OwnedFd, name: &OsStr, _| {
        count += 1;
        fs::accessat(dir, ".", Access::WRITE_OK | Access::EXEC_OK, AtFlags::empty())?;
        // Only opening it shows a mount point.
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

/// All that a directory holds, at any depth.
pub(crate) fn entries_beneath(root: &Root, path: &Path) -> Result<Vec<Entry>> {
    let failed = |errno| os_error("list", path, errno);
    let top = root.open_resolved(path, OFlags::PATH).map_err(failed)?;
    let (mut found, mut dirs) = (Vec::new(), Dirs::new(root));
    for inner in walk(&top, |_, _, _| Ok(())).map_err(|(_, errno)| failed(errno))? {
        let dir: PathBuf = path.join(inner).components().collect();
        for name in dirs.names(&dir).map_err(failed)? {
            let path = dir.join(name.map_err(failed)?);
            found.push(Entry { found: dirs.look(&path)?, path });
        }
    }
    Ok(found)
}

const WITHIN: ResolveFlags = ResolveFlags::NO_SYMLINKS.union(ResolveFlags::NO_XDEV);

/// Visits every entry beneath `top` with two descriptors and no recursion. Gives the directories, parents
/// first, or the path at which it failed.
fn walk(
    top: impl AsFd,
    mut visit: impl FnMut(&OwnedFd, &OsStr, bool) -> io::Result<()>,
) -> std::result::Result<Vec<PathBuf>, (PathBuf, Errno)> {
    let (mut found, mut visited, mut bytes) = (vec![PathBuf::new()], 0, 0);
    while let Some(path) = found.get(visited).cloned() {
        visited += 1;
        let failed = |errno| (path.clone(), errno);
        let dir = beneath(&top, &path, OFlags::RDONLY | OFlags::DIRECTORY, WITHIN).map_err(failed)?;
        for entry in io::fcntl_dupfd_cloexec(&dir, 0).and_then(entries).map_err(failed)? {
            let (name, file_type) = entry.map_err(failed)?;
            let is_dir = match file_type {
                FileType::Unknown => Meta::at(&dir, &name).is_ok_and(|meta| meta.is_dir()),
                known => known == FileType::Directory,
            };
            visit(&dir, &name, is_dir).map_err(|errno| (path.join(&name), errno))?;
            if is_dir {
                let inner = PathBuf::from(path.join(name).into_boxed_path());
                bytes += inner.as_os_str().len() + PATH_COST;
                found.push(inner);
            }
            if bytes > MAX_WALKED_BYTES {
                return Err(failed(Errno::TOOBIG));
            }
        }
    }
    Ok(found)
}

/// The names in a directory that is open for reading.
pub(crate) fn entries(dir: OwnedFd) -> io::Result<impl Iterator<Item = io::Result<(OsString, FileType)>>> {
    let named =
        |entry: fs::DirEntry| (OsStr::from_bytes(entry.file_name().to_bytes()).to_owned(), entry.file_type());
    let all = fs::Dir::new(dir)?.map(move |entry| entry.map(named));
    Ok(all.filter(|entry| !matches!(entry, Ok((name, _)) if name == "." || name == "..")))
}

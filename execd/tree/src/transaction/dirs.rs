//! System calls on resolved paths, each made on a descriptor of the parent directory.
//!
//! A few parents are kept open. That saves most opens, bounds descriptors however many files change, and lets a
//! commit clean up in a directory that a command has renamed meanwhile.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use execd_proto::Result;
use rustix::fs::{self, AtFlags, OFlags, RenameFlags, ResolveFlags};
use rustix::io::{self, Errno};

use crate::dir::{self, WITHIN, walk};
use crate::errors::{if_exists, os_error};
use crate::path::{is_staged, split};
use crate::root::{Meta, Root, beneath};

const KEPT_OPEN: usize = 16;
/// The descriptors needed to delete a tree: two parents, its top, and one for the walk, with one to spare.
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

    /// Reserves descriptors, so that a commit that fails with EMFILE can still be rolled back.
    pub fn hold_spare(&mut self) -> io::Result<()> {
        self.spare = (0..SPARE).map(|_| io::fcntl_dupfd_cloexec(self.root, 0)).collect::<io::Result<_>>()?;
        Ok(())
    }

    /// Releases the reserved descriptors, and stops the cache of parents from growing into them.
    pub fn release_spare(&mut self) {
        if !std::mem::take(&mut self.spare).is_empty() {
            self.most_open = self.open.len().max(1);
        }
    }

    /// The directory that holds `path`, and its name there.
    pub fn parent<'a>(&mut self, path: &'a Path) -> io::Result<(Rc<OwnedFd>, &'a OsStr)> {
        let is_top = self.root.is_graft(path) || !self.root.reaches(path);
        let (parent, name) = if is_top { (path, ".".as_ref()) } else { split(path) };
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
        if_exists(self.stat(path)).map_err(|errno| os_error("reach", path, errno))
    }

    pub fn rename(&mut self, from: &Path, to: &Path, replace: bool) -> io::Result<()> {
        let ((from_dir, from_name), (to_dir, to_name)) = (self.parent(from)?, self.parent(to)?);
        let plain = || fs::renameat(&from_dir, from_name, &to_dir, to_name);
        if replace {
            plain()?;
        } else {
            match fs::renameat_with(&from_dir, from_name, &to_dir, to_name, RenameFlags::NOREPLACE) {
                // NFS and some FUSE file systems lack RENAME_NOREPLACE. Checking first is racy, but the best there is.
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

    /// Swaps two entries with RENAME_EXCHANGE; EOPNOTSUPP where that is unavailable. inotify reports `path` as moved
    /// away and then moved in.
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
        dir::entries(self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?)
    }

    /// Deletes a path with all that it holds.
    pub fn purge(&mut self, path: &Path) -> io::Result<()> {
        match self.unlink(path) {
            Err(Errno::ISDIR) => {}
            unlinked => return unlinked,
        }
        let top = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
        let unlink = |dir: &OwnedFd, _: &Path, name: &OsStr, is_dir: bool| {
            if is_dir { Ok(()) } else { fs::unlinkat(dir, name, AtFlags::empty()) }
        };
        for inner in walk(&top, unlink).map_err(|(_, errno)| errno)?.iter().skip(1).rev() {
            let (parent, name) = split(inner);
            fs::unlinkat(beneath(&top, parent, OFlags::PATH, WITHIN)?, name, AtFlags::REMOVEDIR)?;
        }
        self.rmdir(path)
    }

    /// Calls `visit` for the entry at `path` and for everything beneath it.
    pub fn visit(&mut self, path: &Path, mut visit: impl FnMut(Meta)) -> io::Result<()> {
        let meta = self.stat(path)?;
        visit(meta);
        if meta.is_dir() {
            let top = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
            walk(top, |dir, _, name, _| Meta::at(dir, name).map(&mut visit)).map_err(|(_, errno)| errno)?;
        }
        Ok(())
    }

    /// Closes the directories at and beneath a path that now names something else.
    fn close(&mut self, path: &Path) {
        self.open.retain(|(open, _)| !open.starts_with(path));
    }
}

//! The workspace's root, and the only way to reach anything beneath it.
//!
//! Every open goes through [`beneath`]: openat2 with `RESOLVE_BENEATH`, so that no rename or symlink can lead it
//! outside. On a kernel without openat2, [`fallback`] does the same.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use execd_policy::PathRules;
use execd_proto::{Code, FileKind, Result, Retry};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::cell::Cell;
use crate::data::read_whole;
use crate::errors::{if_exists, not_a_file, os_error, path_error};
use crate::path::{as_path, is_absolute, is_outside, names_a_directory, show, split};
use crate::{dir, fallback, lease};

/// How to open a file that may turn out to be a FIFO or a terminal, without blocking on it or adopting it.
pub const READ: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY);
/// How often to retry when a concurrent rename makes openat2 fail with EAGAIN.
const RETRIES: usize = 64;
/// As many as the kernel follows in one path.
pub(crate) const MAX_SYMLINKS: usize = 40;

/// The authority to reach what is beneath one directory.
pub struct Root {
    dir: OwnedFd,
    /// More directories, which resolved paths reach under these names instead of `dir`'s own entries.
    grafts: Vec<(PathBuf, OwnedFd)>,
    /// What lies around it.
    cell: Option<Arc<Cell>>,
    /// Paths may end in the cell too.
    is_wide: bool,
    /// The paths that they hide are refused, also when reached through a symlink or `..`.
    pub path_rules: PathRules,
}

/// Which symlinks in a path are followed. None is followed out of a root that is not widened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Follow {
    /// All: the path names what they lead to.
    All,
    /// All but the last part: the path can name a symlink.
    Parents,
    /// None: a symlink is treated like a file. For a path beneath a symlink that the same transaction deletes.
    Never,
}

/// A resolved path beneath the root, and what was there when it was resolved.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Free of symlinks, `.` and `..`, so all spellings of a place give the same path. Empty for the root, and
    /// absolute only outside it.
    pub path: PathBuf,
    /// `None` if nothing is there, also when a parent is missing or is not a directory.
    pub found: Option<Meta>,
}

/// What `stat` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meta {
    /// The file type.
    pub kind: FileKind,
    /// Permission bits.
    pub mode: u32,
    /// The length in bytes.
    pub size: u64,
    /// The mtime, in nanoseconds since 1970.
    pub modified_ns: i64,
    /// The ctime, in nanoseconds since 1970.
    pub changed_ns: i64,
    /// The inode number.
    pub inode: u64,
    /// The number of hard links.
    pub links: u64,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
}

impl Root {
    /// Opens the directory at `path`, with no path rules.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    /// Lets a symlink with an absolute target be followed, if it leads back beneath the root.
    pub fn within(self, cell: Cell) -> Self {
        Self { path_rules: self.path_rules.at(&cell.workspace), cell: Some(cell.into()), ..self }
    }

    /// The same root, whose paths may also be absolute, and lead anywhere in the cell that it is [`Self::within`].
    pub fn widened(&self) -> io::Result<Self> {
        let (cell, path_rules) = (self.cell.clone(), self.path_rules.clone());
        Ok(Self { is_wide: cell.is_some(), cell, path_rules, ..self.dir.try_clone()?.into() })
    }

    /// Refuses what was opened at an absolute path, if only execd may reach it. Whoever goes on from a descriptor by
    /// themselves asks this of each directory.
    pub fn admit(&self, opened: impl AsFd) -> rustix::io::Result<()> {
        self.cell.as_ref().map_or(Err(Errno::XDEV), |cell| cell.admit(opened))
    }

    /// Refuses a resolved path that may not be changed.
    pub fn check_writable(&self, path: &Path) -> Result<()> {
        match &self.cell {
            Some(cell) if path.is_absolute() => cell.check_writable(path),
            _ => self.path_rules.check_writable(path),
        }
    }

    /// Refuses to move or remove a directory that holds the root.
    pub fn check_movable(&self, path: &Path) -> Result<()> {
        if !(path.is_absolute() && self.cell.as_ref().is_some_and(|cell| cell.workspace.starts_with(path))) {
            return Ok(());
        }
        let message =
            format_args!("{} holds the workspace, and cannot be replaced, moved or removed", show(path));
        Err(path_error(Code::Denied, path, message, "Name a path inside it."))
    }

    /// Shows `other` under a top-level `name`, so that one transaction can change both.
    pub fn graft(&mut self, name: impl Into<PathBuf>, other: Self) {
        self.grafts.push((name.into(), other.dir));
    }

    /// Whether `path` is the name of a grafted directory.
    pub fn is_graft(&self, path: &Path) -> bool {
        self.grafts.iter().any(|(name, _)| name == path)
    }

    /// False at and beneath an [outside name](crate::path::outside_name) with no graft. A journal may hold one from an
    /// earlier time. Nothing is found there, and nothing can be put there.
    pub fn reaches(&self, path: &Path) -> bool {
        !matches!(self.locate(path), Err(Errno::NOENT))
    }

    /// The directory that holds a resolved path, and the path from there.
    fn locate<'a>(&self, path: &'a Path) -> rustix::io::Result<(&OwnedFd, &'a Path)> {
        if let Ok(inner) = path.strip_prefix("/") {
            return self
                .cell
                .as_ref()
                .filter(|_| self.is_wide)
                .map(|cell| (&cell.dir, inner))
                .ok_or(Errno::XDEV);
        }
        match self.grafts.iter().find_map(|(name, dir)| Some((dir, path.strip_prefix(name).ok()?))) {
            None if is_outside(path) => Err(Errno::NOENT),
            grafted => Ok(grafted.unwrap_or((&self.dir, path))),
        }
    }

    /// Opens a directory for reading, following symlinks that stay inside.
    pub fn open_dir(&self, path: &Path) -> Result<OwnedFd> {
        self.open_named("open the directory", path, OFlags::RDONLY | OFlags::DIRECTORY)
    }

    /// Opens a regular file for reading, following symlinks that stay inside. Anything else is refused
    /// without blocking.
    pub fn open_file(&self, path: &Path) -> Result<(File, Meta)> {
        let file = self.open_named("read", path, READ)?;
        match Meta::of(&file).map_err(|errno| os_error("read", path, errno))? {
            meta if meta.kind == FileKind::File => Ok((file.into(), meta)),
            meta => Err(not_a_file(path, meta.kind)),
        }
    }

    /// Opens a path as a request names it. The kernel follows it, unless it is absolute or a symlink in it is.
    fn open_named(&self, verb: &str, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let failed = |errno| os_error(verb, path, errno);
        if path.is_relative() {
            self.refuse_hidden(path)?;
            match beneath(self, path, flags, ResolveFlags::empty()) {
                Err(Errno::XDEV) if self.cell.is_some() => {}
                opened => return opened.map_err(failed),
            }
        }
        let entry = self.resolve_to(verb, path, Follow::All)?;
        let flags = if names_a_directory(path) { flags | OFlags::DIRECTORY } else { flags };
        match entry.found {
            // Merely opening a device can have effects.
            Some(Meta { kind, .. }) if !flags.contains(OFlags::DIRECTORY) && kind != FileKind::File => {
                Err(not_a_file(path, kind))
            }
            _ => self.open_resolved(&entry.path, flags).map_err(failed),
        }
    }

    /// Opens a resolved path, following no symlink at all.
    pub fn open_resolved(&self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let (dir, inner) = self.locate(path)?;
        let opened = beneath(dir, inner, flags, ResolveFlags::NO_SYMLINKS)?;
        if path.is_absolute() { self.admit(&opened).map(|()| opened) } else { Ok(opened) }
    }

    /// Opens a resolved path with [`READ`].
    pub fn open_to_read(&self, path: &Path) -> rustix::io::Result<File> {
        self.open_resolved(path, READ).map(File::from)
    }

    /// The content of the regular file at a resolved path, unless it has more than `limit` bytes.
    pub fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        read_whole(&self.open_to_read(path).ok()?, limit)
    }

    /// `lstat` of a resolved path.
    pub fn stat(&self, path: &Path) -> rustix::io::Result<Meta> {
        self.open_resolved(path, OFlags::PATH | OFlags::NOFOLLOW).and_then(Meta::of)
    }

    /// Like [`Self::stat`], with `None` if nothing is there.
    pub fn look(&self, path: &Path) -> Result<Option<Meta>> {
        if_exists(self.stat(path)).map_err(|errno| os_error("reach", path, errno))
    }

    /// The sorted paths in the directory at a resolved path. A missing directory has none.
    pub fn children(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let names = self.open_resolved(path, OFlags::RDONLY | OFlags::DIRECTORY).and_then(dir::names);
        let names = if_exists(names).map_err(|errno| os_error("read", path, errno))?;
        Ok(names.into_iter().flatten().map(|name| path.join(name)).collect())
    }

    /// Whether a process has the file at a resolved path open for writing, as far as a lease can tell.
    pub fn is_being_written(&self, path: &Path) -> bool {
        lease::is_being_written(self.open_resolved(path, READ))
    }

    /// What the symlink at a resolved path holds.
    pub fn read_link(&self, path: &Path) -> Result<Vec<u8>> {
        let (parent, name) = split(path);
        self.open_resolved(parent, OFlags::PATH | OFlags::DIRECTORY)
            .and_then(|dir| fs::readlinkat(dir, name, Vec::new()))
            .map(|target| target.into_bytes())
            .map_err(|errno| os_error("read the symlink", path, errno))
    }

    /// Finds the place that `path` names, which need not exist. A final `/` is ignored.
    pub fn resolve(&self, path: &Path, follow: Follow) -> Result<Entry> {
        self.resolve_to("reach", path, follow)
    }

    fn resolve_to(&self, verb: &str, path: &Path, follow: Follow) -> Result<Entry> {
        if path.is_absolute() && !self.is_wide {
            let next =
                "Give a path relative to the workspace, or set `cell` (--cell) to name what commands see.";
            return Err(is_absolute(path, next));
        }
        self.path_rules.check(path)?;
        let entry = match self.resolve_plain(path, follow) {
            Some(entry) => return Ok(entry),
            None => self.resolve_by_parts(path, follow).map_err(|errno| os_error(verb, path, errno))?,
        };
        self.path_rules.check(&entry.path).map(|()| entry)
    }

    fn refuse_hidden(&self, path: &Path) -> Result<()> {
        if self.path_rules.hides_any() { self.resolve(path, Follow::All).map(drop) } else { Ok(()) }
    }

    /// The usual case, in one step: the path is relative, exists, and has no symlink to follow and no `..`.
    fn resolve_plain(&self, path: &Path, follow: Follow) -> Option<Entry> {
        let path: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
        if path.components().any(|part| matches!(part, Component::ParentDir | Component::RootDir)) {
            return None;
        }
        let meta = self.stat(&path).ok()?;
        (meta.kind != FileKind::Symlink || follow != Follow::All).then_some(Entry { path, found: Some(meta) })
    }

    /// Resolves one component at a time, as the kernel would, to learn the canonical path. Containment does not depend
    /// on this walk: every later use of the path opens it beneath the root again.
    fn resolve_by_parts(&self, path: &Path, follow: Follow) -> rustix::io::Result<Entry> {
        let mut at = PathBuf::new();
        let found = self.walk(path, follow, &mut at);
        // An absolute symlink may pass through the cell, but must tell nothing of what is there.
        if at.is_absolute() && !self.is_wide {
            Err(Errno::XDEV)
        } else {
            Ok(Entry { found: found?, path: at })
        }
    }

    /// Moves `at` along `path`, and says what is there. It stops at the first hidden path, for the caller to refuse.
    fn walk(&self, path: &Path, follow: Follow, at: &mut PathBuf) -> rustix::io::Result<Option<Meta>> {
        let (mut ahead, mut symlinks) = (Vec::new(), 0);
        let mut found = self.enter(path, at, &mut ahead)?;
        while let Some(part) = ahead.pop() {
            let in_directory = found.is_some_and(|meta| meta.is_dir());
            if part != ".." {
                at.push(part);
            } else if !in_directory {
                return Err(if found.is_some() { Errno::NOTDIR } else { Errno::NOENT });
            } else if !at.pop() && at.is_relative() {
                let workspace = &self.cell.as_ref().filter(|_| self.is_wide).ok_or(Errno::XDEV)?.workspace;
                *at = workspace.parent().unwrap_or(workspace).into();
            }
            if self.cell.as_ref().is_some_and(|cell| *at == cell.workspace) {
                at.clear();
            }
            found = None;
            if self.path_rules.hides(at) {
                at.extend(ahead.iter().rev().take_while(|part| *part != ".."));
                break;
            } else if !in_directory {
                continue;
            }
            let here = match self.open_on_the_way(at) {
                Err(Errno::NOENT) => continue,
                opened => opened?,
            };
            let meta = *found.insert(Meta::of(&here)?);
            let follows = follow == Follow::All || (follow == Follow::Parents && !ahead.is_empty());
            if meta.kind == FileKind::Symlink && follows {
                symlinks += 1;
                if symlinks > MAX_SYMLINKS {
                    return Err(Errno::LOOP);
                }
                let target = fs::readlinkat(&here, "", Vec::new())?;
                at.pop();
                found = self.enter(as_path(target.as_bytes()), at, &mut ahead)?;
            }
        }
        Ok(found)
    }

    /// Puts a path's parts on the stack `ahead`, first on top, moves `at` to where they start, and describes that.
    fn enter(
        &self,
        path: &Path,
        at: &mut PathBuf,
        ahead: &mut Vec<OsString>,
    ) -> rustix::io::Result<Option<Meta>> {
        let mut path = path;
        if path.is_absolute() {
            let workspace = &self.cell.as_ref().ok_or(Errno::XDEV)?.workspace;
            (*at, path) = path.strip_prefix(workspace).map_or(("/".into(), path), |inner| ("".into(), inner));
        }
        let parts =
            path.components().rev().filter(|it| !matches!(it, Component::CurDir | Component::RootDir));
        ahead.extend(parts.map(|part| part.as_os_str().into()));
        Meta::of(self.open_on_the_way(at)?).map(Some)
    }

    /// Opens a resolved path only to look at it, which a root that is not widened may do in its cell too.
    fn open_on_the_way(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW;
        let (Some(cell), Ok(inner)) = (&self.cell, path.strip_prefix("/")) else {
            return self.open_resolved(path, flags);
        };
        let opened = beneath(&cell.dir, inner, flags, ResolveFlags::NO_SYMLINKS)?;
        cell.admit(&opened).map(|()| opened)
    }
}

impl Entry {
    /// Refuses to change a file that lacks the owner's write bit. The kernel would not refuse: a rename needs no
    /// permission on the file that it replaces.
    pub fn refuse_read_only(&self) -> Result<()> {
        let is_read_only = |meta: &Meta| meta.kind == FileKind::File && meta.mode & 0o200 == 0;
        let Some(Meta { mode, .. }) = self.found.filter(is_read_only) else { return Ok(()) };
        let message = format_args!("{} is read-only: its mode is {mode:04o}", show(&self.path));
        let next = "If it is meant to change, run `chmod u+w` on it first.";
        Err(path_error(Code::Denied, &self.path, message, next).with_retry(Retry::AfterChange))
    }
}

impl From<OwnedFd> for Root {
    fn from(dir: OwnedFd) -> Self {
        Self { dir, grafts: Vec::new(), cell: None, is_wide: false, path_rules: PathRules::default() }
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }
}

/// Opens `path`, close-on-exec, without leaving `dir`; EXDEV if it would. An empty path is `dir` itself.
pub fn beneath(
    dir: impl AsFd,
    path: &Path,
    flags: OFlags,
    resolve: ResolveFlags,
) -> rustix::io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let resolve = resolve | ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    (0..RETRIES)
        .map(|_| match fs::openat2(&dir, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve) {
            Err(Errno::NOSYS) => fallback::open(dir.as_fd(), path.as_os_str().as_bytes(), flags, resolve),
            opened => opened,
        })
        .find(|opened| !matches!(opened, Err(Errno::AGAIN | Errno::INTR)))
        .unwrap_or(Err(Errno::AGAIN))
}

impl Meta {
    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.kind == FileKind::Directory
    }

    /// The inode, size and mtime, one of which differs once a file has been written to or replaced.
    pub fn version(&self) -> (u64, u64, i64) {
        (self.inode, self.size, self.modified_ns)
    }

    /// `fstat` of a descriptor.
    pub fn of(fd: impl AsFd) -> rustix::io::Result<Self> {
        fs::fstat(fd).map(Self::from)
    }

    /// Describes one name in a directory, without following it.
    pub fn at(dir: impl AsFd, name: &OsStr) -> rustix::io::Result<Self> {
        fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).map(Self::from)
    }
}

impl From<fs::Stat> for Meta {
    #[allow(clippy::unnecessary_cast, reason = "the field types differ between architectures")]
    fn from(stat: fs::Stat) -> Self {
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => FileKind::File,
            FileType::Directory => FileKind::Directory,
            FileType::Symlink => FileKind::Symlink,
            FileType::Fifo => FileKind::Fifo,
            FileType::Socket => FileKind::Socket,
            FileType::CharacterDevice | FileType::BlockDevice => FileKind::Device,
            FileType::Unknown => FileKind::Unspecified,
        };
        Self {
            kind,
            mode: stat.st_mode & 0o7777,
            size: stat.st_size as u64,
            modified_ns: nanoseconds(stat.st_mtime as i64, stat.st_mtime_nsec as i64),
            changed_ns: nanoseconds(stat.st_ctime as i64, stat.st_ctime_nsec as i64),
            inode: stat.st_ino,
            links: stat.st_nlink as u64,
            uid: stat.st_uid,
            gid: stat.st_gid,
        }
    }
}

/// Joins seconds and nanoseconds, saturating.
pub fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.saturating_mul(1_000_000_000).saturating_add(fraction)
}

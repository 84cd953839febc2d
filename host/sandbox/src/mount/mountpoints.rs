//! The one walk that makes a mount point or a symlink in a cell.
//!
//! It has the launcher's privilege, and commands may have put anything in the way. So it opens one name at a time
//! by descriptor, follows no symlink, and lets the [`Backing`] of each directory decide what is made there.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd::committer::MOUNT_POINT_TIME;
use execd_policy::plan::{Backing, OWN};
use execd_policy::{CellPath, SCRATCH};
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use crate::path;
use crate::user::User;

pub enum MountPoints<'a> {
    /// In the tree `root`, which no command has seen yet. The plan says which backing the path lies `within`.
    New { root: &'a OwnedFd, user: &'a User, within: Backing },
    /// In the cell that this process has entered, which shows the `real` trees of the machine.
    Live { user: &'a User, real: &'a [CellPath] },
}

/// Where the walk stands.
struct Position {
    fd: OwnedFd,
    path: PathBuf,
    backing: Backing,
    /// The top of the read-only scratch mount that it is on in a live cell: the root, or execd's own files.
    sealed: Option<&'static str>,
}

impl MountPoints<'_> {
    /// Opens a path to mount a file of this `kind` on, making what is missing.
    pub fn open(&self, path: &CellPath, kind: FileType) -> io::Result<OwnedFd> {
        Ok(self.walk(path, Some(kind))?.fd)
    }

    /// Makes a symlink, unless the name is taken or the cell shows the machine's own directory there.
    pub fn link(&self, link: &CellPath, target: &Path) -> io::Result<()> {
        let (parent, name) = link.parent().zip(link.file_name()).ok_or(Errno::INVAL)?;
        if matches!(self, Self::Live { real, .. } if real.iter().any(|tree| link.starts_with(tree))) {
            return Ok(());
        }
        let dir = self.walk(parent, Some(FileType::Directory))?;
        match self.create(&dir, name, |dir, _| rustix::fs::symlinkat(target, dir, name)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made,
        }
    }

    /// The same, in the place of an empty mount point, or of a symlink that a launcher made and that leads elsewhere.
    pub fn relink(&self, link: &CellPath, target: &Path) -> io::Result<()> {
        let (parent, name) = link.parent().zip(link.file_name()).ok_or(Errno::INVAL)?;
        if let Ok(dir) = self.walk(parent, None)
            && let Ok(found) = rustix::fs::statat(&dir.fd, name, AtFlags::SYMLINK_NOFOLLOW)
        {
            let is_marked = found.st_mtime == MOUNT_POINT_TIME;
            match rustix::fs::readlinkat(&dir.fd, name, []) {
                Ok(old) if old.as_bytes() == target.as_os_str().as_bytes() => {}
                Ok(_) if is_marked || dir.backing == Backing::Scratch => {
                    rustix::fs::unlinkat(dir.writable()?, name, AtFlags::empty())?;
                }
                Err(_) if is_marked => _ = rustix::fs::unlinkat(&dir.fd, name, AtFlags::REMOVEDIR),
                _ => {}
            }
        }
        self.link(link, target)
    }

    /// Removes a mount point from a scratch filesystem, where it would read as an empty file or directory.
    pub fn remove(&self, path: &CellPath) -> io::Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let dir = self.walk(parent, None)?;
        if dir.backing == Backing::Scratch { path::unlink_if_empty(dir.writable()?, name) } else { Ok(()) }
    }

    /// With no `kind`, it looks for a directory and makes nothing.
    fn walk(&self, path: &Path, kind: Option<FileType>) -> io::Result<Position> {
        let (fd, backing, sealed) = match self {
            Self::New { root, within, .. } => (root.try_clone()?, *within, None),
            Self::Live { .. } => match path::open("/".as_ref())? {
                root if super::is_read_only(&root)? => (root, Backing::Scratch, Some("/")),
                image => (image, Backing::Real, None),
            },
        };
        let mut at = Position { fd, path: "/".into(), backing, sealed };
        let mut names = path.iter().skip(1).peekable();
        while let Some(name) = names.next() {
            let wanted = kind.filter(|_| names.peek().is_none()).unwrap_or(FileType::Directory);
            at.fd = self.step(&at, name, wanted, kind.is_some())?;
            at.path.push(name);
            if let Self::Live { real, .. } = self
                && super::is_mount_root(&at.fd)?
            {
                let is_scratch = SCRATCH.iter().any(|it| at.path == Path::new(it));
                let is_scratch = is_scratch && real.iter().all(|it| **it != at.path);
                at.sealed = Some(OWN).filter(|it| at.path == Path::new(it));
                at.backing = if is_scratch || at.sealed.is_some() { Backing::Scratch } else { Backing::Real };
            }
        }
        Ok(at)
    }

    fn step(&self, dir: &Position, name: &OsStr, wanted: FileType, may_make: bool) -> io::Result<OwnedFd> {
        if let Some(found) = path::open_existing(&dir.fd, name)? {
            let stat = rustix::fs::fstat(&found)?;
            let (kind, mode) = (FileType::from_raw_mode(stat.st_mode), Mode::from_raw_mode(stat.st_mode));
            let fits = !kind.is_symlink() && kind.is_dir() == wanted.is_dir();
            // In the private home, what an earlier command did must not keep every later cell from starting.
            match (dir.backing, fits) {
                (Backing::Private | Backing::Image, true) if kind.is_dir() && !mode.contains(Mode::XUSR) => {
                    let unlock = || rustix::fs::chmod(path::by_descriptor(&found), mode | Mode::RWXU);
                    (stat.st_uid == self.user().uid).then(unlock).transpose()?;
                    return Ok(found);
                }
                (_, true) => return Ok(found),
                (Backing::Private, false) => {
                    let aside = format!("moved-aside-{}", execd_proto::fresh_id());
                    rustix::fs::renameat(&dir.fd, name, &dir.fd, aside)?;
                }
                // An earlier cell had the workspace elsewhere.
                (Backing::Image, false) if kind.is_symlink() && stat.st_mtime == MOUNT_POINT_TIME => {
                    rustix::fs::unlinkat(&dir.fd, name, AtFlags::empty())?;
                }
                (_, false) => return Err(io::Error::other("something else is at that path")),
            }
        }
        if may_make {
            self.create(dir, name, |dir, mode| make(dir, name, wanted, mode))?;
        }
        path::open_at(&dir.fd, name, OFlags::PATH)
    }

    fn create(
        &self,
        dir: &Position,
        name: &OsStr,
        make: impl Fn(&OwnedFd, Mode) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        let (user, usual) = (self.user(), Mode::from_raw_mode(0o755));
        let marked = || marking(&dir.fd, name, || make(&dir.fd, usual));
        Ok(match (dir.backing, self) {
            // Not writable, so that a write beside the workspace fails and is not silently lost.
            (Backing::Scratch, _) => make(&dir.writable()?, Mode::from_raw_mode(0o555)),
            (Backing::Private | Backing::Image, _) => marked().and_then(|()| {
                let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
                rustix::fs::chownat(&dir.fd, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
            }),
            (Backing::Real, Self::New { .. }) => Err(Errno::NOENT),
            // Only what a command could make itself. In a live cell the private home and an image count as real too.
            (Backing::Real, Self::Live { .. }) => user.acting(marked)?,
        }?)
    }

    fn user(&self) -> &User {
        let (Self::New { user, .. } | Self::Live { user, .. }) = self;
        user
    }
}

impl Position {
    fn writable(&self) -> io::Result<OwnedFd> {
        let Some(top) = self.sealed else { return self.fd.try_clone() };
        let inside = Path::new(".").join(self.path.strip_prefix(top).map_err(io::Error::other)?);
        path::open_at(super::writable(&path::open(top.as_ref())?)?, inside, OFlags::PATH)
    }
}

/// Has `make` make `name`, and marks that as no work of a command's. `dir` keeps its own mark.
fn marking(dir: &OwnedFd, name: &OsStr, make: impl Fn() -> rustix::io::Result<()>) -> rustix::io::Result<()> {
    let time = Timespec { tv_sec: MOUNT_POINT_TIME, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    let mark = |name| rustix::fs::utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW);
    let was_marked = rustix::fs::fstat(dir)?.st_mtime == MOUNT_POINT_TIME;
    make().and_then(|()| mark(name))?;
    if was_marked { mark(".".as_ref()) } else { Ok(()) }
}

/// Makes a directory, or an empty file for any other kind.
pub(super) fn make(dir: &OwnedFd, name: &OsStr, kind: FileType, mode: Mode) -> rustix::io::Result<()> {
    match kind {
        FileType::Directory => rustix::fs::mkdirat(dir, name, mode),
        // Once its mount has gone, a shell would run an empty program with success.
        _ => rustix::fs::mknodat(dir, name, FileType::RegularFile, mode & Mode::from_raw_mode(0o666), 0),
    }
}

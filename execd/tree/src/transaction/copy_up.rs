//! Making a directory of an overlay wholly upper, so that it can be renamed.
//!
//! Without `redirect_dir`, an overlay refuses to rename a directory that a lower layer has, even to exchange it with
//! a copy. [`CopyUp::make_movable`] therefore rebuilds it under its own name:
//!
//! 1. `survey` copies each entry up where it is. This takes the time and the disk space, and nobody sees it.
//! 2. A [`Record`] of the directories is logged, and their empty twins are made in a work directory.
//! 3. `shift` renames each entry into its twin, so open files stay the same files. Only now does the tree look
//!    incomplete.
//! 4. The top twin is renamed over the emptied directory.
//! 5. `settle` shifts back whatever is still in the work directory, and restores modes and times.
//!
//! Step 5 also follows a failure, and [`CopyUp::open`] runs it after a crash.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use execd_policy::PathRules;
use prost::Message;
use rustix::fs::{self, AtFlags, CWD, Gid, Mode, OFlags, RenameFlags, ResolveFlags, Uid, XattrFlags};
use rustix::fs::{Stat, Timespec, Timestamps, renameat_with as rename};
use rustix::io::{Errno, Result};

use super::dirs::Dirs;
use super::inherit::{ACL, XATTR_BYTES, copy_xattrs};
use super::{MODE_BITS, workdir};
use crate::dir::{self, WITHIN};
use crate::errors::if_exists;
use crate::parallel::lock;
use crate::path::{as_path, is_staged, rescued_name, split, staged_name, to_bytes};
use crate::root::{Meta, Root, beneath, nanoseconds};

const OVERLAYFS: fs::FsWord = 0x794c_7630;
const DEFAULT_ACL: &str = "system.posix_acl_default";
/// The top twin's name in the work directory.
const TWIN: &str = "twin";
/// How often a directory is emptied, if others keep making entries in it.
const PASSES: usize = 4;
/// How often one that waits for its turn checks that it is still wanted.
const RECHECK: Duration = Duration::from_millis(100);

/// Makes directories movable, on any overlay that this process can write to.
pub struct CopyUp {
    /// Holds a [`Record`] for each work directory, under the same name.
    records: OwnedFd,
    workspace: PathBuf,
    rules: PathRules,
    /// The directories being worked on. None lies in another.
    busy: Mutex<Vec<PathBuf>>,
    freed: Condvar,
}

/// All that `settle` needs. This is a stored format, so its tags are fixed.
#[derive(Clone, PartialEq, Message)]
struct Record {
    /// The top directory's absolute path.
    #[prost(bytes, tag = "1")]
    path: Vec<u8>,
    /// The directories that get a twin, parents first.
    #[prost(message, repeated, tag = "2")]
    dirs: Vec<Original>,
}

#[derive(Clone, PartialEq, Message)]
struct Original {
    /// From the top directory.
    #[prost(bytes, tag = "1")]
    path: Vec<u8>,
    #[prost(uint32, tag = "2")]
    mode: u32,
    #[prost(int64, tag = "3")]
    accessed_ns: i64,
    #[prost(int64, tag = "4")]
    modified_ns: i64,
}

/// A directory's place in [`CopyUp::busy`].
struct Turn<'a>(&'a CopyUp, &'a Path);

impl CopyUp {
    /// Puts back what a crash left half moved. `records` is a directory that outlasts this process, and `rules` are
    /// those of the directory `workspace`.
    pub fn open(records: impl AsFd, workspace: PathBuf, rules: PathRules) -> std::io::Result<Self> {
        let records = open_dir(records, "".as_ref())?;
        let this = Self { records, workspace, rules, busy: Mutex::default(), freed: Condvar::new() };
        for work in dir::names(&this.records)?.iter().filter(|name| is_staged(name.as_encoded_bytes())) {
            let log = File::from(beneath(&this.records, work.as_ref(), OFlags::RDONLY, WITHIN)?);
            let log = crate::data::read_whole(&log, u64::MAX).ok_or(Errno::IO)?;
            let mut rest = &log[..];
            let whole = std::iter::from_fn(|| Record::decode_length_delimited(&mut rest).ok());
            this.settle(&whole.last().unwrap_or_default(), work.as_ref())?;
        }
        Ok(this)
    }

    /// Makes the directory at `path` movable, if it is not and may be made so. It looks the same afterwards. `path` is
    /// absolute and has no symlink. The copying stops once it is no longer `wanted`.
    ///
    /// It fails only if the disk does. Any other obstacle is left for rename(2) to report.
    pub fn make_movable(&self, path: &Path, wanted: impl Fn() -> bool) -> Result<()> {
        match self.take_turn(path, &wanted).and_then(|_turn| self.rebuild(path, &wanted)) {
            Err(errno @ (Errno::NOSPC | Errno::DQUOT | Errno::IO)) => Err(errno),
            _ => Ok(()),
        }
    }

    fn take_turn<'a>(&'a self, path: &'a Path, wanted: &dyn Fn() -> bool) -> Result<Turn<'a>> {
        let mut busy = lock(&self.busy);
        while busy.iter().any(|other| other.starts_with(path) || path.starts_with(other)) {
            busy = self.freed.wait_timeout(busy, RECHECK).unwrap_or_else(PoisonError::into_inner).0;
            if !wanted() {
                return Err(Errno::CANCELED);
            }
        }
        busy.push(path.into());
        Ok(Turn(self, path))
    }

    fn rebuild(&self, path: &Path, wanted: &dyn Fn() -> bool) -> Result<()> {
        let (parent, name) = open_parent(path)?;
        self.check_rules(path)?;
        let top = fs::fstat(beneath(&parent, name, OFlags::PATH | OFlags::DIRECTORY, WITHIN)?)?;
        if fs::fstatfs(&parent)?.f_type != OVERLAYFS || is_upper(&parent, name.as_os_str(), &top)? {
            return Ok(());
        }
        let work = &PathBuf::from(staged_name());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut log = File::from(fs::openat(&self.records, work, flags, Mode::RUSR | Mode::WUSR)?);
        let mut append =
            |record: &Record| log.write_all(&record.encode_length_delimited_to_vec()).map_err(errno);
        let mut record = Record { path: to_bytes(path), dirs: Vec::new() };
        let mut rebuild = || {
            append(&record)?;
            workdir::make(work, &mut Dirs::new(&parent))?;
            // The work directory is not empty, so this fails. It gets as far as EXDEV only if the directory may be
            // moved: it is no mount point, holds no mask, and so on.
            match rename(&parent, name, &parent, work, RenameFlags::empty()) {
                Err(Errno::XDEV) => {}
                Err(errno) => return Err(errno),
                Ok(()) => return rename(&parent, work, &parent, name, RenameFlags::NOREPLACE),
            }
            let dirs = self.survey(&open_dir(&parent, name)?, path, &top, wanted)?;
            let surveyed = Record { path: to_bytes(path), dirs };
            append(&surveyed)?;
            record = surveyed;
            replace(&parent, name, &work.join(TWIN), &record.dirs)
        };
        let rebuilt = rebuild();
        self.settle(&record, work).and(rebuilt)
    }

    /// A mask covers only what was there when the last command started, so the rules are asked as well.
    fn check_rules(&self, path: &Path) -> Result<()> {
        let obstacle = path.strip_prefix(&self.workspace).ok().and_then(|path| self.rules.obstacle(path));
        obstacle.map_or(Ok(()), |_| Err(Errno::BUSY))
    }

    /// Copies up all that is beneath `top`, and lists the directories that cannot be moved whole. It refuses a mount
    /// point.
    fn survey(
        &self,
        top: &OwnedFd,
        path: &Path,
        stat: &Stat,
        wanted: &dyn Fn() -> bool,
    ) -> Result<Vec<Original>> {
        let (mut dirs, mut listed) =
            (vec![Original::new("".as_ref(), stat)], HashSet::from([PathBuf::new()]));
        let visit = |dir: &OwnedFd, inner: &Path, name: &OsStr, is_dir: bool| {
            if !wanted() {
                return Err(Errno::CANCELED);
            }
            self.check_rules(&path.join(inner).join(name))?;
            let entry = if_exists(beneath(dir, name.as_ref(), OFlags::PATH | OFlags::NOFOLLOW, WITHIN))?;
            let Some(entry) = entry.filter(|_| listed.contains(inner)) else { return Ok(()) };
            let stat = fs::fstat(entry)?;
            let is_upper = if_exists(is_upper(dir, name, &stat))?.unwrap_or(true);
            // Moving a directory writes its `..`.
            if is_dir && !(is_upper && stat.st_mode & 0o200 != 0) {
                dirs.push(Original::new(&inner.join(name), &stat));
                listed.insert(inner.join(name));
            }
            Ok(())
        };
        dir::walk(top, visit).map_err(|(_, errno)| errno)?;
        Ok(dirs)
    }

    /// Leaves the directory whole and the work directory gone, from any point on the way. On a full disk it may fail, and
    /// the record then stays for the next start.
    fn settle(&self, Record { path, dirs }: &Record, work: &Path) -> Result<()> {
        // A record that was cut short has no path.
        if !path.is_empty()
            && let Some((parent, name)) = if_exists(open_parent(as_path(path)))?
        {
            let twin = &work.join(TWIN);
            let shifted = shift(&parent, twin, name, dirs).and_then(|()| remove_dir(&parent, twin));
            match shifted {
                Ok(()) => {}
                Err(errno @ (Errno::NOSPC | Errno::DQUOT)) => return Err(errno),
                // Someone has taken an entry's name meanwhile. Both are kept.
                Err(_) => {
                    let rescued = rename(&parent, twin, &parent, rescued_name(work), RenameFlags::NOREPLACE);
                    if_exists(rescued).map_err(|_| Errno::IO)?;
                }
            }
            dirs.iter().rev().for_each(|dir| _ = dir.restore(&parent, name));
            let _ = workdir::remove(work, &mut Dirs::new(&parent));
        }
        fs::unlinkat(&self.records, work, AtFlags::empty())
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.0.busy).retain(|path| path != self.1);
        self.0.freed.notify_all();
    }
}

impl Original {
    fn new(path: &Path, stat: &Stat) -> Self {
        let accessed_ns = nanoseconds(stat.st_atime as _, stat.st_atime_nsec as _);
        let Meta { mode, modified_ns, .. } = Meta::from(*stat);
        Self { path: to_bytes(path), mode: mode & MODE_BITS, accessed_ns, modified_ns }
    }

    fn under(&self, top: &Path) -> PathBuf {
        top.iter().chain(as_path(&self.path)).collect()
    }

    /// Makes its twin, and leaves both open to their owner.
    fn duplicate(&self, parent: &Root, top: &Path, twin_top: &Path) -> Result<()> {
        let (original, twin) = (open_dir(parent, &self.under(top))?, self.under(twin_top));
        let (home, name) = split(&twin);
        crate::umask::under(Some(0), self.mode | 0o700, |mode| {
            fs::mkdirat(open_dir(parent, home)?, name, mode)
        })?;
        let twin = File::from(open_dir(parent, &twin)?);
        let (old, new) = (Meta::of(&original)?, Meta::of(&twin)?);
        if (old.uid, old.gid) != (new.uid, new.gid) {
            fs::fchown(&twin, Some(Uid::from_raw(old.uid)), Some(Gid::from_raw(old.gid)))?;
        }
        // It may have inherited ACLs that the original lacks.
        [ACL, DEFAULT_ACL].iter().for_each(|acl| _ = fs::fremovexattr(&twin, *acl));
        if !copy_xattrs(&original, &twin).map_err(errno)? {
            return Err(Errno::OPNOTSUPP);
        }
        let mut acl = vec![0; XATTR_BYTES];
        if let Ok(length) = fs::fgetxattr(&original, DEFAULT_ACL, &mut acl[..]) {
            fs::fsetxattr(&twin, DEFAULT_ACL, &acl[..length], XattrFlags::empty())?;
        }
        set_mode(&twin, self.mode | 0o700).and_then(|()| set_mode(&original, self.mode | 0o700))
    }

    fn restore(&self, parent: &Root, top: &Path) -> Result<()> {
        let dir = open_dir(parent, &self.under(top))?;
        let times =
            Timestamps { last_access: time(self.accessed_ns), last_modification: time(self.modified_ns) };
        set_mode(&dir, self.mode).and_then(|()| fs::futimens(&dir, &times))
    }
}

/// Moves all that `top` holds into twins, and puts those in its place.
fn replace(parent: &Root, top: &Path, twin: &Path, dirs: &[Original]) -> Result<()> {
    dirs.iter().try_for_each(|dir| dir.duplicate(parent, top, twin))?;
    let pass = |_| {
        shift(parent, top, twin, dirs)?;
        rename(open_dir(parent, split(twin).0)?, TWIN, parent, top, RenameFlags::empty())
    };
    (0..PASSES).map(pass).find(|done| *done != Err(Errno::NOTEMPTY)).unwrap_or(Err(Errno::NOTEMPTY))
}

/// Moves the entries of each of `dirs` from under one top to under the other, and removes the emptied directories
/// beneath the first. An entry whose name is taken stays, as each that has a twin does.
fn shift(parent: &Root, from: &Path, to: &Path, dirs: &[Original]) -> Result<()> {
    for dir in dirs {
        let Some(source) = if_exists(open_dir(parent, &dir.under(from)))? else { continue };
        let target = open_dir(parent, &dir.under(to))?;
        for name in dir::names(&source)? {
            match rename(&source, &name, &target, &name, RenameFlags::NOREPLACE) {
                Err(Errno::EXIST | Errno::NOENT) => {}
                moved => moved?,
            }
        }
    }
    dirs.iter().skip(1).rev().try_for_each(|dir| remove_dir(parent, &dir.under(from)))
}

/// Copies an entry up, by giving it the time that it has. Says whether no lower layer has a part in it.
fn is_upper(dir: impl AsFd, name: &OsStr, stat: &Stat) -> Result<bool> {
    let last_access = Timespec { tv_sec: stat.st_atime as _, tv_nsec: stat.st_atime_nsec as _ };
    let times =
        Timestamps { last_access, last_modification: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT } };
    match fs::utimensat(&dir, name, &times, AtFlags::SYMLINK_NOFOLLOW) {
        // Another user's is copied up when it is moved.
        Err(Errno::PERM) => Ok(false),
        // A merged directory has one link. So has every directory on btrfs, where more is rebuilt than need be.
        touched => touched.and_then(|()| Meta::at(dir, name)).map(|it| !it.is_dir() || it.links != 1),
    }
}

fn open_parent(path: &Path) -> Result<(Root, &Path)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok((fs::openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?.into(), name.as_ref()))
}

fn open_dir(top: impl AsFd, path: &Path) -> Result<OwnedFd> {
    beneath(top, path, OFlags::RDONLY | OFlags::DIRECTORY, WITHIN)
}

fn remove_dir(parent: &Root, path: &Path) -> Result<()> {
    let (home, name) = split(path);
    if_exists(open_dir(parent, home).and_then(|home| fs::unlinkat(home, name, AtFlags::REMOVEDIR))).map(drop)
}

/// A chmod would clear an inherited set-group-id bit, so it is made only if need be.
fn set_mode(dir: impl AsFd, mode: u32) -> Result<()> {
    if Meta::of(&dir)?.mode & MODE_BITS == mode { Ok(()) } else { fs::fchmod(dir, Mode::from_raw_mode(mode)) }
}

fn time(ns: i64) -> Timespec {
    super::step::modified_at(ns).last_modification
}

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

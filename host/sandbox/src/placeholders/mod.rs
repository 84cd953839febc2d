//! What is put where a protected path is missing, so that there is something to mount on.
//!
//! A [`Placeholder`] is made and removed with the owner's rights, and stays if anyone has put something in it.
//! Removing one unmounts it in every cell, of any host, so each cell holds a lock while it needs one. For git's that
//! is a lock on a directory above, in [`Placeholders`], since there can be hundreds. A setting's is locked itself,
//! since a grant can lift one at any time.

mod exclusions;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use execd_policy::HostPath;
use execd_policy::settings::PLACEHOLDER_TIME;
use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{AtFlags, CWD, FileType, FlockOperation, Mode, OFlags, Timespec, Timestamps, flock};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub use self::exclusions::Exclusion;
use crate::path;

/// The kinds, each of which git and editors take for nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placeholder {
    /// An empty directory.
    Directory,
    /// An empty directory that is marked by its modification time, for the settings of an agent or editor.
    Setting,
    /// An empty file.
    EmptyFile,
    /// A `commondir` that names its own directory. Git refuses an empty one.
    CommonDir,
    /// Not executable, and fails in any interpreter. An empty one would succeed.
    Script,
}

impl Placeholder {
    /// `None` for a directory.
    fn content(self) -> Option<&'static [u8]> {
        match self {
            Self::Directory | Self::Setting => None,
            Self::EmptyFile => Some(b""),
            // libgit2 takes a bare `.` for the current directory.
            Self::CommonDir => Some(b"./\n"),
            Self::Script => Some(b") This script is missing. A cell of execd holds its place.\n"),
        }
    }

    /// Opens `name` in `dir`, making this placeholder if it is missing. `None` if no command could make it either.
    pub fn open(self, dir: &OwnedFd, name: &Path) -> io::Result<Option<OwnedFd>> {
        if let Some(found) = path::open_existing(dir, name)? {
            return Ok(Some(found));
        }
        match self.make(dir, name) {
            Ok(()) | Err(Errno::EXIST | Errno::ROFS) => path::open_existing(dir, name),
            Err(Errno::NOTDIR) if self == Self::Setting => Ok(None),
            // The directory's owner could change its mode.
            Err(Errno::ACCESS) if rustix::fs::fstat(dir)?.st_uid != rustix::process::geteuid().as_raw() => {
                Ok(None)
            }
            Err(errno) => Err(errno.into()),
        }
    }

    fn make(self, dir: &OwnedFd, name: &Path) -> rustix::io::Result<()> {
        let mode = Mode::from_raw_mode(0o644);
        match self.content() {
            None if self == Self::Setting => Self::Directory.make(dir, name).and_then(|()| {
                let time = Timespec { tv_sec: PLACEHOLDER_TIME, tv_nsec: 0 };
                let times = Timestamps { last_access: time, last_modification: time };
                rustix::fs::utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW)
            }),
            None => rustix::fs::mkdirat(dir, name, Mode::from_raw_mode(0o755)),
            Some([]) => rustix::fs::mknodat(dir, name, FileType::RegularFile, mode, 0),
            Some(content) => make_whole(dir, name, content, mode),
        }
    }

    /// Whether the file at `path` is this placeholder, with nothing put in it.
    fn is_at(self, path: &Path) -> bool {
        self.content().is_some_and(|content| path::holds(CWD, path, content))
    }

    /// Removes it from `path`, unless it has been filled or, if it is a setting's, another cell has it locked.
    pub fn remove(self, path: &Path) -> Option<()> {
        let is_free = |dir: &OwnedFd| flock(dir, FlockOperation::NonBlockingLockExclusive).is_ok();
        let _lock = if self == Self::Setting { Some(open_setting(path).filter(is_free)?) } else { None };
        let is_dir = self.content().is_none();
        let how = if is_dir { AtFlags::REMOVEDIR } else { self.is_at(path).then(AtFlags::empty)? };
        rustix::fs::unlinkat(path::open(path.parent()?).ok()?, path.file_name()?, how).ok()
    }
}

/// Makes a file that the owner's git never finds empty.
fn make_whole(dir: &OwnedFd, name: &Path, content: &[u8], mode: Mode) -> rustix::io::Result<()> {
    let write = |path: &str, how: OFlags| {
        let mut file =
            File::from(rustix::fs::openat(dir, path, how | OFlags::WRONLY | OFlags::CLOEXEC, mode)?);
        file.write_all(content)
            .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
            .map(|()| file)
    };
    let link = |file: File| rustix::fs::linkat(file, "", dir, name, AtFlags::EMPTY_PATH);
    match write(".", OFlags::TMPFILE).and_then(link) {
        made @ (Ok(()) | Err(Errno::EXIST)) => made,
        // That needs Linux 6.10, and not every file system has it. A draft stays behind if the launcher is killed.
        Err(_) => {
            let draft = format!("{}.lock", execd_proto::fresh_id());
            write(&draft, OFlags::CREATE | OFlags::EXCL)
                .and_then(|_| rustix::fs::renameat(dir, &draft, dir, name))
                .inspect_err(|_| _ = rustix::fs::unlinkat(dir, &draft, AtFlags::empty()))
        }
    }
}

/// Opens a [`Placeholder::Setting`], if that is what is at `path`. A shared flock(2) on it keeps it there.
pub fn open_setting(path: &Path) -> Option<OwnedFd> {
    open_dir(path).filter(|dir| rustix::fs::fstat(dir).is_ok_and(|it| it.st_mtime == PLACEHOLDER_TIME))
}

/// One cell's placeholders for git's files. Use it with the owner's rights, on a thread that may block.
#[derive(Default)]
pub struct Placeholders {
    paths: BTreeMap<HostPath, Placeholder>,
    exclusions: BTreeSet<Exclusion>,
    /// Directories with an OFD read lock, which on a directory can make nobody wait.
    locks: BTreeMap<PathBuf, OwnedFd>,
}

impl Placeholders {
    /// Takes the locks for these, and adds their ignore rules. A launcher makes the placeholders themselves.
    pub fn add(&mut self, root: &Path, more: Vec<(HostPath, Placeholder)>, exclusions: Vec<Exclusion>) {
        self.paths.extend(more);
        self.exclusions.extend(exclusions);
        for exclusion in &self.exclusions {
            let path = &exclusion.placeholder;
            let is_ours =
                path.symlink_metadata().is_err() || self.paths.get(path).is_some_and(|it| it.is_at(path));
            // Without its rule a placeholder still protects.
            let _ = if is_ours { exclusion.add() } else { exclusion.remove() };
        }
        let dirs: BTreeSet<_> = self.paths.keys().map(|path| lock_for(root, path)).collect();
        // All are locked anew, since the owner may have replaced a directory.
        let lock = |dir: &OwnedFd| fcntl(dir, FcntlArg::F_OFD_SETLK(&whole_file(libc::F_RDLCK))).is_ok();
        self.locks =
            dirs.into_iter().filter_map(|dir| Some((dir.into(), open_dir(dir).filter(lock)?))).collect();
    }

    /// Removes those that no other cell needs, and that nobody has put anything in.
    pub fn remove(mut self, root: &Path) {
        // The owner may have moved the workspace.
        let locks = std::mem::take(&mut self.locks).into_iter();
        let moved: BTreeMap<_, _> =
            locks.filter_map(|(dir, lock)| Some((dir, path::current(&lock)?))).collect();
        for (path, placeholder) in self.paths.iter().rev() {
            let was = lock_for(root, path);
            let dir = moved.get(was).map_or(was, |now| now);
            if let (true, Ok(inner)) = (is_unlocked(dir), path.strip_prefix(was)) {
                placeholder.remove(&dir.join(inner));
            }
        }
        for exclusion in self.exclusions.iter().filter(|it| is_unlocked(lock_for(root, &it.placeholder))) {
            let _ = exclusion.remove();
        }
    }
}

/// The directory to lock for `path`. It is the same whichever of a repository's worktrees or submodules is `root`.
fn lock_for<'a>(root: &'a Path, path: &'a Path) -> &'a Path {
    let is_git_dir = |dir: &&Path| dir.as_os_str().as_encoded_bytes().ends_with(b".git");
    path.ancestors().skip(1).filter(is_git_dir).last().unwrap_or(root)
}

fn is_unlocked(dir: &Path) -> bool {
    let mut lock = whole_file(libc::F_WRLCK);
    open_dir(dir).is_some_and(|dir| fcntl(dir, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok())
        && i32::from(lock.l_type) == libc::F_UNLCK
}

fn whole_file(kind: i32) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

fn open_dir(dir: &Path) -> Option<OwnedFd> {
    path::open_at(CWD, dir, OFlags::RDONLY | OFlags::DIRECTORY).ok()
}

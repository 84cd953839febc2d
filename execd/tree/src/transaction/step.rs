//! The steps of a commit: how each is made, how to tell from the tree whether it was, and how to undo it.
//!
//! These types are also the journal's format, so their tags are fixed.

use std::os::fd::AsRawFd;
use std::path::Path;

use execd_proto::{Code, Error, Result};
use rustix::fs::{self, AtFlags, Mode, OFlags, Timespec, Timestamps};
use rustix::io::{self, Errno};

use super::MODE_BITS;
use super::dirs::Dirs;
use super::put::Put;
use super::stamp::{CHANGED, LeasedEntry, confirm};
use crate::errors::{WithErrno, changed_meanwhile, os_error, path_error};
use crate::path::{as_path, show};
use crate::root::{Meta, READ};

#[derive(Clone, PartialEq, prost::Oneof)]
pub(super) enum Step {
    #[prost(message, tag = "1")]
    MoveAside(MoveAside),
    #[prost(message, tag = "2")]
    Rmdir(Rmdir),
    #[prost(message, tag = "3")]
    Put(Put),
    #[prost(message, tag = "4")]
    Chmod(Set),
    #[prost(message, tag = "5")]
    Touch(Set),
}

/// Moves an old entry aside.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct MoveAside {
    #[prost(bytes, tag = "1")]
    pub path: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub aside: Vec<u8>,
    #[prost(uint64, tag = "3")]
    pub inode: u64,
    #[prost(bool, tag = "4")]
    pub is_dir: bool,
    /// The stamp that a deleted entry must have, if writes to it matter.
    #[prost(fixed64, optional, tag = "5")]
    pub expected: Option<u64>,
}

/// Removes an empty directory.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Rmdir {
    #[prost(bytes, tag = "1")]
    pub path: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub inode: u64,
    #[prost(uint32, tag = "3")]
    pub mode: u32,
}

/// Changes a mode or a time.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Set {
    #[prost(bytes, tag = "1")]
    pub path: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub inode: u64,
    #[prost(int64, tag = "3")]
    pub old: i64,
    #[prost(int64, tag = "4")]
    pub new: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    /// It was never made, or has been undone.
    NotMade,
    Made,
    /// Someone else has changed the path, so its state is not known.
    Disturbed,
}

/// Why a step failed.
#[derive(Debug)]
pub(super) struct StepError {
    pub errno: Errno,
    /// It displaced the wrong entry, and could not put that back.
    pub made: bool,
}

impl From<Errno> for StepError {
    fn from(errno: Errno) -> Self {
        Self { errno, made: false }
    }
}

impl Step {
    /// The path that this step changes.
    pub fn path(&self) -> &Path {
        as_path(match self {
            Self::MoveAside(MoveAside { path, .. }) | Self::Rmdir(Rmdir { path, .. }) => path,
            Self::Chmod(Set { path, .. }) | Self::Touch(Set { path, .. }) => path,
            Self::Put(put) => &put.to,
        })
    }

    pub fn as_put(&self) -> Option<&Put> {
        if let Self::Put(put) = self { Some(put) } else { None }
    }

    pub fn make(&self, dirs: &mut Dirs) -> std::result::Result<(), StepError> {
        let path = self.path();
        match self {
            Self::MoveAside(take) => take.make(dirs),
            Self::Rmdir(_) => Ok(dirs.rmdir(path)?),
            Self::Put(put) => put.make(dirs),
            Self::Chmod(set) => Ok(chmod(dirs, path, set.new as u32)?),
            Self::Touch(set) => match dirs.stat(path)? {
                // Someone has written to it. Setting an older mtime would hide that from git and make.
                now if !now.is_dir() && now.modified_ns != set.old => Err(CHANGED.into()),
                _ => Ok(touch(dirs, path, set.new)?),
            },
        }
    }

    /// Where the entry is that a step which was made has displaced, and the stamp that it should have.
    pub fn displaced(&self, dirs: &mut Dirs) -> Option<(&Path, u64)> {
        match self {
            Self::MoveAside(take) => take.expected.map(|expected| (as_path(&take.aside), expected)),
            Self::Put(put) => put.expected.map(|expected| (put.displaced(dirs), expected)),
            _ => None,
        }
    }

    /// The last check of a step, once all are made.
    pub fn confirm(&self, dirs: &mut Dirs) -> io::Result<()> {
        self.displaced(dirs).map_or(Ok(()), |(path, expected)| confirm(path, expected, dirs))
    }

    /// The error for a step that could not be made or confirmed.
    pub fn explain(&self, errno: Errno) -> Error {
        let verb = match self {
            Self::MoveAside(_) => "move or remove",
            Self::Rmdir(_) => "remove",
            Self::Put(put) if put.origin.is_empty() => "write",
            Self::Put(_) => "complete the move to",
            Self::Chmod(_) => "change the mode of",
            Self::Touch(_) => "change the time of",
        };
        match errno {
            // Planning ruled these out, so someone else has changed the tree since.
            CHANGED
            | Errno::NOENT
            | Errno::EXIST
            | Errno::NOTEMPTY
            | Errno::NOTDIR
            | Errno::ISDIR
            | Errno::LOOP => changed_meanwhile(self.path()),
            Errno::XDEV => crosses_mounts(self.path()),
            _ => os_error(verb, self.path(), errno),
        }
    }

    /// Works out whether this step was made, from what `look` finds at each path. Every later step must have been
    /// undone.
    pub fn progress(&self, mut look: impl FnMut(&Path) -> Result<Option<Meta>>) -> Result<Progress> {
        let here = look(self.path())?;
        let is_here = |inode| here.is_some_and(|meta| meta.inode == inode);
        let mut inode_at = |path: &[u8]| -> Result<_> {
            Ok(if path.is_empty() { None } else { look(as_path(path))?.map(|meta| meta.inode) })
        };
        Ok(match self {
            Self::MoveAside(take) => match inode_at(&take.aside)? {
                Some(_) => Progress::Made,
                None if here.is_some() => Progress::NotMade,
                _ => Progress::Disturbed,
            },
            Self::Rmdir(rmdir) if is_here(rmdir.inode) => Progress::NotMade,
            Self::Rmdir(_) => Progress::Made,
            Self::Put(put) if [inode_at(&put.from)?, inode_at(&put.origin)?].contains(&Some(put.inode)) => {
                Progress::NotMade
            }
            Self::Put(put) if is_here(put.inode) => Progress::Made,
            // The old inode's number identifies it only if the step has a backup name. Otherwise it may have been freed
            // and reused.
            Self::Put(put) if !put.backup.is_empty() && put.replaces.is_some_and(is_here) => {
                Progress::NotMade
            }
            Self::Put(_) => Progress::Disturbed,
            Self::Chmod(set) => match here.filter(|_| is_here(set.inode)).map(|meta| i64::from(meta.mode)) {
                Some(mode) if mode == set.new => Progress::Made,
                Some(mode) if mode != set.old => Progress::Disturbed,
                _ => Progress::NotMade,
            },
            Self::Touch(set) if is_here(set.inode) && here.is_some_and(|it| it.modified_ns == set.new) => {
                Progress::Made
            }
            Self::Touch(_) => Progress::NotMade,
        })
    }

    /// Undoes a step that was made. It fails rather than undo what someone else has done since.
    pub fn undo(&self, dirs: &mut Dirs) -> io::Result<()> {
        let path = self.path();
        match self {
            Self::MoveAside(take) => dirs.rename(as_path(&take.aside), path, false),
            Self::Rmdir(rmdir) => {
                let (dir, name) = dirs.parent(path)?;
                match fs::mkdirat(dir, name, Mode::from_raw_mode(rmdir.mode & MODE_BITS)) {
                    // A recovery that was cut off has made it.
                    Err(Errno::EXIST) if dirs.stat(path)?.is_dir() => {}
                    made => made?,
                }
                chmod(dirs, path, rmdir.mode)
            }
            Self::Put(put) => put.undo(dirs),
            Self::Chmod(set) => chmod(dirs, path, set.old as u32),
            Self::Touch(set) => touch(dirs, path, set.old),
        }
    }
}

impl MoveAside {
    fn make(&self, dirs: &mut Dirs) -> std::result::Result<(), StepError> {
        let (path, aside) = (as_path(&self.path), as_path(&self.aside));
        // A directory's stamp needs a walk, so it is checked only once, by `confirm`.
        let expected = self.expected.filter(|_| !self.is_dir);
        let leased =
            expected.map(|expected| LeasedEntry::planned(path, self.inode, expected, dirs)).transpose()?;
        dirs.rename(path, aside, false)?;
        let as_planned = match &leased {
            Some(leased) => leased.is_at(aside, dirs),
            // Someone may have just replaced the file with a directory, which the clean-up would delete recursively.
            None => self.is_dir || !dirs.stat(aside).is_ok_and(|meta| meta.is_dir()),
        };
        if as_planned {
            return Ok(());
        }
        Err(StepError { errno: CHANGED, made: dirs.rename(aside, path, false).is_err() })
    }
}

pub(super) fn chmod(dirs: &mut Dirs, path: &Path, mode: u32) -> io::Result<()> {
    let mode = Mode::from_raw_mode(mode & MODE_BITS);
    match dirs.open(path, READ) {
        // An unreadable entry can only be opened with O_PATH, which fchmod refuses. Go through /proc, since chmod by
        // name would follow a symlink that a command put there.
        Err(Errno::ACCESS) => {
            let entry = dirs.open(path, OFlags::PATH)?;
            fs::chmod(format!("/proc/self/fd/{}", entry.as_raw_fd()), mode)
        }
        opened => fs::fchmod(opened?, mode),
    }
}

pub(super) fn touch(dirs: &mut Dirs, path: &Path, ns: i64) -> io::Result<()> {
    let (dir, name) = dirs.parent(path)?;
    fs::utimensat(dir, name, &modified_at(ns), AtFlags::SYMLINK_NOFOLLOW)
}

/// The times that set an mtime, and leave the atime.
pub fn modified_at(ns: i64) -> Timestamps {
    let last_access = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };
    let (tv_sec, tv_nsec) = (ns.div_euclid(1_000_000_000), ns.rem_euclid(1_000_000_000) as _);
    Timestamps { last_access, last_modification: Timespec { tv_sec, tv_nsec } }
}

fn crosses_mounts(path: &Path) -> Error {
    let message = format_args!(
        "cannot change {} in one step: that would cross a mount, such as .git, or move a directory that an \
         overlay cannot move",
        show(path)
    );
    path_error(Code::Unsupported, path, message, "Run `mv` or `rm -r` as a command, which work file by file.")
        .with_errno(Errno::XDEV)
}

//! The step that moves an entry into place.
//!
//! It replaces with RENAME_EXCHANGE, so whatever it displaces is kept under the new entry's temporary name. Where
//! the file system has no exchange, the old entry is first linked or renamed to a backup name.

use std::fs::File;
use std::path::Path;

use execd_proto::FileKind;
use rustix::io::{self, Errno};

use super::copy::copy_stamp;
use super::dirs::Dirs;
use super::inherit::Reuse;
use super::stamp::{CHANGED, LeasedEntry, stamp};
use super::step::StepError;
use crate::data::hash_file;
use crate::path::as_path;
use crate::root::{Meta, READ};

/// This is also the journal's format, so its tags are fixed.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Put {
    #[prost(bytes, tag = "1")]
    pub from: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub to: Vec<u8>,
    #[prost(uint64, tag = "3")]
    pub inode: u64,
    /// The hash of a file that was written.
    #[prost(bytes, tag = "4")]
    pub hash: Vec<u8>,
    /// The inode that it is to replace.
    #[prost(uint64, optional, tag = "5")]
    pub replaces: Option<u64>,
    /// Where that is kept if there is no exchange.
    #[prost(bytes, tag = "6")]
    pub backup: Vec<u8>,
    /// The path of a moved entry before the commit. Empty for a new entry.
    #[prost(bytes, tag = "7")]
    pub origin: Vec<u8>,
    /// For a copy, the sum of its pieces' [`copy_stamp`]s.
    #[prost(fixed64, optional, tag = "8")]
    pub copy_stamp: Option<u64>,
    /// The stamp that the replaced entry must have, if writes to it matter.
    #[prost(fixed64, optional, tag = "9")]
    pub expected: Option<u64>,
    #[prost(message, optional, tag = "10")]
    pub reuse: Option<Reuse>,
}

impl Put {
    fn paths(&self) -> [&Path; 3] {
        [&self.from, &self.to, &self.backup].map(|it| as_path(it))
    }

    pub fn make(&self, dirs: &mut Dirs) -> Result<(), StepError> {
        let [from, to, _] = self.paths();
        let Some(inode) = self.replaces else { return Ok(dirs.rename(from, to, false)?) };
        let leased =
            self.expected.map(|expected| LeasedEntry::planned(to, inode, expected, dirs)).transpose()?;
        self.replace(dirs)?;
        let displaced = self.displaced(dirs);
        let as_planned = match &leased {
            Some(leased) => leased.is_at(displaced, dirs),
            // Someone may have just replaced the file with a directory, which the clean-up would delete recursively.
            None => !dirs.stat(displaced).is_ok_and(|meta| meta.is_dir()),
        };
        if as_planned { Ok(()) } else { Err(StepError { errno: CHANGED, made: self.undo(dirs).is_err() }) }
    }

    fn replace(&self, dirs: &mut Dirs) -> io::Result<()> {
        let [from, to, backup] = self.paths();
        match dirs.exchange(to, from) {
            Err(Errno::OPNOTSUPP) if self.origin.is_empty() && dirs.link(to, backup).is_ok() => {
                dirs.rename(from, to, true)
            }
            // The path is empty for a moment. If this stops half way, `salvage` fills it again.
            Err(Errno::OPNOTSUPP) => {
                dirs.rename(to, backup, false).and_then(|()| dirs.rename(from, to, false))
            }
            exchanged => exchanged,
        }
    }

    /// Where the entry that this step has replaced is.
    pub fn displaced(&self, dirs: &mut Dirs) -> &Path {
        let [from, _, backup] = self.paths();
        if dirs.stat(from).is_ok() { from } else { backup }
    }

    /// The temporary name of the old inode, if this step's file is a stand-in for it.
    pub fn reused(&self, dirs: &mut Dirs) -> Option<&Path> {
        let aside = &self.reuse.as_ref()?.aside;
        Some(if aside.is_empty() { self.displaced(dirs) } else { as_path(aside) })
    }

    /// Puts back what was displaced. Someone may write during this too, so it is checked as the step was.
    pub fn undo(&self, dirs: &mut Dirs) -> io::Result<()> {
        let ([from, to, backup], is_new) = (self.paths(), self.origin.is_empty());
        let leased = is_new.then(|| LeasedEntry::new(to, dirs)).transpose()?;
        let inode = dirs.stat(to)?.inode;
        if is_new && (inode != self.inode || !self.is_as_built(to, dirs)?) {
            return Err(CHANGED);
        }
        let exchanges = self.replaces.is_some() && self.displaced(dirs) == from;
        match self.replaces {
            Some(_) if exchanges => dirs.exchange(to, from)?,
            Some(_) if is_new => return dirs.rename(backup, to, true),
            Some(_) => return dirs.rename(to, from, false).and_then(|()| dirs.rename(backup, to, false)),
            None => dirs.rename(to, from, false)?,
        }
        let Some(leased) = leased else { return Ok(()) };
        if leased.is_at(from, dirs) && (!leased.meta.is_dir() || self.is_as_built(from, dirs) == Ok(true)) {
            return Ok(());
        }
        if exchanges { dirs.exchange(to, from) } else { dirs.rename(from, to, false) }.and(Err(CHANGED))
    }

    /// After a commit that did not land, restores a backup, and returns the temporary names that hold someone else's
    /// data.
    pub fn salvage(&self, dirs: &mut Dirs) -> Vec<&Path> {
        let [from, to, backup] = self.paths();
        if self.replaces.is_some() && !self.backup.is_empty() {
            let _ = dirs.rename(backup, to, false);
        }
        let names = [self.origin.is_empty().then_some(from), self.expected.map(|_| backup)];
        let is_theirs = |path: &&Path| {
            dirs.stat(path).is_ok_and(|meta| meta.inode != self.inode && Some(stamp(meta)) != self.expected)
                && self.is_as_built(path, dirs) != Ok(true)
        };
        names.into_iter().flatten().filter(is_theirs).collect()
    }

    /// Whether the new entry, now at `path`, is exactly as the transaction built it.
    fn is_as_built(&self, path: &Path, dirs: &mut Dirs) -> io::Result<bool> {
        if let Some(mut left) = self.copy_stamp {
            dirs.visit(path, |meta| left = left.wrapping_sub(copy_stamp(meta)))?;
            return Ok(left == 0);
        }
        Ok(match dirs.stat(path)?.kind {
            FileKind::Directory => dirs.names(path)?.next().is_none(),
            FileKind::File => {
                let file = File::from(dirs.open(path, READ)?);
                hash_file(&file, Meta::of(&file)?.size).is_ok_and(|hash| hash.as_bytes()[..] == self.hash)
            }
            _ => self.hash.is_empty(),
        })
    }
}

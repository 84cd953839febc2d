//! The step that moves an entry into place.
//!
//! It replaces by exchange, so what it displaces is kept under the new entry's working name, whatever that turns out
//! to be. Where the file system has no exchange, the old entry gets a second name first.

use std::fs::File;
use std::path::Path;

use execd_proto::FileKind;
use rustix::io::{self, Errno};

use super::copy::seal;
use super::dirs::Dirs;
use super::inherit::Reuse;
use super::seen::{CHANGED, Held, stamp};
use super::step::Halt;
use crate::files::data::hash_file;
use crate::files::lease;
use crate::files::path::as_path;
use crate::files::root::Meta;

/// This is also the journal's format, so its tags are fixed.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Put {
    #[prost(bytes, tag = "1")]
    pub from: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub to: Vec<u8>,
    #[prost(uint64, tag = "3")]
    pub inode: u64,
    /// The content of a file that was written.
    #[prost(bytes, tag = "4")]
    pub hash: Vec<u8>,
    /// The inode that it is to replace.
    #[prost(uint64, optional, tag = "5")]
    pub replaces: Option<u64>,
    /// Where that is kept if there is no exchange.
    #[prost(bytes, tag = "6")]
    pub backup: Vec<u8>,
    /// Where an entry that is not new was before the commit.
    #[prost(bytes, tag = "7")]
    pub origin: Vec<u8>,
    /// The sum of the seals of a copy's pieces.
    #[prost(fixed64, optional, tag = "8")]
    pub seal: Option<u64>,
    /// The stamp of what it is to replace, if that matters.
    #[prost(fixed64, optional, tag = "9")]
    pub seen: Option<u64>,
    #[prost(message, optional, tag = "10")]
    pub reuse: Option<Reuse>,
}

impl Put {
    fn paths(&self) -> [&Path; 3] {
        [&self.from, &self.to, &self.backup].map(|it| as_path(it))
    }

    pub fn make(&self, dirs: &mut Dirs) -> Result<(), Halt> {
        let [from, to, _] = self.paths();
        let Some(inode) = self.replaces else { return Ok(dirs.rename(from, to, false)?) };
        let held = self.seen.map(|seen| Held::planned(to, inode, seen, dirs)).transpose()?;
        self.replace(dirs)?;
        let displaced = self.displaced(dirs);
        let as_planned = match &held {
            Some(held) => held.is_at(displaced, dirs),
            // A directory that has just taken a file's place must not be deleted with all that it holds.
            None => !dirs.stat(displaced).is_ok_and(|meta| meta.is_dir()),
        };
        if as_planned { Ok(()) } else { Err(Halt { errno: CHANGED, made: self.take_back(dirs).is_err() }) }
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

    /// Where the inode is that this step's file stands in for.
    pub fn reused(&self, dirs: &mut Dirs) -> Option<&Path> {
        let aside = &self.reuse.as_ref()?.aside;
        Some(if aside.is_empty() { self.displaced(dirs) } else { as_path(aside) })
    }

    /// Puts back what was displaced. Someone may save during this too, so it is checked as the step was.
    pub fn take_back(&self, dirs: &mut Dirs) -> io::Result<()> {
        let ([from, to, backup], is_new) = (self.paths(), self.origin.is_empty());
        let held = is_new.then(|| Held::new(to, dirs)).transpose()?;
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
        let Some(held) = held else { return Ok(()) };
        if held.is_at(from, dirs) && (!held.meta.is_dir() || self.is_as_built(from, dirs) == Ok(true)) {
            return Ok(());
        }
        if exchanges { dirs.exchange(to, from) } else { dirs.rename(from, to, false) }.and(Err(CHANGED))
    }

    /// Of a commit that did not land, gives the working names that hold something of someone else's.
    pub fn salvage(&self, dirs: &mut Dirs) -> Vec<&Path> {
        let [from, to, backup] = self.paths();
        if self.replaces.is_some() && !self.backup.is_empty() {
            let _ = dirs.rename(backup, to, false);
        }
        let names = [self.origin.is_empty().then_some(from), self.seen.map(|_| backup)];
        let is_theirs = |path: &&Path| {
            dirs.stat(path).is_ok_and(|meta| meta.inode != self.inode && Some(stamp(meta)) != self.seen)
                && self.is_as_built(path, dirs) != Ok(true)
        };
        names.into_iter().flatten().filter(is_theirs).collect()
    }

    /// Whether the new entry, which is at `path`, holds nothing of someone else's.
    fn is_as_built(&self, path: &Path, dirs: &mut Dirs) -> io::Result<bool> {
        if let Some(mut left) = self.seal {
            dirs.visit(path, |meta| left = left.wrapping_sub(seal(meta)))?;
            return Ok(left == 0);
        }
        Ok(match dirs.stat(path)?.kind {
            FileKind::Directory => dirs.names(path)?.next().is_none(),
            FileKind::File => {
                let file = File::from(dirs.open(path, lease::FLAGS)?);
                hash_file(&file, Meta::of(&file)?.size).is_ok_and(|hash| hash.as_bytes()[..] == self.hash)
            }
            _ => self.hash.is_empty(),
        })
    }
}

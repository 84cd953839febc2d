//! The one way that files change: any number of operations beneath a root, landing all or not at all.
//!
//! A commit writes down the names that it will use, builds what is new under those names, writes down its
//! steps, and only then touches what others can see. Each step is one system call that can be taken back.
//! What a step displaces is kept to the end, and if anyone has written to it meanwhile, all are taken back.
//! Nothing here knows of requests, and the caller keeps two commits on one root from overlapping.

mod copy;
mod dirs;
mod finish;
mod inherit;
mod journal;
mod plan;
mod put;
mod renumber;
mod seen;
mod settle;
mod stage;
mod step;
#[cfg(test)]
mod tests;
mod workdir;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use execd_proto::{Code, Error, Result};
use rustix::io::Errno;

pub(crate) use self::copy::{Piece, Shape};
use self::dirs::Dirs;
pub(crate) use self::dirs::{count_removable, entries, entries_beneath};
use self::finish::Finish;
pub(crate) use self::inherit::copy_xattrs;
pub use self::journal::journal_file;
pub(crate) use self::journal::{Journal, KEPT_REPLIES, KEPT_REPLY_BYTES};
use self::plan::Plan;
use super::data::Data;
use super::errors::{changed_meanwhile, os_error};
use super::path::{encode, is_staged, show, to_bytes};
use super::root::{Entry, Meta, Root};
use crate::ledger::Receipt;

/// The mode bits that are ever written. A set-id file in a root-owned workspace would be a way out of the cell.
pub(crate) const MODE_BITS: u32 = 0o1777;

/// Something to put at a path. Missing parents are made.
///
/// It replaces what the entry found, of any kind; a directory only if the transaction also empties it.
pub(crate) enum New {
    /// A regular file. It keeps the mode, owner, group, ACL and user xattrs of the file `like`, which the
    /// transaction deletes, or else of the file that it replaces.
    File {
        data: Data,
        mode: NewMode,
        like: Option<Entry>,
    },
    /// A directory. One that is there already stays, with its contents.
    Directory,
    Symlink {
        target: Vec<u8>,
    },
    /// An entry of any kind and then all that it holds, parents first. It is built whole, and lands in one step.
    Copy(Vec<Piece>),
    /// What is at another path now.
    Moved {
        from: Entry,
    },
}

/// The mode of a file that is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NewMode {
    /// What it had, or 0666 less the umask.
    Keep,
    Exact(u32),
    /// As `Keep`, then executable by those who can read it, or by nobody. This is all that git's modes say.
    Executable(bool),
}

impl NewMode {
    /// The mode for a file that would otherwise have `kept`.
    pub fn applied_to(self, kept: u32) -> u32 {
        MODE_BITS
            & match self {
                Self::Keep => kept,
                Self::Exact(mode) => mode,
                Self::Executable(true) => kept | 0o100 | (kept & 0o044) >> 2,
                Self::Executable(false) => kept & !0o111,
            }
    }
}

/// How to delete a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delete {
    /// Itself only. A directory must be empty, or be emptied by the transaction.
    Entry,
    /// Itself, and then the directories that this leaves empty, as git does.
    AndPrune,
    /// With all that it holds. Ask [`count_removable`] first.
    Tree,
}

/// Operations to be committed together, in any order. A path can be both deleted and put.
///
/// The commit is refused with `conflict` if a path is no longer what its [`Entry`] found.
#[derive(Default)]
pub(crate) struct Transaction {
    /// Sorted, which puts a directory before what is in it.
    nodes: BTreeMap<PathBuf, Node>,
    finishes: BTreeMap<PathBuf, Finish>,
    despite_writers: bool,
    umask: Option<u32>,
    /// Counts the pieces that have been copied.
    copied: Arc<AtomicU64>,
}

/// All that happens at one path.
#[derive(Default)]
struct Node {
    found: Option<Meta>,
    /// The stamp that what was found must still have when it has been replaced or deleted.
    seen: Option<u64>,
    leaves: Option<Leaves>,
    put: Option<New>,
    mode: Option<u32>,
    modified_ns: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Leaves {
    Deleted(Delete),
    Moved,
}

/// What will be at each path that is put, once the commit has landed.
#[derive(Default)]
pub(crate) struct Report(HashMap<PathBuf, Placed>);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placed {
    /// The mode on disk.
    pub mode: u32,
    /// A regular file's size.
    pub size: u64,
    /// A regular file's hash, or a copy's fingerprint.
    pub hash: Option<blake3::Hash>,
    /// The file that it replaces has other hard links, which keep the old content.
    pub hard_link_split: bool,
    /// A copy, as it was built.
    pub copy: Option<Meta>,
}

impl Report {
    /// What is put at a resolved path; all zero if nothing is.
    pub fn at(&self, path: &Path) -> Placed {
        self.0.get(path).copied().unwrap_or_default()
    }
}

impl Transaction {
    /// Says that the operations do not depend on what the files hold, so one that is kept open for writing, such as
    /// a log, is replaced or deleted all the same.
    pub fn ignore_writers(&mut self) {
        self.despite_writers = true;
    }

    /// Has new files and directories made under this umask, and not the process's.
    pub fn set_umask(&mut self, umask: Option<u32>) {
        self.umask = umask;
    }

    pub fn count_copies_in(&mut self, counter: Arc<AtomicU64>) {
        self.copied = counter;
    }

    pub fn put(&mut self, at: &Entry, new: New) -> Result<()> {
        if at.path.iter().any(|name| is_staged(name.as_encoded_bytes())) {
            let message = format_args!("{} has a name that execd keeps for its own use", show(&at.path));
            return Err(Error::invalid(message, "Choose another name."));
        }
        if let New::Moved { from } = &new {
            once(&mut self.node(from)?.leaves, Leaves::Moved, from)?;
        }
        if let New::Copy(pieces) = &new {
            for piece in pieces.iter().filter(|piece| matches!(piece.shape, Shape::Directory)) {
                self.finish_directory(&piece.path, Some(piece.mode), Some(piece.modified_ns));
            }
        }
        once(&mut self.node(at)?.put, new, at)
    }

    pub fn delete(&mut self, at: &Entry, how: Delete) -> Result<()> {
        once(&mut self.node(at)?.leaves, Leaves::Deleted(how), at)
    }

    /// Sets the mode of what is at a path once all else has landed. A symlink has none.
    pub fn set_mode(&mut self, at: &Entry, mode: u32) -> Result<()> {
        once(&mut self.node(at)?.mode, mode & MODE_BITS, at)
    }

    /// Sets the modification time of what is at a path once all else has landed.
    pub fn set_modified(&mut self, at: &Entry, ns: i64) -> Result<()> {
        once(&mut self.node(at)?.modified_ns, ns, at)
    }

    /// Gives a directory a mode and a time at the very end, when no working name is left in it.
    pub fn finish_directory(&mut self, path: &Path, mode: Option<u32>, modified_ns: Option<i64>) {
        let finish = self.finish(path);
        finish.mode = mode.or(finish.mode);
        finish.modified_ns = modified_ns.or(finish.modified_ns);
    }

    /// Opens a directory that has `mode` to its owner while the commit runs.
    pub fn unlock_directory(&mut self, path: &Path, mode: u32) {
        self.finish(path).locked = Some(mode);
    }

    fn finish(&mut self, path: &Path) -> &mut Finish {
        self.finishes
            .entry(path.into())
            .or_insert_with(|| Finish { path: to_bytes(path), ..Finish::default() })
    }

    fn node(&mut self, at: &Entry) -> Result<&mut Node> {
        if at.path.as_os_str().is_empty() {
            let message = "the workspace's own directory cannot be replaced, moved or removed";
            return Err(Error::new(Code::Denied, message, "Name a path inside it."));
        }
        Ok(self.nodes.entry(at.path.clone()).or_insert_with(|| Node { found: at.found, ..Node::default() }))
    }

    /// Says whether the operations fit the tree and each other, and changes nothing.
    pub fn check(self, root: &Root) -> Result<()> {
        Plan::new(self, &mut Dirs::new(root)).map(drop)
    }

    /// Lands all operations, or none. `conclude` is called before anything lands; the journal keeps its
    /// receipt if and only if the change took effect.
    pub fn commit<T>(
        self,
        root: &Root,
        journal: &mut Journal,
        conclude: impl FnOnce(&Report) -> Result<(T, Receipt)>,
    ) -> Result<T> {
        let dirs = &mut Dirs::new(root);
        // Without lasting inode numbers, a recovery could not tell whether an exchange was made.
        dirs.may_exchange = !journal.has_passing_inodes();
        let mut plan = Plan::new(self, dirs)?;
        dirs.hold_spare().map_err(|errno| os_error("change", Path::new("."), errno))?;
        journal.begin(&plan.names)?;
        let staged = make_workdirs(&mut plan, journal, dirs).and_then(|()| stage::stage(&plan, dirs));
        let prepared = staged.and_then(|(steps, report)| {
            let (result, receipt) = conclude(&report)?;
            journal.prepare(&steps, receipt)?;
            verify(&plan, dirs)?;
            Ok((steps, result))
        });
        let (steps, result) = prepared.inspect_err(|_| settle::abandon(&plan.names, journal, dirs))?;
        // An upload is still open for writing, and would be taken for someone else's writer.
        plan.nodes.clear();
        settle::land(&plan.names, &steps, journal, dirs).map(|()| result)
    }
}

fn make_workdirs(plan: &mut Plan, journal: &mut Journal, dirs: &mut Dirs) -> Result<()> {
    plan.names.finishes.iter().try_for_each(|finish| finish.unlock(dirs))?;
    let make =
        |(dir, path): &(PathBuf, PathBuf)| workdir::make(dir, dirs).map_err(|errno| (errno, path.clone()));
    match plan.workdirs.values().try_for_each(make) {
        // Deleting must work on a full disk, even in git's sight.
        Err((Errno::NOSPC | Errno::DQUOT, _)) if plan.staged.is_empty() => {
            settle::abandon(&plan.names, journal, dirs);
            plan.choose_names(false);
            journal.begin(&plan.names)?;
            make_workdirs(plan, journal, dirs)
        }
        made => made.map_err(|(errno, path)| os_error("change", &path, errno)),
    }
}

fn once<T>(slot: &mut Option<T>, value: T, at: &Entry) -> Result<()> {
    if slot.replace(value).is_none() {
        return Ok(());
    }
    let message = format_args!("{} is changed twice", show(&at.path));
    Err(Error::invalid(message, "Make one change to each path.").with_detail("path", encode(&at.path)))
}

/// Checks that each path is what the caller saw, so that most conflicts are found before anything shows.
fn verify(plan: &Plan, dirs: &mut Dirs) -> Result<()> {
    // Staging changes a directory's size and time.
    let facts = |meta: Meta| {
        let content = (!plan.despite_writers && !meta.is_dir()).then_some(meta.version());
        (meta.kind, content)
    };
    for (path, node) in &plan.nodes {
        if node.found.is_some() && dirs.look(path)?.map(facts) != node.found.map(facts) {
            return Err(changed_meanwhile(path));
        }
    }
    Ok(())
}

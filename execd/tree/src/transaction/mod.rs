//! The one way that files change: any number of operations beneath a root, which land all together or not at all.
//!
//! A caller fills a [`Transaction`] with operations on resolved [`Entry`]s. [`Transaction::commit`] then goes in
//! this order:
//!
//! 1. `plan` fits the operations to the tree, and chooses temporary names. The [`Journal`] logs those `Names`.
//! 2. `stage` builds each new entry under its temporary name, and lists the `Step`s. The journal logs them with the
//!    caller's [`Receipt`].
//! 3. `apply` makes the steps. Each is one reversible system call, and these are the first changes that others see.
//! 4. Every displaced entry is checked against its `stamp`. If someone wrote to one meanwhile, all steps are undone.
//! 5. The journal logs the `Verdict`, and the temporary names are removed.
//!
//! After a crash, [`Journal::open`] works out from the tree which steps were made. If all were, it goes on from 4, and
//! otherwise it undoes them. The caller keeps two commits on one root from overlapping.

mod apply;
mod copy;
mod copy_up;
mod dirs;
mod finish;
mod inherit;
mod journal;
mod plan;
mod put;
mod renumber;
mod stage;
mod stamp;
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

pub use self::copy::{Piece, Shape, clone_or_copy};
pub use self::copy_up::CopyUp;
use self::dirs::Dirs;
use self::finish::Finish;
pub use self::inherit::copy_xattrs;
pub use self::journal::{Journal, Receipt, journal_file};
pub(crate) use self::journal::{KEPT_REPLIES, KEPT_REPLY_BYTES};
use self::plan::Plan;
pub use self::step::modified_at;
use crate::data::Data;
use crate::errors::{changed_meanwhile, os_error, path_error};
use crate::path::{is_staged, show, to_bytes};
use crate::root::{Entry, Meta, Root};

/// The mode bits that are ever written. A set-id file in a root-owned workspace would be a way out of the cell.
pub const MODE_BITS: u32 = 0o1777;

/// Something to put at a path. Missing parents are made.
///
/// It replaces what the entry found, of any kind; a directory only if the transaction also empties it.
pub enum New {
    /// A regular file. It keeps the mode, owner, group, ACL and user xattrs of the file that it replaces.
    File {
        /// Its content.
        data: Data,
        /// Its mode.
        mode: NewMode,
        /// A file that the transaction deletes, whose attributes it keeps instead.
        like: Option<Entry>,
    },
    /// A directory. One that is there already stays, with its contents.
    Directory,
    /// A symlink with this target.
    Symlink(Vec<u8>),
    /// An entry of any kind and then all that it holds, parents first. It is built whole, and lands in one step.
    Copy(Vec<Piece>),
    /// The entry that is now at another path.
    Moved(Entry),
}

/// The mode of a file that is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewMode {
    /// What it had, or 0666 less the umask.
    Keep,
    /// These permission bits.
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
pub enum Delete {
    /// Itself only. A directory must be empty, or be emptied by the transaction.
    Entry,
    /// Itself, and then the directories that this leaves empty, as git does.
    AndPrune,
    /// With everything beneath it. Check with [`crate::dir::count_removable`] first.
    Tree,
}

/// Operations to be committed together, in any order. A path can be both deleted and put.
///
/// The commit is refused with `conflict` if a path is no longer what its [`Entry`] found.
#[derive(Default)]
pub struct Transaction {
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
    /// The stamp that the old entry must still have once it is displaced. `None` if writes to it do not matter.
    expected: Option<u64>,
    removal: Option<Removal>,
    put: Option<New>,
    mode: Option<u32>,
    modified_ns: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Removal {
    Deleted(Delete),
    Moved,
}

/// What will be at each path that is put, once the commit has landed.
#[derive(Default)]
pub struct Report(HashMap<PathBuf, Placed>);

/// What a commit puts at one path.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placed {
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

    /// Creates new files and directories under this umask, instead of the process's.
    pub fn set_umask(&mut self, umask: Option<u32>) {
        self.umask = umask;
    }

    /// Adds one to `counter` for each [`Piece`] that has been copied.
    pub fn count_copies_in(&mut self, counter: Arc<AtomicU64>) {
        self.copied = counter;
    }

    /// Puts something at a path.
    pub fn put(&mut self, at: &Entry, new: New) -> Result<()> {
        if at.path.iter().any(|name| is_staged(name.as_encoded_bytes())) {
            let message = format_args!("{} has a name that execd keeps for its own use", show(&at.path));
            return Err(Error::invalid(message, "Choose another name."));
        }
        if let New::Moved(from) = &new {
            once(&mut self.node(from)?.removal, Removal::Moved, from)?;
        }
        if let New::Copy(pieces) = &new {
            for piece in pieces.iter().filter(|piece| matches!(piece.shape, Shape::Directory)) {
                self.finish_directory(&piece.path, Some(piece.mode), Some(piece.modified_ns));
            }
        }
        once(&mut self.node(at)?.put, new, at)
    }

    /// Deletes what is at a path.
    pub fn delete(&mut self, at: &Entry, how: Delete) -> Result<()> {
        once(&mut self.node(at)?.removal, Removal::Deleted(how), at)
    }

    /// Sets the mode of what is at a path once all else has landed. A symlink has none.
    pub fn set_mode(&mut self, at: &Entry, mode: u32) -> Result<()> {
        once(&mut self.node(at)?.mode, mode & MODE_BITS, at)
    }

    /// Sets the modification time of what is at a path once all else has landed.
    pub fn set_modified(&mut self, at: &Entry, ns: i64) -> Result<()> {
        once(&mut self.node(at)?.modified_ns, ns, at)
    }

    /// Gives a directory a mode and a time at the very end, when no temporary name is left in it.
    pub fn finish_directory(&mut self, path: &Path, mode: Option<u32>, modified_ns: Option<i64>) {
        let finish = self.finish(path);
        finish.mode = mode.or(finish.mode);
        finish.modified_ns = modified_ns.or(finish.modified_ns);
    }

    /// Makes a directory whose mode is `mode` u+rwx while the commit runs.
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

    /// Checks that the operations fit the tree and each other, without changing anything.
    pub fn check(self, root: &Root) -> Result<()> {
        Plan::new(self, &mut Dirs::new(root)).map(drop)
    }

    /// Applies all operations, or none. `conclude` is called before any of them is visible. The journal keeps the
    /// receipt that it returns if and only if the change takes effect.
    pub fn commit<T>(
        self,
        root: &Root,
        journal: &mut Journal,
        conclude: impl FnOnce(&Report) -> Result<(T, Receipt)>,
    ) -> Result<T> {
        let dirs = &mut Dirs::new(root);
        // Without lasting inode numbers, a recovery could not tell whether an exchange was made.
        dirs.may_exchange = !journal.has_unstable_inodes();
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
        let (steps, result) = prepared.inspect_err(|_| apply::abandon(&plan.names, journal, dirs))?;
        // Close any uploads: they are open for writing, and would make taking a lease fail.
        plan.nodes.clear();
        apply::apply(&plan.names, &steps, journal, dirs).map(|()| result)
    }
}

fn make_workdirs(plan: &mut Plan, journal: &mut Journal, dirs: &mut Dirs) -> Result<()> {
    plan.names.finishes.iter().try_for_each(|finish| finish.unlock(dirs))?;
    let make =
        |(dir, path): &(PathBuf, PathBuf)| workdir::make(dir, dirs).map_err(|errno| (errno, path.clone()));
    match plan.workdirs.values().try_for_each(make) {
        // Deleting must work on a full disk. Do without work directories, although git then sees the temporary names.
        Err((Errno::NOSPC | Errno::DQUOT, _)) if plan.staged.is_empty() => {
            apply::abandon(&plan.names, journal, dirs);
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
    Err(path_error(Code::InvalidRequest, &at.path, message, "Make one change to each path."))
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

//! Merges git's state three ways, by value.
//!
//! [`role`] says which paths hold that state. [`merge`] reads them from three [`Side`]s and returns an [`Outcome`]:
//! the writes that take the source's changes into the target. It changes neither. The caller takes git's own locks
//! with [`lock`], checks that the target is as it was read, and applies the writes with those of ordinary files.
//!
//! Each `Repository` is merged in this order:
//!
//! 1. Each checkout's HEAD and operation in progress, which decide whether the rest can merge at all.
//! 2. The stash, and then the other refs. Where both sides moved one, the branch's commits are replayed.
//! 3. Each index, by entry.
//! 4. The reflogs, which must end at what was decided.
//! 5. A check that the target will hold every object that these name. What it would lack is added as a pack.
//!
//! Git runs only in a `Scratch` repository, which reads nothing of the branch's but objects.

mod bundle;
mod checkout;
pub mod fuzzing;
mod land_as;
mod layout;
mod locks;
mod moves;
mod objects;
mod reflog;
mod refs;
mod replay;
mod scratch;
mod sides;
mod staging;
#[cfg(test)]
mod tests;
mod unbundle;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use execd_proto::Result;

pub(super) use self::bundle::{Bundle, bundle};
pub(super) use self::land_as::land_as;
use self::layout::{Part, Place, place};
pub(super) use self::layout::{Role, TRANSIENT, role};
pub(super) use self::locks::{LOCK_TIMEOUT, Locks, lock, release_stale_locks};
pub(super) use self::moves::SET_ASIDE;
use self::refs::{Refs, Value};
pub(super) use self::replay::MAX_REPLAYED;
use self::scratch::Scratch;
pub(super) use self::scratch::TIMEOUT;
pub(super) use self::sides::MAX_BYTES;
use self::sides::Sides;
pub(super) use self::unbundle::unbundle;
use crate::git::GIT;

/// One of the three trees of a merge. Paths are relative to the workspace.
pub(super) trait Side {
    /// `None` if no regular file is there. `Code::Conflict` if what the base held is unknown.
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>>;
    /// The names in a directory, each with whether it is a directory. A missing directory has none.
    fn list(&self, dir: &Path) -> Result<Vec<(OsString, bool)>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    /// From the branch to the workspace.
    Commit { force: bool },
    /// From the workspace to the branch.
    Update { markers: bool },
    /// The same, taking only what needs no merge.
    Follow,
    /// From before a commit to the workspace, with what the commit left as the base.
    Undo { force: bool },
    /// From before some steps to the tree that they changed, with what they left as the base. History puts back the
    /// objects, so git is never run.
    Rewind { force: bool },
    /// From a stream to a new branch, which stands for the workspace.
    Import,
}

/// What running git takes. The directories are absolute and read-only.
#[derive(Default)]
pub(super) struct Git {
    /// Has the owner's identity and settings.
    pub env: BTreeMap<String, String>,
    pub workspace: PathBuf,
    /// The branch's merged view.
    pub branch: PathBuf,
    /// Where each has the common git directory that the sides call `.git`.
    pub workspace_git: PathBuf,
    pub branch_git: PathBuf,
    /// The checkout's own git directory: `.git` or `.git/worktrees/NAME`.
    pub own: PathBuf,
}

#[derive(Clone, Copy)]
pub(super) struct Merge<'a> {
    pub base: &'a dyn Side,
    pub source: &'a dyn Side,
    pub target: &'a dyn Side,
    /// The `State` files at which the source may differ from the base, and the `Object` files that the caller adds.
    pub paths: &'a [PathBuf],
    pub direction: Direction,
}

/// A file to put in the target, or with `None` a file or an emptied directory to delete.
pub(super) type Write = (PathBuf, Option<Vec<u8>>);

#[derive(Debug, Default)]
pub(super) struct Outcome {
    /// New objects first, then sorted by path.
    pub writes: Vec<Write>,
    /// Each with a sentence that shows both sides and the way on. If there are any, there are no writes.
    pub conflicts: Vec<(PathBuf, String)>,
    /// How many of the branch's commits were made again on the workspace's.
    pub replayed: u64,
    /// The refs that keep the commits which an update could not replay, separated by spaces.
    pub set_aside: String,
    /// The source changed the checkout's HEAD, the commit that it names, or what is staged.
    pub moved: bool,
    /// The source's HEAD names another git branch than the base's.
    pub switched: bool,
}

impl Direction {
    pub fn is_into_branch(self) -> bool {
        matches!(self, Self::Update { .. } | Self::Follow)
    }

    fn is_forced(self) -> bool {
        matches!(
            self,
            Self::Commit { force: true } | Self::Undo { force: true } | Self::Rewind { force: true }
        )
    }

    fn goes_back(self) -> bool {
        matches!(self, Self::Undo { .. } | Self::Rewind { .. })
    }

    /// Whether the target may lack an object of the source's. A branch is given all of the workspace's anyway.
    fn checks_objects(self) -> bool {
        matches!(self, Self::Commit { .. } | Self::Undo { .. } | Self::Import)
    }

    fn has_markers(self) -> bool {
        self == Self::Update { markers: true }
    }

    /// What a message calls the side that is not the workspace.
    fn other_side(self) -> &'static str {
        match self {
            Self::Undo { .. } => "the undo",
            Self::Rewind { .. } => "the rewind",
            _ => "the branch",
        }
    }

    /// The way on where `step` must come first. A commit has another.
    fn first_or_as(self, step: &str) -> String {
        match self {
            Self::Commit { .. } => format!("{step} first, or land the work as a new git branch with `--as`."),
            _ => format!("{step} first."),
        }
    }

    /// What to do about changes that do not merge.
    fn way_on(self) -> &'static str {
        match self {
            Self::Commit { .. } => {
                "Merge in the branch with `branch update --markers`, or land it as a git branch with `--as`."
            }
            Self::Update { .. } => {
                "With `--markers` the branch takes git's state, and its changes are uncommitted."
            }
            Self::Import => IMPORT_WAY_ON,
            Self::Follow => "Run `branch update` to merge them.",
            Self::Undo { .. } | Self::Rewind { .. } => "Take the change back with git, or use `--force`.",
        }
    }
}

impl Git {
    /// For a merge in which the branch stands for the workspace, and holds the objects of all sides.
    pub fn within_branch(&self) -> Self {
        let Self { env, branch, branch_git, own, .. } = self;
        let (workspace, workspace_git) = (branch.clone(), branch_git.clone());
        Self {
            env: env.clone(),
            workspace,
            branch: branch.clone(),
            workspace_git,
            branch_git: branch_git.clone(),
            own: own.clone(),
        }
    }

    /// Where the workspace has a path that the sides name.
    fn in_workspace(&self, path: &Path) -> PathBuf {
        path.strip_prefix(GIT).map_or_else(|_| self.workspace.join(path), |it| self.workspace_git.join(it))
    }

    fn in_branch(&self, path: &Path) -> PathBuf {
        path.strip_prefix(GIT).map_or_else(|_| self.branch.join(path), |it| self.branch_git.join(it))
    }
}

/// The common directory of each repository that has state among `paths`.
pub(super) fn changed_repositories(paths: &[PathBuf]) -> BTreeSet<&Path> {
    paths.iter().filter_map(|it| place(it)).filter(|it| it.role == Role::State).map(|it| it.common).collect()
}

pub(super) fn merge(git: &Git, merge: Merge) -> Result<Outcome> {
    let sides = Sides::new(merge);
    let mut outcome = Outcome::default();
    for common in changed_repositories(merge.paths) {
        let mut repository = Repository::new(git, &sides, common, &mut outcome);
        repository.merge()?;
        repository.finish()?;
    }
    if !outcome.conflicts.is_empty() {
        outcome.writes.clear();
    }
    Ok(outcome)
}

/// The merge of one repository, with its linked worktrees.
struct Repository<'a> {
    git: &'a Git,
    sides: &'a Sides<'a>,
    direction: Direction,
    /// Its common git directory.
    common: &'a Path,
    /// Its paths at which the source may have changed.
    changed: Vec<(&'a Path, Place<'a>)>,
    refs: Refs<'a>,
    scratch: OnceCell<Scratch>,
    /// In seconds. One time for all, so that a commit which is replayed for two refs gets one id.
    now: u64,
    /// The refs whose merged value is settled.
    decided: BTreeMap<PathBuf, Option<Value>>,
    /// The checkouts that take the workspace's index whole.
    reset: BTreeSet<PathBuf>,
    /// The objects that the target must hold with all that they reach, each with a file that will name it.
    needed: BTreeMap<String, PathBuf>,
    /// Commits that the workspace's refs name. It holds all that they reach.
    known: BTreeSet<String>,
    writes: BTreeMap<PathBuf, Option<Vec<u8>>>,
    outcome: &'a mut Outcome,
}

impl<'a> Repository<'a> {
    fn new(git: &'a Git, sides: &'a Sides<'a>, common: &'a Path, outcome: &'a mut Outcome) -> Self {
        let places = sides.merge.paths.iter().filter_map(|it| Some((it.as_path(), place(it)?)));
        let changed = places.filter(|(_, it)| it.common == common).collect();
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs());
        let (direction, refs) = (sides.merge.direction, Refs::new(sides, common));
        let (scratch, decided, reset, needed, known, writes) = Default::default();
        Self {
            git,
            sides,
            direction,
            common,
            changed,
            refs,
            scratch,
            now,
            decided,
            reset,
            needed,
            known,
            writes,
            outcome,
        }
    }

    fn merge(&mut self) -> Result<()> {
        let checkouts = self.checkouts()?;
        if checkouts.is_empty() {
            return Ok(());
        }
        let shallow = self.common.join("shallow");
        if self.sides.is_changed(&shallow) {
            self.take_whole(&shallow, vec![shallow.clone()])?;
        }
        for checkout in &checkouts {
            self.merge_checkout(checkout)?;
        }
        if !self.outcome.conflicts.is_empty() {
            return Ok(());
        }
        self.merge_stash()?;
        self.merge_refs(&checkouts)?;
        self.guard_checkouts()?;
        if !self.outcome.conflicts.is_empty() {
            return Ok(());
        }
        for checkout in &checkouts {
            self.merge_index(checkout)?;
        }
        self.merge_reflogs(&checkouts)?;
        for path in self.changed_in(Part::Note) {
            let note = self.sides.read(path)?;
            if note.is_pending() && !note.target_changed() {
                self.writes.insert(path.into(), note.source);
            }
        }
        Ok(())
    }

    /// Turns what was decided into the outcome's writes.
    fn finish(mut self) -> Result<()> {
        self.write_refs()?;
        if self.outcome.conflicts.is_empty() {
            self.supply_objects()?;
            self.sides.clear_directories(&mut self.writes)?;
            self.outcome.writes.extend(self.writes);
        }
        Ok(())
    }

    fn changed_in(&self, part: Part) -> Vec<&'a Path> {
        self.changed.iter().filter(|(_, it)| it.part == Some(part)).map(|(path, _)| *path).collect()
    }

    /// Takes files that only make sense together, if only the source changed any of them.
    fn take_whole(&mut self, name: &Path, paths: Vec<PathBuf>) -> Result<()> {
        let files = self.sides.read_all(paths)?;
        if files.is_pending() && files.target_changed() && !self.direction.is_forced() {
            self.refuse(name, "both sides have changed it, and it cannot be merged", BY_HAND);
        } else if files.is_pending() {
            self.writes.extend(files.into_writes());
        }
        Ok(())
    }

    fn conflict(&mut self, path: &Path, why: impl Display) {
        self.refuse(path, why, self.direction.way_on());
    }

    fn refuse(&mut self, path: &Path, why: impl Display, way_on: &str) {
        let way_on =
            if self.direction.goes_back() && way_on == BY_HAND { self.direction.way_on() } else { way_on };
        // One for each file, since an index can conflict at any number of paths.
        if self.outcome.conflicts.last().is_none_or(|(last, _)| last != path) {
            self.outcome.conflicts.push((path.into(), format!("{why}. {way_on}")));
        }
    }
}

pub(super) const IMPORT_WAY_ON: &str = "Take this side's changes back, or bring them to the other checkout, merge them \
    there with `branch update --markers`, and export again.";
/// The way on from a conflict that an update cannot resolve either.
const BY_HAND: &str = "Make the two sides agree with git, or commit only paths outside the git directory.";

//! Merges git's state three ways, by value.
#![allow(dead_code, unused_imports)]

mod layout;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Error, Result};
use execd_tree::Root;

pub(super) use self::layout::{Role, TRANSIENT, role};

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
}

/// What running git takes. The directories are absolute and read-only.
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
    /// The `State` paths at which the source may differ from the base.
    pub paths: &'a [PathBuf],
    pub direction: Direction,
}

/// A file to put in the target, or with `None` a file or an emptied directory to delete.
pub(super) type Write = (PathBuf, Option<Vec<u8>>);

#[derive(Debug, Default)]
pub(super) struct Outcome {
    /// Sorted by path.
    pub writes: Vec<Write>,
    /// Each with a sentence that shows both sides and the way on.
    pub conflicts: Vec<(PathBuf, String)>,
    /// How many of the branch's commits were made again on the workspace's.
    pub replayed: u64,
    /// The ref that keeps the commits which an update could not replay.
    pub set_aside: String,
    /// The source changed the checkout's HEAD, the commit that it names, or what is staged.
    pub moved: bool,
    /// The source's HEAD names another git branch than the base's.
    pub switched: bool,
}

pub(super) fn merge(_git: &Git, _merge: Merge) -> Result<Outcome> {
    Err(Error::internal("git's state cannot be merged"))
}

pub(super) fn land_as(
    _git: &Git,
    _merge: Merge,
    _name: &str,
    _message: &str,
    _changed: &[PathBuf],
) -> Result<(Outcome, String)> {
    Err(Error::internal("git's state cannot be merged"))
}

pub(super) struct Locks;

pub(super) fn lock(_target: &Arc<Root>, _state_dir: &Root, _writes: &[Write]) -> Result<Locks> {
    Ok(Locks)
}

pub(super) fn release_stale_locks(_target: &Root, _state_dir: &Root) {}

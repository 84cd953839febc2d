//! A branch's committer: the process that compares the branch with its base, and moves changes between them.
//!
//! It runs as the owner, in a cell of its own that no command can reach. [`run`] serves one branch's [`Layers`]. The
//! branch's `Base` is what the workspace held when the branch last took it over: a snapshot that `freeze` made, as moved
//! since, and for live paths what `live` noted after each action. Everything else is three steps:
//!
//! 1. `capture` one tree's `Delta`s from the base.
//! 2. `merge` them into the other tree as a `Plan`. `repository` does that for git's state.
//! 3. `apply` the plan as one [`execd_tree::Transaction`], which also moves the base and keeps the reply.
//!
//! | action | base | source | target |
//! | --- | --- | --- | --- |
//! | `commit`; and `changes` and `branch_diff`, which stop after 2 | the branch's | the branch | the workspace |
//! | `follow`, `update_branch` | the branch's | the workspace | the branch |
//! | `import_branch`, after an `export_branch` did 1 | the other branch's | a stream | a new branch |
//! | `undo` | what the commit left | what it replaced | the workspace |
//!
//! After a crash, the next committer finishes or rolls back the transaction before it takes a request.
//!
//! It also keeps the branch's `history`. A workspace in place gets that from a recorder, which [`record`] runs.

mod apply;
mod base;
mod capture;
mod changes;
mod commit;
mod content;
mod follow;
pub(crate) mod fuzzing;
mod history;
mod home;
mod ignore;
mod merge;
mod repository;
mod review;
mod selection;
mod service;
#[cfg(test)]
mod tests;
mod transfer;
mod undo;
mod update;
mod view;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use execd_proto::Channel;

pub use self::home::MOUNT_POINT_TIME;
use self::service::Committer;
pub use self::transfer::{MAX_STREAM, STREAM_NAME, check_stream};
use crate::ledger::Ledger;
use crate::program;
pub use crate::sensitive::{GIT_SETTINGS, HOOK_NAMES, command_words, looks_like_path};
use crate::serve::serve_with;
use crate::workspace::{Options, Workspace};

/// The committer's limits. The host adds them to its own `hello`, since clients never talk to a committer.
pub const LIMITS: &[(&str, u64)] = &[
    ("branch_paths", view::MAX_PATHS as u64),
    ("branch_path_bytes", view::MAX_PATH_BYTES as u64),
    ("branch_noted_file_bytes", base::live::MAX_HASHED_FILE),
    ("branch_frozen_paths", capture::workspace::BUDGET.paths),
    ("branch_frozen_bytes", capture::workspace::BUDGET.bytes),
    ("branch_frozen_file_bytes", capture::workspace::MAX_FROZEN_FILE),
    ("branch_frozen_ignored_paths", capture::workspace::SMALL_IGNORED.paths),
    ("branch_frozen_ignored_bytes", capture::workspace::SMALL_IGNORED.bytes),
    ("branch_followed_tree_paths", capture::follower::MAX_UNSHOWN.paths),
    ("branch_followed_tree_bytes", capture::follower::MAX_UNSHOWN.bytes),
    ("branch_merged_file_bytes", crate::git::merge_file::MAX_MERGED),
    ("branch_index_bytes", crate::git::index::MAX_INDEX),
    ("branch_diff_file_bytes", review::MAX_FILE),
    ("branch_named_ignored_files", review::MAX_NAMED as u64),
    ("branch_summary_refs", review::MAX_REFS as u64),
    ("branch_summary_commits", review::MAX_COMMITS as u64),
    ("branch_handed_on_bytes", home::MAX_LIST_BYTES as u64),
    ("branch_git_ms", review::TIMEOUT.as_millis() as u64),
    ("branch_git_merge_bytes", repository::MAX_BYTES),
    ("branch_git_merge_ms", repository::TIMEOUT.as_millis() as u64),
    ("branch_git_lock_ms", repository::LOCK_TIMEOUT.as_millis() as u64),
    ("branch_replayed_commits", repository::MAX_REPLAYED as u64),
    ("branch_stream_bytes", MAX_STREAM),
    ("branch_manifest_bytes", transfer::MAX_LIST_BYTES as u64),
    ("branch_exports", transfer::MAX_EXPORTS as u64),
    ("branch_export_idle_ms", transfer::EXPORT_IDLE.as_millis() as u64),
    ("mount_point_time", MOUNT_POINT_TIME as u64),
    ("undo_bytes", undo::data::MAX_BYTES),
    ("history_bytes", history::MAX_BYTES),
    ("history_steps", history::MAX_STEPS),
    ("history_changes", history::MAX_CHANGES),
    ("history_checkpoints", history::MAX_CHECKPOINTS),
    ("history_file_bytes", history::MAX_FILE),
    ("history_covered_paths", history::MAX_COVERED.paths),
    ("history_covered_bytes", history::MAX_COVERED.bytes),
    ("history_ignored_paths", history::MAX_IGNORED.paths),
    ("history_ignored_bytes", history::MAX_IGNORED.bytes),
];

/// One overlay. Each descriptor is a directory, open for reading, at the top of a mount of its own.
pub struct Layer {
    /// Where the merged view is, read-only, in this process's mount namespace.
    pub path: PathBuf,
    /// Where the real directory is, read-only, in the same namespace.
    pub real: PathBuf,
    /// The real directory, writable.
    pub base: OwnedFd,
    /// The overlay's upper directory, read-only.
    pub upper: OwnedFd,
    /// The overlay, writable, with no pin or mask on it.
    pub merged: OwnedFd,
}

/// A workspace's frozen layers.
pub struct Frozen {
    /// Holds them all, writable, on one mount.
    pub dir: OwnedFd,
    /// The one that this branch's overlays stand on.
    pub name: Option<String>,
    /// For a fork: the layer between that one and the upper directories. It has the directories `tree` and `git`, as a
    /// frozen layer has, and a [`home_name`] for the home and for each toolchain that its parent had.
    pub fork: Option<String>,
    /// Nothing live lies beneath that one.
    pub pinned: bool,
    /// The overlays can copy up only what has this process's uid and gid, as under an ordinary user's host.
    pub only_own_ids: bool,
}

/// What a committer has of an image, besides the layer of its root.
pub struct ImageRoot {
    /// The upper directory of the workspace's own root, read-only.
    pub changes: OwnedFd,
    /// That root as it was when the branch was pinned, if the branch lies on that and not on the layer's `base`.
    pub pinned: Option<OwnedFd>,
}

/// What a committer works on.
pub struct Layers {
    /// The workspace.
    pub tree: Layer,
    /// A linked worktree's or submodule's common git directory, if that lies outside the workspace.
    pub git: Option<Layer>,
    /// The private home, then each toolchain that the branch can write. Each lies on the workspace's own, which is
    /// its `base`. `path` and `real` both say where commands see it; this process has nothing there.
    pub home: Vec<Layer>,
    /// In an image, `home` has only its root.
    pub image: Option<ImageRoot>,
    /// Absent if the branch freezes nothing.
    pub frozen: Option<Frozen>,
    /// The checkout's own git directory among the branch's paths: `.git`, or `.git/worktrees/NAME`.
    pub own_git: PathBuf,
    /// The committer's own directory, which lasts as long as the branch's record.
    pub state: OwnedFd,
    /// When the overlays were mounted. The merged view may have missed any change to the base since.
    pub mounted: SystemTime,
    /// Commands cannot change git's config and hooks, so a change there is the owner's.
    pub protects_git: bool,
}

/// What a recorder works on. Each descriptor is a writable directory, open for reading.
pub struct InPlace {
    /// The workspace, with no pin or mask on it.
    pub tree: OwnedFd,
    /// A linked worktree's or submodule's common git directory, if that lies outside the workspace.
    pub git: Option<OwnedFd>,
    /// The workspace's root in an image. Its `base` is the image, read-only.
    pub image: Option<Layer>,
    /// As in [`Layers`].
    pub own_git: PathBuf,
    /// The recorder's own directory, which lasts as long as the workspace's record.
    pub state: OwnedFd,
    /// As in [`Layers`].
    pub protects_git: bool,
}

/// The name in a fork's or a pinned layer for the [`Layer`] of the home that has this `path`.
pub fn home_name(path: &Path) -> String {
    base::fork::name_of(&execd_tree::path::outside_name(path))
}

/// Makes this process a recorder: a committer with no branch, which keeps the history of a workspace in place. No other
/// thread may exist yet. `options.root` is the workspace, and `options.journal` is unset.
pub fn record(channel: OwnedFd, workspace: InPlace, options: Options) -> io::Result<()> {
    program::run_with(channel, options, async |channel, options| {
        history::service::record(channel, workspace, options).await
    })
}

impl Layers {
    /// Every directory that it holds.
    pub fn directories(&self) -> Vec<BorrowedFd<'_>> {
        let layers = [&self.tree].into_iter().chain(&self.git).chain(&self.home);
        let dirs = layers.flat_map(|it| [&it.base, &it.upper, &it.merged]);
        let dirs = dirs.chain(self.image.iter().flat_map(|it| it.pinned.iter().chain([&it.changes])));
        dirs.chain(self.frozen.as_ref().map(|it| &it.dir)).chain([&self.state]).map(AsFd::as_fd).collect()
    }
}

impl InPlace {
    /// Every directory that it holds.
    pub fn directories(&self) -> Vec<BorrowedFd<'_>> {
        let image = self.image.iter().flat_map(|it| [&it.base, &it.upper, &it.merged]);
        [&self.tree, &self.state].into_iter().chain(&self.git).chain(image).map(AsFd::as_fd).collect()
    }
}

/// Makes this process a committer, and serves `channel` until the peer closes it. No other thread may exist yet.
/// `options.root` is the merged view, and `options.journal` is unset.
pub fn run(channel: OwnedFd, layers: Layers, options: Options) -> io::Result<()> {
    program::run_with(channel, options, async |channel, options| serve(channel, layers, options).await)
}

async fn serve(channel: Channel, layers: Layers, options: Options) -> io::Result<()> {
    let (committer, receipts) = Committer::open(layers, options.path_rules.clone(), options.env.clone())?;
    let workspace = Workspace { ledger: Ledger::new(receipts), ..Workspace::open(options)? };
    serve_with(channel, workspace, Arc::new(committer)).await
}

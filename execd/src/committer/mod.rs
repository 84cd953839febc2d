//! A branch's committer: the process that compares the branch with its base, and moves changes between them.
//!
//! It runs as the owner, in a cell of its own that no command can reach.
//!
//! `view` finds where the two may differ, and `notes` remembers what the base held there when the branch first
//! touched it. `survey` puts the three before `judge`. What comes of that is shown by `listing` and `patch`, or
//! goes through `commit` to `land`, which `undo` uses too.

mod commit;
mod content;
mod git;
pub(crate) mod index;
mod judge;
mod land;
mod listing;
mod notes;
mod patch;
mod refs;
pub(crate) mod sensitive;
mod service;
mod survey;
#[cfg(test)]
mod tests;
mod undo;
mod view;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use execd_proto::Channel;

pub use self::sensitive::{GIT_SETTINGS, HOOK_NAMES, command_words, looks_like_path};
use self::service::Committer;
use crate::ledger::Ledger;
use crate::serve::serve_with;
use crate::workspace::Workspace;
use crate::{Options, program};

/// For a host to add to its `hello`, as no client speaks to a committer.
pub const LIMITS: &[(&str, u64)] = &[
    ("branch_paths", view::MAX_PATHS as u64),
    ("branch_path_bytes", view::MAX_PATH_BYTES as u64),
    ("branch_noted_file_bytes", notes::MAX_NOTED_FILE),
    ("branch_index_bytes", index::MAX_INDEX),
    ("branch_diff_file_bytes", patch::MAX_FILE),
    ("branch_summary_refs", refs::MAX_REFS as u64),
    ("branch_summary_commits", git::MAX_COMMITS as u64),
    ("branch_git_ms", git::PATIENCE.as_millis() as u64),
    ("undo_bytes", undo::MAX_BYTES),
];

/// One overlay. Each descriptor is a directory, open for reading, at the top of a mount of its own.
pub struct Layer {
    /// Where the merged view is, read-only, in this process's mount namespace.
    pub path: PathBuf,
    /// The real directory, writable.
    pub base: OwnedFd,
    /// The overlay's upper directory, read-only.
    pub upper: OwnedFd,
}

/// What a committer works on.
pub struct Layers {
    /// The workspace.
    pub tree: Layer,
    /// A linked worktree's or submodule's common git directory, if that lies outside the workspace.
    pub git: Option<Layer>,
    /// The committer's own directory, which lasts as long as the branch's record.
    pub state: OwnedFd,
    /// When the overlays were mounted. The merged view may have missed any change to the base since.
    pub mounted: SystemTime,
}

/// Makes this process a committer, and serves `channel` until the peer closes it. No other thread may exist yet.
/// `options.root` is the merged view, and `options.journal` is unset.
pub fn run(channel: OwnedFd, site: Layers, options: Options) -> io::Result<()> {
    program::run_with(channel, options, async |channel, options| serve(channel, site, options).await)
}

async fn serve(channel: Channel, site: Layers, options: Options) -> io::Result<()> {
    let (committer, receipts) = Committer::open(site, options.path_rules.clone())?;
    let workspace = Workspace { ledger: Ledger::new(receipts), ..Workspace::open(options)? };
    serve_with(channel, workspace, Arc::new(committer)).await
}

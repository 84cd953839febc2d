//! The `commit` action: checks a branch's changes, saves the undo data, and applies the changes to the base.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Commit, CommitResult, Effect, Error, Result};
use execd_tree::errors::{leads_outside, path_error};
use execd_tree::path::{decode, locate, show};

use super::apply::{self, refuse, refuse_protected};
use super::content::{FileState, Reader};
use super::review;
use super::scan::{Change, Scan, digest};
use super::service::State;
use super::undo::UndoData;
use super::view::View;
use crate::context::Context;
use crate::git::in_git_directory;
use crate::workspace::Workspace;

pub(super) fn commit(state: &mut State, cx: &Context<Workspace>, commit: &Commit) -> Result<CommitResult> {
    let (view, state_dir, meter) = (&state.view, &state.state_dir, &state.meter);
    meter.start(0);
    let selection = Selection::new(view, &commit.paths)?;
    // A write through mmap need not change a file's times, so a commit reads every file again, with an empty cache.
    let reader = &Reader::default();
    let mut scan = Scan::run(view, &mut state.baseline, reader)?;
    if !commit.digest.is_empty() && scan.read_all(reader) != commit.digest {
        let message = "the branch's changes are no longer those that have this digest";
        let next = "Look at the changes again, and commit with their new digest.";
        return Err(Error::new(Code::Conflict, message, next));
    }
    if let Some((_, error)) = scan.unread.iter().find(|(dir, _)| selection.covers(dir)) {
        return Err(error.clone());
    }
    selection.narrow(&mut scan)?;
    let (what, next) = ("nothing was committed", "Commit only other paths, or abort the branch.");
    refuse_protected(&scan.hidden, |_| true, what, next)?;
    refuse_protected(&scan.changes, |it| view.path_rules.seals(&it.path), what, next)?;
    if !commit.force {
        let what = "nothing was committed, because the workspace has also changed";
        let next = "Commit only other paths, abort the branch, or overwrite these with `force` (--force).";
        refuse(&scan.changes, |it| it.conflict.is_some(), Code::Conflict, what, next)?;
    }
    if !commit.allow_sensitive {
        let what = "nothing was committed, because these changes could run code outside the cell";
        let next =
            "Read them, then commit with `allow_sensitive` (--allow-sensitive), or commit only other paths.";
        refuse(&scan.changes, |it| it.sensitive.is_some(), Code::Sensitive, what, next)?;
    }

    meter.start(scan.changes.len());
    let transaction = apply::transaction(&view.base, &scan, commit.force, meter)?;
    let undo_data = UndoData::gather(state, &scan, reader);
    let committed = transaction.commit(&view.base, &mut state.journal, |report| {
        for Change { path, new, .. } in &mut scan.changes {
            let placed = report.at(path);
            let (Some(new), Some(copy)) = (new, placed.copy.filter(|it| !it.is_dir())) else { continue };
            let content = match placed.hash {
                Some(hash) if new.content.is_empty() => hash.as_bytes().into(),
                _ => new.content.clone(),
            };
            *new = FileState { content, ..copy.into() };
        }
        let no_undo = undo_data.and_then(|it| it.store(state_dir, &cx.id, &scan)).err().unwrap_or_default();
        let changes = review::first_page(&scan.changes, digest(&scan.changes), Vec::new());
        let result = CommitResult { changes: Some(changes), no_undo, ..CommitResult::default() };
        cx.receipt::<Commit>(&result).map(|receipt| (result, receipt))
    });
    if committed.as_ref().map_or_else(|error| error.effect() == Effect::None, |it| !it.no_undo.is_empty()) {
        UndoData::discard(state_dir);
    }
    committed
}

/// The paths that a request selects, each with everything beneath it. An empty set selects all.
pub(super) struct Selection(HashSet<PathBuf>);

impl Selection {
    pub fn new(view: &View, paths: &[String]) -> Result<Self> {
        let locate = |wire: &String| {
            let path = decode(wire)?;
            locate(&view.path, &path).ok_or_else(|| leads_outside(&path))
        };
        let paths = paths.iter().map(locate).collect::<Result<HashSet<_>>>()?;
        Ok(Self(if paths.contains(Path::new("")) { HashSet::new() } else { paths }))
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(PathBuf::as_path)
    }

    pub fn covers(&self, path: &Path) -> bool {
        self.0.is_empty() || path.ancestors().any(|it| self.0.contains(it))
    }

    /// Whether the request names this very path.
    pub fn names(&self, path: &Path) -> bool {
        self.0.contains(path)
    }

    /// Keeps only the selected changes, and the new parent directories that they need.
    fn narrow(&self, scan: &mut Scan) -> Result<()> {
        let mut needed = HashSet::new();
        for path in &self.0 {
            let refusal = |code, why: &str, next: &str| {
                path_error(code, path, format_args!("{} {why}", show(path)), next)
            };
            if in_git_directory(path) {
                let next = "Name the whole `.git`, or leave it out.";
                return Err(refusal(Code::InvalidRequest, "is only a part of git's state", next));
            }
            // A mistyped path must fail: the commit would succeed, and discard the changes that were meant.
            let next = scan.changes.get(scan.changes.partition_point(|it| it.path < *path));
            if !next.is_some_and(|it| it.path.starts_with(path)) {
                let next = "Name only paths that the branch's list of changes shows.";
                return Err(refusal(Code::NotFound, "has no change in the branch", next));
            }
            needed.extend(path.ancestors());
        }
        let is_new_parent = |it: &Change| it.will_be_dir() && !it.was_dir() && needed.contains(&*it.path);
        scan.changes.retain(|it| self.covers(&it.path) || is_new_parent(it));
        scan.hidden.retain(|it| self.covers(&it.path));
        scan.retimes.retain(|it| self.covers(&it.path));
        Ok(())
    }
}

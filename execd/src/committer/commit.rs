//! Moving a branch's changes into its base.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Commit, CommitResult, Effect, Error, Result};

use super::content::{Reader, State};
use super::index::in_git_directory;
use super::land::{self, Meter, refuse, refuse_guarded};
use super::listing::Listing;
use super::service::Desk;
use super::survey::{Change, Survey, digest};
use super::undo::Keepsake;
use super::view::View;
use crate::files::path::{decode, encode, show};
use crate::workspace::Context;

pub(super) fn commit(desk: &mut Desk, meter: &Meter, cx: &Context, commit: &Commit) -> Result<CommitResult> {
    let Desk { view, notes, journal, state, .. } = desk;
    meter.start(0);
    let chosen = Chosen::new(view, &commit.paths)?;
    // A write through a mapping need not move a file's times, so nothing that was read before is believed.
    let reader = &Reader::default();
    let mut survey = Survey::take(view, notes, reader)?;
    if !commit.digest.is_empty() && survey.read_all(reader) != commit.digest {
        let message = "the branch's changes are no longer those that have this digest";
        return Err(Error::new(
            Code::Conflict,
            message,
            "Look at the changes again, and commit with their new digest.",
        ));
    }
    if let Some((_, error)) = survey.unread.iter().find(|(dir, _)| chosen.covers(dir)) {
        return Err(error.clone());
    }
    chosen.narrow(&mut survey)?;
    let (what, next) = ("nothing was committed", "Commit only other paths, or abort the branch.");
    refuse_guarded(&survey.hidden, |_| true, what, next)?;
    refuse_guarded(&survey.changes, |it| view.path_rules.seals(&it.path), what, next)?;
    if !commit.force {
        let what = "nothing was committed, because the workspace has also changed";
        let next = "Commit only other paths, abort the branch, or overwrite these with `force` (--force).";
        refuse(&survey.changes, |it| it.conflict, Code::Conflict, what, next)?;
    }
    if !commit.allow_sensitive {
        let what = "nothing was committed, because these changes could run code outside the cell";
        let next =
            "Read them, then commit with `allow_sensitive` (--allow-sensitive), or commit only other paths.";
        refuse(&survey.changes, |it| it.sensitive.is_some(), Code::Sensitive, what, next)?;
    }

    meter.start(survey.changes.len());
    let transaction = land::transaction(&view.base, &survey, commit.force, meter)?;
    let keepsake = Keepsake::gather(&view.base, state, &survey, reader, meter);
    let committed = transaction.commit(&view.base, journal, |report| {
        for Change { path, new, .. } in &mut survey.changes {
            let placed = report.at(path);
            let (Some(new), Some(copy)) = (new, placed.copy.filter(|it| !it.is_dir())) else { continue };
            let content = match placed.hash {
                Some(hash) if new.content.is_empty() => hash.as_bytes().into(),
                _ => new.content.clone(),
            };
            *new = State { content, ..copy.into() };
        }
        let no_undo = keepsake.and_then(|it| it.store(state, &cx.id, &survey)).err().unwrap_or_default();
        let mut changes = Listing::plain(&survey.changes, digest(&survey.changes)).page(0);
        changes.cursor.clear();
        let result = CommitResult { changes: Some(changes), no_undo };
        cx.receipt::<Commit>(&result).map(|receipt| (result, receipt))
    });
    if committed.as_ref().map_or_else(|error| error.effect() == Effect::None, |it| !it.no_undo.is_empty()) {
        Keepsake::discard(state);
    }
    committed
}

/// The paths that a request names, each with all beneath it. None means all.
pub(super) struct Chosen(HashSet<PathBuf>);

impl Chosen {
    pub fn new(view: &View, paths: &[String]) -> Result<Self> {
        let locate = |wire: &String| {
            let path = decode(wire)?;
            view.locate(&path).ok_or_else(|| {
                let message = format_args!("{} leads out of the workspace", show(&path));
                Error::new(Code::OutsideWorkspace, message, "Use a path inside the workspace.")
            })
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

    /// Leaves the chosen changes, and the new directories that they need.
    fn narrow(&self, survey: &mut Survey) -> Result<()> {
        let mut needed = HashSet::new();
        for path in &self.0 {
            let refusal = |code, why, next| {
                Error::new(code, format_args!("{} {why}", show(path)), next).with_detail("path", encode(path))
            };
            if in_git_directory(path) {
                let next = "Name the whole `.git`, or leave it out.";
                return Err(refusal(Code::InvalidRequest, "is only a part of git's state", next));
            }
            // A slip of the finger would otherwise throw the real changes away.
            let next = survey.changes.get(survey.changes.partition_point(|it| it.path < *path));
            if !next.is_some_and(|it| it.path.starts_with(path)) {
                let next = "Name only paths that the branch's list of changes shows.";
                return Err(refusal(Code::NotFound, "has no change in the branch", next));
            }
            needed.extend(path.ancestors());
        }
        let is_new_parent = |it: &Change| it.will_be_dir() && !it.was_dir() && needed.contains(&*it.path);
        survey.changes.retain(|it| self.covers(&it.path) || is_new_parent(it));
        survey.hidden.retain(|it| self.covers(&it.path));
        survey.retimes.retain(|it| self.covers(&it.path));
        Ok(())
    }
}

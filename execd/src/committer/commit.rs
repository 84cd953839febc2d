//! The `commit` action: merges a branch's changes into the workspace, and keeps what an undo needs.

use std::path::{Path, PathBuf};

use execd_proto::{Code, Commit, CommitResult, Effect, Error, Result};
use execd_tree::Report;
use execd_tree::snapshot::{FileState, Origin};

use super::apply::{self, Retime, Write, is_ours, refusal, refuse_protected};
use super::base::notes::Record;
use super::base::{Base, cannot_use};
use super::capture::branch::Scan;
use super::capture::workspace::ignored_in;
use super::changes::{Change, Changes};
use super::content::{self, Reader};
use super::home::is_home;
use super::ignore::Ignore;
use super::merge::caches;
use super::merge::git_config::InPlace;
use super::merge::lines::{STILL_MARKED, has_markers, refuse_conflicts};
use super::merge::sides;
use super::merge::{Delta, Fate, Plan, named};
use super::repository::{self, Direction, Role, role};
use super::review::{self, Files};
use super::selection::Selection;
use super::service::State;
use super::undo::data::UndoData;
use super::view::now_ns;
use crate::context::Context;
use crate::git::merge_file::MAX_MERGED;
use crate::git::rules::MAX_IGNORE_FILE;
use crate::git::{GIT, in_git_directory};
use crate::workspace::Workspace;

const REFUSED: &str = "nothing was committed";
const EDIT_MARKERS_OUT: &str = "Edit the markers out in the branch, then commit again.";

/// A commit that nothing has refused.
pub(super) struct Prepared {
    plan: Plan,
    rewritten: Vec<Delta>,
    changes: Changes,
    result: CommitResult,
}

pub(super) fn commit(state: &mut State, cx: &Context<Workspace>, commit: &Commit) -> Result<CommitResult> {
    let prepared = prepare(state, commit)?;
    land(state, cx, prepared)
}

pub(super) fn prepare(state: &mut State, commit: &Commit) -> Result<Prepared> {
    let (base, direction) = (&state.base.clone(), Direction::Commit { force: commit.force });
    state.meter.start(0);
    let selection = Selection::new(&base.view, &commit.paths)?;
    // A write through mmap need not change a file's times, so a commit reads every file again, with an empty cache.
    let reader = &Reader::default();
    let mut scan = Scan::run(base, &mut state.live, reader, |_| true)?;
    let chosen =
        (!selection.is_all()).then(|| scan.deltas.iter().filter(|it| selection.takes(it)).cloned().collect());
    let mut plan = Plan::new(base, reader, std::mem::take(&mut scan.deltas), direction, &state.git)?;
    let mut changes = Changes::of(base, &plan);
    if !commit.digest.is_empty() && changes.digest(reader) != commit.digest {
        let message = "the branch's changes are no longer those that have this digest";
        let next = "Look at the changes again, and commit with their new digest.";
        return Err(Error::new(Code::Conflict, message, next));
    }
    if let Some((_, error)) = scan.unread.iter().find(|(dir, _)| selection.covers(dir) && !is_home(dir)) {
        return Err(error.clone());
    }
    selection.check(&changes.shown)?;

    let mut result = CommitResult::default();
    if !commit.as_git_branch.is_empty() {
        scan.rewritten.clear();
        (plan, result.git_commit) = as_git_branch(state, plan, &changes, commit)?;
        changes.home.clear();
    } else {
        let is_left =
            |it: &&Change| !selection.takes(&plan.items[&it.path].delta) && !plan.items[&it.path].is_implied;
        result.remaining = changes.shown.iter().chain(&changes.hidden).filter(is_left).count() as u64;
        if let Some(chosen) = chosen.filter(|_| result.remaining > 0) {
            scan.rewritten.retain(|it| selection.covers(&it.path));
            plan = Plan::new(base, reader, chosen, direction, &state.git)?;
            changes = Changes::of(base, &plan);
        }
        approve(base, &mut plan, &changes, commit)?;
    }
    (result.merged, result.left_out) = (plan.merged(), named(&plan.left_out));
    Ok(Prepared { plan, rewritten: scan.rewritten, changes, result })
}

fn approve(base: &Base, plan: &mut Plan, changes: &Changes, commit: &Commit) -> Result<()> {
    let path_rules = &base.view.path_rules;
    let sealed = changes.shown.iter().filter(|it| path_rules.seals(&it.path));
    let protected: Vec<_> = changes.hidden.iter().chain(sealed).map(|it| &*it.path).collect();
    refuse_protected(&protected, REFUSED, "Commit only other paths, or abort the branch.")?;
    if commit.force {
        plan.force();
    }
    let what = format!("{REFUSED}, because these conflict with the workspace");
    let next = if plan.conflicts().any(|(path, _)| is_home(path)) {
        "An image's root does not merge. Make those changes again in a new branch, or overwrite the workspace's with \
         `force` (--force)."
    } else if plan.conflicts().all(|(_, why)| why == STILL_MARKED) {
        EDIT_MARKERS_OUT
    } else {
        "Resolve them in the branch after `branch update --markers`, commit only other paths, or overwrite them with \
         `force` (--force)."
    };
    refuse_conflicts(base, plan, &what, next)?;
    let is_refused = |it: &&Change| it.sensitive.is_some() && !commit.allow_sensitive;
    let sensitive: Vec<_> = changes.shown.iter().filter(is_refused).map(|it| &*it.path).collect();
    let what = format!("{REFUSED}, because these changes could run code outside the cell");
    let next =
        "Read them, then commit with `allow_sensitive` (--allow-sensitive), or commit only other paths.";
    refusal(&sensitive, Code::Sensitive, &what, next).map_or(Ok(()), Err)
}

/// The plan that adds the branch's objects and one ref, and the id of the commit that this names.
fn as_git_branch(
    state: &State,
    mut plan: Plan,
    changes: &Changes,
    commit: &Commit,
) -> Result<(Plan, String)> {
    let (base, name) = (&*state.base, &commit.as_git_branch);
    if !commit.paths.is_empty() {
        return Err(Error::invalid("a git branch takes all of the work", "Leave the paths out."));
    }
    let hidden: Vec<_> = changes.hidden.iter().map(|it| &*it.path).collect();
    refuse_protected(&hidden, REFUSED, "Commit it under a policy that shows them.")?;
    let is_marked = |it: &Delta| !commit.force && has_markers(base, it);
    let marked: Vec<_> =
        plan.items.values().filter(|it| is_marked(&it.delta)).map(|it| &*it.delta.path).collect();
    let what = format!("{REFUSED}, because these still have conflict markers");
    refusal(&marked, Code::Conflict, &what, EDIT_MARKERS_OUT).map_or(Ok(()), Err)?;

    // What only the base ignores was not in the diff, and what only the branch ignores it does not mean to commit.
    let rules = [Ignore::new(|path| Files::read(base, path, MAX_IGNORE_FILE)), ignored_in(&base.view.merged)];
    let is_work = |it: &&Delta| {
        let is_file = [it.new.as_ref(), it.base.state()].into_iter().flatten().any(|it| !it.is_dir());
        is_file && !is_home(&it.path) && !it.path.ends_with(GIT) && !in_git_directory(&it.path)
    };
    let deltas = plan.items.values().filter(|it| !it.is_implied).map(|it| &it.delta).filter(is_work);
    let tracked = super::capture::workspace::tracked(&base.view.merged, &base.view.own_git);
    let is_kept =
        |path: &&PathBuf| rules.iter().all(|it| it.top(path, false).is_none()) || tracked.contains(*path);
    let changed: Vec<_> = deltas.map(|it| &it.path).filter(is_kept).cloned().collect();
    let message = format!("Work of the branch {}", commit.name);
    let ((outcome, id), seen) =
        sides::with(base, &plan, |it| repository::land_as(&state.git, it, name, &message, &changed))?;
    plan.items
        .retain(|path, it| path.starts_with(GIT) && role(path) == Role::Object && it.conflict.is_none());
    (plan.git, plan.seen, plan.left_out) = (outcome, seen, Default::default());
    refuse_conflicts(base, &plan, &format!("{REFUSED}, because these conflict"), "Choose another name.")?;
    Ok((plan, id))
}

fn land(
    state: &mut State,
    cx: &Context<Workspace>,
    Prepared { plan, rewritten, mut changes, mut result }: Prepared,
) -> Result<CommitResult> {
    let (base, view, plan) = (&*state.base, &state.base.view, &plan);
    let mut writes = apply::writes(base, plan)?;
    let is_protected = |path: &&Path| view.path_rules.seals(path) || view.path_rules.hides(path);
    let protected: Vec<_> = plan.git.writes.iter().map(|it| &*it.0).filter(is_protected).collect();
    refuse_protected(&protected, REFUSED, "Commit only other paths, or abort the branch.")?;
    outdate_builds(base, &mut writes);
    let dirs = plan.items.values().filter(|it| it.is_written() && it.is_dir()).map(|it| &it.delta);
    let retimes: Vec<_> = rewritten.iter().chain(dirs).filter_map(|it| retime(base, it)).collect();
    let mut moved = if result.remaining > 0 { settled(base, plan)? } else { Vec::new() };

    state.history.iter_mut().try_for_each(|history| history.remember_base(&moved))?;
    state.meter.start(writes.len());
    let force = plan.direction == Direction::Commit { force: true };
    let configs = Vec::from_iter(writes.extract_if(.., |it| InPlace::takes(plan, it)));
    let transaction = apply::transaction(&view.workspace, &writes, &retimes, force, &state.meter)?;
    let undo = UndoData::begin(&state.state_dir, &cx.shared.ledger);
    let _locks = apply::lock_git(plan, &state.state_dir)?;
    let replaced = writes.len();
    writes.extend(configs);
    let kept = undo.gather(base, plan, &writes, &state.meter);
    let configs = InPlace::write(&view.workspace, &writes[replaced..]).inspect_err(|_| undo.discard())?;
    let committed = transaction.commit(&view.workspace, &mut state.journal, |report| {
        writes[..replaced].iter_mut().for_each(|it| placed(report, &it.path, &mut it.new));
        for change in changes
            .shown
            .iter_mut()
            .filter(|it| plan.items.get(&it.path).is_some_and(|it| it.fate == Fate::Take))
        {
            placed(report, &change.path, &mut change.new);
        }
        let digest = changes.digest(&Reader::default());
        result.changes = Some(review::first_page(&changes.shown, digest, &changes.home));
        result.no_undo = kept
            .and_then(|it| undo.store(base, &cx.id, it, &writes, &retimes, &moved))
            .err()
            .unwrap_or_default();
        base.propose(&cx.id, &moved)?;
        cx.receipt::<Commit>(&result).map(|receipt| (result, receipt))
    });
    match &committed {
        Ok(result) => {
            configs.keep();
            // If this is not saved, the receipt confirms it.
            let _ = base.confirm(std::mem::take(&mut moved));
            state.live.look_again();
            if !result.no_undo.is_empty() {
                undo.discard_all();
            }
        }
        Err(error) if error.effect() == Effect::None => undo.discard(),
        Err(_) => {}
    }
    committed
}

/// Describes a new entry as its copy is, with the fingerprint that the copying gave.
fn placed(report: &Report, path: &Path, new: &mut Option<FileState>) {
    let placed = report.at(path);
    let (Some(new), Some(copy)) = (new, placed.copy.filter(|it| !it.is_dir())) else { return };
    let content = match placed.hash {
        Some(hash) if new.content.is_empty() => hash.as_bytes().into(),
        _ => new.content.clone(),
    };
    *new = FileState { content, ..copy.into() };
}

/// The records that move the base to the branch's version of what a partial commit lands.
fn settled(base: &Base, plan: &Plan) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for Delta { path, base: origin, new, source } in
        plan.items.values().filter(|it| it.is_settled()).map(|it| &it.delta)
    {
        // With no stamp, the workspace's entry is read when it is next captured.
        let mut new =
            new.clone().map(|it| FileState { changed_ns: 0, copy_modified_ns: Some(it.modified_ns), ..it });
        match (&mut new, role(path)) {
            (Some(new), role) if role == Role::State || (new.size <= MAX_MERGED && !base.is_live(path)) => {
                content::keep(&base.store, path, source, new).map_err(cannot_use("keep the branch's base"))?
            }
            (Some(new), _) => Reader::default().fill(&source.0, &source.1, new),
            (None, _) => {}
        }
        let is_own_dir = *origin == Origin::Absent && new.as_ref().is_some_and(FileState::is_dir);
        records.extend((is_own_dir && base.is_live(path)).then(|| Record::complete(path)));
        records.push(Record::of(path, new.into()));
    }
    Ok(records)
}

/// Gives the present time to each file that the branch edited before the owner last built. With its own, `make` would
/// take that build for up to date.
fn outdate_builds(base: &Base, writes: &mut [Write]) {
    let (workspace, mut built_ns) = (&base.view.workspace, None);
    let ignore = ignored_in(workspace);
    for Write { path, found, new, .. } in writes {
        if let Some(new) = new.as_mut().filter(|it| it.is_file() && it.changed_ns != 0 && found.is_some())
            && !(base.is_live(path) || in_git_directory(path) || ignore.top(path, false).is_some())
            && new.changed_ns < *built_ns.get_or_insert_with(|| caches::last_built_ns(workspace))
        {
            new.modified_ns = now_ns();
        }
    }
}

/// The mtime to give an entry that is not replaced, so that build tools see the same times as in the branch.
fn retime(base: &Base, Delta { path, base: origin, new, .. }: &Delta) -> Option<Retime> {
    let (new, path_rules) = (new.as_ref()?, &base.view.path_rules);
    let is_as_copied =
        origin.state().is_some_and(|was| was.copy_modified_ns.unwrap_or(was.modified_ns) == new.modified_ns);
    // A live directory always needs it, as the commit itself changes its mtime. Git's files never get it: git compares
    // the index's mtime with its entries' to detect racily clean files.
    let is_wanted = match new.is_dir() {
        true => base.is_live(path),
        false => !is_as_copied && (new.is_file() || base.is_live(path)) && role(path) == Role::File,
    };
    if !is_wanted || path_rules.hides(path) || path_rules.seals(path) || is_home(path) {
        return None;
    }
    let found = base.view.workspace.stat(path).ok().filter(|it| it.kind == new.kind() && is_ours(*it))?;
    let is_undisturbed = origin.state().is_some_and(|was| {
        was.modified_ns == found.modified_ns && (found.is_dir() || was.size == found.size)
    });
    (is_undisturbed || (found.is_dir() && new.modified_ns > found.modified_ns)).then(|| Retime {
        path: path.clone(),
        found,
        modified_ns: new.modified_ns,
    })
}

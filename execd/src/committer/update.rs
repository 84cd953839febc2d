//! The `update_branch` action, and the parts of it that a `follow` uses: merging the workspace's changes into the branch.
//!
//! They are written through the overlay, so the branch's running commands see ordinary edits.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use execd_proto::{Code, Error, FileKind, Result, UpdateBranch, UpdateResult};
use execd_tree::path::split;
use execd_tree::snapshot::{FileState, Origin};
use execd_tree::{Receipt, modified_at};
use rustix::fs::{AtFlags, OFlags};

use super::apply;
use super::base::Base;
use super::base::notes::Record;
use super::capture::branch::Scan;
use super::capture::workspace::ignored_in;
use super::content::Reader;
use super::history::History;
use super::home::is_home;
use super::merge::lines::refuse_conflicts;
use super::merge::{Delta, Fate, Plan, named};
use super::repository::{Direction, Role, role};
use super::service::State;
use super::undo::data::UndoData;
use super::view::now_ns;
use crate::context::Context;
use crate::git::{GIT, in_git_directory};
use crate::workspace::Workspace;

/// How long to wait for the owner's git to finish, and from what age its lock is taken for a leftover.
const GIT_WAIT: Duration = Duration::from_secs(1);
const STALE_LOCK: Duration = Duration::from_secs(60);
pub(super) const MIDWAY: &str = "the workspace is in the middle of a git merge or rebase";

/// Whether the plan would bring the owner's unfinished merge or rebase into the branch, with its conflicts.
pub(super) fn starts_operation(base: &Base, plan: &Plan) -> bool {
    let marks = ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply"];
    let mut items = marks.iter().filter_map(|name| plan.items.get(&base.view.own_git.join(name)));
    items.any(|it| it.delta.base == Origin::Absent)
}

/// Waits for the owner's git to finish a checkout or a commit, and says whether it has.
pub(super) fn await_git(base: &Base) -> bool {
    let (lock, start) = (base.view.own_git.join("index.lock"), Instant::now());
    loop {
        let Ok(lock) = base.view.workspace.stat(&lock) else { return true };
        let age = Duration::from_nanos(now_ns().saturating_sub(lock.changed_ns).try_into().unwrap_or(0));
        if age.max(start.elapsed()) > GIT_WAIT {
            return age > STALE_LOCK;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Call it once the overlay's cache has been dropped, after the time `since`.
pub(super) fn see_live_layer(state: &mut State, since: i64, with_conflicts: bool) -> Result<()> {
    let State { base, live, reader, follower, history, .. } = state;
    history.iter_mut().for_each(History::live_changed);
    live.catch_up(base, reader)?;
    base.note(Record::seen(since.max(base.since())));
    live.hold_git_files(base);
    follower.capture_shadowed(base, reader, with_conflicts)
}

pub(super) fn update(
    state: &mut State,
    cx: &Context<Workspace>,
    &UpdateBranch { markers, .. }: &UpdateBranch,
) -> Result<UpdateResult> {
    let base = &*state.base.clone();
    await_git(base);
    state.follower.is_new = false;
    state.follower.poll(base);
    state.standing.may_retry = true;
    see_live_layer(state, base.since(), true)?;
    let mut plan = plan(state, Direction::Update { markers })?;
    if starts_operation(base, &plan) && !work(state)?.is_empty() {
        let message = format_args!("the branch was not updated, because {MIDWAY}");
        return Err(Error::new(Code::Busy, message, "Finish or abort that, then send this again."));
    }
    let (mut result, mut records) =
        (UpdateResult { merged: plan.merged(), ..UpdateResult::default() }, Vec::new());
    if markers {
        result.unresolved = named(&plan.leave_out_conflicts(|it| it.fate == Fate::Take));
        let marked =
            plan.items.values_mut().filter_map(|it| it.conflict.take().map(|_| it.delta.path.clone()));
        let marked: Vec<_> = marked.collect();
        records.extend((!marked.is_empty()).then(Record::marked));
        result.marked = named(&marked);
    }
    let what = "the branch was not updated, because these conflict with the workspace";
    refuse_conflicts(
        base,
        &plan,
        what,
        "Update it with `markers` (--markers), and resolve them in the branch.",
    )?;
    result.set_aside.clone_from(&plan.git.set_aside);
    land(state, &plan, records, |updated| {
        result.updated = updated as u64;
        cx.receipt::<UpdateBranch>(&result)
    })?;
    state.standing.behind.clear();
    tidy(state);
    Ok(result)
}

pub(super) fn plan(state: &mut State, direction: Direction) -> Result<Plan> {
    let State { base, follower, reader, git, live, .. } = state;
    follower.capture(base, reader)?;
    live.look_again();
    let mut deltas: Vec<_> = follower.pending.values().cloned().collect();
    // A transaction could not put a copy in the place of such a file, but it can once the file is hidden.
    deltas.iter().filter(|it| base.view.is_stuck(&it.path)).for_each(|it| hide(base, &it.path, false));
    let objects = missing_objects(base, reader, &deltas)?;
    deltas.extend(objects.into_iter().filter(|it| !follower.pending.contains_key(&it.path)));
    Plan::new(base, reader, deltas, direction, git)
}

/// Applies a plan to the branch, and moves the base with it. `receipt` is told how many paths change. Says whether the
/// base's move is saved.
pub(super) fn land(
    state: &mut State,
    plan: &Plan,
    mut records: Vec<Record>,
    receipt: impl FnOnce(usize) -> Result<Receipt>,
) -> Result<bool> {
    let State { base, follower, branch_journal, branch_dir, meter, history, live, reader, .. } = &mut *state;
    let (mut writes, now) = (apply::writes(base, plan)?, now_ns());
    // With the time of the owner's save, `make` could take a later build in the branch for up to date.
    for new in writes.iter_mut().filter(|_| !follower.is_new).filter_map(|it| it.new.as_mut()) {
        new.modified_ns = now;
    }
    // A new directory in the branch hides the live layer, so the live trees in it must be copied from now on.
    let made = plan.items.values().filter(|it| it.is_written() && it.is_dir() && it.found.is_none());
    for top in made.flat_map(|it| base.live_beneath(&it.delta.path)).collect::<BTreeSet<_>>() {
        records.push(Record::of_live_tree(&top, false));
        follower.revisit(top);
    }
    let settled = || plan.items.values().filter(|it| it.is_settled());
    records.extend(settled().map(|it| {
        let copy_modified_ns = if it.is_written() {
            (!follower.is_new).then_some(now)
        } else {
            it.found.map(|it| it.modified_ns)
        };
        Record::of(&it.delta.path, it.delta.new.clone().map(|it| FileState { copy_modified_ns, ..it }).into())
    }));
    let receipt = receipt(writes.len())?;
    let saved = if records.is_empty() && writes.is_empty() && plan.direction == Direction::Follow {
        base.save()
    } else {
        let transaction = apply::transaction(&plan.target, &writes, &[], false, meter)?;
        let _locks = apply::lock_git(plan, branch_dir)?;
        let action = if plan.direction == Direction::Follow { "follow" } else { "update_branch" };
        let step = history.as_mut().map(|history| {
            live.catch_up(base, reader)?;
            history.begin_taking(action, &records)
        });
        let step = step.transpose()?;
        let landed = transaction.commit(&plan.target, branch_journal, |_| {
            base.propose(&receipt.id, &records).map(|()| ((), receipt))
        });
        let saved = landed.map(|()| base.confirm(records));
        if let Some((history, step)) = history.as_mut().zip(step) {
            // If this fails the step stays open, and gets the changes at the next capture.
            let _ = live.catch_up(base, reader).and_then(|()| history.end(step));
            history.keep_to_budget();
        }
        saved?
    };
    settled().for_each(|it| _ = follower.pending.remove(&it.delta.path));
    let base = base.clone();
    let ignore = ignored_in(&base.view.workspace);
    if writes.iter().any(|it| it.new.is_some() && ignore.top(&it.path, false).is_some()) {
        outdate_builds(state, now_ns);
    }
    Ok(saved.is_ok())
}

/// Gives the present time to each file that differs from the workspace's and is older than the owner's last build.
/// The branch now has that build, and `make` would take it for one of the branch's own files.
pub(super) fn outdate_builds(state: &mut State, built_ns: impl FnOnce() -> i64) {
    let (edited, built_ns) = (work(state).unwrap_or_default(), LazyCell::new(built_ns));
    let (merged, ignore) = (&state.base.view.merged, ignored_in(&state.base.view.workspace));
    let differing = edited.iter().chain(state.follower.pending.values());
    for Delta { path, .. } in differing.filter(|it| it.base.state().is_some_and(FileState::is_file)) {
        if !in_git_directory(path)
            && ignore.top(path, false).is_none()
            && merged.stat(path).is_ok_and(|it| it.kind == FileKind::File && it.changed_ns < *built_ns)
            && let Ok(file) = merged.open_to_read(path)
        {
            let _ = rustix::fs::futimens(file, &modified_at(now_ns()));
        }
    }
}

/// Frees what the journal, the notes and the store no longer need.
pub(super) fn tidy(State { base, follower, branch_journal, state_dir, .. }: &mut State) {
    if branch_journal.wants_compaction() {
        branch_journal.compact();
    }
    let pending = follower.pending.values().filter_map(|it| Some(it.new.as_ref()?.content.clone()));
    base.collect(|| pending.chain(UndoData::contents(state_dir)).collect());
}

/// The branch's changes to files that git does not ignore.
pub(super) fn work(State { base, live, reader, .. }: &mut State) -> Result<Vec<Delta>> {
    let ignore = ignored_in(&base.view.workspace);
    let counts = |path: &Path| !is_home(path) && !path.ends_with(GIT) && !ignore.ignores(path, true);
    Ok(Scan::run(base, live, reader, counts)?.deltas)
}

/// Puts a whiteout on an entry of the live layer, if that can be done.
pub(super) fn hide(base: &Base, path: &Path, is_dir: bool) {
    let ((dir, name), flags) = (split(path), if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() });
    let dir = base.view.merged.open_resolved(dir, OFlags::PATH | OFlags::DIRECTORY);
    let _ = dir.and_then(|dir| rustix::fs::unlinkat(dir, name, flags));
}

/// The workspace's objects that the branch does not show, in each repository whose state has changed. A pinned branch
/// shows no new ones, and another's own `git gc` or new directories can hide them.
fn missing_objects(base: &Base, reader: &Reader, deltas: &[Delta]) -> Result<Vec<Delta>> {
    let (view, is_object) = (&base.view, |path: &Path| role(path) == Role::Object);
    let state = deltas.iter().filter(|it| in_git_directory(&it.path) && role(&it.path) == Role::State);
    let dirs: BTreeSet<_> = state.flat_map(|it| it.path.ancestors().skip(1)).collect();
    let stores = dirs.iter().flat_map(|dir| [dir.join("objects"), dir.join("lfs/objects")]);
    let (mut ahead, mut missing): (Vec<PathBuf>, _) =
        (stores.filter(|it| is_object(it)).collect(), Vec::new());
    while let Some(path) = ahead.pop() {
        let Some(meta) = view.workspace.look(&path)?.filter(|_| !view.shows_through(&path)) else { continue };
        if view.merged.look(&path)?.is_none() {
            let mut new = FileState { group: None, ..meta.into() };
            reader.fill(&view.workspace, &path, &mut new);
            let source = (view.workspace.clone(), path.clone());
            missing.push(Delta { path: path.clone(), base: Origin::Absent, new: Some(new), source });
        }
        if meta.is_dir() {
            ahead.extend(view.workspace.children(&path)?.into_iter().filter(|it| is_object(it)));
        }
    }
    Ok(missing)
}

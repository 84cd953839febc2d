//! Keeps track of the workspace's changes that a branch has not taken yet.
//!
//! The [`Watch`] names paths. [`Follower::capture`] looks at those, copies what has changed into the store, and adds it to
//! `pending`. `update` merges that into the branch, and what it cannot merge stays pending. A change in a live tree
//! needs none of this, only that the overlay's cache be dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use execd_proto::Result;
use execd_tree::parallel::in_batches;
use execd_tree::path::split;
use execd_tree::snapshot::{FileState, Origin};
use execd_tree::{Meta, modified_at};

use super::watch::Watch;
use super::workspace::{Capture, Captured, Found, Size, Uncopied};
use crate::committer::base::notes::Record;
use crate::committer::base::{Base, cannot_use};
use crate::committer::content::{self, Reader, may_match};
use crate::committer::home::is_home;
use crate::committer::merge::Delta;
use crate::committer::repository::{Role, role};
use crate::committer::view::{is_stable, now_ns};
use crate::git::{GIT, in_git_directory};

/// The most that is copied of a new tree that should be live, and appears where it cannot show through.
pub(in crate::committer) const MAX_UNSHOWN: Size = Size { paths: 100_000, bytes: 1 << 30 };
/// How often to look again if the workspace changes during a capture.
const ROUNDS: usize = 3;

pub(in crate::committer) struct Follower {
    /// Started by the first follow, unless the branch is pinned.
    watch: Option<Arc<Watch>>,
    live_watch: LiveWatch,
    /// The frozen paths to look at.
    dirty: BTreeSet<PathBuf>,
    /// The overlay may have cached what has since changed in the live layer.
    pub is_stale: bool,
    pub pending: BTreeMap<PathBuf, Delta>,
    /// The new trees that neither show through nor were copied.
    pub unshown: BTreeSet<PathBuf>,
    /// The branch has never run anything, so files can have the workspace's times.
    pub is_new: bool,
}

/// Live trees can be large, so they are watched from a thread of their own.
enum LiveWatch {
    Due,
    Starting(JoinHandle<()>),
    Complete,
}

impl Follower {
    pub fn new(is_new: bool) -> Self {
        let (dirty, (pending, unshown)) = ([PathBuf::new()].into(), Default::default());
        Self { watch: None, live_watch: LiveWatch::Due, dirty, is_stale: false, pending, unshown, is_new }
    }

    /// Whether the workspace is as it was at the last capture.
    pub fn is_quiet(&self) -> bool {
        matches!(self.live_watch, LiveWatch::Complete)
            && !self.is_stale
            && self.dirty.is_empty()
            && self.watch.as_ref().is_some_and(|it| it.is_quiet())
    }

    pub fn is_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// Has the next capture look at a path.
    pub fn revisit(&mut self, path: PathBuf) {
        self.dirty.insert(path);
    }

    /// Takes in what the watch has seen. For a pinned branch, anything may have changed.
    pub fn poll(&mut self, base: &Base) {
        if base.view.is_pinned {
            self.dirty.extend((!self.is_new).then(PathBuf::new));
            return;
        }
        self.is_stale |= !matches!(self.live_watch, LiveWatch::Complete);
        if matches!(&self.live_watch, LiveWatch::Starting(thread) if thread.is_finished()) {
            self.live_watch = LiveWatch::Complete;
        }
        self.take_events(base);
    }

    fn take_events(&mut self, base: &Base) {
        let Some(watch) = &self.watch else { return };
        let Some(paths) = watch.changed() else {
            (self.dirty, self.is_stale) = ([PathBuf::new()].into(), true);
            return self.live_watch = LiveWatch::Due;
        };
        let is_known = |dir: &&Path| {
            base.view.is_top(dir)
                || base
                    .get(dir)
                    .is_ok_and(|it| it.is_some_and(|it| it.state().is_some_and(FileState::is_dir)))
        };
        for path in paths.iter().filter(|it| role(it) != Role::Local) {
            if base.is_live(path) {
                self.is_stale = true;
                watch.add_tree(&base.view.workspace, path);
                continue;
            }
            let parents = path.ancestors().skip(1).take_while(|it| !is_known(it));
            let top = parents.last().unwrap_or(path);
            self.is_stale |= base.get(top) == Ok(Some(Origin::Absent)) && !base.is_sealed(split(top).0);
            // A directory that is merged with a live one lists as empty once that is removed.
            self.is_stale |= is_known(&top) && !base.is_sealed(top);
            self.dirty.insert(top.into());
        }
    }

    /// Starts to watch the live trees, unless that is done.
    pub fn watch_live(&mut self, base: &Base) {
        let (LiveWatch::Due, Some(watch)) = (&self.live_watch, self.watch.clone()) else { return };
        let (workspace, mut tops) = (base.view.workspace.clone(), base.live_beneath("".as_ref()));
        tops.extend(base.view.tops.iter().filter(|it| base.is_live(it)).cloned());
        let watch_all =
            move || tops.iter().filter(|it| !is_home(it)).for_each(|it| watch.add_tree(&workspace, it));
        self.live_watch = thread::Builder::new().spawn(watch_all).map_or(LiveWatch::Due, LiveWatch::Starting);
    }

    /// Looks at the dirty paths, by their metadata alone.
    fn survey(&mut self, base: &Base) -> Result<(Vec<PathBuf>, Captured)> {
        let view = &base.view;
        let mut paths = Vec::from_iter(self.dirty.iter().cloned());
        paths.dedup_by(|it, parent| it.starts_with(parent));
        if !view.is_pinned {
            self.watch.get_or_insert_with(|| Watch::new().into());
        }
        let must_copy = |path: &Path, meta: Meta| {
            view.merged.look(path) == Ok(None)
                && (view.is_pinned || MAX_UNSHOWN.holds(&view.workspace, path, meta))
        };
        let captured = Capture::new(view, Some(base), self.watch.as_deref(), &must_copy).run(&paths)?;
        Ok((paths, captured))
    }

    /// How many paths differ from the base, or the most if one can never be taken. The next capture looks only at those.
    pub fn count_changes(&mut self, base: &Base) -> Result<usize> {
        let (_, Captured { found, uncopied, .. }) = self.survey(base)?;
        let paths = found.iter().map(|it| &it.path).chain(uncopied.iter().map(|it| &it.0));
        self.dirty = paths.cloned().collect();
        let needs_freezing = found.iter().any(|it| keeps_frozen(base, &it.path))
            || uncopied.iter().any(|it| it.1 == Uncopied::Stuck);
        Ok(if needs_freezing { usize::MAX } else { found.len() })
    }

    /// Brings `pending` up to date. The overlay's cache must be fresh.
    pub fn capture(&mut self, base: &Base, reader: &Reader) -> Result<()> {
        for _ in 0..ROUNDS {
            let (paths, Captured { mut found, uncopied, .. }) = self.survey(base)?;
            let is_beneath = |path: &Path| {
                path.ancestors().any(|it| paths.binary_search_by(|top| top.as_path().cmp(it)).is_ok())
            };
            self.pending.retain(|path, _| !is_beneath(path) || base.is_live(path));
            self.unshown.retain(|path| !is_beneath(path));
            found.retain(|it| !keeps_frozen(base, &it.path));
            self.dirty = self.read(base, reader, found)?;
            uncopied.into_iter().for_each(|(path, why)| self.leave_live(base, path, why));
            // Git's files must be of one moment.
            self.take_events(base);
            if self.dirty.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn leave_live(&mut self, base: &Base, path: PathBuf, why: Uncopied) {
        let view = &base.view;
        if view.merged.look(&path) == Ok(None) {
            self.unshown.extend(matches!(why, Uncopied::Live | Uncopied::PastBudget).then_some(path));
            return;
        }
        // Where the branch has made its own first, that stays an addition.
        if view.shows_through(&path) {
            base.note(Record::of_live_tree(&path, true));
        }
        self.watch.iter().for_each(|watch| watch.add_tree(&view.workspace, &path));
    }

    /// Adds the live files that have changed beneath a version of the branch's. Unless `all`, only those that the branch
    /// has opened for writing and left as they were.
    pub fn capture_shadowed(&mut self, base: &Base, reader: &Reader, all: bool) -> Result<()> {
        self.pending.retain(|path, _| !base.is_live(path));
        let mut found = Vec::new();
        for path in base.shadowed().into_iter().filter(|it| !is_home(it) && !base.view.path_rules.hides(it)) {
            let (Some(Origin::Was(was)), now) = (base.get(&path)?, base.view.workspace.look(&path)?) else {
                continue;
            };
            let is_same = now.is_some_and(|now| FileState::from(now).stamp() == was.stamp());
            if is_same
                || now.is_some_and(|it| it.is_dir())
                || !matches!(role(&path), Role::File | Role::State)
            {
                continue;
            }
            let mut own = base
                .view
                .upper
                .look(&path)?
                .map(FileState::from)
                .filter(|it| may_match(it, Some(&was), &path));
            own.iter_mut().for_each(|own| reader.fill(&base.view.upper, &path, own));
            if all || own.is_some_and(|own| own.is_like(&was)) {
                found.push(Found { path, was: Some(was), now });
            }
        }
        self.read(base, reader, found).map(drop)
    }

    /// Reads what was found, and returns the paths that changed meanwhile.
    fn read(&mut self, base: &Base, reader: &Reader, found: Vec<Found>) -> Result<BTreeSet<PathBuf>> {
        let (is_new, mut all) =
            (self.is_new, found.into_iter().map(|it| (it, Read::Raced)).collect::<Vec<_>>());
        in_batches(&mut all, |batch| {
            batch
                .iter_mut()
                .try_for_each(|(found, read)| Read::of(base, reader, found, is_new).map(|it| *read = it))
        })?;
        let mut raced = BTreeSet::new();
        for (Found { path, .. }, read) in all {
            match read {
                Read::Changed(delta) => _ = self.pending.insert(path, *delta),
                Read::Raced => _ = raced.insert(path),
                Read::Same => {}
            }
        }
        Ok(raced)
    }
}

/// A pinned branch keeps git's config as it was frozen, since that is the file whose logins the cell hides.
fn keeps_frozen(base: &Base, path: &Path) -> bool {
    base.view.is_pinned && is_git_config(path)
}

pub(in crate::committer) fn is_git_config(path: &Path) -> bool {
    path.starts_with(GIT)
        && (path.ends_with("config") || path.ends_with("config.worktree"))
        && role(path) == Role::File
}

enum Read {
    Changed(Box<Delta>),
    /// Only its stamp differs, which the base now has.
    Same,
    Raced,
}

impl Read {
    fn of(base: &Base, reader: &Reader, Found { path, was, now }: &Found, is_new: bool) -> Result<Self> {
        let workspace = &base.view.workspace;
        let mut new = now.map(|now| FileState { group: None, ..now.into() });
        if let (Some(new), Some(now)) = (&mut new, now) {
            let is_stable = is_stable(new.changed_ns);
            reader.fill(workspace, path, new);
            let same = was.as_ref().filter(|was| !new.content.is_empty() && was.is_like(new));
            let kept = match same.is_some() || !new.is_file() || base.store.has(&new.content) {
                true => Ok(()),
                false => content::keep(&base.store, path, &(workspace.clone(), path.clone()), new),
            };
            match kept {
                _ if workspace.stat(path).map(|it| it.version()) != Ok(now.version()) && !now.is_dir() => {
                    return Ok(Self::Raced);
                }
                // It counts as unchanged for as long as it cannot be read.
                Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return Ok(Self::Same),
                kept => kept.map_err(cannot_use("keep the workspace's changes"))?,
            }
            new.changed_ns = if is_stable { new.changed_ns } else { 0 };
            if let Some(was) = same {
                let copy_modified_ns = Some(touch(base, path, was, new, is_new));
                base.note(Record::of(path, Origin::Was(FileState { copy_modified_ns, ..new.clone() })));
                return Ok(Self::Same);
            }
        }
        let source = base.store.locate(new.as_ref().filter(|it| it.is_file()).map_or(&[], |it| &it.content));
        let origin = base.get(path)?.unwrap_or(Origin::Unknown);
        Ok(Self::Changed(Delta { path: path.clone(), base: origin, new, source }.into()))
    }
}

/// Passes the owner's `touch` on to the branch's copy, unless the branch has changed that. Returns the copy's mtime.
fn touch(base: &Base, path: &Path, was: &FileState, new: &FileState, is_new: bool) -> i64 {
    let (merged, copied_ns) = (&base.view.merged, was.copy_modified_ns.unwrap_or(was.modified_ns));
    let modified_ns = if is_new { new.modified_ns } else { now_ns() };
    let is_wanted = new.is_file() && new.modified_ns != was.modified_ns && !in_git_directory(path);
    let copy = is_wanted.then(|| merged.open_to_read(path).ok()).flatten();
    let copy = copy.filter(|it| Meta::of(it).is_ok_and(|it| it.modified_ns == copied_ns));
    copy.and_then(|it| rustix::fs::futimens(it, &modified_at(modified_ns)).ok())
        .map_or(copied_ns, |()| modified_ns)
}

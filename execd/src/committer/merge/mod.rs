//! Merges one tree's changes into another. Commit, undo, update and follow differ only in which trees those are.
//!
//! [`Plan::new`] takes a [`Delta`] for each path at which the source differs from the base, and looks at the target
//! there. Each path is merged by itself, then directories are fitted to their entries, and `repository` merges git's
//! state. A plan changes nothing. `writes` turns it into what `apply` takes.

pub mod caches;
pub mod git_config;
mod judge;
pub mod lines;
pub mod sides;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Merged, Result, Retry};
use execd_tree::parallel::in_batches;
use execd_tree::path::{encode, split};
use execd_tree::snapshot::{FileState, Origin, Pick};
use execd_tree::{Meta, Root};

use self::judge::{Judge, whole_repositories};
use self::sides::Seen;
use crate::committer::base::Base;
use crate::committer::capture::workspace::ignored_in;
use crate::committer::content::{Location, Reader};
use crate::committer::home::is_home;
use crate::committer::ignore::Ignore;
use crate::committer::repository::{self, Direction, Git, Role, role};
use crate::committer::view::Budget;
use crate::git::GIT;

/// How many paths a result names.
const MAX_NAMED: usize = 50;
const MAX_NAMED_BYTES: usize = 200;

/// A path at which the source differs from the base.
#[derive(Clone)]
pub(in crate::committer) struct Delta {
    pub path: PathBuf,
    pub base: Origin,
    pub new: Option<FileState>,
    pub source: Location,
}

/// What becomes of a path in the target.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::committer) enum Fate {
    /// Nothing need be done.
    Keep,
    Take,
    Combine {
        mode: u32,
        content: Pick,
    },
    /// The target keeps its own version, and the source's change is still to be merged.
    LeftOut,
    /// It is part of git's state.
    Git,
}

pub(in crate::committer) struct Item {
    pub delta: Delta,
    pub found: Option<Meta>,
    /// The same, with its content if that was read.
    pub target: Option<FileState>,
    /// With a conflict, what is done if that is overruled.
    pub fate: Fate,
    pub conflict: Option<String>,
    /// The source has no change here. It follows from one at a parent or a child.
    pub is_implied: bool,
}

pub(in crate::committer) struct Plan {
    pub target: Arc<Root>,
    pub direction: Direction,
    /// A directory comes right before what it holds.
    pub items: BTreeMap<PathBuf, Item>,
    pub git: repository::Outcome,
    /// What the merge of git's state read of the target.
    pub seen: Seen,
    /// The caches, and paths in the home, that both sides have changed.
    pub left_out: BTreeSet<PathBuf>,
}

impl Item {
    pub fn is_dir(&self) -> bool {
        self.delta.new.as_ref().is_some_and(FileState::is_dir)
    }

    fn was_dir(&self) -> bool {
        self.found.is_some_and(|it| it.is_dir())
    }

    /// Whether the target changes here.
    pub fn is_written(&self) -> bool {
        matches!(self.fate, Fate::Take | Fate::Combine { .. })
    }

    /// Whether the target will have the source's change, so that the base can move.
    pub fn is_settled(&self) -> bool {
        !self.is_implied && self.fate != Fate::LeftOut
    }
}

impl Plan {
    pub fn new(
        base: &Base,
        reader: &Reader,
        deltas: Vec<Delta>,
        direction: Direction,
        git: &Git,
    ) -> Result<Self> {
        let into_branch = direction.is_into_branch() || direction == Direction::Import;
        let target = if into_branch { &base.view.merged } else { &base.view.workspace };
        let (whole, ignore) = (whole_repositories(&deltas), ignored_in(&base.view.workspace));
        let item = |delta| Item {
            delta,
            found: None,
            target: None,
            fate: Fate::Keep,
            conflict: None,
            is_implied: false,
        };
        let mut items: Vec<_> = deltas.into_iter().map(item).collect();
        let judge = Judge { base, reader, target, direction, ignore: &ignore, whole: &whole };
        in_batches(&mut items, |batch| batch.iter_mut().try_for_each(|item| judge.item(item)))?;

        let items = items.into_iter().map(|it| (it.delta.path.clone(), it)).collect();
        let (outcome, seen, left_out) = Default::default();
        let mut plan = Self { target: target.clone(), direction, items, git: outcome, seen, left_out };
        let trees = [&*base.view.workspace, &base.view.merged];
        let is_cache = caches::finder(&trees, &ignore);
        plan.add_parents(base, &is_cache)?;
        plan.add_entries(&ignore)?;
        let in_conflict = plan.items.values().filter(|it| it.conflict.is_some());
        plan.left_out.extend(in_conflict.filter_map(|it| is_cache(&it.delta.path)).collect::<Vec<_>>());
        plan.left_out.clone().iter().for_each(|top| plan.leave_out(top));
        let in_home =
            plan.leave_out_conflicts(|it| is_home(&it.delta.path) && caches::is_dispensable(&it.delta.path));
        plan.left_out.extend(in_home);
        plan.spare_directories();
        if plan.items.values().any(|it| it.fate == Fate::Git) {
            match sides::with(base, &plan, |merge| repository::merge(git, merge)) {
                Ok(merged) => (plan.git, plan.seen) = merged,
                Err(error) if error.retry() == Retry::Later => return Err(error),
                // The files can still be reviewed, and committed without it.
                Err(error) => plan.git.conflicts.push((GIT.into(), error.message)),
            }
        }
        plan.merge_git_config(&base.view.own_git)?;
        Ok(plan)
    }

    /// Adds each directory that the target has lost, and that the source's changes need.
    fn add_parents(&mut self, base: &Base, is_cache: &impl Fn(&Path) -> Option<PathBuf>) -> Result<()> {
        let needs_parent = |it: &&Item| it.is_written() && it.delta.new.is_some() && it.found.is_none();
        let mut ahead: Vec<_> =
            self.items.values().filter(needs_parent).map(|it| it.delta.path.clone()).collect();
        let mut present = BTreeSet::new();
        while let Some(child) = ahead.pop() {
            let path = split(&child).0;
            if base.view.is_top(path) || self.items.contains_key(path) || present.contains(path) {
                continue;
            }
            let found = self.target.look(path)?;
            if found.is_some_and(|it| it.is_dir()) {
                present.insert(path.to_owned());
                continue;
            }
            if let Some(cache) = is_cache(&child) {
                self.left_out.insert(cache);
                continue;
            }
            let sides = [&base.view.merged, &base.view.workspace];
            let mode = sides
                .iter()
                .find_map(|it| it.stat(path).ok().filter(Meta::is_dir))
                .map_or(0o755, |it| it.mode);
            let kind = execd_proto::FileKind::Directory.into();
            let new = FileState {
                kind,
                mode,
                modified_ns: crate::committer::view::now_ns(),
                ..FileState::default()
            };
            let is_at_stake = found.is_some() || !(role(path) == Role::Object || is_home(path));
            let why = is_at_stake.then_some("one side deleted it, and the other wrote in it");
            self.imply(path, found, Some(new), why);
            ahead.push(path.into());
        }
        Ok(())
    }

    /// Adds what only the target has, in each directory that is to go.
    fn add_entries(&mut self, ignore: &Ignore) -> Result<()> {
        let goes = |it: &&Item| it.is_written() && it.was_dir() && !it.is_dir();
        let mut ahead: Vec<_> = self.items.values().filter(goes).map(|it| it.delta.path.clone()).collect();
        let mut budget = Budget::default();
        while let Some(dir) = ahead.pop() {
            let is_replaced = dir
                .ancestors()
                .filter_map(|it| self.items.get(it))
                .any(|it| !it.is_dir() && it.delta.new.is_some());
            for path in self.target.children(&dir)? {
                let Some(found) = self.target.look(&path)?.filter(|_| !self.items.contains_key(&path)) else {
                    continue;
                };
                budget.spend(&path)?;
                let is_at_stake = role(&path) != Role::Local;
                self.imply(
                    &path,
                    Some(found),
                    None,
                    is_at_stake.then_some("one side added it, and the other deleted its directory"),
                );
                // As under git, a build's leftovers keep their directory.
                if !is_replaced && ignore.top(&path, found.is_dir()) == Some(&path) {
                    self.leave_out(&path);
                } else if found.is_dir() {
                    ahead.push(path);
                }
            }
        }
        Ok(())
    }

    fn imply(&mut self, path: &Path, found: Option<Meta>, new: Option<FileState>, conflict: Option<&str>) {
        let base = if new.is_some() { Origin::Absent } else { Origin::Unknown };
        let delta = Delta { path: path.into(), base, new, source: (self.target.clone(), path.into()) };
        let (target, conflict) = (found.map(FileState::from), conflict.map(String::from));
        self.items
            .insert(path.into(), Item { delta, found, target, fate: Fate::Take, conflict, is_implied: true });
    }

    fn leave_out(&mut self, top: &Path) {
        for (_, item) in self.items.range_mut(top.to_owned()..).take_while(|(path, _)| path.starts_with(top))
        {
            (item.fate, item.conflict) = (Fate::LeftOut, None);
        }
    }

    /// Leaves out each conflict for which `applies` holds, together with any directory around it that is made or
    /// removed. Returns their paths.
    pub fn leave_out_conflicts(&mut self, applies: impl Fn(&Item) -> bool) -> Vec<PathBuf> {
        let conflicts = self.items.values().filter(|it| it.conflict.is_some() && applies(it));
        let paths: Vec<_> = conflicts.map(|it| it.delta.path.clone()).collect();
        for path in &paths {
            let is_remade = |dir: &&Path| {
                self.items.get(*dir).is_some_and(|it| it.is_written() && it.is_dir() != it.was_dir())
            };
            let top = path.ancestors().skip(1).filter(is_remade).last().unwrap_or(path);
            match self.items.get_mut(top) {
                Some(item) if item.fate == Fate::LeftOut => {}
                Some(item) if item.is_dir() && item.was_dir() => {
                    (item.fate, item.conflict) = (Fate::LeftOut, None)
                }
                _ => self.leave_out(top),
            }
        }
        paths
    }

    /// Keeps each directory that was to be deleted, and holds something that stays.
    fn spare_directories(&mut self) {
        let stays = |it: &&Item| it.found.is_some() && !it.is_written();
        let staying = self.items.values().filter(stays).map(|it| split(&it.delta.path).0.to_owned());
        for parent in staying.collect::<BTreeSet<_>>() {
            for dir in parent.ancestors() {
                match self.items.get_mut(dir).filter(|it| it.is_written() && !it.is_dir()) {
                    Some(item) if item.delta.new.is_none() => (item.fate, item.conflict) = (Fate::Keep, None),
                    Some(item) => {
                        item.conflict = Some("one side replaced it, and the other wrote in it".into())
                    }
                    None => {}
                }
            }
        }
    }

    /// Lets the source win every conflict.
    pub fn force(&mut self) {
        for item in self.items.values_mut().filter(|it| it.conflict.is_some()) {
            (item.fate, item.conflict) = (Fate::Take, None);
        }
    }

    /// Each path that conflicts, and why.
    pub fn conflicts(&self) -> impl Iterator<Item = (&Path, &str)> {
        let files = self.items.iter().filter_map(|(path, it)| Some((&**path, it.conflict.as_deref()?)));
        files.chain(self.git.conflicts.iter().map(|(path, why)| (&**path, &**why)))
    }

    /// Whether git's state changes in the target, or would but for a conflict.
    pub fn changes_git(&self) -> bool {
        !self.git.writes.is_empty() || !self.git.conflicts.is_empty()
    }

    pub fn merged(&self) -> Option<Merged> {
        let is_merged = |it: &&Item| matches!(it.fate, Fate::Combine { .. }) && it.conflict.is_none();
        let paths: Vec<_> = self.items.values().filter(is_merged).map(|it| &it.delta.path).collect();
        let merged = Merged { count: paths.len() as u64, paths: named(paths), replayed: self.git.replayed };
        (merged != Merged::default()).then_some(merged)
    }
}

/// The first of some paths, for a result.
pub(in crate::committer) fn named<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<String> {
    paths.into_iter().map(|it| encode(it)).filter(|it| it.len() <= MAX_NAMED_BYTES).take(MAX_NAMED).collect()
}

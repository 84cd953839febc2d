//! Merges one tree's changes into another. Commit, undo, update and follow differ only in which trees those are.
//!
//! [`Plan::new`] takes a [`Delta`] for each path at which the source differs from the base, and looks at the target
//! there. Each path is merged by itself, then directories are fitted to their entries, and `repository` merges git's
//! state. A plan changes nothing. `writes` turns it into what `apply` takes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Merged, Result, Retry};
use execd_tree::parallel::in_batches;
use execd_tree::path::{encode, split};
use execd_tree::snapshot::{self, FileState, Origin, Pick, Verdict};
use execd_tree::{Meta, Root};

use super::base::Base;
use super::caches;
use super::capture::ignored_in;
use super::content::{Location, Reader, may_match};
use super::home::is_home;
use super::ignore::Ignore;
use super::lines;
use super::repository::{self, Direction, Git, Role, role};
use super::sides::{self, Seen};
use super::view::Budget;
use crate::git::merge_file::Lines;
use crate::git::{GIT, in_git_directory};

/// How many paths a result names.
const MAX_NAMED: usize = 50;
const MAX_NAMED_BYTES: usize = 200;

/// A path at which the source differs from the base.
#[derive(Clone)]
pub(super) struct Delta {
    pub path: PathBuf,
    pub base: Origin,
    pub new: Option<FileState>,
    pub source: Location,
}

/// What becomes of a path in the target.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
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

pub(super) struct Item {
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

pub(super) struct Plan {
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
        let into_branch = matches!(direction, Direction::Update { .. } | Direction::Follow);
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
        let is_cache = caches::finder(base, &ignore);
        plan.add_parents(base, &is_cache)?;
        plan.add_entries(&ignore)?;
        let in_conflict = plan.items.values().filter(|it| it.conflict.is_some());
        plan.left_out.extend(in_conflict.filter_map(|it| is_cache(&it.delta.path)).collect::<Vec<_>>());
        plan.left_out.clone().iter().for_each(|top| plan.leave_out(top));
        let in_home = plan.leave_out_conflicts(|it| is_home(&it.delta.path));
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
            let new = FileState { kind, mode, modified_ns: super::view::now_ns(), ..FileState::default() };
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
pub(super) fn named<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<String> {
    paths.into_iter().map(|it| encode(it)).filter(|it| it.len() <= MAX_NAMED_BYTES).take(MAX_NAMED).collect()
}

/// The git directories that are added or deleted whole. There is no state to merge in those.
fn whole_repositories(deltas: &[Delta]) -> BTreeSet<PathBuf> {
    let heads = deltas.iter().filter(|it| it.path.ends_with("HEAD") && in_git_directory(&it.path));
    let dirs: BTreeSet<_> = heads.map(|it| split(&it.path).0).filter(|it| role(it) == Role::File).collect();
    let comes_or_goes = |it: &&Delta| it.new.is_none() || it.base == Origin::Absent;
    deltas
        .iter()
        .filter(|it| dirs.contains(&*it.path))
        .filter(comes_or_goes)
        .map(|it| it.path.clone())
        .collect()
}

/// Merges each path by itself.
struct Judge<'a> {
    base: &'a Base,
    reader: &'a Reader,
    target: &'a Arc<Root>,
    direction: Direction,
    ignore: &'a Ignore<'a>,
    whole: &'a BTreeSet<PathBuf>,
}

impl Judge<'_> {
    fn item(&self, item: &mut Item) -> Result<()> {
        let Delta { path, new, .. } = &item.delta;
        item.found = self.target.look(path)?;
        item.target = item.found.map(FileState::from);
        let is_whole = !self.whole.is_empty() && path.ancestors().any(|it| self.whole.contains(it));
        item.fate = match role(path) {
            // A lock that a killed git left would block the other side's.
            Role::Local if new.is_some() || !is_whole => Fate::Keep,
            Role::Object if new.is_some() => {
                if item.found.is_none() {
                    Fate::Take
                } else {
                    Fate::Keep
                }
            }
            // Later commits and tags may refer to it.
            Role::Object if !is_whole => Fate::Keep,
            Role::State if !is_whole => Fate::Git,
            _ => {
                self.file(item);
                return Ok(());
            }
        };
        Ok(())
    }

    fn file(&self, item: &mut Item) {
        let Delta { path, base, new, source } = &mut item.delta;
        let into_branch = Arc::ptr_eq(self.target, &self.base.view.merged);
        // It is copied all the same, lest the owner's next save show at once.
        if into_branch && new.as_ref().is_some_and(|it| !it.is_dir()) && self.base.view.shows_through(path) {
            return item.fate = Fate::Take;
        }
        if let Some(target) = &mut item.target {
            match base.state().filter(|was| was.stamp() == target.stamp() && !into_branch) {
                Some(was) if !was.content.is_empty() => target.content.clone_from(&was.content),
                _ if may_match(target, base.state(), path) || may_match(target, new.as_ref(), path) => {
                    self.reader.fill(self.target, path, target)
                }
                _ => {}
            }
            new.iter_mut()
                .filter(|new| may_match(new, Some(target), path))
                .for_each(|new| self.reader.fill(&source.0, &source.1, new));
        }
        let (fate, conflict) = match snapshot::merge(base, item.target.as_ref(), new.as_ref()) {
            Verdict::Keep if self.both_wrote(item) => {
                (Fate::Take, Some("both sides wrote the same to it, and each may mean to add that"))
            }
            Verdict::Keep => (Fate::Keep, None),
            // A server that has it open would go on writing to the old file.
            Verdict::Take if into_branch && self.base.view.upper.is_being_written(&item.delta.path) => {
                (Fate::Take, Some("a command has it open for writing"))
            }
            Verdict::Take => (Fate::Take, None),
            Verdict::Conflict(why) => (Fate::Take, Some(why)),
            Verdict::Combine { mode, content: content @ Pick::Lines } => {
                match lines::merge(self.base, self.target, self.direction, &item.delta) {
                    Ok(Lines::Clean(_)) => (Fate::Combine { mode, content }, None),
                    Ok(Lines::Marked(_)) => {
                        (Fate::Combine { mode, content }, Some("both sides changed the same lines"))
                    }
                    Err(why) => (Fate::Take, Some(why)),
                }
            }
            Verdict::Combine { mode, content } => (Fate::Combine { mode, content }, None),
        };
        let is_commit = matches!(self.direction, Direction::Commit { .. }) && fate != Fate::Keep;
        let has_markers = || {
            (is_commit && lines::has_markers(self.base, &item.delta))
                .then_some("it still has conflict markers, which must be edited out in the branch")
        };
        (item.fate, item.conflict) = (fate, conflict.or_else(has_markers).map(String::from));
    }

    /// Whether both sides have written a live file that is now the same on both. If two runs each appended the same
    /// line, a commit would keep only one of the two.
    fn both_wrote(&self, Item { delta: Delta { path, base, .. }, target, .. }: &Item) -> bool {
        let Some(target) = target.as_ref().filter(|it| it.is_file() && it.size > 0) else { return false };
        matches!(self.direction, Direction::Commit { .. })
            && self.base.is_live(path)
            && !in_git_directory(path)
            && base
                .state()
                .map_or_else(|| self.ignore.top(path, false).is_none(), |was| !was.has_content_of(target))
    }
}

//! What a rewind writes, what it leaves, and where it conflicts with the owner.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Code, Error, Result};
use execd_tree::Meta;
use execd_tree::errors::changed_meanwhile;
use execd_tree::path::{is_in_image, show, split};
use execd_tree::snapshot::FileState;

use super::chain::{Link, chains};
use super::{accepted, git};
use crate::committer::apply::{self, Retime, Write, is_ours, refusal};
use crate::committer::capture::workspace::{is_git_setting, is_passing};
use crate::committer::history::Site;
use crate::committer::history::coverage::{is_same, is_uncovered};
use crate::committer::history::log::{Change, Log, Step};
use crate::committer::history::past::Past;
use crate::committer::home::is_home;
use crate::committer::ignore::Ignore;
use crate::committer::merge::caches;
use crate::committer::merge::lines::describe_conflicts;
use crate::committer::merge::sides::Seen;
use crate::committer::repository::{Role, role};
use crate::committer::review::Files;
use crate::committer::view::now_ns;
use crate::git::rules::MAX_IGNORE_FILE;
use crate::git::{GIT, in_git_directory, outermost_git};

pub(super) const NOT_COVERED: &str = "history does not cover it";
pub(super) const BOTH_IN_MERGED_STEPS: &str =
    "the owner changed it too, in steps that have since been merged";

#[derive(Default)]
pub(super) struct Plan {
    /// Sorted.
    pub writes: Vec<Write>,
    pub retimes: Vec<Retime>,
    /// What the merge of git's state read.
    pub seen: Seen,
    pub merged: Vec<PathBuf>,
    /// What stays as it is, with all beneath it, and why.
    pub left: BTreeMap<PathBuf, &'static str>,
}

/// Why a path cannot be taken back, and its lines with markers if it has any.
pub(super) type Conflict = (String, Option<Vec<u8>>);

pub(super) struct Planner<'a> {
    pub site: &'a Arc<Site>,
    pub log: &'a Log,
    pub force: bool,
    /// By the rules at the point.
    pub ignore: &'a Ignore<'a>,
    pub writes: BTreeMap<PathBuf, Write>,
    pub conflicts: BTreeMap<PathBuf, Conflict>,
    pub plan: Plan,
}

impl Plan {
    /// The log's head must be up to date. `later` are the steps since the point.
    pub fn new(site: &Arc<Site>, log: &Log, later: &[Step], force: bool) -> Result<Self> {
        let then =
            Past::before(site, later, |path| path.ends_with(".gitignore") || path.ends_with("info/exclude"));
        let ignore = &Ignore::new(|path| Files::read(&then, path, MAX_IGNORE_FILE));
        let (writes, conflicts, plan) = Default::default();
        let mut planner = Planner { site, log, force, ignore, writes, conflicts, plan };
        let is_exact = force && site.base.is_some();
        let (later, accepted) = accepted::hand_over(site, later);
        let later = &*later;
        let (chains, by_value) =
            (chains(later, is_exact), git::shared_with_owner(if is_exact { &[] } else { later }));
        let is_by_value =
            |path: &Path| role(path) == Role::State && path.ancestors().any(|it| by_value.contains(it));
        let roots = [&*site.root];
        let is_cache = caches::finder(&roots, ignore);
        for (path, chain) in
            chains.iter().filter(|(path, _)| !site.path_rules.hides(path) && !is_by_value(path))
        {
            if let Some(top) = path.iter().next().filter(|_| is_in_image(path) && !site.root.reaches(path)) {
                planner.leave(top.as_ref(), "those changes are to another image; name it with --image");
                continue;
            }
            planner.take_back(path, chain)?;
            if planner.conflicts.contains_key(*path) && (is_home(path) || is_cache(path).is_some()) {
                planner.conflicts.remove(*path);
                planner.leave(path, "the owner has changed it too, and it is a cache or in the home");
            }
        }
        let mut merged = git::merge(site, later, force, is_by_value)?;
        planner.conflicts.append(&mut merged.conflicts);
        if !merged.writes.is_empty() || planner.writes.keys().any(|it| role(it) == Role::State) {
            planner.restore_objects(later)?;
        }
        apply::add_git_files(&mut planner.writes, &site.root, &site.store, &merged.writes, &merged.seen)?;
        planner.fit_directories()?;
        planner.refuse_conflicts()?;
        for path in accepted.iter().filter(|_| !is_exact) {
            let top = outermost_git(path).unwrap_or(path);
            planner.leave(top, "the workspace has accepted that change");
        }
        let mut writes = Vec::from_iter(planner.writes.into_values());
        apply::measure_indexes(&mut writes);
        Ok(Self { writes, seen: merged.seen, ..planner.plan })
    }
}

impl Planner<'_> {
    /// A directory must be planned before what it holds.
    fn take_back(&mut self, path: &Path, chain: &[Link]) -> Result<()> {
        let now = self.site.known(self.log, path)?.flatten();
        if path.ancestors().any(|it| self.plan.left.contains_key(it)) {
            return Ok(());
        }
        if chain.iter().filter_map(|it| it.before).chain(&now).any(is_uncovered) {
            if chain.iter().any(|it| !is_same(it.before, it.after)) {
                self.leave(path, "it has changed, and history does not cover it");
            }
            return Ok(());
        }
        let merged = self.merge(path, chain, now.clone());
        if let Ok(new) = &merged
            && is_same(new.as_ref(), now.as_ref())
        {
            return self.retime(path, chain, now);
        }
        // Later commits and tags may refer to an object.
        if matches!(merged, Ok(None)) && role(path) == Role::Object && !self.comes_or_goes(path) {
            return Ok(());
        }
        let found = self.look(path, now.as_ref())?;
        if let Some(why) = self.obstacle(path, found) {
            self.leave(path, why);
            return Ok(());
        }
        match merged {
            Ok(new) => self.write(path, found, new),
            Err(_) if self.force => self.write(path, found, chain.first().and_then(|it| it.before.cloned())),
            Err(conflict) => _ = self.conflicts.insert(path.into(), conflict),
        }
        Ok(())
    }

    fn leave(&mut self, path: &Path, why: &'static str) {
        self.plan.left.insert(path.into(), why);
    }

    /// What is at a path, which must be what was captured: nothing is replaced that could not be put back.
    fn look(&self, path: &Path, captured: Option<&FileState>) -> Result<Option<Meta>> {
        let is_no_dir =
            |dir: &Path| self.writes.get(dir).is_some_and(|it| it.found.is_some_and(|it| !it.is_dir()));
        let found = if is_no_dir(split(path).0) { None } else { self.site.root.look(path)? };
        let is_captured = match (captured, found) {
            (Some(it), Some(found)) if found.is_dir() => it.is_dir(),
            (Some(it), Some(found)) => it.version() == found.version(),
            (None, Some(found)) => is_passing(path, found),
            (it, None) => it.is_none(),
        };
        if is_captured || self.is_being_written(path) { Ok(found) } else { Err(changed_meanwhile(path)) }
    }

    fn is_being_written(&self, path: &Path) -> bool {
        !self.force
            && self.site.base.as_ref().map_or(&self.site.root, |base| &base.view.upper).is_being_written(path)
    }

    /// Whether a path is in a repository that the rewind makes or removes.
    fn comes_or_goes(&self, path: &Path) -> bool {
        let is_whole = |it: &Write| it.new.is_none() || it.found.is_none();
        let is_repository = |dir: &&Path| role(dir) == Role::File && !dir.ends_with("hooks");
        path.ancestors().skip(1).filter(is_repository).any(|dir| self.writes.get(dir).is_some_and(is_whole))
    }

    fn obstacle(&self, path: &Path, found: Option<Meta>) -> Option<&'static str> {
        let is_setting =
            path.starts_with(GIT) && role(path) == Role::File && path.ancestors().any(is_git_setting);
        if self.site.path_rules.check_writable(path).is_err() {
            Some("it is read-only in the cell")
        } else if is_setting && self.site.protects_git && !self.comes_or_goes(path) {
            Some("git's config and hooks are protected")
        } else {
            // A server would go on writing to the old file.
            let is_open = found.is_some_and(|it| !it.is_dir()) && self.is_being_written(path);
            is_open.then_some("a process has it open for writing")
        }
    }

    /// Whether an entry keeps its recorded time. A source gets the present one instead, lest a later build pass for its own.
    fn keeps_time(&self, path: &Path) -> bool {
        is_home(path) || in_git_directory(path) || self.ignore.top(path, false).is_some()
    }

    /// A build tells by the times of its files whether it is up to date, also of those that it wrote the same again.
    fn retime(&mut self, path: &Path, chain: &[Link], now: Option<FileState>) -> Result<()> {
        if let ([Link { before: Some(before), after: Some(after), .. }], Some(now)) = (chain, now)
            && now.is_file()
            && now.modified_ns == after.modified_ns
            && now.modified_ns != before.modified_ns
            && !in_git_directory(path)
            && self.keeps_time(path)
            && let Some(found) = self.look(path, Some(&now))?.filter(|it| is_ours(*it))
            && self.obstacle(path, Some(found)).is_none()
        {
            self.plan.retimes.push(Retime { path: path.into(), found, modified_ns: before.modified_ns });
        }
        Ok(())
    }

    pub(super) fn write(&mut self, path: &Path, found: Option<Meta>, mut new: Option<FileState>) {
        let file = new.as_ref().filter(|it| it.is_file());
        let Some(source) =
            file.map_or(Some(self.site.store.locate(&[])), |file| self.site.locate(path, file))
        else {
            self.leave(path, "what it held is no longer in the history");
            return;
        };
        let now = self.log.head.get(path).and_then(Option::as_ref);
        for new in new.iter_mut().filter(|_| !self.keeps_time(path)) {
            new.modified_ns =
                now.filter(|now| now.has_content_of(new)).map_or_else(now_ns, |it| it.modified_ns);
        }
        self.writes.insert(path.into(), Write { path: path.into(), found, new, source });
    }

    /// Puts back every object that was deleted since, by anyone. The refs that come back may need it.
    fn restore_objects(&mut self, later: &[Step]) -> Result<()> {
        let is_lost = |it: &&Change| it.after.is_none() && role(it.path()) == Role::Object;
        let lost = later.iter().flat_map(|it| &it.changes).filter(is_lost);
        for (path, state) in BTreeMap::from_iter(lost.filter_map(|it| Some((it.path(), it.before.as_ref()?))))
        {
            let has_place = self.will_be_dir(split(path).0)?;
            if has_place && !self.writes.contains_key(path) && self.site.root.look(path)?.is_none() {
                match is_uncovered(state) {
                    true => self.leave(path, "it was deleted, and history does not cover it"),
                    false => self.write(path, None, Some(state.clone())),
                }
            }
        }
        Ok(())
    }

    fn refuse_conflicts(&self) -> Result<()> {
        let paths = Vec::from_iter(self.conflicts.keys().map(PathBuf::as_path));
        let what = "nothing was rewound, because the owner has changed these too";
        let next = match self.site.base {
            None => {
                "Rewind to a later point. Or the owner can overwrite them with `force` (--force), and rewind that later."
            }
            Some(_) => {
                "Rewind to a later point. Or the owner can use `force` (--force), which leaves their changes in the workspace."
            }
        };
        let Some(error) = refusal(&paths, Code::Conflict, what, next) else { return Ok(()) };
        let sides = self
            .conflicts
            .iter()
            .map(|(path, (why, marked))| (format!("{}: {why}", show(path)), marked.clone()));
        Err(Error::with_detail(error, "sides", describe_conflicts(sides)))
    }
}

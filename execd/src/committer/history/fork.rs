//! The `fork` action: works out where a branch at one of its points differs from a pinned layer.
//!
//! Two things can differ at a path. The *tip* is what the branch showed, and goes in the fork's layer. The *base* is what
//! the branch had last taken from the workspace, and goes in that layer's notes. What history has never seen changed in
//! a live tree is taken as the workspace has it now, for both.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, Fork, ForkResult, Result, fresh_id};
use execd_tree::data::hash64;
use execd_tree::errors::path_error;
use execd_tree::path::{as_path, show, split};
use execd_tree::snapshot::{FileState, Origin, Snapshot};
use execd_tree::{Meta, Root};

use super::coverage::{is_passing, is_same, is_uncovered};
use super::log::Step;
use super::past::Past;
use super::{History, Site, own_step};
use crate::committer::apply::Meter;
use crate::committer::base::fork::{self, Entry};
use crate::committer::base::{Base, cannot_use, freeze, image};
use crate::committer::capture::follower::is_git_config;
use crate::committer::capture::workspace::ignored_in;
use crate::committer::home::is_home;
use crate::committer::merge::caches::last_built_ns;
use crate::committer::repository::{Role, role};
use crate::committer::view::{Budget, now_ns};
use crate::git::{GIT, in_git_directory};

/// Past this much of the live trees to copy, a new pinned layer is made, which has a budget and is shared.
const MAX_LIVE_BYTES: u64 = 256 << 20;

/// By directory, then by name.
type ByDirectory<T> = HashMap<PathBuf, BTreeMap<OsString, T>>;

struct Walk<'a> {
    site: &'a Site,
    base: &'a Base,
    beneath: &'a Snapshot,
    /// Where the point differs from the branch's lower layers, and from its present base.
    tips: &'a ByDirectory<Option<FileState>>,
    bases: &'a ByDirectory<Origin>,
    /// The directories that can differ, if the branch stands on `beneath` itself.
    only: Option<HashSet<PathBuf>>,
    entries: BTreeMap<PathBuf, Entry>,
    budget: Budget,
    /// How far the live trees have moved from `beneath`.
    live_paths: usize,
    live_bytes: u64,
}

impl History {
    /// `own` is the layer that the branch stands on.
    pub fn fork(
        &mut self,
        fork: &Fork,
        layers: &Root,
        own: Option<&str>,
        meter: &Meter,
    ) -> Result<ForkResult> {
        let site = self.site.clone();
        let base = site.base.as_deref().ok_or_else(|| Error::internal("only a branch forks"))?;
        // Only the present needs a capture, so that the later forks of a checkpoint cost nothing.
        if fork.point.is_empty() {
            self.catch_up()?;
            if self.log.steps.is_empty() {
                self.mark(own_step(fresh_id(), "fork", String::new()))?;
            }
        }
        let at =
            if fork.point.is_empty() { self.log.steps.len() - 1 } else { *self.find(&fork.point)?.end() };
        let layer = self.layer_name(fork, at);
        if let Some(beneath) = fork::beneath(layers, &layer) {
            return Ok(ForkResult { layer, beneath });
        }
        if !fork.point.is_empty() {
            self.catch_up()?;
        }
        let tips = self.tips(&self.log.steps[at + 1..])?;
        let mut bases = ByDirectory::new();
        // The point's own record says how the base has moved since it.
        let moved = self.log.steps[at..]
            .iter()
            .rev()
            .filter(|_| !fork.point.is_empty())
            .flat_map(|it| it.base.iter().rev());
        moved.for_each(|it| put(&mut bases, as_path(&it.path), it.clone().into_origin()));

        let own = own.filter(|_| base.view.is_pinned);
        let differences = |name: &str, is_final: bool| -> Result<Option<_>> {
            let (copies, beneath) =
                freeze::open(layers, name).map_err(cannot_use("open the pinned layer"))?;
            let (entries, budget) = Default::default();
            let (tips, bases, only) = (&tips, &bases, own.map(|_| directories(base, &tips, &bases)));
            let mut walk = Walk {
                site: &site,
                base,
                beneath: &beneath,
                tips,
                bases,
                only,
                entries,
                budget,
                live_paths: 0,
                live_bytes: 0,
            };
            walk.run()?;
            let is_outdated =
                freeze::is_outdated(beneath.paths, walk.live_paths) || walk.live_bytes > MAX_LIVE_BYTES;
            let fits = copies.is_graft(GIT.as_ref()) == base.view.is_top(GIT.as_ref()) && !is_outdated;
            let fits = fits && (is_final || image::is_current(&base.view, layers, name));
            Ok((fits || is_final).then(|| (name.to_owned(), copies, walk.entries)))
        };
        let mut found = match own {
            Some(own) => differences(own, true)?,
            // A damaged layer is replaced.
            None => Some(&fork.pinned)
                .filter(|it| !it.is_empty())
                .and_then(|it| differences(it, false).ok().flatten()),
        };
        if found.is_none() {
            freeze::make(&base.view, layers, &fork.new_pinned, true, meter)?;
            found = differences(&fork.new_pinned, true)?;
        }
        let (beneath, copies, mut entries) = found.ok_or_else(|| Error::internal("a fork has no layer"))?;
        if own.is_none() {
            outdate_builds(base, &mut entries);
        }
        let locate = |path: &Path, file: &FileState| {
            let is_it = |it: Meta| it.version() == file.version();
            let mut trees = [&base.view.lower, &base.view.merged].into_iter();
            site.locate(path, file)
                .or_else(|| Some((trees.find(|it| it.stat(path).is_ok_and(is_it))?.clone(), path.into())))
        };
        fork::make(base, layers, &layer, (&beneath, &copies), entries, &locate, meter)?;
        Ok(ForkResult { layer, beneath })
    }

    /// The same for all points that have the same state.
    fn layer_name(&self, fork: &Fork, at: usize) -> String {
        let steps = &self.log.steps;
        let starts =
            |at: &usize| *at == 0 || !steps[*at].changes.is_empty() || !steps[at - 1].base.is_empty();
        let number = steps[(0..=at).rfind(starts).unwrap_or(0)].number;
        let is_following = self.site.base.as_ref().is_some_and(|it| !it.view.is_pinned);
        let since = [if is_following { self.epoch } else { 0 }, steps[at].base.len() as u64];
        let since = if fork.point.is_empty() { since } else { [0, 0] };
        let facts = [number, since[0], since[1], self.log.dropped.len() as u64].map(u64::to_le_bytes);
        format!("{}-{:016x}", fork.prefix, hash64(&[facts.as_flattened()]))
    }

    /// Each path that history knows of, as it was before these steps.
    fn tips(&self, later: &[Step]) -> Result<ByDirectory<Option<FileState>>> {
        let mut tips = ByDirectory::new();
        self.log.head.all().for_each(|(path, state)| put(&mut tips, &path, state.clone()));
        for (path, state) in Past::before(&self.site, later, |_| true).states {
            let now = self.log.head.get(&path).and_then(Option::as_ref);
            if state.as_ref().is_some_and(is_uncovered) && !is_same(state.as_ref(), now) {
                if self.log.dropped.contains(&path) || self.site.path_rules.hides(&path) {
                    continue;
                }
                let message = format_args!(
                    "{} has changed since that point, and history does not cover it",
                    show(&path)
                );
                return Err(path_error(Code::TooLarge, &path, message, "Fork a later point."));
            }
            put(&mut tips, &path, state);
        }
        Ok(tips)
    }
}

fn put<T>(all: &mut ByDirectory<T>, path: &Path, value: T) {
    all.entry(split(path).0.into()).or_default().insert(split(path).1.into(), value);
}

/// Each directory at or beneath which a pinned branch can differ from its pinned layer.
fn directories<A, B>(base: &Base, tips: &ByDirectory<A>, bases: &ByDirectory<B>) -> HashSet<PathBuf> {
    let (mut all, own) = (HashSet::new(), base.own_directories());
    for dir in tips.keys().chain(bases.keys()).chain(&own) {
        dir.ancestors().all(|it| all.insert(it.to_owned()));
    }
    all
}

/// Gives the present time to the branch's sources that are older than the owner's last build, which the fork has.
fn outdate_builds(base: &Base, entries: &mut BTreeMap<PathBuf, Entry>) {
    let (ignore, built_ns) =
        (ignored_in(&base.view.workspace), std::cell::LazyCell::new(|| last_built_ns(&base.view.workspace)));
    let is_source =
        |path: &Path| !is_home(path) && !in_git_directory(path) && ignore.top(path, false).is_none();
    for (_, entry) in entries.iter_mut().filter(|(path, it)| it.is_placed && is_source(path)) {
        entry
            .tip
            .iter_mut()
            .filter(|it| it.is_file() && it.modified_ns < *built_ns)
            .for_each(|it| it.modified_ns = now_ns());
    }
}

/// What is known of the entries of one directory.
#[derive(Default)]
struct Listing {
    beneath: BTreeMap<OsString, FileState>,
    tips: BTreeMap<OsString, FileState>,
    bases: BTreeMap<OsString, Origin>,
    /// Those that come from the live layer.
    live: BTreeSet<OsString>,
}

/// Where a directory's entries at the point are to be found.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Nowhere,
    History,
    /// History does not cover it, so it is taken as it is now.
    Branch,
}

impl Walk<'_> {
    fn run(&mut self) -> Result<()> {
        let mut ahead = Vec::from_iter(self.base.view.tops.iter().map(|it| (it.clone(), Source::History)));
        let mut dirs = HashMap::new();
        while let Some((dir, source)) = ahead.pop() {
            // What cannot be read stays as the pinned layer has it.
            let Some(Listing { mut beneath, mut tips, mut bases, live }) = self.list(&dir, source)? else {
                continue;
            };
            let names = BTreeSet::from_iter(beneath.keys().chain(tips.keys()).chain(bases.keys()).cloned());
            for name in names {
                let path = dir.join(&name);
                if self.base.view.is_top(&path) || self.site.path_rules.hides(&path) {
                    continue;
                }
                let (under, mut tip) = (beneath.remove(&name), tips.remove(&name));
                let origin = bases.remove(&name).unwrap_or(Origin::Absent);
                let is_now = source == Source::Branch || tip.as_ref().is_some_and(is_uncovered);
                if is_now && source != Source::Branch {
                    tip = self.base.view.merged.look(&path)?.map(FileState::from);
                }
                let is_dir = |it: Option<&FileState>| it.is_some_and(FileState::is_dir);
                let next = match (is_dir(tip.as_ref()), is_now) {
                    (false, _) => Source::Nowhere,
                    (true, false) => Source::History,
                    (true, true) => Source::Branch,
                };
                let may_differ = is_now || self.only.as_ref().is_none_or(|it| it.contains(&path));
                if may_differ && (is_dir(tip.as_ref()) || is_dir(under.as_ref()) || is_dir(origin.state())) {
                    ahead.push((path.clone(), next));
                    dirs.extend(
                        tip.clone().filter(FileState::is_dir).map(|it| (path.clone(), (it, origin.clone()))),
                    );
                }
                self.compare(path, under, tip, origin, live.contains(&name))?;
            }
        }
        // The layer has each directory that leads to a difference, since a scan goes by it.
        for path in Vec::from_iter(self.entries.keys().cloned()) {
            for dir in path.ancestors().skip(1) {
                let Some((tip, origin)) = dirs.remove(dir) else { continue };
                let base = is_home(dir).then_some(origin);
                self.entries
                    .entry(dir.into())
                    .or_insert(Entry { tip: Some(tip), base, is_placed: true })
                    .is_placed = true;
            }
        }
        Ok(())
    }

    fn list(&self, dir: &Path, source: Source) -> Result<Option<Listing>> {
        let (base, view) = (self.base, &self.base.view);
        let origin = |it: FileState| if is_uncovered(&it) { Origin::Unknown } else { Origin::Was(it) };
        let mut listing = Listing {
            // A fork's home lies on the workspace's, as its parent's does.
            beneath: match is_home(dir) {
                true => base.children(dir)?,
                false => self.beneath.children(dir).map_err(cannot_use("read the pinned layer"))?,
            },
            bases: base.children(dir)?.into_iter().map(|(name, it)| (name, origin(it))).collect(),
            ..Listing::default()
        };
        let entries = |root: &Root, paths: Vec<PathBuf>| {
            let look =
                |path: PathBuf| Some((root.stat(&path).ok().filter(|it| !is_passing(&path, *it))?, path));
            Vec::from_iter(paths.into_iter().filter_map(look))
        };
        let live = match base.is_live(dir) {
            _ if view.is_pinned || is_home(dir) => Vec::new(),
            true => match view.workspace.children(dir) {
                Err(error) if error.is(Code::Denied) => return Ok(None),
                children => children?,
            },
            false => base.live_beneath(dir).into_iter().filter(|it| it.parent() == Some(dir)).collect(),
        };
        if source == Source::History {
            listing.tips = base.lower_children(dir)?;
        }
        for (meta, path) in entries(&view.workspace, live) {
            let name = split(&path).1;
            if base.get(&path)?.is_none() || role(&path) == Role::Object || view.shows_through(&path) {
                listing.bases.insert(name.into(), Origin::Was(meta.into()));
                listing.tips.extend((source == Source::History).then(|| (name.into(), meta.into())));
                listing.live.insert(name.into());
            }
        }
        for (name, tip) in self.tips.get(dir).into_iter().flatten().filter(|_| source == Source::History) {
            if tip.is_some() || role(&dir.join(name)) != Role::Object {
                listing.live.remove(name);
                _ = if let Some(tip) = tip {
                    listing.tips.insert(name.clone(), tip.clone())
                } else {
                    listing.tips.remove(name)
                };
            }
        }
        if source == Source::Branch {
            let found = entries(&view.merged, view.merged.children(dir)?);
            listing.tips =
                found.into_iter().map(|(meta, path)| (split(&path).1.into(), meta.into())).collect();
        }
        listing.bases.extend(self.bases.get(dir).cloned().unwrap_or_default());
        Ok(Some(listing))
    }

    fn compare(
        &mut self,
        path: PathBuf,
        under: Option<FileState>,
        tip: Option<FileState>,
        origin: Origin,
        is_live: bool,
    ) -> Result<()> {
        let is_object = role(&path) == Role::Object;
        let has_own_time = |(tip, under): (&FileState, &FileState)| {
            tip.is_file() && tip.modified_ns != under.modified_ns && !in_git_directory(&path)
        };
        let is_recorded =
            |path: &Path| self.tips.get(split(path).0).is_some_and(|it| it.contains_key(split(path).1));
        let is_placed = match (&tip, &under) {
            // Objects are only ever added.
            (tip, under) if is_object && (tip.is_none() || under.is_some()) => false,
            (Some(tip), Some(under)) if tip.is_like(under) => {
                has_own_time((tip, under)) && (is_recorded(&path) || self.base.is_inherited(&path))
            }
            (tip, under) => tip.is_some() || under.is_some(),
        };
        let is_noted = match is_home(&path) {
            // What lies in a directory that the base lacks needs no note.
            true => is_placed && self.base.has_note(&path),
            false => {
                !is_object
                    && (!origin.is_like(under.as_ref())
                        || origin.state().is_some_and(|it| is_placed && it.copy_modified_ns.is_some()))
            }
        };
        if is_live && is_placed {
            // The cell hides the logins of the pinned layer's config, so no other may show.
            let is_unusable =
                |it: &FileState| it.is_file() && self.base.view.workspace.open_to_read(&path).is_err();
            self.live_paths =
                self.live_paths.saturating_add(if is_git_config(&path) { usize::MAX } else { 1 });
            if is_git_config(&path) || tip.as_ref().is_some_and(is_unusable) {
                return Ok(());
            }
            self.live_bytes = self.live_bytes.saturating_add(tip.as_ref().map_or(0, |it| it.size));
        }
        if is_placed || is_noted {
            self.budget.spend(&path)?;
            self.entries.insert(path, Entry { tip, base: is_noted.then_some(origin), is_placed });
        }
        Ok(())
    }
}

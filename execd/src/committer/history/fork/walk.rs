//! Goes through the directories of a point and of a pinned layer, and lists where they differ.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Result};
use execd_tree::Root;
use execd_tree::path::split;
use execd_tree::snapshot::{FileState, Origin, Snapshot};

use crate::committer::base::fork::Entry;
use crate::committer::base::{Base, cannot_use};
use crate::committer::capture::follower::is_git_config;
use crate::committer::capture::workspace::is_passing;
use crate::committer::history::Site;
use crate::committer::history::coverage::is_uncovered;
use crate::committer::home::is_home;
use crate::committer::repository::{Role, role};
use crate::committer::view::Budget;
use crate::git::in_git_directory;

/// By directory, then by name.
pub(super) type ByDirectory<T> = HashMap<PathBuf, BTreeMap<OsString, T>>;

pub(super) struct Walk<'a> {
    pub site: &'a Site,
    pub base: &'a Base,
    pub beneath: &'a Snapshot,
    /// Where the point differs from the branch's lower layers, and from its present base.
    pub tips: &'a ByDirectory<Option<FileState>>,
    pub bases: &'a ByDirectory<Origin>,
    /// The directories that can differ, if the branch stands on `beneath` itself.
    pub only: Option<HashSet<PathBuf>>,
    pub entries: BTreeMap<PathBuf, Entry>,
    pub budget: Budget,
    /// How far the live trees have moved from `beneath`.
    pub live_paths: usize,
    pub live_bytes: u64,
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
    pub(super) fn run(&mut self) -> Result<()> {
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

/// Each directory at or beneath which a pinned branch can differ from its pinned layer.
pub(super) fn directories<A, B>(
    base: &Base,
    tips: &ByDirectory<A>,
    bases: &ByDirectory<B>,
) -> HashSet<PathBuf> {
    let (mut all, own) = (HashSet::new(), base.own_directories());
    for dir in tips.keys().chain(bases.keys()).chain(&own) {
        dir.ancestors().all(|it| all.insert(it.to_owned()));
    }
    all
}

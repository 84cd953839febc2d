//! The `fork` action: works out where a branch at one of its points differs from a pinned layer.
//!
//! Two things can differ at a path. The *tip* is what the branch showed, and goes in the fork's layer. The *base* is what
//! the branch had last taken from the workspace, and goes in that layer's notes. What history has never seen changed in
//! a live tree is taken as the workspace has it now, for both.

mod walk;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, Fork, ForkResult, Result, fresh_id};
use execd_tree::data::hash64;
use execd_tree::errors::path_error;
use execd_tree::path::{as_path, show, split};
use execd_tree::snapshot::FileState;
use execd_tree::{Meta, Root};

use self::walk::{ByDirectory, Walk, directories};
use super::coverage::{is_same, is_uncovered};
use super::log::Step;
use super::past::Past;
use super::{History, own_step};
use crate::committer::apply::Meter;
use crate::committer::base::fork::{self, Entry};
use crate::committer::base::{Base, cannot_use, freeze, image};
use crate::committer::capture::workspace::ignored_in;
use crate::committer::home::is_home;
use crate::committer::merge::caches::last_built_ns;
use crate::committer::view::now_ns;
use crate::git::{GIT, in_git_directory};

/// Past this much of the live trees to copy, a new pinned layer is made, which has a budget and is shared.
const MAX_LIVE_BYTES: u64 = 256 << 20;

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

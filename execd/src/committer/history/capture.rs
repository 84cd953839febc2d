//! Finds what has changed since the last capture, and puts the contents in the store.
//!
//! A [`Survey`] compares metadata with what is known. It looks where the watch has seen a change, and on a branch only
//! where the upper layer leads. Then what differs is read.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{FileKind, Result};
use execd_tree::errors::{if_exists, os_error};
use execd_tree::parallel::in_batches;
use execd_tree::path::to_bytes;
use execd_tree::snapshot::{FileState, Origin, on_disk};
use execd_tree::{Meta, Root, dir};
use rustix::io::Errno;

use super::Site;
use super::coverage::{
    LargeTrees, MAX_COVERED, MAX_FILE, SMALL_FILE, SPARE_BYTES, is_passing, is_same, is_uncovered, uncovered,
};
use super::log::{Change, Log, stored_size, weight};
use crate::committer::base::Base;
use crate::committer::capture::touched::{self, is_same_entry, open_dir};
use crate::committer::capture::watch::Watch;
use crate::committer::capture::workspace::{is_readable, is_unchanged};
use crate::committer::content::{self, may_match};
use crate::committer::home::{is_home, stays_behind};
use crate::committer::repository::{Role, role};
use crate::committer::view::{is_stable, now_ns};
use crate::git::in_git_directory;

/// A user has few inotify instances and may have many forks, so a pinned branch gets one only once its upper layer has
/// this many entries.
const WORTH_A_WATCH: usize = 256;
/// How often a file is read if it changes meanwhile.
const ATTEMPTS: usize = 3;

/// Knows where to look.
#[derive(Default)]
pub(super) struct Tracker {
    watch: Option<Watch>,
    /// `None` for everywhere.
    dirty: Option<BTreeSet<PathBuf>>,
    last_visited: usize,
}

#[derive(Default)]
pub(super) struct Captured {
    /// Sorted.
    pub changes: Vec<Change>,
    /// What is known anew, and was changed by nobody.
    pub seen: Vec<Change>,
}

struct Found {
    change: Change,
    now: Option<Meta>,
    is_covered: bool,
    /// What it held before is only in the live layer, or in the image.
    was_live: bool,
    is_quiet: bool,
}

struct Survey<'a> {
    site: &'a Site,
    log: &'a Log,
    watch: Option<&'a Watch>,
    large_trees: LargeTrees<'a>,
    found: Vec<Found>,
    ahead: Vec<PathBuf>,
    /// To be looked at by the next capture.
    later: BTreeSet<PathBuf>,
    /// How many paths the head will have.
    paths: u64,
    visited: usize,
    /// A file with several names was written to, and the watch reports only one.
    has_shared_file: bool,
}

impl Tracker {
    /// Whether nothing has changed since the last capture. It is one system call.
    pub fn is_quiet(&self) -> bool {
        self.dirty.as_ref().is_some_and(BTreeSet::is_empty)
            && self.watch.as_ref().is_some_and(Watch::is_quiet)
    }

    pub fn look_everywhere(&mut self) {
        self.dirty = None;
    }

    /// A file that was written after `until_ns` is left for the next capture. That is asked once all is read.
    pub fn capture(
        &mut self,
        site: &Site,
        log: &Log,
        until_ns: impl FnOnce() -> Option<i64>,
    ) -> Result<Captured> {
        if self.is_quiet() {
            return Ok(Captured::default());
        }
        let wants_watch = |base: &Base| {
            (!base.view.is_pinned || self.last_visited > WORTH_A_WATCH)
                && crate::kernel::reports_upper_writes()
        };
        if self.watch.is_none() && site.base.as_deref().is_none_or(wants_watch) {
            (self.watch, self.dirty) = (Some(Watch::new()), None);
        }
        let changed = self.watch.as_ref().and_then(Watch::changed);
        let dirty = self.dirty.take().zip(changed).map(|(dirty, changed)| &dirty | &changed);
        let mut survey = Survey::run(site, log, self.watch.as_ref(), dirty.as_ref())?;
        if survey.has_shared_file && dirty.is_some() {
            survey = Survey::run(site, log, self.watch.as_ref(), None)?;
        }
        let Survey { mut found, later, visited, .. } = survey;
        (self.dirty, self.last_visited) = (Some(later), visited);

        keep_to_budget(site, log, &mut found);
        let Ok(()) = in_batches::<_, Infallible>(&mut found, |batch| {
            batch.iter_mut().for_each(|it| it.read(site));
            Ok(())
        });
        // A time in the future is a file server's, whose clock says nothing of the order.
        let too_late = until_ns().map_or(0..0, |it| it + 1..now_ns());
        let is_late =
            |it: &mut Found| it.now.is_some_and(|now| !now.is_dir() && too_late.contains(&now.changed_ns));
        let late = Vec::from_iter(found.extract_if(.., is_late).map(|it| it.change.path().to_owned()));
        self.dirty.get_or_insert_default().extend(late);
        found.retain(|it| it.change.before != it.change.after);
        found.sort_by(|a, b| a.change.path().cmp(b.change.path()));
        let (seen, changed): (Vec<_>, Vec<_>) = found.into_iter().partition(Found::is_no_change);
        let seen = seen.into_iter().map(|it| Change { before: None, ..it.change }).collect();
        Ok(Captured { changes: changed.into_iter().map(|it| it.change).collect(), seen })
    }
}

impl<'a> Survey<'a> {
    fn run(
        site: &'a Site,
        log: &'a Log,
        watch: Option<&'a Watch>,
        dirty: Option<&BTreeSet<PathBuf>>,
    ) -> Result<Self> {
        let (large_trees, paths) = (LargeTrees::new(site), log.head.paths);
        let (found, ahead, later, visited, has_shared_file) = Default::default();
        let mut survey =
            Self { site, log, watch, large_trees, found, ahead, later, paths, visited, has_shared_file };
        match dirty {
            None => survey.ahead.clone_from(&site.tops),
            Some(dirty) => {
                let tops: BTreeSet<_> = dirty.iter().map(|it| survey.known_part(it)).collect();
                let mut tops = Vec::from_iter(tops);
                tops.dedup_by(|it, parent| it.starts_with(parent));
                for path in tops {
                    match if_exists(site.root.stat(path)) {
                        Ok(now) => survey.visit(path.into(), now)?,
                        Err(Errno::ACCESS | Errno::NAMETOOLONG) => {}
                        Err(errno) => return Err(os_error("reach", path, errno)),
                    }
                }
            }
        }
        while let Some(dir) = survey.ahead.pop() {
            survey.list(&dir)?;
        }
        Ok(survey)
    }

    /// The path, or the first of its ancestors that is not known as a directory.
    fn known_part<'p>(&self, path: &'p Path) -> &'p Path {
        let is_dir = |dir: &Path| {
            self.site.known(self.log, dir).is_ok_and(|it| it.flatten().is_some_and(|it| it.is_dir()))
        };
        path.ancestors().skip(1).take_while(|it| !self.site.is_top(it) && !is_dir(it)).last().unwrap_or(path)
    }

    fn list(&mut self, path: &Path) -> Result<()> {
        let failed = |errno| os_error("read", path, errno);
        let listed =
            open_dir(&self.site.root, path).and_then(|dir| Ok((self.names(path, dir.as_ref())?, dir)));
        let ((mut names, is_all), dir) = match listed {
            // What it holds counts as unchanged. A rewind names it.
            Err(Errno::ACCESS | Errno::TOOBIG | Errno::NAMETOOLONG) => return Ok(()),
            listed => listed.map_err(failed)?,
        };
        if let Some(base) = self.site.base.as_ref().filter(|_| is_all) {
            names.extend(base.lower_children(path)?.into_keys());
        }
        names.extend(self.log.head.children(path).map(|(name, _)| name.clone()));
        for name in names {
            match dir.as_ref().map_or(Ok(None), |dir| if_exists(Meta::at(dir, &name))) {
                Err(Errno::ACCESS) => break,
                now => self.visit(path.join(name), now.map_err(failed)?)?,
            }
        }
        Ok(())
    }

    /// The names in a directory that may have changed, and whether those are all that it has. The watch comes first, so
    /// that a change is either seen here or reported.
    fn names(&self, path: &Path, dir: Option<&OwnedFd>) -> rustix::io::Result<(BTreeSet<OsString>, bool)> {
        if let Some(image) = self.site.image_at(path) {
            return Ok((image.changed(path, dir, self.watch)?, false));
        }
        let Some(dir) = dir else { return Ok((BTreeSet::new(), true)) };
        let Some(base) = &self.site.base else {
            self.watch.inspect(|watch| watch.add(dir, path));
            return Ok((dir::names(dir)?, true));
        };
        // A watch on the overlay itself would keep its stale directories in the cache.
        let upper = open_dir(&base.view.upper, path)?;
        self.watch.zip(upper.as_ref()).inspect(|(watch, upper)| watch.add(upper, path));
        let mut names = touched::names(&upper)?;
        let is_all = !base.view.is_top(path) && !touched::shows_lower(&base.view, path, dir, &names)?;
        if is_all {
            names.extend(dir::names(dir)?);
        }
        Ok((names, is_all))
    }

    /// Whether to cover an entry that has not been covered so far.
    fn takes_on(&mut self, path: &Path, now: Meta) -> bool {
        self.paths <= MAX_COVERED.paths
            // What it holds would pass for new once it can be read, and a rewind would delete that.
            && (!now.is_dir() || is_readable(&self.site.root, path, now))
            && (self.site.base.is_some() || is_home(path) || !self.large_trees.hold(path, now))
    }

    fn visit(&mut self, path: PathBuf, now: Option<Meta>) -> Result<()> {
        let (site, log) = (self.site, self.log);
        self.visited += 1;
        if site.is_top(&path) || site.path_rules.hides(&path) || role(&path) == Role::Local {
            return Ok(());
        }
        let now = now.filter(|it| !is_passing(&path, *it));
        let live = site.base.as_ref().filter(|it| it.is_live(&path));
        let real = site.base.as_ref().and_then(|base| base.view.lower.stat(&path).ok());
        let was = match (site.known(log, &path)?, live) {
            (Some(was), _) => was,
            (None, Some(base)) if real.is_some() => {
                // The branch has touched it since the base was last brought up to date.
                self.later.extend(base.view.upper.stat(&path).is_ok().then_some(path));
                return Ok(());
            }
            (None, _) => None,
        };
        // The owner has added it, and it shows through.
        if let (Some(base), None, Some(real), Some(now)) = (&site.base, &was, real, now)
            && !now.is_dir()
            && is_same_entry(real, now)
            && base.lower(&path)?.is_none_or(|it| it == Origin::Absent)
        {
            return Ok(());
        }
        let (is_known, had_entries) =
            (log.head.get(&path).is_some(), was.as_ref().is_some_and(FileState::is_dir));
        let was_live =
            !is_known && (site.image_at(&path).is_some() || live.is_some_and(|it| !it.is_inherited(&path)));
        let is_as_known = match (&was, now) {
            // Git touches a pack that has an object which it would write.
            (Some(was), Some(now)) if was_live && role(&path) == Role::Object && was.is_file() => {
                was.size == now.size
            }
            (Some(was), Some(now)) => is_unchanged(was, now),
            (was, now) => was.is_none() && now.is_none(),
        };
        if is_as_known {
            self.ahead.extend(had_entries.then_some(path));
            return Ok(());
        }
        self.paths += if is_known { 0 } else { weight(&path) };
        if self.paths > 2 * MAX_COVERED.paths && !is_known {
            return Ok(());
        }
        let is_new = was.as_ref().is_none_or(is_uncovered);
        let is_covered = now.is_some_and(|now| {
            (now.is_dir() || now.size <= MAX_FILE || role(&path) == Role::Object)
                && !log.dropped.contains(&path)
                && (!is_new || self.takes_on(&path, now))
        });
        self.has_shared_file |= was.as_ref().zip(now).is_some_and(|(was, now)| {
            was.is_file() && now.links > 1 && was.inode == now.inode && was.modified_ns != now.modified_ns
        });
        if had_entries || (is_covered && now.is_some_and(|it| it.is_dir())) {
            self.ahead.push(path.clone());
        }
        let is_quiet = now.is_some_and(|now| {
            let is_launchers = is_home(&path) && stays_behind(&now);
            is_launchers || (!now.is_dir() && was.as_ref() == Some(&uncovered(now)))
        });
        let change = Change { path: to_bytes(&path), before: was, ..Change::default() };
        self.found.push(Found { change, now, is_covered, was_live, is_quiet });
        Ok(())
    }
}

/// Takes the largest files out of what is to be copied, and git's objects first, until the rest fits.
fn keep_to_budget(site: &Site, log: &Log, found: &mut [Found]) {
    let needs = |it: &Found| {
        let new = it.now.filter(|now| it.is_covered && now.kind == FileKind::File);
        new.map_or(0, |it| on_disk(it.size)) + stored_size(it.change.before.as_ref().filter(|_| it.was_live))
    };
    if found.iter().all(|it| needs(it) == 0) {
        return;
    }
    let replaced = found.iter().filter_map(|it| log.head.get(it.change.path()));
    let staying = log.head.bytes - replaced.map(|it| stored_size(it.as_ref())).sum::<u64>();
    let free =
        rustix::fs::fstatvfs(&*site.dir).map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize));
    let mut spent = 0u64;
    let mut order = Vec::from_iter(found);
    order.sort_by_cached_key(|it| (role(it.change.path()) == Role::Object, needs(it)));
    for it in order {
        let (bytes, total) = (needs(it), spent.saturating_add(needs(it)));
        let budget = if bytes > SMALL_FILE { MAX_COVERED.bytes / 4 * 3 } else { MAX_COVERED.bytes };
        if bytes == 0 || total <= budget.saturating_sub(staying).min(free.saturating_sub(SPARE_BYTES)) {
            spent = total;
        } else {
            it.is_covered &= it.now.is_some_and(|it| it.kind != FileKind::File);
            it.change.before.iter_mut().filter(|_| it.was_live).for_each(|it| *it = FileState::default());
        }
    }
}

impl Found {
    fn read(&mut self, site: &Site) {
        let path = &self.change.path().to_owned();
        let lower = site.image_at(path).map(|it| &it.pulled).or(site.base.as_ref().map(|it| &it.view.lower));
        if let (true, Some(lower), Some(was)) = (self.was_live, lower, &mut self.change.before)
            && was.has_content()
        {
            let is_as_noted = |it: &Meta| it.version() == was.version();
            let real = lower.stat(path).ok().filter(is_as_noted);
            let kept = real.and_then(|real| keep(site, lower, path, real, None));
            *was = kept.filter(|it| it.is_like(was)).unwrap_or_default();
        }
        let Some(mut now) = self.now else { return };
        for attempt in (1..=ATTEMPTS).filter(|_| self.is_covered) {
            self.change.after = keep(site, &site.root, path, now, self.change.before.as_ref());
            let again = match if_exists(site.root.stat(path)) {
                Ok(Some(again)) => again,
                Err(_) => break,
                // The next capture finds it gone.
                Ok(None) => return,
            };
            self.now = Some(again);
            if self.change.after.is_some() && (now.is_dir() || again.version() == now.version()) {
                break;
            }
            if attempt == ATTEMPTS || again.kind != now.kind || again.size > now.size + SMALL_FILE {
                // The start of a log that goes on growing is a state that it had. That of another file is none.
                self.change.after.take_if(|_| again.inode != now.inode);
                break;
            }
            now = again;
        }
        self.change.after.get_or_insert_with(|| uncovered(now));
    }

    /// A file's time is part of its state, since builds go by it.
    fn is_no_change(&self) -> bool {
        let Change { before, after, .. } = &self.change;
        let has_its_time = |(before, after): (&FileState, &FileState)| {
            !after.is_file()
                || before.modified_ns == after.modified_ns
                || in_git_directory(self.change.path())
        };
        self.is_quiet
            || (is_same(before.as_ref(), after.as_ref()) && before.iter().zip(after).all(has_its_time))
    }
}

/// Describes an entry, and sees that its content is kept. `None` if that fails.
fn keep(
    site: &Site,
    root: &Arc<Root>,
    path: &Path,
    meta: Meta,
    was: Option<&FileState>,
) -> Option<FileState> {
    let mut state = FileState::from(meta);
    // An entry with the cell's own group is put back without one, as a new one would be.
    state.group.take_if(|group| *group == rustix::process::getegid().as_raw());
    if !is_stable(state.changed_ns) {
        state.changed_ns = 0;
    }
    if !state.is_file() {
        state.content = if state.has_content() { root.read_link(path).ok()? } else { Vec::new() };
        return Some(state);
    }
    if let Some(was) = was.filter(|was| may_match(&state, Some(was), path) && !was.content.is_empty()) {
        let is_as_it_was = match root.open_to_read(path) {
            Ok(file) => content::of_file(&file, path, state.size)? == was.content,
            // Only its mode has changed. A copy-up gives it another inode.
            Err(_) => was.mode != state.mode && was.modified_ns == state.modified_ns,
        };
        if is_as_it_was {
            return Some(FileState { content: was.content.clone(), ..state });
        }
    }
    content::keep(&site.store, path, &(root.clone(), path.into()), &mut state).ok().map(|()| state)
}

impl Site {
    /// What was at a path at the last capture. `None` for a live path that the branch has not touched.
    pub(super) fn known(&self, log: &Log, path: &Path) -> Result<Option<Option<FileState>>> {
        let (None, Some(base)) = (log.head.get(path), &self.base) else {
            let pulled = || self.image_at(path)?.state(path);
            return Ok(Some(log.head.get(path).cloned().unwrap_or_else(pulled)));
        };
        Ok(base.lower(path)?.map(|origin| match origin {
            Origin::Was(was) => Some(FileState { group: None, copy_modified_ns: None, ..was }),
            Origin::Absent => None,
            Origin::Unknown => Some(FileState::default()),
        }))
    }
}

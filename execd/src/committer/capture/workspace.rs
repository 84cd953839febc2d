//! Captures the workspace: finds the paths at which it differs from what is known, by their metadata alone, and says
//! of each new one whether it is to be frozen.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use execd_proto::{FileKind, Result};
use execd_tree::errors::os_error;
use execd_tree::parallel::{in_batches, lock};
use execd_tree::path::{as_path, is_staged, split};
use execd_tree::snapshot::{FileState, Origin};
use execd_tree::{MODE_BITS, Meta, READ, Root, dir};
use rustix::io::Errno;

use super::touched::{is_kept, open_dir};
use super::watch::Watch;
use crate::committer::base::Base;
use crate::committer::home::is_home;
use crate::committer::ignore::Ignore;
use crate::committer::repository::{Role, role};
use crate::committer::view::{Budget, View, too_many};
use crate::find::is_placeholder;
use crate::git::rules::MAX_IGNORE_FILE;
use crate::git::{GIT, in_git_directory, index};

/// A larger file stays live.
pub(in crate::committer) const MAX_FROZEN_FILE: u64 = 64 << 20;
/// A larger ignored file or directory stays live.
pub(in crate::committer) const SMALL_IGNORED: Size = Size { paths: 256, bytes: 4 << 20 };
/// What one capture may copy.
pub(in crate::committer) const BUDGET: Size = Size { paths: 500_000, bytes: 8 << 30 };

#[derive(Clone, Copy, Default)]
pub(in crate::committer) struct Size {
    pub paths: u64,
    pub bytes: u64,
}

impl Size {
    /// Adds an entry, and says whether the sum is still within `limit`.
    fn add(&mut self, meta: Meta, limit: Self) -> bool {
        self.paths += 1;
        self.bytes = self.bytes.saturating_add(if meta.is_dir() { 0 } else { meta.size });
        self.paths <= limit.paths && self.bytes <= limit.bytes
    }

    /// Whether the entry at `path`, with all beneath it, is within this size.
    pub fn holds(self, root: &Root, path: &Path, meta: Meta) -> bool {
        let (mut sum, mut ahead) = (Self::default(), Vec::from_iter(meta.is_dir().then(|| path.to_owned())));
        let mut fits = sum.add(meta, self);
        while let Some(path) = ahead.pop().filter(|_| fits) {
            let Ok(Some(dir)) = open_dir(root, &path) else { continue };
            let _ = dir::for_each(&dir, |name, _| {
                let Ok(meta) = Meta::at(&dir, name) else { return Ok(()) };
                ahead.extend(meta.is_dir().then(|| path.join(name)));
                fits = sum.add(meta, self);
                if fits { Ok(()) } else { Err(Errno::TOOBIG) }
            });
        }
        fits
    }
}

/// Why an entry is better not copied.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::committer) enum Uncopied {
    Hidden,
    Unreadable,
    /// A directory that shows through, and that the overlay cannot write in.
    Stuck,
    /// A large file, an ignored tree, or git's objects, config or hooks.
    Live,
    PastBudget,
}

/// A path at which the workspace differs.
pub(in crate::committer) struct Found {
    pub path: PathBuf,
    pub was: Option<FileState>,
    pub now: Option<Meta>,
}

#[derive(Default)]
pub(in crate::committer) struct Captured {
    /// Sorted.
    pub found: Vec<Found>,
    /// The new entries that were passed over, with all beneath them.
    pub uncopied: Vec<(PathBuf, Uncopied)>,
    /// The directories to read next.
    ahead: Vec<PathBuf>,
    spent: Size,
    budget: Budget,
}

pub(in crate::committer) struct Capture<'a> {
    view: &'a View,
    /// Without one, every entry is new.
    base: Option<&'a Base>,
    watch: Option<&'a Watch>,
    /// Whether an entry that is better left live must be copied all the same.
    must_copy: &'a (dyn Fn(&Path, Meta) -> bool + Sync),
    ignore: Ignore<'a>,
    tracked: OnceLock<HashSet<PathBuf>>,
    captured: Mutex<Captured>,
}

/// The ignore rules of the workspace as it is now.
pub(in crate::committer) fn ignored_in(workspace: &Root) -> Ignore<'_> {
    Ignore::new(|path| workspace.read(path, MAX_IGNORE_FILE))
}

impl<'a> Capture<'a> {
    pub fn new(
        view: &'a View,
        base: Option<&'a Base>,
        watch: Option<&'a Watch>,
        must_copy: &'a (dyn Fn(&Path, Meta) -> bool + Sync),
    ) -> Self {
        let (ignore, (tracked, captured)) = (ignored_in(&view.workspace), Default::default());
        Self { view, base, watch, must_copy, ignore, tracked, captured }
    }

    /// Looks at `paths` and all beneath them. None may lie beneath another, and the base must have their parents.
    pub fn run(self, paths: &[PathBuf]) -> Result<Captured> {
        for path in paths {
            if self.view.is_top(path) {
                let tops = self.view.tops.iter().filter(|it| it.starts_with(path) && !is_home(it));
                lock(&self.captured).ahead.extend(tops.filter(|it| !self.is_live(it)).cloned());
            } else {
                let origin = self.base.map(|base| base.get(path)).transpose()?.flatten();
                let was = origin
                    .filter(|it| *it != Origin::Absent)
                    .map(|it| it.state().cloned().unwrap_or_default());
                self.visit(path.clone(), was, self.view.workspace.look(path)?)?;
            }
        }
        loop {
            let mut level = std::mem::take(&mut lock(&self.captured).ahead);
            if level.is_empty() {
                break;
            }
            in_batches(&mut level, |dirs| dirs.iter().try_for_each(|dir| self.list(dir)))?;
        }
        let mut captured = std::mem::take(&mut *lock(&self.captured));
        captured.found.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(captured)
    }

    fn is_live(&self, path: &Path) -> bool {
        self.base.is_some_and(|base| base.is_live(path))
    }

    fn list(&self, path: &Path) -> Result<()> {
        let failed = |errno| if errno == Errno::TOOBIG { too_many() } else { os_error("read", path, errno) };
        let dir = match open_dir(&self.view.workspace, path) {
            // What it holds counts as unchanged.
            Err(Errno::ACCESS) => return Ok(()),
            dir => dir.map_err(failed)?,
        };
        let mut known = self.base.map_or(Ok(BTreeMap::new()), |base| base.children(path))?;
        for (name, now) in
            dir.map(|dir| self.entries(&dir, path)).transpose().map_err(failed)?.unwrap_or_default()
        {
            let was = known.remove(&name);
            if now.is_dir() || !was.as_ref().is_some_and(|was| is_unchanged(was, now)) {
                self.visit(path.join(name), was, Some(now))?;
            }
        }
        known.into_iter().try_for_each(|(name, was)| self.visit(path.join(name), Some(was), None))
    }

    fn entries(&self, dir: &OwnedFd, path: &Path) -> rustix::io::Result<Vec<(OsString, Meta)>> {
        // The watch comes first, so that a change is either seen here or reported.
        self.watch.inspect(|watch| watch.add(dir, path));
        let mut entries = Vec::new();
        dir::for_each(dir, |name, _| {
            entries.extend(Meta::at(dir, name).map(|meta| (name.into(), meta)));
            if entries.len() > dir::MAX_NAMES { Err(Errno::TOOBIG) } else { Ok(()) }
        })?;
        Ok(entries)
    }

    fn visit(&self, path: PathBuf, was: Option<FileState>, now: Option<Meta>) -> Result<()> {
        let (now, role) = (now.filter(is_kept), role(&path));
        let is_left_alone = match (&was, now) {
            (None, None) => true,
            (None, Some(now)) => is_passing(&path, now),
            // An update looks for missing objects by itself.
            (Some(_), Some(now)) if now.is_dir() && role == Role::Object => true,
            (Some(_), _) => self.view.path_rules.hides(&path),
        };
        if is_left_alone || self.view.is_top(&path) || self.is_live(&path) {
            return Ok(());
        }
        let mut uncopied = now.filter(|_| was.is_none()).and_then(|now| self.why_not_copy(&path, now));
        let mut captured = lock(&self.captured);
        let is_changed = !was.as_ref().zip(now).is_some_and(|(was, now)| is_unchanged(was, now));
        if let Some(now) = now.filter(|_| uncopied.is_none() && is_changed) {
            let spent = captured.spent;
            if !captured.spent.add(now, BUDGET) {
                (captured.spent, uncopied) = (spent, Some(Uncopied::PastBudget));
            }
        }
        if is_changed {
            captured.budget.spend(&path)?;
        }
        if let Some(why) = uncopied {
            captured.uncopied.push((path, why));
            return Ok(());
        }
        if now.is_some_and(|it| it.is_dir()) || was.as_ref().is_some_and(FileState::is_dir) {
            captured.ahead.push(path.clone());
        }
        if is_changed {
            captured.found.push(Found { path, was, now });
        }
        Ok(())
    }

    fn why_not_copy(&self, path: &Path, meta: Meta) -> Option<Uncopied> {
        let View { workspace, path_rules, .. } = self.view;
        if path_rules.hides(path) {
            Some(Uncopied::Hidden)
        } else if !is_readable(workspace, path, meta) {
            Some(Uncopied::Unreadable)
        } else if self.base.is_some() && meta.is_dir() && self.view.is_stuck(path) {
            Some(Uncopied::Stuck)
        } else {
            let is_live =
                self.is_better_live(path, meta) && (self.view.can_copy_up(meta) || is_git_setting(path));
            (is_live && !(self.must_copy)(path, meta)).then_some(Uncopied::Live)
        }
    }

    fn is_better_live(&self, path: &Path, meta: Meta) -> bool {
        if in_git_directory(path) {
            return match role(path) {
                Role::Object => role(split(path).0) != Role::Object,
                Role::File => is_git_setting(path) || meta.size > MAX_FROZEN_FILE,
                _ => false,
            };
        }
        if !meta.is_dir() {
            let is_ignored = || self.ignore.top(path, false).is_some();
            return meta.size > MAX_FROZEN_FILE || (meta.size > SMALL_IGNORED.bytes && is_ignored());
        }
        // The top directory shows the live layer anyway, so there even a small tree is free to grow.
        let is_large = || path.iter().count() == 1 || !SMALL_IGNORED.holds(&self.view.workspace, path, meta);
        !path.ends_with(GIT)
            && self.ignore.ignores(path, true)
            && !self.tracked.get_or_init(|| tracked(&self.view.workspace, &self.view.own_git)).contains(path)
            && is_large()
    }
}

/// Whether an entry means nothing once its process or its cell has gone.
pub(in crate::committer) fn is_passing(path: &Path, meta: Meta) -> bool {
    let is_gits_placeholder =
        matches!((split(path).1.to_str(), meta.size), (Some("commondir"), 3) | (Some("config.worktree"), 0));
    !is_kept(&meta)
        || role(path) == Role::Local
        || is_staged(split(path).1.as_encoded_bytes())
        || is_placeholder(path.as_os_str().as_encoded_bytes(), &meta)
        || (is_gits_placeholder && in_git_directory(path))
}

pub(in crate::committer) fn is_readable(root: &Root, path: &Path, meta: Meta) -> bool {
    match meta.kind {
        FileKind::File if meta.mode & 0o404 != 0o404 => root.open_resolved(path, READ).is_ok(),
        FileKind::Directory if meta.mode & 0o505 != 0o505 => {
            root.children(path).is_ok_and(|all| all.first().is_none_or(|it| root.look(it).is_ok()))
        }
        _ => true,
    }
}

/// The cell's protection of these is worked out from the real ones.
pub(in crate::committer) fn is_git_setting(path: &Path) -> bool {
    in_git_directory(path) && ["config", "config.worktree", "hooks"].iter().any(|it| path.ends_with(it))
}

/// The files that a checkout tracks, and the directories that hold them.
pub(in crate::committer) fn tracked(root: &Root, own_git: &Path) -> HashSet<PathBuf> {
    tracked_by(&root.read(&own_git.join("index"), index::MAX_INDEX).unwrap_or_default())
}

pub(in crate::committer) fn tracked_by(index: &[u8]) -> HashSet<PathBuf> {
    let (mut paths, mut budget) = (HashSet::new(), Budget::default());
    index::entries(index, |entry| {
        let mut all = as_path(entry.path).ancestors();
        all.all(|it| !paths.contains(it) && budget.spend(it).is_ok() && paths.insert(it.to_owned()));
    });
    paths
}

/// A directory's times are not followed, and its entries are compared by themselves.
pub(in crate::committer) fn is_unchanged(was: &FileState, now: Meta) -> bool {
    (was.kind(), was.mode) == (now.kind, now.mode & MODE_BITS)
        && (now.is_dir() || was.stamp() == (now.inode, now.size, now.modified_ns, now.changed_ns))
}

//! Finds the paths whose metadata differs from what is known. It reads no file.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use execd_proto::Result;
use execd_tree::errors::{if_exists, os_error};
use execd_tree::path::{split, to_bytes};
use execd_tree::snapshot::{FileState, Origin};
use execd_tree::{Meta, dir};
use rustix::io::Errno;

use super::found::Found;
use crate::committer::capture::touched::{self, is_same_entry, open_dir};
use crate::committer::capture::watch::Watch;
use crate::committer::capture::workspace::{is_passing, is_readable, is_unchanged};
use crate::committer::history::Site;
use crate::committer::history::coverage::{LargeTrees, MAX_COVERED, MAX_FILE, is_uncovered, uncovered};
use crate::committer::history::head::weight;
use crate::committer::history::log::{Change, Log};
use crate::committer::home::{is_home, stays_behind};
use crate::committer::repository::{Role, role};

pub(super) struct Survey<'a> {
    site: &'a Site,
    log: &'a Log,
    watch: Option<&'a Watch>,
    large_trees: LargeTrees<'a>,
    pub found: Vec<Found>,
    ahead: Vec<PathBuf>,
    /// In an image, the names in each directory that lead to known changes. A root that has started afresh no longer
    /// leads there by itself.
    ways: HashMap<&'a Path, BTreeSet<OsString>>,
    /// To be looked at by the next capture.
    pub later: BTreeSet<PathBuf>,
    /// How many paths the head will have.
    paths: u64,
    pub visited: usize,
    /// A file with several names was written to, and the watch reports only one.
    pub has_shared_file: bool,
}

impl<'a> Survey<'a> {
    pub(super) fn run(
        site: &'a Site,
        log: &'a Log,
        watch: Option<&'a Watch>,
        dirty: Option<&BTreeSet<PathBuf>>,
    ) -> Result<Self> {
        let (large_trees, paths) = (LargeTrees::new(site), log.head.paths);
        let (found, ahead, ways, later, visited, has_shared_file) = Default::default();
        let mut survey = Self {
            site,
            log,
            watch,
            large_trees,
            found,
            ahead,
            ways,
            later,
            paths,
            visited,
            has_shared_file,
        };
        match dirty {
            None => {
                survey.ahead.clone_from(&site.tops);
                let changed = log.head.directories().filter(|it| site.image_at(it).is_some());
                for (dir, name) in
                    changed.flat_map(|it| it.ancestors().take_while(|it| !site.is_top(it))).map(split)
                {
                    survey.ways.entry(dir).or_default().insert(name.into());
                }
            }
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
        names.extend(self.ways.remove(path).unwrap_or_default());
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
        let is_unlisted = now.is_some_and(|now| {
            let is_launchers = is_home(&path) && stays_behind(&now);
            is_launchers || (!now.is_dir() && was.as_ref() == Some(&uncovered(now)))
        });
        let change = Change { path: to_bytes(&path), before: was, ..Change::default() };
        self.found.push(Found { change, now, is_covered, was_live, is_unlisted });
        Ok(())
    }
}

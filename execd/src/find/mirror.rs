//! An in-memory mirror of the names under a watched path, kept current through inotify.
//!
//! An event only says where to look. What happened is the difference between the names that were known and what
//! is there now, so a file that is renamed into place is modified, and one that came and went is nothing.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use execd_proto::{SkipReason, WatchEvent};
use execd_tree::Root;
use execd_tree::path::as_path;
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};

use super::dir::{Dir, join, name_of, split, type_at};
use super::filter::{Filter, IGNORE_FILES, Rules, Verdict};
use super::skipped::SkipCounts;
use super::walk::{CachedNames, MAX_PATH, Start, Walk, enter};
use crate::inotify::Inotify;

/// The memory for one watch's names.
pub(super) const MAX_BYTES: usize = 32 << 20;
/// What a name takes beside its path.
const OVERHEAD: usize = 64;

const NAME_EVENTS: WatchFlags =
    WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVED_FROM).union(WatchFlags::MOVED_TO);

#[derive(Clone, Copy)]
struct Known {
    directory: bool,
    shown: bool,
    watch: Option<i32>,
}

pub(super) struct Mirror {
    inotify: Inotify,
    filter: Arc<Filter>,
    /// The top directory's path, and its device and inode.
    top: (Vec<u8>, (u64, u64)),
    only: Option<Vec<u8>>,
    watched: HashMap<i32, (Vec<u8>, Rules)>,
    known: BTreeMap<Vec<u8>, Known>,
    bytes: usize,
    /// The paths touched since they were last reported, each with what it was then.
    touched: BTreeMap<Vec<u8>, Option<Known>>,
    pub skips: SkipCounts,
}

impl Mirror {
    /// Fails with ENOSPC if the tree exceeds [`MAX_BYTES`] or the kernel's limit on watches.
    pub fn new(inotify: Inotify, start: Start, filter: Filter, skips: SkipCounts) -> Result<Self> {
        let mut mirror = Self {
            inotify,
            filter: Arc::new(filter),
            top: (start.dir.path.clone(), identity(start.dir.fd.as_fd())?),
            only: start.only.clone(),
            watched: HashMap::new(),
            known: BTreeMap::new(),
            bytes: 0,
            touched: BTreeMap::new(),
            skips,
        };
        mirror.watch(&start.dir)?;
        mirror.scan(start)?;
        mirror.touched.clear();
        Ok(mirror)
    }

    /// Applies the queued events. After an error the mirror is out of date for good.
    pub fn update(&mut self, root: &Root) -> Result<()> {
        let open = |dir: &[u8]| root.open_resolved(as_path(dir), OFlags::PATH | OFlags::DIRECTORY);
        if identity(open(&self.top.0)?.as_fd())? != self.top.1 {
            return Err(Errno::STALE);
        }
        let suspects = self.read_events()?;
        // Removals go first. A renamed directory keeps its watch descriptor, which must not be removed once it is in
        // use under the new name.
        for (path, _) in suspects.iter().filter(|(_, (_, renamed))| *renamed) {
            self.forget(path);
        }
        for (path, (rules, _)) in suspects {
            let (dir, name) = split(&path);
            let Some(parent) = self.skips.check(open(dir), dir) else { continue };
            self.look(parent.as_fd(), &rules, &path)?;
            if self.only.is_none() && IGNORE_FILES.contains(&name) {
                let start = Start::open(dir, &self.filter, &mut self.skips);
                if let Some(start) = self.skips.check(start, dir) {
                    self.watch(&start.dir)?;
                    self.scan(start)?;
                }
            }
        }
        Ok(())
    }

    /// Each path that had an event, with its directory's rules and whether the name may now be another file's.
    fn read_events(&mut self) -> Result<BTreeMap<Vec<u8>, (Rules, bool)>> {
        let mut suspects = BTreeMap::new();
        self.inotify.read(|watch, flags, name| {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(Errno::OVERFLOW);
            }
            let Some((dir, rules)) = self.watched.get(&watch) else { return Ok(()) };
            // The top was deleted. `identity` would miss that if a new directory reused its inode number.
            if flags.contains(ReadFlags::IGNORED) && *dir == self.top.0 {
                return Err(Errno::STALE);
            }
            if let Some(name) = name.filter(|name| self.only.as_ref().is_none_or(|only| only == name)) {
                let renamed = flags.bits() & NAME_EVENTS.bits() != 0;
                suspects.entry(join(dir, name)).or_insert_with(|| (rules.clone(), false)).1 |= renamed;
            }
            Ok(())
        })?;
        Ok(suspects)
    }

    /// Learns what is at `path` now, and under it if it is a directory that is not watched yet.
    fn look(&mut self, parent: BorrowedFd, rules: &Rules, path: &[u8]) -> Result<()> {
        let Ok(directory) = type_at(parent, name_of(path)).map(FileType::is_dir) else { return Ok(()) };
        let verdict =
            if self.only.is_some() { Verdict::Shown } else { self.filter.classify(rules, path, directory) };
        if matches!(verdict, Verdict::Ignored | Verdict::Absent) || path.len() > MAX_PATH {
            return Ok(());
        }
        let mut known = Known { directory, shown: verdict == Verdict::Shown, watch: None };
        known.watch = self.known.get(path).and_then(|known| known.watch);
        if directory && known.watch.is_none() && self.only.is_none() {
            let dir = enter(parent, rules, path.into(), &self.filter, &mut self.skips);
            if let Some(dir) = self.skips.check(dir, path) {
                known.watch = self.watch_if_readable(&dir)?;
                if known.watch.is_some() {
                    self.scan(Start { dir: Arc::new(dir), only: None })?;
                }
            }
        }
        self.learn(path.into(), known)
    }

    /// Learns the names under a watched directory. Each directory is watched before it is read, so that no name
    /// falls between the two.
    fn scan(&mut self, start: Start) -> Result<()> {
        let filter = self.filter.clone();
        let mut walk = Walk::new(start, &filter, true, b"", CachedNames::new())?;
        for entry in &mut walk {
            let watch = entry.entered.map(|dir| self.watch_if_readable(&dir)).transpose()?.flatten();
            match self.known.get_mut(&entry.path) {
                Some(known) => known.watch = watch,
                None => self
                    .learn(entry.path, Known { directory: entry.kind.is_dir(), shown: entry.shown, watch })?,
            }
        }
        self.skips.absorb(walk.skips.without(SkipReason::Ignored));
        Ok(())
    }

    fn watch(&mut self, dir: &Dir) -> Result<i32> {
        let events = NAME_EVENTS | WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF;
        let watch = self.inotify.watch(&dir.fd, events | WatchFlags::EXCL_UNLINK)?;
        self.watched.insert(watch, (dir.path.clone(), dir.rules.clone()));
        Ok(watch)
    }

    fn watch_if_readable(&mut self, dir: &Dir) -> Result<Option<i32>> {
        match self.watch(dir) {
            Err(Errno::ACCESS) => Ok(None),
            watch => watch.map(Some),
        }
    }

    fn learn(&mut self, path: Vec<u8>, known: Known) -> Result<()> {
        let before = self.known.insert(path.clone(), known);
        self.bytes += if before.is_none() { path.len() + OVERHEAD } else { 0 };
        self.touched.entry(path).or_insert(before);
        if self.bytes > MAX_BYTES { Err(Errno::NOSPC) } else { Ok(()) }
    }

    /// Forgets a path and all under it.
    fn forget(&mut self, path: &[u8]) {
        // `0` is the byte after `/`.
        let inside = [path, b"/"].concat()..[path, b"0"].concat();
        let mut gone: Vec<_> = self.known.extract_if(inside, |_, _| true).collect();
        gone.extend(self.known.remove_entry(path));
        for (path, known) in gone {
            if let Some(watch) =
                known.watch.filter(|it| self.watched.get(it).is_some_and(|(at, _)| *at == path))
            {
                self.watched.remove(&watch);
                // The kernel has already dropped the watch of a deleted directory.
                let _ = inotify::remove_watch(&self.inotify.0, watch);
            }
            self.bytes -= path.len() + OVERHEAD;
            self.touched.entry(path).or_insert(Some(known));
        }
    }

    /// Takes the next unreported change: its path, its net effect, and whether it is a directory's.
    pub fn next_change(&mut self) -> Option<(Vec<u8>, WatchEvent, bool)> {
        loop {
            let (path, before) = self.touched.pop_first()?;
            let now = self.known.get(&path).copied();
            let (event, known) = match (before.filter(|it| it.shown), now.filter(|it| it.shown)) {
                (None, None) => continue,
                (None, Some(now)) => (WatchEvent::Created, now),
                (Some(_), Some(now)) => (WatchEvent::Modified, now),
                (Some(before), None) => (WatchEvent::Removed, before),
            };
            return Some((path, event, known.directory));
        }
    }

    pub fn has_backlog(&self) -> bool {
        !self.touched.is_empty()
    }
}

fn identity(dir: BorrowedFd) -> Result<(u64, u64)> {
    rustix::fs::fstat(dir).map(|stat| (stat.st_dev, stat.st_ino))
}

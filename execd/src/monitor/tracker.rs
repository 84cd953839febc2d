//! Tracks a workspace's sensitive files, and whether its installed files have hard links.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::mem::take;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::FileKind;
use execd_tree::{Meta, Root};
use rustix::fs::OFlags;
use rustix::fs::inotify::{ReadFlags, WatchFlags};

use super::walk::{Dir, MAX_NAME_BYTES, UNREADABLE, Visitor, walk};
use crate::inotify::Inotify;
use crate::sensitive::{Evidence, Triggers, is_suspect};

const EVENTS: WatchFlags =
    WatchFlags::CREATE.union(WatchFlags::MOVED_TO).union(WatchFlags::CLOSE_WRITE).union(WatchFlags::ATTRIB);
/// The most sensitive files that are kept track of. A directory with more is named as a whole.
const MAX_SENSITIVE: usize = 1 << 16;
/// A write through another hard link gives no event under this name. So after any event, this many sensitive files are
/// checked with `stat`.
const RECHECKED: usize = 256;
/// The most hard links that are counted. With more, some are taken to lead outside.
const MAX_LINKS: usize = 1 << 20;

/// The sensitive paths at one time.
pub(super) type Snapshot = Arc<BTreeMap<PathBuf, Mark>>;

#[derive(Clone, PartialEq)]
pub(super) struct Mark {
    why: &'static str,
    /// Its inode, size and change time. A directory has only the first.
    version: (u64, u64, i64),
}

/// The paths that are new or changed in `now`, except those inside a directory that is itself listed. The shallowest
/// come first. A file that `is_protected` counts only if it was replaced.
pub(super) fn changes(
    earlier: &Snapshot,
    now: &Snapshot,
    is_protected: impl Fn(&Path) -> bool,
) -> super::Noted {
    if Arc::ptr_eq(earlier, now) {
        return Vec::new();
    }
    let changed = now.iter().filter(|(path, mark)| {
        earlier
            .get(*path)
            .is_none_or(|old| old != *mark && (old.version.0 != mark.version.0 || !is_protected(path)))
    });
    let mut changed: Vec<_> = changed.map(|(path, mark)| (path.clone(), mark.why)).collect();
    changed.dedup_by(|(path, _), (dir, why)| *why != UNREADABLE && path.starts_with(dir));
    changed.sort_by_key(|(path, _)| path.components().count());
    changed
}

pub(super) struct Tracker {
    pub root: Arc<Root>,
    path: PathBuf,
    only_top: bool,
    pub sensitive: Snapshot,
    /// An installed file may have a link outside the workspace.
    pub has_links: bool,
    triggers: Triggers,
    /// Absent before the first walk, and once the kernel has refused a watch. Then every update walks.
    inotify: Option<Inotify>,
    watched: HashMap<i32, Dir>,
    watched_bytes: usize,
    started: bool,
    /// The names that had events, each with its watch. `None` if some may have been missed.
    events: Option<BTreeSet<(i32, OsString)>>,
}

/// What one directory has.
#[derive(Default)]
pub(super) struct Found {
    watch: Option<i32>,
    /// [`Triggers::affects`] this directory.
    is_led_to: bool,
    sensitive: Vec<(PathBuf, Mark)>,
    /// The inode of each installed file that has several names, and how many it has.
    links: Vec<(u64, u64)>,
}

impl Tracker {
    pub fn new(root: Arc<Root>, path: PathBuf, only_top: bool) -> Self {
        let (sensitive, triggers, watched) = Default::default();
        let (inotify, events) = (None, None);
        Self {
            root,
            path,
            only_top,
            sensitive,
            has_links: false,
            triggers,
            inotify,
            watched,
            watched_bytes: 0,
            started: false,
            events,
        }
    }

    pub fn top(&self) -> Dir {
        if self.only_top { Dir { only_suspects: true, ..Dir::default() } } else { Dir::top(&self.path) }
    }

    /// Makes the next update walk the whole workspace.
    pub fn invalidate(&mut self) {
        self.events = None;
    }

    /// Whether [`Self::update`] has anything to do. If not, this is one system call.
    pub fn has_events(&mut self) -> bool {
        if self.read_events().is_none() {
            self.invalidate();
        }
        self.events.as_ref().is_none_or(|events| !events.is_empty())
    }

    /// `None` if some may have been missed.
    fn read_events(&mut self) -> Option<()> {
        let drained = self.inotify.as_ref()?.read(|watch, flags, name| {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.events = None;
            } else if flags.contains(ReadFlags::IGNORED) {
                self.watched_bytes -= self.watched.remove(&watch).map_or(0, |dir| dir.cost());
            } else if let (Some(events), Some(dir), Some(name)) =
                (&mut self.events, self.watched.get(&watch), name)
            {
                // A directory's chmod matters only if the walk could not read it before.
                let name = OsStr::from_bytes(name);
                let was_unreadable =
                    || self.sensitive.get(&dir.path.join(name)).is_some_and(|it| it.why == UNREADABLE);
                if !flags.contains(ReadFlags::ATTRIB | ReadFlags::ISDIR) || was_unreadable() {
                    events.insert((watch, name.into()));
                }
            }
            Ok(())
        });
        // After so many events that the queue is not drained, walking again is no slower.
        (drained == Ok(true)).then_some(())
    }

    /// Applies the events that [`Self::has_events`] has read. It may block.
    pub fn update(&mut self) {
        let Some(events) = self.events.replace(BTreeSet::new()) else { return self.walk_all() };
        if events.is_empty() {
            return;
        }
        let earlier = self.sensitive.clone();
        let rechecked = earlier.iter().filter(|(_, mark)| mark.why != UNREADABLE).take(RECHECKED);
        for (path, _) in rechecked {
            self.note(path, self.root.stat(path).ok().and_then(|meta| self.mark_of(path, meta)));
        }
        let mut ahead = Vec::new();
        for (watch, name) in events {
            let Some(dir) = self.watched.get_mut(&watch) else { continue };
            if dir.learn(&name) {
                ahead.push(dir.clone());
            }
            let dir = dir.clone();
            let Ok(opened) = self.root.open_resolved(&dir.path, OFlags::PATH | OFlags::DIRECTORY) else {
                continue;
            };
            let is_dir = Meta::at(&opened, &name).is_ok_and(|it| it.is_dir());
            let mut found = Found { is_led_to: self.triggers.affects(&dir.path), ..Found::default() };
            self.visit(&opened, &dir, &name, is_dir, &mut found);
            self.has_links |= !found.links.is_empty();
            self.note(&dir.path.join(&name), found.sensitive.pop().map(|(_, mark)| mark));
            ahead.extend(is_dir.then(|| dir.child(&name)).flatten());
        }
        self.has_links |= !self.walk(ahead).is_empty();
        // A hook or a setting may lead somewhere else now.
        if !Arc::ptr_eq(&earlier, &self.sensitive) && self.read_triggers() != self.triggers {
            self.walk_all();
        }
    }

    fn walk_all(&mut self) {
        if !std::mem::replace(&mut self.started, true) {
            self.inotify = Inotify::new().ok();
        }
        // Discard the queued events: the walk sees all that they would report.
        self.events = None;
        self.read_events();
        self.events = Some(BTreeSet::new());
        (self.triggers, self.sensitive) = (self.read_triggers(), Snapshot::default());
        let mut links = self.walk(vec![self.top()]);
        links.sort_unstable();
        self.has_links = links.chunk_by(|a, b| a == b).any(|names| (names.len() as u64) < names[0].1);
    }

    /// Walks and watches the directories in `ahead`. Returns the inode and link count of each hard-linked installed
    /// file.
    fn walk(&mut self, ahead: Vec<Dir>) -> Vec<(u64, u64)> {
        let (mut watched, mut bytes, mut all_watched) = (take(&mut self.watched), self.watched_bytes, true);
        let (mut sensitive, mut links) = (self.sensitive.clone(), Vec::new());
        walk(&self.root, ahead, self, |dir, found| {
            let is_whole =
                found.as_ref().is_ok_and(|it| sensitive.len() + it.sensitive.len() <= MAX_SENSITIVE);
            if !is_whole && sensitive.len() < 2 * MAX_SENSITIVE {
                let changed = self.root.stat(&dir.path).map_or(0, |it| it.changed_ns);
                let mark = Mark { why: UNREADABLE, version: (0, 0, changed) };
                Arc::make_mut(&mut sensitive).insert(dir.path.clone(), mark);
            }
            let Ok(found) = found else { return };
            if is_whole && !found.sensitive.is_empty() {
                Arc::make_mut(&mut sensitive).extend(found.sensitive);
            }
            links.extend(found.links.into_iter().take(MAX_LINKS - links.len()));
            match found.watch.filter(|_| bytes <= MAX_NAME_BYTES) {
                // A directory that was moved keeps its watch, and gets its new name here.
                Some(watch) => {
                    bytes = bytes + dir.cost() - watched.insert(watch, dir).map_or(0, |old| old.cost())
                }
                None => all_watched = false,
            }
        });
        self.sensitive = sensitive;
        (self.watched, self.watched_bytes) = if all_watched { (watched, bytes) } else { Default::default() };
        self.inotify.take_if(|_| !all_watched);
        if links.len() == MAX_LINKS {
            links.push((0, u64::MAX));
        }
        links
    }

    /// Sets a path's mark. The snapshot stays the same `Arc` unless it changes, so callers can compare pointers.
    fn note(&mut self, path: &Path, mark: Option<Mark>) {
        if self.sensitive.get(path) == mark.as_ref() {
            return;
        }
        let sensitive = Arc::make_mut(&mut self.sensitive);
        match mark {
            Some(mark) => drop(sensitive.insert(path.into(), mark)),
            None => drop(sensitive.remove(path)),
        }
        if sensitive.len() > 3 * MAX_SENSITIVE {
            self.invalidate();
        }
    }

    fn mark_of(&self, path: &Path, meta: Meta) -> Option<Mark> {
        let version =
            if meta.is_dir() { (meta.inode, 0, 0) } else { (meta.inode, meta.size, meta.changed_ns) };
        let exists = &|path: &Path| self.root.stat(path).is_ok();
        let why = self.triggers.why(&Evidence { path, new: Some(meta.kind), was_dir: false, exists })?;
        // A hidden file's mask is a device.
        (meta.kind != FileKind::Device).then_some(Mark { why, version })
    }

    fn read_triggers(&self) -> Triggers {
        Triggers::read(&self.root, &self.path)
    }
}

impl Visitor for Tracker {
    type Found = Found;

    /// The directory is watched before it is read, so that a new name is either listed or reported by an event.
    fn enter(&self, opened: &OwnedFd, dir: &Dir, found: &mut Found) {
        found.is_led_to = self.triggers.affects(&dir.path);
        found.watch = self.inotify.as_ref().and_then(|inotify| inotify.watch(opened, EVENTS).ok());
    }

    fn visit(&self, opened: &OwnedFd, dir: &Dir, name: &OsStr, is_dir: bool, found: &mut Found) {
        let suspect = match is_dir {
            true => name.eq_ignore_ascii_case(".git"),
            false => dir.suspect || found.is_led_to || is_suspect(name.as_bytes()),
        };
        if !suspect && (is_dir || !dir.installed) {
            return;
        }
        let Ok(meta) = Meta::at(opened, name) else { return };
        if dir.installed && meta.kind == FileKind::File && meta.links > 1 && found.links.len() < MAX_LINKS {
            found.links.push((meta.inode, meta.links));
        }
        if suspect && found.sensitive.len() <= MAX_SENSITIVE {
            let path = dir.path.join(name);
            found.sensitive.extend(self.mark_of(&path, meta).map(|mark| (path, mark)));
        }
    }
}

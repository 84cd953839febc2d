//! The sorted, filtered walk that list, search and watch share. It can stop at any entry and start there again.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use execd_proto::SkipReason;
use execd_tree::path::as_path;
use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};

use super::dir::{Dir, Names, components, join, open_dir, split, type_at};
use super::filter::{Filter, Rules, Verdict};
use super::skipped::SkipCounts;

/// A walk holds one descriptor for each level.
pub(super) const MAX_DEPTH: usize = 100;
pub(super) const MAX_PATH: usize = 4096;
/// Names held at once. A larger directory is read again for each run of this many.
const NAMES_HELD: usize = 1 << 18;
/// What a directory may hold even when those above it have used up the rest.
const NAMES_HELD_EACH: usize = 1 << 11;

pub(super) struct Entry {
    pub parent: Arc<Dir>,
    pub path: Vec<u8>,
    pub kind: FileType,
    /// False for a directory that is only passed through.
    pub shown: bool,
    /// The directory itself, if the walk enters it next. Its names have not been read yet.
    pub entered: Option<Arc<Dir>>,
}

/// Where a walk starts: a directory, or one name in it.
pub(super) struct Start {
    pub dir: Arc<Dir>,
    pub only: Option<Vec<u8>>,
}

impl Start {
    /// Opens a path that has no links in it, gathering the ignore rules on the way down.
    pub fn open(path: &[u8], filter: &Filter, skips: &mut SkipCounts) -> Result<Self> {
        if components(path).count() > MAX_DEPTH || path.len() > MAX_PATH {
            return Err(Errno::NAMETOOLONG);
        }
        let top: &[u8] = if path.starts_with(b"/") { b"/" } else { b"" };
        let fd = filter.root.open_resolved(as_path(top), OFlags::PATH | OFlags::DIRECTORY)?;
        let rules = filter.rules(&Rules::default(), fd.as_fd(), top, skips);
        let mut dir = Dir { fd, path: top.into(), rules };
        let (parents, last) = split(path);
        for name in components(parents) {
            dir = enter(dir.fd.as_fd(), &dir.rules, join(&dir.path, name), filter, skips)?;
        }
        let only = match last {
            [] => None,
            _ if !type_at(dir.fd.as_fd(), last)?.is_dir() => Some(last.into()),
            _ => {
                dir = enter(dir.fd.as_fd(), &dir.rules, path.into(), filter, skips)?;
                None
            }
        };
        Ok(Self { dir: Arc::new(dir), only })
    }
}

/// Opens the directory at `path`, which is in `parent`.
pub(super) fn enter(
    parent: BorrowedFd,
    outer: &Rules,
    path: Vec<u8>,
    filter: &Filter,
    skips: &mut SkipCounts,
) -> Result<Dir> {
    if components(&path).count() > MAX_DEPTH {
        return Err(Errno::NAMETOOLONG);
    }
    let fd = open_dir(parent, split(&path).1)?;
    if path.starts_with(b"/") {
        filter.root.admit(&fd)?;
    }
    Ok(Dir { rules: filter.rules(outer, fd.as_fd(), &path, skips), fd, path })
}

/// The names that a stopped walk had read, by directory. They save the next page from reading a large directory again,
/// and hold no descriptor.
pub(super) type CachedNames = HashMap<Vec<u8>, Names>;

struct Level {
    dir: Arc<Dir>,
    names: Names,
    next: usize,
    /// The least name that has not been read yet.
    unread: Vec<u8>,
}

impl Level {
    fn new(dir: Arc<Dir>) -> Self {
        Self { dir, names: Names::default(), next: 0, unread: Vec::new() }
    }

    fn hold(&mut self, names: Names, from: &[u8]) {
        self.next = names.sorted.partition_point(|(name, _)| **name < *from);
        self.unread = names.sorted.last().map_or(Vec::new(), |(last, _)| [last, &[0][..]].concat());
        self.names = names;
    }
}

pub(super) struct Walk<'a> {
    filter: &'a Filter,
    recursive: bool,
    /// The walk is of one file, which the caller named and so wants whatever the filter says.
    named: bool,
    levels: Vec<Level>,
    /// What has been skipped since this was last taken.
    pub skips: SkipCounts,
    /// What was skipped while entering the latest entry. A page that ends before that entry must not count it.
    inside: SkipCounts,
}

impl<'a> Walk<'a> {
    /// A walk of the entries at and after `from`, a path relative to the start; all of them if it is empty.
    pub fn new(
        start: Start,
        filter: &'a Filter,
        recursive: bool,
        from: &[u8],
        mut cached: CachedNames,
    ) -> Result<Self> {
        let mut level = Level::new(start.dir);
        let named = start.only.is_some();
        if let Some(name) = start.only {
            level.names = Names { sorted: vec![(name.into(), FileType::Unknown)], complete: true };
        }
        let (skips, inside) = Default::default();
        let mut walk = Self { filter, recursive, named, levels: vec![level], skips, inside };
        if named {
            return Ok(walk);
        }
        // `from` comes from the caller's cursor. It is only compared with names that were read, and never opened.
        let mut names = components(from).peekable();
        walk.position(names.peek().unwrap_or(&&[][..]), &mut cached)?;
        while let (Some(name), Some(inner)) = (names.next(), names.peek()) {
            let level = &walk.levels[walk.levels.len() - 1];
            let there = level.names.sorted.get(level.next).is_some_and(|(next, _)| **next == *name);
            if !there || walk.step().is_none_or(|entry| entry.entered.is_none()) {
                break;
            }
            let Ok(()) = walk.position(inner, &mut cached) else { break };
        }
        // The previous page has already reported these.
        (walk.skips, walk.inside) = Default::default();
        Ok(walk)
    }

    /// Moves the innermost directory to `from`.
    fn position(&mut self, from: &[u8], cached: &mut CachedNames) -> Result<()> {
        let Some((level, outer)) = self.levels.split_last_mut() else { return Ok(()) };
        let covers = |names: &Names| {
            let mut names = names.sorted.iter();
            names.next().is_some_and(|first| *first.0 <= *from)
                && names.next_back().is_some_and(|last| *from <= *last.0)
        };
        let names = match cached.remove(&level.dir.path).filter(covers) {
            Some(names) => names,
            None => {
                let held: usize = outer.iter().map(|level| level.names.sorted.len()).sum();
                level.unread = from.into();
                Names::read(level.dir.fd.as_fd(), from, NAMES_HELD.saturating_sub(held).max(NAMES_HELD_EACH))?
            }
        };
        level.hold(names, from);
        Ok(())
    }

    /// The directory and name of the file, if this walk is of a single file.
    pub fn named(&self) -> Option<(BorrowedFd<'_>, &[u8])> {
        let level = self.levels.first().filter(|_| self.named)?;
        Some((level.dir.fd.as_fd(), &level.names.sorted.first()?.0))
    }

    pub fn into_names(self) -> CachedNames {
        self.levels.into_iter().map(|level| (level.dir.path.clone(), level.names)).collect()
    }

    /// Takes the next name that is held, and gives its entry unless that is left out.
    fn step(&mut self) -> Option<Entry> {
        let level = self.levels.last_mut()?;
        let (name, kind) = level.names.sorted.get(level.next)?;
        level.next += 1;
        let (parent, path) = (level.dir.clone(), join(&level.dir.path, name));
        let kind = match kind {
            FileType::Unknown => self.skips.check(type_at(parent.fd.as_fd(), name), &path)?,
            known => *known,
        };
        let verdict = if self.named {
            Verdict::Shown
        } else {
            self.filter.classify(&parent.rules, &path, kind.is_dir())
        };
        match verdict {
            Verdict::Absent => return None,
            Verdict::Ignored => self.skips.note(SkipReason::Ignored, &path),
            _ if path.len() > MAX_PATH => self.skips.note(SkipReason::TooDeep, &path),
            _ => {
                let entered = (kind.is_dir() && self.recursive).then(|| self.enter(&parent, &path)).flatten();
                return Some(Entry { parent, path, kind, shown: verdict == Verdict::Shown, entered });
            }
        }
        None
    }

    fn enter(&mut self, parent: &Dir, path: &[u8]) -> Option<Arc<Dir>> {
        let dir = enter(parent.fd.as_fd(), &parent.rules, path.into(), self.filter, &mut self.inside);
        let dir = Arc::new(self.inside.check(dir, path)?);
        self.levels.push(Level::new(dir.clone()));
        Some(dir)
    }
}

impl Iterator for Walk<'_> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        self.skips.absorb(std::mem::take(&mut self.inside));
        loop {
            let level = self.levels.last_mut()?;
            if level.next < level.names.sorted.len() {
                if let Some(entry) = self.step() {
                    return Some(entry);
                }
            } else if level.names.complete {
                self.levels.pop();
            } else {
                let (from, dir) = (std::mem::take(&mut level.unread), level.dir.clone());
                let read = self.position(&from, &mut CachedNames::new());
                if self.skips.check(read, &dir.path).is_none() {
                    self.levels.pop();
                }
            }
        }
    }
}

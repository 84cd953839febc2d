//! Tells where the workspace has changed, so that a follow need not look anywhere else.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use execd_tree::parallel::lock;
use execd_tree::path::as_path;
use execd_tree::{Root, dir};
use rustix::fs::inotify::{ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::touched::open_dir;
use crate::inotify::Inotify;

/// Past this many changed paths, looking at everything is no slower.
const MAX_CHANGED: usize = 16_384;
/// Memory for the names of watched directories.
const MAX_NAME_BYTES: usize = 64 << 20;

pub(in crate::committer) struct Watch {
    inotify: Option<Inotify>,
    /// Each watched directory's path, and how much memory they all take.
    dirs: Mutex<(HashMap<i32, PathBuf>, usize)>,
    /// The kernel has refused a watch, so changes may go unreported.
    is_blind: AtomicBool,
}

impl Watch {
    pub fn new() -> Self {
        let inotify = Inotify::new().ok();
        Self { is_blind: inotify.is_none().into(), inotify, dirs: Mutex::default() }
    }

    /// A directory that was moved keeps its watch, and gets its new path here.
    pub fn add(&self, dir: &OwnedFd, path: &Path) {
        let Some(inotify) = self.inotify.as_ref().filter(|_| !self.is_blind.load(Ordering::Relaxed)) else {
            return;
        };
        // A write through a mapping gives only CLOSE_WRITE.
        let entries = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let events = entries | WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
        // Held throughout, so that no event of this watch is read before it has a path.
        let (dirs, bytes) = &mut *lock(&self.dirs);
        match inotify.watch(dir, events) {
            Ok(watch) if *bytes < MAX_NAME_BYTES => {
                *bytes += path.as_os_str().len();
                *bytes -= dirs.insert(watch, path.into()).map_or(0, |old| old.as_os_str().len());
            }
            _ => self.is_blind.store(true, Ordering::Relaxed),
        }
    }

    /// Watches the directory at `top`, if it is one, and all beneath it.
    pub fn add_tree(&self, root: &Root, top: &Path) {
        let mut ahead = vec![top.to_owned()];
        while let Some(path) = ahead.pop().filter(|_| !self.is_blind.load(Ordering::Relaxed)) {
            let Ok(Some(opened)) = open_dir(root, &path) else { continue };
            self.add(&opened, &path);
            let listed = dir::for_each(&opened, |name, kind| {
                ahead.extend(dir::is_dir(&opened, name, kind).then(|| path.join(name)));
                if ahead.len() > dir::MAX_NAMES { Err(Errno::TOOBIG) } else { Ok(()) }
            });
            self.is_blind.fetch_or(listed == Err(Errno::TOOBIG), Ordering::Relaxed);
        }
    }

    /// Whether nothing has changed since [`Self::changed`] was last called. It is one system call.
    pub fn is_quiet(&self) -> bool {
        let is_empty = |it: &Inotify| rustix::io::ioctl_fionread(&it.0) == Ok(0);
        !self.is_blind.load(Ordering::Relaxed) && self.inotify.as_ref().is_some_and(is_empty)
    }

    /// The paths that have changed, or `None` if any may have.
    pub fn changed(&self) -> Option<BTreeSet<PathBuf>> {
        let (mut paths, mut missed) = (BTreeSet::new(), self.is_blind.load(Ordering::Relaxed));
        let (dirs, bytes) = &mut *lock(&self.dirs);
        let drained = self.inotify.as_ref()?.read(|watch, flags, name| {
            missed |= flags.contains(ReadFlags::QUEUE_OVERFLOW) || paths.len() == MAX_CHANGED;
            if flags.contains(ReadFlags::IGNORED) {
                *bytes -= dirs.remove(&watch).map_or(0, |dir| dir.as_os_str().len());
            } else if let (Some(dir), Some(name), false) = (dirs.get(&watch), name, missed) {
                paths.insert(dir.join(as_path(name)));
            }
            Ok(())
        });
        (drained == Ok(true) && !missed).then_some(paths)
    }
}

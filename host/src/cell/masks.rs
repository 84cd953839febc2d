//! Finds a live cell's hidden and read-only paths: all of them once, and from then on those that appear.
//!
//! A mount covers one file, not a name, so each new match needs an order. This reads only names, and only with the
//! owner's rights. In a branch a name can come from any layer, so it takes all that any of them has, and the launcher
//! passes over those that the overlay does not show.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use execd_policy::{CellPath, HostPath, PathRules, Workdir};
use execd_proto::{Code, Error, Result, Retry};
use execd_sandbox::order::{Mask, Masking, Spec};
use execd_sandbox::path::by_descriptor;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{CWD, Dir, FileType, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

use super::launcher::as_owner;

/// Paths that one walk may find. Each takes a mount.
pub(crate) const MAX_FOUND: usize = 4096;
/// Memory for the names of directories, of which each is taken to need [`OVERHEAD`] more than its length.
pub(crate) const MAX_NAME_BYTES: usize = 64 << 20;
const OVERHEAD: usize = 64;
/// A directory with a longer path is hidden whole, so that every path found can still be opened.
const MAX_PATH: usize = 3800;
/// After this many events at once, looking at everything again is no slower.
const MAX_EVENTS: usize = 16_384;

/// The paths of one order. Escaping can make them five times as long, and they must still fit a packet.
const ORDER_BYTES: usize = 16 << 10;

pub(super) struct MaskFinder(Arc<Mutex<Walker>>);

/// Where a branch has names besides the live directory.
pub(super) struct BranchDirs {
    /// The overlay, unless it shows only what the live and upper directories have at the same paths.
    pub merged: Option<OwnedFd>,
    pub upper: OwnedFd,
}

/// A tree that is looked through.
enum Source {
    Live,
    /// All that is made through the overlay appears here, whichever mount namespace made it.
    Upper(OwnedFd),
    /// It adds the frozen layer and renamed directories. A watch would keep its directories cached, and so stale.
    Merged(OwnedFd),
}

impl MaskFinder {
    /// `None` if the policy has no hidden or read-only path.
    pub fn new(Spec { policy, branch, .. }: &Spec, dirs: Option<BranchDirs>) -> Result<Option<Self>> {
        let (root, path_rules) = (policy.workdir(), policy.path_rules()?);
        let frozen = branch.as_ref().and_then(|it| it.frozen.as_ref());
        let is_pinned = frozen.is_some_and(|it| it.pinned && it.name.is_some());
        let own =
            dirs.into_iter().flat_map(|it| [Some(Source::Upper(it.upper)), it.merged.map(Source::Merged)]);
        let sources = own.chain([(!is_pinned).then_some(Source::Live)]).flatten().collect();
        let (inotify, watched, ahead, name_bytes, started) = Default::default();
        let walker = Walker { root, sources, path_rules, inotify, watched, ahead, name_bytes, started };
        Ok((!policy.masks.is_empty()).then(|| Self(Arc::new(walker.into()))))
    }

    /// The orders for all that has appeared since this was last asked. After an error some of that is lost.
    pub async fn orders(&self, spec: &Spec) -> Result<Vec<Masking>> {
        // It is still locked only if an earlier walk panicked or hangs.
        let lost = |_| Error::internal("the search for hidden files has failed");
        if !self.0.try_lock().map_err(lost)?.has_news() {
            return Ok(Vec::new());
        }
        let walker = self.0.clone();
        let (mut orders, mut room) = (Vec::<Masking>::new(), 0);
        for mask in as_owner(&spec.owner, move || crate::lock(&walker).walk()).await?? {
            let bytes = mask.path.as_os_str().len() + 8;
            match orders.last_mut() {
                Some(order) if bytes <= room => order.masks.push(mask),
                _ => {
                    orders.push(order(spec, vec![mask], Vec::new()));
                    room = ORDER_BYTES;
                }
            }
            room -= bytes;
        }
        Ok(orders)
    }
}

pub(super) fn order(spec: &Spec, masks: Vec<Mask>, lifted: Vec<CellPath>) -> Masking {
    let (owner, root) = (spec.owner.clone(), spec.policy.workdir().at);
    Masking { owner, root, masks, lifted }
}

struct Walker {
    root: Workdir,
    sources: Arc<[Source]>,
    path_rules: PathRules,
    /// Absent once the kernel has refused a watch. Then every walk is of the whole workspace.
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, PathBuf>,
    /// What is still to be looked at, from the root.
    ahead: BTreeSet<PathBuf>,
    name_bytes: usize,
    started: bool,
}

impl Walker {
    /// Whether [`Self::walk`] could find something. This touches no file, and is one system call if nothing has
    /// appeared.
    fn has_news(&mut self) -> bool {
        match self.read_events() {
            Some(paths) => paths.into_iter().for_each(|path| self.enqueue(path)),
            None => self.enqueue(PathBuf::new()),
        }
        !self.ahead.is_empty()
    }

    /// The new paths that matter, or `None` if some may have been missed.
    fn read_events(&mut self) -> Option<BTreeSet<PathBuf>> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = inotify::Reader::new(self.inotify.as_ref()?, &mut buffer);
        let (mut paths, mut missed) = (BTreeSet::new(), false);
        for _ in 0..2 * MAX_EVENTS {
            let event = match events.next() {
                Err(Errno::AGAIN) => return (!missed).then_some(paths),
                event => event.ok()?,
            };
            missed |= event.events().contains(ReadFlags::QUEUE_OVERFLOW) || paths.len() == MAX_FOUND;
            if event.events().contains(ReadFlags::IGNORED) {
                self.name_bytes -= self.watched.remove(&event.wd()).map_or(0, |dir| cost(&dir));
            } else if let (Some(dir), Some(name), false) =
                (self.watched.get(&event.wd()), event.file_name(), missed)
            {
                let path = dir.join(OsStr::from_bytes(name.to_bytes()));
                if self.matters(&path, event.events().contains(ReadFlags::ISDIR)) {
                    paths.insert(path);
                }
            }
        }
        None
    }

    fn matters(&self, path: &Path, may_be_dir: bool) -> bool {
        let rules = &self.path_rules;
        rules.hides(path) || rules.seals_from(path) || (may_be_dir && rules.may_lie_beneath(path))
    }

    fn enqueue(&mut self, path: PathBuf) {
        let bytes = cost(&path);
        if self.ahead.insert(path) {
            self.name_bytes += bytes;
        }
    }

    /// Goes through what has appeared, parents first. Call it with the owner's rights, on a thread that may block.
    fn walk(&mut self) -> Result<BTreeSet<Mask>> {
        if !std::mem::replace(&mut self.started, true) {
            match inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK) {
                Ok(inotify) => self.inotify = Some(inotify),
                Err(error) => self.stop_watching(error),
            }
        }
        let mut found = BTreeSet::new();
        while let Some(path) = self.ahead.pop_first() {
            self.name_bytes -= cost(&path);
            let full = HostPath::from(self.root.real.join(&path).components().collect::<PathBuf>());
            let is_top = path.as_os_str().is_empty();
            let mut hidden = self.path_rules.hides(&path);
            let is_entered = !hidden && self.path_rules.may_lie_beneath(&path);
            for source in self.sources.clone().iter().filter(|_| is_entered) {
                match self.list(source, &full, &path) {
                    Ok(()) => {}
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) if !is_top => {}
                    // A command could have locked it so that a file in it is missed.
                    Err(Errno::ACCESS | Errno::NAMETOOLONG) if !is_top => hidden = true,
                    Err(errno) => return Err(cannot_list(&full, errno)),
                }
            }
            if hidden || (!is_top && self.path_rules.seals_from(&path)) {
                found.insert(Mask { path: self.root.in_cell(&full), hidden });
            }
            if found.len() > MAX_FOUND {
                return Err(too_many(format_args!("more than {MAX_FOUND} paths are to be hidden")));
            }
        }
        Ok(found)
    }

    fn list(&mut self, source: &Source, full: &HostPath, path: &Path) -> rustix::io::Result<()> {
        if full.as_os_str().len() > MAX_PATH {
            return Err(Errno::NAMETOOLONG);
        }
        // The final `.` needs the right to search it.
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let (top, from) = match source {
            Source::Live => (CWD, &**full),
            Source::Upper(top) | Source::Merged(top) => (top.as_fd(), path),
        };
        let dir = openat2(top, from.join("."), flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        // The watch comes first, so that a name is either listed or reported.
        if !matches!(source, Source::Merged(_)) {
            self.watch(&dir, path);
        }
        for entry in Dir::new(dir)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let may_be_dir = matches!(entry.file_type(), FileType::Directory | FileType::Unknown);
            if name != "." && name != ".." && self.matters(&path.join(name), may_be_dir) {
                self.enqueue(path.join(name));
            }
            if self.name_bytes > MAX_NAME_BYTES {
                return Err(Errno::TOOBIG);
            }
        }
        Ok(())
    }

    fn watch(&mut self, dir: &impl AsFd, path: &Path) {
        let Some(inotify) = &self.inotify else { return };
        match inotify::add_watch(inotify, by_descriptor(dir), WatchFlags::CREATE | WatchFlags::MOVED_TO) {
            // A directory that was moved keeps its watch, and gets its new name here.
            Ok(watch) => {
                self.name_bytes += cost(path);
                self.name_bytes -= self.watched.insert(watch, path.into()).map_or(0, |old| cost(&old));
            }
            Err(error) => self.stop_watching(error),
        }
    }

    fn stop_watching(&mut self, error: Errno) {
        tracing::warn!("cannot watch {}, so each action will walk it: {error}", self.root.real);
        self.name_bytes -= self.watched.drain().map(|(_, dir)| cost(&dir)).sum::<usize>();
        self.inotify = None;
    }
}

fn cost(path: &Path) -> usize {
    path.as_os_str().len() + OVERHEAD
}

fn cannot_list(dir: &HostPath, errno: Errno) -> Error {
    if errno == Errno::TOOBIG {
        return too_many("the workspace has too many directories to look through for hidden files");
    }
    let message = format_args!("cannot look for hidden and read-only paths in {dir}: {errno}");
    let code = if errno == Errno::ACCESS { Code::Denied } else { Code::Io };
    Error::new(code, message, "Have the owner make the directory readable again.")
        .with_retry(Retry::AfterChange)
}

fn too_many(message: impl std::fmt::Display) -> Error {
    let next = "Have the owner remove some, hide whole directories, or tie the globs to a directory, as in `./keys/*.pem`.";
    Error::new(Code::TooLarge, message, next).with_retry(Retry::AfterChange)
}

//! Finds a live cell's hidden and read-only paths: all of them once, and from then on those that appear.
//!
//! A mount covers one file, not a name, so each newcomer needs its own. This reads only names, and only with the
//! owner's rights. For a branch it looks at the real directory, since that is where the owner's files appear.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_policy::{HostPath, PathRules, ResolvedPolicy};
use execd_proto::{Code, Error, Result, Retry};
use execd_sandbox::order::Found;
use execd_sandbox::path::by_descriptor;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{CWD, Dir, FileType, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

/// Paths that one look may find. Each takes a mount.
pub(crate) const MAX_FOUND: usize = 4096;
/// Memory for the names of directories, of which each is taken to need [`OVERHEAD`] more than its length.
pub(crate) const MAX_NAME_BYTES: usize = 64 << 20;
const OVERHEAD: usize = 64;
/// A directory with a longer path is hidden whole, so that every path found can still be opened.
const MAX_PATH: usize = 3800;
/// After this many events at once, looking at everything again is no slower.
const MAX_EVENTS: usize = 16_384;

pub(super) struct Lookout {
    root: HostPath,
    path_rules: PathRules,
    /// Absent once the kernel has refused a watch. Then every look is at the whole workspace.
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, PathBuf>,
    /// What is still to be looked at, from the root.
    ahead: Vec<PathBuf>,
    name_bytes: usize,
    started: bool,
}

impl Lookout {
    /// `None` if the policy guards nothing.
    pub fn new(policy: &ResolvedPolicy) -> Result<Option<Self>> {
        if policy.masks.is_empty() {
            return Ok(None);
        }
        let (root, path_rules) = (policy.root.clone(), policy.path_rules()?);
        let (watched, ahead) = Default::default();
        Ok(Some(Self { root, path_rules, inotify: None, watched, ahead, name_bytes: 0, started: false }))
    }

    /// Whether [`Self::look`] could find something. This touches no file, and is one system call if nothing has
    /// appeared.
    pub fn has_news(&mut self) -> bool {
        match self.read_events() {
            Some(paths) => paths.into_iter().for_each(|path| self.expect(path)),
            None => self.expect(PathBuf::new()),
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
        let path_rules = &self.path_rules;
        path_rules.hides(path)
            || path_rules.seals_from(path)
            || (may_be_dir && path_rules.may_lie_beneath(path))
    }

    fn expect(&mut self, path: PathBuf) {
        self.name_bytes += cost(&path);
        self.ahead.push(path);
    }

    /// Goes through what has appeared, parents first. Call it with the owner's rights, on a thread that may block.
    pub fn look(&mut self) -> Result<BTreeSet<Found>> {
        if !std::mem::replace(&mut self.started, true) {
            match inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK) {
                Ok(inotify) => self.inotify = Some(inotify),
                Err(error) => self.stop_watching(error),
            }
        }
        let mut found = BTreeSet::new();
        while let Some(path) = self.ahead.pop() {
            self.name_bytes -= cost(&path);
            let place = HostPath::from(self.root.join(&path).components().collect::<PathBuf>());
            let is_top = path.as_os_str().is_empty();
            let mut hidden = self.path_rules.hides(&path);
            if !hidden && self.path_rules.may_lie_beneath(&path) {
                match self.list(&place, &path) {
                    Ok(()) => {}
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) if !is_top => {}
                    // A command could have locked it so that a file in it is missed.
                    Err(Errno::ACCESS | Errno::NAMETOOLONG) if !is_top => hidden = true,
                    Err(errno) => return Err(cannot_list(&place, errno)),
                }
            }
            if hidden || (!is_top && self.path_rules.seals_from(&path)) {
                found.insert(Found { path: place, hidden });
            }
            if found.len() > MAX_FOUND {
                return Err(too_many(format_args!("more than {MAX_FOUND} paths are to be hidden")));
            }
        }
        Ok(found)
    }

    fn list(&mut self, place: &HostPath, path: &Path) -> rustix::io::Result<()> {
        if place.as_os_str().len() > MAX_PATH {
            return Err(Errno::NAMETOOLONG);
        }
        // The final `.` needs the right to search it.
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = openat2(CWD, place.join("."), flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        // The watch comes first, so that a name is either listed or reported.
        self.watch(&dir, path);
        for entry in Dir::new(dir)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let may_be_dir = matches!(entry.file_type(), FileType::Directory | FileType::Unknown);
            if name != "." && name != ".." && self.matters(&path.join(name), may_be_dir) {
                self.expect(path.join(name));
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
        tracing::warn!("cannot watch {}, so each action will walk it: {error}", self.root);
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

//! What a cell puts where a protected path is missing, so that there is something to mount on. It lasts as long as
//! some cell needs it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use execd_policy::HostPath;
use execd_policy::settings::{PLACEHOLDER_TIME, names};
use rustix::fs::{AtFlags, CWD, FileType, OFlags};
use serde::{Deserialize, Serialize};

use super::exclusions::Exclusion;
use super::path;
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placeholder {
    Directory,
    EmptyFile,
    /// A `commondir` that names its own directory. Git refuses an empty one.
    CommonDir,
    /// Not executable, and fails in any interpreter. An empty one would succeed.
    Script,
}

impl Placeholder {
    pub fn content(self) -> &'static [u8] {
        match self {
            Self::Directory | Self::EmptyFile => b"",
            // libgit2 takes a bare `.` for the current directory.
            Self::CommonDir => b"./\n",
            Self::Script => b") This script is missing. A cell of execd holds its place.\n",
        }
    }

    /// Whether the file at `path` is this placeholder, with nothing put in it.
    pub fn is_at(self, path: &Path) -> bool {
        let Ok(file) = path::open_at(CWD, path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY) else {
            return false;
        };
        let (file, mut content) = (File::from(file), Vec::new());
        file.metadata().is_ok_and(|it| it.is_file())
            && file.take(self.content().len() as u64 + 1).read_to_end(&mut content).is_ok()
            && content == self.content()
    }
}

/// One cell's placeholders. Use it with the owner's rights, on a thread that may block.
#[derive(Default)]
pub struct Placeholders {
    paths: BTreeMap<HostPath, Placeholder>,
    exclusions: BTreeSet<Exclusion>,
    /// Other cells, of any host, may have the same ones mounted. Each has a read lock on a directory above them.
    locks: BTreeMap<PathBuf, OwnedFd>,
}

impl Placeholders {
    pub fn add(&mut self, root: &Path, more: Vec<(HostPath, Placeholder)>, exclusions: Vec<Exclusion>) {
        self.paths.extend(more);
        self.exclusions.extend(exclusions);
        for exclusion in &self.exclusions {
            let path = &exclusion.placeholder;
            let is_ours =
                path.symlink_metadata().is_err() || self.paths.get(path).is_some_and(|it| it.is_at(path));
            // Without its rule a placeholder still protects.
            let _ = if is_ours { exclusion.add() } else { exclusion.remove() };
        }
        let dirs: BTreeMap<_, _> = self.paths.keys().map(|path| (lock_for(root, path), ())).collect();
        // Anew, since the owner may have replaced a directory.
        let lock = |dir: &Path| {
            let locked = open(dir).ok().filter(|it| sys::lock_for_reading(it.as_fd()).is_ok())?;
            Some((dir.into(), locked))
        };
        self.locks = dirs.into_keys().filter_map(lock).collect();
    }

    /// Removes those that no other cell needs, and that nobody has put anything in.
    pub fn remove(mut self, root: &Path) {
        // The owner may have moved the workspace.
        let locks = std::mem::take(&mut self.locks).into_iter();
        let moved: BTreeMap<_, _> =
            locks.filter_map(|(dir, lock)| Some((dir, path::current(&lock)?))).collect();
        let is_free = |dir: &Path| open(dir).and_then(|dir| sys::is_locked(dir.as_fd())).is_ok_and(|it| !it);
        for (path, placeholder) in self.paths.iter().rev() {
            let was = lock_for(root, path);
            let dir = moved.get(was).map_or(was, |now| now);
            if let (true, Ok(inner)) = (is_free(dir), path.strip_prefix(was)) {
                let _ = remove(&dir.join(inner), *placeholder);
            }
        }
        for exclusion in self.exclusions.iter().filter(|it| is_free(lock_for(root, &it.placeholder))) {
            let _ = exclusion.remove();
        }
    }
}

/// The same for a repository's worktrees and submodules, whichever of them is the workspace.
fn lock_for<'a>(root: &'a Path, path: &'a Path) -> &'a Path {
    path.ancestors()
        .skip(1)
        .filter(|dir| dir.as_os_str().as_encoded_bytes().ends_with(b".git"))
        .last()
        .unwrap_or(root)
}

fn open(dir: &Path) -> io::Result<OwnedFd> {
    path::open_at(CWD, dir, OFlags::RDONLY | OFlags::DIRECTORY)
}

fn remove(path: &Path, placeholder: Placeholder) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    let parent = path::open(parent)?;
    if placeholder == Placeholder::Directory {
        return Ok(rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?);
    }
    if placeholder.is_at(path) {
        rustix::fs::unlinkat(parent, name, AtFlags::empty())?;
    }
    Ok(())
}

/// The placeholders as the content of an ignore file, without which `git clean` in a cell would fail at them.
pub fn ignore_file(root: &Path) -> String {
    let placeholders = names().filter(|name| open_placeholder(&root.join(name)).is_some());
    placeholders.flat_map(|name| ["/", name, "/\n"]).collect()
}

pub fn open_placeholder(path: &Path) -> Option<OwnedFd> {
    let dir = path::open_at(rustix::fs::CWD, path, OFlags::RDONLY | OFlags::DIRECTORY).ok()?;
    let found = rustix::fs::fstat(&dir).ok()?;
    (FileType::from_raw_mode(found.st_mode).is_dir() && found.st_mtime == PLACEHOLDER_TIME).then_some(dir)
}

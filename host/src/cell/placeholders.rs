//! What a cell puts where a protected path is missing, so that there is something to mount on. It lasts as long as
//! some cell needs it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, OFlags};
use serde::{Deserialize, Serialize};

use super::path;
use crate::place::Place;
use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Placeholder {
    Directory,
    EmptyFile,
    /// A `commondir` that names its own directory. Git refuses an empty one.
    CommonDir,
}

impl Placeholder {
    pub fn content(self) -> &'static [u8] {
        // libgit2 takes a bare `.` for the current directory.
        if self == Self::CommonDir { b"./\n" } else { b"" }
    }
}

/// One cell's placeholders. Use it with the owner's rights, on a thread that may block.
#[derive(Default)]
pub(super) struct Placeholders {
    paths: BTreeMap<Place, Placeholder>,
    /// Other cells, of any host, may have the same ones mounted. Each has a read lock on a directory above them.
    locks: BTreeMap<PathBuf, OwnedFd>,
}

impl Placeholders {
    pub fn add(&mut self, root: &Path, more: Vec<(Place, Placeholder)>) {
        self.paths.extend(more);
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
    let file = File::from(path::open_at(&parent, name, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?);
    let mut content = Vec::new();
    if file.metadata()?.is_file()
        && file.take(8).read_to_end(&mut content).is_ok()
        && content == placeholder.content()
    {
        rustix::fs::unlinkat(parent, name, AtFlags::empty())?;
    }
    Ok(())
}

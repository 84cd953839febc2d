//! Walks a workspace's directories on all cores, looking for sensitive names and installed trees.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_tree::parallel::in_batches;
use execd_tree::{Root, dir};
use rustix::fs::{OFlags, SeekFrom, seek};
use rustix::io::{Errno, Result};

use crate::sensitive::is_suspect;

pub(super) const UNREADABLE: &str = "it cannot be looked through for files that your tools may run";

/// The directories that installers fill, by their own names.
const INSTALLED: [&str; 9] = [
    "node_modules",
    "site-packages",
    "dist-packages",
    "__pypackages__",
    ".venv",
    "venv",
    ".pixi",
    ".yarn",
    "vendor",
];
/// The memory for the names of directories that are still to be listed.
pub(super) const MAX_NAME_BYTES: usize = 64 << 20;
/// How many directories are listed before their results are taken.
const ROUND: usize = 2048;

#[derive(Clone, Default)]
pub(super) struct Dir {
    pub path: PathBuf,
    /// Anything in it may be sensitive.
    pub suspect: bool,
    /// It is in a tree that an installer fills.
    pub installed: bool,
    /// Of the directories in it, only those that may be sensitive are entered.
    pub only_suspects: bool,
}

impl Dir {
    /// The top of a workspace that has this absolute path.
    pub fn top(path: &Path) -> Self {
        Self { installed: path.iter().any(is_installed), ..Self::default() }
    }

    /// A directory in this one, unless it is passed over.
    pub fn child(&self, name: &OsStr) -> Option<Self> {
        // A local clone links its objects to those of its source, as an installer does. None of them is sensitive.
        let in_store =
            self.path.ends_with("objects") && name != "info" && self.path.iter().any(|it| it == ".git");
        let child = Self {
            path: self.path.join(name),
            suspect: (self.suspect && !in_store) || is_suspect(name.as_bytes()),
            installed: self.installed || in_store || is_installed(name),
            only_suspects: self.only_suspects,
        };
        (!self.only_suspects || (child.suspect && !child.installed)).then_some(child)
    }

    /// Updates `suspect` or `installed` if a name in this directory implies it, and returns whether either changed.
    pub fn learn(&mut self, name: &OsStr) -> bool {
        let fact = match name.as_bytes() {
            b"HEAD" => &mut self.suspect,
            b"pyvenv.cfg" | b"conda-meta" => &mut self.installed,
            name @ [.., b'o'] if name.ends_with(b".dist-info") => &mut self.installed,
            _ => return false,
        };
        !std::mem::replace(fact, true)
    }

    pub fn cost(&self) -> usize {
        self.path.as_os_str().len() + 64
    }
}

fn is_installed(name: &OsStr) -> bool {
    INSTALLED.iter().any(|it| name == *it)
}

/// What a walk is for.
pub(super) trait Visitor: Sync {
    /// What it finds in one directory.
    type Found: Default + Send;

    /// Called before the directory is read.
    fn enter(&self, _opened: &OwnedFd, _dir: &Dir, _found: &mut Self::Found) {}

    fn visit(&self, opened: &OwnedFd, dir: &Dir, name: &OsStr, is_dir: bool, found: &mut Self::Found);
}

/// Visits everything beneath `ahead`, and passes `take` each directory with its findings or the error that reading it
/// gave.
pub(super) fn walk<V: Visitor>(
    root: &Root,
    mut ahead: Vec<Dir>,
    visitor: &V,
    mut take: impl FnMut(Dir, Result<V::Found>),
) {
    let mut bytes: usize = ahead.iter().map(Dir::cost).sum();
    while !ahead.is_empty() {
        let round = ahead.drain(ahead.len().saturating_sub(ROUND)..);
        let mut round: Vec<_> = round.map(|dir| (dir, Err(Errno::NOENT))).collect();
        let Ok(()) = in_batches::<_, Infallible>(&mut round, |batch| {
            batch.iter_mut().for_each(|(dir, listed)| *listed = list(root, dir, visitor));
            Ok(())
        });
        for (dir, listed) in round {
            bytes -= dir.cost();
            match listed {
                // It vanished meanwhile, or it is hidden and no command can enter it.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
                Err(_) if root.path_rules.hides(&dir.path) => {}
                Err(errno) => take(dir, Err(errno)),
                Ok(_) if bytes > MAX_NAME_BYTES => take(dir, Err(Errno::TOOBIG)),
                Ok((found, children)) => {
                    bytes += children.iter().map(Dir::cost).sum::<usize>();
                    ahead.extend(children);
                    take(dir, Ok(found));
                }
            }
        }
    }
}

fn list<V: Visitor>(root: &Root, dir: &mut Dir, visitor: &V) -> Result<(V::Found, Vec<Dir>)> {
    let opened = root.open_resolved(&dir.path, OFlags::RDONLY | OFlags::DIRECTORY)?;
    loop {
        let (mut found, mut children, mut bytes) = (V::Found::default(), Vec::new(), 0);
        visitor.enter(&opened, dir, &mut found);
        let listed = dir::for_each(&opened, |name, kind| {
            if dir.learn(name) {
                return Err(Errno::RESTART);
            }
            let is_dir = dir::is_dir(&opened, name, kind);
            visitor.visit(&opened, dir, name, is_dir, &mut found);
            if let Some(child) = is_dir.then(|| dir.child(name)).flatten() {
                bytes += child.cost();
                children.push(child);
            }
            if bytes > MAX_NAME_BYTES { Err(Errno::TOOBIG) } else { Ok(()) }
        });
        if listed != Err(Errno::RESTART) {
            return listed.map(|()| (found, children));
        }
        // The earlier names were classified without what this one revealed about the directory.
        seek(&opened, SeekFrom::Start(0))?;
    }
}

//! Fits a transaction's operations to the tree: which other entries must be created or removed, and under which
//! temporary names.
//!
//! Planning changes nothing. Every temporary name is in a directory that the commit leaves in place, so recovery can
//! find it whichever steps have run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use execd_proto::{Code, Error, FileKind, Result};
use rustix::io::Errno;

use super::dirs::Dirs;
use super::inherit::Predecessor;
use super::journal::Names;
use super::stamp::{stamp, stamp_all};
use super::{Delete, New, Node, Removal, Shape, Transaction};
use crate::errors::{WithErrno, os_error, path_error};
use crate::lease;
use crate::path::{show, split, staged_name, to_bytes};
use crate::root::{Entry, Meta, READ};

pub(super) struct Plan {
    pub nodes: BTreeMap<PathBuf, Node>,
    /// Where each path's new entry is built.
    pub staged: HashMap<PathBuf, PathBuf>,
    /// The temporary name of each old entry that is deleted or moved.
    pub aside: HashMap<PathBuf, PathBuf>,
    /// The temporary name of each old entry that is replaced, for a file system without RENAME_EXCHANGE.
    pub backup: HashMap<PathBuf, PathBuf>,
    /// For each directory that changes: its work directory, and the first path that needs it, for error messages.
    pub workdirs: BTreeMap<PathBuf, (PathBuf, PathBuf)>,
    pub names: Names,
    pub despite_writers: bool,
    pub umask: Option<u32>,
    pub copied: Arc<AtomicU64>,
}

impl Node {
    fn is_dir(&self) -> bool {
        self.found.is_some_and(|meta| meta.is_dir())
    }

    /// Whether a directory is removed from here by rmdir, rather than moved away.
    pub fn is_emptied(&self) -> bool {
        self.is_dir() && matches!(self.removal, Some(Removal::Deleted(Delete::Entry | Delete::AndPrune)))
    }
}

impl Plan {
    pub fn new(transaction: Transaction, dirs: &mut Dirs) -> Result<Self> {
        let mut nodes = transaction.nodes;
        let pruned = pruned(&nodes);
        make_room(&mut nodes)?;
        add_parents(&mut nodes, dirs)?;
        check_emptied(&nodes, dirs)?;
        stamp_displaced(&mut nodes, transaction.despite_writers, dirs)?;
        let (staged, aside, backup, workdirs) = Default::default();
        let names =
            Names { pruned, finishes: transaction.finishes.into_values().collect(), ..Names::default() };
        let Transaction { despite_writers, umask, copied, .. } = transaction;
        let mut plan = Self { nodes, staged, aside, backup, workdirs, names, despite_writers, umask, copied };
        plan.choose_names(true);
        Ok(plan)
    }

    /// The entry that a put at `path` replaces, unless an earlier step removes it.
    pub fn replaced(&self, path: &Path) -> Option<Meta> {
        self.nodes.get(path)?.found.filter(|_| first_removed(&self.nodes, path).is_none())
    }

    /// The regular file whose attributes a new one at `path` inherits.
    pub fn predecessor<'a>(&'a self, path: &'a Path, like: Option<&'a Entry>) -> Option<Predecessor<'a>> {
        let old = match like {
            Some(like) => {
                Predecessor { path: &like.path, meta: like.found?, aside: Some(self.aside.get(&like.path)?) }
            }
            None => Predecessor { path, meta: self.replaced(path)?, aside: None },
        };
        (old.meta.kind == FileKind::File).then_some(old)
    }

    pub fn choose_names(&mut self, in_workdirs: bool) {
        let direct = self.direct_move();
        let (mut workdirs, mut count) = (BTreeMap::new(), 0);
        for (path, node) in &self.nodes {
            let home = split(self.first_to_change(path)).0;
            let mut name = || {
                if !in_workdirs {
                    return home.join(staged_name());
                }
                count += 1;
                let new = || (home.join(staged_name()), path.clone());
                workdirs.entry(home.into()).or_insert_with(new).0.join(count.to_string())
            };
            if node.removal.is_some() && !node.is_emptied() && !direct {
                self.aside.insert(path.clone(), name());
            }
            if node.put.as_ref().is_some_and(|new| !matches!(new, New::Moved(_))) {
                self.staged.insert(path.clone(), name());
            }
            if node.put.is_some() && self.replaced(path).is_some() {
                self.backup.insert(path.clone(), name());
            }
        }
        // In the order of their paths, so that each directory is opened once.
        let listed = |names: &HashMap<PathBuf, PathBuf>| {
            self.nodes.keys().filter_map(|path| names.get(path)).map(|name| to_bytes(name)).collect()
        };
        [self.names.aside, self.names.staged, self.names.backups] =
            [&self.aside, &self.staged, &self.backup].map(listed);
        self.names.workdirs = workdirs.values().map(|(dir, _)| to_bytes(dir)).collect();
        self.workdirs = workdirs;
    }

    /// Whether the only removal is one move to a free path. That is a single rename, with no moment at which the entry
    /// has neither name.
    fn direct_move(&self) -> bool {
        let mut leaving = self.nodes.iter().filter(|(_, node)| node.removal.is_some() && !node.is_emptied());
        let (Some((from, node)), None) = (leaving.next(), leaving.next()) else { return false };
        let nested = |other: &PathBuf| other != from && (other.starts_with(from) || from.starts_with(other));
        let replaces = |(path, node): (&PathBuf, &Node)| {
            matches!(node.put, Some(New::Moved(_))) && self.replaced(path).is_some()
        };
        node.removal == Some(Removal::Moved)
            && node.put.is_none()
            && !self.nodes.keys().any(nested)
            && !self.nodes.iter().any(replaces)
    }

    /// The outermost of `path` and its parents that is made or removed.
    fn first_to_change<'a>(&self, path: &'a Path) -> &'a Path {
        let changes =
            |it: &&Path| self.nodes.get(*it).is_some_and(|it| it.removal.is_some() || it.put.is_some());
        path.ancestors().filter(changes).last().unwrap_or(path)
    }
}

/// The outermost of `path` and its parents that is deleted or moved.
fn first_removed<'a>(nodes: &BTreeMap<PathBuf, Node>, path: &'a Path) -> Option<&'a Path> {
    path.ancestors().filter(|it| nodes.get(*it).is_some_and(|node| node.removal.is_some())).last()
}

fn parents(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().skip(1).filter(|it| !it.as_os_str().is_empty())
}

/// The directories to remove afterwards if they are empty, innermost first. Outside the root, none is.
fn pruned(nodes: &BTreeMap<PathBuf, Node>) -> Vec<Vec<u8>> {
    let deleted = nodes.iter().filter(|(_, node)| node.removal == Some(Removal::Deleted(Delete::AndPrune)));
    let all: BTreeSet<_> =
        deleted.filter(|(path, _)| path.is_relative()).flat_map(|(path, _)| parents(path)).collect();
    all.into_iter().rev().filter(|it| !nodes.contains_key(*it)).map(to_bytes).collect()
}

/// Adds a deletion wherever rename(2) cannot replace the old entry, and drops the creation of directories that exist.
fn make_room(nodes: &mut BTreeMap<PathBuf, Node>) -> Result<()> {
    let paths: Vec<_> = nodes.keys().cloned().collect();
    for path in &paths {
        let vacated = first_removed(nodes, path).is_some();
        let Some(node) = nodes.get_mut(path) else { continue };
        if node.found.is_none() && (node.removal.is_some() || node.put.is_none()) {
            return Err(os_error("change", path, Errno::NOENT));
        }
        if let Some(New::Moved(from)) = &node.put
            && from.found.is_some_and(|meta| meta.is_dir())
            && path.starts_with(&from.path)
        {
            let message = format_args!("cannot move {} into itself", show(&from.path));
            return Err(Error::invalid(message, "Choose a new path outside it."));
        }
        let (Some(found), Some(new), None) = (node.found, &node.put, node.removal) else { continue };
        match new {
            New::Directory if found.is_dir() && !vacated => node.put = None,
            // rename(2) does nothing when both names are links to one file.
            New::Moved(from) if from.found.is_some_and(|it| it.inode == found.inode) => {
                node.removal = Some(Removal::Deleted(Delete::Entry));
            }
            _ if vacated => {}
            _ if found.is_dir() || new.is_dir() => node.removal = Some(Removal::Deleted(Delete::Entry)),
            _ => {}
        }
    }
    Ok(())
}

impl New {
    fn is_dir(&self) -> bool {
        match self {
            Self::Moved(from) => from.found.is_some_and(|meta| meta.is_dir()),
            Self::Copy(pieces) => pieces.first().is_some_and(|top| matches!(top.shape, Shape::Directory)),
            other => matches!(other, Self::Directory),
        }
    }
}

/// Creates the missing parents of new entries, and removes the directories between an emptied one and its removed
/// descendants.
fn add_parents(nodes: &mut BTreeMap<PathBuf, Node>, dirs: &mut Dirs) -> Result<()> {
    let (mut emptied, mut needed) = (BTreeSet::new(), BTreeSet::new());
    for (path, node) in &*nodes {
        if node.put.is_some() {
            needed.extend(parents(path).map(PathBuf::from));
        }
        if node.removal.is_some()
            && let Some(top) = parents(path).filter(|it| nodes.get(*it).is_some_and(Node::is_emptied)).last()
        {
            emptied.extend(parents(path).take_while(|it| *it != top).map(PathBuf::from));
        }
    }
    for path in emptied {
        let found = dirs.look(&path)?;
        let node = nodes.entry(path).or_insert(Node { found, ..Node::default() });
        node.removal.get_or_insert(Removal::Deleted(Delete::Entry));
    }
    for path in needed {
        match nodes.get(&path).and_then(|node| node.put.as_ref()) {
            Some(New::Directory) => continue,
            Some(_) => return Err(in_the_way(&path)),
            None => {}
        }
        match if first_removed(nodes, &path).is_some() { None } else { dirs.look(&path)? } {
            Some(meta) if meta.is_dir() => {}
            Some(_) => return Err(in_the_way(&path)),
            None => nodes.entry(path).or_default().put = Some(New::Directory),
        }
    }
    Ok(())
}

fn in_the_way(path: &Path) -> Error {
    let message = format_args!("{} is not a directory, so nothing can be put in it", show(path));
    path_error(Code::WrongType, path, message, "Choose another path, or remove it first.")
        .with_errno(Errno::NOTDIR)
}

fn check_emptied(nodes: &BTreeMap<PathBuf, Node>, dirs: &mut Dirs) -> Result<()> {
    for (path, node) in nodes.iter().filter(|(_, node)| node.is_emptied()) {
        let failed = |errno| os_error(if node.put.is_some() { "replace" } else { "remove" }, path, errno);
        // If it cannot be listed, rmdir will tell.
        for name in dirs.names(path).into_iter().flatten() {
            if nodes.get(&path.join(name.map_err(failed)?)).is_none_or(|inner| inner.removal.is_none()) {
                return Err(failed(Errno::NOTEMPTY));
            }
        }
    }
    Ok(())
}

fn stamp_displaced(
    nodes: &mut BTreeMap<PathBuf, Node>,
    despite_writers: bool,
    dirs: &mut Dirs,
) -> Result<()> {
    for (path, node) in nodes {
        let Some(old) = node.found else { continue };
        node.expected = match (node.removal, old.kind) {
            // A write to an entry that is only moved goes with it.
            (Some(Removal::Moved), _) => None,
            (Some(Removal::Deleted(Delete::Tree)), _) => {
                Some(stamp_all(path, dirs).map_err(|errno| os_error("remove", path, errno))?)
            }
            (_, FileKind::File) if despite_writers && lease::is_being_written(dirs.open(path, READ)) => None,
            _ => Some(stamp(old)),
        };
    }
    Ok(())
}

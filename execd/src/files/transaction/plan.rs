//! Fitting operations to the tree: what else must be made or removed, and under which names to work.
//!
//! Planning changes nothing. Every working name is in a directory that the commit leaves in place, so that it
//! can be found again whichever steps have run.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use execd_proto::{Code, Error, FileKind, Result};
use rustix::io::Errno;

use super::dirs::Dirs;
use super::inherit::Old;
use super::journal::Names;
use super::seen::{stamp, stamp_all};
use super::{Delete, Leaves, New, Node, Shape, Transaction};
use crate::files::errors::os_error;
use crate::files::lease;
use crate::files::path::{encode, show, split, staged_name, to_bytes};
use crate::files::root::{Entry, Meta};

pub(super) struct Plan {
    pub nodes: BTreeMap<PathBuf, Node>,
    /// Where each path's new entry is built.
    pub staged: HashMap<PathBuf, PathBuf>,
    /// Where each path's old entry waits, when it leaves.
    pub aside: HashMap<PathBuf, PathBuf>,
    /// Where each path's old entry waits, when it is replaced and cannot be exchanged.
    pub backup: HashMap<PathBuf, PathBuf>,
    /// For each directory that has working names, the one in it that holds them, and the first path that needs it.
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
        self.is_dir() && matches!(self.leaves, Some(Leaves::Deleted(Delete::Entry | Delete::AndPrune)))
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

    /// What a put at `path` renames over, if that is still there by then.
    pub fn replaced(&self, path: &Path) -> Option<Meta> {
        self.nodes.get(path)?.found.filter(|_| first_to_leave(&self.nodes, path).is_none())
    }

    /// The regular file that a new one at `path` takes after.
    pub fn predecessor<'a>(&'a self, path: &'a Path, like: Option<&'a Entry>) -> Option<Old<'a>> {
        let old = match like {
            Some(like) => {
                Old { path: &like.path, meta: like.found?, aside: Some(self.aside.get(&like.path)?) }
            }
            None => Old { path, meta: self.replaced(path)?, aside: None },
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
            if node.leaves.is_some() && !node.is_emptied() && !direct {
                self.aside.insert(path.clone(), name());
            }
            if node.put.as_ref().is_some_and(|new| !matches!(new, New::Moved { .. })) {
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

    /// Whether all that leaves is one entry, which can go straight to an empty place and so is never missing.
    fn direct_move(&self) -> bool {
        let mut leaving = self.nodes.iter().filter(|(_, node)| node.leaves.is_some() && !node.is_emptied());
        let (Some((from, node)), None) = (leaving.next(), leaving.next()) else { return false };
        let nested = |other: &PathBuf| other != from && (other.starts_with(from) || from.starts_with(other));
        let replaces = |(path, node): (&PathBuf, &Node)| {
            matches!(node.put, Some(New::Moved { .. })) && self.replaced(path).is_some()
        };
        node.leaves == Some(Leaves::Moved)
            && node.put.is_none()
            && !self.nodes.keys().any(nested)
            && !self.nodes.iter().any(replaces)
    }

    /// The outermost of `path` and its parents that is made or removed.
    fn first_to_change<'a>(&self, path: &'a Path) -> &'a Path {
        let changes =
            |it: &&Path| self.nodes.get(*it).is_some_and(|it| it.leaves.is_some() || it.put.is_some());
        path.ancestors().filter(changes).last().unwrap_or(path)
    }
}

/// The outermost of `path` and its parents that leaves.
fn first_to_leave<'a>(nodes: &BTreeMap<PathBuf, Node>, path: &'a Path) -> Option<&'a Path> {
    path.ancestors().filter(|it| nodes.get(*it).is_some_and(|node| node.leaves.is_some())).last()
}

fn parents(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().skip(1).filter(|it| !it.as_os_str().is_empty())
}

/// The directories to remove afterwards if they are empty, innermost first.
fn pruned(nodes: &BTreeMap<PathBuf, Node>) -> Vec<Vec<u8>> {
    let deleted = nodes.iter().filter(|(_, node)| node.leaves == Some(Leaves::Deleted(Delete::AndPrune)));
    let all: BTreeSet<_> = deleted.flat_map(|(path, _)| parents(path)).collect();
    all.into_iter().rev().filter(|it| !nodes.contains_key(*it)).map(to_bytes).collect()
}

/// Deletes what a rename cannot replace, and drops what is done already.
fn make_room(nodes: &mut BTreeMap<PathBuf, Node>) -> Result<()> {
    let paths: Vec<_> = nodes.keys().cloned().collect();
    for path in &paths {
        let vacated = first_to_leave(nodes, path).is_some();
        let Some(node) = nodes.get_mut(path) else { continue };
        if node.found.is_none() && (node.leaves.is_some() || node.put.is_none()) {
            return Err(os_error("change", path, Errno::NOENT));
        }
        if let Some(New::Moved { from }) = &node.put
            && from.found.is_some_and(|meta| meta.is_dir())
            && path.starts_with(&from.path)
        {
            let message = format_args!("cannot move {} into itself", show(&from.path));
            return Err(Error::invalid(message, "Choose a new path outside it."));
        }
        let (Some(found), Some(new), None) = (node.found, &node.put, node.leaves) else { continue };
        match new {
            New::Directory if found.is_dir() && !vacated => node.put = None,
            // rename(2) does nothing when both names are links to one file.
            New::Moved { from } if from.found.is_some_and(|it| it.inode == found.inode) => {
                node.leaves = Some(Leaves::Deleted(Delete::Entry));
            }
            _ if vacated => {}
            _ if found.is_dir() || new.is_dir() => node.leaves = Some(Leaves::Deleted(Delete::Entry)),
            _ => {}
        }
    }
    Ok(())
}

impl New {
    fn is_dir(&self) -> bool {
        match self {
            Self::Moved { from } => from.found.is_some_and(|meta| meta.is_dir()),
            Self::Copy(pieces) => pieces.first().is_some_and(|top| matches!(top.shape, Shape::Directory)),
            other => matches!(other, Self::Directory),
        }
    }
}

/// Makes the missing parents of what is put, and removes those between an emptied directory and what leaves it.
fn add_parents(nodes: &mut BTreeMap<PathBuf, Node>, dirs: &mut Dirs) -> Result<()> {
    let (mut emptied, mut needed) = (BTreeSet::new(), BTreeSet::new());
    for (path, node) in &*nodes {
        if node.put.is_some() {
            needed.extend(parents(path).map(PathBuf::from));
        }
        if node.leaves.is_some()
            && let Some(top) = parents(path).filter(|it| nodes.get(*it).is_some_and(Node::is_emptied)).last()
        {
            emptied.extend(parents(path).take_while(|it| *it != top).map(PathBuf::from));
        }
    }
    for path in emptied {
        let found = dirs.look(&path)?;
        let node = nodes.entry(path).or_insert(Node { found, ..Node::default() });
        node.leaves.get_or_insert(Leaves::Deleted(Delete::Entry));
    }
    for path in needed {
        match nodes.get(&path).and_then(|node| node.put.as_ref()) {
            Some(New::Directory) => continue,
            Some(_) => return Err(in_the_way(&path)),
            None => {}
        }
        match if first_to_leave(nodes, &path).is_some() { None } else { dirs.look(&path)? } {
            Some(meta) if meta.is_dir() => {}
            Some(_) => return Err(in_the_way(&path)),
            None => nodes.entry(path).or_default().put = Some(New::Directory),
        }
    }
    Ok(())
}

fn in_the_way(path: &Path) -> Error {
    let message = format_args!("{} is not a directory, so nothing can be put in it", show(path));
    Error::new(Code::WrongType, message, "Choose another path, or remove it first.")
        .with_detail("path", encode(path))
}

fn check_emptied(nodes: &BTreeMap<PathBuf, Node>, dirs: &mut Dirs) -> Result<()> {
    for (path, node) in nodes.iter().filter(|(_, node)| node.is_emptied()) {
        let failed = |errno| os_error(if node.put.is_some() { "replace" } else { "remove" }, path, errno);
        // If it cannot be listed, rmdir will tell.
        for name in dirs.names(path).into_iter().flatten() {
            if nodes.get(&path.join(name.map_err(failed)?)).is_none_or(|inner| inner.leaves.is_none()) {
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
        node.seen = match (node.leaves, old.kind) {
            // A write to an entry that is only moved goes with it.
            (Some(Leaves::Moved), _) => None,
            (Some(Leaves::Deleted(Delete::Tree)), _) => {
                Some(stamp_all(path, dirs).map_err(|errno| os_error("remove", path, errno))?)
            }
            (_, FileKind::File)
                if despite_writers && lease::is_being_written(dirs.open(path, lease::FLAGS)) =>
            {
                None
            }
            _ => Some(stamp(old)),
        };
    }
    Ok(())
}

//! Laying layers over one another in memory, and making the result from hard links to their files.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use execd_proto::text::quote;
use execd_proto::{Code, Error, Result};
use rustix::fs::{AtFlags, Mode, fchmod, futimens, linkat, symlinkat, utimensat};

use crate::error::{flawed, too_deep, too_large};
use crate::layer::{Entry, Kind, make_dir, names, times};
use crate::limits::{MAX_DEPTH, MAX_ENTRIES};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// The kernel's limit on symlinks in one path.
const MAX_LINKS: usize = 40;
const ROOT: usize = 0;
/// The directories that a cell needs, with the mode of each that is made here.
const NEEDED: [(&str, u32); 9] = [
    ("etc", 0o755),
    ("var", 0o755),
    ("var/tmp", SHARED),
    ("tmp", SHARED),
    ("root", 0o700),
    ("proc", 0o755),
    ("sys", 0o755),
    ("dev", 0o755),
    (".execd", 0o755),
];
const SHARED: u32 = 0o1777;

#[derive(Clone)]
enum Node {
    /// Its place among the tree's directories.
    Directory(usize),
    File {
        layer: usize,
        number: usize,
        size: u64,
    },
    Symlink(Rc<Entry>),
}

struct Directory {
    parent: usize,
    depth: usize,
    mode: Mode,
    mtime: (i64, u32),
    children: BTreeMap<Box<[u8]>, Node>,
}

/// All directories that any layer had. The first is the root.
pub struct Tree(Vec<Directory>);

impl Directory {
    fn new(parent: usize, depth: usize) -> Self {
        Self { parent, depth, mode: Mode::from_raw_mode(0o755), mtime: (0, 0), children: BTreeMap::new() }
    }
}

/// A path's directories, and its last name.
fn split(path: &[u8]) -> Option<(impl DoubleEndedIterator<Item = &[u8]>, &[u8])> {
    let mut names = names(path);
    names.next_back().map(|last| (names, last))
}

impl Tree {
    pub fn new() -> Self {
        Self(vec![Directory::new(ROOT, 0)])
    }

    /// Lays a layer on top. Its whiteouts come first, since they hide only what lies beneath it.
    pub fn apply(&mut self, layer: usize, entries: Vec<Entry>, has_whiteouts: bool) -> Result<()> {
        let is_whiteout =
            |it: &Entry| has_whiteouts && names(&it.path).any(|name| name.starts_with(WHITEOUT));
        entries.iter().filter(|it| is_whiteout(it)).for_each(|it| _ = self.hide(&it.path));
        let mut rest = entries.into_iter().enumerate().filter(|(_, it)| !is_whiteout(it));
        rest.try_for_each(|(number, entry)| self.add(layer, number, entry))
    }

    /// It follows no symlink: this layer may be putting a directory in that one's place.
    fn hide(&mut self, whiteout: &[u8]) -> Option<()> {
        let (mut above, name) = split(whiteout)?;
        let dir = above.try_fold(ROOT, |dir, name| match self.0[dir].children.get(name)? {
            Node::Directory(below) => Some(*below),
            _ => None,
        })?;
        match name {
            OPAQUE => self.0[dir].children.clear(),
            name => drop(self.0[dir].children.remove(name.strip_prefix(WHITEOUT)?)),
        }
        Some(())
    }

    fn add(&mut self, layer: usize, number: usize, entry: Entry) -> Result<()> {
        let (dir, name) = match split(&entry.path) {
            Some((above, name)) => (self.reach(ROOT, above, &mut 0, &entry)?, Some(Box::from(name))),
            None => (ROOT, None),
        };
        let (name, node) = match (name, entry.kind()) {
            (name, Kind::Directory) => {
                let dir = name.map_or(Ok(ROOT), |name| self.directory(dir, &name))?;
                (self.0[dir].mode, self.0[dir].mtime) = (entry.safe_mode(), (entry.seconds, entry.nanos));
                return Ok(());
            }
            (None, _) => return Err(flawed("a layer's root is not a directory")),
            (Some(name), Kind::Special) => {
                self.0[dir].children.remove(&name);
                return Ok(());
            }
            (Some(name), Kind::File) => (name, Node::File { layer, number, size: entry.size }),
            (Some(name), Kind::HardLink) => (name, self.linked(&entry)?),
            (Some(name), Kind::Symlink) => (name, Node::Symlink(Entry { path: Vec::new(), ..entry }.into())),
        };
        self.0[dir].children.insert(name, node);
        Ok(())
    }

    /// What a hard link names.
    fn linked(&mut self, entry: &Entry) -> Result<Node> {
        let no_file = || {
            flawed(format_args!(
                "{} is a hard link to {}, which is no file of the image",
                quote(&entry.path),
                quote(&entry.target)
            ))
        };
        let (above, name) = split(&entry.target).ok_or_else(no_file)?;
        let dir = self.reach(ROOT, above, &mut 0, entry)?;
        self.0[dir]
            .children
            .get(name)
            .filter(|it| !matches!(it, Node::Directory(_)))
            .cloned()
            .ok_or_else(no_file)
    }

    /// The directory that `path` leads to from `dir`, as it would in a cell. What is missing is made.
    fn reach<'a>(
        &mut self,
        mut dir: usize,
        path: impl Iterator<Item = &'a [u8]>,
        links: &mut usize,
        entry: &Entry,
    ) -> Result<usize> {
        for name in path {
            dir = match self.0[dir].children.get(name) {
                _ if name == b".." => self.0[dir].parent,
                Some(Node::Directory(below)) => *below,
                Some(Node::Symlink(link)) if *links < MAX_LINKS => {
                    *links += 1;
                    let link = link.clone();
                    let from = if link.target.starts_with(b"/") { ROOT } else { dir };
                    self.reach(from, names(&link.target), links, entry)?
                }
                Some(Node::Symlink(_)) => {
                    return Err(flawed(format_args!("{} lies in a loop of symlinks", quote(&entry.path))));
                }
                Some(Node::File { .. }) | None => self.directory(dir, name)?,
            };
        }
        Ok(dir)
    }

    /// The directory of this name in `dir`. Anything else there gives way to a new one.
    fn directory(&mut self, dir: usize, name: &[u8]) -> Result<usize> {
        if let Some(Node::Directory(found)) = self.0[dir].children.get(name) {
            return Ok(*found);
        }
        let (new, depth) = (self.0.len(), self.0[dir].depth + 1);
        if depth > MAX_DEPTH {
            return Err(too_deep());
        } else if new as u64 > MAX_ENTRIES {
            return Err(too_large(format_args!("its layers hold more than {MAX_ENTRIES} entries")));
        }
        self.0.push(Directory::new(dir, depth));
        self.0[dir].children.insert(name.into(), Node::Directory(new));
        Ok(new)
    }

    /// Adds what a cell needs. A symlink gives way, since a mount on it would land elsewhere.
    pub fn complete(&mut self) -> Result<()> {
        self.0[ROOT].children.remove(&b".execd"[..]);
        for name in ["etc", "var"] {
            if let Some(Node::Symlink(_)) = self.0[ROOT].children.get(name.as_bytes()) {
                let next = "Use an image that has a directory there.";
                return Err(Error::new(Code::Unsupported, format_args!("its /{name} is a symlink"), next));
            }
        }
        for (path, mode) in NEEDED {
            let first_new = self.0.len();
            let dir = names(path.as_bytes()).try_fold(ROOT, |dir, name| self.directory(dir, name))?;
            if dir >= first_new || mode == SHARED {
                self.0[dir].mode = Mode::from_raw_mode(mode);
            }
        }
        Ok(())
    }

    /// The size of its files.
    pub fn bytes(&self) -> u64 {
        let (mut dirs, mut seen, mut bytes) = (vec![ROOT], HashSet::new(), 0);
        while let Some(dir) = dirs.pop() {
            for node in self.0[dir].children.values() {
                match *node {
                    Node::Directory(below) => dirs.push(below),
                    Node::File { layer, number, size } if seen.insert((layer, number)) => bytes += size,
                    _ => {}
                }
            }
        }
        bytes
    }

    /// Makes it in an empty directory.
    pub fn make(&self, top: &OwnedFd, layers: &[OwnedFd]) -> io::Result<()> {
        self.fill(ROOT, top, layers)
    }

    fn fill(&self, dir: usize, made: &OwnedFd, layers: &[OwnedFd]) -> io::Result<()> {
        let Directory { mode, mtime, children, .. } = &self.0[dir];
        for (name, node) in children {
            match node {
                Node::Directory(below) => self.fill(*below, &make_dir(made, name)?, layers)?,
                Node::File { layer, number, .. } => {
                    linkat(&layers[*layer], number.to_string(), made, &**name, AtFlags::empty())?;
                }
                Node::Symlink(link) => {
                    symlinkat(&link.target[..], made, &**name)?;
                    utimensat(made, &**name, &times(link.seconds, link.nanos), AtFlags::SYMLINK_NOFOLLOW)?;
                }
            }
        }
        fchmod(made, *mode)?;
        Ok(futimens(made, &times(mtime.0, mtime.1))?)
    }
}

//! A small tree of files as a value, and making a directory match one.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Gid, Mode, OFlags, Uid};
use serde::{Deserialize, Serialize};

use crate::path;
use crate::user::User;

pub type Entries = Vec<(OsString, Node)>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Node {
    /// Nothing of its own: what lies beneath shows.
    Real,
    /// Hides what lies beneath, in an overlay's layer.
    Whiteout,
    File(Vec<u8>),
    Program(Vec<u8>),
    Link(OsString),
    Dir(Entries),
}

/// Every node beneath `top`, with its path, parents first.
pub fn walk<'a>(top: &Path, entries: &'a Entries) -> Vec<(PathBuf, &'a Node)> {
    let mut found = Vec::new();
    for (name, node) in entries {
        found.push((top.join(name), node));
        if let Node::Dir(entries) = node {
            found.extend(walk(&top.join(name), entries));
        }
    }
    found
}

/// Makes `dir` hold `entries` and no more, and says whether that changed it. A reader finds each file whole, old or
/// new. No symlink is followed.
pub fn sync(dir: &OwnedFd, entries: &Entries, owner: &User) -> io::Result<bool> {
    let mut changed = false;
    for (name, node) in entries.iter().filter(|(_, node)| *node != Node::Real) {
        if !matches(dir, name, node)? {
            replace(dir, name, node, owner)?;
            changed = true;
        }
        if let Node::Dir(entries) = node {
            changed |= sync(&open_dir(dir, name)?, entries, owner)?;
        }
    }
    let wanted: std::collections::HashSet<_> =
        entries.iter().filter(|(_, node)| *node != Node::Real).map(|(name, _)| &**name).collect();
    for entry in Dir::new(open_dir(dir, ".".as_ref())?)?.collect::<Result<Vec<_>, _>>()? {
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." && !wanted.contains(name) {
            remove(dir, name, owner)?;
            changed = true;
        }
    }
    Ok(changed)
}

/// The same for the directory `name` in `parent`, which is made if it is missing.
pub fn sync_in(parent: &OwnedFd, name: &OsStr, entries: &Entries, owner: &User) -> io::Result<()> {
    match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
        Ok(()) | Err(rustix::io::Errno::EXIST) => sync(&open_dir(parent, name)?, entries, owner).map(drop),
        Err(error) => Err(error.into()),
    }
}

fn open_dir(dir: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    path::open_at(dir, name, OFlags::RDONLY | OFlags::DIRECTORY)
}

fn kind(dir: &OwnedFd, name: &OsStr) -> Option<(FileType, bool)> {
    let mode = rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).ok()?.st_mode;
    Some((FileType::from_raw_mode(mode), mode & 0o100 != 0))
}

fn matches(dir: &OwnedFd, name: &OsStr, node: &Node) -> io::Result<bool> {
    Ok(match (node, kind(dir, name)) {
        (Node::Whiteout, Some((FileType::CharacterDevice, _))) => true,
        (Node::Dir(_), Some((FileType::Directory, _))) => true,
        (Node::Link(target), Some((FileType::Symlink, _))) => {
            rustix::fs::readlinkat(dir, name, [])?.as_bytes() == target.as_bytes()
        }
        (Node::File(wanted), Some((FileType::RegularFile, false)))
        | (Node::Program(wanted), Some((FileType::RegularFile, true))) => path::holds(dir, name, wanted),
        _ => false,
    })
}

fn replace(dir: &OwnedFd, name: &OsStr, node: &Node, owner: &User) -> io::Result<()> {
    let is_file = matches!(node, Node::File(_) | Node::Program(_));
    let old = kind(dir, name);
    let draft = OsString::from(execd_proto::fresh_id());
    let made = if is_file && old.is_some_and(|(kind, _)| !kind.is_dir()) { &draft } else { name };
    if old.is_some() && made == name {
        remove(dir, name, owner)?;
    }
    let write = |content: &[u8], mode| {
        let how = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        File::from(rustix::fs::openat(dir, made, how, Mode::from_raw_mode(mode))?).write_all(content)
    };
    match node {
        Node::Real => return Ok(()),
        Node::Whiteout => {
            return Ok(rustix::fs::mknodat(dir, made, FileType::CharacterDevice, Mode::empty(), 0)?);
        }
        Node::File(content) => write(content, 0o644)?,
        Node::Program(content) => write(content, 0o755)?,
        Node::Link(target) => rustix::fs::symlinkat(target, dir, made)?,
        Node::Dir(_) => rustix::fs::mkdirat(dir, made, Mode::from_raw_mode(0o755))?,
    }
    if crate::user::privileged() && !owner.is_root() {
        let (uid, gid) = (Uid::from_raw(owner.uid), Gid::from_raw(owner.gid));
        rustix::fs::chownat(dir, made, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    if made != name {
        rustix::fs::renameat(dir, made, dir, name)?;
    }
    Ok(())
}

fn remove(dir: &OwnedFd, name: &OsStr, owner: &User) -> io::Result<()> {
    if kind(dir, name).is_some_and(|(kind, _)| kind.is_dir()) {
        sync(&open_dir(dir, name)?, &Vec::new(), owner)?;
        return Ok(rustix::fs::unlinkat(dir, name, AtFlags::REMOVEDIR)?);
    }
    Ok(rustix::fs::unlinkat(dir, name, AtFlags::empty())?)
}

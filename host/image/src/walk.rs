//! Reading a directory as a layer's entries.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::fs::File;
use std::os::fd::OwnedFd;

use execd_proto::Result;
use execd_proto::text::quote;
use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat, fstat, openat2, readlinkat, statat,
};
use rustix::io::Errno;

use crate::error::{Step, too_deep};
use crate::layer::{Entry, Kind};
use crate::limits::{MAX_DEPTH, MAX_ENTRIES};

/// Gives `visit` each entry in a fixed order, a directory before what it holds, and a regular file opened. It follows
/// no symlink. What is mounted beneath `top` is left out, and a directory that it covers is empty.
pub fn walk(top: &OwnedFd, visit: &mut dyn FnMut(&Entry, Option<File>) -> Result<()>) -> Result<()> {
    let found = fstat(top).step("read the directory")?;
    visit(&entry(Vec::new(), Kind::Directory, &found), None)?;
    Walk { visit, linked: HashMap::new() }.directory(top, b"", 1)
}

struct Walk<'a> {
    visit: &'a mut dyn FnMut(&Entry, Option<File>) -> Result<()>,
    /// The first path of each file that has several.
    linked: HashMap<(u64, u64), Vec<u8>>,
}

#[allow(clippy::unnecessary_cast, reason = "the types differ by architecture")]
fn entry(path: Vec<u8>, kind: Kind, found: &Stat) -> Entry {
    let size = if kind == Kind::File { found.st_size as u64 } else { 0 };
    let (seconds, nanos) = (found.st_mtime as i64, found.st_mtime_nsec as u32);
    Entry { path, kind: kind.into(), mode: found.st_mode & 0o7777, seconds, nanos, size, target: Vec::new() }
}

impl Walk<'_> {
    fn directory(&mut self, dir: &OwnedFd, path: &[u8], depth: usize) -> Result<()> {
        let listed = Dir::read_from(dir).and_then(|all| {
            let names = all.take(MAX_ENTRIES as usize + 3).map(|it| Ok(it?.file_name().to_bytes().to_vec()));
            names.collect::<rustix::io::Result<Vec<_>>>()
        });
        let mut names = listed.step(format_args!("list {}", quote(path)))?;
        names.retain(|name| name != b"." && name != b"..");
        names.sort();
        for name in names {
            let path = if path.is_empty() { name.clone() } else { [path, b"/", &name].concat() };
            let read = format!("read {}", quote(&path));
            match self.look(dir, &name, path).step(read)? {
                (entry, _) if entry.kind() == Kind::Directory && depth > MAX_DEPTH => {
                    return Err(too_deep());
                }
                (entry, Some(below)) if entry.kind() == Kind::Directory => {
                    (self.visit)(&entry, None)?;
                    self.directory(&below, &entry.path, depth + 1)?;
                }
                (entry, file) => (self.visit)(&entry, file.map(File::from))?,
            }
        }
        Ok(())
    }

    fn look(
        &mut self,
        dir: &OwnedFd,
        name: &[u8],
        path: Vec<u8>,
    ) -> rustix::io::Result<(Entry, Option<OwnedFd>)> {
        let found = statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let open = |flags| {
            let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            match openat2(dir, name, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV)
            {
                Err(Errno::XDEV) => Ok(None),
                opened => opened.map(Some),
            }
        };
        let link = |path, kind, target| (Entry { target, ..entry(path, kind, &found) }, None);
        Ok(match FileType::from_raw_mode(found.st_mode) {
            FileType::Directory => (entry(path, Kind::Directory, &found), open(OFlags::DIRECTORY)?),
            FileType::Symlink => link(path, Kind::Symlink, readlinkat(dir, name, Vec::new())?.into_bytes()),
            FileType::RegularFile if let Some(file) = open(OFlags::RDONLY)? => {
                match self.linked.entry((found.st_dev, found.st_ino)) {
                    Occupied(first) => return Ok(link(path, Kind::HardLink, first.get().clone())),
                    Vacant(first) if found.st_nlink > 1 => drop(first.insert(path.clone())),
                    Vacant(_) => {}
                }
                (entry(path, Kind::File, &found), Some(file))
            }
            _ => (entry(path, Kind::Special, &found), None),
        })
    }
}

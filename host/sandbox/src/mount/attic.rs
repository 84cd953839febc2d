//! The attic: a tmpfs for mounts that must be in a cell's mount namespace, and out of its commands' reach.
//!
//! An empty, read-only mount lies on top of it from before the first command. Every lookup ends there, also `..`
//! from a mount in the attic, whatever capabilities the caller has. The only way in is a descriptor, which the host
//! holds and lends to each launcher.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use execd_policy::CellPath;
use execd_proto::fresh_id;
use rustix::fs::{Mode, OFlags};

use super::mountpoints::make;
use super::{READ_ONLY, WRITABLE, attach, bind, clone, empty_directory, new, writable};
use crate::path;

const PATH: &str = "/.execd/attic";
const WORKSPACE: &str = "workspace";

pub struct Attic(pub OwnedFd);

impl Attic {
    /// Adds one to a new cell, while execd's own files can still be written.
    pub fn new(workspace: &CellPath) -> io::Result<Self> {
        fs::create_dir_all(PATH)?;
        let attic = Self(new("tmpfs", &[], WRITABLE)?);
        attach(&attic.0, path::open(PATH.as_ref())?)?;
        attach(empty_directory()?, &attic.0)?;
        attic.put(&bind(workspace, READ_ONLY)?, WORKSPACE).map(|()| attic)
    }

    /// A second mount of the workspace. A directory cannot be renamed while it is a mount point anywhere in the
    /// namespace. If it is one only here, rename(2) can still move files into it and out of it in the first mount.
    pub fn workspace(&self) -> io::Result<OwnedFd> {
        self.open(WORKSPACE)
    }

    /// Opens the workspace as commands have it. They can rename a directory above it and put another in its place, on
    /// which a mask would protect nothing.
    pub fn find_workspace(&self, at: &CellPath) -> io::Result<OwnedFd> {
        let (found, id) =
            (path::open(at)?, |dir: &OwnedFd| rustix::fs::fstat(dir).map(|it| (it.st_dev, it.st_ino)));
        match id(&found)? == id(&self.workspace()?)? {
            true => Ok(found),
            false => Err(io::Error::other("a command has moved it")),
        }
    }

    /// Moves a mount here, and gives the path under which /proc shows it.
    pub fn take(&self, tree: &OwnedFd) -> io::Result<CellPath> {
        let name = fresh_id();
        self.put(tree, &name).map(|()| Path::new(PATH).join(name).into())
    }

    fn put(&self, tree: &OwnedFd, name: &str) -> io::Result<()> {
        make(&writable(&self.0)?, name.as_ref(), path::kind(tree)?, Mode::empty())?;
        attach(tree, self.open(name)?)
    }

    /// Mounts a read-only file that holds `text` on `target`.
    pub fn mount_file(&self, text: &[u8], mode: u32, target: &OwnedFd) -> io::Result<()> {
        let (name, how) = (fresh_id(), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC);
        File::from(rustix::fs::openat(writable(&self.0)?, &name, how, Mode::from_raw_mode(mode))?)
            .write_all(text)?;
        attach(clone(self.open(&name)?, READ_ONLY, None)?, target)
    }

    /// The same for the file at `at`, whose text may change any number of times. It has one copy, and one mount.
    pub fn show_copy(&self, at: &CellPath, text: &[u8], target: &OwnedFd) -> io::Result<()> {
        let (name, how) = (copy_name(at), OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC);
        let mut copy =
            File::from(rustix::fs::openat(writable(&self.0)?, &name, how, Mode::from_raw_mode(0o444))?);
        // A command that reads it meanwhile finds blank lines, and not the end of the old text.
        let mut padded = text.to_vec();
        padded.resize(text.len().max(copy.metadata()?.len() as usize), b'\n');
        copy.write_all(&padded).and_then(|()| copy.set_len(text.len() as u64))?;
        if self.shows_copy(at) { Ok(()) } else { attach(clone(self.open(&name)?, READ_ONLY, None)?, target) }
    }

    /// Whether [`Self::show_copy`] has its mount at `at`.
    pub fn shows_copy(&self, at: &CellPath) -> bool {
        let id =
            |file: io::Result<OwnedFd>| rustix::fs::fstat(file.ok()?).ok().map(|it| (it.st_dev, it.st_ino));
        id(self.open(&copy_name(at))).is_some_and(|copy| id(path::open(at)) == Some(copy))
    }

    /// Mounts a symlink on `target`.
    pub fn mount_symlink(&self, to: &Path, target: &OwnedFd) -> io::Result<()> {
        let name = fresh_id();
        rustix::fs::symlinkat(to, writable(&self.0)?, &name)?;
        attach(clone(self.open(&name)?, READ_ONLY, None)?, target)
    }

    fn open(&self, name: &str) -> io::Result<OwnedFd> {
        path::open_at(&self.0, name, OFlags::PATH | OFlags::NOFOLLOW)
    }
}

fn copy_name(at: &CellPath) -> String {
    blake3::hash(at.as_os_str().as_encoded_bytes()).to_hex().to_string()
}

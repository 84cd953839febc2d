//! An absolute path on the machine, in a form that can be stored and sent whatever bytes it holds.

use std::ffi::OsString;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::{fmt, io};

use execd_proto::{Error, Result, text};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, Statx, StatxFlags, openat2, statx};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The kernel's limit on symlinks in one path.
const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct HostPath(PathBuf);

impl HostPath {
    /// Reads a path that a client sent.
    pub fn parse(path: &str) -> Result<Self> {
        text::decode_path(path)
            .filter(|bytes| bytes.starts_with(b"/") && !bytes.contains(&0) && bytes.len() < 4096)
            .map(|bytes| Self(OsString::from_vec(bytes.into()).into()))
            .ok_or_else(|| {
                Error::invalid(format_args!("{path:?} is not an absolute path"), "Give the full path.")
            })
    }
}

impl From<PathBuf> for HostPath {
    fn from(path: PathBuf) -> Self {
        Self(path)
    }
}

impl TryFrom<String> for HostPath {
    type Error = Error;

    fn try_from(path: String) -> Result<Self> {
        Self::parse(&path)
    }
}

impl From<HostPath> for String {
    fn from(place: HostPath) -> Self {
        place.to_string()
    }
}

/// The form in which paths travel.
impl fmt::Display for HostPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::encode_path(self.0.as_os_str().as_encoded_bytes()))
    }
}

impl Deref for HostPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl AsRef<Path> for HostPath {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

/// Tells a directory from another that takes its path. Device numbers are left out: they change between boots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DirectoryId {
    pub inode: u64,
    /// Zero where the filesystem does not keep it.
    pub born: (i64, u32),
}

impl DirectoryId {
    pub fn of(path: &Path) -> Option<Self> {
        look(CWD, path, AtFlags::empty()).map(Self::from)
    }

    pub fn of_open(dir: impl AsFd) -> Option<Self> {
        look(dir, Path::new(""), AtFlags::empty()).map(Self::from)
    }
}

impl From<Statx> for DirectoryId {
    fn from(found: Statx) -> Self {
        Self { inode: found.stx_ino, born: (found.stx_btime.tv_sec, found.stx_btime.tv_nsec) }
    }
}

/// The same, for as long as something holds the directory. Unlike a time of birth, this tells a snapshot from its
/// original, and stays when an overlay copies up.
#[derive(Clone, Copy, PartialEq)]
pub struct DevIno {
    pub device: (u32, u32),
    pub inode: u64,
}

impl DevIno {
    pub fn of(path: &Path) -> Option<Self> {
        look(CWD, path, AtFlags::empty()).map(Self::from)
    }

    /// The same if the kernel knows it without asking any filesystem, so that this cannot block.
    pub fn cached(path: &Path) -> Option<Self> {
        let how = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let dir = openat2(CWD, path, how, Mode::empty(), ResolveFlags::CACHED).ok()?;
        look(dir, Path::new(""), AtFlags::STATX_DONT_SYNC).map(Self::from)
    }
}

impl From<Statx> for DevIno {
    fn from(found: Statx) -> Self {
        Self { device: (found.stx_dev_major, found.stx_dev_minor), inode: found.stx_ino }
    }
}

fn look(dir: impl AsFd, path: &Path, how: AtFlags) -> Option<Statx> {
    let how = how | AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    statx(dir, path, how, StatxFlags::INO | StatxFlags::BTIME).ok()
}

/// Where a path leads, and how it got there.
pub struct Resolved {
    pub real: PathBuf,
    /// Where each symlink on the way is.
    links: Vec<PathBuf>,
}

impl Resolved {
    /// Follows an absolute path as the kernel would.
    pub fn of(path: &Path) -> io::Result<Self> {
        let mut resolved = Self { real: "/".into(), links: Vec::new() };
        resolved.follow(path).map(|()| resolved)
    }

    fn follow(&mut self, path: &Path) -> io::Result<()> {
        for part in path.components() {
            match part {
                Component::RootDir => self.real = "/".into(),
                Component::ParentDir => drop(self.real.pop()),
                Component::Normal(name) if self.real.join(name).symlink_metadata()?.is_symlink() => {
                    if self.links.len() == MAX_LINKS {
                        return Err(Errno::LOOP.into());
                    }
                    self.links.push(self.real.join(name));
                    self.follow(&self.real.join(name).read_link()?)?;
                }
                Component::Normal(name) => self.real.push(name),
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        Ok(())
    }

    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    /// A symlink on the way that lies in one of these trees. If commands write there, they chose where it leads.
    pub fn link_within<'a>(&self, trees: impl Iterator<Item = &'a HostPath> + Clone) -> Option<&Path> {
        self.links.iter().find(|link| trees.clone().any(|tree| link.starts_with(tree))).map(|link| &**link)
    }
}

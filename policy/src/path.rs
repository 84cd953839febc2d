//! Absolute paths, on the machine and in a cell, and telling one directory from another.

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

/// Defines a type of absolute path that can be stored and sent whatever bytes it holds.
macro_rules! absolute_path {
    ($name:ident, $doc:literal) => {
        #[doc = $doc]
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(into = "String", try_from = "String")]
        pub struct $name(PathBuf);

        impl From<PathBuf> for $name {
            fn from(path: PathBuf) -> Self {
                Self(path)
            }
        }

        impl From<&Path> for $name {
            fn from(path: &Path) -> Self {
                Self(path.into())
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(path: String) -> Result<Self> {
                HostPath::parse(&path).map(|path| Self(path.0))
            }
        }

        impl From<$name> for String {
            fn from(path: $name) -> Self {
                path.to_string()
            }
        }

        /// The protocol's encoding of a path.
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&text::encode_path(self.0.as_os_str().as_encoded_bytes()))
            }
        }

        impl Deref for $name {
            type Target = Path;

            fn deref(&self) -> &Path {
                &self.0
            }
        }

        impl AsRef<Path> for $name {
            fn as_ref(&self) -> &Path {
                &self.0
            }
        }
    };
}

absolute_path!(HostPath, "An absolute path on the machine.");
absolute_path!(CellPath, "An absolute path in a cell's mount namespace.");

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

    /// Where a cell has this, if it shows it. For a path that may be in the workspace, ask its [`Workdir`].
    pub fn in_cell(&self) -> CellPath {
        CellPath(self.0.clone())
    }
}

impl CellPath {
    /// A path that is the same in every cell.
    pub fn new(path: &str) -> Self {
        Self(path.into())
    }
}

/// Where a workspace is, and where its commands see it. Those differ only in an image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workdir {
    pub real: HostPath,
    pub at: CellPath,
}

impl Workdir {
    /// Where commands see a path of the machine.
    pub fn in_cell(&self, path: &Path) -> CellPath {
        moved(path, &self.real, &self.at).into()
    }

    /// The other way round.
    pub fn on_host(&self, path: &Path) -> HostPath {
        moved(path, &self.at, &self.real).into()
    }
}

/// Where a path is once the directory `from` is at `to`.
fn moved(path: &Path, from: &Path, to: &Path) -> PathBuf {
    path.strip_prefix(from).map_or_else(|_| path.into(), |inner| to.iter().chain(inner).collect())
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

/// One place that the lookup of a path passes.
pub struct Step {
    pub path: PathBuf,
    /// An error if nothing can be found there.
    pub is_link: io::Result<bool>,
    /// The path ends here. Never so for a symlink.
    pub is_last: bool,
}

/// Follows an absolute path as the kernel would, one name at a time, and also past what is missing. After too many
/// symlinks it ends with ELOOP.
pub fn trace(path: &Path) -> impl Iterator<Item = Step> + use<> {
    trace_in("/".as_ref(), path)
}

/// The same, for a process whose root is `root`.
pub(crate) fn trace_in(root: &Path, path: &Path) -> impl Iterator<Item = Step> + use<> {
    let root = root.to_owned();
    let names = |path: &Path| Vec::from_iter(path.components().rev().map(|it| PathBuf::from(it.as_os_str())));
    let (mut ahead, mut at, mut links) = (names(path), PathBuf::from("/"), 0);
    std::iter::from_fn(move || {
        let name = ahead.pop()?;
        match name.components().next() {
            Some(Component::ParentDir) => _ = at.pop(),
            Some(Component::CurDir) => {}
            _ => at.push(name),
        }
        let mut step = Step { path: at.clone(), is_link: Ok(true), is_last: false };
        match root.join(at.strip_prefix("/").unwrap_or(&at)).read_link() {
            Ok(_) if links == MAX_LINKS => (step.is_link, ahead) = (Err(Errno::LOOP.into()), Vec::new()),
            Ok(target) => {
                ahead.extend(names(&target));
                at.pop();
                links += 1;
            }
            Err(error) => {
                let is_plain = Errno::from_io_error(&error) == Some(Errno::INVAL);
                (step.is_link, step.is_last) =
                    (if is_plain { Ok(false) } else { Err(error) }, ahead.is_empty());
            }
        }
        Some(step)
    })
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
        for step in trace(path) {
            match step.is_link? {
                true => resolved.links.push(step.path),
                false => resolved.real = step.path,
            }
        }
        Ok(resolved)
    }

    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    /// A symlink on the way that lies in one of these trees. If commands write there, they chose where it leads.
    pub fn link_within<'a>(&self, trees: impl Iterator<Item = &'a HostPath> + Clone) -> Option<&Path> {
        self.links.iter().find(|link| trees.clone().any(|tree| link.starts_with(tree))).map(|link| &**link)
    }
}

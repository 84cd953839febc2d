//! The branch and its base side by side, and the names in each directory at which they may differ.
//!
//! The upper layer shows where to look, but not what changed. Its opaque and redirect xattrs cannot always be read, so
//! an emptied or renamed directory is detected by probing whether the base's entries show in the merged view.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use execd_policy::PathRules;
use execd_proto::{Code, Error, FileKind, Result};
use execd_tree::errors::{if_exists, os_error};
use execd_tree::path::is_staged;
use execd_tree::{Meta, Root, beneath, dir};
use rustix::fs::{OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Layer;
use crate::git::GIT;

pub(super) const MAX_PATHS: usize = dir::MAX_NAMES;
pub(super) const MAX_PATH_BYTES: usize = 128 << 20;
/// How many entries of a base directory are probed in the merged view.
const PROBES: usize = 16;

/// The three trees of a branch. A git directory outside the workspace is grafted onto each as `.git`.
pub(super) struct View {
    pub base: Arc<Root>,
    pub merged: Arc<Root>,
    pub upper: Arc<Root>,
    pub mounted_ns: i64,
    pub path_rules: PathRules,
    /// The real path of the workspace.
    pub path: PathBuf,
}

/// One path, on both sides.
pub(super) struct Pair {
    pub path: PathBuf,
    pub base: Option<Meta>,
    pub branch: Option<Meta>,
    /// The upper layer has it, or has its whiteout.
    pub in_upper: bool,
}

impl View {
    pub fn open(tree: Layer, git: Option<Layer>, mounted: SystemTime, rules: PathRules) -> io::Result<Self> {
        let roots = |it: Layer| io::Result::Ok([it.base.into(), Root::open(&it.path)?, it.upper.into()]);
        let path = tree.path.clone();
        let mut all = roots(tree)?;
        for (root, git) in all.iter_mut().zip(git.map(roots).transpose()?.into_iter().flatten()) {
            root.graft(GIT, git);
        }
        let [base, merged, upper] = all.map(Arc::new);
        Ok(Self { base, merged, upper, mounted_ns: since_1970(mounted), path_rules: rules, path })
    }

    /// The top directory of each overlay.
    pub fn tops(&self) -> Vec<PathBuf> {
        ["", GIT].into_iter().map(PathBuf::from).filter(|it| self.is_top(it)).collect()
    }

    fn is_top(&self, path: &Path) -> bool {
        path.as_os_str().is_empty() || self.base.is_graft(path)
    }

    /// Where to read the branch's side of a path. Going by the upper layer spares the overlay a lookup.
    pub fn branch(&self, in_upper: bool) -> &Arc<Root> {
        if in_upper { &self.upper } else { &self.merged }
    }

    /// The `wanted` paths in `dir` that may differ. Either side may lack the directory.
    pub fn pairs(&self, dir: &Path, wanted: impl Fn(&Path) -> bool) -> Result<Vec<Pair>> {
        let failed = |errno| if errno == Errno::TOOBIG { too_many() } else { os_error("read", dir, errno) };
        let [base, merged, upper] = [&self.base, &self.merged, &self.upper].map(|root| open_dir(root, dir));
        let (base, merged, upper) = (base.map_err(failed)?, merged.map_err(failed)?, upper.map_err(failed)?);
        let touched = names(&upper).map_err(failed)?;
        let shows_base = match (&base, &merged) {
            _ if self.is_top(dir) => true,
            (Some(base), Some(merged)) => self.shows_base(dir, base, merged, &touched).map_err(failed)?,
            _ => false,
        };
        let mut others = BTreeSet::new();
        for side in [&base, &merged].into_iter().filter(|_| !shows_base) {
            others.extend(names(side).map_err(failed)?.into_iter().filter(|name| !touched.contains(name)));
        }

        let mut pairs = Vec::new();
        for (name, in_upper) in touched.iter().map(|it| (it, true)).chain(others.iter().map(|it| (it, false)))
        {
            let path = dir.join(name);
            let working = merged.is_some() && is_staged(name.as_encoded_bytes());
            if working || self.is_top(&path) || !wanted(&path) {
                continue;
            }
            let look = |side| look(side, name).map_err(|errno| os_error("reach", &path, errno));
            let (old, new) = (look(&base)?, look(if in_upper { &upper } else { &merged })?);
            if let (Some(old), Some(new), false) = (old, new, in_upper)
                && ((!old.is_dir() && is_same_entry(old, new)) || is_mount([&base, &merged], name))
            {
                continue;
            }
            // A whiteout is a device. A socket means nothing without its process.
            let new = new.filter(|new| !matches!(new.kind, FileKind::Device | FileKind::Socket));
            pairs.push(Pair { path, base: old, branch: new, in_upper });
        }
        Ok(pairs)
    }

    /// Whether the merged directory is the base's, with nothing changed but the `touched` names.
    fn shows_base(
        &self,
        dir: &Path,
        base: &OwnedFd,
        merged: &OwnedFd,
        touched: &BTreeSet<OsString>,
    ) -> rustix::io::Result<bool> {
        let listing = dir::entries(self.base.open_resolved(dir, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
        let untouched = listing.flatten().filter(|name| !touched.contains(name));
        for name in untouched.take(PROBES) {
            let Some(old) = look_in(base, &name)? else { continue };
            if let Some(shows) = probe(old, look_in(merged, &name)?, self.mounted_ns) {
                return Ok(shows);
            }
        }
        // No probe was conclusive. Where it can, overlayfs gives a merged directory a link count of 1 and the lower
        // directory's inode number.
        let (old, new) = (Meta::of(base)?, Meta::of(merged)?);
        Ok(new.links == 1 && new.inode == old.inode)
    }
}

/// Whether a base directory shows through in the merged view, judging by one entry that the upper layer lacks. `None`
/// if this entry cannot tell.
pub(super) fn probe(base: Meta, merged: Option<Meta>, mounted_ns: i64) -> Option<bool> {
    match merged {
        // With several links, the merged entry may be another link, in a directory that was renamed to here.
        Some(merged) if is_same_entry(base, merged) => (base.is_dir() || base.links == 1).then_some(true),
        // The merged view may be stale.
        _ if base.changed_ns > mounted_ns => None,
        // An overlay across two file systems gives directories inode numbers of its own.
        Some(merged) if base.is_dir() && merged.is_dir() => None,
        _ => Some(false),
    }
}

/// Ignores the device, which differs between mounts, and the inode number's high bits, which overlayfs's `xino` uses.
fn is_same_entry(base: Meta, merged: Meta) -> bool {
    let identity = |it: Meta| (it.kind, it.inode as u32, it.size, it.modified_ns, it.changed_ns);
    identity(base) == identity(merged)
}

/// Whether `name` is a mount point on either side. A mount is not a change that the branch made.
fn is_mount(sides: [&Option<OwnedFd>; 2], name: &OsStr) -> bool {
    let open = |dir| beneath(dir, name.as_ref(), OFlags::PATH | OFlags::NOFOLLOW, ResolveFlags::NO_XDEV);
    sides.into_iter().flatten().any(|dir| open(dir).err() == Some(Errno::XDEV))
}

fn open_dir(root: &Root, path: &Path) -> rustix::io::Result<Option<OwnedFd>> {
    if_exists(root.open_resolved(path, OFlags::RDONLY | OFlags::DIRECTORY))
}

fn look_in(dir: &OwnedFd, name: &OsStr) -> rustix::io::Result<Option<Meta>> {
    if_exists(Meta::at(dir, name))
}

fn look(dir: &Option<OwnedFd>, name: &OsStr) -> rustix::io::Result<Option<Meta>> {
    dir.as_ref().map_or(Ok(None), |dir| look_in(dir, name))
}

fn names(dir: &Option<OwnedFd>) -> rustix::io::Result<BTreeSet<OsString>> {
    dir.as_ref().map_or(Ok(BTreeSet::new()), dir::names)
}

fn since_1970(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_nanos().try_into().unwrap_or(i64::MAX))
}

/// Whether another write would change this ctime. One within the same tick of the kernel's coarse clock may not.
pub(super) fn is_stable(changed_ns: i64) -> bool {
    const LONGEST_TICK_NS: i64 = 20_000_000;
    changed_ns < since_1970(SystemTime::now()) - LONGEST_TICK_NS
}

/// Bounds the memory that a set of paths takes.
#[derive(Default)]
pub(super) struct Budget {
    paths: usize,
    bytes: usize,
}

impl Budget {
    pub fn spend(&mut self, path: &Path) -> Result<()> {
        self.paths += 1;
        self.bytes += path.as_os_str().len();
        if self.paths > MAX_PATHS || self.bytes > MAX_PATH_BYTES { Err(too_many()) } else { Ok(()) }
    }
}

fn too_many() -> Error {
    let message = format_args!(
        "the branch touches more than {MAX_PATHS} paths, or paths of more than {MAX_PATH_BYTES} bytes in all"
    );
    Error::new(Code::TooLarge, message, "Remove from the branch what it need not keep, or abort it.")
}

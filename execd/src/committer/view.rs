//! A branch's trees side by side, and the bounds on how much of them is held in memory.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use execd_policy::PathRules;
use execd_proto::{Code, Error, Result};
use execd_tree::path::is_in_image;
use execd_tree::{Meta, Root, dir};
use rustix::process::{getegid, geteuid};

use super::base::fork::Inherited;
use super::{ImageRoot, Layer, home};
use crate::git::GIT;

pub(super) const MAX_PATHS: usize = dir::MAX_NAMES;
pub(super) const MAX_PATH_BYTES: usize = 128 << 20;

/// A git directory outside the workspace is grafted onto each tree as `.git`, and so are the home and toolchains under
/// names of their own.
pub(super) struct View {
    pub workspace: Arc<Root>,
    /// What lies live beneath the branch. That is the workspace, but for a pinned root.
    pub lower: Arc<Root>,
    /// In an image, what the workspace itself has changed in the root.
    pub root_changes: Option<Root>,
    /// The branch as its commands see it.
    pub merged: Arc<Root>,
    pub upper: Arc<Root>,
    pub frozen: Option<Arc<Root>>,
    /// A fork's layer, which lies on `frozen`.
    pub inherited: Option<Inherited>,
    /// Nothing live lies beneath `frozen`.
    pub is_pinned: bool,
    /// The overlays can copy up only what has this process's ids.
    pub only_own_ids: bool,
    /// The top directory of each overlay, the workspace's first.
    pub tops: Vec<PathBuf>,
    /// The checkout's own git directory.
    pub own_git: PathBuf,
    pub mounted_ns: i64,
    pub path_rules: PathRules,
    /// The real path of the workspace.
    pub path: PathBuf,
}

impl View {
    /// With nothing frozen.
    pub fn new(
        (tree, git, homes): (Layer, Option<Layer>, Vec<Layer>),
        image: Option<ImageRoot>,
        own_git: PathBuf,
        mounted: SystemTime,
        path_rules: PathRules,
    ) -> io::Result<Self> {
        let (root_changes, pinned) = image.map(|it| (it.changes.into(), it.pinned)).unzip();
        let mut lower = None;
        if let Some((pinned, layer)) = pinned.flatten().zip(homes.first()) {
            let lower = lower.insert(Root::from(tree.base.try_clone()?));
            git.iter().try_for_each(|git| git.base.try_clone().map(|it| lower.graft(GIT, it.into())))?;
            lower.graft(home::name(layer), pinned.into());
        }
        let roots = |it: Layer| [it.base, it.merged, it.upper].map(Root::from);
        let (path, mut tops) = (tree.path.clone(), vec![PathBuf::new()]);
        let mut all = roots(tree);
        let homes = homes.into_iter().map(|it| (home::name(&it), it));
        for (name, layer) in git.map(|it| (GIT.into(), it)).into_iter().chain(homes) {
            all.iter_mut().zip(roots(layer)).for_each(|(root, other)| root.graft(&name, other));
            tops.push(name);
        }
        let ([workspace, merged, upper], mounted_ns) = (all.map(Arc::new), since_1970(mounted));
        let (frozen, is_pinned, only_own_ids) = (None, false, false);
        Ok(Self {
            lower: lower.map_or_else(|| workspace.clone(), Arc::new),
            root_changes,
            workspace,
            merged,
            upper,
            frozen,
            inherited: None,
            is_pinned,
            only_own_ids,
            tops,
            own_git,
            mounted_ns,
            path_rules,
            path,
        })
    }

    /// The top of the image's root, if the branch runs in one.
    pub fn image_top(&self) -> Option<&Path> {
        self.tops.last().map(PathBuf::as_path).filter(|it| is_in_image(it))
    }

    /// Whether a path is in a root that lies on a copy, and not on the workspace's.
    pub fn is_in_pinned_root(&self, path: &Path) -> bool {
        is_in_image(path) && !Arc::ptr_eq(&self.lower, &self.workspace)
    }

    pub fn is_top(&self, path: &Path) -> bool {
        path.as_os_str().is_empty() || self.workspace.is_graft(path)
    }

    /// Whether the branch could write in a live tree with this top.
    pub fn can_copy_up(&self, Meta { uid, gid, .. }: Meta) -> bool {
        !self.only_own_ids || (uid, gid) == (geteuid().as_raw(), getegid().as_raw())
    }

    /// Whether an entry shows through that the overlay can neither change nor move.
    pub fn is_stuck(&self, path: &Path) -> bool {
        self.only_own_ids
            && self.workspace.stat(path).is_ok_and(|it| !self.can_copy_up(it))
            && self.shows_through(path)
    }

    /// Whether all that the branch has at a path comes from the live layer. The overlay's cache must be fresh.
    pub fn shows_through(&self, path: &Path) -> bool {
        let lacks = |root: &Root| root.look(path) == Ok(None);
        !self.is_pinned
            && lacks(&self.upper)
            && self.frozen.as_deref().is_none_or(lacks)
            && self.merged.stat(path).is_ok()
    }
}

fn since_1970(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |it| it.as_nanos().try_into().unwrap_or(i64::MAX))
}

pub(super) fn now_ns() -> i64 {
    since_1970(SystemTime::now())
}

/// Whether another write would change this ctime. One within the same tick of the kernel's coarse clock may not.
pub(super) fn is_stable(changed_ns: i64) -> bool {
    changed_ns < stable_ns()
}

/// A time that no write from now on can get as its ctime.
pub(super) fn stable_ns() -> i64 {
    const LONGEST_TICK_NS: i64 = 20_000_000;
    now_ns() - LONGEST_TICK_NS
}

/// Bounds the memory that a set of paths takes.
#[derive(Default)]
pub(super) struct Budget {
    paths: usize,
    bytes: usize,
}

impl Budget {
    pub fn spend(&mut self, path: &Path) -> Result<()> {
        self.spend_bytes(path.as_os_str().len())
    }

    /// Counts one path, which takes so many bytes.
    pub fn spend_bytes(&mut self, bytes: usize) -> Result<()> {
        self.paths += 1;
        self.bytes += bytes;
        self.check()
    }

    pub fn check(&self) -> Result<()> {
        if self.paths > MAX_PATHS || self.bytes > MAX_PATH_BYTES { Err(too_many()) } else { Ok(()) }
    }
}

pub(super) fn too_many() -> Error {
    let message = format_args!(
        "the branch touches more than {MAX_PATHS} paths, or paths of more than {MAX_PATH_BYTES} bytes in all"
    );
    Error::new(Code::TooLarge, message, "Remove from the branch what it need not keep, or abort it.")
}

//! The names in a directory at which a branch may differ from its base.
//!
//! The upper layer shows where to look, but not what changed. Outside an image its opaque and redirect xattrs cannot always
//! be read, so an emptied or renamed directory is detected by probing whether a lower layer's entries show in the merged view.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use execd_proto::{FileKind, Result};
use execd_tree::errors::{if_exists, os_error};
use execd_tree::path::{is_in_image, is_staged};
use execd_tree::{Meta, Root, dir};
use rustix::fs::OFlags;
use rustix::io::{self, Errno};

use crate::committer::base::{Base, image};
use crate::committer::home::is_home;
use crate::committer::view::{View, too_many};

/// How many entries of a lower directory are probed in the merged view.
const PROBES: usize = 16;

pub(in crate::committer) struct Touched {
    pub path: PathBuf,
    pub workspace: Option<Meta>,
    pub branch: Option<Meta>,
    /// The upper layer has it, or has its whiteout.
    pub in_upper: bool,
}

/// Whether `dir` is still the lower layers' directory, and its `wanted` paths that may differ. Any side may lack it.
pub(in crate::committer) fn in_directory(
    base: &Base,
    dir: &Path,
    wanted: impl Fn(&Path) -> bool,
) -> Result<(bool, Vec<Touched>)> {
    let (view, is_live) = (&base.view, base.is_live(dir));
    let failed = |errno| if errno == Errno::TOOBIG { too_many() } else { os_error("read", dir, errno) };
    let [workspace, merged, upper] = [&view.lower, &view.merged, &view.upper].map(|it| open_dir(it, dir));
    let workspace = if is_live { workspace.map_err(failed)? } else { workspace.unwrap_or_default() };
    let (merged, upper) = (merged.map_err(failed)?, upper.map_err(failed)?);
    let in_upper = names(&upper).map_err(failed)?;
    let mut shows = match &merged {
        _ if view.is_top(dir) => true,
        Some(merged) => shows_lower(view, dir, merged, &in_upper).map_err(failed)?,
        None => false,
    };

    let mut others = BTreeSet::new();
    if !shows {
        others = names(&merged).map_err(failed)?;
        others.extend(base.children(dir)?.into_keys());
        let live = base.live_beneath(dir).into_iter().filter(|it| it.parent() == Some(dir));
        others.extend(live.filter_map(|it| it.file_name().map(OsString::from)));
        if is_live && !base.is_complete(dir) {
            others.extend(names(&workspace).map_err(failed)?);
        }
    } else if !is_live {
        // A file that was followed is only in the upper layer, so deleting it leaves no whiteout.
        others.extend(base.noted_names(dir));
    }
    if let Some(inherited) = &view.inherited {
        others.extend(open_dir(&inherited.root, dir).and_then(|it| names(&it)).map_err(failed)?);
    }

    let mut touched = Vec::new();
    let others = others.difference(&in_upper).map(|it| (it, false));
    for (name, in_upper) in in_upper.iter().map(|it| (it, true)).chain(others) {
        let path = dir.join(name);
        let is_working = merged.is_some() && is_staged(name.as_encoded_bytes());
        if is_working || view.is_top(&path) || !wanted(&path) {
            continue;
        }
        let look = |side| look(side, name).map_err(|errno| os_error("reach", &path, errno));
        let (workspace, branch) = (look(&workspace)?, look(if in_upper { &upper } else { &merged })?);
        if let (Some(workspace), Some(branch), false) = (workspace, branch, in_upper)
            && !branch.is_dir()
            && is_same_entry(workspace, branch)
        {
            // No probe may have told, as where each file has several links.
            shows = true;
            continue;
        }
        touched.push(Touched { path, workspace, branch: branch.filter(is_kept), in_upper });
    }
    Ok((shows, touched))
}

/// A whiteout is a device. A socket means nothing without its process.
pub(in crate::committer) fn is_kept(meta: &Meta) -> bool {
    !matches!(meta.kind, FileKind::Device | FileKind::Socket)
}

/// Whether the merged directory is a lower one, with nothing changed but the `touched` names.
pub(in crate::committer) fn shows_lower(
    view: &View,
    dir: &Path,
    merged: &OwnedFd,
    touched: &BTreeSet<OsString>,
) -> io::Result<bool> {
    let has = |root: &Root| open_dir(root, dir).map(|it| it.is_some());
    let root = match (view.inherited.as_ref().map(|it| &it.root), &view.frozen) {
        (Some(root), _) if has(root)? => root,
        (_, Some(root)) if has(root)? => root,
        _ if !view.is_pinned || is_home(dir) => &view.lower,
        _ => return Ok(false),
    };
    let Ok(Some(lower)) = open_dir(root, dir) else { return Ok(false) };
    if is_in_image(dir) {
        let is_opaque =
            |dir| open_dir(&view.upper, dir).is_ok_and(|it| it.is_some_and(|it| image::is_opaque(&it)));
        return Ok(!dir.ancestors().take_while(|it| !view.is_top(it)).any(is_opaque));
    }
    // Only the live layer can be stale.
    let mounted_ns = if std::ptr::eq(root, &view.lower) { view.mounted_ns } else { i64::MAX };
    let listing = dir::entries(root.open_resolved(dir, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
    for name in listing.flatten().filter(|name| !touched.contains(name)).take(PROBES) {
        let Some(old) = look_in(&lower, &name)?.filter(|it| it.kind != FileKind::Device) else { continue };
        if let Some(shows) = probe(old, look_in(merged, &name)?, mounted_ns) {
            return Ok(shows);
        }
    }
    // No probe was conclusive. Where it can, overlayfs gives a merged directory a link count of 1 and the lower
    // directory's inode number.
    let (old, new) = (Meta::of(lower)?, Meta::of(merged)?);
    Ok(new.links == 1 && new.inode == old.inode)
}

/// Whether a lower directory shows through in the merged view, judging by one entry that the upper layer lacks. `None`
/// if this entry cannot tell.
pub(in crate::committer) fn probe(lower: Meta, merged: Option<Meta>, mounted_ns: i64) -> Option<bool> {
    match merged {
        // With several links, the merged entry may be another link, in a directory that was renamed to here.
        Some(merged) if is_same_entry(lower, merged) => (lower.is_dir() || lower.links == 1).then_some(true),
        // The merged view may be stale.
        _ if lower.changed_ns > mounted_ns => None,
        // An overlay across two file systems gives directories inode numbers of its own.
        Some(merged) if lower.is_dir() && merged.is_dir() => None,
        _ => Some(false),
    }
}

/// Ignores the device, which differs between mounts, and the inode number's high bits, which overlayfs's `xino` uses.
pub(in crate::committer) fn is_same_entry(lower: Meta, merged: Meta) -> bool {
    let identity = |it: Meta| (it.kind, it.inode as u32, it.size, it.modified_ns, it.changed_ns);
    identity(lower) == identity(merged)
}

pub(in crate::committer) fn open_dir(root: &Root, path: &Path) -> io::Result<Option<OwnedFd>> {
    if_exists(root.open_resolved(path, OFlags::RDONLY | OFlags::DIRECTORY))
}

fn look_in(dir: &OwnedFd, name: &OsStr) -> io::Result<Option<Meta>> {
    if_exists(Meta::at(dir, name))
}

fn look(dir: &Option<OwnedFd>, name: &OsStr) -> io::Result<Option<Meta>> {
    dir.as_ref().map_or(Ok(None), |dir| look_in(dir, name))
}

pub(in crate::committer) fn names(dir: &Option<OwnedFd>) -> io::Result<BTreeSet<OsString>> {
    dir.as_ref().map_or(Ok(BTreeSet::new()), dir::names)
}

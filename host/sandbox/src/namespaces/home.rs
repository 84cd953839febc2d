//! The private home, and the owner's toolchains under overlays that keep a cell's writes to itself.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_policy::plan::{Access, Backing, HomeMount, Lower};
use execd_proto::Result;
use rustix::fs::{FileType, FlockOperation, FsWord, OFlags};
use rustix::mount::UnmountFlags;

use super::overlay;
use crate::error::Step;
use crate::mount::mountpoints::MountPoints;
use crate::order::Spec;
use crate::restrict::userns::Privilege;
use crate::scan::file_tree::{self, Node};
use crate::scan::toolchains::Installed;
use crate::user::User;
use crate::{mount, path, state};

const OVERLAYFS: FsWord = 0x794c_7630;

/// Readies them in the launcher's mount namespace, and says where, and whether a mounted toolchain's mask changed.
pub fn mount(
    spec: &Spec,
    found: &[Installed],
    privilege: &Privilege,
    notes: &mut Vec<String>,
) -> Result<(Vec<HomeMount>, bool)> {
    let dir = spec.private.join("home");
    state::make_dir(&dir, &privilege.cell).step("make the private home")?;
    let (access, mut remasked) = (Access::Writable, false);
    let mut mounts = vec![HomeMount {
        from: dir.into(),
        at: spec.policy.home.in_cell(),
        backing: Backing::Private,
        access,
    }];
    for toolchain in found {
        let path = &*toolchain.path;
        let Ok(real) = privilege.open(&toolchain.real) else { continue };
        let layers = layers_of(spec, toolchain);
        let source = layers.join("view");
        fs::create_dir_all(&source).step("make room for a toolchain")?;

        // Another cell of this workspace may have mounted it.
        match path::open(&source).and_then(|view| mount::is_mount_root(&view)).step_on("mount", path)? {
            true => remasked |= refresh(spec, toolchain, privilege)?,
            false => mount_toolchain(toolchain, &real, &layers, spec, privilege).step_on("mount", path)?,
        }
        let view = path::open(&source).step_on("mount", path)?;
        if !is_overlay(&view).step_on("mount", path)? {
            notes.push(not_overlaid(path));
        }
        let backing =
            if mount::is_read_only(&view).step_on("mount", path)? { Backing::Real } else { Backing::Private };
        mounts.push(HomeMount { from: source.into(), at: path.into(), backing, access });
    }
    Ok((mounts, remasked))
}

pub fn not_overlaid(toolchain: &Path) -> String {
    format!("{} is read-only, as it cannot be overlaid here.", toolchain.display())
}

/// Hides what has appeared in a toolchain since it was mounted, and says whether anything had. The host then drops
/// the caches of the branches' overlays on it.
pub fn refresh(spec: &Spec, toolchain: &Installed, privilege: &Privilege) -> Result<bool> {
    let layers = layers_of(spec, toolchain);
    let Ok(view) = path::open(&layers.join("view")) else { return Ok(false) };
    let refresh = || {
        let changed =
            mount::is_mount_root(&view)? && is_overlay(&view)? && write_mask(toolchain, &layers, privilege)?;
        if changed {
            overlay::drop_cache(&overlay::context(&view)?)?;
        }
        io::Result::Ok(changed)
    };
    refresh().step_on("mount", &toolchain.path)
}

fn layers_of(spec: &Spec, toolchain: &Installed) -> PathBuf {
    spec.private.join("toolchains").join(short_name(&toolchain.path))
}

/// A file name that stands for a path.
pub fn short_name(path: &Path) -> String {
    blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex()[..16].into()
}

/// Whether it is our overlay. A read-only one is a bind of the real directory, on a machine whose root is an overlay.
pub fn is_overlay(view: &OwnedFd) -> io::Result<bool> {
    Ok(rustix::fs::fstatfs(view)?.f_type == OVERLAYFS && !mount::is_read_only(view)?)
}

/// Writes the layer that goes over the real directory, and says whether that changed it.
fn write_mask(toolchain: &Installed, layers: &Path, privilege: &Privilege) -> io::Result<bool> {
    fs::create_dir_all(layers.join("hidden"))?;
    let mask = path::open(&layers.join("hidden"))?;
    // The workspace's other cells write it too.
    let lock = mount::open_root(&mask)?;
    rustix::fs::flock(&lock, FlockOperation::LockExclusive)?;
    file_tree::sync(&mask, &toolchain.mask, &privilege.cell)
}

fn mount_toolchain(
    toolchain: &Installed,
    real: &OwnedFd,
    layers: &Path,
    spec: &Spec,
    privilege: &Privilege,
) -> io::Result<()> {
    let view = path::open(&layers.join("view"))?;
    let lowers = [Lower::Kept(layers.join("hidden").into()), Lower::Live];
    let overlay = write_mask(toolchain, layers, privilege)
        .and_then(|_| overlay::new(real, layers, &lowers, spec, privilege));
    if let Ok(overlay) = overlay {
        return mount::attach(overlay, view);
    }
    // Without an idmap it shows no more than any user could read.
    let tree = privilege
        .clone_owned(real, mount::READ_ONLY)
        .or_else(|_| mount::clone(real, mount::READ_ONLY, None))?;
    if toolchain.mask.is_empty() {
        return mount::attach(tree, view);
    }
    // Only what is attached can be cloned in parts.
    fs::create_dir_all(layers.join("whole"))?;
    mount::attach(&tree, path::open(&layers.join("whole"))?)?;
    mount::attach(mount::new("tmpfs", &[("mode", "555")], mount::WRITABLE)?, view)?;
    // The next cell would take a mount that it found here for a finished one.
    show_parts(toolchain, &tree, &layers.join("view"), &privilege.cell)
        .inspect_err(|_| _ = rustix::mount::unmount(layers.join("view"), UnmountFlags::DETACH))
}

/// Mounts each part of `real` that is shown in the empty directory `view`.
fn show_parts(toolchain: &Installed, real: &OwnedFd, view: &Path, user: &User) -> io::Result<()> {
    let points = MountPoints::New { root: &path::open(view)?, user, within: Backing::Scratch };
    for (path, node) in file_tree::walk("".as_ref(), &toolchain.mask) {
        let open = |kind| points.open(&Path::new("/").join(&path).into(), kind);
        match node {
            Node::Dir(_) => drop(open(FileType::Directory)?),
            Node::File(content) => fs::write(view.join(&path), content)?,
            Node::Real => {
                let Ok(part) = path::open_at(real, &path, OFlags::PATH | OFlags::NOFOLLOW) else { continue };
                mount::attach(mount::clone(&part, mount::READ_ONLY, None)?, open(path::kind(&part)?)?)?;
            }
            _ => {}
        }
    }
    Ok(())
}

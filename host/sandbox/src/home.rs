//! The private home, and the owner's toolchains under overlays that keep a cell's writes to itself.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_proto::Result;
use rustix::fs::{FlockOperation, FsWord, OFlags};
use rustix::mount::UnmountFlags;

use super::node::{self, Node};
use super::rights::Rights;
use super::toolchain::Found;
use super::{Step, mount, overlay, state};
use crate::order::Spec;

const OVERLAYFS: FsWord = 0x794c_7630;

/// Where the parts of a home are, in the launcher's mount namespace.
pub struct Home {
    pub dir: PathBuf,
    pub toolchains: Vec<Mounted>,
}

pub struct Mounted {
    /// Where commands see it.
    pub path: PathBuf,
    pub source: PathBuf,
    /// Mount points can be made in it. If not, it is the real directory, read-only.
    pub private: bool,
}

pub fn mount(spec: &Spec, found: &[Found], rights: &Rights, notes: &mut Vec<String>) -> Result<Home> {
    let dir = spec.private.join("home");
    state::make_dir(&dir, &rights.cell).step("make the private home")?;
    let mut toolchains = Vec::new();
    for toolchain in found {
        let path = &*toolchain.path;
        let Ok(real) = rights.open(&toolchain.real) else { continue };
        let layers = layers_of(spec, toolchain);
        let source = layers.join("view");
        fs::create_dir_all(&source).step("make room for a toolchain")?;

        // Another cell of this workspace may have mounted it.
        match mount::open(&source).and_then(|policy| mount::is_top(&policy)).step_on("mount", path)? {
            true => refresh(spec, toolchain, rights)?,
            false => mount_toolchain(toolchain, &real, &layers, spec, rights).step_on("mount", path)?,
        }
        let policy = mount::open(&source).step_on("mount", path)?;
        if !is_overlay(&policy).step_on("mount", path)? {
            notes.push(format!("{} is read-only, as it cannot be overlaid here.", path.display()));
        }
        let private = !mount::is_read_only(&policy).step_on("mount", path)?;
        toolchains.push(Mounted { path: path.into(), source, private });
    }
    Ok(Home { dir, toolchains })
}

/// Hides what has appeared in a toolchain since it was mounted, in every cell that has it.
pub fn refresh(spec: &Spec, toolchain: &Found, rights: &Rights) -> Result<()> {
    let layers = layers_of(spec, toolchain);
    let Ok(policy) = mount::open(&layers.join("view")) else { return Ok(()) };
    let refresh = || {
        if mount::is_top(&policy)? && is_overlay(&policy)? && write_mask(toolchain, &layers, rights)?.1 {
            overlay::forget_lookups(&policy)?;
        }
        io::Result::Ok(())
    };
    refresh().step_on("mount", &toolchain.path)
}

fn layers_of(spec: &Spec, toolchain: &Found) -> PathBuf {
    let name = blake3::hash(toolchain.path.as_os_str().as_encoded_bytes()).to_hex();
    spec.private.join("toolchains").join(&name[..16])
}

/// A read-only one is the owner's own, on a machine whose root is an overlay.
fn is_overlay(policy: &OwnedFd) -> io::Result<bool> {
    Ok(rustix::fs::fstatfs(policy)?.f_type == OVERLAYFS && !mount::is_read_only(policy)?)
}

/// The layer that goes over the real directory, and whether it had to be changed.
fn write_mask(toolchain: &Found, layers: &Path, rights: &Rights) -> io::Result<(OwnedFd, bool)> {
    fs::create_dir_all(layers.join("hidden"))?;
    let mask = mount::open(&layers.join("hidden"))?;
    // The workspace's other cells write it too.
    let lock = mount::open_top(&mask)?;
    rustix::fs::flock(&lock, FlockOperation::LockExclusive)?;
    let changed = node::sync(&mask, &toolchain.mask, &rights.cell)?;
    Ok((mask, changed))
}

fn mount_toolchain(
    toolchain: &Found,
    real: &OwnedFd,
    layers: &Path,
    spec: &Spec,
    rights: &Rights,
) -> io::Result<()> {
    let policy = mount::open(&layers.join("view"))?;
    let overlay = write_mask(toolchain, layers, rights)
        .and_then(|(mask, _)| overlay::new(real, layers, Some(mask), spec, rights));
    if let Ok(overlay) = overlay {
        return mount::attach(overlay, policy);
    }
    // Without an idmap it shows no more than any user could read.
    let tree =
        rights.clone_owned(real, mount::READ_ONLY).or_else(|_| mount::clone(real, mount::READ_ONLY, None))?;
    if toolchain.mask.is_empty() {
        return mount::attach(tree, policy);
    }
    // Only what is attached can be cloned in parts.
    fs::create_dir_all(layers.join("whole"))?;
    mount::attach(&tree, mount::open(&layers.join("whole"))?)?;
    mount::attach(mount::new("tmpfs", &[("mode", "555")], mount::WRITABLE)?, policy)?;
    // The next cell would take a mount that it found here for a finished one.
    show_parts(toolchain, &tree, &layers.join("view"))
        .inspect_err(|_| _ = rustix::mount::unmount(layers.join("view"), UnmountFlags::DETACH))
}

/// Mounts each part of `real` that is shown in the empty directory `policy`.
fn show_parts(toolchain: &Found, real: &OwnedFd, policy: &Path) -> io::Result<()> {
    for (path, node) in node::walk("".as_ref(), &toolchain.mask) {
        let point = policy.join(&path);
        match node {
            Node::Dir(_) => fs::create_dir(point)?,
            Node::File(content) => fs::write(point, content)?,
            Node::Real => {
                let Ok(part) = mount::open_at(real, &path, OFlags::PATH | OFlags::NOFOLLOW) else { continue };
                match mount::kind(&part)?.is_dir() {
                    true => fs::create_dir(&point)?,
                    false => fs::write(&point, "")?,
                }
                mount::attach(mount::clone(&part, mount::READ_ONLY, None)?, mount::open(&point)?)?;
            }
            _ => {}
        }
    }
    Ok(())
}

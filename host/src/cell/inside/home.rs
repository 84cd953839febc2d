//! The private home, and the owner's toolchains under overlays that keep a cell's writes to itself.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use execd_proto::Result;
use rustix::fs::OFlags;
use rustix::mount::UnmountFlags;

use super::rights::Rights;
use super::{Step, mount, overlay, state};
use crate::cell::toolchains::{self, Toolchain};
use crate::cell::{Spec, View};
use crate::place::{Place, Resolved};

/// Where the parts of a home are, in the launcher's mount namespace.
pub struct Home {
    pub dir: PathBuf,
    pub toolchains: Vec<Mounted>,
}

pub struct Mounted {
    /// Where commands see it.
    pub path: PathBuf,
    pub source: PathBuf,
    /// It is an overlay. If not, it is the real directory, read-only.
    pub private: bool,
}

pub fn mount(spec: &Spec, rights: &Rights, notes: &mut Vec<String>) -> Result<Home> {
    let dir = spec.private.join("home");
    state::make_dir(&dir, &rights.cell).step("make the private home")?;
    let mut toolchains = Vec::new();
    for toolchain in toolchains::candidates(&spec.view) {
        let path = &toolchain.path;
        let Some(real) = rights
            .owner
            .acting(|| {
                find(&toolchain, &spec.view, &spec.granted, &spec.secret)
                    .and_then(|real| mount::open(&real).ok())
            })
            .step_on("open", path)?
        else {
            continue;
        };
        let name = blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex();
        let layers = spec.private.join("toolchains").join(&name[..16]);
        let source = layers.join("view");
        fs::create_dir_all(&source).step("make room for a toolchain")?;

        // Another cell of this workspace may have mounted it.
        if !mount::open(&source).and_then(|view| mount::is_top(&view)).step_on("mount", path)? {
            mount_toolchain(&toolchain, &real, &layers, spec, rights).step_on("mount", path)?;
        }
        let private =
            !mount::open(&source).and_then(|view| mount::is_read_only(&view)).step_on("mount", path)?;
        if !private {
            notes.push(format!("{} is read-only, as it cannot be overlaid here.", path.display()));
        }
        toolchains.push(Mounted { path: toolchain.path, source, private });
    }
    Ok(Home { dir, toolchains })
}

/// The toolchain's directory, if the owner has it. A usual one may be a symlink to another disk.
pub fn find(
    Toolchain { path, moved, .. }: &Toolchain,
    view: &View,
    granted: &[Place],
    secret: &[Place],
) -> Option<PathBuf> {
    // A variable may name a place, such as a project's `.venv`, that another workspace's commands can replace.
    if !path.is_dir() || (*moved && path.is_symlink()) {
        return None;
    }
    let resolved = Resolved::of(path).ok()?;
    if resolved.link_within(view.writable_trees().chain(granted)).is_some() {
        return None;
    }
    let real = resolved.real;
    // The host's own files are masked by path, which would miss them under another name.
    let holds_secret = secret.iter().any(|secret| secret.starts_with(&real) || real.starts_with(secret));
    (toolchains::is_narrow(&real, view) && !holds_secret).then_some(real)
}

fn mount_toolchain(
    toolchain: &Toolchain,
    real: &OwnedFd,
    layers: &Path,
    spec: &Spec,
    rights: &Rights,
) -> io::Result<()> {
    let view = mount::open(&layers.join("view"))?;
    if let Ok(overlay) = overlay::new(real, layers, toolchain.credentials, spec, rights) {
        return mount::attach(overlay, view);
    }
    // Without an idmap it shows no more than any user could read.
    let tree =
        rights.clone_owned(real, mount::READ_ONLY).or_else(|_| mount::clone(real, mount::READ_ONLY, None))?;
    mount::attach(&tree, view)?;
    let masked = toolchain.credentials.iter().try_for_each(|name| {
        match mount::open_at(&tree, name, OFlags::PATH | OFlags::NOFOLLOW) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            credential => mount::mask(&credential?),
        }
    });
    // The next cell would take a mount that it found here for a finished one.
    masked.inspect_err(|_| _ = rustix::mount::unmount(layers.join("view"), UnmountFlags::DETACH))
}

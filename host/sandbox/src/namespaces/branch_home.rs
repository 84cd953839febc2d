//! A branch's own home and toolchains: an overlay on each of the workspace's.

use std::os::fd::OwnedFd;
use std::{fs, io};

use execd::committer;
use execd_policy::plan::{Access, Backing, HomeMount, Lower};
use execd_policy::{CellPath, HostPath};
use execd_proto::Result;

use super::{branch, frozen, home, overlay};
use crate::error::Step;
use crate::order::{BranchSpec, Spec};
use crate::restrict::userns::Privilege;
use crate::{mount, path};

/// One such overlay.
pub struct HomeLayer {
    /// Where commands see it.
    at: CellPath,
    /// The workspace's own.
    beneath: HostPath,
    /// Holds its upper and work directories, and its mount point.
    dir: HostPath,
    is_cache: bool,
}

/// Mounts them in this process's mount namespace, and puts them in the place of the workspace's `mounts`. A toolchain
/// that gets no overlay becomes read-only. The home must get one, and comes first.
pub fn mount(
    mounts: &mut [HomeMount],
    spec: &Spec,
    branch: &BranchSpec,
    privilege: &Privilege,
    notes: &mut Vec<String>,
) -> Result<Vec<HomeLayer>> {
    let mut layers = Vec::new();
    for shared in mounts {
        let layer = HomeLayer::on(shared, branch);
        if layers.is_empty() {
            layer
                .mount(spec, privilege)
                .map_err(|error| branch::cannot_overlay("the private home", &error))?;
        } else if !path::open(&shared.from)
            .and_then(|it| home::is_overlay(&it))
            .step_on("mount", &shared.at)?
        {
            shared.access = Access::Sealed;
            continue;
        } else if layer.mount(spec, privilege).is_err() {
            // Overlays stack two deep at most, and the real directory may be on one.
            notes.push(home::not_overlaid(&shared.at));
            shared.access = Access::Sealed;
            continue;
        }
        (shared.from, shared.backing) = (layer.view(), Backing::Private);
        layers.push(layer);
    }
    Ok(layers)
}

/// A detached overlay on a toolchain that has come since the branch's cell was built. The committer takes it in when it
/// next starts.
pub fn late(
    shared: &HomeMount,
    spec: &Spec,
    branch: &BranchSpec,
    privilege: &Privilege,
) -> io::Result<OwnedFd> {
    if !home::is_overlay(&path::open(&shared.from)?)? {
        return Err(io::ErrorKind::ReadOnlyFilesystem.into());
    }
    HomeLayer::on(shared, branch).detached(spec, privilege)
}

impl HomeLayer {
    fn on(shared: &HomeMount, branch: &BranchSpec) -> Self {
        let dir = branch.layers.join(format!("home-{}", home::short_name(&shared.at))).into();
        Self { at: shared.at.clone(), beneath: shared.from.clone(), dir, is_cache: shared.is_cache }
    }

    pub fn view(&self) -> HostPath {
        self.dir.join("view").into()
    }

    fn mount(&self, spec: &Spec, privilege: &Privilege) -> io::Result<()> {
        mount::attach(self.detached(spec, privilege)?, path::open(&self.view())?)
    }

    fn detached(&self, spec: &Spec, privilege: &Privilege) -> io::Result<OwnedFd> {
        fs::create_dir_all(self.view())?;
        let forked = frozen::forked_home(spec, &self.at)?;
        let lowers = Vec::from_iter(forked.into_iter().chain([self.beneath.clone()]).map(Lower::Kept));
        overlay::new(&path::open(&self.beneath)?, &self.dir, &lowers, self.is_cache, spec, privilege)
    }

    pub fn open_for_committer(&self) -> io::Result<committer::Layer> {
        Ok(committer::Layer {
            path: self.at.to_path_buf(),
            real: self.at.to_path_buf(),
            base: mount::open_detached(&self.beneath, mount::WRITABLE)?,
            upper: mount::open_detached(&self.dir.join("upper"), mount::READ_ONLY)?,
            merged: mount::open_detached(&self.view(), mount::WRITABLE)?,
        })
    }
}

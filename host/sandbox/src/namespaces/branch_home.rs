//! A branch's own home and toolchains: an overlay on each of the workspace's.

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
    pub beneath: HostPath,
    /// Holds its upper and work directories, and its mount point.
    dir: HostPath,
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
        let dir = branch.layers.join(format!("home-{}", home::short_name(&shared.at))).into();
        let layer = HomeLayer { at: shared.at.clone(), beneath: shared.from.clone(), dir };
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

impl HomeLayer {
    pub fn view(&self) -> HostPath {
        self.dir.join("view").into()
    }

    fn mount(&self, spec: &Spec, privilege: &Privilege) -> io::Result<()> {
        fs::create_dir_all(self.view())?;
        let forked = frozen::forked_home(spec, &self.at)?;
        let lowers = Vec::from_iter(forked.into_iter().chain([self.beneath.clone()]).map(Lower::Kept));
        let overlay = overlay::new(&path::open(&self.beneath)?, &self.dir, &lowers, spec, privilege)?;
        mount::attach(overlay, path::open(&self.view())?)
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

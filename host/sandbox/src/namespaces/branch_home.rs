//! A branch's own home and toolchains, or its own root in an image: an overlay on each of the workspace's.

use std::os::fd::OwnedFd;
use std::{fs, io};

use execd::committer;
use execd_policy::plan::{Access, HomeMount, Lower};
use execd_policy::{CellPath, HostPath, Image};
use execd_proto::Result;

use super::{branch, frozen, home, image, overlay};
use crate::error::Step;
use crate::order::{BranchSpec, Spec};
use crate::restrict::userns::Privilege;
use crate::{mount, path};

/// One such overlay.
pub struct HomeLayer {
    /// Where commands see it, or an image's `root_name`.
    at: CellPath,
    /// The workspace's own.
    beneath: HostPath,
    /// Holds its upper and work directories, and its mount point.
    dir: HostPath,
    of: overlay::Of,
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
        let layer = HomeLayer::on(shared, spec, branch);
        if layers.is_empty() {
            let what = if spec.policy.image.is_some() { "the image" } else { "the private home" };
            layer.mount(spec, privilege).map_err(|error| branch::cannot_overlay(what, &error))?;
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
        // Each that is left is writable, so its backing stays.
        shared.from = layer.view();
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
    HomeLayer::on(shared, spec, branch).detached(spec, privilege)
}

/// What a pinned branch has in place of the workspace's root, top first.
fn pinned(spec: &Spec, image: &Image) -> io::Result<Option<[HostPath; 2]>> {
    Ok(frozen::pinned_root(spec, image)?.map(|changes| [changes, image.rootfs.clone()]))
}

/// What a committer needs of an image, besides its layer.
pub fn open_image(spec: &Spec, image: &Image) -> io::Result<committer::ImageRoot> {
    let open = |dirs: [HostPath; 2]| mount::open_root(&overlay::stack(dirs.into_iter(), overlay::Of::Image)?);
    Ok(committer::ImageRoot {
        changes: image::open_changes(spec)?,
        pinned: pinned(spec, image)?.map(open).transpose()?,
    })
}

impl HomeLayer {
    fn on(shared: &HomeMount, spec: &Spec, branch: &BranchSpec) -> Self {
        let (at, of) = match &spec.policy.image {
            Some(image) => (image.root_name(), overlay::Of::Image),
            None => (shared.at.clone(), overlay::Of::tools(shared.is_cache)),
        };
        let dir = branch.layers.join(format!("home-{}", home::short_name(&at))).into();
        Self { at, beneath: shared.from.clone(), dir, of }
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
        let pinned = spec.policy.image.as_ref().map(|image| pinned(spec, image)).transpose()?.flatten();
        let beneath = pinned.map_or_else(|| vec![self.beneath.clone()], Vec::from);
        let lowers = Vec::from_iter(forked.into_iter().chain(beneath).map(Lower::Kept));
        overlay::new(&path::open(&self.beneath)?, &self.dir, &lowers, self.of, spec, privilege)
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

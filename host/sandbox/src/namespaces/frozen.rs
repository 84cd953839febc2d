//! The frozen layers that a branch stands on, and scanning git as a pinned branch or a fork has it.

use std::io;
use std::path::Path;

use execd::committer::home_name;
use execd_policy::plan::Frozen;
use execd_policy::{CellPath, HostPath, Image};
use execd_proto::Result;
use rustix::fs::CWD;

use super::overlay;
use crate::error::Step;
use crate::order::{FrozenSpec, Spec};
use crate::restrict::userns::Privilege;
use crate::scan::{self, Pending, StatCache, git};
use crate::sys::Alone;
use crate::{mount, path};

pub fn of(spec: &Spec) -> Option<Frozen> {
    let FrozenSpec { dir: all, name, pinned, .. } = spec.branch.as_ref()?.frozen.as_ref()?;
    let dir = all.join(name.as_ref()?);
    let has_git = !matches!(path::open_existing(CWD, dir.join("git")), Ok(None));
    Some(Frozen { dir: dir.into(), pinned: *pinned, has_git, fork: fork_layer(spec) })
}

fn fork_layer(spec: &Spec) -> Option<HostPath> {
    let FrozenSpec { dir, fork, .. } = spec.branch.as_ref()?.frozen.as_ref()?;
    Some(dir.join(fork.as_ref()?).into())
}

/// What a fork's parent had written in the home or toolchain that commands see `at` a path, if it had that one.
pub fn forked_home(spec: &Spec, at: &CellPath) -> io::Result<Option<HostPath>> {
    let Some(dir) = fork_layer(spec).map(|layer| layer.join(home_name(at))) else { return Ok(None) };
    Ok(path::open_existing(CWD, &dir)?.map(|_| dir.into()))
}

/// The copy of the workspace's changes to its image that a pinned branch stands on. A branch that is being made may
/// stand on a layer without one.
pub fn pinned_root(spec: &Spec, image: &Image) -> io::Result<Option<HostPath>> {
    let Some(Frozen { dir, .. }) = of(spec).filter(|it| it.pinned) else { return Ok(None) };
    let dir = dir.join(home_name(&image.root_name()));
    Ok(path::open_existing(CWD, &dir)?.map(|_| dir.into()))
}

/// Starts a scan that finds the frozen copies at the real directories' paths. So it redacts the logins that the
/// branch has, and learns nothing of what the owner has done since.
pub fn scan_git(
    alone: &Alone,
    Spec { owner, policy, .. }: &Spec,
    frozen: &Frozen,
    purpose: git::Purpose,
) -> Result<Pending<git::Scan>> {
    let show = |frozen: &Frozen, copies: &[(HostPath, &str)]| {
        let privilege = Privilege::take(alone, owner, Vec::new())?;
        copies.iter().try_for_each(|(real, name)| {
            let copy =
                overlay::stack(frozen.copies(name), overlay::Of::Files).step("open the frozen layer")?;
            mount::attach(copy, privilege.open(real)?).step_on("mount", real)
        })
    };
    let (mut copies, mut layout) = (vec![(policy.root.clone(), "tree")], None);
    if frozen.has_git || (frozen.fork.is_some() && has_git_file(frozen)) {
        // Commands wrote a fork's layer, and may have wrecked the repository that `.git` leads to.
        let owners = Frozen { fork: None, ..frozen.clone() };
        let find = || git::Layout::of(policy, &mut StatCache::default());
        let found = scan::start_after(alone, owner, || show(&owners, &copies), find)?.wait()?;
        copies.extend(found.shared.clone().filter(|_| frozen.has_git).map(|dir| (dir, "git")));
        copies.sort();
        layout = found.common.is_some().then_some(found);
    }
    let is_frozen = |path: &Path| copies.iter().any(|(real, _)| path.starts_with(real));
    let scan = || if frozen.fork.is_some() { git::scan_fork(purpose, layout) } else { git::scan(purpose) };
    scan::start_after(alone, owner, || show(frozen, &copies), || scan().unwatched(is_frozen))
}

/// Whether `.git` only leads to the repository.
fn has_git_file(frozen: &Frozen) -> bool {
    let found = path::open_existing(CWD, frozen.dir.join("tree/.git")).ok().flatten();
    found.is_some_and(|it| !path::kind(it).is_ok_and(|kind| kind.is_dir()))
}

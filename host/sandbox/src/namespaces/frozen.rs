//! The frozen layer that a branch stands on, and scanning git as a pinned branch has it.

use std::path::Path;

use execd_policy::HostPath;
use execd_policy::plan::Frozen;
use execd_proto::Result;
use rustix::fs::CWD;

use crate::error::Step;
use crate::order::{FrozenSpec, Spec};
use crate::restrict::userns::Privilege;
use crate::scan::{self, Pending, StatCache, git};
use crate::sys::Alone;
use crate::{mount, path};

pub fn of(spec: &Spec) -> Option<Frozen> {
    let FrozenSpec { dir, name, pinned } = spec.branch.as_ref()?.frozen.as_ref()?;
    let dir = dir.join(name.as_ref()?);
    let has_git = !matches!(path::open_existing(CWD, dir.join("git")), Ok(None));
    Some(Frozen { dir: dir.into(), pinned: *pinned, has_git })
}

/// Starts a scan that finds the frozen copies at the real directories' paths. So it redacts the logins that the
/// branch has, and learns nothing of what the owner has done since.
pub fn scan_git(
    alone: &Alone,
    Spec { owner, policy, .. }: &Spec,
    frozen: &Frozen,
    purpose: git::Purpose,
) -> Result<Pending<git::Scan>> {
    let show = |copies: &[(HostPath, &str)]| {
        let privilege = Privilege::take(alone, owner, Vec::new())?;
        copies.iter().try_for_each(|(real, name)| {
            let copy = mount::bind(&frozen.dir.join(name), mount::READ_ONLY).step("open the frozen layer")?;
            mount::attach(copy, privilege.open(real)?).step_on("mount", real)
        })
    };
    let mut copies = vec![(policy.root.clone(), "tree")];
    if frozen.has_git {
        let find = || git::Layout::of(policy, &mut StatCache::default()).shared;
        let shared = scan::start_after(alone, owner, || show(&copies), find)?.wait()?;
        copies.extend(shared.map(|dir| (dir, "git")));
        copies.sort();
    }
    let is_frozen = |path: &Path| copies.iter().any(|(real, _)| path.starts_with(real));
    scan::start_after(alone, owner, || show(&copies), || git::scan(purpose).unwatched(is_frozen))
}

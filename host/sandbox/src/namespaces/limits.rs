//! Putting a cell under its limits.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use execd::Bounds;
use execd_proto::Result;

use crate::error::Step;
use crate::mount;
use crate::order::{CgroupSpec, Spec};
use crate::user::{self, User};

/// Moves the launcher to where execd belongs, and gives what execd is to put its commands under.
pub fn enter(spec: &Spec, cell: &User) -> Result<Option<Bounds>> {
    let Some(CgroupSpec { workspace, commands, prefix }) = &spec.cgroup else {
        let pids = spec.policy.limits.pids;
        return Ok(Some(Bounds::Processes(if pids == 0 { Bounds::default_pids() } else { pids })));
    };
    if user::privileged() {
        // This lets execd make cgroups, and move its children there. The files with the limits stay root's.
        for path in [&**commands, &workspace.join("cgroup.procs")] {
            std::os::unix::fs::chown(path, Some(cell.uid), Some(cell.gid)).step_on("hand over", path)?;
        }
    }
    enter_cgroup(&workspace.join("execd")).step("enter the workspace's cgroup")?;
    let parent = mount::open_detached(commands, mount::WRITABLE).step("open the commands' cgroup")?;
    Ok(Some(Bounds::Cgroup { parent, prefix: prefix.clone() }))
}

/// The directory outside the cell's tree that execd needs for these bounds.
pub fn directory(bounds: Option<&Bounds>) -> Option<BorrowedFd<'_>> {
    if let Bounds::Cgroup { parent, .. } = bounds? { Some(parent.as_fd()) } else { None }
}

/// Moves the calling process into a cgroup.
pub fn enter_cgroup(cgroup: &std::path::Path) -> io::Result<()> {
    std::fs::write(cgroup.join("cgroup.procs"), "0")
}

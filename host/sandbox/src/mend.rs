//! Bringing a live cell up to date with the owner's files.

use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;

use execd_proto::{Error, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::rights::Rights;
use super::survey::{self, Pending};
use super::{GIT_SETTINGS, Step, confined, git, home, report, toolchain};
use crate::order::{Mend, Report, Spec};
use crate::stamps::Stamps;
use crate::sys::Alone;

type Surveys = (Pending<(Vec<toolchain::Found>, Stamps)>, Pending<git::Survey>);

/// Starts both surveys for a cell with mounts, which run side by side.
pub fn start_surveys(alone: &Alone, spec: &Spec, started: Option<SystemTime>) -> Result<Surveys> {
    let Spec { owner, policy, granted, host_paths, .. } = spec;
    let (settings, in_place) = (GIT_SETTINGS.as_ref(), spec.branch.is_none());
    let git = survey::start(alone, owner, || {
        git::survey(git::Purpose { policy, granted, settings, in_place, started })
    })?;
    Ok((survey::start(alone, owner, || toolchain::survey(policy, granted, host_paths))?, git))
}

/// `fds` are the home's namespaces and the cell's mount namespace, if it has any.
pub fn mend(alone: &Alone, order: &Mend, mut fds: Vec<OwnedFd>, channel: &OwnedFd) -> Result<()> {
    let spec = &order.spec;
    if let Some(settings) = &order.git_settings {
        return report(channel, &Report::Surveyed(confined::mend(alone, spec, settings)?), &[]);
    }
    let (toolchains, git) = start_surveys(alone, spec, Some(order.started))?;
    let ((toolchains, stamps), git) = (toolchains.wait()?, git.wait()?);

    let cell = fds.pop().ok_or_else(|| Error::internal("the cell's namespace was lost"))?;
    let rights = Rights::take(alone, &spec.owner, fds)?;
    toolchains.iter().try_for_each(|toolchain| home::refresh(spec, toolchain, &rights))?;
    move_into_link_name_space(cell.as_fd(), Some(LinkNameSpaceType::Mount)).step("enter the cell")?;
    git.furnish(&rights.cell)?;
    git.protect(&spec.policy, &rights.cell)?;
    report(channel, &Report::Surveyed(git.summary(stamps)), &[])
}

//! The `namespaces` backend, and `runsc` on top of it: [`build()`] makes a cell, and the rest change a live one.

mod branch;
mod branch_home;
mod build;
mod device;
mod fork_scan;
mod frozen;
pub mod git_config;
mod git_copies;
pub mod git_protect;
pub mod grants;
pub mod gvisor;
mod home;
mod image;
pub mod limits;
pub mod masks;
mod open_files;

pub mod overlay;
pub mod secrets;
mod tools;
mod tree;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;

use execd::committer::GIT_SETTINGS;
use execd_proto::Result;
use rustix::process::Signal;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub use self::build::{Process, build, build_recorder};
use crate::error::Step;
use crate::handshake;
use crate::mount::attic::Attic;
use crate::order::{Built, Refresh, Report, Scanned, Spec, report};
use crate::restrict::userns::Privilege;
use crate::scan::{self, Pending, git, toolchains};
use crate::sys::Alone;
use crate::user::{self, User};

/// The cell whose mount namespace this process is in.
pub struct Cell {
    /// Who commands run as.
    user: User,
    attic: Attic,
}

/// Enters a live cell by the descriptors of an order. On the way it runs `outside` in the home's namespaces, where
/// the machine's files can be reached.
fn enter<T>(
    alone: &Alone,
    owner: &User,
    fds: Vec<OwnedFd>,
    outside: impl FnOnce(&Privilege) -> Result<T>,
) -> Result<(Cell, T)> {
    let [user, home, cell, attic] = handshake::exactly(fds).step("enter the cell")?;
    let privilege = Privilege::take(alone, owner, vec![user, home])?;
    let done = outside(&privilege)?;
    move_into_link_name_space(cell.as_fd(), Some(LinkNameSpaceType::Mount)).step("enter the cell")?;
    Ok((Cell { user: privilege.cell, attic: Attic(attic) }, done))
}

/// Does `work` on the mounts of a live cell.
pub fn change(
    alone: &Alone,
    owner: &User,
    fds: Vec<OwnedFd>,
    channel: &OwnedFd,
    work: impl FnOnce(&Cell) -> Result<()>,
) -> Result<()> {
    work(&enter(alone, owner, fds, |_| Ok(()))?.0)?;
    report(channel, &Report::Done, &[])
}

/// Brings a live cell up to date with the owner's files.
pub fn refresh(alone: &Alone, order: &Refresh, fds: Vec<OwnedFd>, channel: &OwnedFd) -> Result<()> {
    let spec = &order.spec;
    let (found, git) = start_scans(alone, spec, Some(order.started))?;
    let (mut found, git) = (found.wait()?, git.wait()?);
    let (cell, (home, staged)) = enter(alone, &spec.owner, fds, |privilege| {
        let home = home::mount(spec, &mut found, privilege, &mut Vec::new())?;
        let staged = tools::stage(&mut found, Some((&home, &order.toolchains)), spec, privilege);
        Ok((home, staged))
    })?;
    let placed = staged.place(&mut found, spec, &cell);
    git_protect::install_settings(&git, &cell)?;
    git_protect::apply(alone, spec, &git, &cell)?;
    let toolchains = order.toolchains.clone().into_iter().chain(placed.toolchains).collect();
    let scanned = Scanned { toolchains, ..git.summary(found) };
    let contexts = Vec::from_iter(home.contexts.iter().chain(&placed.contexts).map(AsFd::as_fd));
    report(channel, &Report::Scanned((scanned, home.report)), &contexts)
}

type Scans = (Pending<toolchains::Tools>, Pending<git::Scan>);

/// Starts both scans, which run side by side.
fn start_scans(alone: &Alone, spec: &Spec, started: Option<SystemTime>) -> Result<Scans> {
    let Spec { owner, policy, granted, host_paths, wanted, .. } = spec;
    let (settings, in_place) = (GIT_SETTINGS.as_ref(), spec.branch.is_none());
    let purpose =
        git::Purpose { policy, granted, settings, in_place, has_helper: spec.has_git_helper(), started };
    let git = match (fork_scan::find(spec), frozen::of(spec).filter(|it| it.pinned)) {
        (Some(kept), _) => Pending::Known(kept),
        (_, Some(frozen)) => frozen::scan_git(alone, spec, &frozen, purpose)?,
        _ => scan::start(alone, owner, || git::scan(purpose))?,
    };
    if policy.image.is_some() {
        return Ok((Pending::Known(toolchains::Tools::default()), git));
    }
    let purpose =
        toolchains::Purpose { policy, granted, host_paths, wanted, is_rootless: !user::privileged() };
    Ok((scan::start(alone, owner, || toolchains::scan(purpose))?, git))
}

/// What the host needs in order to change a cell later: its mount namespace, mount table and attic.
struct Handles([OwnedFd; 3]);

impl Cell {
    fn into_handles(self) -> Result<Handles> {
        let open = |path| File::open(path).map(OwnedFd::from).step(format_args!("open {path}"));
        Ok(Handles([open("/proc/self/ns/mnt")?, open("/proc/self/mountinfo")?, self.attic.0]))
    }
}

impl Handles {
    /// Closes them here, so that nothing in the cell has a way into the attic.
    fn report(self, built: Built, channel: &OwnedFd) -> Result<()> {
        report(channel, &Report::Built(built), &self.0.each_ref().map(AsFd::as_fd))
    }
}

/// A change of credentials clears PR_SET_PDEATHSIG, so call this after. Had the host died already, the next report
/// would fail.
pub fn die_with_host() -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("tie the cell to the host")
}

/// Puts /dev/null in the place of stdin and stdout.
fn silence() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}

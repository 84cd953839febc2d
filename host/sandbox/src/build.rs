//! Building a cell: one straight sequence that fails closed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use execd::committer::Layers;
use execd_policy::{Backend, DirectoryId, ResolvedPolicy, toolchains};
use execd_proto::Result;
use rustix::io::{DupFlags, dup3};
use rustix::process::{DumpableBehavior, PidfdFlags, Signal, getpid, pidfd_open};
use rustix::thread::UnshareFlags;

use super::branch::Overlays;
use super::home::{self, Home};
use super::rights::Rights;
use super::{
    GIT_SETTINGS, Step, WORKER, accounts, git, gvisor, landlock, limits, mend, mount, network, obstacle,
    report, seccomp, state, tree,
};
use crate::order::{Built, Report, Spec};
use crate::sys::Alone;

pub const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What a process has become when [`build`] returns in it.
pub enum Part {
    Launcher,
    Execd(execd::Options),
    /// An execd of the `landlock` backend.
    Confined(execd::Options),
    /// The journal is held only for its lock.
    Committer(Layers, execd::Options, OwnedFd),
}

/// What a cell shows, gathered before the fork.
pub struct Parts<'a> {
    pub spec: &'a Spec,
    pub git: git::Survey,
    /// Absent for a committer, which must run nothing that a command could have left there.
    pub home: Option<Home>,
    pub overlays: Option<Overlays>,
}

/// Returns in the launcher, in the cell's first process, and for a branch in its committer. `fds` are the committer's
/// channel if there is one, then the home's namespaces if it is mounted already.
pub fn build(
    alone: &Alone,
    spec: &Spec,
    mut fds: Vec<OwnedFd>,
    channel: &mut OwnedFd,
    mut journal: OwnedFd,
) -> Result<Part> {
    let policy = &spec.policy;
    let committer_channel = (spec.branch.is_some() && !fds.is_empty()).then(|| fds.remove(0));
    let mut notes = Vec::new();

    let (toolchains, git) = mend::start_surveys(alone, spec, None)?;
    let rights = Rights::take(alone, &spec.owner, fds)?;
    open_journal(spec, &rights, &mut journal).step("open the journal")?;
    let (toolchains, stamps) = toolchains.wait()?;
    let home = Some(home::mount(spec, &toolchains, &rights, &mut notes)?);
    let home_namespace = File::open("/proc/self/ns/mnt").step("open the mount namespace")?;
    report(channel, &Report::Home, &[rights.user_namespace(), home_namespace.as_fd()])?;
    drop(home_namespace);

    let git = git.wait()?;
    notes.extend(git.notes());
    let directory = rights.owner.acting(|| DirectoryId::of(&policy.root)).step("find the workspace")?;
    let mut parts = Parts { spec, git, home, overlays: None };

    if let (Some(branch), Some(committer_channel)) = (&spec.branch, committer_channel) {
        alone.unshare(UnshareFlags::NEWNS).map_err(obstacle::no_namespaces)?;
        let overlays = Overlays::mount(spec, branch, parts.git.layout.shared.as_deref(), &rights)?;
        if fork_cell(alone, libc::CLONE_NEWNET)? {
            dup3(committer_channel, channel, DupFlags::CLOEXEC).step("take the committer's channel")?;
            announce(channel)?;
            let site = overlays.site(branch, &rights)?;
            let options = enter(&Parts { home: None, overlays: Some(overlays), ..parts }, &rights)?;
            let layers = [&site.tree].into_iter().chain(&site.git);
            let mut reachable: Vec<_> =
                layers.flat_map(|layer| [layer.base.as_fd(), layer.upper.as_fd()]).collect();
            reachable.push(site.state.as_fd());
            seal(rights, &reachable, Built::default(), channel)?;
            return Ok(Part::Committer(site, options, journal));
        }
        parts.overlays = Some(overlays);
    }
    let bounds = limits::enter(spec, &rights.cell)?;
    let network = network::Handover::new().step("make a socket")?;
    if !fork_cell(alone, 0)? {
        network.make(alone);
        return Ok(Part::Launcher);
    }
    announce(channel)?;
    let mut options = enter(&parts, &rights)?;
    options.env.extend(execd_policy::net::variables::for_cell().filter(|_| spec.backend != Backend::Runsc));
    options.env.extend(owners_environment(&spec.policy, accounts::name_of(&rights.cell)));
    parts.git.protect(policy, &rights.cell)?;
    let network = network.join()?;
    let built = Built { protections: Vec::new(), notes, directory, surveyed: parts.git.summary(stamps) };
    if spec.backend == Backend::Runsc {
        let runsc = gvisor::seal(alone, rights, policy, options, journal, built, channel)?;
        network.report(channel)?;
        runsc.take_over();
    }
    execd::program::offer_commands_to_oom_killer();
    let reachable: Vec<_> = [journal.as_fd()].into_iter().chain(limits::directory(bounds.as_ref())).collect();
    seal(rights, &reachable, built, channel)?;
    network.report(channel)?;
    Ok(Part::Execd(execd::Options { journal: Some(journal), bounds, ..options }))
}

/// Opens the journal as a mount of its own, which has no name in the cell and no `..`.
fn open_journal(spec: &Spec, rights: &Rights, into: &mut OwnedFd) -> io::Result<()> {
    let journal = state::journal(&spec.journal, &rights.cell, |dir| mount::sealed_off(dir, mount::WRITABLE))?;
    Ok(dup3(journal, into, DupFlags::CLOEXEC)?)
}

/// Makes the first process of new namespaces, and says whether this is it. The host becomes its parent, so no
/// launcher need stay to wait.
fn fork_cell(alone: &Alone, more: libc::c_int) -> Result<bool> {
    let namespaces = libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | more;
    Ok(alone
        .fork(namespaces | libc::CLONE_PARENT | libc::SIGCHLD)
        .map_err(obstacle::no_namespaces)?
        .is_none())
}

/// Gives the host its hold on this process, before anything else can fail.
fn announce(channel: &OwnedFd) -> Result<()> {
    let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).step("open a pidfd")?;
    report(channel, &Report::Born, &[pidfd.as_fd()])?;
    rustix::process::setsid().map(drop).step("leave the host's session")
}

/// Moves into the cell's filesystem, and gives the options for serving it.
fn enter(parts: &Parts, rights: &Rights) -> Result<execd::Options> {
    let has_worker = tree::enter(parts, rights)?;
    let git_config = format!("{GIT_SETTINGS}/{}", git::CONFIG);
    let usual = [("PATH", USUAL_PATH), ("LANG", "C.UTF-8"), ("GIT_CONFIG_SYSTEM", &git_config)];
    Ok(execd::Options {
        root: parts.spec.policy.root.to_path_buf(),
        journal: None,
        hosted: true,
        bounds: None,
        env: usual.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
        fixed_env: parts.spec.policy.policy_env.keys().cloned().collect(),
        path_rules: parts.spec.policy.path_rules()?,
        monitoring: if parts.overlays.is_some() { execd::Monitoring::Off } else { execd::Monitoring::Watch },
        confine: Some(Box::new(seccomp::restrict_commands)),
        worker: has_worker.then(|| WORKER.into()),
    })
}

/// Gives up every privilege, closes the walls, and reports the cell built. `reachable` are the directories
/// outside its tree that this process may use.
fn seal(rights: Rights, reachable: &[BorrowedFd], mut built: Built, channel: &OwnedFd) -> Result<()> {
    let mounts = own_mounts()?;

    rights.give_up()?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).step("forbid tracing")?;
    tie_to_host()?;
    rustix::thread::set_name(c"execd").step("name the process")?;
    built.protections = ["namespaces", "no_capabilities", "seccomp"].map(String::from).into();
    built.protections.extend(landlock::restrict(reachable)?);
    seccomp::restrict_cell().step("apply seccomp")?;

    report(channel, &Report::Built(built), &mounts.each_ref().map(AsFd::as_fd))
}

/// The mount namespace and its table, by which the host mends the cell.
pub fn own_mounts() -> Result<[File; 2]> {
    let namespace = File::open("/proc/self/ns/mnt").step("open the mount namespace")?;
    Ok([namespace, File::open("/proc/self/mountinfo").step("open the mount table")?])
}

/// A change of credentials undoes this, so it comes after. Had the host died already, the next report would fail.
pub fn tie_to_host() -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("tie the cell to the host")
}

pub fn owners_environment(policy: &ResolvedPolicy, name: Option<String>) -> BTreeMap<String, String> {
    let mut env = policy.env.clone();
    env.retain(|name, _| !toolchains::GIT_CONFIG.contains(&name.as_str()));
    env.insert("HOME".into(), policy.home.to_string_lossy().into());
    env.extend(
        name.iter().flat_map(|name| ["USER", "LOGNAME"].map(|variable| (variable.into(), name.clone()))),
    );
    env.extend(policy.policy_env.clone());
    env
}

//! Building a cell: one straight sequence that fails closed.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use execd::committer::{GIT_SETTINGS, InPlace, Layers};
use execd_policy::net::variables;
use execd_policy::plan::{Evidence, HomeMount, MountPlan, Source, WORKER};
use execd_policy::{Backend, DirectoryId, HostPath};
use execd_proto::Result;
use rustix::io::{DupFlags, dup3};
use rustix::process::{DumpableBehavior, PidfdFlags, getpid, pidfd_open};
use rustix::thread::UnshareFlags;

use super::{
    Cell, branch, branch_home, die_with_host, fork_scan, git_protect, gvisor, home, image, limits, overlay,
    start_scans, tools, tree,
};
use crate::error::Step;
use crate::order::{Built, Report, Scanned, Spec, report};
use crate::restrict::helper::Helper;
use crate::restrict::userns::{Privilege, UserNamespace};
use crate::restrict::{diagnose, landlock, syscalls};
use crate::scan::toolchains::Tools;
use crate::scan::{self, Pending, git};
use crate::sys::Alone;
use crate::{environment, mount, network, state};

/// What a process has become when [`build`] returns in it.
pub enum Process {
    Launcher,
    Execd(execd::Options),
    /// The journal is held only for its lock.
    Committer(Box<Layers>, execd::Options, OwnedFd),
}

/// Returns in the launcher, in the cell's first process, and for a branch in its committer. `fds` are the helper's
/// socket, the committer's channel if there is one, then the home's namespaces if it is mounted already.
pub fn build(
    alone: &Alone,
    spec: &Spec,
    mut fds: Vec<OwnedFd>,
    channel: &mut OwnedFd,
    mut journal: OwnedFd,
) -> Result<Process> {
    let policy = &spec.policy;
    let host = (!fds.is_empty()).then(|| fds.remove(0)).filter(|_| spec.has_git_helper());
    let committer_channel = (spec.branch.is_some() && !fds.is_empty()).then(|| fds.remove(0));
    let mut notes = Vec::new();

    spec.branch.iter().try_for_each(|branch| branch::refuse_shared_group(&policy.root, branch))?;
    let (found, git) = start_scans(alone, spec, None)?;
    let privilege = Privilege::take(alone, &spec.owner, fds)?;
    open_journal(spec, &privilege, &mut journal).step("open the journal")?;
    let mut found = found.wait()?;
    let home = home::mount(spec, &mut found, &privilege, &mut notes)?;
    let toolchains = home.toolchains().map(|(names, _)| names).collect();
    if committer_channel.is_some() {
        network::enter_empty(alone, &spec.private).step("leave the network")?;
    }
    let mut home = report_home(home, &privilege, channel)?;
    let mut home_layers = Vec::new();
    if let Some(branch) = &spec.branch {
        alone.unshare(UnshareFlags::NEWNS).map_err(diagnose::no_namespaces)?;
        home_layers = branch_home::mount(&mut home, spec, branch, &privilege, &mut notes)?;
    }

    let git = match git {
        Pending::Known(kept) => kept,
        scanning => scanning.wait().inspect(|git| fork_scan::keep(spec, git))?,
    };
    notes.extend(git.notes());
    let directory = privilege.owner.acting(|| DirectoryId::of(&policy.root)).step("find the workspace")?;
    let evidence = tree::evidence(spec, &privilege.owner, &git, home);
    let plan = MountPlan::new(policy, &evidence)?;

    if let (Some(branch), Some(committer_channel)) = (&spec.branch, committer_channel) {
        let is_new = branch::is_new(branch);
        let mounted = branch::mount(&plan.layers, spec, branch, &privilege)?;
        branch::report_overlays(&plan.layers, &home_layers, is_new, channel)?;
        if fork_cell(alone, 0)? {
            dup3(committer_channel, channel, DupFlags::CLOEXEC).step("take the committer's channel")?;
            announce(channel)?;
            let layers = branch::open_for_committer(
                &plan.layers,
                &home_layers,
                spec,
                branch,
                &git.layout,
                mounted,
                &privilege,
            )?;
            let plan = MountPlan::new(policy, &Evidence { home: Vec::new(), ..evidence })?;
            let (cell, options) = enter(&plan, spec, &git, &privilege)?;
            seal(cell, privilege, beside(spec), &layers.directories(), Built::default(), channel)?;
            return Ok(Process::Committer(layers.into(), options, journal));
        }
    }
    let bounds = limits::enter(spec, &privilege.cell)?;
    let network = network::Handover::new().step("make a socket")?;
    if !fork_cell(alone, 0)? {
        network.make(alone, spec.backend);
        return Ok(Process::Launcher);
    }
    announce(channel)?;
    let staged = tools::stage(&mut found, None, spec, &privilege);
    let (cell, mut options) = enter(&plan, spec, &git, &privilege)?;
    staged.place(&mut found, spec, &cell);
    git_protect::apply(alone, spec, &git, &cell)?;
    // An image's files are commands' work, so none is read here.
    if let Some(image) = &policy.image {
        options.env.extend(environment::in_image(policy, image));
    } else {
        options.env.extend(variables::for_cell().filter(|_| spec.backend != Backend::Runsc));
        options.env.extend(environment::variables(policy, cell.user.uid));
        network::resolver::install(&cell.attic).step("set up the resolver")?;
    }
    let network = network.join(&mut notes)?;
    if plan.in_image {
        image::furnish(spec, &cell);
    }
    let scanned = Scanned { toolchains, ..git.summary(found) };
    let built = Built { protections: Vec::new(), notes, directory, scanned };
    if spec.backend == Backend::Runsc {
        let (runsc, handles) = gvisor::seal(alone, cell, privilege, policy, options, journal, channel)?;
        handles.report(gvisor::describe(built), channel)?;
        network.report(channel)?;
        runsc.take_over();
    }
    execd::program::offer_commands_to_oom_killer();
    let redirects = overlay::redirects(spec);
    let reachable: Vec<_> = [journal.as_fd()].into_iter().chain(limits::directory(bounds.as_ref())).collect();
    let ids = if plan.in_image { UserNamespace::AsRoot } else { UserNamespace::Shared };
    seal(cell, privilege, ids, &reachable, built, channel)?;
    network.report(channel)?;
    if spec.branch.is_some() {
        let copy_up = execd::CopyUp::open(&journal, options.root.clone(), options.path_rules.clone());
        options.copy_up = Some(Arc::new(copy_up.step("put back a directory that was being renamed")?));
    }
    let copy_up = options.copy_up.clone().filter(|_| !redirects);
    let helper = Helper { copy_up, host: host.map(Mutex::new), in_image: plan.in_image };
    options.confine = Some(Box::new(|| helper.start()));
    let (beyond, tmp) = (execd::Beyond::Same, own_tmp(&plan));
    Ok(Process::Execd(execd::Options { journal: Some(journal), bounds, beyond, tmp, ..options }))
}

/// Builds a cell like a committer's, for the recorder of a workspace in place. Gives `None` in the launcher.
pub fn build_recorder(
    alone: &Alone,
    spec: &Spec,
    fds: Vec<OwnedFd>,
    channel: &OwnedFd,
) -> Result<Option<(InPlace, execd::Options)>> {
    let Spec { owner, policy, granted, .. } = spec;
    let settings = GIT_SETTINGS.as_ref();
    let purpose =
        git::Purpose { policy, granted, settings, in_place: false, has_helper: false, started: None };
    let git = scan::start(alone, owner, || git::scan(purpose))?;
    let privilege = Privilege::take(alone, owner, fds)?;
    let mut root = None;
    if let Some(image) = &policy.image {
        let home = home::mount(spec, &mut Tools::default(), &privilege, &mut Vec::new())?;
        root = report_home(home, &privilege, channel)?.pop().zip(Some(image));
    }
    let git = git.wait()?;
    let plan = MountPlan::new(policy, &tree::evidence(spec, &privilege.owner, &git, Vec::new()))?;
    if !fork_cell(alone, libc::CLONE_NEWNET)? {
        return Ok(None);
    }
    announce(channel)?;
    let open =
        |it: &HostPath| mount::open_root(&privilege.clone_path(it, mount::WRITABLE)?).step_on("open", it);
    let state = state::hand_over(&spec.journal, &privilege.cell)
        .and_then(|()| mount::open_detached(&spec.journal, mount::WRITABLE));
    let workspace = InPlace {
        tree: open(&policy.root)?,
        git: git.layout.shared.as_ref().map(open).transpose()?,
        image: root
            .map(|(root, it)| image::open_for_recorder(spec, it, &root))
            .transpose()
            .step("open the image")?,
        own_git: git.layout.own_in_branch(&policy.root),
        state: state.step("open the recorder's directory")?,
        protects_git: spec.protects_git(),
    };
    let (cell, options) = enter(&plan, spec, &git, &privilege)?;
    syscalls::restrict_recorder().step("apply seccomp")?;
    seal(cell, privilege, beside(spec), &workspace.directories(), Built::default(), channel)?;
    Ok(Some((workspace, execd::Options { monitoring: execd::Monitoring::Off, worker: None, ..options })))
}

/// The user namespace of a committer or a recorder. They keep the real ids, which are part of what they store.
fn beside(spec: &Spec) -> UserNamespace {
    if spec.policy.image.is_some() { UserNamespace::Apart } else { UserNamespace::Shared }
}

/// Hands the host the home's namespaces and contexts, and keeps none of them.
fn report_home(home: home::Home, privilege: &Privilege, channel: &OwnedFd) -> Result<Vec<HomeMount>> {
    let namespace = File::open("/proc/self/ns/mnt").step("open the mount namespace")?;
    let mut fds = vec![privilege.user_namespace.as_fd(), namespace.as_fd()];
    fds.extend(home.contexts.iter().map(AsFd::as_fd));
    report(channel, &Report::Home(home.report), &fds).map(|()| home.mounts)
}

/// The temporary directories that outlast an idle stop, but for one in whose place the policy shows the machine's.
fn own_tmp(plan: &MountPlan) -> Vec<(&'static str, PathBuf)> {
    let is_own = |(_, dir): &(_, PathBuf)| {
        let top = plan.mounts.iter().rfind(|it| dir.starts_with(&*it.at));
        top.is_some_and(|it| *it.at == **dir && matches!(it.source, Source::New("tmpfs", _)))
    };
    [("tmp", "/tmp".into()), ("var-tmp", "/var/tmp".into())].into_iter().filter(is_own).collect()
}

/// Opens the journal as a mount of its own, which has no name in the cell and no `..`.
fn open_journal(spec: &Spec, privilege: &Privilege, into: &mut OwnedFd) -> io::Result<()> {
    let open = |dir: &Path| mount::open_detached(dir, mount::WRITABLE);
    Ok(dup3(state::journal(&spec.journal, &privilege.cell, open)?, into, DupFlags::CLOEXEC)?)
}

/// Makes the first process of new namespaces, and says whether this is it. With CLONE_PARENT the host becomes its
/// parent, so the launcher can exit.
fn fork_cell(alone: &Alone, more: libc::c_int) -> Result<bool> {
    let namespaces = libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS | more;
    let child = alone.fork(namespaces | libc::CLONE_PARENT | libc::SIGCHLD);
    Ok(child.map_err(diagnose::no_namespaces)?.is_none())
}

/// Sends the host a pidfd of this process before anything else can fail, so that it can always be reaped.
fn announce(channel: &OwnedFd) -> Result<()> {
    let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).step("open a pidfd")?;
    report(channel, &Report::Started, &[pidfd.as_fd()])?;
    rustix::process::setsid().map(drop).step("leave the host's session")
}

/// Moves into the cell's filesystem, and gives the options for serving it.
fn enter(
    plan: &MountPlan,
    spec: &Spec,
    git: &git::Scan,
    privilege: &Privilege,
) -> Result<(Cell, execd::Options)> {
    let cell = tree::enter(plan, spec, git, privilege)?;
    let mut env = environment::defaults();
    let config = if plan.in_image { git::IMAGE_CONFIG } else { git::CONFIG };
    env.insert("GIT_CONFIG_SYSTEM".into(), format!("{GIT_SETTINGS}/{config}"));
    let options = execd::Options {
        root: plan.workdir.to_path_buf(),
        journal: None,
        hosted: true,
        bounds: None,
        env,
        fixed_env: spec.policy.policy_env.keys().cloned().collect(),
        path_rules: spec.policy.path_rules()?,
        monitoring: if plan.layers.is_empty() { execd::Monitoring::Watch } else { execd::Monitoring::Off },
        copy_up: None,
        beyond: execd::Beyond::Unknown,
        tmp: Vec::new(),
        confine: Some(Box::new(syscalls::restrict_commands)),
        worker: Path::new(WORKER).exists().then(|| WORKER.into()),
        loader: image::loader(),
    };
    Ok((cell, options))
}

/// Gives up every privilege, applies Landlock and seccomp, and reports the cell built. `reachable` are the
/// directories outside its tree that this process may use.
fn seal(
    cell: Cell,
    privilege: Privilege,
    ids: UserNamespace,
    reachable: &[BorrowedFd],
    mut built: Built,
    channel: &OwnedFd,
) -> Result<()> {
    let handles = cell.into_handles()?;
    privilege.give_up(ids)?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).step("forbid tracing")?;
    die_with_host()?;
    rustix::thread::set_name(c"execd").step("name the process")?;
    let capabilities = if ids == UserNamespace::AsRoot { "one_user" } else { "no_capabilities" };
    built.protections = ["namespaces", capabilities, "seccomp"].map(String::from).into();
    built.protections.extend(landlock::restrict(reachable, execd_policy::plan::BROUGHT_IN)?);
    let restrict =
        if ids == UserNamespace::AsRoot { syscalls::restrict_cell_in_image } else { syscalls::restrict_cell };
    restrict().step("apply seccomp")?;
    handles.report(built, channel)
}

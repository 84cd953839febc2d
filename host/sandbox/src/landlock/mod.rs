//! The `landlock` backend: a cell without namespaces, which a lone execd also builds around itself.
//!
//! A [`reaper`] stays outside, and ends what execd leaves. execd is in a Landlock domain made from [`rules`], and
//! each command in a narrower one of its own. What Landlock does not govern, a filter in [`syscalls`] refuses or hands to the
//! [`broker`].

mod broker;
mod dirs;
mod lone;
mod metadata;
mod notes;
mod reaper;
mod rules;
mod syscalls;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd::committer::InPlace;
use execd::program::Domains;
use execd_policy::{Backend, DirectoryId, HostPath, ResolvedPolicy};
use execd_proto::{Code, Error, Result, Retry};
use rustix::fs::{Access, AtFlags, CWD, OFlags};
use rustix::process::{DumpableBehavior, PidfdFlags, getpid, pidfd_open};

use self::dirs::Dirs;
use self::rules::Rules;
use crate::error::Step;
use crate::order::{Built, Report, Scanned, Spec, report};
use crate::restrict::{self, userns};
use crate::scan::{self, StatCache, file_tree, git, toolchains};
use crate::sys::Alone;
use crate::user::{self, User};
use crate::{environment, home_settings, namespaces, path, state};

pub use lone::confine;

/// What to build.
struct Setup<'a> {
    policy: &'a ResolvedPolicy,
    host_paths: &'a [HostPath],
    owner: &'a User,
    /// Who execd and its commands run as.
    user: User,
    journal: Option<OwnedFd>,
    /// A home that outlasts the cell.
    home: Option<PathBuf>,
    /// A host started this process. Then the cell dies with the host, which also adds the notes to `hello`.
    hosted: bool,
}

/// Builds a host's cell. Returns only in execd, or with an error.
pub fn build(alone: &Alone, spec: &Spec, channel: &mut OwnedFd) -> Result<execd::Options> {
    rustix::process::setsid().step("leave the host's session")?;
    let Spec { policy, host_paths, owner, .. } = spec;
    let user = user_for(owner, policy)?;
    let journal =
        state::journal(&spec.journal, &user, |dir| Ok(File::open(dir)?.into())).step("open the journal")?;
    // Not the home of the other backends, which holds mount points and may belong to another uid.
    let home = spec.private.join("landlock-home");
    state::make_dir(&home, &user).step("make the private home")?;
    let is_searchable =
        || rustix::fs::accessat(CWD, &*spec.private, Access::EXEC_OK, AtFlags::EACCESS).is_ok();
    let home = user.acting(is_searchable).step("change user")?.then_some(home);

    let setup = Setup { policy, host_paths, owner, user, journal: Some(journal), home, hosted: true };
    let (options, mut built) = enclose(alone, setup, channel)?;
    built.notes.extend(Backend::Landlock.lacks());
    let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).step("open a pidfd")?;
    report(channel, &Report::Built(built), &[pidfd.as_fd()])?;
    Ok(options)
}

/// One straight sequence that fails closed. This process becomes the reaper, and its child returns.
fn enclose(alone: &Alone, setup: Setup, channel: &mut OwnedFd) -> Result<(execd::Options, Built)> {
    let Setup { policy, host_paths, owner, user, journal, home, hosted } = setup;
    let abi = restrict::landlock::version()?;
    let dirs = Dirs::name(home).map_err(no_temporary_directory)?;
    let settings = dirs.git_settings();
    let git = scan::start(alone, owner, || scan_git(policy, &settings))?;
    let purpose = toolchains::Purpose { policy, granted: &[], host_paths, wanted: &[], is_rootless: false };
    let mut tools = scan::start(alone, owner, || toolchains::scan(purpose))?.wait()?;
    let git = git.wait()?;

    give_up_privilege(&user)?;
    dirs.make().map_err(no_temporary_directory)?;
    let lifeline = reaper::split(alone, channel, &dirs.scratch, hosted).step("start execd")?;

    let rules = Rules::of(policy, host_paths, &git, &tools, &dirs)?;
    rules.restrict_execd(abi, journal.as_ref()).step("apply Landlock")?;
    syscalls::restrict_cell(abi).step("apply seccomp")?;
    // Only now, since an earlier command may have left symlinks in the home.
    let mut env = environment::variables(policy, user.uid);
    dirs.link(policy, &tools.installed, &user, &mut env).step("show the toolchains")?;
    home_settings::install(&path::open(&dirs.home).step("open the private home")?, &policy.home, &mut tools);
    write_git_settings(&git, &settings, &user)?;
    env.extend(dirs.variables());
    if user.is_root() {
        // Seeing uid 0, tar would try to give files away, and fail.
        env.insert("TAR_OPTIONS".into(), "--no-same-owner".into());
    }
    env.extend(policy.policy_env.clone());

    lifeline.watch(channel).step("start a thread")?;
    let confine = broker::start(abi, rules.changeable()).step("start a thread")?;
    let (protections, mut notes) = notes::describe(abi, policy, &user, &dirs);
    notes.extend(git.notes().chain(tools.unshown.iter().map(ToString::to_string)));
    let scanned = Scanned { git_settings: Some(settings.into()), ..git.summary(Default::default()) };
    let built = Built { protections, notes, directory: DirectoryId::of(&policy.root), scanned };
    let beyond = execd::Beyond::Writing(rules.writable().cloned().collect());
    execd::program::confine_each_command(Domains {
        ruleset: rules.for_commands(abi).step("apply Landlock")?,
        protections: built.protections.clone(),
        notes: if hosted { Vec::new() } else { built.notes.clone() },
    });
    let options = execd::Options {
        root: policy.root.to_path_buf(),
        journal,
        hosted,
        beyond,
        tmp: Vec::from_iter(hosted.then(|| ("tmp", dirs.tmp.clone()))),
        env,
        fixed_env: policy.policy_env.keys().cloned().collect(),
        confine: Some(confine),
        // The link holds even after an upgrade has replaced the file.
        worker: Some("/proc/self/exe".into()),
        loader: Vec::new(),
        ..Default::default()
    };
    Ok((options, built))
}

/// Confines this process as the recorder of a workspace. Its domain is apart from the cell's, so no command can signal
/// or trace it.
pub fn build_recorder(alone: &Alone, spec: &Spec, channel: &OwnedFd) -> Result<(InPlace, execd::Options)> {
    rustix::process::setsid().step("leave the host's session")?;
    let Spec { policy, owner, journal, .. } = spec;
    let (abi, user) = (restrict::landlock::version()?, user_for(owner, policy)?);
    let layout = scan::start(alone, owner, || git::Layout::of(policy, &mut StatCache::default()))?.wait()?;
    let open =
        |it: &HostPath| path::open_at(CWD, &**it, OFlags::RDONLY | OFlags::DIRECTORY).step_on("open", it);
    state::hand_over(journal, &user).step("make the recorder's directory")?;
    let state = open(journal)?;

    give_up_privilege(&user)?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).step("forbid tracing")?;
    namespaces::die_with_host()?;
    let (tree, git) = (open(&policy.root)?, layout.shared.as_ref().map(open).transpose()?);
    Rules::restrict_recorder(abi, [&tree, &state].into_iter().chain(&git)).step("apply Landlock")?;
    syscalls::restrict_cell(abi)
        .and_then(|()| restrict::syscalls::restrict_recorder())
        .step("apply seccomp")?;

    let (root, path_rules) = (policy.root.to_path_buf(), policy.path_rules()?);
    let (own_git, protects_git) = (layout.own_in_branch(&root), spec.protects_git());
    let monitoring = execd::Monitoring::Off;
    let options = execd::Options { root, path_rules, monitoring, hosted: true, ..Default::default() };
    report(channel, &Report::Done, &[])?;
    Ok((InPlace { tree, git, image: None, own_git, state, protects_git }, options))
}

/// Writes git's settings anew for a live cell. Its rules cannot be changed.
pub fn refresh(alone: &Alone, spec: &Spec, settings: &Path, channel: &OwnedFd) -> Result<()> {
    let git = scan::start(alone, &spec.owner, || scan_git(&spec.policy, settings))?.wait()?;
    let user = user_for(&spec.owner, &spec.policy)?;
    give_up_privilege(&user)?;
    write_git_settings(&git, settings, &user)?;
    report(channel, &Report::Scanned((git.summary(Default::default()), Default::default())), &[])
}

fn scan_git(policy: &ResolvedPolicy, settings: &Path) -> git::Scan {
    git::scan(git::Purpose {
        policy,
        granted: &[],
        settings,
        in_place: false,
        has_helper: false,
        started: None,
    })
}

fn write_git_settings(git: &git::Scan, dir: &Path, user: &User) -> Result<()> {
    let (scratch, name) = dir.parent().zip(dir.file_name()).ok_or_else(|| Error::internal("no directory"))?;
    let write = || file_tree::sync_in(&path::open(scratch)?, name, &git.settings.files, user);
    write().step("write git's config")
}

/// Serves the workspace from a process that [`build`] or [`confine`] returned in.
pub fn serve(channel: OwnedFd, options: execd::Options) -> io::Result<()> {
    let served = execd::program::run(channel, options);
    reaper::sweep();
    served
}

/// Without mounts no uid can stand in for another. So root's commands run as whoever owns the workspace.
fn user_for(owner: &User, policy: &ResolvedPolicy) -> Result<User> {
    if !user::privileged() {
        return User::current().step("read the ids");
    }
    if !owner.is_root() {
        return Ok(owner.clone());
    }
    let top = policy.root.symlink_metadata().step_on("open", &policy.root)?;
    Ok(User { uid: top.uid(), gid: top.gid(), groups: Vec::new() })
}

fn give_up_privilege(user: &User) -> Result<()> {
    // Where root may not change its groups, as in some containers, it can still stay who it is.
    if user::privileged() && User::current().step("read the ids")? != *user {
        user.become_for_good()
            .or_else(|error| if user.is_root() { Ok(()) } else { Err(error) })
            .step("change user")?;
    }
    userns::drop_capabilities()
}

fn no_temporary_directory(error: io::Error) -> Error {
    let message = format!("cannot make a directory in {}: {error}", std::env::temp_dir().display());
    let next = "Make that writable, or start `execctl serve` or execd with another TMPDIR.";
    Error::new(Code::Io, message, next).with_retry(Retry::AfterChange)
}

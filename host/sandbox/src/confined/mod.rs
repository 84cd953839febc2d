//! The `landlock` backend: a cell without namespaces, which a lone execd also builds around itself.
//!
//! A [`keeper`] stays outside, and ends what execd leaves. execd is in a Landlock domain made from [`grants`], and
//! each command in a narrower one of its own. What Landlock does not govern, a [`filter`] refuses or hands to the
//! [`broker`].

mod broker;
mod filter;
mod grants;
mod keeper;
mod lone;
mod metadata;
mod private;
mod walls;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd::program::Domains;
use execd_policy::{Backend, DirectoryId, HostPath, ResolvedPolicy};
use execd_proto::{Code, Error, Result, Retry};
use landlock::ABI;
use rustix::fs::{Access, AtFlags, CWD};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use self::grants::Grants;
use self::private::Private;
use super::build::{USUAL_PATH, owners_environment};
use super::{Step, accounts, git, mount, report, rights, state, survey, toolchain};
use crate::order::{Built, Report, Spec, Surveyed};
use crate::stamps::Stamps;
use crate::sys::Alone;
use crate::user::{self, User};

pub use lone::confine;

/// What to build.
struct Plan<'a> {
    policy: &'a ResolvedPolicy,
    host_paths: &'a [HostPath],
    owner: &'a User,
    /// Who execd and its commands run as.
    user: User,
    journal: Option<OwnedFd>,
    /// A home that outlasts the cell.
    home: Option<PathBuf>,
    /// A host started this process. The cell ends with it, and it adds the notes to `hello`.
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
    let net = || rustix::fs::accessat(CWD, &*spec.private, Access::EXEC_OK, AtFlags::EACCESS).is_ok();
    let home = user.acting(net).step("change user")?.then_some(home);

    let plan = Plan { policy, host_paths, owner, user, journal: Some(journal), home, hosted: true };
    let (options, mut built) = enclose(alone, plan, channel)?;
    built.notes.extend(Backend::Landlock.lacks());
    let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).step("open a pidfd")?;
    report(channel, &Report::Built(built), &[pidfd.as_fd()])?;
    Ok(options)
}

/// One straight sequence that fails closed. This process becomes the keeper, and its child returns.
fn enclose(alone: &Alone, plan: Plan, channel: &mut OwnedFd) -> Result<(execd::Options, Built)> {
    let Plan { policy, host_paths, owner, user, journal, home, hosted } = plan;
    let abi = super::landlock::version()?;
    let private = Private::name(home).map_err(no_temporary_directory)?;
    let settings = private.git_settings();
    let git = survey::start(alone, owner, || survey_git(policy, &settings))?;
    let (toolchains, _) =
        survey::start(alone, owner, || toolchain::survey(policy, &[], host_paths))?.wait()?;
    let git = git.wait()?;

    give_up_privilege(&user)?;
    private.make().map_err(no_temporary_directory)?;
    let lifeline = keeper::split(alone, channel, private.scratch(), hosted).step("start execd")?;

    let grants = Grants::of(policy, host_paths, &git, &toolchains, &private)?;
    grants.enclose_execd(abi, journal.as_ref()).step("apply Landlock")?;
    filter::restrict_cell(abi).step("apply seccomp")?;
    // Only now, since an earlier command may have left symlinks in the home.
    let mut env = owners_environment(policy, accounts::name_of(&user));
    private.link(policy, &toolchains, &user, &mut env).step("show the toolchains")?;
    env.entry("PATH".into()).or_insert(USUAL_PATH.into());
    write_git_settings(&git, &settings, &user)?;
    env.extend(private.variables());
    env.entry("LANG".into()).or_insert("C.UTF-8".into());
    if user.is_root() {
        // Seeing uid 0, tar would try to give files away, and fail.
        env.insert("TAR_OPTIONS".into(), "--no-same-owner".into());
    }
    env.extend(policy.policy_env.clone());

    lifeline.watch(channel).step("start a thread")?;
    let confine = broker::start(abi, grants.changeable()).step("start a thread")?;
    let (protections, mut notes) = walls::describe(abi, policy, &user, &private);
    notes.extend(git.notes());
    let surveyed = Surveyed { git_settings: Some(settings.into()), ..git.summary(Stamps::default()) };
    let built = Built { protections, notes, directory: DirectoryId::of(&policy.root), surveyed };
    execd::program::confine_each_command(Domains {
        ruleset: grants.for_commands(abi).step("apply Landlock")?,
        protections: built.protections.clone(),
        notes: if hosted { Vec::new() } else { built.notes.clone() },
    });
    let options = execd::Options {
        root: policy.root.to_path_buf(),
        journal,
        hosted,
        env,
        fixed_env: policy.policy_env.keys().cloned().collect(),
        confine: Some(confine),
        // The link holds even after an upgrade has replaced the file.
        worker: Some("/proc/self/exe".into()),
        ..Default::default()
    };
    Ok((options, built))
}

/// Writes git's settings anew for a live cell. Its rules cannot be changed.
pub fn mend(alone: &Alone, spec: &Spec, settings: &Path) -> Result<Surveyed> {
    let git = survey::start(alone, &spec.owner, || survey_git(&spec.policy, settings))?.wait()?;
    let user = user_for(&spec.owner, &spec.policy)?;
    give_up_privilege(&user)?;
    write_git_settings(&git, settings, &user)?;
    Ok(git.summary(Stamps::default()))
}

fn survey_git(policy: &ResolvedPolicy, settings: &Path) -> git::Survey {
    git::survey(git::Purpose { policy, granted: &[], settings, in_place: false, started: None })
}

fn write_git_settings(git: &git::Survey, dir: &Path, user: &User) -> Result<()> {
    let (scratch, name) = dir.parent().zip(dir.file_name()).ok_or_else(|| Error::internal("no directory"))?;
    let write = || git.write_settings(&mount::open(scratch)?, name.as_ref(), user);
    write().step("write git's config")
}

/// Serves the workspace from a process that [`build`] or [`confine`] returned in.
pub fn serve(channel: OwnedFd, options: execd::Options) -> io::Result<()> {
    let served = execd::program::run(channel, options);
    keeper::sweep();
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
    rights::drop_capabilities()
}

fn no_temporary_directory(error: io::Error) -> Error {
    let message = format!("cannot make a directory in {}: {error}", std::env::temp_dir().display());
    let next = "Make that writable, or start `execctl serve` or execd with another TMPDIR.";
    Error::new(Code::Io, message, next).with_retry(Retry::AfterChange)
}

/// Whether the kernel keeps signals inside a domain.
fn scopes_signals(abi: ABI) -> bool {
    abi >= ABI::V6
}

/// Whether the kernel keeps a domain from the Unix sockets of outside servers.
fn scopes_sockets(abi: ABI) -> bool {
    abi >= ABI::V9
}

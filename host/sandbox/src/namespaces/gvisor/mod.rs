//! The `runsc` backend: a cell built as any other, whose first process becomes gVisor, with execd inside that.
//!
//! So the machine's kernel enforces the policy on gVisor as a whole, and gVisor has nothing to reach that a command
//! of the `namespaces` backend could not. Killing the first process ends it all.

mod bundle;
pub mod guest;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use execd_policy::{Backend, ResolvedPolicy};
use execd_proto::{Code, Error, Result, Retry};
use rustix::io::FdFlags;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::DumpableBehavior;
use rustix::thread::UnshareFlags;

use self::guest::Guest;
use super::{Cell, Handles, die_with_host};
use crate::error::Step;
use crate::handshake;
use crate::order::Built;
use crate::restrict::seccomp::{Filter, SYS_SETXATTRAT};
use crate::restrict::userns::{self, Privilege};
use crate::restrict::{diagnose, syscalls};
use crate::sys::Alone;
use crate::user::User;

/// Above the descriptors that runsc arranges for its children, so that they inherit this one too.
const LOCK_DESCRIPTOR: i32 = 200;

const NOTES: [&str; 4] = [
    "`watch` sees only the changes that are made in the workspace's cell.",
    "A command that sets out to can end execd, and with it the other commands.",
    "A write or edit drops the extended attributes and the ACL of the file that it replaces.",
    "On a file that is read-only on its own, chmod, touch and truncation may claim to succeed.",
];

/// runsc, ready to start.
pub struct Runsc {
    command: Command,
    /// Holds the journal's flock(2), so that the next cell waits until every process of this one is gone.
    _lock: OwnedFd,
}

impl Runsc {
    pub fn take_over(mut self) -> ! {
        // The channel is execd's from here on, so only stderr can say what went wrong.
        eprintln!("cannot run runsc: {}", self.command.exec());
        std::process::exit(1)
    }
}

/// Gives up every privilege, and readies runsc. `options` are for the execd inside.
pub(super) fn seal(
    alone: &Alone,
    cell: Cell,
    privilege: Privilege,
    policy: &ResolvedPolicy,
    options: execd::Options,
    journal: OwnedFd,
    channel: &OwnedFd,
) -> Result<(Runsc, Handles)> {
    let program = Backend::runsc().ok_or_else(not_installed)?;
    let execd = options.worker.ok_or_else(no_program)?;
    // gVisor works on copies of these mounts. With shared propagation, a later pin reaches the copies too.
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC).step("share the mounts")?;
    let handles = cell.into_handles()?;
    let User { uid, gid, .. } = privilege.cell;
    let guest =
        Guest { uid, gid, root: policy.root.in_cell(), env: options.env, fixed_env: options.fixed_env };

    privilege.give_up(userns::UserNamespace::Nesting)?;
    pose_as_root(alone, &guest).map_err(diagnose::no_namespaces)?;
    die_with_host()?;
    bundle::make(policy, &execd).step("make runsc's bundle")?;
    restrict_gvisor().step("apply seccomp")?;

    let mut runsc = command(program).step("run runsc")?;
    runsc.stdout(guest_socket(&guest, &journal).step("pass the journal on")?);
    runsc.stdin(channel.try_clone().step("pass the channel on")?);
    let _lock = rustix::io::fcntl_dupfd_cloexec(&journal, LOCK_DESCRIPTOR)
        .and_then(|lock| rustix::io::fcntl_setfd(&lock, FdFlags::empty()).map(|()| lock))
        .step("keep the journal's lock")?;

    Ok((Runsc { command: runsc, _lock }, handles))
}

/// Adds what `hello` says of this backend.
pub fn describe(mut built: Built) -> Built {
    built.protections = ["gvisor", "namespaces", "no_capabilities", "seccomp"].map(String::from).into();
    built.notes.extend(NOTES.map(String::from).into_iter().chain(Backend::Runsc.lacks()));
    built
}

/// runsc builds walls of its own, for which it must be root of something. It gets a namespace with one user in it.
fn pose_as_root(alone: &Alone, guest: &Guest) -> io::Result<()> {
    // Otherwise the maps would be root's files.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    alone.unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
    userns::map_self((0, 0), (guest.uid, guest.gid)).map(drop)
}

fn command(program: &str) -> io::Result<Command> {
    let known = Command::new(program).arg("flags").output()?;
    let mut runsc = Command::new(program);
    runsc.env_clear().args(["--rootless", "--ignore-cgroups", "--network=none", "--root", bundle::STATE]);
    // Changes go straight to the real files, and those made outside are seen.
    runsc.args(["--overlay2=none", "--file-access=shared"]);
    // A file that gVisor kept open for later would escape a mount that is then put over it.
    runsc.arg("--dcache=0");
    // Later versions let gVisor's kernel open files itself, unless told not to.
    let has_directfs = String::from_utf8_lossy(&[known.stdout, known.stderr].concat()).contains("-directfs");
    runsc.args(has_directfs.then_some("--directfs=false"));
    runsc.args(["run", "--bundle", bundle::DIRECTORY, "cell"]);
    Ok(runsc)
}

/// A socket on which the guest finds its orders and its journal. runsc passes on only the standard descriptors.
fn guest_socket(guest: &Guest, journal: &OwnedFd) -> io::Result<OwnedFd> {
    let (near, far) = handshake::pair()?;
    handshake::send(near, guest, &[execd::journal_file(journal)?.as_fd()])?;
    Ok(far)
}

fn not_installed() -> Error {
    let message = format_args!("the backend `runsc` needs gVisor, at {}", Backend::RUNSC_PATHS.join(" or "));
    Error::new(Code::Unsupported, message, "Install the package `runsc`, or use `--backend namespaces`.")
        .with_retry(Retry::AfterChange)
}

fn no_program() -> Error {
    let message = "gVisor cannot run the host's program, as its file was replaced or is not for all to run";
    Error::new(Code::Unsupported, message, "Give that file mode 755, and restart the host.")
        .with_retry(Retry::AfterChange)
}

/// Restricts gVisor as commands are elsewhere. As root of a namespace, it must also set no file capability.
fn restrict_gvisor() -> io::Result<()> {
    let sets_xattr = [libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr, SYS_SETXATTRAT];
    Filter::all(&sets_xattr).refuse(libc::EOPNOTSUPP)?;
    syscalls::restrict_cell().and_then(|()| syscalls::restrict_commands())
}

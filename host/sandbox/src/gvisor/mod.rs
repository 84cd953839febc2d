//! The `runsc` backend: a cell built as any other, whose first process becomes gVisor, with execd inside that.
//!
//! So the machine's kernel enforces the policy on gVisor as a whole, and gVisor has nothing to reach that a command
//! of the `namespaces` backend could not. Killing the first process ends it all.

mod bundle;
mod filter;
pub mod guest;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use execd_policy::{Backend, ResolvedPolicy};
use execd_proto::{Code, Error, Result, Retry};
use rustix::io::FdFlags;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::DumpableBehavior;
use rustix::thread::UnshareFlags;

use self::guest::Guest;
use super::build::{own_mounts, tie_to_host};
use super::rights::Rights;
use super::{Step, obstacle, report};
use crate::handshake;
use crate::order::{Built, Report};
use crate::sys::Alone;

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
    /// The journal's. The next cell waits for it, and so for the last process here that could write.
    _lock: OwnedFd,
}

impl Runsc {
    pub fn take_over(mut self) -> ! {
        // The channel is execd's from here on, so only stderr can say what went wrong.
        eprintln!("cannot run runsc: {}", self.command.exec());
        std::process::exit(1)
    }
}

/// Gives up every privilege, closes the walls, and reports the cell built. `options` are for the execd inside.
pub fn seal(
    alone: &Alone,
    rights: Rights,
    policy: &ResolvedPolicy,
    options: execd::Options,
    journal: OwnedFd,
    mut built: Built,
    channel: &OwnedFd,
) -> Result<Runsc> {
    let program = Backend::runsc().ok_or_else(not_installed)?;
    let execd = options.worker.ok_or_else(no_program)?;
    // gVisor works on copies of these mounts. This way a pin that is put back reaches them.
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC).step("share the mounts")?;
    let mounts = own_mounts()?;
    let guest = Guest {
        uid: rights.cell.uid,
        gid: rights.cell.gid,
        root: policy.root.clone(),
        env: options.env,
        fixed_env: options.fixed_env,
    };

    rights.give_up_all_but_namespaces()?;
    pose_as_root(alone, &guest).map_err(obstacle::no_namespaces)?;
    tie_to_host()?;
    bundle::make(policy, &execd).step("make runsc's bundle")?;
    filter::restrict_gvisor().step("apply seccomp")?;

    let mut runsc = command(program).step("run runsc")?;
    runsc.stdout(parcel(&guest, &journal).step("pass the journal on")?);
    runsc.stdin(channel.try_clone().step("pass the channel on")?);
    let _lock = rustix::io::fcntl_dupfd_cloexec(&journal, LOCK_DESCRIPTOR)
        .and_then(|lock| rustix::io::fcntl_setfd(&lock, FdFlags::empty()).map(|()| lock))
        .step("keep the journal's lock")?;

    built.protections = ["gvisor", "namespaces", "no_capabilities", "seccomp"].map(String::from).into();
    built.notes.extend(NOTES.map(String::from).into_iter().chain(Backend::Runsc.lacks()));
    report(channel, &Report::Built(built), &mounts.each_ref().map(AsFd::as_fd))?;
    Ok(Runsc { command: runsc, _lock })
}

/// runsc builds walls of its own, for which it must be root of something. It gets a namespace with one user in it.
fn pose_as_root(alone: &Alone, guest: &Guest) -> io::Result<()> {
    // Otherwise the maps would be root's files.
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    alone.unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {} 1", guest.uid))?;
    fs::write("/proc/self/gid_map", format!("0 {} 1", guest.gid))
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
fn parcel(guest: &Guest, journal: &OwnedFd) -> io::Result<OwnedFd> {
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

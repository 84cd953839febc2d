//! The first process inside gVisor, which becomes execd.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::{fs, io};

use execd_policy::CellPath;
use execd_policy::plan::WORKER;
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use crate::handshake;
use crate::namespaces::silence;
use crate::restrict::seccomp::{SIGNALLING, is};
use crate::restrict::{syscalls, userns};
use crate::sys::Alone;

/// The argument that makes a program the guest.
pub const ARG: &str = "--in-gvisor";

#[derive(Serialize, Deserialize)]
pub struct Guest {
    pub uid: u32,
    pub gid: u32,
    pub root: CellPath,
    pub env: BTreeMap<String, String>,
    pub fixed_env: Vec<String>,
}

/// The channel is stdin, and stdout is a socket on which a [`Guest`] waits with the journal.
pub fn run() -> io::Result<()> {
    let alone = Alone::at_start()?;
    let channel = io::stdin().as_fd().try_clone_to_owned()?;
    let (guest, fds) = handshake::recv::<Guest>(io::stdout())?;
    let [journal] = handshake::exactly(fds)?;
    silence()?;

    check_out_of_reach(&journal)?;
    take_own_ids(&alone, &guest)?;
    rustix::thread::set_name(c"execd")?;
    let options = execd::Options {
        root: guest.root.to_path_buf(),
        journal: Some(journal),
        hosted: true,
        beyond: execd::Beyond::Same,
        env: guest.env,
        fixed_env: guest.fixed_env,
        monitoring: execd::Monitoring::Top,
        confine: Some(Box::new(restrict_commands)),
        worker: Some(WORKER.into()),
        loader: Vec::new(),
        ..execd::Options::default()
    };
    execd::program::run(channel, options)
}

/// gVisor lets commands open execd's descriptors through /proc, as far as each file's mode allows. A file that came
/// over a socket is nobody's there, which is why the journal is not a directory on a mount.
fn check_out_of_reach(journal: &OwnedFd) -> io::Result<()> {
    let file = rustix::fs::fstat(journal)?;
    if file.st_uid == rustix::process::geteuid().as_raw() || file.st_mode & 0o077 != 0 {
        return Err(io::Error::other("this version of runsc would let commands open the journal"));
    }
    Ok(())
}

/// gVisor knows the cell's user as root. This gives them their own ids back, and leaves no capability.
fn take_own_ids(alone: &Alone, guest: &Guest) -> io::Result<()> {
    alone.unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/uid_map", format!("{} 0 1\n", guest.uid))?;
    fs::write("/proc/self/gid_map", format!("{} 0 1\n", guest.gid))?;
    userns::drop_capabilities().map_err(io::Error::other)
}

/// Restricts commands inside gVisor, which would not tell them that the machine has refused a set-id mode. Nor
/// does it shield process 1 from signals. The other threads of that process stay within reach.
fn restrict_commands() -> io::Result<()> {
    let mut denied = syscalls::forbidden()?;
    // The log is gVisor's own, and `dmesg` is how people tell that they are in it.
    denied.remove(libc::SYS_syslog);
    SIGNALLING.iter().try_for_each(|call| denied.when(*call, &[is(0, 1)]))?;
    denied.refuse(libc::EPERM)?;
    syscalls::set_id_changes()?.refuse(libc::EPERM)
}

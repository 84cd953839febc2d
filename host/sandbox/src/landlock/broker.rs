//! A thread of execd that decides, by seccomp notification, the calls that Landlock and a filter cannot.
//! It has the commands' own credentials, so it lends them nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc;

use landlock::ABI;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use rustix::pty::OpenptFlags;

use super::reaper::{ProcStat, all_pids};
use super::{metadata, syscalls};
use crate::restrict::seccomp::SIGNALLING;
use crate::sys::notify::{Call, Listener, Verdict};

/// How many ancestors of a process are looked at before it is taken for an outsider.
const MAX_ANCESTORS: usize = 1024;

/// Starts the broker, and gives what puts commands under it. They may change what is in `trees`.
pub fn start(abi: ABI, trees: Vec<OwnedFd>) -> io::Result<execd::Confine> {
    // A thread that the confined one started would be under the filter itself.
    let (sender, receiver) = mpsc::sync_channel::<Listener>(1);
    std::thread::Builder::new().name("broker".into()).spawn(move || {
        let Ok(listener) = receiver.recv() else { return };
        while let Some(call) = listener.next() {
            listener.answer(&call, decide(&listener, &call, &trees));
        }
    })?;
    Ok(Box::new(move || {
        let listener = syscalls::restrict_commands(abi)
            .map_err(|error| io::Error::other(format!("cannot supervise commands with seccomp: {error}")))?;
        sender.send(listener).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }))
}

fn decide(listener: &Listener, call: &Call, trees: &[OwnedFd]) -> Result<Verdict, Errno> {
    match call.number {
        libc::SYS_ioctl => open_terminal(listener, call),
        libc::SYS_fcntl => may_signal(call.args[2] as i32),
        number if SIGNALLING.contains(&number) => may_signal(call.args[0] as i32),
        _ => {
            let request = metadata::Request::read(call)?;
            if !listener.is_waiting(call) {
                return Err(Errno::SRCH);
            }
            request.carry_out(trees).map(|()| Verdict::Done)
        }
    }
}

/// Lets a signal go to a process, or with a negative id a group, only if that is beneath execd. Each command has a
/// session of its own, so checking one member of a group is enough.
fn may_signal(id: i32) -> Result<Verdict, Errno> {
    let named = id.checked_abs().and_then(Pid::from_raw).filter(|_| id != -1).ok_or(Errno::PERM)?;
    let in_group = |pid: &Pid| ProcStat::of(*pid).is_some_and(|it| it.group == Some(named));
    let target = if id > 0 { Some(named) } else { [named].into_iter().chain(all_pids()).find(in_group) };
    let parent = target.and_then(ProcStat::of).ok_or(Errno::SRCH)?.parent;
    let ancestors = std::iter::successors(parent, |pid| ProcStat::of(*pid)?.parent);
    match ancestors.take(MAX_ANCESTORS).any(|pid| pid == getpid()) {
        true => Ok(Verdict::Proceed),
        false => Err(Errno::PERM),
    }
}

/// Opens the other side of a terminal that the caller made. A rule on /dev/pts would give it the owner's too.
fn open_terminal(listener: &Listener, call: &Call) -> Result<Verdict, Errno> {
    let status = std::fs::read(format!("/proc/{}/status", call.thread)).map_err(|_| Errno::SRCH)?;
    let status = String::from_utf8_lossy(&status);
    let process =
        status.lines().find_map(|line| Pid::from_raw(line.strip_prefix("Tgid:")?.trim().parse().ok()?));
    let process = pidfd_open(process.ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
    if !listener.is_waiting(call) {
        return Err(Errno::SRCH);
    }
    let master = pidfd_getfd(process, call.args[0] as i32, PidfdGetfdFlags::empty())?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let closes = call.args[2] as i32 & libc::O_CLOEXEC != 0;
    Ok(Verdict::Descriptor(rustix::pty::ioctl_tiocgptpeer(master, flags)?, closes))
}

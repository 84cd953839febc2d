//! Seccomp's user notification: system calls that wait for another thread to answer them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use seccompiler::sock_filter;

use super::check;

/// Where a filter's calls arrive. Once it is closed they fail.
pub struct Listener(OwnedFd);

/// A call whose thread is waiting.
pub struct Call {
    id: u64,
    pub thread: u32,
    pub number: libc::c_long,
    pub args: [u64; 6],
}

/// The answer to a call that is not refused.
pub enum Verdict {
    /// It was carried out for the caller.
    Done,
    /// The kernel carries it out. Sound only if no wall depends on arguments behind a pointer.
    Proceed,
    /// It returns this descriptor, and whether that closes on exec.
    Descriptor(OwnedFd, bool),
}

impl Listener {
    /// Puts `filter` on this thread, and on all that it starts.
    pub fn install(filter: &[sock_filter]) -> io::Result<Self> {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr() as *mut _ };
        // Otherwise a signal could restart a call that has been carried out.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        // SAFETY: the kernel only reads the instructions, which both crates lay out as it does.
        let fd = check(unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
        })?;
        // Since Linux 6.6 the two threads can take turns on one CPU. That is quicker, and a signal has less time to
        // interrupt a call that has not been received.
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // SAFETY: the request takes its flags by value.
        unsafe { libc::ioctl(fd as RawFd, libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        // SAFETY: the descriptor is new.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    /// Waits for a call. `None` once no thread has the filter.
    pub fn next(&self) -> Option<Call> {
        loop {
            let mut ready = [PollFd::new(&self.0, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut ready, None)).ok()?;
            if !ready[0].revents().contains(PollFlags::IN) {
                return None;
            }
            let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
            let mut got = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
            // SAFETY: the request writes one seccomp_notif. It fails if the caller has given up meanwhile.
            if unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut got) } == 0 {
                let libc::seccomp_notif { id, pid: thread, data, .. } = got;
                return Some(Call { id, thread, number: data.nr.into(), args: data.args });
            }
        }
    }

    /// Whether the caller still waits, and so whether what was opened under its id was its own.
    pub fn is_waiting(&self, call: &Call) -> bool {
        // SAFETY: the request reads one u64.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id) == 0 }
    }

    /// Lets the caller go on, unless it is gone.
    pub fn answer(&self, call: &Call, verdict: Result<Verdict, Errno>) {
        let (error, flags) = match verdict {
            Ok(Verdict::Done) => (0, 0),
            Ok(Verdict::Proceed) => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Ok(Verdict::Descriptor(fd, closes)) => match self.give(call, fd.as_fd(), closes) {
                Ok(()) => return,
                Err(error) => (error.raw_os_error().unwrap_or(libc::EIO), 0),
            },
            Err(errno) => (errno.raw_os_error(), 0),
        };
        let response = libc::seccomp_notif_resp { id: call.id, val: 0, error: -error, flags };
        // SAFETY: the request reads one seccomp_notif_resp.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
    }

    fn give(&self, call: &Call, fd: BorrowedFd, closes: bool) -> io::Result<()> {
        let request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: fd.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if closes { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: the request reads one seccomp_notif_addfd.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) }).map(drop)
    }
}

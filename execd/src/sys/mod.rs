//! The system calls that have no safe wrapper. This is the crate's only `unsafe` code.
#![allow(unsafe_code)]

mod attributes;
mod exit_watch;
mod oom;
mod spawn;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use libc::c_int;
use rustix::process::{Pid, Resource, Rlimit, Signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use attributes::Attributes;
pub use oom::offer_commands_to_oom_killer;
pub use spawn::{Image, Launcher, Spawned, has_reached_nproc};

/// The highest signal number.
pub const LAST_SIGNAL: c_int = 64;

fn check<T: Default + PartialOrd>(returned: T) -> io::Result<T> {
    if returned < T::default() { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

/// Takes descriptor 3 and makes it close on exec. It must be called before the process opens anything.
pub fn take_descriptor_3() -> io::Result<OwnedFd> {
    const FD: RawFd = 3;
    static TAKEN: AtomicBool = AtomicBool::new(false);
    if TAKEN.swap(true, Ordering::Relaxed) {
        return Err(io::Error::from_raw_os_error(libc::EBADF));
    }
    // SAFETY: F_SETFD touches no memory, and fails if the descriptor is not open.
    check(unsafe { libc::fcntl(FD, libc::F_SETFD, libc::FD_CLOEXEC) })?;
    // SAFETY: it is open, it was inherited so nothing here owns it, and `TAKEN` gives it out once.
    Ok(unsafe { OwnedFd::from_raw_fd(FD) })
}

/// Has the allocator keep a few frames' worth of freed memory. A transfer otherwise gives its buffers back to the
/// kernel and faults them in again, over and over. Threads share one heap, as each would keep its own spare. Call it
/// before any thread exists.
pub fn keep_spare_memory() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in
        [(libc::M_ARENA_MAX, 1), (libc::M_TRIM_THRESHOLD, 2 << 20), (libc::M_MMAP_THRESHOLD, 1 << 20)]
    {
        // SAFETY: it only sets a number in the allocator.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Gives the kernel back every free page, also those between live ones.
pub fn release_spare_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only what has been freed, under the allocator's lock.
    let _ = unsafe { libc::malloc_trim(0) };
}

/// Has the runtime watch a descriptor.
pub fn register(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and nothing in this crate replaces one inside an `AsyncFd`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// Any signal by its number, real-time ones included.
pub fn signal_for_others(number: u32) -> Option<Signal> {
    let number = c_int::try_from(number).ok().filter(|number| (1..=LAST_SIGNAL).contains(number))?;
    // SAFETY: it is a valid signal. Those that libc reserves are only ever sent to other processes.
    Some(unsafe { Signal::from_raw_unchecked(number) })
}

/// What a signal does when it has no handler.
#[derive(Clone, Copy)]
#[repr(usize)]
pub enum Disposition {
    Default = libc::SIG_DFL,
    Ignore = libc::SIG_IGN,
}

/// Sets what a signal does, unless it is one that cannot be changed. Unlike libc's, this reaches the signals
/// that libc reserves.
pub fn set_disposition(signal: c_int, disposition: Disposition) {
    let action = [disposition as usize, 0, 0, 0, 0];
    // SAFETY: the kernel's sigaction starts with the handler and fits in `action`. No code is installed.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &action, 0usize, size_of::<u64>()) };
}

/// Blocks exactly these signals on the calling thread. Bit 0 is signal 1.
fn set_mask(mask: u64) {
    // SAFETY: the kernel reads the eight bytes of `mask`, and writes nothing.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, 0usize, size_of::<u64>()) };
}

/// How a child ended.
pub struct Exit {
    pub status: std::process::ExitStatus,
    pub cpu: Duration,
    pub peak_memory: u64,
}

/// Reaps a child if it has exited.
pub fn reap(pid: Pid) -> io::Result<Option<Exit>> {
    let (mut status, mut usage) = (0, MaybeUninit::<libc::rusage>::zeroed());
    // SAFETY: both pointers are to live values of the right types.
    if check(unsafe { libc::wait4(pid.as_raw_pid(), &mut status, libc::WNOHANG, usage.as_mut_ptr()) })? == 0 {
        return Ok(None);
    }
    // SAFETY: it holds only integers, and was zeroed.
    let usage = unsafe { usage.assume_init() };
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    Ok(Some(Exit {
        status: std::os::unix::process::ExitStatusExt::from_raw(status),
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        peak_memory: usage.ru_maxrss as u64 * 1024,
    }))
}

/// A limit of another process. rustix can only read one while setting it.
pub fn limit_of(pid: Pid, resource: Resource) -> io::Result<Rlimit> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: a null new limit changes nothing, and `limit` is live.
    check(unsafe { libc::prlimit64(pid.as_raw_pid(), resource as _, std::ptr::null(), &mut limit) })?;
    let finite = |value| (value != libc::RLIM64_INFINITY).then_some(value);
    Ok(Rlimit { current: finite(limit.rlim_cur), maximum: finite(limit.rlim_max) })
}

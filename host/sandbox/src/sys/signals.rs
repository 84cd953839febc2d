//! Taking signals one at a time, with no handler. nix has no names for real-time signals, so masks are raw.

use libc::c_int;
pub use nix::sys::signal::Signal;
use nix::sys::signal::{self, SigHandler};

const SET_BYTES: usize = size_of::<u64>();

fn set_mask(mask: u64) {
    // SAFETY: the kernel reads the eight bytes of `mask`, and writes nothing.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, 0usize, SET_BYTES) };
}

/// Blocks every signal on this thread, and on the threads and processes that it will start.
pub fn block_all() {
    set_mask(u64::MAX);
}

/// Has this process, and the programs that it will run, ignore a signal.
pub fn ignore(which: Signal) {
    // SAFETY: no code is installed.
    let _ = unsafe { signal::signal(which, SigHandler::SigIgn) };
}

/// Undoes a parent's ignoring of SIGCHLD, under which children vanish before they can be waited for.
pub fn keep_children() {
    // SAFETY: the default action runs none of our code.
    let _ = unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) };
}

/// Waits for any blocked signal, and gives its number.
pub fn next() -> c_int {
    loop {
        // SAFETY: the kernel reads the eight bytes of the set, and writes nothing.
        let taken = unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &u64::MAX, 0usize, 0usize, SET_BYTES) };
        if taken > 0 {
            return taken as c_int;
        }
    }
}

/// Ends this process by `signal`, or as a shell reports that if it is pid 1.
pub fn die_by(signal: c_int) -> ! {
    // SAFETY: the default action runs none of our code, and neither call touches memory.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::kill(libc::getpid(), signal);
    }
    set_mask(!(1 << (signal - 1)));
    std::process::exit(128 + signal)
}

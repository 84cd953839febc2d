//! Starting a program without copying the address space.
//!
//! std's `Command` falls back to fork for anything that posix_spawn cannot do, and fork's cost grows with the
//! parent. Here the child borrows the parent's memory until it execs, so it must not allocate, lock or unwind.

use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{io, iter, ptr};

use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::exit_watch::ExitWatch;
use super::{Attributes, Disposition, LAST_SIGNAL, check, oom, set_disposition, set_mask};

const STACK_BYTES: usize = 64 << 10;

/// All that a new process is given.
pub struct Image {
    /// Where the program may be, in the order to try.
    pub paths: Vec<CString>,
    /// Never empty.
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub cwd: OwnedFd,
    pub stdio: [OwnedFd; 3],
    /// Stdin is a terminal, and becomes the controlling one.
    pub terminal: bool,
    pub attributes: Attributes,
    /// These come after the attributes, and the program is not run without them.
    pub limits: Vec<(Resource, Rlimit)>,
    /// The `cgroup.procs` of the cgroup to move into.
    pub cgroup: Option<OwnedFd>,
}

/// What came of making a process.
pub enum Spawned {
    /// It runs the program, in a session of its own. `pidfd` becomes readable when it exits.
    Running { pid: Pid, pidfd: OwnedFd },
    /// The program could not be run, and the process is gone.
    NoProgram(io::Error),
}

/// The right to start processes from one thread. They are killed when that thread ends.
pub struct Launcher {
    stack: Vec<u128>,
    _this_thread: PhantomData<*const ()>,
}

/// What parent and child share.
struct Shared<'a> {
    image: &'a Image,
    ruleset: Option<BorrowedFd<'a>>,
    parent: Pid,
    /// The arguments, after a spare slot for the shell that runs a script with no `#!` line.
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    prepared: bool,
    failure: Option<io::Error>,
}

impl Launcher {
    /// Blocks every signal on this thread for good, so that no handler runs in a child on borrowed memory.
    pub fn new() -> Self {
        // glibc's setuid signals every thread with SIGSETXID and waits for each, so that one stays unblocked. Its
        // handler ignores other senders.
        const SETXID: u64 = 1 << 32;
        set_mask(!SETXID);
        Self { stack: Vec::with_capacity(STACK_BYTES / size_of::<u128>()), _this_thread: PhantomData }
    }

    /// Returns once the child has called exec or failed to. With a Landlock `ruleset` it enters a new domain.
    pub fn spawn(&mut self, image: &Image, ruleset: Option<BorrowedFd>) -> io::Result<Spawned> {
        assert!(!image.argv.is_empty());
        let end = || iter::once(ptr::null());
        let mut shared = Shared {
            image,
            ruleset,
            parent: process::getpid(),
            argv: end().chain(image.argv.iter().map(|it| it.as_ptr())).chain(end()).collect(),
            env: image.env.iter().map(|it| it.as_ptr()).chain(end()).collect(),
            prepared: false,
            failure: None,
        };
        let top = self.stack.spare_capacity_mut().as_mut_ptr_range().end;
        let watch = ExitWatch::unless_pidfds()?;
        let with_pidfd = if watch.is_none() { libc::CLONE_PIDFD } else { 0 };
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | with_pidfd | libc::SIGCHLD;
        let mut pidfd: c_int = -1;
        oom::raise();
        // SAFETY: the stack is aligned and otherwise unused. CLONE_VFORK suspends this thread until the child
        // has left this address space, so until then the child alone uses it, `shared` and this thread's errno.
        let pid = unsafe { libc::clone(child, top.cast(), flags, (&raw mut shared).cast(), &raw mut pidfd) };
        let pid = check(pid);
        // The child has normally restored it already, unless it was killed first.
        oom::restore();
        let pid = Pid::from_raw(pid?).expect("the child does not return from clone");
        let pidfd = match watch {
            Some(watch) => watch.on(pid),
            // SAFETY: CLONE_PIDFD stored a new descriptor there.
            None => unsafe { OwnedFd::from_raw_fd(pidfd) },
        };
        let Some(failure) = shared.failure else { return Ok(Spawned::Running { pid, pidfd }) };
        let _ = process::waitpid(Some(pid), WaitOptions::empty());
        if shared.prepared { Ok(Spawned::NoProgram(failure)) } else { Err(failure) }
    }
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: this is the `Shared` of the suspended parent.
    let shared = unsafe { &mut *shared.cast::<Shared>() };
    let Err(failure) = prepare(shared).and_then(|()| exec(shared));
    shared.failure = Some(failure);
    // SAFETY: it ends only this process, and runs none of the parent's exit handlers.
    unsafe { libc::_exit(127) }
}

fn prepare(shared: &mut Shared) -> io::Result<()> {
    let image = shared.image;
    oom::restore();
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() != Some(shared.parent) {
        return Err(io::Error::from_raw_os_error(libc::ESRCH));
    }
    if let Some(cgroup) = &image.cgroup {
        // The borrowed memory stays on the parent's account, and the kernel spares a child that is in vfork.
        rustix::io::write(cgroup, b"0")?;
    }
    if let Some(ruleset) = shared.ruleset {
        // SAFETY: the call touches no memory.
        check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })?;
    }
    // Not rustix's: it asserts that the result is a valid pid, and gVisor returns 0.
    nix::unistd::setsid()?;
    process::fchdir(&image.cwd)?;
    if image.terminal {
        process::ioctl_tiocsctty(&image.stdio[0])?;
    }

    redirect(&image.stdio)?;
    // SAFETY: the child has its own table of descriptors, and uses none of them after this. gVisor reads the upper
    // bound as a signed number.
    check(unsafe { libc::syscall(libc::SYS_close_range, 3, i32::MAX, 0) })?;

    image.attributes.apply();
    for &(resource, limit) in &image.limits {
        process::setrlimit(resource, limit)?;
    }
    // Exec resets handlers, but would pass on what is ignored or blocked.
    (1..=LAST_SIGNAL).for_each(|signal| set_disposition(signal, Disposition::Default));
    set_mask(0);
    shared.prepared = true;
    Ok(())
}

/// Makes these the standard descriptors, without allocating.
fn redirect(stdio: &[OwnedFd; 3]) -> rustix::io::Result<()> {
    // A source below 3 would be overwritten or keep its close-on-exec flag, so it is copied first.
    let copy =
        |fd: &OwnedFd| (fd.as_raw_fd() < 3).then(|| rustix::io::fcntl_dupfd_cloexec(fd, 3)).transpose();
    let copies = [copy(&stdio[0])?, copy(&stdio[1])?, copy(&stdio[2])?];
    let source = |n: usize| copies[n].as_ref().unwrap_or(&stdio[n]);
    dup2_stdin(source(0)).and_then(|()| dup2_stdout(source(1))).and_then(|()| dup2_stderr(source(2)))
}

/// Whether this user has so many processes that, with RLIMIT_NPROC at `limit`, a fork would be refused. The kernel
/// does not show that count, so a child tries.
pub fn has_reached_nproc(limit: u64) -> bool {
    /// Says whether `work` succeeded in a child. It must not allocate or lock: other threads are not copied.
    fn in_child(work: impl FnOnce() -> bool) -> bool {
        // SAFETY: memory and descriptors are copied, and the child runs only `work`. It raises no signal at exit.
        let forked = check(unsafe { libc::syscall(libc::SYS_clone, 0usize, 0usize, 0usize, 0usize, 0usize) });
        let Ok(pid) = forked else { return false };
        let Some(child) = Pid::from_raw(pid as i32) else {
            let code = c_int::from(!work());
            // SAFETY: it ends only this process, and runs none of the parent's exit handlers.
            unsafe { libc::_exit(code) }
        };
        let wait = || process::waitpid(Some(child), WaitOptions::from_bits_retain(libc::__WALL as u32));
        matches!(rustix::io::retry_on_intr(wait), Ok(Some((_, status))) if status.exit_status() == Some(0))
    }
    let with_child = Rlimit { current: Some(limit + 1), maximum: Some(limit + 1) };
    !in_child(|| process::setrlimit(Resource::Nproc, with_child).is_ok() && in_child(|| true))
}

/// Tries each path as a shell does.
fn exec(Shared { image, argv, env, .. }: &mut Shared) -> io::Result<Infallible> {
    let mut failure = io::Error::from_raw_os_error(libc::ENOENT);
    for path in &image.paths {
        // SAFETY: both arrays end in null, and point to strings that `image` keeps alive.
        unsafe { libc::execve(path.as_ptr(), argv[1..].as_ptr(), env.as_ptr()) };
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR) => {}
            // A directory of PATH that cannot be searched does not make the program exist.
            Some(libc::EACCES) if image.paths.len() > 1 && rustix::fs::stat(path.as_c_str()).is_err() => {}
            Some(libc::EACCES) => failure = error,
            Some(libc::ENOEXEC) if is_text(path) => {
                (argv[0], argv[1]) = (c"/bin/sh".as_ptr(), path.as_ptr());
                // SAFETY: as above.
                unsafe { libc::execve(argv[0], argv.as_ptr(), env.as_ptr()) };
                return Err(error);
            }
            _ => return Err(error),
        }
    }
    Err(failure)
}

/// Tells a script from a program for another machine.
fn is_text(path: &std::ffi::CStr) -> bool {
    use rustix::fs::{Mode, OFlags, open};
    let mut start = [0; 80];
    open(path, OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())
        .and_then(|file| rustix::io::read(file, &mut start))
        .is_ok_and(|length| !start[..length].contains(&0))
}

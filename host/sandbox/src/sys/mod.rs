//! The system calls that rustix and nix lack or cannot make safe. All of this crate's `unsafe` is here.
#![allow(unsafe_code)]

pub(crate) mod notify;
pub mod signals;

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::net::{AddressFamily, SocketType};
use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use tokio::io::{Interest, unix::AsyncFd};

fn check(returned: impl Into<i64>) -> io::Result<i64> {
    match returned.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Proof that this is the start of a program: one thread, and no descriptor open but the standard three.
pub struct Alone(());

impl Alone {
    /// Closes whatever else was inherited. Only the first lines of a `main` may call it.
    pub fn at_start() -> io::Result<Self> {
        // gVisor refuses a higher bound.
        // SAFETY: this early, no value owns a descriptor above 2.
        check(unsafe { libc::syscall(libc::SYS_close_range, 3, i32::MAX, 0) })?;
        Ok(Self(()))
    }

    /// The same, for a program that was given a channel as descriptor 3.
    pub fn with_channel(channel: &OwnedFd) -> io::Result<Self> {
        assert_eq!(channel.as_raw_fd(), 3);
        // SAFETY: this early, no value owns a descriptor above the channel.
        check(unsafe { libc::syscall(libc::SYS_close_range, 4, u32::MAX, 0) })?;
        Ok(Self(()))
    }

    /// Forks, with `flags` as for clone(2). The parent gets the child's pid.
    pub fn fork(&self, flags: libc::c_int) -> io::Result<Option<Pid>> {
        assert_eq!(flags & (libc::CLONE_VM | libc::CLONE_FILES), 0);
        // SAFETY: memory and descriptors are copied, and with one thread no lock is held in the copy.
        let pid = check(unsafe { libc::syscall(libc::SYS_clone, flags as libc::c_ulong, 0, 0, 0, 0) })?;
        Ok(Pid::from_raw(pid as i32))
    }

    /// Runs `work` in a child that has `stdout` as its standard output, and no descriptor above the standard three.
    pub(crate) fn fork_bare(&self, stdout: OwnedFd, work: impl FnOnce()) -> io::Result<Pid> {
        if let Some(child) = self.fork(libc::SIGCHLD)? {
            return Ok(child);
        }
        // The child never returns or unwinds, so the values that owned the other descriptors are never dropped.
        if rustix::stdio::dup2_stdout(&stdout).is_ok() && Self::at_start().is_ok() {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        }
        exit_now()
    }

    /// Moves into new namespaces.
    pub fn unshare(&self, flags: UnshareFlags) -> io::Result<()> {
        // SAFETY: there is no other thread whose descriptors could part from ours.
        Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
    }
}

/// Has the runtime watch a descriptor for input.
pub fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and nothing in this crate replaces one inside an `AsyncFd`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// The listening SEQPACKET socket that a service manager passed to this process, if it passed any.
pub fn activated_socket() -> io::Result<Option<OwnedFd>> {
    use rustix::net::sockopt::{socket_acceptconn, socket_type};
    static TAKEN: std::sync::Once = std::sync::Once::new();
    let mut passed = Ok(Vec::new());
    TAKEN.call_once(|| passed = sd_notify::listen_fds().map(Vec::from_iter));
    let fd = match passed?[..] {
        [] => return Ok(None),
        [fd] => fd,
        _ => return Err(io::Error::other("there is more than one")),
    };
    // SAFETY: `listen_fds` has just seen it open.
    let socket = unsafe { BorrowedFd::borrow_raw(fd) };
    if socket_type(socket)? != SocketType::SEQPACKET || !socket_acceptconn(socket)? {
        return Err(io::Error::other("it is not a listening SEQPACKET socket"));
    }
    // SAFETY: it was inherited, so nothing here owns it, and `TAKEN` gives it out once.
    Ok(Some(unsafe { std::os::fd::FromRawFd::from_raw_fd(fd) }))
}

/// Ends a forked child without running the parent's exit handlers.
pub fn exit_now() -> ! {
    // SAFETY: _exit touches no memory.
    unsafe { libc::_exit(0) }
}

/// Sets `MOUNT_ATTR_*` flags on a mount, and with `recursive` on all beneath it. With `idmap`, owners are
/// seen through that user namespace.
pub(crate) fn mount_setattr(
    mount: BorrowedFd,
    set: u64,
    recursive: bool,
    idmap: Option<BorrowedFd>,
) -> io::Result<()> {
    let attr = libc::mount_attr {
        attr_set: set | idmap.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        // Otherwise a later mount on the machine would appear inside, without these flags.
        propagation: libc::MS_PRIVATE,
        userns_fd: idmap.map_or(0, |fd| fd.as_raw_fd() as u64),
    };
    change_mount(mount, attr, recursive)
}

/// Lifts the read-only flag of one mount.
pub fn mount_make_writable(mount: BorrowedFd) -> io::Result<()> {
    let attr =
        libc::mount_attr { attr_set: 0, attr_clr: libc::MOUNT_ATTR_RDONLY, propagation: 0, userns_fd: 0 };
    change_mount(mount, attr, false)
}

fn change_mount(mount: BorrowedFd, attr: libc::mount_attr, recursive: bool) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (call, fd, path) = (libc::SYS_mount_setattr, mount.as_raw_fd(), c"".as_ptr());
    // SAFETY: the path is a C string, and `attr` is readable for the size given.
    check(unsafe { libc::syscall(call, fd, path, flags, &attr, size_of_val(&attr)) }).map(drop)
}

/// The kernel's version of Landlock, or -1 if it has none.
pub fn landlock_version() -> i32 {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call touches no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION) as i32 }
}

/// The paths of the shared objects in this process, and whether each is the dynamic loader.
pub fn loaded_objects() -> Vec<(PathBuf, bool)> {
    type Found = Vec<(PathBuf, bool)>;
    unsafe extern "C" fn add(
        info: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut libc::c_void,
    ) -> libc::c_int {
        // SAFETY: libc gives a valid entry whose name is a C string, and `found` is the vector below.
        unsafe {
            let name = OsStr::from_bytes(CStr::from_ptr((*info).dlpi_name).to_bytes());
            (*found.cast::<Found>()).push((name.into(), (*info).dlpi_addr == libc::getauxval(libc::AT_BASE)));
        }
        0
    }
    let mut found = Found::new();
    // SAFETY: `add` is called only during this call, on this thread.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut found).cast()) };
    found
}

/// Brings up the loopback interface of this network namespace.
pub fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: (libc::IFF_UP | libc::IFF_LOOPBACK) as _ },
    };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    // SAFETY: SIOCSIFFLAGS reads one ifreq.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) }).map(drop)
}

/// The supplementary groups that a socket's peer had when it connected.
pub fn peer_groups(socket: BorrowedFd) -> io::Result<Vec<u32>> {
    let mut groups = vec![0u32; 32];
    loop {
        let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
        // SAFETY: `groups` is writable for `bytes` bytes.
        let got = check(unsafe {
            let buffer = groups.as_mut_ptr().cast();
            libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &mut bytes)
        });
        // Whether or not they fitted, `bytes` now says how many there are.
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        match got {
            Err(error) if error.raw_os_error() == Some(libc::ERANGE) => {}
            got => return got.map(|_| groups),
        }
    }
}

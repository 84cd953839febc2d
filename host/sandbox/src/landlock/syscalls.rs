//! The system calls that reach what namespaces would have made private, and that Landlock does not govern.

use std::io;

use landlock::ABI;
use libc::c_long;

use super::notes::{scopes_signals, scopes_sockets};
use crate::restrict::seccomp::{Filter, SIGNALLING, SYS_FCHMODAT2, SYS_SETXATTRAT, has, is, is_not, masked};
use crate::sys::notify::Listener;

/// The machine's IPC objects and namespaces.
const FORBIDDEN: &[c_long] = &[
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    libc::SYS_msgctl,
    libc::SYS_msgget,
    libc::SYS_msgrcv,
    libc::SYS_msgsnd,
    libc::SYS_semctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_setns,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_shmget,
];

/// Calls that the broker does not know, or that hide their flags behind a pointer. Programs use others instead.
const MISSING: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_openat2,
    SYS_SETXATTRAT,
    466, // removexattrat
    469, // file_setattr
    #[cfg(target_arch = "x86_64")]
    libc::SYS_futimesat,
];

const ATTRIBUTES: &[c_long] = &[
    libc::SYS_fremovexattr,
    libc::SYS_fsetxattr,
    libc::SYS_lremovexattr,
    libc::SYS_lsetxattr,
    libc::SYS_removexattr,
    libc::SYS_setxattr,
];

/// What the broker does for a command, if the file is one that it may change.
const METADATA: &[c_long] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_utimensat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utimes,
];

/// Calls that open a file, and the argument with their flags.
const OPENING: &[(c_long, u8)] = &[
    (libc::SYS_openat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
];

/// Requests by which a file's owner can change it through a descriptor that only reads, by type and number: its
/// flags, version (twice), project, verity and encryption.
const CHANGING_IOCTLS: &[(u8, u8)] = &[(b'f', 2), (b'v', 2), (b'f', 4), (b'X', 32), (b'f', 133), (b'f', 19)];
const ACCESS_MODE: i32 = libc::O_WRONLY | libc::O_RDWR;
const BTRFS_IOCTLS: u8 = 0x94;
const F_SETOWN_EX: i32 = 15;
const FIOSETOWN: i32 = 0x8901;
const SIOCSPGRP: i32 = 0x8902;

/// Restricts execd and everything it starts.
pub fn restrict_cell(abi: ABI) -> io::Result<()> {
    crate::restrict::syscalls::restrict_cell()?;
    let mut denied = Filter::all(FORBIDDEN);
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        denied.when(call, &[has(0, libc::CLONE_NEWUSER)])?;
    }
    // Even loopback is the machine's. Listing the interfaces is harmless, and Node fails without it.
    denied.when(libc::SYS_socket, &[is_not(0, libc::AF_UNIX), is_not(0, libc::AF_NETLINK)])?;
    denied.when(libc::SYS_socket, &[is(0, libc::AF_NETLINK), is_not(2, libc::NETLINK_ROUTE)])?;
    denied.when(libc::SYS_socketpair, &[is_not(0, libc::AF_UNIX)])?;
    if !scopes_sockets(abi) {
        // Nothing else would keep a command from the host's socket. A datagram pair can send to any address.
        denied.when(libc::SYS_socket, &[is(0, libc::AF_UNIX)])?;
        for kind in [libc::SOCK_DGRAM, libc::SOCK_RAW] {
            denied.when(libc::SYS_socketpair, &[masked(1, 0xf, kind)])?;
        }
    }
    for &(call, flags) in OPENING {
        // Landlock checks nothing of an open that is for neither reading nor writing.
        denied.when(call, &[has(flags, ACCESS_MODE)])?;
        if abi < ABI::V3 {
            denied.when(call, &[masked(flags, ACCESS_MODE | libc::O_TRUNC, libc::O_TRUNC)])?;
        }
    }
    for &(kind, number) in CHANGING_IOCTLS {
        denied.when(libc::SYS_ioctl, &[masked(1, 0xffff, i32::from_be_bytes([0, 0, kind, number]))])?;
    }
    let clones = [libc::FICLONE, libc::FICLONERANGE].map(|request| is_not(1, request as i32));
    denied
        .when(libc::SYS_ioctl, &[&[masked(1, 0xff00, i32::from(BTRFS_IOCTLS) << 8)], &clones[..]].concat())?;
    denied.refuse(libc::EPERM)
}

/// Restricts the thread that starts commands, and gives the calls that the broker is to decide.
pub fn restrict_commands(abi: ABI) -> io::Result<Listener> {
    let (mut brokered, mut missing, mut denied) =
        (Filter::all(METADATA), Filter::all(MISSING), Filter::all(&[]));
    brokered.when(libc::SYS_ioctl, &[is(1, libc::TIOCGPTPEER as i32)])?;
    if abi < ABI::V3 {
        brokered.add(libc::SYS_truncate);
    }
    if !scopes_signals(abi) {
        // A command's own process group is always inside.
        SIGNALLING.iter().try_for_each(|call| brokered.when(*call, &[is_not(0, 0)]))?;
        brokered.when(libc::SYS_fcntl, &[is(1, libc::F_SETOWN), is_not(2, 0)])?;
        missing.add(libc::SYS_pidfd_send_signal);
        denied.when(libc::SYS_fcntl, &[is(1, F_SETOWN_EX)])?;
        [FIOSETOWN, SIOCSPGRP].iter().try_for_each(|it| denied.when(libc::SYS_ioctl, &[is(1, *it)]))?;
    }
    let listener = Listener::install(&brokered.compile(libc::SECCOMP_RET_USER_NOTIF)?)?;
    // Once ours is closed, a listener of a command's own could let the same calls through.
    denied.when(libc::SYS_seccomp, &[has(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32)])?;
    denied.refuse(libc::EPERM)?;
    missing.refuse(libc::ENOSYS)?;
    Filter::all(ATTRIBUTES).refuse(libc::EOPNOTSUPP)?;
    Ok(listener)
}

//! The system calls that a cell may not make. The list is short: namespaces give private resources, and only
//! what they do not cover is forbidden.

use std::io;

use libc::c_long;

use super::seccomp::{Filter, SIGNALLING, SYS_FCHMODAT2, has, is, is_not, is_not_null};

/// Kernel state that no namespace makes private, and interfaces with a record of escapes. io_uring would also
/// get around every rule here.
const FORBIDDEN: &[c_long] = &[
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_io_uring_setup,
    libc::SYS_keyctl,
    libc::SYS_open_by_handle_at,
    libc::SYS_perf_event_open,
    libc::SYS_request_key,
    libc::SYS_syslog,
    libc::SYS_userfaultfd,
];

/// Calls that change a mode, and the argument that holds it.
const CHMOD: &[(c_long, u8)] = &[
    (libc::SYS_fchmod, 1),
    (libc::SYS_fchmodat, 2),
    (SYS_FCHMODAT2, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, 1),
];

/// Calls that make a file: the argument that holds its mode, and the one with open's flags if there is one.
const CREATES: &[(c_long, u8, Option<u8>)] = &[
    (libc::SYS_mknodat, 2, None),
    (libc::SYS_openat, 3, Some(2)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_creat, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mknod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 2, Some(1)),
];

/// Calls that change an owner, and the argument that holds the uid. The gid is the next.
const CHOWN: &[(c_long, u8)] = &[
    (libc::SYS_fchown, 1),
    (libc::SYS_fchownat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, 1),
];

/// Restricts execd and everything it starts.
pub fn restrict_cell() -> io::Result<()> {
    forbidden()?.refuse(libc::EPERM)
}

/// The same in an image, where [`set_id_changes`] are left to a listener.
pub fn restrict_cell_in_image() -> io::Result<()> {
    forbidden_anywhere()?.refuse(libc::EPERM)
}

/// Has calls succeed, and do nothing, that packages make and that take a second user: giving a file away, and setting
/// groups. Becoming another user still fails.
pub fn pretend_ownership() -> io::Result<()> {
    let mut calls = Filter::all(&[libc::SYS_setgroups]);
    for (call, id) in CHOWN.iter().flat_map(|&(call, uid)| [(call, uid), (call, uid + 1)]) {
        calls.when(call, &[is_not(id, 0), is_not(id, -1)])?;
    }
    calls.refuse(0)
}

/// Takes openat2 from commands, which then fall back to openat. Its mode is behind a pointer, where a filter
/// cannot look for set-id bits; execd itself needs the call. With no helper, they get no set-gid directory either.
pub fn restrict_commands() -> io::Result<()> {
    set_id_changes()?.refuse(libc::EPERM)?;
    Filter::all(&[libc::SYS_openat2]).refuse(libc::ENOSYS)
}

/// The same, for commands whose [`set_id_changes`] a listener decides.
pub fn restrict_helped_commands() -> io::Result<()> {
    let mut missing = Filter::all(&[libc::SYS_openat2]);
    // Once ours is closed, a listener of a command's own could let those calls through.
    missing.when(libc::SYS_seccomp, &[has(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32)])?;
    missing.refuse(libc::ENOSYS)
}

/// What [`forbidden`] must leave out in part, since a filter cannot tell a directory from a file. Commands must not make
/// these calls.
pub fn set_id_changes() -> io::Result<Filter> {
    let mut calls = Filter::all(&[]);
    [libc::S_ISUID, libc::S_ISGID]
        .into_iter()
        .try_for_each(|bit| add_changes(&mut calls, bit))
        .map(|()| calls)
}

fn add_changes(calls: &mut Filter, bit: u32) -> io::Result<()> {
    CHMOD.iter().try_for_each(|&(call, mode)| calls.when(call, &[has(mode, bit as i32)]))
}

/// A recorder only reads and writes files. It runs no program, opens no socket and signals nobody.
pub fn restrict_recorder() -> io::Result<()> {
    let others = [libc::SYS_execve, libc::SYS_execveat, libc::SYS_socket, libc::SYS_pidfd_send_signal];
    Filter::all(&[SIGNALLING, &others].concat()).refuse(libc::EPERM)
}

pub fn forbidden() -> io::Result<Filter> {
    let mut denied = forbidden_anywhere()?;
    add_changes(&mut denied, libc::S_ISUID).map(|()| denied)
}

fn forbidden_anywhere() -> io::Result<Filter> {
    let mut denied = Filter::all(FORBIDDEN);
    // `nosuid` holds only inside: on disk a set-id bit would lend the owner's rights to whoever runs the file.
    for &(call, mode, flags) in CREATES {
        for set_id in [libc::S_ISUID, libc::S_ISGID].map(|bit| bit as i32) {
            let Some(flags) = flags else {
                denied.when(call, &[has(mode, set_id)])?;
                continue;
            };
            for creates in [libc::O_CREAT, libc::O_TMPFILE] {
                denied.when(call, &[has(mode, set_id), has(flags, creates)])?;
            }
        }
    }
    // Setting the limits of execd, under any of its threads' ids, would stop it.
    denied.when(libc::SYS_prlimit64, &[is_not(0, 0), is_not_null(2)])?;
    // Other families, such as vsock, reach past a network namespace.
    let usual = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    denied.when(libc::SYS_socket, &usual.map(|family| is_not(0, family)))?;
    // Typing into a terminal.
    for request in [libc::TIOCSTI, libc::TIOCLINUX] {
        denied.when(libc::SYS_ioctl, &[is(1, request as i32)])?;
    }
    Ok(denied)
}

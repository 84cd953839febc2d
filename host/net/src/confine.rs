//! Giving up privilege for good, and then all that carrying connections does not need. Any failure ends the process.
//! The image process builds on the same steps.

use std::collections::BTreeMap;
use std::io;

use execd_sandbox::user::{self, User};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    RulesetError, Scope, path_beneath_rules,
};
use libc::*;
use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::SeccompCmpOp::MaskedEq;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};

/// What getaddrinfo reads. A Landlock rule is on an inode, so it takes a new process to read a file that is replaced.
pub const RESOLVER_FILES: [&str; 5] =
    ["/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf"];
/// Where it loads the modules that nsswitch.conf names.
pub const LIBRARIES: [&str; 5] = ["/etc/ld.so.cache", "/lib", "/lib64", "/usr/lib", "/usr/lib64"];

/// The calls that are allowed with any arguments.
#[rustfmt::skip]
const CALLS: &[&[c_long]] = &[
    // Descriptors, and waiting for them.
    &[SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_lseek, SYS_close],
    &[SYS_fstat, SYS_newfstatat, SYS_statx, SYS_epoll_ctl, SYS_epoll_pwait, SYS_ppoll],
    #[cfg(target_arch = "x86_64")]
    &[SYS_stat, SYS_epoll_wait, SYS_poll],
    // Sockets. getifaddrs binds one of netlink; nothing may listen.
    &[SYS_bind, SYS_connect, SYS_shutdown, SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt],
    &[SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_sendmmsg],
    // Memory and threads.
    &[SYS_brk, SYS_mmap, SYS_mremap, SYS_munmap, SYS_mprotect, SYS_madvise],
    &[SYS_futex, SYS_rseq, SYS_set_robust_list, SYS_sched_yield, SYS_sched_getaffinity, SYS_exit, SYS_exit_group],
    &[SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall],
    // Facts about this process and machine.
    &[SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid],
    &[SYS_uname, SYS_getrandom, SYS_clock_gettime],
];

/// An argument's position, a mask, and what the masked argument must equal.
type Test = (u8, c_int, c_int);

const WRITING: c_int = O_ACCMODE | O_CREAT | O_TRUNC;
const SOCKET_TYPE: c_int = !(SOCK_CLOEXEC | SOCK_NONBLOCK);

/// The calls that are allowed if they pass all the tests of one row.
const CALLS_IF: &[(c_long, &[Test])] = &[
    (SYS_openat, &[(2, WRITING, O_RDONLY)]),
    #[cfg(target_arch = "x86_64")]
    (SYS_open, &[(1, WRITING, O_RDONLY)]),
    (SYS_clone, &[(0, CLONE_THREAD, CLONE_THREAD)]),
    // From F_DUPFD to F_SETFL. F_SETOWN could send signals.
    (SYS_fcntl, &[(1, !3, 0)]),
    (SYS_fcntl, &[(1, !0, F_SETFL)]),
    (SYS_ioctl, &[(1, !0, FIONBIO as c_int)]),
    (SYS_ioctl, &[(1, !0, FIONREAD as c_int)]),
    (SYS_ioctl, &[(1, !0, SIOCGIFINDEX as c_int)]),
    // Not SEQPACKET, by which it could call a host as the owner.
    (SYS_socket, &[(0, !0, AF_UNIX), (1, SOCKET_TYPE, SOCK_STREAM)]),
    (SYS_socket, &[(0, !0, AF_INET)]),
    (SYS_socket, &[(0, !0, AF_INET6)]),
    (SYS_socket, &[(0, !0, AF_NETLINK), (2, !0, NETLINK_ROUTE)]),
];

/// Becomes `owner`, with no capability but those `kept` and no way to gain one. A host without privilege has only its own
/// ids to give.
pub fn drop_privilege(owner: &User, kept: CapabilitySet) -> io::Result<()> {
    // Out of reach of the keys of the host's terminal.
    process::setsid()?;
    let files = process::getrlimit(Resource::Nofile);
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    if user::privileged() {
        // What is kept stays inheritable, which it cannot become once the bounding set is empty.
        thread::set_capabilities(None, CapabilitySets { inheritable: kept, ..thread::capabilities(None)? })?;
        thread::set_keep_capabilities(!kept.is_empty())?;
        user::bound_to(CapabilitySet::empty())?;
        owner.become_for_good()?;
    }
    user::keep_only(kept)?;
    // A change of ids resets these two. If the host has died already, the socket of orders is at its end.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Rules that allow nothing yet. Every cell needs version 2. What later ones add is a second wall: seccomp refuses
/// truncation, device ioctls and signals.
pub fn no_files() -> Result<RulesetCreated, RulesetError> {
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V2))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(ABI::V6))?
        .scope(Scope::Signal)?
        .create()
}

/// Leaves it only the resolver's files, to read.
pub(crate) fn restrict_files() -> Result<(), RulesetError> {
    no_files()?
        .add_rules(path_beneath_rules(RESOLVER_FILES.iter().chain(&LIBRARIES), AccessFs::ReadFile))?
        .restrict_self()
        .map(drop)
}

/// Allows `more` calls too, with any arguments. Any other fails with ENOSYS, on which libc falls back from clone3 to clone.
pub fn restrict_calls(more: &[c_long], makes_sockets: bool) -> Result<(), seccompiler::Error> {
    let mut allowed: BTreeMap<_, _> = CALLS.concat().into_iter().map(|call| (call, Vec::new())).collect();
    let condition = |&(arg, mask, value): &Test| {
        SeccompCondition::new(arg, SeccompCmpArgLen::Dword, MaskedEq(mask as u32 as u64), value as u64)
    };
    for (call, tests) in CALLS_IF.iter().filter(|(call, _)| makes_sockets || *call != SYS_socket) {
        let rule = SeccompRule::new(tests.iter().map(condition).collect::<Result<_, _>>()?)?;
        allowed.entry(*call).or_default().push(rule);
    }
    allowed.extend(more.iter().map(|call| (*call, Vec::new())));
    let (refuse, arch) = (SeccompAction::Errno(ENOSYS as u32), std::env::consts::ARCH.try_into()?);
    let filter = SeccompFilter::new(allowed, refuse, SeccompAction::Allow, arch)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use rustix::net::{AddressFamily, SocketType};

    use super::*;

    /// Both restrictions are per thread, so each is tried on a thread of its own.
    #[test]
    fn each_wall_holds_without_the_other() {
        let canary = tempfile::NamedTempFile::new().unwrap();
        let errors_under = |restrict: fn()| {
            let attempts = || {
                restrict();
                let run = std::process::Command::new("/bin/true").status().map(drop);
                let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).map(drop);
                [fs::read(&canary).map(drop), fs::write(&canary, "x"), run, socket.map_err(io::Error::from)]
                    .map(|it| it.err().and_then(|error| error.raw_os_error()))
            };
            std::thread::scope(|scope| scope.spawn(attempts).join().unwrap())
        };
        let (denied, missing) = (Some(EACCES), Some(ENOSYS));
        assert_eq!(errors_under(|| restrict_files().unwrap()), [denied, denied, denied, None]);
        assert_eq!(errors_under(|| restrict_calls(&[], true).unwrap()), [None, missing, missing, missing]);
    }
}

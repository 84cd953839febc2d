//! The umask, priority and resource limits of a new process.

use rustix::fs::Mode;
use rustix::process::{self, Resource, Rlimit};
use rustix::thread::{self, CpuSet};

const IOPRIO_WHO_PROCESS: libc::c_int = 1;

/// Where a process is to differ from its parent. None of it takes a privilege.
#[derive(Default)]
pub struct Attributes {
    pub umask: Option<Mode>,
    pub nice: Option<i32>,
    pub scheduler: Option<u32>,
    pub io_priority: Option<u32>,
    pub cpus: Option<CpuSet>,
    pub limits: Vec<(Resource, Rlimit)>,
}

impl Attributes {
    /// Applies them to the calling process, without allocating. Errors are ignored: Linux refuses none of these, and
    /// gVisor only those that it lacks.
    pub(super) fn apply(&self) {
        self.umask.map(process::umask);
        self.nice.map(|nice| process::setpriority_process(None, nice));
        self.cpus.as_ref().map(|cpus| thread::sched_setaffinity(None, cpus));
        if let Some(policy) = self.scheduler {
            // SAFETY: the kernel reads one int, the static priority.
            unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &0i32) };
        }
        if let Some(priority) = self.io_priority {
            // SAFETY: the call touches no memory.
            unsafe { libc::syscall(libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, priority) };
        }
        for &(resource, limit) in &self.limits {
            let _ = process::setrlimit(resource, limit);
        }
    }
}

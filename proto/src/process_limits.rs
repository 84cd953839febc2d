//! Priority and resource limits: reading this process's own, and telling which of two is stricter.

use rustix::process::{Resource, getpriority_process, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{ProcessLimits, ResourceLimit, sys};

const SCHED_BATCH: u32 = 3;
const SCHED_IDLE: u32 = 5;

impl ProcessLimits {
    /// The limits that are passed on. Linux ignores RLIMIT_LOCKS and RLIMIT_RSS, and execd tags commands with them.
    pub const RESOURCES: [(&str, Resource); 14] = [
        ("as", Resource::As),
        ("core", Resource::Core),
        ("cpu", Resource::Cpu),
        ("data", Resource::Data),
        ("fsize", Resource::Fsize),
        ("memlock", Resource::Memlock),
        ("msgqueue", Resource::Msgqueue),
        ("nice", Resource::Nice),
        ("nofile", Resource::Nofile),
        ("nproc", Resource::Nproc),
        ("rtprio", Resource::Rtprio),
        ("rttime", Resource::Rttime),
        ("sigpending", Resource::Sigpending),
        ("stack", Resource::Stack),
    ];

    /// What a child of the calling thread would run under.
    pub fn own() -> Self {
        let limit = |(name, resource): (&str, _)| {
            let limit = getrlimit(resource);
            (name.into(), ResourceLimit { soft: limit.current, hard: limit.maximum })
        };
        Self {
            nice: getpriority_process(None).unwrap_or(0),
            scheduler: sys::scheduler().unwrap_or(0),
            io_priority: sys::io_priority(),
            cpus: sched_getaffinity(None).map(|set| mask_of(&set)).unwrap_or_default().into(),
            rlimits: Self::RESOURCES.map(limit).into(),
        }
    }

    /// Whether this gives less than `other` in any way. Soft limits do not count, since any process can raise them.
    pub fn is_stricter_than(&self, other: &Self) -> bool {
        let hard = |limit: &ResourceLimit| limit.hard.unwrap_or(u64::MAX);
        let is_lower = |(name, limit)| other.rlimits.get(name).is_some_and(|it| hard(limit) < hard(it));
        self.nice > other.nice
            || self.scheduler_rank() > other.scheduler_rank()
            || self.io_rank().zip(other.io_rank()).is_some_and(|(own, other)| own > other)
            || !other.cpus.is_empty() && (0..CpuSet::MAX_CPU).any(|it| other.has_cpu(it) && !self.has_cpu(it))
            || self.rlimits.iter().any(is_lower)
    }

    /// Orders scheduling policies: a higher rank gets less CPU.
    pub fn scheduler_rank(&self) -> u32 {
        if matches!(self.scheduler, SCHED_BATCH | SCHED_IDLE) { self.scheduler } else { 0 }
    }

    /// Orders I/O priorities: a higher rank is served later.
    pub fn io_rank(&self) -> Option<u32> {
        self.io_priority.map(|priority| match (priority >> 13, priority & 7) {
            // With no class, a process is in the middle of the best-effort one.
            (0, _) => 2 * 8 + 4,
            (class, level) => class * 8 + level,
        })
    }

    /// Whether a process may run on this CPU.
    pub fn has_cpu(&self, cpu: usize) -> bool {
        self.cpus.is_empty() || self.cpus.get(cpu / 8).is_some_and(|byte| byte >> (cpu % 8) & 1 == 1)
    }
}

fn mask_of(set: &CpuSet) -> Vec<u8> {
    let mut mask = Vec::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).take(set.count() as usize) {
        mask.resize(cpu / 8 + 1, 0);
        mask[cpu / 8] |= 1 << (cpu % 8);
    }
    mask
}

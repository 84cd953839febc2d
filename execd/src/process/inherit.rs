//! What a command takes from its caller, as a child would from its parent, but never more than execd has.

use std::sync::OnceLock;

use execd_proto::ProcessLimits;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit};
use rustix::thread::CpuSet;

use crate::sys::Attributes;

/// The limit on descriptors that this process had before it raised its own. A command whose caller names none gets
/// it back, since those that use select(2) break with more.
pub(crate) static INHERITED_NOFILE: OnceLock<Rlimit> = OnceLock::new();

/// Where a command is to differ from execd.
pub(super) fn attributes(umask: Option<u32>, caller: Option<&ProcessLimits>) -> Attributes {
    let umask = umask.map(Mode::from_raw_mode).or(execd_tree::umask::own());
    let limits = ProcessLimits::RESOURCES.into_iter().filter_map(|it| limit(caller, it)).collect();
    let Some(caller) = caller else { return Attributes { umask, limits, ..Attributes::default() } };
    let own = ProcessLimits::own();
    Attributes {
        umask,
        limits,
        nice: Some(caller.nice).filter(|nice| *nice > own.nice),
        scheduler: Some(caller.scheduler).filter(|_| caller.scheduler_rank() > own.scheduler_rank()),
        io_priority: caller.io_priority.filter(|_| caller.io_rank() > own.io_rank()),
        cpus: (caller.cpus != own.cpus).then(|| common_cpus(caller, &own)).filter(|set| set.count() > 0),
    }
}

/// The caller's limit, within execd's hard one.
fn limit(caller: Option<&ProcessLimits>, (name, resource): (&str, Resource)) -> Option<(Resource, Rlimit)> {
    let Some(asked) = caller.and_then(|caller| caller.rlimits.get(name)) else {
        return INHERITED_NOFILE.get().filter(|_| resource == Resource::Nofile).map(|it| (resource, *it));
    };
    let own = getrlimit(resource);
    let maximum = lower(asked.hard, own.maximum);
    let limit = Rlimit { current: lower(asked.soft, maximum), maximum };
    (limit != own).then_some((resource, limit))
}

/// The lower of two limits, where `None` is no limit.
pub(super) fn lower(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.into_iter().chain(b).min()
}

fn common_cpus(a: &ProcessLimits, b: &ProcessLimits) -> CpuSet {
    let mut set = CpuSet::new();
    (0..CpuSet::MAX_CPU).filter(|cpu| a.has_cpu(*cpu) && b.has_cpu(*cpu)).for_each(|cpu| set.set(cpu));
    set
}

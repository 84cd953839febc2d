//! What a workspace's commands may use.

use execd_proto::{Error, Limits, Policy, Result};

/// The size of each private temporary directory, unless a quarter of the memory is less.
const TMP_BYTES: u64 = 4 << 30;
pub(crate) const PAGE_BYTES: u64 = 4096;
/// Under less, hardly any program starts.
const MIN_MEMORY_BYTES: u64 = 4 << 20;
const MAX_BYTES: u64 = 1 << 60;
/// The kernel takes no more.
const MAX_PIDS: u64 = 1 << 22;
const CPU_MILLIS: (u64, u64) = (10, 4_096_000);

pub fn resolve(policy: &Policy) -> Result<Limits> {
    let limits = policy.limits.unwrap_or_default();
    for (name, value, (least, most)) in [
        ("memory_bytes", limits.memory_bytes, (MIN_MEMORY_BYTES, MAX_BYTES)),
        ("pids", limits.pids.into(), (1, MAX_PIDS)),
        ("cpu_millis", limits.cpu_millis.into(), CPU_MILLIS),
        ("tmp_bytes", limits.tmp_bytes, (PAGE_BYTES, MAX_BYTES)),
    ] {
        if value != 0 && !(least..=most).contains(&value) {
            let next = format_args!("Set the limit between {least} and {most}, or leave it out.");
            return Err(Error::invalid(format_args!("the limit {name} cannot be {value}"), next));
        }
    }
    Ok(limits)
}

/// The lower of each limit.
pub fn lower(a: &Limits, b: &Limits) -> Limits {
    /// Zero stands for a limit that was not set.
    fn least<T: Copy + Default + Ord>(a: T, b: T) -> T {
        [a, b].into_iter().filter(|limit| *limit != T::default()).min().unwrap_or_default()
    }
    Limits {
        memory_bytes: least(a.memory_bytes, b.memory_bytes),
        pids: least(a.pids, b.pids),
        cpu_millis: least(a.cpu_millis, b.cpu_millis),
        tmp_bytes: least(a.tmp_bytes, b.tmp_bytes),
    }
}

/// The limits of a branch that has some of its `own`. Those raise nothing, not even a default of the workspace's.
pub fn within(workspace: &Limits, own: &Limits, default_pids: impl FnOnce() -> u32) -> Limits {
    let mut limits = lower(workspace, own);
    if workspace.pids == 0 && own.pids != 0 {
        limits.pids = own.pids.min(default_pids());
    }
    if own.tmp_bytes != 0 {
        limits.tmp_bytes = limits.tmp_bytes.min(tmp_bytes(workspace));
    }
    limits
}

/// The size of each of the three temporary directories. They take memory, and by default leave some even when full.
pub fn tmp_bytes(limits: &Limits) -> u64 {
    let machine = rustix::system::sysinfo();
    let machine = machine.totalram as u64 * u64::from(machine.mem_unit);
    let memory = if limits.memory_bytes == 0 { machine } else { limits.memory_bytes.min(machine) };
    let bytes = if limits.tmp_bytes == 0 { TMP_BYTES.min(memory / 4) } else { limits.tmp_bytes };
    bytes - bytes % PAGE_BYTES
}

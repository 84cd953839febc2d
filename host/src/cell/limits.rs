//! By what means this host holds a workspace's commands to their limits.

use execd_policy::limits::tmp_bytes;
use execd_policy::{Ability, Backend};
use execd_proto::{Code, Error, HelloResult, Limits, Result, Retry};

use super::cgroup;

const RLIMIT: &str = "rlimit_nproc";

/// Names what enforces each limit that is set, or refuses one that nothing here can.
pub(crate) fn means(limits: &Limits) -> Result<Vec<String>> {
    let mut means = Vec::new();
    for (controller, what, wanted) in
        [("memory", "memory", limits.memory_bytes != 0), ("cpu", "CPU", limits.cpu_millis != 0)]
    {
        if wanted {
            cgroup::with_controller(controller).map_err(|why| needs_cgroup(what, &why))?;
            means.push(format!("cgroup_{controller}"));
        }
    }
    if limits.pids != 0 {
        // A launcher applies one means to all limits.
        match cgroup::with_controller("pids") {
            Ok(_) => means.push("cgroup_pids".into()),
            Err(_) if means.is_empty() => means.push(RLIMIT.into()),
            Err(why) => return Err(needs_cgroup("processes", &why)),
        }
    }
    Ok(means)
}

fn needs_cgroup(what: &str, why: &str) -> Error {
    let next = if cgroup::is_v2() {
        "Leave that limit out, or run the host from a systemd unit, which delegates a cgroup (see docs/deploying.md)."
    } else {
        "Leave that limit out, or use a machine with cgroup v2 at /sys/fs/cgroup."
    };
    Error::new(Code::Unsupported, format_args!("cannot limit {what}: {why}"), next)
        .with_retry(Retry::AfterChange)
}

/// Adds a live cell's limits, and their means, to its greeting.
pub(crate) fn announce(backend: Backend, limits: &Limits, hello: &mut HelloResult) {
    let values = [
        ("memory_bytes", limits.memory_bytes),
        ("pids", limits.pids.into()),
        ("cpu_millis", limits.cpu_millis.into()),
        ("tmp_bytes", backend.require(Ability::TmpSize).map_or(0, |()| tmp_bytes(limits))),
    ];
    hello.limits.extend(values.into_iter().filter(|it| it.1 != 0).map(|(name, value)| (name.into(), value)));
    let means = means(limits).unwrap_or_default();
    if let (true, Err(why)) = (means.iter().any(|it| it == RLIMIT), cgroup::with_controller("pids")) {
        hello.notes.push(format!("Processes are limited by RLIMIT_NPROC, since {why}."));
    }
    hello.protections.extend(means);
}

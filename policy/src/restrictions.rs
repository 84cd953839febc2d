//! The part of a policy that takes something away, which a branch keeps for life.

use execd_proto::Limits;

use crate::{Masks, ResolvedPolicy};

#[derive(Clone, Debug, Default)]
pub struct Restrictions {
    pub masks: Masks,
    pub limits: Limits,
}

impl Restrictions {
    pub fn of(resolved: &ResolvedPolicy) -> Self {
        Self { masks: resolved.masks.clone(), limits: resolved.limits }
    }

    /// Leaves `policy` no looser than it was, and no looser than these.
    pub fn impose_on(&self, resolved: &mut ResolvedPolicy) {
        resolved.masks.add(&self.masks);
        let (now, then) = (resolved.limits, self.limits);
        resolved.limits = Limits {
            memory_bytes: lower(now.memory_bytes, then.memory_bytes),
            pids: lower(now.pids, then.pids),
            cpu_millis: lower(now.cpu_millis, then.cpu_millis),
            tmp_bytes: lower(now.tmp_bytes, then.tmp_bytes),
        };
    }
}

/// Zero stands for a limit that was not set.
fn lower<T: Copy + Default + Ord>(a: T, b: T) -> T {
    [a, b].into_iter().filter(|limit| *limit != T::default()).min().unwrap_or_default()
}

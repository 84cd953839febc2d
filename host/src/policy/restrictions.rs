//! The part of a policy that takes something away, which a branch keeps for life.

use execd_proto::Limits;
use serde::{Deserialize, Serialize};

use super::Guarded;
use crate::cell::View;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Restrictions {
    guarded: Guarded,
    limits: Limits,
}

impl Restrictions {
    pub fn of(view: &View) -> Self {
        Self { guarded: view.guarded.clone(), limits: view.limits }
    }

    /// Leaves `view` no looser than it was, and no looser than these.
    pub fn impose_on(&self, view: &mut View) {
        view.guarded.add(&self.guarded);
        let (now, then) = (view.limits, self.limits);
        view.limits = Limits {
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

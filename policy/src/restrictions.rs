//! The part of a policy that takes something away, which a branch keeps for life.

use execd_proto::Limits;

use crate::{Masks, ResolvedPolicy, limits};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restrictions {
    pub masks: Masks,
    pub limits: Limits,
}

impl Restrictions {
    pub fn of(resolved: &ResolvedPolicy) -> Self {
        Self { masks: resolved.masks.clone(), limits: resolved.limits }
    }

    /// The stricter of these and `other`, in each part.
    pub fn and(mut self, other: &Self) -> Self {
        self.masks.add(&other.masks);
        Self { limits: limits::lower(&self.limits, &other.limits), ..self }
    }

    /// Leaves `policy` no looser than it was, and no looser than these.
    pub fn impose_on(&self, resolved: &mut ResolvedPolicy) {
        Self { masks: resolved.masks, limits: resolved.limits } = Self::of(resolved).and(self);
    }
}

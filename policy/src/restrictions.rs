//! The part of a policy that a branch keeps for life: what takes something away, and the image.

use execd_proto::Limits;

use crate::{Image, Masks, ResolvedPolicy, limits};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restrictions {
    pub masks: Masks,
    pub limits: Limits,
    pub image: Option<Image>,
}

impl Restrictions {
    pub fn of(resolved: &ResolvedPolicy) -> Self {
        Self { masks: resolved.masks.clone(), limits: resolved.limits, image: resolved.image.clone() }
    }

    /// The stricter of these and `other` in each part, with the image of `other`.
    pub fn and(mut self, other: &Self) -> Self {
        self.masks.add(&other.masks);
        Self { limits: limits::lower(&self.limits, &other.limits), image: other.image.clone(), ..self }
    }

    /// Leaves `policy` no looser than it was, and no looser than these.
    pub fn impose_on(&self, resolved: &mut ResolvedPolicy) {
        Self { masks: resolved.masks, limits: resolved.limits, image: resolved.image } =
            Self::of(resolved).and(self);
    }
}

//! The most that a host lets anyone ask for.

use execd_proto::{Policy, Result};

use super::Extra;
use crate::place::{Place, Resolved};
use crate::policy::Reach;

pub(crate) struct Ceiling {
    readable: Vec<Place>,
    writable: Vec<Place>,
    reach: Reach,
}

impl Ceiling {
    /// Its paths are resolved once. One that does not exist yet is taken as it is written.
    pub fn new(policy: &Policy) -> Result<Self> {
        super::check_grantable(policy)?;
        let real = |path: &str| {
            let given = Place::parse(path)?;
            Ok(Resolved::of(&given).map_or(given, |resolved| resolved.real.into()))
        };
        let all = |paths: &[String]| paths.iter().map(|path| real(path)).collect::<Result<_>>();
        Ok(Self {
            readable: all(&policy.allow_read)?,
            writable: all(&policy.allow_write)?,
            reach: Reach::resolve(policy, real)?,
        })
    }

    /// Looks at no file.
    pub fn admits_servers(&self, wanted: &Policy) -> bool {
        Reach::resolve(wanted, Place::parse).is_ok_and(|reach| self.reach.covers(&reach))
    }

    pub fn admits(&self, extra: &Extra) -> bool {
        self.reach.covers(&extra.reach)
            && extra.settings.iter().all(|setting| self.writable.iter().any(|tree| setting.starts_with(tree)))
            && extra.paths.iter().all(|path| {
                let readable = self.readable.iter().filter(|_| path.read_only);
                self.writable.iter().chain(readable).any(|tree| path.place.starts_with(tree))
            })
    }
}

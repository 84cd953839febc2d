//! The most that a host lets anyone ask for.

use execd_proto::{Error, Policy, Result};

use crate::{Granted, HostPath, NetPolicy, Resolved, check_grantable};

pub struct Ceiling {
    readable: Vec<HostPath>,
    writable: Vec<HostPath>,
    net: NetPolicy,
}

impl Ceiling {
    /// Its paths are resolved once. One that does not exist yet is taken as it is written.
    pub fn new(policy: &Policy) -> Result<Self> {
        check_grantable(policy)?;
        if !policy.secrets.is_empty() {
            let next = "Name under `allow_net` the hosts that a granted secret may go to.";
            return Err(Error::invalid("a ceiling names no secrets", next));
        }
        let real = |path: &str| {
            let given = HostPath::parse(path)?;
            Ok(Resolved::of(&given).map_or(given, |resolved| resolved.real.into()))
        };
        let all = |paths: &[String]| paths.iter().map(|path| real(path)).collect::<Result<_>>();
        Ok(Self {
            readable: all(&policy.allow_read)?,
            writable: all(&policy.allow_write)?,
            net: NetPolicy::resolve(policy, real)?,
        })
    }

    /// Looks at no file.
    pub fn admits_servers(&self, wanted: &Policy) -> bool {
        NetPolicy::resolve(wanted, HostPath::parse).is_ok_and(|net| self.net.covers(&net))
    }

    pub fn admits(&self, extra: &Granted) -> bool {
        // A secret is bounded by its destination, which is among the rules once it has one.
        self.net.covers(&NetPolicy { secrets: Default::default(), ..extra.net.clone() })
            && (extra.unbound.is_empty() || !self.net.rules.is_empty())
            && extra.settings.iter().all(|setting| self.writable.iter().any(|tree| setting.starts_with(tree)))
            && extra.paths.iter().all(|path| {
                let readable = self.readable.iter().filter(|_| path.read_only);
                self.writable.iter().chain(readable).any(|tree| path.real.starts_with(tree))
            })
    }
}

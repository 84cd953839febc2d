//! What a cell may connect to.

pub mod address;
pub mod rule;
pub mod secret;
pub mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileTypeExt;

use execd_proto::{Code, Error, Policy, Result, Retry};
use rustix::fs::{Access, AtFlags, CWD};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use serde::{Deserialize, Serialize};

use self::rule::Rule;
use self::secret::SecretRule;
use crate::HostPath;
use crate::resolve::{Resolver, is_kernels, unreachable};

/// The servers outside a cell that its commands may reach.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetPolicy {
    /// Where commands may connect, with presets spelled out.
    pub rules: BTreeSet<Rule>,
    /// Ports of the machine's loopback.
    pub ports: BTreeSet<u16>,
    /// Unix sockets, by paths that are free of symlinks.
    pub sockets: BTreeSet<HostPath>,
    /// The destination of each is among `rules`.
    pub secrets: BTreeSet<SecretRule>,
}

impl NetPolicy {
    pub const MAX_RULES: usize = 256;
    /// Ports and sockets together.
    pub const MAX_SERVICES: usize = 32;
    pub const MAX_SECRETS: usize = 32;
    /// Where the proxy is in a cell. No command can want this port, since none may listen below 1024.
    pub const PROXY_PORT: u16 = 808;

    /// Reads a policy's hosts, ports, sockets and secrets. `socket` finds where a socket's path leads; for a policy that
    /// [`Self::describe`] wrote, [`HostPath::parse`] does.
    pub fn resolve(policy: &Policy, socket: impl FnMut(&str) -> Result<HostPath>) -> Result<Self> {
        let services = policy.allow_port.len() + policy.allow_socket.len();
        check_size(policy.allow_net.len(), services, policy.secrets.len())?;
        let secrets: BTreeSet<_> =
            policy.secrets.iter().cloned().map(SecretRule::try_from).collect::<Result<_>>()?;
        let rules: Vec<_> =
            policy.allow_net.iter().map(|entry| Rule::expand(entry)).collect::<Result<_>>()?;
        Self::default().union(&Self {
            rules: rules
                .into_iter()
                .flatten()
                .chain(secrets.iter().flat_map(SecretRule::destinations).map(Rule::from))
                .collect(),
            ports: policy.allow_port.iter().map(|&port| checked_port(port)).collect::<Result<_>>()?,
            sockets: policy.allow_socket.iter().map(String::as_str).map(socket).collect::<Result<_>>()?,
            secrets,
        })
    }

    pub fn describe(&self, policy: &mut Policy) {
        policy.allow_net = self.rules.iter().map(Rule::to_string).collect();
        policy.allow_port = self.ports.iter().map(|&port| port.into()).collect();
        policy.allow_socket = self.sockets.iter().map(HostPath::to_string).collect();
        policy.secrets = self.secrets.iter().map(SecretRule::to_string).collect();
    }

    /// Refuses variables that would put a secret's value in the place of its placeholder.
    pub fn check_not_set(&self, env: &BTreeMap<String, String>) -> Result<()> {
        let Some(SecretRule { name, .. }) = self.secrets.iter().find(|it| env.contains_key(&it.name)) else {
            return Ok(());
        };
        let next = format_args!("Leave out `--set-env {name}`, which would show commands the value.");
        Err(Error::invalid(format_args!("{name} is both a secret and a variable of the policy"), next))
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether this allows all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        other.beyond(self).is_empty()
    }

    /// The entries of this that `other` does not cover.
    pub fn beyond(&self, other: &Self) -> Self {
        let is_new = |rule: &&Rule| !other.rules.iter().any(|wider| wider.covers(rule));
        Self {
            rules: self.rules.iter().filter(is_new).cloned().collect(),
            ports: &self.ports - &other.ports,
            sockets: &self.sockets - &other.sockets,
            secrets: &self.secrets - &other.secrets,
        }
    }

    /// All that either allows, unless that is too much for one policy.
    pub fn union(&self, other: &Self) -> Result<Self> {
        let both = Self {
            rules: &self.rules | &other.rules,
            ports: &self.ports | &other.ports,
            sockets: &self.sockets | &other.sockets,
            secrets: &self.secrets | &other.secrets,
        };
        check_size(both.rules.len(), both.ports.len() + both.sockets.len(), both.secrets.len()).map(|()| both)
    }
}

fn check_size(rules: usize, services: usize, secrets: usize) -> Result<()> {
    if secrets > NetPolicy::MAX_SECRETS {
        let message = format_args!("a policy can have {} rules for secrets", NetPolicy::MAX_SECRETS);
        return Err(Error::new(Code::TooLarge, message, "Name fewer of them."));
    }
    if rules > NetPolicy::MAX_RULES {
        let message = format_args!("a policy can name {} hosts", NetPolicy::MAX_RULES);
        return Err(Error::new(Code::TooLarge, message, "Name several of them at once, as *.SUFFIX."));
    }
    if services > NetPolicy::MAX_SERVICES {
        let message = format_args!("a policy can name {} ports and sockets", NetPolicy::MAX_SERVICES);
        return Err(Error::new(Code::TooLarge, message, "Name fewer of them."));
    }
    Ok(())
}

fn checked_port(port: u32) -> Result<u16> {
    match u16::try_from(port) {
        Ok(NetPolicy::PROXY_PORT) => Err(Error::invalid(
            format_args!("port {port} is the proxy's inside a workspace"),
            "Move that server to another port.",
        )),
        Ok(port @ 1..) => Ok(port),
        _ => Err(Error::invalid(format_args!("there is no port {port}"), "Give a port from 1 to 65535.")),
    }
}

/// Tests without capabilities, since the process that connects has none, even where the owner is root.
fn may_connect_to(socket: &HostPath) -> rustix::io::Result<()> {
    let before = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..before })?;
    let tested = rustix::fs::accessat(CWD, &**socket, Access::WRITE_OK, AtFlags::EACCESS);
    set_capabilities(None, before).and(tested)
}

impl Resolver<'_> {
    /// The real path of a socket that the owner may connect to.
    pub fn socket(&mut self, path: &str) -> Result<HostPath> {
        let given = HostPath::parse(path)?;
        let real = self.follow(&given).map_err(|error| unreachable(&given, error))?;
        if is_kernels(&real) || self.host_paths.iter().any(|host_paths| real.starts_with(host_paths)) {
            let message = format_args!("{given} belongs to the host or the kernel");
            return Err(Error::new(Code::Denied, message, "Leave it out of the policy."));
        }
        if !real.metadata().map_err(|error| unreachable(&given, error))?.file_type().is_socket() {
            let next = "Name a Unix socket, or show a file with --allow-read.";
            return Err(Error::new(Code::WrongType, format_args!("{given} is not a socket"), next)
                .with_retry(Retry::AfterChange));
        }
        may_connect_to(&real).map_err(|error| unreachable(&given, error.into()))?;
        self.note_alias(given, &real);
        Ok(real)
    }
}

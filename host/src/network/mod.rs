//! The host's side of a cell's network. It keeps the listeners and the policy, and reads no byte of any connection.
//!
//! A socket stays in the namespace where it was made, so the host is handed `listeners` from inside the cell. It accepts
//! a client there, counts it against the limits, and passes it to the cell's network `process`, which [`execd_net`] is
//! the inside of. The `monitor` checks what that process asks about the connection, and [`Egress`] answers by the policy.
//! A client that does not use the proxy comes in by `direct`, at an address from `names`, and is then treated alike.

mod ask;
mod denials;
mod direct;
mod egress;
mod listeners;
mod monitor;
mod names;
mod origin;
mod process;
mod upstream;

use std::sync::Arc;

use execd_policy::net::variables;
use execd_policy::{NetPolicy, ResolvedPolicy, SecretValues};
use execd_proto::{Action, Error, Reply, Result};
use tokio::net::TcpListener;
use tokio_util::sync::DropGuard;

use self::direct::Direct;
use self::listeners::Listeners;
use crate::cell::{Cell, Entrances};
use crate::context::Context;
use crate::store::{Record, Who};

pub(crate) use self::egress::{Egress, TrafficMark};
pub(crate) use self::listeners::accept;
pub(crate) use self::origin::Origin;
pub(crate) use self::upstream::Upstreams;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("policy_hosts", NetPolicy::MAX_RULES as u64),
    ("policy_ports_and_sockets", NetPolicy::MAX_SERVICES as u64),
    ("policy_secrets", NetPolicy::MAX_SECRETS as u64),
    ("secret_bytes", execd_policy::net::secret::MAX_VALUE as u64),
    ("network_connections", egress::MAX_STREAMS as u64),
    ("user_network_connections", crate::account::MAX_USER_STREAMS as u64),
    ("proxy_header_bytes", execd_net::MAX_HEAD as u64),
    ("upstream_bytes", upstream::MAX_BYTES as u64),
    ("resolved_names", names::MAX_NAMES as u64),
    ("denials", denials::MAX_LISTED as u64),
    ("questions", ask::MAX_QUESTIONS as u64),
];

/// One live cell's proxy, ports and sockets. Dropping it closes them all, and kills the network process.
pub(crate) struct Network {
    pub egress: Arc<Egress>,
    listeners: Listeners,
    _close: DropGuard,
}

impl Network {
    /// Serves the proxy and the name server. It allows nothing until [`Self::apply`].
    pub fn open(entrances: Entrances, host: &Arc<Context>, record: &Record) -> Result<Self> {
        let listener = TcpListener::from_std(entrances.listener.into()).map_err(Error::internal)?;
        let egress = Arc::new(Egress::new(host, record, entrances.proc));
        let direct = Direct::start(entrances.direct, &egress).map_err(Error::internal)?;
        egress.spawn(listeners::serve_proxy(listener, egress.clone(), direct));
        Ok(Self { _close: egress.closed.clone().drop_guard(), egress, listeners: Listeners::default() })
    }

    /// Puts the policy's hosts, ports and sockets in force from the next connection on, all of them or none. Says
    /// which open connections it would no longer allow, one sentence each.
    pub async fn apply(
        &mut self,
        cell: &mut Cell,
        policy: &ResolvedPolicy,
        _values: &SecretValues,
        _expects_secrets: bool,
    ) -> Result<Vec<String>> {
        self.listeners.update(&self.egress, cell, policy).await?;
        Ok(self.egress.set_policy(policy.net.clone()))
    }

    /// Gives a command that is about to start its own address for the proxy, and notes its caller's settings.
    pub fn starting(&self, id: &str, who: Who, action: &mut Action) {
        let Some(asks) = variables::mark(id, action) else { return };
        self.egress.denials().begin(id, asks);
        // The network process is the owner's, so it is given nobody else's login.
        let owner = self.egress.owner.uid;
        let own = action.command_caller().and_then(|caller| caller.as_ref()?.upstream.clone());
        let upstream =
            own.filter(|_| who.uid == owner).unwrap_or_else(|| self.egress.host.upstreams.of(owner));
        self.egress.callers().begin(variables::address_of(id).into(), upstream);
    }

    /// Adds a command's denials to a reply about it.
    pub fn finished(&self, id: &str, action: &Action, reply: &mut Reply) {
        self.egress.denials().report(id, action, reply);
    }
}

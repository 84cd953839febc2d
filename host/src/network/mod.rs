//! The host's side of a cell's network. It keeps the listeners and the policy, and reads no byte of any connection.
//!
//! A socket stays in the namespace where it was made, so the host is handed `listeners` from inside the cell. It accepts
//! a client there, counts it against the limits, and passes it to the cell's network `process`, which [`execd_net`] is
//! the inside of. The `monitor` checks what that process asks about the connection, and [`Egress`] answers by the policy.

mod ask;
mod denials;
mod egress;
mod listeners;
mod monitor;
mod process;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use execd_policy::net::variables;
use execd_policy::{NetPolicy, ResolvedPolicy};
use execd_proto::{Action, Error, Reply, Result};
use tokio::net::TcpListener;
use tokio_util::sync::DropGuard;

use self::listeners::Listeners;
use crate::cell::Cell;
use crate::context::Context;
use crate::store::Record;

pub(crate) use self::egress::{Egress, TrafficMark};
pub(crate) use self::listeners::accept;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("policy_hosts", NetPolicy::MAX_RULES as u64),
    ("policy_ports_and_sockets", NetPolicy::MAX_SERVICES as u64),
    ("network_connections", egress::MAX_STREAMS as u64),
    ("user_network_connections", crate::account::MAX_USER_STREAMS as u64),
    ("proxy_header_bytes", execd_net::MAX_HEAD as u64),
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
    /// Serves the proxy on `listener`. It allows nothing until [`Self::apply`].
    pub fn open(listener: OwnedFd, host: &Arc<Context>, record: &Record) -> Result<Self> {
        let listener = TcpListener::from_std(listener.into()).map_err(Error::internal)?;
        let egress = Arc::new(Egress::new(host, record));
        let serving = listeners::serve_proxy(listener, egress.clone());
        tokio::spawn(egress.closed.clone().run_until_cancelled_owned(serving));
        Ok(Self { _close: egress.closed.clone().drop_guard(), egress, listeners: Listeners::default() })
    }

    /// Puts the policy's hosts, ports and sockets in force from the next connection on, all of them or none. Says
    /// which open connections it would no longer allow, one sentence each.
    pub async fn apply(&mut self, cell: &mut Cell, policy: &ResolvedPolicy) -> Result<Vec<String>> {
        self.listeners.update(&self.egress, cell, policy).await?;
        Ok(self.egress.set_policy(policy.net.clone()))
    }

    /// Gives a command that is about to start its own address for the proxy.
    pub fn starting(&self, id: &str, action: &mut Action) {
        if let Some(asks) = variables::mark(id, action, || self.egress.has_hosts()) {
            self.egress.denials().begin(id, asks);
        }
    }

    /// Adds a command's denials to a reply about it.
    pub fn finished(&self, id: &str, action: &Action, reply: &mut Reply) {
        self.egress.denials().report(id, action, reply);
    }
}

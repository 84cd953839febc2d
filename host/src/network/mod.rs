//! The ways out of a cell's network namespace, and the one way in.
//!
//! A socket stays in the namespace where it was made. So the host is handed listeners from inside the cell, which
//! nothing else can reach, and makes each onward connection itself, with the owner's ids.

mod ask;
mod denials;
mod doors;
mod gate;
mod proxy;
pub(crate) mod stream;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use execd_policy::net::variables;
use execd_policy::{NetPolicy, ResolvedPolicy};
use execd_proto::{Action, Error, Reply, Result};
use execd_sandbox::user::User;
use tokio::net::TcpListener;

use self::denials::Denials;
use self::doors::Doors;
use self::gate::Gate;
use self::stream::Tasks;
use crate::account::Account;
use crate::cell::Cell;

pub(crate) use self::ask::Grantee;
pub(crate) use self::doors::LOOPBACK;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("policy_hosts", NetPolicy::MAX_RULES as u64),
    ("policy_ports_and_sockets", NetPolicy::MAX_SERVICES as u64),
    ("network_connections", gate::MAX_STREAMS as u64),
    ("user_network_connections", crate::account::MAX_USER_STREAMS as u64),
    ("proxy_header_bytes", proxy::MAX_HEAD as u64),
    ("denials", denials::MAX_LISTED as u64),
    ("questions", ask::MAX_QUESTIONS as u64),
];

/// One live cell's proxy, ports and sockets. Dropping it closes them all.
pub(crate) struct Network {
    gate: Arc<Gate>,
    doors: Doors,
    _connections: Tasks,
}

impl Network {
    /// Serves the proxy on `listener`. It allows nothing until [`Self::apply`].
    pub fn open(listener: OwnedFd, owner: User, account: Arc<Account>, grantee: Grantee) -> Result<Self> {
        let listener = TcpListener::from_std(listener.into()).map_err(Error::internal)?;
        let connections = Tasks::default();
        let gate = Arc::new(Gate::new(owner, account, Denials::new(grantee), connections.spawner()));
        gate.tasks.spawn(proxy::serve(listener, gate.clone()));
        Ok(Self { gate, doors: Doors::default(), _connections: connections })
    }

    /// Puts the policy's hosts, ports and sockets in force from the next connection on, all of them or none. Says
    /// which open connections it would no longer allow, one sentence each.
    pub async fn apply(
        &mut self,
        cell: &mut Cell,
        program: &Path,
        policy: &ResolvedPolicy,
    ) -> Result<Vec<String>> {
        self.doors.arrange(&self.gate, cell, program, policy).await?;
        Ok(self.gate.swap(policy.net.clone()))
    }

    /// Has a command that is about to start use the proxy in its own name.
    pub fn starting(&self, id: &str, action: &mut Action) {
        if let Some(asks) = variables::mark(id, action, || self.gate.has_hosts()) {
            self.gate.denials().begin(id, asks);
        }
    }

    /// Adds to a reply what the command that it is about was denied.
    pub fn finished(&self, id: &str, action: &Action, reply: &mut Reply) {
        self.gate.denials().report(id, action, reply);
    }
}

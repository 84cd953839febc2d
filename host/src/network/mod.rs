//! The host's side of a cell's network. It keeps the listeners and the policy, and reads no byte of any connection.
//!
//! A socket stays in the namespace where it was made, so the host is handed `listeners` from inside the cell. It accepts
//! a client there, counts it against the limits, and passes it to the cell's network `process`, which [`execd_net`] is
//! the inside of. The `monitor` checks what that process asks about the connection, and [`Egress`] answers by the policy.
//! A client that does not use the proxy comes in by `direct`, at an address from `names`, and is then treated alike.
//! For a cell with `secrets`, `certify` puts a CA in place, and `uses` keeps the record.

mod ask;
mod certify;
mod denials;
mod direct;
mod egress;
mod listeners;
mod monitor;
mod names;
mod origin;
mod process;
mod secrets;
mod upstream;
mod uses;

use std::sync::Arc;

use execd_policy::net::variables;
use execd_policy::{NetPolicy, ResolvedPolicy, SecretValues};
use execd_proto::{Action, Error, Exec, Git, Reply, Result, Upstream};
use tokio::net::TcpListener;
use tokio_util::sync::DropGuard;

use self::direct::Direct;
use self::listeners::Listeners;
use self::upstream::Caller;
use crate::cell::{Cell, Entrances};
use crate::context::Context;
use crate::store::{Record, Who};

pub use self::egress::AGENT_SOCKET;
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
    ("logged_secret_uses", uses::MAX_DETAILED as u64),
    ("denials", denials::MAX_LISTED as u64),
    ("questions", ask::MAX_QUESTIONS as u64),
];

/// One live cell's proxy, ports and sockets. Dropping it closes them all, and kills the network process.
pub(crate) struct Network {
    pub egress: Arc<Egress>,
    listeners: Listeners,
    /// Absent until a command has needed the files that go with secrets.
    shown: Option<certify::Shown>,
    _close: DropGuard,
}

impl Network {
    /// Serves the proxy and the name server. It allows nothing until [`Self::apply`].
    pub fn open(entrances: Entrances, host: &Arc<Context>, record: &Record) -> Result<Self> {
        let listener = TcpListener::from_std(entrances.listener.into()).map_err(Error::internal)?;
        let egress = Arc::new(Egress::new(host, record, entrances.proc));
        let direct = Direct::start(entrances.direct, &egress).map_err(Error::internal)?;
        egress.spawn(listeners::serve_proxy(listener, egress.clone(), direct));
        Ok(Self {
            _close: egress.closed.clone().drop_guard(),
            egress,
            listeners: Listeners::default(),
            shown: None,
        })
    }

    /// Puts the policy's hosts, ports and sockets in force from the next connection on, all of them or none. Its
    /// secrets hold from the next request on. Says which open connections it would no longer allow, one sentence each.
    pub async fn apply(
        &mut self,
        cell: &mut Cell,
        policy: &ResolvedPolicy,
        values: &SecretValues,
        expects_secrets: bool,
    ) -> Result<Vec<String>> {
        self.listeners.update(&self.egress, cell, policy).await?;
        self.egress.secrets().set(&policy.net.secrets, values, expects_secrets);
        let still_open = self.egress.set_policy(policy.net.clone());
        if self.shown.is_some() {
            // For the commands that are running. After a failure it is tried again before the next.
            let _ = Box::pin(self.renew(cell)).await;
        }
        Ok(still_open)
    }

    /// Gives a command that is about to start its own address for the proxy and its placeholders, and notes its caller's
    /// settings.
    pub fn starting(&self, id: &str, who: Who, action: &mut Action) {
        let trusts_authority = self.egress.secrets().equip(action);
        let Some(asks) = variables::mark(id, action) else { return };
        self.egress.denials().begin(id, asks);
        let upstream = self.upstream_of(who, action).into();
        self.egress.callers().begin(Caller { id: id.into(), who, upstream, trusts_authority });
    }

    /// The network process is the owner's, so it is given nobody else's login.
    fn upstream_of(&self, who: Who, action: &Action) -> Upstream {
        let own = match action {
            Action::Exec(Exec { caller, .. }) | Action::Git(Git { caller, .. }) => caller.as_ref(),
            _ => None,
        };
        let owner = self.egress.owner.uid;
        let own = own.filter(|_| who.uid == owner).and_then(|it| it.upstream.clone());
        own.unwrap_or_else(|| self.egress.host.upstreams.of(owner))
    }

    /// Adds a command's denials to a reply about it.
    pub fn finished(&self, id: &str, action: &Action, reply: &mut Reply) {
        self.egress.denials().report(id, action, reply);
    }
}

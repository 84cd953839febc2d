//! Where a cell may connect under the policy of the moment, and which connections it has open.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use execd_net::Destination;
use execd_policy::NetPolicy;
use execd_policy::net::rule::{self, Host, Rule, Target};
use execd_proto::text::shell_word;
use execd_proto::{Code, Denial, Policy, Upstream};
use execd_sandbox::user::User;
use futures_util::future::OptionFuture;
use tokio_util::sync::CancellationToken;

use super::denials::Denials;
use super::names::Names;
use super::origin::Origin;
use super::process::NetProcess;
use super::secrets::Secrets;
use super::upstream::Callers;
use super::uses::Uses;
use crate::account::{Account, Charge, Meter};
use crate::context::Context;
use crate::lock;
use crate::store::Record;

/// Connections out of one cell.
pub(super) const MAX_STREAMS: usize = 256;
/// The file name of the socket on which an agent's hooks mark its steps. Those are no use of the network.
pub const AGENT_SOCKET: &str = "execd-agent.socket";

/// What the tasks of one cell's network share.
pub(crate) struct Egress {
    pub(super) host: Arc<Context>,
    pub(super) owner: User,
    /// The key of the workspace that grants are asked for, also in a branch.
    pub(super) workspace: i64,
    /// The key of the workspace or branch whose cell this is.
    pub(super) cell: i64,
    /// How to call execctl for that workspace.
    pub(super) execctl: String,
    /// The cell's /proc.
    pub(super) proc: Arc<tokio::sync::Mutex<OwnedFd>>,
    /// Cancelled when the cell ends.
    pub(super) closed: CancellationToken,
    /// The process that takes new connections. There is none before the first.
    pub(super) process: tokio::sync::Mutex<Option<Arc<NetProcess>>>,
    /// Has each of its processes show that it does not hang.
    pub(super) checks: Arc<tokio::sync::Notify>,
    pub(super) uses: Arc<Uses>,
    secrets: Mutex<Secrets>,
    account: Arc<Account>,
    streams: Meter,
    net: Mutex<NetPolicy>,
    open: Mutex<BTreeMap<Destination, usize>>,
    denials: Mutex<Denials>,
    names: Mutex<Names>,
    callers: Mutex<Callers>,
    /// How many connections have ever been opened.
    opened: Arc<AtomicU64>,
}

/// Tells whether a connection has been open since it was made. It outlasts the cell.
pub(crate) struct TrafficMark {
    opened: Arc<AtomicU64>,
    /// How many had been opened and closed again by then.
    closed: u64,
}

impl TrafficMark {
    pub fn saw_traffic(&self) -> bool {
        self.opened.load(Relaxed) > self.closed
    }
}

/// Counts a connection as open, until dropped.
pub(super) struct Connection<'a>(&'a Egress, Destination);

impl Egress {
    pub(super) fn new(host: &Arc<Context>, record: &Record, proc: OwnedFd) -> Self {
        let flag = if record.named { format!(" -w {}", shell_word(&record.name)) } else { String::new() };
        let closed = CancellationToken::new();
        Self {
            host: host.clone(),
            owner: record.owner.clone(),
            workspace: record.workspace_key(),
            cell: record.key,
            execctl: format!("execctl{flag}"),
            proc: Arc::new(proc.into()),
            uses: Uses::new(host, record, &closed),
            secrets: Secrets::new(record.workspace_key()).into(),
            closed,
            process: None.into(),
            checks: Arc::default(),
            account: host.accounts.of(record.owner.uid),
            streams: Meter::new(MAX_STREAMS),
            net: Mutex::default(),
            open: Mutex::default(),
            denials: Mutex::default(),
            names: Mutex::default(),
            callers: Mutex::default(),
            opened: Arc::default(),
        }
    }

    /// Runs a task until the cell ends.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(task));
    }

    pub fn has_carried(&self) -> bool {
        self.opened.load(Relaxed) > 0
    }

    pub fn mark(&self) -> TrafficMark {
        let open = lock(&self.open);
        let closed = self.opened.load(Relaxed)
            - open.iter().filter(|it| is_traffic(it.0)).map(|it| *it.1 as u64).sum::<u64>();
        TrafficMark { opened: self.opened.clone(), closed }
    }

    /// The same, but a connection that is open now does not count.
    pub fn mark_new(&self) -> TrafficMark {
        TrafficMark { opened: self.opened.clone(), closed: self.opened.load(Relaxed) }
    }

    pub(super) fn denials(&self) -> MutexGuard<'_, Denials> {
        lock(&self.denials)
    }

    pub(super) fn secrets(&self) -> MutexGuard<'_, Secrets> {
        lock(&self.secrets)
    }

    pub(super) fn callers(&self) -> MutexGuard<'_, Callers> {
        lock(&self.callers)
    }

    /// The proxy settings of whoever started the command.
    pub(super) async fn upstream_for(&self, origin: &Origin) -> Upstream {
        if let Some(common) = self.callers().common() {
            return Upstream::clone(&common);
        }
        let command = origin.command(self).await;
        Upstream::clone(&self.callers().of(command))
    }

    /// What a client wants that calls this address.
    pub(super) fn target_at(&self, address: SocketAddr) -> Target {
        let name = lock(&self.names).name_at(address.ip());
        name.map_or(address.into(), |name| Target { host: Host::Name(name), port: address.port() })
    }

    pub(super) fn may_ask(&self, target: &Target) -> bool {
        rule::may_ask(&lock(&self.net).rules, target)
    }

    /// Makes up an address for a name that has a rule, or records a denial. A command with `--ask` gets one for any
    /// name: it is asked about when it connects, since the port is known only then, and a resolver does not wait long.
    pub(super) async fn resolve(&self, origin: &Origin, name: &str) -> Option<Ipv4Addr> {
        if !rule::may_resolve(&lock(&self.net).rules, name) {
            if rule::is_keyword(name) {
                return None;
            }
            let command = origin.command(self).await;
            if !self.denials().can_ask(command) {
                self.denials().record(command, self.denial(name, &[name.into(), format!("{name}:443")]));
                return None;
            }
        }
        (name != "all").then(|| lock(&self.names).address_of(name))
    }

    /// Counts one more client, unless the cell or its owner has too many.
    pub(super) fn admit(&self) -> Option<[Charge; 2]> {
        Some([self.streams.charge(1, false)?, self.account.streams.charge(1, false)?])
    }

    /// Changes the policy, and says which open connections are outside it.
    pub(super) fn set_policy(&self, net: NetPolicy) -> Vec<String> {
        let mut current = lock(&self.net);
        self.denials().lift(&(&net.rules - &current.rules));
        *current = net;
        let say = |(to, count): (&Destination, &usize)| match count {
            1 => format!("1 connection to {} stays open until either end closes it.", describe(to)),
            _ => format!("{count} connections to {} stay open until either end closes them.", describe(to)),
        };
        lock(&self.open).iter().filter(|(to, _)| !allows(&current, to)).map(say).collect()
    }

    /// Checks and counts under one lock, so that a revoke either stops a connection or reports it.
    pub(super) fn open(&self, to: &Destination) -> Option<Connection<'_>> {
        let net = lock(&self.net);
        allows(&net, to).then(|| {
            let mut open = lock(&self.open);
            *open.entry(to.clone()).or_default() += 1;
            self.opened.fetch_add(is_traffic(to).into(), Relaxed);
            Connection(self, to.clone())
        })
    }

    /// Tests the rules for a command's request. If `test` names a missing rule and the command runs with `--ask`, waits
    /// for the answer and tests once more.
    pub(super) async fn decide<T>(
        &self,
        origin: &Origin,
        target: &Target,
        test: impl Fn(&BTreeSet<Rule>) -> Result<T, Target>,
    ) -> Result<T, Box<Denial>> {
        let denial = |missing: Target| self.denial(&target.to_string(), &[missing.to_string()]);
        let attempt = || test(&lock(&self.net).rules).map_err(denial);
        let denial = match attempt() {
            Ok(allowed) => return Ok(allowed),
            Err(denial) => denial,
        };
        let command = origin.command(self).await;
        let answer = self.denials().ask(self, command, &denial);
        let decided = if OptionFuture::from(answer).await == Some(true) { attempt() } else { Err(denial) };
        decided.map_err(|denial| self.denials().record(command, denial))
    }

    /// It names the grant to ask for: the first of `rules` that the ceiling admits.
    pub(super) fn denial(&self, target: &str, rules: &[String]) -> Box<Denial> {
        let mut wanted =
            rules.iter().map(|rule| Policy { allow_net: vec![rule.clone()], ..Policy::default() });
        let grant =
            wanted.find(|wanted| self.host.ceiling.as_ref().is_none_or(|it| it.admits_servers(wanted)));
        let code = if grant.is_some() { Code::NeedsGrant } else { Code::Denied };
        Box::new(Denial { target: target.into(), grant, code: code.as_str().into() })
    }
}

fn is_traffic(to: &Destination) -> bool {
    !matches!(to, Destination::Socket(path) if path.ends_with(AGENT_SOCKET))
}

fn allows(NetPolicy { rules, ports, sockets, .. }: &NetPolicy, to: &Destination) -> bool {
    match to {
        Destination::Server(target, address, own) => {
            let own = own.then(|| address.ip());
            rule::may_ask(rules, target) && rule::may_connect(rules, *address, own.as_slice())
        }
        Destination::Delegated(target, found, own) => rule::may_delegate(rules, target, found, own),
        Destination::Port(address) => {
            ports.contains(&address.port()) || rules.iter().any(|rule| rule.address() == Some(*address))
        }
        Destination::Socket(path) => sockets.contains(path),
    }
}

fn describe(to: &Destination) -> String {
    match to {
        Destination::Server(target @ Target { host: Host::Name(_), .. }, address, _) => {
            format!("{target} ({})", address.ip())
        }
        Destination::Server(_, address, _) | Destination::Port(address) => address.to_string(),
        Destination::Delegated(target, ..) => target.to_string(),
        Destination::Socket(path) => path.to_string(),
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        let mut open = lock(&self.0.open);
        if let Some(count @ 2..) = open.remove(&self.1) {
            open.insert(self.1.clone(), count - 1);
        }
    }
}

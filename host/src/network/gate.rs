//! The one place where the host connects on a cell's behalf: by the policy of the moment, and as the owner.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, io};

use execd_policy::net::rule::{self, Host, Target};
use execd_policy::{HostPath, NetPolicy};
use execd_sandbox::path::{by_descriptor, open};
use execd_sandbox::user::User;
use futures_util::FutureExt;
use futures_util::future::select_ok;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::{TcpSocket, TcpStream, UnixStream};
use tokio::time::{sleep, timeout};

use super::denials::Denials;
use super::stream::Spawner;
use crate::account::{Account, Charge, Meter};
use crate::lock;

/// Connections out of one cell.
pub(super) const MAX_STREAMS: usize = 256;
/// For looking a name up and connecting.
const CONNECT_TIME: Duration = Duration::from_secs(30);
/// How long one address is tried alone before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) struct Gate {
    pub tasks: Spawner,
    owner: User,
    account: Arc<Account>,
    streams: Meter,
    net: Mutex<NetPolicy>,
    open: Mutex<BTreeMap<Way, usize>>,
    denials: Mutex<Denials>,
}

/// Where a connection leads.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    /// What was asked for, the address that it led to, and whether that is the machine's own.
    Proxy(Target, SocketAddr, bool),
    Loopback(SocketAddr),
    Socket(HostPath),
}

/// Counts a connection as open, until dropped.
pub(super) struct Passage(Arc<Gate>, Way);

pub(super) enum Refusal {
    /// The policy lacks a rule for this.
    Lacks(Target),
    Failed(io::Error),
}

impl Gate {
    pub fn new(owner: User, account: Arc<Account>, denials: Denials, tasks: Spawner) -> Self {
        let (net, open, denials) = (Mutex::default(), Mutex::default(), denials.into());
        Self { tasks, owner, account, streams: Meter::new(MAX_STREAMS), net, open, denials }
    }

    pub fn denials(&self) -> MutexGuard<'_, Denials> {
        lock(&self.denials)
    }

    pub fn has_hosts(&self) -> bool {
        !lock(&self.net).rules.is_empty()
    }

    /// Takes one more connection, unless the cell or its owner has too many.
    pub fn admit(&self) -> Option<[Charge; 2]> {
        Some([self.streams.charge(1, false)?, self.account.streams.charge(1, false)?])
    }

    /// Changes the policy, and says which open connections are outside it.
    pub fn swap(&self, net: NetPolicy) -> Vec<String> {
        let mut current = lock(&self.net);
        *current = net;
        let say = |(way, count): (&Way, &usize)| match count {
            1 => format!("1 connection to {way} stays open until either end closes it."),
            _ => format!("{count} connections to {way} stay open until either end closes them."),
        };
        lock(&self.open).iter().filter(|(way, _)| !way.is_allowed(&current)).map(say).collect()
    }

    /// Connects to a server for the proxy. Its name is looked up once, and only the addresses checked are used.
    pub async fn to_server(self: &Arc<Self>, target: &Target) -> Result<(TcpStream, Passage), Refusal> {
        if !rule::may_ask(&lock(&self.net).rules, target) {
            return Err(Refusal::Lacks(target.clone()));
        }
        let connecting = async {
            let asked = target.clone();
            let (found, own) = self.as_owner(move || Ok((look_up(&asked)?, own_addresses()?))).await?;
            let chosen = rule::choose(&lock(&self.net).rules, &found, &own).map_err(Refusal::Lacks)?;
            let (stream, address) = self.first_to_answer(chosen).await?;
            let way = Way::Proxy(target.clone(), address, own.contains(&address.ip()));
            Ok((stream, self.enter(way).ok_or_else(|| Refusal::Lacks(target.clone()))?))
        };
        timeout(CONNECT_TIME, connecting).await.map_err(io::Error::from)?
    }

    /// Connects to an address of the machine's loopback.
    pub async fn to_loopback(self: &Arc<Self>, address: SocketAddr) -> Option<(TcpStream, Passage)> {
        let passage = self.enter(Way::Loopback(address))?;
        Some((timeout(CONNECT_TIME, self.connect(address)).await.ok()?.ok()?, passage))
    }

    pub async fn to_socket(self: &Arc<Self>, path: HostPath) -> Option<(UnixStream, Passage)> {
        let passage = self.enter(Way::Socket(path.clone()))?;
        let socket = self.as_owner(move || connect_unix(&path)).await.ok()?;
        Some((UnixStream::from_std(socket.into()).ok()?, passage))
    }

    /// Checks and counts in one step, so that a revoke either stops a connection or tells of it.
    fn enter(self: &Arc<Self>, way: Way) -> Option<Passage> {
        let net = lock(&self.net);
        way.is_allowed(&net).then(|| {
            *lock(&self.open).entry(way.clone()).or_default() += 1;
            Passage(self.clone(), way)
        })
    }

    async fn first_to_answer(&self, addresses: Vec<SocketAddr>) -> io::Result<(TcpStream, SocketAddr)> {
        if addresses.is_empty() {
            return Err(io::Error::other("the name has no address"));
        }
        let attempts = addresses.into_iter().zip(0..).map(|(address, place)| {
            async move {
                if place > 0 {
                    sleep(HEAD_START * place).await;
                }
                io::Result::Ok((self.connect(address).await?, address))
            }
            .boxed()
        });
        Ok(select_ok(attempts).await?.0)
    }

    /// Firewalls and servers that ask whose socket this is are told the owner's.
    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket =
            self.as_owner(if address.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 }).await?;
        socket.set_nodelay(true)?;
        socket.set_keepalive(true)?;
        socket.connect(address).await
    }

    async fn as_owner<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.owner.acting_in_turn(&self.account.lookups, work).await?
    }
}

fn look_up(Target { host, port }: &Target) -> io::Result<Vec<SocketAddr>> {
    match host {
        Host::Name(name) => Ok((name.as_str(), *port).to_socket_addrs()?.collect()),
        Host::Address(address) => Ok(vec![(*address, *port).into()]),
    }
}

fn own_addresses() -> io::Result<Vec<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect())
}

/// A symlink on the way was put there after the path was allowed. No host's own socket can be reached: it takes
/// packets, and this asks for a stream.
fn connect_unix(path: &HostPath) -> io::Result<OwnedFd> {
    let found = open(path)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(by_descriptor(&found))?)?;
    Ok(socket)
}

impl Way {
    fn is_allowed(&self, NetPolicy { rules, ports, sockets }: &NetPolicy) -> bool {
        match self {
            Self::Proxy(target, address, own) => {
                let own = own.then(|| address.ip());
                rule::may_ask(rules, target) && rule::may_connect(rules, *address, own.as_slice())
            }
            Self::Loopback(address) => {
                ports.contains(&address.port()) || rules.iter().any(|rule| rule.address() == Some(*address))
            }
            Self::Socket(path) => sockets.contains(path),
        }
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proxy(target @ Target { host: Host::Name(_), .. }, address, _) => {
                write!(f, "{target} ({})", address.ip())
            }
            Self::Proxy(_, address, _) | Self::Loopback(address) => address.fmt(f),
            Self::Socket(path) => path.fmt(f),
        }
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        let mut open = lock(&self.0.open);
        if let Some(count @ 2..) = open.remove(&self.1) {
            open.insert(self.1.clone(), count - 1);
        }
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

//! Connecting to a server, a port or a socket, each step with the host's consent.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use execd_policy::HostPath;
use execd_policy::net::rule::{Host, Target};
use execd_proto::{Denial, Upstream};
use execd_sandbox::path::by_descriptor;
use futures_util::FutureExt;
use futures_util::future::select_ok;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::net::sockopt::set_socket_keepalive;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::message::{Destination, Inspection, LOOPBACK, MAX_ADDRESSES, Monitor, Request};
use crate::tls::Trust;
use crate::upstream::{Protocol, Proxy};

/// For looking a name up and connecting. The wait for a person's answer does not count.
const CONNECT_TIME: Duration = Duration::from_secs(30);
/// For looking a name up when there is an upstream proxy. Such a network may have no name server that answers.
const OPTIONAL_LOOKUP_TIME: Duration = Duration::from_secs(3);
/// How long one address is tried alone before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// Bounds the threads that a slow name server or filesystem can hold.
static THREADS: Semaphore = Semaphore::const_new(16);
/// For the upstream proxy's own name, which must not wait behind lookups that have been given up.
static PROXY_THREADS: Semaphore = Semaphore::const_new(4);

pub enum Refusal {
    Denied(Box<Denial>),
    Failed(io::Error),
}

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub type Stream = Box<dyn Duplex>;

/// What a connection to a server is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The client's own bytes.
    Tunnel,
    /// A request for an `http://` URL.
    Http,
    /// A request for an `https://` URL.
    Https,
}

pub struct Link {
    pub stream: Stream,
    /// Present if the stream ends at this upstream proxy, which takes requests with a full URL.
    pub proxy: Option<Proxy>,
}

/// The one way to a server, for clients of the proxy and for all others.
#[derive(Clone)]
pub struct Dialer<'a> {
    /// The host counts the connection until the last clone is dropped.
    pub monitor: Arc<Monitor>,
    pub upstream: Upstream,
    pub trust: &'a Trust,
    /// How to call execctl for this workspace, for advice.
    pub execctl: &'a str,
}

impl Dialer<'_> {
    pub async fn inspect(&self, target: &Target) -> io::Result<Inspection> {
        self.monitor.call(&Request::Inspect(target.clone())).await
    }

    pub fn without_upstream(&self) -> Self {
        Self { upstream: Upstream::default(), ..self.clone() }
    }

    /// Whether a tunnel to `target` may lead through the caller's proxy.
    pub fn may_use_upstream(&self, target: &Target) -> bool {
        !matches!(Proxy::choose(&self.upstream, target, target.port == 80), Ok(None))
    }

    /// Starts TLS, and verifies the server.
    pub async fn secure(&self, target: &Target, stream: Stream) -> io::Result<Stream> {
        within(CONNECT_TIME, self.trust.connect(&target.host, stream)).await
    }

    /// For a client of the proxy.
    pub async fn proxied(&self, target: &Target, purpose: Purpose) -> Result<Link, Refusal> {
        self.ask(Request::LookUp(target.clone())).await?;
        let is_http = purpose == Purpose::Http || purpose == Purpose::Tunnel && target.port == 80;
        let mut link = match Proxy::choose(&self.upstream, target, is_http)? {
            Some(proxy) => self.through(proxy, target, purpose).await?,
            None => Link { stream: self.straight(target).await?, proxy: None },
        };
        if purpose == Purpose::Https {
            link.stream = self.secure(target, link.stream).await?;
        }
        Ok(link)
    }

    /// For a client that calls the server itself. Most upstream proxies forbid all ports but the web's, and outside a
    /// cell this client would not have asked one.
    pub async fn direct(&self, target: &Target) -> Result<Stream, Refusal> {
        match self.proxied(target, Purpose::Tunnel).await {
            Err(Refusal::Failed(error))
                if error.kind() == io::ErrorKind::PermissionDenied && target.port != 443 =>
            {
                self.straight(target).await
            }
            linked => Ok(linked?.stream),
        }
    }

    /// The name is looked up once, and only addresses that the host has checked are tried.
    async fn straight(&self, target: &Target) -> Result<Stream, Refusal> {
        let (host, started) = (target.host.clone(), Instant::now());
        let (found, own) = within(CONNECT_TIME, blocking(&THREADS, || look_up(host))).await?;
        let time_left = CONNECT_TIME.saturating_sub(started.elapsed());
        let chosen = self.ask(Request::Choose(target.clone(), found, own.clone())).await?;
        let (server, address) = within(time_left, first_to_answer(chosen)).await?;
        // The rule may have been revoked meanwhile.
        self.open(target, address, &own).await?;
        Ok(Box::new(server))
    }

    /// The proxy is given the name if the host allows that, and otherwise an address that the host has checked.
    async fn through(&self, proxy: Proxy, target: &Target, purpose: Purpose) -> Result<Link, Refusal> {
        let host = target.host.clone();
        let (found, own) =
            within(OPTIONAL_LOOKUP_TIME, blocking(&THREADS, || look_up(host))).await.unwrap_or_default();
        let chosen = self.ask(Request::Choose(target.clone(), found.clone(), own.clone())).await?;
        let by_name = Request::Open(Destination::Delegated(target.clone(), found, own.clone()));
        let given = if self.monitor.ask(&by_name).await?.is_ok() {
            target.clone()
        } else {
            let why = "it has no address here, and the caller's proxy is asked to find only a name that has \
                       a rule other than `all`";
            let address = chosen.into_iter().min_by_key(SocketAddr::is_ipv6).ok_or(io::Error::other(why))?;
            self.open(target, address, &own).await?;
            address.into()
        };
        // Few proxies open a tunnel to port 80.
        let takes_urls = purpose == Purpose::Http && proxy.protocol != Protocol::Socks5 && given == *target;
        let connecting = async {
            let mut stream = self.to_proxy(&proxy).await?;
            if !takes_urls {
                proxy.tunnel(&mut stream, &given).await?;
            }
            Ok(stream)
        };
        let stream = within(CONNECT_TIME, connecting).await?;
        Ok(Link { stream, proxy: takes_urls.then_some(proxy) })
    }

    /// The caller named it, so it needs no rule.
    async fn to_proxy(&self, Proxy { at, protocol, .. }: &Proxy) -> io::Result<Stream> {
        let connecting = async {
            let host = at.host.clone();
            let found = blocking(&PROXY_THREADS, || look_up(host)).await?.0;
            let addresses = found.into_iter().map(|ip| SocketAddr::new(ip, at.port)).collect();
            let stream: Stream = Box::new(first_to_answer(addresses).await?.0);
            if *protocol == Protocol::Https { self.trust.connect(&at.host, stream).await } else { Ok(stream) }
        };
        connecting.await.map_err(|error| io::Error::other(format!("the caller's proxy: {error}")))
    }

    async fn open(&self, target: &Target, address: SocketAddr, own: &[IpAddr]) -> Result<(), Refusal> {
        let server = Destination::Server(target.clone(), address, own.contains(&address.ip()));
        self.ask(Request::Open(server)).await.map(drop)
    }

    async fn ask(&self, request: Request) -> Result<Vec<SocketAddr>, Refusal> {
        self.monitor.ask(&request).await?.map_err(Refusal::Denied)
    }
}

/// Tries the machine's loopback in the family that the client called, and then in the other.
pub async fn to_port(monitor: &Monitor, called: SocketAddr) -> io::Result<TcpStream> {
    for ip in [called.ip()].into_iter().chain(LOOPBACK.into_iter().filter(|ip| *ip != called.ip())) {
        let address = SocketAddr::new(ip, called.port());
        if monitor.ask(&Request::Open(Destination::Port(address))).await?.is_ok()
            && let Ok(server) = within(CONNECT_TIME, connect(address)).await
        {
            return Ok(server);
        }
    }
    Err(io::ErrorKind::ConnectionRefused.into())
}

pub async fn to_socket(monitor: &Monitor, path: HostPath) -> io::Result<UnixStream> {
    let verdict = monitor.ask(&Request::Open(Destination::Socket(path.clone()))).await?;
    verdict.map_err(|_| io::ErrorKind::PermissionDenied)?;
    let found = blocking(&THREADS, move || open_without_symlinks(&path)).await?;
    UnixStream::connect(by_descriptor(&found)).await
}

/// A symlink on the path was put there after the path was allowed. The walk is by hand because seccomp cannot read
/// openat2's flags, and so refuses that call.
fn open_without_symlinks(path: &HostPath) -> io::Result<OwnedFd> {
    let (flags, mode) = (OFlags::PATH | OFlags::NOFOLLOW, Mode::empty());
    Ok(path.iter().try_fold(openat(CWD, "/", flags, mode)?, |dir, name| openat(dir, name, flags, mode))?)
}

/// A host's addresses, and those of them that are this machine's.
fn look_up(host: Host) -> io::Result<(Vec<IpAddr>, Vec<IpAddr>)> {
    let found: Vec<_> = match host {
        Host::Name(name) => (name, 0).to_socket_addrs()?.map(|it| it.ip().to_canonical()).collect(),
        Host::Address(address) => vec![address],
    };
    let (found, interfaces) = (&found[..found.len().min(MAX_ADDRESSES)], if_addrs::get_if_addrs()?);
    let own = found.iter().copied().filter(|ip| interfaces.iter().any(|it| it.ip() == *ip));
    Ok((found.into(), own.collect()))
}

async fn first_to_answer(addresses: Vec<SocketAddr>) -> io::Result<(TcpStream, SocketAddr)> {
    if addresses.is_empty() {
        return Err(io::Error::other("the name has no address"));
    }
    let attempts = addresses.into_iter().zip(0..).map(|(address, place)| {
        async move {
            if place > 0 {
                sleep(HEAD_START * place).await;
            }
            io::Result::Ok((connect(address).await?, address))
        }
        .boxed()
    });
    Ok(select_ok(attempts).await?.0)
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let server = TcpStream::connect(address).await?;
    set_socket_keepalive(&server, true)?;
    server.set_nodelay(true).map(|()| server)
}

/// Work that hangs keeps its permit, even after its caller has given up.
async fn blocking<T: Send + 'static>(
    threads: &'static Semaphore,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let permit = threads.acquire().await;
    tokio::task::spawn_blocking(|| (work(), permit).0).await?
}

async fn within<T>(time: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(time, work).await?
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

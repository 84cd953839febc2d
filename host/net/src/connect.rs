//! Connecting to a server, a port or a socket, each step with the host's consent.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use execd_policy::HostPath;
use execd_policy::net::rule::{Host, Target};
use execd_proto::Denial;
use execd_sandbox::path::by_descriptor;
use futures_util::FutureExt;
use futures_util::future::select_ok;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::net::sockopt::set_socket_keepalive;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use crate::message::{Destination, LOOPBACK, MAX_ADDRESSES, Monitor, Request};

/// For looking a name up and connecting. The wait for a person's answer does not count.
const CONNECT_TIME: Duration = Duration::from_secs(30);
/// How long one address is tried alone before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// Bounds the threads that a slow name server or filesystem can hold.
static THREADS: Semaphore = Semaphore::const_new(16);

pub enum Refusal {
    Denied(Box<Denial>),
    Failed(io::Error),
}

/// The name is looked up once, and only addresses that the host has checked are tried.
pub async fn to_server(monitor: &Monitor, target: &Target) -> Result<TcpStream, Refusal> {
    let ask = async |request| monitor.ask(&request).await?.map_err(Refusal::Denied);
    ask(Request::LookUp(target.clone())).await?;
    let (host, started) = (target.host.clone(), Instant::now());
    let (found, own) = within(CONNECT_TIME, blocking(|| look_up(host))).await?;
    let time_left = CONNECT_TIME.saturating_sub(started.elapsed());
    let chosen = ask(Request::Choose(target.clone(), found, own.clone())).await?;
    let (server, address) = within(time_left, first_to_answer(chosen)).await?;
    // The rule may have been revoked meanwhile.
    ask(Request::Open(Destination::Server(target.clone(), address, own.contains(&address.ip())))).await?;
    Ok(server)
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
    let found = blocking(move || open_without_symlinks(&path)).await?;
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
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    let permit = THREADS.acquire().await;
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

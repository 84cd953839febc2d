//! The listeners in a cell: the proxy's, and one for each of the machine's allowed ports and Unix sockets.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use execd_net::{LOOPBACK, Order};
use execd_policy::net::rule::Rule;
use execd_policy::{HostPath, NetPolicy, ResolvedPolicy};
use execd_proto::{Code, Error, Result, Retry};
use futures_util::TryFutureExt;
use rustix::net::{SendFlags, send};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::direct::Direct;
use super::origin::Socket;
use super::{Egress, Origin};
use crate::cell::Cell;

const BACKLOG: u32 = 1024;
/// The pause after a failure to accept, which means that the host is out of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const TOO_MANY: &[u8] = b"HTTP/1.1 503 Too many connections\r\nConnection: close\r\nRetry-After: 1\r\n\r\n\
error[busy]: this workspace, or its owner, has too many connections open\n\
next: Close some, then try again.\n";
const NO_PROCESS: &[u8] = b"HTTP/1.1 503 No proxy\r\nConnection: close\r\n\r\n\
error[io]: the host cannot start the proxy, and its log says why\n\
next: Try again; if it lasts, show this to the operator.\n";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Service {
    Port(SocketAddr),
    Socket(HostPath),
}

/// Each with the task that accepts there. The connections that it has accepted outlast it.
#[derive(Default)]
pub(super) struct Listeners(BTreeMap<Service, AbortOnDropHandle<()>>);

impl Listeners {
    /// Opens those that `policy` calls for, and then closes the others. After an error all is as it was.
    pub async fn update(
        &mut self,
        egress: &Arc<Egress>,
        cell: &mut Cell,
        policy: &ResolvedPolicy,
    ) -> Result<()> {
        let (wanted, mut opened) = (wanted(policy), BTreeMap::new());
        for (service, &required) in wanted.iter().filter(|(service, _)| !self.0.contains_key(service)) {
            match open(service.clone(), egress.clone(), cell, policy).await {
                Ok(accepting) => drop(opened.insert(service.clone(), accepting)),
                Err(error) if required => {
                    close(opened).await;
                    return Err(error);
                }
                Err(_) => {}
            }
        }
        close(self.0.extract_if(.., |service, _| !wanted.contains_key(service)).collect()).await;
        self.0.append(&mut opened);
        Ok(())
    }
}

async fn open(
    service: Service,
    egress: Arc<Egress>,
    cell: &mut Cell,
    policy: &ResolvedPolicy,
) -> Result<AbortOnDropHandle<()>> {
    let program = &egress.host.config.launcher;
    Ok(AbortOnDropHandle::new(match service {
        Service::Port(address) => {
            let listener = listen(cell, program, address).await?;
            tokio::spawn(async move {
                loop {
                    let client = accept(|| listener.accept()).await;
                    let socket = client.peer_addr().map(|from| Socket::Tcp(from.port(), address.port()));
                    admit(&egress, Order::Port(address), client, socket.map(Origin::of).unwrap_or_default());
                }
            })
        }
        Service::Socket(path) => {
            let listener = cell.unix_listener(program, policy, &path).await?;
            tokio::spawn(async move {
                loop {
                    admit(
                        &egress,
                        Order::Socket(path.clone()),
                        accept(|| listener.accept()).await,
                        Origin::default(),
                    );
                }
            })
        }
    }))
}

/// On return their ports are free.
async fn close(listeners: BTreeMap<Service, AbortOnDropHandle<()>>) {
    for accepting in listeners.into_values() {
        accepting.abort();
        let _ = accepting.await;
    }
}

/// Each service, and whether it is an error if it cannot be opened.
fn wanted(ResolvedPolicy { net, .. }: &ResolvedPolicy) -> BTreeMap<Service, bool> {
    // These addresses are in `no_proxy` and pass the filter, so a rule for one needs a listener to have any effect.
    let named = net.rules.iter().filter_map(Rule::address).filter(|it| LOOPBACK.contains(&it.ip()));
    let ports = net.ports.iter().flat_map(|&port| LOOPBACK.map(|ip| SocketAddr::new(ip, port)));
    named
        .map(|address| (Service::Port(address), false))
        .chain(ports.map(|address| (Service::Port(address), address.is_ipv4())))
        .chain(net.sockets.iter().map(|path| (Service::Socket(path.clone()), true)))
        .collect()
}

async fn listen(cell: &mut Cell, program: &Path, address: SocketAddr) -> Result<TcpListener> {
    let socket = cell.tcp_socket(program, address.is_ipv6()).await?;
    let bound = socket.set_reuseaddr(true).and_then(|()| socket.bind(address));
    bound.and_then(|()| socket.listen(BACKLOG)).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => {
            let message = format_args!("a command in the workspace listens on port {}", address.port());
            Error::new(Code::Busy, message, "End that command with `execctl kill`, then try again.")
                .with_retry(Retry::AfterChange)
        }
        _ => Error::internal(format_args!("cannot listen on {address} in the workspace: {error}")),
    })
}

/// The proxy's listener also gets the connections that `direct` has released.
pub(super) async fn serve_proxy(listener: TcpListener, egress: Arc<Egress>, direct: Option<Arc<Direct>>) {
    let canonical = |it: SocketAddr| SocketAddr::new(it.ip().to_canonical(), it.port());
    loop {
        let (client, from) = accept(|| listener.accept().map_ok(|accepted| (accepted, ()))).await;
        let Ok(called) = client.local_addr().map(canonical) else { continue };
        let unclaimed = match &direct {
            Some(direct) => direct.claim((canonical(from), called), client),
            None => Some(client),
        };
        if let Some(client) = unclaimed.filter(|_| called.port() == NetPolicy::PROXY_PORT) {
            let origin = Origin::calling(called.ip());
            admit(&egress, Order::Proxy(egress.upstream_for(&origin).await), client, origin);
        }
    }
}

/// Has a client's connection carried, if the limits allow. Only a client of the proxy can be told why not.
fn admit(egress: &Arc<Egress>, order: Order, client: impl AsFd + Send + Sync + 'static, origin: Origin) {
    let (carrier, speaks_http) = (egress.clone(), matches!(order, Order::Proxy(_)));
    let refuse = move |client, why| _ = speaks_http.then(|| send(client, why, SendFlags::NOSIGNAL));
    let Some(charges) = egress.admit() else { return refuse(client, TOO_MANY) };
    egress.spawn(async move {
        let _counted = charges;
        if let Err([client]) = carrier.carry(order, [client], origin).await {
            refuse(client, NO_PROCESS);
        }
    });
}

/// The next connection of a listener.
pub(crate) async fn accept<S, A, F: Future<Output = io::Result<(S, A)>>>(accept: impl Fn() -> F) -> S {
    loop {
        if let Ok((stream, _)) = accept().await {
            return stream;
        }
        tokio::time::sleep(ACCEPT_PAUSE).await;
    }
}

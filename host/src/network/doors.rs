//! Listeners in a cell that each stand for one of the machine's loopback ports or Unix sockets.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use execd_policy::net::rule::Rule;
use execd_policy::{HostPath, ResolvedPolicy};
use execd_proto::{Code, Error, Result, Retry};
use tokio::net::{TcpListener, UnixListener};

use super::gate::Gate;
use super::stream::{self, Tasks};
use crate::cell::Cell;

/// A server on `localhost` may have either.
pub(crate) const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const BACKLOG: u32 = 1024;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Door {
    Port(SocketAddr),
    Socket(HostPath),
}

/// Each with the task that accepts there. The connections that it has accepted outlast it.
#[derive(Default)]
pub(super) struct Doors(BTreeMap<Door, Tasks>);

impl Doors {
    /// Opens the doors that `policy` calls for, and then closes the others. After an error all is as it was.
    pub async fn arrange(
        &mut self,
        gate: &Arc<Gate>,
        cell: &mut Cell,
        program: &Path,
        policy: &ResolvedPolicy,
    ) -> Result<()> {
        let (wanted, mut opened) = (wanted(policy), BTreeMap::new());
        for (door, &needed) in wanted.iter().filter(|(door, _)| !self.0.contains_key(door)) {
            match door.open(gate, cell, program, policy).await {
                Ok(accepting) => drop(opened.insert(door.clone(), accepting)),
                Err(error) if needed => {
                    close(opened).await;
                    return Err(error);
                }
                Err(_) => {}
            }
        }
        close(self.0.extract_if(.., |door, _| !wanted.contains_key(door)).collect()).await;
        self.0.append(&mut opened);
        Ok(())
    }
}

impl Door {
    async fn open(
        &self,
        gate: &Arc<Gate>,
        cell: &mut Cell,
        program: &Path,
        policy: &ResolvedPolicy,
    ) -> Result<Tasks> {
        let (accepting, gate) = (Tasks::default(), gate.clone());
        match self {
            Self::Port(address) => {
                let listener = listen(cell, program, *address).await?;
                accepting.spawner().spawn(serve_port(listener, *address, gate));
            }
            Self::Socket(path) => {
                let listener = cell.unix_listener(program, policy, path).await?;
                accepting.spawner().spawn(serve_socket(listener, path.clone(), gate));
            }
        }
        Ok(accepting)
    }
}

/// On return their ports are free.
async fn close(doors: BTreeMap<Door, Tasks>) {
    for accepting in doors.into_values() {
        accepting.end().await;
    }
}

/// Each door, and whether the policy is unmet without it.
fn wanted(ResolvedPolicy { net, .. }: &ResolvedPolicy) -> BTreeMap<Door, bool> {
    // Tools do not ask the proxy for these addresses, so a rule for one would otherwise seem to do nothing.
    let named = net.rules.iter().filter_map(Rule::address).filter(|it| LOOPBACK.contains(&it.ip()));
    let ports = net.ports.iter().flat_map(|&port| LOOPBACK.map(|ip| SocketAddr::new(ip, port)));
    named
        .map(|address| (Door::Port(address), false))
        .chain(ports.map(|address| (Door::Port(address), address.is_ipv4())))
        .chain(net.sockets.iter().map(|path| (Door::Socket(path.clone()), true)))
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

async fn serve_port(listener: TcpListener, address: SocketAddr, gate: Arc<Gate>) {
    let other = LOOPBACK.into_iter().filter(move |ip| *ip != address.ip());
    loop {
        let client = stream::next(|| listener.accept()).await;
        let (Some(charges), its_gate, other) = (gate.admit(), gate.clone(), other.clone()) else { continue };
        let _ = client.set_nodelay(true);
        gate.tasks.spawn(async move {
            let _counted = charges;
            for ip in [address.ip()].into_iter().chain(other) {
                if let Some((server, _open)) = its_gate.to_loopback((ip, address.port()).into()).await {
                    return stream::join(client, server).await;
                }
            }
        });
    }
}

async fn serve_socket(listener: UnixListener, path: HostPath, gate: Arc<Gate>) {
    loop {
        let client = stream::next(|| listener.accept()).await;
        let (Some(charges), its_gate, path) = (gate.admit(), gate.clone(), path.clone()) else { continue };
        gate.tasks.spawn(async move {
            let _counted = charges;
            if let Some((server, _open)) = its_gate.to_socket(path).await {
                stream::join(client, server).await;
            }
        });
    }
}

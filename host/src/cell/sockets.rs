//! Sockets inside a live cell, for the host to use. A process with threads cannot enter the cell to make them, so
//! a launcher does.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_policy::{HostPath, ResolvedPolicy};
use execd_proto::{Error, Result};
use execd_sandbox::order::{BATCH, Order};
use tokio::net::{TcpSocket, UnixListener};

use super::Cell;
use super::launcher::{carry_out, report};
use super::live::Walls;
use super::namespaces::Held;

/// The host's hold on a cell's network namespace.
pub(super) struct Sockets {
    namespace: OwnedFd,
    proxy: Option<OwnedFd>,
    /// Not yet bound or connected: of IPv4, and of IPv6.
    spare: [Vec<OwnedFd>; 2],
}

impl Sockets {
    pub fn new([namespace, proxy]: [OwnedFd; 2]) -> Self {
        Self { namespace, proxy: Some(proxy), spare: Default::default() }
    }
}

impl Cell {
    /// Where commands call the proxy. Absent if the backend has none.
    pub fn take_proxy_listener(&mut self) -> Option<OwnedFd> {
        self.held().ok()?.sockets.proxy.take()
    }

    pub async fn tcp_socket(&mut self, program: &Path, ipv6: bool) -> Result<TcpSocket> {
        let (held, family) = (self.held()?, usize::from(ipv6));
        loop {
            if let Some(socket) = held.sockets.spare[family].pop() {
                return Ok(TcpSocket::from_std_stream(socket.into()));
            }
            let made: [_; BATCH] =
                obtain(program, Order::TcpSockets { ipv6 }, held, &held.sockets.namespace).await?;
            held.sockets.spare[family] = made.into();
        }
    }

    /// Listens where commands look for the machine's socket at `path`.
    pub async fn unix_listener(
        &mut self,
        program: &Path,
        policy: &ResolvedPolicy,
        path: &HostPath,
    ) -> Result<UnixListener> {
        let held = self.held()?;
        let aliases = policy.aliases.iter().filter(|(_, real)| real == path).map(|(alias, _)| alias);
        // A link in a real tree would litter it.
        let is_private = |link: &&HostPath| !policy.writable_trees().any(|tree| link.starts_with(tree));
        let links = aliases.chain([path]).filter(is_private).cloned().collect();
        let order = Order::UnixListener { owner: held.owner.clone(), path: path.clone(), links };
        let [listener] = obtain(program, order, held, &held.mount_namespace).await?;
        UnixListener::from_std(listener.into()).map_err(Error::internal)
    }

    fn held(&mut self) -> Result<&mut Held> {
        match &mut self.walls {
            Walls::Namespaces(held) => Ok(held),
            _ => Err(Error::internal("the backend has no network")),
        }
    }
}

async fn obtain<const N: usize>(
    program: &Path,
    order: Order,
    held: &Held,
    namespace: &OwnedFd,
) -> Result<[OwnedFd; N]> {
    let namespaces = [held.home.user.as_fd(), namespace.as_fd()];
    Ok(carry_out(program, &order, &namespaces, report!(Sockets)).await?.1)
}

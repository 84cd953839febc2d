//! Sockets inside a live cell. A launcher makes them, since setns refuses a process with threads.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_policy::{HostPath, ResolvedPolicy};
use execd_proto::{Error, Result};
use execd_sandbox::order::{BATCH, Order};
use execd_sandbox::{failed, handshake};
use tokio::net::{TcpSocket, UnixListener};

use super::Cell;
use super::launcher::{carry_out, report};
use super::live::Walls;
use super::namespaces::Namespaces;

/// A cell's network namespace, and sockets that were made in it.
pub(super) struct Sockets {
    namespace: OwnedFd,
    entrances: Option<Entrances>,
    /// Not yet bound or connected: of IPv4, and of IPv6.
    spare: [Vec<OwnedFd>; 2],
}

/// Where commands' connections come in.
pub(crate) struct Entrances {
    pub listener: OwnedFd,
    /// For clients that do not use the proxy.
    pub direct: Vec<OwnedFd>,
    /// The cell's /proc, which tells whose a connection is.
    pub proc: OwnedFd,
}

impl Sockets {
    pub fn new(mut fds: Vec<OwnedFd>) -> Result<Self> {
        let direct = fds.split_off(fds.len().min(3));
        let [namespace, proc, listener] = handshake::exactly(fds).map_err(failed)?;
        Ok(Self {
            namespace,
            entrances: Some(Entrances { listener, direct, proc }),
            spare: Default::default(),
        })
    }
}

impl Cell {
    /// Absent if the backend has no network.
    pub fn take_entrances(&mut self) -> Option<Entrances> {
        self.namespaces().ok()?.sockets.entrances.take()
    }

    pub async fn tcp_socket(&mut self, program: &Path, ipv6: bool) -> Result<TcpSocket> {
        let (walls, family) = (self.namespaces()?, usize::from(ipv6));
        loop {
            if let Some(socket) = walls.sockets.spare[family].pop() {
                return Ok(TcpSocket::from_std_stream(socket.into()));
            }
            let made: [_; BATCH] =
                obtain(program, Order::TcpSockets { ipv6 }, walls, &walls.sockets.namespace).await?;
            walls.sockets.spare[family] = made.into();
        }
    }

    /// Listens where commands look for the machine's socket at `path`.
    pub async fn unix_listener(
        &mut self,
        program: &Path,
        policy: &ResolvedPolicy,
        path: &HostPath,
    ) -> Result<UnixListener> {
        let walls = self.namespaces()?;
        let aliases = policy.aliases.iter().filter(|(_, real)| real == path).map(|(alias, _)| alias);
        let links = aliases.chain([path]).map(|it| policy.workdir().in_cell(it)).collect();
        let real = policy.real_trees(walls.grants.iter().map(|it| &it.path));
        let order = Order::UnixListener { owner: walls.owner.clone(), path: path.clone(), links, real };
        let [listener] = obtain(program, order, walls, &walls.mount_namespace).await?;
        UnixListener::from_std(listener.into()).map_err(Error::internal)
    }

    fn namespaces(&mut self) -> Result<&mut Namespaces> {
        match &mut self.walls {
            Walls::Namespaces(walls) => Ok(walls),
            _ => Err(Error::internal("the backend has no network")),
        }
    }
}

async fn obtain<const N: usize>(
    program: &Path,
    order: Order,
    walls: &Namespaces,
    namespace: &OwnedFd,
) -> Result<[OwnedFd; N]> {
    let namespaces = [walls.home.user.as_fd(), namespace.as_fd()];
    Ok(carry_out(program, &order, &namespaces, report!(Sockets)).await?.1)
}

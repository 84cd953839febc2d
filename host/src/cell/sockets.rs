//! What a live cell's network needs started: a launcher to make sockets inside the cell, since setns refuses a process
//! with threads, and the network process.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use execd_policy::{HostPath, ResolvedPolicy};
use execd_proto::{Error, Result};
use execd_sandbox::handshake;
use execd_sandbox::order::{BATCH, Order};
use execd_sandbox::user::User;
use tokio::net::{TcpSocket, UnixListener};
use tokio_seqpacket::UnixSeqpacket;

use super::Cell;
use super::launcher::{carry_out, last_words, report};
use super::live::Walls;
use super::namespaces::Namespaces;
use super::process::Process;

/// Variables that the network process inherits: the resolver's, and in a debug build those by which tests fake its clock.
const INHERITED: &[&str] = &[
    "LOCALDOMAIN",
    "RES_OPTIONS",
    #[cfg(debug_assertions)]
    "LD_PRELOAD",
    #[cfg(debug_assertions)]
    "CLOCK",
];

/// A cell's network namespace, and sockets that were made in it.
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
    /// Gives the socket for the new process's orders, and a future that says how it ended. Dropping that kills it.
    pub async fn spawn_net_process(
        program: &Path,
        owner: &User,
    ) -> io::Result<(UnixSeqpacket, impl Future<Output = String> + use<>)> {
        let ((orders, far), (stderr, far_stderr)) = (UnixSeqpacket::pair()?, io::pipe()?);
        handshake::send(&orders, owner, &[])?;
        rustix::io::ioctl_fionbio(&stderr, true)?;
        let mut command = Command::new(program);
        command.arg0("execd").arg(execd_net::ARG).env_clear().current_dir("/");
        command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).stderr(far_stderr);
        let mut process = Process::spawn(command).await?;
        Ok((orders, async move { process.wait().await + &last_words(&stderr) }))
    }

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
        let links = aliases.chain([path]).map(HostPath::in_cell).collect();
        let real = policy.real_trees(held.grants.iter().map(|it| &it.path));
        let order = Order::UnixListener { owner: held.owner.clone(), path: path.clone(), links, real };
        let [listener] = obtain(program, order, held, &held.mount_namespace).await?;
        UnixListener::from_std(listener.into()).map_err(Error::internal)
    }

    fn held(&mut self) -> Result<&mut Namespaces> {
        match &mut self.walls {
            Walls::Namespaces(held) => Ok(held),
            _ => Err(Error::internal("the backend has no network")),
        }
    }
}

async fn obtain<const N: usize>(
    program: &Path,
    order: Order,
    held: &Namespaces,
    namespace: &OwnedFd,
) -> Result<[OwnedFd; N]> {
    let namespaces = [held.home.user.as_fd(), namespace.as_fd()];
    Ok(carry_out(program, &order, &namespaces, report!(Sockets)).await?.1)
}

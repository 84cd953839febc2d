//! Connections and queries of programs that do not use the proxy.
//!
//! The cell's filter holds each SYN and tells the host. The network process connects to the server, through the same
//! checks as for the proxy. Only then is the SYN released, to the proxy's listener, and the accepted socket passed on.
//! So `connect` succeeds only if the server has answered, and a denial is recorded before the command can end.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use execd_net::Order;
use execd_policy::net::rule::Target;
use execd_sandbox::network::{Mark, RawSockets, Syn};
use execd_sandbox::{handshake, sys};
use futures_util::FutureExt;
use rustix::net::RecvFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_seqpacket::UnixSeqpacket;

use super::Egress;
use super::origin::{Origin, Socket};
use crate::lock;

/// How long after its SYN's release a client counts as having given up.
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);

/// The client's address, and the server's.
type Ends = (SocketAddr, SocketAddr);

pub(super) struct Direct {
    egress: Arc<Egress>,
    raw: Mutex<RawSockets>,
    /// The connections being carried, with their first sequence numbers, so that a retransmitted SYN starts no other.
    carried: Mutex<HashSet<(Ends, u32)>>,
    /// Those that the listener is about to accept.
    released: Mutex<HashMap<Ends, oneshot::Sender<TcpStream>>>,
}

/// The socket on which held SYNs arrive. Closing it may wait for an RCU grace period, so a thread does that.
struct Log(Option<AsyncFd<OwnedFd>>);

impl Direct {
    /// Serves the sockets that the launcher made for this, until the cell ends. There are none without nftables.
    pub fn start(sockets: Vec<OwnedFd>, egress: &Arc<Egress>) -> io::Result<Option<Arc<Self>>> {
        let mut sockets = sockets.into_iter();
        let (Some(log), Some(dns)) = (sockets.next(), sockets.next()) else { return Ok(None) };
        let (raw, (carried, released)) = (RawSockets(sockets.collect()).into(), Default::default());
        let direct = Arc::new(Self { egress: egress.clone(), raw, carried, released });
        egress.spawn(direct.clone().serve(Log(Some(sys::register(log)?))).map(drop));
        egress.spawn(serve_dns(sys::register(dns)?, egress.clone()));
        Ok(Some(direct))
    }

    /// Takes a connection that the listener has accepted, unless it is not for a server outside.
    pub fn claim(&self, ends: Ends, client: TcpStream) -> Option<TcpStream> {
        let Some(waiting) = lock(&self.released).remove(&ends) else { return Some(client) };
        drop(waiting.send(client));
        None
    }

    async fn serve(self: Arc<Self>, log: Log) -> Option<()> {
        let mut message = [0; 1024];
        loop {
            let read = |log: &OwnedFd| Ok(rustix::net::recv(log, &mut message, RecvFlags::empty())?.0);
            // An error means that SYNs were lost. Their clients will send them again.
            let length = log.0.as_ref()?.async_io(Interest::READABLE, read).await.unwrap_or(0);
            if let Some(syn) = Syn::logged(&message[..length]) {
                self.admit(syn);
            }
            tokio::task::consume_budget().await;
        }
    }

    fn admit(self: &Arc<Self>, syn: Syn) {
        let target = self.egress.target_at(syn.server);
        // An address of loopback is the cell's own, unless a rule names it.
        if syn.server.ip().is_loopback() && !self.egress.may_ask(&target) {
            return drop(lock(&self.raw).release(&syn, Mark::Inside));
        }
        let key = ((syn.client, syn.server), syn.sequence);
        if lock(&self.carried).contains(&key) {
            return;
        }
        let Some(charges) = self.egress.admit() else { return drop(lock(&self.raw).refuse(&syn)) };
        lock(&self.carried).insert(key);
        let direct = self.clone();
        self.egress.spawn(async move {
            let _counted = charges;
            direct.carry(&syn, target).await;
            lock(&direct.carried).remove(&key);
        });
    }

    async fn carry(&self, syn: &Syn, target: Target) {
        let Ok((near, far)) = UnixSeqpacket::pair() else { return drop(lock(&self.raw).refuse(syn)) };
        let origin = Origin::of(Socket::Tcp(syn.client.port(), syn.server.port()));
        let order = Order::Direct(target, self.egress.upstream_for(&origin).await);
        let completing = async {
            if self.complete(syn, near).await.is_none() {
                drop(lock(&self.raw).refuse(syn));
            }
        };
        tokio::join!(self.egress.carry(order, [OwnedFd::from(far)], origin).map(drop), completing);
    }

    /// Waits for the process's word that the server has answered, and then sends it the client's socket.
    async fn complete(&self, syn: &Syn, process: UnixSeqpacket) -> Option<()> {
        let word = |process: &_| Ok(rustix::net::recv(process, &mut [0], RecvFlags::empty())?.0);
        process.as_async_fd().async_io(Interest::READABLE, word).await.ok().filter(|length| *length > 0)?;
        let (ends, (waiting, accepted)) = ((syn.client, syn.server), oneshot::channel());
        lock(&self.released).insert(ends, waiting);
        drop(lock(&self.raw).release(syn, Mark::Outside));
        let client = timeout(HANDSHAKE_TIME, accepted).await;
        lock(&self.released).remove(&ends);
        handshake::send(&process, &(), &[client.ok()?.ok()?.as_fd()]).ok()
    }
}

/// Lends the name server's socket to the network process whenever queries are waiting.
async fn serve_dns(socket: AsyncFd<OwnedFd>, egress: Arc<Egress>) {
    while socket.readable().await.map(|mut ready| ready.clear_ready()).is_ok() {
        let _ = egress.carry(Order::Queries, [socket.get_ref()], Origin::default()).await;
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if let (Some(log), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            let log = log.into_inner();
            runtime.spawn_blocking(|| drop(log));
        }
    }
}

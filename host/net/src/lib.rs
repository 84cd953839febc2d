//! The network process: it reads and writes all of one cell's connections, so that the host does not.
//!
//! The host starts it with [`ARG`], and sends a [`Start`] on stdin, a SEQPACKET socket. It becomes the workspace's owner
//! and confines itself. Then each packet is an [`Order`] to carry one connection that the host has accepted, with a
//! socket on which to make [`Request`]s about it. The host has the policy, and answers each with a [`Verdict`]. Either
//! side ends the connection by closing that socket. The process keeps no other state, so a new one can take over.

pub mod confine;
mod connect;
mod dns;
mod message;
mod proxy;
mod relay;
#[allow(missing_docs, reason = "public only for `fuzzing`")]
mod secrets;
mod tls;
mod upstream;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::sync::Arc;

use execd_policy::net::rule::Target;
use execd_proto::Channel;
use execd_sandbox::{handshake, sys};
use tokio::io::Interest;
use tokio::net::TcpStream;

use self::connect::Dialer;
use self::message::Monitor;

pub use self::confine::RESOLVER_FILES;
pub use self::message::{
    Destination, Inspection, LOOPBACK, MAX_ADDRESSES, Order, Request, Secret, Secrets, Start, Use, Verdict,
};
pub use self::proxy::MAX_HEAD;
pub use self::secrets::Authority;
pub use self::tls::{Trust, provider};

/// The internals of the parsers, for the targets in `fuzz/`. They are no part of the API.
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::dns::respond;
    pub use crate::message::Monitor;
    pub use crate::secrets::request::{describe, fill};
    pub use crate::secrets::response::echoes;
    pub use crate::secrets::websocket::Frames;
}

/// The argument that makes a program a network process.
pub const ARG: &str = "--network-process";

/// If a host started this process with [`ARG`], serves it and gives the exit code. No thread may exist yet.
pub fn main() -> Option<ExitCode> {
    std::env::args_os().nth(1).filter(|arg| arg == ARG)?;
    let Err(error) = run();
    eprintln!("{error}");
    Some(ExitCode::FAILURE)
}

fn run() -> io::Result<std::convert::Infallible> {
    sys::Alone::at_start()?;
    rustix::thread::set_name(c"execd-net")?;
    let orders = io::stdin().as_fd().try_clone_to_owned()?;
    let failed = |step, error| io::Error::other(format!("cannot {step}: {error}"));
    let Start { owner, execctl, ca_files } = handshake::recv(&orders)?.0;
    confine::drop_privilege(&owner, rustix::thread::CapabilitySet::empty())
        .map_err(|it| failed("give up privilege", it))?;
    let shared = Arc::new((Trust::open(&ca_files), execctl));
    // It starts no thread until the first lookup, so every thread inherits the restrictions.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    confine::restrict_files().map_err(|it| failed("apply Landlock", io::Error::other(it)))?;
    confine::restrict_calls(&[], true).map_err(|it| failed("apply seccomp", io::Error::other(it)))?;
    let ended = runtime.block_on(async {
        let orders = sys::register(orders)?;
        loop {
            let (order, fds) = orders.async_io(Interest::READABLE, |it| handshake::recv(it)).await?;
            let shared = shared.clone();
            tokio::spawn(async move { carry(order, fds, &shared.0, &shared.1).await });
        }
    });
    // A thread may be blocked in getaddrinfo.
    runtime.shutdown_background();
    ended
}

async fn carry(order: Order, fds: Vec<OwnedFd>, trust: &Trust, execctl: &str) -> io::Result<()> {
    if matches!(order, Order::Ping) {
        return Ok(());
    }
    let mut fds = fds.into_iter();
    // Past RLIMIT_NOFILE, the kernel drops the descriptors of a packet.
    let mut next = || fds.next().ok_or(rustix::io::Errno::MFILE);
    let (monitor, client) = (Arc::new(Monitor(Channel::from_fd(next()?)?)), next()?);
    monitor.tell(&Request::Accept)?;
    let tcp = |socket: OwnedFd| TcpStream::from_std(socket.into()).inspect(|it| _ = it.set_nodelay(true));
    let dialer = |upstream| Dialer { monitor: monitor.clone(), upstream, trust, execctl };
    match order {
        Order::Proxy(upstream) => proxy::serve(tcp(client)?, dialer(upstream)).await?,
        Order::Direct(target, upstream) => {
            let dialer = dialer(upstream);
            let Ok(server) = dialer.direct(&target).await else { return Ok(()) };
            handshake::send(&client, &(), &[])?;
            let host = sys::register(client)?;
            let ((), fds) = host.async_io(Interest::READABLE, |it| handshake::recv(it)).await?;
            drop(host);
            let [client] = handshake::exactly(fds)?;
            secrets::carry(tcp(client)?, server, &dialer, &target, true).await?;
        }
        Order::Ping => {}
        Order::Queries => dns::serve(client, &monitor).await?,
        Order::Port(called) => {
            let server = connect::to_port(&monitor, called).await?;
            let (dialer, address) = (dialer(Default::default()), called.into());
            // The other family's loopback may have answered, which is not the address of a secret's rule.
            let is_named =
                server.peer_addr()? == called && !dialer.inspect(&address).await?.placeholders.is_empty();
            let target = if is_named { address } else { Target::localhost(called.port()) };
            secrets::carry(tcp(client)?, Box::new(server), &dialer, &target, true).await?;
        }
        Order::Socket(path) => {
            let server = connect::to_socket(&monitor, path).await?;
            relay::join(tokio::net::UnixStream::from_std(client.into())?, server).await;
        }
        Order::Forward => tokio::select! {
            () = relay::join(tcp(client)?, tcp(next()?)?) => {}
            _ = monitor.0.recv() => {}
        },
        Order::Certify(known) => {
            let authority = known.map_or_else(Authority::new, Ok)?;
            File::from(client).write_all(&authority.bundle(trust)?)?;
            monitor.tell(&Request::Certified(authority))?;
        }
    }
    Ok(())
}

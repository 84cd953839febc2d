//! The `forward` action: a port of a cell's loopback, shown on the machine's.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use execd_net::{LOOPBACK, Order};
use execd_policy::NetPolicy;
use execd_proto::{Code, Error, Forward, ForwardResult, Result, Retry};
use futures_util::FutureExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use super::route::Client;
use crate::network::{Origin, accept};
use crate::outbox::Outbox;
use crate::runner::{RunnerHandle, RunnerMessage};

pub(crate) async fn forward(client: &Client, request: &Forward) -> Result<ForwardResult> {
    let (Ok(port @ 1..), Ok(host_port)) = (u16::try_from(request.port), u16::try_from(request.host_port))
    else {
        return Err(Error::invalid("there is no such port", "Give a port from 1 to 65535."));
    };
    if port == NetPolicy::PROXY_PORT {
        let message = format_args!("port {port} is the proxy's, which only the workspace may use");
        return Err(Error::invalid(message, "Name the port on which your server listens."));
    }
    let base = client.workspace()?;
    let workspace = match &*request.branch {
        "" => RunnerHandle::clone(base),
        branch => RunnerHandle::clone(&**client.host.workspaces.branches.find(base.key(), branch).await?),
    };
    let outbox = client.responder.outbox.clone();
    let counted = outbox.account.streams.charge(1, false).ok_or_else(|| {
        let message = "you have too many connections and forwarded ports";
        Error::new(Code::Busy, message, "Close some, then try again.")
    })?;
    let holder = outbox.clone();
    workspace.ask_runner(|to| RunnerMessage::Forward(holder, to)).await?;

    // With the client's rights, since the client may not be the owner, and a low port takes a capability.
    let bind = move || std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, host_port));
    let bound = outbox.account.acting_as(&client.user, bind).await?;
    let listener = bound.map_err(|error| cannot_bind(port, host_port, &error))?;
    listener.set_nonblocking(true).map_err(Error::internal)?;
    let listener = TcpListener::from_std(listener).map_err(Error::internal)?;
    let host_port = listener.local_addr().map_err(Error::internal)?.port().into();
    tokio::spawn(serve(listener, workspace, port, outbox).map(|()| drop(counted)));
    Ok(ForwardResult { host_port })
}

async fn serve(listener: TcpListener, workspace: RunnerHandle, port: u16, outbox: Arc<Outbox>) {
    let ended = CancellationToken::new().drop_guard();
    loop {
        let visitor = tokio::select! {
            visitor = accept(|| listener.accept()) => visitor,
            () = outbox.until_closed() => return,
        };
        if let Some(charge) = outbox.account.streams.charge(1, false) {
            let carrying = carry(visitor, workspace.clone(), port).map(|_| drop(charge));
            tokio::spawn(ended.token().clone().run_until_cancelled_owned(carrying));
        }
    }
}

/// Asks for the cell each time, so that a forward outlasts a restart.
async fn carry(visitor: TcpStream, workspace: RunnerHandle, port: u16) -> Option<()> {
    for ip in LOOPBACK {
        let (socket, egress) =
            workspace.ask_runner(|to| RunnerMessage::Socket { ipv6: ip.is_ipv6(), to }).await.ok()??;
        if let Ok(server) = socket.connect(SocketAddr::new(ip, port)).await {
            return egress.carry(Order::Forward, [visitor, server], Origin::default()).await.ok();
        }
    }
    None
}

fn cannot_bind(port: u16, host_port: u16, error: &io::Error) -> Error {
    let code = match error.kind() {
        io::ErrorKind::AddrInUse => Code::Busy,
        io::ErrorKind::PermissionDenied => Code::Denied,
        _ => Code::Io,
    };
    let message = format_args!("cannot listen on port {host_port} of this machine: {error}");
    let next = format_args!("Name another port, or let one be chosen with `execctl forward {port}:0`.");
    Error::new(code, message, next).with_retry(Retry::AfterChange)
}

//! The three ways to reach a host, and connecting by any of them.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use execd_proto::rendezvous::{Address, SOCKET};
use execd_proto::{Channel, Code, Error, Hello, Result, Retry};

use crate::reconnect::{Reconnector, ask};
use crate::{Client, own_host, remote};

/// How long a client tries to reconnect to a host on this machine.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(10);

/// Where a host is.
#[derive(Clone, Debug)]
pub enum Endpoint {
    /// The user's own host, as for [`own_host::connect`].
    Own {
        /// Its state directory.
        state: PathBuf,
        /// The program to start if no host runs there.
        execctl: PathBuf,
    },
    /// A host that listens on this socket.
    Socket(PathBuf),
    /// A host behind this command, as for [`Client::via`].
    Via(String),
}

/// A host, and what to require of it.
#[derive(Clone, Debug)]
pub struct Route {
    /// Where it is.
    pub endpoint: Endpoint,
    /// It must admit experimental backends. The user's own is started so, or replaced if it is not in use.
    pub experimental: bool,
    /// A new request starts the user's own host again after `shutdown`. One that crashed is always restarted.
    pub restarts: bool,
}

impl Route {
    /// A route that restarts the host, and does not ask for experimental backends.
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, experimental: false, restarts: true }
    }

    /// A client that reconnects after a lost connection.
    pub async fn connect(&self) -> Result<Client> {
        let mut route = self.clone();
        if let Endpoint::Socket(socket) = &mut route.endpoint {
            // The working directory may change before a reconnection.
            *socket = std::path::absolute(&socket).map_err(|error| no_host(socket, &error))?;
        }
        let (channel, is_remote) = (route.channel().await?, matches!(route.endpoint, Endpoint::Via(_)));
        let timeout = if is_remote { remote::RECONNECT_TIMEOUT } else { LOCAL_TIMEOUT };
        Ok(Client::on(channel, Some(Reconnector { route, timeout }), is_remote))
    }

    /// One bare connection, for a program that relays the protocol.
    pub async fn channel(&self) -> Result<Channel> {
        let (channel, is_own) = (self.dial().await?, matches!(self.endpoint, Endpoint::Own { .. }));
        if self.experimental && !is_own && !ask(&channel, Hello {}).await?.experimental {
            return Err(not_experimental("Have its operator restart it with `execctl serve --experimental`"));
        }
        Ok(channel)
    }

    /// A connection in place of a lost one, which may have left a request `cut_off`.
    pub(crate) async fn dial_again(&self, cut_off: bool) -> Result<Channel> {
        // A host that crashes leaves its socket, and one that is shut down removes it.
        if let Endpoint::Own { state, .. } = &self.endpoint
            && (cut_off || !self.restarts)
            && !state.join(SOCKET).exists()
        {
            let next = "Send the same id again, which starts a host; the action will not run twice.";
            let stopped = Error::new(Code::Disconnected, "the host was shut down before the reply", next);
            return Err(stopped.with_retry(Retry::AfterChange));
        }
        self.dial().await
    }

    async fn dial(&self) -> Result<Channel> {
        match &self.endpoint {
            Endpoint::Own { state, execctl } => own_host::dial(state, execctl, self.experimental).await,
            Endpoint::Socket(socket) => {
                Address::connect(socket).await.map_err(|error| no_host(socket, &error))
            }
            Endpoint::Via(command) => remote::dial(command).await,
        }
    }
}

fn no_host(socket: &Path, why: &io::Error) -> Error {
    let next = if why.kind() == io::ErrorKind::PermissionDenied {
        "Have root add you to the socket's group, usually `execd`, and log in again; or name no socket."
    } else {
        "Start one there with `execctl serve`, or name no socket to use your own."
    };
    Error::new(Code::Disconnected, format_args!("no host answers at {}: {why}", socket.display()), next)
}

pub(crate) fn not_experimental(way_out: &str) -> Error {
    let message = "the host is already running without `--experimental`, which counts only when it starts";
    Error::new(Code::Unsupported, message, format_args!("{way_out}, or leave the flag out."))
        .with_retry(Retry::AfterChange)
}

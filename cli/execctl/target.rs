//! What the flags and the environment name: a host, a directory and the caller's toolchains.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use execd_client::{Client, ask, no_host, own_host};
use execd_proto::rendezvous::Address;
use execd_proto::{Caller, Channel, Code, Error, Hello, HelloResult, Policy, Result, fresh_id, text};

use crate::args::Global;

/// `--via` was given, so the paths on the command line are another machine's.
pub static ELSEWHERE: AtomicBool = AtomicBool::new(false);

pub fn is_elsewhere() -> bool {
    ELSEWHERE.load(Ordering::Relaxed)
}

impl Global {
    /// The id for this call's action.
    pub fn id(&self) -> String {
        self.id.as_ref().unwrap_or_else(|| self.made_id.get_or_init(fresh_id)).clone()
    }

    /// The socket of the host, if one is named.
    pub fn socket(&self) -> Option<PathBuf> {
        self.socket
            .clone()
            .or_else(|| std::env::var_os("EXECD_SOCKET").filter(|it| !it.is_empty()).map(PathBuf::from))
    }

    pub fn directory(&self) -> &Path {
        self.directory.as_deref().unwrap_or(Path::new("."))
    }

    pub fn route(&self) -> Route {
        Route { via: self.via.clone(), socket: self.socket(), experimental: self.experimental }
    }

    pub async fn connect(&self) -> Result<Client> {
        let host = self.route().connect().await?;
        Ok(if self.id.is_some() { host } else { host.ephemeral() })
    }

    /// The policy, if any flag names one.
    pub fn policy(&self) -> Result<Option<Policy>> {
        self.policy.policy()
    }

    pub fn backend(&self) -> String {
        self.backend.clone().unwrap_or_default()
    }
}

/// The way to a host.
pub struct Route {
    via: Option<String>,
    socket: Option<PathBuf>,
    experimental: bool,
}

impl Route {
    /// Connects to the named host, or else to the user's own. After a loss it connects again, but it does not undo
    /// a shutdown.
    pub async fn connect(&self) -> Result<Client> {
        let client = match (&self.via, &self.socket) {
            (Some(command), _) => Client::via(command).await?,
            (_, Some(socket)) => Client::connect(socket).await?,
            _ => {
                return own_host::connect_for_one_job(&own_host::state_dir()?, &program(), self.experimental)
                    .await;
            }
        };
        self.check_opt_in(async { client.call(Hello {}).await }).await?;
        Ok(client)
    }

    /// The same, for a server, which makes up all its ids, and whose next call starts the user's own host again.
    pub async fn connect_lasting(&self) -> Result<Client> {
        match (&self.via, &self.socket) {
            (None, None) => {
                own_host::connect_with(&own_host::state_dir()?, &program(), self.experimental).await
            }
            _ => self.connect().await,
        }
        .map(Client::ephemeral)
    }

    /// The same, as a bare channel to a host on this machine.
    pub async fn channel(&self) -> Result<Channel> {
        let Some(socket) = &self.socket else {
            return own_host::channel(&own_host::state_dir()?, &program(), self.experimental).await;
        };
        let channel = Address::connect(socket).await.map_err(|error| no_host(socket, &error))?;
        self.check_opt_in(ask(&channel, Hello {})).await?;
        Ok(channel)
    }

    /// Refuses `--experimental` for a host that somebody else started without it.
    async fn check_opt_in(&self, hello: impl Future<Output = Result<HelloResult>>) -> Result<()> {
        if self.experimental && !hello.await?.experimental {
            return Err(own_host::not_experimental(
                "Have its operator restart it with `execctl serve --experimental`",
            ));
        }
        Ok(())
    }
}

/// This program. A host that is started from the file's real path shows up under its name.
fn program() -> PathBuf {
    std::env::current_exe().ok().filter(|program| program.exists()).unwrap_or("/proc/self/exe".into())
}

/// The variables that say where the caller's home and toolchains are.
pub fn caller() -> Option<Caller> {
    let mut caller = execd_client::caller::for_workspace();
    caller.env.retain(|name, _| execd_policy::toolchains::shapes_cell(name));
    Some(caller)
}

/// A path on the host's machine, as a host takes it. Another machine's `execctl stdio` resolves its own.
pub fn absolute(path: &Path) -> Result<String> {
    if is_elsewhere() && !path.as_os_str().is_empty() {
        return Ok(text::encode_path(path.as_os_str().as_encoded_bytes()));
    }
    let path = std::path::absolute(path).map_err(|error| {
        Error::new(Code::NotFound, format_args!("cannot use {path:?}: {error}"), "Name a path that exists.")
    })?;
    Ok(text::encode_path(path.as_os_str().as_encoded_bytes()))
}

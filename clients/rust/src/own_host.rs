//! The user's own host: found in their state directory, and started there if none runs.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub use execd_proto::rendezvous::SOCKET;
use execd_proto::rendezvous::{Address, build_of, prepare};
use execd_proto::{
    Channel, Code, Error, Hello, HelloResult, Message, ProcessLimits, Result, Retry, Shutdown,
};
use rustix::process::{Resource, getrlimit};

use crate::reconnect::ask;
use crate::route::not_experimental;
use crate::{Client, Endpoint, Route};

/// The host's log is started afresh once it is this long.
const MAX_LOG: u64 = 1 << 20;
/// An idle host may exit between `connect` and `hello`, so that is tried this many times.
const ATTEMPTS: usize = 5;

/// `EXECD_STATE_DIR`, or else `execd` in the user's XDG state directory.
pub fn state_dir() -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let usual = || {
        let xdg = variable("XDG_STATE_HOME").filter(|path| path.is_absolute());
        Some(xdg.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("execd"))
    };
    let dir = variable("EXECD_STATE_DIR").or_else(usual).and_then(|dir| std::path::absolute(dir).ok());
    dir.ok_or_else(|| Error::invalid("there is no home directory to keep state in", "Set EXECD_STATE_DIR."))
}

/// Connects to the host of `state`, starting `execctl` as that host if none runs. One that was started on
/// demand from another build, or under stricter limits than this process has, is replaced unless it is in use.
pub async fn connect(state: &Path, execctl: &Path) -> Result<Client> {
    connect_with(state, execctl, false).await
}

/// As [`connect`]. With `experimental`, the host must admit experimental backends: one that is started here does,
/// and one that does not is replaced as one of another build is, or else refused.
pub async fn connect_with(state: &Path, execctl: &Path, experimental: bool) -> Result<Client> {
    let endpoint = Endpoint::Own { state: state.into(), execctl: execctl.into() };
    Route { experimental, ..Route::new(endpoint) }.connect().await
}

/// Connects, and checks the host's `hello`. If there is no host, it takes `start.lock`, looks again, and starts one.
pub(crate) async fn dial(state: &Path, execctl: &Path, experimental: bool) -> Result<Channel> {
    let opted_in = |hello: &HelloResult| hello.experimental || !experimental;
    prepare(state)?;
    let socket = state.join(SOCKET);
    let (mut starting, mut started) = (None, false);
    let limits = ProcessLimits::own();
    let is_stricter =
        |hello: &HelloResult| hello.process_limits.as_ref().is_some_and(|it| it.is_stricter_than(&limits));
    let is_usable = |hello: &HelloResult| hello.build == build_of(execctl) && opted_in(hello);
    for _ in 0..ATTEMPTS {
        if let Ok(channel) = Address::connect(&socket).await {
            match ask(&channel, Hello {}).await {
                // A host that this call started inherited our limits, so a replacement would be no better.
                Ok(hello) if is_usable(&hello) && (started || !is_stricter(&hello)) => return Ok(channel),
                Ok(hello) => match ask(&channel, Shutdown { only_if_unused: true }).await {
                    Err(error) if !error.is(Code::Disconnected) => {
                        let refusal = || not_experimental("End it with `execctl shutdown` and try again");
                        return opted_in(&hello).then_some(channel).ok_or_else(refusal);
                    }
                    _ => continue,
                },
                Err(error) if error.is(Code::Disconnected) && error.retry() == Retry::Later => continue,
                Err(error) => return Err(error),
            }
        }
        let (state, execctl) = (state.to_owned(), execctl.to_owned());
        // Whoever held the lock may have started a host, so look again before starting one.
        match starting {
            None => starting = Some(blocking(move || lock(&state)).await?),
            Some(_) => {
                blocking(move || start(&state, &execctl, experimental)).await??;
                started = true;
            }
        }
    }
    Err(cannot_start("it does not answer"))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?.map_err(cannot_start)
}

fn private_file(path: PathBuf) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}

fn lock(state: &Path) -> io::Result<File> {
    let file = private_file(state.join("start.lock"))?;
    file.lock().map(|()| file)
}

/// Starts a host, and waits until it listens or has said why it cannot.
fn start(state: &Path, execctl: &Path, experimental: bool) -> io::Result<Result<()>> {
    let log = private_file(state.join("host.log"))?;
    if log.metadata()?.len() > MAX_LOG {
        log.set_len(0)?;
    }
    let mut command = Command::new(execctl);
    command.arg0("execctl").args(["serve", "--on-demand"]).current_dir("/");
    command.args(experimental.then_some("--experimental"));
    // Nothing else about a host may depend on which call happened to start it.
    command.env_clear().env("EXECD_STATE_DIR", state).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
    let mut host = command.spawn()?;
    let mut said = Vec::new();
    host.stdout.take().map(|mut stdout| stdout.read_to_end(&mut said)).transpose()?;
    // Reaps the host, in case this program outlives it.
    std::thread::spawn(move || host.wait());
    if said.is_empty() {
        return Ok(Ok(()));
    }
    let mut error = Error::decode(&said[..])?;
    // SQLite reports a write past RLIMIT_FSIZE as a disk I/O error, which would mislead.
    if let Some(bytes) = getrlimit(Resource::Fsize).maximum.filter(|_| error.is(Code::Io)) {
        error.message +=
            &format!(" (`ulimit -f` holds this caller, and a host that it starts, to {bytes} bytes a file)");
    }
    Ok(Err(error))
}

fn cannot_start(why: impl std::fmt::Display) -> Error {
    let next = "Run `execctl serve` to see what stops it.";
    Error::new(Code::Io, format_args!("cannot start a host: {why}"), next)
}

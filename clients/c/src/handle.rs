//! A connection, the thread that serves it, and where on the host a handle acts.

use std::env::var_os;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use execd_client::{own_host, Client, Endpoint, Route};
use execd_proto::{fresh_id, Action, Code, Error, Hello, Outcome, Reply, Result};
use nix::sys::signal::{SigSet, Signal};
use serde::Deserialize;
use tokio::runtime;
use tokio::sync::oneshot;

use crate::job::{Job, Location};
use crate::stream::Stream;

/// How long the host lets a command outlive a lost local connection, so that the client can reconnect.
const LOCAL_GRACE_MS: u32 = 2000;

#[derive(Clone)]
pub struct Handle {
    client: Client,
    location: Location,
    reactor: Arc<Reactor>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RouteSpec {
    socket: Option<PathBuf>,
    via: Option<String>,
    state_dir: Option<PathBuf>,
    execctl: Option<PathBuf>,
}

impl Handle {
    pub fn connect(route: &str, experimental: bool) -> Result<(Self, Reply)> {
        let next = "Give an object with one of `socket`, `via` and `state_dir`, and maybe `execctl`.";
        let route: RouteSpec = serde_json::from_str(route)
            .map_err(|error| Error::invalid(format_args!("that is no route: {error}"), next))?;
        let ways = [route.socket.is_some(), route.via.is_some(), route.state_dir.is_some()];
        if ways.iter().filter(|named| **named).count() > 1 {
            return Err(Error::invalid("the route names several ways to a host", next));
        }
        let location = Location { is_remote: route.via.is_some(), roots: Vec::new() };
        let reactor = Arc::new(Reactor::start().map_err(Error::internal)?);
        // On the reactor's thread, where a broken pipe raises no signal.
        let connecting = reactor.runtime.spawn(async move {
            let client = Route { experimental, ..Route::new(route.endpoint()?) }.connect().await?;
            let hello = client.call_as(&fresh_id(), Hello {}).await?;
            Ok((client, hello.into_reply::<Hello>()))
        });
        let (client, hello) = reactor.runtime.block_on(connecting).map_err(Error::internal)??;
        Ok((Self { client, location, reactor }, hello))
    }

    pub fn prepare(&self, request: &str, streams: bool) -> Result<Stream> {
        Ok(self.stream(Job::parse(request, &self.location)?, streams))
    }

    pub fn call(&self, request: &str) -> Result<Reply> {
        Ok(self.prepare(request, false)?.next()?.0)
    }

    pub fn open(&self, request: &str) -> Result<(Self, Reply)> {
        let job = Job::parse(request, &self.location)?;
        // Keep the name as it was asked for: root writes `UID/NAME`, and the reply has only `NAME`.
        let (name, spelling) = match &job.action {
            Action::Open(it) => (None, Some(it.directory.clone())),
            Action::Create(it) => (None, Some(it.directory.clone())),
            Action::Show(it) => (Some(it.name.clone()), None),
            Action::Narrow(it) => (Some(it.name.clone()), None),
            Action::CreateBranch(_) | Action::ShowBranch(_) => (None, None),
            _ => return Err(Error::invalid("this action gives no workspace or branch", "Use execd_call.")),
        };
        let mut opened = Self { client: job.address(&self.client), ..self.clone() };
        let (reply, _) = self.stream(job, false).next()?;
        match &reply.result {
            Some(Outcome::Open(it) | Outcome::Create(it) | Outcome::Show(it) | Outcome::Narrow(it)) => {
                opened.client = self.client.in_workspace(name.as_ref().unwrap_or(&it.name), &it.incarnation);
                opened.location.roots =
                    [&it.directory].into_iter().chain(&spelling).map(Into::into).collect();
            }
            Some(Outcome::CreateBranch(it) | Outcome::ShowBranch(it)) => {
                opened.client = opened.client.in_branch(&it.name, &it.incarnation);
            }
            _ => {}
        }
        Ok((opened, reply))
    }

    fn stream(&self, mut job: Job, streams: bool) -> Stream {
        // Without an id of its own the caller cannot rejoin a command, so that ends with the connection.
        if !job.id_given && !std::mem::replace(&mut job.envelope.cancel_on_disconnect, true) {
            job.envelope.cancel_after_ms = if self.location.is_remote { 0 } else { LOCAL_GRACE_MS };
        }
        let client = job.address(&self.client);
        let client = if job.id_given { client } else { client.ephemeral() };
        Stream::new(client, job, streams, self.reactor.clone())
    }
}

impl RouteSpec {
    fn endpoint(self) -> Result<Endpoint> {
        if let Some(command) = self.via {
            return Ok(Endpoint::Via(command));
        }
        let usual = var_os("EXECD_SOCKET").filter(|it| !it.is_empty() && self.state_dir.is_none());
        if let Some(socket) = self.socket.or(usual.map(PathBuf::from)) {
            return Ok(Endpoint::Socket(socket));
        }
        let absolute = |path| {
            std::path::absolute(path)
                .map_err(|_| Error::invalid("a path is empty", "Leave it out, or name one."))
        };
        let execctl = self.execctl.or_else(execctl_on_path).ok_or_else(|| {
            let next = "Install it, or give its path as `execctl`, or name the `socket` of a running host.";
            Error::new(Code::NotFound, "there is no execctl on the PATH to start a host with", next)
        })?;
        let state = self.state_dir.map_or_else(own_host::state_dir, absolute)?;
        Ok(Endpoint::Own { state, execctl: absolute(execctl)? })
    }
}

fn execctl_on_path() -> Option<PathBuf> {
    let runs =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    std::env::split_paths(&var_os("PATH")?).map(|dir| dir.join("execctl")).find(runs)
}

/// The thread that carries a connection's packets. An action's own steps run on its caller's thread.
pub struct Reactor {
    pub runtime: runtime::Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Reactor {
    fn start() -> std::io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = std::thread::Builder::new().name("execd".into()).spawn(move || {
            // A C program may not ignore SIGPIPE, and this thread writes to the pipes of a `via` command.
            let _ = SigSet::from(Signal::SIGPIPE).thread_block();
            let _ = runtime.block_on(stopped);
            runtime.block_on(execd_client::flush());
        })?;
        Ok(Self { runtime: handle, running: Some((stop, thread)) })
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

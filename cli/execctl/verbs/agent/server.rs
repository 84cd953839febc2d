//! Answering the agent's cell. Anything there can connect, so each [`Message`] is taken as the model's.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use execd_client::caller::variable;
use execd_proto::path::to_wire;
use execd_proto::text::show_line;
use execd_proto::*;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::Serialize;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Notify;

use super::message::{Message, Setup, Tool};
use crate::session::Session;
use crate::writable::Writable;

const MAX_MESSAGE: u64 = 32 << 10;
/// Further ones wait.
const MAX_CONNECTIONS: usize = 64;
/// Past this many tools that have not ended, the oldest is forgotten.
const MAX_OPEN_TOOLS: usize = 64;
/// The cell has the socket under a longer path, which must fit a socket's address.
const MAX_PARENT_BYTES: usize = 48;
/// The pause after `accept` has failed, as for lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A socket that is removed when this is dropped.
pub struct Socket {
    listener: UnixListener,
    pub path: String,
    _directory: TempDir,
}

impl Socket {
    /// Listens where no cell could put another socket in its place.
    pub fn new(writable: &Writable) -> Result<Self> {
        let named = ["XDG_RUNTIME_DIR", "TMPDIR"].into_iter().filter_map(variable);
        let parents = named.chain(["/tmp", "/var/tmp", "/dev/shm"].map(String::from));
        let listen = |parent: String| {
            let parent = PathBuf::from(parent)
                .canonicalize()
                .ok()
                .filter(|it| it.as_os_str().len() <= MAX_PARENT_BYTES && !writable.has(it))?;
            let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
            let directory =
                tempfile::Builder::new().prefix("execd-").permissions(private).tempdir_in(parent).ok()?;
            let path = directory.path().join(execd_host::AGENT_SOCKET);
            Some(Self {
                listener: UnixListener::bind(&path).ok()?,
                path: to_wire(path),
                _directory: directory,
            })
        };
        parents.into_iter().find_map(listen).ok_or_else(|| {
            let next = "Set TMPDIR to a short path that you can write, and that no cell can.";
            Error::new(Code::Io, "there is no place for the agent's socket", next)
        })
    }
}

pub struct Server<'a> {
    /// Its connection has the lease.
    pub session: &'a Session,
    pub name: &'a str,
    pub shell_tools: &'a [String],
    /// How the ids of the agent's requests start.
    pub requests: &'a str,
    /// Somebody at the terminal is asked about them.
    pub is_attended: bool,
    pub setup: Cell<Option<(Setup, Vec<u8>)>>,
    pub state: State,
}

#[derive(Default)]
pub struct State {
    /// The call and the step of each tool that runs. Agents' own ids are long and alike, so a step gets a fresh one.
    open: RefCell<VecDeque<(String, String)>>,
    requests_made: Cell<u64>,
    /// The user has typed a key that interrupts an agent.
    pub cancelled: Notify,
}

impl Server<'_> {
    pub async fn serve(&self, socket: &Socket) -> Infallible {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = socket.listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => connections.push(self.converse(stream)),
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                },
                Some(_) = connections.next() => {}
                // No hook of Claude Code's says so, and the user's edits from now on must not count as the tool's. If
                // the tool goes on, its hook begins its step again.
                () = self.state.cancelled.notified() => {
                    drop(self.session.client.call(MarkStep { ends: true, ..MarkStep::default() }));
                }
            }
        }
    }

    /// Closes the requests that nobody has answered.
    pub async fn finish(&self) {
        let Session { client, name, .. } = self.session;
        if self.state.requests_made.get() == 0 {
            return;
        }
        for grant in client.grants(name, false).await.unwrap_or_default() {
            if grant.state() == GrantState::Pending && grant.request.starts_with(self.requests) {
                let note = "the agent has ended".into();
                let _ = client.call(DenyGrant { name: name.clone(), request: grant.request, note }).await;
            }
        }
    }

    async fn converse(&self, mut stream: UnixStream) -> std::io::Result<()> {
        let (reader, mut writer) = stream.split();
        let (mut reader, mut line) = (BufReader::new(reader.take(MAX_MESSAGE)), Vec::new());
        reader.read_until(b'\n', &mut line).await?;
        let answer = match serde_json::from_slice(&line) {
            Ok(message) => tokio::select! {
                biased;
                answer = self.answer(message) => answer,
                // The asker has gone.
                _ = reader.read_u8() => return Ok(()),
            },
            Err(_) => reply::<()>(Err(Error::invalid(
                "this message is malformed or too long",
                "Ask for less at once.",
            ))),
        };
        writer.write_all(&answer).await
    }

    async fn answer(&self, message: Message) -> Vec<u8> {
        let client = &self.session.client;
        match message {
            Message::Setup => match self.setup.take() {
                Some((setup, contents)) => [reply(Ok(setup)), contents].concat(),
                None => reply::<()>(Err(Error::invalid(
                    "the agent has started already",
                    "Run the program itself.",
                ))),
            },
            Message::Before(tool) => reply(client.call(self.step(tool, false)).await.map(drop)),
            Message::After { tool, failed } => {
                let ending = if failed { "failed" } else { "" }.into();
                reply(client.call(MarkStep { ending, ..self.step(tool, true) }).await.map(drop))
            }
            Message::Idle => {
                self.state.open.take();
                reply(client.call(MarkStep { ends: true, ..MarkStep::default() }).await.map(drop))
            }
            Message::Request(request) => reply(self.request(*request).await.map(for_the_model)),
            Message::Wait(request) if request.starts_with(self.requests) => {
                reply(client.call(ShowGrant { request, wait: true }).await.map(for_the_model))
            }
            Message::Wait(_) => reply::<()>(Err(Error::new(
                Code::NotFound,
                "this agent has made no such request",
                "Ask again.",
            ))),
        }
    }

    fn step(&self, Tool { call, name, subject }: Tool, ends: bool) -> MarkStep {
        let mut open = self.state.open.borrow_mut();
        let known = open.iter().position(|it| it.0 == call).and_then(|at| open.remove(at));
        let step = known.map_or_else(fresh_id, |(_, step)| step);
        if !ends {
            open.truncate(MAX_OPEN_TOOLS - 1);
            open.push_front((call, step.clone()));
        }
        MarkStep {
            step,
            ends,
            runs_command: self.shell_tools.contains(&name),
            action: name,
            subject,
            ending: String::new(),
        }
    }

    async fn request(&self, request: RequestGrant) -> Result<Grant> {
        let Session { client, invocation, .. } = self.session;
        self.state.requests_made.update(|count| count + 1);
        let id = format!("{}{}", self.requests, self.state.requests_made.get());
        let asked = client.call_as(&id, RequestGrant { detach: true, ..request }).await;
        // This connection is an operator's, whose refusals say what is on the machine.
        let grant = asked.map(|it| it.result).map_err(|error| match error.is(Code::Denied) {
            true => Error { next: error.next, ..Error::ruled_out(None) },
            false => error,
        })?;
        if grant.state() == GrantState::Pending && !self.is_attended {
            let wanted = grant.resolved.clone().unwrap_or_default();
            let (name, flags, why) = (self.name, wanted.grant_flags(), &grant.why);
            let answer = format!("`{invocation} grant allow {id}{}`", wanted.binding_flags());
            note!(
                "execctl: {}",
                show_line(&format!("{name} asks for {flags}; {answer} says yes; why={why:?}"))
            );
        }
        Ok(grant)
    }
}

/// Where symlinks lead is for the operator.
fn for_the_model(grant: Grant) -> Grant {
    Grant { resolved: None, ..grant }
}

fn reply<T: Serialize>(result: Result<T>) -> Vec<u8> {
    [serde_json::to_vec(&result).unwrap_or_default(), b"\n".into()].concat()
}

//! The request loop. No packet can end it; only the peer's close does.

use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;
use execd_proto::{
    Action, Call, Channel, Code, Digest, Error, Kind, MAX_FRAME, MAX_PAYLOAD, Message, Outcome, Packet,
    Recall, RecallResult, Reply, Request, Result,
};
use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture};
use tokio::task::JoinSet;

use crate::context::{Context, crashed};
use crate::files::near;
use crate::ledger::Admission;
use crate::workspace::Workspace;

const MAX_IN_FLIGHT: usize = 512;
/// Further requests that may be in flight if they free resources.
const RELIEF: usize = 64;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("frame_bytes", MAX_FRAME as u64),
    ("payload_bytes", MAX_PAYLOAD as u64),
    ("requests_in_flight", MAX_IN_FLIGHT as u64),
];

/// The actions that a request loop takes.
pub(crate) trait Service: Send + Sync {
    /// How an action's id is remembered.
    fn kind(&self, action: &Action) -> Kind {
        action.kind()
    }

    /// Starts the handler for `action`.
    fn dispatch(self: Arc<Self>, cx: &Context<Workspace>, action: Action) -> BoxFuture<'static, Outcome>;
}

/// Starts a handler, and wraps its result as an outcome.
pub(crate) fn run<X, C: Call, F>(handler: fn(X, C) -> F, cx: X, action: C) -> BoxFuture<'static, Outcome>
where
    F: Future<Output = Result<C::Result>> + Send + 'static,
{
    let running = handler(cx, action);
    Box::pin(async { running.await.map_or_else(Outcome::Error, C::wrap) })
}

pub(crate) fn needs_host(message: &str) -> Error {
    Error::new(Code::Unsupported, message, "Send it to a host, such as `execctl serve`.")
}

/// The features of a standalone execd: the actions and fields that it takes.
pub(crate) fn features() -> impl Iterator<Item = &'static str> {
    let is_own = |(name, kind): &&(&str, Kind)| {
        *kind != Kind::Host && !Action::OF_HISTORY.contains(name) && !Action::INTERNAL.contains(name)
    };
    Action::ALL.iter().filter(is_own).map(|(name, _)| *name).chain(Action::FIELDS.iter().copied())
}

/// Whether execd has a feature that a request needs.
pub fn has_feature(name: &str) -> bool {
    features().any(|feature| feature == name)
}

pub(crate) async fn recall(cx: Context<Workspace>, Recall { id }: Recall) -> Result<RecallResult> {
    Ok(RecallResult { reply: cx.shared.ledger.recall(&id)?.unwrap_or_default() })
}

/// Serves requests with `service` until the peer closes the channel, then ends the workspace's commands.
pub(crate) async fn serve_with(
    channel: Channel,
    workspace: Workspace,
    service: Arc<dyn Service>,
) -> io::Result<()> {
    let workspace = Arc::new(workspace);
    let mut in_flight = JoinSet::new();
    let served = answer_requests(Arc::new(channel), &workspace, &service, &mut in_flight).await;
    workspace.commands.shutdown().await;
    in_flight.shutdown().await;
    served
}

async fn answer_requests(
    channel: Arc<Channel>,
    workspace: &Arc<Workspace>,
    service: &Arc<dyn Service>,
    in_flight: &mut JoinSet<()>,
) -> io::Result<()> {
    while let Some(packet) = channel.recv().await? {
        while in_flight.try_join_next().is_some() {}
        let mut answer = start(workspace, service, &packet, in_flight.len());
        // Each request runs up to its first wait before the next is read. That starts requests in order, and
        // spares the quick ones a task.
        match (&mut answer).now_or_never() {
            // Waiting here stops a peer that does not read from piling up replies. If it has closed, the
            // next `recv` says so.
            Some(reply) => {
                // On gVisor, a failed send is the only way to tell the peer's close from an empty packet.
                if channel.send_packet(&reply).await.is_err() && packet.bytes.is_empty() {
                    break;
                }
            }
            None => {
                let channel = channel.clone();
                in_flight.spawn(async move { drop(channel.send_packet(&answer.await).await) });
            }
        }
    }
    Ok(())
}

/// The encoded reply to a packet, when it comes.
fn start(
    workspace: &Arc<Workspace>,
    service: &Arc<dyn Service>,
    packet: &Packet,
    in_flight: usize,
) -> BoxFuture<'static, Bytes> {
    let (Request { id, branch, umask, ephemeral, received, protected_settings, cell, .. }, action) =
        match Request::accept(packet, has_feature) {
            Ok(accepted) => accepted,
            Err(refusal) => return future::ready(encode(&refusal)).boxed(),
        };
    workspace.files.root.path_rules.protect_settings(protected_settings);
    if !received.is_empty() {
        workspace.forget(received);
    }
    let (name, kind, relieves) = (action.name(), service.kind(&action), action.relieves());
    let digest = (kind != Kind::Repeatable).then(|| Digest::of(&action));
    let admission = match digest {
        // Acting anyway would write in place what the caller wants held.
        _ if !branch.is_empty() => Err(needs_host("only a host has branches")),
        _ if in_flight >= MAX_IN_FLIGHT + if relieves { RELIEF } else { 0 } => Err(too_many()),
        Some(digest) => workspace.ledger.admit(&id, digest, kind, relieves),
        None => Ok(Admission::Run),
    };
    match admission {
        Ok(Admission::Run) => {
            let umask = umask.map(|it| it & 0o777);
            let root = if cell { &workspace.cell } else { &workspace.files.root }.clone();
            let cx = Context { shared: workspace.clone(), root, id, digest, umask, ephemeral };
            handle(service.clone(), cx, action).boxed()
        }
        Ok(Admission::Replay(reply)) => future::ready(reply).boxed(),
        Ok(Admission::Join(reply)) => reply
            .map(move |reply| {
                reply.unwrap_or_else(|_| encode(&Reply::new(id, name, Outcome::Error(crashed()))))
            })
            .boxed(),
        Err(error) => future::ready(encode(&Reply::new(id, name, Outcome::Error(error)))).boxed(),
    }
}

async fn handle(service: Arc<dyn Service>, cx: Context<Workspace>, action: Action) -> Bytes {
    let name = action.name();
    let recorded = cx.shared.effects.as_ref().zip(cx.digest).filter(|_| action.kind() == Kind::Effect);
    let outcome = match recorded.map(|(effects, digest)| effects.begin(&cx.id, digest, name)) {
        // An action that frees resources runs even if it cannot be recorded: it may kill the command that filled the
        // disk.
        Some(Err(error)) if !action.relieves() => Ok(Outcome::Error(error)),
        _ => AssertUnwindSafe(service.dispatch(&cx, action)).catch_unwind().await,
    };
    let outcome = outcome.unwrap_or_else(|_| Outcome::Error(crashed()));
    let reply = Reply::new(cx.id, name, near::explain(&cx.root, outcome).await);
    if let Some((effects, digest)) = recorded {
        effects.end(digest, &reply, cx.ephemeral);
    }
    if cx.digest.is_some() { cx.shared.ledger.complete(&reply) } else { encode(&reply) }
}

fn encode(reply: &Reply) -> Bytes {
    reply.encode_to_vec().into()
}

fn too_many() -> Error {
    let next = "Wait for a reply or kill a command, then send this again under the same id.";
    Error::new(Code::Busy, format_args!("{MAX_IN_FLIGHT} requests are already in flight"), next)
}

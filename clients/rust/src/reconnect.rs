//! Reconnecting. A new connection says `hello`, repeats each `open`, and then repeats `narrow`, all before any other
//! request. So it has the same workspaces as the old one, and never a wider role.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use execd_proto::{Action, Call, Channel, Code, Error, Hello, Message, Narrow, Open, Outcome};
use execd_proto::{Reply, Request, Result, Retry, Workspace, fresh_id};
use tokio::time::{Instant, sleep, timeout_at};

use crate::connection::disconnected;
use crate::stop_watch::until_stopped;
use crate::{Answer, Route};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Makes new connections to the same host.
pub(crate) struct Reconnector {
    pub route: Route,
    /// How long it keeps trying.
    pub timeout: Duration,
}

/// The requests for which a new connection is sought.
pub(crate) struct Waiting {
    /// One of them had been sent.
    pub cut_off: bool,
    /// Their workspace, if they all have the same.
    pub only_in: Option<String>,
}

/// A new connection.
pub(crate) struct Restored {
    pub channel: Channel,
    /// The reply to its `narrow`.
    pub narrowed: Option<Reply>,
    /// The workspaces that it could not have as they were, and why.
    pub lapsed: BTreeMap<String, Error>,
}

impl Reconnector {
    /// A new connection with this session state. It backs off and tries again while errors say `Retry::Later`.
    pub async fn reconnect(&self, session: &SessionState, waiting: &Waiting) -> Result<Restored> {
        let (deadline, mut pause, mut last) = (Instant::now() + self.timeout, FIRST_PAUSE, disconnected());
        let attempts = async {
            loop {
                let attempt =
                    async { session.restore(self.route.dial_again(waiting.cut_off).await?, waiting).await };
                match attempt.await {
                    Err(error) if error.retry() == Retry::Later => last = error,
                    settled => return settled,
                }
                sleep(pause).await;
                pause = (2 * pause).min(LONGEST_PAUSE);
            }
        };
        timeout_at(deadline, attempts).await.unwrap_or_else(|_| {
            let seconds = self.timeout.as_secs();
            let message =
                format_args!("the connection was lost, and not regained in {seconds} s: {}", last.message);
            Err(Error::new(Code::Disconnected, message, disconnected().next))
        })
    }
}

/// What a host forgets when a connection closes, and a new connection must restore.
#[derive(Clone, Default)]
pub(crate) struct SessionState {
    /// The last `open` of each workspace, by its name.
    holds: BTreeMap<String, Request>,
    /// Those that the present connection does not hold.
    lapsed: BTreeSet<String>,
    role: Option<Role>,
}

/// The agent role.
#[derive(Clone)]
struct Role {
    /// The sequence number of the `narrow`.
    number: u64,
    request: Request,
    /// A `narrow` has succeeded, so a later failure is an error.
    granted: bool,
}

impl Role {
    fn is_in(&self, workspace: &str) -> bool {
        matches!(&self.request.action, Some(Action::Narrow(narrow)) if narrow.name == workspace)
    }
}

impl SessionState {
    pub fn hold(&mut self, workspace: &Workspace, open: Request) {
        self.lapsed.remove(&workspace.name);
        self.holds.insert(workspace.name.clone(), open);
    }

    pub fn lapse(&mut self, workspaces: impl Iterator<Item = String>) {
        self.lapsed = workspaces.collect();
    }

    /// The `open` of a workspace that is no longer held.
    pub fn lapsed(&self, workspace: &str) -> Option<Request> {
        self.lapsed.get(workspace).and_then(|name| self.holds.get(name)).cloned()
    }

    /// Notes a `narrow` before it is sent, and says whether it is the first. A host refuses any other.
    pub fn narrows(&mut self, number: u64, request: &Request) -> bool {
        self.role.get_or_insert_with(|| Role { number, request: request.clone(), granted: false }).number
            == number
    }

    pub fn narrowed_at(&self) -> Option<u64> {
        self.role.as_ref().map(|role| role.number)
    }

    /// Binds the role to what `narrow` gave: one incarnation of a workspace, or nothing.
    pub fn settle_role(&mut self, outcome: Option<&Outcome>) {
        let Some(role) = &mut self.role else { return };
        let (name, incarnation) = match (outcome, &role.request.action) {
            (Some(Outcome::Narrow(given)), Some(Action::Narrow(asked))) => {
                (asked.name.clone(), given.incarnation.clone())
            }
            _ => Default::default(),
        };
        role.granted = !name.is_empty();
        role.request = Request { incarnation, action: Some(Narrow { name }.into()), ..Request::default() };
    }

    async fn restore(&self, channel: Channel, waiting: &Waiting) -> Result<Restored> {
        ask(&channel, Hello {}).await?;
        let mut lapsed = BTreeMap::new();
        // If another policy has taken a workspace meanwhile, this fails, and nothing runs under it.
        for (name, open) in &self.holds {
            if let Err(error) = Answer::of::<Open>(exchange(&channel, open.clone()).await?) {
                // Fatal if every waiting request needs it, or after `narrow`, since an agent cannot `open` later.
                if waiting.only_in.as_ref() == Some(name)
                    || self.role.as_ref().is_some_and(|it| it.is_in(name))
                {
                    return Err(error);
                }
                lapsed.insert(name.clone(), error);
            }
        }
        let Some(role) = &self.role else { return Ok(Restored { channel, narrowed: None, lapsed }) };
        // `needs` is dropped: a refusal for a missing feature would leave this an operator's connection.
        let reply = exchange(&channel, Request { needs: Vec::new(), ..role.request.clone() }).await?;
        match reply.error() {
            Some(error) if role.granted => Err(error.clone()),
            _ => Ok(Restored { channel, narrowed: Some(reply), lapsed }),
        }
    }
}

/// Performs one action on a channel that nothing else is using yet.
pub(crate) async fn ask<C: Call>(channel: &Channel, action: C) -> Result<C::Result> {
    let reply = exchange(channel, Request { action: Some(action.into()), ..Request::default() }).await?;
    Ok(Answer::of::<C>(reply)?.result)
}

async fn exchange(channel: &Channel, request: Request) -> Result<Reply> {
    // If the send fails, the peer may still have queued an error that says why it closed.
    if channel.send(&Request { id: fresh_id(), ..request }).await.is_err() {
        channel.close();
    }
    let packet = tokio::select! {
        packet = channel.recv() => packet.ok().flatten().ok_or_else(disconnected)?,
        stopped = until_stopped(channel, || true) => return Err(stopped),
    };
    Reply::decode(packet.bytes).map_err(|_| disconnected())
}

//! Coming back after a lost connection, with the same holds and never in a wider role.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use execd_proto::{Action, Call, Channel, Code, Error, Hello, Message, Narrow, Open, Outcome};
use execd_proto::{Reply, Request, Result, Retry, Workspace, fresh_id};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, timeout_at};

use crate::Answer;
use crate::link::disconnected;
use crate::stop_watch::until_stopped;

/// How long a client tries to reach a host on this machine again.
pub(crate) const LOCAL_PATIENCE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// A way to the same host.
pub(crate) struct Redial {
    dial: Box<dyn Fn(bool) -> BoxFuture<'static, Result<Channel>> + Send + Sync>,
    pub patience: Duration,
}

/// The requests for which a new connection is sought.
pub(crate) struct Waiting {
    /// One of them had been sent.
    pub cut_off: bool,
    /// Their workspace, if they all have the same.
    pub only_in: Option<String>,
}

/// A new connection.
pub(crate) struct Resumed {
    pub channel: Channel,
    /// The reply to its `narrow`.
    pub narrowed: Option<Reply>,
    /// The workspaces that it could not have as they were, and why.
    pub lapsed: BTreeMap<String, Error>,
}

impl Redial {
    /// `dial` is told whether a request was cut off. It is tried again while its error says `Retry::Later`.
    pub fn new<F>(patience: Duration, dial: impl Fn(bool) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Channel>> + Send + 'static,
    {
        Self { dial: Box::new(move |cut_off| dial(cut_off).boxed()), patience }
    }

    /// A new connection that has this standing.
    pub async fn resume(&self, standing: &Standing, waiting: &Waiting) -> Result<Resumed> {
        let (deadline, mut pause, mut last) = (Instant::now() + self.patience, FIRST_PAUSE, disconnected());
        let attempts = async {
            loop {
                match async { standing.take_up((self.dial)(waiting.cut_off).await?, waiting).await }.await {
                    Err(error) if error.retry() == Retry::Later => last = error,
                    settled => return settled,
                }
                sleep(pause).await;
                pause = (2 * pause).min(LONGEST_PAUSE);
            }
        };
        timeout_at(deadline, attempts).await.unwrap_or_else(|_| {
            let seconds = self.patience.as_secs();
            let message =
                format_args!("the connection was lost, and not regained in {seconds} s: {}", last.message);
            Err(Error::new(Code::Disconnected, message, disconnected().next))
        })
    }
}

/// What a host knows of a client only as long as the connection lasts.
#[derive(Clone, Default)]
pub(crate) struct Standing {
    /// The last `open` of each workspace, by its name.
    holds: BTreeMap<String, Request>,
    /// Those that the present connection does not hold.
    lapsed: BTreeSet<String>,
    role: Option<Role>,
}

/// The agent role.
#[derive(Clone)]
struct Role {
    /// The request's number on the link.
    number: u64,
    request: Request,
    /// It has been seen to give a workspace.
    granted: bool,
}

impl Role {
    fn is_in(&self, workspace: &str) -> bool {
        matches!(&self.request.action, Some(Action::Narrow(narrow)) if narrow.name == workspace)
    }
}

impl Standing {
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
        let (name, incarnation) = match outcome {
            Some(Outcome::Narrow(workspace)) => match &role.request.action {
                Some(Action::Narrow(asked)) => (asked.name.clone(), workspace.incarnation.clone()),
                _ => Default::default(),
            },
            _ => Default::default(),
        };
        role.granted = !name.is_empty();
        role.request = Request { incarnation, action: Some(Narrow { name }.into()), ..Request::default() };
    }

    async fn take_up(&self, channel: Channel, waiting: &Waiting) -> Result<Resumed> {
        ask(&channel, Hello {}).await?;
        let mut lapsed = BTreeMap::new();
        // If another policy has taken a workspace meanwhile, this fails, and nothing runs under it.
        for (name, open) in &self.holds {
            if let Err(error) = Answer::of::<Open>(exchange(&channel, open.clone()).await?) {
                // The connection would be of no use, and an agent's could not open it later.
                if waiting.only_in.as_ref() == Some(name)
                    || self.role.as_ref().is_some_and(|it| it.is_in(name))
                {
                    return Err(error);
                }
                lapsed.insert(name.clone(), error);
            }
        }
        let Some(role) = &self.role else { return Ok(Resumed { channel, narrowed: None, lapsed }) };
        // A peer that refuses the request for what it needs has not changed the role.
        let reply = exchange(&channel, Request { needs: Vec::new(), ..role.request.clone() }).await?;
        match reply.error() {
            Some(error) if role.granted => Err(error.clone()),
            _ => Ok(Resumed { channel, narrowed: Some(reply), lapsed }),
        }
    }
}

/// Performs one action on a channel that nothing else is using yet.
pub async fn ask<C: Call>(channel: &Channel, action: C) -> Result<C::Result> {
    let reply = exchange(channel, Request { action: Some(action.into()), ..Request::default() }).await?;
    Ok(Answer::of::<C>(reply)?.result)
}

async fn exchange(channel: &Channel, request: Request) -> Result<Reply> {
    // A peer that has closed may have said why.
    if channel.send(&Request { id: fresh_id(), ..request }).await.is_err() {
        channel.close();
    }
    let packet = tokio::select! {
        packet = channel.recv() => packet.ok().flatten().ok_or_else(disconnected)?,
        stopped = until_stopped(channel, || true) => return Err(stopped),
    };
    Reply::decode(packet.bytes).map_err(|_| disconnected())
}

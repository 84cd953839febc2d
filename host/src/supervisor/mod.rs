//! One task for each workspace. It alone touches that workspace's cell, record and ids, one message at a time,
//! so a slow or hostile workspace holds up only itself.

mod actions;
mod base;
mod branch;
mod cycle;
mod directory;
mod grants;
mod manage;
mod network;
mod on_demand;
mod open;
mod rebuild;
mod recovery;
mod relay;
mod vigil;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use base::{KEPT_COMMITS, MAX_BRANCHES};
pub(crate) use branch::describe_branch;
use execd_proto::{Branch, Code, Error, Phase, Result, Workspace};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
pub(crate) use open::{Opening, Postponed};
pub(crate) use relay::Job;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use self::relay::{Answered, Relay};
use crate::access::Who;
use crate::account::Account;
use crate::host::{Entered, Shared};
use crate::lock;
use crate::outbox::Outbox;
use crate::store::{self, BranchRecord, Entry, Intent, Record};

/// The way to a workspace's supervisor.
#[derive(Clone)]
pub(crate) struct Handle {
    key: i64,
    /// Unbounded, since all that is sent was charged to its user.
    inbox: mpsc::UnboundedSender<Message>,
    status: Arc<Mutex<Status>>,
}

/// What others can see of a supervisor without waiting for it.
struct Status {
    workspace: Workspace,
    /// Empty unless it is a branch's.
    branch: Branch,
}

impl Status {
    fn of(record: &Record, workspace: Workspace) -> Self {
        let describe = |branch: &BranchRecord| {
            let not_held = branch.not_held.iter().map(ToString::to_string).collect();
            Branch { not_held, pid: workspace.pid, ..describe_branch(branch) }
        };
        let branch = record.branch.as_ref().map(describe);
        Self { workspace, branch: branch.unwrap_or_default() }
    }
}

type Order = Box<dyn for<'a> FnOnce(&'a mut Supervisor) -> BoxFuture<'a, ()> + Send + Sync>;

enum Message {
    Act(Box<Job>),
    ClientLeft,
    Order(Order),
}

pub(crate) struct Supervisor {
    host: Arc<Shared>,
    account: Arc<Account>,
    record: Record,
    status: Arc<Mutex<Status>>,
    inbox: mpsc::UnboundedReceiver<Message>,
    /// Messages that go before the inbox.
    deferred: VecDeque<Message>,
    /// The live cell.
    relay: Option<Relay>,
    /// Actions whose intent is recorded, whose result is not, and that are not in flight.
    unsettled: HashMap<String, Intent>,
    /// When to restart a named workspace, or to see whether an on-demand one is still in use.
    alarm: Option<Instant>,
    backoff: Duration,
    restarts: u32,
    last_failure: String,
    /// Connections that opened the workspace.
    holders: Vec<Arc<Outbox>>,
    last_used: Instant,
    /// The cell is a branch's, and up only to be reviewed: the workspace is stopped.
    only_for_review: bool,
    /// A rebuild was cut off and is not yet settled.
    mid_rebuild: bool,
    /// The answer to everything from now on: the workspace is destroyed, or the host has stopped.
    ended: Option<Error>,
    /// Keeps an on-demand host from exiting.
    working: Option<Entered>,
}

impl Handle {
    pub fn spawn(host: Arc<Shared>, record: Record) -> Self {
        let (sender, inbox) = mpsc::unbounded_channel();
        let status = Arc::new(Mutex::new(Status::of(&record, describe(&record))));
        let handle = Self { key: record.key, inbox: sender, status: status.clone() };
        let supervisor = Supervisor {
            account: host.accounts.of(record.owner.uid),
            working: Some(host.work.enter()),
            host,
            record,
            status,
            inbox,
            deferred: VecDeque::new(),
            relay: None,
            unsettled: HashMap::new(),
            alarm: None,
            backoff: Duration::ZERO,
            restarts: 0,
            last_failure: String::new(),
            holders: Vec::new(),
            last_used: Instant::now(),
            only_for_review: false,
            mid_rebuild: false,
            ended: None,
        };
        tokio::spawn(Box::pin(supervisor.run()));
        handle
    }

    pub fn key(&self) -> i64 {
        self.key
    }

    pub fn describe(&self) -> Workspace {
        lock(&self.status).workspace.clone()
    }

    pub fn is_named(&self, name: &str) -> bool {
        lock(&self.status).workspace.name == name
    }

    pub fn check_incarnation(&self, pinned: &str) -> Result<()> {
        if pinned.is_empty() || lock(&self.status).workspace.incarnation == pinned {
            return Ok(());
        }
        let message =
            "the workspace was made again, or the machine lost power, so its record of ids may have gaps";
        let next = "Look at what the workspace holds, then go on with its new incarnation and new ids.";
        Err(Error::new(Code::StaleWorkspace, message, next))
    }

    pub fn submit(&self, job: Job) {
        if let Err(mpsc::error::SendError(Message::Act(job))) = self.inbox.send(Message::Act(job.into())) {
            job.refuse(store::stopping());
        }
    }

    /// Says that a connection has closed, which may cancel its commands.
    pub fn client_left(&self) {
        let _ = self.inbox.send(Message::ClientLeft);
    }

    /// Has the supervisor do something, after all that was sent to it before.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl for<'a> FnOnce(&'a mut Supervisor) -> BoxFuture<'a, Result<T>> + Send + Sync + 'static,
    ) -> Result<T> {
        let (done, result) = oneshot::channel();
        let order: Order = Box::new(|supervisor| {
            Box::pin(async {
                let result = match supervisor.ended.clone() {
                    Some(ended) => Err(ended),
                    None => work(supervisor).await,
                };
                supervisor.publish();
                let _ = done.send(result);
            })
        });
        let _ = self.inbox.send(Message::Order(order));
        result.await.map_err(Error::internal)?
    }

    pub async fn record(&self) -> Result<Record> {
        self.run(|supervisor| std::future::ready(Ok(supervisor.record.clone())).boxed()).await
    }

    /// Whether a detached command has ended, and nobody has been told.
    pub async fn has_unread(&self) -> bool {
        self.run(|it| async { Ok(it.unread_command().await.is_some()) }.boxed()).await.unwrap_or(false)
    }

    pub fn in_use(&self) -> BoxFuture<'_, bool> {
        self.run(|supervisor| supervisor.in_use().map(Ok).boxed()).map(|used| used.unwrap_or(false)).boxed()
    }

    /// Ends the cell because the host is stopping. What should run will run again with the next host.
    pub async fn retire(&self, grace: Duration) {
        let _ = self.run(move |supervisor| supervisor.retire(grace).map(Ok).boxed()).await;
    }
}

/// A workspace as its record alone tells it.
pub(crate) fn describe(record: &Record) -> Workspace {
    let mut policy = record.setup.granted.policy_with(&record.setup.view);
    Workspace {
        // The values may be secrets.
        env_names: std::mem::take(&mut policy.env).into_keys().collect(),
        name: record.name.clone(),
        incarnation: record.incarnation.clone(),
        directory: record.setup.view.root.to_string(),
        owner: record.owner.uid,
        phase: if record.running { Phase::Restarting } else { Phase::Stopped }.into(),
        on_demand: !record.named,
        backend: record.setup.backend.to_string(),
        policy: Some(policy),
        policy_revision: record.setup.revision,
        limited_by: crate::policy::limits::means(&record.setup.view.limits).unwrap_or_default(),
        ..Workspace::default()
    }
}

#[allow(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
enum Event {
    Message(Option<Message>),
    Frame(Option<Answered>),
    Alarm,
}

impl Supervisor {
    async fn run(mut self) {
        Box::pin(self.resume()).await;
        loop {
            if self.relay.as_ref().is_some_and(Relay::is_broken) {
                Box::pin(self.bury()).await;
            }
            let event = match self.deferred.pop_front() {
                Some(message) => Event::Message(Some(message)),
                None => self.next_event(self.alarm).await,
            };
            match event {
                Event::Message(Some(Message::Act(job))) => self.act(*job).await,
                Event::Message(Some(Message::ClientLeft)) => self.cancel_abandoned().await,
                Event::Message(Some(Message::Order(order))) => order(&mut self).await,
                Event::Message(None) => return,
                Event::Frame(Some(answered)) => self.finish(answered).await,
                Event::Frame(None) => {}
                Event::Alarm => Box::pin(self.on_alarm()).await,
            }
        }
    }

    async fn next_event(&mut self, alarm: Option<Instant>) -> Event {
        tokio::select! {
            Some(frame) = async { Some(self.relay.as_mut()?.next().await) } => Event::Frame(frame),
            message = self.inbox.recv() => Event::Message(message),
            Some(()) = OptionFuture::from(alarm.map(sleep_until)) => Event::Alarm,
        }
    }

    fn describe(&self) -> Workspace {
        let mut workspace = describe(&self.record);
        match &self.relay {
            Some(relay) => (workspace.phase, workspace.pid) = (Phase::Running.into(), relay.pid),
            None if self.mid_rebuild => workspace.set_phase(Phase::NeedsRepair),
            None => {}
        }
        Workspace { restarts: self.restarts, last_failure: self.last_failure.clone(), ..workspace }
    }

    /// Lets others see the workspace as it is now.
    fn publish(&mut self) {
        *lock(&self.status) = Status::of(&self.record, self.describe());
        let working = self.relay.is_some() || (self.alarm.is_some() && self.ended.is_none());
        self.working = working.then(|| self.working.take().unwrap_or_else(|| self.host.work.enter()));
    }

    /// Audits something that has no id. It has happened whether or not it can be recorded.
    async fn note(&self, who: Who, action: &str, ending: &str) {
        let entry = Entry::new(who, "", action, "").on(&self.record);
        let _ = self.host.store.write(|change| change.audit(&entry, ending)).await;
    }
}

//! What runs the cell of one workspace or branch, and takes each action to it once.
//!
//! A [`Runner`] belongs to a [`Supervisor`], and both live in one task, which others reach by a [`Handle`]. The task
//! takes a [`Job`], reserves its id, has the supervisor wake the cell, records an intent, and sends the job through the
//! [`Relay`]. The reply is recorded before the client gets it. The cell's [`State`] says whether it runs, and when it
//! is restarted. Where there is a history, `steps` tells its keeper of each action, and `history` passes on the actions
//! about it. In place that keeper is a `recorder`. An agent that runs whole in the cell has a `lease` on it, and `marks`
//! its own steps.

mod actions;
mod cycle;
mod directory;
mod grants;
mod handle;
mod hang;
mod history;
mod holder;
mod idle;
mod job;
mod lease;
mod lifecycle;
mod marks;
mod recorder;
mod relay;
mod steps;
mod supervise;
mod temporary;
mod tmp;
pub(crate) mod walls;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use execd_proto::{BeginStep, EndStep, HistoryUsage, Phase, Workspace};
use futures_util::future::OptionFuture;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::task_tracker::TaskTrackerToken;

use self::handle::Status;
use self::lifecycle::{Lifecycle, State};
use self::recorder::Recording;
use self::relay::{Answered, Relay};
use crate::account::Account;
use crate::cell::{Cell, limits};
use crate::context::Context;
use crate::lock;
use crate::outbox::Outbox;
use crate::store::{Entry, Intent, Record, Who};

pub(crate) use directory::ON_REPLACED;
pub(crate) use handle::{Answer, Handle, RunnerHandle, RunnerMessage};
pub(crate) use holder::Holder;
pub(crate) use job::Job;
pub(crate) use lease::Lease;
pub(crate) use supervise::{Supervisor, answer, spawn};

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("history_wait_ms", history::KEEPER_TIME.as_millis() as u64),
    ("step_turn_ms", steps::TURN_TIME.as_millis() as u64),
    ("hang_ms", crate::hang_watch::HANG_TIME.as_millis() as u64),
    ("wall_wait_ms", walls::LOOK_TIME.as_millis() as u64),
    ("step_subject_bytes", steps::MAX_SUBJECT as u64),
    ("open_steps", marks::MAX_OPEN as u64),
    ("saved_tmp_seconds", tmp::KEPT_TIME.as_secs()),
];

pub(crate) struct Runner {
    pub host: Arc<Context>,
    /// What the next cell is built from. The supervisor changes it.
    pub record: Record,
    account: Arc<Account>,
    lifecycle: Lifecycle<Box<Relay>>,
    /// Present while a recorder runs.
    recording: Option<Recording>,
    /// What the history held when it was last listed.
    history_usage: HistoryUsage,
    /// In a held run's branch: the step that its command is for the workspace, if it is committed.
    held_step: Option<Box<(BeginStep, EndStep)>>,
    status: Arc<Mutex<Status>>,
    inbox: mpsc::UnboundedReceiver<RunnerMessage>,
    /// Messages that go before the inbox.
    deferred: VecDeque<RunnerMessage>,
    /// Actions whose intent is recorded, whose result is not, and that are not in flight.
    unsettled: HashMap<String, Intent>,
    /// Connections that keep the cell from being idle.
    pub holders: Vec<Arc<Outbox>>,
    lease: Option<Box<Lease>>,
    /// The ids of the temporary grants that the cell was last given.
    temporary: Vec<String>,
    /// The steps that the lease's holder has begun, oldest first.
    marks: VecDeque<marks::Mark>,
    pub last_used: Instant,
    /// It runs a branch that is still being made. Its cell is never idle, and holds nothing worth keeping.
    pub is_provisional: bool,
    /// Keeps an on-demand host from exiting.
    working: Option<TaskTrackerToken>,
}

/// Describes a workspace from its stored record, without its live state.
pub(crate) fn describe(record: &Record) -> Workspace {
    let mut policy = record.setup.granted.to_proto_with(&record.setup.policy);
    Workspace {
        // The values may be secrets.
        env_names: std::mem::take(&mut policy.env).into_keys().collect(),
        missing_secrets: record.setup.missing_secrets().into_iter().map(String::from).collect(),
        name: record.name.clone(),
        incarnation: record.incarnation.clone(),
        directory: record.setup.policy.root.to_string(),
        owner: record.owner.uid,
        phase: if record.running { Phase::Restarting } else { Phase::Stopped }.into(),
        on_demand: !record.named,
        backend: record.setup.backend.to_string(),
        policy: Some(policy),
        policy_revision: record.setup.revision,
        image_id: record.setup.policy.image.as_ref().map(|it| it.id.clone()).unwrap_or_default(),
        own_directory: record.setup.policy.has_own_directory(),
        history: record.setup.history.then(HistoryUsage::default),
        limited_by: limits::means(&record.setup.policy.limits).unwrap_or_default(),
        ..Workspace::default()
    }
}

#[allow(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
enum Event {
    Message(Option<RunnerMessage>),
    Frame(Option<Answered>),
    Timer,
}

impl Runner {
    fn new(host: Arc<Context>, record: Record) -> (Self, RunnerHandle) {
        let (sender, inbox) = mpsc::unbounded_channel();
        let status = Arc::new(Mutex::new(Status { workspace: describe(&record), ended: None }));
        let handle = RunnerHandle { key: record.key, inbox: sender, status: status.clone() };
        let runner = Self {
            account: host.accounts.of(record.owner.uid),
            working: Some(host.work.enter()),
            host,
            record,
            lifecycle: Lifecycle::new(),
            recording: None,
            history_usage: HistoryUsage::default(),
            held_step: None,
            status,
            inbox,
            deferred: VecDeque::new(),
            unsettled: HashMap::new(),
            holders: Vec::new(),
            lease: None,
            temporary: Vec::new(),
            marks: VecDeque::new(),
            last_used: Instant::now(),
            is_provisional: false,
        };
        (runner, handle)
    }

    async fn next_event(&mut self, deadline: Option<Instant>) -> Event {
        tokio::select! {
            Some(frame) = async { Some(self.lifecycle.cell_mut()?.next().await) } => Event::Frame(frame),
            message = self.inbox.recv() => Event::Message(message),
            Some(()) = OptionFuture::from(deadline.map(sleep_until)) => Event::Timer,
        }
    }

    fn relay(&self) -> Option<&Relay> {
        self.lifecycle.cell().map(Box::as_ref)
    }

    pub fn cell(&self) -> Option<&Cell> {
        self.relay().map(|relay| &relay.cell)
    }

    pub fn is_up(&self) -> bool {
        self.relay().is_some()
    }

    fn takes_actions(&self) -> bool {
        matches!(self.lifecycle.state, State::Running { review_only: false, .. })
    }

    pub fn needs_repair(&self) -> bool {
        matches!(self.lifecycle.state, State::NeedsRepair)
    }

    /// Does nothing while a cell is up, or once the runner has ended.
    pub fn set_needs_repair(&mut self, needs: bool) {
        match self.lifecycle.state {
            State::Stopped | State::Restarting(_) if needs => self.lifecycle.state = State::NeedsRepair,
            State::NeedsRepair if !needs => self.lifecycle.state = State::Stopped,
            _ => {}
        }
    }

    pub fn describe(&self) -> Workspace {
        let mut workspace = describe(&self.record);
        match &self.lifecycle.state {
            State::Running { cell, .. } => {
                (workspace.phase, workspace.pid) = (Phase::Running.into(), cell.pid)
            }
            State::NeedsRepair => workspace.set_phase(Phase::NeedsRepair),
            _ => {}
        }
        workspace.history = workspace.history.and(Some(self.history_usage));
        let Lifecycle { restarts, last_failure, .. } = &self.lifecycle;
        Workspace { restarts: *restarts, last_failure: last_failure.clone(), ..workspace }
    }

    /// Updates the status that handles read.
    pub fn publish(&mut self) {
        *lock(&self.status) = Status { workspace: self.describe(), ended: self.lifecycle.ended().cloned() };
        let working = matches!(self.lifecycle.state, State::Running { .. } | State::Restarting(_));
        // The values of granted secrets would go with the host.
        let holds_secrets = self.record.branch.is_none() && !self.record.setup.values.of_grants.is_empty();
        let working = working || (holds_secrets && self.lifecycle.ended().is_none());
        self.working = working.then(|| self.working.take().unwrap_or_else(|| self.host.work.enter()));
    }

    /// Audits an event that has no id. A failure to write is ignored, since the event has already happened.
    pub async fn audit(&self, who: Who, action: &str, ending: &str) {
        let entry = Entry::new(who, "", action, "").on(&self.record);
        let _ = self.host.store.write(|change| change.audit(&entry, ending)).await;
    }
}

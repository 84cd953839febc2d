//! How other tasks send messages to a runner and its supervisor.

use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use execd_proto::{Action, BeginStep, Code, EndStep, Error, MarkStep, Request, Result, Workspace};
use tokio::net::TcpSocket;
use tokio::sync::{mpsc, oneshot};

use super::{Holder, Job, Lease};
use crate::lock;
use crate::network::Egress;
use crate::outbox::Outbox;
use crate::peer::Peer;
use crate::store::{self, Operation, Record, Setup, Who};

/// Where a message's result goes. A runner that has ended drops it, and the asker gets the reason.
pub(crate) type Answer<T> = oneshot::Sender<Result<T>>;

/// What every runner takes, a workspace's or a branch's.
pub(crate) enum RunnerMessage {
    Act(Box<Job>),
    /// A connection has closed, which may cancel its commands and end its lease.
    ClientLeft,
    /// Take one message from the supervisor's own queue. This marker keeps the two queues in one order.
    Supervisor,
    Record(Answer<Record>),
    InUse(Answer<bool>),
    Holder(Answer<Option<Holder>>),
    /// How to read a detached command whose ending no client has seen.
    UnreadCommand(Answer<Option<String>>),
    /// Has the cell run for as long as this connection lasts, for a forwarded port.
    Forward(Arc<Outbox>, Answer<()>),
    /// Gives a socket on the live cell's network. It starts no cell, since any user can connect to a forwarded port.
    Socket {
        ipv6: bool,
        to: Answer<Option<(TcpSocket, Arc<Egress>)>>,
    },
    /// What a held run's branch knows of its command, as a step.
    HeldStep(Answer<Option<Box<(BeginStep, EndStep)>>>),
    /// Begins a step for work that is done elsewhere, and gives the keeper to end it with, if there is one.
    BeginStep(Box<BeginStep>, Answer<Option<Peer>>),
    /// Puts a lease in force.
    Lease(Box<Lease>, Answer<()>),
    /// Ends this connection's lease, if it has one, and no longer keeps the cell for it.
    Release(Arc<Outbox>, Answer<()>),
    /// The setup with all that the lease adds, if there is one.
    LeasedSetup(Answer<Option<Box<Setup>>>),
    MarkStep(Arc<Outbox>, Box<MarkStep>, Answer<()>),
    /// Ends the cell. The next action starts another.
    EndCell(execd_proto::StoppedBy, Answer<()>),
    /// The host is stopping, and commands get this long to finish. The next host restarts the cell.
    Retire(Duration, Answer<()>),
}

/// What others can see of a runner without waiting for it.
pub(super) struct Status {
    pub workspace: Workspace,
    pub ended: Option<Error>,
}

#[derive(Clone)]
pub(crate) struct RunnerHandle {
    pub(super) key: i64,
    /// Unbounded, since each request is already charged to its user's account.
    pub(super) inbox: mpsc::UnboundedSender<RunnerMessage>,
    pub(super) status: Arc<Mutex<Status>>,
}

/// The same, with a sender to a supervisor that takes messages of type `M`.
pub(crate) struct Handle<M> {
    pub(super) runner: RunnerHandle,
    pub(super) messages: mpsc::UnboundedSender<M>,
}

impl RunnerHandle {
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
        if let Err(mpsc::error::SendError(RunnerMessage::Act(job))) =
            self.inbox.send(RunnerMessage::Act(job.into()))
        {
            job.refuse(store::stopping());
        }
    }

    pub fn client_left(&self) {
        let _ = self.inbox.send(RunnerMessage::ClientLeft);
    }

    /// An action whose id belongs to this workspace or branch.
    pub fn operation(&self, who: Who, request: &Request, action: &Action) -> Operation {
        Operation::within(self.key, &lock(&self.status).workspace, who, request, action)
    }

    /// Sends a message, and waits for its result. It is taken after all that were sent before.
    pub async fn ask_runner<T>(&self, message: impl FnOnce(Answer<T>) -> RunnerMessage) -> Result<T> {
        let (to, result) = oneshot::channel();
        let _ = self.inbox.send(message(to));
        result.await.unwrap_or_else(|_| Err(self.why_ended()))
    }

    pub async fn record(&self) -> Result<Record> {
        self.ask_runner(RunnerMessage::Record).await
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.status).ended.is_some()
    }

    fn why_ended(&self) -> Error {
        lock(&self.status).ended.clone().unwrap_or_else(|| Error::internal("the supervisor is gone"))
    }
}

impl<M> Handle<M> {
    /// As [`RunnerHandle::ask_runner`], for a message to the supervisor.
    pub async fn ask<T>(&self, message: impl FnOnce(Answer<T>) -> M) -> Result<T> {
        self.ask_runner(|to| {
            let _ = self.messages.send(message(to));
            RunnerMessage::Supervisor
        })
        .await
    }
}

impl<M> Clone for Handle<M> {
    fn clone(&self) -> Self {
        Self { runner: self.runner.clone(), messages: self.messages.clone() }
    }
}

impl<M> Deref for Handle<M> {
    type Target = RunnerHandle;

    fn deref(&self) -> &RunnerHandle {
        &self.runner
    }
}

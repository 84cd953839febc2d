//! A request for a workspace's execd, and who waits for its reply.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use execd_proto::{Action, Error, Exec, Git, Kind, Outcome, Reply, Request, fresh_id};
use tokio::sync::oneshot;

use super::steps::OpenStep;
use super::walls::{self, Advisor};
use crate::outbox::{Outbox, Responder};
use crate::store::{Loan, Who};

const MAX_GRACE: Duration = Duration::from_secs(60);

pub(crate) struct Job {
    pub id: String,
    pub action: Action,
    pub who: Who,
    /// The connection that sent it, also for a held run. The host's own have none.
    pub(super) sender: Weak<Outbox>,
    pub umask: Option<u32>,
    /// Its paths may lead anywhere that a command can.
    pub cell: bool,
    /// Its client generated the id, and its caller did not choose it.
    pub ephemeral: bool,
    /// Kill its command if its client goes.
    pub cancel_on_disconnect: bool,
    /// How long its client may stay away before it counts as gone.
    pub grace: Duration,
    /// It was cut off once, and has been sent again.
    pub resent: bool,
    /// Its client got an error while execd was stopped, and gets no second reply.
    pub answered_early: bool,
    /// Space from the disk reserve, so that it can run on a full disk.
    pub room: Option<Loan>,
    /// Why its branch lacks some of the workspace's changes. Its reply says so.
    pub behind: String,
    /// Present from `begin_step` until `end_step`.
    pub(super) step: Option<Box<OpenStep>>,
    pub since: Instant,
    /// Present if it is a client's.
    pub(super) advisor: Option<Advisor>,
    pub to: Recipient,
}

pub(crate) enum Recipient {
    Client(Responder),
    /// A held run. Empty once it has been answered early.
    Run(Option<oneshot::Sender<Reply>>),
    Host(oneshot::Sender<Reply>),
}

impl Job {
    pub fn new(request: &Request, action: Action, who: Who, responder: Responder, advisor: Advisor) -> Self {
        let (cancel_on_disconnect, grace) = (request.cancel_on_disconnect, Self::grace(request));
        let sender = Arc::downgrade(&responder.outbox);
        let job = Self::of(request, action, who, Recipient::Client(responder));
        Self { sender, cancel_on_disconnect, grace, advisor: Some(advisor), ..job }
    }

    /// A held run's command. The run itself cancels it when its callers have gone.
    pub fn for_run(
        request: &Request,
        action: Action,
        who: Who,
        by: &Arc<Outbox>,
    ) -> (Self, oneshot::Receiver<Reply>) {
        let (to, reply) = oneshot::channel();
        (
            Self { sender: Arc::downgrade(by), ..Self::of(request, action, who, Recipient::Run(Some(to))) },
            reply,
        )
    }

    fn of(request: &Request, action: Action, who: Who, to: Recipient) -> Self {
        Self {
            id: request.id.clone(),
            action,
            who,
            sender: Weak::new(),
            umask: request.umask,
            cell: request.cell,
            ephemeral: request.ephemeral,
            cancel_on_disconnect: false,
            grace: Duration::ZERO,
            resent: false,
            answered_early: false,
            room: None,
            step: None,
            advisor: None,
            since: Instant::now(),
            behind: String::new(),
            to,
        }
    }

    pub fn grace(request: &Request) -> Duration {
        Duration::from_millis(request.cancel_after_ms.into()).min(MAX_GRACE)
    }

    /// A request of the host's own. It is meant for this cell, so it is never sent again.
    pub fn own(action: impl Into<Action>) -> (Self, oneshot::Receiver<Reply>) {
        let (sender, reply) = oneshot::channel();
        let request = Request { id: fresh_id(), ephemeral: true, ..Request::default() };
        let job = Self::of(&request, action.into(), Who::host(), Recipient::Host(sender));
        (Self { resent: true, ..job }, reply)
    }

    /// Whether its id is reserved. A query under a generated id can simply run again.
    pub(super) fn is_remembered(&self) -> bool {
        is_recorded(&self.action) || (self.action.kind() == Kind::Query && !self.ephemeral)
    }

    /// Whether it can change what a command can, outside the workspace too.
    pub(super) fn writes_as_a_command(&self) -> bool {
        is_command(&self.action) || (self.cell && self.action.kind() == Kind::Change)
    }

    /// Whether it may be writing files while its caller waits for it.
    pub(super) fn writes_in_foreground(&self) -> bool {
        match &self.action {
            Action::Exec(Exec { caller, .. }) | Action::Git(Git { caller, .. }) => {
                let patience = caller.as_ref().and_then(|caller| caller.background_after_ms);
                patience.is_none_or(|ms| self.since.elapsed() < Duration::from_millis(ms))
            }
            action => action.kind() == Kind::Change,
        }
    }

    pub(super) fn is_awaited(&self) -> bool {
        match &self.to {
            Recipient::Client(responder) => !self.answered_early && responder.outbox.closed().is_none(),
            Recipient::Run(sender) => sender.is_some(),
            Recipient::Host(_) => false,
        }
    }

    /// Whether its client is there, or may yet come back.
    pub(super) fn is_expected(&self) -> bool {
        let Recipient::Client(responder) = &self.to else { return self.is_awaited() };
        responder.outbox.closed().is_none_or(|at| at.elapsed() < self.grace)
    }

    pub fn comes_by(&self, connection: &Weak<Outbox>) -> bool {
        matches!(&self.to, Recipient::Client(responder) if Arc::as_ptr(&responder.outbox) == connection.as_ptr())
    }

    pub(super) fn shares_connection(&self, other: &Self) -> bool {
        matches!((&self.to, &other.to), (Recipient::Client(a), Recipient::Client(b)) if Arc::ptr_eq(&a.outbox, &b.outbox))
    }

    pub(super) fn answer(self, reply: Reply) {
        let reply = Reply { id: self.id, ..reply };
        match self.to {
            Recipient::Client(_) if self.answered_early => {}
            Recipient::Client(responder) => walls::send(responder, reply, self.advisor),
            Recipient::Run(None) => {}
            Recipient::Run(Some(sender)) | Recipient::Host(sender) => drop(sender.send(reply)),
        }
    }

    pub(super) fn refuse(self, error: Error) {
        let reply = Reply::new(String::new(), self.action.name(), Outcome::Error(error));
        self.answer(reply);
    }

    /// Answers its client now, and stays in flight.
    pub(super) fn fail_early(&mut self, error: Error) {
        let reply = Reply::new(self.id.clone(), self.action.name(), Outcome::Error(error));
        match &mut self.to {
            Recipient::Client(responder) if !self.answered_early => responder.outbox.send(&reply),
            Recipient::Run(sender) => _ = sender.take().is_some_and(|sender| sender.send(reply).is_ok()),
            _ => {}
        }
        self.answered_early = true;
    }
}

pub(super) fn is_recorded(action: &Action) -> bool {
    matches!(action.kind(), Kind::Change | Kind::Effect)
}

/// These count as running a command, since git runs the filters that the repository configures.
pub(super) fn runs_git(action: &Action) -> bool {
    matches!(action, Action::RepoStatus(_) | Action::RepoDiff(_) | Action::RepoLog(_))
}

/// Whether an action of this name goes to whoever keeps the history, and not to execd.
pub(super) fn is_of_history(action: &str) -> bool {
    Action::OF_HISTORY.contains(&action)
}

pub(super) fn is_command(action: &Action) -> bool {
    matches!(action, Action::Exec(_) | Action::Git(_))
}

//! The host's end of a cell's channel. execd may have been taken over, so every frame from it is checked.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use execd_proto::{
    Action, Code, CommandStatus, Effect, Error, Hello, Kind, Message, Outcome, Packet, Reply, Request, Retry,
    fresh_id,
};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::actions::is_recorded;
use super::directory::Bearings;
use super::vigil::Vigil;
use crate::access::Who;
use crate::cell::Cell;
use crate::ledger::Reservation;
use crate::network::Network;
use crate::outbox::{Outbox, Responder};
use crate::store::{Intent, Loan};

/// How long execd may take over a question of the host's own. At the start that includes recovery.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(60);

const MAX_UNCOLLECTED: usize = 256;
const MAX_GRACE: Duration = Duration::from_secs(60);

/// A request for a workspace's execd.
pub(crate) struct Job {
    pub id: String,
    pub action: Action,
    pub who: Who,
    pub umask: Option<u32>,
    /// Its client made the id up.
    pub ephemeral: bool,
    /// Kill its command if its client goes.
    pub cancel_on_disconnect: bool,
    /// How long its client may stay away before it counts as gone.
    pub grace: Duration,
    /// It was cut off once, and has been sent again.
    pub resent: bool,
    /// Its client was told not to wait, and gets no second reply.
    pub dismissed: bool,
    /// What a full disk has been lent for it.
    pub room: Option<Loan>,
    pub to: Recipient,
}

pub(crate) enum Recipient {
    Client(Responder),
    /// Empty once it has been told not to wait.
    Run(Option<oneshot::Sender<Reply>>),
    Host(oneshot::Sender<Reply>),
}

impl Job {
    pub fn new(request: &Request, action: Action, who: Who, responder: Responder) -> Self {
        let (cancel_on_disconnect, grace) = (request.cancel_on_disconnect, Self::grace(request));
        Self { cancel_on_disconnect, grace, ..Self::of(request, action, who, Recipient::Client(responder)) }
    }

    /// A held run's command. The run looks after its callers.
    pub fn for_run(request: &Request, action: Action, who: Who) -> (Self, oneshot::Receiver<Reply>) {
        let (sender, reply) = oneshot::channel();
        (Self::of(request, action, who, Recipient::Run(Some(sender))), reply)
    }

    fn of(request: &Request, action: Action, who: Who, to: Recipient) -> Self {
        Self {
            id: request.id.clone(),
            action,
            who,
            umask: request.umask,
            ephemeral: request.ephemeral,
            cancel_on_disconnect: false,
            grace: Duration::ZERO,
            resent: false,
            dismissed: false,
            room: None,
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
        (
            Self { resent: true, ..Self::of(&request, action.into(), Who::host(), Recipient::Host(sender)) },
            reply,
        )
    }

    /// Whether its id matters. A query under a made-up one is as well run again.
    pub(super) fn is_remembered(&self) -> bool {
        is_recorded(&self.action) || (self.action.kind() == Kind::Query && !self.ephemeral)
    }

    pub(super) fn is_awaited(&self) -> bool {
        match &self.to {
            Recipient::Client(responder) => !self.dismissed && responder.outbox.closed().is_none(),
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
            Recipient::Client(_) if self.dismissed => {}
            Recipient::Client(responder) => responder.outbox.send(&reply),
            Recipient::Run(None) => {}
            Recipient::Run(Some(sender)) | Recipient::Host(sender) => drop(sender.send(reply)),
        }
    }

    pub(super) fn refuse(self, error: Error) {
        let reply = Reply::new(String::new(), self.action.name(), Outcome::Error(error));
        self.answer(reply);
    }

    /// Answers its client now, and stays in flight.
    fn dismiss(&mut self, error: Error) {
        let reply = Reply::new(self.id.clone(), self.action.name(), Outcome::Error(error));
        match &mut self.to {
            Recipient::Client(responder) if !self.dismissed => responder.outbox.send(&reply),
            Recipient::Run(sender) => _ = sender.take().is_some_and(|sender| sender.send(reply).is_ok()),
            _ => {}
        }
        self.dismissed = true;
    }
}

/// A request in flight.
pub(super) struct Pending {
    pub first: Job,
    /// Later requests with the same id.
    pub joined: Vec<Job>,
    /// Absent if the id is not remembered.
    pub reservation: Option<Reservation>,
    /// Absent if nothing was recorded.
    pub intent: Option<Intent>,
    /// It has left the host, and so may have run.
    pub sent: bool,
    /// Its place in the order of arrival.
    pub place: u64,
}

pub(super) type Answered = (Pending, Reply);

pub(super) struct Relay {
    pub cell: Cell,
    /// Absent if the backend has none.
    pub network: Option<Network>,
    pub pid: u32,
    pub vigil: Vigil,
    pub bearings: Bearings,
    pub since: Instant,
    /// By the id that execd sees.
    pub pending: HashMap<String, Pending>,
    /// Ids that are in the store, and that execd has not yet been told to forget.
    pub recorded: Vec<String>,
    /// The ids of requests that the socket has had no room for.
    backlog: VecDeque<String>,
    arrivals: u64,
    /// Detached commands whose end nobody has been told.
    pub uncollected: VecDeque<String>,
    /// Why the cell can no longer be used: empty if it just closed its channel.
    pub broken: Option<String>,
}

impl Relay {
    pub fn new(cell: Cell) -> Self {
        let (pending, recorded, backlog, uncollected) = Default::default();
        let pid = cell.pid().unwrap_or(0);
        Self {
            pid,
            vigil: Vigil::over(pid),
            cell,
            network: None,
            bearings: Bearings::default(),
            since: Instant::now(),
            pending,
            recorded,
            backlog,
            arrivals: 0,
            uncollected,
            broken: None,
        }
    }

    /// Sees that a cell answers, and ends it.
    pub async fn greet(cell: Cell) -> execd_proto::Result<()> {
        let mut relay = Self::new(cell);
        relay.send(Job::own(Hello {}).0, None, None);
        let answered = tokio::time::timeout(ANSWER_TIME, relay.next()).await.ok().flatten();
        let ended = relay.cell.end().await;
        answered.filter(|(_, reply)| reply.error().is_none()).map(drop).ok_or_else(|| unhealthy(&ended))
    }

    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Kills the cell for something that it did.
    pub fn condemn(&mut self, why: impl Into<String>) {
        self.cell.kill();
        self.broken.get_or_insert(why.into());
    }

    pub fn send(&mut self, mut job: Job, reservation: Option<Reservation>, intent: Option<Intent>) {
        self.network.iter().for_each(|network| network.starting(&job.id, &mut job.action));
        // An id that is not remembered may be in flight twice, so execd gets another.
        let id = if reservation.is_some() { job.id.clone() } else { fresh_id() };
        let sent =
            self.backlog.is_empty() && self.cell.channel.try_send(&encode(&id, &job, &self.cell)).is_ok();
        if !sent {
            self.backlog.push_back(id.clone());
        }
        self.arrivals += 1;
        self.pending.insert(
            id,
            Pending { first: job, joined: Vec::new(), reservation, intent, sent, place: self.arrivals },
        );
    }

    /// The next reply, or `None` once the cell is broken. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Option<Answered> {
        let mut writable = true;
        while !self.is_broken() {
            let unsent =
                self.backlog.front().and_then(|id| Some((id, self.pending.get(id)?))).filter(|_| writable);
            let (cell, channel) = (&self.cell, &self.cell.channel);
            tokio::select! {
                Some(sent) = async { Some(channel.send_packet(&encode(unsent?.0, &unsent?.1.first, cell)).await) } => {
                    // If execd has gone, its last replies are still to be read.
                    writable = sent.is_ok();
                    if let Some(pending) = self.backlog.pop_front_if(|_| writable).and_then(|id| self.pending.get_mut(&id)) {
                        pending.sent = true;
                    }
                }
                packet = channel.recv() => match packet {
                    Ok(Some(packet)) => match check(packet, |id| self.asked(id)) {
                        Ok(mut reply) => {
                            self.vigil.heard();
                            let pending = self.pending.remove(&reply.id)?;
                            let Job { id, action, .. } = &pending.first;
                            self.network.iter().for_each(|network| network.finished(id, action, &mut reply));
                            return Some((pending, reply));
                        }
                        Err(violation) => self.condemn(violation),
                    },
                    Ok(None) | Err(_) => self.broken = Some(String::new()),
                },
                stopped = self.vigil.alarm(), if !self.pending.is_empty() => self.dismiss_all(&stopped),
            }
        }
        None
    }

    /// Tells every client not to wait. What was sent still runs, once, if execd goes on.
    fn dismiss_all(&mut self, why: &Error) {
        for Pending { first, joined, .. } in self.pending.values_mut() {
            let acts = is_recorded(&first.action) || matches!(first.action, Action::Input(_));
            let effect = if acts { Effect::Unknown } else { Effect::None };
            [first].into_iter().chain(joined).for_each(|job| job.dismiss(why.clone().with_effect(effect)));
        }
    }

    /// Keeps track of which detached commands' ends are still news.
    pub fn track(&mut self, job: &Job, reply: &Reply) {
        let ended = |status: &Option<CommandStatus>| status.as_ref().is_some_and(|it| it.ending.is_some());
        let told = match (&job.action, &reply.result) {
            (Action::Exec(_), Some(Outcome::Exec(started))) if started.ending.is_none() => {
                self.uncollected.push_front(job.id.clone());
                return self.uncollected.truncate(MAX_UNCOLLECTED);
            }
            (Action::Output(asked), Some(Outcome::Output(it))) if it.ending.is_some() => &asked.command,
            (Action::Wait(asked), Some(Outcome::Wait(it))) if ended(&it.status) => &asked.command,
            (Action::Kill(asked), Some(Outcome::Kill(_))) => &asked.command,
            _ => return,
        };
        self.uncollected.retain(|command| command != told);
    }

    /// The action that execd was sent under `id` and has not answered.
    fn asked(&self, id: &str) -> Option<&'static str> {
        self.pending.get(id).filter(|pending| pending.sent).map(|pending| pending.first.action.name())
    }
}

/// The failure of a cell that was built and did not answer.
pub(super) fn unhealthy(ended: &str) -> Error {
    let next = "Try again; if it lasts, show this to the operator.";
    Error::new(Code::Io, format_args!("cannot start the workspace: execd {ended}"), next)
        .with_retry(Retry::Later)
}

fn encode(id: &str, job: &Job, cell: &Cell) -> Vec<u8> {
    let protected_settings = cell.protected_settings().into();
    Request {
        id: id.into(),
        umask: job.umask,
        ephemeral: job.ephemeral,
        protected_settings,
        action: Some(job.action.clone()),
        ..Request::default()
    }
    .encode_to_vec()
}

/// All that execd may send: one reply to each request, of that request's kind. While a cell starts, the only
/// requests are the host's own, and once it is broken nothing more is read.
fn check(packet: Packet, asked: impl Fn(&str) -> Option<&'static str>) -> Result<Reply, &'static str> {
    if packet.truncated {
        return Err("sent an oversize frame");
    }
    let reply = Reply::decode(packet.bytes).map_err(|_| "sent a frame that is no reply")?;
    let action = asked(&reply.id).ok_or("answered what it was not asked")?;
    match reply.result {
        Some(outcome) if outcome.answers().is_none_or(|answered| answered == action) => {
            Ok(Reply { replayed: reply.replayed, ..Reply::new(reply.id, action, outcome) })
        }
        _ => Err("answered with the wrong kind of result"),
    }
}

#[cfg(test)]
mod tests {
    use execd_proto::{Done, ReadResult};

    use super::*;

    #[test]
    fn only_a_fitting_reply_to_an_open_request_passes() {
        let reply = |id: &str, result| Reply { id: id.into(), replayed: false, result }.encode_to_vec();
        let read = || Some(Outcome::Read(ReadResult::default()));
        let cases = [
            (reply("a", read()), false, None),
            (reply("a", Some(Outcome::Error(Error::id_conflict()))), false, None),
            (reply("a", read()), true, Some("sent an oversize frame")),
            (vec![0xff], false, Some("sent a frame that is no reply")),
            (Vec::new(), false, Some("answered what it was not asked")),
            (reply("b", read()), false, Some("answered what it was not asked")),
            (reply("a", None), false, Some("answered with the wrong kind of result")),
            (
                reply("a", Some(Outcome::Shutdown(Done {}))),
                false,
                Some("answered with the wrong kind of result"),
            ),
        ];
        for (bytes, truncated, violation) in cases {
            let checked =
                check(Packet { bytes: bytes.into(), truncated }, |id| (id == "a").then_some("read"));
            assert_eq!(checked.err(), violation);
        }
    }
}

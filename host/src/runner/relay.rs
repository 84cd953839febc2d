//! The host's end of a cell's channel. execd may have been taken over, so every frame from it is checked.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use execd_proto::{
    Action, Code, CommandStatus, Error, Hello, Message, Outcome, Packet, Reply, Request, Retry, StoppedBy,
    fresh_id,
};

use super::Job;
use super::directory::DirectoryWatch;
use crate::cell::Cell;
use crate::hang_watch::HangWatch;
use crate::network::Network;
use crate::store::{Intent, Reservation, Role};

/// How long execd may take over a question of the host's own. At the start that includes recovery.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(60);

const MAX_UNREPORTED: usize = 256;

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
    /// Its sequence number, so that retries keep their order.
    pub arrival: u64,
}

pub(super) type Answered = (Pending, Reply);

pub(super) struct Relay {
    pub cell: Cell,
    /// Absent if the backend has none.
    pub network: Option<Network>,
    pub pid: u32,
    pub hang_watch: HangWatch,
    pub directory: DirectoryWatch,
    /// By the id that execd sees.
    pub pending: HashMap<String, Pending>,
    /// Ids that are in the store, and that execd has not yet been told to forget.
    pub recorded: Vec<String>,
    /// The ids of requests that the socket has had no room for.
    backlog: VecDeque<String>,
    arrivals: u64,
    /// Detached commands whose ending no client has seen.
    pub unreported: VecDeque<String>,
    /// The commands that were killed because the cell is to end, and why it is.
    pub stopped: (Vec<String>, StoppedBy),
    /// Why the cell can no longer be used: empty if it just closed its channel.
    pub broken: Option<String>,
}

impl Relay {
    pub fn new(cell: Cell) -> Self {
        let (pending, recorded, backlog, unreported) = Default::default();
        let pid = cell.pid().unwrap_or(0);
        Self {
            pid,
            hang_watch: HangWatch::new(pid, cell.is_gvisor()),
            cell,
            network: None,
            directory: DirectoryWatch::default(),
            pending,
            recorded,
            backlog,
            arrivals: 0,
            unreported,
            stopped: Default::default(),
            broken: None,
        }
    }

    /// Sees that a cell answers, and ends it.
    pub async fn health_check(cell: Cell) -> execd_proto::Result<()> {
        let mut relay = Self::new(cell);
        relay.send(Job::own(Hello {}).0, None, None);
        let answered = tokio::time::timeout(ANSWER_TIME, relay.next()).await.ok().flatten();
        let ended = relay.cell.end().await;
        answered.filter(|(_, reply)| reply.error().is_none()).map(drop).ok_or_else(|| unhealthy(&ended))
    }

    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Kills the cell, and records why.
    pub fn kill_for(&mut self, why: impl Into<String>) {
        self.cell.kill();
        self.broken.get_or_insert(why.into());
    }

    pub fn send(&mut self, mut job: Job, reservation: Option<Reservation>, intent: Option<Intent>) {
        if let Some((image, Some(caller))) = self.cell.image().zip(job.action.command_caller()) {
            caller.env.retain(|name, _| image.inherits(name));
        }
        self.network.iter().for_each(|network| network.starting(&job.id, job.who, &mut job.action));
        // An id that is not remembered may be in flight twice, so execd gets another.
        let id = if reservation.is_some() { job.id.clone() } else { fresh_id() };
        let sent =
            self.backlog.is_empty() && self.cell.channel.try_send(&encode(&id, &job, &self.cell)).is_ok();
        if !sent {
            self.backlog.push_back(id.clone());
        }
        self.arrivals += 1;
        let (joined, arrival) = (Vec::new(), self.arrivals);
        self.pending.insert(id, Pending { first: job, joined, reservation, intent, sent, arrival });
    }

    /// The next reply, or `None` once the cell is broken. Cancel safe.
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
                            let pending = self.pending.remove(&reply.id)?;
                            let Job { id, action, .. } = &pending.first;
                            self.network.iter().for_each(|network| network.finished(id, action, &mut reply));
                            return Some((pending, reply));
                        }
                        Err(violation) => self.kill_for(violation),
                    },
                    Ok(None) | Err(_) => self.broken = Some(String::new()),
                },
                () = self.hang_watch.due(), if !self.pending.is_empty() => self.look_for_hang(),
            }
        }
        None
    }

    /// Updates `unreported` from a reply.
    pub fn track(&mut self, job: &Job, reply: &Reply) {
        let ended = |status: &Option<CommandStatus>| status.as_ref().is_some_and(|it| it.ending.is_some());
        let told = match (&job.action, &reply.result) {
            (Action::Exec(_), Some(Outcome::Exec(started))) if started.ending.is_none() => {
                self.unreported.push_front(job.id.clone());
                return self.unreported.truncate(MAX_UNREPORTED);
            }
            (Action::Output(asked), Some(Outcome::Output(it))) if it.ending.is_some() => &asked.command,
            (Action::Wait(_), _) if job.who.role == Role::Host => return,
            (Action::Wait(asked), Some(Outcome::Wait(it))) if ended(&it.status) => &asked.command,
            (Action::Kill(asked), Some(Outcome::Kill(_))) => &asked.command,
            _ => return,
        };
        self.unreported.retain(|command| command != told);
    }

    /// Says in the ending that a reply has whether the host killed that command, and why. execd cannot tell.
    pub fn explain_kill(&self, job: &Job, reply: &mut Reply) {
        let ending = match &mut reply.result {
            Some(Outcome::Exec(it) | Outcome::Git(it)) => it.ending.as_mut(),
            Some(Outcome::Output(it)) => it.ending.as_mut(),
            Some(Outcome::Wait(it)) => it.status.as_mut().and_then(|status| status.ending.as_mut()),
            _ => None,
        };
        let ((stopped, why), command) = (&self.stopped, job.action.command().unwrap_or(&job.id));
        if let Some(ending) = ending {
            let is_ours = ending.killed && stopped.iter().any(|it| it == command);
            ending.set_stopped_by(if is_ours { *why } else { StoppedBy::Unspecified });
        }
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
    let (id, mut action, protected_settings) =
        (id.into(), Some(job.action.clone()), cell.protected_settings().into());
    // These may hold a login or a secret, and execd is in the cell.
    if let Some(Some(caller)) = action.as_mut().and_then(Action::command_caller) {
        (caller.upstream, caller.secrets) = Default::default();
    }
    let &Job { umask, ephemeral, cell, .. } = job;
    Request { id, umask, ephemeral, cell, protected_settings, action, ..Request::default() }.encode_to_vec()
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
        let reply = |id: &str, result| Reply { id: id.into(), result, ..Reply::default() }.encode_to_vec();
        let read = || Some(Outcome::Read(ReadResult::default()));
        let wrong_kind = Some("answered with the wrong kind of result");
        let cases = [
            (reply("a", read()), false, None),
            (reply("a", Some(Outcome::Error(Error::id_conflict()))), false, None),
            (reply("a", read()), true, Some("sent an oversize frame")),
            (vec![0xff], false, Some("sent a frame that is no reply")),
            (Vec::new(), false, Some("answered what it was not asked")),
            (reply("b", read()), false, Some("answered what it was not asked")),
            (reply("a", None), false, wrong_kind),
            (reply("a", Some(Outcome::Shutdown(Done {}))), false, wrong_kind),
        ];
        for (bytes, truncated, violation) in cases {
            let checked =
                check(Packet { bytes: bytes.into(), truncated }, |id| (id == "a").then_some("read"));
            assert_eq!(checked.err(), violation);
        }
    }
}

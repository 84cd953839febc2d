//! The "once" protocol: each action reaches execd at most once per id, whichever process dies meanwhile.
//!
//! A [`Job`] whose id is in flight waits for that request ([`Runner::join`]). Otherwise [`Runner::reserve`] asks the
//! store, and the [`Admission`] is a recorded reply or a [`Reservation`] of the id. [`Runner::forward`] records an
//! [`Intent`] and only then sends the request, which is now [`Pending`]. [`Runner::finish`] replaces the intent with
//! the reply, and only then passes that on. If execd or the host dies in between, the intent is left unsettled, and
//! [`Runner::recall`] asks the next execd. The id may run again only if its journal proves that it did not run.

use execd_proto::*;
use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use super::directory::needs_directory;
use super::job::{is_command, is_of_history, is_recorded, runs_git};
use super::lifecycle::State;
use super::relay::{ANSWER_TIME, Answered, Pending};
use super::{Job, Runner, RunnerMessage};
use crate::cell::{Committer, limits};
use crate::store::{self, Entry, Intent, Known, Reservation, Role, cut_off};

/// Requests in flight to one execd. This is above execd's own limit, so some may wait in the relay's backlog.
const MAX_PENDING: usize = 640;
/// execd is told to forget ids this many at a time.
const FORGET_BATCH: usize = 64;

pub(super) enum Admission {
    /// Without a reservation if the id is not remembered.
    Run(Option<Reservation>),
    Answered(Box<Reply>),
}

impl Runner {
    /// Has a job wait for the same request if that is in flight, or else gives it back.
    pub(super) fn join(&mut self, job: Job, digest: Option<Digest>) -> Option<Job> {
        self.last_used = Instant::now();
        let running = self.lifecycle.cell_mut().and_then(|relay| relay.pending.get_mut(&job.id));
        match running.filter(|it| digest.is_some() && it.reservation.as_ref().map(|it| it.digest) == digest) {
            Some(running) => running.joined.push(job),
            None => return Some(job),
        }
        None
    }

    /// Reads the intents that the last host left. Without them an action could run twice, so a failure ends the runner.
    pub(super) async fn load_intents(&mut self) -> bool {
        let intents = self.host.store.intents(self.record.scope()).await;
        let intents = intents.map_err(|error| self.lifecycle.state = State::Ended(error));
        for intent in intents.iter().flatten().filter(|intent| !intent.is_hosts()).cloned() {
            if intent.provable {
                self.unsettled.insert(intent.entry.id.clone(), intent);
            } else {
                let reply = Reply::new(intent.entry.id.clone(), &intent.entry.action, unknown());
                self.settle(intent, &reply).await;
            }
        }
        intents.is_ok()
    }

    pub fn has_unsettled(&self) -> bool {
        !self.unsettled.is_empty()
    }

    /// Whether a cell must be asked what became of this id.
    pub(super) fn must_settle(&self, id: &str) -> bool {
        self.lifecycle.ended().is_none() && self.unsettled.contains_key(id)
    }

    /// Takes the job's id, if that is remembered, or gives the answer that it already has.
    pub(super) async fn reserve(&mut self, job: &Job, digest: Option<Digest>) -> Result<Admission> {
        if let Some(ended) = self.lifecycle.ended() {
            return Err(ended.clone().with_effect(self.effect_of(&job.id)));
        }
        let Some(digest) = digest else { return Ok(Admission::Run(None)) };
        if self.unsettled.contains_key(&job.id)
            && let Some(unrecorded) = Box::pin(self.settle_for(&job.id, digest)).await?
        {
            return Ok(Admission::Answered(unrecorded.into()));
        }
        match self.host.store.reserve((self.record.scope(), &job.id), job.who.uid, digest).await? {
            (reservation, Known::Nothing) => Ok(Admission::Run(Some(reservation))),
            (_, Known::Answered(recorded)) => Ok(Admission::Answered(recorded)),
            (_, Known::Begun(_)) => Err(Error::outcome_unknown("its result was never recorded")),
        }
    }

    /// Sees that the cell has room for the job, and that its protections are in place.
    pub(super) async fn protect(&mut self, job: &Job) -> Result<()> {
        self.check_may_join(job)?;
        let by_model = job.who.role == Role::Agent || self.lease.is_some();
        let Some(relay) = self.lifecycle.cell_mut() else { return Err(store::stopping()) };
        if relay.pending.len() >= MAX_PENDING + if job.action.relieves() { FORGET_BATCH } else { 0 } {
            let next = "Wait for a reply or kill a command, then send this again under the same id.";
            return Err(Error::new(Code::Busy, "the workspace has too many requests in flight", next));
        }
        // With `cell` even a read needs the masks that are put in place for a command.
        let runs =
            is_command(&job.action) || runs_git(&job.action) || (job.cell && needs_directory(&job.action));
        if let Action::Exec(Exec { caller: Some(caller), .. })
        | Action::Git(Git { caller: Some(caller), .. }) = &job.action
        {
            relay.cell.want_tools(job.who.uid, job.who.role == Role::Agent, &caller.env);
        }
        // This makes placeholder files, so it comes before the step that has git ignore them.
        if is_recorded(&job.action) || runs_git(&job.action) || matches!(job.action, Action::Rewind(_)) {
            relay.cell.protect_settings(&self.host.config.launcher, by_model).await?;
        }
        if runs || is_recorded(&job.action) {
            self.refresh(runs).await?;
        }
        let Some(relay) = self.lifecycle.cell_mut().filter(|_| is_command(&job.action)) else {
            return Ok(());
        };
        let Some(network) = &mut relay.network else { return Ok(()) };
        network.prepare(&relay.cell, job.who, &job.action).await
    }

    /// Brings the cell's protections up to date, or kills it.
    pub(super) async fn refresh(&mut self, for_command: bool) -> Result<()> {
        self.drop_ended_grants().await?;
        let Some(relay) = self.lifecycle.cell_mut() else { return Err(store::stopping()) };
        let refreshed = relay.cell.refresh(&self.host.config.launcher, for_command).await;
        refreshed.inspect_err(|error| relay.kill_for(format!("lost a protection ({})", error.message)))
    }

    /// Records the intent, if the action needs one, and sends it.
    pub(super) async fn forward(&mut self, job: Job, reservation: Option<Reservation>) {
        match self.intend(&job, reservation.as_ref()).await {
            Ok(intent) => self.send(job, reservation, intent),
            Err(error) => job.refuse(error),
        }
    }

    /// Records the intent, if the action needs one.
    pub(super) async fn intend(
        &self,
        job: &Job,
        reservation: Option<&Reservation>,
    ) -> Result<Option<Intent>> {
        let Some(reservation) = reservation.filter(|_| is_recorded(&job.action)) else { return Ok(None) };
        let intent = Intent {
            digest: reservation.digest.0,
            provable: job.action.kind() == Kind::Change,
            entry: Entry::new(job.who, &job.id, job.action.name(), &store::subject(&job.action))
                .on(&self.record),
            ephemeral: job.ephemeral,
            run: None,
        };
        let scope = self.record.scope();
        match self.host.store.write(|change| change.intend(scope, &intent)).await {
            Ok(()) => Ok(Some(intent)),
            // A kill must work on a full disk, and killing twice does no harm.
            Err(_) if job.action.relieves() => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn send(&mut self, job: Job, reservation: Option<Reservation>, intent: Option<Intent>) {
        if is_command(&job.action) {
            self.host.temporary.begin(self.place(), &job.id);
        }
        match self.lifecycle.cell_mut() {
            Some(relay) => relay.send(job, reservation, intent),
            None => job.refuse(store::stopping()),
        }
    }

    /// Sends a request of the host's own, and does not wait for its reply.
    pub(super) async fn notify(&mut self, action: impl Into<Action>) {
        let (job, _) = Job::own(action);
        let reservation = job
            .is_remembered()
            .then(|| self.host.store.reserve_fresh(self.record.scope(), &job.id, Digest::of(&job.action)));
        self.forward(job, reservation).await;
    }

    /// Asks execd something. Other replies are passed on meanwhile. An execd that does not answer is killed.
    pub(super) async fn ask<C: Call>(&mut self, action: C) -> Result<C::Result> {
        let (job, mut reply) = Job::own(action);
        self.forward(job, None).await;
        let deadline = Instant::now() + ANSWER_TIME;
        while let Some(relay) = self.lifecycle.cell_mut() {
            match timeout_at(deadline, relay.next()).await {
                Ok(Some(answered)) => self.finish(answered).await,
                Ok(None) => break,
                Err(_) => relay.kill_for("stopped answering"),
            }
            if let Ok(Reply { result: Some(outcome), .. }) = reply.try_recv() {
                return C::unwrap(outcome);
            }
        }
        Err(cut_off())
    }

    /// Waits for `work`, and passes replies on meanwhile.
    pub async fn relaying<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return done,
                Some(answered) = async { self.lifecycle.cell_mut()?.next().await } => {
                    Box::pin(self.finish(answered)).await;
                }
            }
        }
    }

    /// Whether a foreground command, an agent's step or a change to files is in flight.
    pub fn is_writing(&self) -> bool {
        !self.marks.is_empty()
            || self
                .relay()
                .is_some_and(|relay| relay.pending.values().any(|it| it.first.writes_in_foreground()))
    }

    /// Records a reply and passes it on.
    pub(super) async fn finish(&mut self, (pending, mut reply): Answered) {
        let Pending { mut first, joined, intent, reservation: _reservation, .. } = pending;
        reply.behind.clone_from(&first.behind);
        if first.is_awaited() {
            self.last_used = Instant::now();
        }
        self.relay().into_iter().for_each(|relay| relay.explain_kill(&first, &mut reply));
        self.lifecycle.cell_mut().into_iter().for_each(|relay| relay.track(&first, &reply));
        if self.record.branch.is_none() && first.writes_as_a_command() {
            self.cell().into_iter().for_each(|cell| cell.home_changed());
        }
        // In a branch, the reply waits until the committer has recorded the baseline of the changed paths.
        let committer = self.relay().and_then(|relay| relay.cell.committer.as_ref());
        let noted = committer.filter(|_| intent.is_some()).map(Committer::note);
        self.note_ending(&first, &reply);
        // After the note, or the reply would wait for the capture too.
        self.end_step(&mut first, &reply);
        if let Some(intent) = intent {
            self.settle(intent, &reply).await;
        }
        if let (Some(Outcome::Hello(hello)), Some(relay)) = (&mut reply.result, self.relay()) {
            let mut built = relay.cell.built.clone();
            built.notes.extend(relay.cell.unshown_tools().iter().map(ToString::to_string));
            built.notes.append(&mut hello.notes);
            let cell =
                HelloResult { protections: built.protections, notes: built.notes, ..std::mem::take(hello) };
            *hello = self.host.hello(cell);
            limits::announce(self.record.setup.backend, &self.record.setup.policy.limits, hello);
        }
        let replayed = reply.replayed || !reply.result.as_ref().is_some_and(Outcome::is_refusal);
        let again: Vec<_> =
            joined.into_iter().map(|job| (job, Reply { replayed, ..reply.clone() })).collect();
        let answer = || [(first, reply)].into_iter().chain(again).for_each(|(job, reply)| job.answer(reply));
        match noted {
            Some(noted) => drop(tokio::spawn(noted.map(|_| answer()))),
            None => answer(),
        }
    }

    /// Records how an action ended. If the store fails, execd keeps the answer, and the intent stays unsettled.
    pub(super) async fn settle(&mut self, intent: Intent, reply: &Reply) {
        let (id, scope) = (intent.entry.id.clone(), self.record.scope());
        if self.host.store.write(|change| change.settle(scope, &intent, reply)).await.is_err() {
            // execd keeps no record of a refusal, so a later recall that finds none proves that nothing ran.
            let provable = intent.provable || reply.result.as_ref().is_some_and(Outcome::is_refusal);
            self.unsettled.insert(id, Intent { provable, ..intent });
            return;
        }
        self.unsettled.remove(&id);
        // execd frees a refused id at once. A later `forget` could hit another action that has reused it.
        if reply.result.as_ref().is_some_and(Outcome::is_refusal) {
            return;
        }
        if is_of_history(&intent.entry.action) {
            return self.tell_keeper(Forget { ids: vec![id], all: false });
        }
        let Some(relay) = self.lifecycle.cell_mut() else { return };
        relay.recorded.push(id);
        if relay.recorded.len() >= FORGET_BATCH {
            let ids = std::mem::take(&mut relay.recorded);
            self.notify(Forget { ids, all: false }).await;
        }
    }

    /// Finds out from whoever was sent it what became of an unsettled action, and records that.
    pub(super) async fn recall(&mut self, intent: Intent) -> Result<Reply> {
        let Entry { id, action, .. } = &intent.entry;
        let question = Recall { id: id.clone() };
        let recalled = match is_of_history(action) {
            true => Box::pin(self.ask_keeper(question)).await,
            false => self.ask(question).await,
        };
        let known = match recalled {
            Ok(recalled) if recalled.reply.is_empty() => None,
            Ok(recalled) => {
                Reply::decode(recalled.reply).ok().and_then(|reply| reply.result).or(Some(unknown()))
            }
            Err(expired) if expired.is(Code::IdExpired) => Some(Outcome::Error(expired)),
            Err(error) => return Err(error),
        };
        let outcome = match known {
            Some(outcome) if outcome.answers().is_none_or(|answered| answered == action) => outcome,
            None if intent.provable => Outcome::Error(cut_off()),
            _ => unknown(),
        };
        let reply = Reply::new(id.clone(), action, outcome);
        self.settle(intent, &reply).await;
        Ok(reply)
    }

    /// Settles an id that is asked for again. Gives its answer only if the store could not take it.
    async fn settle_for(&mut self, id: &str, digest: Digest) -> Result<Option<Reply>> {
        let Some(intent) = self.unsettled.get(id).cloned() else { return Ok(None) };
        let same = intent.digest == digest.0;
        let reply = self.recall(intent).await.map_err(not_yet_known)?;
        match self.unsettled.contains_key(id) {
            false => Ok(None),
            true if reply.result.as_ref().is_some_and(Outcome::is_refusal) => Ok(Some(reply)),
            true if same => Ok(Some(Reply { replayed: true, ..reply })),
            true => Err(Error::id_conflict()),
        }
    }

    /// Deals with a request whose process has ended without answering it.
    pub(super) async fn on_unanswered(&mut self, pending: Pending, why: &str) {
        let Pending { first, joined, reservation, intent, sent, arrival } = pending;
        let (id, action) = (first.id.clone(), first.action.name());
        let fail = |error| Reply::new(id.clone(), action, Outcome::Error(error));
        match intent {
            Some(intent) if !sent => self.settle(intent, &fail(cut_off())).await,
            Some(intent) if intent.provable => drop(self.unsettled.insert(id.clone(), intent)),
            intent @ Some(_) => {
                let reply = fail(Error::outcome_unknown(why));
                let pending = Pending { first, joined, reservation, intent, sent, arrival };
                return self.finish((pending, reply)).await;
            }
            None => {}
        }
        // The rest are safe to send again. Once only, in case it was they that killed execd.
        for job in [first].into_iter().chain(joined).rev() {
            if !job.resent && job.is_awaited() {
                self.deferred.push_front(RunnerMessage::Act(Job { resent: true, step: None, ..job }.into()));
            } else {
                job.refuse(cut_off().with_effect(self.effect_of(&id)));
            }
        }
    }

    /// The effect to report for an id that execd did not answer.
    fn effect_of(&self, id: &str) -> Effect {
        if self.unsettled.contains_key(id) { Effect::Unknown } else { Effect::None }
    }

    /// Kills the commands that were to last only as long as a connection that has now closed.
    pub(super) async fn cancel_abandoned(&mut self) {
        let mut abandoned = Vec::new();
        for (id, pending) in self.lifecycle.cell_mut().into_iter().flat_map(|relay| &mut relay.pending) {
            pending.joined.retain(Job::is_expected);
            let first = &mut pending.first;
            if is_command(&first.action)
                && first.cancel_on_disconnect
                && !first.is_expected()
                && pending.joined.is_empty()
            {
                first.cancel_on_disconnect = false;
                abandoned.push(id.clone());
            }
        }
        for command in abandoned {
            self.notify(Kill { command, ..Kill::default() }).await;
        }
    }
}

pub(super) fn unknown() -> Outcome {
    Outcome::Error(Error::outcome_unknown("the workspace or its host stopped while it ran"))
}

/// For an id that was cut off, while no cell can be asked what became of it.
pub(super) fn not_yet_known(error: Error) -> Error {
    Error { code: Code::OutcomeUnknown.as_str().into(), ..error }.with_effect(Effect::Unknown)
}

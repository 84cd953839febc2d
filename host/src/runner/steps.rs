//! Telling the keeper of a history where each action with effects begins and ends.
//!
//! An action starts only once `begin_step` is answered, so that what the owner changed before is not taken for its
//! work. Nothing waits for `end_step`: a keeper takes its requests in order.
//!
//! Changes to files take turns, so that each is a step of its own. Commands overlap, and may then share their changes.

use std::time::Duration;

use execd_proto::text::shell_word;
use execd_proto::*;
use tokio::time::{Instant, timeout_at};

use super::history::KEEPER_TIME;
use super::job::{Recipient, is_of_history, is_recorded};
use super::{Job, Runner, RunnerHandle, RunnerMessage};
use crate::network::TrafficMark;
use crate::peer::Peer;
use crate::store::{self, Reservation, Role};

/// How long a kill or a signal waits for its step to begin. It then goes ahead.
const INTERRUPT_TIME: Duration = Duration::from_secs(1);
/// How long a change to files keeps the next step from beginning.
pub(super) const TURN_TIME: Duration = Duration::from_secs(2);
/// A subject is cut to this many bytes.
pub(super) const MAX_SUBJECT: usize = 256;

/// A step that has begun.
pub(super) struct OpenStep {
    begin: BeginStep,
    /// Absent if the action cannot connect anywhere.
    traffic: Option<TrafficMark>,
    /// Only for a change to files.
    turn_ends: Option<Instant>,
}

impl Runner {
    pub(super) fn makes_step(&self, job: &Job) -> bool {
        let is_held = |job: &Job| matches!(job.to, Recipient::Run(_));
        let is_kept = || match &self.record.branch {
            None => self.record.setup.history,
            Some(branch) if branch.frozen.is_some() => true,
            // A one-shot run needs none. It gets one when somebody goes on working in its branch.
            Some(_) => {
                let mut pending = self.relay().into_iter().flat_map(|relay| relay.pending.values());
                !is_held(job) && !pending.any(|it| is_held(&it.first))
            }
        };
        is_recorded(&job.action)
            && job.who.role != Role::Host
            && !is_of_history(job.action.name())
            && is_kept()
    }

    /// Whether it is refused if it cannot be recorded.
    pub(super) fn must_make_step(&self, job: &Job) -> bool {
        self.makes_step(job) && !interrupts(&job.action)
    }

    /// As [`Self::forward`], between `begin_step` and `end_step`.
    pub(super) async fn forward_as_step(&mut self, mut job: Job, reservation: Option<Reservation>) {
        if !interrupts(&job.action) {
            self.await_turn().await;
        }
        let keeper = match self.wake_keeper().await {
            Ok(keeper) => keeper,
            Err(_) if self.may_go_unrecorded(&job) => return self.forward(job, reservation).await,
            Err(error) => return job.refuse(error),
        };
        let begin = begin(&job.id, &job.action);
        let begun = keeper.call(begin.clone());
        // This lets the request out, so that the keeper works while the intent is written.
        tokio::task::yield_now().await;
        let intended = self.intend(&job, reservation.as_ref()).await;
        let (intent, begun) = match intended {
            Ok(intent) if interrupts(&job.action) => (intent, self.await_keeper(begun, INTERRUPT_TIME).await),
            Ok(intent) => (intent, self.await_keeper(begun, KEEPER_TIME).await),
            Err(error) => return self.refuse_step(job, error),
        };
        let has_died = matches!(&begun, Some(Err(error)) if error.is(Code::Disconnected));
        let failure = match begun {
            Some(Ok(Done {})) => None,
            Some(Err(_)) if has_died => Some(self.keeper_died().await),
            Some(Err(error)) => Some(error.with_effect(Effect::None)),
            None => Some(self.keeper_is_late()),
        };
        let Some(error) = failure.filter(|_| !self.may_go_unrecorded(&job)) else {
            let network = self.relay().and_then(|relay| relay.network.as_ref());
            let traffic = network.filter(|_| job.action.kind() == Kind::Effect).map(|it| it.egress.mark());
            if begin.background_after_ms == Some(0) && self.is_leased_by(job.sender.as_ptr()) {
                // It marks its own steps, and what changes after the last of them is not its work.
                self.tell_keeper(EndStep { id: begin.id, ending: "started".into(), ..EndStep::default() });
            } else {
                let turn_ends = (job.action.kind() == Kind::Change).then(|| Instant::now() + TURN_TIME);
                job.step = Some(OpenStep { begin, traffic, turn_ends }.into());
            }
            return self.send(job, reservation, intent);
        };
        if let Some(intent) = intent {
            let reply = Reply::new(job.id.clone(), job.action.name(), Outcome::Error(error.clone()));
            self.settle(intent, &reply).await;
        }
        if has_died && !job.resent {
            self.deferred.push_front(RunnerMessage::Act(Job { resent: true, ..job }.into()));
        } else {
            self.refuse_step(job, error);
        }
    }

    /// Passes replies on until no change to files has its turn.
    async fn await_turn(&mut self) {
        while let Some(relay) = self.lifecycle.cell_mut()
            && let Some(end) = relay.pending.values().filter_map(|it| it.first.step.as_ref()?.turn_ends).max()
            && let Ok(Some(answered)) = timeout_at(end, relay.next()).await
        {
            self.finish(answered).await;
        }
    }

    /// Stopping a command, or freeing a full disk, must not wait for history. But nothing may start on half a rewind.
    fn may_go_unrecorded(&self, job: &Job) -> bool {
        let is_whole = || !self.unsettled.values().any(|it| is_of_history(&it.entry.action));
        interrupts(&job.action) || (self.host.store.disk_reserve.is_scarce() && is_whole())
    }

    fn refuse_step(&self, job: Job, error: Error) {
        let (id, ending) = (job.id.clone(), error.code.clone());
        self.tell_keeper(EndStep { id, ending, refused: true, ..EndStep::default() });
        job.refuse(error);
    }

    /// Ends the job's step, if it has one. One that execd may have left half made stays open for the next keeper.
    pub(super) fn end_step(&mut self, job: &mut Job, reply: &Reply) {
        if matches!(job.to, Recipient::Run(_)) {
            let network = self.relay().and_then(|relay| relay.network.as_ref());
            let used_network = network.is_some_and(|it| it.egress.has_carried());
            let end =
                EndStep { id: job.id.clone(), ending: ending(reply), used_network, ..EndStep::default() };
            self.held_step = Some((begin(&job.id, &job.action), end).into());
        }
        let Some(step) = job.step.take() else { return };
        self.tell_keeper(EndStep {
            ending: ending(reply),
            used_network: step.traffic.as_ref().is_some_and(TrafficMark::saw_traffic),
            refused: reply.result.as_ref().is_some_and(Outcome::is_refusal),
            id: step.begin.id,
            ended_ns: now_ns(),
        });
    }

    pub(super) async fn begin_outside_step(&mut self, begin: BeginStep) -> Result<Option<Peer>> {
        if !self.record.setup.history {
            return Ok(None);
        }
        let id = begin.id.clone();
        let Err(error) = self.ask_keeper(begin).await else { return Ok(self.keeper().cloned()) };
        self.tell_keeper(EndStep { id, refused: true, ..EndStep::default() });
        if self.host.store.disk_reserve.is_scarce() { Ok(None) } else { Err(error.with_effect(Effect::None)) }
    }

    /// Tells a new recorder of the steps that are still open.
    pub(super) fn begin_steps_again(&self) {
        let pending = self.relay().into_iter().flat_map(|relay| relay.pending.values());
        let steps = pending.filter_map(|it| Some(&it.first.step.as_ref()?.begin));
        steps.chain(self.marks.iter().map(|it| &it.begin)).for_each(|begin| self.tell_keeper(begin.clone()));
    }
}

impl RunnerHandle {
    /// Waits for the commit of a held run's `branch`, and makes that the run's step in this workspace's history.
    pub async fn as_step_of_run(
        &self,
        branch: &Self,
        id: &str,
        commit: impl Future<Output = Result<Reply>>,
    ) -> Result<Reply> {
        if self.describe().history.is_none() {
            return commit.await;
        }
        // After the host's restart only the id is known.
        let (begin, end) = branch.ask_runner(RunnerMessage::HeldStep).await?.map_or_else(
            || {
                (
                    begin(id, &Exec::default().into()),
                    EndStep { id: id.into(), ending: "ok".into(), ..EndStep::default() },
                )
            },
            |known| *known,
        );
        let begin = BeginStep { background_after_ms: None, ..begin };
        let keeper = self.ask_runner(|to| RunnerMessage::BeginStep(begin.into(), to)).await?;
        let committed = commit.await;
        let refused = !committed.as_ref().is_ok_and(|reply| reply.error().is_none() && !reply.replayed);
        drop(keeper.map(|keeper| keeper.call(EndStep { refused, ended_ns: now_ns(), ..end })));
        committed
    }
}

fn interrupts(action: &Action) -> bool {
    matches!(action, Action::Kill(_) | Action::Signal(_))
}

fn begin(id: &str, action: &Action) -> BeginStep {
    let background_after_ms = match action {
        Action::Exec(Exec { caller, .. }) | Action::Git(Git { caller, .. }) => {
            caller.as_ref().and_then(|caller| caller.background_after_ms)
        }
        _ => None,
    };
    let (id, subject) = (id.into(), subject(action));
    BeginStep { id, action: action.name().into(), subject, background_after_ms, has_run: false }
}

/// The command line, or the path. Never what a file, stdin or a variable holds.
fn subject(action: &Action) -> String {
    let line = |words: &[String]| {
        let mut line = String::new();
        for word in words {
            if line.len() <= MAX_SUBJECT {
                line += if line.is_empty() { "" } else { " " };
                line += &shell_word(word);
            }
        }
        line
    };
    let mut subject = match action {
        Action::Exec(it) if it.argv.is_empty() => it.shell.clone(),
        Action::Exec(it) => line(&it.argv),
        Action::Git(it) => line(&it.args),
        Action::Rename(it) => format!("{} -> {}", it.from, it.to),
        Action::Copy(it) => format!("{} -> {}", it.from, it.to),
        _ => store::subject(action).into(),
    };
    if matches!(action, Action::Exec(Exec { more: Some(_), .. }) | Action::Git(Git { more: Some(_), .. })) {
        subject += " …";
    }
    clip(subject)
}

pub(super) fn clip(subject: String) -> String {
    execd_proto::text::clip(subject, MAX_SUBJECT)
}

fn ending(reply: &Reply) -> String {
    match &reply.result {
        Some(Outcome::Error(error)) => error.code.clone(),
        Some(Outcome::Exec(result) | Outcome::Git(result)) => match &result.ending {
            None => "started".into(),
            Some(ending) if ending.succeeded() => "ok".into(),
            Some(ending) => ending.to_string(),
        },
        _ => "ok".into(),
    }
}

pub(super) fn now_ns() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as i64)
}

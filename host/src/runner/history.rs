//! The actions about history. They go to its *keeper*: a branch's committer, or in place a recorder.
//!
//! The runner takes no other job meanwhile, so nothing starts during a rewind. Ids are kept as for execd's actions.

use std::time::Duration;

use execd_proto::*;
use tokio::time::{Instant, timeout};

use super::job::{is_of_history, is_recorded};
use super::lifecycle::State;
use super::relay::Pending;
use super::{Job, Runner};
use crate::context::Life;
use crate::peer::Peer;
use crate::store::{self, Reservation};

/// How long an action waits for a keeper's answer. A first capture copies the workspace.
pub(super) const KEEPER_TIME: Duration = Duration::from_secs(300);

impl Runner {
    pub(super) fn check_has_history(&self) -> Result<()> {
        if self.record.branch.is_some() || self.record.setup.history {
            return Ok(());
        }
        let next = "Turn it on with `--history`, or work in a branch.";
        Err(Error::new(Code::Unsupported, "this workspace keeps no history", next)
            .with_retry(Retry::AfterChange))
    }

    /// The keeper, if one has been started. It may have died since.
    pub(super) fn keeper(&self) -> Option<&Peer> {
        let committer = self.cell().and_then(|cell| cell.committer.as_ref()).map(|it| &it.peer);
        committer.or(self.recording.as_ref().map(|it| &it.recorder.peer))
    }

    /// The same, with a recorder started if none is alive.
    pub(super) async fn wake_keeper(&mut self) -> Result<Peer> {
        match self.keeper().filter(|it| !it.is_closed()) {
            Some(keeper) => Ok(keeper.clone()),
            None if self.record.branch.is_some() => Err(store::cut_off()),
            None => Box::pin(self.start_recorder()).await,
        }
    }

    /// Whether a job needs a committer that has died. Only a new cell brings another.
    pub(super) fn needs_new_committer(&self, job: &Job) -> Result<bool> {
        let has_died = self.record.branch.is_some() && self.keeper().is_some_and(Peer::is_closed);
        if !has_died || !(is_of_history(job.action.name()) || self.must_make_step(job)) {
            return Ok(false);
        }
        if self.is_writing() {
            let next = "Send it again once the running command has ended.";
            return Err(Error::new(Code::Busy, "the branch's committer has died", next));
        }
        Ok(true)
    }

    /// Sends a request of the host's own, and does not wait for its reply.
    pub(super) fn tell_keeper<C: Call>(&self, action: C) {
        drop(self.keeper().map(|keeper| keeper.call(action)));
    }

    pub(super) async fn ask_keeper<C: Call>(&mut self, action: C) -> Result<C::Result> {
        let answer = self.wake_keeper().await?.call(action);
        match self.await_keeper(answer, KEEPER_TIME).await {
            Some(Err(error)) if error.is(Code::Disconnected) => Err(self.keeper_died().await),
            Some(answered) => answered,
            None => Err(self.keeper_is_late()),
        }
    }

    /// Waits for an answer, and passes execd's replies on meanwhile. `None` if time runs out or the host is stopping.
    pub(super) async fn await_keeper<T>(
        &mut self,
        answer: impl Future<Output = T>,
        time: Duration,
    ) -> Option<T> {
        let host = self.host.clone();
        let waiting = async {
            tokio::select! {
                biased;
                answered = timeout(time, answer) => answered.ok(),
                () = host.reaches(Life::Draining) => None,
            }
        };
        self.relaying(waiting).await
    }

    pub(super) fn keeper_is_late(&self) -> Error {
        match self.host.is_serving() {
            true => Error::new(Code::Busy, "recording the history takes too long", "Try again."),
            false => store::stopping(),
        }
    }

    /// Clears up after a keeper whose channel has closed, and says what happened.
    pub(super) async fn keeper_died(&mut self) -> Error {
        if self.record.branch.is_some() {
            return store::cut_off();
        }
        let message = format!("the recorder of the history {}", self.stop_recorder().await);
        let name = &self.record.name;
        let next = format_args!(
            "Try again; if it lasts, delete the history with `execctl -w {name} --no-history ls`."
        );
        Error::new(Code::Io, message, next).with_retry(Retry::Later)
    }

    /// Has the keeper perform an action about history.
    pub(super) async fn pass_to_keeper(&mut self, job: Job, reservation: Option<Reservation>) {
        let (name, has_effects) = (job.action.name(), is_recorded(&job.action));
        let intended = async {
            // A keeper that cannot start must give a refusal, and not an unknown outcome.
            if has_effects {
                self.ask_keeper(Hello {}).await?;
            }
            Ok((self.wake_keeper().await?, self.intend(&job, reservation.as_ref()).await?))
        };
        let (keeper, intent) = match intended.await {
            Ok(intended) => intended,
            Err(error) => return job.refuse(error),
        };
        let answer = keeper.send(Request {
            id: if has_effects { job.id.clone() } else { fresh_id() },
            umask: job.umask,
            protected_settings: self.cell().map(|cell| cell.protected_settings().into()).unwrap_or_default(),
            action: Some(job.action.clone()),
            ..Request::default()
        });
        let answered = match has_effects {
            // Giving up would let a command start on half a rewind.
            true => self.relaying(answer).await,
            false => match self.await_keeper(answer, KEEPER_TIME).await {
                Some(answered) => answered,
                None => return job.refuse(self.keeper_is_late()),
            },
        };
        if let (Action::Rewind(_), Some(relay)) = (&job.action, self.lifecycle.cell_mut()) {
            if self.record.branch.is_some() { relay.cell.outdate() } else { relay.cell.home_changed() }
        }
        let id = job.id.clone();
        let pending = Pending { first: job, joined: Vec::new(), reservation, intent, sent: true, arrival: 0 };
        let Some(outcome) = answered.ok().filter(|it| it.answers().is_none_or(|answered| answered == name))
        else {
            return self.on_keeper_lost(pending).await;
        };
        if let Outcome::History(HistoryResult { usage: Some(usage), .. }) = &outcome {
            self.history_usage = *usage;
            self.publish();
        }
        self.finish((pending, Reply::new(id, name, outcome))).await;
    }

    /// The next keeper puts a half-made rewind right, and its receipt settles the id.
    async fn on_keeper_lost(&mut self, pending: Pending) {
        let (id, error) = (pending.first.id.clone(), self.keeper_died().await);
        if pending.first.resent && pending.intent.is_none() {
            return pending.first.refuse(error);
        }
        self.on_unanswered(pending, "the keeper of the history died").await;
        let Some(intent) = self.unsettled.get(&id).cloned() else { return };
        if self.record.branch.is_some() {
            self.wind_down(Duration::ZERO).await;
            self.lifecycle.state = State::Restarting(Instant::now());
        } else {
            let _ = self.recall(intent).await;
        }
    }
}

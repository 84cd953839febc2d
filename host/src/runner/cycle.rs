//! A cell's life: started, recovered, wound down, and brought back when it dies.

use std::path::PathBuf;
use std::time::Duration;

use execd_policy::DevIno;
use execd_proto::{Action, Error, Forget, Hello, Kill, Kind, Output, Result, StoppedBy, Wait};
use execd_sandbox::order::{BranchSpec, FrozenSpec, Spec};
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::time::Instant;

use super::job::{is_command, is_of_history};
use super::lifecycle::State;
use super::relay::{Relay, unhealthy};
use super::{Event, Runner, RunnerMessage};
use crate::cell::Cell;
use crate::store::{self, Frozen, Setup, Who};
use crate::temporary::Until;

/// How long killed commands and file actions get to report their end.
const LAST_RESULTS: Duration = Duration::from_secs(5);
/// Readers of a command's output are then served until they pause for `READ_PAUSE`, and for at most `LAST_READS`.
const READ_PAUSE: Duration = Duration::from_millis(100);
const LAST_READS: Duration = Duration::from_secs(2);

impl Runner {
    /// Builds a cell, and settles the intents that earlier ones left. No cell may be running.
    pub async fn launch(&mut self, review_only: bool) -> Result<()> {
        // One that ran alone may have another policy.
        self.stop_recorder().await;
        let _room = self.host.store.disk_reserve.lend_if_full();
        let (setup, journal) = (&self.record.setup, self.host.state.folder(self.record.key).join("journal"));
        let launched = self.start_cell(setup, journal, self.home(setup)).await;
        let recovered = match launched {
            Ok(cell) => self.recover(cell, review_only).await,
            Err(error) => Err(error),
        };
        let (workspace, owner) = (&self.record.name, self.record.owner.uid);
        if let Err(error) = &recovered {
            tracing::warn!(workspace, owner, why = ?error.message, "a cell did not start");
            self.lifecycle.last_failure = error.message.clone();
        } else {
            tracing::debug!(workspace, owner, "a cell started");
            self.check_idle_later(Instant::now());
        }
        self.publish();
        recovered
    }

    /// Where the private home of `setup` is kept. A branch has its workspace's.
    pub fn home(&self, setup: &Setup) -> PathBuf {
        self.host.state.folder(self.record.workspace_key()).join(format!("home-{}", setup.home))
    }

    async fn start_cell(&self, setup: &Setup, journal: PathBuf, home: PathBuf) -> Result<Cell> {
        self.host.config.admit(setup.backend)?;
        let _turn = self.account.slow_work.acquire().await;
        if !self.host.is_serving() {
            return Err(store::stopping());
        }
        let spec = Spec { branch: self.branch_spec(), ..self.spec(setup, journal, home) };
        let spent = spec.spent.clone();
        let launched = Cell::launch(&self.host.config.launcher, &self.host.homes, spec).await;
        self.host.throw_away(&spent);
        launched
    }

    pub(super) fn spec(&self, setup: &Setup, journal: PathBuf, home: PathBuf) -> Spec {
        Spec {
            backend: setup.backend,
            spent: journal.with_file_name("spent").into(),
            owner: self.record.owner.clone(),
            policy: setup.policy.clone(),
            granted: self.granted_with(setup).0.writable().cloned().collect(),
            wanted: Vec::new(),
            journal: journal.into(),
            private: setup
                .policy
                .image
                .as_ref()
                .map_or(home.clone(), |it| home.join("roots").join(&it.id))
                .into(),
            host_paths: self.host.host_paths.clone(),
            branch: None,
            cgroup: None,
        }
    }

    async fn recover(&mut self, cell: Cell, review_only: bool) -> Result<()> {
        let cell = Relay::new(cell).into();
        self.lifecycle.state = State::Running { cell, since: Instant::now(), idle_check: None, review_only };
        // This notes the device that the directory is on, for later checks.
        if let Some(found) = DevIno::cached(&self.record.setup.policy.root) {
            self.serves(found);
        }
        if let Err(error) = self.open_network().await {
            self.end_cell().await;
            return Err(error);
        }
        let mut healthy = self.ask(Hello {}).await.is_ok();
        // execd has put them back, or else they may be what keeps a cell from starting.
        self.host.drop_saved_tmp(self.record.key);
        for intent in self.unsettled.clone().into_values() {
            let is_keepers = is_of_history(&intent.entry.action);
            match OptionFuture::from(healthy.then(|| self.recall(intent))).await {
                // No command may see half a rewind.
                Some(Err(error)) if is_keepers => {
                    self.end_cell().await;
                    return Err(error);
                }
                recalled => healthy = matches!(recalled, Some(Ok(_))),
            }
        }
        if self.lease.is_some() || !self.granted_with(&self.record.setup).0.is_empty() {
            healthy = healthy && self.apply_grants().await.is_ok();
        }
        if !healthy {
            return Err(unhealthy(&self.end_cell().await));
        }
        // A new fork has touched nothing, and need not wait for its committer to read the layers.
        let is_fork = self.record.branch.iter().flat_map(|it| &it.frozen).any(|it| it.fork.is_some());
        if let Some(committer) = self.relay().and_then(|relay| relay.cell.committer.as_ref())
            && !(self.is_provisional && is_fork)
        {
            committer.note().await;
        }
        if self.unsettled.is_empty() {
            self.notify(Forget { ids: Vec::new(), all: true }).await;
        }
        Ok(())
    }

    /// Checks that `setup` works, by starting a trial cell with a scratch journal and home.
    pub async fn prove(&self, setup: &Setup, dry_run: bool) -> Result<()> {
        let mut setup = setup.clone();
        // Protecting git would make a missing hooks directory, and a dry run must change nothing.
        setup.policy.writable_git_config |= dry_run;
        let scratch = self.scratch();
        let proved = match self.start_cell(&setup, scratch.join("journal"), scratch.join("home")).await {
            Ok(cell) => Relay::health_check(cell).await,
            Err(error) => Err(error),
        };
        store::discard(scratch).await;
        proved
    }

    pub fn scratch(&self) -> PathBuf {
        self.host.state.folder(self.record.key).join("scratch")
    }

    /// Where a branch's cell is kept.
    pub fn branch_spec(&self) -> Option<BranchSpec> {
        let branch = self.record.branch.as_ref()?;
        let at = |name| self.host.state.folder(self.record.key).join(name).into();
        // These names are on disk.
        let (layers, committer, holds_git) = (at("layers"), at("clerk"), at("holds-git"));
        let dir = self.host.state.frozen(branch.base).into();
        let frozen = branch.frozen.clone().map(|Frozen { layer, pinned, fork }| FrozenSpec {
            dir,
            name: layer,
            pinned,
            fork,
        });
        Some(BranchSpec { layers, committer, holds_git, frozen, shared_limits: branch.shared_limits })
    }

    /// Has a cell started later, if one should be running and none is.
    pub fn schedule_restart(&mut self) {
        if self.record.running && self.host.is_serving() {
            self.lifecycle.restart_later(Instant::now());
        }
    }

    /// Clears up after a cell that died or misbehaved.
    pub(super) async fn on_death(&mut self) {
        self.lifecycle.died(Instant::now());
        self.lifecycle.last_failure = format!("execd {}", self.end_cell().await);
        tracing::warn!(workspace = self.record.name, owner = self.record.owner.uid, why = ?self.lifecycle.last_failure, "a cell died");
        self.audit(Who::host(), "died", &self.lifecycle.last_failure).await;
        if !self.record.named && !self.unsettled.is_empty() {
            // One restart, so that execd recovers its half-made change from the journal.
            self.lifecycle.state = State::Restarting(Instant::now());
        }
        self.schedule_restart();
        self.publish();
    }

    /// Ends the cell at once, and says how execd ended.
    ///
    /// Its future is large, and unboxed each of its many callers would have a copy on the stack.
    pub fn end_cell(&mut self) -> BoxFuture<'_, String> {
        Box::pin(self.take_down())
    }

    async fn take_down(&mut self) -> String {
        self.end_marks();
        self.host.temporary.end(self.place(), |until| matches!(until, Until::Ends(_) | Until::Answered(_)));
        // The last step must not take in the removal of the placeholders.
        self.flush_recorder().await;
        let Some(relay) = self.lifecycle.stop() else {
            self.stop_recorder().await;
            return String::new();
        };
        let Relay { mut cell, pending, broken, network, .. } = *relay;
        drop(network);
        if self.is_provisional {
            cell.dismiss_committer().await;
        }
        let ended = cell.end().await;
        let why = broken.filter(|why| !why.is_empty()).map_or(ended, |why| format!("{why}, and was killed"));
        // Newest first: each retry is pushed to the front of `deferred`, which restores the order.
        let mut pending: Vec<_> = pending.into_values().collect();
        pending.sort_by_key(|pending| std::cmp::Reverse(pending.arrival));
        for pending in pending {
            self.on_unanswered(pending, &format!("execd {why}")).await;
        }
        self.stop_recorder().await;
        why
    }

    /// Ends the cell in order: commands get `grace` to finish and are then killed, so that each has a true result.
    pub async fn wind_down(&mut self, grace: Duration) {
        self.stop_for(StoppedBy::Unspecified, grace).await;
    }

    /// The same, for a reason that those results give.
    pub async fn stop_for(&mut self, why: StoppedBy, grace: Duration) {
        let commands = |this: &Self| -> Vec<String> {
            let pending = this.relay().into_iter().flat_map(|relay| &relay.pending);
            pending.filter(|(_, it)| is_command(&it.first.action)).map(|(id, _)| id.clone()).collect()
        };
        let settled = |this: &Self| {
            this.relay().into_iter().flat_map(|it| it.pending.values()).all(|it| it.intent.is_none())
        };
        let had_commands = !commands(self).is_empty();

        self.serve_until(Instant::now() + grace, settled).await;
        // Whoever waits for a detached command gets its ending too.
        let mut killed = commands(self);
        killed.extend(self.followed().filter(|_| why != StoppedBy::Unspecified).cloned());
        killed.sort();
        killed.dedup();
        let had_commands = had_commands || !killed.is_empty();
        self.lifecycle.cell_mut().into_iter().for_each(|relay| relay.stopped = (killed.clone(), why));
        for command in killed {
            self.notify(Kill { command, ..Kill::default() }).await;
        }
        self.serve_until(Instant::now() + LAST_RESULTS, settled).await;
        if had_commands {
            self.last_used = Instant::now();
        }
        let last_read = Instant::now() + LAST_READS;
        while had_commands && self.is_live() && Instant::now() < last_read.min(self.last_used + READ_PAUSE) {
            self.serve_until(self.last_used + READ_PAUSE, |_| false).await;
        }
        self.end_cell().await;
    }

    /// The commands whose end or output a client is waiting for.
    fn followed(&self) -> impl Iterator<Item = &String> {
        let pending = self.relay().into_iter().flat_map(|relay| relay.pending.values());
        pending.filter_map(|it| match &it.first.action {
            Action::Wait(Wait { command, .. }) | Action::Output(Output { command, .. }) => Some(command),
            _ => None,
        })
    }

    /// Passes on replies, and the requests that running commands need in order to finish. All else waits.
    async fn serve_until(&mut self, deadline: Instant, done: impl Fn(&Self) -> bool) {
        while self.is_live() && !done(self) && Instant::now() < deadline {
            match self.next_event(Some(deadline)).await {
                Event::Frame(Some(answered)) => self.finish(answered).await,
                Event::Frame(None) => {}
                Event::Message(Some(RunnerMessage::Act(job)))
                    if job.action.kind() == Kind::Repeatable
                        && self.takes_actions()
                        && !self.awaits_deferred(&job) =>
                {
                    self.last_used = Instant::now();
                    match self.protect(&job).await {
                        Ok(()) => self.forward(*job, None).await,
                        Err(error) => job.refuse(error),
                    }
                }
                Event::Message(Some(message)) => self.deferred.push_back(message),
                Event::Message(None) | Event::Timer => return,
            }
        }
    }

    fn is_live(&self) -> bool {
        self.relay().is_some_and(|relay| !relay.is_broken())
    }

    /// Whether a job must keep its place behind one of its connection's that is waiting.
    fn awaits_deferred(&self, job: &super::Job) -> bool {
        let is_ahead = |it: &_| matches!(it, RunnerMessage::Act(earlier) if earlier.shares_connection(job));
        self.deferred.iter().any(is_ahead)
    }

    /// Ends the cell without updating the baseline, when no command has run in it or its work is not kept.
    pub async fn end_decided_cell(&mut self) {
        if let Some(relay) = self.lifecycle.cell_mut() {
            relay.cell.dismiss_committer().await;
        }
        self.end_cell().await;
    }

    /// Deletes the folder and the ids, and from now on refuses all with `answer`. `gc` removes what a failure leaves.
    pub async fn vanish(&mut self, answer: Error) {
        self.lifecycle.state = State::Ended(answer);
        if self.record.branch.is_none() && self.record.setup.policy.has_own_directory() {
            store::discard(self.host.state.own_directory(self.record.key)).await;
        }
        store::discard(self.host.state.folder(self.record.key)).await;
        let _ = self.host.store.drop_scope(self.record.scope()).await;
    }
}

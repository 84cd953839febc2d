//! A cell's life: started, recovered, wound down, and brought back when it dies.

use std::path::PathBuf;
use std::time::Duration;

use execd_proto::{BranchState, Code, Error, Forget, Hello, Kill, Kind, Reply, Result};
use tokio::time::Instant;

use super::actions::{is_command, unknown};
use super::relay::{Relay, unhealthy};
use super::{Event, Message, Supervisor};
use crate::access::Who;
use crate::cell::{Cell, Spec};
use crate::place::Sighting;
use crate::remove;
use crate::store::{self, BranchRecord, Setup};

/// The wait before a restart doubles from the first of these to the second. After a long life there is none.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(30));
const LONG_LIFE: Duration = Duration::from_secs(10);
/// How long killed commands and file actions get to report their end.
const LAST_RESULTS: Duration = Duration::from_secs(5);
/// Readers of a command's output are served until they pause for the first of these, or for the second in all.
const LAST_READS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(2));

impl Supervisor {
    /// Picks up where the last host left off.
    pub(super) async fn resume(&mut self) {
        match self.host.store.intents(self.record.scope()).await {
            Ok(intents) => {
                for intent in intents.into_iter().filter(|intent| !intent.is_hosts()) {
                    if intent.provable {
                        self.unsettled.insert(intent.entry.id.clone(), intent);
                    } else {
                        let reply = Reply::new(intent.entry.id.clone(), &intent.entry.action, unknown());
                        self.settle(intent, &reply).await;
                    }
                }
            }
            // Without them an action could run twice.
            Err(error) => self.ended = Some(error),
        }
        let _ = self.settle_decision().await;
        self.tidy().await;
        self.mid_rebuild = self.rebuild_journal().symlink_metadata().is_ok();
        let may_run = self.ended.is_none() && self.recover_rebuild().await.is_ok();
        // A half-made change is put right now, not when the workspace is next used.
        let decided = self.record.branch.as_ref().is_some_and(BranchRecord::is_decided);
        if may_run && !decided && (self.record.running || !self.unsettled.is_empty()) {
            self.start_or_retry().await;
        }
        self.publish();
    }

    /// Has a cell running for an action, if the workspace may run.
    pub(super) async fn wake(&mut self) -> Result<()> {
        self.check_may_run().await?;
        self.launch().await
    }

    pub(super) async fn check_may_run(&mut self) -> Result<()> {
        self.recover_rebuild().await?;
        let may_run = if self.record.branch.is_some() {
            self.settle_decision().await?;
            self.require(BranchState::Open)?;
            let may_run = self.follow_base().await?;
            // What the branch keeps hidden may not go with what the present policy makes writable.
            self.record.setup.view.check_guards()?;
            may_run
        } else {
            self.record.running || !self.record.named
        };
        if !may_run {
            let next = format_args!("Have its owner run `execctl workspace start {}`.", self.record.name);
            return Err(Error::new(Code::WrongPhase, "the workspace is stopped", next));
        }
        self.only_for_review = false;
        Ok(())
    }

    /// Builds the cell, unless there is one, and settles what earlier ones left open.
    pub(super) async fn launch(&mut self) -> Result<()> {
        if self.relay.is_some() {
            return Ok(());
        }
        if self.record.branch.is_some() {
            self.only_for_review = !self.follow_base().await?;
        } else {
            // No command may see half a commit.
            self.host.settle_branches(self.record.key).await?;
            let _ = self.host.store.write(|change| change.note_use(self.record.key)).await;
        }
        let _room = self.host.store.reserve.lend_if_full();
        let (setup, journal) = (&self.record.setup, self.host.state.folder(self.record.key).join("journal"));
        let launched = self.start_cell(setup, journal, self.home(setup)).await;
        let recovered = match launched {
            Ok(cell) => self.recover(cell).await,
            Err(error) => Err(error),
        };
        let (workspace, owner) = (&self.record.name, self.record.owner.uid);
        if let Err(error) = &recovered {
            tracing::warn!(workspace, owner, why = ?error.message, "a cell did not start");
            self.last_failure = error.message.clone();
        } else {
            tracing::debug!(workspace, owner, "a cell started");
            self.alarm = self.idle_alarm();
        }
        self.publish();
        recovered
    }

    /// Where the private home of `setup` is kept. A branch has its workspace's.
    pub(super) fn home(&self, setup: &Setup) -> PathBuf {
        self.host.state.folder(self.record.workspace_key()).join(format!("home-{}", setup.home))
    }

    async fn start_cell(&self, setup: &Setup, journal: PathBuf, home: PathBuf) -> Result<Cell> {
        self.host.config.admit(setup.backend)?;
        let _turn = self.account.slow_work.acquire().await;
        if !self.host.is_serving() {
            return Err(store::stopping());
        }
        let spent = journal.with_file_name("spent");
        let spec = Spec {
            backend: setup.backend,
            spent: spent.clone().into(),
            owner: self.record.owner.clone(),
            view: setup.view.clone(),
            granted: setup.granted.writable().cloned().collect(),
            journal: journal.into(),
            private: home.into(),
            secret: self.host.secret.clone(),
            branch: self.branch_spec(),
            cgroup: None,
        };
        let launched = Cell::launch(&self.host.config.launcher, &self.host.homes, spec).await;
        self.host.throw_away(&spent);
        launched
    }

    async fn recover(&mut self, cell: Cell) -> Result<()> {
        self.relay = Some(Relay::new(cell));
        // The first sighting says which device it is on.
        if let Some(found) = Sighting::cached(&self.record.setup.view.root) {
            self.serves(found);
        }
        if let Err(error) = self.open_network().await {
            self.end_cell().await;
            return Err(error);
        }
        let mut healthy = self.ask(Hello {}).await.is_ok();
        for intent in self.unsettled.clone().into_values() {
            healthy = healthy && self.recall(intent).await.is_ok();
        }
        if !self.record.setup.granted.is_empty() {
            healthy = healthy && self.apply_grants().await.is_ok();
        }
        if !healthy {
            return Err(unhealthy(&self.end_cell().await));
        }
        if let Some(clerk) = self.relay.as_ref().and_then(|relay| relay.cell.clerk.as_ref()) {
            clerk.note().await;
        }
        if self.unsettled.is_empty() {
            self.tell(Forget { ids: Vec::new(), all: true }).await;
        }
        Ok(())
    }

    /// Sees that a cell built from `setup` works, on scratch state and beside the live one.
    pub(super) async fn prove(&self, setup: &Setup, dry_run: bool) -> Result<()> {
        let mut setup = setup.clone();
        // Sealing would make the hooks directory if it is missing.
        setup.view.writable_git_config |= dry_run;
        let scratch = self.scratch();
        let proved = match self.start_cell(&setup, scratch.join("journal"), scratch.join("home")).await {
            Ok(cell) => Relay::greet(cell).await,
            Err(error) => Err(error),
        };
        remove::discard(scratch).await;
        proved
    }

    pub(super) fn scratch(&self) -> PathBuf {
        self.host.state.folder(self.record.key).join("scratch")
    }

    async fn start_or_retry(&mut self) {
        let started = self.recover_rebuild().await.is_ok() && self.launch().await.is_ok();
        if !started {
            self.schedule_restart();
        } else if self.record.named && !self.record.running {
            self.end_cell().await;
        }
    }

    pub(super) fn schedule_restart(&mut self) {
        let should =
            self.record.running && !self.mid_rebuild && self.relay.is_none() && self.host.is_serving();
        if should {
            self.alarm = Some(Instant::now() + self.backoff);
            self.backoff = (self.backoff * 2).clamp(BACKOFF.0, BACKOFF.1);
        }
    }

    pub(super) async fn on_alarm(&mut self) {
        self.alarm = None;
        if self.relay.is_some() {
            self.stop_if_unused().await;
        } else if self.ended.is_none() {
            self.start_or_retry().await;
        }
        self.publish();
    }

    /// Clears up after a cell that died or misbehaved.
    pub(super) async fn bury(&mut self) {
        if self.relay.as_ref().is_some_and(|relay| relay.since.elapsed() > LONG_LIFE) {
            self.backoff = Duration::ZERO;
        }
        self.last_failure = format!("execd {}", self.end_cell().await);
        self.restarts += 1;
        tracing::warn!(workspace = self.record.name, owner = self.record.owner.uid, why = ?self.last_failure, "a cell died");
        self.note(Who::host(), "died", &self.last_failure).await;
        if !self.record.named && !self.unsettled.is_empty() {
            // Once, so that its half-made change is put right.
            self.alarm = Some(Instant::now());
        }
        self.schedule_restart();
        self.publish();
    }

    /// Ends the cell at once, and says how execd ended.
    pub(super) async fn end_cell(&mut self) -> String {
        self.alarm = None;
        let Some(Relay { cell, pending, broken, .. }) = self.relay.take() else { return String::new() };
        let ended = cell.end().await;
        let why = broken.filter(|why| !why.is_empty()).map_or(ended, |why| format!("{why}, and was killed"));
        // Each that is sent again goes to the front, so the last goes first.
        let mut pending: Vec<_> = pending.into_values().collect();
        pending.sort_by_key(|pending| std::cmp::Reverse(pending.place));
        for pending in pending {
            self.orphan(pending, &why).await;
        }
        why
    }

    /// Ends the cell in order: commands get `grace` to finish and are then killed, so that each has a true result.
    pub(super) async fn wind_down(&mut self, grace: Duration) {
        let commands = |this: &Self| -> Vec<String> {
            let pending = this.relay.iter().flat_map(|relay| &relay.pending);
            pending.filter(|(_, it)| is_command(&it.first.action)).map(|(id, _)| id.clone()).collect()
        };
        let settled =
            |this: &Self| this.relay.iter().flat_map(|it| it.pending.values()).all(|it| it.intent.is_none());
        let had_commands = !commands(self).is_empty();

        self.serve_until(Instant::now() + grace, settled).await;
        for command in commands(self) {
            self.tell(Kill { command, ..Kill::default() }).await;
        }
        self.serve_until(Instant::now() + LAST_RESULTS, settled).await;
        let last_read = Instant::now() + LAST_READS.1;
        while had_commands && self.is_live() && Instant::now() < last_read.min(self.last_used + LAST_READS.0)
        {
            self.serve_until(self.last_used + LAST_READS.0, |_| false).await;
        }
        self.end_cell().await;
    }

    /// Passes on replies, and the requests that running commands need in order to finish. All else waits.
    async fn serve_until(&mut self, deadline: Instant, done: impl Fn(&Self) -> bool) {
        while self.is_live() && !done(self) && Instant::now() < deadline {
            match self.next_event(Some(deadline)).await {
                Event::Frame(Some(answered)) => self.finish(answered).await,
                Event::Frame(None) => {}
                Event::Message(Some(Message::Act(job)))
                    if job.action.kind() == Kind::Repeatable && !self.awaits_deferred(&job) =>
                {
                    self.act(*job).await;
                }
                Event::Message(Some(message)) => self.deferred.push_back(message),
                Event::Message(None) | Event::Alarm => return,
            }
        }
    }

    fn is_live(&self) -> bool {
        self.relay.as_ref().is_some_and(|relay| !relay.is_broken())
    }

    /// Whether a job must keep its place behind one of its connection's that is waiting.
    fn awaits_deferred(&self, job: &super::Job) -> bool {
        self.deferred
            .iter()
            .any(|message| matches!(message, Message::Act(earlier) if earlier.shares_connection(job)))
    }

    pub(super) async fn retire(&mut self, grace: Duration) {
        self.wind_down(grace).await;
        self.ended = Some(store::stopping());
        self.host.registry.remove(&self.record);
    }
}

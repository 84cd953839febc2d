//! Creating, starting, stopping and destroying. Each does its work first and records it last, with its reply,
//! so that a crash on the way leaves the record as it was and the id free.

use std::time::Duration;

use execd_proto::{
    Call, Create, Destroy, Effect, Outcome, Phase, Reply, Result, Retry, SetHistory, Start, Stop, StoppedBy,
    Workspace,
};
use execd_sandbox::user::User;

use super::WorkspaceSupervisor;
use super::registry::destroyed;
use crate::crash;
use crate::runner::Supervisor;
use crate::store::{self, Change, Operation, Record, Who};

impl WorkspaceSupervisor {
    /// Makes the workspace exist. Until then only this supervisor knows of it.
    pub async fn create(&mut self, wanted: Record, operation: Operation) -> Result<Reply> {
        let created = self.adopt(wanted, &operation, Create::wrap).await;
        if created.is_err() || operation.dry_run {
            self.vanish().await;
        }
        created
    }

    /// Turns an on-demand workspace into the named one that is `wanted`, keeping its ids and private home.
    pub async fn take_name(&mut self, wanted: Record, operation: Operation) -> Result<Reply> {
        if self.in_use().await {
            return Err(self.in_use_error("without a name").await);
        }
        let Record { key, incarnation, setup, .. } = self.record().clone();
        let wanted = Record { key, incarnation, setup: setup.changed_to(wanted.setup)?, ..wanted };
        if !operation.dry_run {
            self.runner.end_idle_cell().await;
        }
        let created = self.adopt(wanted, &operation, Create::wrap).await;
        self.workspaces.unname(self.record());
        if !operation.dry_run {
            self.end_branch_cells().await;
        }
        created
    }

    pub async fn start(&mut self, caller: User, operation: Operation) -> Result<Reply> {
        self.runner.host.config.admit(self.record().setup.backend)?;
        self.recover_rebuild().await?;
        // The owner's groups may have changed since the last start.
        let is_owner = caller.uid == self.record().owner.uid;
        let owner = if is_owner && !self.runner.is_up() { caller } else { self.record().owner.clone() };
        let wanted = Record { running: self.record().named, owner, ..self.record().clone() };
        self.adopt(wanted, &operation, Start::wrap).await
    }

    /// Adopts the record `wanted`, with a cell if it calls for one, or stays as it was.
    async fn adopt(
        &mut self,
        wanted: Record,
        operation: &Operation,
        wrap: fn(Workspace) -> Outcome,
    ) -> Result<Reply> {
        let runs = wanted.running || !wanted.named;
        if operation.dry_run {
            self.runner.prove(&wanted.setup, true).await?;
            let phase = if runs { Phase::Running } else { Phase::Stopped }.into();
            return Ok(operation.reply(wrap(Workspace { phase, ..crate::runner::describe(&wanted) })));
        }
        let (before, ran) = (std::mem::replace(&mut self.runner.record, wanted), self.runner.is_up());
        let launched = if runs { self.launch().await } else { Ok(()) };
        crash::point("start:launched");
        let recorded = self.record_launch(launched, operation, wrap).await;
        crash::point("start:recorded");
        if recorded.is_err() {
            if !ran {
                self.runner.end_cell().await;
            }
            self.runner.record = before;
            self.runner.schedule_restart();
        }
        recorded
    }

    /// If the cell was `launched`, records the workspace and the operation's reply in one transaction.
    pub async fn record_launch(
        &self,
        launched: Result<()>,
        operation: &Operation,
        wrap: fn(Workspace) -> Outcome,
    ) -> Result<Reply> {
        launched?;
        let reply = operation.reply(wrap(self.runner.describe()));
        self.store().write(|change| self.record_with(change, operation, &reply)).await.map(|()| reply)
    }

    fn record_with(&self, change: &Change, operation: &Operation, reply: &Reply) -> rusqlite::Result<()> {
        change.save(self.record())?;
        operation.settle(change, Some(self.record()), reply)
    }

    /// The workspace as it would be in a phase that has no cell.
    fn describe_as(&self, phase: Phase) -> Workspace {
        Workspace { phase: phase.into(), pid: 0, ..self.runner.describe() }
    }

    pub async fn stop(&mut self, operation: Operation) -> Result<Reply> {
        if operation.dry_run {
            return Ok(operation.reply(Stop::wrap(self.describe_as(Phase::Stopped))));
        }
        self.runner.stop_for(StoppedBy::Stop, Duration::ZERO).await;
        self.runner.record.running = false;
        self.runner.holders.clear();
        let reply = operation.reply(Stop::wrap(self.runner.describe()));
        let record = |change: &Change| {
            self.record_with(change, &operation, &reply)?;
            change.stop_grants(self.key())
        };
        // It has stopped either way. If the disk is too full to record that, the next host starts it again.
        let _ = self.store().write_to_relieve(record).await;
        self.stop_branch_cells(StoppedBy::Stop).await;
        Ok(reply)
    }

    pub async fn set_history(&mut self, on: bool, operation: Operation) -> Result<Reply> {
        // Its journal would put the old setting back.
        self.recover_rebuild().await?;
        match (self.record().setup.history, on) {
            // Without a recorder every later action would be refused.
            (false, true) => drop(self.runner.start_recorder().await?),
            (_, false) => self.runner.delete_history().await?,
            (true, true) => {}
        }
        let was_on = std::mem::replace(&mut self.runner.record.setup.history, on);
        let reply = operation.reply(SetHistory::wrap(self.runner.describe()));
        let recorded =
            self.store().write_to_relieve(|change| self.record_with(change, &operation, &reply)).await;
        recorded.inspect_err(|_| self.runner.record.setup.history = was_on).map(|()| reply)
    }

    pub async fn destroy(&mut self, force: bool, operation: Operation) -> Result<Reply> {
        if !force {
            self.check_no_undecided_branch().await?;
        }
        let reply = operation.reply(Destroy::wrap(self.describe_as(Phase::Destroyed)));
        if !operation.dry_run {
            let record = |change: &Change, record: &Record| {
                change.mark_destroyed(record)?;
                operation.settle(change, Some(record), &reply)
            };
            self.erase(record).await?;
        }
        Ok(reply)
    }

    pub async fn collect(&mut self, dry_run: bool) -> Result<bool> {
        let unused =
            !self.record().named && self.check_no_undecided_branch().await.is_ok() && !self.in_use().await;
        if unused && !dry_run {
            self.erase(|_, _| Ok(())).await?;
            self.runner.audit(Who::host(), "gc", "destroyed").await;
        }
        Ok(unused)
    }

    async fn erase(&mut self, also: impl Fn(&Change, &Record) -> rusqlite::Result<()> + Sync) -> Result<()> {
        self.runner.stop_for(StoppedBy::Destroy, Duration::ZERO).await;
        if self.runner.has_unsettled() && self.launch().await.is_ok() {
            // The journal is about to go, and starting a cell has just recovered any half-made change from it.
            self.runner.end_cell().await;
        }
        self.find_rebuild();
        self.cancel_new_branches().await;
        // A commit under way ends first, one way or the other.
        let _ = self.workspaces.branches.settle(self.key()).await;
        self.stop_branch_cells(StoppedBy::Destroy).await;
        let branches = self.store().branches(self.key()).await?;
        let forget = |change: &Change| {
            branches.iter().try_for_each(|branch| change.forget_branch(branch.key))?;
            change.destroy(self.record())?;
            also(change, self.record())
        };
        let mut erased = self.store().write_to_relieve(forget).await;
        if erased.is_err() {
            // What fills the disk may be this very workspace's private home.
            store::discard(self.runner.home(&self.record().setup)).await;
            let again = self.store().write_to_relieve(forget).await;
            erased = again.map_err(|error| error.with_effect(Effect::Unknown).with_retry(Retry::Later));
        }
        erased.inspect_err(|_| self.runner.schedule_restart())?;
        crash::point("destroy:recorded");
        self.discard_branches(branches).await;
        self.vanish().await;
        self.store().disk_reserve.refill();
        Ok(())
    }

    async fn vanish(&mut self) {
        self.workspaces.unname(self.record());
        self.runner.vanish(destroyed(&self.record().name)).await;
        self.workspaces.remove(self.record());
    }
}

//! Committing, updating, aborting and undoing.
//!
//! What the committer does is recorded as under way before it is sent. Whatever dies then, the next committer's recovery
//! leaves the tree all old or all new, and its receipt tells which.

use std::time::Duration;

use execd_proto::BranchState::{Aborted, Committed, Committing, Open, Undoing, Undone};
use execd_proto::*;

use super::{BranchSupervisor, Decision, with_progress};
use crate::crash;
use crate::peer::Peer;
use crate::store::{BranchRecord, Change, Deciding, Operation};

impl BranchSupervisor {
    pub fn require(&self, state: BranchState) -> Result<()> {
        if self.branch.state == state { Ok(()) } else { Err(self.wrong_state()) }
    }

    fn wrong_state(&self) -> Error {
        let next =
            if self.branch.can_undo() { "Undo it, or create a new branch." } else { "Create a new branch." };
        let (code, what, next) = match self.branch.state {
            Open => (Code::WrongPhase, "has no commit to undo", "Abort it to throw its changes away."),
            Committed => (Code::AlreadySettled, "was committed", next),
            Aborted => (Code::AlreadySettled, "was aborted", next),
            Undone => (Code::AlreadySettled, "was committed and undone", next),
            _ => (Code::Busy, "is being committed or undone", "Send this again in a moment."),
        };
        Error::new(code, format_args!("the branch {:?} {what}", self.branch.name), next)
    }

    pub async fn carry_out(&mut self, (decision, operation): (Decision, Operation)) -> Result<Reply> {
        self.settle_decision().await?;
        // Recovery may just have finished this very request.
        if let Some(recorded) = operation.replay(self.store()).await? {
            return Ok(recorded);
        }
        match decision {
            Decision::Commit(request) => {
                self.require(Open)?;
                self.check_commit(&request).await?;
                let committer = self.remount().await?;
                self.transact(committer, Committing, request.into(), operation, None).await
            }
            Decision::Update(request) => {
                let committer = self.open_committer(true).await?;
                self.transact(committer, Open, request.into(), operation, None).await
            }
            Decision::Undo { request, replaces } => self.undo(request, replaces, operation).await,
            Decision::Abort { list_changes, keeps } => self.abort(list_changes, keeps, operation).await,
        }
    }

    /// Finds most refusals while the branch's commands still run, so that a typo or a conflict does not end them.
    async fn check_commit(&mut self, commit: &Commit) -> Result<()> {
        if !self.runner.has_work().await {
            return Ok(());
        }
        let committer = self.open_committer(true).await?;
        let checked =
            self.runner.relaying(committer.call(CheckCommit { commit: Some(commit.clone()) })).await;
        // Those commands can make a scan fail, which is no refusal.
        let is_refusal =
            |it: &Error| it.retry() != Retry::Later && !it.is(Code::Disconnected) && !it.is(Code::Io);
        checked.err().filter(is_refusal).map_or(Ok(()), Err)
    }

    /// A new mount has no command in it, and no stale view of the workspace.
    async fn remount(&mut self) -> Result<Peer> {
        self.runner.stop_for(StoppedBy::Decision, Duration::ZERO).await;
        self.committer().await
    }

    async fn undo(&mut self, request: Undo, replaces: Option<i64>, operation: Operation) -> Result<Reply> {
        match (self.branch.state, self.branch.can_undo()) {
            (Aborted, true) => {
                let undone = UndoResult { earlier: self.branch.has_commit.into(), ..UndoResult::default() };
                self.reopen(self.branch.clone(), undone, replaces, &operation).await
            }
            (Open | Committed, true) => {
                let committer = self.remount().await?;
                self.transact(committer, Undoing, request.into(), operation, replaces).await
            }
            (Committed, false) => {
                let message = format_args!("nothing was kept to undo the commit of {:?}", self.branch.name);
                Err(Error::new(Code::NotFound, message, "Put the files back from git, or from a backup."))
            }
            _ => Err(self.wrong_state()),
        }
    }

    /// Has the committer perform `action` once, while the branch is in `state`.
    async fn transact(
        &mut self,
        committer: Peer,
        state: BranchState,
        action: Action,
        operation: Operation,
        replaces: Option<i64>,
    ) -> Result<Reply> {
        let (id, was_open) = (fresh_id(), self.branch.state == Open);
        let deciding = Some(Deciding { id: id.clone(), operation: operation.clone(), was_open });
        let branch = BranchRecord { state, deciding, ..self.branch.clone() };
        self.store()
            .write(|change| change.save_branch(&branch).and_then(|()| operation.intend(change)))
            .await?;
        self.set_branch(branch);
        crash::point("commit:intended");

        let reply = committer.send(Request { id, action: Some(action), ..Request::default() });
        let outcome = self.runner.relaying(with_progress(&self.status, &committer, reply)).await;
        self.runner.last_used = tokio::time::Instant::now();
        crash::point("commit:applied");
        match outcome {
            Ok(outcome) => self.conclude(outcome, replaces).await,
            Err(_) => self.recall_decision().await,
        }
    }

    /// Settles a commit, undo or update that was cut off, if there is one.
    pub async fn settle_decision(&mut self) -> Result<()> {
        if self.branch.deciding.is_some() {
            self.recall_decision().await?;
        }
        Ok(())
    }

    async fn recall_decision(&mut self) -> Result<Reply> {
        match self.branch.state {
            // Commands run during an update.
            Open => self.runner.wind_down(Duration::ZERO).await,
            _ => self.runner.end_decided_cell().await,
        }
        let id = self.branch.deciding.as_ref().map(|deciding| deciding.id.clone()).unwrap_or_default();
        let recalled = async { self.committer().await?.call(Recall { id }).await };
        let recalled = recalled.await.map_err(|Error { message, next, .. }| {
            let message =
                format_args!("a commit, undo or update was cut off, and cannot be put right yet: {message}");
            // Nothing is recorded for this answer: the same id gets the true one once recovery has run.
            Error::new(Code::OutcomeUnknown, message, next)
                .with_retry(Retry::Later)
                .with_effect(Effect::Unknown)
        })?;
        let no_effect = || Error::new(Code::Busy, "it was cut off, and changed nothing", "Send it again.");
        let outcome = match Reply::decode(recalled.reply) {
            Ok(reply) => reply.result.unwrap_or_else(|| Outcome::Error(no_effect())),
            Err(_) => Outcome::Error(Error::outcome_unknown("its record cannot be read")),
        };
        self.conclude(outcome, None).await
    }

    /// Records what came of the work under way. If that fails it stays under way, and the committer's receipt settles
    /// it later.
    async fn conclude(&mut self, mut outcome: Outcome, replaces: Option<i64>) -> Result<Reply> {
        let mut branch = self.branch.clone();
        let Deciding { operation, was_open, .. } =
            branch.deciding.take().ok_or_else(|| Error::internal("nothing is being decided"))?;
        if matches!(outcome, Outcome::Commit(_) | Outcome::Undo(_)) {
            // The workspace and its home have changed beneath the overlays.
            self.runner.cell().into_iter().for_each(|cell| cell.home_changed());
            self.runner.end_decided_cell().await;
        }
        branch.state = match (branch.state, &mut outcome) {
            (Committing, Outcome::Commit(committed)) => {
                if let Some(changes) = &mut committed.changes {
                    changes.not_held = branch.describe().not_held;
                }
                branch.has_commit = committed.no_undo.is_empty();
                branch.has_work = branch.has_commit || committed.remaining > 0;
                if committed.remaining > 0 { Open } else { Committed }
            }
            (Undoing, Outcome::Undo(undone)) if branch.has_work => {
                branch.has_commit = undone.earlier > 0;
                let reopened = self.reopen(branch, undone.clone(), replaces, &operation).await;
                return Ok(reopened.unwrap_or_else(|_| operation.reply(outcome)));
            }
            (Undoing, Outcome::Undo(_)) => {
                branch.has_commit = false;
                Undone
            }
            (Undoing, _) if !was_open => Committed,
            (Undoing, Outcome::Error(error))
                if error.is(Code::NotFound) && !error.details.contains_key("path") =>
            {
                let message = format!("the branch {:?} has no commit to undo", branch.name);
                *error = Error::new(Code::WrongPhase, message, "Abort it to throw its changes away.");
                branch.has_commit = false;
                Open
            }
            (_, Outcome::UpdateBranch(updated)) if updated.unresolved.is_empty() => {
                branch.behind.clear();
                Open
            }
            _ => Open,
        };
        let reply = operation.reply(outcome);
        if self.record_decision(branch, None, &operation, &reply).await.is_ok() {
            crash::point("commit:recorded");
            self.retire().await;
        }
        Ok(reply)
    }

    async fn abort(&mut self, list_changes: bool, wants_kept: bool, operation: Operation) -> Result<Reply> {
        self.require(Open)?;
        if self.runner.has_work().await {
            self.runner.stop_for(StoppedBy::Decision, Duration::ZERO).await;
        }
        let mut changes = None;
        if list_changes && let Ok(committer) = self.open_committer(true).await {
            let (page, not_held) =
                (committer.call(Changes::default()).await, self.branch.describe().not_held);
            changes = page.ok().map(|page| ChangesResult { cursor: String::new(), not_held, ..page });
        }
        // A branch that is seen to hold nothing must not stand in the way of undoing an earlier one of its name.
        let wants_kept = wants_kept && !changes.as_ref().is_some_and(|it| it.is_empty() && it.hidden == 0);
        let has_work = wants_kept && !self.store().disk_reserve.is_scarce();
        if has_work {
            self.runner.end_cell().await;
        }
        let no_undo = if wants_kept && !has_work { "the host's disk is nearly full" } else { "" };
        let reply = operation.reply(Abort::wrap(AbortResult { changes, no_undo: no_undo.into() }));
        let aborted = BranchRecord { state: Aborted, has_work, ..self.branch.clone() };
        self.record_decision(aborted, None, &operation, &reply).await?;
        self.retire().await;
        Ok(reply)
    }

    /// Records the branch and the reply in one transaction, which also forgets the branch that it `replaces`.
    pub async fn record_decision(
        &mut self,
        mut branch: BranchRecord,
        replaces: Option<i64>,
        operation: &Operation,
        reply: &Reply,
    ) -> Result<()> {
        if matches!(reply.result, Some(Outcome::Commit(_) | Outcome::Abort(_))) {
            branch.decision = self.store().next_decision(branch.base).await?;
        }
        if branch.is_decided() {
            branch.behind.clear();
        }
        let record = |change: &Change| {
            replaces.map_or(Ok(()), |key| change.forget_branch(key))?;
            change.save_branch(&branch)?;
            operation.settle(change, Some(&self.runner.record), reply)
        };
        self.store().write_to_relieve(record).await?;
        self.set_branch(branch);
        Ok(())
    }

    /// If the branch has just been decided, frees what it and older ones no longer need.
    async fn retire(&mut self) {
        if self.branch.is_decided() {
            self.clean_up().await;
            self.branches.trim_later(self.branch.base);
        }
    }

    /// Frees what a decided branch does not need for an undo.
    pub async fn clean_up(&mut self) {
        let Some(spec) = self.runner.branch_spec().filter(|_| self.branch.is_decided()) else { return };
        self.runner.end_decided_cell().await;
        let host = &self.runner.host;
        host.drop_saved_tmp(self.branch.key);
        if !self.branch.can_undo() {
            host.throw_away(&host.state.folder(self.branch.key));
        } else if !self.branch.has_work {
            host.throw_away(&spec.layers);
        }
    }
}

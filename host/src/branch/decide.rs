//! Committing, undoing and aborting a branch.
//!
//! A commit or undo is recorded as under way before it is sent to the committer. Whatever dies then, the next committer's
//! recovery leaves the tree all old or all new, and tells which.

use std::sync::Arc;
use std::time::Duration;

use execd_proto::*;
use tokio::time::Instant;

use super::{BranchSupervisor, gone};
use crate::outbox::Outbox;
use crate::peer::Peer;
use crate::runner::Supervisor;
use crate::store::{BranchRecord, Change, Deciding, Operation};
use crate::{crash, lock};

const PROGRESS_EVERY: Duration = Duration::from_millis(100);

impl BranchSupervisor {
    pub fn require(&self, state: BranchState) -> Result<()> {
        let BranchRecord { name, state: actual, .. } = &self.branch;
        let (code, what, next) = match actual {
            _ if *actual == state => return Ok(()),
            BranchState::Open => {
                (Code::WrongPhase, "has not been committed", "Abort it to throw its changes away.")
            }
            BranchState::Committed => {
                (Code::AlreadySettled, "was committed", "Undo it, or create a new branch.")
            }
            BranchState::Aborted => (Code::AlreadySettled, "was aborted", "Create a new branch."),
            BranchState::Undone => (Code::AlreadySettled, "was committed and undone", "Create a new branch."),
            _ => (Code::Busy, "is being committed or undone", "Send this again in a moment."),
        };
        Err(Error::new(code, format_args!("the branch {name:?} {what}"), next))
    }

    pub async fn committer_for(&mut self, holder: Arc<Outbox>) -> Result<Peer> {
        let committer = self.open_committer().await?;
        self.runner.hold(holder);
        Ok(committer)
    }

    pub async fn list_changes(&mut self, question: Changes) -> Result<ChangesResult> {
        let page = self.open_committer().await?.call(question).await;
        self.runner.last_used = Instant::now();
        page
    }

    async fn open_committer(&mut self) -> Result<Peer> {
        self.settle_decision().await?;
        self.require(BranchState::Open)?;
        self.runner.follow_directory().await?;
        if self.committer().await?.is_closed() {
            self.runner.wind_down(Duration::ZERO).await;
        }
        self.committer().await
    }

    async fn committer(&mut self) -> Result<Peer> {
        self.launch().await?;
        let committer = self.runner.cell().and_then(|cell| cell.committer.as_ref());
        Ok(committer.ok_or_else(|| Error::internal("the branch has no committer"))?.peer.clone())
    }

    pub async fn decide(
        &mut self,
        from: BranchState,
        state: BranchState,
        action: Action,
        operation: Operation,
    ) -> Result<Reply> {
        self.settle_decision().await?;
        // Recovery may just have finished this very request.
        if let Some(recorded) = operation.replay(self.store()).await? {
            return Ok(recorded);
        }
        self.require(from)?;
        // A new mount has no command in it, and no stale view of the workspace.
        self.runner.wind_down(Duration::ZERO).await;
        let committer = self.committer().await?;
        let id = fresh_id();
        let deciding = Some(Deciding { id: id.clone(), operation: operation.clone() });
        let branch = BranchRecord { state, deciding, ..self.branch.clone() };
        self.store()
            .write(|change| change.save_branch(&branch).and_then(|()| operation.intend(change)))
            .await?;
        self.set_branch(branch);
        crash::point("commit:intended");

        let reply = committer.send(Request { id, action: Some(action), ..Request::default() });
        let outcome = tokio::select! {
            reply = reply => reply.ok(),
            () = self.show_progress(&committer) => None,
        };
        crash::point("commit:applied");
        match outcome {
            Some(outcome) => self.conclude(outcome).await,
            None => self.recall_decision().await,
        }
    }

    /// Copies the committer's progress into the branch's status. It never returns.
    async fn show_progress(&self, committer: &Peer) {
        loop {
            tokio::time::sleep(PROGRESS_EVERY).await;
            let progress = committer.call(ShowBranch::default()).await.ok().and_then(|it| it.progress);
            lock(&self.status).progress = progress;
        }
    }

    /// Settles a commit or undo that was cut off, if there is one.
    pub async fn settle_decision(&mut self) -> Result<()> {
        if self.branch.deciding.is_some() {
            self.recall_decision().await?;
        }
        Ok(())
    }

    async fn recall_decision(&mut self) -> Result<Reply> {
        self.runner.end_decided_cell().await;
        let id = self.branch.deciding.as_ref().map(|deciding| deciding.id.clone()).unwrap_or_default();
        let recalled = async { self.committer().await?.call(Recall { id }).await };
        let recalled = recalled.await.map_err(|Error { message, next, .. }| {
            let message =
                format_args!("a commit or undo was cut off, and cannot be put right yet: {message}");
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
        self.conclude(outcome).await
    }

    /// Records what came of the decision under way.
    async fn conclude(&mut self, mut outcome: Outcome) -> Result<Reply> {
        let mut branch = self.branch.clone();
        let Deciding { operation, .. } =
            branch.deciding.take().ok_or_else(|| Error::internal("nothing is being decided"))?;
        branch.state = match (branch.state, &mut outcome) {
            (BranchState::Committing, Outcome::Commit(committed)) => {
                if let Some(changes) = &mut committed.changes {
                    changes.not_held = self.branch.describe().not_held;
                }
                BranchState::Committed
            }
            (BranchState::Undoing, Outcome::Undo(_)) => BranchState::Undone,
            (BranchState::Undoing, _) => BranchState::Committed,
            _ => BranchState::Open,
        };
        let reply = operation.reply(outcome);
        // If this fails the decision stays under way, and the committer's receipt settles it later.
        if self.record_decision(branch, &operation, &reply).await.is_ok() {
            crash::point("commit:recorded");
            self.clean_up().await;
        }
        Ok(reply)
    }

    pub async fn abort(&mut self, list_changes: bool, operation: Operation) -> Result<Reply> {
        self.settle_decision().await?;
        self.require(BranchState::Open)?;
        if self.runner.has_work().await {
            self.runner.wind_down(Duration::ZERO).await;
        }
        let mut changes = None;
        if list_changes && let Ok(committer) = self.committer().await {
            let (page, not_held) =
                (committer.call(Changes::default()).await, self.branch.describe().not_held);
            changes = page.ok().map(|page| ChangesResult { cursor: String::new(), not_held, ..page });
        }
        let reply = operation.reply(Abort::wrap(AbortResult { changes }));
        let aborted = BranchRecord { state: BranchState::Aborted, ..self.branch.clone() };
        self.record_decision(aborted, &operation, &reply).await?;
        self.clean_up().await;
        Ok(reply)
    }

    async fn record_decision(
        &mut self,
        branch: BranchRecord,
        operation: &Operation,
        reply: &Reply,
    ) -> Result<()> {
        let record = |change: &Change| {
            change.save_branch(&branch)?;
            operation.settle(change, Some(&self.runner.record), reply)
        };
        self.store().write_to_relieve(record).await?;
        self.set_branch(branch);
        Ok(())
    }

    /// Frees what a decided branch no longer needs. A commit keeps the committer's files, for undo.
    pub async fn clean_up(&mut self) {
        if let Some(spec) = self.runner.branch_spec().filter(|_| self.branch.is_decided()) {
            self.runner.end_decided_cell().await;
            let (host, is_committed) = (&self.runner.host, self.branch.state == BranchState::Committed);
            let folder = host.state.folder(self.branch.key);
            host.throw_away(if is_committed { &spec.layers } else { &folder });
        }
    }

    pub async fn forget_if_decided(&mut self) -> Result<bool> {
        let decided = self.branch.is_decided();
        if decided {
            self.store().write_to_relieve(|change| change.forget_branch(self.runner.record.key)).await?;
            self.discard().await;
        }
        Ok(decided)
    }

    pub async fn discard(&mut self) {
        self.runner.wind_down(Duration::ZERO).await;
        self.runner.vanish(gone(&self.branch.name)).await;
        self.branches.remove(self.branch.key);
    }
}

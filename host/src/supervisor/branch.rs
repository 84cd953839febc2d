//! A branch's supervisor: an on-demand workspace on an overlay, with a decision to carry out.
//!
//! A commit or undo is recorded as under way before the clerk hears of it. Whatever dies then, the next clerk's
//! recovery leaves the tree all old or all new, and tells which.

use std::sync::Arc;
use std::time::Duration;

use execd_client::Client;
use execd_proto::*;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{Handle, Supervisor};
use crate::cell::BranchSpec;
use crate::outbox::Outbox;
use crate::store::{BranchRecord, Deciding};
use crate::ticket::Ticket;
use crate::{crash, lock};

const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// A branch as its record alone tells it.
pub(crate) fn describe_branch(branch: &BranchRecord) -> Branch {
    let (name, incarnation) = (branch.name.clone(), branch.incarnation.clone());
    Branch {
        name,
        incarnation,
        state: branch.state.into(),
        created_ms: branch.created_ms,
        ..Branch::default()
    }
}

// These are boxed because a workspace's supervisor calls them from the very methods that they run.
impl Handle {
    pub fn describe_branch(&self) -> Branch {
        lock(&self.status).branch.clone()
    }

    pub(super) fn mount(&self) -> BoxFuture<'_, Result<()>> {
        self.run(|branch| branch.launch().boxed()).boxed()
    }

    pub fn settle_decision(&self) -> BoxFuture<'_, Result<()>> {
        self.run(|branch| branch.settle_decision().boxed()).boxed()
    }

    pub(super) fn rest(&self) -> BoxFuture<'_, ()> {
        self.run(|branch| branch.wind_down(Duration::ZERO).map(Ok).boxed()).map(drop).boxed()
    }

    pub(super) fn discard(&self) -> BoxFuture<'_, ()> {
        self.run(|branch| branch.discard().map(Ok).boxed()).map(drop).boxed()
    }

    pub(super) fn forget_if_decided(&self) -> BoxFuture<'_, Result<bool>> {
        self.run(|branch| branch.forget_if_decided().boxed()).boxed()
    }
}

impl Supervisor {
    fn branch(&self) -> Result<&BranchRecord> {
        self.record.branch.as_ref().ok_or_else(|| Error::internal("this is no branch"))
    }

    pub(super) fn branch_spec(&self) -> Option<BranchSpec> {
        let folder = self.host.state.folder(self.record.branch.as_ref()?.key);
        let at = |name| folder.join(name).into();
        Some(BranchSpec { layers: at("layers"), clerk: at("clerk"), holds_git: at("holds-git") })
    }

    /// Takes on the workspace's present setup, for the next cell. Says whether the workspace may run.
    pub(super) async fn follow_base(&mut self) -> Result<bool> {
        let branch = self.branch()?.clone();
        let Some(base) = self.host.store.record(branch.base).await? else { return Err(gone(&branch.name)) };
        let may_run = base.running || !base.named;
        if self.relay.is_none() {
            self.record = base.for_branch(branch);
        }
        Ok(may_run)
    }

    pub(super) fn require(&self, state: BranchState) -> Result<()> {
        let BranchRecord { name, state: actual, .. } = self.branch()?;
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

    /// The clerk of an open branch, which stays while `holder` is connected. The workspace may be stopped.
    pub async fn clerk_for(&mut self, holder: Arc<Outbox>) -> Result<Client> {
        let clerk = self.open_clerk().await?;
        self.hold(holder);
        Ok(clerk)
    }

    /// One page of an open branch's changes. The branch takes nothing else meanwhile.
    pub async fn list_changes(&mut self, question: Changes) -> Result<ChangesResult> {
        let page = self.open_clerk().await?.call(question).await;
        self.last_used = Instant::now();
        page
    }

    async fn open_clerk(&mut self) -> Result<Client> {
        self.settle_decision().await?;
        self.require(BranchState::Open)?;
        self.follow_directory().await?;
        if self.clerk().await?.is_closed() {
            self.wind_down(Duration::ZERO).await;
        }
        self.clerk().await
    }

    async fn clerk(&mut self) -> Result<Client> {
        self.launch().await?;
        let clerk = self.relay.as_ref().and_then(|relay| relay.cell.clerk.as_ref());
        Ok(clerk.ok_or_else(|| Error::internal("the branch has no clerk"))?.client.clone())
    }

    pub async fn commit(&mut self, request: Commit, ticket: Ticket) -> Result<Reply> {
        self.decide(BranchState::Open, BranchState::Committing, request.into(), ticket).await
    }

    pub async fn undo(&mut self, request: Undo, ticket: Ticket) -> Result<Reply> {
        self.decide(BranchState::Committed, BranchState::Undoing, request.into(), ticket).await
    }

    async fn decide(
        &mut self,
        from: BranchState,
        state: BranchState,
        action: Action,
        ticket: Ticket,
    ) -> Result<Reply> {
        self.settle_decision().await?;
        // Recovery may just have finished this very request.
        if let Some(recorded) = ticket.replay(&self.host.store).await? {
            return Ok(recorded);
        }
        self.require(from)?;
        // A new mount has no command in it, and no stale view of the workspace.
        self.wind_down(Duration::ZERO).await;
        let clerk = self.clerk().await?;
        let id = fresh_id();
        let deciding = Some(Deciding { id: id.clone(), ticket: ticket.clone() });
        let branch = BranchRecord { state, deciding, ..self.branch()?.clone() };
        self.host
            .store
            .write(|change| change.save_branch(&branch).and_then(|()| ticket.intend(change)))
            .await?;
        self.record.branch = Some(branch);
        self.publish();
        crash::point("commit:intended");

        let reply = clerk.send(Request { id, action: Some(action), ..Request::default() });
        let outcome = tokio::select! {
            reply = reply => reply.ok().and_then(|reply| reply.result),
            () = self.show_progress(&clerk) => None,
        };
        crash::point("commit:applied");
        match outcome {
            Some(outcome) => self.conclude(outcome).await,
            None => self.recall_decision().await,
        }
    }

    /// Never ends.
    async fn show_progress(&self, clerk: &Client) {
        loop {
            tokio::time::sleep(PROGRESS_EVERY).await;
            let progress = clerk.call(ShowBranch::default()).await.ok().and_then(|it| it.progress);
            lock(&self.status).branch.progress = progress;
        }
    }

    /// Settles a commit or undo that was cut off, if there is one.
    pub(super) async fn settle_decision(&mut self) -> Result<()> {
        if self.record.branch.as_ref().is_some_and(|branch| branch.deciding.is_some()) {
            self.recall_decision().await?;
        }
        Ok(())
    }

    async fn recall_decision(&mut self) -> Result<Reply> {
        self.end_decided_cell().await;
        let id = self.branch()?.deciding.as_ref().map(|deciding| deciding.id.clone()).unwrap_or_default();
        let recalled = async { self.clerk().await?.call(Recall { id }).await }.await.map_err(|error| {
            let message =
                format_args!("a commit or undo was cut off, and cannot be put right yet: {}", error.message);
            // Nothing is recorded for this answer: the same id gets the true one once recovery has run.
            Error::new(Code::OutcomeUnknown, message, error.next)
                .with_retry(Retry::Later)
                .with_effect(Effect::Unknown)
        })?;
        let outcome = match Reply::decode(recalled.reply).map(|reply| reply.result) {
            Ok(Some(outcome)) => outcome,
            Ok(None) => Outcome::Error(Error::new(
                Code::Busy,
                "it was cut off, and changed nothing",
                "Send it again.",
            )),
            Err(_) => Outcome::Error(Error::outcome_unknown("its record cannot be read")),
        };
        self.conclude(outcome).await
    }

    /// Records what came of the decision under way.
    async fn conclude(&mut self, mut outcome: Outcome) -> Result<Reply> {
        let mut branch = self.branch()?.clone();
        let Deciding { ticket, .. } =
            branch.deciding.take().ok_or_else(|| Error::internal("nothing is being decided"))?;
        branch.state = match (branch.state, &mut outcome) {
            (BranchState::Committing, Outcome::Commit(committed)) => {
                committed.changes.iter_mut().for_each(|changes| changes.not_held = self.not_held());
                BranchState::Committed
            }
            (BranchState::Undoing, Outcome::Undo(_)) => BranchState::Undone,
            (BranchState::Undoing, _) => BranchState::Committed,
            _ => BranchState::Open,
        };
        let reply = ticket.reply(outcome);
        // If this fails the decision stays under way, and the clerk's receipt settles it later.
        if self.record_decision(branch, &ticket, &reply).await.is_ok() {
            crash::point("commit:recorded");
            self.tidy().await;
        }
        Ok(reply)
    }

    pub async fn abort(&mut self, list_changes: bool, ticket: Ticket) -> Result<Reply> {
        self.settle_decision().await?;
        self.require(BranchState::Open)?;
        if self.has_work().await {
            self.wind_down(Duration::ZERO).await;
        }
        let mut changes = None;
        if list_changes && let Ok(clerk) = self.clerk().await {
            changes = clerk.call(Changes::default()).await.ok();
            changes =
                changes.map(|it| ChangesResult { cursor: String::new(), not_held: self.not_held(), ..it });
        }
        let reply = ticket.reply(Abort::wrap(AbortResult { changes }));
        self.record_decision(
            BranchRecord { state: BranchState::Aborted, ..self.branch()?.clone() },
            &ticket,
            &reply,
        )
        .await?;
        self.tidy().await;
        Ok(reply)
    }

    async fn record_decision(&mut self, branch: BranchRecord, ticket: &Ticket, reply: &Reply) -> Result<()> {
        self.host
            .store
            .write_to_relieve(|change| {
                change.save_branch(&branch)?;
                ticket.settle(change, Some(&self.record), reply)
            })
            .await?;
        self.record.branch = Some(branch);
        Ok(())
    }

    /// Frees what a decided branch no longer needs. A commit keeps the clerk's files, for undo.
    pub(super) async fn tidy(&mut self) {
        let (Some(branch), Some(spec)) = (self.record.branch.clone(), self.branch_spec()) else { return };
        if branch.is_decided() {
            self.end_decided_cell().await;
            let folder = self.host.state.folder(branch.key);
            self.host.throw_away(if branch.state == BranchState::Committed { &spec.layers } else { &folder });
        }
    }

    async fn end_decided_cell(&mut self) {
        if let Some(relay) = &mut self.relay {
            relay.cell.dismiss_clerk().await;
        }
        self.end_cell().await;
    }

    async fn forget_if_decided(&mut self) -> Result<bool> {
        let decided = self.branch()?.is_decided();
        if decided {
            self.host.store.write_to_relieve(|change| change.forget_branch(self.record.key)).await?;
            self.discard().await;
        }
        Ok(decided)
    }

    /// Leaves nothing of a branch that the store no longer has.
    async fn discard(&mut self) {
        self.wind_down(Duration::ZERO).await;
        let name = self.record.branch.as_ref().map_or("", |branch| &branch.name);
        self.vanish(gone(name)).await;
    }

    /// Records, before a command starts, where it could write past the overlay.
    pub(super) async fn note_not_held(&mut self) -> Result<()> {
        let writable = &self.record.setup.writable();
        if let Some(wider) = self.record.branch.as_ref().and_then(|branch| branch.also_writing(writable)) {
            self.host.store.write(|change| change.save_branch(&wider)).await?;
            self.record.branch = Some(wider);
            self.publish();
        }
        Ok(())
    }

    fn not_held(&self) -> Vec<String> {
        lock(&self.status).branch.not_held.clone()
    }
}

fn gone(name: &str) -> Error {
    Error::new(Code::NotFound, format_args!("the branch {name:?} is gone"), "Create a new branch.")
}

//! A workspace's part in its branches: making them, and ending or forgetting them with itself.
//!
//! A workspace's supervisor may wait for a branch's. Never the other way round, so neither can deadlock.

use std::collections::BTreeSet;

use execd_policy::{Ability, Restrictions};
use execd_proto::{Code, Error, Limits, Policy, Reply, Result, Retry, StoppedBy};
use futures_util::future::join_all;

use super::{WorkspaceHandle, WorkspaceMessage, WorkspaceSupervisor, Workspaces};
use crate::branch::{BranchHandle, BranchMessage, Import, Origin};
use crate::cell::limits;
use crate::runner::{RunnerMessage, Supervisor};
use crate::store::{BranchRecord, Operation};

pub(crate) const MAX_BRANCHES: usize = 2048;
/// How many branches a message names.
const MAX_NAMED: usize = 20;

impl Workspaces {
    /// The workspace only admits the branch, and goes on with its other work while that is made.
    pub async fn create_branch(
        &self,
        base: &WorkspaceHandle,
        branch: BranchRecord,
        origin: Option<Origin>,
        operation: Operation,
    ) -> Result<Reply> {
        let _name = self.branches.name_turn(base.key(), &branch.name).lock_owned().await;
        let frozen = branch.frozen.clone();
        let admitted = base.ask(|to| WorkspaceMessage::AdmitBranch(branch.into(), to)).await?;
        self.branches.create(admitted, frozen, origin, operation).await
    }

    /// The same, for a branch that starts with the changes of a stream.
    pub async fn import_branch(
        &self,
        base: &WorkspaceHandle,
        branch: BranchRecord,
        import: Import,
        operation: Operation,
    ) -> Result<Reply> {
        let _name = self.branches.name_turn(base.key(), &branch.name).lock_owned().await;
        let frozen = branch.frozen.clone();
        let admitted = base.ask(|to| WorkspaceMessage::AdmitBranch(branch.into(), to)).await?;
        admitted.ask(|to| BranchMessage::Import(import, to)).await?;
        self.branches.create(admitted, frozen, None, operation).await
    }
}

impl WorkspaceSupervisor {
    /// Starts the supervisor of a branch that is yet to be made.
    pub async fn admit_branch(&mut self, mut branch: BranchRecord) -> Result<BranchHandle> {
        let name = &branch.name;
        self.record().setup.backend.require(Ability::Branches)?;
        self.check_may_run().await?;
        // The caller has the name's turn, so none that is being made has this one.
        let being_made = self.workspaces.branches.being_made(self.key()).len();
        let (stored, is_taken) = self.store().count_undecided(self.key(), name).await?;
        if is_taken {
            let next = format_args!(
                "Go on in it with `--branch {name}`, commit or abort it, or choose another name."
            );
            return Err(Error::new(Code::Exists, format_args!("there is already a branch {name:?}"), next));
        }
        if stored + being_made >= MAX_BRANCHES {
            let message = format_args!("the workspace has {MAX_BRANCHES} undecided branches");
            let error = Error::new(Code::Busy, message, "Commit or abort one.");
            return Err(error.with_retry(Retry::AfterChange));
        }
        if branch.forked_from.is_empty() {
            branch.restrictions.image.clone_from(&self.record().setup.policy.image);
        }
        branch.restrictions = Restrictions::of(&self.record().setup.policy).and(&branch.restrictions);
        if branch.own_limits != Limits::default() {
            let (setup, limits) = (self.record().clone().for_branch(&branch).setup, Some(branch.own_limits));
            setup.backend.admit(&Policy { limits, ..Policy::default() })?;
            limits::means(&setup.policy.limits)?;
        }
        let setup = &self.record().setup;
        let branch = branch.also_writing(&setup.writable(&setup.granted)).unwrap_or(branch);
        Ok(self.workspaces.branches.supervise(self.record().clone(), branch))
    }

    /// Their names, with those of the branches that are being made.
    async fn undecided_branches(&self) -> Result<BTreeSet<String>> {
        let new = self.workspaces.branches.being_made(self.key());
        let stored = self.store().branches(self.key()).await?.into_iter().filter(|it| !it.is_decided());
        Ok(stored.map(|it| it.name).chain(new.iter().map(|it| it.describe_branch().name)).collect())
    }

    pub fn live_branches(&self) -> Vec<BranchHandle> {
        self.workspaces.branches.supervised(self.key())
    }

    /// Whether a client holds the workspace or has work in it, or in one of its branches.
    pub async fn in_use(&mut self) -> bool {
        let mut in_use = self.runner.in_use().await;
        for branch in self.live_branches() {
            in_use = in_use || branch.ask_runner(RunnerMessage::InUse).await == Ok(true);
        }
        in_use
    }

    /// Ends the branches' cells, which were built from the workspace's old setup.
    pub async fn end_branch_cells(&self) {
        self.stop_branch_cells(StoppedBy::Unspecified).await;
    }

    /// The same, for a reason. With one, all that was saved of temporary files goes too, the workspace's included.
    pub async fn stop_branch_cells(&self, why: StoppedBy) {
        let end = move |to| RunnerMessage::EndCell(why, to);
        join_all(self.live_branches().iter().map(|branch| branch.ask_runner(end))).await;
        if why != StoppedBy::Unspecified {
            let branches = self.store().branches(self.key()).await.unwrap_or_default();
            let keys = branches.iter().map(|branch| branch.key).chain([self.key()]);
            keys.for_each(|key| self.runner.host.drop_saved_tmp(key));
        }
    }

    pub async fn check_no_undecided_branch(&self) -> Result<()> {
        let mut undecided = Vec::from_iter(self.undecided_branches().await?);
        if undecided.is_empty() {
            return Ok(());
        } else if undecided.len() > MAX_NAMED {
            let more = undecided.split_off(MAX_NAMED).len();
            undecided.push(format!("and {more} more"));
        }
        let message = format_args!("the workspace has undecided branches: {}", undecided.join(", "));
        Err(Error::new(Code::WrongPhase, message, "Commit or abort them, or throw them away with --force."))
    }

    /// Makes the creations that are under way fail.
    pub async fn cancel_new_branches(&self) {
        for branch in self.workspaces.branches.being_made(self.key()) {
            let _ = branch.ask(BranchMessage::Discard).await;
        }
    }

    /// Ends and deletes branches that the store no longer has.
    pub async fn discard_branches(&self, branches: Vec<BranchRecord>) {
        for branch in branches {
            let handle = self.workspaces.branches.supervise(self.record().clone(), branch);
            let _ = handle.ask(BranchMessage::Discard).await;
        }
    }
}

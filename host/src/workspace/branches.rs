//! A workspace's part in its branches: making them, and ending or forgetting them with itself.
//!
//! A workspace's supervisor may wait for a branch's. Never the other way round, so neither can deadlock.

use execd_policy::{Ability, Restrictions};
use execd_proto::{BranchState, Call, Code, CreateBranch, Error, Reply, Result, Retry};
use futures_util::future::join_all;

use super::WorkspaceSupervisor;
use crate::branch::{BranchHandle, BranchMessage};
use crate::runner::{RunnerMessage, Supervisor};
use crate::store::{BranchRecord, Change, Operation};

pub(crate) const MAX_BRANCHES: usize = 256;
/// How many commits can be undone. As many other decided branches are kept, for their ids.
pub(crate) const KEPT_COMMITS: usize = 16;

impl WorkspaceSupervisor {
    /// For a held run the operation stays open, since making its branch is only the first step.
    pub async fn create_branch(&mut self, mut branch: BranchRecord, operation: Operation) -> Result<Reply> {
        let name = &branch.name;
        self.record().setup.backend.require(Ability::Branches)?;
        self.check_may_run().await?;
        let branches = self.store().branches(self.key()).await?;
        let (decided, open): (Vec<_>, Vec<_>) = branches.into_iter().partition(BranchRecord::is_decided);
        if open.iter().any(|branch| branch.name == *name) {
            let next = format_args!(
                "Go on in it with `--branch {name}`, commit or abort it, or choose another name."
            );
            return Err(Error::new(Code::Exists, format_args!("there is already a branch {name:?}"), next));
        }
        if open.len() >= MAX_BRANCHES {
            let message = format_args!("the workspace has {MAX_BRANCHES} undecided branches");
            let error = Error::new(Code::Busy, message, "Commit or abort one.");
            return Err(error.with_retry(Retry::AfterChange));
        }

        // It is mounted before it is recorded, so that one that cannot be mounted is never listed.
        branch.restrictions = Restrictions::of(&self.record().setup.policy);
        let branch = branch.also_writing(&self.record().setup.writable()).unwrap_or(branch);
        let handle = self.workspaces.branches.supervise(self.record().clone(), branch.clone());
        let stale = stale(decided, &branch.name);
        let created = async {
            handle.ask(BranchMessage::Mount).await?;
            let reply = operation.reply(CreateBranch::wrap(handle.describe_branch()));
            let record = |change: &Change| {
                stale.iter().try_for_each(|old| change.forget_branch(old.key))?;
                change.save_branch(&branch)?;
                match operation.plan() {
                    Some(_) => operation.intend(change),
                    None => operation.settle(change, Some(self.record()), &reply),
                }
            };
            self.store().write(record).await.map(|()| reply)
        }
        .await;
        self.discard_branches(if created.is_ok() { stale } else { vec![branch] }).await;
        created
    }

    pub async fn live_branches(&self) -> Vec<BranchHandle> {
        let branches = self.store().branches(self.key()).await.unwrap_or_default();
        branches.iter().filter_map(|branch| self.workspaces.branches.get(branch.key)).collect()
    }

    /// Whether a client holds the workspace or has work in it, or in one of its branches.
    pub async fn in_use(&mut self) -> bool {
        let mut in_use = self.runner.in_use().await;
        for branch in self.live_branches().await {
            in_use = in_use || branch.ask_runner(RunnerMessage::InUse).await == Ok(true);
        }
        in_use
    }

    /// Ends the branches' cells, which were built from the workspace's old setup.
    pub async fn end_branch_cells(&self) {
        join_all(self.live_branches().await.iter().map(|branch| branch.ask_runner(RunnerMessage::EndCell)))
            .await;
    }

    pub async fn check_no_undecided_branch(&self) -> Result<()> {
        let branches = self.store().branches(self.key()).await?;
        let undecided: Vec<_> = branches.iter().filter(|it| !it.is_decided()).map(|it| &*it.name).collect();
        if undecided.is_empty() {
            return Ok(());
        }
        let message = format_args!("the workspace has undecided branches: {}", undecided.join(", "));
        Err(Error::new(Code::WrongPhase, message, "Commit or abort them, or throw them away with --force."))
    }

    pub async fn collect_branches(&mut self, dry_run: bool) -> Result<Vec<String>> {
        let mut decided = self.store().branches(self.key()).await?;
        decided.retain(BranchRecord::is_decided);
        let mut names = Vec::new();
        for branch in decided {
            let name = branch.name.clone();
            // Its own supervisor decides, as an undo may have begun since.
            if dry_run
                || self.workspaces.branches.open(branch).await?.ask(BranchMessage::ForgetIfDecided).await?
            {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Ends and deletes branches that the store no longer has.
    pub async fn discard_branches(&self, branches: Vec<BranchRecord>) {
        for branch in branches {
            let handle = self.workspaces.branches.supervise(self.record().clone(), branch);
            let _ = handle.ask(BranchMessage::Discard).await;
        }
    }
}

/// The decided branches that make way for a new one called `name`.
fn stale(decided: Vec<BranchRecord>, name: &str) -> Vec<BranchRecord> {
    let mut kept = [0, 0];
    let is_stale = |branch: &BranchRecord| {
        let kept = &mut kept[usize::from(branch.state == BranchState::Committed)];
        *kept += 1;
        branch.name == name || *kept > KEPT_COMMITS
    };
    decided.into_iter().rev().filter(is_stale).collect()
}

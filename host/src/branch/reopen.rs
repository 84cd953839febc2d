//! Opening a decided branch again, when a newer one may have taken its name.

use std::sync::Arc;

use execd_proto::*;
use tokio::sync::{OwnedMutexGuard, oneshot};

use super::{BranchMessage, BranchSupervisor, Branches, Decision};
use crate::runner::{Answer, answer};
use crate::store::{BranchRecord, Deciding, MAX_NAME, Operation};

impl Branches {
    /// Takes back the last decision under a name that can be taken back. Unless `incarnation` is empty, only that
    /// branch's count. The caller has the workspace's commit turn.
    pub async fn undo(
        self: &Arc<Self>,
        base: i64,
        request: Undo,
        incarnation: &str,
        operation: Operation,
    ) -> Result<Reply> {
        // Recovery may just have finished this very request, and given its branch another name.
        if let Some(recorded) = operation.replay(&self.host.store).await? {
            return Ok(recorded);
        }
        let mut namesakes = self.host.store.namesakes(base, &request.name).await?;
        let holder = namesakes.last().filter(|it| !it.is_decided()).cloned();
        namesakes.retain(|it| incarnation.is_empty() || it.incarnation == incarnation);
        // If none can be undone, the last says why.
        let chosen = namesakes.iter().rfind(|it| it.can_undo()).or(namesakes.last());
        let chosen = chosen.ok_or_else(|| super::registry::no_branch(&request.name))?;

        let (_until_undone, until) = oneshot::channel();
        let mut replaces = None;
        if let Some(holder) = holder.filter(|it| it.key != chosen.key && chosen.has_work) {
            let holder = self.open(holder).await?;
            let makes_way = holder.ask(|to| BranchMessage::MakeWay(until, to)).await == Ok(true);
            replaces = makes_way.then(|| holder.key());
        }
        self.open(chosen.clone()).await?.decide(Decision::Undo { request, replaces }, operation).await
    }
}

impl BranchSupervisor {
    pub async fn make_way(&mut self, until: oneshot::Receiver<()>, to: Answer<bool>) {
        let holds_nothing = !self.branch.has_commit
            && !self.runner.has_work().await
            && self.ask_committer(Changes::default()).await.is_ok_and(|changes| changes.is_empty());
        answer(Ok(holds_nothing), self, to);
        if holds_nothing {
            let _ = until.await;
            if self.store().has_key(self.branch.key).await == Ok(false) {
                self.discard().await;
            }
        }
    }

    /// Records `branch` as open, with the reply to its undo.
    pub async fn reopen(
        &mut self,
        branch: BranchRecord,
        undone: UndoResult,
        replaces: Option<i64>,
        operation: &Operation,
    ) -> Result<Reply> {
        let (name, _claim) = match self.branch.deciding {
            Some(Deciding { was_open: true, .. }) => (branch.name.clone(), None),
            _ => self.claim_name(replaces).await.map(|(name, claim)| (name, Some(claim)))?,
        };
        let undone = UndoResult { reopened: name.clone(), replaced: replaces.is_some(), ..undone };
        let reply = operation.reply(Undo::wrap(undone));
        let branch = BranchRecord { name, state: BranchState::Open, ..branch };
        self.record_decision(branch, replaces, operation, &reply).await?;
        crate::crash::point("commit:recorded");
        Ok(reply)
    }

    /// The branch's own name if no other undecided one has it, and else the first of NAME.1, NAME.2… that none has.
    async fn claim_name(&self, replaces: Option<i64>) -> Result<(String, OwnedMutexGuard<()>)> {
        let BranchRecord { key, base, name: own, .. } = &self.branch;
        let (mut name, mut number) = (own.clone(), 0);
        loop {
            // A branch that is being made has the claim, and may be waiting for this supervisor.
            if let Ok(claim) = self.branches.name_turn(*base, &name).try_lock_owned() {
                let is_in_the_way = |other: &BranchRecord| {
                    other.key != *key && Some(other.key) != replaces && (number > 0 || !other.is_decided())
                };
                if !self.store().namesakes(*base, &name).await?.iter().any(is_in_the_way) {
                    return Ok((name, claim));
                }
            }
            number += 1;
            let suffix = format!(".{number}");
            name = format!("{}{suffix}", &own[..own.floor_char_boundary(MAX_NAME - suffix.len())]);
        }
    }
}

//! Making a branch. It is mounted before it is recorded, so one that cannot be mounted is never listed.
//!
//! A named branch is mounted on the workspace's newest frozen layer, and its committer is asked whether that will do.
//! If not, the committer makes another, and the branch is mounted again. That can take long, so the caller's task
//! waits for it, and no supervisor does.

use std::sync::Arc;

use execd_proto::*;

use super::{BranchHandle, BranchMessage, BranchSupervisor, Branches, Origin, with_progress};
use crate::context::Life;
use crate::crash;
use crate::peer::Peer;
use crate::runner::Supervisor;
use crate::store::{self, BranchRecord, Change, Frozen, Operation};

impl Branches {
    /// Makes a branch that its workspace has admitted, whole or not at all. For a held run the operation stays open,
    /// since this is only its first step.
    pub async fn create(
        self: &Arc<Self>,
        branch: BranchHandle,
        frozen: Option<Frozen>,
        origin: Option<Origin>,
        operation: Operation,
    ) -> Result<Reply> {
        let created = match (&frozen, origin) {
            (_, Some(origin)) => self.fork(&branch, origin, operation).await,
            (Some(frozen), None) => self.freeze(&branch, frozen, operation).await,
            (None, None) => branch.open(operation).await,
        };
        if created.is_err() {
            if branch.ask(BranchMessage::Discard).await.is_err() {
                self.host.throw_away(&self.host.state.folder(branch.key()));
            }
            if frozen.is_some() {
                self.trim_later(branch.base);
            }
        }
        created
    }

    async fn freeze(
        self: &Arc<Self>,
        branch: &BranchHandle,
        wanted: &Frozen,
        operation: Operation,
    ) -> Result<Reply> {
        let locks = self.layer_locks(branch.base);
        let _turn = (locks.keeping.read().await, locks.making.lock().await);
        // No layer may hold half a commit.
        self.settle(branch.base).await?;
        let mount =
            |layer| branch.ask(move |to| BranchMessage::Mount(Frozen { layer, ..wanted.clone() }, to));
        let newest = self.host.store.newest_layer(branch.base, wanted.kind()).await?;
        let committer = match mount(newest.clone()).await {
            // A damaged layer must not stop every later branch.
            Err(_) if newest.is_some() => mount(None).await?,
            mounted => mounted?,
        };
        let layer = fresh_id();
        let frozen =
            self.make_layer(branch, &committer, Freeze { layer: layer.clone(), pinned: wanted.pinned });
        if frozen.await?.made {
            // It waits for the locks, and then finds that the last layer is no longer the newest.
            self.trim_later(branch.base);
            mount(Some(layer)).await?;
        }
        branch.open(operation).await
    }

    /// Has a committer make what `branch` is to stand on, and shows the progress as that branch's.
    pub(super) async fn make_layer<C: Call>(
        &self,
        branch: &BranchHandle,
        committer: &Peer,
        request: C,
    ) -> Result<C::Result> {
        let made = tokio::select! {
            made = with_progress(&branch.status, committer, committer.call(request)) => made,
            () = self.host.reaches(Life::Draining) => return Err(store::stopping()),
        };
        crash::point("create:frozen");
        made.map_err(not_made)
    }
}

/// A committer's failure, as the refusal of a branch that is not recorded yet.
pub(super) fn not_made(error: Error) -> Error {
    if error.is(Code::Disconnected) { store::cut_off() } else { error.with_effect(Effect::None) }
}

impl BranchHandle {
    /// Records a branch that is being made.
    pub(super) async fn open(&self, operation: Operation) -> Result<Reply> {
        self.ask(|to| BranchMessage::Record(operation.into(), to)).await
    }
}

impl BranchSupervisor {
    pub async fn mount(&mut self, frozen: Frozen) -> Result<Peer> {
        self.runner.end_cell().await;
        self.branch.frozen = Some(frozen);
        self.committer().await
    }

    pub async fn record(&mut self, operation: Operation) -> Result<Reply> {
        self.launch().await?;
        if self.branch.frozen.is_some() && !self.branch.is_fork() {
            // The layer may be older than the branch.
            self.branch.behind = match self.follow().await {
                Ok(behind) => behind,
                // A pinned branch has no later chance.
                Err(error) if error.is(Code::Disconnected) || self.branch.is_pinned() => {
                    return Err(not_made(error));
                }
                Err(error) => super::follow::clip(error.message),
            };
        }
        let imported = match self.import.take() {
            Some(import) => Some(Box::pin(self.take_in(import)).await?),
            None => None,
        };
        let branch = BranchRecord { state: BranchState::Open, ..self.branch.clone() };
        let described = Branch { pid: self.runner.describe().pid, ..branch.describe() };
        let reply = operation.reply(match imported {
            Some(imported) => ImportBranch::wrap(ImportResult { branch: Some(described), ..imported }),
            None => CreateBranch::wrap(described),
        });
        let record = |change: &Change| {
            change.save_branch(&branch)?;
            if let Some(frozen @ Frozen { layer: Some(layer), .. }) = &branch.frozen {
                change.add_layer(branch.base, layer, frozen.kind())?;
            }
            match operation.plan() {
                Some(_) => operation.intend(change),
                None => operation.settle(change, None, &reply),
            }
        };
        self.store().write(record).await?;
        self.set_branch(branch);
        (self.runner.is_provisional, self.runner.last_used) = (false, tokio::time::Instant::now());
        Ok(reply)
    }
}

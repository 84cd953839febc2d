//! Making a branch. It is mounted before it is recorded, so one that cannot be mounted is never listed.
//!
//! A named branch is mounted on the workspace's newest frozen layer, and its committer is asked whether that will do.
//! If not, the committer makes another, and the branch is mounted again. That can take long, so the caller's task
//! waits for it, and no supervisor does.

use std::sync::Arc;

use execd_proto::*;

use super::{BranchHandle, BranchMessage, BranchSupervisor, Branches, with_progress};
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
        operation: Operation,
    ) -> Result<Reply> {
        let record = || branch.ask(|to| BranchMessage::Record(operation.into(), to));
        let created = match &frozen {
            None => record().await,
            Some(frozen) => {
                // Whoever comes second finds the layer that the first has made.
                let _turn = self.layer_turn(branch.base).lock_owned().await;
                async { self.freeze(&branch, frozen.pinned).await.map(|()| record())?.await }.await
            }
        };
        if created.is_err() && branch.ask(BranchMessage::Discard).await.is_err() {
            self.host.throw_away(&self.host.state.folder(branch.key()));
        }
        if frozen.is_some() {
            self.trim_later(branch.base);
        }
        created
    }

    async fn freeze(self: &Arc<Self>, branch: &BranchHandle, pinned: bool) -> Result<()> {
        // No layer may hold half a commit.
        self.settle(branch.base).await?;
        let mount = |layer| branch.ask(move |to| BranchMessage::Mount(Frozen { layer, pinned }, to));
        let layers = self.host.store.layers(branch.base).await?;
        let newest = layers.into_iter().find(|it| it.is_newest && it.pinned == pinned).map(|it| it.name);
        let committer = match mount(newest.clone()).await {
            // A damaged layer must not stop every later branch.
            Err(_) if newest.is_some() => mount(None).await?,
            mounted => mounted?,
        };
        let layer = fresh_id();
        let freezing = committer.call(Freeze { layer: layer.clone(), pinned });
        let frozen = tokio::select! {
            frozen = with_progress(&branch.status, &committer, freezing) => frozen,
            () = self.host.reaches(Life::Draining) => return Err(store::stopping()),
        };
        crash::point("create:frozen");
        match frozen {
            Ok(FreezeResult { made: true }) => mount(Some(layer)).await.map(drop),
            Ok(FreezeResult { made: false }) => Ok(()),
            Err(error) if error.is(Code::Disconnected) => Err(store::cut_off()),
            Err(error) => Err(error.with_effect(Effect::None)),
        }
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
        if self.branch.frozen.is_some() {
            // The layer may be older than the branch.
            self.branch.behind = match self.follow().await {
                Ok(behind) => behind,
                Err(error) if error.is(Code::Disconnected) => return Err(store::cut_off()),
                // A pinned branch has no later chance.
                Err(error) if self.branch.is_pinned() => return Err(error.with_effect(Effect::None)),
                Err(error) => super::follow::clip(error.message),
            };
        }
        let branch = BranchRecord { state: BranchState::Open, ..self.branch.clone() };
        let described = Branch { pid: self.runner.describe().pid, ..branch.describe() };
        let reply = operation.reply(CreateBranch::wrap(described));
        let record = |change: &Change| {
            change.save_branch(&branch)?;
            branch
                .layer()
                .map_or(Ok(()), |layer| change.add_layer(branch.base, layer, branch.is_pinned()))?;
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

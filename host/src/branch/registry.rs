//! Finding a branch's supervisor, and starting one for a branch that has none yet.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use execd_proto::{BranchState, Code, Error, Result};

use super::{BranchHandle, BranchMessage, BranchSupervisor};
use crate::context::Context;
use crate::lock;
use crate::runner::{self, Runner, RunnerHandle};
use crate::store::{BranchRecord, Record};

pub(crate) struct Branches {
    pub(super) host: Arc<Context>,
    supervised: Mutex<HashMap<i64, BranchHandle>>,
    /// By workspace.
    layer_locks: Mutex<HashMap<i64, Weak<LayerLocks>>>,
    name_turns: Mutex<HashMap<(i64, String), Weak<Turn>>>,
}

type Turn = tokio::sync::Mutex<()>;

/// The rights to a workspace's frozen layers, in the order in which they are taken. No supervisor waits for either.
#[derive(Default)]
pub(super) struct LayerLocks {
    /// Each branch that is being made shares it, since the store does not tell yet which layers that one needs.
    /// Whoever deletes layers has it alone.
    pub keeping: tokio::sync::RwLock<()>,
    /// The right to choose or make a layer. Whoever comes second finds the one that the first has made.
    pub making: Turn,
}

impl Branches {
    pub fn new(host: Arc<Context>) -> Arc<Self> {
        let (supervised, layer_locks, name_turns) = Default::default();
        Arc::new(Self { host, supervised, layer_locks, name_turns })
    }

    pub(super) fn layer_locks(&self, base: i64) -> Arc<LayerLocks> {
        crate::shared_entry(&mut lock(&self.layer_locks), base, LayerLocks::default)
    }

    /// The right to open a branch under a name. No supervisor waits for it.
    pub fn name_turn(&self, base: i64, name: &str) -> Arc<Turn> {
        crate::shared_entry(&mut lock(&self.name_turns), (base, name.into()), Turn::default)
    }

    /// A workspace's branches that have a supervisor.
    pub fn supervised(&self, base: i64) -> Vec<BranchHandle> {
        lock(&self.supervised).values().filter(|it| it.base == base).cloned().collect()
    }

    /// Those that are being made. The store does not have them yet, so ask this before the store.
    pub fn being_made(&self, base: i64) -> Vec<BranchHandle> {
        let is_new =
            |it: &&BranchHandle| it.base == base && lock(&it.status).state() == BranchState::Creating;
        lock(&self.supervised).values().filter(is_new).cloned().collect()
    }

    pub fn get(&self, key: i64) -> Option<BranchHandle> {
        lock(&self.supervised).get(&key).cloned()
    }

    pub fn runners(&self) -> Vec<RunnerHandle> {
        lock(&self.supervised).values().map(|it| RunnerHandle::clone(it)).collect()
    }

    pub(super) fn remove(&self, key: i64) {
        lock(&self.supervised).remove(&key);
    }

    pub fn clear(&self) {
        lock(&self.supervised).clear();
    }

    /// The one supervisor of a branch of `base`.
    pub fn supervise(self: &Arc<Self>, base: Record, branch: BranchRecord) -> BranchHandle {
        let key = branch.key;
        let spawn = || {
            let (record, status) = (base.for_branch(&branch), Arc::new(Mutex::new(branch.describe())));
            let base = branch.base;
            let make = |mut runner: Runner| {
                runner.is_provisional = branch.state == BranchState::Creating;
                BranchSupervisor {
                    runner,
                    branch,
                    status: status.clone(),
                    branches: self.clone(),
                    import: None,
                }
            };
            BranchHandle { handle: runner::spawn(self.host.clone(), record, make), base, status }
        };
        lock(&self.supervised).entry(key).or_insert_with(spawn).clone()
    }

    /// The same, with the workspace as the store has it.
    pub async fn open(self: &Arc<Self>, branch: BranchRecord) -> Result<BranchHandle> {
        if let Some(supervised) = self.get(branch.key) {
            return Ok(supervised);
        }
        let base = self.host.store.record(branch.base).await?;
        Ok(self.supervise(base.ok_or_else(|| Error::internal("a branch has no workspace"))?, branch))
    }

    pub async fn find(self: &Arc<Self>, base: i64, name: &str) -> Result<BranchHandle> {
        self.open(self.host.store.branch(base, name).await?.ok_or_else(|| no_branch(name))?).await
    }

    /// The same, unless an earlier branch of that name has this incarnation.
    pub async fn find_pinned(
        self: &Arc<Self>,
        base: i64,
        name: &str,
        incarnation: &str,
    ) -> Result<BranchHandle> {
        match self
            .host
            .store
            .namesakes(base, name)
            .await?
            .into_iter()
            .find(|it| it.incarnation == incarnation)
        {
            Some(pinned) => self.open(pinned).await,
            None => self.find(base, name).await,
        }
    }

    /// Recovers any commit on this workspace that was cut off, so that the tree is whole.
    pub async fn settle(self: &Arc<Self>, base: i64) -> Result<()> {
        for branch in self.host.store.deciding_branches(base).await? {
            self.open(branch).await?.ask(BranchMessage::Settle).await?;
        }
        Ok(())
    }
}

pub(super) fn no_branch(name: &str) -> Error {
    let next = "Use a name from `execctl branch list`, or make it with `execctl branch create`.";
    Error::new(Code::NotFound, format_args!("there is no branch {name:?}"), next)
}

//! Finding a branch's supervisor, and starting one for a branch that has none yet.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use execd_proto::{Code, Error, Result};

use super::{BranchHandle, BranchMessage, BranchSupervisor};
use crate::context::Context;
use crate::lock;
use crate::runner::{self, RunnerHandle};
use crate::store::{BranchRecord, Record};

pub(crate) struct Branches {
    host: Arc<Context>,
    supervised: Mutex<HashMap<i64, BranchHandle>>,
}

impl Branches {
    pub fn new(host: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { host, supervised: Mutex::default() })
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
            let make =
                |runner| BranchSupervisor { runner, branch, status: status.clone(), branches: self.clone() };
            BranchHandle { handle: runner::spawn(self.host.clone(), record, make), status }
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
        let Some(branch) = self.host.store.branch(base, name).await? else {
            let next = "Use a name from `execctl branch list`, or make it with `execctl branch create`.";
            return Err(Error::new(Code::NotFound, format_args!("there is no branch {name:?}"), next));
        };
        self.open(branch).await
    }

    /// Recovers any commit on this workspace that was cut off, so that the tree is whole.
    pub async fn settle(self: &Arc<Self>, base: i64) -> Result<()> {
        for branch in self.host.store.branches(base).await?.into_iter().filter(|it| it.deciding.is_some()) {
            self.open(branch).await?.ask(BranchMessage::Settle).await?;
        }
        Ok(())
    }
}

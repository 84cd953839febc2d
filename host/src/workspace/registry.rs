//! Finding a workspace's supervisor by name, and starting one for a workspace that has none yet.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use execd_policy::HostPath;
use execd_proto::{Code, Error, Result};
use tokio::sync::OwnedMutexGuard;

use super::{WorkspaceHandle, WorkspaceSupervisor};
use crate::branch::Branches;
use crate::context::Context;
use crate::lock;
use crate::runner::{self, RunnerHandle};
use crate::store::{Record, Who, qualified};

pub(crate) struct Workspaces {
    host: Arc<Context>,
    pub branches: Arc<Branches>,
    supervised: Mutex<HashMap<i64, WorkspaceHandle>>,
    /// By owner, then name. It only spares the store a query.
    names: Mutex<HashMap<u32, HashMap<String, WorkspaceHandle>>>,
    claims: Mutex<HashMap<(u32, Claim), Weak<Lock>>>,
}

type Lock = tokio::sync::Mutex<()>;

/// A lock on something of a user's, which one action holds at a time. They are taken in this order.
#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Claim {
    Name(String),
    Directory(HostPath),
    /// Changing this workspace from a branch.
    Commit(i64),
}

impl Workspaces {
    pub fn new(host: Arc<Context>) -> Arc<Self> {
        let (supervised, names, claims) = Default::default();
        Arc::new(Self { branches: Branches::new(host.clone()), host, supervised, names, claims })
    }

    pub fn get(&self, key: i64) -> Option<WorkspaceHandle> {
        lock(&self.supervised).get(&key).cloned()
    }

    /// The runners of all workspaces and branches.
    pub fn runners(&self) -> Vec<RunnerHandle> {
        let supervised = lock(&self.supervised);
        supervised.values().map(|it| RunnerHandle::clone(it)).chain(self.branches.runners()).collect()
    }

    /// Lets go of every supervisor, so that their tasks end.
    pub fn clear(&self) {
        lock(&self.supervised).clear();
        lock(&self.names).clear();
        self.branches.clear();
    }

    /// Drops a name that no longer leads to this workspace.
    pub fn unname(&self, record: &Record) {
        lock(&self.names).entry(record.owner.uid).or_default().retain(|_, handle| handle.key() != record.key);
    }

    pub fn remove(&self, record: &Record) {
        self.unname(record);
        lock(&self.supervised).remove(&record.key);
    }

    pub async fn claim(&self, uid: u32, claim: Claim) -> OwnedMutexGuard<()> {
        let turn = crate::shared_entry(&mut lock(&self.claims), (uid, claim), Lock::default);
        turn.lock_owned().await
    }

    /// The right to change the workspace, which one branch has at a time.
    pub async fn commit_turn(&self, base: &WorkspaceHandle, wait: Duration) -> Result<OwnedMutexGuard<()>> {
        let turn = self.claim(base.describe().owner, Claim::Commit(base.key()));
        let turn = tokio::time::timeout(wait, turn).await.map_err(|_| {
            let next = "Send it again when that is done; the branch is kept.";
            Error::new(Code::Busy, "another commit to this workspace is under way", next)
        })?;
        self.branches.settle(base.key()).await?;
        Ok(turn)
    }

    /// The one supervisor of a workspace.
    pub fn supervise(self: &Arc<Self>, record: Record) -> WorkspaceHandle {
        let (key, make) = (record.key, |runner| WorkspaceSupervisor { runner, workspaces: self.clone() });
        let spawn = || runner::spawn(self.host.clone(), record, make);
        lock(&self.supervised).entry(key).or_insert_with(spawn).clone()
    }

    /// The workspace that `who` means by `name`. Another user's looks like one that does not exist.
    pub async fn find(self: &Arc<Self>, who: Who, name: &str) -> Result<WorkspaceHandle> {
        if name.is_empty() {
            let next = "Name a workspace; `open` gives the name of a directory's.";
            return Err(Error::invalid("the request names no workspace", next));
        }
        let (uid, plain) = qualified(name).filter(|(uid, _)| who.reaches(*uid)).unwrap_or((who.uid, name));
        if let Some(known) = lock(&self.names).get(&uid).and_then(|names| names.get(plain)) {
            return Ok(known.clone());
        }
        if let Some(record) = self.host.store.record_named(uid, plain).await? {
            let workspace = self.supervise(record);
            lock(&self.names).entry(uid).or_default().insert(plain.into(), workspace.clone());
            return Ok(workspace);
        }
        let mut others = if who.uid == 0 { self.host.store.records_named(name).await? } else { Vec::new() };
        match (others.pop(), others.is_empty()) {
            (Some(only), true) => Ok(self.supervise(only)),
            (Some(_), false) => {
                let next = format_args!("Name it as UID/{name}; `execctl workspace list` shows the owners.");
                let message = format_args!("several users have a workspace {name:?}");
                Err(Error::new(Code::Ambiguous, message, next))
            }
            (None, _) if self.host.store.was_destroyed(uid, plain).await? => Err(destroyed(plain)),
            (None, _) => {
                let next =
                    "Use a name from `execctl workspace list`, or make it with `execctl workspace create`.";
                Err(Error::new(Code::NotFound, format_args!("there is no workspace {name:?}"), next))
            }
        }
    }
}

pub(crate) fn destroyed(name: &str) -> Error {
    let next = "Make it again with `execctl workspace create`; its ids will start afresh.";
    Error::new(Code::Destroyed, format_args!("the workspace {name:?} was destroyed"), next)
}

//! Finding a workspace's supervisor by name, and starting one for a workspace that has none yet.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use execd_proto::{Code, Error, Result};
use tokio::sync::OwnedMutexGuard;

use crate::access::Who;
use crate::host::Shared;
use crate::lock;
use crate::place::Place;
use crate::store::Record;
use crate::supervisor::Handle;

#[derive(Default)]
pub(crate) struct Registry {
    supervised: Mutex<HashMap<i64, Handle>>,
    /// By owner, then name. It only spares the store a query.
    names: Mutex<HashMap<u32, HashMap<String, Handle>>>,
    claims: Mutex<HashMap<(u32, Claim), Weak<Turn>>>,
}

type Turn = tokio::sync::Mutex<()>;

/// Something of a user's that one action at a time may decide about. They are taken in this order.
#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Claim {
    Name(String),
    Directory(Place),
    /// Changing this workspace from a branch.
    Commit(i64),
}

impl Registry {
    pub fn get(&self, key: i64) -> Option<Handle> {
        lock(&self.supervised).get(&key).cloned()
    }

    pub fn all(&self) -> Vec<Handle> {
        lock(&self.supervised).values().cloned().collect()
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
        let turn = crate::shared_entry(&mut lock(&self.claims), (uid, claim), Turn::default);
        turn.lock_owned().await
    }
}

impl Shared {
    /// The one supervisor of a workspace.
    pub fn supervise(self: &Arc<Self>, record: Record) -> Handle {
        lock(&self.registry.supervised)
            .entry(record.key)
            .or_insert_with(|| Handle::spawn(self.clone(), record))
            .clone()
    }

    /// The workspace that `who` means by `name`. Another user's looks like one that does not exist.
    pub async fn find(self: &Arc<Self>, who: Who, name: &str) -> Result<Handle> {
        if name.is_empty() {
            let next = "Name a workspace; `open` gives the name of a directory's.";
            return Err(Error::invalid("the request names no workspace", next));
        }
        let (uid, plain) = qualified(name).filter(|(uid, _)| who.reaches(*uid)).unwrap_or((who.uid, name));
        if let Some(known) = lock(&self.registry.names).get(&uid).and_then(|names| names.get(plain)) {
            return Ok(known.clone());
        }
        if let Some(record) = self.store.record_named(uid, plain).await? {
            let workspace = self.supervise(record);
            lock(&self.registry.names).entry(uid).or_default().insert(plain.into(), workspace.clone());
            return Ok(workspace);
        }
        let mut others = if who.uid == 0 { self.store.records_named(name).await? } else { Vec::new() };
        match (others.pop(), others.is_empty()) {
            (Some(only), true) => Ok(self.supervise(only)),
            (Some(_), false) => {
                let next = format_args!("Name it as UID/{name}; `execctl workspace list` shows the owners.");
                Err(Error::new(
                    Code::Ambiguous,
                    format_args!("several users have a workspace {name:?}"),
                    next,
                ))
            }
            (None, _) if self.store.was_destroyed(uid, plain).await? => Err(destroyed(plain)),
            (None, _) => {
                let next =
                    "Use a name from `execctl workspace list`, or make it with `execctl workspace create`.";
                Err(Error::new(Code::NotFound, format_args!("there is no workspace {name:?}"), next))
            }
        }
    }
}

/// Splits `UID/NAME`.
pub(crate) fn qualified(name: &str) -> Option<(u32, &str)> {
    name.split_once('/').and_then(|(uid, name)| Some((uid.parse().ok()?, name)))
}

pub(crate) fn destroyed(name: &str) -> Error {
    let next = "Make it again with `execctl workspace create`; its ids will start afresh.";
    Error::new(Code::Destroyed, format_args!("the workspace {name:?} was destroyed"), next)
}

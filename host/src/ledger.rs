//! The one place where an id is reserved, for the host's own actions and for execd's alike.
//!
//! An action holds its [`Reservation`] from before its first effect until its result is recorded, and only the holder
//! settles the id. Across a crash an intent in the store stands in for the reservation.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use execd_proto::{Digest, Error, Result};
use tokio::sync::watch;

use crate::lock;
use crate::store::{Known, Scope, Store};

type Key = (Scope, String);
/// The sender is only ever dropped, which wakes those who wait.
type Table = Mutex<HashMap<Key, (Digest, watch::Sender<()>)>>;

/// The ids of the actions that are under way.
#[derive(Default)]
pub(crate) struct Ledger(Arc<Table>);

/// The sole right to an id, until dropped.
pub(crate) struct Reservation {
    table: Arc<Table>,
    key: Key,
    pub digest: Digest,
}

impl Ledger {
    /// Takes an id for the request that `uid` sends, and says what the store has of that request. It waits while
    /// the same request is under way, and is refused if another is or was.
    pub async fn reserve(
        &self,
        store: &Store,
        (scope, id): (Scope, &str),
        uid: u32,
        digest: Digest,
    ) -> Result<(Reservation, Known)> {
        let reservation = self.take((scope, id.into()), digest).await?;
        Ok((reservation, store.look_up(scope, uid, id, digest).await?))
    }

    /// Takes an id that the host has just made up.
    pub fn reserve_fresh(&self, scope: Scope, id: &str, digest: Digest) -> Reservation {
        lock(&self.0).insert((scope, id.into()), (digest, watch::Sender::new(())));
        Reservation { table: self.0.clone(), key: (scope, id.into()), digest }
    }

    async fn take(&self, key: Key, digest: Digest) -> Result<Reservation> {
        loop {
            let mut released = match lock(&self.0).entry(key.clone()) {
                Entry::Vacant(free) => {
                    free.insert((digest, watch::Sender::new(())));
                    return Ok(Reservation { table: self.0.clone(), key, digest });
                }
                Entry::Occupied(taken) if taken.get().0 == digest => taken.get().1.subscribe(),
                Entry::Occupied(_) => return Err(Error::id_conflict()),
            };
            let _ = released.changed().await;
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.table).remove(&self.key);
    }
}

//! The one place where an id is reserved, for the host's own actions and for execd's alike.
//!
//! An action holds its [`Reservation`] from before its first effect until its result is recorded, and only the holder
//! settles the id. Across a crash an intent in the store stands in for the reservation.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};

use execd_proto::{Digest, Error, Result};
use tokio::sync::watch;

use super::{Known, Scope, Store};
use crate::lock;

type Key = (Scope, String);
/// The ids of the actions that are under way. A sender is only ever dropped, which wakes those who wait.
pub(super) type Reservations = Mutex<HashMap<Key, (Digest, watch::Sender<()>)>>;

/// The sole right to an id, until dropped.
pub(crate) struct Reservation {
    table: Arc<Reservations>,
    key: Key,
    pub digest: Digest,
}

impl Store {
    /// Takes an id for the request that `uid` sends, and says what the store has of that request. It waits while
    /// the same request is under way, and is refused if another is or was.
    pub async fn reserve(
        &self,
        (scope, id): (Scope, &str),
        uid: u32,
        digest: Digest,
    ) -> Result<(Reservation, Known)> {
        let reservation = self.take_id((scope, id.into()), digest).await?;
        Ok((reservation, self.look_up(scope, uid, id, digest).await?))
    }

    /// Takes an id that the host has just made up.
    pub fn reserve_fresh(&self, scope: Scope, id: &str, digest: Digest) -> Reservation {
        let table = self.reserved.clone();
        lock(&table).insert((scope, id.into()), (digest, watch::Sender::new(())));
        Reservation { table, key: (scope, id.into()), digest }
    }

    async fn take_id(&self, key: Key, digest: Digest) -> Result<Reservation> {
        loop {
            let mut released = match lock(&self.reserved).entry(key.clone()) {
                Entry::Vacant(free) => {
                    free.insert((digest, watch::Sender::new(())));
                    return Ok(Reservation { table: self.reserved.clone(), key, digest });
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

//! The list of a held run's changes. It is read before the decision ends the branch, and what does not fit the run's
//! reply is kept for a while, for `changes` to give.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use execd_proto::*;
use futures_util::FutureExt;

use crate::account::{Charge, Meter};
use crate::branch::{BranchHandle, BranchMessage};
use crate::lock;
use crate::workspace::WorkspaceHandle;

const KEPT_FOR: Duration = Duration::from_secs(60);
/// All lists together. Past it a list is cut short, which its `total` shows.
const MAX_BYTES: usize = 128 << 20;
/// Starts a cursor into a kept list.
const CURSOR: &str = "run:";

/// By workspace and a random name.
type Kept = Mutex<HashMap<(i64, String), Listing>>;

pub(crate) struct Listings {
    kept: Arc<Kept>,
    bytes: Meter,
}

pub(super) struct Listing {
    /// All but the paths.
    pub whole: ChangesResult,
    changes: Vec<PathChange>,
    charges: Vec<Charge>,
}

impl Default for Listings {
    fn default() -> Self {
        Self { kept: Arc::default(), bytes: Meter::new(MAX_BYTES) }
    }
}

impl Listings {
    pub(super) async fn read(&self, branch: &BranchHandle, name: &str) -> Result<Listing> {
        let page = |cursor| {
            let question = Changes { name: name.into(), cursor, summary: false };
            branch.ask(|to| BranchMessage::Changes(question, to))
        };
        let mut listing = Listing::of(page(String::new()).await?);
        while !listing.whole.cursor.is_empty() {
            let next = page(std::mem::take(&mut listing.whole.cursor)).await?;
            let size = next.encoded_len() + next.changes.len() * size_of::<PathChange>();
            let Some(charge) = self.bytes.charge(size, false) else { break };
            listing.charges.push(charge);
            listing.changes.extend(next.changes);
            listing.whole.cursor = next.cursor;
        }
        Ok(listing)
    }

    /// As much of a list as fits `room` bytes, with a cursor to the rest.
    pub(super) fn first_page(
        &self,
        base: &WorkspaceHandle,
        mut listing: Listing,
        not_held: Vec<String>,
        room: usize,
    ) -> ChangesResult {
        let key = (base.key(), fresh_id());
        listing.whole.not_held = not_held;
        let page = listing.page(&key.1, 0, room);
        if !page.cursor.is_empty() {
            lock(&self.kept).insert(key.clone(), listing);
            let kept = self.kept.clone();
            tokio::spawn(tokio::time::sleep(KEPT_FOR).map(move |()| drop(lock(&kept).remove(&key))));
        }
        page
    }

    /// The page at `cursor`, if that is one of these cursors.
    pub fn page(&self, base: &WorkspaceHandle, cursor: &str) -> Option<Result<ChangesResult>> {
        let (name, from) = cursor.strip_prefix(CURSOR)?.split_once(':')?;
        let kept = lock(&self.kept);
        let page = kept.get(&(base.key(), name.into())).zip(from.parse().ok());
        Some(page.map(|(listing, from)| listing.page(name, from, MAX_PAYLOAD)).ok_or_else(Error::id_expired))
    }
}

impl Listing {
    pub fn of(mut page: ChangesResult) -> Self {
        Self { changes: std::mem::take(&mut page.changes), whole: page, charges: Vec::new() }
    }

    fn page(&self, name: &str, from: usize, room: usize) -> ChangesResult {
        let mut page = ChangesResult { handed_on: Vec::new(), ..self.whole.clone() };
        page.cursor.clear();
        let mut size = page.encoded_len();
        for handed in self.whole.handed_on.iter().filter(|_| from == 0) {
            size += handed.encoded_len() + 4;
            page.handed_on.extend((size <= room).then(|| handed.clone()));
        }
        for (index, change) in self.changes.iter().enumerate().skip(from) {
            size += change.encoded_len() + 4;
            if size > room {
                page.cursor = format!("{CURSOR}{name}:{index}");
                break;
            }
            page.changes.push(change.clone());
        }
        page
    }
}

//! The list of a held run's changes. It is read before the decision ends the branch, and what does not fit the run's
//! reply is kept for a while, for `changes` to give.

use std::collections::{BTreeMap, HashMap};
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
/// How much of one action's history is read. Most have one step, which fits a page.
const MAX_HISTORY_PAGES: usize = 64;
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

    /// What one action changed, as the branch's history has it.
    pub async fn of_action(branch: &BranchHandle, id: &str) -> Result<Self> {
        let (mut steps, mut cursor) = (Vec::new(), String::new());
        for _ in 0..MAX_HISTORY_PAGES {
            let question = History { point: id.into(), cursor, limit: 0 };
            let page = match branch.ask(|to| BranchMessage::History(question, to)).await {
                // It was refused, and left no step.
                Err(error) if error.is(Code::NotFound) => HistoryResult::default(),
                page => page?,
            };
            steps.extend(page.steps);
            cursor = page.cursor;
            if cursor.is_empty() {
                break;
            }
        }
        Ok(Self::of(net_changes(steps)))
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

/// What steps changed together. They come newest first, and an action that overlapped others has several.
fn net_changes(steps: Vec<Step>) -> ChangesResult {
    use path_change::Kind::{Added, Deleted, Modified};
    let (mut net, mut unlisted) = (BTreeMap::<String, PathChange>::new(), 0u64);
    for list in steps.into_iter().rev().filter_map(|step| step.changes) {
        unlisted = unlisted.saturating_add(list.more);
        for mut entry in list.entries {
            match (net.remove(&entry.path).map(|earlier| earlier.kind()), entry.kind()) {
                (Some(Added), Deleted) => continue,
                (Some(Added), _) => entry.set_kind(Added),
                (Some(_), Added) => entry.set_kind(Modified),
                _ => {}
            }
            net.insert(entry.path.clone(), entry);
        }
    }
    let is_home = |entry: &PathChange| entry.path.trim_start_matches('"').starts_with('/');
    let (handed_on, changes): (Vec<_>, Vec<_>) = net.into_values().partition(is_home);
    let total = changes.iter().map(|it| it.folded.max(1)).fold(unlisted, u64::saturating_add);
    ChangesResult { changes, handed_on, total, ..ChangesResult::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_actions_steps_add_up_to_one_list() {
        let entry = |it: &str| {
            let kind = " AMD".find(&it[..1]).unwrap() as i32;
            PathChange { path: it[1..].into(), kind, ..PathChange::default() }
        };
        let step = |entries: &str, more| {
            let list = ChangeList { entries: entries.split(' ').map(entry).collect(), more, total: 0 };
            Step { changes: Some(list), ..Step::default() }
        };
        let net = net_changes(vec![step("Da Mb Ac Dd A/h", 0), step("Aa Ab Dc Md", 2)]);
        assert_eq!((net.changes, net.total), (["Ab", "Mc", "Dd"].map(entry).into(), 5));
        assert_eq!(net.handed_on, [entry("A/h")]);
    }
}

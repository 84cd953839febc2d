//! Replies under ids that their clients made up. Such a reply is needed only until its client has it, so what it
//! quotes of the workspace stays in memory, and afterwards only the id is kept.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use execd_proto::{Message, Reply};
use tokio::time::Instant;

use super::Scope;

/// Replies in memory. Past either limit the oldest is left to its row.
const MAX_REPLIES: usize = 16_384;
const MAX_BYTES: usize = 16 << 20;
/// How long a client tries to come back, by default.
const RECONNECT_TIME: Duration = Duration::from_secs(30);

/// The replies that no client is known to have.
#[derive(Default)]
pub(super) struct Unreceived {
    /// By uid and id.
    replies: HashMap<(u32, String), Kept>,
    by_age: BTreeMap<u64, (u32, String)>,
    arrivals: u64,
    bytes: usize,
    /// Received, and still in the store.
    pub spent: Vec<(Scope, String)>,
}

struct Kept {
    arrival: u64,
    since: Instant,
    scope: Scope,
    /// Encoded. Empty if the row has all of it.
    whole: Vec<u8>,
}

impl Unreceived {
    /// Keeps a reply for `uid`, and gives what of it may go to disk.
    pub fn keep(&mut self, uid: u32, scope: Scope, id: &str, reply: &Reply) -> Reply {
        let (key, bare) = ((uid, id.to_owned()), reply.without_content());
        let whole = if bare.is_some() { reply.encode_to_vec() } else { Vec::new() };
        self.remove(&key);
        self.arrivals += 1;
        self.bytes += whole.len();
        self.by_age.insert(self.arrivals, key.clone());
        self.replies.insert(key, Kept { arrival: self.arrivals, since: Instant::now(), scope, whole });
        while (self.replies.len() > MAX_REPLIES || self.bytes > MAX_BYTES)
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.remove(&oldest);
        }
        bare.unwrap_or_else(|| reply.clone())
    }

    /// The reply with its content, if that is still here.
    pub fn whole(&self, uid: u32, scope: Scope, id: &str) -> Option<Reply> {
        let kept = self.replies.get(&(uid, id.into()))?;
        Reply::decode(&kept.whole[..]).ok().filter(|_| kept.scope == scope && !kept.whole.is_empty())
    }

    pub fn receive(&mut self, uid: u32, id: &str) {
        if let Some(kept) = self.remove(&(uid, id.into())) {
            self.spent.push((kept.scope, id.into()));
        }
    }

    /// Until when a client may come back for content that only this process has.
    pub fn wanted_until(&self) -> Option<Instant> {
        let with_content = self.replies.values().filter(|kept| !kept.whole.is_empty());
        with_content.map(|kept| kept.since + RECONNECT_TIME).max()
    }

    fn remove(&mut self, key: &(u32, String)) -> Option<Kept> {
        let kept = self.replies.remove(key)?;
        self.by_age.remove(&kept.arrival);
        self.bytes -= kept.whole.len();
        Some(kept)
    }
}

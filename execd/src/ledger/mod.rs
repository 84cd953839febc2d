//! Runs each action at most once for each id, in bounded memory.
//!
//! The request loop passes a request's id and [`Digest`] to [`Ledger::admit`]. A new id is reserved, and the action
//! runs; a running one joins it; a finished one gets the same reply again; and the same id with another digest is
//! refused. [`Ledger::complete`] records the reply, or frees the id if the action was refused and had no effect.
//! [`Ledger::forget`] frees an id that the peer will not send again. After a restart the ledger is rebuilt from
//! [`Receipt`]s: the journal's for changes to files, and those of [`effects`] for everything else.
//!
//! Replies are evicted oldest first, but the id of an action with effects stays until it is forgotten: evicting it
//! would let the action run twice. Queries have a `ReplyCache` of their own, so they evict nothing else.

pub(crate) mod effects;

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use bytes::Bytes;
use execd_proto::{Code, Digest, Error, Kind, Message, Outcome, Reply, Result, Retry};
use execd_tree::Receipt;
use execd_tree::parallel::lock;
use tokio::sync::oneshot;

const MAX_IDS: usize = 250_000;
const REPLIES: Budget = Budget { count: 4096, bytes: 16 << 20 };
const QUERY_REPLIES: Budget = Budget { count: 256, bytes: 1 << 20 };

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("remembered_ids", MAX_IDS as u64),
    ("kept_replies", REPLIES.count as u64),
    ("kept_reply_bytes", REPLIES.bytes as u64),
    ("kept_query_replies", QUERY_REPLIES.count as u64),
    ("kept_query_reply_bytes", QUERY_REPLIES.bytes as u64),
];

/// What to do with a request.
pub(crate) enum Admission {
    /// Run it, then call [`Ledger::complete`].
    Run,
    /// It is running. Its encoded reply will come here.
    Join(oneshot::Receiver<Bytes>),
    /// It has run, with this encoded reply.
    Replay(Bytes),
}

pub(crate) struct Ledger(Mutex<Table>);

struct Table {
    entries: HashMap<Box<str>, Entry>,
    /// How many of the entries are not queries.
    pinned: usize,
    replies: ReplyCache,
    query_replies: ReplyCache,
}

struct Entry {
    digest: Digest,
    query: bool,
    state: State,
}

enum State {
    Running(Vec<oneshot::Sender<Bytes>>),
    /// The reply's slot in its cache, or `None` if it was evicted.
    Finished(Option<u64>),
}

impl Ledger {
    pub fn new(receipts: Vec<Receipt>) -> Self {
        let (replies, query_replies) = (ReplyCache::new(REPLIES), ReplyCache::new(QUERY_REPLIES));
        let mut table = Table { entries: HashMap::new(), pinned: 0, replies, query_replies };
        for Receipt { id, digest, reply } in receipts {
            table.remove(&id);
            table.insert(&id, Entry { digest, query: false, state: State::Finished(None) });
            if let Some(reply) = reply {
                table.keep(&id, false, reply.encode_to_vec().into());
            }
        }
        Self(Mutex::new(table))
    }

    /// Decides whether a request runs. One that `relieves` (frees resources) runs even when no more ids can be
    /// remembered.
    pub fn admit(&self, id: &str, digest: Digest, kind: Kind, relieves: bool) -> Result<Admission> {
        let mut table = lock(&self.0);
        let query = kind == Kind::Query;
        match table.entries.get_mut(id) {
            Some(entry) if entry.digest != digest => Err(Error::id_conflict()),
            Some(Entry { state: State::Running(joined), .. }) => {
                let (sender, receiver) = oneshot::channel();
                joined.push(sender);
                Ok(Admission::Join(receiver))
            }
            Some(_) => table.reply(id).map(Admission::Replay).ok_or_else(Error::id_expired),
            None => {
                if query || table.pinned < MAX_IDS {
                    table.insert(id, Entry { digest, query, state: State::Running(Vec::new()) });
                } else if !relieves {
                    let message = format_args!("execd remembers {MAX_IDS} ids and can take no more");
                    let next = "Release ids that will not be sent again with `forget`.";
                    return Err(Error::new(Code::Busy, message, next).with_retry(Retry::AfterChange));
                }
                Ok(Admission::Run)
            }
        }
    }

    /// Records how an admitted request ended, tells those who joined it, and gives the encoded reply.
    pub fn complete(&self, reply: &Reply) -> Bytes {
        let encoded = Bytes::from(reply.encode_to_vec());
        let mut table = lock(&self.0);
        let Some(Entry { state: State::Running(joined), query, .. }) = table.entries.get_mut(&*reply.id)
        else {
            return encoded;
        };
        let query = *query;
        let refused = reply.result.as_ref().is_some_and(Outcome::is_refusal);
        for joiner in joined.drain(..) {
            let _ = joiner.send(if refused { encoded.clone() } else { replayed(&encoded) });
        }
        if refused {
            table.remove(&reply.id);
        } else {
            table.keep(&reply.id, query, encoded.clone());
        }
        encoded
    }

    /// The encoded reply to a finished action, or `None` if the id is free.
    pub fn recall(&self, id: &str) -> Result<Option<Bytes>> {
        let table = lock(&self.0);
        match table.entries.get(id).map(|entry| &entry.state) {
            None => Ok(None),
            Some(State::Running(_)) => Err(Error::new(Code::Busy, "it is still running", "Ask again later.")),
            Some(State::Finished(_)) => table.reply(id).map(Some).ok_or_else(Error::id_expired),
        }
    }

    /// Every id that is remembered.
    pub fn ids(&self) -> Vec<String> {
        lock(&self.0).entries.keys().map(|id| id.to_string()).collect()
    }

    /// Frees the id of a finished action, and says whether there was one.
    pub fn forget(&self, id: &str) -> bool {
        let mut table = lock(&self.0);
        let finished = matches!(table.entries.get(id), Some(Entry { state: State::Finished(_), .. }));
        if finished {
            table.remove(id);
        }
        finished
    }
}

/// An encoded reply with `replayed` set. Joining two encoded messages merges them.
fn replayed(reply: &[u8]) -> Bytes {
    [reply, &Reply { replayed: true, ..Reply::default() }.encode_to_vec()].concat().into()
}

impl Table {
    fn cache(&mut self, query: bool) -> &mut ReplyCache {
        if query { &mut self.query_replies } else { &mut self.replies }
    }

    fn insert(&mut self, id: &str, entry: Entry) {
        self.pinned += usize::from(!entry.query);
        self.entries.insert(id.into(), entry);
    }

    fn remove(&mut self, id: &str) {
        let Some(entry) = self.entries.remove(id) else { return };
        self.pinned -= usize::from(!entry.query);
        if let State::Finished(Some(slot)) = entry.state {
            self.cache(entry.query).take(slot);
        }
    }

    fn reply(&self, id: &str) -> Option<Bytes> {
        let Entry { query, state: State::Finished(Some(slot)), .. } = self.entries.get(id)? else {
            return None;
        };
        let cache = if *query { &self.query_replies } else { &self.replies };
        cache.replies.get(slot).map(|(_, reply)| replayed(reply))
    }

    fn keep(&mut self, id: &str, query: bool, reply: Bytes) {
        let slot = self.cache(query).put(id, reply);
        self.finish(id, Some(slot));
        while let Some(evicted) = self.cache(query).evict() {
            if query { self.remove(&evicted) } else { self.finish(&evicted, None) }
        }
    }

    fn finish(&mut self, id: &str, slot: Option<u64>) {
        if let Some(entry) = self.entries.get_mut(id) {
            entry.state = State::Finished(slot);
        }
    }
}

struct Budget {
    count: usize,
    bytes: usize,
}

/// Encoded replies with their ids, oldest first.
struct ReplyCache {
    budget: Budget,
    replies: BTreeMap<u64, (Box<str>, Bytes)>,
    bytes: usize,
    next_slot: u64,
}

impl ReplyCache {
    fn new(budget: Budget) -> Self {
        Self { budget, replies: BTreeMap::new(), bytes: 0, next_slot: 0 }
    }

    fn put(&mut self, id: &str, reply: Bytes) -> u64 {
        self.next_slot += 1;
        self.bytes += reply.len();
        self.replies.insert(self.next_slot, (id.into(), reply));
        self.next_slot
    }

    fn take(&mut self, slot: u64) -> Option<Box<str>> {
        let (id, reply) = self.replies.remove(&slot)?;
        self.bytes -= reply.len();
        Some(id)
    }

    /// Drops the oldest reply if the cache is over its budget, and returns its id.
    fn evict(&mut self) -> Option<Box<str>> {
        let over = self.replies.len() > self.budget.count || self.bytes > self.budget.bytes;
        let oldest = *self.replies.keys().next().filter(|_| over)?;
        self.take(oldest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_ledger_takes_only_queries_relief_and_repeats_until_an_id_is_forgotten() {
        let digest = Digest([1; 17]);
        let ledger =
            Ledger::new((1..MAX_IDS).map(|n| Receipt { id: n.to_string(), digest, reply: None }).collect());
        let admit =
            |id, kind, relieves| ledger.admit(id, digest, kind, relieves).map(drop).map_err(|it| it.code);

        assert_eq!(admit("last", Kind::Change, false), Ok(()));
        assert_eq!(admit("more", Kind::Change, false), Err("busy".into()));
        assert_eq!(admit("query", Kind::Query, false), Ok(()));
        assert_eq!(admit("kill", Kind::Effect, true), Ok(()));
        assert_eq!(admit("1", Kind::Change, false), Err("id_expired".into()));
        assert!(ledger.forget("1") && !ledger.forget("last"));
        assert_eq!(admit("more", Kind::Change, false), Ok(()));
    }
}

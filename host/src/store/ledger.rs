//! The durable ledger: what was about to run, and what came of it.

use execd_proto::{Digest, Error, Message, Reply, Result};
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::{Change, Entry, Store, from_json, to_json};

/// The replies kept in one scope. Past it the oldest go, and their ids stay.
pub(crate) const MAX_REPLY_BYTES: usize = 32 << 20;
/// How far below that they then go, so that a run of small actions does not evict with each.
const EVICT_AHEAD: usize = 4 << 10;
/// How many rows one transaction deletes, so that it is short and fits a nearly full disk.
const BATCH: usize = 128;

/// What ids belong to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Scope(i64);

impl Scope {
    pub fn workspace(key: i64) -> Self {
        Self(key)
    }

    /// A user's actions on the host itself.
    pub fn user(uid: u32) -> Self {
        Self(-1 - i64::from(uid))
    }
}

/// An action that is about to run, with all that is needed to record its end after a crash.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Intent {
    pub digest: [u8; 17],
    /// It changes files in a transaction, so recovery can prove whether it happened.
    pub provable: bool,
    pub entry: Entry,
}

impl Store {
    /// The answer that an id already has: its recorded reply, or an error if that is gone or for another request.
    pub fn replay(&self, scope: Scope, id: &str, digest: Digest) -> Result<Option<Reply>> {
        let sql = "SELECT digest, reply FROM actions WHERE scope = ? AND id = ?";
        let found: Option<(Vec<u8>, Option<Vec<u8>>)> = self.read(|database| {
            database.prepare_cached(sql)?.query_row(params![scope.0, id], |row| row.try_into()).optional()
        })?;
        match found {
            None => Ok(None),
            Some((recorded, _)) if recorded != digest.0 => Err(Error::id_conflict()),
            Some((_, reply)) => {
                let reply =
                    reply.and_then(|reply| Reply::decode(&reply[..]).ok()).ok_or_else(Error::id_expired)?;
                Ok(Some(Reply { replayed: true, ..reply }))
            }
        }
    }

    /// The actions that have no result.
    pub fn intents(&self, scope: Scope) -> Result<Vec<Intent>> {
        let sql = "SELECT intent FROM intents WHERE scope = ?";
        self.read(|database| {
            database.prepare_cached(sql)?.query_map([scope.0], |row| from_json(row, 0))?.collect()
        })
    }

    /// Destroyed workspaces whose ids are still here.
    pub fn dead_scopes(&self) -> Result<Vec<Scope>> {
        let sql = "SELECT scope FROM reply_bytes WHERE scope >= 0 AND scope NOT IN (SELECT key FROM workspaces UNION SELECT key FROM branches)";
        self.read(|database| database.prepare(sql)?.query_map([], |row| row.get(0).map(Scope))?.collect())
    }

    /// Deletes a destroyed workspace's ids, a few at a time so that others are served meanwhile.
    pub async fn drop_scope(&self, scope: Scope) -> Result<()> {
        let sql = "DELETE FROM actions WHERE rowid IN (SELECT rowid FROM actions WHERE scope = ? LIMIT ?)";
        while self.write(|change| change.0.prepare_cached(sql)?.execute(params![scope.0, BATCH]))? == BATCH {
            tokio::task::yield_now().await;
        }
        self.write(|change| change.0.execute("DELETE FROM reply_bytes WHERE scope = ?", [scope.0]).map(drop))
    }
}

impl Change<'_> {
    pub fn intend(&self, scope: Scope, intent: &Intent) -> rusqlite::Result<()> {
        let row = params![scope.0, intent.entry.id, to_json(intent)?];
        self.0.prepare_cached("INSERT INTO intents VALUES (?, ?, ?)")?.execute(row).map(drop)
    }

    /// Records how an action ended. A refusal is audited, and leaves its id free.
    pub fn settle(&self, scope: Scope, intent: &Intent, reply: &Reply) -> rusqlite::Result<()> {
        let id = &intent.entry.id;
        self.0
            .prepare_cached("DELETE FROM intents WHERE scope = ? AND id = ?")?
            .execute(params![scope.0, id])?;
        self.audit(&intent.entry, &super::audit::ending(reply))?;
        if reply.result.as_ref().is_some_and(|outcome| outcome.is_refusal()) {
            return Ok(());
        }
        let reply = reply.encode_to_vec();
        let row = params![scope.0, id, intent.digest, reply];
        // A branch action and an action in its workspace can be in flight under one id. The first keeps it.
        if self.0.prepare_cached("INSERT OR IGNORE INTO actions VALUES (?, ?, ?, ?)")?.execute(row)? == 0 {
            return Ok(());
        }
        let mut kept = self.count_bytes(scope, reply.len() as i64)?;
        let wanted = MAX_REPLY_BYTES - if kept > MAX_REPLY_BYTES as i64 { EVICT_AHEAD } else { 0 };
        while kept > wanted as i64 {
            kept = self.count_bytes(scope, -self.evict_oldest(scope)?)?;
        }
        Ok(())
    }

    /// Takes back an id's answer, to make way for another.
    pub fn retract(&self, scope: Scope, id: &str) -> rusqlite::Result<()> {
        let sql = "DELETE FROM actions WHERE scope = ? AND id = ? RETURNING coalesce(length(reply), 0)";
        let size: i64 = self.0.query_row(sql, params![scope.0, id], |row| row.get(0))?;
        self.count_bytes(scope, -size).map(drop)
    }

    fn count_bytes(&self, scope: Scope, change: i64) -> rusqlite::Result<i64> {
        let sql = "INSERT INTO reply_bytes VALUES (?1, ?2) ON CONFLICT DO UPDATE SET bytes = bytes + ?2";
        self.0.prepare_cached(sql)?.execute([scope.0, change])?;
        self.0
            .prepare_cached("SELECT bytes FROM reply_bytes WHERE scope = ?")?
            .query_row([scope.0], |row| row.get(0))
    }

    /// Drops one reply, and gives its size.
    fn evict_oldest(&self, scope: Scope) -> rusqlite::Result<i64> {
        let sql = "SELECT rowid, length(reply) FROM actions INDEXED BY actions_with_reply
                   WHERE scope = ? AND reply IS NOT NULL ORDER BY rowid LIMIT 1";
        let (row, size): (i64, i64) =
            self.0.prepare_cached(sql)?.query_row([scope.0], |row| row.try_into())?;
        self.0.prepare_cached("UPDATE actions SET reply = NULL WHERE rowid = ?")?.execute([row])?;
        Ok(size)
    }
}

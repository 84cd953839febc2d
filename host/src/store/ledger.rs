//! The durable ledger: what was about to run, and what came of it.

use execd_proto::{Action, Digest, Disposition, Error, Kind, MAX_RECEIVED, Message, Outcome, Reply, Result};
use rusqlite::{OptionalExtension, params};
use tokio::time::Instant;

use super::{AUDIT_DAYS, Change, Entry, Role, Store, from_json, now_ms, to_json};
use crate::lock;

/// The replies kept in one scope. Past it the oldest go, and their ids stay.
pub(crate) const MAX_REPLY_BYTES: usize = 32 << 20;
/// How far below that they then go, so that a run of small actions does not evict with each.
const EVICT_AHEAD: usize = 4 << 10;
/// How many rows one transaction deletes, so that it is short and fits a nearly full disk.
const BATCH: usize = 128;

/// What ids belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope(pub(super) i64);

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
#[derive(Clone, Debug)]
pub(crate) struct Intent {
    pub digest: [u8; 17],
    /// It changes files in a transaction, so recovery can prove whether it happened.
    pub provable: bool,
    pub entry: Entry,
    /// Its client made the id up.
    pub ephemeral: bool,
    /// Present for a held run.
    pub run: Option<RunPlan>,
}

impl Intent {
    /// Whether it is for one of the host's own actions, which execd knows nothing of.
    pub fn is_hosts(&self) -> bool {
        Action::ALL.contains(&(&self.entry.action, Kind::Host))
    }
}

/// A held run's branch, and what is to become of it.
#[derive(Clone, Debug)]
pub(crate) struct RunPlan {
    pub branch: String,
    pub incarnation: String,
    pub on_success: Disposition,
    pub on_failure: Disposition,
    pub allow_sensitive: bool,
}

/// What the store has of a request.
pub(crate) enum Known {
    Nothing,
    /// It began, and has no result.
    Begun(Box<Intent>),
    Answered(Box<Reply>),
}

impl Store {
    /// What became of the request that `uid` sends under `id`. It is an error if the id is another request's, or
    /// if its reply is gone.
    pub async fn look_up(&self, scope: Scope, uid: u32, id: &str, digest: Digest) -> Result<Known> {
        let sql = "SELECT digest, reply, 'null' FROM actions WHERE scope = ?1 AND id = ?2
                   UNION ALL SELECT NULL, NULL, intent FROM intents WHERE scope = ?1 AND id = ?2";
        type Found = (Option<[u8; 17]>, Option<Vec<u8>>, Option<Intent>);
        let read = |row: &rusqlite::Row| -> rusqlite::Result<Found> {
            Ok((row.get(0)?, row.get(1)?, from_json(row, 2)?))
        };
        let found =
            self.read(|database| database.prepare_cached(sql)?.query_row((scope.0, id), read).optional());
        match found.await? {
            None => Ok(Known::Nothing),
            Some((_, _, Some(intent))) if intent.digest == digest.0 => Ok(Known::Begun(intent.into())),
            Some((Some(recorded), stored, _)) if recorded == digest.0 => {
                let whole = lock(&self.unreceived).whole(uid, scope, id);
                let reply =
                    whole.or_else(|| Reply::decode(&stored?[..]).ok()).ok_or_else(Error::id_expired)?;
                Ok(Known::Answered(Reply { replayed: true, ..reply }.into()))
            }
            Some(_) => Err(Error::id_conflict()),
        }
    }

    /// Whether an action has begun under this id.
    pub async fn knows(&self, scope: Scope, id: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM actions WHERE scope = ?1 AND id = ?2
                   UNION ALL SELECT 1 FROM intents WHERE scope = ?1 AND id = ?2";
        self.read(|database| database.prepare_cached(sql)?.exists((scope.0, id))).await
    }

    /// The actions that have no result.
    pub async fn intents(&self, scope: Scope) -> Result<Vec<Intent>> {
        self.rows("SELECT intent FROM intents WHERE scope = ?", [scope.0], |row| from_json(row, 0)).await
    }

    /// The held runs that have no result, each with its workspace's key.
    pub async fn unfinished_runs(&self) -> Result<Vec<(i64, Intent)>> {
        let sql = "SELECT scope, intent FROM intents WHERE intent -> 'run' IS NOT NULL";
        self.rows(sql, [], |row| Ok((row.get(0)?, from_json(row, 1)?))).await
    }

    /// What came of an id, whatever it asked for.
    pub async fn recorded(&self, scope: Scope, id: &str) -> Result<Option<Outcome>> {
        let sql = "SELECT reply FROM actions WHERE scope = ? AND id = ?";
        let found = self.read(|database| database.query_row(sql, (scope.0, id), |row| row.get(0)).optional());
        let decode = |stored: Option<Vec<u8>>| Reply::decode(&stored?[..]).ok()?.result;
        Ok(found.await?.map(|stored| decode(stored).unwrap_or(Outcome::Error(Error::id_expired()))))
    }

    /// Notes that `uid` has the replies under these made-up ids. They are dropped a batch at a time.
    pub async fn receive(&self, uid: u32, ids: &[String]) {
        let is_due = {
            let mut unreceived = lock(&self.unreceived);
            ids.iter().take(MAX_RECEIVED).for_each(|id| unreceived.receive(uid, id));
            unreceived.spent.len() >= BATCH
        };
        if is_due {
            self.drop_received().await;
        }
    }

    /// Drops the replies that have been received. One that a failure leaves will expire.
    pub async fn drop_received(&self) {
        let spent = std::mem::take(&mut lock(&self.unreceived).spent);
        if !spent.is_empty() {
            let drop_all = |it: &Change| spent.iter().try_for_each(|(scope, id)| it.drop_reply(*scope, id));
            let _ = self.write(drop_all).await;
        }
    }

    /// Until when a client may come back for a reply that only this process has whole.
    pub fn wanted_until(&self) -> Option<Instant> {
        lock(&self.unreceived).wanted_until()
    }

    /// Deletes a destroyed workspace's ids, a few at a time so that others are served meanwhile.
    pub async fn drop_scope(&self, scope: Scope) -> Result<()> {
        let sql = "DELETE FROM actions WHERE rowid IN (SELECT rowid FROM actions WHERE scope = ? LIMIT ?)";
        while self.write(|change| change.0.prepare_cached(sql)?.execute((scope.0, BATCH))).await? == BATCH {
            tokio::task::yield_now().await;
        }
        self.write(|change| change.execute("DELETE FROM reply_bytes WHERE scope = ?", [scope.0])).await
    }
}

impl Change<'_> {
    /// Holds an id across a crash, until it is settled or released.
    pub fn intend(&self, scope: Scope, intent: &Intent) -> rusqlite::Result<()> {
        let row = (scope.0, &intent.entry.id, to_json(intent)?);
        self.execute("INSERT OR REPLACE INTO intents VALUES (?, ?, ?)", row)
    }

    /// Frees the id of an action that was taken back.
    pub fn release(&self, scope: Scope, id: &str) -> rusqlite::Result<()> {
        self.execute("DELETE FROM intents WHERE scope = ? AND id = ?", (scope.0, id))
    }

    /// Records how an action ended. A refusal is audited, and leaves its id free.
    pub fn settle(&self, scope: Scope, intent: &Intent, reply: &Reply) -> rusqlite::Result<()> {
        let Entry { id, who, .. } = &intent.entry;
        self.release(scope, id)?;
        self.audit(&intent.entry, &super::audit::ending(reply))?;
        // Nobody asks twice for what the host does by itself.
        if who.role == Role::Host || reply.result.as_ref().is_some_and(|outcome| outcome.is_refusal()) {
            return Ok(());
        }
        let reply = match intent.ephemeral {
            true => lock(&self.1.unreceived).keep(who.uid, scope, id, reply).encode_to_vec(),
            false => reply.encode_to_vec(),
        };
        let expires_ms = intent.ephemeral.then(|| now_ms() + AUDIT_DAYS * 86_400_000);
        let row = params![scope.0, id, intent.digest, reply, expires_ms];
        // Recovery may have answered the very same request already.
        if self.0.prepare_cached("INSERT OR IGNORE INTO actions VALUES (?, ?, ?, ?, ?)")?.execute(row)? == 0 {
            return Ok(());
        }
        let mut kept = self.count_bytes(scope, reply.len() as i64)?;
        let wanted = MAX_REPLY_BYTES - if kept > MAX_REPLY_BYTES as i64 { EVICT_AHEAD } else { 0 };
        while kept > wanted as i64 {
            kept = self.count_bytes(scope, -self.evict_oldest(scope)?)?;
        }
        Ok(())
    }

    /// The id stays, so that whoever copies it from a result or the audit record runs nothing twice.
    fn drop_reply(&self, scope: Scope, id: &str) -> rusqlite::Result<()> {
        let sql = "SELECT rowid, length(reply) FROM actions WHERE scope = ? AND id = ? AND reply IS NOT NULL";
        let found = self.0.prepare_cached(sql)?.query_row((scope.0, id), |row| row.try_into()).optional()?;
        found.map_or(Ok(()), |found| self.count_bytes(scope, -self.evict(found)?).map(drop))
    }

    /// Deletes an id's answer, if it has one.
    pub fn retract(&self, scope: Scope, id: &str) -> rusqlite::Result<()> {
        let sql = "DELETE FROM actions WHERE scope = ? AND id = ? RETURNING coalesce(length(reply), 0)";
        let size: Option<i64> =
            self.0.prepare_cached(sql)?.query_row(params![scope.0, id], |row| row.get(0)).optional()?;
        size.map_or(Ok(()), |size| self.count_bytes(scope, -size).map(drop))
    }

    fn count_bytes(&self, scope: Scope, change: i64) -> rusqlite::Result<i64> {
        let sql = "INSERT INTO reply_bytes VALUES (?1, ?2) ON CONFLICT DO UPDATE SET bytes = bytes + ?2";
        self.execute(sql, [scope.0, change])?;
        let sql = "SELECT bytes FROM reply_bytes WHERE scope = ?";
        self.0.prepare_cached(sql)?.query_row([scope.0], |row| row.get(0))
    }

    /// Drops one reply, and gives its size.
    fn evict_oldest(&self, scope: Scope) -> rusqlite::Result<i64> {
        let sql = "SELECT rowid, length(reply) FROM actions INDEXED BY actions_with_reply
                   WHERE scope = ? AND reply IS NOT NULL ORDER BY rowid LIMIT 1";
        self.evict(self.0.prepare_cached(sql)?.query_row([scope.0], |row| row.try_into())?)
    }

    fn evict(&self, (row, size): (i64, i64)) -> rusqlite::Result<i64> {
        self.execute("UPDATE actions SET reply = NULL WHERE rowid = ?", [row]).map(|()| size)
    }
}

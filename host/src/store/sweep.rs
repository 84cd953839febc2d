//! Deleting the rows that have had their time. These statements read whole tables, so they run off the event loop.

use execd_proto::Result;

use super::audit::{EXPIRED, expiry};
use super::{Scope, Store, database, now_ms};

impl Store {
    /// Destroyed workspaces whose ids are still here.
    pub async fn dead_scopes(&self) -> Result<Vec<Scope>> {
        let sql = "SELECT scope FROM reply_bytes
                   WHERE scope >= 0 AND scope NOT IN (SELECT key FROM workspaces UNION SELECT key FROM branches)";
        self.slowly(|database| database.prepare(sql)?.query_map([], |row| row.get(0).map(Scope))?.collect())
            .await
    }

    /// Counts the audit entries that are past their time.
    pub async fn expired_audit(&self) -> Result<usize> {
        let sql = format!("SELECT count(*) FROM audit WHERE {EXPIRED}");
        self.slowly(move |database| database.query_row(&sql, [expiry()], |row| row.get(0))).await
    }

    /// Deletes those, and the made-up ids and destroyed names that are past theirs.
    pub async fn expire(&self) -> Result<()> {
        let _room = self.disk_reserve.lend_if_full();
        self.slowly(|database| {
            database::transaction(database, || {
                database.execute(&format!("DELETE FROM audit WHERE {EXPIRED}"), [expiry()])?;
                database.execute("DELETE FROM destroyed WHERE time_ms < ?", [expiry()])?;
                let now = [now_ms()];
                let sql = "UPDATE reply_bytes SET bytes = bytes - expired.size
                           FROM (SELECT scope, total(length(reply)) AS size FROM actions WHERE expires_ms < ? GROUP BY scope) AS expired
                           WHERE reply_bytes.scope = expired.scope";
                database.execute(sql, now)?;
                database.execute("DELETE FROM actions WHERE expires_ms < ?", now)?;
                database.execute("UPDATE host SET swept_ms = ?", now).map(drop)
            })
        })
        .await
    }

    /// When [`Self::expire`] last ran. After a crash, never.
    pub async fn swept_ms(&self) -> Result<i64> {
        self.read(|database| database.query_row("SELECT swept_ms FROM host", [], |row| row.get(0))).await
    }

    /// Gives the disk back the space that deleted rows took.
    pub async fn shrink(&self) -> Result<()> {
        self.slowly(|database| {
            let mut vacuum = database.prepare("PRAGMA incremental_vacuum")?;
            vacuum.query_map([], |_| Ok(()))?.try_for_each(|step| step)?;
            database.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
            database::start_log(database)
        })
        .await
    }
}

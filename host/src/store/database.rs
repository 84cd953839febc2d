//! The connection to SQLite, used so that the event loop never waits for the disk.
//!
//! A short statement touches only the page cache, and costs less than a trip to another thread, so it runs on the
//! loop. Whatever calls fsync or reads a whole table takes the connection to a thread, and other users await it.

use std::cell::Cell;
use std::sync::Arc;

use rusqlite::Connection;
use tokio::sync::{Mutex, OwnedMutexGuard};

/// The write-ahead log is copied into the database when it has this many pages.
const CHECKPOINT_PAGES: i32 = 1000;

thread_local! {
    /// The log's length after this thread's last commit. SQLite's hook takes no closure.
    static LOG_PAGES: Cell<i32> = const { Cell::new(0) };
}

/// Holds `None` once closed.
pub(super) struct Database(Arc<Mutex<Option<Connection>>>);

pub(super) type Guard = OwnedMutexGuard<Option<Connection>>;

impl Database {
    pub fn new(connection: Connection) -> Self {
        // This replaces the hook by which SQLite would checkpoint within a commit.
        connection.wal_hook(Some(|_, pages| {
            LOG_PAGES.set(pages);
            Ok(())
        }));
        Self(Arc::new(Mutex::new(Some(connection))))
    }

    /// Does not yield unless a thread has the connection.
    pub async fn lock(&self) -> Guard {
        match self.0.clone().try_lock_owned() {
            Ok(guard) => guard,
            Err(_) => self.0.clone().lock_owned().await,
        }
    }
}

/// Lets go of the connection after a commit, by way of a checkpoint if one is due.
pub(super) fn release(guard: Guard) {
    if LOG_PAGES.take() >= CHECKPOINT_PAGES {
        // After a failure the log goes on growing, and the next commit tries again.
        tokio::task::spawn_blocking(move || guard.as_ref().map(checkpoint));
    }
}

/// Copies the log into the database, so that it is used again from its start.
pub(super) fn checkpoint(connection: &Connection) -> rusqlite::Result<()> {
    connection.execute_batch("PRAGMA wal_checkpoint(RESTART)")?;
    start_log(connection)
}

/// The first commit to an empty log syncs its header. This is that commit, and changes nothing.
pub(super) fn start_log(connection: &Connection) -> rusqlite::Result<()> {
    let version: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    connection.pragma_update(None, "user_version", version)
}

/// Runs `work` as one transaction.
pub(super) fn transaction<T>(
    connection: &Connection,
    work: impl FnOnce() -> rusqlite::Result<T>,
) -> rusqlite::Result<T> {
    let run = |sql| connection.prepare_cached(sql)?.execute([]);
    run("BEGIN IMMEDIATE")?;
    let made = work().and_then(|made| run("COMMIT").map(|_| made));
    if !connection.is_autocommit() {
        run("ROLLBACK")?;
    }
    made
}

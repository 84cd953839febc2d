//! The host's one SQLite database: registry, ledger and audit record.
//!
//! A commit reaches the kernel before it returns, so it survives any process's death. Only `sync` and an
//! orderly close wait for the disk.

mod audit;
mod branches;
mod database;
mod ephemeral;
mod grants;
mod ledger;
mod open;
mod records;
mod reserve;
mod sweep;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub(crate) use audit::{AUDIT_DAYS, Entry, now_ms, subject};
pub(crate) use branches::{BranchRecord, Deciding};
use execd_proto::{Code, Error, Result, Retry};
pub(crate) use grants::{GRANTS_PAGE, GrantRecord, Terms};
pub(crate) use ledger::{Intent, Known, MAX_REPLY_BYTES, RunPlan, Scope};
pub(crate) use records::{RECORDS_PAGE, Record, Setup, Unnamed, fresh_key};
pub(crate) use reserve::Loan;
use rusqlite::{Connection, ErrorCode};
use tokio::sync::Notify;

use self::database::Database;
use self::ephemeral::Unreceived;
use self::reserve::{Need, Reserve};

pub(crate) struct Store {
    path: PathBuf,
    database: Database,
    pub reserve: Arc<Reserve>,
    unreceived: Mutex<Unreceived>,
    /// The variables that unnamed workspaces' policies set, by key. Each caller brings its own, and they may be
    /// secrets, so they stay off the disk.
    variables: Mutex<HashMap<i64, BTreeMap<String, String>>>,
    /// Wakes those who follow the audit record.
    pub written: Notify,
    /// Wakes those who wait for a request to be made or answered.
    pub grant_changed: Notify,
}

/// A transaction. All of it is kept, or none.
pub(crate) struct Change<'a>(&'a Connection, &'a Store);

impl Store {
    /// Opens the store in a state directory, making it or bringing it up to date. If the disk is full, the room
    /// that was lent for starting comes with it.
    pub fn open(state: &Path) -> Result<(Self, Option<Loan>)> {
        let (path, reserve) = (state.join("store.db"), Reserve::new(state));
        let room = reserve.lend_if_full();
        let database = Database::new(open::open(&path)?);
        reserve.refill();
        let (unreceived, variables, written, grant_changed) = Default::default();
        Ok((Self { path, database, reserve, unreceived, variables, written, grant_changed }, room))
    }

    /// Runs a statement that reads a few rows.
    async fn read<T>(&self, query: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        let guard = self.database.lock().await;
        attempt(guard.as_ref(), query)?.map_err(|error| explain(&self.path, &error))
    }

    /// Runs work that may wait for the disk.
    async fn slowly<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let guard = self.database.lock().await;
        let done = tokio::task::spawn_blocking(move || attempt(guard.as_ref(), work));
        done.await.map_err(Error::internal)??.map_err(|error| explain(&self.path, &error))
    }

    /// Makes a change, with room from the reserve if the disk is full.
    pub async fn write<T>(&self, change: impl Fn(&Change) -> rusqlite::Result<T>) -> Result<T> {
        self.write_for(Need::Work, change).await
    }

    /// Makes a change that frees resources, and may take the last of the reserve.
    pub async fn write_to_relieve(&self, change: impl Fn(&Change) -> rusqlite::Result<()>) -> Result<()> {
        self.write_for(Need::Relief, change).await
    }

    async fn write_for<T>(&self, need: Need, change: impl Fn(&Change) -> rusqlite::Result<T>) -> Result<T> {
        let mut room = None;
        loop {
            let guard = self.database.lock().await;
            let commit = |it: &Connection| database::transaction(it, || change(&Change(it, self)));
            match attempt(guard.as_ref(), commit)? {
                Ok(made) => {
                    database::release(guard);
                    self.reserve.refill();
                    self.written.notify_waiters();
                    return Ok(made);
                }
                Err(error) if is_full(&error) && room.is_none() => drop(guard),
                Err(error) => return Err(explain(&self.path, &error)),
            }
            room = Some(self.reserve.lend(need));
            // A log that is used again from its start needs no new room.
            let _ = self.slowly(database::checkpoint).await;
        }
    }

    /// Closes in order, so that the record can be trusted after the machine restarts.
    pub async fn close(&self) {
        self.drop_received().await;
        let (_room, mut guard) = (self.reserve.lend_if_full(), self.database.lock().await);
        if let Ok(Some(Err(error))) = tokio::task::spawn_blocking(move || guard.take().map(open::close)).await
        {
            tracing::warn!(%error, "cannot close the store in order");
        }
    }
}

/// Uses the connection, unless it is closed.
fn attempt<T>(
    database: Option<&Connection>,
    work: impl FnOnce(&Connection) -> rusqlite::Result<T>,
) -> Result<rusqlite::Result<T>> {
    let database = database.ok_or_else(stopping)?;
    let done = work(database);
    if done.as_ref().is_err_and(is_damage) {
        // Writing on could destroy what can still be recovered.
        let _ = database.pragma_update(None, "query_only", true);
    }
    Ok(done)
}

/// The refusal of new work by a host that is stopping.
pub(crate) fn stopping() -> Error {
    Error::new(Code::Disconnected, "the host is stopping", "Connect again and send the same id.")
}

/// The refusal of an action that a restart kept from running.
pub(crate) fn cut_off() -> Error {
    Error::new(Code::Busy, "the workspace restarted before it could answer", "Send the same id again.")
}

fn is_damage(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

fn is_full(error: &rusqlite::Error) -> bool {
    use ErrorCode::{CannotOpen, DiskFull, SystemIoFailure};
    matches!(error.sqlite_error_code(), Some(DiskFull | SystemIoFailure | CannotOpen))
}

fn explain(path: &Path, error: &rusqlite::Error) -> Error {
    tracing::error!(%error, "the store failed");
    if !is_full(error) {
        return open::damaged(path, error);
    }
    let message = format_args!("the host cannot keep its record in {}: {error}", path.display());
    let next = "Free space on that disk, for instance with `execctl gc`, then send the same id again.";
    Error::new(Code::Io, message, next).with_retry(Retry::AfterChange)
}

fn to_json(value: &impl serde::Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

fn from_json<T: serde::de::DeserializeOwned>(row: &rusqlite::Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(column, rusqlite::types::Type::Text, error.into())
    })
}

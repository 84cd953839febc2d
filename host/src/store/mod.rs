//! What must last: the host's one SQLite database, and the directory that it is in.
//!
//! It holds a [`Record`] of each workspace, a [`BranchRecord`] of each branch, the grants, the audit record, and the
//! ledger that makes an id run once. An action first takes a [`Reservation`] of its id, which also tells what is
//! [`Known`] of it. If its effect cannot be recorded in the same transaction as its reply, it then writes an
//! [`Intent`], acts, and settles that with the reply. A host that finds an intent after a crash never runs the action
//! again unless it can prove that it had no effect. [`Operation`] is that sequence for the host's own actions.
//! `rows` has the stored format.
//!
//! A commit reaches the kernel before it returns, so it survives any process's death. Only `sync` and an
//! orderly close wait for the disk.

mod audit;
mod branches;
mod database;
mod disk_reserve;
mod ephemeral;
mod grants;
mod layers;
mod ledger;
mod open;
mod operation;
mod rebuild;
mod records;
mod reservation;
mod rows;
mod state_dir;
mod sweep;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub(crate) use audit::{AUDIT_DAYS, Entry, Role, Who, now_ms, subject};
pub(crate) use branches::{BRANCHES_PAGE, BranchRecord, Deciding};
pub(crate) use disk_reserve::Loan;
use execd_proto::{Code, Error, Result, Retry};
pub(crate) use grants::{GRANTS_PAGE, GrantRecord, KEPT_CLOSED, Terms};
pub(crate) use layers::{Frozen, LayerKind, LayerRecord};
pub(crate) use ledger::{Intent, Known, MAX_REPLY_BYTES, RunPlan, Scope};
pub(crate) use open::boot_id;
pub(crate) use operation::Operation;
pub(crate) use rebuild::{Fingerprint, Journal, Step};
pub(crate) use records::{MAX_NAME, RECORDS_PAGE, Record, Setup, Unnamed, fresh_key, qualified};
pub(crate) use reservation::Reservation;
use rusqlite::{Connection, ErrorCode, Params, Row};
pub(crate) use state_dir::{StateDir, discard, disk_usage};
use tokio::sync::Notify;

use self::database::Database;
use self::disk_reserve::{Need, Reserve};
use self::ephemeral::Unreceived;
use self::reservation::Reservations;
use self::rows::{from_json, to_json};

pub(crate) struct Store {
    path: PathBuf,
    database: Database,
    pub disk_reserve: Arc<Reserve>,
    reserved: Arc<Reservations>,
    unreceived: Mutex<Unreceived>,
    /// By workspace.
    unstored: Mutex<HashMap<i64, records::Unstored>>,
    /// Wakes those who follow the audit record.
    pub written: Notify,
    /// Wakes those who wait for a request to be made or answered.
    pub grant_changed: Notify,
}

/// A transaction. All of it is kept, or none.
pub(crate) struct Change<'a>(&'a Connection, &'a Store);

impl Change<'_> {
    fn execute(&self, sql: &str, params: impl Params) -> rusqlite::Result<()> {
        self.0.prepare_cached(sql)?.execute(params).map(drop)
    }
}

type ReadRow<T> = fn(&Row) -> rusqlite::Result<T>;

impl Store {
    /// Opens the store in a state directory, making it or bringing it up to date. If the disk is full, the room
    /// that was lent for starting comes with it.
    pub fn open(state: &Path) -> Result<(Self, Option<Loan>)> {
        let (path, disk_reserve) = (state.join("store.db"), Reserve::new(state));
        let room = disk_reserve.lend_if_full();
        let database = Database::new(open::open(&path)?);
        disk_reserve.refill();
        let (reserved, unreceived, unstored, written, grant_changed) = Default::default();
        let store =
            Self { path, database, disk_reserve, reserved, unreceived, unstored, written, grant_changed };
        Ok((store, room))
    }

    /// Runs a statement that reads a few rows.
    async fn read<T>(&self, query: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        let guard = self.database.lock().await;
        attempt(guard.as_ref(), query)?.map_err(|error| explain(&self.path, &error))
    }

    async fn rows<T>(&self, sql: &str, params: impl Params, read: ReadRow<T>) -> Result<Vec<T>> {
        self.read(|database| database.prepare_cached(sql)?.query_map(params, read)?.collect()).await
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
                    self.disk_reserve.refill();
                    self.written.notify_waiters();
                    return Ok(made);
                }
                Err(error) if is_full(&error) && room.is_none() => drop(guard),
                Err(error) => return Err(explain(&self.path, &error)),
            }
            room = Some(self.disk_reserve.lend(need));
            // A log that is used again from its start needs no new room.
            let _ = self.slowly(database::checkpoint).await;
        }
    }

    /// Closes in order, so that the record can be trusted after the machine restarts.
    pub async fn close(&self) {
        self.drop_received().await;
        let (_room, mut guard) = (self.disk_reserve.lend_if_full(), self.database.lock().await);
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

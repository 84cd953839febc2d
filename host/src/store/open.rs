//! Opening the store. Nothing is written to one that is damaged or newer than this program.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use execd_proto::{Code, Error, Result, Retry};
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE as KEEP_LOG_ON_CLOSE;
use rusqlite::{Connection, OpenFlags};

use super::explain;

/// Step n takes a store from version n to n + 1. A released step never changes.
const MIGRATIONS: &[&str] = &[include_str!("v1.sql"), include_str!("v2.sql"), include_str!("v3.sql")];
/// A larger store is checked through only after a crash, to keep starting quick.
const ALWAYS_CHECKED: u64 = 4 << 20;

pub fn open(path: &Path) -> Result<Connection> {
    open_with(path, MIGRATIONS)
}

fn open_with(path: &Path, migrations: &[&str]) -> Result<Connection> {
    let failed = |error| explain(path, &error);
    if path.symlink_metadata().is_err() {
        create(path, migrations)?;
    }
    // SQLite would take an empty file for a new database, and delete its log.
    let size = path.metadata().map_err(|error| damaged(path, error))?.len();
    if size == 0 {
        return Err(damaged(path, "the file is empty"));
    }
    let database = connect(path).map_err(failed)?;
    let version: usize =
        database.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
    if version > migrations.len() {
        let message = format_args!("{} has format {version}, from a newer execd than this", path.display());
        let next = "Use the newer execd, or set EXECD_STATE_DIR to another directory.";
        return Err(Error::new(Code::Unsupported, message, next));
    }
    let boot: Option<String> =
        database.query_row("SELECT boot FROM host", [], |row| row.get(0)).map_err(failed)?;
    if boot.is_some() || size <= ALWAYS_CHECKED {
        let verdict: String =
            database.query_row("PRAGMA quick_check(1)", [], |row| row.get(0)).map_err(failed)?;
        if verdict != "ok" {
            return Err(damaged(path, verdict));
        }
    }
    database.set_db_config(KEEP_LOG_ON_CLOSE, false).map_err(failed)?;
    migrate(&database, version, migrations).map_err(failed)?;

    let this_boot = boot_id().map_err(Error::internal)?;
    mark_open(&database, boot.as_deref(), this_boot.trim()).map_err(failed)?;
    Ok(database)
}

/// What tells this boot of the machine from any other, as a line.
pub fn boot_id() -> io::Result<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let database = Connection::open_with_flags(path, flags)?;
    database.set_db_config(KEEP_LOG_ON_CLOSE, true)?;
    database.set_prepared_statement_cache_capacity(64);
    // There is one host, so no lock need be taken for each statement.
    database.pragma_update(None, "locking_mode", "exclusive")?;
    Ok(database)
}

/// A store appears whole under its name, so one that is there and incomplete is known to be damaged.
fn create(path: &Path, migrations: &[&str]) -> Result<()> {
    let draft = path.with_extension("new");
    let make = || -> std::result::Result<(), Box<dyn std::error::Error>> {
        if path.with_extension("db-wal").exists() {
            return Err("it is missing, but its log store.db-wal is there".into());
        }
        let file = File::options().create(true).write(true).truncate(true).mode(0o600).open(&draft)?;
        let database = connect(&draft)?;
        database.execute_batch(
            "PRAGMA journal_mode = off; PRAGMA synchronous = off; PRAGMA auto_vacuum = incremental",
        )?;
        migrate(&database, 0, migrations)?;
        database.execute_batch("PRAGMA journal_mode = wal")?;
        database.set_db_config(KEEP_LOG_ON_CLOSE, false)?;
        drop(database);
        file.sync_data()?;
        Ok(fs::rename(&draft, path)?)
    };
    make().map_err(|error| {
        let next = "Make room on its disk, or set EXECD_STATE_DIR to another directory.";
        Error::new(Code::Io, format_args!("cannot make {}: {error}", path.display()), next)
    })
}

fn migrate(database: &Connection, from: usize, migrations: &[&str]) -> rusqlite::Result<()> {
    if from == migrations.len() {
        return Ok(());
    }
    let all_or_none = database.unchecked_transaction()?;
    migrations[from..].iter().try_for_each(|step| database.execute_batch(step))?;
    database.pragma_update(None, "user_version", migrations.len())?;
    all_or_none.commit()
}

/// Notes on disk that the store is in use. If it was when the machine went down, its last commits may be lost,
/// so every workspace gets a new incarnation.
fn mark_open(database: &Connection, last_boot: Option<&str>, this_boot: &str) -> rusqlite::Result<()> {
    database.pragma_update(None, "synchronous", "full")?;
    let change = database.unchecked_transaction()?;
    if last_boot.is_some_and(|last| last != this_boot) {
        tracing::warn!("the machine went down under the last host, so workspaces get new incarnations");
        for table in ["workspaces", "branches"] {
            database.execute(&format!("UPDATE {table} SET incarnation = lower(hex(randomblob(12)))"), [])?;
        }
        database.execute("UPDATE frozen_layers SET reusable = false", [])?;
    }
    // A crash may have left files behind.
    database.execute("UPDATE host SET boot = ?, swept_ms = iif(boot IS NULL, swept_ms, 0)", [this_boot])?;
    change.commit()?;
    database.pragma_update(None, "synchronous", "normal")
}

/// The log is ordered, so a disk that has this mark has every commit before it.
pub fn close(database: Connection) -> rusqlite::Result<()> {
    database.execute("UPDATE host SET boot = NULL", [])?;
    database.close().map_err(|(_, error)| error)
}

pub fn damaged(path: &Path, why: impl Display) -> Error {
    let next = "Restore it from a backup, or move the state directory aside to start afresh.";
    Error::new(Code::Io, format_args!("{} is damaged: {why}", path.display()), next)
        .with_retry(Retry::AfterChange)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(database: &Connection) -> usize {
        database.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap()
    }

    #[test]
    fn migrations_keep_rows_and_apply_all_or_none() {
        let state = tempfile::tempdir().unwrap();
        let path = state.path().join("store.db");
        let database = open(&path).unwrap();
        database.execute("INSERT INTO destroyed VALUES (1, 'kept', 0)", []).unwrap();
        close(database).unwrap();
        assert_eq!(fs::read_dir(&state).unwrap().count(), 1, "a draft's file is left");

        let add = "ALTER TABLE destroyed ADD COLUMN why TEXT DEFAULT 'old'";
        assert!(open_with(&path, &[MIGRATIONS, &[add, "NOT SQL"]].concat()).is_err());
        assert_eq!(version(&open(&path).unwrap()), MIGRATIONS.len());

        let database = open_with(&path, &[MIGRATIONS, &[add]].concat()).unwrap();
        let row: String =
            database.query_row("SELECT name || why FROM destroyed", [], |row| row.get(0)).unwrap();
        assert_eq!((version(&database), &*row), (MIGRATIONS.len() + 1, "keptold"));
    }
}

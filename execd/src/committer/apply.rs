//! Turns changes into one transaction on the base, and refuses those that need the owner's approval.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use execd_proto::{Code, Effect, Error, FileKind, Progress, Result, Retry};
use execd_tree::errors::path_error;
use execd_tree::path::{show, split};
use execd_tree::{Delete, Entry, Meta, New, Piece, Root, Shape, Transaction};

use super::content::FileState;
use super::scan::{Change, Scan, is_ours};

const ATTEMPTS: usize = 4;
/// How many paths an error's message names.
const NAMED: usize = 10;
/// How much of an error's details its paths may fill.
const DETAIL_BYTES: usize = 4000;

/// The progress of the running commit or undo.
#[derive(Default)]
pub(super) struct Meter {
    done: Arc<AtomicU64>,
    total: AtomicU64,
}

impl Meter {
    pub fn start(&self, total: usize) {
        self.done.store(0, Ordering::Relaxed);
        self.total.store(total as u64, Ordering::Relaxed);
    }

    pub fn read(&self) -> Progress {
        Progress { done: self.done.load(Ordering::Relaxed), total: self.total.load(Ordering::Relaxed) }
    }

    /// Only deletions are counted here. The transaction counts each new entry as it copies it.
    pub fn count_deletion(&self) {
        self.done.fetch_add(1, Ordering::Relaxed);
    }
}

/// The transaction that makes these changes in `base`.
pub(super) fn transaction(base: &Root, scan: &Scan, force: bool, meter: &Meter) -> Result<Transaction> {
    let mut transaction = Transaction::default();
    if force {
        transaction.ignore_writers();
    }
    transaction.count_copies_in(meter.done.clone());
    let (mut rest, mut parents) = (&scan.changes[..], BTreeSet::new());
    while let Some(change) = rest.split_off_first() {
        // A rollback recreates a removed directory with this mode, and must then be able to refill it.
        let found =
            change.found.map(|old| Meta { mode: old.mode | if old.is_dir() { 0o700 } else { 0 }, ..old });
        let at = Entry { path: change.path.clone(), found };
        match &change.new {
            Some(new) if new.is_dir() && change.was_dir() => {
                transaction.finish_directory(&at.path, Some(new.mode), None);
                meter.done.fetch_add(1, Ordering::Relaxed);
                continue;
            }
            Some(new) => {
                let inner =
                    rest.iter().take_while(|it| new.is_dir() && it.path.starts_with(&at.path)).count();
                let all = [change].into_iter().chain(rest.split_off(..inner).unwrap_or_default());
                let pieces = all.filter_map(|it| Some(piece(it, it.new.as_ref()?, force))).collect();
                transaction.put(&at, New::Copy(pieces))?;
            }
            None => transaction.delete(&at, Delete::Entry)?,
        }
        parents.insert(split(&change.path).0);
        parents.extend(change.was_dir().then_some(&*change.path));
    }
    for parent in parents {
        if let Some(dir) =
            base.look(parent)?.filter(|it| it.is_dir() && it.mode & 0o700 != 0o700 && is_ours(*it))
        {
            transaction.unlock_directory(parent, dir.mode);
        }
    }
    for retime in &scan.retimes {
        if retime.found.is_dir() {
            transaction.finish_directory(&retime.path, None, Some(retime.modified_ns));
        } else {
            let at = Entry { path: retime.path.clone(), found: Some(retime.found) };
            transaction.set_modified(&at, retime.modified_ns)?;
        }
    }
    Ok(transaction)
}

fn piece(change: &Change, new: &FileState, force: bool) -> Piece {
    let (root, name) = &change.source;
    let shape = match new.kind() {
        FileKind::Directory => Shape::Directory,
        FileKind::Symlink => Shape::Symlink(new.content.clone()),
        FileKind::Fifo => Shape::Fifo,
        _ => Shape::File {
            root: root.clone(),
            path: name.as_ref().unwrap_or(&change.path).clone(),
            size: new.size,
        },
    };
    let group = new.group.filter(|_| !force && (new.is_file() || new.is_dir()));
    Piece { path: change.path.clone(), shape, mode: new.mode, modified_ns: new.modified_ns, group }
}

/// Runs `attempt` again if a path changed between the scan and the transaction. An editor's `git status` does that to
/// the index, and it is not a conflict.
pub(super) fn retry_races<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let lost_race =
        |it: &Error| it.is(Code::Conflict) && (it.effect(), it.retry()) == (Effect::None, Retry::Later);
    (1..ATTEMPTS).map(|_| attempt()).find(|it| !it.as_ref().is_err_and(lost_race)).unwrap_or_else(attempt)
}

/// Refuses to change what the policy hides or makes read-only. No flag overrules this.
pub(super) fn refuse_protected(
    changes: &[Change],
    is_protected: impl Fn(&Change) -> bool,
    what: &str,
    next: &str,
) -> Result<()> {
    let what = format!("{what}, because the workspace's policy hides these paths or makes them read-only");
    refuse(changes, is_protected, Code::Denied, &what, next)
        .map_err(|error| error.with_retry(Retry::AfterChange))
}

/// Refuses if there is any change for which `applies` holds, and names those.
pub(super) fn refuse(
    changes: &[Change],
    applies: impl Fn(&Change) -> bool,
    code: Code,
    what: &str,
    next: &str,
) -> Result<()> {
    let paths: Vec<&PathBuf> = changes.iter().filter(|it| applies(it)).map(|it| &it.path).collect();
    let Some(first) = paths.first() else { return Ok(()) };
    let shown = || paths.iter().map(|path| show(path));
    let mut named = shown().take(NAMED).collect::<Vec<_>>().join(", ");
    if paths.len() > NAMED {
        named += &format!(" and {} more", paths.len() - NAMED);
    }
    let mut bytes = 0;
    let fitting = shown().take_while(|path| {
        bytes += path.len() + 1;
        bytes <= DETAIL_BYTES
    });
    Err(path_error(code, first, format_args!("{what}: {named}"), next)
        .with_detail("paths", fitting.collect::<Vec<_>>().join("\n"))
        .with_detail("count", paths.len()))
}

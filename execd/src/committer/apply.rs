//! Turns a plan into one transaction on its target, and refuses what needs the owner's approval.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use execd_proto::{Code, Effect, Error, FileKind, Progress, Result, Retry};
use execd_tree::errors::{changed_meanwhile, path_error};
use execd_tree::path::{show, split};
use execd_tree::snapshot::{FileState, Pick, Store};
use execd_tree::{Delete, Entry, MODE_BITS, Meta, New, Piece, Root, Shape, Transaction};

use super::base::{Base, cannot_use};
use super::content::{Location, keep_bytes, measured};
use super::merge::lines;
use super::merge::sides::Seen;
use super::merge::{Fate, Item, Plan};
use super::repository::{self, Locks, Role, role};
use super::view::now_ns;
use crate::git::index::is_index;
use crate::git::merge_file::Lines;

const ATTEMPTS: usize = 4;
/// How many paths an error's message names.
const NAMED: usize = 10;
/// How much of an error's details its paths may fill.
const DETAIL_BYTES: usize = 4000;

/// One path that is to differ in the target.
pub(super) struct Write {
    pub path: PathBuf,
    pub found: Option<Meta>,
    pub new: Option<FileState>,
    pub source: Location,
}

/// An entry whose content stays, and whose mtime is to be set. It is not listed as a change.
pub(super) struct Retime {
    pub path: PathBuf,
    pub found: Meta,
    pub modified_ns: i64,
}

/// The progress of the running freeze, commit or undo.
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

    /// A transaction counts each new entry by itself, as it copies it.
    pub fn count(&self) {
        self.done.fetch_add(1, Ordering::Relaxed);
    }
}

/// What a plan writes, sorted by path. Merged files and git's new ones are put in the store for it.
pub(super) fn writes(base: &Base, plan: &Plan) -> Result<Vec<Write>> {
    let mut writes = BTreeMap::new();
    for item in plan.items.values().filter(|it| it.is_written()) {
        let (new, source) = combined(base, plan, item)?;
        let path = item.delta.path.clone();
        writes.insert(path.clone(), Write { path, found: item.found, new, source });
    }
    add_git_files(&mut writes, &plan.target, &base.store, &plan.git.writes, &plan.seen)?;
    let mut writes = Vec::from_iter(writes.into_values());
    measure_indexes(&mut writes);
    Ok(writes)
}

/// Adds what a merge of git's state writes, with the directories that it needs.
pub(super) fn add_git_files(
    writes: &mut BTreeMap<PathBuf, Write>,
    target: &Root,
    store: &Store,
    files: &[repository::Write],
    seen: &Seen,
) -> Result<()> {
    for (path, bytes) in files {
        let found = seen.0.get(path).map_or_else(|| target.look(path), |seen| Ok(*seen))?;
        // The nearest directory's mode says who shares the repository.
        let (mut mode, mut missing) = (0o755, Vec::new());
        for dir in path.ancestors().skip(1).filter(|_| bytes.is_some()) {
            match target.look(dir)?.filter(Meta::is_dir) {
                Some(dir) => {
                    mode = dir.mode & MODE_BITS;
                    break;
                }
                None => missing.push(dir),
            }
        }
        for dir in missing {
            let new = FileState {
                kind: FileKind::Directory.into(),
                mode,
                modified_ns: now_ns(),
                ..FileState::default()
            };
            let made = Write {
                path: dir.into(),
                found: target.look(dir)?,
                new: Some(new),
                source: store.locate(&[]),
            };
            writes
                .entry(dir.into())
                .and_modify(|it: &mut Write| it.new.clone_from(&made.new))
                .or_insert(made);
        }
        let mode = mode & if role(path) == Role::Object { 0o444 } else { 0o666 };
        let mode = found.filter(|it| !it.is_dir()).map_or(mode, |it| it.mode & MODE_BITS);
        let kept = bytes.as_ref().map(|bytes| keep_bytes(store, path, bytes, mode)).transpose();
        let (new, source) = kept.map_err(cannot_use("keep git's merged files"))?.unzip();
        let source = source.unwrap_or_else(|| store.locate(&[]));
        if found.is_some() || new.is_some() {
            writes.insert(path.clone(), Write { path: path.clone(), found, new, source });
        }
    }
    Ok(())
}

pub(super) fn measure_indexes(writes: &mut [Write]) {
    for Write { new, source, .. } in writes.iter_mut().filter(|it| is_index(&it.path)) {
        *new = new.as_ref().map(|new| measured(new, source));
    }
}

fn combined(
    base: &Base,
    plan: &Plan,
    Item { delta, target, fate, .. }: &Item,
) -> Result<(Option<FileState>, Location)> {
    let with = |state: &Option<FileState>, mode| state.clone().map(|it| FileState { mode, ..it });
    Ok(match *fate {
        Fate::Combine { mode, content: Pick::Source } => (with(&delta.new, mode), delta.source.clone()),
        Fate::Combine { mode, content: Pick::Target } => {
            (with(target, mode), (plan.target.clone(), delta.path.clone()))
        }
        Fate::Combine { mode, content: Pick::Lines } => {
            // If the target has changed since it was planned, the transaction refuses.
            let merged = lines::merge(base, &plan.target, plan.direction, delta);
            let (Lines::Clean(bytes) | Lines::Marked(bytes)) =
                merged.map_err(|_| changed_meanwhile(&delta.path))?;
            let kept = keep_bytes(&base.store, &delta.path, &bytes, mode);
            let (new, source) = kept.map_err(cannot_use("keep a merged file"))?;
            (Some(new), source)
        }
        _ => (delta.new.clone(), delta.source.clone()),
    })
}

/// Takes git's locks on what a plan writes of its state, and sees that this has not moved since it was read.
pub(super) fn lock_git(plan: &Plan, state_dir: &Root) -> Result<Option<Locks>> {
    if plan.git.writes.is_empty() {
        return Ok(None);
    }
    let locks = repository::lock(&plan.target, state_dir, &plan.git.writes)?;
    plan.seen.check(&plan.target).map(|()| Some(locks))
}

/// The transaction that makes these changes in `target`.
pub(super) fn transaction(
    target: &Root,
    writes: &[Write],
    retimes: &[Retime],
    force: bool,
    meter: &Meter,
) -> Result<Transaction> {
    let mut transaction = Transaction::default();
    if force {
        transaction.ignore_writers();
    }
    transaction.count_copies_in(meter.done.clone());
    let (mut rest, mut parents) = (writes, BTreeSet::new());
    while let Some(write) = rest.split_off_first() {
        // A rollback recreates a removed directory with this mode, and must then be able to refill it.
        let found =
            write.found.map(|old| Meta { mode: old.mode | if old.is_dir() { 0o700 } else { 0 }, ..old });
        let (at, was_dir) = (Entry { path: write.path.clone(), found }, found.is_some_and(|it| it.is_dir()));
        match &write.new {
            Some(new) if new.is_dir() && was_dir => {
                transaction.finish_directory(&at.path, Some(new.mode), None);
                meter.count();
                continue;
            }
            Some(new) => {
                let inner =
                    rest.iter().take_while(|it| new.is_dir() && it.path.starts_with(&at.path)).count();
                let all = [write].into_iter().chain(rest.split_off(..inner).unwrap_or_default());
                let pieces = all.filter_map(|it| Some(piece(it, it.new.as_ref()?, force))).collect();
                transaction.put(&at, New::Copy(pieces))?;
            }
            None => transaction.delete(&at, Delete::Entry)?,
        }
        parents.insert(split(&write.path).0);
        parents.extend(was_dir.then_some(&*write.path));
    }
    for parent in parents {
        if let Some(dir) =
            target.look(parent)?.filter(|it| it.is_dir() && it.mode & 0o700 != 0o700 && is_ours(*it))
        {
            transaction.unlock_directory(parent, dir.mode);
        }
    }
    for retime in retimes {
        if retime.found.is_dir() {
            transaction.finish_directory(&retime.path, None, Some(retime.modified_ns));
        } else {
            let at = Entry { path: retime.path.clone(), found: Some(retime.found) };
            transaction.set_modified(&at, retime.modified_ns)?;
        }
    }
    Ok(transaction)
}

fn piece(Write { path, source, .. }: &Write, new: &FileState, force: bool) -> Piece {
    let shape = match new.kind() {
        FileKind::Directory => Shape::Directory,
        FileKind::Symlink => Shape::Symlink(new.content.clone()),
        FileKind::Fifo => Shape::Fifo,
        _ => Shape::File { root: source.0.clone(), path: source.1.clone(), size: new.size },
    };
    let group = new.group.filter(|_| !force && (new.is_file() || new.is_dir()));
    Piece { path: path.clone(), shape, mode: new.mode, modified_ns: new.modified_ns, group }
}

/// Only its owner can set an entry's mode or time.
pub(super) fn is_ours(meta: Meta) -> bool {
    meta.uid == rustix::process::geteuid().as_raw()
}

/// Runs `attempt` again if a path changed between the plan and the transaction. An editor's `git status` does that to
/// the index, and it is not a conflict.
pub(super) fn retry_races<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let lost_race =
        |it: &Error| it.is(Code::Conflict) && (it.effect(), it.retry()) == (Effect::None, Retry::Later);
    (1..ATTEMPTS).map(|_| attempt()).find(|it| !it.as_ref().is_err_and(lost_race)).unwrap_or_else(attempt)
}

/// Refuses to change paths that the policy hides or makes read-only. No flag overrules this.
pub(super) fn refuse_protected(paths: &[&Path], what: &str, next: &str) -> Result<()> {
    let what = format!("{what}, because the workspace's policy hides these paths or makes them read-only");
    refusal(paths, Code::Denied, &what, next)
        .map_or(Ok(()), |error| Err(error.with_retry(Retry::AfterChange)))
}

/// The error that names some paths, unless there are none.
pub(super) fn refusal(paths: &[&Path], code: Code, what: &str, next: &str) -> Option<Error> {
    let (first, shown) = (paths.first()?, || paths.iter().map(|path| show(path)));
    let mut bytes = 0;
    let fitting = shown().take_while(|path| {
        bytes += path.len() + 1;
        bytes <= DETAIL_BYTES
    });
    let error = path_error(code, first, format_args!("{what}: {}", some_of(paths)), next);
    Some(error.with_detail("paths", fitting.collect::<Vec<_>>().join("\n")).with_detail("count", paths.len()))
}

/// The first few paths, for a message.
pub(super) fn some_of(paths: &[impl AsRef<Path>]) -> String {
    let named = paths.iter().take(NAMED).map(|path| show(path.as_ref())).collect::<Vec<_>>().join(", ");
    if paths.len() > NAMED { format!("{named} and {} more", paths.len() - NAMED) } else { named }
}

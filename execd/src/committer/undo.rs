//! The data that a commit saves for an undo, and the `undo` action.
//!
//! An undo is a commit from the saved files, with what the first commit left as its baseline. docs/architecture.md has
//! the format.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Code, Error, FileKind, Message, Result, Undo, UndoResult};
use execd_tree::data::fingerprint;
use execd_tree::errors::os_error;
use execd_tree::path::{as_path, show, split, to_bytes};
use execd_tree::{Root, copy_xattrs};
use rustix::fs::{self, AtFlags, Mode, OFlags};

use super::apply::{self, refuse, refuse_protected};
use super::compare::{Origin, Verdict, compare};
use super::content::{FileState, Reader};
use super::refs::packed_paths;
use super::scan::{Change, Retime, Scan};
use super::service::State;
use super::view::Budget;
use crate::context::Context;
use crate::git::in_object_store;
use crate::git::index::is_index;
use crate::workspace::Workspace;

/// The most that is kept of replaced and deleted files.
pub(super) const MAX_BYTES: u64 = 256 << 20;
/// A file takes whole blocks on disk, however little it holds.
const BLOCK: u64 = 4096;

const DIR: &str = "undo";
const LIST: &str = "undo/list";
const MAGIC: &[u8] = b"execd undo 1\n";

#[derive(Clone, PartialEq, prost::Message)]
struct List {
    /// The commit's id. The list is written before the commit lands, so it is valid only if the ledger has this id.
    #[prost(string, tag = "1")]
    id: String,
    /// A file's old content is saved under its index in this list.
    #[prost(message, repeated, tag = "2")]
    changes: Vec<Item>,
    #[prost(message, repeated, tag = "3")]
    retimes: Vec<Item>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Item {
    #[prost(bytes, tag = "1")]
    path: Vec<u8>,
    #[prost(message, optional, tag = "2")]
    before: Option<FileState>,
    #[prost(message, optional, tag = "3")]
    after: Option<FileState>,
}

/// What each changed path held before a commit. Its errors say why the commit cannot be undone.
pub(super) struct UndoData(Vec<Option<FileState>>);

impl UndoData {
    /// Copies the files that the commit will replace or delete.
    pub fn gather(state: &State, scan: &Scan, reader: &Reader) -> std::result::Result<Self, String> {
        let (base, state_dir) = (&*state.view.base, &*state.state_dir);
        Self::discard(state_dir);
        let files = scan.changes.iter().filter_map(|it| it.found).filter(|old| old.kind == FileKind::File);
        let bytes = files.fold(0, |sum: u64, old| sum.saturating_add(old.size.next_multiple_of(BLOCK)));
        if bytes > MAX_BYTES {
            return Err(format!("it replaces or deletes {bytes} bytes, and at most {MAX_BYTES} are kept"));
        }
        fs::mkdirat(state_dir, DIR, Mode::RWXU).map_err(cannot_store)?;
        let keep = |(index, Change { path, found: old, new, .. }): (usize, &Change)| {
            let Some(mut old) = old.map(FileState::from) else { return Ok(None) };
            if old.is_file() {
                let file =
                    base.open_to_read(path).map_err(|_| format!("{} could not be read", show(path)))?;
                let copy = create(state_dir, &kept_name(index)).map_err(cannot_store)?;
                let hash = fingerprint(&file, old.size, Some(&copy)).map_err(cannot_store)?;
                copy_xattrs(&file, &copy).map_err(cannot_store)?;
                old.content.extend(hash.as_bytes().iter().filter(|_| !is_index(path)));
            }
            reader.fill(base, path, &mut old);
            if new.is_none() {
                state.meter.count_deletion();
            }
            Ok(Some(old).filter(|old| !matches!(old.kind(), FileKind::Socket | FileKind::Device)))
        };
        scan.changes.iter().enumerate().map(keep).collect::<std::result::Result<_, _>>().map(Self)
    }

    /// Writes the list. `scan` must already hold the state of each copy that the commit will put in place.
    pub fn store(self, state_dir: &Root, id: &str, scan: &Scan) -> std::result::Result<(), String> {
        let change =
            |(before, it): (_, &Change)| Item { path: to_bytes(&it.path), before, after: it.new.clone() };
        let retime = |it: &Retime| Item {
            path: to_bytes(&it.path),
            before: Some(it.found.into()),
            after: Some(FileState { modified_ns: it.modified_ns, ..it.found.into() }),
        };
        let changes = self.0.into_iter().zip(&scan.changes).map(change).collect();
        let list = List { id: id.into(), changes, retimes: scan.retimes.iter().map(retime).collect() };
        let bytes = [MAGIC, &list.encode_to_vec()].concat();
        create(state_dir, LIST.as_ref()).and_then(|mut file| file.write_all(&bytes)).map_err(cannot_store)
    }

    pub fn discard(state_dir: &Root) {
        // The list goes first, so that it never names a file that is gone.
        for path in [LIST.into()].into_iter().chain(state_dir.children(DIR.as_ref()).unwrap_or_default()) {
            let _ = fs::unlinkat(state_dir, &path, AtFlags::empty());
        }
        let _ = fs::unlinkat(state_dir, DIR, AtFlags::REMOVEDIR);
    }
}

fn kept_name(index: usize) -> PathBuf {
    Path::new(DIR).join(index.to_string())
}

fn create(state_dir: &Root, path: &Path) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(state_dir, path, flags, Mode::RUSR | Mode::WUSR)?.into())
}

fn cannot_store(error: impl Into<io::Error>) -> String {
    format!("the old files could not be kept: {}", error.into())
}

pub(super) fn undo(state: &mut State, cx: &Context<Workspace>, undo: &Undo) -> Result<UndoResult> {
    let State { view, journal, state_dir, meter, .. } = state;
    meter.start(0);
    let mut scan = reverse(&view.base, state_dir, load(state_dir, cx)?)?;
    // An undo may delete a hidden path, if the commit added it and it is unchanged since.
    let is_protected = |it: &Change| {
        view.path_rules.seals(&it.path)
            || (view.path_rules.hides(&it.path) && (it.conflict.is_some() || it.new.is_some()))
    };
    let next = "Ask the workspace's owner to undo it under a policy that leaves these paths alone.";
    refuse_protected(&scan.changes, is_protected, "nothing was undone", next)?;
    if !undo.force {
        let what = "nothing was undone, because the workspace has changed since the commit";
        let next = "Save what you need of these, then overwrite them with `force` (--force).";
        refuse(&scan.changes, |it| it.conflict.is_some(), Code::Conflict, what, next)?;
    }
    scan.changes.retain(|it| it.old.is_some() || it.new.is_some());
    meter.start(scan.changes.iter().filter(|it| it.new.is_some()).count());
    let result = UndoResult { restored: scan.changes.len() as u64, ..UndoResult::default() };
    apply::transaction(&view.base, &scan, undo.force, meter)?
        .commit(&view.base, journal, |_| Ok(((), cx.receipt::<Undo>(&result)?)))?;
    UndoData::discard(state_dir);
    Ok(result)
}

fn load(state_dir: &Root, cx: &Context<Workspace>) -> Result<List> {
    let next = "Put the files back by hand, or from git.";
    let nothing =
        || Error::new(Code::NotFound, "nothing is kept with which to undo a commit of this branch", next);
    let stored = state_dir.read(LIST.as_ref(), u64::MAX).ok_or_else(nothing)?;
    let list = stored.strip_prefix(MAGIC).and_then(|list| List::decode(list).ok()).ok_or_else(|| {
        Error::new(Code::Unsupported, "what was kept of this commit is damaged, or of another version", next)
    })?;
    if cx.shared.ledger.recall(&list.id) == Ok(None) { Err(nothing()) } else { Ok(list) }
}

/// The changes that take the base back to what it was before the commit.
fn reverse(base: &Root, state_dir: &Arc<Root>, list: List) -> Result<Scan> {
    let (mut scan, reader) = (Scan::default(), &Reader::default());
    let listed: HashSet<&Path> = list.changes.iter().map(|item| as_path(&item.path)).collect();
    let (mut emptied, mut spared, packed) = (Vec::new(), HashSet::new(), packed_paths(base));
    for (index, Item { path, before, after }) in list.changes.iter().enumerate() {
        let (path, parent) = (as_path(path), split(as_path(path)).0);
        // Git objects stay: later commits and tags may refer to them, and unreferenced ones do no harm.
        if before.is_none() && in_object_store(path) && (spared.contains(parent) || !is_added(&list, parent))
        {
            spared.insert(path);
            continue;
        }
        let found = base.look(path)?;
        let mut now = found.map(FileState::from);
        now.iter_mut().for_each(|now| reader.fill(base, path, now));
        let origin = after.clone().map_or(Origin::Absent, Origin::Was);
        let verdict = compare(&origin, now.as_ref(), before.as_ref());
        // A ref that has been packed since has no file, but still exists. Report it as a conflict.
        if verdict == Verdict::Same && !(found.is_none() && packed.contains(path)) {
            continue;
        }
        let (source, conflict) = ((state_dir.clone(), Some(kept_name(index))), verdict != Verdict::Change);
        let change = Change::new(path.into(), found, before.clone(), source, conflict);
        emptied.extend((change.was_dir() && !change.will_be_dir()).then(|| change.path.clone()));
        scan.changes.push(change);
    }

    // Entries added since the commit, in a directory that the undo removes, are conflicts.
    let mut budget = Budget::default();
    while let Some(dir) = emptied.pop() {
        for path in base.children(&dir)?.into_iter().filter(|path| !listed.contains(&**path)) {
            budget.spend(&path)?;
            let old = base.look(&path)?.ok_or_else(|| os_error("reach", &path, rustix::io::Errno::AGAIN))?;
            emptied.extend(old.is_dir().then(|| path.clone()));
            let (old, source) = (Some(old), (state_dir.clone(), None));
            scan.changes.push(Change::new(path, old, None, source, true));
        }
    }
    scan.changes.sort_by(|a, b| a.path.cmp(&b.path));

    for Item { path, before, after } in &list.retimes {
        let (Some(found), Some(before), Some(after)) = (base.look(as_path(path))?, before, after) else {
            continue;
        };
        if (found.inode, found.modified_ns) == (after.inode, after.modified_ns) {
            scan.retimes.push(Retime { path: as_path(path).into(), found, modified_ns: before.modified_ns });
        }
    }
    Ok(scan)
}

/// Whether the commit made this directory.
fn is_added(list: &List, dir: &Path) -> bool {
    let index = list.changes.binary_search_by(|item| as_path(&item.path).cmp(dir));
    index.is_ok_and(|index| !list.changes[index].before.as_ref().is_some_and(FileState::is_dir))
}

//! What a commit keeps so that it can be taken back, and taking it back.
//!
//! An undo is a commit from the kept files, judged against what the first commit left.
//! docs/architecture.md has the format.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Code, Error, FileKind, Message, Result, Undo, UndoResult};
use rustix::fs::{self, AtFlags, Mode, OFlags};

use super::content::{self, Reader, State};
use super::index::{in_object_store, is_index};
use super::judge::{Origin, Verdict, judge};
use super::land::{self, Meter, refuse, refuse_guarded};
use super::refs::packed_paths;
use super::service::Desk;
use super::survey::{Change, Retime, Survey};
use super::view::{Budget, children, stat};
use crate::files::data::fingerprint;
use crate::files::errors::os_error;
use crate::files::path::{as_path, show, split, to_bytes};
use crate::files::root::Root;
use crate::files::transaction::copy_xattrs;
use crate::workspace::Context;

/// The most that is kept of replaced and deleted files.
pub(super) const MAX_BYTES: u64 = 256 << 20;
/// A file takes whole blocks on disk, however little it holds.
const BLOCK: u64 = 4096;

const DIR: &str = "undo";
const LIST: &str = "undo/list";
const MAGIC: &[u8] = b"execd undo 1\n";

#[derive(Clone, PartialEq, prost::Message)]
struct List {
    /// The commit's id. The list is written before the commit lands, and counts only if it did.
    #[prost(string, tag = "1")]
    id: String,
    /// The old content of a file is kept under its place in this list.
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
    before: Option<State>,
    #[prost(message, optional, tag = "3")]
    after: Option<State>,
}

/// What each changed path held before a commit. Its errors say why the commit cannot be undone.
pub(super) struct Keepsake(Vec<Option<State>>);

impl Keepsake {
    /// Copies the files that the commit will replace or delete.
    pub fn gather(
        base: &Root,
        state: &Root,
        survey: &Survey,
        reader: &Reader,
        meter: &Meter,
    ) -> std::result::Result<Self, String> {
        Self::discard(state);
        let files = survey.changes.iter().filter_map(|it| it.old).filter(|old| old.kind == FileKind::File);
        let bytes = files.fold(0, |sum: u64, old| sum.saturating_add(old.size.next_multiple_of(BLOCK)));
        if bytes > MAX_BYTES {
            return Err(format!("it replaces or deletes {bytes} bytes, and at most {MAX_BYTES} are kept"));
        }
        fs::mkdirat(state, DIR, Mode::RWXU).map_err(cannot_store)?;
        let keep = |(place, Change { path, old, new, .. }): (usize, &Change)| {
            let Some(mut old) = old.map(State::from) else { return Ok(None) };
            if old.is_file() {
                let file =
                    content::open(base, path).ok_or_else(|| format!("{} could not be read", show(path)))?;
                let copy = create(state, &kept_name(place)).map_err(cannot_store)?;
                let hash = fingerprint(&file, old.size, Some(&copy)).map_err(cannot_store)?;
                copy_xattrs(&file, &copy).map_err(cannot_store)?;
                old.content.extend(hash.as_bytes().iter().filter(|_| !is_index(path)));
            }
            reader.fill(base, path, &mut old);
            if new.is_none() {
                meter.count_deletion();
            }
            Ok(Some(old).filter(|old| !matches!(old.kind(), FileKind::Socket | FileKind::Device)))
        };
        survey.changes.iter().enumerate().map(keep).collect::<std::result::Result<_, _>>().map(Self)
    }

    /// Writes the list, once `survey` says what the commit will leave.
    pub fn store(self, state: &Root, id: &str, survey: &Survey) -> std::result::Result<(), String> {
        let change =
            |(before, it): (_, &Change)| Item { path: to_bytes(&it.path), before, after: it.new.clone() };
        let retime = |it: &Retime| Item {
            path: to_bytes(&it.path),
            before: Some(it.found.into()),
            after: Some(State { modified_ns: it.modified_ns, ..it.found.into() }),
        };
        let changes = self.0.into_iter().zip(&survey.changes).map(change).collect();
        let list = List { id: id.into(), changes, retimes: survey.retimes.iter().map(retime).collect() };
        let bytes = [MAGIC, &list.encode_to_vec()].concat();
        create(state, LIST.as_ref()).and_then(|mut file| file.write_all(&bytes)).map_err(cannot_store)
    }

    pub fn discard(state: &Root) {
        // The list goes first, so that it never names a file that is gone.
        for path in [LIST.into()].into_iter().chain(children(state, DIR.as_ref()).unwrap_or_default()) {
            let _ = fs::unlinkat(state, &path, AtFlags::empty());
        }
        let _ = fs::unlinkat(state, DIR, AtFlags::REMOVEDIR);
    }
}

fn kept_name(place: usize) -> PathBuf {
    Path::new(DIR).join(place.to_string())
}

fn create(state: &Root, path: &Path) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(state, path, flags, Mode::RUSR | Mode::WUSR)?.into())
}

fn cannot_store(error: impl Into<io::Error>) -> String {
    format!("the old files could not be kept: {}", error.into())
}

pub(super) fn undo(desk: &mut Desk, meter: &Meter, cx: &Context, undo: &Undo) -> Result<UndoResult> {
    let Desk { view, journal, state, .. } = desk;
    meter.start(0);
    let mut survey = reverse(&view.base, state, load(state, cx)?)?;
    // A hidden path may go if it is still just what the commit added.
    let is_guarded = |it: &Change| {
        view.path_rules.seals(&it.path)
            || (view.path_rules.hides(&it.path) && (it.conflict || it.new.is_some()))
    };
    let next = "Ask the workspace's owner to undo it under a policy that leaves these paths alone.";
    refuse_guarded(&survey.changes, is_guarded, "nothing was undone", next)?;
    if !undo.force {
        let what = "nothing was undone, because the workspace has changed since the commit";
        let next = "Save what you need of these, then overwrite them with `force` (--force).";
        refuse(&survey.changes, |it| it.conflict, Code::Conflict, what, next)?;
    }
    survey.changes.retain(|it| it.old.is_some() || it.new.is_some());
    meter.start(survey.changes.iter().filter(|it| it.new.is_some()).count());
    let result = UndoResult { restored: survey.changes.len() as u64 };
    land::transaction(&view.base, &survey, undo.force, meter)?
        .commit(&view.base, journal, |_| Ok(((), cx.receipt::<Undo>(&result)?)))?;
    Keepsake::discard(state);
    Ok(result)
}

fn load(state: &Root, cx: &Context) -> Result<List> {
    let next = "Put the files back by hand, or from git.";
    let nothing =
        || Error::new(Code::NotFound, "nothing is kept with which to undo a commit of this branch", next);
    let stored = content::read(state, LIST.as_ref(), u64::MAX).ok_or_else(nothing)?;
    let list = stored.strip_prefix(MAGIC).and_then(|list| List::decode(list).ok()).ok_or_else(|| {
        Error::new(Code::Unsupported, "what was kept of this commit is damaged, or of another version", next)
    })?;
    if cx.workspace.ledger.recall(&list.id) == Ok(None) { Err(nothing()) } else { Ok(list) }
}

/// The changes that take the base back to what it was before the commit.
fn reverse(base: &Root, state: &Arc<Root>, list: List) -> Result<Survey> {
    let (mut survey, reader) = (Survey::default(), &Reader::default());
    let listed: HashSet<&Path> = list.changes.iter().map(|item| as_path(&item.path)).collect();
    let (mut emptied, mut spared, packed) = (Vec::new(), HashSet::new(), packed_paths(base));
    for (place, Item { path, before, after }) in list.changes.iter().enumerate() {
        let (path, parent) = (as_path(path), split(as_path(path)).0);
        // Later commits and tags may need an object, and one that nothing needs does no harm.
        if before.is_none() && in_object_store(path) && (spared.contains(parent) || !is_added(&list, parent))
        {
            spared.insert(path);
            continue;
        }
        let found = stat(base, path)?;
        let mut now = found.map(State::from);
        now.iter_mut().for_each(|now| reader.fill(base, path, now));
        let origin = after.clone().map_or(Origin::Absent, Origin::Was);
        let verdict = judge(&origin, now.as_ref(), before.as_ref());
        // A ref that has been packed since is not gone, though its file is.
        if verdict == Verdict::Same && !(found.is_none() && packed.contains(path)) {
            continue;
        }
        let (source, conflict) = ((state.clone(), Some(kept_name(place))), verdict != Verdict::Change);
        let change =
            Change { path: path.into(), old: found, new: before.clone(), source, conflict, sensitive: None };
        emptied.extend((change.was_dir() && !change.will_be_dir()).then(|| change.path.clone()));
        survey.changes.push(change);
    }

    // What someone has since put in a directory that is to go.
    let mut budget = Budget::default();
    while let Some(dir) = emptied.pop() {
        for path in children(base, &dir)?.into_iter().filter(|path| !listed.contains(&**path)) {
            budget.spend(&path)?;
            let old = stat(base, &path)?.ok_or_else(|| os_error("reach", &path, rustix::io::Errno::AGAIN))?;
            emptied.extend(old.is_dir().then(|| path.clone()));
            let source = (state.clone(), None);
            survey.changes.push(Change {
                path,
                old: Some(old),
                new: None,
                source,
                conflict: true,
                sensitive: None,
            });
        }
    }
    survey.changes.sort_by(|a, b| a.path.cmp(&b.path));

    for Item { path, before, after } in &list.retimes {
        let (Some(found), Some(before), Some(after)) = (stat(base, as_path(path))?, before, after) else {
            continue;
        };
        if (found.inode, found.modified_ns) == (after.inode, after.modified_ns) {
            survey.retimes.push(Retime {
                path: as_path(path).into(),
                found,
                modified_ns: before.modified_ns,
            });
        }
    }
    Ok(survey)
}

/// Whether the commit made this directory.
fn is_added(list: &List, dir: &Path) -> bool {
    let place = list.changes.binary_search_by(|item| as_path(&item.path).cmp(dir));
    place.is_ok_and(|place| !list.changes[place].before.as_ref().is_some_and(State::is_dir))
}

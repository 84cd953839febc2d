//! The `patch` action: every file is worked out before any is touched.

mod content;
mod targets;

use std::cell::Cell;

use execd_proto::edited_file::Kind;
use execd_proto::{Code, EditedFile, Error, FileKind, Patch, PatchResult, Result};
use execd_tree::data::Data;
use execd_tree::errors::{about, os_error};
use execd_tree::path::{encode, from_bytes};
use execd_tree::{Delete, Entry, Follow, New, NewMode, Transaction};
use rustix::io::Errno;

use self::content::Contents;
use self::targets::Target;
use super::parse::{self, Body, Mode, Tree, Verb};
use super::report::{List, Notes, written};
use super::{MAX_PATCH, Work};
use crate::context::Context;
use crate::files::change::Change;
use crate::files::{Files, INLINE_BYTES};
use crate::text::MAX_TEXT;
use crate::text::encoding::Encoding;

/// What a file costs beyond its bytes, for deciding whether to leave the event loop.
const FILE_WEIGHT: u64 = 32 << 10;

pub(crate) async fn patch(cx: Context<Files>, patch: Patch) -> Result<PatchResult> {
    let Patch { content, check, encoding, .. } = patch;
    let data = cx.shared.content(content)?;
    let encoding = Encoding::named(&encoding)?;
    let change = Change::begin(&cx).await?;
    let weight = weigh(&change, &data).unwrap_or(u64::MAX);
    change.run(weight, move |change| run(change, &data.into_bytes(MAX_PATCH)?, encoding, check)).await
}

/// Estimates the bytes that a small patch will process. `None` if it is large or binary, or if resolving its names
/// needs the file system.
fn weigh(change: &Change, data: &Data) -> Option<u64> {
    let Data::Bytes(patch) = data else { return None };
    let asked = Cell::new(false);
    let has = |_: &[u8]| asked.replace(true);
    let sections =
        parse::parse(patch, &Tree { root: change.root_path(), has: &has }, &mut Notes::default()).ok()?;
    let base = FILE_WEIGHT * sections.len() as u64;
    if asked.get() || base > INLINE_BYTES || sections.iter().any(|it| matches!(it.body, Body::Binary(_))) {
        return None;
    }
    let targets = targets::resolve(change, &sections).ok()?;
    Some(targets.iter().map(|it| change.weigh(&it.old)).fold(base, u64::saturating_add))
}

fn run(mut change: Change, patch: &[u8], encoding: Encoding, check: bool) -> Result<PatchResult> {
    let mut notes = Notes::default();
    let patch = parse::unwrap(patch, &mut notes)?;
    let has = |name: &[u8]| {
        let entry = from_bytes(name).and_then(|path| change.root().resolve(&path, Follow::Parents));
        entry.is_ok_and(|it| it.found.is_some())
    };
    let sections = parse::parse(&patch, &Tree { root: change.root_path(), has: &has }, &mut notes)?;
    let contents = Contents { change: &change, encoding, work: Work::default(), notes };
    let mut plan = Plan { contents, transaction: Transaction::default() };
    let states = targets::resolve(&change, &sections)?
        .iter()
        .map(|target| plan.add(target).map_err(|error| about(&target.section.path, error)))
        .collect::<Result<_>>()?;
    let files: List<_> = conclude(states)?.into_iter().collect();
    let Plan { contents: Contents { notes, .. }, transaction } = plan;
    let result = PatchResult {
        files: files.items,
        files_omitted: files.omitted,
        tolerances: notes.list.items,
        tolerances_omitted: notes.list.omitted,
    };
    if check {
        transaction.check(change.root()).map(|()| result)
    } else {
        change.commit::<Patch>(transaction, |_| result)
    }
}

/// One file's state relative to the patch.
enum State {
    /// Its operations are in the transaction.
    Pending(EditedFile),
    /// The patch only sets a mode, which the file already has.
    Unchanged,
    /// The patch is already applied to it. The error is reported if that is not so of the other files.
    Applied(Error),
    /// It is to be deleted and does not exist: either the patch is applied, or the path is wrong.
    Missing(Error),
}

/// The files to change, unless the patch is there already in whole or in part.
fn conclude(states: Vec<State>) -> Result<Vec<EditedFile>> {
    let (mut files, mut obstacle, mut evident) = (Vec::new(), None, false);
    for state in states {
        evident |= matches!(state, State::Unchanged | State::Applied(_));
        match state {
            State::Pending(file) => files.push(file),
            State::Unchanged => {}
            State::Applied(error) | State::Missing(error) => _ = obstacle.get_or_insert(error),
        }
    }
    if evident && files.is_empty() {
        let next = "Go on without it: the files already have its changes.";
        return Err(Error::new(Code::AlreadyApplied, "the patch is already applied", next));
    }
    obstacle.map_or(Ok(files), Err)
}

struct Plan<'a> {
    contents: Contents<'a>,
    transaction: Transaction,
}

impl Plan<'_> {
    fn add(&mut self, target: &Target) -> Result<State> {
        let Target { section, verb, old, new, taken } = target;
        self.contents.notes.path = encode(&new.path);
        if *taken {
            let exists = os_error("create", &new.path, Errno::EXIST);
            return if self.contents.is_result(target) { Ok(State::Applied(exists)) } else { Err(exists) };
        }
        if *verb == Verb::Delete {
            return self.delete(target);
        }
        if matches!(section.body, Body::None)
            && let Some(state) = self.without_reading(target)?
        {
            return Ok(state);
        }
        let bytes = match self.contents.make(target) {
            Err(error) if error.is(Code::AlreadyApplied) => {
                let message = "its hunks are already applied, but the rest of the patch is not";
                let partly =
                    Error::new(Code::NoMatch, message, "Send only the changes that are still missing.");
                let whole = *verb == Verb::Change && new_mode(target).is_none();
                return if whole { Ok(State::Applied(about(&section.path, partly))) } else { Err(partly) };
            }
            made => made?,
        };
        if matches!(verb, Verb::Change | Verb::Rename) && !matches!(section.body, Body::None) {
            old.refuse_read_only()?;
        }
        let mut file = described(target, &bytes);
        let entry = if target.is_symlink() {
            file.hash.clear();
            symlink(bytes)?
        } else {
            let mode = section.new_mode.map_or(NewMode::Keep, executable);
            let original = old.found.filter(|meta| *verb == Verb::Copy && meta.kind == FileKind::File);
            let mode = original.map_or(mode, |meta| NewMode::Exact(mode.applied_to(meta.mode)));
            New::File { data: bytes.into(), mode, like: (*verb == Verb::Rename).then(|| old.clone()) }
        };
        if *verb == Verb::Rename {
            self.transaction.delete(old, Delete::AndPrune)?;
        }
        self.transaction.put(new, entry)?;
        Ok(State::Pending(file))
    }

    fn delete(&mut self, target: &Target) -> Result<State> {
        let old = &target.old;
        if old.found.is_none() {
            return Ok(State::Missing(os_error("delete", &old.path, Errno::NOENT)));
        }
        self.contents.check_deletion(target)?;
        self.transaction.delete(old, Delete::AndPrune)?;
        Ok(State::Pending(unread(old, Kind::Deleted)))
    }

    /// Plans a mode change, or the rename of a file too large for memory, without reading the file.
    fn without_reading(&mut self, target: &Target) -> Result<Option<State>> {
        let Target { verb, old, new, .. } = target;
        let Some(found) = old.found.filter(|meta| meta.kind == FileKind::File) else { return Ok(None) };
        let file = match (verb, new_mode(target)) {
            (Verb::Change, None) => return Ok(Some(State::Unchanged)),
            // A chmod would also affect the inode's other hard links, such as one in an installer's cache.
            _ if found.links > 1 => return Ok(None),
            (Verb::Change, Some(_)) => unread(new, Kind::Modified),
            (Verb::Rename, _) if found.size > MAX_TEXT => {
                self.transaction.put(new, New::Moved(old.clone()))?;
                EditedFile { from: encode(&old.path), ..unread(new, Kind::Renamed) }
            }
            _ => return Ok(None),
        };
        new_mode(target).map_or(Ok(()), |mode| self.transaction.set_mode(new, mode))?;
        Ok(Some(State::Pending(file)))
    }
}

fn executable(mode: Mode) -> NewMode {
    NewMode::Executable(mode == Mode::Executable)
}

/// The mode that the patch gives an existing file, if git would see a difference.
fn new_mode(target: &Target) -> Option<u32> {
    let old = target.old.found.filter(|meta| meta.kind == FileKind::File)?.mode;
    Some(executable(target.section.new_mode?).applied_to(old)).filter(|new| (new ^ old) & 0o100 != 0)
}

fn symlink(target: Vec<u8>) -> Result<New> {
    if target.is_empty() || target.contains(&0) {
        let message = "a symlink's target cannot be empty or have a NUL byte";
        return Err(Error::invalid(message, "Give the target as the hunk's one line."));
    }
    Ok(New::Symlink(target))
}

fn described(Target { verb, old, new, .. }: &Target, bytes: &[u8]) -> EditedFile {
    match verb {
        Verb::Rename => {
            EditedFile { from: encode(&old.path), ..written(new, Kind::Renamed, Some(old), bytes) }
        }
        Verb::Copy => EditedFile { from: encode(&old.path), ..written(new, Kind::Copied, None, bytes) },
        Verb::Create => written(new, Kind::Created, None, bytes),
        _ => written(new, Kind::Modified, Some(old), bytes),
    }
}

fn unread(entry: &Entry, kind: Kind) -> EditedFile {
    EditedFile { path: encode(&entry.path), kind: kind.into(), ..EditedFile::default() }
}

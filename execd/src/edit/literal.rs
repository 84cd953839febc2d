//! The `edit` action: literal replacements in any number of files.

use std::collections::HashMap;

use bytes::Bytes;
use execd_proto::edited_file::Kind;
use execd_proto::precondition::Require;
use execd_proto::{Edit, EditResult, EditedFile, Error, Precondition, Replacement, Result};
use execd_tree::errors::about;
use execd_tree::{Entry, Follow, New, NewMode, Transaction};

use super::diff::Diff;
use super::replace::replace;
use super::report::{List, written};
use super::{Work, check_lines, check_size, file_path};
use crate::context::Context;
use crate::files::Files;
use crate::files::change::Change;
use crate::text::encoding::{self, Encoding};
use crate::text::{self, MAX_TEXT};

/// One file, part way through its replacements.
struct Draft {
    entry: Entry,
    encoding: Encoding,
    /// Its encoding is unknown: it is not UTF-8, and none is named.
    is_unknown: bool,
    old: Bytes,
    new: Bytes,
}

pub(crate) async fn edit(cx: Context<Files>, Edit { edits }: Edit) -> Result<EditResult> {
    if edits.is_empty() {
        let next = "Give a path, the old text and the new text.";
        return Err(Error::invalid("the request has no edits", next));
    }
    let change = Change::begin(&cx).await?;
    let weight = match &edits[..] {
        [edit] if !edit.all => change.weigh(&resolve(&change, edit)?),
        _ => u64::MAX,
    };
    change.run(weight, move |change| run(change, &edits)).await
}

fn resolve(change: &Change, edit: &Replacement) -> Result<Entry> {
    let path = execd_tree::path::decode_any(&edit.path)?;
    change.resolve(&file_path(path.as_os_str().as_encoded_bytes())?, Follow::All)
}

fn run(mut change: Change, edits: &[Replacement]) -> Result<EditResult> {
    let (mut drafts, mut by_path) = (Vec::new(), HashMap::new());
    let (mut work, mut replacements) = (Work::default(), 0);
    for (index, edit) in edits.iter().enumerate() {
        let mut step = || {
            let entry = resolve(&change, edit)?;
            change.require(&entry, edit.only_if.as_ref())?;
            let at = *by_path.entry(entry.path.clone()).or_insert(drafts.len());
            if at == drafts.len() {
                drafts.push(Draft::open(&change, entry, edit).map_err(|error| named(edit, error))?);
            }
            drafts[at].apply(edit, &mut work).map_err(|error| named(edit, error))
        };
        replacements += step().map_err(|error| numbered(index, edits.len(), error))?;
    }

    let (mut transaction, mut files) = (Transaction::default(), Vec::new());
    for Draft { entry, encoding, new, .. } in &drafts {
        let path = entry.path.as_os_str().as_encoded_bytes();
        let bytes = encoding.encode(new.to_vec()).map_err(|error| about(path, error))?;
        check_size(bytes.len())?;
        let kind = if entry.found.is_some() { Kind::Modified } else { Kind::Created };
        files.push(written(entry, kind, Some(entry), &bytes));
        transaction.put(entry, New::File { data: bytes.into(), mode: NewMode::Keep, like: None })?;
    }
    let files: List<EditedFile> = files.into_iter().collect();
    let mut diff = Diff::new(files.room_left());
    for Draft { entry, old, new, .. } in drafts {
        diff.add(entry.path.as_os_str().as_encoded_bytes(), entry.found.map(|_| &*old), &new);
    }
    let (files_omitted, diff_cut) = (files.omitted, diff.cut);
    let result = EditResult { files: files.items, files_omitted, replacements, diff: diff.text, diff_cut };
    change.commit::<Edit>(transaction, |_| result)
}

impl Draft {
    fn open(change: &Change, entry: Entry, edit: &Replacement) -> Result<Self> {
        let creates = matches!(edit.only_if, Some(Precondition { require: Some(Require::Absent(true)) }));
        let bytes = if creates { Bytes::new() } else { change.read(&entry, MAX_TEXT)? };
        entry.refuse_read_only()?;
        let encoding = Encoding::named(&edit.encoding)?.or_marked(&bytes);
        let is_unknown = encoding.is_unknown(&bytes);
        let old =
            if encoding.converts() { encoding.decode_to_change(&bytes)?.into_owned().into() } else { bytes };
        check_size(old.len())?;
        check_lines(&old)?;
        Ok(Self { entry, encoding, is_unknown, new: old.clone(), old })
    }

    /// Returns the number of replacements.
    fn apply(&mut self, Replacement { old, new, all, .. }: &Replacement, work: &mut Work) -> Result<u64> {
        if old == new {
            let next = "Give a different new text.";
            return Err(Error::invalid("the old and the new text are the same", next));
        }
        if self.is_unknown && !(old.is_ascii() && new.is_ascii()) {
            return Err(encoding::unknown(encoding::MIXED));
        }
        if self.is_unknown && may_split_a_character(&self.new, old.as_bytes()) {
            return Err(encoding::unknown("the old text may start in the middle of a character"));
        }
        let (text, count) = if !old.is_empty() {
            replace(&self.new, old.as_bytes(), new.as_bytes(), *all)?
        } else if text::without_bom(&self.new).is_empty() {
            ([&self.new, new.as_bytes()].concat(), 1)
        } else {
            let next = "Give the text beside the place as old, and repeat it in the new text.";
            return Err(Error::invalid("the old text is empty, and the file is not", next));
        };
        check_lines(&text)?;
        work.add(&self.new)?;
        work.add(&text)?;
        self.new = text.into();
        Ok(count)
    }
}

/// In Shift-JIS, GBK and Big5, a character's second byte can look like a digit, a letter or `\`.
fn may_split_a_character(text: &[u8], old: &[u8]) -> bool {
    let start = text::lines(old).next().map(text::content).unwrap_or_default();
    start.first().is_some_and(|first| *first >= b'0')
        && memchr::memmem::find_iter(text, start).any(|at| at > 0 && !text[at - 1].is_ascii())
}

fn named(edit: &Replacement, error: Error) -> Error {
    about(&execd_proto::text::decode_path(&edit.path).unwrap_or_default(), error)
}

fn numbered(index: usize, count: usize, error: Error) -> Error {
    let message = if count > 1 { format!("edit {}: {}", index + 1, error.message) } else { error.message };
    Error { message, ..error }.with_detail("edit", index + 1)
}

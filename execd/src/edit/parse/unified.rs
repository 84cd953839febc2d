//! Unified diffs: the loop over their files, and a file that has only `---` and `+++` for headers.

use execd_proto::tolerance::Kind;
use execd_proto::{Error, Result};

use super::between::{Between, first_text, pass};
use super::git::git_section;
use super::hunk::{self, at_names};
use super::names::{self, Label};
use super::prefixes::{Pair, Prefixes};
use super::{Body, Hunk, Mode, Reader, Section, Side, Tree, Verb, push};
use crate::edit::report::Notes;

pub(super) fn parse<'a>(mut reader: Reader<'a>, tree: &Tree, notes: &mut Notes) -> Result<Vec<Section<'a>>> {
    let (mut sections, mut prefixes) = (Vec::new(), Prefixes::new(tree));
    let (mut between, mut wrapped) = (Between::Prose, false);
    while let Some(line) = reader.peek() {
        prefixes.section = sections.len();
        let is_git = reader.at("diff --git ");
        if is_git || at_names(reader) {
            let read = if is_git { git_section } else { plain_section };
            let section = read(&mut reader, &mut prefixes, notes)?;
            push(&mut sections, Section { starts_commit: matches!(between, Between::Message), ..section })?;
            between = Between::Tail(reader);
        } else {
            between = pass(reader, line, between)?;
            wrapped |= !line.trim_ascii().is_empty() && !reader.at("diff ");
            reader.next();
        }
    }
    if wrapped {
        notes.add(Kind::Wrapping, "text around the diff was passed over");
    }
    prefixes.resolve(&mut sections, notes)?;
    Ok(sections)
}

pub(super) fn disagree(header: Reader) -> Error {
    let next =
        "Name the same file in each header; to move one, use git's `rename from` and `rename to` lines.";
    header.invalid("starts headers that disagree", next)
}

pub(super) fn labels(reader: &mut Reader) -> Result<[Label; 2]> {
    let mut label = |prefix| {
        let at = *reader;
        reader.take_after(prefix).and_then(names::label).ok_or_else(|| unreadable(at))
    };
    Ok([label("--- ")?, label("+++ ")?])
}

pub(super) fn unreadable(reader: Reader) -> Error {
    reader.invalid("is a header that cannot be read", "Write it as `git diff` does.")
}

pub(super) fn hunks<'a>(reader: &mut Reader<'a>, git: bool, notes: &mut Notes) -> Result<Vec<Hunk<'a>>> {
    let mut hunks = Vec::new();
    while let mut ahead = first_text(*reader)
        && ahead.at("@@")
        && !ahead.at("@@@")
    {
        let line = ahead.number;
        let (hunk, counted) = hunk::read(&mut ahead, git)?;
        if !counted {
            let what = format_args!("the hunk at line {line} of the patch was counted from its body");
            notes.add(Kind::Counts, what);
        }
        hunk.note_bare_blanks(line, notes);
        hunks.extend(Some(hunk).filter(|hunk| !hunk.body.is_empty()));
        *reader = ahead;
    }
    Ok(hunks)
}

fn plain_section<'a>(
    reader: &mut Reader<'a>,
    prefixes: &mut Prefixes,
    notes: &mut Notes,
) -> Result<Section<'a>> {
    let header = *reader;
    let [old, new] = labels(reader)?;
    let hunks = hunks(reader, false, notes)?;
    let absent = |label: &Label, side| {
        let empty = |hunk: &Hunk| {
            hunk.side(side).next().is_none() && hunk.stated.is_some_and(|at| at[side as usize] == 0)
        };
        label.name.is_none() || label.epoch && hunks.iter().all(empty)
    };
    let verb = match (absent(&old, Side::Old), absent(&new, Side::New)) {
        (false, false) => Verb::Change,
        (true, false) => Verb::Create,
        (false, true) => Verb::Delete,
        (true, true) => return Err(disagree(header)),
    };
    let dated = old.dated && new.dated;
    let path = match (old.name, new.name) {
        (Some(old), Some(new)) if old == new && has_stray_mark(&new, prefixes.tree) => new[2..].into(),
        (Some(old), Some(new)) => {
            prefixes.add(Pair::of([&old, &new], dated, prefixes.tree).ok_or_else(|| disagree(header))?)
        }
        (old, new) => {
            prefixes.add_lone(true);
            old.or(new).unwrap_or_default()
        }
    };
    let body = if hunks.is_empty() { Body::None } else { Body::Text(hunks) };
    checked(Section { verb, path, body, ..Section::default() }, header)
}

/// Whether a name that is the same in both headers nevertheless starts with git's `a/` or `b/`.
fn has_stray_mark(name: &[u8], tree: &Tree) -> bool {
    matches!(name, [b'a' | b'b', b'/', path @ ..] if !(tree.has)(&name[..1]) && (tree.has)(path))
}

/// Refuses a section whose parts contradict each other, or that does nothing.
pub(super) fn checked<'a>(section: Section<'a>, header: Reader) -> Result<Section<'a>> {
    let has = |side| matches!(&section.body, Body::Text(hunks) if hunks.iter().any(|it| it.side(side).next().is_some()));
    let is_link = |mode| mode == Mode::Symlink;
    let modes = section.old_mode.zip(section.new_mode);
    let (what, next) = match section.verb {
        Verb::Create if has(Side::Old) => {
            ("creates a file, but its hunk has old lines", "Start each line of a new file with `+`.")
        }
        Verb::Delete if has(Side::New) => {
            ("deletes a file, but its hunk keeps lines", "Start each line of a deleted file with `-`.")
        }
        Verb::Change if matches!(section.body, Body::None) && section.new_mode.is_none() => {
            ("names a file but no change to it", "Add a hunk that starts with `@@`, or remove the header.")
        }
        _ if modes.is_some_and(|(old, new)| is_link(old) != is_link(new)) => {
            ("changes a file's type by its mode", "Delete the file and create it again, as `git diff` does.")
        }
        _ => return Ok(section),
    };
    Err(header.invalid(what, next))
}

//! Unified diffs, with or without git's headers, and the text that they arrive in.

use execd_proto::tolerance::Kind;
use execd_proto::{Code, Error, Result};

use super::hunk::{self, at_names, at_signature, is_blank};
use super::names::{self, Label};
use super::prefixes::{Pair, Prefixes, unmarked};
use super::{Blobs, Body, Hunk, Mode, Reader, Section, Side, Tree, Verb, push};
use crate::edit::binary::Binary;
use crate::edit::report::Notes;

/// How to treat the text between two files.
#[derive(Clone, Copy)]
enum Between<'a> {
    Prose,
    /// A commit message, which may say anything.
    Message,
    /// Text after a file's last hunk, with no terminator before it. The reader is at its start.
    Tail(Reader<'a>),
}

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

/// Classifies a line that belongs to no file, and refuses one that looks like a change.
fn pass<'a>(reader: Reader<'a>, line: &[u8], between: Between<'a>) -> Result<Between<'a>> {
    let any = |starts: &[&str]| reader.at_any(starts);
    let git_headers = ["rename from ", "copy from ", "new file mode ", "deleted file mode ", "new mode "];
    let unsupported = |what, next| Err(reader.refuse(Code::Unsupported, what, next));
    match between {
        _ if any(&["diff --cc ", "diff --combined ", "@@@ "]) => {
            unsupported("belongs to the combined diff of a merge", "Diff against one parent.")
        }
        _ if any(&["From ", "Subject: ", "commit "]) && !has_unsigned_line(reader, between) => {
            Ok(Between::Message)
        }
        Between::Message if !reader.at("@@ -") => Ok(between),
        Between::Tail(start) if reader.at("@@") && !is_blank(start.peek().unwrap_or_default()) => {
            Err(hunk::unsigned(start))
        }
        _ if reader.at("@@") => {
            Err(reader
                .invalid("starts a hunk of no file", "Put `--- a/PATH` and `+++ b/PATH` lines before it."))
        }
        _ if any(&["```", "~~~"]) || at_signature(reader) || line == b"-- " => Ok(Between::Prose),
        _ if any(&["Binary files ", "Files "]) && line.ends_with(b" differ") => Err(without_bytes(reader)),
        _ if reader.at("Only in ") && line.contains(&b':') => {
            unsupported("names a file without its content", "Make the diff with `diff -ruN`.")
        }
        _ if line == b"***************" || is_normal_hunk(line) => {
            unsupported("is not in the unified format", "Make the diff with `diff -u`.")
        }
        _ if is_other_change(reader, line) => unsupported(
            "describes a change that the patch does not hold",
            "Remove that line, and make that change another way.",
        ),
        _ if any(&["*** Begin Patch", "GIT binary patch"]) || any(&git_headers) => {
            Err(reader.invalid("is out of place", "Send one diff as `git diff` writes it, or one envelope."))
        }
        Between::Tail(start) if any(&["+", "-"]) => Err(hunk::unsigned(first_text(start))),
        _ if reader.at("+") => {
            Err(reader.invalid("adds a line to no file", "Put it in a hunk, under its file's header."))
        }
        _ => Ok(between),
    }
}

/// Whether a line that looks like the start of a message is really in the middle of a hunk.
fn has_unsigned_line(mut reader: Reader, between: Between) -> bool {
    matches!(between, Between::Tail(_))
        && reader.nth(1).is_some_and(|line| !is_blank(line) && hunk::is_body(line))
}

fn first_text(mut reader: Reader) -> Reader {
    while reader.peek().is_some_and(|line| line.trim_ascii().is_empty()) {
        reader.next();
    }
    reader
}

/// Whether a line is like `3,4c5`.
fn is_normal_hunk(line: &[u8]) -> bool {
    let is_range = |part: &[u8]| !part.is_empty() && part.iter().all(|it| it.is_ascii_digit() || *it == b',');
    line.iter()
        .position(|it| b"acd".contains(it))
        .is_some_and(|at| is_range(&line[..at]) && is_range(&line[at + 1..]))
}

fn is_other_change(reader: Reader, line: &[u8]) -> bool {
    let has = |text: &str| memchr::memmem::find(line, text.as_bytes()).is_some();
    reader.at("File ") && has(" while file ")
        || reader.at("Symbolic links ") && has(" differ")
        || reader.at("Submodule ") && (has("..") || has(" contains "))
        || reader.at("Property changes on: ")
        || reader.at("* Unmerged path ")
}

fn without_bytes(reader: Reader) -> Error {
    let next = "Make the diff with `git diff --binary`.";
    reader.refuse(Code::Unsupported, "names a binary file without its bytes", next)
}

fn disagree(header: Reader) -> Error {
    let next =
        "Name the same file in each header; to move one, use git's `rename from` and `rename to` lines.";
    header.invalid("starts headers that disagree", next)
}

fn labels(reader: &mut Reader) -> Result<[Label; 2]> {
    let mut label = |prefix| {
        let at = *reader;
        reader.take_after(prefix).and_then(names::label).ok_or_else(|| unreadable(at))
    };
    Ok([label("--- ")?, label("+++ ")?])
}

fn unreadable(reader: Reader) -> Error {
    reader.invalid("is a header that cannot be read", "Write it as `git diff` does.")
}

fn hunks<'a>(reader: &mut Reader<'a>, git: bool, notes: &mut Notes) -> Result<Vec<Hunk<'a>>> {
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

fn git_section<'a>(
    reader: &mut Reader<'a>,
    prefixes: &mut Prefixes,
    notes: &mut Notes,
) -> Result<Section<'a>> {
    let header = *reader;
    let both = reader.take_after("diff --git ").unwrap_or_default();
    let (mut section, to) = git_headers(reader, header)?;
    let mut named = [None, None];
    if at_names(*reader) {
        named = labels(reader)?.map(|label| label.name);
        section.verb = match (section.verb, &named) {
            (Verb::Change | Verb::Create, [None, Some(_)]) => Verb::Create,
            (Verb::Change | Verb::Delete, [Some(_), None]) => Verb::Delete,
            (verb @ (Verb::Change | Verb::Rename | Verb::Copy), [Some(_), Some(_)]) => verb,
            _ => return Err(disagree(header)),
        };
    }
    section.path = git_path(&mut section, both, to, &named, prefixes).ok_or_else(|| disagree(header))?;

    if reader.take_after("GIT binary patch").is_some() {
        section.body = Body::Binary(binary(reader)?);
        // The hunk that undoes it.
        if reader.at("literal ") || reader.at("delta ") {
            binary(reader)?;
        }
    } else if reader.at("Binary files ") {
        if section.verb != Verb::Delete {
            return Err(without_bytes(*reader));
        }
        reader.next();
    } else if let hunks = hunks(reader, true, notes)?
        && !hunks.is_empty()
    {
        section.body = Body::Text(hunks);
    }
    checked(section, header)
}

/// Reads the lines after `diff --git`, and gives the target of a rename or copy too.
fn git_headers<'a>(reader: &mut Reader<'a>, header: Reader) -> Result<(Section<'a>, Option<Vec<u8>>)> {
    const HEADERS: [(&str, Option<Verb>); 11] = [
        ("old mode ", None),
        ("new mode ", None),
        ("deleted file mode ", Some(Verb::Delete)),
        ("new file mode ", Some(Verb::Create)),
        ("rename from ", Some(Verb::Rename)),
        ("rename to ", Some(Verb::Rename)),
        ("copy from ", Some(Verb::Copy)),
        ("copy to ", Some(Verb::Copy)),
        ("index ", None),
        ("similarity index ", None),
        ("dissimilarity index ", None),
    ];
    let (mut section, mut to, mut seen) = (Section::default(), None, [false; HEADERS.len()]);
    while let Some(index) = HEADERS.iter().position(|(key, _)| reader.at(key)) {
        let (at, (key, verb)) = (*reader, HEADERS[index]);
        let value = reader.take_after(key).unwrap_or_default();
        let verb = verb.unwrap_or(section.verb);
        if std::mem::replace(&mut seen[index], true) || ![Verb::Change, verb].contains(&section.verb) {
            return Err(disagree(header));
        }
        section.verb = verb;
        let name = || names::whole(value).ok_or_else(|| unreadable(at));
        match key {
            "old mode " | "deleted file mode " => section.old_mode = Some(mode(value, at)?),
            "new mode " | "new file mode " => section.new_mode = Some(mode(value, at)?),
            "rename from " | "copy from " => section.from = Some(name()?),
            "rename to " | "copy to " => to = Some(name()?),
            "index " => {
                let mut words = value.split(|byte| b". ".contains(byte)).filter(|word| !word.is_empty());
                section.blobs =
                    Blobs { old: words.next().unwrap_or_default(), new: words.next().unwrap_or_default() };
                if let Some(word) = words.next() {
                    section.old_mode.get_or_insert(mode(word, at)?);
                }
            }
            _ => {}
        }
    }
    Ok((section, to))
}

fn mode(octal: &[u8], at: Reader) -> Result<Mode> {
    match str::from_utf8(octal.trim_ascii()).ok().and_then(|octal| u32::from_str_radix(octal, 8).ok()) {
        Some(mode @ 0o100000..=0o100777) if mode & 0o100 == 0 => Ok(Mode::Plain),
        Some(0o100000..=0o100777) => Ok(Mode::Executable),
        Some(0o120000) => Ok(Mode::Symlink),
        Some(0o160000) => Err(at.refuse(
            Code::Unsupported,
            "changes a submodule",
            "Make the diff with `--ignore-submodules`, and move the submodule with git.",
        )),
        _ => {
            Err(at.invalid("has a mode that is not a file's or a symlink's", "Use 100644, 100755 or 120000."))
        }
    }
}

/// The path on which all of a file's headers agree.
fn git_path(
    section: &mut Section,
    both: &[u8],
    to: Option<Vec<u8>>,
    labels: &[Option<Vec<u8>>; 2],
    prefixes: &mut Prefixes,
) -> Option<Vec<u8>> {
    let mut splits = [both, both.trim_ascii_end()].into_iter().flat_map(names::splits);
    let labels_fit = |names: [&[u8]; 2], paths: [&[u8]; 2]| {
        (0..2).all(|side| labels[side].as_deref().is_none_or(|it| it == names[side] || it == paths[side]))
    };
    // `git diff --no-index` puts the compared directories behind `a/` and `b/`, and in a rename's paths.
    let (path, lone) = match (&mut section.from, to) {
        (None, None) => splits.find_map(|(old, new)| {
            let changed = section.verb == Verb::Change;
            let compared = changed && (!section.blobs.old.is_empty() || section.new_mode.is_some());
            let pair = Pair::of([&old, &new], compared, prefixes.tree);
            let pair = pair.filter(|pair| labels_fit([&old, &new], [&pair.path; 2]))?;
            let lone = !changed && unmarked([&old, &new]).1 == [&pair.path; 2];
            Some((prefixes.add(pair), lone))
        }),
        (Some(from), Some(mut to)) => splits.find_map(|(old, new)| {
            let bare = unmarked([&old, &new]).1;
            if [&*from, &to].map(|path| path.strip_prefix(b"/")) == bare.map(Some) {
                [*from, to] = bare.map(Vec::from);
            }
            let agree = names::is_prefixed(&old, from) && names::is_prefixed(&new, &to);
            (agree && labels_fit([&old, &new], [from, &to])).then(|| (to.clone(), bare == [&*from, &to]))
        }),
        _ => None,
    }?;
    if lone {
        prefixes.add_lone(false);
    }
    Some(path)
}

fn binary<'a>(reader: &mut Reader<'a>) -> Result<Binary<'a>> {
    let header = *reader;
    let size = reader.take_after("literal ").or_else(|| reader.take_after("delta "));
    let size =
        size.and_then(|size| str::from_utf8(size).ok()?.parse().ok()).ok_or_else(|| unreadable(header))?;
    let start = *reader;
    while reader.peek().is_some_and(|line| !line.is_empty()) && !reader.at("```") && !reader.at("diff ") {
        reader.next();
    }
    let data = reader.since(start);
    *reader = first_text(*reader);
    Ok(Binary { delta: header.at("delta "), size, data })
}

/// Refuses a section whose parts contradict each other, or that does nothing.
fn checked<'a>(section: Section<'a>, header: Reader) -> Result<Section<'a>> {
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

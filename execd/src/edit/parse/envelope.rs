//! The `*** Begin Patch` envelope that OpenAI's models write.

use execd_proto::tolerance::Kind;
use execd_proto::{Error, Result};

use super::hunk::{self, is_blank, is_body};
use super::{Body, Hunk, Reader, Section, Verb, indent_of, names, push};
use crate::edit::report::Notes;
use crate::text;

const END: &str = "*** End Patch";
const END_OF_FILE: &str = "*** End of File";

pub(super) fn opens(line: &[u8]) -> bool {
    line.starts_with(b"*** Begin Patch")
}

/// The indentation of what follows an envelope's first line. That line's own often differs, since it was trimmed or
/// came straight after a quote.
pub(super) fn indent<'a>(patch: &'a [u8], first: &'a [u8]) -> &'a [u8] {
    let inside = text::lines(patch).skip_while(|line| *line != first).skip(1);
    let inside = inside.take_while(|line| line.trim_ascii() != END.as_bytes());
    let mut indents = inside.filter(|line| !line.trim_ascii().is_empty()).map(indent_of).peekable();
    let same = indents.next_if_eq(&indent_of(first));
    same.or_else(|| indents.min_by_key(|indent| indent.len())).unwrap_or(indent_of(first))
}

pub(super) fn parse<'a>(mut reader: Reader<'a>, notes: &mut Notes) -> Result<Vec<Section<'a>>> {
    let (mut sections, mut wrapped) = (Vec::new(), false);
    let changes = ["*** Add ", "*** Update ", "*** Delete ", "*** Move ", "diff --git ", "@@", "+"];
    while let Some(line) = reader.peek() {
        if opens(line) {
            reader.next();
            let end = find_end(reader);
            let mut inside = Reader { rest: end.map_or(reader.rest, |end| end.since(reader)), ..reader };
            while let Some(section) = section(&mut inside, notes)? {
                push(&mut sections, section)?;
            }
            reader = Reader { hunks: inside.hunks, ..end.ok_or_else(cut_off)? };
            if !reader.at(END) {
                notes.add(Kind::Wrapping, "`*** End Patch` is indented");
            }
            reader.next();
        } else if reader.at_any(&changes) {
            let next = "Put every change between `*** Begin Patch` and `*** End Patch`.";
            return Err(reader.invalid("is outside the envelope", next));
        } else {
            wrapped |= !is_blank(line);
            reader.next();
        }
    }
    if wrapped {
        notes.add(Kind::Wrapping, "text around the envelope was passed over");
    }
    Ok(sections)
}

/// The line that ends an envelope. An indented one could be a hunk's context, so it counts only if there is no other
/// and no change goes on from it.
fn find_end(mut reader: Reader) -> Option<Reader> {
    let (mut indented, mut adjoins) = (None, false);
    while let Some(line) = reader.peek().filter(|line| !opens(line)) {
        if reader.at(END) {
            return Some(reader);
        } else if line.trim_ascii() == END.as_bytes() {
            (indented, adjoins) = (Some(reader), true);
        } else if adjoins && reader.at_any(&["+", "-"]) {
            indented = None;
        }
        adjoins &= is_body(line) && !is_blank(line);
        reader.next();
    }
    indented
}

fn cut_off() -> Error {
    let message = "the patch has no `*** End Patch` line, so it may have been cut off";
    Error::invalid(message, "Send the whole patch, ending with `*** End Patch`.")
}

/// Takes the next line if it starts with `marker` after any indentation, and gives the rest of it.
fn take_marker<'a>(reader: &mut Reader<'a>, marker: &str) -> Option<&'a [u8]> {
    let rest = reader.peek()?.trim_ascii_start().strip_prefix(marker.as_bytes())?;
    reader.next().map(|_| rest)
}

/// Whether `*** End of File` comes next. With more of the hunk after it, an indented one is context.
fn at_end_of_file(mut reader: Reader) -> bool {
    reader.at(END_OF_FILE)
        || take_marker(&mut reader, END_OF_FILE).is_some()
            && reader.peek().is_none_or(|line| is_blank(line) || !is_body(line))
}

/// Reads the next file, if there is one.
fn section<'a>(reader: &mut Reader<'a>, notes: &mut Notes) -> Result<Option<Section<'a>>> {
    pass_blanks(reader);
    let header = *reader;
    let section = if reader.rest.trim_ascii().is_empty() {
        return Ok(None);
    } else if let Some(path) = path_after(reader, "*** Add File:")? {
        Section { verb: Verb::Create, path, body: added(reader)?, ..Section::default() }
    } else if let Some(path) = path_after(reader, "*** Delete File:")? {
        Section { verb: Verb::Delete, path, body: Body::Any, ..Section::default() }
    } else if let Some(path) = path_after(reader, "*** Update File:")? {
        match (path_after(reader, "*** Move to:")?, updated(reader, notes)?) {
            (Some(to), body) => {
                Section { verb: Verb::Rename, path: to, from: Some(path), body, ..Section::default() }
            }
            (None, Body::None) => {
                let next = "Add a hunk, or remove the line.";
                return Err(header.invalid("names a file but no change to it", next));
            }
            (None, body) => Section { path, body, ..Section::default() },
        }
    } else {
        let next = "Start each file with `*** Add File:`, `*** Update File:` or `*** Delete File:`, and each line of a hunk with a space, `-` or `+`.";
        return Err(header.invalid("is not understood", next));
    };
    Ok(Some(section))
}

fn pass_blanks(reader: &mut Reader) {
    while reader.peek().is_some_and(is_blank) {
        reader.next();
    }
}

fn path_after(reader: &mut Reader, prefix: &str) -> Result<Option<Vec<u8>>> {
    let at = *reader;
    let path = |text: &[u8]| {
        names::whole(text.trim_ascii())
            .ok_or_else(|| at.invalid("names no file", "Put the file's path after the colon."))
    };
    take_marker(reader, prefix).map(path).transpose()
}

/// Reads a hunk's lines, without trailing blank lines, which only separate it from what follows.
fn body<'a>(reader: &mut Reader<'a>) -> &'a [u8] {
    let (start, mut end) = (*reader, *reader);
    while let Some(line) = reader.peek().filter(|line| is_body(line) && !at_end_of_file(*reader)) {
        reader.next();
        if !is_blank(line) || at_end_of_file(*reader) {
            end = *reader;
        }
    }
    end.since(start)
}

fn added<'a>(reader: &mut Reader<'a>) -> Result<Body<'a>> {
    let start = *reader;
    while reader.at("+") || reader.at("\\") {
        reader.next();
    }
    let (hunk, end) = (Hunk { body: reader.since(start), ..Hunk::default() }, *reader);
    pass_blanks(reader);
    let is_at_marker = reader.peek().is_some_and(|line| line.trim_ascii_start().starts_with(b"*** "));
    if !is_at_marker && !body(reader).is_empty() {
        let next = "Start each line of a new file with `+`, blank ones too.";
        return Err(end.invalid("is in a new file but has no `+`", next));
    }
    hunk.check_markers(start)?;
    take_marker(reader, END_OF_FILE);
    Ok(if hunk.body.is_empty() { Body::None } else { Body::Text(vec![hunk]) })
}

fn updated<'a>(reader: &mut Reader<'a>, notes: &mut Notes) -> Result<Body<'a>> {
    let mut hunks = Vec::new();
    pass_blanks(reader);
    while reader.at("@@") || reader.peek().is_some_and(is_body) {
        reader.count_hunk()?;
        let header = *reader;
        while reader.take_after("@@").is_some() {}
        let mut hunk =
            Hunk { ordered: true, anchors: reader.since(header), body: body(reader), ..Hunk::default() };
        hunk.at_end = take_marker(reader, END_OF_FILE).is_some();
        if hunk.body.is_empty() {
            // Models also close a hunk with a bare `@@`.
            if hunk.anchors().next().is_none() && !hunks.is_empty() {
                continue;
            }
            return Err(header.invalid(
                "starts a hunk that has no lines",
                "Start each line of a hunk with a space, `-` or `+`.",
            ));
        }
        hunk.check_markers(header)?;
        if let Some(ranges) = header.peek().and_then(hunk::ranges) {
            hunk.state(ranges);
        }
        hunk.note_bare_blanks(header.number, notes);
        hunks.push(hunk);
        pass_blanks(reader);
    }
    Ok(if hunks.is_empty() { Body::None } else { Body::Text(hunks) })
}

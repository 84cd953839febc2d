//! The `*** Begin Patch` envelope that OpenAI's models write.

use execd_proto::tolerance::Kind;
use execd_proto::{Error, Result};

use super::hunk::{self, is_blank, is_body};
use super::{Body, Hunk, Reader, Section, Verb, names, push};
use crate::edit::report::Notes;

pub(super) fn opens(line: &[u8]) -> bool {
    line.starts_with(b"*** Begin Patch")
}

pub(super) fn parse<'a>(mut reader: Reader<'a>, notes: &mut Notes) -> Result<Vec<Section<'a>>> {
    let (mut sections, mut wrapped) = (Vec::new(), false);
    let changes = ["*** Add ", "*** Update ", "*** Delete ", "*** Move ", "diff --git ", "@@", "+"];
    while let Some(line) = reader.peek() {
        if opens(line) {
            reader.next();
            while let Some(section) = section(&mut reader, notes)? {
                push(&mut sections, section)?;
            }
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

/// Reads the next file, or the envelope's end.
fn section<'a>(reader: &mut Reader<'a>, notes: &mut Notes) -> Result<Option<Section<'a>>> {
    pass_blanks(reader);
    let header = *reader;
    let section = if reader.take_after("*** End Patch").is_some() {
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
    } else if reader.rest.is_empty() {
        let message = "the patch has no `*** End Patch` line, so it may have been cut off";
        let next = "Send the whole patch, ending with `*** End Patch`.";
        return Err(Error::invalid(message, next));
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
    reader.take_after(prefix).map(path).transpose()
}

/// Reads a hunk's lines, without trailing blank lines, which only separate it from what follows.
fn body<'a>(reader: &mut Reader<'a>) -> &'a [u8] {
    let (start, mut end) = (*reader, *reader);
    while let Some(line) = reader.peek().filter(|line| is_body(line)) {
        reader.next();
        if !is_blank(line) || reader.at("*** End of File") {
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
    if !body(reader).is_empty() {
        let next = "Start each line of a new file with `+`, blank ones too.";
        return Err(end.invalid("is in a new file but has no `+`", next));
    }
    hunk.check_markers(start)?;
    reader.take_after("*** End of File");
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
        hunk.at_end = reader.take_after("*** End of File").is_some();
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

//! The lines of a unified diff that belong to no file. Prose is passed over, and what looks like a change is refused.

use execd_proto::{Code, Error, Result};

use super::Reader;
use super::hunk::{self, at_signature, is_blank};

/// How to treat the text between two files.
#[derive(Clone, Copy)]
pub(super) enum Between<'a> {
    Prose,
    /// A commit message, which may say anything.
    Message,
    /// Text after a file's last hunk, with no terminator before it. The reader is at its start.
    Tail(Reader<'a>),
}

/// Classifies a line that belongs to no file, and refuses one that looks like a change.
pub(super) fn pass<'a>(reader: Reader<'a>, line: &[u8], between: Between<'a>) -> Result<Between<'a>> {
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

pub(super) fn first_text(mut reader: Reader) -> Reader {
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

pub(super) fn without_bytes(reader: Reader) -> Error {
    let next = "Make the diff with `git diff --binary`.";
    reader.refuse(Code::Unsupported, "names a binary file without its bytes", next)
}

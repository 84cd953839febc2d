//! Writes the new text once every hunk is located. Unchanged lines are copied from the file, never from the patch, so
//! no byte outside a change can differ.

use std::ops::Range;

use execd_proto::tolerance::Kind;
use execd_proto::{Error, Result};

use super::locate::{Lines, Match};
use super::parse::{Hunk, Line, Side};
use super::report::Notes;
use crate::text::{self, BOM};

/// `is_original` says whether the file is provably the one that the patch was made from.
pub fn splice(
    file: &Lines,
    hunks: &[Hunk],
    matches: &[Match],
    is_original: &dyn Fn() -> bool,
    notes: &mut Notes,
) -> Result<Vec<u8>> {
    let mut order: Vec<_> = (0..hunks.len()).collect();
    order.sort_by_cached_key(|&index| {
        let context = hunks[index].leading_context();
        (matches[index].lines.start + context, !matches[index].lines.is_empty())
    });
    let whole = file.span(0..file.len());
    let mut out = Output { file, bytes: Vec::with_capacity(whole.len()), done: 0, owns_bom: false };
    for index in order {
        let (hunk, found) = (&hunks[index], &matches[index]);
        // An exact match proves that the patch uses the file's line endings only if it included one, or covers the
        // whole file.
        let saw_ending = file.span(found.lines.clone()).contains(&b'\n');
        let verbatim = found.exact && (saw_ending || found.lines.len() == file.len() || is_original());
        let adapted = out.hunk(hunk, found, verbatim).ok_or_else(|| {
            let message = format_args!("hunk {} changes lines that another hunk covers", index + 1);
            Error::invalid(message, "Join the two hunks into one.").with_detail("hunk", index + 1)
        })?;
        if adapted || !found.exact {
            let what = "was fitted to the file's line endings, byte order mark or final newline";
            notes.hunk(Kind::LineEndings, index, what);
        }
    }
    out.keep_until(file.len());
    Ok(out.bytes)
}

struct Output<'a> {
    file: &'a Lines<'a>,
    bytes: Vec<u8>,
    /// How many lines of the file have been copied or removed.
    done: usize,
    /// A hunk has decided the BOM, so the file's first line is copied without its own.
    owns_bom: bool,
}

impl Output<'_> {
    /// Writes a hunk's changes, and returns whether an added line got a different ending. `None` if an earlier hunk has
    /// already passed its lines.
    fn hunk(&mut self, hunk: &Hunk, found: &Match, verbatim: bool) -> Option<bool> {
        let (file, mut at, mut adapted) = (self.file, found.lines.start, false);
        // The lines that the next added ones replace.
        let mut replaced = at..at;
        let bom = (!verbatim && at == 0 && self.bytes.is_empty()).then(|| wants_bom(file, hunk));
        self.owns_bom |= bom.is_some() && hunk.lines().next().is_some_and(|line| line.only.is_some());
        let mut changed = false;
        for line in hunk.lines() {
            let Some(side) = line.only else {
                at += 1;
                replaced = at..at;
                continue;
            };
            if at < self.done {
                return None;
            }
            self.keep_until(at);
            changed = true;
            if side == Side::Old {
                at += 1;
                (self.done, replaced.end) = (at, at);
            } else {
                adapted |= self.add(line, &mut replaced, verbatim);
            }
        }
        if changed && let Some(wanted) = bom {
            self.set_bom(wanted);
        }
        // A missing final newline stays missing, unless the hunk has a `\ No newline` marker.
        let last = file.span(file.len().saturating_sub(1)..file.len());
        let unended = !text::without_bom(last).is_empty() && text::ending(last).is_none();
        if changed && !verbatim && unended && self.done == file.len() && hunk.lines().all(|line| line.newline)
        {
            self.bytes.truncate(self.bytes.len() - text::ending(&self.bytes).map_or(0, <[u8]>::len));
        }
        Some(adapted)
    }

    fn add(&mut self, line: Line, replaced: &mut Range<usize>, verbatim: bool) -> bool {
        let near = replaced.next().unwrap_or(replaced.end.saturating_sub(1));
        let local = self.file.ending_near(near).filter(|_| !verbatim && line.newline);
        self.end_line();
        self.bytes.extend_from_slice(if local.is_some() { text::content(line.text) } else { line.text });
        self.bytes.extend_from_slice(local.unwrap_or(if line.newline { b"\n" } else { b"" }));
        local.is_some_and(|ending| (ending == b"\r\n") != line.text.ends_with(b"\r"))
    }

    fn keep_until(&mut self, line: usize) {
        if line > self.done {
            self.end_line();
            let kept = self.file.span(self.done..line);
            let moved = self.done == 0 && self.owns_bom;
            self.bytes.extend_from_slice(if moved { text::without_bom(kept) } else { kept });
            self.done = line;
        }
    }

    /// Ends what was the file's last line, now that another follows it.
    fn end_line(&mut self) {
        if !text::without_bom(&self.bytes).is_empty() && !self.bytes.ends_with(b"\n") {
            self.bytes.extend_from_slice(self.file.ending_near(self.done).unwrap_or(b"\n"));
        }
    }

    fn set_bom(&mut self, wanted: bool) {
        let present = self.bytes.len() - text::without_bom(&self.bytes).len();
        self.bytes.splice(..present, BOM.iter().copied().filter(|_| wanted));
    }
}

/// Whether the result starts with a byte order mark: as the file does, unless the hunk adds or removes one.
fn wants_bom(file: &Lines, hunk: &Hunk) -> bool {
    let marked = file.span(0..file.len()).starts_with(BOM);
    let adds = |line: Line| line.only == Some(Side::New) && line.text.starts_with(BOM);
    // On a later line it is only a character, unless the hunk moves the first line there.
    match hunk.side(Side::Old).next().filter(|line| line.text.starts_with(BOM)) {
        Some(first) => marked && (first.only.is_none() || hunk.lines().any(adds)),
        None => marked || hunk.side(Side::New).next().is_some_and(adds),
    }
}

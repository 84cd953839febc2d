//! Replacing literal text. LF and CRLF match each other, and new lines end as the lines around them do.

use std::borrow::Cow;
use std::ops::Range;

use execd_proto::{Code, Error, Result};
use memchr::memmem;

use super::check_size;
use super::locate::MATCHES_SHOWN;
use super::mismatch::ambiguous;
use super::nearest::{self, Extent};
use crate::text;

/// `text` with `old`, which is not empty, replaced by `new`; and how many times it was.
pub fn replace(text: &[u8], old: &[u8], new: &[u8], all: bool) -> Result<(Vec<u8>, u64)> {
    let (plain_old, plain_new) = (with_lf(old), with_lf(new));
    if plain_old != plain_new && (old.contains(&b'\n') || new.contains(&b'\n')) && text::has_cr_endings(text)
    {
        let [old, new] = [plain_old, plain_new].map(|it| text::swap(&it, b'\n', b'\r'));
        return replace(text, &old, &new, all);
    }
    // A caller who spells out the file's CRs, or changes nothing but them, means the bytes as given.
    let verbatim = plain_old == plain_new || old.contains(&b'\r') && memmem::find(text, old).is_some();
    let (old, new) = if verbatim { (old, new) } else { (&*plain_old, &*plain_new) };
    let view = if verbatim || !old.contains(&b'\n') { text.into() } else { with_lf(text) };

    let finder = memmem::Finder::new(old);
    let first = finder.find(&view).ok_or_else(|| no_match(text, old, new))?;
    if !all {
        // Matches that overlap are different places too.
        let starts = std::iter::successors(Some(first), |at| Some(at + 1 + finder.find(&view[at + 1..])?));
        let starts: Vec<_> = starts.take(MATCHES_SHOWN).collect();
        if starts.len() > 1 {
            let lines: Vec<_> = starts.iter().map(|&at| text::count_newlines(&view[..at])).collect();
            let next = "Include more of the text around it, or ask to replace all.";
            return Err(ambiguous("the old text is in", &lines, next));
        }
    }

    let (mut out, mut done, mut count) = (Vec::with_capacity(text.len()), 0, 0);
    let mut source = Source { text, skips_cr: view.len() != text.len(), viewed: 0, at: 0 };
    let mut endings = Endings { text, line_end: 0, ending: b"\n" };
    for start in finder.find_iter(&view) {
        let span = source.locate(start)..source.locate(start + old.len());
        out.extend_from_slice(&text[done..span.start]);
        // The file's byte order mark is not doubled.
        let new = if out == text::BOM { text::without_bom(new) } else { new };
        if verbatim {
            out.extend_from_slice(new)
        } else {
            endings.write(new, span.clone(), &mut out)
        }
        check_size(out.len())?;
        (done, count) = (span.end, count + 1);
    }
    out.extend_from_slice(&text[done..]);
    check_size(out.len())?;
    Ok((out, count))
}

fn with_lf(text: &[u8]) -> Cow<'_, [u8]> {
    let (mut plain, mut done) = (Vec::new(), 0);
    for at in memmem::find_iter(text, b"\r\n") {
        plain.extend_from_slice(&text[done..at]);
        done = at + 1;
    }
    if done == 0 {
        return text.into();
    }
    plain.extend_from_slice(&text[done..]);
    plain.into()
}

/// Maps rising offsets in the searched view back to the text.
struct Source<'a> {
    text: &'a [u8],
    skips_cr: bool,
    viewed: usize,
    at: usize,
}

impl Source<'_> {
    fn locate(&mut self, offset: usize) -> usize {
        if !self.skips_cr {
            return offset;
        }
        for _ in self.viewed..offset {
            self.at += if self.text[self.at..].starts_with(b"\r\n") { 2 } else { 1 };
        }
        self.viewed = offset;
        self.at
    }
}

/// Finds the line ending at increasing offsets. It is cached, since one long line may hold many matches.
struct Endings<'a> {
    text: &'a [u8],
    line_end: usize,
    ending: &'static [u8],
}

impl Endings<'_> {
    fn at(&mut self, offset: usize) -> &'static [u8] {
        if offset >= self.line_end {
            let next = memchr::memchr(b'\n', &self.text[offset..]).map(|at| offset + at);
            let newline = next.or_else(|| memchr::memrchr(b'\n', self.text));
            self.ending = newline.and_then(|at| text::ending(&self.text[..=at])).unwrap_or(b"\n");
            self.line_end = next.map_or(usize::MAX, |at| at + 1);
        }
        self.ending
    }

    /// Writes `new`, each line ending as the one that it replaces in `span` did.
    fn write(&mut self, new: &[u8], span: Range<usize>, out: &mut Vec<u8>) {
        let mut at = span.start;
        for line in text::lines(new) {
            let Some(line) = line.strip_suffix(b"\n") else { return out.extend_from_slice(line) };
            out.extend_from_slice(line);
            out.extend_from_slice(self.at(at));
            at = self.line_end.min(span.end - 1);
        }
    }
}

fn no_match(text: &[u8], old: &[u8], new: &[u8]) -> Error {
    let done = !new.is_empty() && memmem::find(&with_lf(text), new).is_some();
    let message =
        if done { "the old text is not there, though the new text is" } else { "the old text is not there" };
    let error = Error::new(Code::NoMatch, message, "Read the file, and copy the old text from it exactly.");
    let wanted = old.split(|&byte| byte == b'\n');
    let last = wanted.clone().count() - 1;
    // What follows a final newline is no line.
    let wanted = wanted.enumerate().filter(|(index, line)| *index < last || !line.is_empty());
    let extent = if old.ends_with(b"\n") && last == 1 { Extent::Lines } else { Extent::Part };
    nearest::find(text, wanted.map(|(_, line)| line), extent, 0).add_to(error)
}

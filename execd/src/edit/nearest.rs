//! Finds the text that a failed hunk or edit most likely meant, and how it differs. It is used only in error messages.

use std::collections::HashMap;

use execd_proto::Error;

use crate::text::{self, excerpt, trimmed};

/// How many of the wanted lines vote on where the text starts.
const VOTERS: usize = 64;

/// How much of its first and last line the wanted text covers.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Lines,
    Part,
}

pub struct Nearest {
    /// Counted from 0.
    line: Option<usize>,
    description: String,
}

impl Nearest {
    pub fn add_to(self, error: Error) -> Error {
        let error = Error { message: format!("{}: {}", error.message, self.description), ..error };
        self.line.into_iter().fold(error, |error, line| error.with_detail("line", line + 1))
    }
}

/// Looks for `wanted` in `text` in linear time. Of equally good places, the one closest to line `hint` wins.
pub fn find<'a>(text: &[u8], wanted: impl Iterator<Item = &'a [u8]>, extent: Extent, hint: usize) -> Nearest {
    if extent == Extent::Lines && text::has_cr_endings(text) {
        let description = "the file's lines end with CR alone, which `edit` can work with".into();
        return Nearest { line: None, description };
    }
    let text = text::without_bom(text);
    let mut wanted = wanted.map(|line| text::content(text::without_bom(line)));
    let head: Vec<_> = wanted.by_ref().take(VOTERS).collect();
    let Some(start) = by_lines(text, &head, hint).or_else(|| by_letters(text, &head)) else {
        let description =
            if text.is_empty() { "the file is empty" } else { "nothing in the file is like it" };
        return Nearest { line: None, description: description.into() };
    };
    let mut ours = text::lines(text).skip(start).map(text::content);
    let mut wanted = head.into_iter().chain(wanted).enumerate().peekable();
    while let Some((index, theirs)) = wanted.next() {
        let line = start + index;
        let Some(ours) = ours.next() else {
            let description =
                format!("the file ends after line {line}, before this line\n  sent: {}", excerpt(theirs, 0));
            return Nearest { line: line.checked_sub(1), description };
        };
        let same = match (extent, index == 0, wanted.peek().is_none()) {
            (Extent::Part, true, false) => ours.ends_with(theirs),
            (Extent::Part, false, true) => ours.starts_with(theirs),
            _ => ours == theirs,
        };
        if !same {
            return Nearest { line: Some(line), description: contrast(line, ours, theirs) };
        }
    }
    let description = format!(
        "its lines are at line {}, but it also expects the end of the file, a missing final newline or an `@@` line there",
        start + 1
    );
    Nearest { line: Some(start), description }
}

/// The start line at which the most wanted lines match, ignoring leading and trailing space.
fn by_lines(text: &[u8], wanted: &[&[u8]], hint: usize) -> Option<usize> {
    let mut offsets: HashMap<_, Vec<_>> = HashMap::new();
    for (offset, line) in wanted.iter().enumerate().filter(|(_, line)| !trimmed(line).is_empty()) {
        offsets.entry(trimmed(line)).or_default().push(offset);
    }
    let mut votes = vec![0u8; text::count_newlines(text) + 1];
    for (at, line) in text::lines(text).enumerate() {
        for offset in offsets.get(trimmed(line)).into_iter().flatten() {
            let votes = &mut votes[at.saturating_sub(*offset)];
            *votes = votes.saturating_add(1);
        }
    }
    let voted = votes.into_iter().enumerate().filter(|&(_, votes)| votes > 0);
    voted.min_by_key(|&(at, votes)| (!votes, at.abs_diff(hint))).map(|(at, _)| at)
}

/// The start line that aligns the longest wanted line with the file's line that shares the most bigrams with it.
fn by_letters(text: &[u8], wanted: &[&[u8]]) -> Option<usize> {
    fn pairs(line: &[u8]) -> impl Iterator<Item = usize> {
        let letters = || line.iter().filter(|it| !it.is_ascii_whitespace()).map(u8::to_ascii_lowercase);
        letters().zip(letters().skip(1)).map(|(a, b)| usize::from(a) << 8 | usize::from(b))
    }
    let (offset, longest) = wanted.iter().enumerate().rev().max_by_key(|(_, line)| trimmed(line).len())?;
    // For each wanted pair, the last line that had it, so that it counts once a line.
    let mut seen = vec![None; 1 << 16];
    let distinct = pairs(longest).filter(|&pair| seen[pair].replace(usize::MAX).is_none()).count();
    let scores = text::lines(text).enumerate().map(|(at, line)| {
        let shared = pairs(line)
            .filter(|&pair| seen[pair].as_mut().is_some_and(|last| std::mem::replace(last, at) != at));
        (at, shared.count(), line.len())
    });
    let (at, shared, _) = scores.min_by_key(|&(_, shared, length)| (!shared, length))?;
    (shared > 0 && shared * 3 >= distinct).then_some(at.saturating_sub(offset))
}

fn contrast(line: usize, ours: &[u8], theirs: &[u8]) -> String {
    let common = ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
    let why = difference(ours, theirs).map(|why| format!(", where {why}")).unwrap_or_default();
    let [ours, theirs] = [ours, theirs].map(|it| excerpt(it, common));
    format!("the nearest text is at line {}{why}\n  file: {ours}\n  sent: {theirs}", line + 1)
}

/// Names a difference that is hard to see.
fn difference(ours: &[u8], theirs: &[u8]) -> Option<String> {
    let squeezed =
        |line: &[u8]| line.iter().copied().filter(|it| !it.is_ascii_whitespace()).collect::<Vec<_>>();
    if memchr::memmem::find(&squeezed(ours), &squeezed(theirs)).is_some() && !trimmed(theirs).is_empty() {
        let why = match (ours.contains(&b'\t'), theirs.contains(&b'\t')) {
            _ if ours.trim_ascii_end() == theirs.trim_ascii_end() => {
                "the space at the end of the line differs"
            }
            (true, false) => "the file has a tab and the text sent has spaces",
            (false, true) => "the file has spaces and the text sent has a tab",
            _ if trimmed(ours) == trimmed(theirs) => "the indentation differs",
            _ if squeezed(ours) == squeezed(theirs) => "the spacing differs",
            _ => return None,
        };
        return Some(why.into());
    }
    let Ok(ours) = str::from_utf8(ours) else { return Some("the file is not in UTF-8".into()) };
    let (ours, theirs) = ours.chars().zip(str::from_utf8(theirs).ok()?.chars()).find(|(a, b)| a != b)?;
    let [a, b] = [ours, theirs].map(u32::from);
    (!ours.is_ascii() || !theirs.is_ascii())
        .then(|| format!("the file has U+{a:04X} and the text sent has U+{b:04X}"))
}

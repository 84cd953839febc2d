//! Applies one file's hunks to its bytes.

use std::cell::LazyCell;

use execd_proto::tolerance::Kind;
use execd_proto::{Error, Result};

use super::applied::{already_applied, fits_both_ways, partly_applied, repeats, shows_change};
use super::locate::{Lines, Match};
use super::mismatch::explain;
use super::parse::{Blobs, Hunk, Side};
use super::report::Notes;
use super::splice::splice;
use super::{check_lines, check_size};
use crate::git::format::{CONTEXT, is_blob};
use crate::text::encoding::{self, Encoding, is_utf8_text};

/// The bytes that `hunks` make of `old`.
pub fn apply(
    old: &[u8],
    hunks: &[Hunk],
    blobs: Blobs,
    named: Encoding,
    notes: &mut Notes,
) -> Result<Vec<u8>> {
    let encoding = encoding(old, hunks, blobs, named)?;
    let text = encoding.decode_to_change(old)?;
    check_size(text.len())?;
    check_lines(&text)?;
    let file = Lines::new(&text, hunks);
    // The blob ids on git's `index` line decide each ambiguous case below. They cost a hash, so they are checked
    // lazily.
    let is_old = LazyCell::new(|| is_blob(old, blobs.old));
    let is_new = || is_blob(old, blobs.new);

    let matches = match file.locate_all(hunks, Side::Old) {
        Ok(matches) => matches,
        Err((index, miss)) => {
            let found = file.locate_all(hunks, Side::New);
            let applied = found.is_ok_and(|matches| shows_change(&file, hunks, &matches) || is_new());
            return Err(if applied { already_applied() } else { explain(&file, &text, hunks, index, miss) });
        }
    };
    if let Some(evident) = fits_both_ways(&file, hunks, &matches)
        && !*is_old
        && (evident || is_new())
    {
        return Err(already_applied());
    }
    let repeating = |&index: &usize| repeats(&file, &hunks[index], &matches[index]);
    if let Some(index) = (0..hunks.len()).find(repeating)
        && !*is_old
    {
        let all = (0..hunks.len()).all(|index| repeating(&index) || !hunks[index].changes());
        return Err(if all { already_applied() } else { partly_applied(index) });
    }
    for (index, (hunk, found)) in hunks.iter().zip(&matches).enumerate() {
        if let Some(offset) = found.offset(hunk) {
            notes.offset(index, found.lines.start + 1, offset);
        }
    }
    let new = splice(&file, hunks, &matches, &|| *is_old, notes)?;
    if new == *text && matches.iter().any(|found| !found.exact) && hunks.iter().any(Hunk::changes) {
        return Err(already_applied());
    }
    if encoding.converts() {
        notes.add(Kind::FileEncoding, format_args!("the file is in {}, and stays so", encoding.name()));
    }
    let new = encoding.encode(new)?;
    // Mixing encodings is allowed if the patch converts the whole file, or if the result has the patch's blob id.
    if hunks.iter().any(adds_utf8)
        && encoding.is_unknown(old)
        && encoding.is_unknown(&new)
        && !is_blob(&new, blobs.new)
    {
        return Err(encoding::unknown(encoding::MIXED));
    }
    if let Some((hunk, found)) = hunks.last().zip(matches.last())
        && let Some(lacks) = hunk.lacks
        && !is_blob(&new, blobs.new)
        && (*is_old || looks_cut_off(&file, hunk, found, lacks, blobs))
    {
        let message =
            format_args!("the patch ends inside hunk {}, so it seems to have been cut off", hunks.len());
        let next = "Send the whole patch; if this is all of it, correct the counts in that hunk's `@@` line.";
        return Err(Error::invalid(message, next).with_detail("hunk", hunks.len()));
    }
    Ok(new)
}

/// Whether a last hunk that is shorter than its header says was truncated, rather than miscounted: it starts as a diff
/// program's hunk would, and stops where none would.
fn looks_cut_off(file: &Lines, hunk: &Hunk, found: &Match, [old, new]: [usize; 2], blobs: Blobs) -> bool {
    if file.len() == 0 {
        return !blobs.new.is_empty() && !hunk.body.ends_with(b"\n");
    }
    let context = hunk.leading_context();
    let opens_well =
        found.offset(hunk).is_none() && (context == CONTEXT || context > 0 && found.lines.start == 0);
    let rest = found.lines.end..found.lines.end + old;
    // Nothing of the change is lost if all that is missing is its context, or blank lines that were trimmed.
    let only_context = old == CONTEXT && rest.end < file.len() && hunk.body.ends_with(b"\n");
    let whole = || old == new && (only_context || file.span(rest.clone()).trim_ascii().is_empty());
    opens_well && !hunk.ends_with_context() && rest.end <= file.len() && !whole()
}

/// The encoding in which to read the file. Hunks that hold the file's own bytes, as `diff --text` writes them, need
/// no conversion.
fn encoding(old: &[u8], hunks: &[Hunk], blobs: Blobs, named: Encoding) -> Result<Encoding> {
    let encoding = named.or_marked(old);
    if !encoding.converts() {
        return Ok(encoding);
    }
    check_lines(old)?;
    let has_lines = |matches: Vec<Match>| matches.iter().any(|found| !found.lines.is_empty());
    let fits = || Lines::new(old, hunks).locate_all(hunks, Side::Old).is_ok_and(has_lines);
    let is_raw = hunks.iter().any(|hunk| !is_utf8_text(hunk.body))
        || (encoding.is_utf16() && is_blob(old, blobs.old) && fits());
    Ok(if is_raw { Encoding::Unnamed } else { encoding })
}

/// Whether a hunk adds UTF-8 beyond ASCII. Lines that are not UTF-8 are taken to be in the file's own encoding.
fn adds_utf8(hunk: &Hunk) -> bool {
    let added = || hunk.lines().filter(|line| line.only == Some(Side::New));
    added().any(|line| !line.text.is_ascii()) && added().all(|line| is_utf8_text(line.text))
}

//! Applies one file's hunks to its bytes, and tells a patch that is already applied from one that does not match.

use std::cell::LazyCell;

use execd_proto::tolerance::Kind;
use execd_proto::{Code, Error, Result};

use super::locate::{Lines, MATCHES_SHOWN, Match, Miss};
use super::nearest::{self, Extent};
use super::parse::{Blobs, Hunk, Side};
use super::report::Notes;
use super::splice::splice;
use super::{check_lines, check_size};
use crate::git::format::{CONTEXT, is_blob};
use crate::text;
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
        let all = (0..hunks.len()).all(|index| repeating(&index) || !changes(&hunks[index]));
        return Err(if all { already_applied() } else { partly_applied(index) });
    }
    for (index, (hunk, found)) in hunks.iter().zip(&matches).enumerate() {
        if let Some(offset) = offset(hunk, found) {
            notes.offset(index, found.lines.start + 1, offset);
        }
    }
    let new = splice(&file, hunks, &matches, &|| *is_old, notes)?;
    if new == *text && matches.iter().any(|found| !found.exact) && hunks.iter().any(changes) {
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
    let context = hunk.lines().take_while(|line| line.only.is_none()).count();
    let opens_well =
        offset(hunk, found).is_none() && (context == CONTEXT || context > 0 && found.lines.start == 0);
    let rest = found.lines.end..found.lines.end + old;
    // Nothing of the change is lost if all that is missing is its context, or blank lines that were trimmed.
    let only_context = old == CONTEXT && rest.end < file.len() && hunk.body.ends_with(b"\n");
    let whole = || old == new && (only_context || file.span(rest.clone()).trim_ascii().is_empty());
    opens_well && !framed(hunk)[1] && rest.end <= file.len() && !whole()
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

pub fn already_applied() -> Error {
    Error::new(Code::AlreadyApplied, "its changes are already there", "Go on without this patch.")
}

fn changes(hunk: &Hunk) -> bool {
    hunk.lines().any(|line| line.only.is_some())
}

/// A blank line may be anywhere, so finding one does not show that the hunk put it there.
fn only_adds_blanks(hunk: &Hunk) -> bool {
    hunk.lines()
        .all(|line| line.only.is_none_or(|side| side == Side::New && text::trimmed(line.text).is_empty()))
}

/// Whether a hunk adds UTF-8 beyond ASCII. Lines that are not UTF-8 are taken to be in the file's own encoding.
fn adds_utf8(hunk: &Hunk) -> bool {
    let added = || hunk.lines().filter(|line| line.only == Some(Side::New));
    added().any(|line| !line.text.is_ascii()) && added().all(|line| is_utf8_text(line.text))
}

fn offset(hunk: &Hunk, found: &Match) -> Option<i64> {
    hunk.stated.map(|[stated, _]| found.lines.start as i64 - stated as i64).filter(|&offset| offset != 0)
}

/// Whether a hunk starts with context, and whether it ends with context.
fn framed(hunk: &Hunk) -> [bool; 2] {
    [hunk.lines().next(), hunk.lines().last()].map(|line| line.is_some_and(|line| line.only.is_none()))
}

/// Whether finding the hunks' new sides at `matches` proves that they were applied.
fn shows_change(file: &Lines, hunks: &[Hunk], matches: &[Match]) -> bool {
    let shows = |(hunk, Match { lines, .. }): (&Hunk, &Match)| {
        let [before, after] = framed(hunk);
        if hunk.lines().any(|line| line.only == Some(Side::New)) {
            // Lines without context may be in the file for another reason.
            before || after || hunk.stated.is_none_or(|[_, stated]| stated == lines.start)
        } else {
            // A pure removal is proved only if the hunk is bounded on both sides, by context or the file's edge.
            (before || lines.start == 0) && (after || lines.end == file.len())
        }
    };
    hunks.iter().any(changes) && hunks.iter().zip(matches).all(shows)
}

/// Whether a hunk still matches although it has been applied. One that adds lines at the edge of its context always
/// does, and one with an anchor can match the next similar text.
fn repeats(file: &Lines, hunk: &Hunk, found: &Match) -> bool {
    // Applying it would have moved the context that follows its change.
    let unmoved = hunk.stated.is_some() && offset(hunk, found).is_none() && framed(hunk)[1];
    if unmoved || only_adds_blanks(hunk) {
        return false;
    }
    let alone = std::slice::from_ref(hunk);
    let done_earlier =
        |new: Vec<Match>| new[0].lines.end <= found.lines.start && shows_change(file, alone, &new);
    if hunk.anchors().next().is_some()
        && framed(hunk) != [false; 2]
        && file.locate_all(alone, Side::New).is_ok_and(done_earlier)
    {
        return true;
    }
    let added_before = hunk.lines().take_while(|line| line.only == Some(Side::New)).count();
    let start = found.lines.start.checked_sub(added_before);
    framed(hunk) != [true; 2]
        && (1..hunk.side(Side::New).count()).contains(&found.lines.len())
        && start.is_some_and(|start| file.fit(hunk, Side::New, start).is_some())
}

/// `Some` if hunks whose old sides are at `matches` also have their new sides at their stated lines. It is `Some(true)`
/// if that proves them applied: their old text was only found elsewhere, or they have none.
fn fits_both_ways(file: &Lines, hunks: &[Hunk], matches: &[Match]) -> Option<bool> {
    let stated =
        hunks.iter().map(|hunk| file.fit(hunk, Side::New, hunk.stated?[1])).collect::<Option<Vec<_>>>()?;
    let moved = hunks.iter().zip(matches).any(|(hunk, found)| offset(hunk, found).is_some());
    let only_adds = matches.iter().all(|found| found.lines.is_empty()) && !hunks.iter().all(only_adds_blanks);
    Some((moved || only_adds) && shows_change(file, hunks, &stated))
}

fn partly_applied(index: usize) -> Error {
    let message = format_args!("hunk {} is already applied, but not all the others are", index + 1);
    Error::new(Code::NoMatch, message, "Read the file, and send only the hunks that it lacks.")
        .with_detail("hunk", index + 1)
}

fn explain(file: &Lines, text: &[u8], hunks: &[Hunk], index: usize, miss: Miss) -> Error {
    let (hunk, number) = (&hunks[index], index + 1);
    let reread = "Read the file, and make the hunk's context and `-` lines match it.";
    let no_match =
        |why: &dyn std::fmt::Display| Error::new(Code::NoMatch, format_args!("hunk {number} {why}"), reread);
    let error = match miss {
        Miss::Nowhere if hunk.side(Side::Old).next().is_none() => no_match(&format_args!(
            "has no context, and its line is not in the file, which has {} lines",
            file.len()
        )),
        Miss::Nowhere => {
            let alone = std::slice::from_ref(hunk);
            let applied = file.locate_all(alone, Side::New).ok();
            if applied.as_ref().is_some_and(|matches| shows_change(file, alone, matches)) {
                partly_applied(index)
            } else {
                let wanted = hunk.side(Side::Old).map(|line| line.text);
                let near = nearest::find(text, wanted, Extent::Lines, hunk.stated.map_or(0, |[old, _]| old));
                let adds = hunk.lines().any(|line| line.only == Some(Side::New));
                let perhaps = if adds && applied.is_some() { ", and may be already applied" } else { "" };
                near.add_to(no_match(&format_args!("does not match{perhaps}")))
            }
        }
        Miss::Anchor(anchor) => {
            let message = format_args!("hunk {number} has an `@@` line that is not in the file");
            let error = Error::new(Code::NoMatch, message, "Put a line of the file after `@@`, or nothing.");
            nearest::find(text, [anchor].into_iter(), Extent::Part, 0).add_to(error)
        }
        Miss::Many(lines) if lines.is_empty() => {
            let message = format_args!("hunk {number} has neither context nor a line number");
            Error::new(Code::Ambiguous, message, "Add the lines around it as context.")
        }
        Miss::Many(lines) => {
            let next = "Add context until it fits only one place, or give its right line number.";
            ambiguous(format_args!("hunk {number} fits"), &lines, next)
        }
        Miss::Exhausted => {
            let message = format_args!(
                "hunk {number} is not at its stated line, and the file repeats itself too much to search"
            );
            Error::new(Code::TooLarge, message, "Give each hunk its right line number.")
        }
    };
    error.with_detail("hunk", number)
}

/// The refusal of text that is at each of `lines`, which count from 0.
pub fn ambiguous(what: impl std::fmt::Display, lines: &[usize], next: &str) -> Error {
    let mut numbers: Vec<_> = lines.iter().take(MATCHES_SHOWN).map(|line| (line + 1).to_string()).collect();
    numbers.dedup();
    let more = if lines.len() < MATCHES_SHOWN { "" } else { " and perhaps more" };
    let plural = if numbers.len() > 1 { "s" } else { "" };
    let message = format_args!("{what} more than one place: at line{plural} {}{more}", numbers.join(", "));
    Error::new(Code::Ambiguous, message, next).with_detail("lines", numbers.join(","))
}

//! Tells hunks that are already applied from those that are not.

use execd_proto::{Code, Error};

use super::locate::{Lines, Match};
use super::parse::{Hunk, Side};
use crate::text;

pub fn already_applied() -> Error {
    Error::new(Code::AlreadyApplied, "its changes are already there", "Go on without this patch.")
}

pub fn partly_applied(index: usize) -> Error {
    let message = format_args!("hunk {} is already applied, but not all the others are", index + 1);
    Error::new(Code::NoMatch, message, "Read the file, and send only the hunks that it lacks.")
        .with_detail("hunk", index + 1)
}

/// Whether finding the hunks' new sides at `matches` proves that they were applied.
pub fn shows_change(file: &Lines, hunks: &[Hunk], matches: &[Match]) -> bool {
    let shows = |(hunk, Match { lines, .. }): (&Hunk, &Match)| {
        let (before, after) = (hunk.starts_with_context(), hunk.ends_with_context());
        if hunk.adds() {
            // Lines without context may be in the file for another reason.
            before || after || hunk.stated.is_none_or(|[_, stated]| stated == lines.start)
        } else {
            // A pure removal is proved only if the hunk is bounded on both sides, by context or the file's edge.
            (before || lines.start == 0) && (after || lines.end == file.len())
        }
    };
    hunks.iter().any(Hunk::changes) && hunks.iter().zip(matches).all(shows)
}

/// Whether a hunk still matches although it has been applied. One that adds lines at the edge of its context always
/// does, and one with an anchor can match the next similar text.
pub fn repeats(file: &Lines, hunk: &Hunk, found: &Match) -> bool {
    // Applying it would have moved the context that follows its change.
    let unmoved = hunk.stated.is_some() && found.offset(hunk).is_none() && hunk.ends_with_context();
    if unmoved || only_adds_blanks(hunk) {
        return false;
    }
    let alone = std::slice::from_ref(hunk);
    let done_earlier =
        |new: Vec<Match>| new[0].lines.end <= found.lines.start && shows_change(file, alone, &new);
    if hunk.anchors().next().is_some()
        && (hunk.starts_with_context() || hunk.ends_with_context())
        && file.locate_all(alone, Side::New).is_ok_and(done_earlier)
    {
        return true;
    }
    let added_before = hunk.lines().take_while(|line| line.only == Some(Side::New)).count();
    let start = found.lines.start.checked_sub(added_before);
    !(hunk.starts_with_context() && hunk.ends_with_context())
        && (1..hunk.side(Side::New).count()).contains(&found.lines.len())
        && start.is_some_and(|start| file.fit(hunk, Side::New, start).is_some())
}

/// `Some` if hunks whose old sides are at `matches` also have their new sides at their stated lines. It is `Some(true)`
/// if that proves them applied: their old text was only found elsewhere, or they have none.
pub fn fits_both_ways(file: &Lines, hunks: &[Hunk], matches: &[Match]) -> Option<bool> {
    let stated =
        hunks.iter().map(|hunk| file.fit(hunk, Side::New, hunk.stated?[1])).collect::<Option<Vec<_>>>()?;
    let moved = hunks.iter().zip(matches).any(|(hunk, found)| found.offset(hunk).is_some());
    let only_adds = matches.iter().all(|found| found.lines.is_empty()) && !hunks.iter().all(only_adds_blanks);
    Some((moved || only_adds) && shows_change(file, hunks, &stated))
}

/// A blank line may be anywhere, so finding one does not show that the hunk put it there.
fn only_adds_blanks(hunk: &Hunk) -> bool {
    hunk.lines()
        .all(|line| line.only.is_none_or(|side| side == Side::New && text::trimmed(line.text).is_empty()))
}

//! Finds where a hunk belongs: at its stated line, or else at the only place where it matches.

use std::cell::{Cell, OnceCell};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::parse::{Hunk, Line, Side};
use crate::text;

/// How many bytes may be compared for each byte of a file and its hunks. Searching starts from a hunk's rarest
/// line, so only text that repeats itself throughout comes near this.
const EFFORT: usize = 64;
/// How many of the places that an ambiguous hunk fits are named.
pub const MATCHES_SHOWN: usize = 5;

/// A file's lines, ready to be searched.
pub struct Lines<'a> {
    text: &'a [u8],
    /// Where each line starts, and then where the last one ends.
    starts: Vec<u32>,
    /// Each trimmed line's hash and index, sorted. It is built only when a hunk is not at its stated line.
    index: OnceCell<Vec<(u32, u32)>>,
    hasher: RandomState,
    effort_left: Cell<usize>,
}

/// Where one side of a hunk was found.
#[derive(Clone, Debug)]
pub struct Match {
    pub lines: Range<usize>,
    /// Byte for byte, with no allowance for line endings or a BOM.
    pub exact: bool,
}

impl Match {
    /// How far the old side of a hunk is from its stated line. `None` if it is there, or states none.
    pub fn offset(&self, hunk: &Hunk) -> Option<i64> {
        hunk.stated.map(|[stated, _]| self.lines.start as i64 - stated as i64).filter(|&offset| offset != 0)
    }
}

/// Why a hunk could not be located.
#[derive(Debug)]
pub enum Miss<'a> {
    Nowhere,
    Anchor(&'a [u8]),
    /// Some of the lines at which it matches. Empty if the hunk has no lines to search for.
    Many(Vec<usize>),
    /// Searching on would take too long.
    Exhausted,
}

impl<'a> Lines<'a> {
    /// `text` must be under 4 GiB.
    pub fn new(text: &'a [u8], hunks: &[Hunk]) -> Self {
        let mut starts = vec![0];
        starts.extend(text::lines(text).scan(0, |end, line| {
            *end += line.len() as u32;
            Some(*end)
        }));
        let size = text.len() + hunks.iter().map(|hunk| hunk.body.len() + hunk.anchors.len()).sum::<usize>();
        let effort_left = Cell::new(size.saturating_mul(EFFORT));
        Self { text, starts, index: OnceCell::new(), hasher: RandomState::new(), effort_left }
    }

    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn span(&self, lines: Range<usize>) -> &'a [u8] {
        &self.text[self.starts[lines.start] as usize..self.starts[lines.end] as usize]
    }

    pub fn line(&self, at: usize) -> &'a [u8] {
        self.span(at..at + 1)
    }

    /// The ending of the line at `at`, or failing that of the one before it.
    pub fn ending_near(&self, at: usize) -> Option<&'static [u8]> {
        (0..self.len().min(at + 1)).rev().take(2).find_map(|at| text::ending(self.line(at)))
    }

    /// Locates one side of every hunk, or returns the index of the first that cannot be located.
    pub fn locate_all<'h>(&self, hunks: &[Hunk<'h>], side: Side) -> Result<Vec<Match>, (usize, Miss<'h>)> {
        let mut matches: Vec<Match> = Vec::with_capacity(hunks.len());
        for (index, hunk) in hunks.iter().enumerate() {
            let before = matches.last().filter(|_| hunk.ordered).map_or(0..0, |found| found.lines.clone());
            let same_anchors = index > 0 && hunks[index - 1].anchors == hunk.anchors;
            let found = self.locate(hunk, side, before, same_anchors);
            // A search that was cut short proves neither absence nor uniqueness.
            let found = if self.effort_left.get() == 0 { Err(Miss::Exhausted) } else { found };
            matches.push(found.map_err(|miss| (index, miss))?);
        }
        Ok(matches)
    }

    fn locate<'h>(
        &self,
        hunk: &Hunk<'h>,
        side: Side,
        before: Range<usize>,
        same_anchors: bool,
    ) -> Result<Match, Miss<'h>> {
        if let Some(found) = hunk.stated.and_then(|stated| self.fit(hunk, side, stated[side as usize])) {
            return Ok(found);
        }
        let length = hunk.side(side).count();
        if hunk.at_end {
            let start = self.len().checked_sub(length);
            return start.and_then(|at| self.fit(hunk, side, at)).ok_or(Miss::Nowhere);
        }
        let scopes = self.scopes(hunk, before.start)?;
        if length == 0 {
            return match scopes[..] {
                [anchor] => self.fit(hunk, side, anchor + 1).ok_or(Miss::Nowhere),
                [] if hunk.stated.is_some() && self.len() > 0 => Err(Miss::Nowhere),
                // An envelope's lines without context go at the end.
                [] if hunk.ordered || self.len() == 0 => {
                    self.fit(hunk, side, self.len()).ok_or(Miss::Nowhere)
                }
                _ => Err(Miss::Many(scopes)),
            };
        }
        let (offset, candidates) = self.rarest(hunk, side);
        let fits_from = |from: usize| {
            let first = candidates.partition_point(|&(_, at)| (at as usize) < from + offset);
            let starts = candidates[first..].iter().take_while(|_| self.effort_left.get() > 0);
            starts.filter_map(|&(_, at)| self.fit(hunk, side, at as usize - offset))
        };
        if scopes.is_empty() {
            // Hunks may share context, and models do not always keep them in order.
            return match only(fits_from(before.end)) {
                Err(Miss::Nowhere) => only(fits_from(0)),
                found => found,
            };
        }
        // An anchor selects the first match after it. If it names several lines, all must lead to the same match.
        let mut found: Vec<_> = scopes
            .iter()
            .map_while(|&anchor| {
                // A repeated anchor goes on from the hunk before. Different ones may come in any order.
                fits_from(anchor).find(|it| it.lines.end > before.end || !same_anchors && it.lines != before)
            })
            .collect();
        found.dedup_by_key(|found| found.lines.start);
        only(found.into_iter())
    }

    /// The lines that a hunk's innermost anchor may mean, in order. Empty if it has no anchor.
    fn scopes<'h>(&self, hunk: &Hunk<'h>, from: usize) -> Result<Vec<usize>, Miss<'h>> {
        let mut scopes: Vec<usize> = Vec::new();
        for anchor in hunk.anchors() {
            let named = self.named(anchor);
            let from = |line| &named[named.partition_point(|&at| at < line)..];
            scopes = match scopes[..] {
                [] => named.clone(),
                _ => scopes.iter().filter_map(|outer| from(outer + 1).first().copied()).collect(),
            };
            scopes.dedup();
            if scopes.is_empty() {
                return Err(Miss::Anchor(anchor));
            }
        }
        // An anchor may be repeated for a second hunk under it, so earlier lines count when no later one does.
        let later = scopes.partition_point(|&at| at < from);
        scopes.drain(..later.min(scopes.len().saturating_sub(1)));
        Ok(scopes)
    }

    /// The lines that are `anchor`, or failing that those that contain it.
    fn named(&self, anchor: &[u8]) -> Vec<usize> {
        let same = self.like(anchor).iter().map(|&(_, at)| at as usize);
        let same: Vec<_> = same
            .take_while(|&at| self.spend(self.line(at).len()))
            .filter(|&at| text::trimmed(self.line(at)) == anchor)
            .collect();
        // Scanning is many times cheaper than comparing line by line.
        if !same.is_empty() || !self.spend(self.text.len() / 16) {
            return same;
        }
        let found = memchr::memmem::find_iter(self.text, anchor).take_while(|_| self.spend(anchor.len()));
        let mut lines: Vec<_> =
            found.map(|byte| self.starts.partition_point(|&start| start as usize <= byte) - 1).collect();
        lines.dedup();
        lines
    }

    /// The line of a hunk that is rarest in the file: its offset in the hunk, and the lines that it may be.
    fn rarest(&self, hunk: &Hunk, side: Side) -> (usize, &[(u32, u32)]) {
        let alike = hunk.side(side).map(|line| self.like(line.text));
        alike.enumerate().min_by_key(|(_, like)| like.len()).unwrap_or_default()
    }

    fn like(&self, line: &[u8]) -> &[(u32, u32)] {
        let hash = |line| self.hasher.hash_one(text::trimmed(line)) as u32;
        let index = self.index.get_or_init(|| {
            let mut index: Vec<_> = (0..self.len()).map(|at| (hash(self.line(at)), at as u32)).collect();
            index.sort_unstable();
            index
        });
        let hash = hash(line);
        &index[index.partition_point(|it| it.0 < hash)..index.partition_point(|it| it.0 <= hash)]
    }

    fn spend(&self, effort: usize) -> bool {
        self.effort_left.set(self.effort_left.get().saturating_sub(effort + 1));
        self.effort_left.get() > 0
    }

    /// Matches one side of a hunk at line `start`.
    pub fn fit(&self, hunk: &Hunk, side: Side, start: usize) -> Option<Match> {
        let (mut at, mut exact, mut ends_file) = (start, true, hunk.at_end);
        for line in hunk.lines() {
            ends_file |= !line.newline;
            self.spend(line.text.len());
            if line.only.is_none_or(|only| only == side) {
                exact &= compare((at < self.len()).then(|| self.line(at))?, line, at == 0)?;
                at += 1;
            }
        }
        (at == self.len() || at < self.len() && !ends_file).then_some(Match { lines: start..at, exact })
    }
}

/// `Some(true)` if the lines are identical, `Some(false)` if they differ only in line ending or BOM, and else `None`.
fn compare(ours: &[u8], theirs: Line, first: bool) -> Option<bool> {
    let (bare, newline) = ours.strip_suffix(b"\n").map_or((ours, false), |bare| (bare, true));
    if bare == theirs.text && newline == theirs.newline {
        return Some(true);
    }
    let loose = |line| text::content(if first { text::without_bom(line) } else { line });
    (loose(bare) == loose(theirs.text) && (theirs.newline || !newline)).then_some(false)
}

/// The one exact fit, or else the one fit.
fn only<'h>(fits: impl Iterator<Item = Match>) -> Result<Match, Miss<'h>> {
    let (mut exact, mut loose) = (Vec::new(), Vec::new());
    for found in fits {
        let list = if found.exact { &mut exact } else { &mut loose };
        if list.len() < MATCHES_SHOWN {
            list.push(found);
        }
        if exact.len() == MATCHES_SHOWN {
            break;
        }
    }
    match &if exact.is_empty() { loose } else { exact }[..] {
        [] => Err(Miss::Nowhere),
        [found] => Ok(found.clone()),
        many => Err(Miss::Many(many.iter().map(|found| found.lines.start).collect())),
    }
}

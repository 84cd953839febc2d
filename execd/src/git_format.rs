//! The parts of git's patch format that are both read and written, or written in two places.

use std::ops::Range;
use std::time::Instant;

use similar::algorithms::{Capture, Replace, myers};

/// The lines around a change, here and by default in every program that writes diffs.
pub(crate) const CONTEXT: usize = 3;
pub(crate) const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// Follows a line that has no newline.
pub(crate) const NO_NEWLINE: &str = "\n\\ No newline at end of file\n";

/// What git calls a file with these bytes.
pub(crate) fn blob_id(bytes: &[u8]) -> String {
    let mut sha1 = sha1_smol::Sha1::from(format!("blob {}\0", bytes.len()));
    sha1.update(bytes);
    sha1.digest().to_string()
}

/// One line of a hunk.
pub(crate) enum Row<'a> {
    /// Its first line and its number of lines, on the old side and on the new.
    Header([(usize, usize); 2]),
    /// A sign, and a line of either side.
    Line(char, &'a [u8]),
}

/// Hands `write` the hunks that turn `old` into `new`. Past the deadline they are still right, but not the shortest.
pub(crate) fn hunks(old: &[u8], new: &[u8], deadline: Instant, mut write: impl FnMut(Row)) {
    let [old, new] = [old, new].map(|it| it.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let mut hook = Replace::new(Capture::new());
    let Ok(()) = myers::diff_deadline(&mut hook, &old, 0..old.len(), &new, 0..new.len(), Some(deadline));

    let (mut changes, mut at) = (Vec::new(), (0, 0));
    for op in hook.into_inner().into_ops() {
        let end = (at.0 + op.old_range().len(), at.1 + op.new_range().len());
        if op.tag() != similar::DiffTag::Equal {
            changes.push((at.0..end.0, at.1..end.1));
        }
        at = end;
    }
    for hunk in changes.chunk_by(|a, b| b.0.start - a.0.end <= 2 * CONTEXT) {
        let (first, last) = (&hunk[0], &hunk[hunk.len() - 1]);
        let (before, after) = (first.0.start.min(CONTEXT), (old.len() - last.0.end).min(CONTEXT));
        let sides = [first.0.start - before..last.0.end + after, first.1.start - before..last.1.end + after];
        write(Row::Header(sides.map(|it: Range<usize>| (it.start + usize::from(!it.is_empty()), it.len()))));
        let mut lines = |sign, lines: &[&[u8]]| lines.iter().for_each(|line| write(Row::Line(sign, line)));
        let mut kept = first.0.start - before;
        for (removed, added) in hunk {
            lines(' ', &old[kept..removed.start]);
            lines('-', &old[removed.clone()]);
            lines('+', &new[added.clone()]);
            kept = removed.end;
        }
        lines(' ', &old[kept..kept + after]);
    }
}

//! The parts of git's patch format that the patch engine and the committer share.

use std::time::Instant;

use sha1::{Digest, Sha1};
use similar::algorithms::{Capture, Replace, myers};

/// The lines around a change, here and by default in every program that writes diffs.
pub(crate) const CONTEXT: usize = 3;
pub(crate) const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// Follows a line that has no newline.
pub(crate) const NO_NEWLINE: &str = "\n\\ No newline at end of file\n";

/// The SHA-1 id that git gives a file with these bytes.
pub(crate) fn blob_id(bytes: &[u8]) -> String {
    format!("{:x}", Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

/// Whether the blob id of `bytes` starts with `hex`.
pub(crate) fn is_blob(bytes: &[u8], hex: &[u8]) -> bool {
    // Git prints at least 7 digits by default. Fewer would match by chance.
    hex.len() >= 7 && blob_id(bytes).as_bytes().starts_with(hex)
}

/// Passes `write` the sign and text of each line of the hunks that turn `old` into `new`. Past the deadline they are
/// correct, but may not be the shortest. With `short`, a header leaves out a count of 1, as git does.
pub(crate) fn hunks(
    old: &[u8],
    new: &[u8],
    deadline: Instant,
    short: bool,
    mut write: impl FnMut(&str, &[u8]),
) {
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
        let [from, to] = sides.map(|it| match it.len() {
            1 if short => it.end.to_string(),
            lines => format!("{},{lines}", it.start + usize::from(lines > 0)),
        });
        write("", format!("@@ -{from} +{to} @@\n").as_bytes());
        let mut lines = |sign: &str, lines: &[&[u8]]| lines.iter().for_each(|line| write(sign, line));
        let mut kept = first.0.start - before;
        for (removed, added) in hunk {
            lines(" ", &old[kept..removed.start]);
            lines("-", &old[removed.clone()]);
            lines("+", &new[added.clone()]);
            kept = removed.end;
        }
        lines(" ", &old[kept..kept + after]);
    }
}

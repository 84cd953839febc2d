//! The input as a file and two versions of it, with `|` between them.

use execd::fuzzing::{Lines, merge_file};

use crate::git::Git;
use crate::{cut, holds};

pub fn check(input: &[u8]) {
    let (base, rest) = cut(input, b"|");
    let (ours, theirs) = cut(rest, b"|");
    let Some(merged) = merge(base, [ours, theirs]) else { return assert!(input.contains(&0)) };
    for sides in [[base, ours], [ours, base], [ours, ours]] {
        assert_eq!(merge(base, sides), Some(Some(ours.into())));
    }
    if let Some(git) = Git::judging(input) {
        [("ours", ours), ("base", base), ("theirs", theirs)]
            .iter()
            .for_each(|(name, it)| git.write(name, it));
        assert_eq!(git.run(&["merge-file", "--stdout", "ours", "base", "theirs"], b""), merged);
    }
}

/// The inner `None` is a conflict.
fn merge(base: &[u8], sides: [&[u8]; 2]) -> Option<Option<Vec<u8>>> {
    merge_file(base, sides, ["ours", "theirs"]).map(|merged| match merged {
        Lines::Clean(text) => Some(text),
        Lines::Marked(text) => {
            // libgit2 gives an empty side's marker no label.
            for (side, marker) in sides.iter().zip(["<<<<<<< ours", ">>>>>>> theirs"]) {
                assert!(holds(&text, if side.is_empty() { &marker[..7] } else { marker }));
            }
            None
        }
    })
}

//! The input as an envelope and a file, and as two files to make an envelope of.

use crate::patch::{diff, lines, parts, run};

pub fn check(input: &[u8]) {
    match parts(input) {
        ([b'<', new @ ..], old) => check_round_trips(old, new),
        (whole @ [b'*', ..], old) => drop(run(whole, old)),
        (sections, old) => drop(run(&envelope(sections), old)),
    }
}

fn envelope(sections: &[u8]) -> Vec<u8> {
    [b"*** Begin Patch\n", sections, b"*** End Patch\n"].concat()
}

fn check_round_trips(old: &[u8], new: &[u8]) {
    let made = |sections: &[u8]| run(&envelope(sections), old).map(|(_, new)| new);
    let mut added = b"*** Add File: f\n".to_vec();
    lines(new).for_each(|line| added.extend([b"+", line].concat()));
    if !added.ends_with(b"\n") {
        added.extend(b"\n\\ No newline at end of file\n");
    }
    assert_eq!(made(&added).as_deref(), Some(new));

    let Some(diff) = diff(b"f", old, new) else { return };
    let update = |header: fn(&str) -> &str| {
        let hunks =
            diff.split_inclusive('\n').skip(2).map(|it| if it.starts_with("@@") { header(it) } else { it });
        made(["*** Update File: f\n"].into_iter().chain(hunks).collect::<String>().as_bytes())
    };
    assert!(update(|numbered| numbered).is_none_or(|made| made == new), "{diff:?}");
    // With no line numbers, one hunk's true place is among those that fit, so no other can be the only one.
    let bare = update(|_| "@@\n");
    assert!(diff.matches("\n@@").count() > 1 || bare.is_none_or(|made| made == new), "{diff:?}");
}

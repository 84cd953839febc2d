//! What holds of a patch in either dialect.

use std::collections::BTreeMap;

use execd::fuzzing::{
    BOM, Body, Diff, Encoding, Hunk, Notes, Section, Side, Tree, Verb, apply, parse, unwrap,
};
use execd_proto::Result;

use crate::{check_refusal, cut};

/// The paths that exist, for names that only the tree can settle.
const TREE: [&[u8]; 6] = [b"f", b"g", b"src", b"src/", b"src/f", b"old/"];

/// Takes an input apart: a patch, and after a line of `=====` the file that each of its sections meets.
pub fn parts(input: &[u8]) -> (&[u8], &[u8]) {
    cut(input, b"=====\n")
}

/// Reads and applies a patch. Gives the path and the new bytes of its first file.
pub fn run(patch: &[u8], old: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let notes = &mut Notes::default();
    let patch = unwrap(patch, notes).map_err(check_refusal).ok()?;
    let tree = Tree { root: b"/work", has: &|path| TREE.contains(&path) };
    let sections = parse(&patch, &tree, notes).map_err(check_refusal).ok()?;
    check_nothing_is_passed_over(&patch, &sections);
    let made = |section| make(section, old, notes).map_err(check_refusal).ok();
    let mut made: Vec<_> = sections.iter().map(made).collect();
    Some((sections[0].path.clone(), made.swap_remove(0)?))
}

fn make(Section { verb, from, blobs, body, .. }: &Section, old: &[u8], notes: &mut Notes) -> Result<Vec<u8>> {
    assert_eq!(from.is_some(), matches!(verb, Verb::Rename | Verb::Copy));
    let old = if *verb == Verb::Create { b"" } else { old };
    match body {
        Body::None | Body::Any => Ok(old.into()),
        Body::Binary(hunk) => hunk.apply(old),
        Body::Text(hunks) => apply(old, hunks, *blobs, Encoding::Unnamed, notes).inspect(|new| {
            // A file with a byte order mark may have been read either way.
            let explains = |encoding: Encoding| {
                let both = encoding.decode(old).ok().zip(encoding.decode(new).ok());
                both.is_some_and(|(old, new)| is_all_that_changed(hunks, &old, &new))
            };
            assert!(
                explains(Encoding::Utf8) || explains(Encoding::Utf8.or_marked(old)),
                "{}",
                new.escape_ascii()
            );
        }),
    }
}

/// Each line that adds something is in a hunk, unless it may be a commit's message or base 85.
fn check_nothing_is_passed_over(patch: &[u8], sections: &[Section]) {
    let hunks =
        sections.iter().flat_map(|it| if let Body::Text(hunks) = &it.body { &hunks[..] } else { &[] });
    let bodies: Vec<_> = hunks.map(|hunk| hunk.body.as_ptr_range()).collect();
    let excuses = ["From ", "Subject: ", "commit ", "GIT binary patch"];
    let is_excuse = |line: &[u8]| excuses.iter().any(|start| line.starts_with(start.as_bytes()));
    for line in lines(patch).take_while(|line| !is_excuse(line)) {
        let adds = line.starts_with(b"+") && !line.starts_with(b"+++ ");
        assert!(!adds || bodies.iter().any(|body| body.contains(&line.as_ptr())), "{}", line.escape_ascii());
    }
}

/// Whether the lines that went and came are those that the hunks name, endings and byte order marks aside.
fn is_all_that_changed(hunks: &[Hunk], old: &[u8], new: &[u8]) -> bool {
    let named = |side| hunks.iter().flat_map(Hunk::lines).filter(move |it| it.only == Some(side));
    let before = lines(old).chain(named(Side::New).map(|line| line.text));
    let after = lines(new).chain(named(Side::Old).map(|line| line.text));
    let mut balance = BTreeMap::new();
    for (mut line, weight) in before.map(|line| (line, 1)).chain(after.map(|line| (line, -1))) {
        while let Some(rest) = line.strip_prefix(BOM) {
            line = rest;
        }
        while let [rest @ .., b'\r' | b'\n'] = line {
            line = rest;
        }
        *balance.entry(line).or_insert(0) += weight;
    }
    // An empty last line is one only by its ending.
    balance.iter().all(|(line, count)| *count == 0 || line.is_empty())
}

pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

/// The diff that `edit` would reply with, if the texts differ and it can carry them.
pub fn diff(path: &[u8], old: &[u8], new: &[u8]) -> Option<String> {
    let mut diff = Diff::new(usize::MAX);
    (old != new && str::from_utf8(old).is_ok() && str::from_utf8(new).is_ok()).then(|| {
        diff.add(path, Some(old), new);
        diff.text
    })
}

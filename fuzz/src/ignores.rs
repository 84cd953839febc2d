//! The input as a `.gitignore`, a line `---`, and paths. Git must ignore the same ones.

use std::collections::BTreeSet;

use execd::fuzzing::Rules;

use crate::git::Git;
use crate::{cut, lines};

const PATHS: &str = "a b a.b .a A a/a a/b b/a a/b/a a/a.b ab/b/b";

pub fn check(input: &[u8]) {
    let (file, named) = cut(input, b"---\n");
    let rules = Rules::default().with(b"", file, |_| Some(())).unwrap();
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b".." | b".git" | b".gitignore" | b"stdin");
    let is_path =
        |it: &&[u8]| it.split(|byte| *byte == b'/').all(is_name) && it[0] != b':' && !it.contains(&0);
    let paths = BTreeSet::from_iter(PATHS.split(' ').map(str::as_bytes).chain(lines(named).filter(is_path)));
    let ignores = |path: &&[u8]| {
        memchr::memchr_iter(b'/', path).any(|end| rules.ignore(&path[..end], true))
            || rules.ignore(path, false)
    };
    let ours = Vec::from_iter(paths.iter().copied().filter(ignores).map(String::from_utf8_lossy));

    let Some(git) = Git::judging(input).filter(|_| is_plain(file)) else { return };
    git.write(".gitignore", file);
    let asked = Vec::from_iter(paths).join(&0);
    let said = git.run(&["check-ignore", "--no-index", "--stdin", "-z"], &asked).unwrap_or_default();
    assert_eq!(ours, Vec::from_iter(String::from_utf8_lossy(&said).split_terminator('\0')));
}

/// Whether it avoids the corners in which the library of globs is known to differ from git.
fn is_plain(file: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(file) else { return false };
    let is_class = |rest: &str| {
        let inside = rest.split_once(']').unwrap_or_default().0;
        inside.split('-').is_sorted()
            && inside.split('-').all(|it| !it.is_empty() && it.bytes().all(|it| it.is_ascii_lowercase()))
    };
    text.strip_prefix('\u{feff}').unwrap_or(text).lines().all(|line| {
        let glob = line.strip_prefix('!').unwrap_or(line).trim_end_matches(' ');
        !line.contains(['\0', '\r', '\u{feff}', '{', '}'])
            && !line.contains("//")
            && !line.contains("\\/")
            && line.split('[').skip(1).all(is_class)
            && glob.split('/').all(|it| it == "**" || !it.contains("**"))
    })
}

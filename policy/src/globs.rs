//! A list of globs as in `.gitignore`, matched in memory that is linear in their length.
//!
//! globset translates each glob, but its own sets cannot be used on a workspace's files. They take memory with the
//! square of their size, and each glob with an extension gets a cache of up to 10 MiB.

use std::collections::HashMap;

use globset::GlobBuilder;
use regex::bytes::{RegexSet, RegexSetBuilder};

/// The matcher's cache of states, for each byte of the globs that it is made from, and at most.
const CACHE_FACTOR: usize = 512;
const MAX_CACHE: usize = 2 << 20;
const MAX_COMPILED: usize = 10 << 20;

/// The last glob that matches decides.
#[derive(Default)]
pub struct Globs {
    // Most globs are one of these three, and need no compiling.
    names: Plain,
    extensions: Plain,
    paths: Plain,
    others: Option<(RegexSet, Vec<Rule>)>,
}

/// For each text, the last rule for a file and the last for a directory.
type Plain = HashMap<Box<[u8]>, [Option<Rule>; 2]>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    place: usize,
    negated: bool,
    only_directories: bool,
}

/// What becomes of a line that is no glob.
#[derive(Clone, Copy, PartialEq)]
pub enum Malformed {
    /// It matches nothing, as in git, and a `[` without its `]` is itself.
    Skipped,
    /// It is an error, and a `[` without its `]` is itself.
    Refused,
    /// It is an error, and so is that `[`.
    StrictlyRefused,
}

/// A line less its trailing spaces, unless it is blank or a comment.
fn content(line: &str) -> Option<&str> {
    let bare = line.trim_end_matches(' ');
    let escapes_space = (bare.len() - bare.trim_end_matches('\\').len()) % 2 == 1;
    let kept = &line[..line.len().min(bare.len() + usize::from(escapes_space))];
    (!kept.is_empty() && !kept.starts_with('#')).then_some(kept)
}

fn is_plain(glob: &str) -> bool {
    !glob.contains(['*', '?', '[', '{', '}', '\\'])
}

impl Globs {
    pub fn new<'a>(lines: impl Iterator<Item = &'a str>, malformed: Malformed) -> Result<Self, String> {
        let (mut globs, mut patterns, mut rules, mut bytes) = (Self::default(), Vec::new(), Vec::new(), 0);
        for (place, line) in lines.filter_map(content).enumerate() {
            let (negated, glob) = line.strip_prefix('!').map_or((false, line), |rest| (true, rest));
            let (rooted, glob) = glob.strip_prefix('/').map_or((false, glob), |rest| (true, rest));
            if glob.is_empty() {
                continue;
            }
            let directory = glob.strip_suffix('/').map(|rest| rest.strip_suffix('\\').unwrap_or(rest));
            let rule = Rule { place, negated, only_directories: directory.is_some() };
            let whole = match directory.unwrap_or(glob) {
                name if !rooted && !name.contains('/') && name != "**" => format!("**/{name}"),
                // What is in the directory, and not the directory itself.
                inside if inside.ends_with("/**") => format!("{inside}/*"),
                path => path.into(),
            };
            if globs.add_plain(&whole, rule) {
                continue;
            }
            let mut builder = GlobBuilder::new(&whole);
            builder.literal_separator(true).backslash_escape(true);
            match builder.allow_unclosed_class(malformed != Malformed::StrictlyRefused).build() {
                Ok(parsed) => patterns.push(parsed.regex().to_owned()),
                Err(_) if malformed == Malformed::Skipped => continue,
                Err(error) => return Err(format!("error parsing glob '{line}': {}", error.kind())),
            }
            rules.push(rule);
            bytes += line.len();
        }
        if !rules.is_empty() {
            let mut set = RegexSetBuilder::new(patterns);
            set.dot_matches_new_line(true).size_limit(MAX_COMPILED);
            set.dfa_size_limit(MAX_CACHE.min((bytes + 64) * CACHE_FACTOR));
            globs.others = Some((set.build().map_err(|error| format!("bad globs: {error}"))?, rules));
        }
        Ok(globs)
    }

    /// Keeps a rule if it needs no compiling.
    fn add_plain(&mut self, glob: &str, rule: Rule) -> bool {
        let name = glob.strip_prefix("**/").filter(|it| !it.is_empty() && !it.contains('/'));
        let extension = name.and_then(|it| it.strip_prefix("*.")).filter(|it| !it.contains('.'));
        let (table, text) = match (extension, name) {
            (Some(extension), _) => (&mut self.extensions, extension),
            (None, Some(name)) => (&mut self.names, name),
            (None, None) => (&mut self.paths, glob),
        };
        if is_plain(text) {
            table.entry(text.as_bytes().into()).or_default()[rule.only_directories.into()..].fill(Some(rule));
        }
        is_plain(text)
    }

    /// `Some(true)` if the deciding glob names the path, and `Some(false)` if it does so after a `!`.
    pub fn decide(&self, path: &[u8], is_dir: bool) -> Option<bool> {
        let name = memchr::memrchr(b'/', path).map_or(path, |slash| &path[slash + 1..]);
        let extension = memchr::memrchr(b'.', name).map(|dot| &name[dot + 1..]);
        let plain = [(&self.names, Some(name)), (&self.extensions, extension), (&self.paths, Some(path))];
        let plain = plain.into_iter().filter_map(|(table, text)| table.get(text?)?[usize::from(is_dir)]);
        // Few paths match, and asking whether one does is quicker than asking which.
        let other = self.others.as_ref().filter(|(set, _)| set.is_match(path)).and_then(|(set, rules)| {
            set.matches(path).into_iter().map(|at| rules[at]).rfind(|rule| is_dir || !rule.only_directories)
        });
        plain.chain(other).max().map(|rule| !rule.negated)
    }
}

#[cfg(test)]
mod tests {
    use ignore::gitignore::GitignoreBuilder;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(300))]

        #[test]
        fn ripgreps_library_decides_alike(
            lines in prop::collection::vec(r"!?(a|b|\.a|\*\.a|/|\*|\*\*/|/\*\*|\?|\[ab\]|\{a,b\}|[\\ #!\[{]){1,4}", 1..5),
            paths in prop::collection::vec(r"[ab! #\[]{1,2}(\.a){0,2}(/(a|b|\.a|b\.a|\n)){0,2}", 40),
        ) {
            let mut theirs = GitignoreBuilder::new(".");
            lines.iter().for_each(|line| drop(theirs.add_line(None, line)));
            let theirs = theirs.build().unwrap();
            let ours = Globs::new(lines.iter().map(String::as_str), Malformed::Skipped).unwrap();
            for (path, is_dir) in paths.iter().flat_map(|path| [(path, false), (path, true)]) {
                let found = theirs.matched(path, is_dir);
                let wanted = (!found.is_none()).then(|| found.is_ignore());
                prop_assert_eq!(ours.decide(path.as_bytes(), is_dir), wanted, "{:?} {}", path, is_dir);
            }
        }
    }
}

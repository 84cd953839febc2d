//! Separates a directory prefix from a file's path, with no `-p` option to give its length.
//!
//! Usually a file's path is the common suffix of its old and new names. But `diff -ru src.orig src` and `diff -u src/x
//! /tmp/x` both mean files in `src`. Which files exist decides such cases, once for all the files with the same
//! prefixes.

use std::collections::BTreeMap;

use execd_proto::text::{encode_path, show_path};
use execd_proto::tolerance::Kind;
use execd_proto::{Code, Error, Result};

use super::{Section, Tree, Verb};
use crate::edit::report::Notes;

/// How many directories that the two names share may still be prefix, as in `v1/project` and `v2/project`.
const MAX_SHARED: usize = 3;

type Two = [Vec<u8>; 2];

/// A file's old and new name, taken apart.
#[derive(Debug, PartialEq)]
pub(super) struct Pair {
    pub path: Vec<u8>,
    /// Git's `a/` and `b/`, or their like. Both are empty without them.
    marks: Two,
    /// The directories that were compared, if they differ.
    prefixes: Option<Two>,
    /// As in a [`Section`].
    lead: [usize; 2],
}

impl Pair {
    /// `None` if the names are of two different files. `compared` means that a diff program wrote them, so they do not
    /// ask for a rename.
    pub fn of(names: [&[u8]; 2], compared: bool, tree: &Tree) -> Option<Self> {
        let (marks, names) = unmarked(names);
        let [old, new] = names.map(|name| tree.relative(name));
        let lead = [names[0].len() - old.len(), names[1].len() - new.len()];
        let (path, prefixes) = match beside_copy(old, new) {
            Some(path) => (path, None),
            None if old == new => (new, None),
            None if !compared && !marks[0].is_empty() => return None,
            None => match (shared(old, new), is_foreign(old), is_foreign(new)) {
                (Some(path), ..) => (path, Some([old, new].map(|it| it[..it.len() - path.len()].into()))),
                (None, false, true) if compared => (old, None),
                (None, true, false) if compared => (new, None),
                _ => return None,
            },
        };
        Some(Self { path: path.into(), marks: marks.map(Vec::from), prefixes, lead })
    }
}

/// Splits off git's one-letter prefixes.
pub(super) fn unmarked(names: [&[u8]; 2]) -> ([&[u8]; 2], [&[u8]; 2]) {
    let is_marked = |name: &[u8]| matches!(name, [mark, b'/', ..] if b"abciow12".contains(mark));
    let length = if names.into_iter().all(is_marked) && names[0][0] != names[1][0] { 2 } else { 0 };
    (names.map(|name| &name[..length]), names.map(|name| &name[length..]))
}

/// The whole components that two names end in.
fn shared<'a>(old: &'a [u8], new: &'a [u8]) -> Option<&'a [u8]> {
    let parts = |name: &'a [u8]| name.rsplit(|&byte| byte == b'/');
    let same = parts(old).zip(parts(new)).take_while(|(old, new)| old == new);
    let length = same.map(|(part, _)| part.len() + 1).sum::<usize>().checked_sub(1)?;
    Some(&new[new.len() - length..]).filter(|path| !path.is_empty())
}

/// The original's name, if the other name is its backup or draft, as in `diff -u x.orig x`.
fn beside_copy<'a>(old: &'a [u8], new: &'a [u8]) -> Option<&'a [u8]> {
    let is_copy = |copy: &[u8], of: &[u8], endings: &[&str]| {
        let [copy, of] = [copy, of].map(|name| name.strip_suffix(b"/").unwrap_or(name));
        copy.strip_prefix(of).is_some_and(|ending| endings.iter().any(|it| it.as_bytes() == ending))
    };
    let backup = is_copy(old, new, &[".orig", ".bak", ".old", "~"]).then_some(new);
    backup.or(is_copy(new, old, &[".new"]).then_some(old))
}

/// Whether a name cannot be in the workspace.
fn is_foreign(name: &[u8]) -> bool {
    name == b"-" || name.starts_with(b"/") || name.starts_with(b"../")
}

/// The prefixes seen so far in a patch.
pub(super) struct Prefixes<'t> {
    pub tree: &'t Tree<'t>,
    /// The section that is being read.
    pub section: usize,
    marks: Option<Two>,
    /// The sections under each two directories that were compared.
    groups: BTreeMap<Two, Vec<usize>>,
    /// The latest two.
    latest: Option<Two>,
    /// The sections that name only one side, each with whether its name may still start with `a/` or `b/`.
    lone: Vec<(usize, bool)>,
    /// The sections that name both sides, each with its `lead`.
    paired: Vec<(usize, [usize; 2])>,
}

impl<'t> Prefixes<'t> {
    pub fn new(tree: &'t Tree) -> Self {
        let (groups, lone, paired) = Default::default();
        Self { tree, section: 0, marks: None, groups, latest: None, lone, paired }
    }

    /// Records a section's prefixes, and returns its provisional path.
    pub fn add(&mut self, Pair { path, marks, prefixes, lead }: Pair) -> Vec<u8> {
        self.paired.push((self.section, lead));
        self.marks = Some(marks);
        if let Some(prefixes) = prefixes {
            self.groups.entry(prefixes.clone()).or_default().push(self.section);
            self.latest = Some(prefixes);
        }
        path
    }

    /// Notes a file that is on one side only. It is taken to have the prefix that other files have there.
    pub fn add_lone(&mut self, marked: bool) {
        self.lone.push((self.section, marked));
    }

    /// Gives each section its path in the tree.
    pub fn resolve(mut self, sections: &mut [Section], notes: &mut Notes) -> Result<()> {
        let tree = self.tree;
        let marks = self.marks.unwrap_or([b"a/".into(), b"b/".into()]);
        self.paired.into_iter().for_each(|(index, lead)| sections[index].lead = lead);
        for (index, marked) in self.lone {
            let section = &mut sections[index];
            if marked {
                strip(section, &marks);
            }
            section.make_relative(tree);
            if let Some(latest) = self.latest.as_ref().filter(|latest| strip(section, latest)) {
                self.groups.entry(latest.clone()).or_default().push(index);
            }
        }
        for (prefixes, members) in &self.groups {
            let read = |&index: &usize| {
                let Section { verb, from, path, .. } = &sections[index];
                (*verb != Verb::Create).then_some(&from.as_ref().unwrap_or(path)[..])
            };
            let reading = choose(prefixes, &members.iter().filter_map(read).collect::<Vec<_>>(), tree)?;
            if reading == Reading::default() {
                continue;
            }
            for &index in members {
                for (_, path) in sections[index].paths() {
                    *path = reading.of(path).ok_or_else(|| unclear(prefixes))?;
                }
            }
            let [old, new] = prefixes.each_ref().map(|prefix| show(&[&prefix[..], &reading.drop].concat()));
            let here = show(&reading.add);
            notes.add(Kind::Names, format_args!("the directories {old} and {new} were taken to mean {here}"));
        }
        Ok(())
    }
}

/// Takes its side's prefix off each of a section's paths, if they all have it.
fn strip(section: &mut Section, prefixes: &Two) -> bool {
    let has = section.paths().all(|(side, path)| path.starts_with(&prefixes[side as usize]));
    for (side, path) in section.paths().filter(|_| has) {
        path.drain(..prefixes[side as usize].len());
    }
    has
}

/// Maps the common suffix of two names to a path, by removing one prefix and adding another. The default changes
/// nothing.
#[derive(Default, PartialEq)]
struct Reading {
    drop: Vec<u8>,
    add: Vec<u8>,
}

impl Reading {
    fn of(&self, path: &[u8]) -> Option<Vec<u8>> {
        Some([&self.add, path.strip_prefix(&self.drop[..])?].concat())
    }
}

/// The reading under which the most of `paths` exist. A tie is an error.
fn choose(prefixes: &Two, paths: &[&[u8]], tree: &Tree) -> Result<Reading> {
    let [old, new] = prefixes.each_ref().map(Vec::as_slice);
    if old.is_empty() || new.is_empty() {
        return Ok(Reading::default());
    }
    // Of two directories that may both be in the tree, neither is more likely to be meant.
    let meant = beside_copy(old, new).or(is_foreign(new).then_some(old)).or(is_foreign(old).then_some(new));
    let within = meant.map_or(vec![old, new], |meant| vec![meant]).into_iter().filter(|dir| (tree.has)(dir));
    let mut others: Vec<_> = within.map(|add| Reading { add: add.into(), drop: Vec::new() }).collect();
    let Some(first) = paths.first() else {
        let is_unclear = meant.is_some() && !others.is_empty();
        return if is_unclear { Err(unclear(prefixes)) } else { Ok(Reading::default()) };
    };
    let found = |reading: &Reading| {
        paths.iter().filter(|path| reading.of(path).is_some_and(|path| (tree.has)(&path))).count()
    };
    let parents = memchr::memchr_iter(b'/', first).take(MAX_SHARED).map(|at| &first[..=at]);
    if parents.clone().next().is_some_and(|top| !(tree.has)(top)) {
        let common = parents.filter(|parent| paths.iter().all(|path| path.starts_with(parent)));
        others.extend(common.map(|drop| Reading { drop: drop.into(), add: Vec::new() }));
    }
    if others.is_empty() {
        return Ok(Reading::default());
    }
    let mut scored: Vec<_> =
        others.into_iter().chain([Reading::default()]).map(|it| (found(&it), it)).collect();
    scored.sort_by_key(|(found, _)| *found);
    match (scored.pop(), scored.pop()) {
        (Some((0, _)), _) => Ok(Reading::default()),
        (Some((most, best)), Some((next, _))) if next < most && (best.add.is_empty() || meant.is_some()) => {
            Ok(best)
        }
        _ => Err(unclear(prefixes)),
    }
}

fn unclear([old, new]: &Two) -> Error {
    let message = format_args!(
        "the headers compare {} with {}, and it is not clear which files of the workspace they mean",
        show(old),
        show(new)
    );
    let next = "Give each file's path from the workspace's root in both its headers.";
    Error::new(Code::Ambiguous, message, next)
}

fn show(directory: &[u8]) -> String {
    if directory.is_empty() {
        "the workspace's root".into()
    } else {
        show_path(&encode_path(directory)).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_names_share_what_follows_their_prefixes() {
        let tree = Tree { root: b"/work", has: &|_| false };
        for (old, new, compared, path) in [
            ("a/x", "b/x", false, Some("x")),
            ("b/x", "a/x", false, Some("x")),
            ("a/x", "a/x", false, Some("a/x")),
            ("a/a/x", "b/a/x", false, Some("a/x")),
            ("v1/src/x", "v2/src/x", false, Some("src/x")),
            ("orig/src/x", "src/x", false, Some("src/x")),
            ("/tmp/one/x", "/tmp/two/x", false, Some("x")),
            ("/x", "/x", false, Some("/x")),
            ("/work/x", "./x", false, Some("x")),
            ("/workshop/x", "/workshop/x", false, Some("/workshop/x")),
            ("a/x.orig", "b/x", false, Some("x")),
            ("a/old/x", "b/new/x", false, None),
            ("a/old/x", "b/new/x", true, Some("x")),
            ("src/x", "-", true, Some("src/x")),
            ("x", "../y", false, None),
            ("x", "y", true, None),
            ("x/", "y/", true, None),
        ] {
            let pair = Pair::of([old, new].map(str::as_bytes), compared, &tree);
            assert_eq!(pair.map(|it| it.path), path.map(Vec::from), "{old} {new}");
        }
    }
}

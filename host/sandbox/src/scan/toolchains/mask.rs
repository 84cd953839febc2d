//! Sorting what a directory holds into shown and hidden.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirEntry};
use std::path::Path;

use execd_policy::toolchains::{PROGRAMS, Shows};

use super::search_path::program_head;
use crate::scan::file_tree::{Entries, Node};
use crate::scan::{Aspect, StatCache};

/// The rest of a pattern from [`Shows`], once its first names have led to some directory.
#[derive(Clone, Copy)]
struct Rule<'a> {
    hides: bool,
    names: &'a [&'a str],
}

/// What to lay over `real`. Empty if it is shown whole, and `None` if it cannot be listed.
pub fn of(stats: &mut StatCache, real: &Path, shows: Shows) -> Option<Entries> {
    let mut paths = Vec::new();
    for (dir, beneath) in shows {
        for path in beneath.split_whitespace() {
            let names = dir.split_terminator('/').chain(path.trim_start_matches('!').split('/'));
            paths.push((path.starts_with('!'), names.collect::<Vec<_>>()));
        }
    }
    let rules: Vec<_> = paths.iter().map(|(hides, names)| Rule { hides: *hides, names }).collect();
    let mask = if rules.is_empty() { Vec::new() } else { mask_of(stats, real, &rules)? };
    let is_whole = rules.iter().all(|it| it.hides) && mask.iter().all(|(_, node)| *node == Node::Real);
    Some(if is_whole { Vec::new() } else { mask })
}

/// Whether a path beneath a toolchain's top is in sight.
pub fn shows(mask: &Entries, inner: &Path) -> bool {
    let mut names = inner.iter();
    let Some(name) = names.next().filter(|_| !mask.is_empty()) else { return true };
    match mask.binary_search_by(|(other, _)| (**other).cmp(name)).map(|at| &mask[at].1) {
        Ok(Node::Dir(beneath)) => shows(beneath, names.as_path()),
        Ok(Node::Whiteout) | Err(_) => false,
        Ok(_) => true,
    }
}

/// Puts `node` at a path that is in sight beneath `dir`, whose mask this is.
pub fn put(mask: &mut Entries, dir: &Path, inner: &Path, node: Node) -> Option<()> {
    if mask.is_empty() {
        *mask = fs::read_dir(dir).ok()?.flatten().map(|it| (it.file_name(), Node::Real)).collect();
        mask.sort_by(|a, b| a.0.cmp(&b.0));
    }
    let mut names = inner.iter();
    let name = names.next()?;
    let (_, old) = mask.iter_mut().find(|(other, old)| other == name && *old != Node::Whiteout)?;
    if names.as_path().as_os_str().is_empty() {
        *old = node;
        return Some(());
    }
    if *old == Node::Real {
        *old = Node::Dir(Vec::new());
    }
    let Node::Dir(beneath) = old else { return None };
    put(beneath, &dir.join(name), names.as_path(), node)
}

/// With no rule that shows, all is shown but the hidden.
fn mask_of(stats: &mut StatCache, dir: &Path, rules: &[Rule]) -> Option<Entries> {
    let shows_all = rules.iter().all(|rule| rule.hides);
    let is_literal = |rule: &&Rule| rule.hides && rule.names.len() == 1 && !rule.names[0].contains('*');
    if !rules.iter().all(|rule| is_literal(&rule)) {
        stats.add(dir, Aspect::Content);
    }
    let mut mask: BTreeMap<OsString, _> =
        rules.iter().filter(is_literal).map(|rule| (rule.names[0].into(), Node::Whiteout)).collect();
    for entry in fs::read_dir(dir).ok()? {
        let entry = entry.ok()?;
        let matching = rules.iter().filter(|rule| matches(rule.names[0], &entry));
        let rests = matching.map(|rule| Rule { names: &rule.names[1..], ..*rule });
        let (here, mut beneath): (Vec<_>, Vec<_>) = rests.partition(|it| it.names.is_empty());
        let (kind, leads_on) = (entry.file_type().ok()?, beneath.iter().any(|rule| !rule.hides));
        // A symlink reaches only what the cell shows.
        let is_shown = shows_all || !here.is_empty() || (leads_on && (kind.is_dir() || kind.is_symlink()));
        beneath.retain(|_| kind.is_dir());
        let node = match () {
            _ if !is_shown || here.iter().any(|rule| rule.hides) => Node::Whiteout,
            _ if beneath.is_empty() => Node::Real,
            _ => mask_of(stats, &entry.path(), &beneath).map_or(Node::Whiteout, Node::Dir),
        };
        mask.insert(entry.file_name(), node);
    }
    Some(mask.into_iter().collect())
}

fn matches(pattern: &str, entry: &DirEntry) -> bool {
    if pattern != PROGRAMS {
        return execd_proto::env::matches(pattern, &entry.file_name().to_string_lossy());
    }
    let is_program = |kind: fs::FileType| kind.is_symlink() || program_head(&entry.path()).is_some();
    !entry.file_name().as_encoded_bytes().starts_with(b".") && entry.file_type().is_ok_and(is_program)
}

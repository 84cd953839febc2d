//! Finding the owner's toolchains, and sorting what each holds into shown and hidden.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirEntry};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use execd_policy::toolchains::{self, PROGRAMS, Toolchain};
use execd_policy::{CellPath, HostPath, ResolvedPolicy};
use serde::{Deserialize, Serialize};

use super::file_tree::{Entries, Node};
use super::{Aspect, Reader, StatCache, credentials};

const CARGO_CONFIGS: [&str; 2] = ["config.toml", "config"];

#[derive(Serialize, Deserialize)]
pub struct Installed {
    /// Where commands see it.
    pub path: CellPath,
    pub real: HostPath,
    /// What to lay over the real directory. Empty if that is shown whole.
    pub mask: Entries,
    /// A credential was taken out of a file in `mask`.
    pub redacted: bool,
}

/// The rest of a pattern from [`toolchains::Shows`], once its first names have led to some directory.
#[derive(Clone, Copy)]
struct Rule<'a> {
    hides: bool,
    names: &'a [&'a str],
}

/// Runs as the owner. `host_paths` are the host's own files.
pub fn scan(
    policy: &ResolvedPolicy,
    granted: &[HostPath],
    host_paths: &[HostPath],
) -> (Vec<Installed>, StatCache) {
    let mut reader = Reader::new(policy, granted.iter().cloned());
    let candidates = toolchains::candidates(policy).into_iter();
    (candidates.filter_map(|it| find(&mut reader, it, host_paths)).collect(), reader.stats)
}

/// The toolchain, if the owner has it. A usual one may be a symlink to another disk.
fn find(
    reader: &mut Reader,
    Toolchain { path, shows, moved }: Toolchain,
    host_paths: &[HostPath],
) -> Option<Installed> {
    // A variable may name a place, such as a project's `.venv`, that another workspace's commands can replace.
    if !path.is_dir() || (moved && path.is_symlink()) {
        return None;
    }
    let real = reader.resolve(&path)?;
    // The host's own files are masked by path, which would miss them under another name.
    let overlaps_host = host_paths.iter().any(|it| it.starts_with(&real) || real.starts_with(it));
    if overlaps_host || !toolchains::is_narrow(&real, reader.policy) {
        return None;
    }
    let mut paths = Vec::new();
    for (dir, beneath) in shows {
        for path in beneath.split_whitespace() {
            let names = dir.split_terminator('/').chain(path.trim_start_matches('!').split('/'));
            paths.push((path.starts_with('!'), names.collect::<Vec<_>>()));
        }
    }
    let rules: Vec<_> = paths.iter().map(|(hides, names)| Rule { hides: *hides, names }).collect();
    let mut mask = if rules.is_empty() { Vec::new() } else { mask_of(&mut reader.stats, &real, &rules)? };

    let mut redacted = false;
    if paths.iter().any(|(_, names)| names == &CARGO_CONFIGS[..1]) {
        for name in CARGO_CONFIGS {
            // Always a copy or a whiteout, as the owner may write a token there at any time.
            let node = reader.read(&real.join(name)).map_or(Node::Whiteout, |config| {
                let without = credentials::cargo_config(&config);
                redacted |= without.is_some();
                Node::File(without.unwrap_or(config))
            });
            mask.retain(|(other, _)| other != name);
            mask.push((name.into(), node));
        }
    }
    Some(Installed { path: path.into(), real: real.into(), mask, redacted })
}

/// The mask of a directory, or `None` if it cannot be listed. With no rule that shows, all is shown but the hidden.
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
    let name = entry.file_name();
    match pattern.split_once('*') {
        Some((start, end)) => {
            let rest = name.as_encoded_bytes().strip_prefix(start.as_bytes());
            rest.is_some_and(|rest| rest.ends_with(end.as_bytes()))
        }
        None if pattern == PROGRAMS => {
            entry.metadata().is_ok_and(|it| !it.is_dir() && it.mode() & 0o111 != 0)
        }
        None => name == OsStr::new(pattern),
    }
}

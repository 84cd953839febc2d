//! The input as a git config, a line `---`, and what a command has made of it.

use std::collections::BTreeMap;

use execd::git_config::{Change, Config};

use crate::cut;
use crate::git::Git;

/// The ends of the keys that docs/git.md lets a command set, but for those of a branch.
const HARMLESS: &str = "url fetch push tagopt gh-resolved pushdefault active update sparsecheckout sparsecheckoutcone \
    sparse worktreeconfig repositoryformatversion access locksverify";

type Listing = BTreeMap<String, Vec<String>>;

pub fn check(input: &[u8]) {
    let (old_text, new_text) = cut(input, b"---\n");
    let (Some(old), Some(new)) = (Config::parse(old_text), Config::parse(new_text)) else { return };
    assert_eq!(Change::default().show(&old).unwrap(), old_text);
    let change = Change::between(&old, &new);
    let Ok(text) = change.apply(&old, "config".as_ref()) else { return };
    // A branch keeps a change in a file, and makes it later.
    assert_eq!(Change::parse(&change.text()).unwrap().apply(&old, "config".as_ref()).as_ref(), Ok(&text));

    let (before, after) = (listing(&old), listing(&Config::parse(&text).unwrap()));
    for (key, values) in &after {
        let is_new = |value: &&String| before.get(key).is_none_or(|it| !it.contains(value));
        for value in values.iter().filter(is_new) {
            let name = key.rsplit('.').next().unwrap();
            let is_copy = || before.iter().any(|(key, it)| key.starts_with("branch.") && it.contains(value));
            let is_tracking = ["remote", "pushremote", "merge", "rebase"].contains(&name);
            match key.starts_with("branch.") {
                true => assert!(is_tracking || is_copy(), "{key}"),
                false => assert!(HARMLESS.split_whitespace().any(|it| it == name), "{key}"),
            }
            let is_local =
                value.starts_with(['-', '/', '.']) || value.starts_with("file:") || !value.contains(':');
            assert!(name != "url" || is_copy() || !is_local && !value.starts_with("ext::"), "{value}");
            assert!(name != "update" || is_copy() || !value.starts_with('!'), "{value}");
        }
    }
    if let Some(git) = Git::judging(input) {
        assert_eq!(gits_listing(&git, old_text), Some(before));
        assert_eq!(gits_listing(&git, &text), Some(after));
    }
}

fn listing(config: &Config) -> Listing {
    let named = config.settings().into_iter().map(|(key, values)| {
        let section = Some(key.section).filter(|it| !it.is_empty());
        (Vec::from_iter(section.into_iter().chain(key.subsection).chain([key.name])).join("."), values)
    });
    named.collect()
}

fn gits_listing(git: &Git, text: &[u8]) -> Option<Listing> {
    let (said, mut all) =
        (git.run(&["config", "--file", "-", "--no-includes", "--list", "-z"], text)?, Listing::new());
    for entry in String::from_utf8_lossy(&said).split_terminator('\0') {
        let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
        all.entry(key.into()).or_default().push(value.into());
    }
    Some(all)
}

//! The difference between two configs, key by key.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use super::harmless::{self, is_tracking, is_url};
use super::syntax::{Config, Key, Settings};

/// In a branch's file, this comes before the section of the values that were replaced.
const WAS: &str = "was-";

/// For each key that differs, its values before and after.
#[derive(Default)]
pub struct Change(BTreeMap<Key, [Vec<String>; 2]>);

impl Change {
    /// What turns `old` into `new`.
    pub fn between(old: &Config, new: &Config) -> Self {
        let (old, mut new) = (old.settings(), new.settings());
        // `git remote rename` moves the section in one write, and the tracking in later ones. In between, git would take
        // the old name for a path. So both move at once.
        let remotes = |of: &Settings, not_in: &Settings| {
            let urls = of.iter().filter(|(key, _)| key.section == "remote" && is_url(key));
            let only_here = urls.filter(|(key, _)| !not_in.contains_key(*key));
            Vec::from_iter(only_here.filter_map(|(key, url)| Some((key.subsection.clone()?, url.clone()))))
        };
        if let ([(from, url)], [(to, same)]) = (&remotes(&old, &new)[..], &remotes(&new, &old)[..])
            && url == same
        {
            let tracking = new.iter_mut().filter(|(key, _)| is_tracking(key)).flat_map(|(_, it)| it);
            tracking.filter(|it| *it == from).for_each(|it| it.clone_from(to));
        }
        let sides = |key: &Key| [&old, &new].map(|side| side.get(key).cloned().unwrap_or_default());
        let keys = BTreeSet::from_iter(old.keys().chain(new.keys()));
        Self(keys.into_iter().map(|key| (key.clone(), sides(key))).filter(|(_, [a, b])| a != b).collect())
    }

    /// Reads a branch's file.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut change = Self::default();
        for (key, values) in Config::parse(text)?.settings() {
            let (section, side) = key.section.strip_prefix(WAS).map_or((&*key.section, 1), |it| (it, 0));
            change.0.entry(Key { section: section.into(), ..key.clone() }).or_default()[side] = values;
        }
        Some(change)
    }

    /// The text of a branch's file.
    pub fn text(&self) -> Vec<u8> {
        let mut config = Config::default();
        for (key, [old, new]) in &self.0 {
            config.set(&Key { section: format!("{WAS}{}", key.section), ..key.clone() }, old);
            config.set(key, new);
        }
        config.text()
    }

    /// Whether no key differs.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// This change and a later one, as one.
    pub fn then(mut self, later: Self) -> Self {
        for (key, [old, new]) in later.0 {
            self.0.entry(key).or_insert([old, Vec::new()])[1] = new;
        }
        self.0.retain(|_, [old, new]| old != new);
        self
    }

    /// Leaves out a new `core.worktree`. Git sets one as it checks a submodule out again, and works without it.
    pub fn without_work_tree(mut self) -> Self {
        self.0.retain(|key, [old, _]| !old.is_empty() || key.to_string() != "core.worktree");
        self
    }

    /// A key that `config` has changed too, in another way.
    pub(crate) fn conflict(&self, config: &Config) -> Option<String> {
        let now = config.settings();
        let differs = |(key, sides): &(&Key, &[Vec<String>; 2])| {
            !sides.contains(&now.get(*key).cloned().unwrap_or_default())
        };
        self.0.iter().find(differs).map(|(key, _)| key.to_string())
    }

    /// The text of `config` with this change, if that is harmless in the file at `path`. The error says why not.
    pub fn apply(&self, config: &Config, path: &Path) -> Result<Vec<u8>, String> {
        let (text, after) = self.edit(config).ok_or("the config would be too large, or cannot be edited")?;
        match harmless::first_refused(config, &after, path) {
            Some(key) => Err(format!("changing {key} needs --allow-git-config")),
            None => Ok(text),
        }
    }

    /// The same without that check, for a copy that only the cell reads.
    pub fn show(&self, config: &Config) -> Option<Vec<u8>> {
        self.edit(config).map(|(text, _)| text)
    }

    fn edit(&self, config: &Config) -> Option<(Vec<u8>, Config)> {
        let (mut edited, mut wanted) = (config.clone(), config.settings());
        for (key, [_, new]) in &self.0 {
            let old =
                if new.is_empty() { wanted.remove(key) } else { wanted.insert(key.clone(), new.clone()) };
            let old = old.unwrap_or_default();
            if old == *new {
                continue;
            }
            if is_url(key) {
                old.iter().for_each(|url| edited.remove_comment(key, &harmless::mark(url)));
                new.iter().for_each(|url| edited.add_comment(key, &harmless::mark(url)));
            }
            edited.set(key, new);
        }
        // What is checked is the text as it reads, not as it was meant.
        let text = edited.text();
        Config::parse(&text).filter(|it| it.settings() == wanted).map(|read| (text, read))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let subsection = self.subsection.as_ref().map(|it| format!("{}.", it.escape_debug()));
        write!(out, "{}.{}{}", self.section, subsection.unwrap_or_default(), self.name)
    }
}

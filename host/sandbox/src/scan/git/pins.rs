//! The paths of a repository that commands must not replace, and their placeholders.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use execd_policy::{HostPath, PathRules, ResolvedPolicy, trace};
use serde::{Deserialize, Serialize};

use super::Layout;
use crate::placeholders::{Exclusion, Placeholder};
use crate::scan::stat_cache::{Aspect, StatCache, packed_size};

/// Each takes a mount.
const MAX_PINS: usize = 8192;
/// The names of the placeholders must fit a packet. Any more are made, but never removed.
const MAX_PLACEHOLDER_BYTES: usize = 44 << 10;

/// A path that is bind-mounted on itself in the cell, so that no command can move or replace it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    /// Where it is on the machine.
    pub path: HostPath,
    pub(crate) kind: PinKind,
    /// What to make if it is missing, so that no command can make it.
    pub placeholder: Option<Placeholder>,
}

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PinKind {
    /// Mounted only in the attic's view of the workspace, so that files can be renamed into it and out of it.
    Parent,
    Writable,
    ReadOnly,
}

/// The pins that a scan has found so far.
pub struct PinSet<'a> {
    policy: &'a ResolvedPolicy,
    layout: &'a Layout,
    pins: BTreeMap<PathBuf, (PinKind, Option<Placeholder>)>,
    placeholder_bytes: usize,
    /// Each with its repository.
    pub work_trees: BTreeMap<PathBuf, PathBuf>,
    /// The files that decide what is pinned.
    pub stats: StatCache,
    pub overflowed: bool,
}

impl<'a> PinSet<'a> {
    pub fn new(policy: &'a ResolvedPolicy, layout: &'a Layout, stats: StatCache) -> Self {
        let (pins, placeholder_bytes, work_trees, overflowed) = Default::default();
        Self { policy, layout, pins, placeholder_bytes, work_trees, stats, overflowed }
    }

    /// Pins what a path leads to, and each directory and symlink on the way there.
    pub fn follow(&mut self, path: &Path, kind: PinKind, placeholder: Option<Placeholder>) {
        for step in trace(path) {
            if matches!(step.is_link, Ok(true)) {
                self.add(&step.path, PinKind::ReadOnly, None);
            } else if !step.is_last {
                self.add(&step.path, PinKind::Parent, placeholder.map(|_| Placeholder::Directory));
            } else {
                if placeholder.is_none() && self.is_writable(&step.path) && !step.path.exists() {
                    self.stats.add(&step.path, Aspect::Identity);
                }
                self.add(&step.path, kind, placeholder);
            }
        }
    }

    pub fn add(&mut self, path: &Path, kind: PinKind, placeholder: Option<Placeholder>) {
        let is_top = path == &*self.policy.root || self.layout.shared.as_deref() == Some(path);
        self.overflowed |= self.pins.len() >= MAX_PINS;
        if self.is_writable(path) && !is_top && self.pins.len() < MAX_PINS {
            let pin = self.pins.entry(path.into()).or_insert((kind, placeholder));
            *pin = (kind.max(pin.0), placeholder.or(pin.1));
        }
    }

    pub fn clear(&mut self) {
        self.pins.clear();
    }

    /// Only the workspace and its git directory count. The owner has agreed to the policy's other writable paths.
    pub fn is_writable(&self, path: &Path) -> bool {
        [&self.policy.root].into_iter().chain(&self.layout.shared).any(|tree| path.starts_with(tree))
    }

    /// Takes the pins, parents first, without those that are hidden or beneath a read-only one. Each comes with
    /// whether the policy makes it read-only anyway.
    pub fn needed(&mut self, path_rules: &PathRules) -> Vec<(Pin, bool)> {
        let (mut needed, mut read_only) = (Vec::new(), None);
        for (path, (kind, placeholder)) in std::mem::take(&mut self.pins) {
            // What the policy says of `.git` holds for the directory that it stands for.
            let inner = path.strip_prefix(&self.policy.root).unwrap_or(".git".as_ref());
            if !path_rules.hides(inner) && !read_only.as_ref().is_some_and(|top| path.starts_with(top)) {
                read_only = (kind == PinKind::ReadOnly).then(|| path.clone());
                let by_policy = path_rules.seals(inner);
                let placeholder = placeholder.filter(|_| !by_policy);
                needed.push((Pin { path: path.into(), kind, placeholder }, by_policy));
            }
        }
        needed
    }

    /// `Some` if the host is to remove this pin's placeholder in the end, with the rule that hides it from git.
    pub fn track_placeholder(&mut self, Pin { path, placeholder, .. }: &Pin) -> Option<Option<Exclusion>> {
        let exclusion = ((*placeholder)? != Placeholder::Directory).then(|| self.exclusion(path)).flatten();
        // These may be left from a cell that was killed. An empty one means nothing to git.
        let is_leftover = ["commondir", "config.worktree"].iter().any(|name| path.ends_with(name))
            || exclusion.as_ref().is_some_and(Exclusion::exists);
        // What `git init` would have made can stay.
        let is_new = self.layout.pins.iter().all(|pin| pin.path != *path) && path.symlink_metadata().is_err();
        // A pin's keys take room too, and an exclusion has three paths.
        let bytes =
            self.placeholder_bytes + (packed_size(path) + 24) * if exclusion.is_some() { 4 } else { 1 };
        ((is_leftover || is_new) && bytes <= MAX_PLACEHOLDER_BYTES).then_some(())?;
        self.placeholder_bytes = bytes;
        if exclusion.is_some() {
            // The rule must go once the owner writes a real file there.
            self.stats.add(path, Aspect::Content);
        }
        Some(exclusion)
    }

    /// What would hide a file from git, if that is in a work tree.
    fn exclusion(&self, path: &HostPath) -> Option<Exclusion> {
        let (top, repository) = self.work_trees.iter().rfind(|(top, _)| path.starts_with(top))?;
        let is_gits =
            path.starts_with(repository) || path.strip_prefix(top).ok()?.iter().any(|it| it == ".git");
        let (work_tree, repository) = (top.clone().into(), repository.clone().into());
        (!is_gits).then(|| Exclusion { placeholder: path.clone(), work_tree, repository })
    }
}

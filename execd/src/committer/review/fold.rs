//! Folds a tree of changes that nobody reads one by one, such as `target/` or `.git`, into one entry.

use std::collections::BTreeMap;
use std::path::Path;

use execd_proto::PathChange;
use execd_proto::path_change::Kind;
use execd_tree::path::encode;

use super::Files;
use crate::committer::changes::{Change, first_conflict};
use crate::committer::merge::caches::is_cache;
use crate::git::outermost_git;
use crate::git_config::is_branch_file;

/// Up to this many changed or deleted files in an ignored tree keep their own entries.
pub const MAX_NAMED: usize = 10;
/// A larger file does not mark a cache.
const MAX_TAG: u64 = 4096;

/// A tree whose changes are folded, by its top.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tree<'a> {
    Ignored(&'a Path),
    Git(&'a Path),
    /// The branch added it under a name that the policy hides.
    Hidden(&'a Path),
}

impl<'a> Tree<'a> {
    /// The tree of a path, given the outermost ignored path that it is in.
    pub fn of(path: &'a Path, ignored: Option<&'a Path>) -> Option<Self> {
        ignored.map(Self::Ignored).or_else(|| outermost_git(path).map(Self::Git))
    }

    pub fn top(self) -> &'a Path {
        let (Self::Ignored(top) | Self::Git(top) | Self::Hidden(top)) = self;
        top
    }
}

/// The entries for these changes, each with its path and its tree. Each change is counted in exactly one. A sensitive
/// change keeps its own, as do a few changed or deleted files in an ignored tree that is not a cache.
pub(super) fn fold<'a>(
    base: &dyn Files,
    changes: impl IntoIterator<Item = (Tree<'a>, &'a Change)>,
) -> Vec<(&'a Path, Tree<'a>, PathChange)> {
    let mut trees = BTreeMap::<_, Vec<_>>::new();
    changes.into_iter().for_each(|(tree, change)| trees.entry(tree).or_default().push(change));
    let mut entries = Vec::new();
    for (tree, changes) in trees {
        let top = tree.top();
        let loses_content = |it: &Change| it.old.is_some() && !it.was_dir();
        let names_losses = matches!(tree, Tree::Ignored(_))
            && (1..=MAX_NAMED).contains(&changes.iter().filter(|it| loses_content(it)).count())
            && !is_cache(top, |file| base.read(file, MAX_TAG).is_some());
        let (named, folded): (Vec<_>, Vec<_>) = changes.into_iter().partition(|it| match it.path == top {
            true => !it.is_dir(),
            false => {
                it.sensitive.is_some() || is_branch_file(&it.path) || (names_losses && loses_content(it))
            }
        });
        entries.extend((!folded.is_empty()).then(|| (top, tree, tree_entry(top, &folded))));
        entries.extend(named.into_iter().map(|it| (&*it.path, tree, entry(it))));
    }
    entries
}

/// The entries for ignored changes, each of which comes with its top.
pub(in crate::committer) fn fold_ignored<'a>(
    base: &dyn Files,
    changes: impl Iterator<Item = (&'a Path, &'a Change)>,
) -> Vec<PathChange> {
    fold(base, changes.map(|(top, it)| (Tree::Ignored(top), it))).into_iter().map(|it| it.2).collect()
}

/// One entry for the sorted changes at and beneath `top`.
pub(super) fn tree_entry(top: &Path, changes: &[&Change]) -> PathChange {
    let own = changes.first().filter(|it| it.path == top).map(|it| entry(it));
    if let (Some(own), [_]) = (&own, changes) {
        return own.clone();
    }
    let count = |kind| changes.iter().filter(|it| it.kind() == kind).count() as u64;
    PathChange {
        path: encode(top),
        directory: true,
        folded: changes.len() as u64,
        folded_added: count(Kind::Added),
        folded_modified: count(Kind::Modified),
        folded_deleted: count(Kind::Deleted),
        conflict: first_conflict(changes).unwrap_or_default(),
        merged: changes.iter().any(|it| it.merged),
        ..own.unwrap_or(PathChange { kind: Kind::Modified.into(), ..PathChange::default() })
    }
}

pub(super) fn entry(change: &Change) -> PathChange {
    PathChange {
        path: encode(&change.path),
        kind: change.kind().into(),
        directory: change.is_dir(),
        sensitive: change.sensitive.unwrap_or_default().into(),
        conflict: change.conflict.clone().unwrap_or_default(),
        merged: change.merged,
        ..PathChange::default()
    }
}

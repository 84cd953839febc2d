//! What a history covers, and how it remembers an entry that it does not.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use execd_proto::FileKind;
use execd_tree::Meta;
use execd_tree::snapshot::FileState;

use super::Site;
use crate::committer::capture::workspace::{Size, ignored_in, tracked};
use crate::committer::ignore::Ignore;

/// A larger file is not covered, unless it is one of git's objects.
pub(in crate::committer) const MAX_FILE: u64 = 256 << 20;
/// In place, what is new in a larger ignored tree is not covered.
pub(in crate::committer) const MAX_IGNORED: Size = Size { paths: 2000, bytes: 64 << 20 };
/// The most that is covered of the present state. It is half the budget, so that any one step fits.
pub(in crate::committer) const MAX_COVERED: Size = Size { paths: 500_000, bytes: 4 << 30 };
/// A quarter of that is kept for files up to this size, so that data never crowds out what people edit.
pub(super) const SMALL_FILE: u64 = 1 << 20;
/// What a capture leaves free on the disk.
pub(super) const SPARE_BYTES: u64 = 64 << 20;

/// It has no kind. A file keeps its version, so that a change to it is noticed.
pub(super) fn uncovered(meta: Meta) -> FileState {
    let (inode, size, modified_ns) = if meta.is_dir() { Default::default() } else { meta.version() };
    FileState { inode, size, modified_ns, mode: meta.is_dir().into(), ..FileState::default() }
}

pub(super) fn is_uncovered(state: &FileState) -> bool {
    state.kind() == FileKind::Unspecified
}

/// An entry that is not covered, as a review shows it.
pub(super) fn for_review(state: &FileState) -> FileState {
    match (is_uncovered(state), state.mode) {
        (false, _) => state.clone(),
        (true, 0) => FileState { kind: FileKind::File.into(), size: u64::MAX, ..FileState::default() },
        (true, _) => FileState { kind: FileKind::Directory.into(), ..FileState::default() },
    }
}

/// Whether the two differ in no more than their times.
pub(super) fn is_same(one: Option<&FileState>, other: Option<&FileState>) -> bool {
    match one.zip(other) {
        Some((one, other)) if !is_uncovered(one) => one.is_like(other),
        _ => one == other,
    }
}

/// Finds the ignored trees that are too large to cover in place.
pub(super) struct LargeTrees<'a> {
    site: &'a Site,
    ignore: Option<Ignore<'a>>,
    tracked: Option<HashSet<PathBuf>>,
    verdicts: HashMap<PathBuf, bool>,
}

impl<'a> LargeTrees<'a> {
    pub fn new(site: &'a Site) -> Self {
        Self { site, ignore: None, tracked: None, verdicts: HashMap::new() }
    }

    pub fn hold(&mut self, path: &Path, meta: Meta) -> bool {
        let Site { root, own_git, .. } = self.site;
        let top = self.ignore.get_or_insert_with(|| ignored_in(root)).top(path, meta.is_dir());
        let Some(top) = top.filter(|top| meta.is_dir() || *top != path) else { return false };
        let is_large = || root.stat(top).is_ok_and(|meta| !MAX_IGNORED.holds(root, top, meta));
        *self.verdicts.entry(top.into()).or_insert_with(is_large)
            && !self.tracked.get_or_insert_with(|| tracked(root, own_git)).contains(path)
    }
}

//! The state of the tree as the last capture found it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use execd_tree::path::{is_in_image, split};
use execd_tree::snapshot::{FileState, on_disk};

use super::coverage::is_uncovered;

/// A path counts once more for each time that it is this long.
const PATH_UNIT: usize = 256;

/// How many paths this one counts for in the budget.
pub(super) fn weight(path: &Path) -> u64 {
    1 + (path.as_os_str().len() / PATH_UNIT) as u64
}

pub(super) fn stored_size(state: Option<&FileState>) -> u64 {
    state.filter(|it| it.is_file()).map_or(0, |it| on_disk(it.size))
}

/// What was at each path at the last capture. In place that is the whole workspace. On a branch it is what may differ
/// from the lower layers, with `None` for a deletion.
#[derive(Default)]
pub(super) struct Head {
    dirs: HashMap<OsString, BTreeMap<OsString, Option<FileState>>>,
    keeps_deletions: bool,
    /// What exists and is not covered.
    pub uncovered: BTreeSet<PathBuf>,
    pub paths: u64,
    pub bytes: u64,
}

impl Head {
    pub fn new(keeps_deletions: bool) -> Self {
        Self { keeps_deletions, ..Self::default() }
    }

    pub fn states(&self) -> impl Iterator<Item = &FileState> {
        self.dirs.values().flat_map(BTreeMap::values).flatten()
    }

    pub fn get(&self, path: &Path) -> Option<&Option<FileState>> {
        self.dirs.get(path.parent()?.as_os_str())?.get(path.file_name()?)
    }

    pub fn children(&self, dir: &Path) -> impl Iterator<Item = (&OsString, &Option<FileState>)> {
        self.dirs.get(dir.as_os_str()).into_iter().flatten()
    }

    /// Those that hold a path of its.
    pub fn directories(&self) -> impl Iterator<Item = &Path> {
        self.dirs.keys().map(Path::new)
    }

    pub fn all(&self) -> impl Iterator<Item = (PathBuf, &Option<FileState>)> {
        let dirs = self.dirs.iter();
        dirs.flat_map(|(dir, names)| names.iter().map(move |(name, it)| (Path::new(dir).join(name), it)))
    }

    pub fn set(&mut self, path: &Path, state: Option<FileState>) {
        self.forget(path);
        self.uncovered.extend(state.as_ref().filter(|it| is_uncovered(it)).map(|_| path.into()));
        if state.is_some() || self.keeps_deletions || is_in_image(path) {
            (self.paths, self.bytes) = (self.paths + weight(path), self.bytes + stored_size(state.as_ref()));
            self.dirs.entry(split(path).0.into()).or_default().insert(split(path).1.into(), state);
        }
    }

    pub fn forget(&mut self, path: &Path) {
        let (dir, name) = split(path);
        let Some(names) = self.dirs.get_mut(dir.as_os_str()) else { return };
        if let Some(old) = names.remove(name) {
            self.uncovered.remove(path);
            (self.paths, self.bytes) = (self.paths - weight(path), self.bytes - stored_size(old.as_ref()));
        }
        if names.is_empty() {
            self.dirs.remove(dir.as_os_str());
        }
    }
}

//! What a branch's lower layers hold. That is not its base, which moves as the branch follows, and which a fork inherits.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use execd_proto::{FileKind, Result};
use execd_tree::parallel::lock;
use execd_tree::path::split;
use execd_tree::snapshot::{FileState, Origin, Snapshot};

use super::{Base, cannot_use};
use crate::committer::content::Location;

/// How many of a snapshot's directories stay decoded.
const CACHED_DIRS: usize = 256;

/// A layer's snapshot, with the directories that were last asked for.
pub(super) struct Described {
    pub snapshot: Snapshot,
    cached: Mutex<HashMap<OsString, Arc<BTreeMap<OsString, FileState>>>>,
}

impl From<Snapshot> for Described {
    fn from(snapshot: Snapshot) -> Self {
        Self { snapshot, cached: Mutex::default() }
    }
}

impl Described {
    pub fn children(&self, dir: &Path) -> Result<BTreeMap<OsString, FileState>> {
        self.snapshot.children(dir).map_err(cannot_use("read the branch's snapshot"))
    }

    pub fn get(&self, path: &Path) -> Result<Option<FileState>> {
        let (dir, name) = split(path);
        if let Some(children) = lock(&self.cached).get(dir.as_os_str()) {
            return Ok(children.get(name).cloned());
        }
        let (children, mut cached) = (Arc::new(self.children(dir)?), lock(&self.cached));
        if cached.len() == CACHED_DIRS {
            cached.clear();
        }
        Ok(cached.entry(dir.into()).or_insert(children).get(name).cloned())
    }
}

fn is_whiteout(state: &FileState) -> bool {
    state.kind() == FileKind::Device
}

impl Base {
    pub(super) fn frozen(&self, path: &Path) -> Result<Option<FileState>> {
        self.snapshot.as_ref().map_or(Ok(None), |it| it.get(path))
    }

    pub(super) fn frozen_children(&self, dir: &Path) -> Result<BTreeMap<OsString, FileState>> {
        self.snapshot.as_ref().map_or(Ok(BTreeMap::new()), |it| it.children(dir))
    }

    fn inherited(&self, path: &Path) -> Result<Option<FileState>> {
        self.view.inherited.as_ref().map_or(Ok(None), |it| it.snapshot.get(path))
    }

    /// Whether a fork's layer has a path, or hides it.
    pub fn is_inherited(&self, path: &Path) -> bool {
        self.inherited(path).is_ok_and(|it| it.is_some())
    }

    /// What the lower layers have at a path. A live one has what was noted, or `None`.
    pub fn lower(&self, path: &Path) -> Result<Option<Origin>> {
        match self.inherited(path)? {
            Some(state) => Ok(Some(Some(state).filter(|it| !is_whiteout(it)).into())),
            None if self.is_live(path) => self.get(path),
            None => Ok(Some(self.frozen(path)?.into())),
        }
    }

    /// The entries that they have in a directory. Of the live ones, only those that are noted.
    pub fn lower_children(&self, dir: &Path) -> Result<BTreeMap<OsString, FileState>> {
        let mut children = if self.is_live(dir) { self.children(dir)? } else { self.frozen_children(dir)? };
        for top in self.live_beneath(dir).into_iter().filter(|it| it.parent() == Some(dir)) {
            let noted = self.get(&top)?.filter(|it| *it != Origin::Absent);
            children.extend(noted.map(|it| (split(&top).1.into(), it.state().cloned().unwrap_or_default())));
        }
        if let Some(inherited) = &self.view.inherited {
            children.extend(inherited.snapshot.children(dir)?);
        }
        children.retain(|_, it| !is_whiteout(it));
        Ok(children)
    }

    /// The directories in which the base or a fork's layer may differ from the frozen layer.
    pub fn own_directories(&self) -> Vec<PathBuf> {
        let inherited = self.view.inherited.iter().flat_map(|it| it.snapshot.snapshot.directories());
        let noted = Vec::from_iter(self.noted().origins.keys().map(PathBuf::from));
        inherited.map(PathBuf::from).chain(noted).collect()
    }

    /// Where the content is kept of a file that was once at `path`, unless it is only in a tree that can change.
    pub fn locate(&self, path: &Path, file: &FileState) -> Option<Location> {
        let (view, key) = (&self.view, &file.content);
        let has = |state: Result<Option<FileState>>| {
            !key.is_empty() && state.is_ok_and(|it| it.is_some_and(|it| it.content == *key))
        };
        let mut stores = [&self.store].into_iter().chain(view.inherited.as_ref().map(|it| &it.store));
        let copy = view.inherited.as_ref().filter(|_| has(self.inherited(path))).map(|it| &it.root);
        let copy = copy.or(view.frozen.as_ref().filter(|_| has(self.frozen(path))));
        copy.map(|it| (it.clone(), path.into()))
            .or_else(|| stores.find(|it| it.has(key)).map(|it| it.locate(key)))
    }
}

//! Reading a tree as it was at an earlier step.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Code, Result};
use execd_tree::errors::path_error;
use execd_tree::path::{show, split};
use execd_tree::snapshot::FileState;

use super::Site;
use super::log::Step;
use crate::committer::content::Location;
use crate::committer::repository::Side;
use crate::committer::review::Files;
use crate::git::index::MAX_INDEX;

/// Where it has no state of its own, it is the tree as it is now.
pub(super) struct Past {
    site: Arc<Site>,
    pub states: BTreeMap<PathBuf, Option<FileState>>,
}

impl Site {
    /// Where the content is of a file that was once at `path`.
    pub(super) fn locate(&self, path: &Path, file: &FileState) -> Option<Location> {
        match self.store.has(&file.content) {
            true => Some(self.store.locate(&file.content)),
            false => self.base.as_ref()?.locate(path, file),
        }
    }

    pub(super) fn content(&self, path: &Path, file: &FileState, limit: u64) -> Option<Vec<u8>> {
        let (root, at) = self.locate(path, file).filter(|_| file.is_file())?;
        root.read(&at, limit)
    }
}

impl Past {
    /// The `wanted` paths as they were before `later`, which are all the steps since.
    pub fn before(site: &Arc<Site>, later: &[Step], wanted: impl Fn(&Path) -> bool) -> Self {
        let mut states = BTreeMap::new();
        for change in later.iter().flat_map(|it| &it.changes).filter(|it| wanted(it.path())) {
            states.entry(change.path().into()).or_insert_with(|| change.before.clone());
        }
        Self { site: site.clone(), states }
    }
}

impl Files for Past {
    fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        match self.states.get(path) {
            Some(state) => self.site.content(path, state.as_ref()?, limit),
            None => self.site.root.read(path, limit),
        }
    }
}

impl Side for Past {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let lost = || {
            let message = format_args!("what {} held is not in the history", show(path));
            path_error(Code::Conflict, path, message, "Take the change back with git.")
        };
        match self.states.get(path) {
            Some(Some(state)) if !state.is_dir() => {
                self.site.content(path, state, MAX_INDEX).map(Some).ok_or_else(lost)
            }
            Some(_) => Ok(None),
            None => Side::read(&*self.site.root, path),
        }
    }

    fn list(&self, dir: &Path) -> Result<Vec<(OsString, bool)>> {
        let mut entries = BTreeMap::from_iter(self.site.root.list(dir)?);
        let beneath = self.states.range(dir.to_owned()..).take_while(|(path, _)| path.starts_with(dir));
        for (path, state) in beneath.filter(|(path, _)| path.parent() == Some(dir)) {
            match state {
                Some(state) => entries.insert(split(path).1.into(), state.is_dir()),
                None => entries.remove(split(path).1),
            };
        }
        Ok(entries.into_iter().collect())
    }
}

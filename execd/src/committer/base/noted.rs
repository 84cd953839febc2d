//! What the records in `notes` come to, in memory.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use execd_tree::path::{as_path, split};
use execd_tree::snapshot::Origin;

use super::may_hold_entries;
use super::notes::Record;
use crate::committer::view::Budget;

#[derive(Default)]
pub(super) struct Noted {
    /// By directory, then by name.
    pub origins: HashMap<OsString, BTreeMap<OsString, Origin>>,
    pub live: BTreeSet<PathBuf>,
    pub complete: HashSet<PathBuf>,
    pub since: Option<i64>,
    pub marked: bool,
    pub budget: Budget,
}

impl Noted {
    pub fn take(&mut self, record: Record) {
        let path = PathBuf::from(as_path(&record.path));
        match record {
            Record { since: Some(since), .. } => self.since = Some(since),
            Record { marked: true, .. } => self.marked = true,
            Record { live: Some(is_live), .. } => self.set_live(path, is_live),
            Record { complete: true, .. } => _ = self.complete.insert(path),
            record => {
                let origin = record.into_origin();
                // The branch has a whiteout or an entry of its own there, which hides the live layer for good.
                let is_hidden = |top: &&PathBuf| {
                    origin == Origin::Absent || (**top != path && !may_hold_entries(&origin))
                };
                let tops = self.live.range(path.clone()..).take_while(|top| top.starts_with(&path));
                tops.filter(is_hidden)
                    .cloned()
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|top| self.set_live(top, false));
                let (dir, name) = split(&path);
                let origins = self.origins.entry(dir.into()).or_default();
                if origins.insert(name.into(), origin).is_none() {
                    let _ = self.budget.spend(&path);
                }
            }
        }
    }

    /// Either way, what was recorded of that tree no longer holds.
    fn set_live(&mut self, top: PathBuf, is_live: bool) {
        self.origins.get_mut(split(&top).0.as_os_str()).map(|names| names.remove(split(&top).1));
        self.origins.retain(|dir, _| !Path::new(dir).starts_with(&top));
        self.complete.retain(|dir| !dir.starts_with(&top));
        _ = if is_live { self.live.insert(top) } else { self.live.remove(&top) };
    }

    pub fn is_live(&self, path: &Path) -> bool {
        path.ancestors().any(|it| self.live.contains(it))
    }

    pub fn get(&self, path: &Path) -> Option<&Origin> {
        self.origins.get(path.parent()?.as_os_str())?.get(path.file_name()?)
    }

    pub fn all(&self) -> impl Iterator<Item = (PathBuf, &Origin)> {
        let dirs = self.origins.iter();
        dirs.flat_map(|(dir, names)| names.iter().map(move |(name, it)| (Path::new(dir).join(name), it)))
    }
}

//! Fits a rewind's directories to what it does with their entries.

use std::collections::BTreeSet;
use std::path::Path;

use execd_proto::Result;
use execd_tree::path::split;
use execd_tree::snapshot::FileState;

use super::plan::Planner;
use crate::committer::apply::Write;
use crate::committer::capture::workspace::is_passing;

impl Planner<'_> {
    pub(super) fn will_be_dir(&self, path: &Path) -> Result<bool> {
        Ok(match self.writes.get(path) {
            Some(write) => write.new.as_ref().is_some_and(FileState::is_dir),
            None => self.site.is_top(path) || self.site.root.look(path)?.is_some_and(|it| it.is_dir()),
        })
    }

    /// Keeps each directory that was to go and holds something that stays, and sees that all that comes has one to be in.
    pub(super) fn fit_directories(&mut self) -> Result<()> {
        let goes = |it: &&Write| {
            it.found.is_some_and(|it| it.is_dir()) && !it.new.as_ref().is_some_and(FileState::is_dir)
        };
        for dir in Vec::from_iter(self.writes.values().rev().filter(goes).map(|it| it.path.clone())) {
            let mut passing = Vec::new();
            let mut stays = self.site.root.children(&dir).map_or(true, |children| {
                let mut others = children.into_iter().filter(|it| !self.writes.contains_key(it));
                others.any(|path| match self.site.root.stat(&path) {
                    Ok(found)
                        if is_passing(&path, found)
                            && !found.is_dir()
                            && !self.site.path_rules.hides(&path) =>
                    {
                        passing.push((path, found));
                        false
                    }
                    _ => true,
                })
            });
            stays |=
                self.conflicts.range(dir.clone()..).next().is_some_and(|(path, _)| path.starts_with(&dir));
            if !stays {
                passing.into_iter().for_each(|(path, found)| self.write(&path, Some(found), None));
            } else if self.writes.remove(&dir).is_some_and(|it| it.new.is_some()) {
                self.conflicts
                    .insert(dir, ("it was a file, and holds something that must stay".into(), None));
            }
        }
        let parents = BTreeSet::from_iter(
            self.writes.values().filter(|it| it.new.is_some()).map(|it| split(&it.path).0),
        );
        for dir in parents {
            // The transaction makes a missing one.
            let has_place = self.will_be_dir(dir)? || (self.force && self.site.root.look(dir)?.is_none());
            if !has_place {
                self.conflicts
                    .entry(dir.into())
                    .or_insert(("the owner has removed this directory".into(), None));
            }
        }
        for write in self
            .writes
            .values()
            .filter(|it| it.found.is_some_and(|it| it.is_dir() && it.mode & 0o500 != 0o500))
        {
            self.plan.left.insert(write.path.clone(), "what it holds could not be read: rewind once more");
        }
        Ok(())
    }
}

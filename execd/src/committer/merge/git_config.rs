//! Takes a branch's harmless changes to git's config into the workspace's, key by key.

use std::fs::File;
use std::path::{Path, PathBuf};

use execd_proto::Result;
use execd_tree::Root;
use execd_tree::errors::{changed_meanwhile, os_error};
use execd_tree::snapshot::FileState;
use rustix::fs::OFlags;

use super::{Fate, Item, Plan};
use crate::committer::apply::Write;
use crate::committer::repository::{Direction, Side};
use crate::git_config::{Change, Config, MAX_BYTES, branch_file, is_config};

impl Plan {
    /// `own` is the checkout's own git directory.
    pub(super) fn merge_git_config(&mut self, own: &Path) -> Result<()> {
        let Direction::Commit { force } = self.direction else { return Ok(()) };
        let common =
            own.parent().filter(|it| it.ends_with("worktrees")).and_then(Path::parent).unwrap_or(own);
        for path in [common.join("config"), own.join("config.worktree")] {
            let kept = branch_file(&path);
            let [made, later] = [&path, &kept].map(|it| self.items.get(it).and_then(Item::text));
            if made.is_none() && later.is_none() {
                continue;
            }
            let found = self.target.look(&path)?;
            let old = Side::read(&*self.target, &path)?.unwrap_or_default();
            let config = Config::parse(&old);
            let mut change = Change::default();
            // No mount protects a `config.worktree` that is missing, so git has written that one itself.
            let is_new = |_: &Vec<u8>| old.is_empty() && !path.ends_with("config");
            let first = made.filter(is_new).and_then(|it| Config::parse(&it));
            let first = first.map(|it| Change::between(&Config::default(), &it));
            if let Some(first) = first.filter(|it| it.apply(&Config::default(), &path).is_ok()) {
                change = first;
                self.leave_to_git(&path);
            }
            let is_replaced = self.items.get(&path).is_some_and(Item::is_written);
            let later = later.map_or(Some(Change::default()), |it| Change::parse(&it));
            self.leave_to_git(&kept);
            let merged = match config.zip(later) {
                // With --allow-git-config the branch wrote a whole config, which is a sensitive change like any other.
                _ if is_replaced => continue,
                None => Err("it cannot be read as a config".into()),
                Some((config, later)) => {
                    let change = change.then(later);
                    match change.conflict(&config).filter(|_| !force) {
                        Some(key) => Err(format!("both sides have changed {key}")),
                        None => change.apply(&config, &path),
                    }
                }
            };
            match merged {
                Ok(new) if new == old => {}
                Ok(new) => {
                    self.seen.0.insert(path.clone(), found);
                    self.git.writes.push((path, Some(new)));
                }
                Err(why) => {
                    let way_on = "Make the two sides agree, or remove this file in the branch.";
                    self.git.conflicts.push((kept, format!("{why}. {way_on}")));
                }
            }
        }
        Ok(())
    }

    fn leave_to_git(&mut self, path: &Path) {
        if let Some(item) = self.items.get_mut(path) {
            (item.fate, item.conflict) = (Fate::Git, None);
        }
    }
}

impl Item {
    fn text(&self) -> Option<Vec<u8>> {
        let (root, at) = &self.delta.source;
        let is_file = self.delta.new.as_ref().is_some_and(FileState::is_file);
        is_file.then(|| root.read(at, MAX_BYTES as u64).unwrap_or(b"\0".into()))
    }
}

/// The configs that a commit changes in place, outside its transaction: replacing one would take its protection off in
/// every running cell. They are put back when this is dropped. After a crash they stay, and a second commit agrees.
pub(in crate::committer) struct InPlace(Vec<(File, [Vec<u8>; 2])>);

impl InPlace {
    pub fn takes(plan: &Plan, write: &Write) -> bool {
        is_config(&write.path) && write.found.is_some() && plan.git.writes.iter().any(|it| it.0 == write.path)
    }

    /// Call it under git's locks.
    pub fn write(workspace: &Root, writes: &[Write]) -> Result<Self> {
        let mut done = Self(Vec::new());
        for Write { path, source, .. } in writes {
            let read = |root: &Root, at: &PathBuf| root.read(at, MAX_BYTES as u64);
            let texts = read(workspace, path).zip(read(&source.0, &source.1));
            let (old, new) = texts.ok_or_else(|| changed_meanwhile(path))?;
            let opened = workspace.open_resolved(path, OFlags::WRONLY | OFlags::NONBLOCK);
            let file = File::from(opened.map_err(|errno| os_error("write", path, errno))?);
            execd_tree::overwrite(&file, &old, &new).map_err(|error| os_error("write", path, error))?;
            done.0.push((file, [old, new]));
        }
        Ok(done)
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for InPlace {
    fn drop(&mut self) {
        self.0.iter().for_each(|(file, [old, new])| _ = execd_tree::overwrite(file, new, old));
    }
}

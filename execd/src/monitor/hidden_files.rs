//! Keeps the cell's git from looking at hidden files that it tracks. It would find their masks, and stop.
//!
//! Before a command they are marked as unchanged, for the [`fsmonitor`] that the cell's git has. Unlike `skip-worktree`,
//! that means nothing to the owner's git, which drops the marks when it next writes the index.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use execd_policy::PathRules;
use execd_tree::Meta;
use execd_tree::data::read_whole;
use execd_tree::parallel::lock;
use execd_tree::path::as_path;
use rustix::fs::OFlags;

use crate::context::blocking;
use crate::git::index::{self, MAX_INDEX};
use crate::git::{self, fsmonitor};

/// The hidden files and directories that have something in an index, up to `limit` of them.
pub fn hidden_in_index(index: &[u8], path_rules: &PathRules, limit: usize) -> BTreeSet<PathBuf> {
    let mut hidden = BTreeSet::new();
    index::entries(index, |entry| {
        let path = as_path(entry.path);
        if hidden.len() < limit && path_rules.hides(path) {
            hidden.extend(path.ancestors().filter(|it| path_rules.hides(it)).last().map(PathBuf::from));
        }
    });
    hidden
}

/// The version of the index that is known to have its marks.
#[derive(Default)]
pub(super) struct Marks(Mutex<Option<(u64, u64, i64)>>);

impl Marks {
    /// After a failure git stops at a hidden file, and the next command tries again.
    pub async fn keep(&self, index: &Path, path_rules: &PathRules) {
        let Some((file, found)) = open(index) else { return };
        if *lock(&self.0) != Some(found.version()) {
            let (index, path_rules) = (index.to_owned(), path_rules.clone());
            let marked = blocking(move || Ok(mark(&index, &file, found, &path_rules))).await;
            *lock(&self.0) = marked.ok().flatten().map(|it| it.version());
        }
    }
}

fn open(index: &Path) -> Option<(File, Meta)> {
    let file = git::open(index, OFlags::NOFOLLOW)?;
    Meta::of(&file).ok().map(|found| (file, found))
}

/// Describes the index once it has its marks.
fn mark(path: &Path, file: &File, found: Meta, path_rules: &PathRules) -> Option<Meta> {
    let Some(marked) = fsmonitor::mark(&read_whole(file, MAX_INDEX)?, |it| path_rules.hides(as_path(it)))
    else {
        return Some(found);
    };
    let lock = path.with_added_extension("lock");
    let mut new = File::create_new(&lock).ok()?;
    let mut replace = || {
        let old = file
            .metadata()
            .ok()
            .filter(|_| open(path).is_some_and(|it| it.1.version() == found.version()))?;
        new.write_all(&marked).and_then(|()| new.set_permissions(old.permissions())).ok()?;
        // By the index's time git tells which files may have changed since it looked at them.
        new.set_modified(old.modified().ok()?).and_then(|()| fs::rename(&lock, path)).ok()
    };
    if replace().is_none() {
        let _ = fs::remove_file(&lock);
        return None;
    }
    Meta::of(&new).ok()
}

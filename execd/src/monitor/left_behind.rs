//! The protected paths that a command's git could not change.
//!
//! `git switch` updates the index and exits 0, so comparing the index with the earlier one finds them. `reset`, `pull`
//! and `stash` fail and leave the index alone, so only their error messages name them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::FileKind;
use execd_tree::data::read_whole;
use execd_tree::path::as_path;
use execd_tree::{Meta, Root};
use memchr::memmem;
use rustix::fs::{OFlags, StatVfsMountFlags, fstatvfs};
use sha1::{Digest, Sha1};

use super::Noted;
use crate::context::blocking;
use crate::git::index::{self, MAX_INDEX};
use crate::git::{self, GIT};

/// A larger file is assumed to differ unless its mtime and size match the index.
const MAX_HASHED: u64 = 16 << 20;
/// What stands before and after the path in git's complaints.
const COMPLAINTS: [(&str, &str); 6] = [
    (": unable to unlink old '", "': "),
    (": unable to unlink '", "': "),
    (": unable to rmdir '", "': "),
    (": unable to create file ", ": "),
    (": unable to create symlink ", ": "),
    (": cannot create directory at '", "': "),
];

/// Git's index as a command found it. Git replaces the file, so the open one stays as it was.
pub(super) struct Index {
    path: PathBuf,
    earlier: Option<File>,
}

/// A protected path's object, and the file's time and size when git last saw it match.
type Entries = BTreeMap<PathBuf, (Vec<u8>, (u32, u32))>;

impl Index {
    /// `None` if nothing is protected, or there is no repository.
    pub fn open(root: &Root, top: &Path) -> Option<Self> {
        if root.path_rules.is_empty() {
            return None;
        }
        Meta::at(root, GIT.as_ref()).ok()?;
        // Of its content, only paths that are protected inside the workspace are ever reported.
        let path = git::index_path(top);
        Some(Self { earlier: git::open(&path, OFlags::empty()), path })
    }

    /// The protected paths among `paths`, which git complained of, and among those that it did not check out.
    pub async fn left_behind(self, root: &Arc<Root>, mut paths: BTreeSet<PathBuf>) -> Noted {
        let inode = |file: &File| file.metadata().ok().map(|it| it.ino());
        let now = git::open(&self.path, OFlags::empty());
        if let Some(now) = now.filter(|now| inode(now) != self.earlier.as_ref().and_then(inode)) {
            let root = root.clone();
            let stale = blocking(move || Ok(not_checked_out(&root, self.earlier, &now))).await;
            paths.extend(stale.unwrap_or_default());
        }
        paths.into_iter().filter_map(|path| root.path_rules.obstacle(&path).map(|why| (path, why))).collect()
    }
}

/// The paths among git's complaints that the policy does not protect, and that are read-only because git's config names
/// them.
pub(super) fn pinned(root: &Root, complaints: &BTreeSet<PathBuf>) -> Noted {
    let is_pinned = |path: &&PathBuf| {
        path.is_relative() && root.path_rules.obstacle(path).is_none() && is_read_only(root, path)
    };
    let why = "git's settings lead to it, so it is read-only without --allow-git-config";
    complaints.iter().filter(is_pinned).map(|path| (path.clone(), why)).collect()
}

/// Whether a path, or else the nearest directory above it, is on a read-only mount.
pub(super) fn is_read_only(root: &Root, path: &Path) -> bool {
    let found = path.ancestors().find_map(|it| root.open_resolved(it, OFlags::PATH | OFlags::NOFOLLOW).ok());
    found.is_some_and(|it| fstatvfs(it).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY)))
}

/// The paths that git says it could not change.
pub(super) fn complaints(text: &[u8]) -> BTreeSet<PathBuf> {
    let after = |(before, end): (&'static str, &'static str)| {
        memmem::find_iter(text, before).filter_map(move |at| {
            let line = text[at + before.len()..].split(|byte| *byte == b'\n').next()?;
            Some(as_path(&line[..memmem::rfind(line, end.as_bytes())?]).to_path_buf())
        })
    };
    COMPLAINTS.into_iter().flat_map(after).collect()
}

/// The protected paths whose entries changed, and whose files do not match them.
fn not_checked_out(root: &Root, earlier: Option<File>, now: &File) -> Vec<PathBuf> {
    let Some(now) = entries(root, now) else { return Vec::new() };
    let earlier = earlier.and_then(|file| entries(root, &file)).unwrap_or_default();
    let stat = |path: &Path| root.stat(path).ok();
    let changed = now.iter().filter(|(path, (id, _))| earlier.get(*path).is_none_or(|(old, _)| old != id));
    let stale = changed.filter(|(path, (id, stat_data))| {
        stat(path).is_none_or(|meta| {
            let matches_stat = *stat_data == ((meta.modified_ns / 1_000_000_000) as u32, meta.size as u32);
            !matches_stat && !has_content(root, path, meta, id)
        })
    });
    let kept = earlier.keys().filter(|path| !now.contains_key(*path) && stat(path).is_some());
    stale.map(|(path, _)| path).chain(kept).cloned().collect()
}

fn entries(root: &Root, file: &File) -> Option<Entries> {
    const MOST: usize = 1 << 16;
    let mut entries = Entries::new();
    index::entries(&read_whole(file, MAX_INDEX)?, |entry| {
        let path = as_path(entry.path);
        if !entry.skip_worktree && entries.len() < MOST && root.path_rules.obstacle(path).is_some() {
            entries.insert(path.into(), (entry.id.into(), entry.stat_data));
        }
    })?;
    Some(entries)
}

fn has_content(root: &Root, path: &Path, meta: Meta, id: &[u8]) -> bool {
    let mut blob = format!("blob {}\0", meta.size).into_bytes();
    meta.kind == FileKind::File
        && root.open_file(path).is_ok_and(|(file, _)| file.take(MAX_HASHED).read_to_end(&mut blob).is_ok())
        && Sha1::digest(blob)[..] == *id
}

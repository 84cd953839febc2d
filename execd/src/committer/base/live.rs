//! Notes the base of each live path that the branch has touched.
//!
//! Nothing kept what the workspace held there, so it is read afterwards. If it has changed since the branch last saw
//! all of the live layer, the branch may have seen either version. Its base is then unknown, which conflicts.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use execd_proto::{FileKind, Result};
use execd_tree::data::read_whole;
use execd_tree::path::is_in_image;
use execd_tree::snapshot::{FileState, Origin};
use execd_tree::{Meta, Root};

use super::notes::Record;
use super::{Base, may_hold_entries};
use crate::committer::capture::touched::{self, Touched};
use crate::committer::capture::workspace::tracked_by;
use crate::committer::content::{self, Reader};
use crate::committer::home::is_home;
use crate::committer::repository::{Role, role};
use crate::committer::view::is_stable;
use crate::git::index::MAX_INDEX;
use crate::git::{GIT, in_git_directory};

/// A larger file is noted by inode, size and mtime, without a fingerprint.
pub(in crate::committer) const MAX_HASHED_FILE: u64 = 16 << 20;

#[derive(Default)]
pub(in crate::committer) struct LiveNotes {
    /// Directories that need not be read again until their counterpart in the upper layer changes.
    scanned: HashMap<PathBuf, ScannedDir>,
    /// Git's index and packed refs as the branch first saw them. Git replaces each whole, so a descriptor keeps the
    /// old one, and it need be read only if the branch changes git's state.
    held: HashMap<PathBuf, Option<(File, Meta)>>,
    /// What that index tracks, once it has been asked.
    tracked: Option<HashSet<PathBuf>>,
}

struct ScannedDir {
    /// The upper directory's inode and change time.
    stamp: Option<(u64, i64)>,
    /// A directory that a fork has inherited can go with no upper one ever made.
    is_there: bool,
    inner: Vec<PathBuf>,
}

pub(in crate::committer) fn packed_refs() -> PathBuf {
    Path::new(GIT).join("packed-refs")
}

impl LiveNotes {
    /// Call it whenever the branch has a fresh view of the live layer.
    pub fn hold_git_files(&mut self, base: &Base) {
        let view = &base.view;
        let hold = |path: &Path| {
            let file = view.workspace.open_to_read(path).ok()?;
            Meta::of(&file).ok().filter(|meta| meta.kind == FileKind::File).map(|meta| (file, meta))
        };
        // A version that the branch already has was copied from an older one.
        let is_wanted = |path: &PathBuf| base.is_live(path) && view.upper.look(path) == Ok(None);
        let paths = [view.own_git.join("index"), packed_refs()].into_iter().filter(is_wanted);
        self.held = paths.map(|path| (path.clone(), hold(&path))).collect();
        self.tracked = None;
    }

    /// The base of a touched path, which is noted now if need be. `in_doubt` says that its directory is not the one that
    /// the branch saw.
    pub fn origin(&mut self, base: &Base, reader: &Reader, it: &Touched, in_doubt: bool) -> Result<Origin> {
        if let Some(origin) = base.get(&it.path)? {
            return Ok(origin);
        }
        base.check_room()?;
        let (view, path, is_state) = (&base.view, &it.path, role(&it.path) == Role::State);
        // A ref's old value may be in there.
        if is_state
            && base.get(&packed_refs())?.is_none()
            && let Some(packed) = self.release(base, &packed_refs())
        {
            base.note(Record::of(&packed_refs(), packed));
            return self.origin(base, reader, it, in_doubt);
        }
        let origin = self.release(base, path).unwrap_or_else(|| {
            let Some(meta) = it.workspace else {
                return if self.may_have_gone(base, it) { Origin::Unknown } else { Origin::Absent };
            };
            // A directory's ctime moves with its mtime when an entry comes or goes, and each entry is noted by itself.
            let is_explained = meta.is_dir() && meta.changed_ns == meta.modified_ns;
            // An image's files get a new ctime when another image comes to share them.
            let is_pinned = view.is_in_pinned_root(path);
            if in_doubt || (meta.changed_ns > base.since() && !is_explained && !is_pinned) {
                return Origin::Unknown;
            }
            let mut was = FileState::from(meta);
            if is_state && meta.size <= MAX_HASHED_FILE {
                let _ = content::keep(&base.store, path, &(view.lower.clone(), path.clone()), &mut was);
            }
            let is_in = |root: &Root| root.stat(path).is_ok_and(|now| now.version() == meta.version());
            // A deleted file is not read, so that deleting a large tree stays cheap. An image's is, since an undo or a
            // rewind puts a copy in its place.
            let may_be_compared = it.branch.is_some() || is_in_image(path);
            let is_wanted =
                meta.kind == FileKind::Symlink || (may_be_compared && meta.size <= MAX_HASHED_FILE);
            // Only its content tells that a copy is still the same as the workspace's file.
            if is_wanted || (is_pinned && !is_in(&view.workspace)) {
                reader.fill(&view.lower, path, &mut was);
            }
            if was.content.is_empty() || is_in(&view.lower) { Origin::Was(was) } else { Origin::Unknown }
        });
        base.note(Record::of(path, origin.clone()));
        Ok(origin)
    }

    /// Whether the owner may have deleted a file while the branch was writing it. Only git's index remembers that it was there.
    fn may_have_gone(&mut self, base: &Base, Touched { path, branch, .. }: &Touched) -> bool {
        let (workspace, index) = (&base.view.workspace, base.view.own_git.join("index"));
        let nearest = || path.ancestors().skip(1).find_map(|dir| workspace.stat(dir).ok());
        let read = || match (self.held.get(&index), base.get(&index)) {
            (Some(held), _) => read_whole(&held.as_ref()?.0, MAX_INDEX),
            (_, Ok(Some(Origin::Was(was)))) => base.content(&index, &was, MAX_INDEX),
            _ => workspace.read(&index, MAX_INDEX),
        };
        branch.is_some()
            && !is_home(path)
            && !in_git_directory(path)
            && nearest().is_some_and(|dir| dir.changed_ns > base.since())
            && self.tracked.get_or_insert_with(|| tracked_by(&read().unwrap_or_default())).contains(path)
    }

    fn release(&mut self, base: &Base, path: &Path) -> Option<Origin> {
        let Some((file, meta)) = self.held.remove(path)? else { return Some(Origin::Absent) };
        let key = |copy: &File, hash| content::of_copy(copy, path, meta.size, hash);
        let content = base.store.keep(&file, meta.size, key).ok()?;
        (Meta::of(&file).ok()?.version() == meta.version())
            .then(|| Origin::Was(FileState { content, ..meta.into() }))
    }

    /// The `wanted` touched paths in a directory, with their bases.
    pub fn list(
        &mut self,
        base: &Base,
        reader: &Reader,
        dir: &Path,
        wanted: impl Fn(&Path) -> bool,
    ) -> Result<Vec<(Touched, Origin)>> {
        let (shows_lower, touched) = touched::in_directory(base, dir, wanted)?;
        let own = (!shows_lower && base.is_live(dir)).then(|| base.get(dir)).transpose()?.flatten();
        let mut listed = Vec::new();
        for it in touched {
            let origin = self.origin(base, reader, &it, own == Some(Origin::Unknown))?;
            listed.push((it, origin));
        }
        if own.as_ref().is_some_and(may_hold_entries) && !base.is_complete(dir) {
            base.note(Record::complete(dir));
        }
        Ok(listed)
    }

    /// Notes every live path that the branch has touched since the last call.
    pub fn catch_up(&mut self, base: &Base, reader: &Reader) -> Result<()> {
        let mut ahead = base.view.tops.clone();
        ahead.retain(|top| base.leads_to_live(top));
        while let Some(dir) = ahead.pop() {
            // An unreadable directory is skipped. Its entries are noted later, and a scan reports the error.
            let _ = self.visit(base, reader, dir, &mut ahead);
        }
        base.save()
    }

    fn visit(&mut self, base: &Base, reader: &Reader, dir: PathBuf, ahead: &mut Vec<PathBuf>) -> Result<()> {
        let upper = base.view.upper.look(&dir)?.filter(Meta::is_dir);
        let stamp = upper.map(|upper| (upper.inode, upper.changed_ns));
        let is_there = upper.is_some() || base.view.merged.look(&dir)?.is_some_and(|it| it.is_dir());
        if let Some(scan) =
            self.scanned.get(&dir).filter(|scan| (scan.stamp, scan.is_there) == (stamp, is_there))
        {
            ahead.extend(scan.inner.iter().filter(|_| upper.is_some()).cloned());
            return Ok(());
        }
        let stable = upper.is_none_or(|upper| is_stable(upper.changed_ns));
        let is_open = |path: &Path| base.get(path).ok().flatten().as_ref().is_none_or(may_hold_entries);
        let listed = self.list(base, reader, &dir, |path| base.leads_to_live(path) && is_open(path))?;
        let goes_on = |(it, origin): &(Touched, Origin)| {
            may_hold_entries(origin) && it.workspace.is_some_and(|it| it.is_dir())
        };
        let inner: Vec<_> = listed.into_iter().filter(goes_on).map(|(it, _)| it.path).collect();
        ahead.extend_from_slice(&inner);
        if stable {
            self.scanned.insert(dir, ScannedDir { stamp, is_there, inner });
        }
        Ok(())
    }

    /// Call it when the base has moved, or has gained a live tree.
    pub fn look_again(&mut self) {
        self.scanned.clear();
    }
}

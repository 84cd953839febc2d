//! A branch's base: what the workspace held at each path when the branch last took it over.
//!
//! For a frozen path that is the snapshot's entry, unless a follow, an update or a partial commit has moved it since.
//! A live path has no entry until the branch touches it, and `live` then notes one.

pub mod files;
pub mod fork;
pub mod freeze;
pub mod image;
pub mod live;
mod lower;
mod noted;
pub mod notes;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use execd_proto::{Code, Error, Result};
use execd_tree::Root;
use execd_tree::parallel::lock;
use execd_tree::snapshot::{FileState, Origin, Snapshot, Store};

use self::lower::Described;
use self::noted::Noted;
use self::notes::{Notes, Record};
use crate::committer::content;
use crate::committer::home::is_home;
use crate::committer::view::View;

pub(in crate::committer) struct Base {
    pub view: View,
    /// The contents of files that the frozen layer does not have.
    pub store: Store,
    snapshot: Option<Described>,
    state_dir: Arc<Root>,
    notes: Mutex<Notes>,
    noted: RwLock<Noted>,
}

impl Base {
    /// Without a snapshot, everything is live. `has_landed` tells of a transaction's id.
    pub fn open(
        view: View,
        snapshot: Option<Snapshot>,
        state_dir: Arc<Root>,
        has_landed: impl Fn(&str) -> bool,
    ) -> io::Result<Self> {
        let (notes, records) = Notes::open(&state_dir, has_landed)?;
        let live = snapshot.as_ref().map_or_else(|| [PathBuf::new()].into(), |it| it.left_out.clone());
        let mut noted = Noted { live, ..Noted::default() };
        // A git directory that has moved out of the workspace since is mounted with nothing frozen.
        let is_unfrozen = |top: &PathBuf| view.frozen.as_ref().is_some_and(|it| !it.is_graft(top));
        noted.live.extend(view.tops.iter().skip(1).filter(|it| is_home(it) || is_unfrozen(it)).cloned());
        records.into_iter().for_each(|record| noted.take(record));
        let (store, notes, noted) = (Store::new(state_dir.clone()), notes.into(), noted.into());
        let base = Self { view, store, snapshot: snapshot.map(Into::into), state_dir, notes, noted };
        // That record comes last, so a fork that lacks it may lack some of these.
        if base.noted().since.is_none() {
            if let Some(inherited) = &base.view.inherited {
                Notes::open(&inherited.dir, |_| false)?.1.into_iter().for_each(|record| base.note(record));
            }
            base.note(Record::seen(base.view.mounted_ns));
        }
        // A branch on a full disk can still be listed. The next save tries again.
        let _ = base.save();
        Ok(base)
    }

    fn noted(&self) -> RwLockReadGuard<'_, Noted> {
        self.noted.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn noted_mut(&self) -> RwLockWriteGuard<'_, Noted> {
        self.noted.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many paths the snapshot has, if there is one.
    pub fn frozen_paths(&self) -> Option<u64> {
        self.snapshot.as_ref().map(|it| it.snapshot.paths)
    }

    /// When the branch last saw all of the live layer. A remount must not advance it: a command may read a file
    /// before the remount, and write that stale content after it.
    pub fn since(&self) -> i64 {
        self.noted().since.unwrap_or(self.view.mounted_ns)
    }

    /// Advances it without a record. After a crash the older value holds, which only makes for more doubt.
    pub fn advance(&self, since: i64) {
        self.noted_mut().since = Some(since);
    }

    pub fn is_marked(&self) -> bool {
        self.noted().marked
    }

    /// Whether the branch sees this path in the live layer.
    pub fn is_live(&self, path: &Path) -> bool {
        self.noted().is_live(path)
    }

    /// The tops of the live trees beneath a directory.
    pub fn live_beneath(&self, dir: &Path) -> Vec<PathBuf> {
        let noted = self.noted();
        let after = noted.live.range::<Path, _>((Bound::Excluded(dir), Bound::Unbounded));
        after.take_while(|it| it.starts_with(dir)).cloned().collect()
    }

    /// Whether a path is live, or has something live beneath it.
    pub fn leads_to_live(&self, path: &Path) -> bool {
        let noted = self.noted();
        let mut from = noted.live.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        from.next().is_some_and(|it| it.starts_with(path)) || noted.is_live(path)
    }

    /// Whether the frozen layer keeps the workspace's new entries in this directory from showing through.
    pub fn is_sealed(&self, dir: &Path) -> bool {
        let is_frozen = || self.frozen(dir).is_ok_and(|it| it.is_some_and(|it| it.is_dir()));
        self.view.is_pinned || (!self.leads_to_live(dir) && is_frozen())
    }

    /// Whether the branch has a directory of its own here, so that what the workspace adds to it is no part of the base.
    pub fn is_complete(&self, dir: &Path) -> bool {
        self.noted().complete.contains(dir)
    }

    /// What the base has at a path. `None` for a live path that is not noted.
    pub fn get(&self, path: &Path) -> Result<Option<Origin>> {
        if let Some(origin) = self.noted().get(path) {
            return Ok(Some(origin.clone()));
        }
        if !self.is_live(path) {
            return Ok(Some(self.frozen(path)?.into()));
        }
        let noted = self.noted();
        let above = path.ancestors().zip(path.ancestors().skip(1));
        let mut within = above.take_while(|(child, _)| !noted.live.contains(*child)).map(|it| it.1);
        let is_closed = within.find_map(|dir| match noted.get(dir) {
            _ if noted.complete.contains(dir) => Some(true),
            origin => origin.map(|it| !may_hold_entries(it)),
        });
        Ok((is_closed == Some(true)).then_some(Origin::Absent))
    }

    /// The entries that the base has in a directory. Of a live one, only those that are noted.
    pub fn children(&self, dir: &Path) -> Result<BTreeMap<OsString, FileState>> {
        let mut children = self.frozen_children(dir)?;
        for (name, origin) in self.noted().origins.get(dir.as_os_str()).into_iter().flatten() {
            match origin {
                Origin::Was(was) => children.insert(name.clone(), was.clone()),
                Origin::Unknown => children.insert(name.clone(), FileState::default()),
                Origin::Absent => children.remove(name),
            };
        }
        Ok(children)
    }

    pub fn has_note(&self, path: &Path) -> bool {
        self.noted().get(path).is_some()
    }

    /// The names in a directory that have records.
    pub fn noted_names(&self, dir: &Path) -> Vec<OsString> {
        self.noted().origins.get(dir.as_os_str()).into_iter().flat_map(BTreeMap::keys).cloned().collect()
    }

    /// The live files of which the branch has a version of its own.
    pub fn shadowed(&self) -> Vec<PathBuf> {
        let is_read = |it: &Origin| it.state().is_some_and(|it| !it.content.is_empty());
        let read: Vec<_> = self.noted().all().filter(|it| is_read(it.1)).map(|it| it.0).collect();
        read.into_iter().filter(|path| self.is_live(path)).collect()
    }

    /// The bytes of a file that was once at `path`, if any tree still has them and they are within `limit`.
    pub fn content(&self, path: &Path, file: &FileState, limit: u64) -> Option<Vec<u8>> {
        if !file.is_file() {
            return None;
        }
        if let Some((root, at)) = self.locate(path, file) {
            return root.read(&at, limit);
        }
        [&self.view.lower, &self.view.upper].into_iter().find_map(|root| {
            let opened = root.open_to_read(path).ok()?;
            let bytes = execd_tree::data::read_whole(&opened, limit)?;
            let mut now = FileState::from(execd_tree::Meta::of(&opened).ok()?);
            now.content = content::of_file(&opened, path, now.size)?;
            now.has_content_of(file).then_some(bytes)
        })
    }

    /// Refuses once there are too many records to hold another.
    pub fn check_room(&self) -> Result<()> {
        self.noted().budget.check()
    }

    /// Changes the base at once. [`Self::save`] makes that last.
    pub fn note(&self, record: Record) {
        lock(&self.notes).add(&record);
        self.noted_mut().take(record);
    }

    pub fn save(&self) -> Result<()> {
        lock(&self.notes).save().map_err(cannot_use("record the branch's progress"))
    }

    /// Records how the base is to change if the transaction `id` lands. Then call [`Self::confirm`].
    pub fn propose(&self, id: &str, records: &[Record]) -> Result<()> {
        lock(&self.notes).propose(id, records).map_err(cannot_use("record the branch's progress"))
    }

    pub fn confirm(&self, records: Vec<Record>) -> Result<()> {
        lock(&self.notes).confirm();
        let mut noted = self.noted_mut();
        records.into_iter().for_each(|record| noted.take(record));
        drop(noted);
        self.save()
    }

    /// Rewrites the notes if they have grown long, and deletes the contents that neither they nor `wanted` name.
    pub fn collect(&self, wanted: impl FnOnce() -> Vec<Vec<u8>>) {
        let (mut notes, noted) = (lock(&self.notes), self.noted());
        if notes.is_long() {
            let says_more = |(path, origin): &(PathBuf, &Origin)| {
                **origin != Origin::Absent || noted.is_live(path) || self.frozen(path) != Ok(None)
            };
            let once_live = self.snapshot.iter().flat_map(|it| &it.snapshot.left_out);
            let tops =
                once_live.chain(&noted.live).map(|it| Record::of_live_tree(it, noted.live.contains(it)));
            let origins = noted.all().filter(says_more).map(|(path, it)| Record::of(&path, it.clone()));
            let mut records: Vec<_> = tops.chain(origins).collect();
            records.extend(noted.complete.iter().map(|it| Record::complete(it)));
            records
                .extend(noted.since.map(Record::seen).into_iter().chain(noted.marked.then(Record::marked)));
            let _ = notes.rewrite(&self.state_dir, &records);
        }
        if self.store.may_hold_garbage() {
            let (wanted, in_base) = (wanted(), noted.all().filter_map(|it| Some(&it.1.state()?.content[..])));
            self.store.retain(wanted.iter().map(Vec::as_slice).chain(in_base.collect::<Vec<_>>()));
        }
    }
}

pub(in crate::committer) fn may_hold_entries(origin: &Origin) -> bool {
    *origin == Origin::Unknown || origin.state().is_some_and(FileState::is_dir)
}

/// The error for a failure in the state directory, while trying to do `what`.
pub(in crate::committer) fn cannot_use(what: &str) -> impl Fn(io::Error) -> Error {
    move |error| {
        let message = format_args!("cannot {what} in execd's state directory: {error}");
        Error::new(
            Code::Io,
            message,
            "Free some space on that disk or tell the operator, then send this again.",
        )
    }
}

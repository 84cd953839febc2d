//! The tree as a patch's sections so far would leave it. Later sections read from here, and the sum of them all becomes
//! one transaction.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use execd_proto::edited_file::Kind;
use execd_proto::{EditedFile, FileKind, Result};
use execd_tree::data::Data;
use execd_tree::path::encode;
use execd_tree::{Delete, Entry, Follow, Meta, New, NewMode, Root, Transaction};

use crate::edit::parse::Name;
use crate::files::near;

/// The mode that later sections see on a new file. Its real one depends on the umask.
const NEW_FILE: u32 = 0o644;

/// What one section does.
pub struct Step<'a> {
    /// The file that it deletes or renames.
    pub removes: Option<Entry>,
    pub makes: Option<(Entry, Made<'a>)>,
    pub file: EditedFile,
}

/// What a section leaves at a path.
pub struct Made<'a> {
    /// As the section spells it.
    pub name: Name<'a>,
    pub content: Content,
    pub mode: NewMode,
    /// The file on disk whose attributes it keeps.
    pub origin: Option<Entry>,
}

pub enum Content {
    File(Bytes),
    Symlink(Bytes),
    /// The origin's, which stays on disk unread.
    Kept,
}

pub struct Draft<'a> {
    root: &'a Root,
    /// What was on disk at each path when the patch first changed it.
    on_disk: HashMap<PathBuf, Option<Meta>>,
    /// The entries on disk that are deleted or renamed.
    removed: BTreeMap<PathBuf, Entry>,
    /// Each with its place in `files`.
    made: BTreeMap<PathBuf, (Made<'a>, usize)>,
    /// One for each step, or `None` if a later one took its place.
    files: Vec<Option<EditedFile>>,
}

impl<'a> Draft<'a> {
    pub fn new(root: &'a Root) -> Self {
        let (on_disk, removed, made, files) = Default::default();
        Self { root, on_disk, removed, made, files }
    }

    pub fn root(&self) -> &'a Root {
        self.root
    }

    pub fn made(&self, path: &Path) -> Option<&Made<'a>> {
        self.made.get(path).map(|(made, _)| made)
    }

    /// Whether something beneath a directory is removed.
    pub fn removes_from(&self, dir: &Path) -> bool {
        let mut after = self.removed.range::<Path, _>((Bound::Excluded(dir), Bound::Unbounded));
        after.next().is_some_and(|(path, _)| path.starts_with(dir))
    }

    /// As [`Root::resolve`]. A symlink that the patch has made or removed is not followed.
    pub fn resolve(&self, path: &Path, follow: Follow) -> Result<Entry> {
        if self.on_disk.is_empty() {
            return self.root.resolve(path, follow);
        }
        let is_changed = |path: &Path| self.on_disk.contains_key(path);
        let is_replaced = plain(path).ancestors().skip(1).any(is_changed);
        let unfollowed = if is_replaced || follow == Follow::Never { Follow::Never } else { Follow::Parents };
        let mut entry = self.root.resolve(path, unfollowed)?;
        if follow == Follow::All && !is_replaced && !is_changed(&entry.path) {
            entry = self.root.resolve(path, follow)?;
        }
        if is_changed(&entry.path) {
            entry.found = self.made(&entry.path).map(Made::meta);
        }
        Ok(entry)
    }

    /// Takes the steps of one round, which were all worked out from the same tree. So two files can trade names.
    pub fn advance(&mut self, steps: Vec<Step<'a>>) {
        let mut all = Vec::new();
        for Step { removes, makes, file } in steps {
            let changed = makes.as_ref().map(|(at, _)| at).filter(|_| file.kind() == Kind::Modified);
            let earlier = removes.as_ref().or(changed).and_then(|old| self.made.remove(&old.path));
            let earlier = earlier.and_then(|(_, place)| self.files[place].take());
            if let Some(old) = removes.map(|old| self.touch(old))
                && old.found.is_some_and(|meta| !meta.is_dir())
            {
                self.removed.insert(old.path.clone(), old);
            }
            all.push((makes, sum(earlier, file)));
        }
        for (makes, file) in all {
            if let Some((at, made)) = makes {
                let path = self.touch(at).path;
                self.made.insert(path, (made, self.files.len()));
            }
            self.files.push(file);
        }
    }

    /// The entry on disk at the same path.
    fn touch(&mut self, Entry { path, found }: Entry) -> Entry {
        Entry { found: *self.on_disk.entry(path.clone()).or_insert(found), path }
    }

    /// The transaction that makes the tree so, and what it does to each file.
    pub fn finish(mut self) -> Result<(Transaction, Vec<EditedFile>)> {
        let new = self.made.keys().filter(|path| matches!(self.on_disk.get(*path), Some(None)));
        let leaves = |path: &Path| self.removed.contains_key(path) || self.removes_from(path);
        near::refuse_twins(self.root, new.map(PathBuf::as_path), leaves)?;

        let (mut transaction, mut moved) = (Transaction::default(), Vec::new());
        for (path, (Made { content, mode, origin, .. }, _)) in self.made {
            let at = Entry { found: self.on_disk.get(&path).copied().flatten(), path };
            let like = origin.filter(|origin| self.removed.contains_key(&origin.path));
            match content {
                Content::File(data) => {
                    transaction.put(&at, New::File { data: Data::Bytes(data), mode, like })?
                }
                Content::Symlink(target) => transaction.put(&at, New::Symlink(target.into()))?,
                Content::Kept => {
                    if let Some(from) = like {
                        moved.push(from.path.clone());
                        transaction.put(&at, New::Moved(from))?;
                    }
                    if let NewMode::Exact(mode) = mode {
                        transaction.set_mode(&at, mode)?;
                    }
                }
            }
        }
        moved.iter().for_each(|path| _ = self.removed.remove(path));
        self.removed.values().try_for_each(|old| transaction.delete(old, Delete::AndPrune))?;
        Ok((transaction, self.files.into_iter().flatten().collect()))
    }
}

impl Made<'_> {
    /// What `stat` would say, as far as a later section asks.
    fn meta(&self) -> Meta {
        let origin = self.origin.as_ref().and_then(|origin| origin.found);
        let (kind, size) = match &self.content {
            Content::File(bytes) => (FileKind::File, bytes.len() as u64),
            Content::Symlink(target) => (FileKind::Symlink, target.len() as u64),
            Content::Kept => (FileKind::File, origin.map_or(0, |meta| meta.size)),
        };
        let mode = self.mode.applied_to(origin.map_or(NEW_FILE, |meta| meta.mode));
        Meta { kind, mode, size, modified_ns: 0, changed_ns: 0, inode: 0, links: 1, uid: 0, gid: 0 }
    }
}

/// A path without its `.` components.
pub fn plain(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

/// What two changes to one file come to. `None` if it came and went.
fn sum(earlier: Option<EditedFile>, later: EditedFile) -> Option<EditedFile> {
    let Some(earlier) = earlier else { return Some(later) };
    let hard_link_split = earlier.hard_link_split && later.kind() != Kind::Deleted;
    let (kind, path, from) = match (earlier.kind(), later.kind()) {
        (Kind::Created | Kind::Copied, Kind::Deleted) => return None,
        (Kind::Renamed, Kind::Deleted) => (Kind::Deleted, earlier.from, String::new()),
        (Kind::Renamed, _) if earlier.from == later.path => (Kind::Modified, later.path, String::new()),
        (Kind::Modified, kind) => (kind, later.path, later.from),
        (kind, _) => (kind, later.path, earlier.from),
    };
    Some(EditedFile { path, kind: kind.into(), from, hash: later.hash, hard_link_split })
}

/// Describes a file whose content is not written.
pub fn unwritten(entry: &Entry, kind: Kind) -> EditedFile {
    EditedFile { path: encode(&entry.path), kind: kind.into(), ..EditedFile::default() }
}

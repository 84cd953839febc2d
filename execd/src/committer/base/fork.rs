//! A fork's layer: where a branch at one point differs from a pinned layer. The forks of that point share it.
//!
//! | in a layer | is |
//! | --- | --- |
//! | `tree`, `git`, `home-…` | the entries that differ, with a whiteout for each that is missing |
//! | `snapshot` | describes those. A whiteout is a device, and so is each path that it hides. |
//! | `notes`, `contents` | how the fork's base starts out differing from the pinned layer's snapshot |
//! | `beneath` | the pinned layer's name |

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{FileKind, Result};
use execd_tree::data::hash64;
use execd_tree::errors::changed_meanwhile;
use execd_tree::parallel::in_batches;
use execd_tree::path::{as_path, split};
use execd_tree::snapshot::{FileState, Origin, Snapshot, Store};
use execd_tree::{Meta, Root, clone_or_copy, modified_at};
use rustix::fs::{self, AtFlags, FileType, Mode};

use super::files::{create, finish, make_dir, make_whiteout, open_dir, parent, replace_index};
use super::freeze::SNAPSHOT;
use super::lower::Described;
use super::notes::{Notes, Record};
use super::{Base, cannot_use};
use crate::committer::apply::Meter;
use crate::committer::content::{self, Location};
use crate::committer::home::is_home;
use crate::git::{MAX_POINTER, index};

const BENEATH: &str = "beneath";

/// One path at which a fork differs from the pinned layer.
pub(in crate::committer) struct Entry {
    /// What the fork shows.
    pub tip: Option<FileState>,
    /// Whether that differs.
    pub is_placed: bool,
    /// Its base, if that differs.
    pub base: Option<Origin>,
}

/// A fork's layer, opened.
pub(in crate::committer) struct Inherited {
    pub root: Arc<Root>,
    pub(super) snapshot: Described,
    pub(super) dir: Arc<Root>,
    pub(super) store: Store,
}

type Locate<'a> = dyn Fn(&Path, &FileState) -> Option<Location> + Sync + 'a;

/// The directory in a layer for one of a branch's tops.
pub(in crate::committer) fn name_of(top: &Path) -> String {
    match top.as_os_str().as_encoded_bytes() {
        [] => "tree".into(),
        name if is_home(top) => format!("home-{:016x}", hash64(&[name])),
        _ => "git".into(),
    }
}

fn open_tops(layer: &Root, tops: &[PathBuf]) -> io::Result<Root> {
    let mut root = Root::from(open_dir(layer, name_of("".as_ref()))?);
    for top in tops.iter().skip(1) {
        open_dir(layer, name_of(top)).into_iter().for_each(|dir| root.graft(top, dir.into()));
    }
    Ok(root)
}

impl Inherited {
    pub fn open(layers: &Root, name: &str, tops: &[PathBuf]) -> io::Result<Self> {
        let dir = Arc::new(Root::from(open_dir(layers, name)?));
        let snapshot = Snapshot::open(dir.open_to_read(SNAPSHOT.as_ref())?)?.into();
        Ok(Self { root: open_tops(&dir, tops)?.into(), snapshot, store: Store::new(dir.clone()), dir })
    }
}

/// The pinned layer beneath the fork's layer `name`, if both are there.
pub(in crate::committer) fn beneath(layers: &Root, name: &str) -> Option<String> {
    let pinned = String::from_utf8(layers.read(&Path::new(name).join(BENEATH), MAX_POINTER)?).ok()?;
    layers.stat(pinned.as_ref()).ok().map(|_| pinned)
}

/// Makes the layer `name` for a fork of `base`'s branch. It has that name only once it is whole.
pub(in crate::committer) fn make(
    base: &Base,
    layers: &Root,
    name: &str,
    (beneath, copies): (&str, &Root),
    entries: BTreeMap<PathBuf, Entry>,
    locate: &Locate,
    meter: &Meter,
) -> Result<()> {
    meter.start(entries.len());
    // The host deletes these. A layer that is in the way has lost its pinned one.
    let [draft, lost] = [(); 2].map(|()| format!("{}.new", execd_proto::fresh_id()));
    let _ = fs::renameat(layers, name, layers, lost);
    let failed = cannot_use("make the fork's layer");
    let start = || {
        fs::mkdirat(layers, &draft, Mode::RWXU)?;
        let dir = Root::from(open_dir(layers, &draft)?);
        base.view.tops.iter().try_for_each(|top| fs::mkdirat(&dir, name_of(top), Mode::RWXU))?;
        let root = open_tops(&dir, &base.view.tops)?;
        for (path, _) in
            entries.iter().filter(|(_, it)| it.is_placed && it.tip.as_ref().is_some_and(FileState::is_dir))
        {
            make_dir(&root, path)?;
        }
        Ok((Arc::new(dir), root))
    };
    let (dir, root) = start().map_err(&failed)?;
    let (store, mut entries) = (Store::new(dir.clone()), Vec::from_iter(entries));
    in_batches(&mut entries, |batch| {
        batch.iter_mut().try_for_each(|(path, entry)| {
            meter.count();
            entry.place(base, &root, path, locate)?;
            entry.keep_base(&store, path, locate).map_err(&failed)
        })
    })?;
    let end = || {
        refresh_index(base, &root, copies, &entries)?;
        let (mut notes, _) = Notes::open(&dir, |_| false)?;
        entries
            .iter()
            .filter_map(|(path, it)| Some(Record::of(path, it.base.clone()?)))
            .for_each(|it| notes.add(&it));
        base.is_marked().then(Record::marked).iter().for_each(|it| notes.add(it));
        notes.save()?;
        let whiteout = FileState { kind: FileKind::Device.into(), ..FileState::default() };
        let placed = entries.into_iter().filter(|(_, it)| it.is_placed);
        let placed =
            Vec::from_iter(placed.map(|(path, it)| (path, it.tip.unwrap_or_else(|| whiteout.clone()))));
        for (path, state) in placed.iter().rev().filter(|(_, it)| it.is_dir()) {
            finish(open_dir(&root, path)?, state)?;
        }
        Snapshot::write(&create(&*dir, SNAPSHOT)?, placed, &[])?;
        create(&*dir, BENEATH)?.write_all(beneath.as_bytes())?;
        Ok(fs::renameat_with(layers, &draft, layers, name, fs::RenameFlags::NOREPLACE)?)
    };
    end().map_err(&failed)
}

impl Entry {
    /// Makes an entry that is no directory.
    fn place(&mut self, base: &Base, root: &Root, path: &Path, locate: &Locate) -> Result<()> {
        let failed = cannot_use("make the fork's layer");
        let tip = match &mut self.tip {
            _ if !self.is_placed => return Ok(()),
            Some(tip) if tip.is_dir() => return Ok(()),
            Some(tip) => tip,
            None if root.stat(split(path).0).is_ok_and(|it| it.is_dir()) => {
                return make_whiteout(root, path).map_err(failed);
            }
            // Beneath a whiteout or a file there is nothing to hide.
            None => return Ok(()),
        };
        let dir = parent(root, path).map_err(&failed)?;
        if link(base, path, tip, &dir) {
            return Ok(());
        }
        let needs_source = tip.is_file() || (tip.has_content() && tip.content.is_empty());
        let source =
            needs_source.then(|| locate(path, tip).ok_or_else(|| changed_meanwhile(path))).transpose()?;
        copy(path, tip, source, &dir).map_err(failed)
    }

    fn keep_base(&mut self, store: &Store, path: &Path, locate: &Locate) -> io::Result<()> {
        let Some(Origin::Was(was)) = &mut self.base else { return Ok(()) };
        match self.tip.as_ref().filter(|tip| self.is_placed && tip.has_content_of(was)) {
            Some(tip) => was.content.clone_from(&tip.content),
            None if was.content.is_empty() || is_home(path) => {}
            None => {
                locate(path, was).iter().try_for_each(|from| content::keep_again(store, path, from, was))?
            }
        }
        Ok(())
    }
}

/// Shares a file with the parent's own layer, so that a chain of forks keeps it once. Says whether it could.
fn link(base: &Base, path: &Path, tip: &FileState, dir: &OwnedFd) -> bool {
    let Some(inherited) = base.view.inherited.as_ref().filter(|_| tip.is_file()) else { return false };
    let is_it = |it: FileState| it.is_like(tip) && it.modified_ns == tip.modified_ns;
    inherited.snapshot.get(path).is_ok_and(|it| it.is_some_and(is_it))
        && parent(&inherited.root, path)
            .is_ok_and(|from| fs::linkat(from, split(path).1, dir, split(path).1, AtFlags::empty()).is_ok())
}

fn copy(path: &Path, tip: &mut FileState, source: Option<Location>, dir: &OwnedFd) -> io::Result<()> {
    let name = split(path).1;
    match (tip.kind(), source) {
        (FileKind::File, Some((root, at))) => {
            let (file, copy): (File, _) = (root.open_to_read(&at)?, create(dir, name)?);
            tip.size = Meta::of(&file)?.size;
            let hash = clone_or_copy(&file, tip.size, &copy)?;
            tip.content = content::of_copy(&copy, path, tip.size, hash);
            return finish(&copy, tip);
        }
        (FileKind::Fifo, _) => fs::mknodat(dir, name, FileType::Fifo, Mode::from_raw_mode(tip.mode), 0)?,
        (_, source) => {
            if let Some((root, at)) = source {
                tip.content = root.read_link(&at).map_err(|it| io::Error::other(it.message))?;
            }
            fs::symlinkat(&tip.content[..], dir, name)?;
        }
    }
    Ok(fs::utimensat(dir, name, &modified_at(tip.modified_ns), AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Gives git's index the stat data of the pinned layer's copies, if it has that of another layer's. Otherwise each fork's
/// first `git status` would read every file.
fn refresh_index(base: &Base, root: &Root, copies: &Root, entries: &[(PathBuf, Entry)]) -> io::Result<()> {
    let placed = |path: &Path| {
        entries
            .binary_search_by(|it| it.0.as_path().cmp(path))
            .ok()
            .map(|at| &entries[at].1)
            .filter(|it| it.is_placed)
    };
    let path = base.view.own_git.join("index");
    let Some(state) = placed(&path).and_then(|it| it.tip.as_ref()).filter(|_| !base.view.is_pinned) else {
        return Ok(());
    };
    let copy_of = |name: &[u8]| {
        let path = Some(as_path(name)).filter(|it| placed(it).is_none())?;
        base.view.merged.stat(path).ok().zip(copies.stat(path).ok())
    };
    let refreshed =
        root.read(&path, index::MAX_INDEX).and_then(|it| index::restat(&it, state.modified_ns, copy_of));
    refreshed.map_or(Ok(()), |bytes| replace_index(root, &path, &bytes, state))
}

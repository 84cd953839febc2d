//! Makes a frozen layer: a copy of what people edit in the workspace, which its branches share.
//!
//! | in a layer | is |
//! | --- | --- |
//! | `tree` | the copies |
//! | `tree-seal` | a whiteout under each frozen directory that has nothing live beneath it, which ends a lookup there |
//! | `git`, `git-seal` | the same for a git directory outside the workspace |
//! | `home-…`, `home-….stamp` | in a pinned one, the workspace's changes to its `image` |
//! | `snapshot` | what the originals were, and which paths were left live |
//!
//! Whiteouts stand in for opaque xattrs, which under root's overlay only root could set.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, FileKind, Result};
use execd_tree::parallel::in_batches;
use execd_tree::path::{as_path, show, split};
use execd_tree::snapshot::{FileState, Snapshot};
use execd_tree::{Meta, READ, Root, beneath, clone_or_copy, modified_at};
use rustix::fs::{self, AtFlags, FileType, Mode, ResolveFlags};

use super::files::{create, finish, make_dir, make_whiteout, open_dir, parent, replace_index};
use super::{cannot_use, image};
use crate::committer::apply::Meter;
use crate::committer::capture::workspace::{BUDGET, Capture, Found, Size, Uncopied};
use crate::committer::content;
use crate::committer::repository::TRANSIENT;
use crate::committer::view::{View, is_stable};
use crate::git::{GIT, in_git_directory, index};

pub(super) const SNAPSHOT: &str = "snapshot";
const COPIES: [&str; 2] = ["tree", "git"];
const SEALS: [&str; 2] = ["tree-seal", "git-seal"];

/// The copies and the snapshot of the layer `name`.
pub(in crate::committer) fn open(layers: &Root, name: &str) -> io::Result<(Root, Snapshot)> {
    let snapshot = Snapshot::open(layers.open_to_read(&Path::new(name).join(SNAPSHOT))?)?;
    Ok((open_pair(layers, name.as_ref(), COPIES)?, snapshot))
}

fn open_pair(layers: &Root, layer: &Path, names: [&str; 2]) -> io::Result<Root> {
    let [tree, git] = names.map(|it| open_dir(layers, layer.join(it)));
    let mut root = Root::from(tree?);
    git.into_iter().for_each(|git| root.graft(GIT, git.into()));
    Ok(root)
}

/// Whether following this many changes would take about as long as freezing anew, for each later branch.
pub(in crate::committer) fn is_outdated(frozen_paths: u64, changes: usize) -> bool {
    changes as u64 > 32 + frozen_paths / 40
}

/// Makes the layer `name`. It has that name only once it is whole.
pub(in crate::committer) fn make(
    view: &View,
    layers: &Root,
    name: &str,
    pinned: bool,
    meter: &Meter,
) -> Result<()> {
    meter.start(0);
    let captured = Capture::new(view, None, None, &|_, _| pinned).run(&[PathBuf::new()])?;
    let is_needed = |path: &Path| pinned || view.workspace.stat(path).is_ok_and(|it| !view.can_copy_up(it));
    if let Some((path, _)) =
        captured.uncopied.iter().find(|it| it.1 == Uncopied::PastBudget && is_needed(&it.0))
    {
        let (what, next) = match pinned {
            true => {
                ("the whole workspace", "Make a branch that is not pinned, or move large ignored trees away.")
            }
            false => (
                "what has another owner or group",
                "Give its large ignored trees your own, with chown or chgrp.",
            ),
        };
        let (Size { paths, bytes }, path) = (BUDGET, show(path));
        let message = format_args!(
            "the branch needs a copy of {what}, which passes {paths} paths or {bytes} bytes at {path}"
        );
        return Err(Error::new(Code::TooLarge, message, next));
    }
    let in_root = if pinned { image::Changes::list(view)? } else { None };
    meter.start(captured.found.len());
    let uncopied = captured.uncopied.into_iter().map(|it| it.0).collect();
    let draft = PathBuf::from(format!("{name}.new"));
    let built = build(view, layers, &draft, captured.found, uncopied, pinned, meter);
    built
        .and_then(|()| in_root.map_or(Ok(()), |it| it.copy(layers, &draft)))
        .and_then(|()| Ok(fs::renameat_with(layers, &draft, layers, name, fs::RenameFlags::NOREPLACE)?))
        .map_err(cannot_use("copy the workspace"))
}

/// One entry of a new layer.
struct Copy {
    path: PathBuf,
    /// `None` if it vanished before it was copied. The follow that comes next takes whatever is there then.
    original: Option<(Meta, FileState)>,
    copy: Option<Meta>,
}

fn build(
    view: &View,
    layers: &Root,
    draft: &Path,
    found: Vec<Found>,
    mut live: Vec<PathBuf>,
    pinned: bool,
    meter: &Meter,
) -> io::Result<()> {
    let count = if view.is_top(GIT.as_ref()) { 2 } else { 1 };
    let parts = COPIES[..count].iter().chain(&SEALS[..count]).map(|it| draft.join(it));
    [draft.into()].into_iter().chain(parts).try_for_each(|dir| fs::mkdirat(layers, dir, Mode::RWXU))?;
    let frozen = open_pair(layers, draft, COPIES)?;

    let entry = |it: Found| Copy { path: it.path, original: it.now.map(|it| (it, it.into())), copy: None };
    let (dirs, mut others): (Vec<_>, Vec<_>) = found.into_iter().map(entry).partition(Copy::is_dir);
    for dir in &dirs {
        make_dir(&frozen, &dir.path)?;
        meter.count();
    }
    in_batches(&mut others, |batch| {
        batch.chunk_by_mut(|a, b| a.path.parent() == b.path.parent()).try_for_each(|siblings| {
            let (from, to) =
                (parent(&view.workspace, &siblings[0].path), parent(&frozen, &siblings[0].path)?);
            siblings.iter_mut().try_for_each(|it| {
                meter.count();
                it.make(from.as_ref().ok(), &to)
            })
        })
    })?;
    refresh_index(view, &frozen, &others)?;

    let mut entries = Vec::new();
    if pinned {
        entries = stand_ins(view, &frozen, std::mem::take(&mut live))?;
    } else {
        seal(view, &frozen, &open_pair(layers, draft, SEALS)?, &dirs, &live)?;
    }
    for Copy { path, original, .. } in dirs.iter().rev() {
        let dir = open_dir(&frozen, path)?;
        original.iter().try_for_each(|(_, state)| finish(&dir, state))?;
    }
    entries.extend(dirs.into_iter().chain(others).filter_map(|it| Some((it.path, it.original?.1))));
    Snapshot::write(&create(layers, draft.join(SNAPSHOT))?, entries, &live)
}

/// Copies an entry that is no directory, from one open directory to another. Says whether it could be read.
pub(super) fn copy_entry(path: &Path, meta: Meta, from: &OwnedFd, to: &OwnedFd) -> io::Result<bool> {
    let mut entry = Copy { path: path.into(), original: Some((meta, meta.into())), copy: None };
    entry.make(Some(from), to).map(|()| entry.copy.is_some())
}

impl Copy {
    fn is_dir(&self) -> bool {
        self.original.as_ref().is_some_and(|it| it.0.is_dir())
    }

    /// Copies an entry that is no directory, from one open directory to another.
    fn make(&mut self, from: Option<&OwnedFd>, to: &OwnedFd) -> io::Result<()> {
        let (Some((meta, mut state)), Some(from)) = (self.original.take(), from) else { return Ok(()) };
        let name = split(&self.path).1;
        if !is_stable(state.changed_ns) {
            state.changed_ns = 0;
        }
        match meta.kind {
            FileKind::Symlink => {
                let Ok(target) = fs::readlinkat(from, name, Vec::new()) else { return Ok(()) };
                fs::symlinkat(&target, to, name)?;
                state.content = target.into_bytes();
            }
            FileKind::Fifo => fs::mknodat(to, name, FileType::Fifo, Mode::from_raw_mode(state.mode), 0)?,
            _ => {
                let Ok(file) = beneath(from, name.as_ref(), READ, ResolveFlags::NO_SYMLINKS) else {
                    return Ok(());
                };
                let copy = create(to, name)?;
                match clone_or_copy(&file.into(), meta.size, &copy) {
                    Ok(hash) => state.content = content::of_copy(&copy, &self.path, meta.size, hash),
                    // It has shrunk, or is no longer a file.
                    Err(_) if Meta::at(from, name).map(|it| it.version()) != Ok(meta.version()) => {
                        return Ok(fs::unlinkat(to, name, AtFlags::empty())?);
                    }
                    Err(error) => return Err(error),
                }
                finish(&copy, &state)?;
            }
        }
        if meta.kind != FileKind::File {
            fs::utimensat(to, name, &modified_at(meta.modified_ns), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        (self.original, self.copy) = (Some((meta, state)), Some(Meta::at(to, name)?));
        Ok(())
    }
}

/// Gives git's index the stat data of the copies. Otherwise each branch's first `git status` would read every file.
fn refresh_index(view: &View, frozen: &Root, copies: &[Copy]) -> io::Result<()> {
    let pairs = copies.iter().filter_map(|it| Some((it.path.as_os_str(), (it.original.as_ref()?, it.copy?))));
    let (pairs, path) = (pairs.collect::<HashMap<_, _>>(), view.own_git.join("index"));
    let copy_of =
        |name: &[u8]| pairs.get(as_path(name).as_os_str()).map(|(original, copy)| (original.0, *copy));
    let Some(((original, state), _)) = pairs.get(path.as_os_str()) else { return Ok(()) };
    let refreshed =
        frozen.read(&path, index::MAX_INDEX).and_then(|it| index::restat(&it, original.modified_ns, copy_of));
    refreshed.map_or(Ok(()), |bytes| replace_index(frozen, &path, &bytes, state))
}

/// Shuts the live layer out of every frozen directory that has nothing live beneath it.
fn seal(view: &View, frozen: &Root, seals: &Root, dirs: &[Copy], live: &[PathBuf]) -> io::Result<()> {
    let mut open: BTreeSet<&Path> = live.iter().flat_map(|it| it.ancestors().skip(1)).collect();
    open.extend(view.tops.iter().filter(|it| !crate::committer::home::is_home(it)).map(PathBuf::as_path));
    let whiteout = |path: &Path| match make_whiteout(seals, path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    };
    for Copy { path, .. } in dirs.iter().filter(|it| open.contains(split(&it.path).0)) {
        match open.contains(&**path) {
            true => make_dir(seals, path)?,
            false => whiteout(path)?,
        }
    }
    // The owner's locks and merges must not show through.
    let is_git = |dir: &&&Path| in_git_directory(&dir.join("HEAD")) && frozen.stat(&dir.join("HEAD")).is_ok();
    open.iter()
        .filter(is_git)
        .try_for_each(|dir| TRANSIENT.iter().try_for_each(|name| whiteout(&dir.join(name))))
}

/// A pinned layer gets an empty entry for each one that is hidden or unreadable, lest git take it for deleted. It also
/// gets the `.git` file that an outside git directory stands for.
fn stand_ins(view: &View, frozen: &Root, paths: Vec<PathBuf>) -> io::Result<Vec<(PathBuf, FileState)>> {
    if let Ok(pointer) = beneath(&*view.workspace, GIT.as_ref(), READ, ResolveFlags::NO_SYMLINKS)
        && view.is_top(GIT.as_ref())
        && let Some(text) = execd_tree::data::read_whole(&pointer.into(), crate::git::MAX_POINTER)
    {
        create(frozen, GIT)?.write_all(&text)?;
    }
    let make = |path: PathBuf| {
        let (dir, name) = (parent(frozen, &path)?, split(&path).1);
        match view.workspace.stat(&path).is_ok_and(|it| it.is_dir()) {
            true => fs::mkdirat(&dir, name, Mode::RWXU)?,
            false => fs::fchmod(create(&dir, name)?, Mode::empty())?,
        }
        let state = Meta::at(dir, name)?.into();
        Ok((path, state))
    };
    paths.into_iter().map(make).collect()
}

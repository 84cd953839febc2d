//! The three trees of a merge, as `repository` reads them.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use execd_proto::{Code, Error, FileKind, Result};
use execd_tree::errors::{changed_meanwhile, os_error, path_error, too_large};
use execd_tree::parallel::lock;
use execd_tree::path::{show, split};
use execd_tree::snapshot::Origin;
use execd_tree::{Meta, Root};
use rustix::io::Errno;

use super::{Delta, Fate, Item, Plan};
use crate::committer::base::Base;
use crate::committer::repository::{Direction, Merge, Role, Side, role};
use crate::git::in_git_directory;
use crate::git::index::MAX_INDEX;

/// What was at each path of the target when it was read.
#[derive(Default)]
pub(in crate::committer) struct Seen(pub HashMap<PathBuf, Option<Meta>>);

impl Seen {
    /// Together with git's locks, this makes each write a compare-and-swap.
    pub fn check(&self, target: &Root) -> Result<()> {
        let version = |it: Option<Meta>| it.filter(|it| !it.is_dir()).map(|it| it.version());
        self.0.iter().try_for_each(|(path, seen)| match version(target.look(path)?) == version(*seen) {
            true => Ok(()),
            false => Err(changed_meanwhile(path)),
        })
    }
}

/// Calls `work` with the git state of a plan's trees.
pub(in crate::committer) fn with<T>(
    base: &Base,
    plan: &Plan,
    work: impl FnOnce(Merge) -> Result<T>,
) -> Result<(T, Seen)> {
    let in_git = plan.items.values().filter(|it| !it.is_implied && in_git_directory(&it.delta.path));
    let deltas: BTreeMap<&Path, &Delta> = in_git.map(|it| (&*it.delta.path, &it.delta)).collect();
    let is_wanted =
        |it: &&Item| it.fate == Fate::Git || (it.is_written() && role(&it.delta.path) == Role::Object);
    let paths = plan.items.values().filter(is_wanted).map(|it| it.delta.path.clone());
    let (paths, direction) = (paths.collect::<Vec<_>>(), plan.direction);
    // An undo's base is not the branch's, but the workspace as the commit left it. An import's has no other
    // paths than those of its deltas.
    let rest: &dyn Side =
        if matches!(direction, Direction::Undo { .. } | Direction::Import) { &*plan.target } else { base };
    let [old, new] = [false, true].map(|is_source| Changed { base, deltas: &deltas, rest, is_source });
    let target = Target::new(&plan.target);
    let done = work(Merge { base: &old, source: &new, target: &target, paths: &paths, direction })?;
    Ok((done, target.into_seen()))
}

impl Side for Root {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        match self.look(path)?.filter(|it| it.kind == FileKind::File) {
            Some(meta) if meta.size > MAX_INDEX => Err(too_large(path, meta.size, MAX_INDEX)),
            Some(_) => match Root::read(self, path, MAX_INDEX) {
                None if self.look(path)?.is_some() => Err(os_error("read", path, Errno::ACCESS)),
                bytes => Ok(bytes),
            },
            None => Ok(None),
        }
    }

    fn list(&self, dir: &Path) -> Result<Vec<(OsString, bool)>> {
        let entry = |path: PathBuf| Some((split(&path).1.into(), self.stat(&path).ok()?.is_dir()));
        Ok(self.children(dir)?.into_iter().filter_map(entry).collect())
    }
}

/// A tree that notes what was read of it.
pub(in crate::committer) struct Target<'a> {
    root: &'a Root,
    seen: Mutex<Seen>,
}

impl<'a> Target<'a> {
    pub fn new(root: &'a Root) -> Self {
        Self { root, seen: Mutex::default() }
    }

    pub fn into_seen(self) -> Seen {
        std::mem::take(&mut *lock(&self.seen))
    }
}

impl Side for Target<'_> {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let found = self.root.look(path)?;
        lock(&self.seen).0.entry(path.into()).or_insert(found);
        Side::read(self.root, path)
    }

    fn list(&self, dir: &Path) -> Result<Vec<(OsString, bool)>> {
        self.root.list(dir)
    }
}

impl Side for Base {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        match self.get(path)? {
            Some(origin) => recorded(self, path, &origin),
            None => Side::read(&*self.view.workspace, path),
        }
    }

    fn list(&self, dir: &Path) -> Result<Vec<(OsString, bool)>> {
        let mut entries = BTreeMap::new();
        if self.is_live(dir) {
            entries.extend(self.view.workspace.list(dir)?);
            entries.retain(|name, _| self.get(&dir.join(name)) != Ok(Some(Origin::Absent)));
        }
        for (name, state) in self.children(dir)? {
            let is_dir = entries.entry(name).or_default();
            *is_dir = state.is_dir() || (*is_dir && state.kind() == FileKind::Unspecified);
        }
        Ok(entries.into_iter().collect())
    }
}

fn recorded(base: &Base, path: &Path, origin: &Origin) -> Result<Option<Vec<u8>>> {
    let unknown = || -> Error {
        let message = format_args!("{} has changed, and what it held before is not known", show(path));
        path_error(Code::Conflict, path, message, "Commit only other paths, or abort the branch.")
    };
    match origin {
        Origin::Was(was) if was.is_file() => base.content(path, was, MAX_INDEX).map(Some).ok_or_else(unknown),
        Origin::Unknown if !base.view.workspace.stat(path).is_ok_and(|it| it.is_dir()) => Err(unknown()),
        _ => Ok(None),
    }
}

/// One side of some deltas, laid over another tree.
struct Changed<'a> {
    base: &'a Base,
    deltas: &'a BTreeMap<&'a Path, &'a Delta>,
    rest: &'a dyn Side,
    is_source: bool,
}

impl Side for Changed<'_> {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        match self.deltas.get(path) {
            None => self.rest.read(path),
            Some(delta) if !self.is_source => recorded(self.base, path, &delta.base),
            Some(Delta { new: Some(new), source, .. }) if new.is_file() => Side::read(&*source.0, &source.1),
            Some(_) => Ok(None),
        }
    }

    fn list(&self, dir: &Path) -> Result<Vec<(OsString, bool)>> {
        let mut entries: BTreeMap<_, _> = self.rest.list(dir)?.into_iter().collect();
        let beneath = self.deltas.range(dir..).take_while(|(path, _)| path.starts_with(dir));
        for (path, delta) in beneath.filter(|(path, _)| path.parent() == Some(dir)) {
            match if self.is_source { delta.new.as_ref() } else { delta.base.state() } {
                Some(state) => _ = entries.insert(split(path).1.into(), state.is_dir()),
                None if !self.is_source && delta.base == Origin::Unknown => {}
                None => _ = entries.remove(split(path).1),
            }
        }
        Ok(entries.into_iter().collect())
    }
}

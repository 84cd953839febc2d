//! Reading one thing from all three sides of a merge.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, Result};

use super::{Direction, Merge, Role, Side, Write, role};

/// The most that one merge reads of git's files, or of one answer from git.
pub(in crate::committer) const MAX_BYTES: u64 = 1 << 30;
/// What a name counts for against [`MAX_BYTES`], besides its length.
pub(super) const NAME_COST: usize = 256;

pub(super) type Files = BTreeMap<PathBuf, Vec<u8>>;

/// What each side holds.
#[derive(Clone)]
pub(super) struct Three<T> {
    /// `None` if it is unknown, which counts as a change on both sides.
    pub base: Option<T>,
    pub source: T,
    pub target: T,
}

impl<T> Three<T> {
    pub fn map<'a, U>(&'a self, mut each: impl FnMut(&'a T) -> U) -> Three<U> {
        Three {
            base: self.base.as_ref().map(&mut each),
            source: each(&self.source),
            target: each(&self.target),
        }
    }

    /// The branch's and the workspace's. In an undo, the earlier state stands for the branch.
    pub fn by_owner(&self, direction: Direction) -> (&T, &T) {
        if direction.is_into_branch() { (&self.target, &self.source) } else { (&self.source, &self.target) }
    }
}

impl<T: PartialEq> Three<T> {
    pub fn was(&self, value: &T) -> bool {
        self.base.as_ref() == Some(value)
    }

    pub fn source_changed(&self) -> bool {
        !self.was(&self.source)
    }

    pub fn target_changed(&self) -> bool {
        !self.was(&self.target)
    }

    /// Whether the source has a change that the target lacks.
    pub fn is_pending(&self) -> bool {
        self.source_changed() && self.source != self.target
    }

    /// The merged value, unless both sides changed it differently.
    pub fn merged(&self) -> Option<&T> {
        if self.is_pending() { (!self.target_changed()).then_some(&self.source) } else { Some(&self.target) }
    }
}

impl Three<Files> {
    /// What makes the target's files the source's.
    pub fn into_writes(self) -> Vec<Write> {
        let gone = self.target.keys().filter(|it| !self.source.contains_key(*it));
        let mut writes: Vec<_> = gone.map(|it| (it.clone(), None)).collect();
        let new = self.source.into_iter().filter(|(path, bytes)| self.target.get(path) != Some(bytes));
        writes.extend(new.map(|(path, bytes)| (path, Some(bytes))));
        writes
    }
}

pub(super) struct Sides<'a> {
    pub merge: Merge<'a>,
    changed: HashSet<&'a Path>,
    spent: Cell<u64>,
}

impl<'a> Sides<'a> {
    pub fn new(merge: Merge<'a>) -> Self {
        Self { merge, changed: merge.paths.iter().map(PathBuf::as_path).collect(), spent: Cell::new(0) }
    }

    /// Whether the source may differ from the base.
    pub fn is_changed(&self, path: &Path) -> bool {
        self.changed.contains(path)
    }

    pub fn read(&self, path: &Path) -> Result<Three<Option<Vec<u8>>>> {
        self.read_with(path, self.is_changed(path))
    }

    /// Without `from_base`, the source stands for the base.
    pub fn read_with(&self, path: &Path, from_base: bool) -> Result<Three<Option<Vec<u8>>>> {
        let (source, target) = (self.file(self.merge.source, path)?, self.file(self.merge.target, path)?);
        let base = match from_base.then(|| self.file(self.merge.base, path)) {
            None => Some(source.clone()),
            Some(Err(error)) if error.is(Code::Conflict) => None,
            Some(read) => Some(read?),
        };
        Ok(Three { base, source, target })
    }

    pub fn read_all(&self, paths: impl IntoIterator<Item = PathBuf>) -> Result<Three<Files>> {
        let mut all = Three { base: Some(Files::new()), source: Files::new(), target: Files::new() };
        for path in paths {
            let file = self.read(&path)?;
            let named = |bytes: Option<Vec<u8>>| Some((path.clone(), bytes?));
            all.source.extend(named(file.source));
            all.target.extend(named(file.target));
            match (&mut all.base, file.base) {
                (Some(base), Some(bytes)) => base.extend(named(bytes)),
                _ => all.base = None,
            }
        }
        Ok(all)
    }

    pub fn file(&self, side: &dyn Side, path: &Path) -> Result<Option<Vec<u8>>> {
        let bytes = side.read(path)?;
        self.spend(bytes.as_ref().map_or(0, Vec::len)).map(|()| bytes)
    }

    /// The paths beneath `dir` that `wanted` accepts with their parents, each with whether it is a directory.
    pub fn walk(
        &self,
        side: &dyn Side,
        dir: &Path,
        wanted: impl Fn(&Path) -> bool,
    ) -> Result<Vec<(PathBuf, bool)>> {
        let (mut found, mut ahead) = (Vec::new(), vec![dir.to_owned()]);
        while let Some(dir) = ahead.pop() {
            let entries = side.list(&dir)?.into_iter().map(|(name, is_dir)| (dir.join(name), is_dir));
            for (path, is_dir) in entries.filter(|(path, _)| wanted(path)) {
                self.spend(path.as_os_str().len() + NAME_COST)?;
                ahead.extend(is_dir.then(|| path.clone()));
                found.push((path, is_dir));
            }
        }
        Ok(found)
    }

    pub fn spend(&self, bytes: usize) -> Result<()> {
        self.spent.set(self.spent.get() + bytes as u64);
        if self.spent.get() > MAX_BYTES { Err(too_large()) } else { Ok(()) }
    }

    /// Adds the removal of directories that stand in a new file's way, and of those that deletions leave empty.
    pub fn clear_directories(&self, writes: &mut BTreeMap<PathBuf, Option<Vec<u8>>>) -> Result<()> {
        let (mut emptied, mut in_the_way) = (BTreeSet::new(), Vec::new());
        for (path, bytes) in writes.iter().filter(|(path, _)| role(path) == Role::State) {
            if bytes.is_some() {
                in_the_way.extend(self.walk(self.merge.target, path, |_| true)?);
            } else {
                emptied.extend(
                    path.ancestors().skip(1).take_while(|it| role(it) == Role::State).map(PathBuf::from),
                );
            }
        }
        writes.extend(in_the_way.into_iter().map(|(path, _)| (path, None)));
        // Children before their parents.
        for dir in emptied.into_iter().rev() {
            let mut beneath = writes.range(dir.clone()..).take_while(|(path, _)| path.starts_with(&dir));
            if beneath.all(|(_, bytes)| bytes.is_none())
                && self.merge.source.list(&dir)?.is_empty()
                && self.merge.target.list(&dir)?.iter().all(|(name, _)| writes.contains_key(&dir.join(name)))
            {
                writes.insert(dir, None);
            }
        }
        Ok(())
    }
}

pub(super) fn too_large() -> Error {
    let message = format_args!("merging git's state would take more than {MAX_BYTES} bytes");
    Error::new(Code::TooLarge, message, "Commit only paths outside the git directory, and push the commits.")
}

//! Sees to it that nothing in the target names an object that it lacks.
//!
//! A branch does not store an object that it sees in the workspace, and the owner's `git gc` may prune that later.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use execd_proto::Result;
use rustix::fs::OFlags;

use super::refs::short;
use super::scratch::{Answer, Scratch, failed, listed};
use super::sides::{MAX_BYTES, too_large};
use super::{Direction, Repository, Role};
use crate::git::read_start;

/// How many ids are tried one by one, once some of them are known to be incomplete.
const MAX_SINGLY: usize = 64;

impl Scratch {
    /// Those of `ids` that are in the object store `store`.
    pub fn present<'a>(
        &self,
        store: &str,
        ids: impl IntoIterator<Item = &'a String>,
    ) -> Result<BTreeSet<String>> {
        let mut git = self.command("cat-file --batch-check=%(objectname) --buffer");
        let answer = self.run(git.env("GIT_OBJECT_DIRECTORY", self.path(store)), &listed(ids))?.output()?;
        Ok(String::from_utf8_lossy(&answer)
            .lines()
            .filter(|it| !it.contains(' '))
            .map(String::from)
            .collect())
    }

    /// All that `tips` reach and `known` do not, or `None` if any of that is missing.
    pub fn reachable<'a>(
        &self,
        tips: impl IntoIterator<Item = &'a String>,
        known: &BTreeSet<String>,
    ) -> Result<Option<Vec<String>>> {
        let answer = self.walk("--objects --no-object-names", tips, known)?;
        answer.is_ok().then(|| answer.ids()).transpose()
    }

    /// Runs `rev-list` with `options`, from `tips` down to `known`.
    pub fn walk<'a>(
        &self,
        options: &str,
        tips: impl IntoIterator<Item = &'a String>,
        known: &BTreeSet<String>,
    ) -> Result<Answer> {
        // A partial clone may lack what its remote has promised, and nothing else. With `--missing`, git fetches nothing.
        let walk = match self.is_partial {
            true => "-c remote.origin.promisor=true rev-list --missing=allow-promisor",
            false => "rev-list",
        };
        let range = listed(tips.into_iter().cloned().chain(known.iter().map(|it| format!("^{it}"))));
        self.ask(&format!("{walk} {options} --stdin"), &range)
    }
}

impl Repository<'_> {
    /// The id of no object, by the hash that the target uses.
    pub(super) fn null_id(&self) -> Result<String> {
        let config =
            self.sides.file(self.sides.merge.target, &self.common.join("config"))?.unwrap_or_default();
        Ok("0".repeat(if memchr::memmem::find(&config, b"objectformat = sha256").is_some() {
            64
        } else {
            40
        }))
    }

    /// `like` is any id in this repository, and tells which hash it uses.
    pub(super) fn scratch(&self, like: &str) -> Result<&Scratch> {
        if let Some(scratch) = self.scratch.get() {
            return Ok(scratch);
        }
        let path = self.common.join("shallow");
        let old = self.sides.file(self.sides.merge.target, &path)?;
        let shallow = self.writes.get(&path).unwrap_or(&old).as_deref();
        let scratch = Scratch::new(self.git, self.common, like, shallow).map_err(failed)?;
        Ok(self.scratch.get_or_init(|| scratch))
    }

    /// Notes that `file` will name an object of the source's.
    pub(super) fn bring(&mut self, id: &str, file: &Path) {
        if self.direction.checks_objects() && !self.known.contains(id) {
            self.needed.entry(id.into()).or_insert_with(|| file.into());
        }
    }

    /// Those of `ids` that can be brought with all that they reach.
    pub(super) fn intact(&self, mut ids: BTreeSet<String>) -> Result<BTreeSet<String>> {
        let doubted: Vec<_> =
            ids.extract_if(.., |it| !self.known.contains(it) && !self.needed.contains_key(it)).collect();
        let Some(like) = doubted.first().filter(|_| self.direction.checks_objects()) else {
            return Ok(ids.into_iter().chain(doubted).collect());
        };
        let git = self.scratch(like)?;
        let (known, present) = (git.present("objects", &self.known)?, git.present("objects", &doubted)?);
        if git.reachable(&present, &known)?.is_some() {
            return Ok(&ids | &present);
        }
        for id in present.into_iter().take(MAX_SINGLY) {
            ids.extend(git.reachable([&id], &known)?.map(|_| id.clone()));
        }
        Ok(ids)
    }

    /// Adds a pack of the needed objects that the target would lack, or a conflict if neither side has one of them.
    pub(super) fn supply_objects(&mut self) -> Result<()> {
        let Some((like, _)) = self.needed.first_key_value() else { return Ok(()) };
        let git = self.scratch(like)?;
        let known = git.present("objects", &self.known)?;
        let Some(mut lacking) = git.reachable(self.needed.keys(), &known)? else {
            let (id, file) = self.first_incomplete(git, &known)?;
            let way_on = match self.direction {
                Direction::Undo { .. } => "Take the change back with git.",
                _ => {
                    "In the branch, `git reset` to a commit that is whole, and add and commit the files again."
                }
            };
            let why = format_args!(
                "it needs {}, of which something is missing, as after `git gc --prune`",
                short(&id)
            );
            self.refuse(&file, why, way_on);
            return Ok(());
        };
        let loose = self.make_landed_store(git)?;
        lacking.retain(|it| !loose.contains(it));
        if !lacking.is_empty() {
            let present = git.present("landed", &lacking)?;
            lacking.retain(|it| !present.contains(it));
        }
        if lacking.is_empty() {
            return Ok(());
        }
        let name = format!("pack-{}", git.ask("pack-objects --quiet pack", &listed(lacking))?.id()?);
        let mut writes = Vec::new();
        // Git finds a pack by its index, so that comes second.
        for name in ["pack", "idx"].map(|kind| format!("{name}.{kind}")) {
            let bytes = read_start(&git.path(&name), OFlags::empty(), MAX_BYTES + 1).ok_or_else(too_large)?;
            self.sides.spend(bytes.len())?;
            writes.push((self.common.join("objects/pack").join(name), Some(bytes)));
        }
        self.outcome.writes.splice(..0, writes);
        Ok(())
    }

    /// One of the needed ids that does not have all that it reaches, found by halving.
    fn first_incomplete(&self, git: &Scratch, known: &BTreeSet<String>) -> Result<(String, PathBuf)> {
        let ids: Vec<_> = self.needed.keys().collect();
        let mut suspects = &ids[..];
        while suspects.len() > 1 {
            let (first, second) = suspects.split_at(suspects.len() / 2);
            suspects = if git.reachable(first.iter().copied(), known)?.is_none() { first } else { second };
        }
        Ok((suspects[0].clone(), self.needed[suspects[0]].clone()))
    }

    /// Makes the store `landed`, which shows what the target holds once the caller has added its objects. The loose
    /// ones among those are returned instead.
    fn make_landed_store(&self, git: &Scratch) -> Result<BTreeSet<String>> {
        let mut stores = vec![self.git.in_workspace(&self.common.join("objects"))];
        stores.extend(self.direction.is_into_branch().then(|| git.path("branch")));
        git.make_store("landed", &stores).map_err(failed)?;
        let mut loose = BTreeSet::new();
        let is_commit = matches!(self.direction, Direction::Commit { .. });
        for (path, place) in self.changed.iter().filter(|(_, it)| is_commit && it.role == Role::Object) {
            let (from, name) = (self.git.in_branch(path), place.name.strip_prefix("objects"));
            match name.ok().filter(|_| fs::symlink_metadata(&from).is_ok_and(|it| it.is_file())) {
                Some(name) if name.starts_with("pack") => {
                    symlink(from, git.path("landed").join(name)).map_err(failed)?
                }
                Some(name) => _ = loose.insert(name.to_string_lossy().replace('/', "")),
                None => {}
            }
        }
        Ok(loose)
    }
}

//! Takes back the agent's changes to a repository in which the owner has worked since, by value.
//!
//! Elsewhere git's files are put back as they were. Here that would not do: the owner's `git gc` moves a ref to another
//! file, and their `git add` changes the same index.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::Result;

use super::plan::{BOTH_IN_MERGED_STEPS, Conflict};
use crate::committer::history::Site;
use crate::committer::history::log::{By, Step};
use crate::committer::history::past::Past;
use crate::committer::merge::sides::{Seen, Target};
use crate::committer::repository::{self, Direction, Git, Merge, Role, Side, role};
use crate::git::{GIT, outermost_git};

#[derive(Default)]
pub(super) struct Merged {
    pub writes: Vec<repository::Write>,
    pub conflicts: BTreeMap<PathBuf, Conflict>,
    pub seen: Seen,
}

/// The git directories whose state the owner has changed after the agent.
pub(super) fn shared_with_owner(steps: &[Step]) -> BTreeSet<&Path> {
    let (mut agents, mut shared) = (BTreeSet::new(), BTreeSet::new());
    for step in steps {
        let of_state = || step.changes.iter().filter(|it| role(it.path()) == Role::State);
        let dirs = |by| of_state().filter(move |it| it.by() == by).filter_map(|it| outermost_git(it.path()));
        shared.extend(dirs(By::Owner).filter(|it| agents.contains(it)));
        agents.extend(dirs(By::Agent));
    }
    shared
}

/// Merges back the `wanted` paths of each run of the agent's steps, newest first.
pub(super) fn merge(
    site: &Arc<Site>,
    steps: &[Step],
    force: bool,
    wanted: impl Fn(&Path) -> bool,
) -> Result<Merged> {
    let (mut target, mut conflicts) =
        (Written { root: Target::new(&site.root), writes: BTreeMap::new() }, BTreeMap::new());
    let (own, workspace, workspace_git) = (site.own_git.clone(), site.path.clone(), site.path.join(GIT));
    let git = Git { own, branch: workspace.clone(), workspace, workspace_git, ..Git::default() };
    let is_owners = |step: &Step| step.changes.iter().any(|it| it.by() == By::Owner && wanted(it.path()));
    let mut end = steps.len();
    for run in steps.chunk_by(|a, b| !is_owners(a) && !is_owners(b)).rev() {
        let start = end - run.len();
        let own = Vec::from_iter(
            run.iter().flat_map(|it| &it.changes).filter(|it| it.by() != By::Owner && wanted(it.path())),
        );
        if let Some(mixed) = own.iter().find(|it| it.by() == By::Both && !force) {
            conflicts.insert(mixed.path().into(), (BOTH_IN_MERGED_STEPS.into(), None));
        }
        let paths = Vec::from_iter(BTreeSet::from_iter(own.iter().map(|it| it.path().to_owned())));
        if !paths.is_empty() && conflicts.is_empty() {
            let (base, mut source) =
                (Past::before(site, &steps[end..], &wanted), Past::before(site, &steps[end..], &wanted));
            source.states.extend(own.iter().rev().map(|it| (it.path().into(), it.before.clone())));
            let sides = Merge {
                base: &base,
                source: &source,
                target: &target,
                paths: &paths,
                direction: Direction::Rewind { force },
            };
            let outcome = repository::merge(&git, sides)?;
            conflicts.extend(outcome.conflicts.into_iter().map(|(path, why)| (path, (why, None))));
            target.writes.extend(outcome.writes);
        }
        end = start;
    }
    Ok(Merged { writes: target.writes.into_iter().collect(), conflicts, seen: target.root.into_seen() })
}

/// The tree as the merges so far would leave it.
struct Written<'a> {
    root: Target<'a>,
    writes: BTreeMap<PathBuf, Option<Vec<u8>>>,
}

impl Side for Written<'_> {
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        self.writes.get(path).map_or_else(|| self.root.read(path), |bytes| Ok(bytes.clone()))
    }

    fn list(&self, dir: &Path) -> Result<Vec<(OsString, bool)>> {
        let mut entries = BTreeMap::from_iter(self.root.list(dir)?);
        for (inner, bytes) in
            self.writes.iter().filter_map(|(path, it)| Some((path.strip_prefix(dir).ok()?, it)))
        {
            match (inner.iter().next(), inner.iter().count() > 1, bytes) {
                (Some(name), is_dir, Some(_)) => _ = entries.insert(name.into(), is_dir),
                (Some(name), false, None) => _ = entries.remove(name),
                _ => {}
            }
        }
        Ok(entries.into_iter().collect())
    }
}

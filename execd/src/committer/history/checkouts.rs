//! Tells the owner's work in another worktree from a command's, though both change one repository at the same time.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use execd_tree::path::as_path;

use super::Site;
use super::log::Change;
use crate::committer::repository::{Role, role};
use crate::git::{GIT, MAX_POINTER};

/// The names in a common git directory that all its worktrees use.
const REFS: [&str; 2] = ["refs", "logs/refs"];
const SHARED: [&str; 4] = ["packed-refs", "reftable", "shallow", "worktrees"];

/// Those of a step's paths that may have been changed from a worktree outside the workspace.
///
/// Work there writes that worktree's own state, which a command at most deletes. It may also have written any ref, except
/// a git branch that the workspace was on.
pub(super) fn changed_elsewhere(site: &Site, changes: &[Change]) -> HashSet<PathBuf> {
    let (common, mut paths) = (Path::new(GIT), HashSet::new());
    let in_git = Vec::from_iter(changes.iter().filter(|it| it.path().starts_with(GIT)));
    if site.base.is_some() || in_git.is_empty() {
        return paths;
    }
    let read = |path: &Path| site.root.read(path, MAX_POINTER).unwrap_or_default();
    let is_in = |path: &Path, names: &[&str]| names.iter().any(|it| path.starts_with(common.join(it)));
    let is_outside = |dir: &PathBuf| {
        let top = read(&dir.join("gitdir"));
        as_path(&top).is_absolute() && !as_path(&top).starts_with(&site.path)
    };
    let linked =
        site.root.children(&common.join("worktrees")).unwrap_or_default().into_iter().filter(is_outside);
    for dir in linked.chain((site.own_git != common).then(|| common.into())) {
        let is_its_own = |path: &Path| match dir == common {
            true => role(path) == Role::State && !is_in(path, &REFS) && !is_in(path, &SHARED),
            false => path.starts_with(&dir),
        };
        let own = || in_git.iter().filter(|it| is_its_own(it.path()));
        if own().any(|it| it.after.is_some()) {
            paths.extend(own().map(|it| it.path().to_owned()));
        }
    }
    if !paths.is_empty() {
        let head = site.own_git.join("HEAD");
        let earlier = in_git.iter().find(|it| it.path() == head).and_then(|it| it.before.as_ref());
        let heads =
            [read(&head), earlier.and_then(|it| site.content(&head, it, MAX_POINTER)).unwrap_or_default()];
        let names = heads.iter().filter_map(|it| Some(as_path(it.strip_prefix(b"ref: ")?.trim_ascii_end())));
        let ours = Vec::from_iter(names.flat_map(|it| [common.join(it), common.join("logs").join(it)]));
        let written = in_git.iter().filter(|it| it.after.is_some()).map(|it| it.path().to_owned());
        paths.extend(written.filter(|it| is_in(it, &REFS) && !ours.contains(it)));
    }
    paths
}

//! Tells the owner's work in another worktree from a command's, though both change one repository at the same time.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use execd_tree::path::as_path;

use super::Site;
use super::log::Change;
use crate::committer::repository::{Role, role};
use crate::git::{GIT, MAX_POINTER};

/// The names in a common git directory that all its worktrees use.
const SHARED: [&str; 6] = ["refs", "logs/refs", "packed-refs", "reftable", "shallow", "worktrees"];

/// Those of a step's paths that were changed from a worktree outside the workspace.
///
/// Work there writes that worktree's own state, and may move its git branch. A command only deletes those: with
/// `rm -r`, or by packing the ref.
pub(super) fn changed_elsewhere(site: &Site, changes: &[Change]) -> HashSet<PathBuf> {
    let (common, mut paths) = (Path::new(GIT), HashSet::new());
    let in_git = Vec::from_iter(changes.iter().filter(|it| it.path().starts_with(GIT)));
    if site.base.is_some() || in_git.is_empty() {
        return paths;
    }
    let read = |path: PathBuf| site.root.read(&path, MAX_POINTER).unwrap_or_default();
    let is_outside = |dir: &PathBuf| {
        let top = read(dir.join("gitdir"));
        as_path(&top).is_absolute() && !as_path(&top).starts_with(&site.path)
    };
    let linked =
        site.root.children(&common.join("worktrees")).unwrap_or_default().into_iter().filter(is_outside);
    for dir in linked.chain((site.own_git != common).then(|| common.into())) {
        let is_its_own = |path: &Path| match dir == common {
            true => role(path) == Role::State && !SHARED.iter().any(|it| path.starts_with(common.join(it))),
            false => path.starts_with(&dir),
        };
        if !in_git.iter().any(|it| it.after.is_some() && is_its_own(it.path())) {
            continue;
        }
        let head = read(dir.join("HEAD"));
        let name = head.strip_prefix(b"ref: ").map(|it| as_path(it.trim_ascii_end()));
        let is_its_ref = |path: &Path| {
            name.is_some_and(|it| path == common.join(it) || path == common.join("logs").join(it))
        };
        let its =
            in_git.iter().filter(|it| is_its_own(it.path()) || (it.after.is_some() && is_its_ref(it.path())));
        paths.extend(its.map(|it| it.path().to_owned()));
    }
    paths
}

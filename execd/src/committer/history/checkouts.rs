//! The part of a repository that belongs to its other worktrees. What changes there is the owner's, whenever it changes.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};

use execd_tree::path::as_path;

use super::Site;
use crate::committer::repository::{Role, role};
use crate::git::{GIT, MAX_POINTER};

/// The names in a common git directory that all its worktrees use.
const SHARED: [&str; 5] = ["refs", "logs/refs", "packed-refs", "reftable", "shallow"];

/// A function that says whether a path is the state of a worktree outside the workspace, or the git branch that it is on.
pub(super) fn of_others(site: &Site) -> impl Fn(&Path) -> bool + '_ {
    let (common, linked) = (Path::new(GIT), Path::new(GIT).join("worktrees"));
    let others = LazyCell::new(move || {
        let read = |path: PathBuf| site.root.read(&path, MAX_POINTER).unwrap_or_default();
        let is_outside = |dir: &PathBuf| {
            let top = read(dir.join("gitdir"));
            as_path(&top).is_absolute() && !as_path(&top).starts_with(&site.path)
        };
        let mut dirs = site.root.children(&common.join("worktrees")).unwrap_or_default();
        dirs.retain(is_outside);
        // A bare repository has a HEAD, but nothing checked out.
        let main = Some(common.to_owned())
            .filter(|it| *it != site.own_git && site.root.stat(&it.join("index")).is_ok());
        let heads = dirs.iter().chain(&main).map(|dir| read(dir.join("HEAD")));
        let names =
            heads.filter_map(|it| Some(as_path(it.strip_prefix(b"ref: ")?.trim_ascii_end()).to_owned()));
        let refs = Vec::from_iter(names.flat_map(|it| [common.join("logs").join(&it), common.join(it)]));
        [dirs, refs].concat()
    });
    move |path| {
        let is_of_main = || {
            let is_shared = SHARED.iter().any(|it| path.starts_with(common.join(it)));
            site.own_git != common && role(path) == Role::State && !is_shared && !path.starts_with(&linked)
        };
        site.base.is_none()
            && path.starts_with(GIT)
            && (is_of_main() || others.iter().any(|it| path.starts_with(it)))
    }
}

//! Which changes are to ignored files. The base decides, so that a branch cannot hide a change by adding a rule or by
//! `git rm --cached`.

use std::collections::{BTreeSet, HashSet};
use std::path::{Component, Path, PathBuf};

use execd_tree::path::as_path;

use super::{Files, Look};
use crate::committer::ignore::Ignore;
use crate::git::rules::MAX_IGNORE_FILE;
use crate::git::{GIT, MAX_POINTER, index};

/// For each change that is ignored and untracked, the outermost ignored path that it is, or is in. Outside a
/// repository nothing is ignored, since nothing says what is tracked.
pub(in crate::committer) fn tops(look: &Look) -> Vec<Option<&Path>> {
    let ignore = Ignore::new(|path| look.base.read(path, MAX_IGNORE_FILE));
    // What replaces an ignored file or directory must be ignored in its own right.
    let mut tops: Vec<_> = look.changes.iter().map(|it| ignore.top(&it.path, it.is_dir())).collect();
    let above: HashSet<_> = tops.iter().flatten().flat_map(|top| top.ancestors().skip(1)).collect();
    let checkouts: BTreeSet<_> = above.into_iter().filter(|dir| ignore.is_repository(dir)).collect();
    for top in &mut tops {
        top.take_if(|top| !top.ancestors().any(|dir| checkouts.contains(dir)));
    }
    let find = |path: &Path| look.changes.binary_search_by(|it| it.path.as_path().cmp(path)).ok();
    for checkout in checkouts {
        let Some(index) = index_of(&*look.base, checkout) else { continue };
        // What the branch adds with `git add -f` is shown too.
        for side in [&look.base].into_iter().chain(find(&index).map(|_| &look.branch)) {
            index::entries(&side.read(&index, index::MAX_INDEX).unwrap_or_default(), |entry| {
                if let Some(tracked) = find(&checkout.join(as_path(entry.path))) {
                    tops[tracked] = None;
                }
            });
        }
    }
    tops
}

fn index_of(base: &dyn Files, checkout: &Path) -> Option<PathBuf> {
    let git = checkout.join(GIT);
    let Some(pointer) = base.read(&git, MAX_POINTER) else { return Some(git.join("index")) };
    let dir = as_path(pointer.strip_prefix(b"gitdir: ")?.trim_ascii_end());
    let mut index = PathBuf::new();
    for part in checkout.join(dir).join("index").components() {
        match part {
            Component::Normal(name) => index.push(name),
            Component::ParentDir if index.pop() => {}
            _ => return None,
        }
    }
    Some(index)
}

//! The work on a branch that its workspace has come to have too, as by a partial commit. It is the owner's from then on.
//!
//! Taking it back would be a new change of the branch's, and its next commit would revert what the owner has accepted.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use execd_tree::path::as_path;
use execd_tree::snapshot::Origin;

use crate::committer::history::Site;
use crate::committer::history::coverage::is_same;
use crate::committer::history::log::{By, Step};

/// The steps, with each accepted change made the owner's, and the paths of those.
pub(super) fn hand_over<'a>(site: &Site, steps: &'a [Step]) -> (Cow<'a, [Step]>, Vec<PathBuf>) {
    let mut later = Cow::from(steps);
    let Some(base) = &site.base else { return (later, Vec::new()) };
    let moved: HashSet<&Path> = steps.iter().flat_map(|it| &it.base).map(|it| as_path(&it.path)).collect();
    // For each path, the last step that left it as the base has it now.
    let mut accepted = BTreeMap::new();
    for (at, step) in steps.iter().enumerate() {
        for change in step.changes.iter().filter(|it| it.by() != By::Owner && moved.contains(it.path())) {
            let is_in_base = |it: Origin| it != Origin::Unknown && is_same(it.state(), change.after.as_ref());
            if change.shows() && base.get(change.path()).ok().flatten().is_some_and(is_in_base) {
                accepted.insert(change.path(), at);
            }
        }
    }
    if !accepted.is_empty() {
        for (at, step) in later.to_mut().iter_mut().enumerate() {
            let changes =
                step.changes.iter_mut().filter(|it| accepted.get(it.path()).is_some_and(|last| at <= *last));
            changes.for_each(|it| it.set_by(By::Owner));
        }
    }
    (later, accepted.into_keys().map(PathBuf::from).collect())
}

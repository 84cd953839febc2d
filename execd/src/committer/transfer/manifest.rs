//! Names what crosses and what does not, in lists that fit a reply.

use std::path::Path;
use std::sync::Arc;

use execd_proto::left_out::Reason;
use execd_proto::{LeftOut, Manifest, Message, PathChange};
use execd_tree::path::encode;

use crate::committer::base::Base;
use crate::committer::changes::Change;
use crate::committer::home::{handed_on, is_home};
use crate::committer::merge::Delta;
use crate::committer::review::{self, Look};
use crate::paging::framed;

/// The room for each list.
pub(in crate::committer) const MAX_LIST_BYTES: usize = 24 << 10;

/// Sorted deltas as the review sees them, so that the same are ignored.
pub(super) fn look<'a>(base: &Arc<Base>, deltas: impl IntoIterator<Item = &'a Delta>) -> Look {
    let (changes, branch) = (deltas.into_iter().map(Change::from).collect(), base.view.merged.clone());
    Look { changes, digest: String::new(), hidden: 0, base: base.clone(), branch, home: Vec::new() }
}

/// The outermost ignored path that each change is in. Nothing in the home is ignored.
pub(super) fn ignored_tops(look: &Look) -> Vec<Option<&Path>> {
    review::ignored_tops(look).into_iter().map(|top| top.filter(|it| !is_home(it))).collect()
}

/// The entries for some ignored changes, and for those in the home. Each change comes with its ignored top.
pub(super) fn folded(base: &Base, changes: &[(&Change, Option<&Path>)]) -> [Vec<PathChange>; 2] {
    let ignored = changes.iter().filter_map(|(change, top)| Some(((*top)?, *change)));
    let in_home = handed_on(changes.iter().map(|(change, _)| *change));
    [review::fold_ignored(base, ignored), in_home]
}

/// The manifest of the changes that cross.
pub(super) fn of(base: &Base, changes: &[(&Change, Option<&Path>)]) -> Manifest {
    let ([mut ignored, mut home], paths) = (folded(base, changes), changes.len() as u64);
    let unnamed = clip(&mut ignored) + clip(&mut home);
    Manifest { paths, ignored, home, unnamed, ..Manifest::default() }
}

pub(super) fn left_out(reason: Reason, change: PathChange) -> LeftOut {
    LeftOut { reason: reason.into(), change: Some(change), ..LeftOut::default() }
}

pub(super) fn of_git(path: &Path) -> LeftOut {
    let kind = execd_proto::path_change::Kind::Modified.into();
    left_out(Reason::Git, PathChange { path: encode(path), kind, ..PathChange::default() })
}

/// Cuts a list down to its room, and says how many entries that cost.
pub(super) fn clip(list: &mut Vec<impl Message>) -> u64 {
    let (mut bytes, all) = (0, list.len());
    list.retain(|it| {
        bytes += framed(it);
        bytes <= MAX_LIST_BYTES
    });
    (all - list.len()) as u64
}

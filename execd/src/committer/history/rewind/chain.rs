//! Merges the changes to one path back, newest first.

use std::collections::BTreeMap;
use std::path::Path;

use execd_tree::snapshot::{self, FileState, Pick, Verdict};

use super::plan::{BOTH_IN_MERGED_STEPS, Conflict, Planner};
use crate::committer::base::cannot_use;
use crate::committer::content::keep_bytes;
use crate::committer::history::coverage::is_same;
use crate::committer::history::log::{By, Step};
use crate::committer::repository::{Role, role};
use crate::git::in_git_directory;
use crate::git::merge_file::{Lines, MAX_MERGED, merge_file};

/// A path's changes between two of the owner's.
pub(super) struct Link<'a> {
    pub before: Option<&'a FileState>,
    pub after: Option<&'a FileState>,
    /// Some of them were the owner's, in steps that have been merged.
    pub is_mixed: bool,
}

/// The changes to each path, oldest first. Unless `all`, only the agent's.
pub(super) fn chains(steps: &[Step], all: bool) -> BTreeMap<&Path, Vec<Link<'_>>> {
    let mut chains = BTreeMap::<_, Vec<Link>>::new();
    for change in steps.iter().flat_map(|it| &it.changes).filter(|it| all || it.by() != By::Owner) {
        let (before, after, is_mixed) =
            (change.before.as_ref(), change.after.as_ref(), change.by() == By::Both);
        let chain = chains.entry(change.path()).or_default();
        match chain.last_mut().filter(|last| is_same(last.after, before)) {
            Some(last) => (last.after, last.is_mixed) = (after, last.is_mixed || is_mixed),
            None => chain.push(Link { before, after, is_mixed }),
        }
    }
    chains
}

impl Planner<'_> {
    /// What the path is to hold, given what it holds `now`.
    pub(super) fn merge(
        &mut self,
        path: &Path,
        chain: &[Link],
        mut now: Option<FileState>,
    ) -> std::result::Result<Option<FileState>, Conflict> {
        let plain = |why: &str| (why.to_owned(), None);
        let mut is_merged = false;
        for Link { before, after, is_mixed } in chain.iter().rev().filter(|it| !is_same(it.before, it.after))
        {
            if *is_mixed && !is_same(*before, now.as_ref()) {
                return Err(plain(BOTH_IN_MERGED_STEPS));
            }
            let (mode, pick) = match snapshot::merge(&after.cloned().into(), now.as_ref(), *before) {
                Verdict::Keep => continue,
                Verdict::Take => {
                    now = before.cloned();
                    continue;
                }
                Verdict::Combine { mode, content } if !in_git_directory(path) || role(path) == Role::File => {
                    (mode, content)
                }
                _ => return Err(plain(owners_change(*after, now.as_ref()))),
            };
            is_merged = true;
            now = match pick {
                Pick::Source => before.cloned(),
                Pick::Target => now,
                Pick::Lines => Some(self.merge_lines(path, [*after, now.as_ref(), *before], mode)?),
            }
            .map(|it| FileState { mode, ..it });
        }
        self.plan.merged.extend(is_merged.then(|| path.into()));
        Ok(now)
    }

    fn merge_lines(
        &self,
        path: &Path,
        sides: [Option<&FileState>; 3],
        mode: u32,
    ) -> std::result::Result<FileState, Conflict> {
        let cannot = |why: &str| (format!("the owner has changed it too, and {why}"), None);
        let [Some(base), Some(now), Some(before)] = sides.map(|it| self.site.content(path, it?, MAX_MERGED))
        else {
            return Err(cannot("it is too large to merge"));
        };
        match merge_file(&base, [&now, &before], ["now", "before the step"]) {
            Some(Lines::Clean(bytes)) => keep_bytes(&self.site.store, path, &bytes, mode)
                .map(|it| it.0)
                .map_err(|error| cannot(&cannot_use("keep the merged file")(error).message)),
            Some(Lines::Marked(marked)) => Err(("the owner has changed the same lines".into(), Some(marked))),
            None => Err(cannot("it is binary")),
        }
    }
}

fn owners_change(left: Option<&FileState>, now: Option<&FileState>) -> &'static str {
    match (left, now) {
        (None, _) => "the owner has made it anew",
        (_, None) => "the owner has deleted it",
        _ => "the owner has changed it since",
    }
}

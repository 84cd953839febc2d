//! The answers to `history` and `step_diff`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{BranchDiff, BranchDiffResult, ChangeList, HistoryResult, MAX_PAYLOAD, Result, StepDiff};
use execd_tree::path::encode;
use execd_tree::snapshot::FileState;

use super::coverage::for_review;
use super::log::{self, Step, sum};
use super::past::Past;
use super::{History, Site};
use crate::committer::capture::workspace::ignored_in;
use crate::committer::changes::Change;
use crate::committer::home::is_home;
use crate::committer::ignore::Ignore;
use crate::committer::review::{self, Look, Patch};
use crate::committer::selection::Selection;
use crate::git::{GIT, in_git_directory};
use crate::paging::{bad_cursor, framed};

const SHORT_ID: usize = 8;
/// The room for a step's changes in a list of steps, and for those of one step or rewind.
const BRIEF_BYTES: usize = 512;
pub(super) const FULL_BYTES: usize = 64 << 10;
/// The room for the paths that are not covered.
pub(super) const NAMED_BYTES: usize = 8 << 10;

/// Those that anyone may be shown.
fn reviewed(site: &Site, changes: &[log::Change]) -> Vec<Change> {
    let shown = changes.iter().filter(|it| it.shows() && !site.path_rules.hides(it.path()));
    let state = |it: &Option<FileState>| it.as_ref().map(for_review);
    shown.map(|it| Change::between(&site.root, it.path(), state(&it.before), state(&it.after))).collect()
}

pub(super) fn list_changes(site: &Site, ignore: &Ignore, changes: &[log::Change], room: usize) -> ChangeList {
    review::brief(&reviewed(site, changes), ignore, room)
}

/// Sorted paths, each with a reason. Where an ignored tree has many, it stands for them.
pub(super) fn fold_paths<'a, T: Copy>(ignore: &Ignore, paths: &[(&'a Path, T)]) -> Vec<(&'a Path, T)> {
    let with_tops =
        Vec::from_iter(paths.iter().map(|&(path, why)| (ignore.top(path, false).unwrap_or(path), path, why)));
    let fold = |tree: &[(&'a Path, &'a Path, T)]| match tree.len() > review::MAX_NAMED {
        true => vec![(tree[0].0, tree[0].2)],
        false => tree.iter().map(|it| (it.1, it.2)).collect(),
    };
    with_tops.chunk_by(|a, b| a.0 == b.0).flat_map(fold).collect()
}

impl History {
    /// Without its changes.
    pub(super) fn describe(&self, step: &Step) -> execd_proto::Step {
        execd_proto::Step {
            id: step.id.clone(),
            kind: step.kind,
            action: step.action.clone(),
            subject: step.subject.clone(),
            ending: step.ending.clone(),
            time_ms: step.time_ms,
            used_network: step.used_network,
            checkpoint: step.checkpoint.clone(),
            short_id: self.short_id(&step.id).into(),
            changes: None,
        }
    }

    fn short_id<'a>(&self, id: &'a str) -> &'a str {
        let others = self.log.steps.iter().flat_map(|it| [&it.id, &it.checkpoint]).filter(|it| *it != id);
        let shared = others.map(|other| other.bytes().zip(id.bytes()).take_while(|(a, b)| a == b).count());
        if id.len() <= 2 * SHORT_ID {
            id
        } else {
            &id[..id.ceil_char_boundary(SHORT_ID.max(1 + shared.max().unwrap_or(0)))]
        }
    }

    pub fn list(
        &mut self,
        execd_proto::History { point, cursor, limit }: execd_proto::History,
    ) -> Result<HistoryResult> {
        // Looking starts no history, which in place would copy the workspace. What it lists is true without the latest.
        if cursor.is_empty() && point.is_empty() && !self.log.steps.is_empty() {
            let _ = self.catch_up();
        }
        let below = if cursor.is_empty() { u64::MAX } else { cursor.parse().map_err(|_| bad_cursor())? };
        let (steps, room) = match point.is_empty() {
            true => (&self.log.steps[..], BRIEF_BYTES),
            false => (&self.log.steps[self.find(&point)?], FULL_BYTES),
        };
        let is_wanted = |it: &&Step| it.number < below && (point.is_empty() || it.id == steps[0].id);
        let mut page = HistoryResult { usage: Some(self.usage()), ..HistoryResult::default() };
        let (ignore, mut size) = (ignored_in(&self.site.root), 2 * NAMED_BYTES);
        if cursor.is_empty() && point.is_empty() {
            let paths = fold_paths(&ignore, &Vec::from_iter(self.not_covered().map(|it| (&**it, ()))));
            let mut room = NAMED_BYTES;
            let fits = |path: &String| room.checked_sub(path.len() + 4).map(|rest| room = rest).is_some();
            page.not_covered = paths.iter().map(|it| encode(it.0)).take_while(fits).collect();
        }
        for step in steps.iter().rev().filter(is_wanted) {
            let changes = Some(list_changes(&self.site, &ignore, &step.changes, room));
            let described = execd_proto::Step { changes, ..self.describe(step) };
            size += framed(&described);
            if size > MAX_PAYLOAD || (limit > 0 && page.steps.len() == limit as usize) {
                page.cursor = (step.number + 1).to_string();
                break;
            }
            page.steps.push(described);
        }
        Ok(page)
    }

    pub(super) fn not_covered(&self) -> impl Iterator<Item = &PathBuf> {
        self.log.head.uncovered.iter().filter(|it| !self.site.path_rules.hides(it))
    }

    pub fn diff(&mut self, StepDiff { point, cursor, all, stat_only }: StepDiff) -> Result<BranchDiffResult> {
        let mut patch = match self.patch.take().filter(|it| it.continues(&cursor)) {
            Some(patch) => patch,
            None => {
                let (look, asked) =
                    (self.look(&point, all)?, BranchDiff { all, stat_only, ..BranchDiff::default() });
                Patch::new(look, &asked, &Selection::default(), &self.site.path_rules)
            }
        };
        let page = patch.page_at(&cursor)?;
        self.patch = (!page.cursor.is_empty()).then_some(patch);
        Ok(page)
    }

    fn look(&self, point: &str, all: bool) -> Result<Look> {
        let (range, site) = (self.find(point)?, &self.site);
        let steps = &self.log.steps[range.clone()];
        let own = sum(steps.iter().filter(|it| it.id == steps[0].id));
        let mut changes = reviewed(site, &own);
        // Git's config can hold a login, which a cell does not show.
        changes.retain(|it| !(all && (in_git_directory(&it.path) || it.path.ends_with(GIT))));
        let home = changes.extract_if(.., |it| is_home(&it.path)).collect();
        let side = |at: usize, of: fn(&log::Change) -> &Option<FileState>| {
            let says_what_is_ignored = |path: &Path| path.ends_with(".gitignore") || in_git_directory(path);
            let mut past = Past::before(site, &self.log.steps[at..], says_what_is_ignored);
            past.states.extend(own.iter().map(|it| (it.path().into(), of(it).clone())));
            Arc::new(past)
        };
        let (base, branch) = (side(*range.start(), |it| &it.before), side(range.end() + 1, |it| &it.after));
        let digest = format!("{}-{}", self.log.steps[*range.end()].number, self.log.dropped.len());
        Ok(Look { changes, digest, hidden: 0, base, branch, home })
    }
}

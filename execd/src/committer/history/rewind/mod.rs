//! The `rewind` action: merges the steps since a point back, newest first, and applies that as one transaction.
//!
//! Each of the agent's changes is a merge whose base is what it left, and whose source is what it found. Where the owner
//! has changed nothing since, that is simply the earlier state. `plan` does this for files, and `git` for git's state.
//!
//! A forced rewind of a branch takes the owner's steps back too, and the base with them. The workspace still has those.

mod accepted;
mod chain;
mod directories;
mod git;
mod plan;

use std::collections::BTreeMap;

use execd_proto::step::Kind;
use execd_proto::{EndStep, NotRestored, Result, Rewind, RewindResult};
use execd_tree::path::{as_path, encode};

use self::plan::{NOT_COVERED, Plan};
use super::log::{Change, Step};
use super::show::{FULL_BYTES, NAMED_BYTES, fold_paths, list_changes};
use super::{History, REWIND, own_step};
use crate::committer::apply::{self, Meter, retry_races};
use crate::committer::base::cannot_use;
use crate::committer::capture::workspace::ignored_in;
use crate::committer::content;
use crate::committer::merge::named;
use crate::committer::repository;
use crate::context::Context;
use crate::paging::framed;
use crate::workspace::Workspace;

/// How many steps that used the network a result names.
const MAX_NETWORK_STEPS: usize = 20;

impl History {
    pub fn rewind(&mut self, cx: &Context<Workspace>, rewind: &Rewind) -> Result<RewindResult> {
        // A bad point starts no capture.
        self.find(&rewind.point)?;
        retry_races(|| {
            self.catch_up()?;
            let start = match rewind.before {
                true => self.find_beginning(&rewind.point)?,
                false => self.find(&rewind.point)?.end() + 1,
            };
            let start = match start {
                // What the base was before these is no longer known.
                0 => self.log.steps.iter().take_while(|it| it.kind() == Kind::Owner).count(),
                start => start,
            };
            let later = &self.log.steps[start..];
            // If it lost a race, the watch may have missed the change.
            let plan = Plan::new(&self.site, &self.log, later, rewind.force)
                .inspect_err(|_| self.tracker.look_everywhere())?;
            let result = self.report(&plan, later);
            if rewind.dry_run {
                return Ok(result);
            }
            if rewind.force {
                self.restore_base(start.saturating_sub(1))?;
            }
            let subject =
                if rewind.before { format!("before {}", rewind.point) } else { rewind.point.clone() };
            self.catch_up()?;
            // Even after a crash, these tell its work from the owner's.
            let mut changes =
                Vec::from_iter(plan.writes.iter().map(|it| Change::seen(&it.path, it.new.clone())));
            changes.sort_by(|a, b| a.path().cmp(b.path()));
            self.open_step(Step { changes, ..own_step(cx.id.clone(), REWIND, subject) })?;
            let landed = self.land(cx, &plan, rewind.force, &result);
            let ending = landed.as_ref().map_or_else(|error| error.code.clone(), |()| "ok".into());
            // If this fails the step stays open, and gets the changes at the next capture.
            let _ = self.end(EndStep {
                id: cx.id.clone(),
                ending,
                refused: landed.is_err(),
                ..EndStep::default()
            });
            landed.map(|()| result)
        })
    }

    /// Makes the branch's base what it was at a step. This comes before the files: with a base that is too old a commit
    /// only merges more, and with one that is too new it would revert the owner's work.
    fn restore_base(&mut self, at: usize) -> Result<()> {
        let Some(base) = self.site.base.clone() else { return Ok(()) };
        let moved = self.log.steps.iter().skip(at).flat_map(|it| &it.base).rev();
        let records =
            Vec::from_iter(BTreeMap::from_iter(moved.map(|it| (&it.path, it))).into_values().cloned());
        self.remember_base(&records)?;
        for record in records {
            let path = as_path(&record.path);
            if let Some(was) = record.was.as_ref().filter(|it| base.locate(path, it).is_none())
                && let Some(from) = self.site.locate(path, was)
            {
                content::keep_again(&base.store, path, &from, was).map_err(cannot_use("restore the base"))?;
            }
            base.note(record);
        }
        base.save()
    }

    fn land(
        &mut self,
        cx: &Context<Workspace>,
        plan: &Plan,
        force: bool,
        result: &RewindResult,
    ) -> Result<()> {
        let root = &self.site.root;
        let transaction = apply::transaction(root, &plan.writes, &plan.retimes, force, &Meter::default())?;
        let written = Vec::from_iter(
            plan.writes.iter().map(|it| (it.path.clone(), it.new.as_ref().map(|_| Vec::new()))),
        );
        let _locks = repository::lock(root, &self.site.dir, &written)?;
        plan.seen.check(root)?;
        transaction.commit(root, &mut self.journal, |_| Ok(((), cx.receipt::<Rewind>(result)?)))?;
        self.receipts.insert(cx.id.clone());
        Ok(())
    }

    fn report(&self, plan: &Plan, later: &[Step]) -> RewindResult {
        let change = |it: &apply::Write| Change {
            before: it.found.map(Into::into),
            ..Change::seen(&it.path, it.new.clone())
        };
        let changes = Vec::from_iter(plan.writes.iter().map(change));
        let taken_back =
            || later.iter().rev().filter(|it| it.kind() != Kind::Owner && it.checkpoint.is_empty());
        let merged =
            execd_proto::Merged { paths: named(&plan.merged), count: plan.merged.len() as u64, replayed: 0 };
        let ignore = ignored_in(&self.site.root);
        let mut result = RewindResult {
            changes: Some(list_changes(&self.site, &ignore, &changes, FULL_BYTES)),
            steps: taken_back().count() as u64,
            used_network: taken_back()
                .filter(|it| it.used_network)
                .take(MAX_NETWORK_STEPS)
                .map(|it| self.describe(it))
                .collect(),
            merged: (merged.count > 0).then_some(merged),
            ..RewindResult::default()
        };
        let mut left = Vec::from_iter(plan.left.iter().map(|(path, why)| (&**path, *why)));
        let others = self.not_covered().filter(|it| !plan.left.contains_key(*it));
        left.extend(others.map(|it| (&**it, NOT_COVERED)));
        let mut size = 0;
        for (path, why) in fold_paths(&ignore, &left) {
            let entry = NotRestored { path: encode(path), why: why.into() };
            size += framed(&entry);
            if size > NAMED_BYTES { result.more_not_restored += 1 } else { result.not_restored.push(entry) }
        }
        result
    }
}

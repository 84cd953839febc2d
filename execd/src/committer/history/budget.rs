//! Keeps a history within its budget, and purges paths from it.
//!
//! The oldest steps that are no checkpoints go first. Those before the first checkpoint are dropped. Those after one
//! are merged, since the way back to it leads through them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use execd_proto::step::Kind;
use execd_proto::{Code, DropHistory, DropHistoryResult, Error, HistoryUsage, Result, Retry, text};
use execd_tree::errors::leads_outside;
use execd_tree::path::{as_path, decode, is_in_image, locate, outside_name, to_bytes};
use execd_tree::snapshot::Origin;

use super::History;
use super::coverage::uncovered;
use super::log::{Change, Log, Record, Step, sum};
use crate::committer::base::cannot_use;

pub(in crate::committer) const MAX_BYTES: u64 = 8 << 30;
pub(in crate::committer) const MAX_STEPS: u64 = 10_000;
/// Changed paths, in all steps together.
pub(in crate::committer) const MAX_CHANGES: u64 = 1_000_000;
pub(in crate::committer) const MAX_CHECKPOINTS: u64 = 1000;
const MAX_DROPPED: usize = 1000;
const RECENT: usize = 100;

/// How many quarters of its budget a log takes, rounded up.
fn quarters(Log { usage, steps, .. }: &Log) -> u64 {
    let all = [(usage.bytes, MAX_BYTES), (steps.len() as u64, MAX_STEPS), (usage.changes, MAX_CHANGES)];
    all.into_iter().map(|(used, most)| (4 * used).div_ceil(most)).max().unwrap_or(0)
}

/// The steps that can go, oldest first. The last one stays, and so does a recent one that was the last to change anything.
fn expendable(steps: &[Step]) -> Vec<usize> {
    let newest = steps
        .iter()
        .rposition(|it| it.changes.iter().any(Change::shows))
        .filter(|it| steps.len() - it <= RECENT);
    let is_plain = |it: &Step| it.checkpoint.is_empty() && it.kind() != Kind::Merged;
    let first_named = steps.iter().position(|it| !it.checkpoint.is_empty()).unwrap_or(steps.len());
    (0..newest.unwrap_or(steps.len().saturating_sub(1)))
        .filter(|at| *at < first_named || is_plain(&steps[*at]))
        .collect()
}

/// Drops or merges the steps up to `last`.
fn retire(steps: &mut Vec<Step>, last: usize) {
    let newer = steps.split_off(last + 1);
    let older = std::mem::take(steps);
    let older = Vec::from_iter(older.into_iter().skip_while(|it| it.checkpoint.is_empty()));
    for run in older.chunk_by(|a, b| a.checkpoint.is_empty() && b.checkpoint.is_empty()) {
        let Some(newest) = run.last() else { continue };
        if !newest.checkpoint.is_empty() {
            steps.push(newest.clone());
            continue;
        }
        let mut noted = HashSet::new();
        steps.push(Step {
            id: newest.id.clone(),
            kind: Kind::Merged.into(),
            time_ms: newest.time_ms,
            used_network: run.iter().any(|it| it.used_network),
            number: newest.number,
            changes: sum(run),
            base: run.iter().flat_map(|it| &it.base).filter(|it| noted.insert(&it.path)).cloned().collect(),
            ..Step::default()
        });
    }
    steps.extend(newer);
}

/// Retires steps until a quarter of the budget is free, so that this is rare.
fn trim(log: &mut Log) {
    log.recount();
    while quarters(log) > 3 {
        let expendable = expendable(&log.steps);
        let Some(&last) = expendable.get(expendable.len() / 8) else { break };
        retire(&mut log.steps, last);
        log.recount();
    }
}

impl History {
    pub(super) fn needs_trimming(&self) -> bool {
        self.log.is_long() || (quarters(&self.log) > 4 && !expendable(&self.log.steps).is_empty())
    }

    /// Call it after each action. On a full disk the next call tries again.
    pub fn keep_to_budget(&mut self) {
        if self.needs_trimming() {
            if quarters(&self.log) > 4 {
                trim(&mut self.log);
            }
            let _ = self.rewrite();
        }
    }

    /// Stores the log as it is in memory, and then deletes the contents that it no longer names.
    pub(super) fn rewrite(&mut self) -> Result<()> {
        let says_nothing = |path: &PathBuf| match &self.site.base {
            Some(base) => base.lower(path) == Ok(Some(Origin::Absent)),
            None => self.site.image_at(path).is_some_and(|it| it.state(path).is_none()),
        };
        let deleted = self.log.head.all().filter(|(_, it)| it.is_none()).map(|(path, _)| path);
        Vec::from_iter(deleted.filter(says_nothing)).iter().for_each(|path| self.log.head.forget(path));
        self.log.recount();
        self.log.rewrite(&self.site.dir).map_err(cannot_use("record the history"))?;
        self.site.store.retain(self.log.states().filter(|it| it.is_file()).map(|it| &it.content[..]));
        Ok(())
    }

    pub(super) fn usage(&self) -> HistoryUsage {
        let Log { usage, steps, .. } = &self.log;
        let checkpoints = steps.iter().filter(|it| !it.checkpoint.is_empty()).count() as u64;
        HistoryUsage { bytes: usage.bytes, budget_bytes: MAX_BYTES, steps: steps.len() as u64, checkpoints }
    }

    pub(super) fn check_room_for_checkpoint(&mut self) -> Result<()> {
        self.keep_to_budget();
        if quarters(&self.log) <= 4 && self.usage().checkpoints < MAX_CHECKPOINTS {
            return Ok(());
        }
        let next = "Have the owner delete one with `execctl checkpoint --delete NAME`.";
        Err(Error::new(Code::TooLarge, "the checkpoints fill the history's budget", next)
            .with_retry(Retry::AfterChange))
    }

    pub fn drop_path(&mut self, DropHistory { path }: DropHistory) -> Result<DropHistoryResult> {
        let top = self.locate(&path)?;
        if self.log.dropped.len() >= MAX_DROPPED {
            let message = format_args!("{MAX_DROPPED} paths are dropped already");
            return Err(Error::new(Code::TooLarge, message, "Hide paths with a glob instead."));
        }
        self.catch_up()?;
        self.log.recount();
        let (before, mut steps) = (self.log.usage.bytes, 0);
        for step in &mut self.log.steps {
            steps += u64::from(step.changes.extract_if(.., |it| it.path().starts_with(&top)).count() > 0);
            for was in step.base.iter_mut().filter(|it| as_path(&it.path).starts_with(&top)) {
                (was.unknown, was.was) = (was.unknown || was.was.is_some(), None);
            }
        }
        let beneath = Vec::from_iter(self.log.head.all().map(|it| it.0).filter(|it| it.starts_with(&top)));
        beneath.iter().for_each(|path| self.log.head.forget(path));
        let seen = vec![Change::seen(&top, self.site.root.stat(&top).ok().map(uncovered))];
        self.patch = None;
        self.append(Record { seen, dropped: vec![to_bytes(&top)], ..Record::default() })?;
        self.rewrite()?;
        Ok(DropHistoryResult { steps, freed_bytes: before.saturating_sub(self.log.usage.bytes) })
    }

    /// A request's path among the history's.
    fn locate(&self, wire: &str) -> Result<PathBuf> {
        let bytes = text::decode_path(wire).unwrap_or_default();
        let in_home = |home: &Path| {
            let top = Some(outside_name(home)).filter(|it| home.is_absolute() && self.site.is_top(it))?;
            Some(top.join(locate(home, as_path(&bytes))?))
        };
        let in_image = || {
            let top = self.site.tops.last().filter(|it| is_in_image(it) && bytes.starts_with(b"/"))?;
            Some(top.join(locate("/".as_ref(), as_path(&bytes))?))
        };
        let path = match as_path(&bytes).ancestors().find_map(in_home).or_else(in_image) {
            Some(path) => path,
            None => {
                decode(wire).and_then(|it| locate(&self.site.path, &it).ok_or_else(|| leads_outside(&it)))?
            }
        };
        match self.site.is_top(&path) {
            true => Err(Error::invalid("a whole tree cannot be dropped", "Name a path inside it.")),
            false => Ok(path),
        }
    }
}

#[cfg(test)]
mod tests {
    use execd_tree::Root;
    use execd_tree::snapshot::FileState;

    use super::*;
    use crate::committer::history::log::By;

    #[test]
    fn the_oldest_unnamed_steps_go_first_and_each_checkpoint_keeps_its_state() {
        let dir = tempfile::tempdir().unwrap();
        let root = Root::open(dir.path()).unwrap();
        let mut log = Log::open(&root, false).unwrap();
        let state = |size| Some(FileState { size, ..FileState::default() });
        for number in 1..=MAX_STEPS + 1 {
            let by = if number == 150 { By::Owner } else { By::Agent }.into();
            let changes =
                vec![Change { path: "a".into(), before: state(number - 1), after: state(number), by }];
            let checkpoint = if [100, 200].contains(&number) { "c".into() } else { String::new() };
            assert!(quarters(&log) <= 4);
            let step = Some(Step { number, changes, checkpoint, ..Step::default() });
            log.append(Record { step, ..Record::default() }).unwrap();
        }
        assert_eq!(quarters(&log), 5);
        trim(&mut log);
        log.rewrite(&root).unwrap();
        let steps = Log::open(&root, false).unwrap().steps;
        let told = |it: &Step| (it.kind() == Kind::Merged, it.changes[0].before.clone(), it.changes[0].by());
        let wanted =
            [(false, 99, By::Agent), (true, 100, By::Both), (false, 199, By::Agent), (true, 200, By::Agent)];
        assert_eq!(Vec::from_iter(steps[..4].iter().map(told)), wanted.map(|(a, b, c)| (a, state(b), c)));
        assert!(steps[3..].iter().map(|it| it.number).eq(steps[3].number..=MAX_STEPS + 1));
        assert!((MAX_STEPS / 2..=MAX_STEPS * 3 / 4).contains(&(steps.len() as u64)));
    }
}

//! Where steps begin and end, and which of them gets the changes that a capture finds.
//!
//! Nothing tells which of two overlapping actions wrote a file. A capture gives all that it finds to one of them, so an
//! action's changes may lie in any step from the one numbered `Step::began` to its own last one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use execd_proto::step::Kind;
use execd_proto::{BeginStep, EndStep, Result, fresh_id};
use execd_tree::parallel::lock;

use super::capture::Captured;
use super::log::{By, Change, Record, Step};
use super::{History, REWIND, checkouts, own_step};
use crate::committer::base::notes;
use crate::committer::view::now_ns;

/// More than a host has in flight.
const MAX_OPEN: usize = 1024;
/// While a step is open, a recorder gives its log the present time this often.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);

/// When each action ended whose `end_step` has arrived and is not yet done. Only a recorder fills it in.
#[derive(Clone, Default)]
pub(super) struct EndTimes(Arc<Mutex<HashMap<String, i64>>>);

impl EndTimes {
    pub fn note(&self, end: &EndStep) {
        if end.ended_ns != 0 {
            lock(&self.0).insert(end.id.clone(), end.ended_ns);
        }
    }

    /// When the last of these ended. `None` if one still runs, or there are none.
    fn last_of(&self, ids: &[String]) -> Option<i64> {
        let times = lock(&self.0);
        ids.iter().map(|id| times.get(id).copied()).collect::<Option<Vec<_>>>()?.into_iter().max()
    }
}

impl History {
    /// Ends the steps that the last process left open. What has changed since is taken for the newest one's. In place that
    /// goes only for what was written while that process lived, as the owner may have worked on for days.
    pub fn recover(&mut self) {
        let ended_ns = self.log.written_ns.saturating_add(2 * HEARTBEAT.as_nanos() as i64);
        for Step { id, .. } in self.log.open.iter().filter(|_| self.site.base.is_none()) {
            self.end_times.note(&EndStep { id: id.clone(), ended_ns, ..EndStep::default() });
        }
        for Step { id, .. } in self.log.open.clone().into_iter().rev() {
            let _ = self.end(EndStep { id, ending: "cut off".into(), ..EndStep::default() });
        }
    }

    fn has_started(&self) -> bool {
        !self.log.steps.is_empty() || self.has_open_steps()
    }

    pub fn has_open_steps(&self) -> bool {
        !self.log.open.is_empty()
    }

    /// Whether a step can begin or end with no more work than one write.
    pub fn is_quiet(&self) -> bool {
        self.tracker.is_quiet() && !self.needs_trimming()
    }

    pub fn begin(&mut self, begin: BeginStep) -> Result<()> {
        let BeginStep { id, action, subject, background_after_ms, has_run } = begin;
        if !has_run {
            self.catch_up()?;
        }
        let until = background_after_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
        self.open_step(own_step(id.clone(), &action, subject))?;
        self.patience.extend(until.map(|it| (id, it)));
        Ok(())
    }

    pub(super) fn open_step(&mut self, step: Step) -> Result<()> {
        // An id comes again if its action was never answered.
        let earlier = self.log.open.iter().find(|it| it.id == step.id);
        let began = earlier.and_then(|it| it.began).or(Some(self.next_number()));
        let oldest = self.log.open.first().filter(|_| self.log.open.len() >= MAX_OPEN);
        let closed = earlier.or(oldest).map(|it| it.id.clone());
        closed.iter().for_each(|id| _ = self.patience.remove(id));
        self.append(Record { closed, opened: Some(Step { began, ..step }), ..Record::default() })
    }

    pub fn end(&mut self, end: EndStep) -> Result<()> {
        let ended = self.close_step(&end);
        lock(&self.end_times.0).remove(&end.id);
        ended
    }

    fn close_step(&mut self, end: &EndStep) -> Result<()> {
        let EndStep { id, ending, used_network, refused, .. } = end.clone();
        let Some(step) = self.log.open.iter().find(|it| it.id == id).cloned() else { return Ok(()) };
        self.patience.remove(&id);
        let ending = if ending.is_empty() { "ended".into() } else { ending };
        // A part that was captured while it ran would read as running still.
        let is_listed =
            step.kind() == Kind::Action && (!refused || self.log.steps.iter().rev().any(|it| it.id == id));
        // If this fails it stays open, and the next capture ends it.
        let step = Step { ending, used_network, ..step };
        self.log.open.iter_mut().filter(|it| it.id == id).for_each(|it| it.clone_from(&step));
        let running = Vec::from_iter(self.in_foreground().map(|it| it.id.clone()).chain([id.clone()]));
        self.record(step, is_listed, Some(id), &running)
    }

    /// The open steps whose callers still wait for them, oldest first.
    fn in_foreground(&self) -> impl DoubleEndedIterator<Item = &Step> {
        self.log
            .open
            .iter()
            .filter(|it| self.patience.get(&it.id).is_none_or(|until| Instant::now() < *until))
    }

    /// Captures what has changed since the last step, while no action starts or ends.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        while let Some(step) = self.log.open.iter().find(|it| !it.ending.is_empty()).cloned() {
            let (is_listed, id) = (step.kind() == Kind::Action, step.id.clone());
            self.record(step, is_listed, Some(id), &[])?;
        }
        let step = self.in_foreground().next_back().cloned().unwrap_or_else(|| {
            let kind = if self.site.base.is_some() { Kind::Background } else { Kind::Owner };
            Step { id: fresh_id(), kind: kind.into(), ..Step::default() }
        });
        self.record(step, false, None, &[])
    }

    /// Captures the changes as those of `step`. Unless it `is_listed` anyway, it is recorded only if there are any.
    ///
    /// A file that was written after the last of the `running` actions ended is the owner's, and is left for later.
    fn record(
        &mut self,
        step: Step,
        is_listed: bool,
        closed: Option<String>,
        running: &[String],
    ) -> Result<()> {
        let wanted = |it: &Change| step.action != REWIND || is_planned(it, &step.changes);
        let captured =
            self.tracker.capture(&self.site, &self.log, wanted, || self.end_times.last_of(running));
        let Captured { mut changes, mut seen } = captured.inspect_err(|_| self.tracker.look_everywhere())?;
        // What is there at the start is nobody's change.
        if !self.has_started() || !(is_listed || changes.iter().any(Change::shows)) {
            seen.extend(changes.drain(..).map(|it| Change { before: None, ..it }));
        }
        let elsewhere =
            checkouts::changed_elsewhere(&self.site, if step.action == REWIND { &[] } else { &changes });
        for change in &mut changes {
            let is_owners = step.kind() == Kind::Owner || elsewhere.contains(change.path());
            change.set_by(if is_owners { By::Owner } else { By::Agent });
        }
        let step = (is_listed || !changes.is_empty()).then(|| self.numbered(Step { changes, ..step }));
        self.append(Record { closed, step, seen, ..Record::default() })
            .inspect_err(|_| self.tracker.look_everywhere())
    }

    fn next_number(&self) -> u64 {
        self.log.steps.last().map_or(1, |it| it.number + 1)
    }

    pub(super) fn numbered(&self, step: Step) -> Step {
        Step { number: self.next_number(), time_ms: now_ns() / 1_000_000, ..step }
    }

    /// Call it before the branch takes changes from its workspace, and its base these records. Then pass the result to
    /// [`Self::end`].
    pub fn begin_taking(&mut self, action: &str, records: &[notes::Record]) -> Result<EndStep> {
        let id = fresh_id();
        if self.has_started() {
            self.catch_up()?;
            self.open_step(Step {
                id: id.clone(),
                kind: Kind::Owner.into(),
                action: action.into(),
                ..Step::default()
            })?;
        }
        // Only now, since the step before may just have been captured.
        self.remember_base(records).inspect_err(|_| self.log.open.retain(|it| it.id != id))?;
        Ok(EndStep { id, ending: "ok".into(), ..EndStep::default() })
    }
}

/// Whether a rewind that meant to write `planned`, which is sorted, has made this change.
fn is_planned(change: &Change, planned: &[Change]) -> bool {
    let next = planned.get(planned.partition_point(|it| it.path() < change.path()));
    match next.filter(|it| it.path().starts_with(change.path())) {
        _ if !change.shows() => true,
        None => false,
        Some(inner) if inner.path != change.path => true,
        Some(Change { after, .. }) => match after.as_ref().zip(change.after.as_ref()) {
            Some((meant, found)) => {
                [meant, found].iter().any(|it| it.content.is_empty()) || meant.content == found.content
            }
            None => after.is_none() && change.after.is_none(),
        },
    }
}

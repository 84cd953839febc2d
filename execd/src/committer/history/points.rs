//! Checkpoints, and finding the steps that a point names.

use std::ops::RangeInclusive;

use execd_proto::step::Kind;
use execd_proto::{Checkpoint, Code, Error, Result, Retry, text};

use super::log::{Log, Record, Step};
use super::{History, own_step};

/// The fewest characters that an id can be cut to.
const SHORTEST_ID: usize = 4;

impl History {
    pub fn checkpoint(
        &mut self,
        id: String,
        Checkpoint { mut name, delete }: Checkpoint,
    ) -> Result<execd_proto::Step> {
        let named =
            |log: &Log, name: &str| log.steps.iter().position(|it| !name.is_empty() && it.checkpoint == name);
        if delete {
            let at = named(&self.log, &name).ok_or_else(|| no_point(&name))?;
            self.log.steps[at].checkpoint.clear();
            self.rewrite().inspect_err(|_| self.log.steps[at].checkpoint = name)?;
            return Ok(self.describe(&self.log.steps[at]));
        }
        if name.is_empty() {
            let numbers =
                self.log.steps.iter().filter_map(|it| it.checkpoint.strip_prefix('c')?.parse::<u32>().ok());
            name = format!("c{}", u64::from(numbers.max().unwrap_or(0)) + 1);
        }
        text::check_name(&name, "checkpoint")?;
        if named(&self.log, &name).is_some() {
            let message = format_args!("there is already a checkpoint {name:?}");
            return Err(Error::new(Code::Exists, message, "Choose another name."));
        }
        self.catch_up()?;
        self.check_room_for_checkpoint()?;
        let step = Step { checkpoint: name.clone(), ..own_step(id, "checkpoint", name) };
        self.mark(step)?;
        Ok(self.log.steps.last().map(|it| self.describe(it)).unwrap_or_default())
    }

    /// Adds a step that changes nothing.
    pub(super) fn mark(&mut self, step: Step) -> Result<()> {
        let step = self.numbered(Step { ending: "ok".into(), ..step });
        self.append(Record { step: Some(step), ..Record::default() })
    }

    /// The steps from the first to the last that have a point's id.
    pub(super) fn find(&self, point: &str) -> Result<RangeInclusive<usize>> {
        let steps = || self.log.steps.iter().enumerate().filter(|(_, it)| it.kind() != Kind::Merged);
        if let Some((at, _)) = steps().find(|(_, it)| !point.is_empty() && it.checkpoint == point) {
            return Ok(at..=at);
        }
        let is_whole = steps().any(|(_, it)| it.id == point);
        let fits = |id: &str| {
            if is_whole { id == point } else { point.len() >= SHORTEST_ID && id.starts_with(point) }
        };
        let mut found = steps().filter(|(_, it)| fits(&it.id));
        let (first, step) = found.next().ok_or_else(|| no_point(point))?;
        let mut last = first;
        for (at, other) in found {
            if other.id != step.id {
                let message = format_args!("{point:?} starts both {:?} and {:?}", step.id, other.id);
                return Err(Error::invalid(message, "Give more of the id."));
            }
            last = at;
        }
        Ok(first..=last)
    }

    /// The first step that may hold a change of the action that `point` names.
    pub(super) fn find_beginning(&self, point: &str) -> Result<usize> {
        let (steps, first) = (&self.log.steps, *self.find(point)?.start());
        let Some(began) = steps[first].began else { return Ok(first) };
        let found = steps.binary_search_by_key(&began, |it| it.number).ok();
        found.filter(|at| steps[*at].kind() != Kind::Merged).ok_or_else(|| {
            let message = format_args!("the history no longer reaches back to where {point:?} began");
            Error::new(Code::NotFound, message, "Rewind to a checkpoint.").with_retry(Retry::AfterChange)
        })
    }
}

fn no_point(point: &str) -> Error {
    let next = "Give a checkpoint's name, or four or more characters of an id that `history` lists.";
    Error::new(Code::NotFound, format_args!("the history has no step or checkpoint {point:?}"), next)
        .with_retry(Retry::AfterChange)
}

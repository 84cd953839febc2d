//! The steps that an agent marks within its one long command.

use std::sync::Arc;

use execd_proto::{BeginStep, Code, EndStep, Error, MarkStep, Result};

use super::steps::{clip, now_ns};
use super::{Runner, Supervisor};
use crate::network::TrafficMark;
use crate::outbox::Outbox;
use crate::temporary::Until;

/// Past this many, the oldest step is ended.
pub(super) const MAX_OPEN: usize = 64;

/// A step that has begun.
pub(super) struct Mark {
    pub begin: BeginStep,
    traffic: Option<TrafficMark>,
    runs_command: bool,
}

pub(super) async fn mark(supervisor: &mut impl Supervisor, by: &Arc<Outbox>, mark: MarkStep) -> Result<()> {
    let runner = supervisor.runner();
    if !runner.is_leased_by(Arc::as_ptr(by)) || !runner.is_up() {
        let next = "Send `lease` first, and mark steps only while your command runs.";
        return Err(Error::new(Code::WrongPhase, "no command runs here under this connection's lease", next));
    }
    let open = runner.marks.iter().position(|it| it.begin.id == mark.step);
    match (mark.ends, open) {
        (false, Some(_)) => {}
        (false, None) => {
            supervisor.catch_up().await?;
            supervisor.runner().refresh(true).await?;
            supervisor.runner().begin_mark(&mark).await?;
        }
        (true, _) if mark.step.is_empty() => runner.end_marks(),
        (true, Some(at)) => runner.end_mark(at, &mark.ending),
        (true, None) => {
            runner.begin_mark(&mark).await?;
            // Nothing will announce the next tool either, so it must not start before this one is captured.
            let end = runner.take_mark(runner.marks.len() - 1, &mark.ending);
            if let Some(end) = end.filter(|_| runner.check_has_history().is_ok()) {
                runner.ask_keeper(end).await?;
            }
        }
    }
    Ok(())
}

impl Runner {
    async fn begin_mark(&mut self, mark: &MarkStep) -> Result<()> {
        if self.marks.len() == MAX_OPEN {
            self.end_mark(0, "cut off");
        }
        let (id, action, subject) =
            (mark.step.clone(), clip(mark.action.clone()), clip(mark.subject.clone()));
        let begin = BeginStep { id, action, subject, background_after_ms: None, has_run: mark.ends };
        if self.check_has_history().is_ok() {
            self.ask_keeper(begin.clone()).await?;
        }
        if mark.runs_command {
            self.host.temporary.begin(self.place(), &mark.step);
        }
        // The agent's connection to its model stays open throughout.
        let traffic = self.relay().and_then(|relay| relay.network.as_ref()).map(|it| it.egress.mark_new());
        self.marks.push_back(Mark { begin, traffic, runs_command: mark.runs_command });
        Ok(())
    }

    fn end_mark(&mut self, at: usize, ending: &str) {
        self.take_mark(at, ending).into_iter().for_each(|end| self.tell_keeper(end));
    }

    /// Ends a mark, and gives what the keeper must be told.
    fn take_mark(&mut self, at: usize, ending: &str) -> Option<EndStep> {
        let Mark { begin, traffic, runs_command } = self.marks.remove(at)?;
        self.host.temporary.end(self.place(), |until| match until {
            Until::Ends(step) => *step == begin.id,
            Until::Answered(_) => runs_command,
            _ => false,
        });
        let used_network = traffic.as_ref().is_some_and(TrafficMark::saw_traffic);
        let ending = if ending.is_empty() { "ok".into() } else { clip(ending.into()) };
        // Most tools only read, and those are not listed.
        Some(EndStep { id: begin.id, ending, used_network, refused: !used_network, ended_ns: now_ns() })
    }

    pub(super) fn end_marks(&mut self) {
        while !self.marks.is_empty() {
            self.end_mark(0, "cut off");
        }
    }
}

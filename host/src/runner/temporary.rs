//! Telling the temporary grants when a cell's commands begin and end.

use execd_proto::{Action, Outcome, Reply, Result, Wait};

use super::job::is_command;
use super::{Job, Runner};
use crate::store::Role;
use crate::temporary::{Place, Until};

impl Runner {
    pub(super) fn place(&self) -> Place {
        let (workspace, cell) = (self.record.workspace_key(), self.record.key);
        Place { workspace, cell, is_leased: self.lease.is_some() }
    }

    /// Call it with each reply.
    pub(super) fn note_ending(&mut self, job: &Job, reply: &Reply) {
        let (command, goes_on) = match (&job.action, &reply.result) {
            (Action::Exec(_), Some(Outcome::Exec(result))) => (&job.id, result.ending.is_none()),
            (action, _) if is_command(action) => (&job.id, false),
            (Action::Wait(wait), result) if job.who.role == Role::Host => {
                let runs =
                    |it: &execd_proto::WaitResult| it.status.as_ref().is_some_and(|it| it.ending.is_none());
                (&wait.command, matches!(result, Some(Outcome::Wait(it)) if runs(it)))
            }
            _ => return,
        };
        if !goes_on {
            if self.is_leased_by(job.sender.as_ptr()) {
                self.end_marks();
            }
            self.host.temporary.end(
                self.place(),
                |until| matches!(until, Until::Ends(it) | Until::Answered(it) if it == command),
            );
        } else if self
            .host
            .temporary
            .in_force(self.place(), |it| it.until == Until::Ends(command.clone()))
            .contains(&true)
        {
            // Nobody else need ever wait for a detached command.
            self.send(Job::own(Wait { command: command.clone(), ..Wait::default() }).0, None, None);
        }
    }

    /// Call it before a command begins. A grant that has ended is revoked in every cell, but perhaps not yet.
    pub(super) async fn drop_ended_grants(&mut self) -> Result<()> {
        if self.temporary != self.host.temporary.in_force(self.place(), |it| it.id.clone()) {
            Box::pin(self.apply_grants()).await?;
        }
        Ok(())
    }
}

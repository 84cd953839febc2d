//! Opening a directory's workspace. An unnamed one follows the policy of whoever acts in it, and never that of
//! somebody who only looks.

use std::sync::Arc;

use execd_policy::DirectoryId;
use execd_proto::{Code, Error, Result, Retry, Workspace};
use execd_sandbox::user::User;

use super::WorkspaceSupervisor;
use crate::outbox::Outbox;
use crate::runner::{ON_REPLACED, RunnerMessage, Supervisor};
use crate::store::{Record, Setup, Who};

/// A client's request to use a directory.
#[derive(Clone)]
pub(crate) struct Opening {
    pub setup: Setup,
    /// It named a policy or backend, and will not join a cell that has another.
    pub insists: bool,
    pub directory: Option<DirectoryId>,
    pub owner: User,
    pub who: Who,
    pub holder: Arc<Outbox>,
}

impl WorkspaceSupervisor {
    pub async fn open(&mut self, opening: Opening, may_wait: bool) -> Result<(Workspace, bool)> {
        let Opening { setup, insists, directory, owner, who, holder } = opening;
        let (name, current) = (self.record().name.clone(), &self.record().setup);
        let other_policy =
            setup.backend != current.backend || setup.policy.to_proto() != current.policy.to_proto();
        if self.record().named && insists && other_policy {
            let next = format_args!("Name no policy, or change it with `execctl workspace rebuild {name}`.");
            let message = format_args!("this directory is the workspace {name:?}, which has another policy");
            return Err(Error::new(Code::Conflict, message, next));
        }
        let setup = current.changed_to(setup)?;
        if setup.history && !current.history {
            let setup = Setup { history: true, ..current.clone() };
            let record = Record { setup, ..self.record().clone() };
            self.store().write(|change| change.save(&record)).await?;
            self.runner.record = record;
        }
        let current = &self.record().setup;
        let differs = !self.record().named
            && (other_policy || !current.policy.serves(&setup.policy) || owner != self.record().owner);
        let replaced = self.runner.cell().is_some_and(|cell| cell.built.directory != directory);
        let must_restart = replaced || (insists && other_policy);
        if may_wait && differs && !must_restart && self.has_cell() {
            self.runner.hold(holder);
            return Ok((self.runner.describe(), true));
        }
        self.runner.holders.retain(|other| !Arc::ptr_eq(other, &holder));
        let mut joins = (differs || replaced) && self.in_use().await;
        if joins && must_restart {
            return Err(self.runner.in_use_error(if replaced { ON_REPLACED } else { "with another policy" }));
        }
        if differs
            && !joins
            && let Some(unread) = self.unread_command().await
        {
            if other_policy {
                return Err(self.unread_error(&unread));
            }
            joins = !replaced;
        }
        let restarts = (differs || replaced) && !joins;
        if restarts {
            self.runner.end_cell().await;
        }
        if !self.record().named && !joins && !self.runner.is_up() {
            self.follow(setup, owner, who).await?;
        }
        if restarts {
            self.end_branch_cells().await;
            self.runner.schedule_restart();
        }
        if !self.record().named {
            self.wake().await?;
        }
        self.runner.hold(holder);
        Ok((self.runner.describe(), false))
    }

    fn has_cell(&self) -> bool {
        self.runner.is_up() || self.live_branches().iter().any(|branch| branch.describe().pid != 0)
    }

    async fn unread_command(&self) -> Option<String> {
        let mut unread = self.runner.unread_command();
        for branch in self.live_branches() {
            let theirs = branch.ask_runner(RunnerMessage::UnreadCommand);
            unread = unread.or(theirs.await.unwrap_or_default());
        }
        unread
    }

    fn unread_error(&self, unread: &str) -> Error {
        let message = "a detached command has ended under another policy, and nobody has read its output";
        let name = &self.record().name;
        let next =
            format_args!("Read it with `execctl {unread}`, or drop it with `execctl workspace stop {name}`.");
        Error::new(Code::Busy, message, next).with_retry(Retry::AfterChange)
    }

    /// Adopts an opener's setup, for the next cell.
    async fn follow(&mut self, setup: Setup, owner: User, who: Who) -> Result<()> {
        let record = Record { setup, owner, ..self.record().clone() };
        let same_policy = record.setup.revision == self.record().setup.revision;
        if !same_policy
            || !record.setup.policy.serves(&self.record().setup.policy)
            || record.owner != self.record().owner
        {
            self.store().write(|change| change.save(&record)).await?;
        }
        self.runner.record = record;
        if !same_policy {
            self.runner.audit(who, "open", "policy changed").await;
        }
        Ok(())
    }
}

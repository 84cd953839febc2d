//! Opening a directory's workspace. An unnamed one follows the policy of whoever acts in it, and never that of
//! somebody who only looks.

use std::sync::Arc;

use execd_policy::DirectoryId;
use execd_proto::{Code, Error, Policy, Result, Retry, Workspace};
use execd_sandbox::user::User;

use super::WorkspaceSupervisor;
use crate::outbox::Outbox;
use crate::runner::{Holder, ON_REPLACED, RunnerMessage, Supervisor};
use crate::secrets::Values;
use crate::store::{Record, Role, Setup, Who};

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
        // The same rule with another value is another caller's secret.
        let other_secrets = !self.record().named && setup.values.of_policy != current.values.of_policy;
        let other_policy = other_policy || other_secrets;
        if self.record().named && insists && other_policy {
            let next = format_args!("Name no policy, or change it with `execctl workspace rebuild {name}`.");
            let message = format_args!("this directory is the workspace {name:?}, which has another policy");
            return Err(Error::new(Code::Conflict, message, next));
        }
        if self.record().named && !setup.values.of_policy.is_empty() {
            self.set_values(Values { of_policy: setup.values.of_policy.clone(), ..current.values.clone() })
                .await?;
        }
        let current = &self.record().setup;
        if let Some(cell) = self.runner.cell() {
            cell.want_tools(who.uid, who.role == Role::Agent, &setup.policy.env);
        }
        let setup = current.changed_to(setup)?;
        if (setup.history, setup.had_git) != (current.history, current.had_git) {
            let setup = Setup { history: setup.history, had_git: setup.had_git, ..current.clone() };
            let record = Record { setup, ..self.record().clone() };
            self.store().write(|change| change.save(&record)).await?;
            self.runner.record = record;
        }
        let current = &self.record().setup;
        let differs = !self.record().named
            && (other_policy || !current.policy.serves(&setup.policy) || owner != self.record().owner);
        let replaced = self.runner.cell().is_some_and(|cell| cell.built.directory != directory);
        let must_restart = replaced || (insists && other_policy);
        self.runner.holders.retain(|other| !Arc::ptr_eq(other, &holder));
        if may_wait && differs && !must_restart && self.has_cell() {
            let inherited = (other_policy && self.in_use().await).then(|| self.inherited());
            self.runner.hold(holder);
            return Ok((Workspace { inherited, ..self.runner.describe() }, true));
        }
        let mut joins = (differs || replaced) && self.in_use().await;
        if joins && must_restart {
            return Err(self.in_use_error(if replaced { ON_REPLACED } else { "with another policy" }).await);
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
            self.runner.end_idle_cell().await;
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
        let inherited = (joins && other_policy).then(|| self.inherited());
        Ok((Workspace { inherited, ..self.runner.describe() }, false))
    }

    /// What a caller that named no policy gets by joining the cell. The values of variables may be secrets.
    fn inherited(&self) -> Policy {
        let mut policy = self.record().setup.policy.to_proto();
        policy.env.values_mut().for_each(String::clear);
        policy
    }

    /// Says what keeps the workspace's cell, or a branch's, in use.
    pub(super) async fn in_use_error(&mut self, how: &str) -> Error {
        let mut holders = Vec::from_iter(self.runner.holder().await);
        for branch in self.live_branches() {
            if holders.iter().any(Holder::is_command) {
                break;
            }
            holders.extend(branch.ask_runner(RunnerMessage::Holder).await.unwrap_or_default());
        }
        let holder = holders.iter().find(|it| it.is_command()).or(holders.first());
        Holder::error(holder, &self.record().name, how)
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
            || record.setup.values != self.record().setup.values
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

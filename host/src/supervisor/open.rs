//! Opening a directory's workspace. An unnamed one follows the policy of whoever acts in it, and never that of
//! somebody who only looks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use execd_client::grant::quoted;
use execd_proto::{Code, Error, Result, Retry, Workspace};
use futures_util::FutureExt;

use super::directory::ON_REPLACED;
use super::{Handle, Supervisor};
use crate::access::Who;
use crate::account::Charge;
use crate::lock;
use crate::outbox::Outbox;
use crate::place::DirectoryId;
use crate::store::{Record, Setup};
use crate::user::User;

/// A client's wish to use a directory.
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

/// A connection's openings that would restart a live cell, by workspace. Each waits for the connection's first
/// action there that does more than look.
#[derive(Default)]
pub(crate) struct Postponed(Mutex<HashMap<i64, (Opening, Charge)>>);

impl Postponed {
    /// Opens a workspace for looking, by a request of `size` bytes.
    pub async fn open(&self, workspace: &Handle, opening: Opening, size: usize) -> Result<Workspace> {
        // Without room to remember it, it is carried out now.
        let room = opening.holder.account.buffered.charge(2 * size + size_of::<Opening>(), false);
        let (wish, may_wait) = (opening.clone(), room.is_some());
        let (opened, waits) = workspace.run(move |it| it.open(opening, may_wait).boxed()).await?;
        match room.filter(|_| waits) {
            Some(room) => lock(&self.0).insert(workspace.key(), (wish, room)),
            None => lock(&self.0).remove(&workspace.key()),
        };
        Ok(opened)
    }

    pub async fn carry_out(&self, workspace: &Handle) -> Result<()> {
        let Some(opening) = lock(&self.0).get(&workspace.key()).map(|(opening, _)| opening.clone()) else {
            return Ok(());
        };
        workspace.run(|it| it.open(opening, false).boxed()).await?;
        lock(&self.0).remove(&workspace.key());
        Ok(())
    }
}

impl Supervisor {
    /// Also says whether the opening was put off, as it `may_wait`.
    async fn open(&mut self, opening: Opening, may_wait: bool) -> Result<(Workspace, bool)> {
        let Opening { setup, insists, directory, owner, who, holder } = opening;
        let (name, current) = (self.record.name.clone(), &self.record.setup);
        let other_policy = setup.backend != current.backend || setup.view.policy() != current.view.policy();
        if self.record.named && insists && other_policy {
            let next = format_args!("Name no policy, or change it with `execctl workspace rebuild {name}`.");
            let message = format_args!("this directory is the workspace {name:?}, which has another policy");
            return Err(Error::new(Code::Conflict, message, next));
        }
        let setup = current.changed_to(setup)?;
        let differs = !self.record.named
            && (other_policy || !current.view.serves(&setup.view) || owner != self.record.owner);
        let replaced = self.relay.as_ref().is_some_and(|relay| relay.cell.built().directory != directory);
        let must_restart = replaced || (insists && other_policy);
        if may_wait && differs && !must_restart && self.has_cell().await {
            self.hold(holder);
            return Ok((self.describe(), true));
        }
        self.holders.retain(|other| !Arc::ptr_eq(other, &holder));
        let mut joins = (differs || replaced) && self.in_use().await;
        if joins && must_restart {
            return Err(self.in_use_error(if replaced { ON_REPLACED } else { "with another policy" }));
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
            self.end_cell().await;
        }
        if !self.record.named && !joins && self.relay.is_none() {
            self.follow(setup, owner, who).await?;
        }
        if restarts {
            self.rest_branches().await;
            self.schedule_restart();
        }
        if !self.record.named {
            self.wake().await?;
        }
        self.hold(holder);
        Ok((self.describe(), false))
    }

    async fn has_cell(&self) -> bool {
        self.relay.is_some() || self.live_branches().await.iter().any(|branch| branch.describe().pid != 0)
    }

    /// How to read a detached command whose end nobody has been told. A restart would lose its output.
    pub(super) async fn unread_command(&self) -> Option<String> {
        let mut unread = self.own_unread_command();
        for branch in self.live_branches().await {
            let theirs = branch.run(|it| std::future::ready(Ok(it.own_unread_command())).boxed());
            unread = unread.or(theirs.await.unwrap_or_default());
        }
        unread
    }

    fn own_unread_command(&self) -> Option<String> {
        let command = quoted(self.relay.as_ref()?.uncollected.back()?);
        let branch = self.record.branch.as_ref().map(|branch| format!("--branch {} ", branch.name));
        Some(format!("{}output {command}", branch.unwrap_or_default()))
    }

    fn unread_error(&self, unread: &str) -> Error {
        let message = "a detached command has ended under another policy, and nobody has read its output";
        let name = &self.record.name;
        let next =
            format_args!("Read it with `execctl {unread}`, or drop it with `execctl workspace stop {name}`.");
        Error::new(Code::Busy, message, next).with_retry(Retry::AfterChange)
    }

    /// Takes on an opener's setup, for the next cell.
    async fn follow(&mut self, setup: Setup, owner: User, who: Who) -> Result<()> {
        let record = Record { setup, owner, ..self.record.clone() };
        let same_policy = record.setup.revision == self.record.setup.revision;
        if !same_policy
            || !record.setup.view.serves(&self.record.setup.view)
            || record.owner != self.record.owner
        {
            self.host.store.write(|change| change.save(&record)).await?;
        }
        self.record = record;
        if !same_policy {
            self.note(who, "open", "policy changed").await;
        }
        Ok(())
    }
}

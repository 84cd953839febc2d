//! Creating, starting, stopping and destroying. Each does its work first and records it last, with its reply,
//! so that a crash on the way leaves the record as it was and the id free.

use std::time::Duration;

use execd_proto::{
    Call, Code, Create, Destroy, Effect, Error, Outcome, Phase, Reply, Result, Retry, Start, Stop, Workspace,
};

use super::Supervisor;
use crate::access::Who;
use crate::store::{Change, Record};
use crate::ticket::Ticket;
use crate::user::User;
use crate::{crash, registry, remove};

impl Supervisor {
    /// Makes the workspace exist. Until then only this supervisor knows of it.
    pub async fn create(&mut self, wanted: Record, ticket: Ticket) -> Result<Reply> {
        let created = self.take_on(wanted, &ticket, Create::wrap).await;
        if created.is_err() || ticket.dry_run {
            self.vanish(registry::destroyed(&self.record.name)).await;
        }
        created
    }

    /// Turns an on-demand workspace into the named one that is `wanted`, keeping its ids and private home.
    pub async fn take_name(&mut self, wanted: Record, ticket: Ticket) -> Result<Reply> {
        if self.in_use().await {
            let next =
                format_args!("Wait for its commands, or run `execctl workspace stop {}`.", self.record.name);
            return Err(Error::new(Code::Busy, "the directory is in use without a name", next));
        }
        let Record { key, incarnation, setup, .. } = self.record.clone();
        let wanted = Record { key, incarnation, setup: setup.changed_to(wanted.setup)?, ..wanted };
        if !ticket.dry_run {
            self.end_cell().await;
        }
        let created = self.take_on(wanted, &ticket, Create::wrap).await;
        self.host.registry.unname(&self.record);
        if !ticket.dry_run {
            self.rest_branches().await;
        }
        created
    }

    pub async fn start(&mut self, caller: User, ticket: Ticket) -> Result<Reply> {
        self.host.config.admit(self.record.setup.backend)?;
        self.recover_rebuild().await?;
        // The owner's groups may have changed since the last start.
        let owner = if caller.uid == self.record.owner.uid && self.relay.is_none() {
            caller
        } else {
            self.record.owner.clone()
        };
        self.take_on(
            Record { running: self.record.named, owner, ..self.record.clone() },
            &ticket,
            Start::wrap,
        )
        .await
    }

    /// Takes on the record `wanted`, with a cell if it calls for one, or stays as it was.
    async fn take_on(
        &mut self,
        wanted: Record,
        ticket: &Ticket,
        wrap: fn(Workspace) -> Outcome,
    ) -> Result<Reply> {
        let runs = wanted.running || !wanted.named;
        if ticket.dry_run {
            self.prove(&wanted.setup, true).await?;
            let phase = if runs { Phase::Running } else { Phase::Stopped }.into();
            return Ok(ticket.reply(wrap(Workspace { phase, ..super::describe(&wanted) })));
        }
        let (before, ran) = (std::mem::replace(&mut self.record, wanted), self.relay.is_some());
        let launched = if runs { self.launch().await } else { Ok(()) };
        crash::point("start:launched");
        let recorded = self.record_launch(launched, ticket, wrap).await;
        crash::point("start:recorded");
        if recorded.is_err() {
            if !ran {
                self.end_cell().await;
            }
            self.record = before;
            self.schedule_restart();
        }
        recorded
    }

    /// Records the workspace as it now is, and that as the ticket's answer, if its cell was `launched`.
    pub(super) async fn record_launch(
        &self,
        launched: Result<()>,
        ticket: &Ticket,
        wrap: fn(Workspace) -> Outcome,
    ) -> Result<Reply> {
        launched?;
        let reply = ticket.reply(wrap(self.describe()));
        self.host.store.write(|change| self.record_with(change, ticket, &reply)).await.map(|()| reply)
    }

    fn record_with(&self, change: &Change, ticket: &Ticket, reply: &Reply) -> rusqlite::Result<()> {
        change.save(&self.record)?;
        ticket.settle(change, Some(&self.record), reply)
    }

    pub async fn stop(&mut self, ticket: Ticket) -> Result<Reply> {
        if ticket.dry_run {
            return Ok(ticket.reply(Stop::wrap(Workspace {
                phase: Phase::Stopped.into(),
                pid: 0,
                ..self.describe()
            })));
        }
        self.wind_down(Duration::ZERO).await;
        self.record.running = false;
        self.holders.clear();
        let reply = ticket.reply(Stop::wrap(self.describe()));
        // It has stopped either way. If even the reserve does not help, the next host starts it again.
        let _ = self
            .host
            .store
            .write_to_relieve(|change| {
                self.record_with(change, &ticket, &reply)?;
                change.stop_grants(self.record.key)
            })
            .await;
        self.rest_branches().await;
        Ok(reply)
    }

    pub async fn destroy(&mut self, force: bool, ticket: Ticket) -> Result<Reply> {
        if !force {
            self.check_no_undecided_branch().await?;
        }
        let reply = ticket.reply(Destroy::wrap(Workspace {
            phase: Phase::Destroyed.into(),
            pid: 0,
            ..self.describe()
        }));
        if !ticket.dry_run {
            let record = |change: &Change, record: &Record| {
                change.mark_destroyed(record)?;
                ticket.settle(change, Some(record), &reply)
            };
            self.erase(record).await?;
        }
        Ok(reply)
    }

    /// Destroys an on-demand workspace that nothing uses, and says whether it was one.
    pub async fn collect(&mut self, dry_run: bool) -> Result<bool> {
        let unused =
            !self.record.named && self.check_no_undecided_branch().await.is_ok() && !self.in_use().await;
        if unused && !dry_run {
            self.erase(|_, _| Ok(())).await?;
            self.note(Who::host(), "gc", "destroyed").await;
        }
        Ok(unused)
    }

    async fn erase(&mut self, also: impl Fn(&Change, &Record) -> rusqlite::Result<()> + Sync) -> Result<()> {
        self.wind_down(Duration::ZERO).await;
        if !self.unsettled.is_empty() && self.launch().await.is_ok() {
            // The journal is about to go, so a half-made change had to be put right first.
            self.end_cell().await;
        }
        // A commit under way ends first, one way or the other.
        let _ = self.host.settle_branches(self.record.key).await;
        self.rest_branches().await;
        let branches = self.host.store.branches(self.record.key).await?;
        let forget = |change: &Change| {
            branches.iter().try_for_each(|branch| change.forget_branch(branch.key))?;
            change.destroy(&self.record)?;
            also(change, &self.record)
        };
        let mut erased = self.host.store.write_to_relieve(forget).await;
        if erased.is_err() {
            // What fills the disk may be this very workspace's private home.
            remove::discard(self.home(&self.record.setup)).await;
            erased = self
                .host
                .store
                .write_to_relieve(forget)
                .await
                .map_err(|error| error.with_effect(Effect::Unknown).with_retry(Retry::Later));
        }
        erased.inspect_err(|_| self.schedule_restart())?;
        crash::point("destroy:recorded");
        self.discard_branches(branches).await;
        self.vanish(registry::destroyed(&self.record.name)).await;
        self.host.store.reserve.refill();
        Ok(())
    }

    /// Leaves nothing of the workspace in the host, and from now on gives `answer`. What is left after a failure
    /// goes with `gc`.
    pub(super) async fn vanish(&mut self, answer: Error) {
        self.ended = Some(answer);
        self.alarm = None;
        self.host.registry.unname(&self.record);
        remove::discard(self.host.state.folder(self.record.key)).await;
        let _ = self.host.store.drop_scope(self.record.scope()).await;
        self.host.registry.remove(&self.record);
    }
}

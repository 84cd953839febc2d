//! What a cell has for as long as an agent runs in it, and who may start commands in a cell that has secrets.

use std::sync::Arc;
use std::time::Duration;

use execd_policy::{Granted, Image, SecretRule, SecretValues};
use execd_proto::{Code, Error, Result, Retry};

use super::job::is_command;
use super::{Holder, Job, Runner, Supervisor};
use crate::lock;
use crate::outbox::Outbox;
use crate::store::Setup;

pub(crate) struct Lease {
    pub holder: Arc<Outbox>,
    pub granted: Granted,
    pub values: SecretValues,
    /// The backend and policy of a branch that does not have its workspace's.
    pub base: Option<Setup>,
    /// The name of a directory that the workspace keeps for leases.
    pub directory: Option<String>,
}

/// Puts a lease in force, whole or not at all.
pub(super) async fn begin(supervisor: &mut impl Supervisor, lease: Lease) -> Result<()> {
    let runner = supervisor.runner();
    runner.end_abandoned_lease().await;
    // A command that is there already could read the agent's placeholders, and would have another policy than its own.
    let needs_it_alone =
        lease.base.is_some() || !(lease.granted.net.secrets.is_empty() || runner.record.workspace_is_named());
    if runner.lease.is_some() || (needs_it_alone && runner.has_work().await) {
        let (holder, place) =
            (runner.holder().await, if runner.lease.is_some() { "by an agent" } else { "already" });
        return Err(Holder::error(holder.as_ref(), &runner.record.name, place));
    }
    let holder = lease.holder.clone();
    runner.lease = Some(lease.into());
    let applied = async {
        supervisor.take_base().await?;
        let was_up = supervisor.runner().is_up();
        // A new cell has it from the start.
        supervisor.wake().await?;
        let missing = if was_up { supervisor.runner().apply_grants().await?.missing } else { Vec::new() };
        let Some((what, why)) = missing.first() else { return Ok(()) };
        Err(Error::new(Code::Io, format_args!("commands cannot be given {what}: {why}"), "Try again."))
    };
    let (applied, runner) = (applied.await, supervisor.runner());
    match applied {
        Ok(()) => runner.hold(holder),
        Err(_) => runner.end_lease().await,
    }
    applied
}

impl Runner {
    /// The backend and policy of a branch that does not have its workspace's.
    pub fn own_base(&self) -> Option<&Setup> {
        self.lease.as_ref()?.base.as_ref()
    }

    pub(super) fn is_leased_by(&self, connection: *const Outbox) -> bool {
        self.lease.as_ref().is_some_and(|lease| Arc::as_ptr(&lease.holder) == connection)
    }

    /// The setup with all that the lease adds, if there is one.
    pub(super) fn leased_setup(&self) -> Option<Setup> {
        let both = [&self.record.setup.granted, &self.lease.as_ref()?.granted];
        Some(Setup { granted: Granted::sum(both.map(Granted::clone)), ..self.record.setup.clone() })
    }

    pub(super) async fn end_abandoned_lease(&mut self) {
        if self.lease.as_ref().is_some_and(|lease| lease.holder.closed().is_some()) {
            self.end_lease().await;
        }
    }

    pub(super) async fn end_lease(&mut self) {
        self.end_marks();
        self.host.temporary.end(self.place(), |_| true);
        if self.record.branch.is_some() {
            self.wind_down(Duration::ZERO).await;
        }
        let Some(lease) = self.lease.take() else { return };
        self.holders.retain(|other| !Arc::ptr_eq(other, &lease.holder));
        // The placeholders of protected settings go with the cell.
        if !self.record.named && !self.in_use().await && self.unread_command().is_none() {
            self.end_idle_cell().await;
        }
        // A failure kills the cell.
        let _ = self.apply_grants().await;
        self.publish();
    }

    /// Refuses a job that would run under another policy than it named, or with secrets that it did not name. Those of a
    /// named workspace, and of grants, are for every command.
    pub(super) fn check_may_join(&self, job: &Job) -> Result<()> {
        if job.action.only_looks() || self.record.workspace_is_named() {
            return Ok(());
        }
        let Setup { policy, values, .. } = &self.record.setup;
        let key = self.record.workspace_key();
        let named = job.sender.upgrade().and_then(|it| lock(&it.named).get(&key).cloned());
        let lease = self.lease.as_ref().filter(|_| !self.is_leased_by(job.sender.as_ptr()));
        let busy = |why: String, next| Err(Error::new(Code::Busy, why, next).with_retry(Retry::AfterChange));
        let lacks = |secret: &SecretRule| {
            format!("the cell has the secret {}, which this call did not name", secret.name)
        };
        let wait = match self.record.branch {
            Some(_) => "Wait until its agent has ended, or do this in a fork, from `branch create --from`.",
            None => "Wait until its agent has ended, or start agents without --in-place.",
        };
        let is_own =
            |wanted: &&Image| policy.image.iter().any(|it| it.name == wanted.name || it.id == wanted.id);
        if let Some(Image { name, .. }) =
            named.as_ref().and_then(|it| it.image.as_ref()).filter(|it| !is_own(it))
        {
            let message =
                format_args!("the branch was not made in the image {name}, and keeps its own system");
            return Err(Error::new(Code::Conflict, message, "Leave out `--image`, or make another branch."));
        }
        match (lease.and_then(|it| it.granted.net.secrets.first()), policy.net.secrets.first()) {
            _ if named.is_some() && lease.is_some_and(|it| it.base.is_some()) => {
                busy("an agent runs in the branch, under a policy of its own".into(), wait)
            }
            _ if !is_command(&job.action) => Ok(()),
            (Some(secret), _) => busy(lacks(secret), wait),
            (_, Some(secret)) if named.as_ref().map(|it| &it.secrets) != Some(&values.of_policy) => busy(
                lacks(secret),
                "Name the same policy and secrets, or wait for the commands that named them.",
            ),
            _ => Ok(()),
        }
    }
}

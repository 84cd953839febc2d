//! A workspace's part in grants: recording each decision with the policy that it makes, and carrying that policy to
//! the live cells.

use std::sync::Arc;
use std::time::Duration;

use execd_policy::{Ability, Granted, MAX_PATHS, ResolvedPolicy, SecretValues};
use execd_proto::*;
use futures_util::future::join_all;

use super::WorkspaceSupervisor;
use crate::branch::BranchMessage;
use crate::cell::{Regranted, clear_mount_points};
use crate::context::{Context, Life};
use crate::crash;
use crate::outbox::Outbox;
use crate::runner::Supervisor;
use crate::store::{Change, GrantRecord, Operation, Record, now_ms};

/// Requests that wait for an answer, in one workspace.
pub(crate) const MAX_PENDING: usize = 16;
/// All of a workspace's grants, resolved. With the policy they must fit a frame.
pub(crate) const MAX_GRANTED_BYTES: usize = 32 << 10;
/// The longest sleep before an expiry. Timers use CLOCK_MONOTONIC, which stands still while the machine is suspended.
const CHECK_CLOCK: Duration = Duration::from_secs(60);
/// How many sentences a revoke gives about processes that still have a path open. They must fit a frame.
const MAX_HELD: usize = 64;

impl WorkspaceSupervisor {
    pub async fn admit_grant(
        &mut self,
        grant: GrantRecord,
        asker: Option<Arc<Outbox>>,
        operation: Operation,
    ) -> Result<Reply> {
        if let Some(recorded) = operation.replay(self.store()).await? {
            return Ok(recorded);
        }
        self.check_may_run().await?;
        let is_pending = grant.state == GrantState::Pending;
        if is_pending && self.store().grants_in(self.key(), GrantState::Pending).await?.len() >= MAX_PENDING {
            let message = format_args!("the workspace has {MAX_PENDING} requests that wait for an answer");
            return Err(Error::new(Code::Busy, message, "Wait until one is answered, then ask again."));
        }
        // The ledger only keeps the id from being used for anything else.
        let reply = operation.reply(RequestGrant::wrap(Grant::default()));
        let record = |change: &Change| {
            operation.settle(change, Some(self.record()), &reply)?;
            change.save_grant(&grant, operation.who())
        };
        self.store().write(record).await?;
        if is_pending {
            asker
                .iter()
                .for_each(|asker| self.runner.host.temporary.note_asker(self.key(), &grant.id, asker));
            expire_when_due(&self.runner.host, &grant);
        }
        Ok(reply)
    }

    /// `chosen` is what to grant, or why that cannot be.
    pub async fn allow_grant(
        &mut self,
        id: String,
        chosen: Result<(Granted, SecretValues)>,
        term: GrantTerm,
        note: String,
        operation: Operation,
    ) -> Result<Reply> {
        self.recover_rebuild().await?;
        let mut grant = self.grant(&id).await?;
        let same = |(chosen, _): &(Granted, _)| {
            chosen.to_proto() == grant.terms.granted.to_proto() && term == grant.terms.term
        };
        match grant.state {
            GrantState::Pending => {}
            GrantState::Allowed if chosen.as_ref().is_ok_and(same) => {
                return self.repeat(&operation, AllowGrant::wrap(grant.describe(operation.who()))).await;
            }
            _ => return Err(grant.already_settled()),
        }
        let (granted, values) = chosen?;
        (grant.state, grant.terms.granted, grant.terms.note, grant.terms.term) =
            (GrantState::Allowed, granted, note, term);
        self.record().setup.backend.require(Ability::LiveGrants)?;
        let (mut record, end) = (self.with_grant(&mut grant).await?, self.end_of(&grant)?);
        let mut all = self.store().grants_in(self.key(), GrantState::Allowed).await?;
        all.push(grant.clone());
        check_room(&Granted::sum(all.into_iter().map(|it| it.terms.granted)), &record.setup.policy)?;
        if end.is_none() {
            record.setup.values.of_grants.add(&values);
        }
        let reply = operation.reply(AllowGrant::wrap(grant.describe(operation.who())));
        self.decide_grant(record, &grant, &operation, Some(&reply)).await?;
        end.into_iter().for_each(|end| self.add_temporary(&grant, values.clone(), end));

        let mut missing = self.apply_grants().await.missing.into_iter();
        let granted = &grant.terms.granted;
        let paths = granted.paths.iter().map(|path| path.real.to_string());
        let own: Vec<_> = paths.chain(granted.services().into_iter().map(|(name, _)| name)).collect();
        let Some((what, why)) = missing.find(|(what, _)| own.contains(what)) else { return Ok(reply) };
        let message = format!("it is allowed, but commands cannot reach {what} yet: {why}");
        let next = "Restart the workspace with `execctl workspace rebuild`, or revoke the grant.";
        let error = Error::new(Code::Io, message, next).with_retry(Retry::AfterChange);
        let partly = operation.reply(Outcome::Error(error.with_effect(Effect::Applied)));
        // A replay must give the same answer. So if the error cannot be recorded, the recorded success is sent, and only
        // the notes of `hello` name what is missing.
        let amend = |change: &Change| operation.amend(change, Some(self.record()), &partly);
        Ok(if self.store().write_to_relieve(amend).await.is_ok() { partly } else { reply })
    }

    pub async fn deny_grant(&mut self, id: String, note: String, operation: Operation) -> Result<Reply> {
        let mut grant = self.grant(&id).await?;
        let answer = |grant: &GrantRecord| DenyGrant::wrap(grant.describe(operation.who()));
        match grant.state {
            GrantState::Pending => (grant.state, grant.terms.note) = (GrantState::Denied, note),
            GrantState::Denied => return self.repeat(&operation, answer(&grant)).await,
            _ => return Err(grant.already_settled()),
        }
        let reply = operation.reply(answer(&grant));
        self.decide_grant(self.record().clone(), &grant, &operation, Some(&reply)).await.map(|()| reply)
    }

    pub async fn revoke_grant(&mut self, id: String, operation: Operation) -> Result<Reply> {
        self.recover_rebuild().await?;
        let mut grant = self.grant(&id).await?;
        let mut still_held = Vec::new();
        match grant.state {
            GrantState::Allowed => {
                grant.state = GrantState::Revoked;
                let record = self.with_grant(&mut grant).await?;
                // A temporary one goes even if that cannot be recorded.
                self.runner.host.temporary.remove(self.key(), |it| it.id == id);
                let decided = self.decide_grant(record, &grant, &operation, None).await;
                still_held = self.apply_grants().await.held;
                decided?;
                still_held.truncate(MAX_HELD);
                still_held.extend(self.still_given(&grant.terms.granted));
                let (setup, revoked) = (&self.record().setup, &grant.terms.granted);
                let open = self.store().grants_in(self.key(), GrantState::Allowed).await.unwrap_or_default();
                let in_use =
                    Granted::sum(open.into_iter().map(|it| it.terms.granted).chain([setup.granted.clone()]));
                clear_mount_points(&self.runner.home(setup), &setup.policy, &in_use, revoked);
            }
            GrantState::Revoked => {}
            GrantState::Pending => {
                return Err(Error::new(Code::WrongPhase, "the request is still pending", "Deny it."));
            }
            _ => return Err(grant.already_settled()),
        }
        let grant = Some(grant.describe(operation.who()));
        self.repeat(&operation, RevokeGrant::wrap(RevokeGrantResult { grant, still_held })).await
    }

    /// Loads a request, first expiring those whose timer is late.
    async fn grant(&self, id: &str) -> Result<GrantRecord> {
        self.store().write_to_relieve(|change| change.expire_grants(self.key())).await?;
        self.store().grant(self.key(), id).await?.ok_or_else(Error::id_expired)
    }

    /// The workspace's record once `grant` has its new state.
    async fn with_grant(&self, grant: &mut GrantRecord) -> Result<Record> {
        let mut allowed = self.store().grants_in(self.key(), GrantState::Allowed).await?;
        allowed.retain(|other| other.id != grant.id);
        allowed.extend((grant.state == GrantState::Allowed).then(|| grant.clone()));
        let mut record = self.record().clone();
        allowed.retain(|it| it.terms.term == GrantTerm::Unspecified);
        record.setup.granted = Granted::sum(allowed.into_iter().map(|it| it.terms.granted));
        record.setup.values.of_grants.retain(&record.setup.granted.net.secrets);
        record.setup.revision += 1;
        grant.terms.revision = record.setup.revision;
        Ok(record)
    }

    /// Records a decision and the policy that it makes, or neither.
    async fn decide_grant(
        &mut self,
        record: Record,
        grant: &GrantRecord,
        operation: &Operation,
        reply: Option<&Reply>,
    ) -> Result<()> {
        crash::point("grant:deciding");
        let decide = |change: &Change| {
            change.save(&record)?;
            reply.iter().try_for_each(|reply| operation.settle(change, Some(&record), reply))?;
            change.save_grant(grant, operation.who())
        };
        self.store().write_to_relieve(decide).await?;
        crash::point("grant:decided");
        self.runner.record = record;
        self.runner.publish();
        Ok(())
    }

    /// Replies to an idempotent action. A failure to record that is harmless, since a retry gives the same reply.
    async fn repeat(&self, operation: &Operation, outcome: Outcome) -> Result<Reply> {
        let reply = operation.reply(outcome);
        let _ = self.store().write(|change| operation.settle(change, Some(self.record()), &reply)).await;
        Ok(reply)
    }

    /// Brings the workspace's cell and its branches' in line with its grants.
    pub(super) async fn apply_grants(&mut self) -> Regranted {
        let own = self.runner.apply_grants().await;
        let (setup, branches) = (&self.record().setup, self.live_branches());
        let regrant = |to| BranchMessage::Regrant {
            granted: setup.granted.clone(),
            values: setup.values.clone(),
            revision: setup.revision,
            to,
        };
        let others = join_all(branches.iter().map(|it| it.ask(regrant))).await;
        let mut all = Regranted::default();
        for Regranted { held, missing } in [own].into_iter().chain(others).flatten() {
            all.held.extend(held);
            all.missing.extend(missing);
        }
        all
    }

    /// A sentence about what of a revoked grant the policy or another grant still gives.
    fn still_given(&self, revoked: &Granted) -> Option<String> {
        let setup = &self.record().setup;
        let mut lost = revoked.beyond(&setup.granted, &setup.policy);
        lost.paths.retain(|path| !path.is_in(&setup.policy));
        lost.net = lost.net.beyond(&setup.policy.net);
        let kept = revoked.beyond(&lost, &setup.policy);
        let flags = kept.to_proto().grant_flags();
        (!kept.is_empty()).then(|| format!("The policy or another grant still gives {flags}."))
    }
}

fn check_room(granted: &Granted, policy: &ResolvedPolicy) -> Result<()> {
    if granted.paths.len() > MAX_PATHS
        || granted.bytes() > MAX_GRANTED_BYTES
        || granted.net.union(&policy.net).is_err()
    {
        let next = "Revoke another grant first, or allow only a part.";
        return Err(Error::new(Code::TooLarge, "the workspace has no room for so many grants", next));
    }
    Ok(())
}

/// Closes a pending request when its time is up. Until then an on-demand host stays.
pub(crate) fn expire_when_due(host: &Arc<Context>, grant: &GrantRecord) {
    let (host, key, id, working) = (host.clone(), grant.workspace, grant.id.clone(), host.work.enter());
    tokio::spawn(async move {
        let _working = working;
        loop {
            let changed = host.store.grant_changed.notified();
            let left = match host.store.grant(key, &id).await {
                Ok(Some(grant)) if grant.state == GrantState::Pending => grant.expires_ms - now_ms(),
                _ => return host.temporary.forget_asker(key, &id),
            };
            if left <= 0 && host.store.write_to_relieve(|change| change.expire_grants(key)).await.is_ok() {
                continue;
            }
            let pause = u64::try_from(left).map_or(CHECK_CLOCK, Duration::from_millis);
            tokio::select! {
                () = changed => {}
                () = tokio::time::sleep(pause.min(CHECK_CLOCK)) => {}
                () = host.reaches(Life::Draining) => return,
            }
        }
    });
}

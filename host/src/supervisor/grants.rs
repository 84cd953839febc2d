//! A workspace's part in grants: recording each decision with the policy that it makes, and carrying that policy to
//! the live cells.

use execd_proto::*;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use super::{Handle, Supervisor};
use crate::cell::{Ability, Regranted, View, clear_mount_points};
use crate::grants::{self, Extra, MAX_GRANTED_BYTES, MAX_PENDING};
use crate::policy::Reach;
use crate::store::{GrantRecord, Record, Setup};
use crate::ticket::Ticket;
use crate::{crash, policy};

/// Sentences about what is still held. They fit a frame.
const MAX_HELD: usize = 64;

impl Handle {
    /// Gives a branch its workspace's grants.
    fn regrant(&self, granted: Extra, revision: u64) -> BoxFuture<'_, Result<Regranted>> {
        self.run(move |branch| {
            (branch.record.setup.granted, branch.record.setup.revision) = (granted, revision);
            async {
                // Its running commands can write there from now on.
                if branch.relay.is_some() {
                    branch.note_not_held().await.inspect_err(|error| branch.give_up_cell(error))?;
                }
                branch.apply_grants().await
            }
            .boxed()
        })
        .boxed()
    }
}

impl Supervisor {
    pub async fn admit_grant(&mut self, grant: GrantRecord, ticket: Ticket) -> Result<Reply> {
        if let Some(recorded) = ticket.replay(&self.host.store).await? {
            return Ok(recorded);
        }
        self.check_may_run().await?;
        let is_pending = grant.state == GrantState::Pending;
        if is_pending
            && self.host.store.grants_in(self.record.key, GrantState::Pending).await?.len() >= MAX_PENDING
        {
            let message = format_args!("the workspace has {MAX_PENDING} requests that wait for an answer");
            return Err(Error::new(Code::Busy, message, "Wait until one is answered, then ask again."));
        }
        // The ledger only keeps the id from being used for anything else.
        let reply = ticket.reply(RequestGrant::wrap(Grant::default()));
        self.host
            .store
            .write(|change| {
                ticket.settle(change, Some(&self.record), &reply)?;
                change.save_grant(&grant, ticket.who())
            })
            .await?;
        if is_pending {
            grants::watch(&self.host, &grant);
        }
        Ok(reply)
    }

    /// `chosen` is what to grant, or why that cannot be.
    pub async fn allow_grant(
        &mut self,
        id: String,
        chosen: Result<Extra>,
        note: String,
        ticket: Ticket,
    ) -> Result<Reply> {
        self.recover_rebuild().await?;
        let mut grant = self.grant(&id).await?;
        let same = |chosen: &Extra| chosen.policy() == grant.terms.granted.policy();
        match grant.state {
            GrantState::Pending => {}
            GrantState::Allowed if chosen.as_ref().is_ok_and(same) => {
                return self.repeat(&ticket, AllowGrant::wrap(grants::describe(&grant, ticket.who()))).await;
            }
            _ => return Err(grant.already_settled()),
        }
        (grant.state, grant.terms.granted, grant.terms.note) = (GrantState::Allowed, chosen?, note);
        self.record.setup.backend.require(Ability::LiveGrants)?;
        let record = self.with_grant(&mut grant).await?;
        check_room(&record)?;
        let reply = ticket.reply(AllowGrant::wrap(grants::describe(&grant, ticket.who())));
        self.decide_grant(record, &grant, &ticket, Some(&reply)).await?;

        let mut missing = self.spread_grants().await.missing.into_iter();
        let granted = &grant.terms.granted;
        let paths = granted.paths.iter().map(|path| path.place.to_string());
        let own: Vec<_> = paths.chain(granted.doors().into_iter().map(|(name, _)| name)).collect();
        let Some((what, why)) = missing.find(|(what, _)| own.contains(what)) else { return Ok(reply) };
        let message = format!("it is allowed, but commands cannot reach {what} yet: {why}");
        let next = "Restart the workspace with `execctl workspace rebuild`, or revoke the grant.";
        let error = Error::new(Code::Io, message, next).with_retry(Retry::AfterChange);
        let partly = ticket.reply(Outcome::Error(error.with_effect(Effect::Applied)));
        // Only what is recorded is told, so that a replay agrees. If that is the yes, `hello` tells of the lack.
        let amended = self
            .host
            .store
            .write_to_relieve(|change| ticket.amend(change, Some(&self.record), &partly))
            .await;
        Ok(if amended.is_ok() { partly } else { reply })
    }

    pub async fn deny_grant(&mut self, id: String, note: String, ticket: Ticket) -> Result<Reply> {
        let mut grant = self.grant(&id).await?;
        let answer = |grant: &_| DenyGrant::wrap(grants::describe(grant, ticket.who()));
        match grant.state {
            GrantState::Pending => (grant.state, grant.terms.note) = (GrantState::Denied, note),
            GrantState::Denied => return self.repeat(&ticket, answer(&grant)).await,
            _ => return Err(grant.already_settled()),
        }
        let reply = ticket.reply(answer(&grant));
        self.decide_grant(self.record.clone(), &grant, &ticket, Some(&reply)).await.map(|()| reply)
    }

    pub async fn revoke_grant(&mut self, id: String, ticket: Ticket) -> Result<Reply> {
        self.recover_rebuild().await?;
        let mut grant = self.grant(&id).await?;
        let mut still_held = Vec::new();
        match grant.state {
            GrantState::Allowed => {
                grant.state = GrantState::Revoked;
                let record = self.with_grant(&mut grant).await?;
                self.decide_grant(record, &grant, &ticket, None).await?;
                still_held = self.spread_grants().await.held;
                still_held.truncate(MAX_HELD);
                still_held.extend(self.left_of(&grant.terms.granted));
                let (setup, revoked) = (&self.record.setup, &grant.terms.granted);
                clear_mount_points(&self.home(setup), &setup.view, &setup.granted, revoked);
            }
            GrantState::Revoked => {}
            GrantState::Pending => {
                return Err(Error::new(Code::WrongPhase, "the request is still pending", "Deny it."));
            }
            _ => return Err(grant.already_settled()),
        }
        let grant = Some(grants::describe(&grant, ticket.who()));
        self.repeat(&ticket, RevokeGrant::wrap(RevokeGrantResult { grant, still_held })).await
    }

    /// A request as it stands now. Its timer may be late.
    async fn grant(&self, id: &str) -> Result<GrantRecord> {
        self.host.store.write_to_relieve(|change| change.expire_grants(self.record.key)).await?;
        self.host.store.grant(self.record.key, id).await?.ok_or_else(Error::id_expired)
    }

    /// The workspace's record once `grant` has its new state.
    async fn with_grant(&self, grant: &mut GrantRecord) -> Result<Record> {
        let mut allowed = self.host.store.grants_in(self.record.key, GrantState::Allowed).await?;
        allowed.retain(|other| other.id != grant.id);
        allowed.extend((grant.state == GrantState::Allowed).then(|| grant.clone()));
        let mut record = self.record.clone();
        record.setup.granted = Extra::sum(allowed.into_iter().map(|it| it.terms.granted));
        record.setup.revision += 1;
        grant.terms.revision = record.setup.revision;
        Ok(record)
    }

    /// Records a decision and the policy that it makes, or neither.
    async fn decide_grant(
        &mut self,
        record: Record,
        grant: &GrantRecord,
        ticket: &Ticket,
        reply: Option<&Reply>,
    ) -> Result<()> {
        crash::point("grant:deciding");
        self.host
            .store
            .write_to_relieve(|change| {
                change.save(&record)?;
                reply.iter().try_for_each(|reply| ticket.settle(change, Some(&record), reply))?;
                change.save_grant(grant, ticket.who())
            })
            .await?;
        crash::point("grant:decided");
        self.record = record;
        self.publish();
        Ok(())
    }

    /// The reply to an action that changes nothing more, and would say as much if it ran again.
    async fn repeat(&self, ticket: &Ticket, outcome: Outcome) -> Result<Reply> {
        let reply = ticket.reply(outcome);
        let _ = self.host.store.write(|change| ticket.settle(change, Some(&self.record), &reply)).await;
        Ok(reply)
    }

    /// Brings the workspace's cell and its branches' in line with its grants.
    async fn spread_grants(&mut self) -> Regranted {
        let own = self.apply_grants().await;
        let (setup, branches) = (&self.record.setup, self.live_branches().await);
        let others =
            join_all(branches.iter().map(|it| it.regrant(setup.granted.clone(), setup.revision))).await;
        let mut all = Regranted::default();
        for Regranted { held, missing } in [own].into_iter().chain(others).flatten() {
            all.held.extend(held);
            all.missing.extend(missing);
        }
        all
    }

    /// Brings the live cell in line with the grants. One that is left half changed is ended.
    pub(super) async fn apply_grants(&mut self) -> Result<Regranted> {
        let applied = async {
            let Some(relay) = &mut self.relay else { return Ok(Regranted::default()) };
            let (host, setup) = (&self.host, &self.record.setup);
            let mut done =
                relay.cell.regrant(&host.config.launcher, &setup.view, &setup.granted, &host.secret).await?;
            self.regrant_network(&mut done).await.map(|()| done)
        };
        applied.await.inspect_err(|error| self.give_up_cell(error))
    }

    async fn regrant_network(&mut self, done: &mut Regranted) -> Result<()> {
        let Setup { view, granted, .. } = self.record.setup.clone();
        let all = View { reach: granted.reach_with(&view), ..view.clone() };
        if let Ok(held) = self.apply_reach(&all).await {
            done.held.extend(held);
            return Ok(());
        }
        // A command may listen on a granted port. That must not hold up any other grant, or a revoke.
        let mut most = View { reach: Reach { rules: all.reach.rules, ..view.reach.clone() }, ..view };
        for (name, door) in granted.doors() {
            let wider = View { reach: door.reach_with(&most), ..most.clone() };
            match self.apply_reach(&wider).await {
                Ok(_) => most = wider,
                Err(error) => done.missing.push((name, error.message)),
            }
        }
        done.held.extend(self.apply_reach(&most).await?);
        Ok(())
    }

    fn give_up_cell(&mut self, error: &Error) {
        if let Some(relay) = &mut self.relay {
            relay.condemn(format!("could not be given its grants ({})", error.message));
        }
    }

    /// What the policy or another grant still gives of a revoked one.
    fn left_of(&self, revoked: &Extra) -> Option<String> {
        let setup = &self.record.setup;
        let mut lost = revoked.beyond(&setup.granted, &setup.view);
        lost.paths.retain(|path| !path.is_in(&setup.view));
        lost.reach = lost.reach.beyond(&setup.view.reach);
        let kept = revoked.beyond(&lost, &setup.view);
        let flags = execd_client::grant::flags(&kept.policy());
        (!kept.is_empty()).then(|| format!("The policy or another grant still gives {flags}."))
    }
}

fn check_room(record: &Record) -> Result<()> {
    let granted = &record.setup.granted;
    if granted.paths.len() > policy::MAX_PATHS
        || granted.bytes() > MAX_GRANTED_BYTES
        || granted.reach.union(&record.setup.view.reach).is_err()
    {
        let next = "Revoke another grant first, or allow only a part.";
        return Err(Error::new(Code::TooLarge, "the workspace has no room for so many grants", next));
    }
    Ok(())
}

//! The asker's side: admitting a request, and waiting for its answer.

use std::sync::Arc;

use execd_proto::*;
use futures_util::FutureExt;

use super::{DEFAULT_TIMEOUT_MS, Extra, MAX_GRANTED_BYTES, MAX_TIMEOUT_MS, check_size};
use crate::access::{Role, Who};
use crate::cell::Ability;
use crate::host::{Life, Shared};
use crate::place::Place;
use crate::policy::Reach;
use crate::route::Client;
use crate::store::{self, GrantRecord, Record, Terms, now_ms};
use crate::supervisor::Handle;
use crate::ticket::Ticket;

/// Admits a request. [`outcome`] gives its real reply.
pub(crate) async fn request(client: &Client, request: &RequestGrant, ticket: Ticket) -> Result<Reply> {
    admit(&client.host, client.workspace()?, request, String::new(), ticket).await
}

/// Tells where an admitted request stands, once it is answered unless it was detached.
pub(crate) async fn outcome(
    client: &Client,
    id: &str,
    request: &RequestGrant,
    admitted: Result<Reply>,
) -> Result<Reply> {
    let replayed = match admitted {
        Ok(refusal) if refusal.error().is_some() => return Ok(refusal),
        // The request can outlast its first reply.
        Err(error) if error.is(Code::IdExpired) => true,
        admitted => admitted?.replayed,
    };
    let show = ShowGrant { request: id.into(), wait: !request.detach };
    let grant = super::show(client, &show).await.map_err(|error| match error.is(Code::NotFound) {
        true => Error::id_expired(),
        false => error.with_effect(Effect::Unknown),
    })?;
    Ok(Reply { id: id.into(), replayed, result: Some(RequestGrant::wrap(grant)) })
}

/// Asks on behalf of a command whose connection the host holds, and says whether that is now allowed. The request is
/// closed once the command has `ended`. `workspace` is never a branch.
pub(crate) async fn ask_for(
    host: &Arc<Shared>,
    workspace: &Handle,
    request: RequestGrant,
    command: &str,
    ended: impl Future,
) -> Result<bool> {
    let ticket = |id: &str, action: Action| {
        Ticket::within(workspace, Who::host(), &Request { id: id.into(), ..Request::default() }, &action)
    };
    let id = fresh_id();
    admit(host, workspace, &request, command.into(), ticket(&id, request.clone().into())).await?;
    tokio::select! {
        grant = answered(host, workspace, &id) => {
            return Ok(matches!(grant?.state, GrantState::Allowed | GrantState::Covered));
        }
        () = ended.map(drop) => {}
    }
    let note = "nobody answered while the command ran".to_owned();
    let ticket = ticket(&fresh_id(), DenyGrant { request: id.clone(), ..DenyGrant::default() }.into());
    workspace.run(|supervisor| supervisor.deny_grant(id, note, ticket).boxed()).await.map(|_| false)
}

async fn admit(
    host: &Arc<Shared>,
    workspace: &Handle,
    request: &RequestGrant,
    command: String,
    ticket: Ticket,
) -> Result<Reply> {
    let asked = request.wanted.clone().unwrap_or_default();
    check_size(&asked, &request.why)?;
    if request.why.trim().is_empty() {
        return Err(Error::invalid("the request gives no reason", "Say what you need it for."));
    }
    if request.timeout_ms > MAX_TIMEOUT_MS {
        return Err(Error::new(Code::TooLarge, "a request can wait for a day", "Give a shorter timeout."));
    }
    let record = workspace.record().await?;
    let resolved = resolve(host, &record, &asked, ticket.who()).await?;
    let timeout = if request.timeout_ms == 0 { DEFAULT_TIMEOUT_MS } else { request.timeout_ms };
    let created_ms = now_ms();
    let grant = GrantRecord {
        workspace: record.key,
        id: ticket.id().into(),
        owner: record.owner.uid,
        name: record.name,
        state: if resolved.is_empty() { GrantState::Covered } else { GrantState::Pending },
        expires_ms: created_ms + i64::from(timeout),
        sequence: 0,
        terms: Terms { asked, resolved, why: request.why.clone(), command, created_ms, ..Terms::default() },
    };
    workspace.run(|supervisor| supervisor.admit_grant(grant, ticket).boxed()).await
}

/// What the workspace lacks of `asked`, if that could be granted.
async fn resolve(host: &Shared, record: &Record, asked: &Policy, who: Who) -> Result<Extra> {
    // What is wrong with the words alone can be told to anyone.
    Reach::resolve(asked, Place::parse)?;
    asked.allow_read.iter().chain(&asked.allow_write).try_for_each(|path| Place::parse(path).map(drop))?;

    let (asked, setup, secret) = (asked.clone(), record.setup.clone(), host.secret.clone());
    let resolve = move || {
        Extra::resolve(&asked, &setup.view, &secret).map(|all| all.lacking(&setup.view, &setup.granted))
    };
    let lacking = host.accounts.of(record.owner.uid).acting_as(&record.owner, resolve).await?;
    let lacking =
        lacking.and_then(|it| check_ceiling(host, &it).map(|()| it)).map_err(|why| ruled_out(&why, who))?;
    if lacking.bytes() > MAX_GRANTED_BYTES / 2 {
        return Err(Error::new(Code::TooLarge, "the request is too long", "Split it into several requests."));
    }
    if !lacking.is_empty() {
        record.setup.backend.require(Ability::LiveGrants)?;
        record.setup.backend.admit(&lacking.policy())?;
    }
    Ok(lacking)
}

pub(super) fn check_ceiling(host: &Shared, extra: &Extra) -> Result<()> {
    if host.ceiling.as_ref().is_none_or(|ceiling| ceiling.admits(extra)) {
        return Ok(());
    }
    let next = "Allow only a part that is within the ceiling, or deny the request.";
    Err(Error::new(Code::Denied, "it is above this host's ceiling for grants", next))
}

/// An agent gets the same words for every cause, so that it cannot map the machine by asking.
fn ruled_out(why: &Error, who: Who) -> Error {
    let why = match who.role {
        Role::Agent => "some of it does not exist, or is beyond what anyone may allow here",
        _ => &why.message,
    };
    let next = "Do without it, or ask for something else; asking for this again will not help.";
    Error::new(Code::Denied, format_args!("this cannot be granted: {why}"), next)
}

/// Waits until a request is no longer pending, and its answer has reached the cells.
pub(super) async fn answered(host: &Shared, workspace: &Handle, id: &str) -> Result<GrantRecord> {
    loop {
        let changed = host.store.grant_changed.notified();
        let grant = super::show::find(host, workspace, id).await?;
        if grant.state != GrantState::Pending {
            // The supervisor takes nothing else up until it has told the branches.
            let _ = workspace.record().await;
            return Ok(grant);
        }
        tokio::select! {
            () = changed => {}
            () = host.reaches(Life::Draining) => return Err(store::stopping()),
        }
    }
}

//! The operator's side: finding the request that is meant, and what exactly is allowed.

use execd_proto::*;
use futures_util::FutureExt;

use super::ask::check_ceiling;
use super::{Extra, check_size, check_text};
use crate::place::Place;
use crate::route::Client;
use crate::store::{GrantRecord, Setup};
use crate::supervisor::Handle;
use crate::ticket::Ticket;

pub(crate) async fn allow(client: &Client, request: &AllowGrant, ticket: Ticket) -> Result<Reply> {
    check_text(&request.note)?;
    request.part.iter().try_for_each(|part| check_size(part, ""))?;
    let (host, (workspace, grant)) = (&client.host, find(client, &request.name, &request.request).await?);
    let record = workspace.record().await?;
    let (id, note, part, secret) =
        (grant.id.clone(), request.note.clone(), request.part.clone(), host.secret.clone());
    let choose = move || choose(&grant, part.as_ref(), &record.setup, &secret);
    let chosen = host.accounts.of(record.owner.uid).acting_as(&record.owner, choose).await?;
    let chosen = chosen.and_then(|chosen| check_ceiling(host, &chosen).map(|()| chosen));
    workspace.run(|supervisor| supervisor.allow_grant(id, chosen, note, ticket).boxed()).await
}

pub(crate) async fn deny(client: &Client, request: &DenyGrant, ticket: Ticket) -> Result<Reply> {
    check_text(&request.note)?;
    let ((workspace, grant), note) =
        (find(client, &request.name, &request.request).await?, request.note.clone());
    workspace.run(|supervisor| supervisor.deny_grant(grant.id, note, ticket).boxed()).await
}

pub(crate) async fn revoke(client: &Client, request: &RevokeGrant, ticket: Ticket) -> Result<Reply> {
    let (workspace, grant) = find(client, &request.name, &request.request).await?;
    workspace.run(|supervisor| supervisor.revoke_grant(grant.id, ticket).boxed()).await
}

/// Askers choose their ids, so two workspaces may have the same one. No guess is made between them.
async fn find(Client { host, who, .. }: &Client, name: &str, id: &str) -> Result<(Handle, GrantRecord)> {
    let mut found = match name {
        "" => host.store.grants_with_id(who.uid, id).await?,
        name => host.store.grant(host.find(*who, name).await?.key(), id).await?.into_iter().collect(),
    };
    if found.iter().filter(|grant| grant.state != GrantState::Destroyed).count() > 1 {
        let message = format_args!("several workspaces have a request {id:?}");
        return Err(Error::new(
            Code::Ambiguous,
            message,
            "Name the workspace; `execctl grant list` shows it.",
        ));
    }
    found.truncate(1);
    let grant = found.pop().ok_or_else(|| {
        let message = format_args!("there is no request {id:?}");
        Error::new(Code::NotFound, message, "Use an id from `execctl grant list`.")
    })?;
    match host.store.record(grant.workspace).await? {
        Some(record) => Ok((host.supervise(record), grant)),
        None => Err(grant.already_settled()),
    }
}

/// What allowing `part` of a request grants. It is never more than the operator was shown.
fn choose(grant: &GrantRecord, part: Option<&Policy>, setup: &Setup, secret: &[Place]) -> Result<Extra> {
    let (shown, view) = (&grant.terms.resolved, &setup.view);
    let chosen = match part {
        None => shown.clone(),
        Some(part) => {
            let part = Extra::resolve(part, view, secret)?;
            let unasked = part.beyond(shown, view);
            let mut chosen = part.beyond(&unasked, view);
            // What the asker had already was left out of the request, and may be named all the same.
            if chosen.is_empty() || !unasked.lacking(view, &setup.granted).is_empty() {
                let next = "Name only what `execctl grant list` shows for it, or paths beneath that.";
                return Err(Error::invalid("that is not a part of the request", next));
            }
            for path in &mut chosen.paths {
                path.alias =
                    shown.paths.iter().find(|it| it.place == path.place).and_then(|it| it.alias.clone());
            }
            chosen
        }
    };
    // Checked last, so that a part was found in the very directory that was shown.
    let mut used = shown.paths.iter().filter(|path| chosen.paths.iter().any(|it| path.covers(it, view)));
    match used.find(|path| !path.is_unchanged()).filter(|_| grant.state == GrantState::Pending) {
        None => Ok(chosen),
        Some(path) => {
            let message = format_args!("{} is no longer what it was when the request was made", path.place);
            Err(Error::new(Code::Conflict, message, "Deny the request, so that it can be made again."))
        }
    }
}

//! The operator's side: finding the request that is meant, and what exactly is allowed.

use execd_policy::{Granted, HostPath, NetPolicy, SecretValues};
use execd_proto::*;

use super::ask::check_ceiling;
use super::{check_size, check_text};
use crate::api::route::Client;
use crate::store::{GrantRecord, Operation, Setup};
use crate::workspace::{WorkspaceAction, WorkspaceHandle};

pub(crate) async fn allow(client: &Client, request: &AllowGrant, operation: Operation) -> Result<Reply> {
    check_text(&request.note)?;
    request.part.iter().try_for_each(|part| check_size(part, ""))?;
    let (host, (workspace, grant)) = (&client.host, find(client, &request.name, &request.request).await?);
    let record = workspace.record().await?;
    let (id, note, part, host_paths) =
        (grant.id.clone(), request.note.clone(), request.part.clone(), host.host_paths.clone());
    if !request.secrets.is_empty() {
        client.require_owner(&record)?;
    }
    let bound = bind(&grant, request, &record.setup);
    let choose = move || choose(&grant, part.as_ref(), &record.setup, &host_paths);
    let chosen = host.acting_as(&record.owner, choose).await?.and_then(|chosen| {
        let (net, values) = bound?;
        let chosen = Granted { net: chosen.net.union(&net)?, unbound: Default::default(), ..chosen };
        check_ceiling(host, &chosen).map(|()| (chosen, values))
    });
    workspace.perform(WorkspaceAction::AllowGrant { id, chosen, term: request.term(), note }, operation).await
}

/// Where the secrets of a request may go, and their values.
fn bind(grant: &GrantRecord, request: &AllowGrant, setup: &Setup) -> Result<(NetPolicy, SecretValues)> {
    let rules = Policy { secrets: request.secrets.clone(), ..Policy::default() };
    let (net, asked) = (NetPolicy::resolve(&rules, HostPath::parse)?, &grant.terms.resolved.unbound);
    if let Some(rule) = net.secrets.iter().find(|it| !asked.contains(&it.name)) {
        let message = format_args!("the secret {} is not a part of the request", rule.name);
        return Err(Error::invalid(message, "Name only what `execctl grant list` shows for it."));
    }
    let is_unbound =
        |name: &&String| request.part.is_none() && net.secrets.iter().all(|it| it.name != **name);
    if let Some(name) = asked.iter().find(is_unbound) {
        let id = text::shell_word(&grant.id);
        let next = format_args!("Export {name}, and run `execctl grant allow {id} --secret {name}@HOST`.");
        return Err(Error::invalid(format_args!("the secret {name} needs a destination"), next));
    }
    net.check_not_set(&setup.policy.policy_env)?;
    let values = SecretValues::bind(&net.secrets, &request.caller.clone().unwrap_or_default().secrets)?;
    values.require(&net.secrets).map(|()| (net, values))
}

pub(crate) async fn deny(client: &Client, request: &DenyGrant, operation: Operation) -> Result<Reply> {
    check_text(&request.note)?;
    let ((workspace, grant), note) =
        (find(client, &request.name, &request.request).await?, request.note.clone());
    workspace.perform(WorkspaceAction::DenyGrant { id: grant.id, note }, operation).await
}

pub(crate) async fn revoke(client: &Client, request: &RevokeGrant, operation: Operation) -> Result<Reply> {
    let (workspace, grant) = find(client, &request.name, &request.request).await?;
    workspace.perform(WorkspaceAction::RevokeGrant { id: grant.id }, operation).await
}

/// Askers choose their ids, so two workspaces may have the same one. No guess is made between them.
async fn find(client: &Client, name: &str, id: &str) -> Result<(WorkspaceHandle, GrantRecord)> {
    let Client { host, who, .. } = client;
    let mut found = match name {
        "" => host.store.grants_with_id(who.uid, id).await?,
        name => {
            host.store.grant(host.workspaces.find(*who, name).await?.key(), id).await?.into_iter().collect()
        }
    };
    if found.iter().filter(|grant| grant.state != GrantState::Destroyed).count() > 1 {
        let message = format_args!("several workspaces have a request {id:?}");
        let next = "Name the workspace; `execctl grant list` shows it.";
        return Err(Error::new(Code::Ambiguous, message, next));
    }
    found.truncate(1);
    let grant = found.pop().ok_or_else(|| {
        let message = format_args!("there is no request {id:?}");
        Error::new(Code::NotFound, message, "Use an id from `execctl grant list`.")
    })?;
    match host.store.record(grant.workspace).await? {
        Some(record) => Ok((host.workspaces.supervise(record), grant)),
        None => Err(grant.already_settled()),
    }
}

/// What allowing `part` of a request grants. It is never more than the operator was shown.
fn choose(
    grant: &GrantRecord,
    part: Option<&Policy>,
    setup: &Setup,
    host_paths: &[HostPath],
) -> Result<Granted> {
    let (shown, policy) = (&grant.terms.resolved, &setup.policy);
    let chosen = match part {
        None => shown.clone(),
        Some(part) => {
            let part = Granted::resolve(part, policy, host_paths)?;
            let unasked = part.beyond(shown, policy);
            let mut chosen = part.beyond(&unasked, policy);
            // The part may also name what the workspace already had, which was dropped from the request.
            if chosen.is_empty() || !unasked.lacking(policy, &setup.granted).is_empty() {
                let next = "Name only what `execctl grant list` shows for it, or paths beneath that.";
                return Err(Error::invalid("that is not a part of the request", next));
            }
            for path in &mut chosen.paths {
                path.alias =
                    shown.paths.iter().find(|it| it.real == path.real).and_then(|it| it.alias.clone());
            }
            chosen
        }
    };
    // Checked after the part is resolved, so that a directory swapped in meanwhile is noticed.
    let mut used = shown.paths.iter().filter(|path| chosen.paths.iter().any(|it| path.covers(it, policy)));
    match used.find(|path| !path.is_unchanged()).filter(|_| grant.state == GrantState::Pending) {
        None => Ok(chosen),
        Some(path) => {
            let message = format_args!("{} is no longer what it was when the request was made", path.real);
            Err(Error::new(Code::Conflict, message, "Deny the request, so that it can be made again."))
        }
    }
}

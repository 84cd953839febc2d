//! Leases: checks what an agent's launcher asks for, and hands it to the runner of the workspace or branch.

use execd_policy::plan::KEPT;
use execd_policy::{Ability, Granted, SecretValues, check_grantable};
use execd_proto::{Done, Error, LeaseResult, MAX_ID, MarkStep, Open, Result, text};

use super::route::Client;
use super::workspaces;
use crate::runner::{Lease, RunnerMessage};

pub(super) async fn lease(client: &Client, request: &execd_proto::Lease) -> Result<LeaseResult> {
    let (workspace, target, holder) = (client.workspace()?, client.target()?, &client.responder.outbox);
    if request.release {
        target.ask_runner(|to| RunnerMessage::Release(holder.clone(), to)).await?;
        return Ok(LeaseResult::default());
    }
    let (record, more) = (workspace.record().await?, request.more.clone().unwrap_or_default());
    client.require_owner(&record)?;
    check_grantable(&more)?;
    let directory = Some(request.directory.clone()).filter(|it| !it.is_empty());
    directory.iter().try_for_each(|name| text::check_name(name, "directory"))?;

    let mut base = None;
    if target.key() != workspace.key() && !record.named {
        let (directory, policy, caller) =
            (record.setup.policy.root.to_string(), request.base.clone(), request.caller.clone());
        let wanted = Open { directory, policy, caller, ..Open::default() };
        base = Some(workspaces::resolve(client, &record.owner, wanted).await?.0);
    } else if request.base.as_ref().is_some_and(|it| *it != Default::default()) {
        let next = "Name only paths, hosts, ports, sockets and secrets, or use `execctl workspace rebuild`.";
        return Err(Error::invalid(
            "in place, and in a named workspace, an agent can only add to the workspace's policy",
            next,
        ));
    }
    if base.as_ref().is_some_and(|it| !it.policy.net.secrets.is_empty()) {
        return Err(Error::invalid("a lease's `base` has no secrets", "Name them in `more`."));
    }
    let setup = base.as_ref().unwrap_or(&record.setup);
    setup.backend.require(Ability::LiveGrants)?;
    let (policy, host_paths) = (setup.policy.clone(), client.host.host_paths.clone());
    let resolve = move || {
        Granted::resolve(&more, &policy, &host_paths).map(|it| it.lacking(&policy, &Granted::default()))
    };
    let granted = client.host.acting_as(&record.owner, resolve).await??;
    granted.net.check_not_set(&setup.policy.policy_env)?;
    let values =
        SecretValues::bind(&granted.net.secrets, &request.caller.clone().unwrap_or_default().secrets)?;
    values.require(&granted.net.secrets)?;

    let (has_base, shown) = (base.is_some(), directory.as_ref().map_or("", |_| KEPT));
    let lease = Lease { holder: holder.clone(), granted, values, base, directory };
    target.ask_runner(|to| RunnerMessage::Lease(lease.into(), to)).await?;
    if has_base {
        // Others may change the workspace's policy meanwhile.
        workspace.ask_runner(|to| RunnerMessage::Release(holder.clone(), to)).await?;
    }
    let (holder, target) = (holder.clone(), target.clone());
    tokio::spawn(async move {
        holder.until_closed().await;
        target.client_left();
    });
    Ok(LeaseResult { directory: shown.into() })
}

pub(super) async fn mark_step(client: &Client, mark: &MarkStep) -> Result<Done> {
    if mark.step.len() > MAX_ID || (mark.step.is_empty() && !mark.ends) {
        return Err(Error::invalid(
            "a step needs an id",
            format_args!("Give it one of 1 to {MAX_ID} bytes."),
        ));
    }
    let message = |to| RunnerMessage::MarkStep(client.responder.outbox.clone(), mark.clone().into(), to);
    client.target()?.ask_runner(message).await.map(|()| Done {})
}

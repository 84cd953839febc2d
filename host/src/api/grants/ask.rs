//! The asker's side: admitting a request, and waiting for its answer.

use std::collections::BTreeSet;
use std::sync::Arc;

use execd_policy::net::rule::Rule;
use execd_policy::net::secret;
use execd_policy::{Ability, Granted, HostPath, NetPolicy};
use execd_proto::*;
use futures_util::FutureExt;
use tokio::sync::mpsc;

use super::{DEFAULT_TIMEOUT_MS, MAX_TIMEOUT_MS, check_size};
use crate::api::Api;
use crate::api::route::Client;
use crate::context::{Life, Question};
use crate::outbox::Outbox;
use crate::runner::RunnerMessage;
use crate::store::{self, GrantRecord, Operation, Record, Role, Setup, Terms, Who, now_ms};
use crate::temporary::{Place, Until};
use crate::workspace::{MAX_GRANTED_BYTES, WorkspaceAction, WorkspaceHandle};

/// Admits a request. [`outcome`] gives its real reply.
pub(crate) async fn request(client: &Client, request: &RequestGrant, operation: Operation) -> Result<Reply> {
    let (target, connection) = (client.target()?, client.responder.outbox.clone());
    let leased = target.ask_runner(RunnerMessage::LeasedSetup).await?;
    let asker = Asker {
        agent: (leased.is_some() || client.who.role == Role::Agent).then_some(connection),
        cell: leased.is_some().then(|| target.key()),
        branch: if leased.is_some() { client.request.branch.clone() } else { String::new() },
        command: String::new(),
        leased,
    };
    admit(&client.host, client.workspace()?, request, asker, operation).await
}

/// Where a request comes from. The fields that [`Terms`] has too mean the same.
#[derive(Default)]
struct Asker {
    /// The connection of an agent, or of whoever has leased its cell.
    agent: Option<Arc<Outbox>>,
    /// What that cell has.
    leased: Option<Box<Setup>>,
    cell: Option<i64>,
    branch: String,
    command: String,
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
        // The id's recorded reply has expired, but the request's row may still be there.
        Err(error) if error.is(Code::IdExpired) => true,
        admitted => admitted?.replayed,
    };
    let show = ShowGrant { request: id.into(), wait: !request.detach };
    let grant = super::show(client, &show).await.map_err(|error| match error.is(Code::NotFound) {
        true => Error::id_expired(),
        false => error.with_effect(Effect::Unknown),
    })?;
    Ok(Reply { id: id.into(), replayed, result: Some(RequestGrant::wrap(grant)), ..Reply::default() })
}

/// Puts the network's questions to the operator, for as long as the host serves.
pub(crate) async fn serve_questions(host: Arc<Api>, mut questions: mpsc::UnboundedReceiver<Question>) {
    loop {
        let Question { workspace, cell, request, command, mut running, allowed } = tokio::select! {
            Some(question) = questions.recv() => question,
            () = host.reaches(Life::Draining) => return,
        };
        let (host, Some(workspace)) = (host.clone(), host.workspaces.get(workspace)) else { continue };
        tokio::spawn(async move {
            allowed.send(
                ask_for(&host, &workspace, request, (cell, command), running.changed()).await == Ok(true),
            )
        });
    }
}

/// Says whether the request is now allowed. It is closed once the command has `ended`.
async fn ask_for(
    host: &Arc<Api>,
    workspace: &WorkspaceHandle,
    request: RequestGrant,
    (cell, command): (i64, String),
    ended: impl Future,
) -> Result<bool> {
    let operation = |id: &str, action: Action| {
        workspace.operation(Who::host(), &Request { id: id.into(), ..Request::default() }, &action)
    };
    let id = fresh_id();
    let mut asker = Asker { cell: Some(cell), command, ..Asker::default() };
    let branches = host.workspaces.branches.supervised(workspace.key());
    if let Some(branch) = branches.iter().find(|it| it.key() == cell) {
        asker.leased = branch.ask_runner(RunnerMessage::LeasedSetup).await?;
        asker.branch = asker.leased.as_ref().map(|_| branch.describe_branch().name).unwrap_or_default();
    }
    admit(host, workspace, &request, asker, operation(&id, request.clone().into())).await?;
    tokio::select! {
        grant = answered(host, workspace, &id) => {
            return Ok(matches!(grant?.state, GrantState::Allowed | GrantState::Covered));
        }
        () = ended.map(drop) => {}
    }
    let note = "nobody answered while the command ran".to_owned();
    let operation = operation(&fresh_id(), DenyGrant { request: id.clone(), ..DenyGrant::default() }.into());
    workspace.perform(WorkspaceAction::DenyGrant { id, note }, operation).await.map(|_| false)
}

async fn admit(
    host: &Arc<Api>,
    workspace: &WorkspaceHandle,
    request: &RequestGrant,
    Asker { agent, leased, cell, branch, command }: Asker,
    operation: Operation,
) -> Result<Reply> {
    let asked = request.wanted.clone().unwrap_or_default();
    check_size(&asked, &request.why)?;
    if request.why.trim().is_empty() {
        return Err(Error::invalid("the request gives no reason", "Say what you need it for."));
    }
    if request.timeout_ms > MAX_TIMEOUT_MS {
        return Err(Error::new(Code::TooLarge, "a request can wait for a day", "Give a shorter timeout."));
    }
    let mut record = workspace.record().await?;
    let place =
        Place { workspace: record.key, cell: cell.unwrap_or(record.key), is_leased: leased.is_some() };
    record.setup = leased.map_or(record.setup, |leased| *leased);
    let lasting =
        host.temporary.in_force(place, |it| (it.until == Until::Removed).then(|| it.granted.clone()));
    record.setup.granted = Granted::sum(lasting.into_iter().flatten().chain([record.setup.granted]));
    let resolved = resolve(host, &record, &asked, operation.who()).await?;
    let timeout = if request.timeout_ms == 0 { DEFAULT_TIMEOUT_MS } else { request.timeout_ms };
    let created_ms = now_ms();
    let grant = GrantRecord {
        workspace: record.key,
        id: operation.id().into(),
        owner: record.owner.uid,
        name: record.name,
        state: if resolved.is_empty() { GrantState::Covered } else { GrantState::Pending },
        expires_ms: created_ms + i64::from(timeout),
        sequence: 0,
        terms: Terms {
            asked,
            resolved,
            why: request.why.clone(),
            command,
            cell,
            branch,
            created_ms,
            ..Terms::default()
        },
    };
    workspace.perform(WorkspaceAction::RequestGrant(grant, agent), operation).await
}

/// What the workspace lacks of `asked`, if that could be granted.
async fn resolve(host: &Api, record: &Record, asked: &Policy, who: Who) -> Result<Granted> {
    let mut asked = asked.clone();
    let mut unbound = BTreeSet::from_iter(std::mem::take(&mut asked.secrets));
    if !unbound.iter().all(|name| secret::is_name(name)) {
        let next = "Give only its name, as in GITHUB_TOKEN, and say in the reason where it is to go.";
        return Err(Error::invalid("only the owner names a secret's destination", next));
    }
    // Syntax errors reveal nothing about the machine, so even an agent gets them as they are.
    let hosts = NetPolicy::resolve(&asked, HostPath::parse)?.rules;
    // One that commands have is asked for again only with a host that it does not go to.
    let had = record.setup.granted.net_with(&record.setup.policy).secrets;
    unbound.retain(|name| {
        let to = Vec::from_iter(had.iter().filter(|it| it.name == *name).map(|it| Rule::from(it.to.clone())));
        to.is_empty() || hosts.iter().any(|host| !to.iter().any(|it| host.covers(it)))
    });
    asked.allow_read.iter().chain(&asked.allow_write).try_for_each(|path| HostPath::parse(path).map(drop))?;

    let (setup, host_paths) = (record.setup.clone(), host.host_paths.clone());
    let resolve = move || {
        Granted::resolve(&asked, &setup.policy, &host_paths)
            .map(|all| Granted { unbound, ..all.lacking(&setup.policy, &setup.granted) })
    };
    let lacking = host.acting_as(&record.owner, resolve).await?;
    let lacking = lacking
        .and_then(|it| check_ceiling(host, &it).map(|()| it))
        .map_err(|why| Error::ruled_out((who.role != Role::Agent).then_some(&why.message)))?;
    if lacking.bytes() > MAX_GRANTED_BYTES / 2 {
        return Err(Error::new(Code::TooLarge, "the request is too long", "Split it into several requests."));
    }
    if !lacking.is_empty() {
        record.setup.backend.require(Ability::LiveGrants)?;
        record.setup.backend.admit(&lacking.to_proto())?;
    }
    Ok(lacking)
}

pub(super) fn check_ceiling(host: &Api, extra: &Granted) -> Result<()> {
    if host.ceiling.as_ref().is_none_or(|ceiling| ceiling.admits(extra)) {
        return Ok(());
    }
    let next = "Allow only a part that is within the ceiling, or deny the request.";
    Err(Error::new(Code::Denied, "it is above this host's ceiling for grants", next))
}

/// Waits until a request is no longer pending, and its answer has reached the cells.
pub(super) async fn answered(host: &Api, workspace: &WorkspaceHandle, id: &str) -> Result<GrantRecord> {
    loop {
        let changed = host.store.grant_changed.notified();
        let grant = super::show::find(host, workspace, id).await?;
        if grant.state != GrantState::Pending {
            // A round trip to the supervisor, which answers only after it has applied the grant to the branches.
            let _ = workspace.record().await;
            return Ok(grant);
        }
        tokio::select! {
            () = changed => {}
            () = host.reaches(Life::Draining) => return Err(store::stopping()),
        }
    }
}

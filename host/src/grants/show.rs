//! Telling where requests stand.

use std::time::Duration;

use execd_proto::*;
use tokio::time::{Instant, sleep_until};

use crate::access::{Role, Who};
use crate::host::{Life, Shared};
use crate::route::{Client, MAX_LOG_WAIT};
use crate::store::{self, GRANTS_PAGE, GrantRecord};
use crate::supervisor::Handle;

pub(crate) fn describe(grant: &GrantRecord, who: Who) -> Grant {
    let terms = &grant.terms;
    let is_part = terms.granted != terms.resolved;
    let next = match grant.state {
        GrantState::Pending => "Wait for an operator's answer, or go on with other work meanwhile.",
        GrantState::Allowed if is_part => {
            "Run your command again with what was granted, and do without the rest."
        }
        GrantState::Allowed => "Run your command again.",
        GrantState::Covered => "Commands have this already; if one failed, look for another cause.",
        GrantState::Expired => "Ask again under a new id when an operator is there to answer.",
        GrantState::Stopped => "Ask again under a new id once the workspace runs.",
        GrantState::Destroyed => "Nothing more can be done in this workspace.",
        _ => "Do without it, and tell the person who runs you if you cannot.",
    };
    Grant {
        request: grant.id.clone(),
        workspace: grant.name.clone(),
        owner: grant.owner,
        state: grant.state.into(),
        asked: Some(terms.asked.clone()),
        resolved: (who.role != Role::Agent).then(|| terms.resolved.policy()),
        granted: (!terms.granted.is_empty()).then(|| terms.granted.policy()),
        why: terms.why.clone(),
        note: terms.note.clone(),
        next: next.into(),
        command: terms.command.clone(),
        created_ms: terms.created_ms,
        expires_ms: grant.expires_ms,
        policy_revision: terms.revision,
    }
}

pub(super) async fn find(host: &Shared, workspace: &Handle, id: &str) -> Result<GrantRecord> {
    host.store.grant(workspace.key(), id).await?.ok_or_else(|| {
        let message = format_args!("the workspace has no request {id:?}");
        Error::new(Code::NotFound, message, "Use the id that the request was made under, or ask anew.")
    })
}

pub(crate) async fn show(client: &Client, request: &ShowGrant) -> Result<Grant> {
    let (host, workspace) = (&client.host, client.workspace()?);
    let mut grant = find(host, workspace, &request.request).await?;
    if request.wait || grant.state != GrantState::Pending {
        tokio::select! {
            answered = super::ask::answered(host, workspace, &request.request) => grant = answered?,
            () = client.responder.outbox.until_closed() => {}
        }
    }
    Ok(describe(&grant, client.who))
}

pub(crate) async fn list(client: &Client, request: &ListGrants) -> Result<ListGrantsResult> {
    let Client { host, who, responder, .. } = client;
    let workspace = if request.name.is_empty() { None } else { Some(host.find(*who, &request.name).await?) };
    let deadline = Instant::now() + Duration::from_millis(request.wait_ms.into()).min(MAX_LOG_WAIT);
    let _following = (request.wait_ms > 0).then(|| client.follow()).transpose()?;
    loop {
        let changed = host.store.grant_changed.notified();
        let found = host.store.grants_after(who.uid, workspace.as_ref().map(Handle::key), request).await?;
        let page = page(&found, *who, request.after);
        if !found.is_empty() {
            return Ok(page);
        }
        tokio::select! {
            () = changed => {}
            () = sleep_until(deadline) => return Ok(page),
            () = responder.outbox.until_closed() => return Ok(page),
            () = host.reaches(Life::Draining) => return Err(store::stopping()),
        }
    }
}

fn page(found: &[GrantRecord], who: Who, after: u64) -> ListGrantsResult {
    let (mut page, mut size) = (ListGrantsResult { cursor: after, ..Default::default() }, 0);
    for record in found {
        let grant = describe(record, who);
        size += grant.encoded_len() + 4;
        if size > MAX_PAYLOAD {
            break;
        }
        page.cursor = record.sequence;
        page.grants.push(grant);
    }
    ListGrantsResult { more: page.grants.len() < found.len() || found.len() == GRANTS_PAGE, ..page }
}

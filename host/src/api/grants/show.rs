//! Telling where requests stand.

use std::time::Duration;

use execd_proto::*;
use tokio::time::{Instant, sleep_until};

use crate::api::Api;
use crate::api::queries::MAX_LOG_WAIT;
use crate::api::route::Client;
use crate::context::Life;
use crate::store::{self, GRANTS_PAGE, GrantRecord, Who};
use crate::workspace::WorkspaceHandle;

pub(super) async fn find(host: &Api, workspace: &WorkspaceHandle, id: &str) -> Result<GrantRecord> {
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
    Ok(grant.describe(client.who))
}

pub(crate) async fn list(client: &Client, request: &ListGrants) -> Result<ListGrantsResult> {
    let Client { host, who, responder, .. } = client;
    let workspace =
        if request.name.is_empty() { None } else { Some(host.workspaces.find(*who, &request.name).await?) };
    let deadline = Instant::now() + Duration::from_millis(request.wait_ms.into()).min(MAX_LOG_WAIT);
    let _following = (request.wait_ms > 0).then(|| client.follow()).transpose()?;
    loop {
        let changed = host.store.grant_changed.notified();
        let found = host.store.grants_after(who.uid, workspace.as_ref().map(|it| it.key()), request).await?;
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
        let grant = record.describe(who);
        size += grant.encoded_len() + 4;
        if size > MAX_PAYLOAD {
            break;
        }
        page.cursor = record.sequence;
        page.grants.push(grant);
    }
    ListGrantsResult { more: page.grants.len() < found.len() || found.len() == GRANTS_PAGE, ..page }
}

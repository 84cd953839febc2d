//! The host's own actions that keep no id, since they are harmless to repeat.

use std::time::Duration;

use execd_proto::*;
use execd_sandbox::user::User;
use tokio::time::{Instant, sleep, sleep_until};

use super::Api;
use super::route::Client;
use crate::runner::{self, RunnerMessage};
use crate::store::{self, qualified};
use crate::workspace::WorkspaceHandle;

pub(crate) const MAX_LOG_WAIT: Duration = Duration::from_secs(60);
const LOG_PAUSE: Duration = Duration::from_millis(20);

pub(super) async fn list(Client { host, who, .. }: &Client, cursor: &str) -> Result<ListWorkspacesResult> {
    let after = match cursor {
        "" => (who.uid, ""),
        _ => qualified(cursor)
            .ok_or_else(|| Error::invalid("that is not a cursor", "Send the cursor of the previous page."))?,
    };
    let records = host.store.records_after(who.uid, after).await?;
    let (mut page, mut size) = (ListWorkspacesResult::default(), 0);
    for record in &records {
        let live = host.workspaces.get(record.key).map(|workspace| workspace.describe());
        let workspace = live.unwrap_or_else(|| runner::describe(record));
        size += workspace.encoded_len() + 4;
        if size > MAX_PAYLOAD {
            break;
        }
        page.cursor = format!("{}/{}", workspace.owner, workspace.name);
        page.workspaces.push(workspace);
    }
    if page.workspaces.len() == records.len() && records.len() < store::RECORDS_PAGE {
        page.cursor.clear();
    }
    Ok(page)
}

pub(super) async fn sync(host: &Api, workspace: &WorkspaceHandle) -> Result<Done> {
    let flush = |path: &std::path::Path| Ok(rustix::fs::syncfs(std::fs::File::open(path)?)?);
    let failed = |error: std::io::Error| {
        let next = "Check the disk and that the workspace's directory is there, then try again.";
        Error::new(Code::Io, format_args!("cannot put the workspace on disk: {error}"), next)
    };
    // Files first, so that the store never durably records a change that is not yet durable.
    let record = workspace.record().await?;
    let (account, state) = (host.accounts.of(record.owner.uid), host.state.path.clone());
    let root = record.setup.policy.root.join(".");
    account.acting_as(&record.owner, move || flush(&root)).await?.map_err(failed)?;
    let user = User::current().map_err(Error::internal)?;
    account.acting_as(&user, move || flush(&state)).await?.map_err(failed)?;
    Ok(Done {})
}

pub(super) async fn log(client: &Client, request: &Log) -> Result<LogResult> {
    let Client { host, who, responder, .. } = client;
    let deadline = Instant::now() + Duration::from_millis(request.wait_ms.into()).min(MAX_LOG_WAIT);
    let _following = client.follow()?;
    let mut after = request.after;
    loop {
        let written = host.store.written.notified();
        let page = host.store.log(*who, after, &request.name).await?;
        if !page.entries.is_empty() || page.more {
            return Ok(page);
        }
        after = page.cursor;
        tokio::select! {
            // The pause gathers a burst of writes into one query.
            () = written => sleep(LOG_PAUSE).await,
            () = sleep_until(deadline) => return Ok(page),
            () = responder.outbox.until_closed() => return Ok(page),
        }
    }
}

pub(super) async fn shutdown(host: &Api, only_if_unused: bool) -> Result<Done> {
    if only_if_unused {
        let mut in_use = !host.config.on_demand;
        for runner in host.workspaces.runners() {
            in_use = in_use
                || runner.ask_runner(RunnerMessage::InUse).await == Ok(true)
                || matches!(runner.ask_runner(RunnerMessage::UnreadCommand).await, Ok(Some(_)));
        }
        if in_use || host.clients.count() > 1 {
            let next = "Use it as it is, or shut it down anyway.";
            return Err(Error::new(Code::Busy, "the host is in use", next));
        }
    }
    host.drain(Duration::ZERO).await;
    Ok(Done {})
}

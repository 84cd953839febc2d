//! Freeing what nothing needs any more: all of it for `gc`, and in a daily sweep enough to keep the state bounded.

use std::io::ErrorKind::NotFound;
use std::sync::Arc;
use std::time::Duration;

use execd_proto::{Call, Gc, GcResult, Reply, Result};

use super::Api;
use super::route::Client;
use crate::context::{DRAIN, Life};
use crate::store::{self, AUDIT_DAYS, Operation, Unnamed, Who, now_ms};
use crate::workspace::{Claim, WorkspaceMessage};

/// Sentences in a reply. Each names at most a workspace, so they fit a frame.
const MAX_SHOWN: usize = 200;
const DAY_MS: i64 = 86_400_000;
/// A directory that is gone may come back, as when a disk is mounted again. Its unnamed workspace is therefore kept for this many
/// days, if it is among its owner's last few such or has ids that a caller chose.
pub(crate) const ORPHAN_DAYS: i64 = 30;
pub(crate) const KEPT_ORPHANS: usize = 16;

/// Which of the unnamed workspaces whose directory is gone are to go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Orphans {
    All,
    Stale,
    /// The stale ones, and then the oldest, until `KEPT_ORPHANS` are freed.
    ForRoom,
}

pub(crate) async fn gc(client: &Client, _: &Gc, operation: Operation) -> Result<Reply> {
    let (Client { host, who, .. }, dry_run) = (client, operation.dry_run);
    let mut freed = decided_branches(host, *who, dry_run).await?;
    for owner in host.store.owners().await?.into_iter().filter(|owner| who.reaches(*owner)) {
        freed.extend(orphans(host, owner, Orphans::All, dry_run).await?);
    }
    freed.extend(host.images.gc(*who, dry_run).await?);
    if who.reaches(Who::host().uid) {
        freed.extend(leftovers(host, dry_run).await?);
    }
    let count = freed.len() as u64;
    freed.truncate(MAX_SHOWN);
    let reply = operation.reply(Gc::wrap(GcResult { freed, count }));
    if !dry_run {
        // On a full disk these can fail, and the space is freed all the same.
        let _ = host.store.shrink().await;
        let _ = host.store.write(|change| operation.settle(change, None, &reply)).await;
    }
    Ok(reply)
}

/// Sweeps for as long as the host runs.
pub(crate) async fn sweep_daily(host: Arc<Api>) {
    loop {
        tokio::select! {
            () = tokio::time::sleep(Duration::from_secs(3600)) => sweep_if_due(&host).await,
            () = host.reaches(Life::Draining) => return,
        }
    }
}

/// Frees what has expired, unless that was done within a day.
pub(crate) async fn sweep_if_due(host: &Arc<Api>) {
    let sweep = async {
        if (0..DAY_MS).contains(&(now_ms() - host.store.swept_ms().await?)) {
            return Ok(());
        }
        for owner in host.store.owners().await? {
            orphans(host, owner, Orphans::Stale, false).await?;
        }
        leftovers(host, false).await?;
        host.images.gc(Who::host(), false).await?;
        host.store.shrink().await
    };
    if let Err(error) = sweep.await {
        tracing::warn!(why = ?error.message, "cannot sweep the state");
    }
}

async fn decided_branches(host: &Arc<Api>, who: Who, dry_run: bool) -> Result<Vec<String>> {
    let mut freed = Vec::new();
    for (key, name) in host.store.workspace_names(who.uid).await? {
        let collected = host.workspaces.branches.collect(key, dry_run).await?;
        freed.extend(collected.iter().map(|what| format!("{what} of {name}")));
    }
    Ok(freed)
}

/// Workspaces that `open` made for a directory that has since been deleted.
pub(crate) async fn orphans(
    host: &Arc<Api>,
    owner: u32,
    which: Orphans,
    dry_run: bool,
) -> Result<Vec<String>> {
    let (mut freed, mut kept) = (Vec::new(), Vec::new());
    for workspace in host.store.unnamed(owner).await? {
        if !is_gone(host, &workspace).await? {
            continue;
        }
        let is_recent = now_ms() - workspace.used_ms < ORPHAN_DAYS * DAY_MS;
        if which != Orphans::All && is_recent && (workspace.has_ids || kept.len() < KEPT_ORPHANS) {
            kept.push(workspace);
        } else {
            freed.extend(collect(host, &workspace, dry_run).await?);
        }
    }
    // A batch, so that the next few workspaces need not look again.
    while which == Orphans::ForRoom
        && freed.len() < KEPT_ORPHANS
        && let Some(oldest) = kept.pop()
    {
        freed.extend(collect(host, &oldest, dry_run).await?);
    }
    Ok(freed)
}

async fn is_gone(host: &Api, Unnamed { owner, directory, .. }: &Unnamed) -> Result<bool> {
    let directory = directory.clone();
    let look = move || directory.symlink_metadata().is_err_and(|error| error.kind() == NotFound);
    host.acting_as(owner, look).await
}

async fn collect(host: &Arc<Api>, workspace: &Unnamed, dry_run: bool) -> Result<Option<String>> {
    // Nobody may make the directory again and open it meanwhile.
    let _turn =
        host.workspaces.claim(workspace.owner.uid, Claim::Directory(workspace.directory.clone())).await;
    let is_gone = is_gone(host, workspace).await?;
    let Some(record) = host.store.record(workspace.key).await?.filter(|_| is_gone) else { return Ok(None) };
    let said = format!("the workspace {}, whose directory is gone", record.name);
    let collected =
        host.workspaces.supervise(record).ask(|to| WorkspaceMessage::Collect { dry_run, to }).await;
    Ok((collected == Ok(true)).then_some(said))
}

/// What a crash or a full disk left behind, and rows that are past their time.
async fn leftovers(host: &Api, dry_run: bool) -> Result<Vec<String>> {
    let mut freed = Vec::new();
    let _ = tokio::time::timeout(DRAIN, host.deleting.empty()).await;
    for entry in std::fs::read_dir(host.state.folders()).into_iter().flatten().flatten() {
        let Some(key) = entry.file_name().to_str().and_then(|name| i64::from_str_radix(name, 16).ok()) else {
            continue;
        };
        if entry.path() == host.state.folder(key)
            && !host.store.has_key(key).await?
            && host.workspaces.get(key).is_none()
            && host.workspaces.branches.get(key).is_none()
        {
            freed.push(format!("the private files of a workspace that is gone ({key:016x})"));
            if !dry_run {
                store::discard(entry.path()).await;
            }
        } else if let Some(saved) = host.expired_tmp(key) {
            freed.push(format!("temporary files that nobody came back for ({key:016x})"));
            if !dry_run {
                store::discard(saved).await;
            }
        }
    }
    for dir in super::own_directory::abandoned(host).await? {
        freed.push("the directory of a workspace that was never made".into());
        if !dry_run {
            store::discard(dir).await;
        }
    }
    for scope in host.store.dead_scopes().await? {
        freed.push("the ids of a workspace that is gone".into());
        if !dry_run {
            host.store.drop_scope(scope).await?;
        }
    }
    match host.store.expired_audit().await? {
        0 => {}
        expired => freed.push(format!("{expired} audit entries older than {AUDIT_DAYS} days")),
    }
    if !dry_run {
        host.store.expire().await?;
    }
    Ok(freed)
}

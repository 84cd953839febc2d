//! The actions on branches: finds the branch that a client means, and hands the work to its supervisor or clerk.

use std::sync::Arc;
use std::time::Duration;

use execd_proto::*;
use futures_util::FutureExt;
use tokio::sync::OwnedMutexGuard;

use crate::host::Shared;
use crate::lifecycle::check_name;
use crate::registry::Claim;
use crate::route::Client;
use crate::store::BranchRecord;
use crate::supervisor::{self, Handle};
use crate::ticket::Ticket;

/// How long a commit or undo waits for another on the same workspace.
const COMMIT_WAIT: Duration = Duration::from_secs(5);

impl Shared {
    pub async fn find_branch(self: &Arc<Self>, base: &Handle, name: &str) -> Result<Handle> {
        let Some(branch) = self.store.branch(base.key(), name).await? else {
            let next = "Use a name from `execctl branch list`, or make it with `execctl branch create`.";
            return Err(Error::new(Code::NotFound, format_args!("there is no branch {name:?}"), next));
        };
        self.supervise_branch(branch).await
    }

    /// The one supervisor of a branch.
    pub async fn supervise_branch(self: &Arc<Self>, branch: BranchRecord) -> Result<Handle> {
        if let Some(supervised) = self.registry.get(branch.key) {
            return Ok(supervised);
        }
        let base = self
            .store
            .record(branch.base)
            .await?
            .ok_or_else(|| Error::internal("a branch has no workspace"))?;
        Ok(self.supervise(base.for_branch(branch)))
    }

    /// Has any commit on this workspace that was cut off put right, so that the tree is whole.
    pub async fn settle_branches(self: &Arc<Self>, base: i64) -> Result<()> {
        for branch in self.store.branches(base).await?.into_iter().filter(|branch| branch.deciding.is_some())
        {
            self.supervise_branch(branch).await?.settle_decision().await?;
        }
        Ok(())
    }

    /// The right to change the workspace, which one branch has at a time.
    pub async fn commit_turn(self: &Arc<Self>, base: &Handle, wait: Duration) -> Result<OwnedMutexGuard<()>> {
        let turn = self.registry.claim(base.describe().owner, Claim::Commit(base.key()));
        let turn = tokio::time::timeout(wait, turn).await.map_err(|_| {
            let next = "Send it again when that is done; the branch is kept.";
            Error::new(Code::Busy, "another commit to this workspace is under way", next)
        })?;
        self.settle_branches(base.key()).await?;
        Ok(turn)
    }
}

pub(crate) async fn create(client: &Client, request: &CreateBranch, ticket: Ticket) -> Result<Reply> {
    check_name(&request.name, "branch")?;
    let branch = BranchRecord::new(client.workspace()?.key(), request.name.clone());
    client.workspace()?.run(|base| base.create_branch(branch, ticket).boxed()).await
}

pub(crate) async fn show(client: &Client, name: &str) -> Result<Branch> {
    Ok(find(client, name).await?.describe_branch())
}

pub(crate) async fn list(client: &Client, all: bool) -> Result<ListBranchesResult> {
    let mut branches = client.host.store.branches(client.workspace()?.key()).await?;
    branches.retain(|branch| all || !branch.is_decided());
    let describe = |branch: &BranchRecord| match client.host.registry.get(branch.key) {
        // Repeated for each branch, the paths might not fit a frame.
        Some(live) => Branch { not_held: Vec::new(), ..live.describe_branch() },
        None => supervisor::describe_branch(branch),
    };
    Ok(ListBranchesResult { branches: branches.iter().map(describe).collect() })
}

pub(crate) async fn changes(client: &Client, request: &Changes) -> Result<ChangesResult> {
    if let Some(page) = client.host.listings.page(client.workspace()?, &request.cursor) {
        return page;
    }
    let changes = ask_clerk(client, &request.name, request.clone()).await?;
    Ok(ChangesResult { not_held: show(client, &request.name).await?.not_held, ..changes })
}

/// Asks outside the supervisor, so that the branch goes on taking actions meanwhile.
pub(crate) async fn ask_clerk<C: Call>(client: &Client, name: &str, question: C) -> Result<C::Result> {
    let holder = client.responder.outbox.clone();
    let clerk = find(client, name).await?.run(|branch| branch.clerk_for(holder).boxed()).await?;
    clerk.call(question).await.map_err(|error| match error.is(Code::Disconnected) {
        true => Error::new(Code::Busy, "the branch was restarted or decided meanwhile", "Ask again."),
        false => error,
    })
}

pub(crate) async fn commit(client: &Client, request: &Commit, ticket: Ticket) -> Result<Reply> {
    let (branch, request) = (find(client, &request.name).await?, request.clone());
    let _turn = take_turn(client).await?;
    branch.run(|branch| branch.commit(request, ticket).boxed()).await
}

pub(crate) async fn undo(client: &Client, request: &Undo, ticket: Ticket) -> Result<Reply> {
    let (branch, request) = (find(client, &request.name).await?, request.clone());
    let _turn = take_turn(client).await?;
    branch.run(|branch| branch.undo(request, ticket).boxed()).await
}

pub(crate) async fn abort(client: &Client, request: &Abort, ticket: Ticket) -> Result<Reply> {
    let list_changes = request.list_changes;
    find(client, &request.name).await?.run(move |branch| branch.abort(list_changes, ticket).boxed()).await
}

async fn find(client: &Client, name: &str) -> Result<Handle> {
    client.host.find_branch(client.workspace()?, name).await
}

async fn take_turn(client: &Client) -> Result<OwnedMutexGuard<()>> {
    client.host.commit_turn(client.workspace()?, COMMIT_WAIT).await
}

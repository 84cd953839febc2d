//! The actions on branches: finds the branch that a client means, and hands the work to its supervisor or committer.

use std::time::Duration;

use execd_proto::*;
use tokio::sync::OwnedMutexGuard;

use super::route::Client;
use super::workspaces::check_name;
use crate::branch::{BranchHandle, BranchMessage, Decision};
use crate::store::{BranchRecord, Frozen, Operation};

/// How long a commit or undo waits for another on the same workspace.
const COMMIT_WAIT: Duration = Duration::from_secs(5);

pub(crate) async fn create(client: &Client, request: &CreateBranch, operation: Operation) -> Result<Reply> {
    check_name(&request.name, "branch")?;
    let (base, frozen) = (client.workspace()?, Frozen { layer: None, pinned: request.pinned });
    let branch = BranchRecord::new(base.key(), request.name.clone(), Some(frozen));
    client.host.workspaces.create_branch(base, branch, operation).await
}

pub(crate) async fn show(client: &Client, name: &str) -> Result<Branch> {
    let being_made = client.host.workspaces.branches.being_made(client.workspace()?.key());
    match being_made.iter().map(BranchHandle::describe_branch).find(|it| it.name == name) {
        Some(new) => Ok(new),
        None => Ok(find(client, name).await?.describe_branch()),
    }
}

pub(crate) async fn list(client: &Client, all: bool) -> Result<ListBranchesResult> {
    let mut branches = client.host.store.branches(client.workspace()?.key()).await?;
    branches.retain(|branch| all || !branch.is_decided());
    let describe = |branch: &BranchRecord| {
        let live = client.host.workspaces.branches.get(branch.key).map(|live| live.describe_branch());
        // Repeated for each branch, the paths might not fit a frame.
        Branch { not_held: Vec::new(), ..live.unwrap_or_else(|| branch.describe()) }
    };
    Ok(ListBranchesResult { branches: branches.iter().map(describe).collect(), cursor: String::new() })
}

pub(crate) async fn changes(client: &Client, request: &Changes) -> Result<ChangesResult> {
    if let Some(page) = client.host.listings.page(client.workspace()?, &request.cursor) {
        return page;
    }
    let changes = ask_committer(client, &request.name, request.cursor.is_empty(), request.clone()).await?;
    Ok(ChangesResult { not_held: show(client, &request.name).await?.not_held, ..changes })
}

/// Asks outside the supervisor, so that the branch goes on taking actions meanwhile.
pub(crate) async fn ask_committer<C: Call>(
    client: &Client,
    name: &str,
    afresh: bool,
    question: C,
) -> Result<C::Result> {
    let holder = client.responder.outbox.clone();
    let committer =
        find(client, name).await?.ask(|to| BranchMessage::Committer { holder, afresh, to }).await?;
    committer.call(question).await.map_err(|error| match error.is(Code::Disconnected) {
        true => Error::new(Code::Busy, "the branch was restarted or decided meanwhile", "Ask again."),
        false => error,
    })
}

pub(crate) async fn commit(client: &Client, request: &Commit, operation: Operation) -> Result<Reply> {
    let (branch, request) = (find(client, &request.name).await?, request.clone());
    let _turn = take_turn(client).await?;
    branch.decide(Decision::Commit(request), operation).await
}

pub(crate) async fn undo(client: &Client, request: &Undo, operation: Operation) -> Result<Reply> {
    let (base, envelope) = (client.workspace()?.key(), &client.request);
    let incarnation = if envelope.branch == request.name { &*envelope.incarnation } else { "" };
    let _turn = take_turn(client).await?;
    client.host.workspaces.branches.undo(base, request.clone(), incarnation, operation).await
}

pub(crate) async fn update(client: &Client, request: &UpdateBranch, operation: Operation) -> Result<Reply> {
    // No branch may take in half a commit.
    client.host.workspaces.branches.settle(client.workspace()?.key()).await?;
    find(client, &request.name).await?.decide(Decision::Update(request.clone()), operation).await
}

pub(crate) async fn abort(client: &Client, request: &Abort, operation: Operation) -> Result<Reply> {
    let abort = Decision::Abort { list_changes: request.list_changes, keeps: true };
    find(client, &request.name).await?.decide(abort, operation).await
}

async fn find(client: &Client, name: &str) -> Result<BranchHandle> {
    client.host.workspaces.branches.find(client.workspace()?.key(), name).await
}

async fn take_turn(client: &Client) -> Result<OwnedMutexGuard<()>> {
    client.host.workspaces.commit_turn(client.workspace()?, COMMIT_WAIT).await
}

//! The actions on branches: finds the branch that a client means, and hands the work to its supervisor or committer.

use std::time::Duration;

use execd_proto::text::check_name;
use execd_proto::*;
use tokio::sync::OwnedMutexGuard;

use super::route::Client;
use crate::branch::{BranchHandle, BranchMessage, Decision, Origin};
use crate::store::{BRANCHES_PAGE, BranchRecord, Frozen, Operation};

/// How long a commit or undo waits for another on the same workspace.
const COMMIT_WAIT: Duration = Duration::from_secs(5);

pub(crate) async fn create(client: &Client, request: &CreateBranch, operation: Operation) -> Result<Reply> {
    let CreateBranch { name, pinned, from, point, limits } = request;
    check_name(name, "branch")?;
    if from.is_empty() && !point.is_empty() {
        return Err(Error::invalid("only a fork starts at a point", "Name the branch to fork in `from`."));
    }
    let (base, frozen) = (client.workspace()?, Frozen { pinned: *pinned, ..Frozen::default() });
    let mut branch = BranchRecord::new(base.key(), name.clone(), Some(frozen));
    branch.own_limits = execd_policy::limits::resolve(&Policy { limits: *limits, ..Policy::default() })?;
    let origin = origin(client, &mut branch, from, point).await?;
    client.host.workspaces.create_branch(base, branch, origin, operation).await
}

/// Makes the branch that a request names the `from` of an action that makes a branch, so that its digest has that.
pub(super) fn name_parent(request: &Request, action: &mut Action) -> Result<()> {
    let (Action::CreateBranch(CreateBranch { from, .. }) | Action::RunHeld(RunHeld { from, .. })) = action
    else {
        return Ok(());
    };
    if from.is_empty() {
        from.clone_from(&request.branch);
    } else if !request.branch.is_empty() && *from != request.branch {
        let message = "the request names one branch, and `from` another";
        return Err(Error::invalid(message, "Name the branch to fork in one place."));
    }
    Ok(())
}

/// Makes a new branch a fork, unless `from` is empty.
pub(super) async fn origin(
    client: &Client,
    branch: &mut BranchRecord,
    from: &str,
    point: &str,
) -> Result<Option<Origin>> {
    if from.is_empty() {
        return Ok(None);
    }
    check_name(from, "branch")?;
    let holder = client.responder.outbox.clone();
    let origin = client.host.workspaces.branches.origin(branch, from, point, holder).await?;
    if !client.request.branch.is_empty() {
        origin.parent.check_incarnation(&client.request.incarnation)?;
    }
    Ok(Some(origin))
}

pub(crate) async fn show(client: &Client, name: &str) -> Result<Branch> {
    let being_made = client.host.workspaces.branches.being_made(client.workspace()?.key());
    match being_made.iter().map(BranchHandle::describe_branch).find(|it| it.name == name) {
        Some(new) => Ok(new),
        None => Ok(find(client, name).await?.describe_branch()),
    }
}

pub(crate) async fn list(
    client: &Client,
    ListBranches { all, cursor }: &ListBranches,
) -> Result<ListBranchesResult> {
    let bad_cursor = || Error::invalid("that is not a cursor", "Send the cursor of the previous page.");
    let after =
        if cursor.is_empty() { (i64::MIN, "", 0) } else { read_cursor(cursor).ok_or_else(bad_cursor)? };
    let records = client.host.store.branches_after(client.workspace()?.key(), *all, after).await?;
    let (mut page, mut size) = (ListBranchesResult::default(), 0);
    for record in &records {
        let live = client.host.workspaces.branches.get(record.key).map(|live| live.describe_branch());
        // Repeated for each branch, the paths would fill the page.
        let branch = Branch { not_held: Vec::new(), ..live.unwrap_or_else(|| record.describe()) };
        size += branch.encoded_len() + 4;
        if size > MAX_PAYLOAD {
            break;
        }
        page.cursor = format!("{}/{}/{}", record.created_ms, record.name, record.key);
        page.branches.push(branch);
    }
    if page.branches.len() == records.len() && records.len() < BRANCHES_PAGE {
        page.cursor.clear();
    }
    Ok(page)
}

fn read_cursor(cursor: &str) -> Option<(i64, &str, i64)> {
    let (created_ms, rest) = cursor.split_once('/')?;
    let (name, key) = rest.split_once('/')?;
    Some((created_ms.parse().ok()?, name, key.parse().ok()?))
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

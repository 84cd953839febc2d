//! Which handler takes which of the host's own actions, and what `hello` says of them.

use std::sync::Arc;

use execd_policy::MAX_PATHS;
use execd_proto::*;
use execd_sandbox::user::User;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::held::{self, Run};
use super::postponed::Postponed;
use super::transfer::{self, Streams};
use super::{Api, branches, connection, forward, gc, grants, images, lease, queries, workspaces};
use crate::branch::{KEPT_BYTES, KEPT_DECISIONS};
use crate::context::Config;
use crate::outbox::Responder;
use crate::runner::RunnerHandle;
use crate::store::{self, Operation, Record, Who};
use crate::workspace::{MAX_BRANCHES, MAX_PENDING, WorkspaceAction, WorkspaceHandle};
use crate::{account, network, runner};

const LIMITS: &[(&str, u64)] = &[
    ("frame_bytes", MAX_FRAME as u64),
    ("user_workspaces", account::MAX_WORKSPACES as u64),
    ("user_connections", account::MAX_CONNECTIONS as u64),
    ("user_buffered_bytes", account::MAX_BUFFERED as u64),
    ("user_log_followers", account::MAX_FOLLOWERS as u64),
    ("connection_requests_in_flight", connection::MAX_IN_FLIGHT as u64),
    ("branches", MAX_BRANCHES as u64),
    ("undoable_commits", KEPT_DECISIONS as u64),
    ("decided_branch_bytes", KEPT_BYTES),
    ("policy_paths", MAX_PATHS as u64),
    ("tool_directories", execd_policy::toolchains::MAX_DIRECTORIES as u64),
    ("tool_files", execd_policy::toolchains::MAX_FILES as u64),
    ("hidden_paths", crate::cell::MAX_FOUND as u64),
    ("walked_name_bytes", crate::cell::MAX_NAME_BYTES as u64),
    ("grant_entries", grants::MAX_ENTRIES as u64),
    ("grant_bytes", grants::MAX_BYTES as u64),
    ("grant_text_bytes", grants::MAX_TEXT as u64),
    ("grant_timeout_ms", grants::MAX_TIMEOUT_MS as u64),
    ("next_command_seconds", crate::workspace::NEXT_COMMAND_TIME.as_secs()),
    ("pending_grants", MAX_PENDING as u64),
    ("closed_grants", store::KEPT_CLOSED as u64),
    ("recorded_reply_bytes", store::MAX_REPLY_BYTES as u64),
    ("orphaned_workspaces", gc::KEPT_ORPHANS as u64),
    ("orphaned_workspace_days", gc::ORPHAN_DAYS as u64),
    ("audit_days", store::AUDIT_DAYS as u64),
];

/// Who sent a request, and where its reply goes.
pub(crate) struct Client {
    pub host: Arc<Api>,
    pub user: User,
    pub who: Who,
    /// The envelope, without its action.
    pub request: Request,
    pub responder: Responder,
    /// The workspace that the action is about, unless the action itself names it.
    pub workspace: Option<WorkspaceHandle>,
    /// That workspace, or the branch of it that the request names.
    pub target: Option<RunnerHandle>,
    pub postponed: Arc<Postponed>,
    pub streams: Arc<Streams>,
    /// Present for `run_held`.
    pub run: Option<Arc<Run>>,
}

impl Client {
    pub fn workspace(&self) -> Result<&WorkspaceHandle> {
        self.workspace.as_ref().ok_or_else(|| Error::internal("the action has no workspace"))
    }

    pub fn target(&self) -> Result<&RunnerHandle> {
        self.target.as_ref().ok_or_else(|| Error::internal("the action has no workspace"))
    }

    /// For an action that brings secrets. They go to a process of the owner's, who could read them there.
    pub fn require_owner(&self, record: &Record) -> Result<()> {
        if self.user.uid == record.owner.uid {
            return Ok(());
        }
        Err(Error::new(Code::Denied, "only the workspace's owner may do this", "Do it as that user."))
    }

    /// Counts one more long poll of the log or of grants, until the charge is dropped.
    pub fn follow(&self) -> Result<account::Charge> {
        self.responder.outbox.account.followers.charge(1, false).ok_or_else(|| {
            let message = format_args!("you are waiting for news {} times already", account::MAX_FOLLOWERS);
            Error::new(Code::Busy, message, "Let one of those waits end, then ask again.")
        })
    }
}

fn features() -> impl Iterator<Item = &'static str> {
    Action::ALL
        .iter()
        .map(|(name, _)| *name)
        .filter(|name| !["forget", "recall"].contains(name) && !Action::INTERNAL.contains(name))
        .chain(Action::FIELDS.iter().copied())
}

pub(crate) fn has_feature(name: &str) -> bool {
    features().any(|feature| feature == name)
}

/// Performs a host action and sends its reply.
pub(crate) async fn answer(client: Client, action: Action) {
    let id = client.request.id.clone();
    let _working = client.host.work.enter();
    let reply = match change(&client, &action) {
        Some(change) => change.await,
        None => query(&client, &action).await.map(|outcome| Reply::new(id.clone(), action.name(), outcome)),
    };
    let reply = reply.unwrap_or_else(|error| Reply::new(id, action.name(), Outcome::Error(error)));
    let advisor = client.workspace.as_ref().map(|workspace| client.host.advisor(workspace, client.who));
    runner::walls::send(client.responder, reply, advisor);
}

/// The actions that run once for each id.
fn change<'a>(client: &'a Client, action: &'a Action) -> Option<BoxFuture<'a, Result<Reply>>> {
    let Client { who, request, workspace, .. } = client;
    let operation = |workspace, dry_run| Operation::new(*who, request, action, workspace, dry_run);
    let in_workspace = || Some(workspace.as_ref()?.operation(*who, request, action));
    let pass_on = |name: &'a str, dry_run, action| {
        let handler = move |operation| async move {
            client.host.workspaces.find(*who, name).await?.perform(action, operation).await
        };
        client.host.once(operation(name, dry_run), handler).boxed()
    };
    Some(match action {
        Action::Create(it) => once(client, operation(&it.name, it.dry_run), it, workspaces::create).boxed(),
        Action::Start(it) => {
            pass_on(&it.name, it.dry_run, WorkspaceAction::Start { caller: client.user.clone() })
        }
        Action::Stop(it) => pass_on(&it.name, it.dry_run, WorkspaceAction::Stop),
        Action::Destroy(it) => pass_on(&it.name, it.dry_run, WorkspaceAction::Destroy { force: it.force }),
        Action::Rebuild(it) => once(client, operation(&it.name, it.dry_run), it, workspaces::rebuild).boxed(),
        Action::Repair(it) => pass_on(&it.name, it.keep == 0, WorkspaceAction::Repair(it.keep())),
        Action::Gc(it) => once(client, operation("", it.dry_run), it, gc::gc).boxed(),
        Action::RemoveImage(it) => once(client, operation("", false), it, images::remove).boxed(),
        Action::SetHistory(it) => once(client, in_workspace()?, it, workspaces::set_history).boxed(),
        Action::CreateBranch(it) => once(client, in_workspace()?, it, branches::create).boxed(),
        Action::Commit(it) => once(client, in_workspace()?, it, branches::commit).boxed(),
        Action::Abort(it) => once(client, in_workspace()?, it, branches::abort).boxed(),
        Action::Undo(it) => once(client, in_workspace()?, it, branches::undo).boxed(),
        Action::UpdateBranch(it) => once(client, in_workspace()?, it, branches::update).boxed(),
        Action::ImportBranch(it) => transfer::import(client, it, in_workspace()?).boxed(),
        Action::RunHeld(it) => held::run(client, it, in_workspace()?).boxed(),
        Action::RequestGrant(it) => once(client, in_workspace()?, it, grants::request)
            .then(move |admitted| grants::outcome(client, &request.id, it, admitted))
            .boxed(),
        Action::AllowGrant(it) => once(client, operation(&it.name, false), it, grants::allow).boxed(),
        Action::DenyGrant(it) => once(client, operation(&it.name, false), it, grants::deny).boxed(),
        Action::RevokeGrant(it) => once(client, operation(&it.name, false), it, grants::revoke).boxed(),
        _ => return None,
    })
}

/// The actions that are harmless to repeat.
async fn query(client: &Client, action: &Action) -> Result<Outcome> {
    Ok(match action {
        Action::Hello(_) => Hello::wrap(client.host.hello(HelloResult::default())),
        Action::Open(it) => Open::wrap(workspaces::open(client, it).await?),
        Action::Show(it) => Show::wrap(client.host.workspaces.find(client.who, &it.name).await?.describe()),
        Action::ListWorkspaces(it) => ListWorkspaces::wrap(queries::list(client, &it.cursor).await?),
        Action::Narrow(_) => Narrow::wrap(client.workspace()?.describe()),
        Action::Sync(_) => Sync::wrap(queries::sync(&client.host, client.workspace()?).await?),
        Action::Log(it) => Log::wrap(queries::log(client, it).await?),
        Action::Shutdown(it) => Shutdown::wrap(queries::shutdown(&client.host, it.only_if_unused).await?),
        Action::Forward(it) => Forward::wrap(forward::forward(client, it).await?),
        Action::GiveSecrets(it) => GiveSecrets::wrap(workspaces::give_secrets(client, it).await?),
        Action::Lease(it) => Lease::wrap(lease::lease(client, it).await?),
        Action::MarkStep(it) => MarkStep::wrap(lease::mark_step(client, it).await?),
        Action::ShowBranch(it) => ShowBranch::wrap(branches::show(client, &it.name).await?),
        Action::ListBranches(it) => ListBranches::wrap(branches::list(client, it).await?),
        Action::Changes(it) => Changes::wrap(branches::changes(client, it).await?),
        Action::BranchDiff(it) => BranchDiff::wrap(
            branches::ask_committer(client, &it.name, it.cursor.is_empty(), it.clone()).await?,
        ),
        Action::ExportBranch(it) => ExportBranch::wrap(
            branches::ask_committer(client, &it.name, it.cursor.is_empty(), it.clone()).await?,
        ),
        Action::ImportChunk(it) => ImportChunk::wrap(transfer::chunk(client, it).await?),
        Action::PullImage(it) => PullImage::wrap(images::pull(client, it).await?),
        Action::ListImages(it) => {
            ListImages::wrap(client.host.images.list(client.user.uid, &it.cursor).await?)
        }
        Action::ShowGrant(it) => ShowGrant::wrap(grants::show(client, it).await?),
        Action::ListGrants(it) => ListGrants::wrap(grants::list(client, it).await?),
        _ => return Err(Error::internal("the action has no handler")),
    })
}

async fn once<'a, A, F: Future<Output = Result<Reply>>>(
    client: &'a Client,
    operation: Operation,
    action: &'a A,
    handler: fn(&'a Client, &'a A, Operation) -> F,
) -> Result<Reply> {
    client.host.once(operation, |operation| handler(client, action, operation)).await
}

/// The host's part of `hello`.
pub(super) fn greeting(config: &Config) -> HelloResult {
    let limits = [LIMITS, crate::images::LIMITS, network::LIMITS, runner::LIMITS, execd::committer::LIMITS];
    HelloResult {
        version: env!("CARGO_PKG_VERSION").into(),
        build: rendezvous::build_of(&config.launcher),
        features: features().map(String::from).collect(),
        limits: limits.into_iter().flatten().map(|&(name, limit)| (name.into(), limit)).collect(),
        ..HelloResult::default()
    }
}

//! A held run: a branch, a command in it, and a decision, as one action under one id.
//!
//! The run's intent is recorded together with its branch. Each later step has an id in that branch's own ledger, so
//! a run that was cut off is finished by going through the steps again.

mod decide;
mod listing;
mod more;
mod running;

use std::sync::Arc;

use execd_proto::text::check_name;
use execd_proto::*;

use self::decide::RunBranch;
use self::running::Ran;
use super::route::Client;
use super::{Api, branches};
use crate::crash;
use crate::store::{self, BranchRecord, Frozen, Intent, Known, Operation, RunPlan, Scope};
use crate::workspace::WorkspaceHandle;

pub(crate) use listing::Listings;
pub(crate) use running::{Run, Runs};

pub(crate) async fn run(client: &Client, request: &RunHeld, operation: Operation) -> Result<Reply> {
    let run = client.run.as_ref().ok_or_else(|| Error::internal("the run was not announced"))?;
    run.with_caller(client, perform(client, request, operation, run)).await
}

async fn perform(client: &Client, request: &RunHeld, operation: Operation, run: &Run) -> Result<Reply> {
    let (host, base, exec) = (&client.host, client.workspace()?, check(request)?);
    let (_reservation, known) = operation.reserve(&host.store).await?;
    let plan = |branch: &str, incarnation: &str| RunPlan {
        branch: branch.into(),
        incarnation: incarnation.into(),
        on_success: request.on_success(),
        on_failure: request.on_failure(),
        allow_sensitive: request.allow_sensitive,
    };
    let (plan, replayed) = match known {
        Known::Answered(recorded) => {
            let Some(Outcome::RunHeld(ExecResult { branch: Some(branch), .. })) = &recorded.result else {
                return Ok(*recorded);
            };
            let plan = plan(&branch.name, &branch.incarnation);
            return replay(host, base, &operation, plan, *recorded).await;
        }
        Known::Begun(intent) => {
            let begun = intent.run.ok_or_else(|| Error::internal("the run has no plan"))?;
            (plan(&begun.branch, &begun.incarnation), true)
        }
        Known::Nothing if !host.is_serving() => return Err(store::stopping()),
        Known::Nothing => {
            let is_kept = [request.on_success(), request.on_failure()].contains(&Disposition::Keep);
            let frozen = is_kept.then_some(Frozen::default());
            let mut branch = BranchRecord::new(base.key(), request.branch_name(operation.id()), frozen);
            let origin = branches::origin(client, &mut branch, &request.from, "").await?;
            let plan = plan(&branch.name, &branch.incarnation);
            let intended = operation.clone().with_plan(plan.clone());
            host.workspaces.create_branch(base, branch, origin, intended).await?;
            crash::point("run:intended");
            (plan, false)
        }
    };
    let Some(branch) = RunBranch::find(host, base, &operation, plan).await? else {
        return record(host, &operation, Err(branch_is_gone())).await;
    };
    let ran = run.execute(client, &branch, exec).await;
    crash::point("run:ended");
    let reply = conclude(host, &branch, &operation, ran).await?;
    Ok(Reply { replayed, ..reply })
}

fn check(request: &RunHeld) -> Result<&Exec> {
    if !request.name.is_empty() {
        check_name(&request.name, "branch")?;
    }
    let dispositions = [request.on_success(), request.on_failure()];
    if !request.from.is_empty() && ![[Disposition::Abort; 2], [Disposition::Keep; 2]].contains(&dispositions)
    {
        let message = "a run inside a branch cannot be committed or reviewed by itself";
        let next =
            "Use --dry-run or --defer, or run it in the branch and take it back with `rewind --before ID`.";
        return Err(Error::invalid(message, next));
    }
    let is_planned = !dispositions.contains(&Disposition::Unspecified);
    request.exec.as_ref().filter(|exec| is_planned && !exec.detach).ok_or_else(|| {
        let next = "Give it an `exec` that is not detached, `on_success` and `on_failure`.";
        Error::invalid("the held run is incomplete", next)
    })
}

/// Decides the branch by how the command ended, and records the run. After an error the run is still under way.
async fn conclude(
    host: &Arc<Api>,
    branch: &RunBranch<'_>,
    operation: &Operation,
    ran: Result<Ran>,
) -> Result<Reply> {
    let unfinished = |error| branch.named_in(error).with_effect(Effect::Unknown);
    let concluded = match ran {
        // The host is stopping, or the branch's execd is stopped.
        Err(error)
            if error.is(Code::Disconnected) || (error.is(Code::Io) && error.effect() != Effect::None) =>
        {
            return Err(unfinished(error));
        }
        Err(error) => {
            let disposition =
                if error.effect() == Effect::None { Disposition::Review } else { branch.if_interrupted() };
            let _ = branch.decide(disposition, ExecResult::default()).await.map_err(unfinished)?;
            Err(if error.effect() == Effect::None { error } else { branch.named_in(error) })
        }
        Ok(Ran { mut result, interrupted }) => {
            // The command may have exited with 0 just before the kill. An interrupted run must not report success.
            result.ending.iter_mut().for_each(|ending| ending.killed |= interrupted);
            let disposition = if interrupted { branch.if_interrupted() } else { branch.disposition(&result) };
            branch.decide(disposition, result).await.map_err(unfinished)?
        }
    };
    crash::point("run:decided");
    record(host, operation, concluded).await
}

async fn record(host: &Api, operation: &Operation, concluded: Result<ExecResult>) -> Result<Reply> {
    let reply = operation.reply(concluded.map_or_else(Outcome::Error, RunHeld::wrap));
    // If this fails the intent stays, and going through the steps again gives the same answer.
    let _ = host.store.write(|change| operation.settle(change, None, &reply)).await;
    Ok(reply)
}

/// The recorded answer, with the branch as it is now. A commit that was refused is tried again.
async fn replay(
    host: &Arc<Api>,
    base: &WorkspaceHandle,
    operation: &Operation,
    plan: RunPlan,
    mut reply: Reply,
) -> Result<Reply> {
    let Some(Outcome::RunHeld(result)) = &mut reply.result else { return Ok(reply) };
    match RunBranch::find(host, base, operation, plan).await? {
        Some(branch) if result.not_committed.is_some() => {
            *result = branch.decide(Disposition::Commit, std::mem::take(result)).await??;
            let amended = Reply { replayed: false, ..reply.clone() };
            let _ = host.store.write(|change| operation.amend(change, None, &amended)).await;
        }
        Some(branch) => result.branch = Some(branch.handle.describe_branch()),
        // The answer would send its reader to a branch that is gone, or to another of that name.
        None if result.branch.as_ref().is_some_and(|it| it.state() == BranchState::Open) => {
            return Err(Error::id_expired());
        }
        None => {}
    }
    Ok(reply)
}

/// Finishes a run that the last host left, so that its branch does not stay for ever. It starts no command.
pub(crate) async fn recover(host: Arc<Api>, base: WorkspaceHandle, intent: Intent) -> Result<()> {
    let _working = host.work.enter();
    let operation = Operation::begun(Scope::workspace(base.key()), intent);
    let (_reservation, Known::Begun(_)) = operation.reserve(&host.store).await? else { return Ok(()) };
    let plan = operation.plan().cloned().ok_or_else(|| Error::internal("the run has no plan"))?;
    let Some(branch) = RunBranch::find(&host, &base, &operation, plan).await? else {
        return record(&host, &operation, Err(branch_is_gone())).await.map(drop);
    };
    // Its supervisor first settles the command, if that was cut off.
    let scope = branch.handle.record().await?.scope();
    let ran = match host.store.recorded(scope, operation.id()).await? {
        Some(outcome) => Exec::unwrap(outcome).map(|result| Ran { result, interrupted: false }),
        None => Err(store::cut_off()),
    };
    conclude(&host, &branch, &operation, ran).await.map(drop)
}

fn branch_is_gone() -> Error {
    Error::outcome_unknown("the run was cut off, and its branch is gone")
}

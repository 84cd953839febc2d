//! Carrying out a disposition on a held run's branch.

use std::sync::Arc;
use std::time::Duration;

use execd_proto::ending::How;
use execd_proto::*;

use super::listing::Listing;
use crate::api::Api;
use crate::branch::{BranchHandle, Decision};
use crate::runner::Job;
use crate::store::{Operation, RunPlan, Who};
use crate::workspace::WorkspaceHandle;

/// A commit's lists of paths ride beside all of the output that a reply can hold.
const MAX_LIST_BYTES: usize = 8 << 10;

pub(super) struct RunBranch<'a> {
    host: &'a Arc<Api>,
    base: &'a WorkspaceHandle,
    pub handle: BranchHandle,
    pub plan: RunPlan,
    /// The run's id, and so its command's handle.
    id: &'a str,
    who: Who,
}

impl<'a> RunBranch<'a> {
    /// `None` if the plan's branch has been forgotten.
    pub async fn find(
        host: &'a Arc<Api>,
        base: &'a WorkspaceHandle,
        operation: &'a Operation,
        plan: RunPlan,
    ) -> Result<Option<Self>> {
        let found = host.store.branch(base.key(), &plan.branch).await?;
        let Some(record) = found.filter(|it| it.incarnation == plan.incarnation) else { return Ok(None) };
        let handle = host.workspaces.branches.open(record).await?;
        Ok(Some(Self { host, base, handle, plan, id: operation.id(), who: operation.who() }))
    }

    pub fn disposition(&self, result: &ExecResult) -> Disposition {
        match result.ending {
            Some(Ending {
                how: Some(How::ExitCode(0)),
                killed: false,
                out_of_memory: false,
                out_of_processes: false,
                ..
            }) => self.plan.on_success,
            _ => self.plan.on_failure,
        }
    }

    /// The disposition of an interrupted run: its work is kept for review, unless both outcomes abort.
    pub fn if_interrupted(&self) -> Disposition {
        match (self.plan.on_success, self.plan.on_failure) {
            (Disposition::Abort, Disposition::Abort) => Disposition::Abort,
            (_, Disposition::Keep) => Disposition::Keep,
            _ => Disposition::Review,
        }
    }

    /// Ends the command, and all that it left running.
    pub async fn end_command(&self) {
        let (job, reply) = Job::own(Kill { command: self.id.into(), ..Kill::default() });
        self.handle.submit(job);
        // It is refused only if there is nothing left to end.
        let _ = reply.await;
    }

    /// Decides the branch, and completes the command's result. After an outer error the run is still undecided. An
    /// inner error is its final answer.
    pub async fn decide(
        &self,
        disposition: Disposition,
        mut result: ExecResult,
    ) -> Result<Result<ExecResult>> {
        if disposition != Disposition::Keep {
            self.end_command().await;
        }
        // No other commit may come between the list and this one.
        let _turn = match disposition {
            Disposition::Commit => Some(self.host.workspaces.commit_turn(self.base, Duration::MAX).await?),
            _ => None,
        };
        // A fork also holds its parent's work, which is no change of a run that is not kept.
        let is_fork = !self.handle.describe_branch().forked_from.is_empty();
        let listed = unless_stopping(match is_fork && disposition != Disposition::Keep {
            true => Listing::of_action(&self.handle, self.id).await,
            false => self.host.listings.read(&self.handle, &self.plan.branch).await,
        })?;
        let is_empty = listed.as_ref().is_ok_and(|listing| listing.whole.is_empty());
        let decided = match disposition {
            Disposition::Commit => Some(self.commit(&mut result).await),
            Disposition::Abort => Some(self.abort(listed.is_err() && !is_fork).await),
            Disposition::Review if is_empty => Some(self.abort(false).await),
            _ => None,
        };
        let (page, refusal) = match decided.map(unless_stopping).transpose()?.transpose() {
            Ok(page) => (page.flatten(), None),
            Err(error) if error.effect() != Effect::None => return Err(error),
            Err(error) => (None, Some(error)),
        };
        let branch = self.handle.describe_branch();
        let has_landed = matches!(branch.state(), BranchState::Committed | BranchState::Undone);
        result.not_committed = match refusal {
            Some(error) if disposition == Disposition::Commit && !has_landed => Some(error.into()),
            Some(error) if branch.state() == BranchState::Open => return Err(error),
            _ => None,
        };
        let listing = match (listed, page) {
            // The owner may have changed the workspace since the list was read.
            (Ok(it), Some(page)) if disposition == Disposition::Commit && it.whole.digest != page.digest => {
                Some(Listing::of(page))
            }
            (Ok(listing), _) => Some(listing),
            (Err(_), Some(page)) => Some(Listing::of(page)),
            (Err(error), None) if error.is(Code::AlreadySettled) || result.not_committed.is_some() => None,
            (Err(error), None) => {
                let what = if branch.state() == BranchState::Open { "are kept" } else { "were thrown away" };
                let message = format!("the changes {what} unlisted: {}", error.message);
                return Ok(Err(self.named_in(Error { message, ..error }).with_effect(Effect::Applied)));
            }
        };
        let not_held = branch.not_held.clone();
        (result.branch, result.changes) = (Some(branch), None);
        let room = MAX_PAYLOAD.saturating_sub(result.encoded_len());
        result.changes = listing.map(|it| self.host.listings.first_page(self.base, it, not_held, room));
        Ok(Ok(result))
    }

    /// Gives the first page of what landed, and puts the rest of what the commit says in `result`.
    async fn commit(&self, result: &mut ExecResult) -> Result<Option<ChangesResult>> {
        let (name, allow_sensitive) = (self.plan.branch.clone(), self.plan.allow_sensitive);
        let commit = Commit { name, allow_sensitive, ..Commit::default() };
        let operation = self.step(commit.clone().into());
        let reply = self.host.once(operation, |it| self.handle.decide(Decision::Commit(commit), it));
        let reply = self.base.as_step_of_run(&self.handle, self.id, reply);
        let committed = result.committed.insert(result_of::<Commit>(reply.await?)?);
        cut_short(&mut committed.left_out);
        committed.merged.iter_mut().for_each(|merged| cut_short(&mut merged.paths));
        Ok(committed.changes.take())
    }

    /// With `list`, it gives the first page of the changes if that can be read once the cell has ended.
    async fn abort(&self, list: bool) -> Result<Option<ChangesResult>> {
        let operation = self.step(Abort { name: self.plan.branch.clone(), ..Abort::default() }.into());
        let reply = self.host.once(operation, |it| {
            self.handle.decide(Decision::Abort { list_changes: list, keeps: false }, it)
        });
        Ok(result_of::<Abort>(reply.await?)?.changes)
    }

    /// A step's id in the branch's ledger is derived from the plan, so repeating the step is a replay.
    fn step(&self, action: Action) -> Operation {
        let id = format!("{}.{}", self.plan.incarnation, action.name());
        self.handle.operation(self.who, &Request { id, ..Request::default() }, &action)
    }

    pub fn named_in(&self, error: Error) -> Error {
        let name = &self.plan.branch;
        let message = format!("{} (the run's branch is {name})", error.message);
        Error { message, ..error }.with_detail("branch", name)
    }
}

fn cut_short(paths: &mut Vec<String>) {
    let mut size = 0;
    paths.retain(|path| {
        size += path.len() + 4;
        size <= MAX_LIST_BYTES
    });
}

fn result_of<C: Call>(reply: Reply) -> Result<C::Result> {
    C::unwrap(reply.result.ok_or_else(|| Error::internal("the step has no result"))?)
}

/// Makes `disconnected` an outer error: the host is stopping, and the next one decides the run.
fn unless_stopping<T>(step: Result<T>) -> Result<Result<T>> {
    match step {
        Err(error) if error.is(Code::Disconnected) => Err(error),
        step => Ok(step),
    }
}

//! A held run's command while it runs: who waits for it, and routing requests about it to its branch.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use execd_proto::{Action, Call, Error, Exec, ExecResult, Output, Result};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::decide::RunBranch;
use crate::api::route::Client;
use crate::context::Gauge;
use crate::lock;
use crate::outbox::Outbox;
use crate::runner::{Job, RunnerHandle};

/// How long a decision waits for a connected caller to read the output.
const UNREAD_TIME: Duration = Duration::from_secs(600);
/// The same for a caller that has lost its connection, if the reply cannot carry all of the output.
const RETURN_TIME: Duration = Duration::from_secs(30);

/// The runs that somebody has asked for, by id and by the workspace or branch that the request named.
#[derive(Default)]
pub(crate) struct Runs(Mutex<HashMap<(i64, String), Weak<Run>>>);

pub(crate) struct Run {
    /// The workspace or branch that the request named.
    base: RunnerHandle,
    callers: Gauge,
    connections: Mutex<Vec<Weak<Outbox>>>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    stage: Stage,
    /// How much of the output a caller has.
    taken: u64,
    /// A caller has killed it, or all have gone.
    interrupted: bool,
}

#[derive(Default)]
enum Stage {
    /// The id is not yet reserved, so requests about it wait.
    #[default]
    Starting,
    In(RunnerHandle),
    Over,
}

/// A command that has ended.
pub(super) struct Ran {
    pub result: ExecResult,
    pub interrupted: bool,
}

impl Runs {
    /// Call it before the connection's next request is read, which may be about the run's command.
    pub fn join(&self, base: &RunnerHandle, id: &str) -> Arc<Run> {
        let (callers, connections, state) = Default::default();
        let new = || Run { base: base.clone(), callers, connections, state };
        crate::shared_entry(&mut lock(&self.0), (base.key(), id.into()), new)
    }

    /// Hands a job to its workspace or, if it is about a held run's command, to that run's branch.
    pub fn submit(&self, base: &RunnerHandle, job: Job) {
        let run = job.action.command().and_then(|id| lock(&self.0).get(&(base.key(), id.into()))?.upgrade());
        let Some(run) = run else { return base.submit(job) };
        let has_started = |state: &State| !matches!(state.stage, Stage::Starting);
        if has_started(&run.state.borrow()) {
            return run.pass_on(base, job);
        }
        let (mut state, run, base) = (run.state.subscribe(), Arc::downgrade(&run), base.clone());
        tokio::spawn(async move {
            let _ = state.wait_for(has_started).await;
            match run.upgrade() {
                Some(run) => run.pass_on(&base, job),
                None => base.submit(job),
            }
        });
    }
}

impl Run {
    fn pass_on(&self, base: &RunnerHandle, job: Job) {
        self.state.send_modify(|state| {
            let Stage::In(branch) = &state.stage else { return base.submit(job) };
            match job.action {
                Action::Output(Output { taken: Some(taken), .. }) => state.taken = state.taken.max(taken),
                Action::Kill(_) => {
                    state.interrupted |= lock(&self.connections).iter().any(|it| job.comes_by(it))
                }
                _ => {}
            }
            branch.submit(job);
        });
    }

    /// Does `work`, and counts its client among the callers until that has gone for good.
    pub(super) async fn with_caller<T>(&self, client: &Client, work: impl Future<Output = T>) -> T {
        let present = self.callers.enter();
        lock(&self.connections).retain(|connection| connection.strong_count() > 0);
        lock(&self.connections).push(Arc::downgrade(&client.responder.outbox));
        let leaving = async {
            client.responder.outbox.until_closed().await;
            sleep(Job::grace(&client.request)).await;
            drop(present);
            std::future::pending().await
        };
        tokio::select! {
            done = work => done,
            never = leaving => never,
        }
    }

    /// Runs the command in its branch, until it has ended and its output has been read.
    pub(super) async fn execute(&self, client: &Client, branch: &RunBranch<'_>, exec: &Exec) -> Result<Ran> {
        if let Some(upload) = &exec.more {
            let _ = super::more::pass_on(upload, &self.base, &branch.handle).await;
        }
        let (job, reply) =
            Job::for_run(&client.request, exec.clone().into(), client.who, &client.responder.outbox);
        branch.handle.submit(job);
        let stage = Stage::In(RunnerHandle::clone(&branch.handle));
        self.state.send_replace(State { stage, ..State::default() });
        let cancels = client.request.cancel_on_disconnect;
        let cancelling = async {
            self.callers.empty().await;
            self.state.send_modify(|state| state.interrupted = true);
            branch.end_command().await;
            std::future::pending().await
        };
        let running = async {
            let outcome = reply.await.ok().and_then(|reply| reply.result);
            let result = Exec::unwrap(outcome.ok_or_else(|| Error::internal("the command got no reply"))?)?;
            if exec.caller.as_ref().is_some_and(|caller| caller.every_byte) {
                self.until_read(&result, cancels).await;
            }
            Ok(result)
        };
        let ran: Result<ExecResult> = tokio::select! {
            biased;
            never = cancelling, if cancels => never,
            ran = running => ran,
        };
        let State { interrupted, .. } =
            self.state.send_replace(State { stage: Stage::Over, ..State::default() });
        ran.map(|result| Ran { result, interrupted })
    }

    /// Waits for the callers to read the output, which is lost when the decision ends the branch's cell.
    async fn until_read(&self, result: &ExecResult, cancels: bool) {
        let length = result.ending.as_ref().map_or(0, |ending| ending.output_bytes);
        let mut state = self.state.subscribe();
        let nobody_reads = async {
            let patience = if result.omitted_bytes > 0 { RETURN_TIME } else { Duration::ZERO };
            loop {
                self.callers.empty().await;
                sleep(patience).await;
                if self.callers.count() == 0 {
                    return;
                }
            }
        };
        tokio::select! {
            _ = timeout(UNREAD_TIME, state.wait_for(|state| state.interrupted || state.taken >= length)) => {}
            () = nobody_reads, if !cancels => {}
        }
    }
}

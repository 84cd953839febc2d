//! The task of one workspace or branch. It takes one message at a time, so a slow or hostile workspace holds up
//! only itself.

use std::sync::Arc;
use std::time::Duration;

use execd_policy::Ability;
use execd_proto::{Action, Code, Digest, Result, StoppedBy};
use tokio::sync::mpsc;

use super::actions::{Admission, not_yet_known};
use super::directory::needs_directory;
use super::job::{Recipient, is_of_history, is_recorded};
use super::lifecycle::State;
use super::relay::Relay;
use super::{Answer, Event, Handle, Job, Runner, RunnerMessage, lease, marks};
use crate::context::Context;
use crate::store::{self, Record};

/// What owns a [`Runner`], and decides when its cell may run.
pub(crate) trait Supervisor: Send + 'static {
    type Message: Send;

    fn runner(&mut self) -> &mut Runner;

    /// Settles what the last host left half done, and says whether a cell may be started.
    fn resume(&mut self) -> impl Future<Output = bool> + Send;

    fn take(&mut self, message: Self::Message) -> impl Future<Output = ()> + Send;

    fn check_may_run(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Starts a cell if none is up, even one in which no action may run.
    fn launch(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Brings the cell's view of the workspace up to date, and says why it is not, if so. It may start another cell.
    fn catch_up(&mut self) -> impl Future<Output = Result<String>> + Send {
        async { Ok(String::new()) }
    }

    /// Adopts the backend and policy of a new lease, if it has its own.
    fn take_base(&mut self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    fn before_command(&mut self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Starts a cell for an action if none is up, after `check_may_run`.
    fn wake(&mut self) -> impl Future<Output = Result<()>> + Send {
        async {
            self.check_may_run().await?;
            if let State::Running { review_only, .. } = &mut self.runner().lifecycle.state {
                *review_only = false;
            }
            self.launch().await
        }
    }
}

/// Starts the task of the supervisor that `make` builds around a new runner.
pub(crate) fn spawn<S: Supervisor>(
    host: Arc<Context>,
    record: Record,
    make: impl FnOnce(Runner) -> S,
) -> Handle<S::Message> {
    let ((runner, handle), (sender, messages)) = (Runner::new(host, record), mpsc::unbounded_channel());
    tokio::spawn(Box::pin(run(make(runner), messages)));
    Handle { runner: handle, messages: sender }
}

/// Publishes the runner's status and then sends a result, so that the asker sees the new status.
pub(crate) fn answer<T>(result: Result<T>, supervisor: &mut impl Supervisor, to: Answer<T>) {
    supervisor.runner().publish();
    let _ = to.send(result);
}

async fn run<S: Supervisor>(mut supervisor: S, mut messages: mpsc::UnboundedReceiver<S::Message>) {
    let may_start = Box::pin(supervisor.runner().load_intents()).await && Box::pin(supervisor.resume()).await;
    // A half-made change is put right now, not when the workspace is next used.
    if may_start && (supervisor.runner().record.running || supervisor.runner().has_unsettled()) {
        Box::pin(start_or_retry(&mut supervisor)).await;
    }
    supervisor.runner().publish();
    loop {
        let runner = supervisor.runner();
        if runner.relay().is_some_and(Relay::is_broken) {
            Box::pin(runner.on_death()).await;
        }
        let event = match runner.deferred.pop_front() {
            Some(message) => Event::Message(Some(message)),
            None => {
                let (deadline, recorder_is_due) = (runner.lifecycle.deadline(), runner.recorder_is_due());
                tokio::select! {
                    event = runner.next_event(deadline) => event,
                    () = recorder_is_due => {
                        Box::pin(runner.tend_recorder()).await;
                        continue;
                    }
                }
            }
        };
        match event {
            Event::Frame(Some(answered)) => runner.finish(answered).await,
            Event::Frame(None) => {}
            Event::Timer if runner.is_up() => Box::pin(runner.stop_if_unused()).await,
            Event::Timer => Box::pin(start_or_retry(&mut supervisor)).await,
            Event::Message(None) => return,
            Event::Message(Some(RunnerMessage::Act(job))) => act(&mut supervisor, *job).await,
            Event::Message(Some(RunnerMessage::Supervisor)) => {
                if let (Ok(message), None) = (messages.try_recv(), runner.lifecycle.ended()) {
                    Box::pin(supervisor.take(message)).await;
                }
            }
            Event::Message(Some(_)) if runner.lifecycle.ended().is_some() => {}
            Event::Message(Some(message)) => Box::pin(take(&mut supervisor, message)).await,
        }
    }
}

async fn take(supervisor: &mut impl Supervisor, message: RunnerMessage) {
    let runner = supervisor.runner();
    match message {
        RunnerMessage::Act(_) | RunnerMessage::Supervisor => unreachable!("the loop takes these"),
        RunnerMessage::ClientLeft => {
            runner.cancel_abandoned().await;
            runner.end_abandoned_lease().await;
        }
        // The workspace asks these in order to change its policy, which such a branch does not have.
        RunnerMessage::InUse(to) if runner.own_base().is_some() => _ = to.send(Ok(false)),
        RunnerMessage::Holder(to) if runner.own_base().is_some() => _ = to.send(Ok(None)),
        RunnerMessage::UnreadCommand(to) if runner.own_base().is_some() => _ = to.send(Ok(None)),
        RunnerMessage::EndCell(StoppedBy::Unspecified, to) if runner.own_base().is_some() => {
            _ = to.send(Ok(()))
        }
        RunnerMessage::Lease(wanted, to) => answer(lease::begin(supervisor, *wanted).await, supervisor, to),
        RunnerMessage::Release(holder, to) => {
            if runner.is_leased_by(Arc::as_ptr(&holder)) {
                runner.end_lease().await;
            }
            runner.holders.retain(|other| !Arc::ptr_eq(other, &holder));
            answer(Ok(()), supervisor, to);
        }
        RunnerMessage::LeasedSetup(to) => _ = to.send(Ok(runner.leased_setup().map(Box::new))),
        RunnerMessage::MarkStep(by, mark, to) => {
            answer(marks::mark(supervisor, &by, *mark).await, supervisor, to)
        }
        RunnerMessage::Record(to) => _ = to.send(Ok(runner.record.clone())),
        RunnerMessage::InUse(to) => _ = to.send(Ok(runner.in_use().await)),
        RunnerMessage::Holder(to) => _ = to.send(Ok(runner.holder().await)),
        RunnerMessage::UnreadCommand(to) => _ = to.send(Ok(runner.unread_command())),
        RunnerMessage::Socket { ipv6, to } => _ = to.send(runner.socket_inside(ipv6).await),
        RunnerMessage::Forward(holder, to) => {
            let woken = match runner.record.setup.backend.require(Ability::Forwarding) {
                Ok(()) => supervisor.wake().await.map(|()| supervisor.runner().hold(holder)),
                refused => refused,
            };
            answer(woken, supervisor, to);
        }
        RunnerMessage::HeldStep(to) => _ = to.send(Ok(runner.held_step.clone())),
        RunnerMessage::BeginStep(begin, to) => _ = to.send(runner.begin_outside_step(*begin).await),
        RunnerMessage::EndCell(why, to) => {
            if why == StoppedBy::Unspecified && !runner.has_work().await {
                runner.end_idle_cell().await;
            }
            runner.stop_for(why, Duration::ZERO).await;
            answer(Ok(()), supervisor, to);
        }
        RunnerMessage::Retire(grace, to) => {
            runner.stop_for(StoppedBy::Shutdown, grace).await;
            runner.lifecycle.state = State::Ended(store::stopping());
            answer(Ok(()), supervisor, to);
        }
    }
}

async fn start_or_retry(supervisor: &mut impl Supervisor) {
    if !supervisor.runner().is_up() {
        // Cancels the restart that is due. After a failure, `schedule_restart` decides on the next.
        supervisor.runner().lifecycle.stop();
    }
    let (launched, runner) = (supervisor.launch().await, supervisor.runner());
    if launched.is_err() {
        runner.schedule_restart();
    } else if runner.record.named && !runner.record.running {
        runner.end_cell().await;
    }
    runner.publish();
}

/// Takes a job from its id to the cell: reserve, wake, catch up, protect, begin a step, record the intent, send.
async fn act(supervisor: &mut impl Supervisor, job: Job) {
    let digest = job.is_remembered().then(|| Digest::of(&job.action));
    let Some(mut job) = supervisor.runner().join(job, digest) else { return };
    // Starting a cell recalls the unsettled intents, this one among them.
    if digest.is_some()
        && supervisor.runner().must_settle(&job.id)
        && let Err(error) = Box::pin(supervisor.wake()).await
    {
        return job.refuse(not_yet_known(error));
    }
    let reservation = match supervisor.runner().reserve(&job, digest).await {
        Ok(Admission::Answered(earlier)) => return job.answer(*earlier),
        Ok(Admission::Run(reservation)) => reservation,
        Err(error) => return job.refuse(error),
    };
    // An action that would free a full disk needs space first: for placeholder files, and a removal for its journal.
    let disk = &supervisor.runner().host.store.disk_reserve;
    let room = is_recorded(&job.action).then(|| disk.lend_if_full()).flatten();
    if let Err(error) = prepare(supervisor, &mut job).await {
        return job.refuse(error);
    }
    job.room = room.filter(|_| matches!(job.action, Action::Remove(_)));
    let runner = supervisor.runner();
    if is_of_history(job.action.name()) {
        Box::pin(runner.pass_to_keeper(job, reservation)).await;
    } else if runner.makes_step(&job) {
        Box::pin(runner.forward_as_step(job, reservation)).await;
    } else {
        runner.forward(job, reservation).await;
    }
}

async fn prepare(supervisor: &mut impl Supervisor, job: &mut Job) -> Result<()> {
    if is_of_history(job.action.name()) {
        supervisor.runner().check_has_history()?;
    }
    if needs_directory(&job.action) {
        supervisor.runner().follow_directory().await?;
    }
    if supervisor.runner().needs_new_committer(job)? {
        Box::pin(supervisor.runner().wind_down(Duration::ZERO)).await;
    }
    if matches!(job.action, Action::History(_) | Action::StepDiff(_)) {
        return Box::pin(prepare_to_read_history(supervisor)).await;
    }
    if !supervisor.runner().takes_actions() {
        Box::pin(supervisor.wake()).await?;
    }
    // A held run's branch has only just been made.
    if needs_directory(&job.action) && !matches!(job.to, Recipient::Run(_)) {
        job.behind = supervisor.catch_up().await?;
    }
    if job.writes_as_a_command() {
        supervisor.before_command().await?;
    }
    supervisor.runner().protect(job).await
}

/// History can be read while the workspace is stopped. A recorder needs no cell, unless execd has a change to put right.
async fn prepare_to_read_history(supervisor: &mut impl Supervisor) -> Result<()> {
    let runner = supervisor.runner();
    let is_branch = runner.record.branch.is_some();
    if runner.is_up() || !(is_branch || runner.has_unsettled()) {
        return Ok(());
    }
    match supervisor.check_may_run().await {
        Err(stopped) if is_branch && stopped.is(Code::WrongPhase) => {}
        checked => checked?,
    }
    supervisor.launch().await
}

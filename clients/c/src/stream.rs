//! One action under way. It moves only while its caller waits in `next`, so one that is freed decides nothing.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use execd_client::Client;
use execd_proto::{Code, Effect, Error, Kill, Outcome, Output, OutputResult, Reply, Result, Retry};
use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::handle::Reactor;
use crate::job::Job;
use crate::perform::{perform, Follower};

/// How long a caller that is leaving waits for its command to be ended.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Stream {
    pub id: String,
    action: &'static str,
    id_given: bool,
    cancelled: CancellationToken,
    /// `None` after the final reply.
    steps: Mutex<Option<Steps>>,
    reactor: Arc<Reactor>,
}

struct Steps {
    work: BoxFuture<'static, Result<Reply>>,
    has_begun: bool,
    output: mpsc::Receiver<OutputResult>,
    running_in: watch::Receiver<Option<Client>>,
}

impl Stream {
    pub fn new(client: Client, job: Job, streams: bool, reactor: Arc<Reactor>) -> Self {
        let ((sink, output), (running, running_in)) = (mpsc::channel(1), watch::channel(None));
        let (id, action, id_given) = (job.envelope.id.clone(), job.action.name(), job.id_given);
        let work = Box::pin(perform(client, job, Follower { sink: streams.then_some(sink), running }));
        let steps = Mutex::new(Some(Steps { work, has_begun: false, output, running_in }));
        Self { id, action, id_given, cancelled: CancellationToken::new(), steps, reactor }
    }

    pub fn cancel(&self) {
        self.cancelled.cancel();
    }

    /// The next reply, and whether more follow.
    pub fn next(&self) -> Result<(Reply, bool)> {
        let mut slot = self.steps.lock().unwrap_or_else(PoisonError::into_inner);
        let mut steps = slot.take().ok_or_else(|| Error::invalid("the stream has ended", "Free it."))?;
        let last = self.reactor.runtime.block_on(async {
            steps.has_begun |= !self.cancelled.is_cancelled();
            tokio::select! {
                biased;
                () = self.cancelled.cancelled() => Ok(Err(self.leave(&steps).await)),
                Some(part) = steps.output.recv() => Err(part),
                reply = &mut steps.work => Ok(reply),
            }
        });
        let reply = |outcome| Reply::new(self.id.clone(), self.action, outcome);
        match last {
            Ok(last) => Ok((last.unwrap_or_else(|error| reply(Outcome::Error(error))), false)),
            Err(part) => {
                *slot = Some(steps);
                Ok((reply(Outcome::Output(part)), true))
            }
        }
    }

    /// Kills the command unless the caller chose its id and so can rejoin it. Gives the error `cancelled`.
    async fn leave(&self, steps: &Steps) -> Error {
        let running_in = steps.running_in.borrow().clone();
        if let Some(client) = running_in.filter(|_| !self.id_given) {
            let release = Output { command: self.id.clone(), taken: Some(u64::MAX), ..Output::default() };
            drop(client.call(release));
            let kill = client.call(Kill { command: self.id.clone(), grace_ms: None });
            let _ = tokio::time::timeout(KILL_TIMEOUT, kill).await;
        }
        let next = "Send the same id again to learn what became of it; it will not run twice.";
        let error = Error::new(Code::Disconnected, "the caller cancelled it", next).with_retry(Retry::Later);
        let effect = if steps.has_begun { Effect::Unknown } else { Effect::None };
        Error { code: "cancelled".into(), ..error }.with_effect(effect)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.cancel();
        let _ = self.next();
    }
}

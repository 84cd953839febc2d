//! One connection, shared by any number of requests: sends them in order, matches replies by id, and after a
//! loss sends again those that have none.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use execd_proto::{Action, Channel, Code, Effect, Error, Kind, MAX_FRAME};
use execd_proto::{Message, Outcome, Reply, Request, Result};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::ephemeral::Received;
use crate::reconnect::{Reconnector, Restored, SessionState, Waiting};
use crate::stop_watch::until_stopped;

/// The pending requests fail after this many short connections in a row with no reply: they may be crashing the host.
const MAX_UNANSWERED: u32 = 8;

/// Closes the connection when dropped.
pub(crate) struct Connection {
    shared: Arc<Shared>,
    _driver: AbortOnDropHandle<()>,
}

struct Shared {
    state: Mutex<State>,
    reconnector: Option<Reconnector>,
    backlog_grew: Notify,
    ended: Notify,
}

#[derive(Default)]
struct State {
    /// Unset between two connections, and after the last.
    channel: Option<Arc<Channel>>,
    /// The requests that have no reply, numbered in the order made.
    pending: BTreeMap<u64, Pending>,
    /// Their numbers by id, since a repeated id gets a reply for each time it was sent.
    numbers: HashMap<String, VecDeque<u64>>,
    next_number: u64,
    /// This connection has carried every request with a lower number.
    unsent: u64,
    session: SessionState,
    received: Received,
    /// The answer to every further request, once there will be no other connection.
    closed: Option<Error>,
}

struct Pending {
    id: String,
    workspace: String,
    packet: Bytes,
    /// How many connections have carried it.
    times_sent: u32,
    class: RetryClass,
    waiter: oneshot::Sender<Result<Reply>>,
}

/// What the loss of a connection means for a request.
enum RetryClass {
    Harmless,
    Effectful,
    /// Every later connection opens the workspace too.
    Open(Box<Request>),
    /// Every later connection is narrowed before it is used.
    Narrow,
    /// Never sent again, which would start a host only to stop it.
    Shutdown,
}

impl Connection {
    pub fn new(channel: Channel, reconnector: Option<Reconnector>) -> Self {
        let channel = Arc::new(channel);
        let shared = Arc::new(Shared {
            state: Mutex::new(State { channel: Some(channel.clone()), ..State::default() }),
            reconnector,
            backlog_grew: Notify::new(),
            ended: Notify::new(),
        });
        Self { _driver: AbortOnDropHandle::new(tokio::spawn(shared.clone().drive(channel))), shared }
    }

    pub fn is_closed(&self) -> bool {
        self.shared.state().channel.is_none()
    }

    pub async fn closed(&self) {
        let ended = self.shared.ended.notified();
        if !self.is_closed() {
            ended.await;
        }
    }

    /// The `open` to repeat first, if that workspace could not be reopened on this connection.
    pub fn lapsed(&self, workspace: &str) -> Option<Request> {
        self.shared.state().session.lapsed(workspace)
    }

    /// Has the next request tell the peer that it may drop this id's reply.
    pub fn received(&self, id: String) {
        self.shared.state().received.add(id);
    }

    /// Sends a request now, or queues it behind earlier ones.
    pub fn send(&self, request: Request) -> impl Future<Output = Result<Reply>> + use<> {
        let queued = self.queue(request);
        async { queued?.await.map_err(|_| disconnected().with_effect(Effect::Unknown))? }
    }

    fn queue(&self, mut request: Request) -> Result<oneshot::Receiver<Result<Reply>>> {
        // Checked here, since the peer's refusal might lack the id and so match no request.
        request.check_id()?;
        if request.encoded_len() > MAX_FRAME {
            return Err(Error::request_too_large());
        }
        let mut state = self.shared.state();
        if let Some(error) = &state.closed {
            return Err(error.clone());
        }
        let number = state.next_number;
        let class = match &request.action {
            Some(Action::Open(_)) => RetryClass::Open(request.clone().into()),
            Some(Action::Narrow(_)) if state.session.narrows(number, &request) => RetryClass::Narrow,
            Some(Action::Shutdown(_)) => RetryClass::Shutdown,
            Some(action) if matches!(action.kind(), Kind::Query | Kind::Repeatable) => RetryClass::Harmless,
            _ => RetryClass::Effectful,
        };
        state.received.name_in(&mut request);
        let packet = Bytes::from(request.encode_to_vec());
        let channel = state.channel.as_ref().filter(|_| state.unsent == number);
        let sent = channel.is_some_and(|channel| channel.try_send(&packet).is_ok());
        state.next_number += 1;
        state.unsent += u64::from(sent);
        if !sent {
            self.shared.backlog_grew.notify_one();
        }
        let (waiter, receiver) = oneshot::channel();
        state.numbers.entry(request.id.clone()).or_default().push_back(number);
        let Request { id, workspace, .. } = request;
        let pending = Pending { id, workspace, packet, times_sent: sent.into(), class, waiter };
        state.pending.insert(number, pending);
        Ok(receiver)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let State { channel, received, .. } = &mut *self.shared.state();
        if let Some(channel) = channel {
            while received.final_request().is_some_and(|hello| channel.try_send(&hello).is_ok()) {}
            channel.close();
        }
    }
}

impl Shared {
    async fn drive(self: Arc<Self>, mut channel: Arc<Channel>) {
        let mut unanswered = 0;
        loop {
            let (since, mut answered) = (Instant::now(), false);
            let rejection = tokio::select! {
                biased;
                rejection = self.deliver_replies(&channel, &mut answered) => rejection,
                () = self.send_backlog(&channel) => None,
                stopped = until_stopped(&channel, || !self.state().pending.is_empty()) => {
                    self.state().fail(&stopped, 0, |_, _| true);
                    None
                }
            };
            channel.close();
            self.state().channel = None;
            self.ended.notify_waiters();
            let Some(reconnector) = self.reconnector.as_ref().filter(|_| rejection.is_none()) else {
                let (error, mut state) = (rejection.clone().unwrap_or_else(disconnected), self.state());
                // A peer that rejects a connection has read none of its requests.
                state.fail(&error, rejection.is_some().into(), |_, _| true);
                state.closed = Some(error);
                return;
            };
            unanswered = if answered || since.elapsed() > reconnector.timeout { 0 } else { unanswered + 1 };
            if unanswered == MAX_UNANSWERED {
                self.state().fail(&disconnected(), 0, |_, _| true);
                unanswered = 0;
            }
            channel = self.reconnect(reconnector).await;
        }
    }

    /// Gives the next connection. It is sought only while somebody waits for a reply.
    async fn reconnect(&self, reconnector: &Reconnector) -> Arc<Channel> {
        loop {
            let Some((session, waiting)) = self.state().worth_resuming() else {
                self.backlog_grew.notified().await;
                continue;
            };
            let restored = reconnector.reconnect(&session, &waiting).await;
            let mut state = self.state();
            match restored {
                Err(error) => state.fail(&error, 0, |_, _| true),
                // The caller sent `narrow` meanwhile, so this connection has too wide a role. Make another.
                Ok(_) if state.session.narrowed_at() != session.narrowed_at() => {}
                Ok(Restored { channel, narrowed, lapsed }) => {
                    for (workspace, why) in &lapsed {
                        state.fail(why, 0, |_, pending| pending.workspace == *workspace);
                    }
                    state.session.lapse(lapsed.into_keys());
                    if let Some((number, reply)) = session.narrowed_at().zip(narrowed) {
                        state.answer(number, reply);
                    }
                    state.unsent = 0;
                    return state.channel.insert(Arc::new(channel)).clone();
                }
            }
        }
    }

    /// Returns when the connection ends, with the reason if the peer turned it away.
    async fn deliver_replies(&self, channel: &Channel, answered: &mut bool) -> Option<Error> {
        let mut rejection = None;
        while let Ok(Some(packet)) = channel.recv().await {
            let Ok(reply) = Reply::decode(packet.bytes) else { break };
            let mut state = self.state();
            // A second request under a running id may be refused while the first still waits.
            let conflict = reply.error().is_some_and(|error| error.is(Code::IdConflict));
            let (numbers, unsent) = (state.numbers.get(&reply.id), state.unsent);
            let mut sent = numbers.into_iter().flatten().copied().filter(|number| *number <= unsent);
            match if conflict { sent.next_back() } else { sent.next() } {
                Some(number) => {
                    *answered = true;
                    state.answer(number, reply);
                }
                None => rejection = reply.error().filter(|_| reply.id.is_empty()).cloned(),
            }
        }
        rejection
    }

    async fn send_backlog(&self, channel: &Channel) {
        loop {
            let next = self.state().next_unsent();
            let Some(packet) = next else {
                self.backlog_grew.notified().await;
                continue;
            };
            if channel.send_packet(&packet).await.is_err() {
                // Replies that already came are still delivered before the end is seen.
                channel.close();
                std::future::pending::<()>().await;
            }
            let mut state = self.state();
            let number = state.unsent;
            state.pending.entry(number).and_modify(|pending| pending.times_sent += 1);
            state.unsent += 1;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn next_unsent(&mut self) -> Option<Bytes> {
        let next = self.pending.range(self.unsent..).next();
        self.unsent = next.map_or(self.next_number, |(number, _)| *number);
        next.map(|(_, pending)| pending.packet.clone())
    }

    fn take(&mut self, number: u64) -> Option<Pending> {
        let pending = self.pending.remove(&number)?;
        let numbers = self.numbers.get_mut(&pending.id)?;
        numbers.retain(|other| *other != number);
        if numbers.is_empty() {
            self.numbers.remove(&pending.id);
        }
        Some(pending)
    }

    fn answer(&mut self, number: u64, mut reply: Reply) {
        let Some(Pending { id, class, times_sent, waiter, .. }) = self.take(number) else { return };
        // These refusals come before the id is looked up, so they say nothing of the earlier attempt.
        let precedes_lookup =
            |it: &Error| it.is(Code::StaleWorkspace) || it.is(Code::Destroyed) || it.is(Code::Busy);
        match (class, &mut reply.result) {
            (RetryClass::Open(request), Some(Outcome::Open(workspace))) => {
                self.session.hold(workspace, *request)
            }
            (RetryClass::Narrow, outcome) => self.session.settle_role(outcome.as_ref()),
            (RetryClass::Effectful, Some(Outcome::Error(error)))
                if times_sent > 1 && precedes_lookup(error) =>
            {
                error.set_effect(Effect::Unknown);
            }
            _ => {}
        }
        let _ = waiter.send(Ok(Reply { id, ..reply }));
    }

    /// Gives up on the chosen requests. The last `unread` connections to carry them are known to have done nothing.
    fn fail(&mut self, error: &Error, unread: u32, chosen: impl Fn(u64, &Pending) -> bool) {
        let numbers: Vec<_> =
            self.pending.iter().filter(|(n, it)| chosen(**n, it)).map(|(n, _)| *n).collect();
        for pending in numbers.into_iter().filter_map(|number| self.take(number)) {
            let effect = if pending.times_sent > unread { Effect::Unknown } else { Effect::None };
            let mut error = error.clone().with_effect(effect);
            if matches!(pending.class, RetryClass::Effectful) {
                // The caller is told to send the same id, and may not have chosen it.
                error = error.with_detail("id", &pending.id);
            }
            let _ = pending.waiter.send(Err(error));
        }
    }

    /// Drops what is not to be sent again. If anything is left, gives the session state to restore, and what waits.
    fn worth_resuming(&mut self) -> Option<(SessionState, Waiting)> {
        // Requests from before `narrow` needed the operator's role, which the next connection will not have.
        let narrowed_at = self.session.narrowed_at().unwrap_or(0);
        self.fail(&disconnected(), 0, |number, pending| {
            let stops_host = matches!(pending.class, RetryClass::Shutdown) && pending.times_sent > 0;
            number < narrowed_at || stops_host || pending.waiter.is_closed()
        });
        let cut_off = self.pending.values().any(|pending| pending.times_sent > 0);
        let first = &self.pending.values().next()?.workspace;
        let only_in = self.pending.values().all(|pending| pending.workspace == *first).then(|| first.clone());
        Some((self.session.clone(), Waiting { cut_off, only_in }))
    }
}

pub(crate) fn disconnected() -> Error {
    let next = "Connect again and send the same id; the action will not run twice.";
    Error::new(Code::Disconnected, "the connection closed before the reply", next)
}

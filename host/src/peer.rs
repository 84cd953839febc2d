//! The host's own requests on a channel, to a committer or to itself.

use std::collections::HashMap;
use std::sync::Mutex;

use execd_proto::{Call, Channel, Code, Error, Message, Outcome, Reply, Request, Result, fresh_id};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;

use crate::cell::Process;
use crate::hang_watch::{HANG_TIME, HangWatch};
use crate::lock;

type Asked = (Request, oneshot::Sender<Outcome>);

/// Requests go out in the order in which they are made, whether or not they are awaited.
#[derive(Clone)]
pub(crate) struct Peer(mpsc::UnboundedSender<Asked>);

impl Peer {
    pub fn new(channel: Channel) -> Self {
        let (sender, mut requests) = mpsc::unbounded_channel();
        tokio::spawn(async move { exchange(&channel, &mut requests, &Waiting::default()).await });
        Self(sender)
    }

    /// The same for a process of the host's. One that hangs is killed, and from then on it is as if it had died.
    pub fn of(channel: Channel, process: &Process) -> Self {
        let (sender, mut requests) = mpsc::unbounded_channel();
        let (watch, kill, waiting) = (process.hang_watch(), process.killer(), Waiting::default());
        tokio::spawn(async move {
            tokio::select! {
                _ = exchange(&channel, &mut requests, &waiting) => {}
                // The waiters are told only after this, so that it cannot wake up and go on behind their backs.
                () = waiting.until_hung(watch) => {
                    tracing::warn!("a committer or recorder hung");
                    kill();
                }
            }
        });
        Self(sender)
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Waits until the channel has closed.
    pub async fn closed(&self) {
        self.0.closed().await;
    }

    pub fn call<C: Call>(&self, action: C) -> impl Future<Output = Result<C::Result>> + use<C> {
        let outcome =
            self.send(Request { id: fresh_id(), action: Some(action.into()), ..Request::default() });
        async { C::unwrap(outcome.await?) }
    }

    pub fn send(&self, request: Request) -> impl Future<Output = Result<Outcome>> + use<> {
        let (to, outcome) = oneshot::channel();
        let _ = self.0.send((request, to));
        let next = "Connect again and send the same id; the action will not run twice.";
        async move {
            outcome
                .await
                .map_err(|_| Error::new(Code::Disconnected, "the connection closed before the reply", next))
        }
    }
}

/// The requests that have no reply yet.
#[derive(Default)]
struct Waiting {
    /// With when each was sent.
    by_id: Mutex<HashMap<String, (oneshot::Sender<Outcome>, Instant)>>,
    added: Notify,
}

impl Waiting {
    async fn until_hung(&self, mut watch: HangWatch) {
        loop {
            watch.due().await;
            let oldest = lock(&self.by_id).values().map(|it| it.1).min();
            match oldest {
                None => self.added.notified().await,
                Some(sent) if watch.look(sent.elapsed() > HANG_TIME) >= HANG_TIME => return,
                Some(_) => {}
            }
        }
    }
}

/// Ends when the channel closes, carries anything but an awaited reply, or has no `Peer` left.
async fn exchange(
    channel: &Channel,
    requests: &mut mpsc::UnboundedReceiver<Asked>,
    waiting: &Waiting,
) -> Option<()> {
    let sending = async {
        loop {
            let (request, to) = requests.recv().await?;
            lock(&waiting.by_id).insert(request.id.clone(), (to, Instant::now()));
            waiting.added.notify_one();
            // If the peer has gone, its last replies are still to be read.
            let _ = channel.send(&request).await;
        }
    };
    let receiving = async {
        loop {
            let reply = Reply::decode(channel.recv().await.ok()??.bytes).ok()?;
            let _ = lock(&waiting.by_id).remove(&reply.id)?.0.send(reply.result?);
        }
    };
    tokio::select! {
        ended = sending => ended,
        ended = receiving => ended,
    }
}

//! The host's own requests on a channel, to a committer or to itself.

use std::collections::HashMap;
use std::sync::Mutex;

use execd_proto::{Call, Channel, Code, Error, Message, Outcome, Reply, Request, Result, fresh_id};
use tokio::sync::{mpsc, oneshot};

use crate::lock;

type Asked = (Request, oneshot::Sender<Outcome>);

/// Requests go out in the order in which they are made, whether or not they are awaited.
#[derive(Clone)]
pub(crate) struct Peer(mpsc::UnboundedSender<Asked>);

impl Peer {
    pub fn new(channel: Channel) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        tokio::spawn(exchange(channel, requests));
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

/// Ends when the channel closes, carries anything but an awaited reply, or has no `Peer` left.
async fn exchange(channel: Channel, mut requests: mpsc::UnboundedReceiver<Asked>) -> Option<()> {
    let waiting = Mutex::new(HashMap::new());
    let sending = async {
        loop {
            let (request, to) = requests.recv().await?;
            lock(&waiting).insert(request.id.clone(), to);
            // If the peer has gone, its last replies are still to be read.
            let _ = channel.send(&request).await;
        }
    };
    let receiving = async {
        loop {
            let reply = Reply::decode(channel.recv().await.ok()??.bytes).ok()?;
            let _ = lock(&waiting).remove(&reply.id)?.send(reply.result?);
        }
    };
    tokio::select! {
        ended = sending => ended,
        ended = receiving => ended,
    }
}

//! Replies on their way to one client. Sending never waits, so a client that does not read holds up nobody.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use execd_policy::{Image, SecretValues};
use execd_proto::{Channel, Message, Reply};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::account::{Account, Charge};
use crate::lock;

pub(crate) struct Outbox {
    pub account: Arc<Account>,
    /// The keys of the workspaces that it last opened with a policy, and the secrets that it named there.
    pub named: Mutex<HashMap<i64, Named>>,
    state: Mutex<State>,
    changed: Notify,
}

enum State {
    /// A reply stays at the front of the queue until it has been sent.
    Open(Arc<Channel>, VecDeque<(Bytes, Charge)>),
    /// Requests may outlast their connection, and must not keep its descriptor.
    Closed(Instant),
}

impl Outbox {
    pub fn new(channel: Arc<Channel>, account: Arc<Account>) -> Self {
        let state = Mutex::new(State::Open(channel, VecDeque::new()));
        Self { account, named: Mutex::default(), state, changed: Notify::new() }
    }

    pub fn send(&self, reply: &Reply) {
        let packet = reply.encode_to_vec();
        let mut state = lock(&self.state);
        let State::Open(channel, queue) = &mut *state else { return };
        let sent =
            if queue.is_empty() { channel.try_send(&packet) } else { Err(io::ErrorKind::WouldBlock.into()) };
        let queued = sent.or_else(|error| {
            if error.kind() != io::ErrorKind::WouldBlock {
                return Err(error);
            }
            let charge = self.account.buffered.charge(packet.len(), false);
            let charge = charge.ok_or_else(|| io::Error::other("it leaves its replies unread"))?;
            queue.push_back((packet.into(), charge));
            self.changed.notify_waiters();
            Ok(())
        });
        // Left open, the client would wait for ever. Now it connects again and repeats its ids.
        if let Err(error) = queued {
            if !matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) {
                tracing::warn!(%error, "dropping a client that cannot be sent its reply");
            }
            state.close();
            self.changed.notify_waiters();
        }
    }

    /// How many replies the client has had no room for.
    pub fn queued(&self) -> usize {
        match &*lock(&self.state) {
            State::Open(_, queue) => queue.len(),
            State::Closed(_) => 0,
        }
    }

    /// Sends one queued reply, or waits for there to be one. Nothing is lost if the future is dropped.
    pub async fn flush_one(&self) -> io::Result<()> {
        let changed = self.changed.notified();
        let front = match &*lock(&self.state) {
            State::Open(channel, queue) => queue.front().map(|(packet, _)| (channel.clone(), packet.clone())),
            State::Closed(_) => return Err(io::ErrorKind::BrokenPipe.into()),
        };
        let Some((channel, packet)) = front else {
            changed.await;
            return Ok(());
        };
        channel.send_packet(&packet).await?;
        if let State::Open(_, queue) = &mut *lock(&self.state) {
            queue.pop_front();
        }
        Ok(())
    }

    /// The process that connected, while the connection lasts.
    pub fn pid(&self) -> Option<i32> {
        let State::Open(channel, _) = &*lock(&self.state) else { return None };
        execd_sandbox::user::peer_pid(channel.as_fd())
    }

    /// When the connection ended, if it has.
    pub fn closed(&self) -> Option<Instant> {
        if let State::Closed(at) = *lock(&self.state) { Some(at) } else { None }
    }

    pub async fn until_closed(&self) {
        loop {
            let changed = self.changed.notified();
            if self.closed().is_some() {
                return;
            }
            changed.await;
        }
    }

    pub fn close(&self) {
        lock(&self.state).close();
        self.changed.notify_waiters();
    }
}

impl State {
    fn close(&mut self) {
        if let Self::Open(channel, _) = self {
            channel.close();
            *self = Self::Closed(Instant::now());
        }
    }
}

/// Where one request's reply goes. It holds the request's share of its user's limits until then.
pub(crate) struct Responder {
    pub outbox: Arc<Outbox>,
    pub _charges: [Charge; 2],
}

/// What a connection has named in a policy, and a cell that it joins may lack.
#[derive(Clone)]
pub(crate) struct Named {
    pub secrets: SecretValues,
    pub image: Option<Image>,
}

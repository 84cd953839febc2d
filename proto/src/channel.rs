//! A SOCK_SEQPACKET socket that carries one message in each packet.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketType, sockopt};
use tokio::io::Interest;
use tokio::sync::{Mutex, OnceCell};
use tokio_seqpacket::UnixSeqpacket;

use crate::MAX_FRAME;
use crate::sys::{Watched, watch};

/// How often a blocked sender polls, if it could not get a descriptor to wait on (EMFILE).
const RETRY: Duration = Duration::from_millis(5);

/// One end of a connection. Any number of tasks may send at once.
#[derive(Debug)]
pub struct Channel {
    socket: Arc<OwnedFd>,
    /// Registered for reading only. EPOLLOUT would wake this end each time the peer reads a packet.
    arrivals: OnceCell<Watched>,
    /// Held by the one sender that waits for the socket to become writable.
    blocked: Mutex<()>,
}

/// What arrived, which may not be a valid message.
#[derive(Debug)]
pub struct Packet {
    /// At most [`MAX_FRAME`] bytes, and maybe none.
    pub bytes: Bytes,
    /// The packet was longer, and the rest is lost.
    pub truncated: bool,
}

thread_local! {
    // Shared, so that a thousand idle channels hold no buffer each.
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

impl Channel {
    /// Two connected ends.
    pub fn pair() -> io::Result<(Self, Self)> {
        UnixSeqpacket::pair().map(|(a, b)| (a.into(), b.into()))
    }

    /// Takes over a connected socket, which must be SOCK_SEQPACKET.
    pub fn from_fd(fd: OwnedFd) -> io::Result<Self> {
        if sockopt::socket_type(&fd)? != SocketType::SEQPACKET {
            return Err(Errno::PROTOTYPE.into());
        }
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self::on(fd))
    }

    fn on(socket: OwnedFd) -> Self {
        // The default buffer takes two full frames, which starves a pipelined transfer.
        let _ = sockopt::set_socket_send_buffer_size(&socket, 4 * MAX_FRAME);
        Self { socket: socket.into(), arrivals: OnceCell::new(), blocked: Mutex::new(()) }
    }

    /// Sends one message.
    pub async fn send(&self, message: &impl Message) -> io::Result<()> {
        self.send_packet(&message.encode_to_vec()).await
    }

    /// Sends bytes as they are, waiting while the peer's queue is full.
    pub async fn send_packet(&self, packet: &[u8]) -> io::Result<()> {
        match self.try_send(packet) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.send_when_free(packet).await,
            done => done,
        }
    }

    async fn send_when_free(&self, packet: &[u8]) -> io::Result<()> {
        let _turn = self.blocked.lock().await;
        // epoll refuses a descriptor that is already registered (EEXIST), so this waits on a duplicate.
        if let Ok(room) = self.socket.try_clone().and_then(|copy| watch(copy.into(), Interest::WRITABLE)) {
            return room.async_io(Interest::WRITABLE, |_| self.try_send(packet)).await;
        }
        loop {
            match self.try_send(packet) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => tokio::time::sleep(RETRY).await,
                done => return done,
            }
        }
    }

    /// Sends bytes as they are, or fails with `WouldBlock` if the peer's queue is full.
    pub fn try_send(&self, packet: &[u8]) -> io::Result<()> {
        rustix::net::send(self, packet, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The next packet, or `None` once the peer has closed. Nothing is lost if the future is dropped.
    pub async fn recv(&self) -> io::Result<Option<Packet>> {
        let watched = || async { watch(self.socket.clone(), Interest::READABLE) };
        self.arrivals.get_or_try_init(watched).await?.async_io(Interest::READABLE, |_| self.try_recv()).await
    }

    /// Ends the connection in both directions, whoever else holds this end.
    pub fn close(&self) {
        let _ = rustix::net::shutdown(self, Shutdown::Both);
    }

    fn try_recv(&self) -> io::Result<Option<Packet>> {
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.clear();
            scratch.reserve_exact(MAX_FRAME);
            loop {
                // With no room for control messages, the kernel closes any descriptors that were sent.
                return match rustix::net::recv(self, spare_capacity(scratch), RecvFlags::TRUNC) {
                    // If the peer closed with input unread, ECONNRESET comes first and its last packets follow.
                    Err(Errno::CONNRESET | Errno::INTR) => continue,
                    Err(error) => Err(error.into()),
                    Ok((0, _)) if self.at_end()? => Ok(None),
                    Ok((kept, sent)) => {
                        // A large packet takes the buffer, which saves a copy.
                        let bytes =
                            if kept > MAX_FRAME * 3 / 4 { std::mem::take(scratch) } else { scratch.clone() };
                        Ok(Some(Packet { bytes: bytes.into(), truncated: sent > kept }))
                    }
                };
            }
        })
    }

    /// An empty packet reads like the end. It is the end only if the peer has closed and nothing is queued.
    fn at_end(&self) -> io::Result<bool> {
        let mut fds = [PollFd::new(self, PollFlags::RDHUP)];
        rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))?;
        Ok(!fds[0].revents().is_empty() && rustix::io::ioctl_fionread(self)? == 0)
    }
}

impl From<UnixSeqpacket> for Channel {
    fn from(socket: UnixSeqpacket) -> Self {
        Self::on(socket.into())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

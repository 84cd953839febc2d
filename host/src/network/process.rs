//! Starting a cell's network process when a connection needs one, and handing connections to it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use execd_net::{Order, RESOLVER_FILES, Start};
use execd_policy::DevIno;
use execd_proto::Channel;
use execd_sandbox::handshake;
use tokio::io::Interest;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_seqpacket::UnixSeqpacket;
use tokio_util::sync::DropGuard;

use super::{Egress, Origin, monitor};
use crate::cell::{Process, last_words};
use crate::hang_watch::{HangWatch, PING_AFTER};

/// The least time between two starts for one cell, and between two attempts to hand a connection over.
const PAUSE: Duration = Duration::from_millis(200);
const ATTEMPTS: usize = 5;
/// Variables that the network process inherits: the resolver's, and in a debug build those by which tests fake its clock.
const INHERITED: &[&str] = &[
    "LOCALDOMAIN",
    "RES_OPTIONS",
    #[cfg(debug_assertions)]
    "LD_PRELOAD",
    #[cfg(debug_assertions)]
    "CLOCK",
];

/// Killed when dropped. One that has been replaced lasts until its connections have ended.
pub(super) struct NetProcess {
    orders: Arc<UnixSeqpacket>,
    started: Instant,
    resolver_files: [Option<DevIno>; RESOLVER_FILES.len()],
    ca_files: Vec<String>,
    /// Cancelling its token kills the process, and the process's end cancels it.
    alive: DropGuard,
}

impl Egress {
    /// Has the network process carry a connection, and returns at its end. If no process would take the sockets, it
    /// gives them back.
    pub async fn carry<S: AsFd, const N: usize>(
        &self,
        order: Order,
        sockets: [S; N],
        origin: Origin,
    ) -> Result<(), [S; N]> {
        // The host keeps the sockets until they are accepted: the process may have died a moment ago.
        for _ in 0..ATTEMPTS {
            let Ok((process, channel)) = self.hand_over(&order, &sockets.each_ref().map(S::as_fd)).await
            else {
                sleep(PAUSE).await;
                continue;
            };
            drop(sockets);
            let serving = monitor::serve(self, &channel, &order, &origin);
            if let Some(Err(why)) = process.alive.token().run_until_cancelled(serving).await {
                tracing::warn!(owner = self.owner.uid, why, "killing a network process");
                process.alive.token().cancel();
            }
            return Ok(());
        }
        Err(sockets)
    }

    /// Sees to it that a network process that hangs now is killed, which ends its connections.
    pub fn check_process(&self) {
        self.checks.notify_waiters();
    }

    async fn hand_over(
        &self,
        order: &Order,
        sockets: &[BorrowedFd<'_>],
    ) -> io::Result<(Arc<NetProcess>, Channel)> {
        let process = self.process().await?;
        self.check_process();
        let channel = give_order(&process.orders, order, sockets).await?;
        Ok((process, channel))
    }

    /// The running process, or a new one if that has ended or cannot read the present files of the resolver and of CAs.
    async fn process(&self) -> io::Result<Arc<NetProcess>> {
        let mut current = self.process.lock().await;
        let resolver_files = RESOLVER_FILES.map(|path| DevIno::of(path.as_ref()));
        let of_secrets = self.secrets().ca_files.0.clone();
        let ca_files = of_secrets.map_or_else(|| self.callers().latest().ca_files.clone(), Vec::from_iter);
        let is_current = |it: &NetProcess| it.resolver_files == resolver_files && it.ca_files == ca_files;
        match &*current {
            Some(it) if is_current(it) && !it.alive.token().is_cancelled() => {
                return Ok(it.clone());
            }
            Some(last) => sleep_until(last.started + PAUSE).await,
            None => {}
        }
        let (alive, owner) = (self.closed.child_token(), self.owner.uid);
        if alive.is_cancelled() {
            return Err(io::Error::other("the cell has ended"));
        }
        let ((orders, far), (stderr, far_stderr)) = (UnixSeqpacket::pair()?, io::pipe()?);
        let start =
            Start { owner: self.owner.clone(), execctl: self.execctl.clone(), ca_files: ca_files.clone() };
        handshake::send(&orders, &start, &[])?;
        rustix::io::ioctl_fionbio(&stderr, true)?;
        let mut command = Command::new(&self.host.config.launcher);
        command.arg0("execd").arg(execd_net::ARG).env_clear().current_dir("/");
        command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).stderr(far_stderr);
        let spawned = Process::spawn(command).await;
        let mut child =
            spawned.inspect_err(|error| tracing::warn!(owner, %error, "a network process did not start"))?;
        let (orders, checks) = (Arc::new(orders), self.checks.clone());
        let process = NetProcess {
            orders: orders.clone(),
            started: Instant::now(),
            resolver_files,
            ca_files,
            alive: alive.clone().drop_guard(),
        };
        tokio::spawn(async move {
            let hanging = until_hung(child.hang_watch(), &orders, &checks);
            tokio::select! {
                biased;
                () = alive.cancelled() => {}
                ended = child.wait() => {
                    tracing::warn!(owner, why = ?(ended + &last_words(&stderr)), "a network process died");
                }
                () = hanging => tracing::warn!(owner, "a network process hung"),
            }
            child.kill();
            alive.cancel();
        });
        Ok(current.insert(process.into()).clone())
    }
}

/// Gives the channel for the order's requests, once the process has accepted it.
async fn give_order(
    orders: &UnixSeqpacket,
    order: &Order,
    sockets: &[BorrowedFd<'_>],
) -> io::Result<Channel> {
    let (near, far) = handshake::pair()?;
    let send = |orders: &_| handshake::send(orders, order, &[&[far.as_fd()], sockets].concat());
    orders.as_async_fd().async_io(Interest::WRITABLE, send).await?;
    drop(far);
    let channel = Channel::from_fd(near)?;
    // The first packet is `Request::Accept`, which has nothing to read.
    channel.recv().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(channel)
}

/// Its connections may all be silent, so it owes an answer only to a ping.
async fn until_hung(mut watch: HangWatch, orders: &UnixSeqpacket, checks: &Notify) {
    loop {
        sleep(PING_AFTER).await;
        let next_check = checks.notified();
        if watch.unless_hung(give_order(orders, &Order::Ping, &[])).await.is_none() {
            return;
        }
        next_check.await;
    }
}

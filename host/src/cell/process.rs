//! A child of the host, held by pidfd so that no signal can reach a process that has reused its id.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::{Arc, OnceLock, mpsc};

use execd_sandbox::sys;
use futures_util::future::OptionFuture;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use crate::hang_watch::HangWatch;

/// Killed and reaped when dropped.
pub struct Process(Option<Arc<AsyncFd<OwnedFd>>>, Signal);

type Spawn = (Command, oneshot::Sender<io::Result<OwnedFd>>);

impl Process {
    pub fn adopt(pidfd: OwnedFd) -> io::Result<Self> {
        Ok(Self(Some(sys::register(pidfd)?.into()), Signal::KILL))
    }

    /// Names the signal that kills it from now on.
    pub fn kill_with(&mut self, signal: Signal) {
        self.1 = signal;
    }

    /// Starts a child from a thread that lasts as long as the host. A cell asks to be killed when its parent
    /// dies, and to the kernel the parent is the thread.
    pub async fn spawn(command: Command) -> io::Result<Self> {
        static SPAWNER: OnceLock<mpsc::Sender<Spawn>> = OnceLock::new();
        let spawner = match SPAWNER.get() {
            Some(spawner) => spawner,
            None => {
                let (sender, commands) = mpsc::channel::<Spawn>();
                std::thread::Builder::new().name("spawner".into()).spawn(|| {
                    for (command, done) in commands {
                        let _ = done.send(start(command));
                    }
                })?;
                SPAWNER.get_or_init(|| sender)
            }
        };
        let (done, spawned) = oneshot::channel();
        let _ = spawner.send((command, done));
        Self::adopt(spawned.await.map_err(io::Error::other)??)
    }

    /// The process's id, while it has not been reaped.
    pub fn pid(&self) -> Option<u32> {
        execd_sandbox::path::pid_in_proc(self.0.as_ref()?.get_ref())
    }

    pub fn kill(&self) {
        self.killer()();
    }

    /// What kills it from another task.
    pub fn killer(&self) -> impl FnOnce() + Send + use<> {
        let (pidfd, signal) = (self.0.as_ref().map(Arc::downgrade).unwrap_or_default(), self.1);
        move || _ = pidfd.upgrade().map(|pidfd| pidfd_send_signal(pidfd.get_ref(), signal))
    }

    /// A watch on it, and on what it starts.
    pub fn hang_watch(&self) -> HangWatch {
        HangWatch::new(self.pid().unwrap_or(0), true)
    }

    /// Waits for the end, and says what it was.
    pub async fn wait(&mut self) -> String {
        let ended = OptionFuture::from(self.0.as_deref().map(reap)).await.flatten();
        self.0 = None;
        ended.unwrap_or_else(|| "ended".into())
    }
}

fn start(mut command: Command) -> io::Result<OwnedFd> {
    let mut child = command.spawn()?;
    pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).map_err(|error| {
        let _ = child.kill().and_then(|()| child.wait());
        error.into()
    })
}

async fn reap(pidfd: &AsyncFd<OwnedFd>) -> Option<String> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
    let try_reap =
        |fd: &OwnedFd| waitid(WaitId::PidFd(fd.as_fd()), options)?.ok_or(io::ErrorKind::WouldBlock.into());
    let status = pidfd.async_io(Interest::READABLE, try_reap).await.ok()?;
    match status.terminating_signal() {
        Some(signal) => Some(format!("was killed by signal {signal}")),
        None => Some(format!("exited with code {}", status.exit_status()?)),
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if let (Some(pidfd), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move { reap(&pidfd).await });
        }
    }
}

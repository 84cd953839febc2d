//! Answers a cell whose git wants to change a protected config. execd only names the file, and a launcher does the rest.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use execd_policy::CellPath;
use execd_sandbox::handshake;
use execd_sandbox::order::{ConfigOutcome, Order, Spec};
use tokio::io::Interest;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::launcher::{self, Socket, report};
use super::namespaces::Home;

/// The task that does it, one request at a time. It ends when this is dropped.
pub(super) struct ConfigService {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl ConfigService {
    /// `cell` is its mount namespace and its attic.
    pub fn start(
        program: PathBuf,
        spec: Spec,
        socket: Socket,
        home: Arc<Home>,
        cell: [Arc<OwnedFd>; 2],
    ) -> Self {
        let (stop, mut stopped) = oneshot::channel();
        let serve = async move {
            loop {
                let asked = socket.async_io(Interest::READABLE, |socket| handshake::recv::<CellPath>(socket));
                let config = tokio::select! {
                    biased;
                    _ = &mut stopped => return,
                    asked = asked => if let Ok((config, _)) = asked { config } else { return },
                };
                let order = Order::GitConfig { spec: spec.clone().into(), config };
                let fds = [&home.user, &home.mount, &*cell[0], &*cell[1]].map(AsFd::as_fd);
                let done = Box::pin(launcher::carry_out(&program, &order, &fds, report!(Config(_)))).await;
                let outcome = done.map(|(outcome, [])| outcome).unwrap_or_else(|error| {
                    tracing::warn!("git's config in {} was not changed: {error}", spec.policy.root);
                    ConfigOutcome::Failed
                });
                if handshake::send(&socket, &outcome, &[]).is_err() {
                    return;
                }
            }
        };
        Self { stop, task: tokio::spawn(serve) }
    }

    /// On return no launcher of its is in the cell, and it holds no namespace.
    pub async fn finish(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}

//! The host's hold on a recorder: the process that keeps the history of a workspace in place.
//!
//! It has walls of its own and shares nothing with the cell, so either can start or end without the other.

use std::io::PipeReader;
use std::path::Path;
use std::time::Duration;

use execd_policy::Backend;
use execd_proto::{Channel, Result};
use execd_sandbox::failed;
use execd_sandbox::order::{Order, Spec};
use tokio::time::timeout;

use super::launcher::{Launcher, in_time, last_words, report};
use super::live::{EXIT_TIME, check_room, kill};
use super::process::Process;
use crate::peer::Peer;

/// Dropping it kills it.
pub(crate) struct Recorder {
    pub peer: Peer,
    process: Process,
    stderr: PipeReader,
}

impl Recorder {
    /// Returns once it is confined. Its recovery comes before its first reply.
    pub async fn launch(program: &Path, spec: Spec) -> Result<Self> {
        check_room().map_err(failed)?;
        let launch = async {
            let backend = spec.backend;
            let (mut launcher, socket) = Launcher::start(program, &Order::Record(spec.into()), &[]).await?;
            if backend == Backend::Landlock {
                let ((), []) = launcher.report(&socket, report!(Done)).await?;
            } else {
                launcher.process = launcher.built(&socket).await?.0;
            }
            let peer = Peer::new(Channel::from_fd(socket.into_inner()).map_err(failed)?);
            Ok(Self { peer, process: launcher.process, stderr: launcher.stderr })
        };
        in_time(launch).await
    }

    /// Kills it, and says how it ended. One that has closed its channel gets time to say why.
    pub async fn end(mut self) -> String {
        let patience = if self.peer.is_closed() { EXIT_TIME } else { Duration::ZERO };
        let ended = match timeout(patience, self.process.wait()).await {
            Ok(ended) => ended,
            Err(_) => kill(&mut self.process).await,
        };
        ended + &last_words(&self.stderr)
    }
}

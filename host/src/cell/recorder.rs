//! The host's hold on a recorder: the process that keeps the history of a workspace in place.
//!
//! It has walls of its own and shares with the cell only the root of an image, so either can start or end without the other.

use std::io::PipeReader;
use std::path::Path;
use std::time::Duration;

use execd_policy::Backend;
use execd_proto::{Channel, Result};
use execd_sandbox::failed;
use execd_sandbox::order::{Order, Spec};
use futures_util::future::OptionFuture;
use tokio::time::timeout;

use super::launcher::{Launcher, in_time, last_words, report};
use super::live::{EXIT_TIME, check_room, kill};
use super::namespaces::{HomeShare, Homes};
use super::process::Process;
use crate::peer::Peer;

/// Dropping it kills it.
pub(crate) struct Recorder {
    pub peer: Peer,
    process: Process,
    stderr: PipeReader,
    home: Option<HomeShare>,
}

impl Recorder {
    /// Returns once it is confined. Its recovery comes before its first reply.
    pub async fn launch(program: &Path, homes: &Homes, mut spec: Spec) -> Result<Self> {
        check_room().map_err(failed)?;
        let launch = async {
            let backend = spec.backend;
            let ((mut launcher, socket), home) = if spec.policy.image.is_some() {
                let (launcher, socket, home, _) =
                    homes.start_in(program, &mut spec, Order::Record, Vec::new()).await?;
                ((launcher, socket), Some(home))
            } else {
                (Launcher::start(program, &Order::Record(spec.into()), &[]).await?, None)
            };
            if backend == Backend::Landlock {
                let ((), []) = launcher.report(&socket, report!(Done)).await?;
            } else {
                launcher.process = launcher.built(&socket).await?.0;
            }
            let peer = Peer::of(Channel::from_fd(socket.into_inner()).map_err(failed)?, &launcher.process);
            Ok(Self { peer, process: launcher.process, stderr: launcher.stderr, home })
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
        OptionFuture::from(self.home.map(HomeShare::release)).await;
        ended + &last_words(&self.stderr)
    }
}

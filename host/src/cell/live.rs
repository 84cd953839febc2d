//! The host's hold on a cell of any backend: starting it, and ending it.

use std::io::{self, PipeReader};
use std::path::Path;
use std::time::Duration;

use execd_policy::{Ability, Backend};
use execd_proto::{Channel, Result};
use execd_sandbox::order::{Built, Spec, failed};
use futures_util::FutureExt;
use rustix::event::{EventfdFlags, eventfd};
use tokio::time::timeout;

use super::launcher::{in_time, last_words};
use super::process::Process;
use super::settings::{self, Settings};
use super::upkeep::Upkeep;
use super::{Homes, confined, namespaces};
use crate::peer::Peer;

/// How long execd has to end its commands once its channel is closed.
const EXIT_TIME: Duration = Duration::from_secs(3);
/// How long a committer may take to note what a branch has touched.
const NOTE_TIME: Duration = Duration::from_secs(60);
/// The most descriptors that the host holds for a cell while it starts.
const DESCRIPTORS: usize = 20;

/// A live cell. Dropping it kills every process inside.
pub(crate) struct Cell {
    pub channel: Channel,
    pub committer: Option<Committer>,
    /// The process whose death ends all the others.
    pub(super) process: Process,
    pub(super) built: Built,
    pub(super) stderr: PipeReader,
    pub(super) walls: Walls,
    pub(super) upkeep: Upkeep,
    pub(super) settings: Settings,
}

/// What the host holds of a cell that only its backend understands.
pub(super) enum Walls {
    Namespaces(namespaces::Held),
    Landlock(confined::Held),
    /// The same namespaces, around gVisor. Nothing in their network can be reached from inside.
    Runsc(namespaces::Held),
}

/// A branch's committer, in a cell of its own beside the branch's.
pub(crate) struct Committer {
    pub peer: Peer,
    pub(super) process: Process,
}

impl Cell {
    /// Builds a cell, whole or not at all.
    pub async fn launch(program: &Path, homes: &Homes, spec: Spec) -> Result<Self> {
        if spec.branch.is_some() {
            spec.backend.require(Ability::Branches)?;
        }
        check_room().map_err(failed)?;
        in_time(settings::clear_leftovers(&spec)).await?;
        match spec.backend {
            Backend::Namespaces | Backend::Runsc => {
                in_time(namespaces::launch(program, homes.slot(&spec.private), spec)).await
            }
            Backend::Landlock => in_time(confined::launch(program, spec)).await,
        }
    }

    pub fn built(&self) -> &Built {
        &self.built
    }

    /// execd's process id on the machine.
    pub fn pid(&self) -> Option<u32> {
        match &self.walls {
            Walls::Landlock(held) => held.pid(),
            _ => self.process.pid(),
        }
    }

    /// Repairs what has come loose from outside, and takes in what the owner has changed. After an error the cell
    /// must not be used.
    pub async fn mend(&mut self, program: &Path, for_command: bool) -> Result<()> {
        if let Walls::Runsc(namespaces::Held { hard_links: Some(links), .. }) = &self.walls {
            links.separate().await?;
        }
        let due = self.upkeep.is_due(for_command).await?;
        match &self.walls {
            Walls::Namespaces(held) | Walls::Runsc(held) => held.mend(program, &mut self.upkeep, due).await,
            Walls::Landlock(_) if due => self.upkeep.mend(program, &[]).await,
            Walls::Landlock(_) => Ok(()),
        }
    }

    /// Kills every process inside, at once.
    pub fn kill(&self) {
        self.process.kill();
    }

    /// Ends the cell and says how execd ended. On return no process or mount of it is left.
    pub async fn end(mut self) -> String {
        self.channel.close();
        let mut ended = match timeout(EXIT_TIME, self.process.wait()).await {
            Ok(ended) => ended,
            Err(_) => kill(&mut self.process).await,
        };
        if let Some(committer) = &self.committer {
            committer.note().await;
        }
        self.dismiss_committer().await;
        let _ = timeout(EXIT_TIME, self.settings.release()).await;
        ended += &last_words(&self.stderr);
        self.upkeep.finish().await;
        match self.walls {
            Walls::Namespaces(held) | Walls::Runsc(held) => held.release().await,
            Walls::Landlock(_) => {}
        }
        ended
    }

    /// Ends the committer without another note, which a decided branch has no use for.
    pub async fn dismiss_committer(&mut self) {
        if let Some(mut committer) = self.committer.take() {
            kill(&mut committer.process).await;
        }
    }
}

/// A cell's first process is the host's child. If there were no room for its pidfd, it could never be reaped.
fn check_room() -> io::Result<()> {
    let first = eventfd(0, EventfdFlags::CLOEXEC)?;
    (1..DESCRIPTORS).map(|_| first.try_clone()).collect::<io::Result<Vec<_>>>().map(drop)
}

async fn kill(process: &mut Process) -> String {
    process.kill();
    timeout(EXIT_TIME, process.wait()).await.unwrap_or_else(|_| "is stuck in the kernel".into())
}

impl Committer {
    /// Has the base's state noted for each path that the branch has newly touched. A path that is missed is
    /// judged by its times.
    pub fn note(&self) -> impl Future<Output = ()> + use<> {
        timeout(NOTE_TIME, self.peer.call(execd_proto::Sync {})).map(drop)
    }
}

//! The host's hold on a cell of any backend: starting it, and ending it.

use std::collections::BTreeMap;
use std::io::{self, PipeReader};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use execd_policy::{Ability, Backend};
use execd_proto::{Channel, Result};
use execd_sandbox::order::{Built, Order, SWEEP, Spec, Unshown};
use execd_sandbox::{failed, path};
use futures_util::FutureExt;
use rustix::event::{EventfdFlags, eventfd};
use tokio::time::timeout;

use super::hard_links::HardLinks;
use super::launcher::{Launcher, carry_out, in_time, last_words, report};
use super::namespaces::{self, Homes, Namespaces};
use super::process::Process;
use super::refresh::Refresher;
use super::settings::{self, Settings};
use crate::peer::Peer;

/// How long execd has to end its commands once its channel is closed.
pub(super) const EXIT_TIME: Duration = Duration::from_secs(3);
/// How long a committer may take to note what a branch has touched.
const NOTE_TIME: Duration = Duration::from_secs(60);
/// The most descriptors that the host holds for a cell while it starts.
const DESCRIPTORS: usize = 27;

/// A live cell. Dropping it kills every process inside.
pub(crate) struct Cell {
    pub channel: Channel,
    pub committer: Option<Committer>,
    /// The process whose death ends all the others.
    process: Process,
    pub built: Built,
    stderr: PipeReader,
    pub(super) walls: Walls,
    pub(super) refresher: Refresher,
    pub(super) settings: Settings,
}

/// What the host holds of a cell that only its backend understands.
pub(super) enum Walls {
    Namespaces(Namespaces),
    /// A pidfd of execd, which is the reaper's child and not the host's.
    Landlock(OwnedFd),
    /// The same namespaces, around gVisor. Nothing in their network can be reached from inside.
    Runsc(Namespaces, HardLinks),
}

/// A branch's committer, in a cell of its own beside the branch's.
pub(crate) struct Committer {
    pub peer: Peer,
    pub(super) process: Process,
}

impl Cell {
    /// Builds a cell, whole or not at all.
    pub async fn launch(program: &Path, homes: &Homes, mut spec: Spec) -> Result<Self> {
        if spec.branch.is_some() {
            spec.backend.require(Ability::Branches)?;
        }
        check_room().map_err(failed)?;
        in_time(settings::clear_leftovers(&spec)).await?;
        let (launcher, socket, mut built, walls, committer) = match spec.backend {
            Backend::Landlock => {
                let (mut launcher, socket) =
                    Launcher::start(program, &Order::Build(spec.clone().into()), &[]).await?;
                launcher.process.kill_with(SWEEP);
                let (built, [execd]) = in_time(launcher.report(&socket, report!(Built(_)))).await?;
                (launcher, socket, built, Walls::Landlock(execd), None)
            }
            _ => in_time(namespaces::launch(program, homes, &mut spec)).await?,
        };
        let channel = Channel::from_fd(socket.into_inner()).map_err(failed)?;
        let refresher = Refresher::new(spec, std::mem::take(&mut built.scanned));
        let (Launcher { process, stderr }, settings) = (launcher, Settings::default());
        Ok(Self { channel, committer, process, built, stderr, walls, refresher, settings })
    }

    /// execd's process id on the machine.
    pub fn pid(&self) -> Option<u32> {
        match &self.walls {
            Walls::Landlock(execd) => path::pid_in_proc(execd),
            _ => self.process.pid(),
        }
    }

    /// Whether execd runs in a child of the process that [`Self::pid`] names.
    pub fn is_gvisor(&self) -> bool {
        matches!(self.walls, Walls::Runsc(..))
    }

    /// Puts back mounts that a change outside has taken off, and takes in the owner's new settings. After an error
    /// the cell must not be used.
    pub async fn refresh(&mut self, program: &Path, for_command: bool) -> Result<()> {
        if let Walls::Runsc(_, links) = &self.walls {
            links.separate(&self.refresher.order.spec).await?;
        }
        let mut due = self.refresher.is_due(for_command).await?;
        match &self.walls {
            Walls::Namespaces(held) | Walls::Runsc(held, _) => {
                if for_command {
                    due |= held.home.wanted.add_to(&mut self.refresher.order.spec);
                }
                held.refresh(program, &mut self.refresher, due).await?;
                // Only now, when what is new in a toolchain has its mask.
                if for_command { held.follow_home().await } else { Ok(()) }
            }
            Walls::Landlock(_) if due => self.refresher.refresh(program, &[]).await.map(drop),
            Walls::Landlock(_) => Ok(()),
        }
    }

    /// Has the workspace's cells show, from their next command on, what a caller's PATH and CA variables lead to. Only
    /// the owner may widen a cell so, and not in the role of an agent.
    pub fn want_tools(&self, uid: u32, is_agent: bool, env: &BTreeMap<String, String>) {
        if let Walls::Namespaces(held) = &self.walls
            && uid == held.owner.uid
            && !is_agent
        {
            held.home.wanted.add(env);
        }
    }

    /// The image that it runs in.
    pub fn image(&self) -> Option<&execd_policy::Image> {
        self.refresher.order.spec.policy.image.as_ref()
    }

    /// What the cell lacks of the owner's tools.
    pub fn unshown_tools(&self) -> &[Unshown] {
        &self.refresher.unshown
    }

    /// The files of CAs that the owner's settings name.
    pub fn ca_files(&self) -> &[String] {
        &self.refresher.ca_files
    }

    /// Writes the files that go with secrets.
    pub async fn show_secrets(
        &self,
        program: &Path,
        bundle: BorrowedFd<'_>,
        git_config: String,
    ) -> Result<()> {
        let Walls::Namespaces(held) = &self.walls else { return Ok(()) };
        let order = Order::Secrets { owner: held.owner.clone(), git_config };
        let ((), []) =
            carry_out(program, &order, &[&held.fds()[..], &[bundle]].concat(), report!(Done)).await?;
        Ok(())
    }

    /// Has all of a branch's overlays look their names up again, so that they show what has changed beneath them.
    pub async fn drop_caches(&self) -> Result<()> {
        match &self.walls {
            Walls::Namespaces(held) => held.drop_caches().await,
            _ => Ok(()),
        }
    }

    /// Tells the workspace's branches that its own home or toolchains may have changed: by a command, a commit or an
    /// undo.
    pub fn home_changed(&self) {
        if let Walls::Namespaces(held) = &self.walls {
            held.home.branches.home_changed();
        }
    }

    /// Has the next action bring the cell up to date, as after a rewind of the branch's change to git's config.
    pub fn outdate(&mut self) {
        self.refresher.outdate();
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
        let _ = timeout(EXIT_TIME, self.settings.release(&self.refresher.order.spec)).await;
        ended += &last_words(&self.stderr);
        self.refresher.finish().await;
        if let Walls::Namespaces(held) | Walls::Runsc(held, _) = self.walls {
            held.release().await;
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
pub(super) fn check_room() -> io::Result<()> {
    let first = eventfd(0, EventfdFlags::CLOEXEC)?;
    (1..DESCRIPTORS).map(|_| first.try_clone()).collect::<io::Result<Vec<_>>>().map(drop)
}

pub(crate) async fn kill(process: &mut Process) -> String {
    process.kill();
    timeout(EXIT_TIME, process.wait()).await.unwrap_or_else(|_| "is stuck in the kernel".into())
}

impl Committer {
    /// Has it record a baseline for each path that the branch has newly touched. A path that is missed is
    /// compared by its times.
    pub fn note(&self) -> impl Future<Output = ()> + use<> {
        timeout(NOTE_TIME, self.peer.call(execd_proto::Sync {})).map(drop)
    }
}

//! The host's side of the `namespaces` backend: starting a cell, and keeping its pins in place.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use execd_policy::Backend;
use execd_proto::{Channel, Result};
use execd_sandbox::order::{Order, Spec, failed};
use execd_sandbox::user::User;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::cgroup::Share;
use super::guard::Guard;
use super::hard_links::HardLinks;
use super::homes::{Namespaces, Slot};
use super::launcher::{self, Launcher, Sealed, report};
use super::live::Walls;
use super::settings::Settings;
use super::sockets::Sockets;
use super::upkeep::Upkeep;
use super::{Cell, Committer};
use crate::peer::Peer;

/// A live cell's namespaces.
pub struct Held {
    pub(super) owner: User,
    pub(super) sockets: Sockets,
    pub(super) mount_namespace: OwnedFd,
    mount_table: OwnedFd,
    slot: Arc<Slot>,
    pub(super) home: Arc<Namespaces>,
    guard: Option<Guard>,
    /// Only gVisor needs it.
    pub(super) hard_links: Option<HardLinks>,
    _cgroup: Option<Share>,
    /// In the order in which they were mounted.
    pub(super) grants: Vec<super::grants::Mounted>,
}

pub async fn launch(program: &Path, slot: Arc<Slot>, mut spec: Spec) -> Result<Cell> {
    let _cgroup = Share::take(&mut spec)?;
    let owner = spec.owner.clone();
    let (guard, settings) = (Guard::new(&spec)?, Settings::new(&spec)?);
    let hard_links = (spec.backend == Backend::Runsc).then(|| HardLinks::new(&spec));
    let walls = if spec.backend == Backend::Runsc { Walls::Runsc } else { Walls::Namespaces };
    let (committer_socket, far) =
        spec.branch.is_some().then(launcher::socketpair).transpose().map_err(failed)?.unzip();

    let mut mounted = slot.lock().await;
    let shared = mounted.upgrade();
    let joined = shared.iter().flat_map(|home| [&home.user, &home.mount]);
    let fds: Vec<_> = far.iter().chain(joined).map(AsFd::as_fd).collect();
    let (mut launcher, socket) = Launcher::start(program, &Order::Build(spec.clone().into()), &fds).await?;
    drop(far);
    let ((), [user, mount]) = launcher.report(&socket, report!(Home)).await?;
    let home = shared.unwrap_or_else(|| Arc::new(Namespaces { user, mount }));
    *mounted = Arc::downgrade(&home);
    drop(mounted);

    // The launcher's own failure comes on the first socket. A committer is heard even then, to be reaped.
    let init = launcher.sealed(&socket).await;
    let committer = match committer_socket {
        None => Ok(None),
        Some(socket) => launcher.sealed(&socket).await.and_then(|Sealed { process, .. }| {
            let peer = Peer::new(Channel::from_fd(socket.into_inner()).map_err(failed)?);
            Ok(Some(Committer { peer, process }))
        }),
    };
    let (init, committer) = (init?, committer?);
    let ((), network) = launcher.report(&socket, report!(Sockets)).await?;
    let sockets = Sockets::new(network);
    launcher.process.wait().await;
    let channel = Channel::from_fd(socket.into_inner()).map_err(failed)?;
    let Sealed { process, mut built, mount_namespace, mount_table } = init;
    let upkeep = Upkeep::new(spec, std::mem::take(&mut built.surveyed));
    let walls = walls(Held {
        owner,
        sockets,
        mount_namespace,
        mount_table,
        slot,
        home,
        guard,
        hard_links,
        _cgroup,
        grants: Vec::new(),
    });
    Ok(Cell { channel, committer, process, built, stderr: launcher.stderr, walls, upkeep, settings })
}

impl Held {
    /// Puts back any pin that has come off, as one does when its file is replaced from outside, and covers what is
    /// newly to be hidden or read-only.
    pub async fn mend(&self, program: &Path, upkeep: &mut Upkeep, mut due: bool) -> Result<()> {
        if let Some(guard) = &self.guard {
            for order in guard.orders().await? {
                self.remount(program, &Order::Cover(order)).await?;
            }
        }
        due |= self.mounts_changed().map_err(failed)?;
        if !due && let Some(order) = upkeep.take_deferred().await? {
            let before = self.mounts().map_err(failed)?;
            due = self.mounts_changed().map_err(failed)?;
            self.remount(program, &order).await?;
            // What this added needs no survey. What came off meanwhile does.
            self.mounts_changed().map_err(failed)?;
            due |= !before.is_subset(&self.mounts().map_err(failed)?);
        }
        // Mending changes the table too, so the last round finds nothing to do.
        while due {
            let namespaces = [self.home.user.as_fd(), self.home.mount.as_fd(), self.mount_namespace.as_fd()];
            upkeep.mend(program, &namespaces).await?;
            due = self.mounts_changed().map_err(failed)?;
        }
        Ok(())
    }

    /// Has a launcher change the cell's mounts.
    pub(super) async fn remount(&self, program: &Path, order: &Order) -> Result<()> {
        let namespaces = [self.home.user.as_fd(), self.mount_namespace.as_fd()];
        let ((), []) = launcher::carry_out(program, order, &namespaces, report!(Mended)).await?;
        Ok(())
    }

    /// The lines of the mount table.
    fn mounts(&self) -> io::Result<HashSet<Vec<u8>>> {
        let (mut file, mut table) = (File::from(self.mount_table.try_clone()?), Vec::new());
        file.rewind().and_then(|()| file.read_to_end(&mut table))?;
        Ok(table.split(|byte| *byte == b'\n').map(Vec::from).collect())
    }

    /// Whether a mount came or went since this was last asked.
    fn mounts_changed(&self) -> io::Result<bool> {
        let mut table = [PollFd::new(&self.mount_table, PollFlags::PRI)];
        Ok(rustix::io::retry_on_intr(|| poll(&mut table, Some(&Timespec::default())))? > 0)
    }

    /// The last close of a mount namespace unmounts it, which waits on the kernel.
    pub async fn release(self) {
        let slot = self.slot.clone();
        let _unmounting = slot.lock().await;
        let _ = tokio::task::spawn_blocking(move || drop(self)).await;
    }
}

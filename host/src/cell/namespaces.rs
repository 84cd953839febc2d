//! The host's side of a cell with namespaces: starting it, and keeping its mounts in place.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use execd_policy::{Backend, HostPath};
use execd_proto::{Channel, Result};
use execd_sandbox::order::{Built, Order, Spec};
use execd_sandbox::user::User;
use execd_sandbox::{failed, handshake};
use futures_util::future::OptionFuture;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::cgroup::Lease;
use super::git_config::ConfigService;
use super::launcher::{self, Launcher, Socket, report};
use super::live::{Committer, Walls};
use super::masks::MaskFinder;
use super::overlays::{Overlays, Siblings};
use super::refresh::Refresher;
use super::sockets::Sockets;
use super::wanted::Wanted;
use crate::peer::Peer;

/// The namespaces in which a private home is mounted. No process need live in them. A workspace and its branches
/// share them, since a second overlay on the same upper directory would break the first.
pub(super) struct Home {
    pub user: OwnedFd,
    pub mount: OwnedFd,
    pub branches: Siblings,
    pub wanted: Wanted,
}

impl Home {
    /// Puts the toolchains' masks in force. The lock keeps this from holding the overlays of a cell that has ended.
    async fn remask(&self, slot: &Slot) -> Result<()> {
        let _mounted = slot.lock().await;
        self.branches.remask().await
    }
}

/// Locked while a home is mounted, joined or unmounted.
type Slot = tokio::sync::Mutex<Weak<Home>>;

/// The homes in use, by where they are kept.
#[derive(Default)]
pub(crate) struct Homes(Mutex<HashMap<HostPath, Weak<Slot>>>);

/// A share in a home, for as long as a cell or a recorder has its mounts.
pub(super) struct HomeShare {
    slot: Arc<Slot>,
    pub home: Arc<Home>,
}

impl Homes {
    /// Starts a launcher in the home of `spec`, which it mounts if no other has. `fds` go before the home's own. Also
    /// says whether the launcher has changed what other cells see.
    pub(super) async fn start_in(
        &self,
        program: &Path,
        spec: &mut Spec,
        order: fn(Box<Spec>) -> Order,
        fds: Vec<OwnedFd>,
    ) -> Result<(Launcher, Socket, HomeShare, bool)> {
        let slot = crate::shared_entry(&mut crate::lock(&self.0), spec.private.clone(), Slot::default);
        let mut mounted = slot.lock().await;
        let shared = mounted.upgrade();
        if let Some(home) = &shared {
            home.wanted.add_to(spec);
        }
        let joined = shared.iter().flat_map(|home| [&home.user, &home.mount]);
        let all: Vec<_> = fds.iter().chain(joined).map(AsFd::as_fd).collect();
        let (mut launcher, socket) = Launcher::start(program, &order(spec.clone().into()), &all).await?;
        drop(fds);
        let (report, mut fds) = launcher.report_with_any(&socket, report!(Home(_))).await?;
        let contexts = fds.split_off(fds.len().min(2));
        let ([user, mount], (branches, wanted)) =
            (handshake::exactly(fds).map_err(failed)?, Default::default());
        let home = shared.unwrap_or_else(|| Arc::new(Home { user, mount, branches, wanted }));
        home.branches.keep(&report, contexts)?;
        *mounted = Arc::downgrade(&home);
        drop(mounted);
        Ok((launcher, socket, HomeShare { slot, home }, report.changed))
    }
}

impl HomeShare {
    pub async fn release(self) {
        unmount(self.slot.clone(), self).await;
    }
}

/// The last close of a mount namespace unmounts it, which waits on the kernel.
async fn unmount(slot: Arc<Slot>, held: impl Send + 'static) {
    let _unmounting = slot.lock().await;
    let _ = tokio::task::spawn_blocking(move || drop(held)).await;
}

/// What the host holds of a live cell's namespaces.
pub(super) struct Namespaces {
    pub owner: User,
    pub sockets: Sockets,
    pub mount_namespace: Arc<OwnedFd>,
    mount_table: OwnedFd,
    /// The only way to the mounts that are kept out of commands' reach.
    attic: Arc<OwnedFd>,
    git_config: Option<ConfigService>,
    slot: Arc<Slot>,
    pub home: Arc<Home>,
    overlays: Option<Arc<Overlays>>,
    masks: Option<MaskFinder>,
    _cgroup: Option<Lease>,
    /// In the order in which they were mounted.
    pub grants: Vec<super::grants::Mounted>,
    /// A lease's directory, and its mount.
    pub kept: Option<(HostPath, OwnedFd)>,
}

/// The `Launcher` that is given back holds the cell's first process.
pub(super) async fn launch(
    program: &Path,
    homes: &Homes,
    spec: &mut Spec,
) -> Result<(Launcher, Socket, Built, Walls, Option<Committer>)> {
    let cgroup = Lease::take(spec)?;
    let (committer_socket, far) =
        spec.branch.is_some().then(launcher::socketpair).transpose().map_err(failed)?.unzip();

    let (helper_socket, helpers) = launcher::socketpair().map_err(failed)?;

    let fds = [helpers].into_iter().chain(far).collect();
    let (mut launcher, socket, HomeShare { slot, home }, has_changed) =
        homes.start_in(program, spec, Order::Build, fds).await?;
    let overlays = match spec.branch {
        Some(_) => Overlays::receive(&mut launcher, &socket, &home.branches).await.map(Some),
        None => Ok(None),
    };

    // The launcher's own failure comes on the first socket. The committer's pidfd is needed even then, to reap it.
    let init = launcher.built(&socket).await;
    let committer = match committer_socket {
        None => Ok(None),
        Some(socket) => launcher.built(&socket).await.and_then(|(process, ..)| {
            let peer = Peer::of(Channel::from_fd(socket.into_inner()).map_err(failed)?, &process);
            Ok(Some(Committer { peer, process }))
        }),
    };
    let (overlays, dirs) = overlays?.unzip();
    let ((process, built, [mount_namespace, mount_table, attic]), committer) = (init?, committer?);
    let sockets = Sockets::new(launcher.report_with_any(&socket, report!(Sockets)).await?.1)?;
    launcher.process.wait().await;
    let masks = MaskFinder::new(spec, dirs)?;
    if has_changed {
        home.remask(&slot).await?;
    }
    let (owner, grants) = (spec.owner.clone(), Vec::new());
    let (mount_namespace, attic) = (Arc::new(mount_namespace), Arc::new(attic));
    let cell = [mount_namespace.clone(), attic.clone()];
    let git_config =
        Some(ConfigService::start(program.into(), spec.clone(), helper_socket, home.clone(), cell));
    let held = Namespaces {
        owner,
        sockets,
        mount_namespace,
        mount_table,
        attic,
        git_config,
        slot,
        home,
        overlays,
        masks,
        _cgroup: cgroup,
        grants,
        kept: None,
    };
    let walls = match spec.backend {
        Backend::Runsc => Walls::Runsc(held, Default::default()),
        _ => Walls::Namespaces(held),
    };
    Ok((Launcher { process, ..launcher }, socket, built, walls, committer))
}

impl Namespaces {
    /// The descriptors that go with an order.
    pub fn fds(&self) -> [BorrowedFd<'_>; 4] {
        [&self.home.user, &self.home.mount, &*self.mount_namespace, &*self.attic].map(AsFd::as_fd)
    }

    /// Puts back any pin that has come off, as one does when its file is replaced from outside, and masks what is
    /// newly to be hidden or read-only.
    pub async fn refresh(&self, program: &Path, refresher: &mut Refresher, mut due: bool) -> Result<()> {
        if let Some(masks) = &self.masks {
            for order in masks.orders(&refresher.order.spec).await? {
                self.remount(program, &Order::Mask(order)).await?;
            }
        }
        due |= self.mounts_changed().map_err(failed)?;
        if !due && let Some(order) = refresher.take_deferred().await? {
            let before = self.mounts().map_err(failed)?;
            due = self.mounts_changed().map_err(failed)?;
            self.remount(program, &order).await?;
            // The mounts that this added need no new scan, so their event is dropped. A mount that came off does.
            self.mounts_changed().map_err(failed)?;
            due |= !before.is_subset(&self.mounts().map_err(failed)?);
        }
        // A refresh changes the table too, so the last round finds nothing to do.
        while due {
            let (report, contexts) = refresher.refresh(program, &self.fds()).await?;
            let own = self.home.branches.keep(&report, contexts)?;
            self.overlays.iter().for_each(|it| it.add_toolchains(&own));
            // Whichever cell's launcher wrote a toolchain's new mask, this cell must not go on before it holds.
            self.home.remask(&self.slot).await?;
            due = self.mounts_changed().map_err(failed)?;
        }
        Ok(())
    }

    /// Has a launcher change the cell's mounts.
    pub async fn remount(&self, program: &Path, order: &Order) -> Result<()> {
        if matches!(order, Order::Mask(_)) {
            // An overlay may have cached that these paths are missing.
            self.drop_caches().await?;
        }
        let ((), []) = launcher::carry_out(program, order, &self.fds(), report!(Done)).await?;
        Ok(())
    }

    /// Has a branch's overlays look their names up again.
    pub async fn drop_caches(&self) -> Result<()> {
        OptionFuture::from(self.overlays.as_ref().map(Overlays::drop_caches)).await.unwrap_or(Ok(()))
    }

    /// Shows what the owner has installed, and in a branch what has changed in the workspace's own home.
    pub async fn follow_home(&self) -> Result<()> {
        let siblings = &self.home.branches;
        // As in `remask`, where another cell's overlays are held.
        let needs_lock = siblings.others_have_cached(self.overlays.as_ref());
        let mounted = OptionFuture::from(needs_lock.then(|| self.slot.lock())).await;
        siblings.follow(self.overlays.as_ref(), mounted.is_some()).await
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

    pub async fn release(mut self) {
        OptionFuture::from(self.git_config.take().map(ConfigService::finish)).await;
        unmount(self.slot.clone(), self).await;
    }
}

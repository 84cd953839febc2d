//! The host's hold on branches' overlays, whose caches go stale when a directory beneath them changes.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use execd_proto::Result;
use execd_sandbox::order::{Overlaid, drop_cache};
use execd_sandbox::{failed, handshake};

use super::launcher::{Launcher, Socket, in_time, report};
use super::masks::BranchDirs;
use crate::lock;

/// The mount contexts of one branch.
pub(super) struct Overlays {
    /// The workspace's, and an outside git directory's.
    layers: Vec<OwnedFd>,
    home: Vec<OwnedFd>,
    /// The workspace's own toolchains, on which those of `home` lie.
    beneath: Vec<OwnedFd>,
    /// How many of [`Siblings::changes`] the caches of `home` have been dropped for.
    seen: AtomicU64,
}

/// The live branches that lie on one private home.
#[derive(Default)]
pub(super) struct Siblings {
    all: Mutex<Vec<Weak<Overlays>>>,
    /// Counts the times that the home or a toolchain may have changed.
    changes: AtomicU64,
}

impl Overlays {
    pub async fn receive(
        launcher: &mut Launcher,
        socket: &Socket,
        siblings: &Siblings,
    ) -> Result<(Arc<Self>, BranchDirs)> {
        let (Overlaid { layers, home, is_bare }, fds) =
            launcher.report_with_any(socket, report!(Overlaid(_))).await?;
        if fds.len() != 2 + layers + home + home.saturating_sub(1) {
            return Err(failed(handshake::lost()));
        }
        let mut fds = fds.into_iter();
        let mut take = |count| Vec::from_iter(fds.by_ref().take(count));
        let [merged, upper] = handshake::exactly(take(2)).map_err(failed)?;
        let seen = siblings.changes.load(Ordering::Relaxed).into();
        let overlays = Arc::new(Self { layers: take(layers), home: take(home), beneath: take(home), seen });
        let mut all = lock(&siblings.all);
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&overlays));
        Ok((overlays, BranchDirs { merged: (!is_bare).then_some(merged), upper }))
    }

    pub async fn drop_caches(self: &Arc<Self>) -> Result<()> {
        let own = self.clone();
        off_the_loop(move || own.layers.iter().chain(&own.home).try_for_each(drop_cache)).await
    }

    /// Shows what has changed in the workspace's own home and toolchains, if anything may have.
    pub async fn follow_home(self: &Arc<Self>, siblings: &Siblings) -> Result<()> {
        let changes = siblings.changes.load(Ordering::Relaxed);
        if self.seen.swap(changes, Ordering::Relaxed) == changes {
            return Ok(());
        }
        let own = self.clone();
        off_the_loop(move || own.home.iter().try_for_each(drop_cache)).await
    }
}

impl Siblings {
    pub fn home_changed(&self) {
        self.changes.fetch_add(1, Ordering::Relaxed);
    }

    /// Puts the toolchains' masks in force for every cell. A name that any branch has cached stays cached in the
    /// toolchain beneath, so all branches let go first.
    pub async fn remask(&self) -> Result<()> {
        let all = Vec::from_iter(lock(&self.all).iter().filter_map(Weak::upgrade));
        if all.is_empty() {
            return Ok(());
        }
        off_the_loop(move || {
            let own = all.iter().flat_map(|it| &it.home);
            own.chain(all.iter().flat_map(|it| &it.beneath)).try_for_each(drop_cache)
        })
        .await
    }
}

async fn off_the_loop(work: impl FnOnce() -> std::io::Result<()> + Send + 'static) -> Result<()> {
    let done = tokio::task::spawn_blocking(work);
    in_time(async { done.await.map_err(Into::into).flatten().map_err(failed) }).await
}

//! The host's hold on a workspace's overlays, whose caches go stale when a directory beneath them changes.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use execd_proto::Result;
use execd_sandbox::order::{HomeMounted, Overlaid, drop_cache};
use execd_sandbox::{failed, handshake};

use super::launcher::{Launcher, Socket, in_time, report};
use super::masks::BranchDirs;
use crate::lock;

/// What an overlay's cache is dropped by. It keeps that overlay mounted.
type Context = Arc<OwnedFd>;

/// The mount contexts of one branch.
pub(super) struct Overlays {
    /// The workspace's, and an outside git directory's.
    layers: Vec<Context>,
    home: Context,
    toolchains: Mutex<Vec<Context>>,
    /// How many of [`Siblings::changes`] the cache of `home` has been dropped for.
    seen: AtomicU64,
    /// A command has started since the caches of `toolchains` were last dropped.
    has_cached: AtomicBool,
}

/// The toolchains of one private home, and the live branches that lie on them.
#[derive(Default)]
pub(super) struct Siblings {
    all: Mutex<Vec<Weak<Overlays>>>,
    toolchains: Mutex<BTreeMap<String, Context>>,
    /// Counts the times that the home may have changed.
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
        if fds.len() != 2 + layers + home {
            return Err(failed(handshake::lost()));
        }
        let mut fds = fds.into_iter();
        let mut take = |count| Vec::from_iter(fds.by_ref().take(count));
        let [merged, upper] = handshake::exactly(take(2)).map_err(failed)?;
        let layers = take(layers).into_iter().map(Arc::new).collect();
        let [home] = handshake::exactly(take(1)).map_err(failed)?;
        let overlays = Arc::new(Self {
            layers,
            home: home.into(),
            toolchains: Mutex::new(fds.map(Arc::new).collect()),
            seen: siblings.changes.load(Relaxed).into(),
            has_cached: false.into(),
        });
        let mut all = lock(&siblings.all);
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&overlays));
        Ok((overlays, BranchDirs { merged: (!is_bare).then_some(merged), upper }))
    }

    pub fn add_toolchains(&self, contexts: &[Context]) {
        lock(&self.toolchains).extend_from_slice(contexts);
    }

    pub async fn drop_caches(self: &Arc<Self>) -> Result<()> {
        drop_all([self.layers.clone(), self.home_and_toolchains()].concat()).await
    }

    fn home_and_toolchains(&self) -> Vec<Context> {
        [self.home.clone()].into_iter().chain(lock(&self.toolchains).iter().cloned()).collect()
    }
}

impl Siblings {
    /// Takes the contexts that a report names, and gives back the rest.
    pub fn keep(&self, report: &HomeMounted, contexts: Vec<OwnedFd>) -> Result<Vec<Context>> {
        if contexts.len() < report.overlaid.len() {
            return Err(failed(handshake::lost()));
        }
        let mut contexts = contexts.into_iter().map(Arc::new);
        lock(&self.toolchains).extend(report.overlaid.iter().cloned().zip(&mut contexts));
        Ok(contexts.collect())
    }

    pub fn home_changed(&self) {
        self.changes.fetch_add(1, Relaxed);
    }

    /// Puts the toolchains' masks and the copies of settings in force for every cell.
    pub async fn remask(&self) -> Result<()> {
        self.drop_with_toolchains(self.live().iter().flat_map(|it| it.home_and_toolchains()).collect()).await
    }

    pub fn others_have_cached(&self, own: Option<&Arc<Overlays>>) -> bool {
        self.live()
            .iter()
            .any(|it| it.has_cached.load(Relaxed) && !own.is_some_and(|own| Arc::ptr_eq(own, it)))
    }

    /// Readies the overlays for a command, of the branch `own` or in place. Nothing tells of an install deep in a
    /// toolchain, so those caches go each time.
    pub async fn follow(&self, own: Option<&Arc<Overlays>>, with_others: bool) -> Result<()> {
        let mut first = Vec::new();
        for other in if with_others { self.live() } else { Vec::new() } {
            if other.has_cached.swap(false, Relaxed) && !own.is_some_and(|own| Arc::ptr_eq(own, &other)) {
                first.extend_from_slice(&lock(&other.toolchains));
            }
        }
        if let Some(own) = own {
            let changes = self.changes.load(Relaxed);
            first.extend((own.seen.swap(changes, Relaxed) != changes).then(|| own.home.clone()));
            first.extend_from_slice(&lock(&own.toolchains));
            own.has_cached.store(true, Relaxed);
        }
        self.drop_with_toolchains(first).await
    }

    /// A name that a branch has cached stays cached in the toolchain beneath, so the branches let go `first`.
    async fn drop_with_toolchains(&self, mut first: Vec<Context>) -> Result<()> {
        first.extend(lock(&self.toolchains).values().cloned());
        drop_all(first).await
    }

    fn live(&self) -> Vec<Arc<Overlays>> {
        lock(&self.all).iter().filter_map(Weak::upgrade).collect()
    }
}

/// It takes time for each cached name, so it is done off the loop.
async fn drop_all(contexts: Vec<Context>) -> Result<()> {
    if contexts.is_empty() {
        return Ok(());
    }
    let done = tokio::task::spawn_blocking(move || contexts.iter().try_for_each(|it| drop_cache(it)));
    in_time(async { done.await.map_err(Into::into).flatten().map_err(failed) }).await
}

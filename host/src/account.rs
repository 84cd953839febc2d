//! Per-user limits, so that no user can exhaust the host.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use execd_proto::{Error, Result};
use execd_sandbox::user::User;
use tokio::sync::Semaphore;

pub(crate) const MAX_WORKSPACES: usize = 2048;
pub(crate) const MAX_CONNECTIONS: usize = 512;
/// Requests not yet answered and replies not yet read.
pub(crate) const MAX_BUFFERED: usize = 128 << 20;
/// Requests that wait for the audit record to grow.
pub(crate) const MAX_FOLLOWERS: usize = 64;
/// Connections of one user's cells and forwarded ports.
pub(crate) const MAX_USER_STREAMS: usize = 1024;
/// Launchers and threads at work on a user's paths, where a hung filesystem can block them for ever.
const MAX_SLOW_WORK: usize = 8;

#[derive(Default)]
pub(crate) struct Accounts(Mutex<HashMap<u32, Weak<Account>>>);

pub(crate) struct Account {
    pub connections: Meter,
    pub buffered: Meter,
    pub followers: Meter,
    /// Workspaces that are being made, and are not yet in the store.
    pub unrecorded: Meter,
    pub slow_work: Arc<Semaphore>,
    pub streams: Meter,
}

impl Accounts {
    pub fn of(&self, uid: u32) -> Arc<Account> {
        crate::shared_entry(&mut crate::lock(&self.0), uid, || Account {
            connections: Meter::new(MAX_CONNECTIONS),
            buffered: Meter::new(MAX_BUFFERED),
            followers: Meter::new(MAX_FOLLOWERS),
            unrecorded: Meter::new(MAX_WORKSPACES),
            slow_work: Arc::new(Semaphore::new(MAX_SLOW_WORK)),
            streams: Meter::new(MAX_USER_STREAMS),
        })
    }
}

impl Account {
    /// Runs `work` on a thread with `user`'s effective ids, once this account has a thread to spare.
    pub async fn acting_as<T: Send + 'static>(
        &self,
        user: &User,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        // Work that hangs keeps its permit.
        let turn = self.slow_work.clone().acquire_owned().await;
        user.acting_async(move || (work(), turn).0).await.map_err(Error::internal)
    }
}

/// An amount in use, with a limit.
pub(crate) struct Meter {
    used: Arc<AtomicUsize>,
    limit: usize,
}

/// A part of a meter's amount, given back when dropped.
pub(crate) struct Charge {
    used: Arc<AtomicUsize>,
    amount: usize,
}

impl Meter {
    pub fn new(limit: usize) -> Self {
        Self { used: Arc::default(), limit }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Takes `amount`, unless that would pass the limit. A request that `relieves` the load, as a kill does, may go
    /// an eighth past it.
    pub fn charge(&self, amount: usize, relieves: bool) -> Option<Charge> {
        let before = self.used.fetch_add(amount, Relaxed);
        let charge = Charge { used: self.used.clone(), amount };
        (before + amount <= self.limit + if relieves { self.limit / 8 } else { 0 }).then_some(charge)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.amount, Relaxed);
    }
}

//! A host as a value: what its parts share, and its start and end.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use execd_client::Client;
use execd_proto::{Channel, Code, Error, Policy, Result, Retry};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::watch;

use crate::account::Accounts;
use crate::cell::{Backend, Homes};
use crate::grants::{self, Ceiling};
use crate::held::{self, Listings, Runs};
use crate::ledger::Ledger;
use crate::place::Place;
use crate::registry::Registry;
use crate::state::State;
use crate::store::{Loan, Store};
use crate::user::User;

/// How long running commands get to finish when the host stops.
pub(crate) const DRAIN: Duration = Duration::from_secs(5);

/// How to run a host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The state directory. It is made if it is missing.
    pub state: PathBuf,
    /// A program whose `main` starts with [`crate::launcher`], built from the same version as the host.
    pub launcher: PathBuf,
    /// Where a [`crate::Server`] listens, besides the state directory. No cell can reach it.
    pub socket: Option<PathBuf>,
    /// A [`crate::Server`] stops once nothing is left running, and a client of another build may replace it.
    pub on_demand: bool,
    /// If set, a request for a path, host, port or socket that this does not cover is refused at once.
    pub ceiling: Option<Policy>,
    /// Admit experimental backends. No request or policy can do that.
    pub experimental: bool,
}

impl Config {
    /// A host on this state directory, with the running program as its launcher.
    pub fn new(state: impl Into<PathBuf>) -> Self {
        // This path holds even after the program's file is replaced.
        Self {
            state: state.into(),
            launcher: "/proc/self/exe".into(),
            socket: None,
            on_demand: false,
            ceiling: None,
            experimental: false,
        }
    }

    /// Refuses an experimental backend, unless whoever started the host opted in. Call it before any work.
    pub(crate) fn admit(&self, backend: Backend) -> Result<()> {
        if self.experimental || backend != Backend::Runsc {
            return Ok(());
        }
        let message = format_args!("the backend `{backend}` is experimental, and this host has not opted in");
        let next = "Use `--backend namespaces`, or have whoever starts the host add `--experimental`.";
        Err(Error::new(Code::Unsupported, message, next).with_retry(Retry::AfterChange))
    }
}

/// A running host. It needs a tokio runtime with I/O and time enabled.
#[derive(Clone)]
pub struct Host(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub config: Config,
    pub build: String,
    pub state: State,
    pub store: Store,
    pub ledger: Ledger,
    pub runs: Runs,
    pub listings: Listings,
    pub registry: Registry,
    pub accounts: Accounts,
    pub homes: Homes,
    pub ceiling: Option<Ceiling>,
    /// The host's own files, which no cell may show.
    pub secret: Vec<Place>,
    /// Open connections.
    pub clients: Gauge,
    /// Workspaces that run or should, and lifecycle actions under way.
    pub work: Gauge,
    /// Directories that were thrown away and are not yet deleted.
    pub deleting: Gauge,
    life: watch::Sender<Life>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Life {
    Serving,
    /// Nothing new starts.
    Draining,
    /// Every cell has ended and the store is closed.
    Drained,
    Stopped,
}

impl Host {
    /// Takes the state directory, and brings back the workspaces that were running.
    pub fn open(config: Config) -> Result<Self> {
        Self::open_with_room(config).map(|(host, _)| host)
    }

    /// The same, with the room that a full disk was lent for starting.
    pub(crate) fn open_with_room(config: Config) -> Result<(Self, Option<Loan>)> {
        crate::sys::keep_children();
        let ceiling = config.ceiling.as_ref().map(Ceiling::new).transpose()?;
        let state = State::take(&config.state)?;
        let socket = config.socket.iter().filter_map(|socket| {
            Some(std::path::absolute(socket).ok()?.parent()?.canonicalize().ok()?.join(socket.file_name()?))
        });
        let (store, room) = Store::open(&state.path)?;
        let host = Arc::new(Shared {
            build: execd_client::own_host::build_of(&config.launcher),
            store,
            ledger: Ledger::default(),
            runs: Runs::default(),
            listings: Listings::default(),
            secret: [state.path.clone()].into_iter().chain(socket).map(Place::from).collect(),
            registry: Registry::default(),
            accounts: Accounts::default(),
            homes: Homes::default(),
            ceiling,
            clients: Gauge::default(),
            work: Gauge::default(),
            deleting: Gauge::default(),
            life: watch::Sender::new(Life::Serving),
            state,
            config,
        });
        // Nothing else has the store yet, so this does not wait.
        host.resume().now_or_never().ok_or_else(|| Error::internal("the store is in use"))??;
        tokio::spawn(crate::gc::sweep_daily(host.clone()));
        Ok((Self(host), room))
    }

    /// A client within this process, acting as its user.
    pub fn connect(&self) -> Result<Client> {
        let (near, far) = Channel::pair().map_err(Error::internal)?;
        tokio::spawn(crate::connection::serve(
            self.0.clone(),
            far,
            User::current().map_err(Error::internal)?,
        ));
        Ok(Client::new(near))
    }

    /// Gives running actions a few seconds to finish, ends every cell, and lets go of the state directory.
    pub async fn shutdown(&self) {
        self.0.drain(DRAIN).await;
        self.0.hang_up().await;
    }
}

impl Shared {
    /// Picks up what the last host left running or unfinished.
    async fn resume(self: &Arc<Self>) -> Result<()> {
        for record in self.store.records_to_resume().await? {
            self.supervise(record);
        }
        for branch in self.store.branches_to_resume().await? {
            self.supervise_branch(branch).await?;
        }
        for (key, intent) in self.store.unfinished_runs().await? {
            if let Some(base) = self.registry.get(key) {
                tokio::spawn(held::recover(self.clone(), base, intent));
            }
        }
        self.store.pending_grants().await?.iter().for_each(|grant| grants::watch(self, grant));
        Ok(())
    }

    pub fn is_serving(&self) -> bool {
        *self.life.borrow() == Life::Serving
    }

    pub async fn reaches(&self, stage: Life) {
        let _ = self.life.subscribe().wait_for(|life| *life >= stage).await;
    }

    /// Moves on to `stage`, and says whether this call did that.
    fn advance(&self, stage: Life) -> bool {
        self.life.send_if_modified(|life| {
            let moves = *life < stage;
            *life = if moves { stage } else { *life };
            moves
        })
    }

    /// Ends every cell, once commands have had `grace` to finish. Connections stay open.
    pub async fn drain(&self, grace: Duration) {
        if self.advance(Life::Draining) {
            self.state.start_leaving();
            join_all(self.registry.all().iter().map(|workspace| workspace.retire(grace))).await;
            let _ = tokio::time::timeout(DRAIN, self.deleting.empty()).await;
            self.store.close().await;
            self.state.leave();
            self.advance(Life::Drained);
        }
        self.reaches(Life::Drained).await;
    }

    /// Deletes a directory of the state without waiting for that. It becomes a folder of no workspace, so what a
    /// crash leaves of it goes with `gc`.
    pub fn throw_away(self: &Arc<Self>, dir: &std::path::Path) {
        let trash = self.state.folder(crate::store::fresh_key());
        if std::fs::rename(dir, &trash).is_ok() {
            let (host, deleting) = (self.clone(), self.deleting.enter());
            tokio::spawn(async move {
                crate::remove::discard(trash).await;
                // It may have gone to record the abort that made this room.
                host.store.reserve.refill();
                drop(deleting);
            });
        }
    }

    /// Closes every connection, after its last replies.
    pub async fn hang_up(&self) {
        self.advance(Life::Stopped);
        self.clients.empty().await;
    }
}

/// Counts things that are under way.
#[derive(Default)]
pub(crate) struct Gauge(watch::Sender<usize>);

/// One of them, until dropped.
pub(crate) struct Entered(watch::Sender<usize>);

impl Gauge {
    pub fn enter(&self) -> Entered {
        self.0.send_modify(|count| *count += 1);
        Entered(self.0.clone())
    }

    pub fn count(&self) -> usize {
        *self.0.borrow()
    }

    pub async fn empty(&self) {
        let _ = self.0.subscribe().wait_for(|count| *count == 0).await;
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

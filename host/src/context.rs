//! What all parts of a host share: its configuration, its store, and its stage of shutdown.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use execd_policy::{Backend, Ceiling, HostPath};
use execd_proto::{Code, Error, HelloResult, Policy, ProcessLimits, Reply, RequestGrant, Result, Retry};
use execd_sandbox::user::User;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use crate::account::Accounts;
use crate::cell::Homes;
use crate::network::Upstreams;
use crate::store::{self, Loan, Operation, StateDir, Store};
use crate::temporary::TemporaryGrants;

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

pub(crate) struct Context {
    pub config: Config,
    /// The host's part of `hello`.
    greeting: HelloResult,
    pub state: StateDir,
    pub store: Store,
    /// Where the network sends its requests for grants.
    pub questions: mpsc::UnboundedSender<Question>,
    pub accounts: Accounts,
    pub upstreams: Upstreams,
    pub temporary: TemporaryGrants,
    pub homes: Homes,
    pub ceiling: Option<Ceiling>,
    /// The host's own files, which no cell may show.
    pub host_paths: Vec<HostPath>,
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

/// A request for a grant, on behalf of a command whose connection is held until the answer.
pub(crate) struct Question {
    /// The key of a workspace, never of a branch.
    pub workspace: i64,
    /// The key of the workspace or branch that the command runs in.
    pub cell: i64,
    pub request: RequestGrant,
    pub command: String,
    /// Closed when the command has ended.
    pub running: watch::Receiver<()>,
    pub allowed: oneshot::Sender<bool>,
}

impl Context {
    /// Takes the state directory. If its disk is full, the loan from the disk reserve is returned too.
    pub fn open(
        config: Config,
        greeting: HelloResult,
        questions: mpsc::UnboundedSender<Question>,
    ) -> Result<(Arc<Self>, Option<Loan>)> {
        let ceiling = config.ceiling.as_ref().map(Ceiling::new).transpose()?;
        let state = StateDir::take(&config.state)?;
        let socket = config.socket.iter().filter_map(|socket| {
            Some(std::path::absolute(socket).ok()?.parent()?.canonicalize().ok()?.join(socket.file_name()?))
        });
        let host_paths = [state.path.clone()].into_iter().chain(socket).map(HostPath::from).collect();
        let (store, room) = Store::open(&state.path)?;
        let (accounts, homes, clients, work, deleting) = Default::default();
        let life = watch::Sender::new(Life::Serving);
        let context = Self {
            config,
            greeting,
            state,
            store,
            questions,
            accounts,
            upstreams: Upstreams::default(),
            temporary: TemporaryGrants::default(),
            homes,
            ceiling,
            host_paths,
            clients,
            work,
            deleting,
            life,
        };
        Ok((context.into(), room))
    }

    /// Adds the host's part to what a workspace's execd said of itself.
    pub fn hello(&self, mut hello: HelloResult) -> HelloResult {
        let HelloResult { version, build, features, limits, .. } = self.greeting.clone();
        hello.limits.extend(limits);
        let Config { on_demand, experimental, .. } = self.config;
        let process_limits = on_demand.then(ProcessLimits::own);
        HelloResult { version, build, features, process_limits, experimental, ..hello }
    }

    /// Works on a user's paths, with their rights and off the event loop.
    pub async fn acting_as<T: Send + 'static>(
        &self,
        user: &User,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        self.accounts.of(user.uid).acting_as(user, work).await
    }

    /// Does one of the host's own actions, unless its id has an answer or the host is stopping.
    pub async fn once<F>(&self, operation: Operation, handler: impl FnOnce(Operation) -> F) -> Result<Reply>
    where
        F: Future<Output = Result<Reply>>,
    {
        let unless_stopping =
            |it| async { if self.is_serving() { handler(it).await } else { Err(store::stopping()) } };
        operation.once(&self.store, unless_stopping).await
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

    /// Refuses new work, waits for `end_cells`, and closes the store. Connections stay open.
    pub async fn drain(&self, end_cells: impl Future) {
        if self.advance(Life::Draining) {
            self.state.start_leaving();
            end_cells.await;
            let _ = tokio::time::timeout(DRAIN, self.deleting.empty()).await;
            self.store.close().await;
            self.state.leave();
            self.advance(Life::Drained);
        }
        self.reaches(Life::Drained).await;
    }

    /// Deletes a directory of the state in the background. It is first renamed to the folder of an unused key, so that
    /// `gc` finds it after a crash.
    pub fn throw_away(self: &Arc<Self>, dir: &std::path::Path) {
        let trash = self.state.folder(crate::store::fresh_key());
        if std::fs::rename(dir, &trash).is_ok() {
            let (host, deleting) = (self.clone(), self.deleting.enter());
            tokio::spawn(async move {
                store::discard(trash).await;
                // On a full disk, the reserve was spent on recording the abort that freed this space.
                host.store.disk_reserve.refill();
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
pub(crate) struct Gauge(TaskTracker);

impl Default for Gauge {
    fn default() -> Self {
        // `wait` returns only on a closed tracker, which still gives out tokens.
        let tracker = TaskTracker::new();
        tracker.close();
        Self(tracker)
    }
}

impl Gauge {
    /// Counts one, until the token is dropped.
    pub fn enter(&self) -> TaskTrackerToken {
        self.0.token()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub async fn empty(&self) {
        self.0.wait().await;
    }
}

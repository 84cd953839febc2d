//! Typed calls to one workspace.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use execd_proto::{
    Action, Call, Channel, Effect, Error, ListWorkspaces, Open, Policy, Reply, Request, Result, Workspace,
    fresh_id, path,
};
use futures_util::future::{Either, TryFutureExt};

use crate::connection::Connection;
use crate::reconnect::Reconnector;
use crate::{Endpoint, Route, Subdirectory, caller, ephemeral, remote};

/// A connection to execd or a host. Clones share it, and it closes with the last of them.
///
/// A request is sent when its method is called, not when its future is first polled, so calls can be
/// pipelined and start in the order made.
///
/// A client that has a [`Route`] reconnects after a lost connection, as soon as a request waits. It opens the
/// same workspaces, takes the same role, and sends each unanswered request under the same id.
#[derive(Clone)]
pub struct Client {
    connection: Arc<Connection>,
    /// The host may be on another machine.
    remote: bool,
    /// Every id that it is given was made up for one call.
    ephemeral: bool,
    /// Its requests have `cell`.
    cell: bool,
    workspace: String,
    branch: String,
    incarnation: String,
    behind: Arc<OnceLock<String>>,
    subdirectory: Subdirectory,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { workspace, branch, .. } = self;
        f.debug_struct("Client").field("workspace", workspace).field("branch", branch).finish_non_exhaustive()
    }
}

/// A successful reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer<T> {
    /// The action's id.
    pub id: String,
    /// The action had run before, and did not run again.
    pub replayed: bool,
    /// If not empty, it ran in a branch that lacks some of its workspace's changes, and this says why.
    pub behind: String,
    /// What it gave.
    pub result: T,
}

impl Client {
    /// A client on a connected channel, which ends with that channel. It must be made within a tokio runtime.
    pub fn new(channel: Channel) -> Self {
        Self::on(channel, None, false)
    }

    pub(crate) fn on(channel: Channel, reconnector: Option<Reconnector>, remote: bool) -> Self {
        let (connection, [workspace, branch, incarnation]) =
            (Connection::new(channel, reconnector).into(), Default::default());
        let (behind, subdirectory) = Default::default();
        Self {
            connection,
            remote,
            ephemeral: false,
            cell: false,
            workspace,
            branch,
            incarnation,
            behind,
            subdirectory,
        }
    }

    /// Connects to the host that listens at `socket`.
    pub async fn connect(socket: &Path) -> Result<Self> {
        Route::new(Endpoint::Socket(socket.into())).connect().await
    }

    /// A client on the same connection for a directory's workspace, which is made on first use and stays up while
    /// the connection does. Its commands have this process's toolchains, or through a stream those of the far side.
    pub async fn open(&self, directory: &Path, policy: Option<Policy>) -> Result<Self> {
        let absolute = std::path::absolute(directory).ok().filter(|_| !self.remote);
        let directory = path::to_wire(absolute.as_deref().unwrap_or(directory));
        let open = Open { directory, policy, caller: Some(caller::for_workspace()), ..Open::default() };
        let workspace = self.call(open).await?;
        Ok(self.in_workspace(&workspace.name, &workspace.incarnation))
    }

    /// The name of the workspace that its requests go to, if any.
    pub fn workspace(&self) -> &str {
        &self.workspace
    }

    /// The name of the branch that its requests go to, if any.
    pub fn branch(&self) -> &str {
        &self.branch
    }

    /// Why its branch was behind, from the first reply to this client or a clone that said so. With it a program can
    /// report that once for many calls.
    pub fn was_behind(&self) -> Option<&str> {
        self.behind.get().map(String::as_str)
    }

    /// A client on the same connection whose requests go to a workspace of the host. Unless `incarnation` is
    /// empty, they are refused once the workspace has another.
    pub fn in_workspace(&self, name: &str, incarnation: &str) -> Self {
        Self {
            workspace: name.into(),
            subdirectory: Subdirectory::default(),
            ..self.in_branch("", incarnation)
        }
    }

    /// The same, for a branch of this client's workspace. The incarnation is the branch's.
    pub fn in_branch(&self, name: &str, incarnation: &str) -> Self {
        Self { branch: name.into(), incarnation: incarnation.into(), behind: Arc::default(), ..self.clone() }
    }

    /// The same client, whose relative paths count from this directory of its workspace. Commands start there.
    pub fn in_subdirectory(&self, subdirectory: Subdirectory) -> Self {
        Self { subdirectory, ..self.clone() }
    }

    /// Where its relative paths count from.
    pub fn subdirectory(&self) -> &Subdirectory {
        &self.subdirectory
    }

    /// A path that a person or a model typed, for a request. `roots` are the spellings of the workspace's directory.
    pub fn typed_path(&self, typed: &Path, roots: &[PathBuf]) -> String {
        let path = path::from_input(typed, roots);
        if typed.is_absolute() { self.subdirectory.for_caller(&path) } else { path }
    }

    /// A client for a program that makes up every id that it gives, and never sends one again once it has the reply.
    /// The host then drops their replies, as it does those of [`Self::call`].
    pub fn ephemeral(self) -> Self {
        Self { ephemeral: true, ..self }
    }

    /// A client whose paths may be all that commands see, such as `/tmp/log`, or with `false` only the workspace's.
    pub fn in_cell(&self, cell: bool) -> Self {
        Self { cell, ..self.clone() }
    }

    /// Performs an action under a fresh id.
    pub fn call<C: Call>(&self, action: C) -> impl Future<Output = Result<C::Result>> + use<C> {
        self.call_fresh(action).map_ok(|answer| answer.result)
    }

    /// The same, for a caller that needs to know the id.
    pub(crate) fn call_fresh<C: Call>(
        &self,
        action: C,
    ) -> impl Future<Output = Result<Answer<C::Result>>> + use<C> {
        let action = Some(action.into());
        let reply = self.send(Request { id: fresh_id(), ephemeral: true, action, ..Request::default() });
        async { Answer::of::<C>(reply.await?) }
    }

    /// Performs an action, unless one has already run under `id`.
    pub fn call_as<C: Call>(
        &self,
        id: &str,
        action: C,
    ) -> impl Future<Output = Result<Answer<C::Result>>> + use<C> {
        let reply = self.send(Request { id: id.into(), action: Some(action.into()), ..Request::default() });
        async { Answer::of::<C>(reply.await?) }
    }

    /// All of the caller's workspaces on a host, or for root everyone's.
    pub async fn workspaces(&self) -> Result<Vec<Workspace>> {
        Ok(self.all(ListWorkspaces::default()).await?.workspaces)
    }

    /// Whether there is no connection just now.
    pub fn is_closed(&self) -> bool {
        self.connection.is_closed()
    }

    /// Waits for the peer to close the present connection.
    pub async fn closed(&self) {
        self.connection.closed().await;
    }

    /// Fills in this client's workspace, branch and incarnation, if the request names no workspace.
    pub fn address(&self, request: &mut Request) {
        if request.workspace.is_empty() {
            request.workspace = self.workspace.clone();
            if request.branch.is_empty() {
                request.branch = self.branch.clone();
            }
            if request.incarnation.is_empty() && request.branch == self.branch {
                request.incarnation = self.incarnation.clone();
            }
        }
    }

    /// Sends a request, filling in this client's workspace if it names none. The error is the connection's:
    /// the action's own is in the reply.
    pub fn send(&self, request: Request) -> impl Future<Output = Result<Reply>> + use<> {
        let (reply, receipt) = self.send_with_receipt(request);
        async {
            let reply = reply.await?;
            if ephemeral::is_final(&reply) {
                receipt.confirm();
            }
            Ok(reply)
        }
    }

    /// The same, but the caller acknowledges the reply itself, once it is sure not to send the id again.
    pub(crate) fn send_with_receipt(
        &self,
        mut request: Request,
    ) -> (impl Future<Output = Result<Reply>> + use<>, Receipt) {
        let subdirectory =
            if request.workspace.is_empty() { self.subdirectory.clone() } else { Subdirectory::default() };
        request.action.iter_mut().for_each(|action| subdirectory.rebase(action));
        self.address(&mut request);
        request.cell |= self.cell;
        caller::complete(&mut request);
        if self.remote {
            remote::adapt(&mut request);
        }
        let action = request.action.as_ref();
        request.ephemeral = (request.ephemeral || self.ephemeral) && action.is_some_and(ephemeral::may_be);
        let dropped = request.ephemeral && action.is_some_and(Action::is_recorded);
        let receipt = Receipt(dropped.then(|| (Arc::downgrade(&self.connection), request.id.clone())));
        let reply = match request.action.as_mut().and_then(Action::split_off) {
            None => Either::Left(self.transmit(request)),
            Some(rest) => Either::Right(self.send_in_parts(request, rest)),
        };
        let localize = move |mut reply: Reply| {
            reply.result.iter_mut().for_each(|outcome| subdirectory.localize(outcome));
            reply
        };
        (reply.map_ok(localize), receipt)
    }

    /// Sends a request that is complete.
    pub(crate) fn transmit(&self, request: Request) -> impl Future<Output = Result<Reply>> + use<> {
        let behind = self.behind.clone();
        let take = move |reply: Reply| {
            if !reply.behind.is_empty() {
                behind.get_or_init(|| reply.behind.clone());
            }
            reply
        };

        // A workspace that could not be reopened after a reconnection is tried again first.
        let Some(open) = self.connection.lapsed(&request.workspace) else {
            return Either::Left(self.connection.send(request).map_ok(take));
        };
        let (opened, connection) =
            (self.connection.send(Request { id: fresh_id(), ..open }), self.connection.clone());
        let reply = async move {
            let refused = |error: Error| error.with_effect(Effect::None);
            Answer::of::<Open>(opened.await.map_err(refused)?)?;
            connection.send(request).await.map(take)
        };
        Either::Right(Box::pin(reply))
    }
}

/// Once confirmed, tells the peer that it may drop the reply to an ephemeral id.
pub(crate) struct Receipt(Option<(Weak<Connection>, String)>);

impl Receipt {
    pub fn confirm(self) {
        if let Some((connection, id)) = self.0
            && let Some(connection) = connection.upgrade()
        {
            connection.received(id);
        }
    }
}

impl<T> Answer<T> {
    /// The answer to an action that has just run.
    pub fn new(id: String, result: T) -> Self {
        Self { id, replayed: false, behind: String::new(), result }
    }

    /// Reads a reply to the action `C`.
    pub fn of<C: Call<Result = T>>(reply: Reply) -> Result<Self> {
        let unknown = || Error::internal("the reply has no known result").with_effect(Effect::Unknown);
        let result = C::unwrap(reply.result.ok_or_else(unknown)?)?;
        Ok(Self { id: reply.id, replayed: reply.replayed, behind: reply.behind, result })
    }

    /// The reply that this was read from.
    pub fn into_reply<C: Call<Result = T>>(self) -> Reply {
        Reply {
            id: self.id,
            replayed: self.replayed,
            behind: self.behind,
            result: Some(C::wrap(self.result)),
        }
    }
}

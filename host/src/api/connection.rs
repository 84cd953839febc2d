//! One client: its role, its limits, and its requests in the order they came.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use execd_proto::{Action, Channel, Code, Error, Kind, Message, Outcome, Packet, Reply, Request, Result};
use execd_sandbox::user::{self, User};

use super::postponed::Postponed;
use super::route::{self, Client};
use super::transfer::Streams;
use super::{Api, access, branches};
use crate::account::{MAX_CONNECTIONS, Meter};
use crate::context::Life;
use crate::outbox::{Outbox, Responder};
use crate::runner::{Job, RunnerHandle};
use crate::store::{self, Entry, Role, Who};
use crate::workspace::WorkspaceHandle;

pub(crate) const MAX_IN_FLIGHT: usize = 512;
/// With this many replies unread, no more requests are taken.
const PAUSE_AT: usize = 16;
/// What a request costs in memory beyond its own bytes, and what each entry of its lists does.
const OVERHEAD: usize = 1024;
const ENTRY_OVERHEAD: usize = 256;
/// How long a stopping host waits for a client to read its last replies.
const LAST_REPLIES: Duration = Duration::from_secs(1);

struct Connection {
    host: Arc<Api>,
    user: User,
    outbox: Arc<Outbox>,
    in_flight: Meter,
    role: Role,
    /// The one workspace of an agent. One whose `narrow` failed has none.
    own: Option<WorkspaceHandle>,
    /// The workspaces in which this connection may have something to cancel.
    used: HashMap<i64, RunnerHandle>,
    /// The longest `cancel_after_ms` of its commands.
    grace: Duration,
    postponed: Arc<Postponed>,
    streams: Arc<Streams>,
}

/// Serves a client until it closes or the host has stopped.
pub(crate) async fn serve(host: Arc<Api>, channel: Channel, user: User) {
    let channel = Arc::new(channel);
    let outbox = Arc::new(Outbox::new(channel.clone(), host.accounts.of(user.uid)));
    let admitted = admit(&user).and_then(|user| {
        let too_many = || {
            let message = format_args!("you have {MAX_CONNECTIONS} connections to this host already");
            Error::new(Code::Busy, message, "Close one, then connect again.")
        };
        Ok((user, outbox.account.connections.charge(1, false).ok_or_else(too_many)?))
    });
    let (user, _charge) = match admitted {
        Ok(admitted) => admitted,
        Err(refusal) => return outbox.send(&Reply::new(String::new(), "", Outcome::Error(refusal))),
    };
    let _busy = host.clients.enter();
    let in_flight = Meter::new(MAX_IN_FLIGHT);
    let mut connection = Connection {
        host,
        user,
        outbox,
        in_flight,
        role: Role::Operator,
        own: None,
        used: HashMap::new(),
        grace: Duration::ZERO,
        postponed: Arc::default(),
        streams: Arc::default(),
    };
    connection.run(&channel).await;
    connection.outbox.close();
    let Connection { host, user, used, grace, .. } = connection;
    used.values().for_each(RunnerHandle::client_left);
    // Requests still queued on the socket are not run, but their `received` lists are still applied.
    channel.close();
    while let Ok(Some(packet)) = channel.recv().await {
        let received = Request::decode(packet.bytes).unwrap_or_default().received;
        host.store.receive(user.uid, &received).await;
    }
    host.store.drop_received().await;
    if !grace.is_zero() {
        tokio::spawn(async move {
            tokio::time::sleep(grace).await;
            used.values().for_each(RunnerHandle::client_left);
        });
    }
}

/// A host without privilege cannot act as another user, so it serves only its own user and root.
fn admit(peer: &User) -> Result<User> {
    if user::privileged() || peer.uid == Who::host().uid {
        Ok(peer.clone())
    } else if peer.is_root() {
        User::current().map_err(Error::internal)
    } else {
        let next = "Use your own host: name no socket.";
        Err(Error::new(Code::Denied, "this host serves only the user who runs it", next))
    }
}

impl Connection {
    async fn run(&mut self, channel: &Channel) {
        let (outbox, host) = (self.outbox.clone(), self.host.clone());
        let mut stopped = std::pin::pin!(host.reaches(Life::Stopped));
        loop {
            tokio::select! {
                biased;
                flushed = outbox.flush_one() => if flushed.is_err() { return },
                () = &mut stopped => break,
                packet = channel.recv(), if outbox.queued() < PAUSE_AT => match packet {
                    Ok(Some(packet)) => self.take(&packet).await,
                    _ => return,
                },
            }
        }
        let flush = async { while outbox.queued() > 0 && outbox.flush_one().await.is_ok() {} };
        let _ = tokio::time::timeout(LAST_REPLIES, flush).await;
    }

    async fn take(&mut self, packet: &Packet) {
        match Request::accept(packet, route::has_feature) {
            Ok((mut request, action)) => {
                let received = std::mem::take(&mut request.received);
                self.host.store.receive(self.user.uid, &received).await;
                let name = action.name();
                if let Err(error) = self.start(&request, action, packet.bytes.len()).await {
                    self.outbox.send(&Reply::new(request.id, name, Outcome::Error(error)));
                }
            }
            Err(refusal) => self.outbox.send(&refusal),
        }
    }

    /// Hands a request on without waiting for its result, so that each workspace gets them in order.
    async fn start(&mut self, request: &Request, mut action: Action, size: usize) -> Result<()> {
        let who = Who { uid: self.user.uid, role: self.role };
        if let Err(denied) = access::check(who, &action) {
            self.audit(who, request, &action, &denied).await;
            return Err(denied);
        }
        branches::name_parent(request, &mut action)?;
        self.host.upstreams.note(who, &mut action)?;
        // The role changes before anything can fail, and before the next request is read.
        if matches!(action, Action::Narrow(_)) {
            self.role = Role::Agent;
        }
        let responder = self.charge(size + ENTRY_OVERHEAD * action.entries(), action.relieves())?;
        let names_workspace = self.own.is_some() || !request.workspace.is_empty();
        if let Some(name) = action.manages().filter(|_| !request.incarnation.is_empty()) {
            self.host.workspaces.find(who, name).await?.check_incarnation(&request.incarnation)?;
        }
        let (mut run, mut within) = (None, None);
        let workspace = match &action {
            Action::Narrow(narrow) => {
                Some(self.own.insert(self.host.workspaces.find(who, &narrow.name).await?).clone())
            }
            Action::Hello(_) if !names_workspace => None,
            _ if !action.needs_workspace() => None,
            _ if action.kind() == Kind::Host => {
                let (workspace, target) = self.workspace(who, request, &action).await?;
                run = matches!(action, Action::RunHeld(_)).then(|| self.host.runs.join(&target, &request.id));
                within = Some(target);
                Some(workspace)
            }
            _ => {
                let (workspace, target) = self.workspace(who, request, &action).await?;
                if action.kind() == Kind::Effect && !self.used.contains_key(&target.key()) {
                    self.used.retain(|_, runner| !runner.has_ended());
                    self.used.insert(target.key(), target.clone());
                }
                self.grace = self.grace.max(Job::grace(request));
                let advisor = self.host.advisor(&workspace, who);
                self.host.runs.submit(&target, Job::new(request, action, who, responder, advisor));
                return Ok(());
            }
        };
        let (host, user, postponed) = (self.host.clone(), self.user.clone(), self.postponed.clone());
        let (request, streams) = (request.clone(), self.streams.clone());
        let client = Client {
            host,
            user,
            who,
            request,
            responder,
            workspace,
            target: within,
            postponed,
            streams,
            run,
        };
        tokio::spawn(route::answer(client, action));
        Ok(())
    }

    /// Records an agent's attempt at what only an operator may do.
    async fn audit(&self, who: Who, request: &Request, action: &Action, denied: &Error) {
        if let Some(own) = &self.own {
            let entry =
                Entry::new(who, &request.id, action.name(), &store::subject(action)).within(&own.describe());
            let _ =
                self.host.store.write(|change| change.audit(&entry, &format!("error {}", denied.code))).await;
        }
    }

    fn charge(&self, size: usize, relieves: bool) -> Result<Responder> {
        let busy = |what| {
            let next = "Wait for a reply or kill a command, then send this again under the same id.";
            Error::new(Code::Busy, format_args!("{what} has too many requests in flight"), next)
        };
        let slot = self.in_flight.charge(1, relieves).ok_or_else(|| busy("this connection"))?;
        let bytes = self.outbox.account.buffered.charge(size + OVERHEAD, relieves);
        let bytes = bytes.ok_or_else(|| busy("your user"))?;
        Ok(Responder { outbox: self.outbox.clone(), _charges: [slot, bytes] })
    }

    /// The request's workspace, and where in it the request acts: in a branch, or in the workspace itself.
    async fn workspace(
        &self,
        who: Who,
        request: &Request,
        action: &Action,
    ) -> Result<(WorkspaceHandle, RunnerHandle)> {
        let workspace = match &self.own {
            None if self.role == Role::Operator => self.host.workspaces.find(who, &request.workspace).await?,
            Some(own) if request.workspace.is_empty() || own.is_named(&request.workspace) => own.clone(),
            own => {
                let next = match own {
                    Some(_) => "Leave `workspace` empty to act in your own.",
                    None => "Connect again, and narrow to a workspace that exists.",
                };
                let message = "this connection may only act in its own workspace";
                return Err(Error::new(Code::Denied, message, next));
            }
        };
        let target = match &*request.branch {
            "" => RunnerHandle::clone(&workspace),
            branch if matches!(action, Action::Undo(_)) => {
                let found =
                    self.host.workspaces.branches.find_pinned(workspace.key(), branch, &request.incarnation);
                RunnerHandle::clone(&**found.await?)
            }
            branch => {
                RunnerHandle::clone(&**self.host.workspaces.branches.find(workspace.key(), branch).await?)
            }
        };
        target.check_incarnation(&request.incarnation)?;
        if !action.only_looks() {
            Box::pin(self.postponed.carry_out(&workspace)).await?;
        }
        Ok((workspace, target))
    }
}

//! `stdio`: the protocol over stdin and stdout.
//!
//! The caller may be on another machine, so what only this one knows is filled in here: the home and toolchains,
//! the umask and limits, and where a relative path leads. Everything else passes as it came.

mod localize;

use std::cell::Cell;
use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use execd_client::{caller, until_stopped};
use execd_proto::{Action, Caller, Channel, Code, Effect, Error, MAX_FRAME, Message, Outcome};
use execd_proto::{Packet, Reply, Request, Result, stream};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::io::{BufReader, Stdout};
use tokio::sync::{Mutex, watch};

use self::localize::{localize, resolve_image};
use crate::args::Global;
use crate::session::Session;

pub const EXAMPLES: &str = "\
Examples:
  execctl --via 'ssh box' -C src/api run -- make      runs `ssh box execctl stdio` to reach the host there

Each execd.v1.Request and Reply has its length in front, as four bytes, big-endian. A request without a
workspace goes to that of -C or -w. When stdin ends, the outstanding replies are still written.";

/// How long stdin is still read once stdout has closed. The caller's last request acknowledges its replies.
const LAST_REQUESTS: Duration = Duration::from_millis(200);

pub async fn run(global: &Global) -> Result<ExitCode> {
    let mut stdout = tokio::io::stdout();
    let host = match async { global.route()?.channel().await }.await {
        Ok(host) => host,
        Err(error) => {
            let rejection = Reply::new(String::new(), "", Outcome::Error(error.clone()));
            let _ = stream::write(&mut stdout, &rejection.encode_to_vec()).await;
            return Err(error);
        }
    };
    let (pending, narrowed) = Default::default();
    let relay = Relay { global, host, stdout: stdout.into(), pending, narrowed };
    tokio::select! {
        ended = relay.requests() => ended,
        ended = relay.replies() => ended,
        ended = relay.answer_for_stopped_host() => ended,
    }
    .map(|()| ExitCode::SUCCESS)
}

struct Relay<'a> {
    global: &'a Global,
    host: Channel,
    stdout: Mutex<Stdout>,
    /// The actions that have no reply yet, by the id that the reply will have.
    pending: watch::Sender<HashMap<String, Vec<&'static str>>>,
    narrowed: Cell<bool>,
}

impl Relay<'_> {
    async fn requests(&self) -> Result<()> {
        let mut stdin = BufReader::with_capacity(MAX_FRAME, tokio::io::stdin());
        let (mut session, mut cancels) = (None, false);
        while let Some(mut message) = stream::read(&mut stdin).await.map_err(unframed)? {
            // A message that cannot be decoded is passed on as it is, for the host to refuse.
            if let Some(mut request) =
                Request::decode(&message[..]).ok().filter(|_| message.len() <= MAX_FRAME)
            {
                cancels |= request.cancel_on_disconnect;
                match self.complete(&mut request, &mut session).await {
                    Ok(false) => {}
                    Ok(true) => message = request.encode_to_vec(),
                    Err(error) => {
                        let action = request.action.as_ref().map_or("", Action::name);
                        self.write(&Reply::new(request.id, action, Outcome::Error(error)).encode_to_vec())
                            .await;
                        continue;
                    }
                }
            }
            let packet = Packet { truncated: message.len() > MAX_FRAME, bytes: message.into() };
            let (id, action) = match Request::accept(&packet, |_| true) {
                Ok((request, action)) => (request.id, action.name()),
                Err(refusal) => (refusal.id, ""),
            };
            self.pending.send_modify(|pending| pending.entry(id.clone()).or_default().push(action));
            let mut pending = self.pending.subscribe();
            let sent = tokio::select! {
                biased;
                sent = self.host.send_packet(&packet.bytes) => sent,
                // A stopped host never drains its socket, and `answer_for_stopped_host` then answers instead.
                _ = pending.wait_for(|pending| !pending.contains_key(&id)) => Ok(()),
            };
            if sent.is_err() {
                // Its last replies are still passed on.
                self.host.close();
                std::future::pending::<()>().await;
            }
        }
        // Stdin has ended. With `cancel_on_disconnect`, exit at once so that the host cancels. Otherwise, drain.
        if !cancels {
            let mut pending = self.pending.subscribe();
            tokio::select! {
                _ = pending.wait_for(HashMap::is_empty) => {}
                _ = tokio::task::spawn_blocking(until_nobody_reads) => {}
            }
        }
        Ok(())
    }

    async fn replies(&self) -> Result<()> {
        let mut last = Reply::default();
        while let Ok(Some(packet)) = self.host.recv().await {
            last = Reply::decode(packet.bytes.clone()).unwrap_or_default();
            // A reply that is not pending was already answered by `answer_for_stopped_host`.
            let is_awaited = last.id.is_empty() || self.pending.borrow().contains_key(&last.id);
            if is_awaited && !self.pass_on(&last.id, &packet.bytes).await {
                tokio::time::sleep(LAST_REQUESTS).await;
                return Ok(());
            }
        }
        match last {
            Reply { id, result: Some(Outcome::Error(rejection)), .. } if id.is_empty() => Err(rejection),
            _ if self.pending.borrow().is_empty() => Ok(()),
            _ => {
                let next = "Connect again and send the same ids; no action will run twice.";
                Err(Error::new(Code::Disconnected, "the host closed the connection", next))
            }
        }
    }

    /// Fails the pending requests if a signal stops the host. A remote caller cannot see that in its own /proc.
    async fn answer_for_stopped_host(&self) -> Result<()> {
        loop {
            let stopped = until_stopped(&self.host, || !self.pending.borrow().is_empty()).await;
            let pending = self.pending.borrow().clone();
            for (id, action) in
                pending.iter().flat_map(|(id, actions)| actions.iter().map(move |it| (id, it)))
            {
                let error = stopped.clone().with_effect(Effect::Unknown).with_detail("id", id);
                let reply = Reply::new(id.clone(), action, Outcome::Error(error));
                if !self.pass_on(id, &reply.encode_to_vec()).await {
                    return Ok(());
                }
            }
        }
    }

    /// Writes the reply to a pending request, and says whether anyone still reads.
    async fn pass_on(&self, id: &str, reply: &[u8]) -> bool {
        let is_read = self.write(reply).await;
        self.pending.send_modify(|pending| {
            if pending.get_mut(id).is_some_and(|actions| actions.pop().is_some() && actions.is_empty()) {
                pending.remove(id);
            }
        });
        is_read
    }

    /// Says whether anyone still reads.
    async fn write(&self, message: &[u8]) -> bool {
        stream::write(&mut *self.stdout.lock().await, message).await.is_ok()
    }

    /// Fills in what a request leaves to this machine, and says whether it may have changed.
    async fn complete(&self, request: &mut Request, session: &mut Option<Session>) -> Result<bool> {
        let lacks_workspace = request.workspace.is_empty() && !self.narrowed.get();
        let is_named = self.global.directory.is_some() || self.global.workspace.is_some();
        match &mut request.action {
            Some(Action::Open(it)) => localize(Some(&mut it.directory), &mut it.policy, &mut it.caller),
            Some(Action::Create(it)) => localize(Some(&mut it.directory), &mut it.policy, &mut it.caller),
            // Without a caller, a rebuild keeps the variables that the workspace has.
            Some(Action::Rebuild(it)) if it.caller.is_none() => localize(None, &mut it.policy, &mut None),
            Some(Action::Rebuild(it)) => localize(None, &mut it.policy, &mut it.caller),
            Some(Action::RequestGrant(it)) => localize(None, &mut it.wanted, &mut None),
            Some(Action::AllowGrant(it)) => localize(None, &mut it.part, &mut None),
            Some(Action::Lease(it)) => {
                localize(None, &mut it.more, &mut it.caller);
                localize(None, &mut it.base, &mut None);
            }
            Some(Action::PullImage(it)) => {
                resolve_image(&mut it.name);
                localize(None, &mut None, &mut it.caller);
            }
            Some(Action::RemoveImage(it)) => resolve_image(&mut it.name),
            Some(Action::Narrow(_)) => {
                self.narrowed.set(true);
                return Ok(false);
            }
            Some(Action::Hello(_)) if !is_named => return Ok(false),
            Some(action) if action.needs_workspace() && lacks_workspace => {}
            Some(action) if action.makes_files() => {}
            _ => return Ok(false),
        }
        if let Some(caller) = request.action.as_mut().and_then(Action::command_caller) {
            let caller = caller.get_or_insert_default();
            if caller.env.is_empty() {
                Caller { env: caller.env, withheld: caller.withheld, .. } = caller::for_command();
            }
        }
        // Both machines' umasks apply.
        let callers = request.umask.take();
        caller::complete(request);
        request.umask = request.umask.into_iter().chain(callers).reduce(|own, callers| own | callers);
        if lacks_workspace && request.action.as_ref().is_some_and(Action::needs_workspace) {
            let session = match session {
                Some(session) => session,
                None => session.insert(open(self.global).await?),
            };
            session.client.address(request);
        }
        Ok(true)
    }
}

/// The workspace of requests that name none. Their paths are passed on as they are, so they must count from its root.
async fn open(global: &Global) -> Result<Session> {
    let session = Session::open(global).await?;
    if session.client.subdirectory().is_root() {
        return Ok(session);
    }
    let next = "Name the workspace in the request, or its directory with -C.";
    Err(Error::invalid("`stdio` was started in a subdirectory of the project", next))
}

fn until_nobody_reads() {
    let stdout = rustix::stdio::stdout();
    let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&stdout, PollFlags::empty())], None));
}

fn unframed(error: std::io::Error) -> Error {
    let next =
        "Put each request's length in front of it, as four bytes, big-endian; for JSON use `execctl call`.";
    Error::invalid(format_args!("cannot read a request from stdin: {error}"), next)
}

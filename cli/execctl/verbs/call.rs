//! `call`: the protocol itself, as JSON lines.

use std::process::ExitCode;

use execd_client::Client;
use execd_proto::{Action, Error, MAX_FRAME, Open, Outcome, Reply, Request, Result, fresh_id};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Stdin};

use crate::args::Global;
use crate::report;
use crate::session::Session;

pub const EXAMPLES: &str = r#"Examples:
  echo '{"read": {"path": "README.md"}}' | execctl call
  echo '{"id": "build-1", "exec": {"argv": ["make"]}}' | execctl call

Requests start in order and run concurrently; replies come as they are ready. A request without an id gets
a fresh one, and one without a workspace goes to that of -C or -w. One without a branch goes to that of
--branch, if given. Exits 1 if any reply is an error."#;

/// No request that fits a frame is longer than this in JSON.
const MAX_LINE: usize = 8 * MAX_FRAME;
const IN_FLIGHT: usize = 256;

pub async fn run(global: &Global) -> Result<ExitCode> {
    let mut target = Target { global, host: global.route()?.connect().await?, workspace: None };
    let (mut stdin, mut line) = (Some(BufReader::new(tokio::io::stdin())), Vec::new());
    let (mut replies, mut code) = (FuturesUnordered::new(), ExitCode::SUCCESS);
    loop {
        let room = replies.len() < IN_FLIGHT;
        tokio::select! {
            biased;
            Some(reply) = replies.next() => {
                let reply: Reply = reply;
                report::json(&reply)?;
                code = if reply.error().is_some() { ExitCode::FAILURE } else { code };
            }
            Some(more) = async { Some(read_line(stdin.as_mut()?, &mut line).await) }, if room => {
                stdin = stdin.filter(|_| more);
                let text = std::mem::take(&mut line);
                if !text.trim_ascii().is_empty() {
                    replies.push(target.send(&text).await);
                }
            }
            else => return Ok(code),
        }
    }
}

/// Adds the rest of a line to `line`, cutting one that is too long, and says whether more may follow. Nothing
/// is lost if the future is dropped.
async fn read_line(stdin: &mut BufReader<Stdin>, line: &mut Vec<u8>) -> bool {
    while line.last() != Some(&b'\n') {
        line.truncate(MAX_LINE + 1);
        if stdin.take(MAX_LINE as u64).read_until(b'\n', line).await.unwrap_or(0) == 0 {
            return false;
        }
    }
    true
}

struct Target<'a> {
    global: &'a Global,
    host: Client,
    /// Opened only when a request needs it, so that host actions make no workspace of the current directory.
    workspace: Option<Client>,
}

impl Target<'_> {
    /// Sends the request on a line, and gives its reply to wait for.
    async fn send(&mut self, line: &[u8]) -> impl Future<Output = Reply> + use<> {
        let request = parse(line).and_then(|request| self.in_branch(request));
        let id = match &request {
            Ok(request) => request.id.clone(),
            Err(_) => id_of(line).unwrap_or_default(),
        };
        let action = request.as_ref().ok().and_then(|it| it.action.as_ref()).map_or("", Action::name);
        let sent = match request {
            Ok(request) => self.client_for(&request).await.map(|client| client.send(request)),
            Err(error) => Err(error),
        };
        async move {
            async { sent?.await }.await.unwrap_or_else(|error| Reply::new(id, action, Outcome::Error(error)))
        }
    }

    /// Applies `--branch`, also to a request that names its own workspace.
    fn in_branch(&self, mut request: Request) -> Result<Request> {
        let Some(branch) = self.global.branch.as_ref().filter(|_| request.branch.is_empty()) else {
            return Ok(request);
        };
        match &request.action {
            Some(Action::Narrow(_)) => {}
            Some(action) if !action.needs_workspace() => {
                let next = "Send it in a call without --branch.";
                return Err(Error::invalid("this action does not work in a branch", next));
            }
            _ => request.branch = branch.clone(),
        }
        Ok(request)
    }

    async fn client_for(&mut self, request: &Request) -> Result<Client> {
        match &request.action {
            Some(Action::Narrow(_)) => self.workspace = Some(self.host.clone()),
            Some(action) if !action.needs_workspace() => return Ok(self.host.clone()),
            _ => {}
        }
        if request.workspace.is_empty() && self.workspace.is_none() {
            self.workspace = Some(Session::on(&self.host, self.global).await?.client);
        }
        let client = self.workspace.as_ref().unwrap_or(&self.host);
        if client.subdirectory().is_root() || request.ephemeral || !request.workspace.is_empty() {
            return Ok(client.clone());
        }
        // The subdirectory may have a workspace of its own, in which this id has run.
        let open = Open { for_id: request.id.clone(), ..self.global.opening()? };
        if !self.host.call(Open { dry_run: true, ..open.clone() }).await?.subdirectory.is_empty() {
            return Ok(client.clone());
        }
        let own = self.host.call(open).await?;
        Ok(self.host.in_workspace(&own.name, &own.incarnation))
    }
}

fn parse(line: &[u8]) -> Result<Request> {
    if line.len() > MAX_LINE {
        return Err(Error::request_too_large());
    }
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let mut request: Request = serde_json::from_slice(line).map_err(|error| {
        let next = "Send one execd.v1.Request in JSON on each line.";
        Error::invalid(format_args!("the line is no request: {error}"), next)
    })?;
    if request.id.is_empty() {
        (request.id, request.ephemeral) = (fresh_id(), true);
    }
    Ok(request)
}

fn id_of(line: &[u8]) -> Option<String> {
    Some(serde_json::from_slice::<serde_json::Value>(line).ok()?.get("id")?.as_str()?.into())
}

//! Carries out a request of any size, by the Rust client's methods that hide chunks and pages.

use std::time::Duration;

use bytes::Bytes;
use execd_client::find::Paged;
use execd_client::process::{Running, Start};
use execd_client::{Answer, Client};
use execd_proto::content::Source;
use execd_proto::*;
use sha2::{Digest, Sha256};
use tokio::sync::{mpsc, watch, Notify};

use crate::job::Job;

/// A command's stdin up to this size travels in its request.
const INLINE_STDIN: usize = 48 << 10;

/// The caller's side of a command.
pub struct Follower {
    /// Takes every byte of the output. Without it, the reply has the head and tail.
    pub sink: Option<mpsc::Sender<OutputResult>>,
    /// Where the command is, while it may be running.
    pub running: watch::Sender<Option<Client>>,
}

/// Joins the pages of a feed, as far as they come without waiting.
macro_rules! caught_up {
    ($client:ident, $action:ident, $items:ident) => {{
        let (mut whole, mut action) = ($client.call($action.clone()).await?, $action);
        while whole.more {
            (action.after, action.wait_ms) = (whole.cursor, 0);
            let page = $client.call(action.clone()).await?;
            whole.$items.extend(page.$items);
            (whole.cursor, whole.more) = (page.cursor, page.more);
        }
        whole
    }};
}

pub async fn perform(client: Client, job: Job, follower: Follower) -> Result<Reply> {
    let Job { mut envelope, action, answers_as_exec, .. } = job;
    let id = envelope.id.clone();
    if !envelope.needs.is_empty() {
        // The action may become several requests, so its needs are put to the host once, ahead of them all.
        let needs = std::mem::take(&mut envelope.needs);
        let asked = Request { id: fresh_id(), needs, action: Some(Hello {}.into()), ..Request::default() };
        Answer::of::<Hello>(client.send(asked).await?)?;
    }
    let whole = |outcome| Reply { id: id.clone(), result: Some(outcome), ..Reply::default() };
    let cancel_after =
        envelope.cancel_on_disconnect.then(|| Duration::from_millis(envelope.cancel_after_ms.into()));
    let run = Run { client: &client, id: &id, cancel_after, follower };
    Ok(match action {
        Action::Read(read) => client.read_all(&id, read).await?.into_reply::<Read>(),
        Action::Write(mut write) if is_inline(&write.content) => {
            let data = data_of(write.content.take());
            client.write_from(&id, write, &data[..]).await?.into_reply::<Write>()
        }
        Action::Patch(mut patch) if is_inline(&patch.content) => {
            let data = data_of(patch.content.take());
            let action = |content| Patch { content: Some(content), ..patch };
            client.call_with_content(&id, &data[..], action).await?.into_reply::<Patch>()
        }
        Action::List(it) => pages(&client, &id, it).await?,
        Action::Search(it) => pages(&client, &id, it).await?,
        Action::RepoStatus(it) => pages(&client, &id, it).await?,
        Action::RepoDiff(it) => pages(&client, &id, it).await?,
        Action::RepoLog(it) => pages(&client, &id, it).await?,
        Action::ListBranches(it) => pages(&client, &id, it).await?,
        Action::ExportBranch(it) => pages(&client, &id, it).await?,
        Action::Changes(it) => pages(&client, &id, it).await?,
        Action::BranchDiff(it) => pages(&client, &id, it).await?,
        Action::StepDiff(it) => pages(&client, &id, it).await?,
        Action::History(it) => client.history_as(&id, it).await?.into_reply::<History>(),
        Action::Ps(it) => whole(Ps::wrap(client.ps(it).await?)),
        Action::Wait(it) => whole(Wait::wrap(client.wait(it).await?)),
        Action::ListWorkspaces(_) => {
            whole(ListWorkspaces::wrap(client.all(ListWorkspaces::default()).await?))
        }
        Action::ListGrants(it) => whole(ListGrants::wrap(caught_up!(client, it, grants))),
        Action::Log(it) => whole(Log::wrap(caught_up!(client, it, entries))),
        Action::Input(Input { command, offset: None, data, close, .. }) if data.len() > INLINE_STDIN => {
            let taken = data.len() as u64;
            feed(&client, &command, &id, data, close).await?;
            whole(Input::wrap(InputResult { taken }))
        }
        Action::Exec(mut exec) if !exec.detach => {
            let stdin = run
                .arrange(&mut exec.stdin, &mut exec.stdin_sha256, &mut exec.caller)
                .map(|data| (data, !exec.keep_stdin));
            run.until_end(exec, stdin).await?.into_reply::<Exec>()
        }
        Action::RunHeld(mut held) => {
            let exec = held.exec.get_or_insert_default();
            let stdin = run
                .arrange(&mut exec.stdin, &mut exec.stdin_sha256, &mut exec.caller)
                .map(|data| (data, !exec.keep_stdin));
            let answer = run.until_end(held, stdin).await?;
            if answers_as_exec {
                answer.into_reply::<Exec>()
            } else {
                answer.into_reply::<RunHeld>()
            }
        }
        Action::Git(mut git) => {
            let stdin =
                run.arrange(&mut git.stdin, &mut git.stdin_sha256, &mut git.caller).map(|data| (data, true));
            run.until_end(git, stdin).await?.into_reply::<Git>()
        }
        action => client.send(Request { action: Some(action), ..envelope }).await?,
    })
}

fn is_inline(content: &Option<Content>) -> bool {
    !matches!(content, Some(Content { source: Some(Source::Upload(_)) }))
}

fn data_of(content: Option<Content>) -> Bytes {
    match content.and_then(|content| content.source) {
        Some(Source::Data(data)) => data,
        _ => Bytes::new(),
    }
}

async fn pages<C: Paged>(client: &Client, id: &str, action: C) -> Result<Reply> {
    Ok(client.all_as(id, action).await?.into_reply::<C>())
}

async fn feed(client: &Client, command: &str, writer: &str, data: Bytes, close: bool) -> Result<()> {
    let mut stdin = client.stdin(command, writer);
    stdin.write(data).await?;
    if close {
        stdin.close().await?;
    }
    Ok(())
}

/// Input that follows the request, and whether stdin closes after it.
type Stdin = Option<(Bytes, bool)>;

struct Run<'a> {
    client: &'a Client,
    id: &'a str,
    cancel_after: Option<Duration>,
    follower: Follower,
}

impl Run<'_> {
    /// Sets `caller` for this way of following, and takes out a stdin that is too large to go in the request.
    fn arrange(&self, stdin: &mut Bytes, hash: &mut Bytes, caller: &mut Option<Caller>) -> Option<Bytes> {
        let caller = caller.get_or_insert_default();
        caller.every_byte = self.follower.sink.is_some();
        (stdin.len() > INLINE_STDIN).then(|| {
            caller.sends_stdin = true;
            *hash = Sha256::digest(&stdin).to_vec().into();
            std::mem::take(stdin)
        })
    }

    async fn until_end(self, action: impl Start, stdin: Stdin) -> Result<Answer<ExecResult>> {
        self.follower.running.send_replace(Some(self.client.clone()));
        let (running, exists) = (self.client.start(self.id, action, self.cancel_after), Notify::new());
        let feeding = async {
            if let Some((data, close)) = stdin {
                exists.notified().await;
                // The command need not read it all, and any other failure shows in its reply too.
                let _ = feed(self.client, self.id, self.id, data, close).await;
            }
            std::future::pending().await
        };
        let answer = tokio::select! {
            answer = self.follow(running, &exists) => answer,
            never = feeding => never,
        };
        self.follower.running.send_replace(None);
        answer
    }

    async fn follow(&self, mut running: Running, exists: &Notify) -> Result<Answer<ExecResult>> {
        while let Some(part) = running.next().await? {
            exists.notify_one();
            let Some(sink) = &self.follower.sink else { break };
            let part =
                OutputResult { chunks: part.chunks, gap_bytes: part.gap_bytes, ..OutputResult::default() };
            let _ = sink.send(part).await;
            // Wait until the caller has taken that part and asks again, so that it can cancel before a commit.
            let _ = sink.reserve().await;
        }
        let mut answer = running.finish().await?;
        if self.follower.sink.is_some() {
            (answer.result.output, answer.result.omitted_bytes) = Default::default();
        }
        Ok(answer)
    }
}

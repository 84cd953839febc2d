//! The commands that the agent started: waiting for them, and saying how they stand.

use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use execd_client::process::Start;
use execd_client::{Client, show};
use execd_proto::text::show_line;
use execd_proto::{Call as Answered, Code, Error, ExecResult, Kill, Ps, Request};
use execd_proto::{CommandStatus, Result, Wait, WaitReason, fresh_id};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join_all};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::tool::Call;
use crate::{access, budget, history, lock};

/// How many ended commands keep their handles.
const KEPT: usize = 128;
const PROGRESS_EVERY: Duration = Duration::from_secs(1);
/// How long the server, as it exits, waits for its commands to end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Commands {
    /// Ends each handle, and tells this server's commands from all others. A handle is also its step's id, so it
    /// starts with what is its own, and can be shortened.
    suffix: String,
    kept: Mutex<VecDeque<Arc<Command>>>,
}

pub struct Command {
    /// The id of the request that started it.
    pub handle: String,
    pub client: Client,
    reply: Shared<BoxFuture<'static, Result<ExecResult>>>,
    /// Where the output that the model has not seen starts.
    pub unseen: AtomicU64,
}

/// What ends a wait, besides the command's own end.
#[derive(Default)]
pub struct Until {
    pub wait: Duration,
    pub pattern: String,
    pub quiet: Duration,
}

impl Commands {
    pub fn new() -> Self {
        Self { suffix: fresh_id()[..8].into(), kept: Mutex::default() }
    }

    pub fn start<C: Start + Answered<Result = ExecResult> + 'static>(
        &self,
        client: &Client,
        action: C,
    ) -> Arc<Command> {
        let handle = format!("{}{}", &fresh_id()[..12], self.suffix);
        let (id, action) = (handle.clone(), Some(action.into()));
        let reply = client.send(Request { id, action, cancel_on_disconnect: true, ..Request::default() });
        let reply = reply.map(|reply| Ok(execd_client::Answer::of::<C>(reply?)?.result)).boxed().shared();
        let command = Arc::new(Command { handle, client: client.clone(), reply, unseen: 0.into() });
        let mut all = lock(&self.kept);
        let ended: Vec<_> = (0..all.len()).filter(|at| all[*at].result().is_some()).collect();
        if ended.len() >= KEPT {
            all.remove(ended[0]);
        }
        all.push_back(command.clone());
        command
    }

    pub fn find(&self, handle: &str) -> Result<Arc<Command>> {
        let all = lock(&self.kept);
        all.iter().find(|command| command.handle == handle).cloned().ok_or_else(|| {
            let running: Vec<_> =
                all.iter().filter(|it| it.result().is_none()).map(|it| &*it.handle).collect();
            let next = match running.is_empty() {
                true => "None is running; start one with `run`.".into(),
                false => format!("Use the handle of one that is running: {}.", running.join(", ")),
            };
            Error::new(Code::NotFound, format_args!("no command has the handle {handle:?}"), next)
        })
    }

    /// Ends the commands, and whatever they left running.
    pub async fn end_all(&self) {
        let client = lock(&self.kept).back().map(|last| last.client.clone());
        // A host's commands end with it, and a request would only start another host.
        let Some(client) = client.filter(|client| !client.is_closed()) else { return };
        let ending = async {
            let live = client.ps(Ps::default()).await.unwrap_or_default().commands.into_iter();
            let own = live.filter(|status| status.command.ends_with(&self.suffix));
            join_all(own.map(|status| client.call(Kill { command: status.command, grace_ms: None }))).await
        };
        let _ = timeout(EXIT_TIMEOUT, ending).await;
    }
}

impl Command {
    pub fn result(&self) -> Option<Result<ExecResult>> {
        self.reply.clone().now_or_never()
    }

    pub fn kill(&self) -> impl Future<Output = Result<()>> + use<> {
        self.client.call(Kill { command: self.handle.clone(), grace_ms: None }).map(|killed| killed.map(drop))
    }

    /// Waits, and reports progress meanwhile.
    pub async fn wait(&self, call: &Call, until: Until) -> Result<()> {
        let deadline = Instant::now() + until.wait;
        let watches_output = !until.pattern.is_empty() || !until.quiet.is_zero();
        let wait = Wait {
            command: self.handle.clone(),
            timeout_ms: Some(until.wait.as_millis() as u64),
            pattern: until.pattern,
            offset: self.unseen.load(Ordering::Relaxed),
            quiet_ms: until.quiet.as_millis() as u64,
            waited_ms: 0,
        };
        let watching = async {
            match self.client.call(wait).await {
                Err(error) if error.is(Code::InvalidRequest) => return Err(error),
                Ok(seen) if seen.reason() != WaitReason::Ended => {}
                // The command has ended or the wait failed: leave time for its reply, which wins the select below.
                _ => sleep_until(deadline.max(Instant::now() + PROGRESS_EVERY)).await,
            }
            Ok(())
        };
        let reporting = async {
            loop {
                sleep(PROGRESS_EVERY).await;
                call.progress(self.last_line().await.unwrap_or_else(|| "running".into())).await;
            }
        };
        tokio::select! {
            biased;
            ended = self.reply.clone() => ended.map(drop),
            seen = watching, if watches_output => seen,
            () = sleep_until(deadline), if !watches_output => Ok(()),
            () = reporting, if call.wants_progress() => Ok(()),
        }
    }

    async fn last_line(&self) -> Option<String> {
        let CommandStatus { output_bytes: length, preparing, .. } = self.status().await.ok()?;
        if !preparing.is_empty() {
            return Some(preparing);
        }
        let (_, tail) = self.bytes(length.saturating_sub(200)..length).await.ok()?;
        budget::readable(&tail).lines().rfind(|line| !line.trim().is_empty()).map(String::from)
    }

    async fn status(&self) -> Result<CommandStatus> {
        let listed = self.client.call(Ps { command: self.handle.clone(), ..Ps::default() }).await?;
        Ok(listed.commands.into_iter().next().unwrap_or_default())
    }

    /// The output that is new, or that follows `offset`, and then how the command stands.
    pub async fn report(&self, call: &Call, offset: Option<u64>) -> Result<String> {
        let result = self.result().transpose()?;
        let ending = result.as_ref().and_then(|result| result.ending.as_ref());
        // What a command leaves running may add to its output.
        let length = match (self.status().await.map(|it| it.output_bytes), ending) {
            (Err(_), Some(ending)) => ending.output_bytes,
            (Err(error), None) => return Err(self.result().and_then(|it| it.err()).unwrap_or(error)),
            (Ok(length), _) => length,
        };
        let mut text = self.excerpt(offset, length, call.budget(), ending.is_some()).await?;
        let handle = &self.handle;
        let _ = match ending {
            Some(ending) => writeln!(text, "[{}]", ending.sentence()),
            None => {
                writeln!(text, "[Still running, with the handle {handle}. Follow it with process_output.]")
            }
        };
        if ending.is_some() {
            text.extend(history::changed_by(call, &self.client, handle).await);
        }
        for line in ending.into_iter().flat_map(show::noted_paths) {
            let _ = writeln!(text, "[{line}.]");
        }
        if ending.is_some_and(|ending| !ending.sensitive.is_empty()) {
            text += "[Tell the person to read those before their own tools run them.]\n";
        }
        for wall in ending.into_iter().flat_map(|ending| &ending.walls) {
            let _ = writeln!(text, "[{}]", show::wall(wall, access::how_to_ask));
        }
        let denied = match result {
            Some(result) => result.denied,
            // A command may retry a refused connection for minutes, so those so far are reported.
            None => {
                let look = Wait { command: self.handle.clone(), timeout_ms: Some(0), ..Wait::default() };
                self.client.call(look).await.map(|seen| seen.denied).unwrap_or_default()
            }
        };
        for denial in &denied {
            if denial.lacks_value() {
                let next = execd_proto::Denial::how_to_give("execctl");
                let _ = writeln!(text, "[{}. {next}]", show_line(&denial.to_string()));
                continue;
            }
            let ask = denial.grant.as_ref().map_or(execd_proto::Denial::FINAL.into(), access::how_to_ask);
            let (code, target) = (show_line(&denial.code), show_line(&denial.target));
            let _ = writeln!(text, "[{code}: the sandbox refused a connection to {target}. {ask}]");
        }
        Ok(text)
    }
}

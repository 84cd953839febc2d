//! The tools that run and drive commands.

use std::sync::Arc;
use std::time::Duration;

use execd_proto::ending::How;
use execd_proto::{self as proto, Caller, Code, Error, Exec, Result, TerminalSize};
use rmcp::model::CallToolResponse;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::budget;
use crate::command::{Command, Until};
use crate::tool::{Call, Impact, LONGEST_WAIT, Tool, advised};

/// A command that has been silent this long after input has probably answered it.
const SETTLED: Duration = Duration::from_millis(500);
const ANSWER_WAIT: Duration = Duration::from_secs(5);
const TERMINAL: TerminalSize = TerminalSize { columns: 120, rows: 40 };

/// Run a bash command in the sandbox, and show its output and exit code. Each call has a new shell. A command that
/// is still running after `wait_seconds` goes on, and you get a handle for the process_ tools; so start a server
/// with `wait_for` or a short wait, not with `&`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    /// The command line.
    command: String,
    /// The directory to start in. By default, the project's.
    #[serde(default)]
    cwd: String,
    /// How long to wait for it: 45 by default and at most, 0 to return at once.
    wait_seconds: Option<f64>,
    /// Stop waiting when the output matches this regular expression.
    #[serde(default)]
    wait_for: String,
    /// Kill it after this long. By default it has no limit.
    timeout_seconds: Option<f64>,
    /// Keep its stdin open for process_input. Otherwise stdin is empty.
    #[serde(default)]
    interactive: bool,
    /// Give it a terminal, for a REPL, a prompt or a full-screen program. Its stdin stays open.
    #[serde(default)]
    tty: bool,
}

impl Tool for Run {
    const NAME: &str = "run";
    const IMPACT: Impact = Impact::Runs;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let timeout =
            self.timeout_seconds.map(|it| seconds("timeout_seconds", it)).transpose()?.unwrap_or_default();
        // A server, or a program that takes input, is in the background from the start.
        let stays = self.tty || self.interactive || !self.wait_for.is_empty();
        let foreground = if stays { Duration::ZERO } else { wait(self.wait_seconds, LONGEST_WAIT)? };
        let background_after_ms = Some(foreground.as_millis() as u64);
        let exec = |shell: &str| Exec {
            argv: vec![shell.into(), "-c".into(), self.command.clone()],
            cwd: call.path(&self.cwd),
            timeout_ms: timeout.as_micros().div_ceil(1000).try_into().unwrap_or(0),
            keep_stdin: self.interactive,
            tty: self.tty,
            caller: Some(proto::Caller { background_after_ms, ..caller(self.tty) }),
            ..Exec::default()
        };
        // A program that takes input may be waiting for it.
        let prompts =
            (self.tty || self.interactive) && self.wait_seconds.is_none() && self.wait_for.is_empty();
        let until = || -> Result<Until> {
            let quiet = if prompts { 4 * SETTLED } else { Duration::ZERO };
            Ok(Until { wait: wait(self.wait_seconds, LONGEST_WAIT)?, pattern: self.wait_for.clone(), quiet })
        };
        check_pattern(&self.wait_for)?;
        let client = call.client_for(&call.path(&self.cwd));
        let (first, start) = (until()?, |shell| call.session.commands.start(&client, exec(shell)));
        let mut command = wait_or_kill(call, start("bash"), first).await?;
        let ending = command.result().and_then(|result| result.ok()?.ending?.how);
        if matches!(ending, Some(How::NotStarted(why)) if why.not_found) {
            command = wait_or_kill(call, start("/bin/sh"), until()?).await?;
        }
        call.say(command.report(call, None).await?)
    }
}

/// Run git in the project's repository, as the person. It never waits for an editor, pager or password.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Git {
    /// The arguments after `git`, such as ["commit", "-am", "Fix the parser"]. No shell reads them.
    args: Vec<String>,
}

impl Tool for Git {
    const NAME: &str = "git";
    const IMPACT: Impact = Impact::Runs;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let git = proto::Git { args: self.args, caller: Some(caller(false)), ..Default::default() };
        let until = Until { wait: LONGEST_WAIT, ..Until::default() };
        let command = wait_or_kill(call, call.session.commands.start(&call.client, git), until).await?;
        call.say(command.report(call, None).await?)
    }
}

/// Waits for a new command. If the call is cancelled meanwhile nobody has its handle, so it is killed.
async fn wait_or_kill(call: &Call, command: Arc<Command>, until: Until) -> Result<Arc<Command>> {
    struct KillOnDrop(Option<Arc<Command>>);
    impl Drop for KillOnDrop {
        fn drop(&mut self) {
            if let Some(command) = self.0.take().filter(|command| command.result().is_none()) {
                tokio::spawn(command.kill());
            }
        }
    }
    let mut guard = KillOnDrop(Some(command.clone()));
    let next = "Put the long text in a file with `write`, and name that.";
    command.wait(call, until).await.map_err(|error| advised(error, Code::TooLarge, next))?;
    guard.0 = None;
    Ok(command)
}

fn caller(tty: bool) -> Caller {
    let mut env = execd_client::caller::for_command().env;
    // The agent's own terminal says nothing about this one, which only a model reads.
    env.remove("COLORTERM");
    env.insert("TERM".into(), if tty { proto::env::DEFAULT_TERM } else { "dumb" }.into());
    Caller { env, size: tty.then_some(TERMINAL), one_stream: true, ..Caller::default() }
}

/// Refuses a pattern before anything is started or typed, which could not be taken back.
fn check_pattern(pattern: &str) -> Result<()> {
    let next = "Correct wait_for; put a backslash before any of ( ) [ ] { } . * + ? that is meant as text.";
    proto::Wait::regex(pattern).map(drop).map_err(|error| match error.is(Code::TooLarge) {
        true => error,
        false => Error { next: next.into(), ..error },
    })
}

fn seconds(field: &str, given: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(given).map_err(|_| {
        Error::invalid(format_args!("`{field}`: {given} is no length of time"), "Give 0 or more seconds.")
    })
}

fn wait(given: Option<f64>, usual: Duration) -> Result<Duration> {
    Ok(given.map_or(Ok(usual), |it| seconds("wait_seconds", it))?.min(LONGEST_WAIT))
}

/// Wait for a command that is still running, and show the output that you have not seen. It also reads the part of
/// any command's output that was left out.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Output {
    /// The handle that `run` or `git` gave.
    handle: String,
    /// How long to wait for its end: 45 by default and at most, 0 to only look.
    wait_seconds: Option<f64>,
    /// Stop waiting when new output matches this regular expression.
    #[serde(default)]
    wait_for: String,
    /// Show the output from this byte on instead, without waiting.
    offset: Option<u64>,
}

impl Tool for Output {
    const NAME: &str = "process_output";
    const IMPACT: Impact = Impact::Reads;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let command = call.session.commands.find(&self.handle)?;
        let wait =
            wait(self.wait_seconds, if self.offset.is_some() { Duration::ZERO } else { LONGEST_WAIT })?;
        command.wait(call, Until { wait, pattern: self.wait_for, ..Until::default() }).await?;
        call.say(command.report(call, self.offset).await?)
    }
}

/// Type into a command that was started with `interactive` or `tty`, and show what it answers.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Input {
    /// The handle that `run` gave.
    handle: String,
    /// Sent exactly, so end a line with \n. On a terminal \u0003 is Ctrl-C, \u001b is Escape and \r is Enter.
    #[serde(default)]
    text: String,
    /// Close its stdin afterwards.
    #[serde(default)]
    close: bool,
    /// Wait until new output matches this regular expression. By default, until the output pauses.
    #[serde(default)]
    wait_for: String,
}

impl Tool for Input {
    const NAME: &str = "process_input";
    const IMPACT: Impact = Impact::Runs;
    const STARTS_WORK: bool = false;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let command = call.session.commands.find(&self.handle)?;
        check_pattern(&self.wait_for)?;
        let mut stdin = command.client.stdin(&command.handle, &proto::fresh_id());
        stdin.write(self.text.into()).await?;
        if self.close {
            stdin.close().await?;
        }
        let until = match self.wait_for.is_empty() {
            true => Until { wait: ANSWER_WAIT, quiet: SETTLED, ..Until::default() },
            false => Until { wait: LONGEST_WAIT, pattern: self.wait_for, ..Until::default() },
        };
        command.wait(call, until).await.map_err(|error| error.with_effect(proto::Effect::Applied))?;
        call.say(command.report(call, None).await?)
    }
}

/// Show what the terminal of a command that was started with `tty` displays now.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Screen {
    /// The handle that `run` gave.
    handle: String,
}

impl Tool for Screen {
    const NAME: &str = "process_screen";
    const IMPACT: Impact = Impact::Reads;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let command = call.session.commands.find(&self.handle)?;
        let screen = command.client.call(proto::Screen { command: self.handle }).await?;
        let (row, column) = (screen.cursor_row.saturating_add(1), screen.cursor_column.saturating_add(1));
        let state = screen.ending.as_ref().map_or("Still running.".into(), proto::Ending::sentence);
        let text = budget::line(&screen.text);
        call.say(format!("{text}[The cursor is at row {row}, column {column}. {state}]"))
    }
}

/// End a command and everything that it started.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kill {
    /// The handle that `run` or `git` gave.
    handle: String,
}

impl Tool for Kill {
    const NAME: &str = "process_kill";
    const IMPACT: Impact = Impact::Replaces;
    const STARTS_WORK: bool = false;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let command = call.session.commands.find(&self.handle)?;
        command.kill().await?;
        command.wait(call, Until { wait: ANSWER_WAIT, ..Until::default() }).await?;
        call.say(command.report(call, None).await?)
    }
}

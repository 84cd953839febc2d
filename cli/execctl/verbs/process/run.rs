//! `run`, `shell`, `git` and `attach`: the verbs that stand in for a command, and exit as it did.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use execd_client::Answer;
use execd_client::caller::for_command;
use execd_proto::{Caller, Error, Exec, Git, Output, Ps, Resize, Result, TerminalSize, fresh_id, text};
use tokio::sync::Notify;

use super::ask::Asker;
use super::console::{Console, Interruption, Signals};
use super::exit::{exit_after, exit_as};
use super::follow::{Attachment, run_attached};
use super::held::{self, HoldFlags};
use super::stdio::{self, RawMode};
use super::values;
use crate::report;
use crate::session::Session;

#[derive(clap::Args)]
struct CommandFlags {
    /// End the command and all that it started after this long
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    timeout: Option<u64>,
    /// Set a variable; may be repeated
    #[arg(long, value_name = "K=V", value_parser = values::variable)]
    env: Vec<(String, String)>,
    /// Start in this directory of the workspace
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    flags: CommandFlags,
    /// Give the command a terminal of its own [default: if stdin, stdout and stderr all are one]
    #[arg(long, short)]
    tty: bool,
    /// Give it pipes, also at a terminal
    #[arg(long, short = 'T', conflicts_with = "tty")]
    no_tty: bool,
    /// That terminal's size [default: this one's, or 80x24]
    #[arg(long, value_name = "COLUMNSxROWS", value_parser = values::size, requires = "tty")]
    size: Option<TerminalSize>,
    /// Print the command's id once it has started, and leave it running
    #[arg(long, short)]
    detach: bool,
    /// Keep a detached command's stdin open, for `input` and `attach`
    #[arg(long, requires = "detach")]
    keep_stdin: bool,
    /// At a terminal, ask about each host that the policy lacks, while the connection waits
    #[arg(long, conflicts_with = "detach")]
    ask: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    holding: HoldFlags,
}

impl Run {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let (argv, quoted) = words(&self.command);
        let at_terminal = !(self.no_tty || self.detach || session.json) && stdio::is_interactive();
        let tty = self.tty || at_terminal;
        let size = self.size.or_else(|| tty.then(stdio::terminal_size)?);
        // With a terminal even /dev/null is forwarded, since only the EOF character ends its input.
        let sends_stdin = !self.detach && (tty || !stdio::stdin_is_null());
        let asker = if self.ask { Asker::find(session, None).await? } else { None };
        let caller = match self.detach {
            true => Caller { size, ..for_command() },
            false => Caller { size, tty: at_terminal, ask: asker.is_some(), ..caller(session, sends_stdin) },
        };
        let exec = Exec {
            argv,
            quoted,
            cwd: self.flags.cwd.map(|cwd| session.path(&cwd)).unwrap_or_default(),
            env: self.flags.env.into_iter().collect(),
            timeout_ms: self.flags.timeout.unwrap_or(0),
            tty: self.tty,
            detach: self.detach,
            keep_stdin: self.keep_stdin,
            caller: Some(caller),
            ..Exec::default()
        };
        if !self.detach {
            let follows_size = tty && self.size.is_none();
            let attachment = Attachment { sends_stdin, tty, follows_size, asker, cancelled: None };
            return match self.holding.plan()? {
                Some(plan) => held::run(session, plan.holding(exec), attachment).await,
                None => run_attached(session, exec, attachment).await,
            };
        }
        let answer = session.client.call_as(&session.id, exec).await?;
        let failure = answer.result.ending.clone();
        session.show::<Exec>(answer, |result| match result.ending {
            Some(_) => Ok(()),
            None => report::line(text::show_line(&session.id)),
        })?;
        failure.map_or(Ok(ExitCode::SUCCESS), |ending| exit_as(Some(&ending)))
    }
}

#[derive(clap::Args)]
pub struct Shell {
    #[command(flatten)]
    flags: CommandFlags,
    /// Ask about each host that the policy lacks, while the connection waits
    #[arg(long)]
    ask: bool,
}

impl Shell {
    pub async fn run(mut self, session: &Session) -> Result<ExitCode> {
        let (command, env) =
            super::shell::command(&session.name, session.client.branch(), !session.image.is_empty());
        self.flags.env.splice(..0, env);
        let (Self { flags, ask }, holding) = (self, HoldFlags::default());
        let (tty, no_tty, detach, keep_stdin) = Default::default();
        Run { flags, tty, no_tty, size: None, detach, keep_stdin, ask, command, holding }.run(session).await
    }
}

#[derive(clap::Args)]
pub struct RunGit {
    #[command(flatten)]
    flags: CommandFlags,
    /// What follows `git`
    #[arg(required = true, trailing_var_arg = true)]
    args: Vec<OsString>,
}

impl RunGit {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let ((args, quoted), sends_stdin) = (words(&self.args), !stdio::stdin_is_null());
        let git = Git {
            args,
            quoted,
            cwd: self.flags.cwd.map(|cwd| session.path(&cwd)).unwrap_or_default(),
            env: self.flags.env.into_iter().collect(),
            timeout_ms: self.flags.timeout.unwrap_or(0),
            caller: Some(caller(session, sends_stdin)),
            ..Git::default()
        };
        run_attached(session, git, Attachment { sends_stdin, ..Attachment::default() }).await
    }
}

#[derive(clap::Args)]
pub struct Attach {
    /// The command's id
    #[arg(value_name = "ID")]
    pub(super) command: String,
    /// Start at this byte of its output
    #[arg(long, default_value_t = 0)]
    offset: u64,
}

impl Attach {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let (client, command) = (&session.client, &self.command);
        let listed = client.ps(Ps { command: command.clone(), ..Ps::default() }).await?.commands;
        let live = listed.first().filter(|status| status.ending.is_none());
        let tty = live.is_some_and(|status| status.size.is_some()) && !session.json;
        let mut signals = Signals::catch()?;
        let raw = tty.then(RawMode::enter).flatten();
        let follows_size = raw.is_some();
        if let Some(size) = stdio::terminal_size().filter(|_| follows_size) {
            drop(client.call(Resize { command: command.clone(), size: Some(size) }));
        }
        let sends_stdin = live.is_some() && !stdio::stdin_is_null();
        let console = Console {
            client,
            command,
            sends_stdin,
            closes_stdin: false,
            raw: raw.is_some(),
            follows_size,
            cancelled: None,
        };
        let (mut reader, exists) = (client.follow(command, self.offset), Notify::new());
        exists.notify_one();
        let showing = async {
            while let Some(result) = reader.next().await? {
                if session.json {
                    report::json(&Answer::new(fresh_id(), result).into_reply::<Output>())?;
                } else if !stdio::write_output(result.gap_bytes, result.chunks).await? {
                    return Ok(Some(Interruption::PipeClosed));
                }
            }
            Ok::<_, Error>(None)
        };
        let interruption = tokio::select! {
            shown = showing => shown?,
            interruption = console.serve(&mut signals, &exists) => Some(interruption),
        };
        stdio::restore(raw, reader.ending());
        interruption.map_or_else(|| exit_as(reader.ending()), exit_after)
    }
}

/// Arguments for a request, and whether they had to be quoted.
pub fn words(words: &[OsString]) -> (Vec<String>, bool) {
    match words.iter().map(|word| word.to_str().map(String::from)).collect() {
        Some(plain) => (plain, false),
        None => (words.iter().map(|word| text::encode_path(word.as_encoded_bytes())).collect(), true),
    }
}

pub fn caller(session: &Session, sends_stdin: bool) -> Caller {
    // Not merged under --id, since a retry may have stdout and stderr apart.
    let one_stream = !session.json && !session.id_given && stdio::outputs_are_one();
    Caller { every_byte: !session.json, sends_stdin, one_stream, ..for_command() }
}

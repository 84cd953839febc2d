//! `agent`: a whole coding agent as one command in a cell.
//!
//! A `Profile` and the flags make a `Plan`, whose lease gives the `Place` its key and its socket. The command starts as
//! execctl, which fills the agent's directory and becomes the agent (`launch`). Its hooks and its requests for access are
//! execctl too (`inside`), and reach this process's `Server` as a `Message`.

mod ending;
mod inside;
mod instructions;
mod job;
mod key;
mod launch;
mod message;
mod place;
mod plan;
mod profile;
mod server;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use execd_proto::text::check_name;
use execd_proto::*;

use self::ending::{Ran, conclude};
pub use self::inside::inside;
use self::place::Place;
use self::plan::{Named, Plan};
use self::profile::{Profile, Source};
use self::server::Server;
use super::process::ask::{Asker, AskingAgent};
use super::process::console::Signals;
use super::process::exit::by_signal;
use super::process::follow::{Attachment, Followed, follow};
use super::process::{denied, run, stdio};
use crate::args::Global;
use crate::report;
use crate::session::Session;

pub const EXAMPLES: &str = "\
Exits as the agent did, or with 125 if execctl failed.

Examples:
  execctl agent claude                             Claude Code, on the branch claude
  execctl agent claude -- --continue               with arguments of its own
  execctl agent codex -- exec 'fix the tests'      headless
  execctl agent claude --allow-net npm --in-place  with npm's registry, and no branch
  execctl agent -- ./my-agent                      any command
  execctl agent claude --print-profile             to change in ~/.config/execd/agents/claude.toml";

#[derive(clap::Args)]
pub struct Agent {
    /// The agent's profile: claude, codex, or one in ~/.config/execd/agents
    #[arg(required_unless_present_any = ["profile", "arguments"])]
    name: Option<String>,
    /// Read the profile from this file
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Print the profile, and run nothing
    #[arg(long)]
    print_profile: bool,
    /// Change the workspace itself, with history and no branch
    #[arg(long)]
    in_place: bool,
    /// At a terminal, ask about each host that the policy lacks, while the connection waits
    #[arg(long)]
    ask: bool,
    /// More arguments for the agent. With no profile, the whole command
    #[arg(last = true)]
    arguments: Vec<OsString>,
}

impl Agent {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        let source = self.source()?;
        if self.print_profile {
            let source =
                source.ok_or_else(|| Error::invalid("no profile is named", "Name one, such as claude."))?;
            return report::out(source.text).map(|()| ExitCode::SUCCESS);
        }
        self.check_flags(global)?;
        let (agent, mut signals) = (self.named(source)?, Signals::catch()?);
        let starting = async {
            let host = global.connect().await?;
            let plan = Plan::new(&host, global, agent).await?;
            let place = match self.in_place {
                true => Place::workspace(&host, global, plan.lease.clone()).await?,
                false => Place::branch(&host, global, &plan.agent.name, plan.lease.clone()).await?,
            };
            Ok::<_, Error>((plan, place))
        };
        let (plan, mut place) = tokio::select! {
            started = starting => started?,
            signal = signals.interruption() => return Ok(by_signal(signal)),
        };
        let leased = place.session.client.clone();
        let ran = self.attend(&plan, &place, &mut signals).await;
        // The lease lasts through the review, or the next agent could take the branch that a no then aborts.
        let ended = conclude(&plan.agent.name, &mut place, ran, &mut signals).await;
        // Closing the connection would end it too, but perhaps only after the user's next command has begun.
        if !leased.is_closed() {
            tokio::select! {
                _ = leased.call(Lease { release: true, ..Lease::default() }) => {}
                _ = signals.interruption() => {}
            }
        }
        ended
    }

    fn source(&self) -> Result<Option<Source>> {
        let stem = |file: &Path| file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        match (&self.profile, &self.name) {
            (Some(file), name) => Source::read(&name.clone().unwrap_or_else(|| stem(file)), file).map(Some),
            (None, name) => name.as_deref().map(Source::named).transpose(),
        }
    }

    fn named(&self, source: Option<Source>) -> Result<Named> {
        let arguments = self.arguments.clone();
        if let Some(source) = source {
            return Ok(Named { profile: source.parse()?, name: source.name, file: source.file, arguments });
        }
        let program = arguments.first().and_then(|it| Path::new(it).file_name()?.to_str());
        let name = program.filter(|it| check_name(it, "agent").is_ok()).unwrap_or("agent").into();
        Ok(Named { name, profile: Profile::default(), file: None, arguments })
    }

    fn check_flags(&self, global: &Global) -> Result<()> {
        let (message, next) = if global.via.is_some() {
            ("an agent runs only on this machine", "Leave out --via, and run it there, as with `ssh -t`.")
        } else if global.id.is_some() || global.json {
            ("an agent takes neither --id nor --json", "Give the agent's own flags after `--`.")
        } else if self.in_place && global.branch.is_some() {
            ("--in-place takes no --branch", "Leave one of them out.")
        } else {
            return Ok(());
        };
        Err(Error::invalid(message, next))
    }

    /// Runs the agent on this terminal, and serves its cell meanwhile.
    async fn attend(&self, plan: &Plan, place: &Place, signals: &mut Signals) -> Result<Ran> {
        let (Named { name, profile: Profile { hooks, .. }, .. }, session) = (&plan.agent, &place.session);
        let requests = format!("ask-{:.6}-", session.id);
        let marks_commands = hooks.before_tools && !hooks.shell_tools.is_empty();
        let asking = AskingAgent { name: name.clone(), requests: requests.clone(), marks_commands };
        let asker = Asker::find(session, Some(asking)).await?;

        let (tty, (exec, setup)) = (stdio::is_interactive(), plan.command(place));
        let sends_stdin = tty || !stdio::stdin_is_null();
        let caller = Caller {
            tty,
            size: tty.then(stdio::terminal_size).flatten(),
            ask: self.ask && asker.is_some(),
            background_after_ms: hooks.before_tools.then_some(0),
            ..run::caller(session, sends_stdin)
        };
        let server = Server {
            session,
            name,
            shell_tools: &hooks.shell_tools,
            requests: &requests,
            is_attended: asker.is_some(),
            setup: Some(setup).into(),
            state: Default::default(),
        };
        let attachment = Attachment {
            sends_stdin,
            tty,
            follows_size: tty,
            asker,
            cancelled: Some(&server.state.cancelled),
        };
        let followed = tokio::select! {
            followed = follow(session, Exec { caller: Some(caller), ..exec }, attachment, signals) => followed?,
            never = server.serve(&plan.socket) => match never {},
        };
        server.finish().await;
        let running = match followed {
            Followed::Read(running) => running,
            Followed::Left(code) => return Ok(Ran::Left(code)),
        };
        let answer = running.finish().await?;
        // What it left running would go on changing what is reviewed.
        let Session { client, id, .. } = session;
        let left =
            client.call(Ps { command: id.clone(), ..Ps::default() }).await.unwrap_or_default().commands;
        if left.iter().any(|it| it.process_count > 0) {
            let _ = client.call(Kill { command: id.clone(), grace_ms: None }).await;
        }
        if !answer.result.ending.as_ref().is_some_and(|it| it.killed) {
            denied::report(session, &answer.result.denied, answer.result.ending.as_ref());
        }
        Ok(Ran::Ended(answer.into()))
    }
}

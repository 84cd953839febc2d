//! The verbs that run and control commands.

pub mod ask;
pub mod console;
mod control;
pub mod denied;
pub mod elsewhere;
pub mod exit;
pub mod follow;
pub mod held;
mod preparing;
mod question;
mod review;
pub mod run;
mod screen;
mod shell;
pub mod stdio;
mod values;

use std::process::ExitCode;

use execd_proto::Result;

use crate::session::Session;

// Not deferred, or the help of `run` would have its own heading after those of every verb.
#[derive(clap::Subcommand)]
pub enum Verb {
    /// Run a command, passing stdin, stdout and stderr through, and exit as it did
    #[command(after_help = "\
Exits 128+N for signal N, 124 on timeout, 125 if execctl failed, 126 or 127 if the program could not start.

Examples:
  execctl run -- cargo test
  execctl run --timeout 60 --cwd web --env CI=1 -- npm test
  execctl run --review -- cargo fmt
  execctl run --ask -- npm install
  execctl run --atomic -- ./migrate.sh
  execctl run --tty -- vim README.md
  execctl run --detach --id server -- python3 -m http.server")]
    Run(run::Run),
    /// Start your shell in the cell
    #[command(after_help = "Examples:\n  execctl shell\n  execctl --branch upgrade --allow-net npm shell")]
    Shell(run::Shell),
    /// Run git on the workspace's repository; it never waits for an editor, pager or password
    #[command(after_help = "\
Examples:
  execctl git -- status --short
  execctl git -- commit -am 'Fix the parser'")]
    Git(run::RunGit),
    /// List commands that are running, or have left processes running
    #[command(after_help = "Examples:\n  execctl ps\n  execctl ps --all --json")]
    Ps(control::PsArgs),
    /// Show a command's output as it comes, type into it, and exit as it did
    #[command(after_help = "\
If the command has a terminal, Enter ~ . leaves it running and returns.

Example:
  execctl attach server")]
    Attach(run::Attach),
    /// End a command and all that it started, or send it a signal
    #[command(after_help = "Examples:\n  execctl kill server\n  execctl kill --signal HUP server")]
    Kill(control::KillArgs),
    /// Wait for a command to end, or for a pattern in its output
    #[command(after_help = "\
Exits 0 if the pattern matched, the output went quiet or, with no pattern, the command succeeded.

Examples:
  execctl wait build
  execctl wait server --for 'port \\d+' --timeout 30")]
    Wait(control::WaitArgs),
    /// Print a command's output so far
    #[command(after_help = "Example:\n  execctl output server --offset 4096")]
    Output(control::OutputArgs),
    /// Send text to a command's stdin
    #[command(after_help = "\
Examples:
  execctl input repl --line '6 * 7'
  printf '\\033:wq\\r' | execctl input editor
  execctl input repl --close")]
    Input(control::InputArgs),
    /// Print what a command's terminal shows
    #[command(after_help = "\
Example:
  execctl run --detach --tty --id top -- top
  execctl screen top")]
    Screen(control::ScreenArgs),
    /// Change the size of a command's terminal
    #[command(after_help = "Example:\n  execctl resize top 120x40")]
    Resize(control::ResizeArgs),
}

impl Verb {
    pub async fn run(self, session: Session) -> Result<ExitCode> {
        if matches!(self, Self::Run(_) | Self::Shell(_) | Self::Git(_)) {
            session.note_inherited();
        }
        let named = self.command().map(String::from);
        match (self.perform(&session).await, named) {
            (Err(error), Some(command)) => Err(elsewhere::point_to(&session, &command, error).await),
            (ended, _) => ended,
        }
    }

    /// The id of the command that the verb is about.
    fn command(&self) -> Option<&str> {
        match self {
            Self::Attach(it) => Some(&it.command),
            Self::Kill(it) => Some(&it.command),
            Self::Wait(it) => Some(&it.command),
            Self::Output(it) => Some(&it.command),
            Self::Input(it) => Some(&it.command),
            Self::Screen(it) => Some(&it.command),
            Self::Resize(it) => Some(&it.command),
            Self::Run(_) | Self::Shell(_) | Self::Git(_) | Self::Ps(_) => None,
        }
    }

    async fn perform(self, session: &Session) -> Result<ExitCode> {
        match self {
            Self::Run(verb) => verb.run(session).await,
            Self::Shell(verb) => verb.run(session).await,
            Self::Git(verb) => verb.run(session).await,
            Self::Ps(verb) => verb.run(session).await,
            Self::Attach(verb) => verb.run(session).await,
            Self::Kill(verb) => verb.run(session).await,
            Self::Wait(verb) => verb.run(session).await,
            Self::Output(verb) => verb.run(session).await,
            Self::Input(verb) => verb.run(session).await,
            Self::Screen(verb) => verb.run(session).await,
            Self::Resize(verb) => verb.run(session).await,
        }
    }

    /// Whether the verb exits as its command does, which leaves 125 for execctl's own failures.
    pub fn exits_as_command(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Shell(_) | Self::Git(_) | Self::Attach(_))
    }
}

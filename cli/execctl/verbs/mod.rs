//! The verbs, by area.

pub mod agent;
mod branch;
mod call;
mod changes;
mod doctor;
mod edit;
mod files;
mod find;
mod forward;
mod grant;
mod history;
mod host;
mod image;
mod manual;
mod mcp;
mod process;
mod repo;
mod secret;
mod serve;
mod stdio;
mod transfer;
mod workspace;

use std::process::ExitCode;

use execd_proto::{Error, Result};

use crate::args::Global;
use crate::session::Session;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Run a whole coding agent in a cell, on a branch, and then review what it changed
    #[command(after_help = agent::EXAMPLES)]
    Agent(agent::Agent),
    #[command(flatten)]
    Process(process::Verb),
    #[command(flatten)]
    Files(files::Verb),
    #[command(flatten)]
    Edit(edit::Verb),
    #[command(flatten)]
    Find(find::Verb),
    #[command(flatten)]
    Repo(repo::Verb),
    /// Send requests, one JSON object a line on stdin, and print their replies likewise
    #[command(after_help = call::EXAMPLES)]
    Call,
    /// Hold changes in a branch, look at them, then commit, abort or undo them
    #[command(subcommand, after_help = branch::EXAMPLES)]
    Branch(branch::Verb),
    #[command(flatten)]
    History(history::Verb),
    /// Show a server in the workspace on this machine's loopback
    #[command(after_help = forward::EXAMPLES)]
    Forward(forward::Verb),
    /// Ask for more than the policy gives, and answer such requests
    #[command(subcommand, after_help = grant::EXAMPLES)]
    Grant(grant::Verb),
    /// Give a host the values of secrets again
    #[command(subcommand, after_help = secret::EXAMPLES)]
    Secret(secret::Verb),
    /// Pull, list and remove the images that cells can run in
    #[command(subcommand, after_help = image::EXAMPLES)]
    Image(image::Verb),
    /// Make and manage named workspaces
    #[command(subcommand, after_help = workspace::EXAMPLES)]
    Workspace(workspace::Verb),
    #[command(flatten)]
    Host(host::Verb),
    /// Try what this machine offers, and say how to fix what it lacks
    #[command(after_help = doctor::EXAMPLES)]
    Doctor,
    /// Run a host in the foreground, until SIGTERM
    #[command(after_help = serve::EXAMPLES)]
    Serve(serve::Serve),
    /// Serve the workspace to a coding agent, as MCP tools on stdin and stdout
    #[command(after_help = mcp::EXAMPLES)]
    Mcp(mcp::Mcp),
    #[command(flatten)]
    Manual(manual::Verb),
    /// Carry the protocol over stdin and stdout, for a client on another machine or in another language
    #[command(after_help = stdio::EXAMPLES)]
    Stdio,
}

impl Verb {
    /// Does what must come before any thread or descriptor exists.
    pub fn prepare(&self) -> std::io::Result<()> {
        if matches!(self, Self::Serve(serve) if serve.on_demand) { execd_host::detach() } else { Ok(()) }
    }

    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        if global.branch.is_some() && !self.works_in_branch() {
            let next = "Leave out --branch; the `branch` verbs take the name as an argument.";
            return Err(Error::invalid("this verb does not work in a branch", next));
        }
        if global.via.is_some() && matches!(self, Self::Serve(_) | Self::Stdio) {
            let next = "Leave out --via, and run it there.";
            return Err(Error::invalid("this verb works only on this machine", next));
        }
        let session = Session::open(global);
        match self {
            Self::Agent(agent) => agent.run(global).await,
            Self::Process(verb) => verb.run(session.await?).await,
            Self::Files(verb) => verb.run(session.await?).await,
            Self::Edit(verb) => verb.run(session.await?).await,
            Self::Find(verb) => verb.run(session.await?).await,
            Self::Repo(verb) => verb.run(session.await?).await,
            Self::Branch(verb) => verb.run(global).await,
            Self::History(verb) => verb.run(session.await?).await,
            Self::Mcp(mcp) => mcp.run(global).await,
            Self::Stdio => stdio::run(global).await,
            Self::Forward(verb) => verb.run(session.await?, global).await,
            Self::Call => call::run(global).await,
            Self::Grant(verb) => verb.run(global).await,
            Self::Secret(verb) => verb.run(global).await,
            Self::Image(verb) => verb.run(global).await,
            Self::Workspace(verb) => verb.run(global).await,
            Self::Host(verb) => verb.run(global).await,
            Self::Doctor => doctor::run(global).await,
            Self::Serve(serve) => serve.run(global).await,
            Self::Manual(verb) => verb.run(),
        }
    }

    /// Whether the verb honours `--branch`. One that is not named here refuses it.
    fn works_in_branch(&self) -> bool {
        use Verb::*;
        matches!(self, Process(_) | Files(_) | Edit(_) | Find(_) | Repo(_) | Forward(_))
            || matches!(self, Agent(_) | History(_) | Call | Mcp(_) | Host(host::Verb::Sync))
    }

    /// The exit code for execctl's own failure.
    pub fn failure_code(&self) -> ExitCode {
        match self {
            Self::Process(verb) if verb.exits_as_command() => ExitCode::from(125),
            Self::Agent(_) => ExitCode::from(125),
            _ => ExitCode::FAILURE,
        }
    }
}

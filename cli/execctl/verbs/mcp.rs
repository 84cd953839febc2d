//! `mcp`: opens the workspace, and hands it to the `execd-mcp` crate.

use std::process::ExitCode;

use execd_client::Route;
use execd_mcp::{Config, Server};
use execd_proto::{Error, Result, SetHistory};

use crate::args::Global;
use crate::session::Session;
use crate::stop;

pub const EXAMPLES: &str = "\
Examples:
  claude mcp add execd -- execctl mcp                    then start it as `claude --tools ''`
  codex mcp add execd -- execctl mcp --branch agent      hold all of its work for review

The walls mean nothing while the agent's own shell and edit tools are switched on.";

#[derive(clap::Args)]
pub struct Mcp {
    /// The most text that one answer shows, in bytes
    #[arg(long, value_name = "BYTES", default_value_t = 24_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1_000..=100_000))]
    budget: u32,
}

impl Mcp {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        if global.id.is_some() {
            return Err(Error::invalid("each tool call has an id of its own", "Leave out --id."));
        }
        let operator = global.route()?;
        // Unlike other verbs it outlasts a shutdown, and its next call starts a new host.
        let host = Route { restarts: true, ..operator.clone() }.connect().await?.ephemeral();
        let policy = global.policy_here(&host, &global.policy).await?;
        let session = Session::on_workspace(&host, global, policy).await?;
        session.note_inherited();
        let Session { client, roots, invocation, .. } = session;
        // A branch has a history of its own.
        if global.branch.is_none() && global.policy.history().is_none() {
            client.call(SetHistory { on: true }).await?;
        }
        let (branch, budget) = (global.branch.clone(), self.budget as usize);
        let server = Server::open(Config { client, operator, roots, branch, invocation, budget }).await?;
        server.run(stop::requested()?).await.map(|()| ExitCode::SUCCESS)
    }
}

//! `mcp`: opens the workspace, and hands it to the `execd-mcp` crate.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use execd_client::{Endpoint, Route};
use execd_mcp::{Config, Server};
use execd_proto::text::shell_word;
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
        let Session { client, roots, image, .. } = session;
        // A branch has a history of its own.
        if global.branch.is_none() && global.policy.history().is_none() {
            client.call(SetHistory { on: true }).await?;
        }
        let invocation = invocation(global, &operator.endpoint, &roots);
        let (branch, budget) = (global.branch.clone(), self.budget as usize);
        let server =
            Server::open(Config { client, operator, roots, image, branch, invocation, budget }).await?;
        server.run(stop::requested()?).await.map(|()| ExitCode::SUCCESS)
    }
}

/// How a command line that reaches this workspace starts, whatever its directory and variables. The person's terminal
/// may have others than the agent gave this process: Codex passes on no XDG_STATE_HOME.
fn invocation(global: &Global, endpoint: &Endpoint, roots: &[PathBuf]) -> String {
    let word = |path: &Path| shell_word(&std::path::absolute(path).unwrap_or(path.into()).to_string_lossy());
    let host = match endpoint {
        Endpoint::Own { state, .. } => format!("--state-dir {}", word(state)),
        Endpoint::Socket(socket) => format!("--socket {}", word(socket)),
        Endpoint::Via(command) => format!("--via {}", shell_word(command)),
    };
    match &global.workspace {
        Some(name) => format!("execctl {host} -w {}", shell_word(name)),
        None => format!("execctl {host} -C {}", word(roots.last().map_or(Path::new("."), |root| root))),
    }
}

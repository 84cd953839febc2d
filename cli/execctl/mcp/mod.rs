//! `mcp`: a workspace as tools for a model, over the Model Context Protocol on stdin and stdout.
//!
//! Every tool acts through one connection that was narrowed before the first call was read.

mod access;
mod budget;
mod changes;
mod command;
mod files;
mod find;
mod process;
mod tool;
mod workplace;

use std::process::ExitCode;
use std::sync::Arc;

use execd_proto::{Error, Result};
use rmcp::model::{CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult};
use rmcp::model::{PaginatedRequestParams, ServerCapabilities, ServerConfig};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use self::tool::{Entry, entry};
use self::workplace::Workplace;
use crate::args::Global;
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

const TOOLS: &[Entry] = &[
    entry::<files::Read>(),
    entry::<files::Write>(),
    entry::<files::Edit>(),
    entry::<files::Patch>(),
    entry::<find::List>(),
    entry::<find::Search>(),
    entry::<process::Run>(),
    entry::<process::Input>(),
    entry::<process::Output>(),
    entry::<process::Screen>(),
    entry::<process::Kill>(),
    entry::<process::Git>(),
    entry::<access::RequestAccess>(),
    entry::<changes::Changes>(),
];

impl Mcp {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        if global.id.is_some() {
            return Err(Error::invalid("each tool call has an id of its own", "Leave out --id."));
        }
        let place = Arc::new(Workplace::open(global, self.budget as usize).await?);
        let stop_requested = stop::requested()?;
        let serving = async {
            match Server(place.clone()).serve((tokio::io::stdin(), tokio::io::stdout())).await {
                Ok(running) => running.waiting().await.map(drop).map_err(Error::internal),
                Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
                Err(error) => {
                    let next = "Have an MCP client start this; `execctl mcp --help` shows how.";
                    Err(Error::invalid(format_args!("no MCP session began: {error}"), next))
                }
            }
        };
        let served = tokio::select! {
            served = serving => served,
            () = stop_requested => Ok(()),
        };
        place.commands.end_all().await;
        served.map(|()| ExitCode::SUCCESS)
    }
}

struct Server(Arc<Workplace>);

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("execd", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.0.instructions())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> std::result::Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(TOOLS.iter().map(|tool| (tool.describe)()).collect()))
    }

    async fn call_tool(
        &self,
        params: CallToolRequestParams,
        request: RequestContext<RoleServer>,
    ) -> std::result::Result<CallToolResponse, ErrorData> {
        match TOOLS.iter().find(|tool| tool.name == params.name) {
            Some(tool) => Ok(tool.answer(self.0.clone(), params, request).await),
            None => Err(ErrorData::invalid_params(format!("there is no tool {:?}", params.name), None)),
        }
    }
}

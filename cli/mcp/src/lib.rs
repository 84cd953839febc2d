//! An execd workspace as tools for a model, over the Model Context Protocol on stdin and stdout.
//!
//! [`Server::open`] takes a [`Config`] and narrows its client to the agent role, before any call is read.
//! [`Server::run`] then looks each call up in `TOOLS`, parses its arguments into that tool's type, and runs it on the
//! shared `Session`. The answer is cut to a budget of bytes. This crate is only a client, and has no privilege.

mod access;
mod arguments;
mod budget;
mod changes;
mod command;
mod files;
mod find;
mod history;
mod operator;
mod output;
mod process;
mod session;
mod tool;
mod transport;
mod update;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use execd_client::{Client, Route};
use execd_proto::{Error, Result};
use rmcp::model::{CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult};
use rmcp::model::{PaginatedRequestParams, ServerCapabilities, ServerConfig};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use self::session::Session;
use self::tool::{Entry, entry};

/// What a [`Server`] serves.
pub struct Config {
    /// Bound to the workspace. The server narrows its connection to the agent role.
    pub client: Client,
    /// The same host, for the operator's connections that carry the person's answers to `request_access`.
    pub operator: Route,
    /// The spellings of the workspace's directory, the one that commands see last.
    pub roots: Vec<PathBuf>,
    /// The image that commands run in, or nothing.
    pub image: String,
    /// The branch that holds all changes, which is made if it is missing.
    pub branch: Option<String>,
    /// How a command line that reaches this workspace from the person's terminal starts, such as `execctl -w api`.
    pub invocation: String,
    /// The most bytes of text that one answer shows.
    pub budget: usize,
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
    entry::<update::Update>(),
    entry::<history::History>(),
    entry::<history::Checkpoint>(),
    entry::<history::Rewind>(),
];

/// The tools for one workspace.
pub struct Server(Arc<Session>);

impl Server {
    /// Takes the agent role, and makes the branch if one is named and missing.
    pub async fn open(config: Config) -> Result<Self> {
        Ok(Self(Session::open(config).await?.into()))
    }

    /// Serves until stdin ends or `stop` completes, and then ends the commands that it started.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let session = self.0.clone();
        let serving = async {
            match self.serve(transport::Stdio::new()).await {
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
            () = stop => Ok(()),
        };
        session.commands.end_all().await;
        served
    }
}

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
        Ok(ListToolsResult::with_all_items(TOOLS.iter().map(Entry::describe).collect()))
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

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

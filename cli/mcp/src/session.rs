//! Where the agent works: a workspace or a branch of it, reached in the agent role.

use std::path::Path;
use std::time::Duration;

use execd_client::Client;
use execd_proto::BranchState::{Committing, Creating, Undoing};
use execd_proto::{Branch, BranchState, Code, CreateBranch, Narrow, Result, ShowBranch, text};
use tokio::sync::Mutex;

use crate::Config;
use crate::access::Operator;
use crate::command::Commands;

/// How often a branch is polled while somebody makes, commits or undoes it.
const POLL_EVERY: Duration = Duration::from_millis(100);

const IN_PLACE: &str = " The same goes for changing the project's settings for agents and editors, such as .claude, \
    .vscode and .mcp.json. Those are read-only, and one that is missing shows to commands as an empty directory.";

pub struct Session {
    pub config: Config,
    pub commands: Commands,
    pub operator: Operator,
    /// Held while the branch is looked at or made.
    turn: Mutex<()>,
}

impl Session {
    pub async fn open(config: Config) -> Result<Self> {
        let name = config.client.workspace().to_owned();
        config.client.call(Narrow { name: name.clone() }).await?;
        let operator = Operator::new(config.operator.clone(), name);
        let session = Self { config, commands: Commands::new(), operator, turn: Mutex::new(()) };
        if let Some(name) = &session.config.branch
            && session.show(name).await?.is_none()
        {
            session.make(name).await?;
        }
        Ok(session)
    }

    /// Where a tool is to act. Once the branch has been decided, the next change starts another of that name.
    /// Reading does not, since it has nothing to hold.
    pub async fn client(&self, changes: bool) -> Result<Client> {
        let base = &self.config.client;
        let Some(name) = &self.config.branch else { return Ok(base.clone()) };
        let _turn = self.turn.lock().await;
        let branch = loop {
            match self.show(name).await? {
                Some(branch) if branch.state() == BranchState::Open => break branch,
                Some(branch) if matches!(branch.state(), Creating | Committing | Undoing) => {
                    tokio::time::sleep(POLL_EVERY).await
                }
                _ if changes => break self.make(name).await?,
                _ => return Ok(base.clone()),
            }
        };
        Ok(base.in_branch(name, &branch.incarnation))
    }

    pub async fn show(&self, name: &str) -> Result<Option<Branch>> {
        match self.config.client.call(ShowBranch { name: name.into() }).await {
            Err(error) if error.is(Code::NotFound) => Ok(None),
            shown => shown.map(Some),
        }
    }

    async fn make(&self, name: &str) -> Result<Branch> {
        match self.config.client.call(CreateBranch { name: name.into(), ..CreateBranch::default() }).await {
            // Another agent on the same branch was first.
            Err(error) if error.is(Code::Exists) => self.show(name).await?.ok_or(error),
            made => made,
        }
    }

    /// The workspace's real path.
    pub fn root(&self) -> &Path {
        self.config.roots.last().map_or(Path::new(""), |root| root)
    }

    pub fn instructions(&self) -> String {
        let root = text::show_line(&self.root().to_string_lossy());
        let held = self.config.branch.as_ref().map(|name| {
            format!(
                " All of your changes are held on the branch {name:?}: you see them, and the person does not until they \
                 review them with `{0} branch diff {name}` and accept them with `{0} branch commit {name}`. \
                 Tell them so when you finish.",
                self.config.invocation
            )
        });
        let start = match self.config.client.subdirectory() {
            here if here.is_root() => "it".into(),
            here => format!("its directory {}, where commands start", text::show_path(&here.path())),
        };
        format!(
            "These tools work on the project in {root}. Paths are relative to {start}, or absolute beneath it. Commands run \
             in a sandbox that has the project, the system's programs and the person's toolchains. Other files and \
             the network are out of reach unless the person allowed them; if you need one, call request_access.{}",
            held.unwrap_or(IN_PLACE.into())
        )
    }
}

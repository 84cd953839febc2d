//! Where the agent works: a workspace or a branch of it, reached in the agent role.

use std::path::Path;
use std::time::Duration;

use execd_client::Client;
use execd_proto::BranchState::{Aborted, Committed, Committing, Creating, Open, Undoing};
use execd_proto::{Branch, Code, CreateBranch, Narrow, Result, ShowBranch, text};
use tokio::sync::Mutex;

use crate::command::Commands;
use crate::operator::Operator;
use crate::{Config, lock};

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
    known: std::sync::Mutex<Known>,
}

/// What the server knows of its branch.
#[derive(Default)]
struct Known {
    /// The branch at the last look, if there was one.
    branch: Option<Branch>,
    /// What the person has done with it, and the model has not been told.
    news: Option<&'static str>,
}

/// What has happened to a branch between two looks.
fn news(before: &Branch, now: Option<&Branch>) -> Option<&'static str> {
    let same = now.filter(|now| now.incarnation == before.incarnation).map(Branch::state);
    match (before.state(), same) {
        (Open, Some(Open)) => None,
        (Open, Some(Committed)) => Some(
            "The person has committed your branch: its changes are in the project now, and its commands have ended.",
        ),
        (Open, Some(Aborted)) => Some(
            "The person has aborted your branch: all of its changes are gone, and its commands have ended. Do not \
             make them again unless they ask.",
        ),
        (Open, _) => Some(
            "The person has committed or aborted your branch, and its commands have ended. See which of its changes \
             the project has.",
        ),
        (Committed, _)
            if now.is_some_and(|now| now.state() == Open && now.created_ms == before.created_ms) =>
        {
            Some("The person has undone the commit of your branch: its changes are held there again.")
        }
        _ => None,
    }
}

impl Session {
    pub async fn open(config: Config) -> Result<Self> {
        let name = config.client.workspace().to_owned();
        config.client.call(Narrow { name: name.clone() }).await?;
        let operator = Operator::new(config.operator.clone(), name);
        let (turn, known) = Default::default();
        let session = Self { config, commands: Commands::new(), operator, turn, known };
        if let Some(name) = &session.config.branch
            && session.look().await?.is_none()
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
        let branch = match self.look().await? {
            Some(branch) if branch.state() == Open => branch,
            _ if changes => self.make(name).await?,
            _ => return Ok(base.clone()),
        };
        Ok(base.in_branch(name, &branch.incarnation))
    }

    /// The branch, once no decision is under way.
    pub async fn look(&self) -> Result<Option<Branch>> {
        let Some(name) = &self.config.branch else { return Ok(None) };
        let _turn = self.turn.lock().await;
        loop {
            match self.show(name).await? {
                Some(branch) if matches!(branch.state(), Creating | Committing | Undoing) => {
                    tokio::time::sleep(POLL_EVERY).await
                }
                branch => {
                    self.learn(branch.as_ref());
                    return Ok(branch);
                }
            }
        }
    }

    fn learn(&self, now: Option<&Branch>) {
        let mut known = lock(&self.known);
        let before = std::mem::replace(&mut known.branch, now.cloned());
        known.news = before.and_then(|before| news(&before, now)).or(known.news);
    }

    /// A line for the next answer, if the person has decided the branch or taken that back.
    pub fn take_news(&self) -> Option<String> {
        lock(&self.known).news.take().map(|news| format!("[{news}]"))
    }

    pub async fn show(&self, name: &str) -> Result<Option<Branch>> {
        match self.config.client.call(ShowBranch { name: name.into() }).await {
            Err(error) if error.is(Code::NotFound) => Ok(None),
            shown => shown.map(Some),
        }
    }

    async fn make(&self, name: &str) -> Result<Branch> {
        let _turn = self.turn.lock().await;
        let create = CreateBranch { name: name.into(), ..CreateBranch::default() };
        let branch = match self.config.client.call(create).await {
            // Another call, or another agent on the same branch, was first.
            Err(error) if error.is(Code::Exists) => self.show(name).await?.ok_or(error)?,
            made => made?,
        };
        self.learn(Some(&branch));
        Ok(branch)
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
        let system = match &*self.config.image {
            "" => ", the system's programs and the person's toolchains".into(),
            image => format!(
                " and the image {}, where they are root and may install packages",
                text::show_line(image)
            ),
        };
        format!(
            "These tools work on the project in {root}. Paths are relative to {start}, or absolute as commands see them. Commands run \
             in a sandbox that has the project{system}. Other files and \
             the network are out of reach unless the person allowed them; if you need one, call request_access.{}",
            held.unwrap_or(IN_PLACE.into())
        )
    }
}

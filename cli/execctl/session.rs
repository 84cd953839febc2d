//! One call's connection to its workspace.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use execd_client::find::Paged;
use execd_client::{Answer, Client, Subdirectory};
use execd_proto::text::{shell_word, show_line};
use execd_proto::{Call, Error, Open, Policy, Result, SetHistory, Show, path};

use crate::args::Global;
use crate::report::{self, Print};
use crate::{policy_text, pulling};

pub struct Session {
    /// Bound to the workspace, or to the branch that `--branch` names.
    pub client: Client,
    /// How another command line that reaches this workspace starts.
    pub invocation: String,
    /// The workspace's name.
    pub name: String,
    /// The id for this call's action: `--id`, or a fresh one.
    pub id: String,
    /// The id came from `--id`, so the caller may come back for the result.
    pub id_given: bool,
    /// Print replies as JSON.
    pub json: bool,
    /// The workspace's path as commands see it. Before it come its real path, in an image, and the caller's own
    /// spelling, if that goes through a symlink.
    pub roots: Vec<PathBuf>,
    /// The image that its commands run in, or nothing.
    pub image: String,
    /// The policy of the cell that this call joins, if that is not the one it named.
    inherited: Option<Policy>,
}

impl Session {
    /// Connects to the workspace that the flags name.
    pub async fn open(global: &Global) -> Result<Self> {
        Self::on(&global.connect().await?, global).await
    }

    /// The same, on a host that is already connected.
    pub async fn on(host: &Client, global: &Global) -> Result<Self> {
        Self::with_policy(host, global, global.policy_here(host, &global.policy).await?).await
    }

    /// The same, for a verb whose policy flags mean something else.
    pub async fn with_policy(host: &Client, global: &Global, policy: Option<Policy>) -> Result<Self> {
        let session = Self::on_workspace(host, global, policy).await?;
        let Some(name) = &global.branch else { return Ok(session) };
        let client = session.client.open_branch(name).await?;
        let _ = global.in_branch.set(client.clone());
        Ok(Self { client, ..session })
    }

    /// The same, whatever `--branch` says.
    pub async fn on_workspace(host: &Client, global: &Global, policy: Option<Policy>) -> Result<Self> {
        let backend = global.backend();
        let workspace = match &global.workspace {
            Some(name) if policy.is_some() || !backend.is_empty() => {
                let next = format_args!(
                    "Leave the policy out, or change it with `execctl workspace rebuild {name}`."
                );
                return Err(Error::invalid("a named workspace keeps its own policy and backend", next));
            }
            Some(name) => host.call(Show { name: name.clone() }).await?,
            None => {
                let open = global.opening()?;
                let caller = global.with_secrets(host, open.caller, None, policy.as_ref()).await?;
                let image = policy.as_ref().map(|it| it.image.clone()).unwrap_or_default();
                pulling::with_progress(host, &image, host.call(Open { policy, backend, caller, ..open }))
                    .await?
            }
        };
        let root = path::from_wire(&workspace.directory).unwrap_or_default();
        let client = host
            .in_workspace(global.workspace.as_ref().unwrap_or(&workspace.name), &workspace.incarnation)
            .in_subdirectory(Subdirectory::new(&workspace.subdirectory));
        let has_history = workspace.history.is_some();
        if let Some(on) = global.policy.history().filter(|on| *on != has_history) {
            client.call(SetHistory { on }).await?;
        }
        let given = global.directory.clone().or_else(|| std::env::var_os("PWD").map(PathBuf::from));
        let given =
            given.filter(|given| global.via.is_none() && !given.starts_with(&root)).unwrap_or_default();
        let alias = given.ancestors().find(|it| it.canonicalize().is_ok_and(|real| real == root));
        let Policy { image, workdir, .. } = workspace.policy.unwrap_or_default();
        let workdir = path::from_wire(&workdir).filter(|it| it.is_absolute() && *it != root);
        Ok(Self {
            client: client.in_cell(global.cell),
            invocation: invocation(global),
            name: workspace.name,
            id: global.id(),
            id_given: global.id.is_some(),
            json: global.json,
            roots: alias.map(PathBuf::from).into_iter().chain([root]).chain(workdir).collect(),
            image,
            inherited: workspace.inherited,
        })
    }

    /// A path from the command line, for a request.
    pub fn path(&self, path: &Path) -> String {
        self.client.typed_path(path, &self.roots)
    }

    /// Says what the commands of this call get from a cell that is in use with another's policy.
    pub fn note_inherited(&self) {
        // Commands are refused a cell with secrets that they did not name.
        let flags = self
            .inherited
            .clone()
            .filter(|it| it.secrets.is_empty())
            .map(policy_text::flags)
            .unwrap_or_default();
        if !flags.is_empty() {
            note!("execctl: joining the cell in use, which has {}", show_line(&flags));
        }
    }

    /// Performs this call's action, and prints its answer.
    pub async fn perform<C: Call>(&self, action: C, plain: impl Print<C>) -> Result<ExitCode> {
        self.show::<C>(self.client.call_as(&self.id, action).await?, plain)
    }

    /// Prints an answer: as JSON if that was asked for, else through `plain`.
    pub fn show<C: Call>(&self, answer: Answer<C::Result>, plain: impl Print<C>) -> Result<ExitCode> {
        report::note_replay(&answer, self.id_given, self.json);
        report::answer::<C>(self.json, answer, plain)
    }

    /// Performs an action of many pages, and prints it: whole as JSON, or page by page as the text that `plain` adds.
    pub async fn print_pages<C: Paged>(
        &self,
        action: C,
        mut plain: impl FnMut(C::Result, &mut String) -> std::fmt::Result,
    ) -> Result<()> {
        if self.json {
            return report::json(&self.client.all_as(&self.id, action).await?.into_reply::<C>());
        }
        let print = |page: Answer<C::Result>| {
            let mut text = String::new();
            plain(page.result, &mut text).map_err(Error::internal)?;
            report::out(text)
        };
        self.client.pages(&self.id, action, print).await
    }
}

fn invocation(global: &Global) -> String {
    let [via, workspace] = [&global.via, &global.workspace].map(|it| it.as_ref().map(PathBuf::from));
    let mut line = String::from("execctl");
    for (flag, value) in
        [("--via", &via), ("--socket", &global.socket), ("-C", &global.directory), ("-w", &workspace)]
    {
        line.extend(value.as_ref().map(|value| format!(" {flag} {}", shell_word(&value.to_string_lossy()))));
    }
    line
}

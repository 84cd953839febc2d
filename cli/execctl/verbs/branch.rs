//! `branch`: holding a workspace's writes, looking at them, and deciding.

use std::path::PathBuf;
use std::process::ExitCode;

use execd_client::Answer;
use execd_client::branch::{committed_lines, merged_lines, updated_lines};
use execd_proto::text::show_line;
use execd_proto::*;

use super::{changes, transfer};
use crate::args::Global;
use crate::session::Session;
use crate::terminal::{self, Terminal};
use crate::{report, show};

pub const EXAMPLES: &str = "\
Examples:
  execctl branch create upgrade
  execctl --branch upgrade run -- cargo update
  execctl --branch upgrade run -- cargo test
  execctl branch diff upgrade
  execctl branch commit upgrade";

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Make a branch that follows the workspace, or fork another. `--branch NAME` then acts in it
    #[command(after_help = "Examples:\n  execctl branch create upgrade\n  \
        execctl branch create attempt --from upgrade@built --memory 2G\n\n\
        Here --memory, --pids, --cpus and --tmp-size are the new branch's own, within the workspace's.")]
    Create {
        /// The new branch
        name: String,
        /// Show nothing that is done in the workspace afterwards, until `branch update`
        #[arg(long)]
        pinned: bool,
        /// Start as this branch is now, or as it was at a checkpoint or after a step. A fork is pinned
        #[arg(long, value_name = "BRANCH[@POINT]", value_parser = origin)]
        from: Option<(String, String)>,
    },
    /// Merge the workspace's changes into a branch, whole or not at all. Its commands go on running
    Update {
        /// The branch
        name: String,
        /// Where both sides changed the same lines, leave conflict markers in the branch's file
        #[arg(long)]
        markers: bool,
    },
    /// List the paths that a branch added (A), modified (M) and deleted (D)
    Changes(changes::List),
    /// Print a branch's changes as a patch that `git apply` accepts, and on stderr what it leaves out
    Diff(changes::Diff),
    /// Kill a branch's commands and move its changes into the workspace, whole or not at all
    #[command(after_help = "Examples:\n  execctl branch commit upgrade\n  \
        execctl branch commit upgrade Cargo.toml Cargo.lock\n  \
        execctl branch commit upgrade --as agent/upgrade")]
    Commit {
        /// The branch
        name: String,
        /// Only these files and directories; the rest stays on the branch
        paths: Vec<PathBuf>,
        /// Refuse unless the changes still have this digest, which `branch changes` gives
        #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
        digest: Option<String>,
        /// Commit changes that could run code outside the cell, such as git hooks
        #[arg(long)]
        allow_sensitive: bool,
        /// Overwrite what changed in the workspace meanwhile
        #[arg(long)]
        force: bool,
        /// Land the work as this new git branch, and leave the workspace's files alone
        #[arg(long = "as", value_name = "GIT-BRANCH", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        git_branch: Option<String>,
    },
    /// Kill a branch's commands and turn its changes down. `branch undo` brings them back
    Abort {
        /// The branch
        name: String,
    },
    /// Take a branch's last commit or its abort back, whole or not at all, and open it again
    Undo {
        /// The branch
        name: String,
        /// Overwrite what changed in the workspace since the commit
        #[arg(long)]
        force: bool,
    },
    /// Write a branch's work as a stream, for `branch import` in another checkout
    Export(transfer::Export),
    /// Make a branch of such a stream, merged into the workspace as it is here. The workspace does not change
    Import(transfer::Import),
    /// List the branches that wait for a decision, oldest first
    List {
        /// Include those that were decided
        #[arg(long)]
        all: bool,
    },
}

/// A branch, and a point or nothing.
fn origin(given: &str) -> std::result::Result<(String, String), &'static str> {
    match given.split_once('@') {
        None if !given.is_empty() => Ok((given.into(), String::new())),
        Some((branch, point)) if !branch.is_empty() && !point.is_empty() => Ok((branch.into(), point.into())),
        _ => Err("write BRANCH or BRANCH@POINT"),
    }
}

/// Opens the workspace for a new branch whose limits the flags give. They are no part of the workspace's policy,
/// unless that is in use with the very same flags.
async fn open_without_limits(global: &Global) -> Result<Session> {
    let host = global.connect().await?;
    let policy = global.policy_here(&host, &global.policy.without_limits()).await?;
    match Session::with_policy(&host, global, policy).await {
        Err(error) if error.is(Code::Busy) || error.is(Code::Conflict) => Session::on(&host, global).await,
        opened => opened,
    }
}

impl Verb {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        let limits = global.policy.limits().filter(|_| matches!(self, Self::Create { .. }));
        let session = match limits {
            Some(_) => open_without_limits(global).await?,
            None => Session::open(global).await?,
        };
        let Session { client, id, .. } = &session;
        let wire = |paths: Vec<PathBuf>| paths.iter().map(|path| session.path(path)).collect();
        match self {
            Self::Create { name, pinned, from } => {
                let (from, point) = from.unwrap_or_default();
                let creating =
                    client.call_as(id, CreateBranch { name: name.clone(), pinned, from, point, limits });
                session.show::<CreateBranch>(
                    terminal::with_progress(client, &name, creating).await?,
                    |branch| {
                        show::not_held(&branch.not_held);
                        say!("created {}", branch.name)
                    },
                )
            }
            Self::Update { name, markers } => {
                let updating = client.call_as(id, UpdateBranch { name: name.clone(), markers });
                session.show::<UpdateBranch>(
                    terminal::with_progress(client, &name, updating).await?,
                    |updated| {
                        updated_lines(&updated).into_iter().for_each(report::note);
                        say!("updated {name}: {}", show::count(updated.updated, "path"))
                    },
                )
            }
            Self::Changes(list) => list.run(&session).await,
            Self::Diff(diff) => diff.run(&session).await,
            Self::Commit { name, paths, digest, allow_sensitive, force, git_branch } => {
                let (paths, digest) = (wire(paths), digest.unwrap_or_default());
                let as_git_branch = git_branch.unwrap_or_default();
                let request = Commit { name, paths, digest, allow_sensitive, force, as_git_branch };
                let answer = commit(&session, request.clone()).await?;
                session.show::<Commit>(answer, |result| committed(&request, result))
            }
            Self::Abort { name } => {
                let abort = Abort { name: name.clone(), list_changes: false };
                let aborted = |AbortResult { no_undo, .. }| {
                    if !no_undo.is_empty() {
                        note!("no undo: {}", show_line(&no_undo));
                    }
                    say!("aborted {name}")
                };
                session.perform(abort, aborted).await
            }
            Self::Undo { name, force } => {
                let undoing = client.call_as(id, Undo { name: name.clone(), force });
                let answer = terminal::with_progress(client, &name, undoing).await?;
                session.show::<Undo>(answer, |result| undone(&name, &result))
            }
            Self::Export(export) => export.run(&session).await,
            Self::Import(import) => import.run(&session).await,
            Self::List { all } => {
                let listed = client.all_as(id, ListBranches { all, ..ListBranches::default() }).await?;
                session.show::<ListBranches>(listed, list)
            }
        }
    }
}

/// Commits. If that takes sensitive changes and there is a terminal, it asks.
async fn commit(session: &Session, mut request: Commit) -> Result<Answer<CommitResult>> {
    let (Session { client, id, .. }, name) = (session, request.name.clone());
    let send = |request: Commit| terminal::with_progress(client, &name, client.call_as(id, request));
    let refusal = match send(request.clone()).await {
        Err(error) if error.is(Code::Sensitive) => error,
        answered => return answered,
    };
    let Some(terminal) = Terminal::take() else { return Err(refusal) };
    let changes = client.all(Changes { name: name.clone(), ..Changes::default() }).await?;
    show::warnings(&changes);
    let question = "Sensitive changes could run code outside the cell. Commit them? [y/N] ";
    if terminal.ask(question).await != Some(true) {
        return Err(refusal);
    }
    // Bind the commit to the changes that were shown.
    if request.digest.is_empty() {
        request.digest = changes.digest;
    }
    send(Commit { allow_sensitive: true, ..request }).await
}

fn committed(Commit { name, as_git_branch, .. }: &Commit, mut result: CommitResult) -> Result<()> {
    let changes = result.changes.take().unwrap_or_default();
    show::not_held(&changes.not_held);
    changes.handed_on.iter().map(show::handed_on_line).for_each(report::note);
    committed_lines(&result).into_iter().for_each(report::note);
    if result.remaining > 0 {
        note!("remaining: {}, on the branch {name}, which stays open", show::count(result.remaining, "path"));
    }
    match &**as_git_branch {
        "" => say!("committed {name}: {}", show::size(&changes)),
        git => {
            say!("committed {name} as the git branch {}: {}", show_line(git), show_line(&result.git_commit))
        }
    }
}

fn undone(name: &str, result: &UndoResult) -> Result<()> {
    merged_lines(result.merged.as_ref()).into_iter().for_each(report::note);
    match &*result.reopened {
        "" => {}
        same if same == name && result.replaced => {
            note!("the branch {name} is open again, in place of a newer one that held nothing");
        }
        same if same == name => note!("the branch {name} is open again"),
        other => note!("the branch is open again as {other}, since a newer one is called {name}"),
    }
    say!("undid {name}: {}", show::count(result.restored, "path"))
}

fn list(result: ListBranchesResult) -> Result<()> {
    let width = result.branches.iter().map(|branch| branch.name.len()).max().unwrap_or(0);
    result.branches.iter().try_for_each(|branch| {
        let (state, created) = (branch.state().name(), show::time(branch.created_ms / 1000));
        let pinned = match &*branch.forked_from {
            "" if branch.pinned => "  pinned".into(),
            "" => String::new(),
            origin => format!("  from {}", show_line(origin)),
        };
        let behind = match &*branch.behind {
            "" => String::new(),
            why => format!("  behind: {}", show_line(why)),
        };
        say!("{:<width$}  {state:<10}  {created}{pinned}{behind}", branch.name)
    })
}

//! `branch`: holding a workspace's writes, looking at them, and deciding.

use std::path::PathBuf;
use std::process::ExitCode;

use execd_client::Answer;
use execd_proto::text::show_line;
use execd_proto::*;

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
pub enum Verb {
    /// Make a branch, copying nothing. `--branch NAME` then acts in it
    Create {
        /// The new branch
        name: String,
    },
    /// List the paths that a branch added (A), modified (M) and deleted (D)
    #[command(after_help = "Examples:\n  execctl branch changes upgrade\n  \
        execctl branch changes upgrade --summary")]
    Changes {
        /// The branch
        name: String,
        /// Fold each ignored tree into one line, and show .git as the commits and refs that it gains
        #[arg(long)]
        summary: bool,
    },
    /// Print a branch's changes as a patch that `git apply` accepts
    #[command(after_help = "Examples:\n  execctl branch diff upgrade src\n  \
        execctl branch diff upgrade | git -C ../other apply")]
    Diff {
        /// The branch
        name: String,
        /// Only these files and directories
        paths: Vec<PathBuf>,
        /// Include .git and ignored files
        #[arg(long)]
        all: bool,
    },
    /// Kill a branch's commands and move its changes into the workspace, whole or not at all
    #[command(after_help = "Examples:\n  execctl branch commit upgrade\n  \
        execctl branch commit upgrade Cargo.toml Cargo.lock")]
    Commit {
        /// The branch
        name: String,
        /// Only these files and directories; the rest is thrown away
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
    },
    /// Kill a branch's commands and throw its changes away
    Abort {
        /// The branch
        name: String,
    },
    /// Take a branch's commit back, whole or not at all
    Undo {
        /// The branch
        name: String,
        /// Overwrite what changed in the workspace since the commit
        #[arg(long)]
        force: bool,
    },
    /// List the branches that wait for a decision, oldest first
    List {
        /// Include those that were decided
        #[arg(long)]
        all: bool,
    },
}

impl Verb {
    pub async fn run(self, session: Session) -> Result<ExitCode> {
        let Session { client, id, .. } = &session;
        let wire = |paths: Vec<PathBuf>| paths.iter().map(|path| session.path(path)).collect();
        match self {
            Self::Create { name } => {
                let created = |branch: Branch| {
                    show::not_held(&branch.not_held);
                    say!("created {}", branch.name)
                };
                session.perform(CreateBranch { name, pinned: false }, created).await
            }
            Self::Changes { name, summary } => {
                let answer = client.all_as(id, Changes { name, summary, ..Changes::default() }).await?;
                session.show::<Changes>(answer, |changes| {
                    report::out(show::changes(&changes))?;
                    show::warnings(&changes);
                    note!("digest: {}", show_line(&changes.digest));
                    Ok(())
                })
            }
            Self::Diff { name, paths, all } => {
                diff(&session, BranchDiff { name, paths: wire(paths), all, ..BranchDiff::default() }).await
            }
            Self::Commit { name, paths, digest, allow_sensitive, force } => {
                let (paths, digest) = (wire(paths), digest.unwrap_or_default());
                let request =
                    Commit { name: name.clone(), paths, digest, allow_sensitive, force, ..Commit::default() };
                session.show::<Commit>(commit(&session, request).await?, |committed| {
                    let changes = committed.changes.unwrap_or_default();
                    show::not_held(&changes.not_held);
                    if !committed.no_undo.is_empty() {
                        note!("no undo: {}", show_line(&committed.no_undo));
                    }
                    say!("committed {name}: {}", show::count(changes.total, "path"))
                })
            }
            Self::Abort { name } => {
                let abort = Abort { name: name.clone(), list_changes: false };
                session.perform(abort, |_| say!("aborted {name}")).await
            }
            Self::Undo { name, force } => {
                let undoing = client.call_as(id, Undo { name: name.clone(), force });
                session.show::<Undo>(terminal::with_progress(client, &name, undoing).await?, |undone| {
                    say!("undid {name}: {}", show::count(undone.restored, "path"))
                })
            }
            Self::List { all } => session.perform(ListBranches { all }, list).await,
        }
    }
}

async fn diff(session: &Session, diff: BranchDiff) -> Result<ExitCode> {
    let Session { client, id, .. } = session;
    if session.json {
        return session.show::<BranchDiff>(client.all_as(id, diff).await?, |_| Ok(()));
    }
    if rustix::termios::isatty(rustix::stdio::stdout()) {
        show::patch(client, diff, terminal::has_colour(rustix::stdio::stdout()), report::out).await?;
    } else {
        client.pages(id, diff, |page| report::out(page.result.patch)).await?;
    }
    Ok(ExitCode::SUCCESS)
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

fn list(result: ListBranchesResult) -> Result<()> {
    let width = result.branches.iter().map(|branch| branch.name.len()).max().unwrap_or(0);
    result.branches.iter().try_for_each(|branch| {
        let (state, created) = (branch.state().name(), show::time(branch.created_ms / 1000));
        say!("{:<width$}  {state:<10}  {created}", branch.name)
    })
}

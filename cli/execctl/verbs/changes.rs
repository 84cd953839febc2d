//! `branch changes` and `branch diff`: what a commit would land.

use std::path::PathBuf;
use std::process::ExitCode;

use execd_client::Answer;
use execd_client::find::Paged;
use execd_proto::text::show_line;
use execd_proto::{BranchDiff, BranchDiffResult, Changes, Result};
use rustix::stdio::stdout;
use rustix::termios::isatty;

use crate::pager::Pager;
use crate::session::Session;
use crate::{report, show, terminal};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  execctl branch changes upgrade\n  execctl branch changes upgrade --summary"
)]
pub struct List {
    /// The branch
    name: String,
    /// Fold each ignored tree into one line, and show .git as the commits and refs that it gains
    #[arg(long)]
    summary: bool,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  execctl branch diff upgrade src\n  execctl branch diff upgrade --stat\n  \
    execctl branch diff upgrade | git -C ../other apply"
)]
pub struct Diff {
    /// The branch
    name: String,
    /// Only these files and directories
    paths: Vec<PathBuf>,
    /// Include .git and ignored files
    #[arg(long)]
    all: bool,
    /// Print how many lines each file gains and loses, instead of the patch
    #[arg(long)]
    stat: bool,
    /// On a terminal, do not use $GIT_PAGER, $PAGER or less
    #[arg(long)]
    no_pager: bool,
}

impl List {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let list = Changes { name: self.name, summary: self.summary, ..Changes::default() };
        session.show::<Changes>(session.client.all_as(&session.id, list).await?, |changes| {
            report::out(show::changes(&changes))?;
            show::warnings(&changes);
            note!("digest: {}", show_line(&changes.digest));
            Ok(())
        })
    }
}

impl Diff {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let Self { name, paths, all, stat, no_pager } = self;
        let paths = paths.iter().map(|path| session.path(path)).collect();
        let diff = BranchDiff { name, paths, all, stat_only: stat, ..BranchDiff::default() };
        print_diff(session, diff, stat, no_pager).await
    }
}

/// Prints a branch's or a step's diff, and then what that leaves out. With `stat`, `diff` asks only for counts.
pub async fn print_diff<C: Paged<Result = BranchDiffResult>>(
    session: &Session,
    diff: C,
    stat: bool,
    no_pager: bool,
) -> Result<ExitCode> {
    let Session { client, id, .. } = session;
    if session.json {
        return session.show::<C>(client.all_as(id, diff).await?, |_| Ok(()));
    }
    let (on_terminal, mut left_out) = (isatty(stdout()), Vec::new());
    let mut pager = Pager::new(on_terminal && !no_pager);
    if stat {
        let whole = client.all_as(id, diff).await?.result;
        pager.write(&show::stats(&whole.files))?;
        left_out = whole.left_out;
    } else if on_terminal {
        left_out = show::patch(client, diff, terminal::has_colour(stdout()), |it| pager.write(it)).await?;
    } else {
        let print = |page: Answer<BranchDiffResult>| {
            left_out.extend(page.result.left_out);
            report::out(page.result.patch)
        };
        client.pages(id, diff, print).await?;
    }
    pager.finish(&show::left_out(&left_out)).map(|()| ExitCode::SUCCESS)
}

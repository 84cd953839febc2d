//! Verbs that show the git repository.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use execd_proto::text::{show_line, show_path, show_text};
use execd_proto::*;

use crate::session::Session;
use crate::{report, show};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Show the repository's status, diff or log, without locking it
    #[command(subcommand)]
    Repo(View),
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum View {
    /// List what is staged, changed or untracked, in git's short form
    #[command(after_help = "Examples:\n  execctl repo status\n  execctl repo status --json src")]
    Status {
        /// Only these files and directories
        paths: Vec<PathBuf>,
    },
    /// Show the changes that are not staged, or compare other versions
    #[command(after_help = "Examples:\n  execctl repo diff --staged\n  \
        execctl repo diff --from main --to HEAD --stat src")]
    Diff {
        /// Only these files and directories
        paths: Vec<PathBuf>,
        /// Show what is staged
        #[arg(long, alias = "cached", conflicts_with = "to")]
        staged: bool,
        /// Start at this revision
        #[arg(long, value_name = "REVISION")]
        from: Option<String>,
        /// End at this revision, not at the working tree
        #[arg(long, value_name = "REVISION", requires = "from")]
        to: Option<String>,
        /// Show N lines of context [default: 3]
        #[arg(short = 'U', long, value_name = "N")]
        context: Option<u32>,
        /// Show only the lines added and removed in each file
        #[arg(long)]
        stat: bool,
    },
    /// List commits, newest first
    #[command(after_help = "Examples:\n  execctl repo log -n 5\n  execctl repo log main..HEAD -- src")]
    Log {
        /// A revision or a range [default: HEAD]
        revision: Option<String>,
        /// Only commits that change these files and directories
        #[arg(last = true)]
        paths: Vec<PathBuf>,
        /// Show at most N commits [default: 20]
        #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        limit: Option<u32>,
        /// Pass over N commits first
        #[arg(long, value_name = "N", default_value_t = 0)]
        skip: u32,
    },
}

impl Verb {
    pub async fn run(self, session: Session) -> Result<ExitCode> {
        let Self::Repo(view) = self;
        refuse_in_nested_repository(&session).await?;
        let wire = |paths: Vec<PathBuf>| paths.iter().map(|path| session.path(path)).collect();
        match view {
            View::Status { paths } => {
                status(&session, RepoStatus { paths: wire(paths), ..Default::default() }).await
            }
            View::Diff { paths, staged, from, to, context, stat: stat_only } => {
                let (from, to, paths) = (from.unwrap_or_default(), to.unwrap_or_default(), wire(paths));
                diff(&session, RepoDiff { staged, from, to, paths, context, stat_only, ..Default::default() })
                    .await
            }
            View::Log { revision, paths, limit, skip } => {
                let (revision, limit) = (revision.unwrap_or_default(), limit.unwrap_or_default());
                log(&session, RepoLog { revision, paths: wire(paths), limit, skip, ..Default::default() })
                    .await
            }
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

/// These verbs show the repository at the workspace's top, which git would not in a submodule.
async fn refuse_in_nested_repository(session: &Session) -> Result<()> {
    let depth = session.client.subdirectory().depth();
    for path in (0..depth).map(|up| "../".repeat(up) + ".git") {
        if session.client.call(Stat { path, ..Stat::default() }).await.is_ok() {
            let message = "this directory is in another repository than the workspace's own";
            return Err(Error::invalid(
                message,
                "Use `execctl git` for this one, or go to the workspace's top.",
            ));
        }
    }
    Ok(())
}

async fn status(session: &Session, status: RepoStatus) -> Result<()> {
    let (mut first, mut truncated) = (true, false);
    let print = |page: RepoStatusResult, text: &mut String| {
        truncated |= page.truncated;
        if std::mem::take(&mut first) {
            writeln!(text, "## {}", show_line(&branch(&page)))?;
        }
        page.entries.iter().try_for_each(|entry| writeln!(text, "{}", show::status(entry)))
    };
    session.print_pages(status, print).await?;
    note_truncated(truncated);
    Ok(())
}

fn branch(status: &RepoStatusResult) -> String {
    let RepoStatusResult { branch, head, upstream, ahead, behind, .. } = status;
    let name = match (&**branch, &**head, &**upstream) {
        ("", _, _) => "HEAD (no branch)".into(),
        (_, "", _) => format!("No commits yet on {branch}"),
        (_, _, "") => branch.clone(),
        _ => format!("{branch}...{upstream}"),
    };
    match (ahead, behind) {
        (0, 0) => name,
        (_, 0) => format!("{name} [ahead {ahead}]"),
        (0, _) => format!("{name} [behind {behind}]"),
        _ => format!("{name} [ahead {ahead}, behind {behind}]"),
    }
}

async fn diff(session: &Session, diff: RepoDiff) -> Result<()> {
    let (stat_only, mut unmatched, mut truncated) = (diff.stat_only, diff.paths.clone(), false);
    let print = |page: RepoDiffResult, text: &mut String| {
        unmatched.retain(|_| page.files.is_empty());
        truncated |= page.truncated;
        page.files.iter().try_for_each(|file| match stat_only {
            true => writeln!(text, "{}", show::stat(file)),
            false => text.write_str(&show_text(&String::from_utf8_lossy(&file.patch))),
        })
    };
    session.print_pages(diff, print).await?;
    note_truncated(truncated);
    // Git would have taken `HEAD` for a revision, so silence would read as "no changes".
    for path in unmatched.into_iter().filter(|_| !session.json) {
        let stat = session.client.call(Stat { path: path.clone(), ..Stat::default() }).await;
        if stat.is_err_and(|error| error.is(Code::NotFound)) {
            note!("note: there is no path {}; name a revision with --from", show_path(&path));
        }
    }
    Ok(())
}

async fn log(session: &Session, log: RepoLog) -> Result<()> {
    let (mut passed, mut more) = (u64::from(log.skip), false);
    let print = |page: RepoLogResult, text: &mut String| {
        more |= page.more;
        passed += page.commits.len() as u64;
        page.commits.into_iter().try_for_each(|commit| {
            let (author, subject) = (commit.author.unwrap_or_default(), commit.message.lines().next());
            let local = show::time(author.time.saturating_add(i64::from(author.offset_minutes) * 60));
            let (day, _) = local.split_once('T').unwrap_or_default();
            let line = format!("{:.12} {day} {}: {}", commit.id, author.name, subject.unwrap_or_default());
            writeln!(text, "{}", show_line(&line))
        })
    };
    session.print_pages(log, print).await?;
    if more {
        note!("older commits follow; --skip {passed} shows them");
    }
    Ok(())
}

fn note_truncated(truncated: bool) {
    if truncated {
        report::note("the answer is too long, and its end is missing; name fewer paths");
    }
}

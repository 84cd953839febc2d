//! `history`, `checkpoint` and `rewind`: the steps that changed a workspace or a branch, and going back to one.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;
use execd_proto::text::{shell_word, show_line, show_path};
use execd_proto::{Checkpoint, DropHistory, Error, History, Result, Rewind, StepDiff};
use rustix::stdio::stdout;
use rustix::termios::isatty;

use super::changes::print_diff;
use crate::pager::Pager;
use crate::session::Session;
use crate::{report, show};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// List the steps that changed files, newest first, or print one step's diff
    #[command(disable_help_subcommand = true)]
    #[command(after_help = "Examples:
  execctl --branch upgrade history
  execctl history -n 5
  execctl history 3f9a1c2e --stat
  execctl history drop .env

History is on for named branches, for `mcp`, and with --history.")]
    History {
        #[command(subcommand)]
        purge: Option<Purge>,
        /// Print this step's diff: a checkpoint's name, or a step's id or the start of one
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        point: Option<String>,
        /// List only the newest N steps
        #[arg(short = 'n', value_name = "N", conflicts_with = "point")]
        #[arg(value_parser = clap::value_parser!(u32).range(1..))]
        limit: Option<u32>,
        /// Print how many lines each file gains and loses, instead of the patch
        #[arg(long, requires = "point")]
        stat: bool,
        /// Include ignored files in the diff
        #[arg(long, requires = "point")]
        all: bool,
        /// On a terminal, do not use $GIT_PAGER, $PAGER or less
        #[arg(long)]
        no_pager: bool,
    },
    /// Name the present state and keep it, for `rewind` and for forks. Prints the name
    #[command(
        after_help = "Examples:\n  execctl checkpoint tests-pass\n  execctl checkpoint --delete tests-pass"
    )]
    Checkpoint {
        /// Its name [default: the next of c1, c2 and so on]
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: Option<String>,
        /// Take the name away, so that its step ages like any other
        #[arg(long, requires = "name")]
        delete: bool,
    },
    /// Take back what actions did to files since a point, whole or not at all. Commands go on running
    #[command(override_usage = "execctl rewind [OPTIONS] <POINT|--before <ID>>")]
    #[command(after_help = "Examples:
  execctl rewind tests-pass
  execctl rewind --before 3f9a1c2e --dry-run

What you changed between actions is left alone. A rewind is a step, and can itself be rewound.")]
    Rewind {
        /// A checkpoint's name, or a step's id or the start of one, for the state after that step
        #[arg(required_unless_present = "before", value_parser = NonEmptyStringValueParser::new())]
        point: Option<String>,
        /// Go back to the state before this step
        #[arg(long, value_name = "ID", conflicts_with = "point", allow_hyphen_values = true)]
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        before: Option<String>,
        /// Say what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Overwrite your own changes where they overlap
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Purge {
    /// Purge a path, and all beneath it, from every step, and never capture it again
    #[command(
        after_help = "Examples:\n  execctl history drop .env\n  execctl --branch upgrade history drop data"
    )]
    Drop {
        /// The file or directory, which itself is left as it is
        path: PathBuf,
    },
}

impl Verb {
    pub async fn run(self, session: Session) -> Result<ExitCode> {
        match self {
            Self::History { purge: Some(Purge::Drop { path }), point: None, limit: None, .. } => {
                let path = session.path(&path);
                let dropping = session.perform(DropHistory { path: path.clone() }, |dropped| {
                    let (steps, freed) = (dropped.steps, show::count(dropped.freed_bytes, "byte"));
                    say!(
                        "dropped {} from {}, which frees {freed}",
                        show_path(&path),
                        show::count(steps, "step")
                    )
                });
                dropping.await
            }
            Self::History { purge: Some(_), .. } => {
                Err(Error::invalid("a path is dropped from every step", "Give only `history drop PATH`."))
            }
            Self::History { point: Some(point), stat, all, no_pager, .. } => {
                let diff = StepDiff { point, all, stat_only: stat, ..StepDiff::default() };
                print_diff(&session, diff, stat, no_pager).await
            }
            Self::History { limit, no_pager, .. } => list(&session, limit.unwrap_or(0), no_pager).await,
            Self::Checkpoint { name, delete } => {
                let name = name.unwrap_or_default();
                let naming =
                    session.perform(Checkpoint { name: name.clone(), delete }, |step| match delete {
                        true => say!("deleted the checkpoint {}", show_line(&name)),
                        false => report::line(show_line(&step.checkpoint)),
                    });
                naming.await
            }
            Self::Rewind { point, before, dry_run, force } => {
                let (before, point) = (before.is_some(), before.or(point).unwrap_or_default());
                rewind(&session, Rewind { point, before, dry_run, force }).await
            }
        }
    }
}

async fn list(session: &Session, limit: u32, no_pager: bool) -> Result<ExitCode> {
    let answer = session.client.history_as(&session.id, History { limit, ..History::default() }).await?;
    session.show::<History>(answer, |history| {
        let mut pager = Pager::new(isatty(stdout()) && !no_pager);
        pager.write(&lines(history.steps.iter().map(show::step)))?;
        pager.finish(&lines(show::not_covered_lines(&history)))
    })
}

async fn rewind(session: &Session, rewind: Rewind) -> Result<ExitCode> {
    let rewinding = session.perform(rewind.clone(), |result| {
        let changes = result.changes.clone().unwrap_or_default();
        report::out(lines(show::change_lines(&changes)))?;
        show::rewind_notes(&result).into_iter().for_each(report::note);
        report::line(show::rewound(&rewind, &result))?;
        if !rewind.dry_run && changes.total > 0 {
            let branch = match session.client.branch() {
                "" => String::new(),
                name => format!(" --branch {name}"),
            };
            let id = shell_word(&session.id);
            note!("to take this back: {}{branch} rewind --before {id}", session.invocation);
        }
        Ok(())
    });
    rewinding.await
}

fn lines(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| line + "\n").collect()
}

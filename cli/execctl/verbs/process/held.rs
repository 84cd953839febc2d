//! A `run` whose changes are held in a branch of its own: `--dry-run`, `--atomic`, `--defer` and `--review`.

use std::cell::Cell;
use std::process::ExitCode;

use execd_client::Answer;
use execd_client::branch::{Disposition, Held, Plan};
use execd_proto::ending::How;
use execd_proto::text::decode_path;
use execd_proto::{BranchDiff, BranchState, Changes, ChangesResult, Code, Error};
use execd_proto::{Exec, ExecResult, NotCommitted, Result};
use rustix::process::Signal;

use super::console::Signals;
use super::exit::{by_signal, exit_as};
use crate::session::Session;
use crate::terminal::{self, Terminal};
use crate::{report, show};

/// So many fit a frame, however long and however quoted.
const PATHS_IN_A_REQUEST: usize = 7;

#[derive(clap::Args)]
#[command(next_help_heading = "Holding the command's changes")]
#[command(group = clap::ArgGroup::new("disposition").conflicts_with("detach"))]
pub struct Holding {
    /// List what the command changed, and throw that away
    #[arg(long, group = "disposition")]
    dry_run: bool,
    /// Show what the command changed, and ask whether to commit it. Without a terminal, keep it in a branch
    #[arg(long, group = "disposition")]
    review: bool,
    /// Commit what the command changed if it succeeds, and throw that away if it fails
    #[arg(long, group = "disposition")]
    atomic: bool,
    /// Keep what the command changed in this new branch
    #[arg(long, value_name = "BRANCH", group = "disposition")]
    defer: Option<String>,
    /// With --atomic, commit changes that could run code outside the cell, such as git hooks
    #[arg(long, requires = "disposition", conflicts_with_all = ["dry_run", "review", "defer"])]
    allow_sensitive: bool,
}

impl Holding {
    /// Makes the run's branch, if a flag asks for one.
    pub async fn begin<'a>(self, session: &'a Session) -> Result<Option<HeldRun<'a>>> {
        use Disposition::{Abort, Commit, Keep};
        let plan = match self {
            Self { dry_run: true, .. } => Plan::new(Abort, Abort),
            Self { atomic: true, allow_sensitive, .. } => {
                Plan { allow_sensitive, ..Plan::new(Commit, Abort) }
            }
            // Only a yes commits, and the question names what is sensitive.
            Self { review: true, .. } => Plan { allow_sensitive: true, ..Plan::new(Keep, Keep) },
            Self { defer: name @ Some(_), .. } => Plan { name, ..Plan::new(Keep, Keep) },
            _ => return Ok(None),
        };
        if session.in_branch {
            let next =
                "Leave out --branch, or run the command in that branch and decide the branch as a whole.";
            return Err(Error::invalid("a run in a branch cannot have a branch of its own", next));
        }
        Ok(Some(HeldRun {
            held: session.client.hold(&session.id, plan).await?,
            session,
            review: self.review,
            shown: Cell::new(false),
        }))
    }
}

pub struct HeldRun<'a> {
    pub held: Held,
    session: &'a Session,
    review: bool,
    /// A review has shown the changes.
    shown: Cell<bool>,
}

impl HeldRun<'_> {
    /// Deals with a command that was not followed to its end.
    pub async fn cut_short(&self, how: Result<ExitCode>) -> Result<ExitCode> {
        match how {
            Ok(code) => {
                self.say_kept();
                Ok(code)
            }
            Err(error) if self.held.withdraw(&error).await || error.is(Code::IdConflict) => Err(error),
            Err(error) => Err(self.naming_branch(error)),
        }
    }

    /// Decides the branch of a command that has ended, and reports.
    pub async fn finish(&self, mut answer: Answer<ExecResult>, signals: &mut Signals) -> Result<ExitCode> {
        let (Held { client, name, .. }, result) = (&self.held, &mut answer.result);
        let deciding = async {
            match self.review {
                true => self.review(result).await,
                false => terminal::with_progress(client, name, self.held.settle(result)).await,
            }
        };
        tokio::select! {
            biased;
            signal = interruption(signals) => {
                let execctl = &self.session.invocation;
                let next = format!("`{execctl} branch list --all` shows what became of {name}");
                report::note(format_args!("\nexecctl: interrupted; {next}"));
                return Ok(by_signal(signal));
            }
            decided = deciding => decided.map_err(|error| self.naming_branch(error))?,
        }
        let is_kept = answer.result.branch.as_ref().is_some_and(|branch| branch.state() == BranchState::Open);
        if let Some(refusal) = answer.result.not_committed.as_mut().filter(|_| is_kept) {
            let is = |code: Code| refusal.code == code.as_str();
            refusal.next = match () {
                _ if is(Code::Sensitive) => self.way_on(" --allow-sensitive"),
                // Without a path it is the branch that has changed, and not the workspace.
                _ if is(Code::Conflict) && refusal.details.contains_key("path") => self.way_on(" --force"),
                _ if is(Code::Conflict) || is(Code::Busy) => self.way_on(""),
                _ => format!("{} The changes are kept in the branch {name}.", refusal.next),
            };
        }
        let (ending, refusal) = (answer.result.ending.clone(), answer.result.not_committed.clone());
        self.session.show::<Exec>(answer, |result| {
            self.report(&result);
            Ok(())
        })?;
        let Some(refusal) = refusal else { return exit_as(ending.as_ref()) };
        let NotCommitted { code, message, next, .. } = refusal;
        report::refusal(&Error { code, message, next, ..Error::default() });
        Ok(125.into())
    }

    async fn review(&self, result: &mut ExecResult) -> Result<()> {
        let Held { client, name, .. } = &self.held;
        self.held.stop().await;
        let read = self.held.changes().await;
        let disposition = match &read {
            Ok(changes) if changes.total == 0 => Disposition::Abort,
            Ok(changes) => self.ask(changes, result).await?,
            Err(_) => Disposition::Keep,
        };
        terminal::with_progress(client, name, self.held.decide(disposition, read, result)).await
    }

    async fn ask(&self, changes: &ChangesResult, result: &ExecResult) -> Result<Disposition> {
        let (client, name) = (&self.held.client, self.held.name.clone());
        let terminal = Terminal::take();
        if terminal.is_none() && self.session.json {
            return Ok(Disposition::Keep);
        }
        if terminal.is_some() {
            // The command may have left an escape sequence open, or text invisible or garbled.
            terminal::write("\x18\x0f\x1b(B\x1b[m\n");
        }
        let summary = client.all(Changes { name: name.clone(), summary: true, ..Changes::default() }).await?;
        terminal::write(&(show::changes(&summary) + "\n"));
        let colour = terminal::has_colour(rustix::stdio::stderr());
        let print = |text: String| {
            terminal::write(&text);
            Ok(())
        };
        let diff = |paths: &[String]| BranchDiff {
            name: name.clone(),
            paths: paths.into(),
            ..BranchDiff::default()
        };
        show::patch(client, diff(&[]), colour, print).await?;
        // A yes covers these too, and a diff has them only by name.
        for paths in sensitive_in_git(changes).chunks(PATHS_IN_A_REQUEST) {
            show::patch(client, diff(paths), colour, print).await?;
        }
        show::warnings(changes);
        self.shown.set(true);

        let Some(terminal) = terminal else { return Ok(Disposition::Keep) };
        let succeeded = result.ending.as_ref().is_some_and(|ending| ending.how == Some(How::ExitCode(0)));
        let failed = if succeeded { "" } else { "The command failed. " };
        let sensitive = match changes.sensitive {
            0 => String::new(),
            count => format!(", {count} of them sensitive"),
        };
        let paths = show::count(changes.total, "path");
        let question = format!("{failed}Commit {paths}{sensitive}? [y]es, [n]o, or Enter to decide later: ");
        terminal.discard_input();
        Ok(match terminal.ask(&question).await {
            Some(true) => Disposition::Commit,
            Some(false) => Disposition::Abort,
            None => Disposition::Keep,
        })
    }

    fn report(&self, result: &ExecResult) {
        let (branch, name) = (result.branch.clone().unwrap_or_default(), &self.held.name);
        match &result.changes {
            Some(changes) if self.review && changes.total == 0 => {
                show::not_held(&changes.not_held);
                return report::note("execctl: the command changed nothing");
            }
            Some(_) if self.shown.get() => {}
            Some(changes) => {
                terminal::write(&show::changes(changes));
                match changes.total.saturating_sub(changes.changes.len() as u64) {
                    0 => {}
                    more => report::note(format_args!(
                        "execctl: and {} that the record leaves out",
                        show::count(more, "path")
                    )),
                }
                show::warnings(changes);
            }
            None => {
                report::note("execctl: the branch was decided by another call, so its changes are not listed")
            }
        }
        match branch.state() {
            _ if result.not_committed.is_some() => {}
            BranchState::Open => self.say_kept(),
            // That is what a dry run is for.
            BranchState::Aborted if self.held.plan.on_success == Disposition::Abort => {}
            _ => report::note(format_args!("execctl: {} {name}", show::state(&branch))),
        }
    }

    fn say_kept(&self) {
        let next = self.way_on("");
        report::note(format_args!(
            "execctl: the changes are kept in the branch {}\nnext: {next}",
            self.held.name
        ));
    }

    /// How to go on with a branch that was kept, whose commit needs `flag`.
    fn way_on(&self, flag: &str) -> String {
        let (execctl, name) = (&self.session.invocation, &self.held.name);
        format!(
            "Look with `{execctl} branch diff {name}`, then run `{execctl} branch commit {name}{flag}` \
            or `{execctl} branch abort {name}`."
        )
    }

    fn naming_branch(&self, error: Error) -> Error {
        let name = &self.held.name;
        let message = format!("{} (the run's branch is {name})", error.message);
        Error { message, ..error }.with_detail("branch", name)
    }
}

fn sensitive_in_git(changes: &ChangesResult) -> Vec<String> {
    let in_git = |path: &[u8]| path.split(|byte| *byte == b'/').any(|name| name == b".git");
    let files = changes.changes.iter().filter(|it| !it.sensitive.is_empty() && !it.directory);
    files
        .filter(|it| decode_path(&it.path).is_some_and(|path| in_git(&path)))
        .map(|it| it.path.clone())
        .collect()
}

async fn interruption(signals: &mut Signals) -> Signal {
    loop {
        match signals.next().await {
            Signal::WINCH => {}
            signal => return signal,
        }
    }
}

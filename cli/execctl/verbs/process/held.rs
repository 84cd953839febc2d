//! A `run` whose changes are held in a branch of its own: `--dry-run`, `--atomic`, `--defer` and `--review`.

use std::process::ExitCode;

use execd_client::Answer;
use execd_client::branch::{Disposition, Plan, committed_lines};
use execd_proto::{BranchState, Changes, Code, Error, Exec, ExecResult, NotCommitted, Result, RunHeld};

use super::console::Signals;
use super::exit::{by_signal, exit_as};
use super::follow::{Attachment, Followed, follow};
use super::review::review;
use super::stdio;
use crate::session::Session;
use crate::{report, show, terminal};

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Holding the command's changes")]
#[command(group = clap::ArgGroup::new("disposition").conflicts_with("detach"))]
pub struct HoldFlags {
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

impl HoldFlags {
    /// `None` if no flag asks for a branch.
    pub fn plan(self) -> Result<Option<Plan>> {
        use Disposition::{Abort, Commit, Keep, Review};
        Ok(Some(match self {
            Self { dry_run: true, .. } => Plan::new(Abort, Abort),
            Self { atomic: true, allow_sensitive, .. } => {
                Plan { allow_sensitive, ..Plan::new(Commit, Abort) }
            }
            Self { review: true, .. } => Plan::new(Review, Review),
            // To the host, an empty name is none.
            Self { defer: Some(name), .. } if name.is_empty() => {
                return Err(Error::invalid("--defer names no branch", "Give the new branch a name."));
            }
            Self { defer: name @ Some(_), .. } => Plan { name, ..Plan::new(Keep, Keep) },
            _ => return Ok(None),
        }))
    }
}

pub async fn run(session: &Session, action: RunHeld, attachment: Attachment<'_>) -> Result<ExitCode> {
    let run = HeldRun { session, name: action.branch_name(&session.id), disposition: action.on_success() };
    let (keeps, mut signals) = (action.on_success() != Disposition::Abort, Signals::catch()?);
    let following = follow(session, action, attachment, &mut signals);
    let running = match terminal::with_creation_progress(&session.client, &run.name, following).await? {
        Followed::Read(running) => running,
        Followed::Left(code) => {
            if keeps || session.id_given {
                run.say_interrupted();
            }
            return Ok(code);
        }
    };
    let deciding = async {
        let mut answer = terminal::with_progress(&session.client, &run.name, running.finish()).await?;
        super::denied::report(session, &answer.result.denied, answer.result.ending.as_ref());
        let shown = run.disposition == Disposition::Review && review(session, &mut answer.result).await?;
        Ok::<_, Error>((answer, shown))
    };
    run.conclude(deciding, &mut signals).await
}

/// Ends a command that has run in the named branch of `answer`. A person at the terminal gets the review, and for anybody
/// else the changes are listed and kept.
pub async fn review_or_keep(
    session: &Session,
    mut answer: Answer<ExecResult>,
    signals: &mut Signals,
) -> Result<ExitCode> {
    let branch = answer.result.branch.clone().unwrap_or_default();
    let (is_open, name) = (branch.state() == BranchState::Open, branch.name);
    let run = HeldRun { session, name, disposition: Disposition::Review };
    let deciding = async {
        let shown = stdio::can_answer() && review(session, &mut answer.result).await?;
        if is_open && !shown {
            let summary = Changes { name: run.name.clone(), summary: true, ..Changes::default() };
            answer.result.changes = Some(session.client.all(summary).await?);
        }
        Ok((answer, shown))
    };
    run.conclude(deciding, signals).await
}

/// Says how to decide about a branch later.
pub fn say_kept(session: &Session, name: &str) {
    HeldRun { session, name: name.into(), disposition: Disposition::Keep }.say_kept();
}

struct HeldRun<'a> {
    session: &'a Session,
    name: String,
    /// If the command succeeds.
    disposition: Disposition,
}

impl HeldRun<'_> {
    /// Waits for the decision, unless a signal comes first, and reports it.
    async fn conclude(
        &self,
        deciding: impl Future<Output = Result<(Answer<ExecResult>, bool)>>,
        signals: &mut Signals,
    ) -> Result<ExitCode> {
        tokio::select! {
            biased;
            signal = signals.interruption() => {
                report::note("");
                self.say_interrupted();
                Ok(by_signal(signal))
            }
            decided = deciding => decided.and_then(|(answer, shown)| self.finish(answer, shown)),
        }
    }

    /// Reports a run that is decided. A review may have `shown` its changes already.
    fn finish(&self, mut answer: Answer<ExecResult>, shown: bool) -> Result<ExitCode> {
        let name = &self.name;
        let is_kept = answer.result.branch.as_ref().is_some_and(|branch| branch.state() == BranchState::Open);
        if let Some(refusal) = answer.result.not_committed.as_mut().filter(|_| is_kept) {
            let is = |code: Code| refusal.code == code.as_str();
            refusal.next = if is(Code::Sensitive) {
                self.next_steps(" --allow-sensitive")
            } else if is(Code::Conflict) && refusal.details.contains_key("path") {
                self.next_steps(" --force")
            } else if is(Code::Conflict) || is(Code::Busy) {
                // A conflict with no path means that the branch's digest changed, which --force does not override.
                self.next_steps("")
            } else {
                format!("{} The changes are kept in the branch {name}.", refusal.next)
            };
        }
        let (ending, refusal) = (answer.result.ending.clone(), answer.result.not_committed.clone());
        report::answer::<Exec>(self.session.json, answer, |result| {
            self.report(&result, shown);
            Ok(())
        })?;
        let Some(refusal) = refusal else { return exit_as(ending.as_ref()) };
        let NotCommitted { code, message, next, details } = refusal;
        report::refusal(&Error { code, message, next, details, ..Error::default() });
        Ok(125.into())
    }

    fn report(&self, result: &ExecResult, shown: bool) {
        let (branch, name) = (result.branch.clone().unwrap_or_default(), &self.name);
        match &result.changes {
            Some(changes) if self.disposition == Disposition::Review && changes.is_empty() => {
                show::not_held(&changes.not_held);
                return report::note("execctl: the command changed nothing");
            }
            Some(_) if shown => {}
            Some(changes) => {
                terminal::write(&show::changes(changes));
                let listed = changes.changes.iter().map(|it| it.folded.max(1));
                match listed.fold(changes.total, u64::saturating_sub) {
                    0 => {}
                    more => note!("execctl: and {} that the record leaves out", show::count(more, "path")),
                }
                show::warnings(changes);
            }
            None => {
                report::note("execctl: the branch was decided by another call, so its changes are not listed")
            }
        }
        result.committed.iter().flat_map(committed_lines).for_each(report::note);
        match branch.state() {
            _ if result.not_committed.is_some() => {}
            BranchState::Open => self.say_kept(),
            // A dry run always aborts, so that goes unsaid.
            BranchState::Aborted if self.disposition == Disposition::Abort => {}
            _ => note!("execctl: {} {name}", branch.state().name()),
        }
    }

    fn say_kept(&self) {
        let next = self.next_steps("");
        note!("execctl: the changes are kept in the branch {}\nnext: {next}", self.name);
    }

    /// How to go on with a branch that was kept, whose commit needs `flag`.
    fn next_steps(&self, flag: &str) -> String {
        let (execctl, name) = (&self.session.invocation, &self.name);
        format!(
            "Look with `{execctl} branch diff {name}`, then run `{execctl} branch commit {name}{flag}` \
            or `{execctl} branch abort {name}`."
        )
    }

    fn say_interrupted(&self) {
        let (execctl, name) = (&self.session.invocation, &self.name);
        note!("execctl: interrupted; `{execctl} branch list --all` shows what became of {name}");
    }
}

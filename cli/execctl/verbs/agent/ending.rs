//! What becomes of an agent's branch once the agent has ended.

use std::process::ExitCode;

use execd_client::Answer;
use execd_proto::text::show_line;
use execd_proto::*;

use super::place::Place;
use crate::verbs::process::console::Signals;
use crate::verbs::process::exit::exit_as;
use crate::verbs::process::held;

pub enum Ran {
    Ended(Box<Answer<ExecResult>>),
    /// The user was interrupted first, and execctl exits with this code.
    Left(ExitCode),
}

/// Says what the agent has left, and has the user decide about it.
pub async fn conclude(
    agent: &str,
    place: &mut Place,
    ran: Result<Ran>,
    signals: &mut Signals,
) -> Result<ExitCode> {
    let exit = |ran| match ran {
        Ran::Ended(answer) => exit_as(answer.result.ending.as_ref()),
        Ran::Left(code) => Ok(code),
    };
    let Place { session, branch: Some(Branch { name, incarnation, .. }), is_made_by_user, .. } = place else {
        return exit(ran?);
    };
    session.client = session.client.in_branch("", "");
    let client = &session.client;
    let branch = match client.call(ShowBranch { name: name.clone() }).await {
        Ok(branch) if branch.incarnation == *incarnation && branch.state() == BranchState::Open => branch,
        // A branch outlasts its host.
        Err(error) if error.is(Code::Disconnected) => {
            held::say_kept(session, name);
            let next = "Start the agent again; it goes on with that branch.";
            return exit(ran.map_err(|error| Error { next: next.into(), ..error })?);
        }
        Err(error) => return Err(error),
        Ok(_) => {
            note!("execctl: the branch {name} was decided by another call");
            return exit(ran?);
        }
    };
    let changes = client.call(Changes { name: name.clone(), summary: true, ..Changes::default() }).await;
    if changes.as_ref().is_ok_and(holds_no_work) {
        if !*is_made_by_user {
            client.call(Abort { name: name.clone(), list_changes: true }).await?;
        }
        if ran.is_ok() {
            note!("execctl: {} changed nothing", show_line(agent));
        }
        return exit(ran?);
    }
    match ran {
        Ok(Ran::Ended(mut answer)) => {
            answer.result.branch = Some(branch);
            held::review_or_keep(session, *answer, signals).await
        }
        other => {
            held::say_kept(session, name);
            exit(other?)
        }
    }
}

/// An agent may write in the home's cache just by starting.
fn holds_no_work(changes: &ChangesResult) -> bool {
    let cache = std::env::home_dir().unwrap_or_default().join(".cache");
    let is_cached =
        |change: &PathChange| path::from_wire(&change.path).is_some_and(|it| it.starts_with(&cache));
    changes.total == 0 && changes.hidden == 0 && changes.handed_on.iter().all(is_cached)
}

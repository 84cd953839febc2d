//! Each branch has commands of its own. This points a caller who looks in one place to the others.

use execd_proto::text::show_line;
use execd_proto::{Code, Error, ListBranches, Ps, PsResult};
use futures_util::future::join_all;

use crate::session::Session;
use crate::show;

/// How many branches are asked.
const ASKED: usize = 32;
/// How many of them are named.
const NAMED: usize = 5;

/// Says where else commands run, and how to use `verb` there.
pub async fn note_running(session: &Session, verb: &str) {
    let all = ask(session, Ps::default()).await;
    let mut busy = all.iter().filter(|(_, ps)| !ps.commands.is_empty());
    for (branch, ps) in busy.by_ref().take(NAMED) {
        let (commands, place) = (show::count(ps.commands.len() as u64, "command"), place(branch));
        let first = ps.commands.first().map(|it| show_line(&it.line)).unwrap_or_default();
        note!("execctl: {place} has {commands} ({first:.60}): `{} {verb}`", invocation(session, branch));
    }
    if busy.next().is_some() {
        note!("execctl: more branches have commands");
    }
}

/// Adds to the error about a command that was not found where it is.
pub async fn point_to(session: &Session, command: &str, error: Error) -> Error {
    if !error.is(Code::NotFound) {
        return error;
    }
    match ask(session, Ps { command: command.into(), ..Ps::default() }).await.first() {
        Some((branch, _)) => {
            let next = format!("It is in {}: start with `{}`.", place(branch), invocation(session, branch));
            Error { next, ..error }
        }
        None => error,
    }
}

/// The answers of the workspace and its live branches, by branch, without the session's own.
async fn ask(session: &Session, ps: Ps) -> Vec<(String, PsResult)> {
    let workspace = session.client.in_branch("", "");
    let branches = workspace.all(ListBranches::default()).await.unwrap_or_default().branches;
    let live = branches.into_iter().filter(|it| it.pid != 0).map(|it| it.name).take(ASKED);
    let others = [String::new()].into_iter().chain(live).filter(|name| name != session.client.branch());
    let answers = others.map(async |name| {
        let listed = workspace.in_branch(&name, "").call(ps.clone()).await;
        Some((name, listed.ok()?))
    });
    join_all(answers).await.into_iter().flatten().collect()
}

fn place(branch: &str) -> String {
    if branch.is_empty() { "the workspace itself".into() } else { format!("the branch {branch}") }
}

fn invocation(session: &Session, branch: &str) -> String {
    let flag = if branch.is_empty() { "" } else { " --branch " };
    format!("{}{flag}{branch}", session.invocation)
}

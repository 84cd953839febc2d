//! The question that ends `run --review`: the changes, and whether to commit them.

use std::collections::HashSet;

use execd_proto::left_out::Reason;
use execd_proto::text::decode_path;
use execd_proto::*;

use crate::session::Session;
use crate::show;
use crate::terminal::{self, Terminal};

/// This many paths fit a frame even at the greatest length with every byte escaped.
const PATHS_IN_A_REQUEST: usize = 7;

/// If the run's branch is open, shows it, asks, and commits or aborts. Returns whether it showed the changes.
pub async fn review(session: &Session, result: &mut ExecResult) -> Result<bool> {
    let open = result.branch.as_ref().filter(|branch| branch.state() == BranchState::Open);
    let Some(Branch { name, incarnation, .. }) = open.cloned() else { return Ok(false) };
    let client = &session.client;
    // A replay's list may be out of date, and the commit is bound to what is shown.
    let changes =
        &*result.changes.insert(client.all(Changes { name: name.clone(), ..Changes::default() }).await?);
    let terminal = Terminal::take();
    if terminal.is_none() && session.json {
        return Ok(false);
    }
    if terminal.is_some() {
        // The command may have left an escape sequence open, or text invisible or garbled.
        terminal::write("\x18\x0f\x1b(B\x1b[m\n");
    }
    let summary = client.all(Changes { name: name.clone(), summary: true, ..Changes::default() }).await?;
    terminal::write(&(show::changes(&summary) + "\n"));
    let colour = terminal::has_colour(rustix::stdio::stderr());
    let print = |text: &str| {
        terminal::write(text);
        Ok(())
    };
    let diff =
        |paths: &[String]| BranchDiff { name: name.clone(), paths: paths.into(), ..BranchDiff::default() };
    let mut left_out = show::patch(client, diff(&[]), colour, print).await?;
    // A yes commits sensitive files in .git too, and a diff leaves those out unless they are named.
    let named = sensitive_in_git(changes);
    let is_named: HashSet<_> = named.iter().collect();
    // The warnings say what is handed on.
    left_out
        .retain(|it| it.reason() != Reason::Home && it.change.iter().all(|it| !is_named.contains(&it.path)));
    for paths in named.chunks(PATHS_IN_A_REQUEST) {
        left_out.extend(show::patch(client, diff(paths), colour, print).await?);
    }
    terminal::write(&show::left_out(&left_out));
    show::warnings(changes);

    let Some(terminal) = terminal else { return Ok(true) };
    let succeeded = result.ending.as_ref().is_some_and(Ending::succeeded);
    let failed = if succeeded { "" } else { "The command failed. " };
    let some = |count, what| if count == 0 { String::new() } else { format!(", {count} of them {what}") };
    let marked = some(changes.sensitive, "sensitive") + &some(changes.conflicts, "in conflict");
    let paths = show::size(changes);
    let question = format!("{failed}Commit {paths}{marked}? [y]es, [n]o, or Enter to decide later: ");
    terminal.discard_input();
    let answer = terminal.ask(&question).await;
    if client.call(ShowBranch { name: name.clone() }).await?.incarnation != incarnation {
        let message = format_args!("the branch {name} was decided meanwhile, and another has its name");
        return Err(Error::new(Code::AlreadySettled, message, "Look with `execctl branch list --all`."));
    }
    let decided = match answer {
        Some(true) => {
            // The question has named what is sensitive.
            let digest = changes.digest.clone();
            let commit = Commit { name: name.clone(), digest, allow_sensitive: true, ..Commit::default() };
            terminal::with_progress(client, &name, client.call(commit)).await.map(Some)
        }
        Some(false) => {
            client.call(Abort { name: name.clone(), list_changes: false }).await?;
            Ok(None)
        }
        None => return Ok(true),
    };
    match decided {
        Err(error) if error.effect() != Effect::None => return Err(error),
        Err(error) => result.not_committed = Some(error.into()),
        Ok(committed) => {
            result.not_committed = None;
            result.committed = committed.map(|it| CommitResult { changes: None, ..it });
        }
    }
    result.branch = Some(client.call(ShowBranch { name }).await?);
    Ok(true)
}

fn sensitive_in_git(changes: &ChangesResult) -> Vec<String> {
    let in_git = |path: &[u8]| path.split(|byte| *byte == b'/').any(|name| name == b".git");
    let files = changes.changes.iter().filter(|it| !it.sensitive.is_empty() && !it.directory);
    let files = files.filter(|it| decode_path(&it.path).is_some_and(|path| in_git(&path)));
    files.map(|it| it.path.clone()).collect()
}

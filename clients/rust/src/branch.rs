//! Branches: making or opening one, running a command in one of its own, and saying what a commit or an update did.

pub use execd_proto::Disposition;
use execd_proto::text::{show_line, show_path};
use execd_proto::*;

use crate::show::count;
use crate::{Answer, Client};

/// How a run's changes are held and decided.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The new branch's name. Without one, it follows from the run's id.
    pub name: Option<String>,
    /// If the command exits with 0.
    pub on_success: Disposition,
    /// If it ends in any other way.
    pub on_failure: Disposition,
    /// Commit changes that could run code outside the cell, too.
    pub allow_sensitive: bool,
}

impl Plan {
    /// A plan with these dispositions, for a branch of any name.
    pub fn new(on_success: Disposition, on_failure: Disposition) -> Self {
        Self { name: None, on_success, on_failure, allow_sensitive: false }
    }

    /// The action that runs `exec` by this plan. [`Client::start`] takes it as it takes a command.
    pub fn holding(self, exec: Exec) -> RunHeld {
        RunHeld {
            exec: Some(exec),
            on_success: self.on_success.into(),
            on_failure: self.on_failure.into(),
            name: self.name.unwrap_or_default(),
            allow_sensitive: self.allow_sensitive,
            from: String::new(),
        }
    }
}

impl Client {
    /// A client that acts in an existing branch, and in no later one of the same name.
    pub async fn open_branch(&self, name: &str) -> Result<Self> {
        let branch = self.call(ShowBranch { name: name.into() }).await?;
        Ok(self.in_branch(&branch.name, &branch.incarnation))
    }

    /// Makes a branch, and gives a client that acts in it. It is a fork with `from`, or if this client is a branch's.
    pub async fn create_branch(&self, create: CreateBranch) -> Result<Self> {
        let branch = self.call(create).await?;
        Ok(self.in_branch(&branch.name, &branch.incarnation))
    }

    /// Forks this client's branch at a point of its history, or with an empty one as it is now.
    pub async fn fork(&self, name: &str, point: &str) -> Result<Self> {
        if self.branch().is_empty() {
            return Err(Error::invalid("only a branch can be forked", "Make one with `create_branch`."));
        }
        let (name, from, point) = (name.into(), self.branch().into(), point.into());
        self.create_branch(CreateBranch { name, from, point, ..CreateBranch::default() }).await
    }

    /// Runs a command in a branch of its own, and carries out the plan. The result has the branch and its
    /// changes, and `not_committed` if a commit was refused.
    pub async fn run_held(&self, id: &str, exec: Exec, plan: Plan) -> Result<Answer<ExecResult>> {
        let mut answer = self.call_as(id, plan.holding(exec)).await?;
        self.join_changes(&mut answer.result).await;
        Ok(answer)
    }

    /// Adds the changes that a held run's reply had no room for, if the host still has them.
    pub(crate) async fn join_changes(&self, result: &mut ExecResult) {
        let Some(changes) = result.changes.as_mut().filter(|it| !it.cursor.is_empty()) else { return };
        let rest = Changes { cursor: std::mem::take(&mut changes.cursor), ..Changes::default() };
        changes.changes.extend(self.all(rest).await.unwrap_or_default().changes);
    }
}

/// A line for each file that was merged, and one for the git commits that were replayed.
pub fn merged_lines(merged: Option<&Merged>) -> Vec<String> {
    let Some(Merged { paths, count: total, replayed }) = merged else { return Vec::new() };
    let mut lines = labelled("merged", paths);
    let more = total.saturating_sub(paths.len() as u64);
    lines.extend((more > 0).then(|| format!("merged: {}", count(more, "other file"))));
    let replayed = (*replayed > 0).then(|| count(*replayed, "git commit"));
    lines.extend(replayed.map(|commits| format!("replayed: {commits}, on the workspace's")));
    lines
}

/// What a commit did besides moving its paths.
pub fn committed_lines(committed: &CommitResult) -> Vec<String> {
    let CommitResult { merged, left_out, no_undo, .. } = committed;
    let mut lines = merged_lines(merged.as_ref());
    lines.extend(labelled("left out, as the workspace has changed it too", left_out));
    lines.extend((!no_undo.is_empty()).then(|| format!("no undo: {}", show_line(no_undo))));
    lines
}

/// What an update did besides taking the workspace's paths.
pub fn updated_lines(
    UpdateResult { merged, marked, unresolved, set_aside, .. }: &UpdateResult,
) -> Vec<String> {
    let mut lines = merged_lines(merged.as_ref());
    lines.extend(labelled("conflict markers", marked));
    lines.extend(labelled(
        "unresolved, until the branch has what the workspace has or a commit is forced",
        unresolved,
    ));
    if !set_aside.is_empty() {
        let last = show_line(set_aside);
        lines.push(format!(
            "set aside: the branch's git commits, as {last}; their changes are now uncommitted"
        ));
    }
    lines
}

/// The lines in which a conflict's details show both sides. They are indented, so that none passes for a message.
pub fn sides(error: &Error) -> String {
    let lines = error.details.get("sides").into_iter().flat_map(|sides| sides.lines());
    lines.map(|line| format!("    {}\n", show_line(line))).collect()
}

fn labelled(label: &str, paths: &[String]) -> Vec<String> {
    paths.iter().map(|path| format!("{label}: {}", show_path(path))).collect()
}

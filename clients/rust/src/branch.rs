//! Branches: opening one, and running a command in one of its own.

pub use execd_proto::Disposition;
use execd_proto::*;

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
        }
    }
}

impl Client {
    /// A client that acts in an existing branch, and in no later one of the same name.
    pub async fn open_branch(&self, name: &str) -> Result<Self> {
        let branch = self.call(ShowBranch { name: name.into() }).await?;
        Ok(self.in_branch(&branch.name, &branch.incarnation))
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

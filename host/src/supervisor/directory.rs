//! Keeping a cell on the directory that has the workspace's path. Its mount would follow one that is moved or deleted.

use std::time::Duration;

use execd_proto::{Action, Code, Error, Result};

use super::Supervisor;
use crate::place::DirectoryId;

/// A filesystem that hangs must not keep the workspace from being stopped.
const LOOK_TIME: Duration = Duration::from_secs(5);

impl Supervisor {
    /// What has the workspace's path now.
    pub(super) async fn directory(&self) -> Option<DirectoryId> {
        let root = self.record.setup.view.root.clone();
        self.account.acting_as(&self.record.owner, move || DirectoryId::of(&root)).await.ok()?
    }

    /// Sees that the live cell's directory still has its path. If another has, an idle cell is ended.
    pub(super) async fn follow_directory(&mut self) -> Result<()> {
        let Some(served) = self.relay.as_ref().and_then(|relay| relay.cell.built().directory) else {
            return Ok(());
        };
        // The cell keeps the number from being used again. A time of birth changes when an overlay copies up.
        let is_served = |found: DirectoryId| found.inode == served.inode;
        if DirectoryId::cached(&self.record.setup.view.root).is_some_and(is_served) {
            return Ok(());
        }
        match tokio::time::timeout(LOOK_TIME, self.directory()).await {
            Ok(Some(found)) if !is_served(found) => Box::pin(self.leave_directory()).await,
            Ok(None) => {
                let root = &self.record.setup.view.root;
                let message = format_args!("the workspace's directory {root} was deleted, moved or shut off");
                Err(Error::new(
                    Code::NotFound,
                    message,
                    "Put a directory there again, or destroy the workspace.",
                ))
            }
            _ => Ok(()),
        }
    }

    async fn leave_directory(&mut self) -> Result<()> {
        if self.has_work().await {
            return Err(self.in_use_error(ON_REPLACED));
        }
        self.end_cell().await;
        self.schedule_restart();
        self.publish();
        Ok(())
    }
}

pub(super) const ON_REPLACED: &str = "on a directory that has since been replaced";

/// All but what it takes to follow and end the commands that are running.
pub(super) fn needs_directory(action: &Action) -> bool {
    use Action::{Hello, Input, Kill, Output, Ps, Resize, Screen, Signal, Wait};
    !matches!(
        action,
        Hello(_) | Input(_) | Kill(_) | Output(_) | Ps(_) | Resize(_) | Screen(_) | Signal(_) | Wait(_)
    )
}

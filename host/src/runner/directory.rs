//! Keeping a cell on the directory that has the workspace's path. Its mount would follow one that is moved or deleted.

use std::time::Duration;

use execd_policy::{DevIno, DirectoryId};
use execd_proto::{Action, Code, Error, Result};
use tokio::task::JoinHandle;

use super::{Holder, Runner};

/// A filesystem that hangs must not keep the workspace from being stopped.
const STAT_TIME: Duration = Duration::from_secs(5);

/// What is known of a live cell's directory.
#[derive(Default)]
pub(super) struct DirectoryWatch {
    /// The device that it was first seen on.
    device: Option<(u32, u32)>,
    /// A stat that timed out. It holds one of its user's few threads, so no other is started until it ends.
    overdue: Option<JoinHandle<Option<DevIno>>>,
}

impl Runner {
    /// The directory that is at the workspace's path now.
    pub async fn directory(&self) -> Option<DirectoryId> {
        let root = self.record.setup.policy.root.clone();
        self.account.acting_as(&self.record.owner, move || DirectoryId::of(&root)).await.ok()?
    }

    /// Whether this is the live cell's directory.
    pub(super) fn serves(&mut self, found: DevIno) -> bool {
        let Some(relay) = self.lifecycle.cell_mut() else { return false };
        relay.cell.built.directory.is_none_or(|served| {
            served.inode == found.inode && *relay.directory.device.get_or_insert(found.device) == found.device
        })
    }

    /// Sees that the live cell's directory still has its path. If it was replaced, an idle cell is restarted.
    pub async fn follow_directory(&mut self) -> Result<()> {
        if !self.is_up() || DevIno::cached(&self.record.setup.policy.root).is_some_and(|it| self.serves(it)) {
            return Ok(());
        }
        let Some(relay) = self.lifecycle.cell_mut() else { return Ok(()) };
        let overdue = &mut relay.directory.overdue;
        if overdue.as_ref().is_some_and(|look| !look.is_finished()) {
            return Ok(());
        }
        let (account, owner, root) =
            (self.account.clone(), self.record.owner.clone(), self.record.setup.policy.root.clone());
        let look =
            tokio::spawn(async move { account.acting_as(&owner, move || DevIno::of(&root)).await.ok()? });
        match tokio::time::timeout(STAT_TIME, overdue.insert(look)).await {
            Ok(Ok(Some(found))) if !self.serves(found) => Box::pin(self.leave_directory()).await,
            Ok(Ok(None)) => {
                let root = &self.record.setup.policy.root;
                let message = format_args!("the workspace's directory {root} was deleted, moved or shut off");
                let next = "Put a directory there again, or destroy the workspace.";
                Err(Error::new(Code::NotFound, message, next))
            }
            _ => Ok(()),
        }
    }

    async fn leave_directory(&mut self) -> Result<()> {
        if self.has_work().await {
            return Err(Holder::error(self.holder().await.as_ref(), &self.record.name, ON_REPLACED));
        }
        self.end_cell().await;
        self.schedule_restart();
        self.publish();
        Ok(())
    }
}

pub const ON_REPLACED: &str = "on a directory that has since been replaced";

/// Every action but those that watch or end running commands.
pub(super) fn needs_directory(action: &Action) -> bool {
    use Action::{Hello, Input, Kill, Output, Ps, Resize, Screen, Signal, Wait};
    !matches!(
        action,
        Hello(_) | Input(_) | Kill(_) | Output(_) | Ps(_) | Resize(_) | Screen(_) | Signal(_) | Wait(_)
    )
}

//! Taking the workspace's changes into a branch, between its actions.

use std::time::Duration;

use execd_proto::{Code, Error, Follow, Result};
use tokio::time::timeout;

use super::BranchSupervisor;
use crate::runner::Supervisor;
use crate::store::{self, BranchRecord};

/// How long an action waits for its branch to follow.
const FOLLOW_TIME: Duration = Duration::from_secs(120);
/// The reason rides on every reply, and a list of all branches must fit a frame.
const MAX_BEHIND: usize = 200;

impl BranchSupervisor {
    /// Follows, or notes why the branch is behind. After an error it has no cell that an action may run in.
    pub async fn follow_workspace(&mut self) -> Result<()> {
        let is_dead = |followed: &Result<_>| followed.as_ref().is_err_and(|it| it.is(Code::Disconnected));
        let mut followed = self.follow().await;
        if is_dead(&followed) {
            // It may have left half a change, which the next committer puts right.
            self.runner.wind_down(Duration::ZERO).await;
            self.wake().await?;
            followed = self.follow().await;
        }
        if is_dead(&followed) {
            self.runner.wind_down(Duration::ZERO).await;
            return Err(store::cut_off());
        }
        let behind = followed.unwrap_or_else(|error| clip(error.message));
        if behind != self.branch.behind {
            let branch = BranchRecord { behind, ..self.branch.clone() };
            // On a full disk the action still runs.
            if self.save(branch.clone()).await.is_err() {
                self.set_branch(branch);
            }
        }
        Ok(())
    }

    /// Asks the committer to follow, and gives its reason if it could not take everything.
    pub async fn follow(&mut self) -> Result<String> {
        let committer = self.committer().await?;
        let too_slow = |_| Error::new(Code::Busy, "following the workspace takes too long", "Try again.");
        for dropped in [false, true] {
            if dropped {
                self.drop_caches().await?;
            }
            let following = timeout(FOLLOW_TIME, committer.call(Follow { dropped }));
            match self.runner.relaying(following).await.map_err(too_slow)? {
                Ok(followed) if followed.stale => {}
                followed => return followed.map(|it| clip(it.behind)),
            }
        }
        Ok("the workspace is changing just now".into())
    }

    /// Has the overlays of a cell that is up show what has changed beneath them.
    pub async fn drop_caches(&self) -> Result<()> {
        match self.runner.cell() {
            Some(cell) => cell.drop_caches().await,
            None => Ok(()),
        }
    }
}

pub(super) fn clip(why: String) -> String {
    execd_proto::text::clip(why, MAX_BEHIND)
}

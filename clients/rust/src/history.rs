//! History: the steps that changed a workspace or a branch, and going back to one.
//!
//! A point is a checkpoint's name, or a step's id or the start of one.

use execd_proto::*;

use crate::{Answer, Client};

impl Client {
    /// All the steps, newest first.
    pub async fn history(&self) -> Result<HistoryResult> {
        Ok(self.history_as(&fresh_id(), History::default()).await?.result)
    }

    /// The pages of a history as one, the first asked for under `id`. The `limit` is for all of them together.
    pub async fn history_as(&self, id: &str, history: History) -> Result<Answer<HistoryResult>> {
        let mut answer = self.call_as(id, history.clone()).await?;
        let whole = &mut answer.result;
        while !whole.cursor.is_empty() && (history.limit == 0 || whole.steps.len() < history.limit as usize) {
            let limit = history.limit.saturating_sub(whole.steps.len() as u32);
            let page = self.call(History { cursor: whole.cursor.clone(), limit, ..history.clone() }).await?;
            whole.steps.extend(page.steps);
            whole.cursor = page.cursor;
        }
        Ok(answer)
    }

    /// What one step changed, as a patch that `git apply` accepts.
    pub async fn step_diff(&self, point: &str) -> Result<BranchDiffResult> {
        self.all(StepDiff { point: point.into(), ..StepDiff::default() }).await
    }

    /// Names the present state, and keeps it. An empty name takes the next of `c1`, `c2` and so on.
    pub async fn checkpoint(&self, name: &str) -> Result<Step> {
        self.call(Checkpoint { name: name.into(), delete: false }).await
    }

    /// Takes back all that the actions since a point did to files. The answer's id is the rewind's own step.
    pub async fn rewind(&self, point: &str) -> Result<Answer<RewindResult>> {
        self.call_fresh(Rewind { point: point.into(), ..Rewind::default() }).await
    }

    /// The same, and takes that step back too.
    pub async fn rewind_before(&self, point: &str) -> Result<Answer<RewindResult>> {
        self.call_fresh(Rewind { point: point.into(), before: true, ..Rewind::default() }).await
    }

    /// Purges a path, and all beneath it, from every step, and keeps it out of later ones.
    pub async fn drop_history(&self, path: &str) -> Result<DropHistoryResult> {
        self.call(DropHistory { path: path.into() }).await
    }
}

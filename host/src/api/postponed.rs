//! An `open` with another policy restarts the cell. A client that only reads must not cause that, so it is postponed.

use std::collections::HashMap;
use std::sync::Mutex;

use execd_proto::{Result, Workspace};

use crate::account::Charge;
use crate::lock;
use crate::workspace::{Opening, WorkspaceHandle, WorkspaceMessage};

/// A connection's openings that would restart a live cell, by workspace. Each waits for the connection's first
/// action there that does more than look.
#[derive(Default)]
pub(crate) struct Postponed(Mutex<HashMap<i64, (Opening, Charge)>>);

impl Postponed {
    /// Opens a workspace for looking, by a request of `size` bytes.
    pub async fn open(
        &self,
        workspace: &WorkspaceHandle,
        opening: Opening,
        size: usize,
    ) -> Result<Workspace> {
        // If the user's buffer limit leaves no room to keep it, it is not postponed.
        let room = opening.holder.account.buffered.charge(2 * size + size_of::<Opening>(), false);
        let (kept, may_wait) = (opening.clone(), room.is_some());
        let (opened, waits) =
            workspace.ask(|to| WorkspaceMessage::Open { opening: opening.into(), may_wait, to }).await?;
        match room.filter(|_| waits) {
            Some(room) => lock(&self.0).insert(workspace.key(), (kept, room)),
            None => lock(&self.0).remove(&workspace.key()),
        };
        Ok(opened)
    }

    pub async fn carry_out(&self, workspace: &WorkspaceHandle) -> Result<()> {
        let Some(opening) = lock(&self.0).get(&workspace.key()).map(|(opening, _)| opening.clone()) else {
            return Ok(());
        };
        workspace.ask(|to| WorkspaceMessage::Open { opening: opening.into(), may_wait: false, to }).await?;
        lock(&self.0).remove(&workspace.key());
        Ok(())
    }
}

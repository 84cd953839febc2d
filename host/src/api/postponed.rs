//! Looking at a workspace must not restart its cell, so an `open` that would is put off.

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
        // Without room to remember it, it is carried out now.
        let room = opening.holder.account.buffered.charge(2 * size + size_of::<Opening>(), false);
        let (wish, may_wait) = (opening.clone(), room.is_some());
        let (opened, waits) =
            workspace.ask(|to| WorkspaceMessage::Open { opening: opening.into(), may_wait, to }).await?;
        match room.filter(|_| waits) {
            Some(room) => lock(&self.0).insert(workspace.key(), (wish, room)),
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

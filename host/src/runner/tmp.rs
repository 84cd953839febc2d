//! Temporary files outlast a cell that stops for being idle: execd saves them, and the next one puts them back. The
//! host reads none of it, and only decides when the saved copy goes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use execd_proto::SaveTmp;

use super::Runner;
use crate::context::Context;

/// How long saved files wait for the next cell.
pub(super) const KEPT_TIME: Duration = Duration::from_secs(24 * 3600);

impl Runner {
    /// Ends a cell that has no work, and keeps its temporary files as far as it can.
    pub async fn end_idle_cell(&mut self) {
        self.save_tmp(false).await;
        self.end_cell().await;
    }

    /// The same, unless the files are so many that the next cell would be slow to start, or cannot be saved.
    pub(super) async fn end_idle_cell_if_cheap(&mut self) {
        if self.save_tmp(true).await {
            self.end_cell().await;
        } else {
            self.host.drop_saved_tmp(self.record.key);
        }
    }

    async fn save_tmp(&mut self, only_if_small: bool) -> bool {
        // On a full disk the space is needed for the store.
        !self.is_up()
            || self.host.store.disk_reserve.is_scarce()
            || self.ask(SaveTmp { only_if_small }).await.is_ok()
    }
}

impl Context {
    fn saved_tmp(&self, key: i64) -> PathBuf {
        self.state.folder(key).join("journal").join(execd::SAVED_TMP)
    }

    pub fn drop_saved_tmp(self: &Arc<Self>, key: i64) {
        self.throw_away(&self.saved_tmp(key));
    }

    /// The saved files of a workspace or a branch, if nobody has come back for them in time.
    pub fn expired_tmp(&self, key: i64) -> Option<PathBuf> {
        let saved = self.saved_tmp(key);
        let age = saved.symlink_metadata().and_then(|found| found.modified()).ok()?.elapsed().ok()?;
        (age > KEPT_TIME).then_some(saved)
    }
}

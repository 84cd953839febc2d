//! How much a workspace keeps of its decided branches, and of the frozen layers that they stood on.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use execd_proto::Result;

use super::{BranchMessage, BranchSupervisor, Branches};
use crate::store::{BranchRecord, LayerKind, LayerRecord, disk_usage};

/// How many decided branches can be undone. As many others are kept, for their ids.
pub(crate) const KEPT_DECISIONS: usize = 64;
/// What they may take on disk together, with the frozen layers that only they need. The last may take more.
pub(crate) const KEPT_BYTES: u64 = 2 << 30;

impl Branches {
    /// Forgets what is past the limits, in the background. After a failure, the next decision tries again.
    pub(super) fn trim_later(self: &Arc<Self>, base: i64) {
        let (this, deleting) = (self.clone(), self.host.deleting.enter());
        tokio::spawn(async move {
            let locks = this.layer_locks(base);
            let _alone = locks.keeping.write().await;
            if let Err(error) = this.trim(base).await {
                tracing::debug!(why = ?error.message, "cannot trim the decided branches");
            }
            drop(deleting);
        });
    }

    async fn trim(self: &Arc<Self>, base: i64) -> Result<()> {
        let (store, state) = (&self.host.store, &self.host.state);
        let mut decided = store.decided_branches(base).await?;
        decided.sort_by_key(|branch| Reverse(branch.decision));
        let (undoable, spent): (Vec<_>, Vec<_>) = decided.into_iter().partition(BranchRecord::can_undo);
        let mut newest = HashSet::new();
        for kind in [LayerKind::Following, LayerKind::Pinned] {
            newest.extend(store.newest_layer(base, kind).await?);
        }
        let (mut uncharged, open) = (store.layers(base).await?, store.layers_in_use(base, false).await?);
        uncharged.retain(|it| !newest.contains(&it.name) && !open.contains(&it.name));

        let mut sizes = Vec::new();
        for branch in &undoable {
            let mut size = branch.bytes.unwrap_or(0);
            if branch.bytes.is_none() {
                size = disk_usage(state.folder(branch.key)).await;
                let _ = store.write(|change| change.note_branch_size(branch, size)).await;
            }
            // The newest branch on a layer pays for it.
            while let Some(at) = uncharged.iter().position(|it| branch.layers().any(|name| name == it.name)) {
                size = size.saturating_add(self.layer_size(base, uncharged.swap_remove(at)).await);
            }
            sizes.push(size);
        }
        for branch in undoable.into_iter().skip(kept(&sizes)).chain(spent.into_iter().skip(KEPT_DECISIONS)) {
            self.forget(branch).await?;
        }
        let staying = &store.layers_in_use(base, true).await? | &newest;
        self.drop_layers(base, &staying, false).await.map(drop)
    }

    async fn layer_size(&self, base: i64, LayerRecord { name, bytes }: LayerRecord) -> u64 {
        if let Some(bytes) = bytes {
            return bytes;
        }
        let bytes = disk_usage(self.host.state.frozen(base).join(&name)).await;
        let _ = self.host.store.write(|change| change.note_layer_size(base, &name, bytes)).await;
        bytes
    }

    /// Forgets all decided branches, and the layers that no other needs. Gives a few words for each.
    pub async fn collect(self: &Arc<Self>, base: i64, dry_run: bool) -> Result<Vec<String>> {
        let mut freed = Vec::new();
        let locks = self.layer_locks(base);
        let _alone = locks.keeping.write().await;
        for branch in self.host.store.decided_branches(base).await? {
            let said = format!("the decided branch {}", branch.name);
            if dry_run || self.forget(branch).await? {
                freed.push(said);
            }
        }
        let staying = self.host.store.layers_in_use(base, !dry_run).await?;
        let layers = self.drop_layers(base, &staying, dry_run).await?;
        freed.extend(std::iter::repeat_n("a frozen layer".to_owned(), layers));
        Ok(freed)
    }

    /// Its own supervisor decides, as an undo may have begun since the record was read.
    async fn forget(self: &Arc<Self>, branch: BranchRecord) -> Result<bool> {
        let decision = branch.decision;
        // A supervisor that was started now would outlive the host.
        Ok(self.host.is_serving()
            && self.open(branch).await?.ask(|to| BranchMessage::Forget(decision, to)).await?)
    }

    /// Deletes and counts all layers but those that are `staying`, and the remains of those that were never finished.
    /// The caller has [`keeping`](super::registry::LayerLocks::keeping) alone.
    async fn drop_layers(&self, base: i64, staying: &HashSet<String>, dry_run: bool) -> Result<usize> {
        let layers = self.host.store.layers(base).await?;
        for layer in layers.iter().filter(|it| !dry_run && !staying.contains(&*it.name)) {
            self.host.store.write_to_relieve(|change| change.forget_layer(base, &layer.name)).await?;
        }
        let entries = std::fs::read_dir(self.host.state.frozen(base)).into_iter().flatten().flatten();
        let unused: Vec<_> =
            entries.filter(|it| !it.file_name().to_str().is_some_and(|it| staying.contains(it))).collect();
        unused.iter().filter(|_| !dry_run).for_each(|entry| self.host.throw_away(&entry.path()));
        Ok(unused.len())
    }
}

impl BranchSupervisor {
    pub async fn forget(&mut self, decision: i64) -> Result<bool> {
        let is_due = self.branch.is_decided() && self.branch.decision == decision;
        if is_due {
            self.store().write_to_relieve(|change| change.forget_branch(self.branch.key)).await?;
            self.discard().await;
        }
        Ok(is_due)
    }
}

/// How many of the branches with these sizes are kept, counting from the one that was decided last.
fn kept(sizes: &[u64]) -> usize {
    let mut total = 0u64;
    let fits = |size: &&u64| {
        total = total.saturating_add(**size);
        total <= KEPT_BYTES
    };
    sizes.iter().take_while(fits).count().clamp(1, KEPT_DECISIONS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_decisions_are_kept_while_they_fit_and_the_very_last_always() {
        assert_eq!(kept(&[KEPT_BYTES - 1, 1, 1, 0]), 2);
        assert_eq!(kept(&[u64::MAX, 1]), 1);
        assert_eq!(kept(&[0; KEPT_DECISIONS + 1]), KEPT_DECISIONS);
    }
}

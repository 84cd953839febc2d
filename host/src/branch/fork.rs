//! Forking a branch at a point of its history.
//!
//! The parent's committer makes or finds two layers: a pinned one, and one that holds where the point differs from
//! that. The fork is a pinned branch on those two, at any depth, and needs nothing of its parent afterwards.

use std::sync::Arc;

use execd_policy::limits;
use execd_proto::*;

use super::registry::no_branch;
use super::{BranchHandle, BranchMessage, BranchSupervisor, Branches};
use crate::outbox::Outbox;
use crate::peer::Peer;
use crate::runner::Supervisor;
use crate::store::{BranchRecord, Change, Frozen, LayerKind, Operation};

/// The longest name of a layer.
const MAX_LAYER_NAME: usize = 128;

/// Where a fork starts.
pub(crate) struct Origin {
    pub parent: BranchHandle,
    /// Empty for the present.
    point: String,
    /// The connection that asks.
    holder: Arc<Outbox>,
}

impl Branches {
    /// Finds the branch `from`, and makes the new `branch` a fork of it, with all that it inherits.
    pub async fn origin(
        self: &Arc<Self>,
        branch: &mut BranchRecord,
        from: &str,
        point: &str,
        holder: Arc<Outbox>,
    ) -> Result<Origin> {
        if point.len() > MAX_ID {
            let next = "Use a checkpoint's name or a step's id from `history`.";
            return Err(Error::invalid(format_args!("no point is longer than {MAX_ID} bytes"), next));
        }
        let parent = self.host.store.branch(branch.base, from).await?.ok_or_else(|| no_branch(from))?;
        if parent.frozen.is_none() && !parent.is_decided() {
            let message = format_args!("the branch {from:?} has no history, so it cannot be forked");
            let next = "Fork a branch that `branch create` or `run --defer` has made.";
            return Err(Error::new(Code::Unsupported, message, next));
        }
        branch.forked_from = if point.is_empty() { from.into() } else { format!("{from}@{point}") };
        branch.frozen = Some(Frozen { pinned: true, ..Frozen::default() });
        branch.own_limits = limits::lower(&branch.own_limits, &parent.own_limits);
        (branch.restrictions, branch.not_held) = (parent.restrictions.clone(), parent.not_held.clone());
        Ok(Origin { parent: self.open(parent).await?, point: point.into(), holder })
    }

    /// No supervisor waits for the layers, and forks that have theirs are mounted side by side.
    pub(super) async fn fork(
        self: &Arc<Self>,
        branch: &BranchHandle,
        Origin { parent, point, holder }: Origin,
        operation: Operation,
    ) -> Result<Reply> {
        let (base, store) = (branch.base, &self.host.store);
        // No layer may hold half a commit.
        self.settle(base).await?;
        let committer =
            parent.ask(|to| BranchMessage::Fork { holder, follows: point.is_empty(), to }).await?;

        let locks = self.layer_locks(base);
        let (_keeping, making) = (locks.keeping.read().await, locks.making.lock().await);
        let pinned = store.newest_layer(base, LayerKind::Pinned).await?.unwrap_or_default();
        let request =
            Fork { point, prefix: parent.describe_branch().incarnation, pinned, new_pinned: fresh_id() };
        let ForkResult { layer, beneath } = self.make_layer(branch, &committer, request).await?;
        if !is_layer_name(&layer) || !is_layer_name(&beneath) {
            return Err(Error::internal("the committer gave a fork's layer a bad name"));
        }
        let record = |change: &Change| {
            change.add_layer(base, &layer, LayerKind::Fork)?;
            change.add_layer(base, &beneath, LayerKind::Pinned)
        };
        if store.write(record).await? {
            self.trim_later(base);
        }
        drop(making);

        let frozen = Frozen { layer: Some(beneath), pinned: true, fork: Some(layer) };
        branch.ask(|to| BranchMessage::Mount(frozen, to)).await?;
        branch.open(operation).await
    }
}

impl BranchSupervisor {
    pub async fn ready_to_fork(&mut self, follows: bool) -> Result<Peer> {
        self.open_committer(false).await?;
        if follows {
            self.catch_up().await?;
        }
        self.runner.last_used = tokio::time::Instant::now();
        // Following may have started another.
        self.committer().await
    }
}

/// The launcher mounts what these names lead to, with privilege that the committer lacks.
fn is_layer_name(name: &str) -> bool {
    let is_plain = |it: u8| it.is_ascii_alphanumeric() || b"._-".contains(&it);
    (1..=MAX_LAYER_NAME).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(is_plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layers_name_leads_nowhere_else() {
        assert!(is_layer_name(&format!("{}-1.a_b", fresh_id())));
        assert!(!["", ".", "..", "/etc", "a/b", "a\0", &"a".repeat(129)].into_iter().any(is_layer_name));
    }
}

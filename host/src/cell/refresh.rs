//! Keeping a live cell in step with what the owner changes outside: the repository, git's settings and toolchains.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::SystemTime;

use execd_policy::HostPath;
use execd_proto::Result;
use execd_sandbox::order::{HomeMounted, Order, Pin, Refresh, Scanned, Spec, Unshown};
use execd_sandbox::placeholders::{Exclusion, Placeholders};
use execd_sandbox::{StatCache, failed};

use super::launcher::{Launcher, as_owner, in_time, report};

pub(super) struct Refresher {
    pub order: Refresh,
    pub unshown: Vec<Unshown>,
    pub ca_files: Vec<String>,
    repository: StatCache,
    tools: StatCache,
    /// These wait for the first action that could write, so that looking or a dry run leaves nothing in the repository.
    deferred: (Vec<Pin>, Vec<Exclusion>),
    placeholders: Placeholders,
}

impl Refresher {
    pub fn new(spec: Spec, scanned: Scanned) -> Self {
        let Scanned {
            repository,
            tools,
            placeholders,
            exclusions,
            git_settings,
            toolchains,
            unshown,
            ca_files,
        } = scanned;
        let order = Refresh { spec, started: SystemTime::now(), git_settings, toolchains };
        let (deferred, placeholders) = ((placeholders, exclusions), Placeholders::default());
        Self { order, unshown, ca_files, repository, tools, deferred, placeholders }
    }

    /// From now on commands can write these, so a scan must not trust their symlinks or files.
    pub fn distrust<'a>(&mut self, trees: impl Iterator<Item = &'a HostPath>) {
        let granted = &mut self.order.spec.granted;
        granted.extend(trees.cloned());
        granted.sort();
        granted.dedup();
    }

    pub fn outdate(&mut self) {
        self.repository.invalidate();
    }

    pub async fn is_due(&self, for_command: bool) -> Result<bool> {
        let owner = &self.order.spec.owner;
        let changed = async {
            Ok(self.repository.changed(owner).await? || (for_command && self.tools.changed(owner).await?))
        };
        in_time(async { changed.await.map_err(failed) }).await
    }

    /// Has a launcher bring the cell up to date. `namespaces` are as [`Order`] says. Gives the contexts that it sent.
    pub async fn refresh(
        &mut self,
        program: &Path,
        namespaces: &[BorrowedFd<'_>],
    ) -> Result<(HomeMounted, Vec<OwnedFd>)> {
        let order = Order::Refresh(self.order.clone().into());
        let ((scanned, home), contexts) = in_time(async {
            let (mut launcher, socket) = Launcher::start(program, &order, namespaces).await?;
            launcher.report_with_any(&socket, report!(Scanned(_))).await
        })
        .await?;
        (self.repository, self.tools, self.deferred) =
            (scanned.repository, scanned.tools, Default::default());
        (self.order.toolchains, self.unshown, self.ca_files) =
            (scanned.toolchains, scanned.unshown, scanned.ca_files);
        self.hold(&scanned.placeholders, scanned.exclusions).await.map(|()| (home, contexts))
    }

    /// The order that makes a new cell's placeholders, the first time that this is asked.
    pub async fn take_deferred(&mut self) -> Result<Option<Order>> {
        let (pins, exclusions) = std::mem::take(&mut self.deferred);
        self.hold(&pins, exclusions).await?;
        let Spec { owner, policy, .. } = &self.order.spec;
        Ok((!pins.is_empty()).then(|| Order::Pin { owner: owner.clone(), workdir: policy.workdir(), pins }))
    }

    async fn hold(&mut self, pins: &[Pin], exclusions: Vec<Exclusion>) -> Result<()> {
        let more: Vec<_> = pins.iter().filter_map(|pin| Some((pin.path.clone(), pin.placeholder?))).collect();
        if !more.is_empty() {
            let Spec { owner, policy, .. } = &self.order.spec;
            let (mut all, root) = (std::mem::take(&mut self.placeholders), policy.root.clone());
            let add = move || {
                all.add(&root, more, exclusions);
                all
            };
            self.placeholders = as_owner(owner, add).await?;
        }
        Ok(())
    }

    /// Removes the placeholders, once the cell's last process is gone.
    pub async fn finish(self) {
        let Spec { owner, policy, .. } = self.order.spec;
        let _ = as_owner(&owner, move || self.placeholders.remove(&policy.root)).await;
    }
}

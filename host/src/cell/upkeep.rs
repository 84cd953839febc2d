//! Keeping a live cell in step with what the owner changes outside: the repository, git's settings and toolchains.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::SystemTime;

use execd_policy::HostPath;
use execd_proto::{Error, Result};
use execd_sandbox::exclusions::Exclusion;
use execd_sandbox::order::{Mend, Order, Spec, Surveyed, failed};
use execd_sandbox::pins::Pin;
use execd_sandbox::placeholders::Placeholders;
use execd_sandbox::stamps::Stamps;

use super::launcher::{self, in_time, report};

pub(super) struct Upkeep {
    order: Mend,
    repository: Stamps,
    tools: Stamps,
    /// These wait for the first action that could write, so that looking or a dry run leaves nothing in the repository.
    deferred: (Vec<Pin>, Vec<Exclusion>),
    placeholders: Placeholders,
}

impl Upkeep {
    pub fn new(spec: Spec, surveyed: Surveyed) -> Self {
        let Surveyed { repository, tools, placeholders, exclusions, git_settings } = surveyed;
        let order = Mend { spec, started: SystemTime::now(), git_settings };
        Self {
            order,
            repository,
            tools,
            deferred: (placeholders, exclusions),
            placeholders: Placeholders::default(),
        }
    }

    /// From now on commands can write these, so what they hold is no longer the owner's word.
    pub fn distrust<'a>(&mut self, trees: impl Iterator<Item = &'a HostPath>) {
        let granted = &mut self.order.spec.granted;
        granted.extend(trees.cloned());
        granted.sort();
        granted.dedup();
    }

    pub async fn is_due(&self, for_command: bool) -> Result<bool> {
        let owner = &self.order.spec.owner;
        let changed = async {
            Ok(self.repository.changed(owner).await? || (for_command && self.tools.changed(owner).await?))
        };
        in_time(async { changed.await.map_err(failed) }).await
    }

    /// Has a launcher bring the cell up to date. `namespaces` are as [`Order::Mend`] says.
    pub async fn mend(&mut self, program: &Path, namespaces: &[BorrowedFd<'_>]) -> Result<()> {
        let order = Order::Mend(self.order.clone().into());
        let (surveyed, []) = launcher::carry_out(program, &order, namespaces, report!(Surveyed(_))).await?;
        (self.repository, self.tools, self.deferred) =
            (surveyed.repository, surveyed.tools, Default::default());
        self.hold(&surveyed.placeholders, surveyed.exclusions).await
    }

    /// The order that makes a new cell's placeholders, the first time that this is asked.
    pub async fn take_deferred(&mut self) -> Result<Option<Order>> {
        let (pins, exclusions) = std::mem::take(&mut self.deferred);
        self.hold(&pins, exclusions).await?;
        let Spec { owner, policy, .. } = &self.order.spec;
        Ok((!pins.is_empty()).then(|| Order::Pin { owner: owner.clone(), root: policy.root.clone(), pins }))
    }

    async fn hold(&mut self, pins: &[Pin], exclusions: Vec<Exclusion>) -> Result<()> {
        let more: Vec<_> = pins.iter().filter_map(|pin| Some((pin.path.clone(), pin.placeholder?))).collect();
        if !more.is_empty() {
            let add = |mut all: Placeholders, root: &Path| {
                all.add(root, more, exclusions);
                all
            };
            self.placeholders = self.with_placeholders(add).await?;
        }
        Ok(())
    }

    /// For when the cell's last process is gone.
    pub async fn finish(mut self) {
        let _ = self.with_placeholders(Placeholders::remove).await;
    }

    async fn with_placeholders<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(Placeholders, &Path) -> T + Send + 'static,
    ) -> Result<T> {
        let (owner, root) = (self.order.spec.owner.clone(), self.order.spec.policy.root.clone());
        let placeholders = std::mem::take(&mut self.placeholders);
        let done = tokio::task::spawn_blocking(move || owner.acting(|| work(placeholders, &root)));
        in_time(async { done.await.map_err(Error::internal)?.map_err(failed) }).await
    }
}

//! Keeping a live cell in step with what the owner changes outside: the repository, git's settings and toolchains.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::SystemTime;

use execd_proto::{Error, Result};
use serde::{Deserialize, Serialize};

use super::launcher::{self, failed, in_time, report};
use super::placeholders::{Placeholder, Placeholders};
use super::stamps::Stamps;
use super::{Order, Spec};
use crate::place::Place;

/// What a launcher found, as far as the host must know it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Surveyed {
    /// What decides which of git's files are protected.
    pub repository: Stamps,
    /// What matters only to commands.
    pub tools: Stamps,
    pub placeholders: Vec<(Place, Placeholder)>,
    /// Where a cell without mounts has git's settings.
    pub git_settings: Option<Place>,
}

/// What a launcher needs to survey for a live cell again.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Mend {
    pub spec: Spec,
    pub started: SystemTime,
    pub git_settings: Option<Place>,
}

pub(super) struct Upkeep {
    order: Mend,
    repository: Stamps,
    tools: Stamps,
    placeholders: Placeholders,
}

impl Upkeep {
    pub async fn new(spec: Spec, surveyed: Surveyed) -> Result<Self> {
        let order = Mend { spec, started: SystemTime::now(), git_settings: surveyed.git_settings.clone() };
        let (repository, tools, placeholders) = Default::default();
        let mut upkeep = Self { order, repository, tools, placeholders };
        upkeep.take(surveyed).await.map(|()| upkeep)
    }

    /// From now on commands can write these, so what they hold is no longer the owner's word.
    pub fn distrust<'a>(&mut self, trees: impl Iterator<Item = &'a Place>) {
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
        self.take(surveyed).await
    }

    async fn take(&mut self, Surveyed { repository, tools, placeholders, .. }: Surveyed) -> Result<()> {
        (self.repository, self.tools) = (repository, tools);
        if !placeholders.is_empty() {
            self.placeholders = self
                .with_placeholders(|mut all, root| {
                    all.add(root, placeholders);
                    all
                })
                .await?;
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
        let (owner, root) = (self.order.spec.owner.clone(), self.order.spec.view.root.clone());
        let placeholders = std::mem::take(&mut self.placeholders);
        let done = tokio::task::spawn_blocking(move || owner.acting(|| work(placeholders, &root)));
        in_time(async { done.await.map_err(Error::internal)?.map_err(failed) }).await
    }
}

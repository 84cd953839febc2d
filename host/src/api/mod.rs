//! The host's side of a client's connection: who may ask what, and which supervisor gets it.
//!
//! [`serve`] reads a connection's requests in order, and `access` checks each against the client's role. An action
//! for execd becomes a job for a runner. One of the host's own goes by `route` to a handler, which checks it, resolves
//! its paths with the client's rights, and sends a message to a workspace or a branch.

mod access;
mod branches;
mod connection;
mod forward;
mod gc;
mod grants;
mod held;
mod images;
mod lease;
mod own_directory;
mod postponed;
mod project;
mod queries;
mod route;
mod transfer;
mod workspaces;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use execd_proto::{Error, GrantState, GrantTerm, Result};
use execd_sandbox::sys;
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::mpsc;

use crate::context::{Config, Context};
use crate::images::Images;
use crate::runner::walls::Advisor;
use crate::runner::{RunnerHandle, RunnerMessage};
use crate::store::{Loan, Who};
use crate::workspace::{Workspaces, expire_when_due};

pub(crate) use connection::serve;
pub(crate) use gc::sweep_if_due;

/// What the handlers share.
pub(crate) struct Api {
    context: Arc<Context>,
    workspaces: Arc<Workspaces>,
    images: Images,
    runs: held::Runs,
    listings: held::Listings,
}

impl Api {
    /// Starts a host. If its disk is full, the loan from the disk reserve is returned too.
    pub fn open(config: Config) -> Result<(Arc<Self>, Option<Loan>)> {
        sys::signals::keep_children();
        let (greeting, (asking, questions)) = (route::greeting(&config), mpsc::unbounded_channel());
        let (context, room) = Context::open(config, greeting, asking)?;
        let (workspaces, (runs, listings)) = (Workspaces::new(context.clone()), Default::default());
        let host =
            Arc::new(Self { images: Images::new(context.clone()), context, workspaces, runs, listings });
        // Nothing else has the store yet, so this does not wait.
        host.resume().now_or_never().ok_or_else(|| Error::internal("the store is in use"))??;
        tokio::spawn(gc::sweep_daily(host.clone()));
        tokio::spawn(grants::serve_questions(host.clone(), questions));
        Ok((host, room))
    }

    /// Picks up what the last host left running or unfinished.
    async fn resume(self: &Arc<Self>) -> Result<()> {
        for record in self.store.records_to_resume().await? {
            self.workspaces.supervise(record);
        }
        for branch in self.store.branches_to_resume().await? {
            self.workspaces.branches.open(branch).await?;
        }
        for (key, intent) in self.store.unfinished_runs().await? {
            if let Some(base) = self.workspaces.get(key) {
                tokio::spawn(held::recover(self.clone(), base, intent));
            }
        }
        let (pending, mut allowed): (Vec<_>, _) =
            self.store.open_grants().await?.into_iter().partition(|it| it.state == GrantState::Pending);
        pending.iter().for_each(|grant| expire_when_due(&self.context, grant));
        // Temporary ones ended with the last host, whether or not this can be recorded.
        allowed.retain(|it| it.terms.term != GrantTerm::Unspecified);
        if !allowed.is_empty() {
            let _ = self.store.write(|change| change.close(allowed.clone(), GrantState::Revoked)).await;
        }
        Ok(())
    }

    fn advisor(&self, workspace: &RunnerHandle, who: Who) -> Advisor {
        Advisor { host: self.context.clone(), workspace: workspace.clone(), role: who.role }
    }

    /// Ends every cell, once commands have had `grace` to finish. Connections stay open.
    pub async fn drain(&self, grace: Duration) {
        let end_cells = async {
            let runners = self.workspaces.runners();
            join_all(runners.iter().map(|it| it.ask_runner(|to| RunnerMessage::Retire(grace, to)))).await;
            self.workspaces.clear();
        };
        self.context.drain(end_cells).await;
    }
}

impl Deref for Api {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

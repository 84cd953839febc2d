//! Stopping an unnamed workspace's cell once it is idle.

use std::sync::Arc;
use std::time::Duration;

use execd_proto::text::shell_word;
use execd_proto::{Ps, PsResult};
use tokio::time::Instant;

use super::Runner;
use super::lifecycle::State;
use crate::outbox::Outbox;

/// How long an unused cell stays.
pub(super) const LINGER: Duration = Duration::from_secs(5);
/// The same, while it holds output or an ending that somebody may come back for, or many temporary files.
const LINGER_UNREAD: Duration = Duration::from_secs(600);

impl Runner {
    /// Keeps the cell for as long as this connection lasts.
    pub fn hold(&mut self, holder: Arc<Outbox>) {
        self.forget_closed_holders();
        self.holders.retain(|other| !Arc::ptr_eq(other, &holder));
        self.holders.push(holder);
    }

    fn forget_closed_holders(&mut self) {
        let last_used = &mut self.last_used;
        self.holders
            .retain(|holder| holder.closed().inspect(|&at| *last_used = at.max(*last_used)).is_none());
    }

    /// Whether a client holds the workspace or has work in it.
    pub async fn in_use(&mut self) -> bool {
        self.has_client() || self.has_work().await
    }

    /// Whether an action is in flight, or a process is left running.
    pub async fn has_work(&mut self) -> bool {
        self.is_awaited() || self.commands().await.is_some_and(|ps| ps.running + ps.lingering > 0)
    }

    fn has_client(&mut self) -> bool {
        self.forget_closed_holders();
        self.is_provisional || !self.holders.is_empty() || self.is_awaited()
    }

    fn is_awaited(&self) -> bool {
        let mut pending = self.relay().into_iter().flat_map(|relay| relay.pending.values());
        pending.any(|it| it.intent.is_some() || it.first.is_awaited() || !it.joined.is_empty())
            // A stopped execd cannot say what it has running, so it counts as busy.
            || self.relay().is_some_and(|relay| relay.hang_watch.is_stopped())
    }

    pub(super) async fn commands(&mut self) -> Option<PsResult> {
        self.relay()?;
        self.ask(Ps::default()).await.ok()
    }

    /// How to read a detached command whose ending no client has seen. A restart would lose its output.
    pub fn unread_command(&self) -> Option<String> {
        let command = shell_word(self.relay()?.unreported.back()?);
        let branch = self.record.branch.as_ref().map(|branch| format!("--branch {} ", branch.name));
        Some(format!("{}output {command}", branch.unwrap_or_default()))
    }

    pub(super) fn check_idle_later(&mut self, from: Instant) {
        if let State::Running { idle_check, .. } = &mut self.lifecycle.state {
            *idle_check = (!self.record.named).then(|| from + LINGER);
        }
    }

    pub(super) async fn stop_if_unused(&mut self) {
        let held = self.has_client();
        if !held && self.last_used.elapsed() < LINGER {
            return self.check_idle_later(self.last_used);
        }
        let reported = self.relay().is_none_or(|relay| relay.unreported.is_empty());
        match if held { None } else { self.commands().await } {
            Some(ps) if ps.running + ps.lingering > 0 => self.last_used = Instant::now(),
            Some(_) if self.last_used.elapsed() > LINGER_UNREAD => self.end_idle_cell().await,
            Some(ps) if ps.unread == 0 && reported => self.end_idle_cell_if_cheap().await,
            _ => {}
        }
        self.check_idle_later(Instant::now());
        self.publish();
    }
}

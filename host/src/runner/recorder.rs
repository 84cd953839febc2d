//! A recorder's life. It starts when it is first needed, and ends with the cell, or soon if there is none.

use std::path::PathBuf;
use std::time::Duration;

use execd_proto::{Code, Error, HistoryUsage, Reply, Result};
use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep_until, timeout};

use super::Runner;
use super::actions::unknown;
use super::idle::LINGER;
use super::job::is_of_history;
use crate::cell::Recorder;
use crate::peer::Peer;
use crate::store::{self, Who};

/// How long the end of a cell waits for the captures under way. The next recorder makes up for one that is cut off.
const FLUSH_TIME: Duration = Duration::from_secs(10);
/// One that dies younger is started again only for the next action.
const SHORT_LIFE: Duration = Duration::from_secs(1);

pub(super) struct Recording {
    pub recorder: Recorder,
    since: Instant,
}

impl Runner {
    fn recorder_dir(&self) -> PathBuf {
        self.host.state.folder(self.record.key).join("recorder")
    }

    /// Starts a recorder, in place of any other, and tells it of the actions that are running.
    pub async fn start_recorder(&mut self) -> Result<Peer> {
        self.stop_recorder().await;
        self.host.config.admit(self.record.setup.backend)?;
        let turn = self.account.slow_work.acquire().await;
        if !self.host.is_serving() {
            return Err(store::stopping());
        }
        let setup = &self.record.setup;
        let home = if setup.policy.image.is_some() { self.home(setup) } else { self.recorder_dir() };
        let spec = self.spec(setup, self.recorder_dir(), home);
        let recorder = Recorder::launch(&self.host.config.launcher, &self.host.homes, spec).await?;
        drop(turn);
        let peer = recorder.peer.clone();
        (self.recording, self.last_used) =
            (Some(Recording { recorder, since: Instant::now() }), Instant::now());
        self.begin_steps_again();
        Ok(peer)
    }

    /// Waits until the recorder has done what it has been sent.
    pub(super) async fn flush_recorder(&self) {
        let synced = self.recording.as_ref().map(|it| it.recorder.peer.call(execd_proto::Sync {}));
        let _ = timeout(FLUSH_TIME, OptionFuture::from(synced)).await;
    }

    /// Ends the recorder, if there is one. Says how it ended.
    pub(super) async fn stop_recorder(&mut self) -> String {
        self.flush_recorder().await;
        let Some(Recording { recorder, .. }) = self.recording.take() else { return "ended".into() };
        let has_died = recorder.peer.is_closed();
        let ended = recorder.end().await;
        if has_died {
            let (workspace, owner) = (&self.record.name, self.record.owner.uid);
            tracing::warn!(workspace, owner, why = ?ended, "a recorder died");
            self.audit(Who::host(), "died", &format!("the recorder {ended}")).await;
        }
        ended
    }

    /// Waits until the recorder has died, or has been idle without a cell. Then call [`Self::tend_recorder`].
    pub(super) fn recorder_is_due(&self) -> impl Future<Output = ()> + use<> {
        let peer = self.recording.as_ref().map(|it| it.recorder.peer.clone());
        let idle = (!self.is_up()).then(|| self.last_used + LINGER);
        async move {
            let Some(peer) = peer else { return std::future::pending().await };
            tokio::select! {
                () = peer.closed() => {}
                Some(()) = OptionFuture::from(idle.map(sleep_until)) => {}
            }
        }
    }

    /// A new recorder comes at once, so that it can tell what the running commands change from what follows.
    pub(super) async fn tend_recorder(&mut self) {
        let has_lived = self.recording.as_ref().is_some_and(|it| it.since.elapsed() > SHORT_LIFE);
        self.stop_recorder().await;
        if has_lived && self.is_up() && self.record.setup.history {
            let _ = self.start_recorder().await;
        }
    }

    /// Deletes the workspace's own history. A rewind that was cut off is put right first, if that can be done.
    pub async fn delete_history(&mut self) -> Result<()> {
        for intent in self.unsettled.clone().into_values().filter(|it| is_of_history(&it.entry.action)) {
            if self.recall(intent.clone()).await.is_err() {
                let reply = Reply::new(intent.entry.id.clone(), &intent.entry.action, unknown());
                self.settle(intent, &reply).await;
            }
        }
        OptionFuture::from(self.recording.take().map(|it| it.recorder.end())).await;
        self.history_usage = HistoryUsage::default();
        self.host.throw_away(&self.recorder_dir());
        // A full disk may refuse even the rename.
        store::discard(self.recorder_dir()).await;
        if self.recorder_dir().exists() {
            return Err(Error::new(
                Code::Io,
                "cannot delete the history",
                "Check the host's disk, and try again.",
            ));
        }
        Ok(())
    }
}

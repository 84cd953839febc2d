//! The host's hold on a branch's overlays, whose caches go stale when a directory beneath them changes.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use execd_proto::Result;
use execd_sandbox::order::drop_cache;
use execd_sandbox::{failed, handshake};

use super::launcher::{Launcher, Socket, in_time, report};

pub(super) struct Overlays(Arc<[OwnedFd]>);

impl Overlays {
    pub async fn receive(launcher: &mut Launcher, socket: &Socket) -> Result<Self> {
        let (count, fds) = launcher.report_with_any(socket, report!(Overlaid(_))).await?;
        if fds.len() == count { Ok(Self(fds.into())) } else { Err(failed(handshake::lost())) }
    }

    pub async fn drop_caches(&self) -> Result<()> {
        let all = self.0.clone();
        let dropped = tokio::task::spawn_blocking(move || all.iter().try_for_each(drop_cache));
        in_time(async { dropped.await.map_err(Into::into).flatten().map_err(failed) }).await
    }
}

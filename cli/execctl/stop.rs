//! What tells a server to stop.

use execd_proto::{Error, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Catches SIGTERM and SIGINT from now on, and gives a wait for either.
pub fn requested() -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).map_err(Error::internal);
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

//! Noticing a host that a signal has stopped, so that a caller gets an error and does not hang.

use std::time::Duration;

use execd_proto::{Channel, Code, Error, Retry};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use tokio::time::sleep;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// How many checks in a row must find it stopped. A short stop, as under a debugger, is only a delay.
const CHECKS: u32 = 3;

/// Returns the error to report once a signal has kept the peer stopped for 3 s, during which `waits` held.
///
/// A [`Client`](crate::Client) does this by itself. It is for a program that uses [`Route::channel`](crate::Route::channel).
pub async fn until_stopped(channel: &Channel, waits: impl Fn() -> bool) -> Error {
    let mut in_a_row = 0;
    loop {
        sleep(CHECK_EVERY).await;
        let stopped = waits().then(|| peer_pid(channel)).flatten().filter(|pid| is_stopped(*pid));
        in_a_row = if stopped.is_some() { in_a_row + 1 } else { 0 };
        if let Some(pid) = stopped.filter(|_| in_a_row == CHECKS) {
            let next = format_args!(
                "Have the host's owner run `kill -CONT {pid}`, then ask again under the same id."
            );
            let error = Error::new(Code::Disconnected, "the host has been stopped by a signal", next);
            return error.with_retry(Retry::AfterChange);
        }
    }
}

/// By nix, since rustix's `Pid` cannot hold the 0 that SO_PEERCRED gives for a peer in another pid namespace.
fn peer_pid(channel: &Channel) -> Option<i32> {
    getsockopt(channel, PeerCredentials).ok().map(|peer| peer.pid())
}

fn is_stopped(pid: i32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with('T'))
}

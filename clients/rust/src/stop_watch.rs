//! Noticing a host that a signal has stopped, so that nobody waits for it without a word.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use execd_proto::{Channel, Code, Error, Retry};
use tokio::time::sleep;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A short stop is only a delay.
const SIGHTINGS: u32 = 3;

/// What to tell the caller, once the peer has been stopped for a while in which the caller `waits`.
pub async fn until_stopped(channel: &Channel, waits: impl Fn() -> bool) -> Error {
    let mut sightings = 0;
    loop {
        sleep(LOOK_EVERY).await;
        let stopped = waits().then(|| peer_pid(channel)).flatten().filter(|pid| is_stopped(*pid));
        sightings = if stopped.is_some() { sightings + 1 } else { 0 };
        if let Some(pid) = stopped.filter(|_| sightings == SIGHTINGS) {
            let next = format_args!(
                "Have the host's owner run `kill -CONT {pid}`, then ask again under the same id."
            );
            let error = Error::new(Code::Disconnected, "the host has been stopped by a signal", next);
            return error.with_retry(Retry::AfterChange);
        }
    }
}

/// Not by rustix, whose type cannot hold the 0 of a peer in another pid namespace.
fn peer_pid(channel: &Channel) -> Option<i32> {
    let socket = UnixStream::from(channel.as_fd().try_clone_to_owned().ok()?);
    tokio::net::UnixStream::from_std(socket).ok()?.peer_cred().ok()?.pid()
}

fn is_stopped(pid: i32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with('T'))
}

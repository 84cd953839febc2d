//! Noticing an execd that a signal has stopped, so that clients get an error and do not hang.

use std::time::Duration;

use execd_proto::{Code, Error};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

const POLL_EVERY: Duration = Duration::from_secs(2);
/// A short stop is only a delay.
const STOPPED_POLLS: u32 = 3;

pub(super) struct StopWatch {
    pid: u32,
    polls: Interval,
    /// How many polls in a row have found it stopped.
    stopped_polls: u32,
}

impl StopWatch {
    pub fn new(pid: u32) -> Self {
        let mut polls = interval_at(Instant::now() + POLL_EVERY, POLL_EVERY);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { pid, polls, stopped_polls: 0 }
    }

    pub fn is_stopped(&self) -> bool {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid)).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with('T'))
    }

    pub fn reset(&mut self) {
        self.stopped_polls = 0;
    }

    /// The error for waiting clients, once execd has been stopped for a while. Cancel safe.
    pub async fn stopped(&mut self) -> Error {
        loop {
            self.polls.tick().await;
            self.stopped_polls = if self.is_stopped() { self.stopped_polls.saturating_add(1) } else { 0 };
            if self.stopped_polls >= STOPPED_POLLS {
                let pid = self.pid;
                let next = format_args!(
                    "Have its owner run `kill -CONT {pid}` or restart the workspace, then repeat the id."
                );
                return Error::new(Code::Io, "the workspace's execd has been stopped by a signal", next);
            }
        }
    }
}

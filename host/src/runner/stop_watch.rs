//! Noticing an execd that a signal has stopped, so that nobody waits for it without a word.

use std::time::Duration;

use execd_proto::{Code, Error};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A short stop is only a delay.
const SIGHTINGS: u32 = 3;

pub(super) struct StopWatch {
    pid: u32,
    looks: Interval,
    /// How many looks in a row have found it stopped.
    sightings: u32,
}

impl StopWatch {
    pub fn over(pid: u32) -> Self {
        let mut looks = interval_at(Instant::now() + LOOK_EVERY, LOOK_EVERY);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { pid, looks, sightings: 0 }
    }

    pub fn is_stopped(&self) -> bool {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid)).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with('T'))
    }

    pub fn heard(&mut self) {
        self.sightings = 0;
    }

    /// What to tell those who wait, once execd has been stopped for a while. Nothing is lost if the future is dropped.
    pub async fn alarm(&mut self) -> Error {
        loop {
            self.looks.tick().await;
            self.sightings = if self.is_stopped() { self.sightings.saturating_add(1) } else { 0 };
            if self.sightings >= SIGHTINGS {
                let pid = self.pid;
                let next = format_args!(
                    "Have its owner run `kill -CONT {pid}` or restart the workspace, then repeat the id."
                );
                return Error::new(Code::Io, "the workspace's execd has been stopped by a signal", next);
            }
        }
    }
}

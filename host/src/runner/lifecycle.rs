//! The states of a runner's cell, and when it is restarted. It does no I/O, and `C` is whatever stands for the cell.

use std::time::Duration;

use execd_proto::Error;
use tokio::time::Instant;

/// The wait before a restart doubles from the first of these to the second. After a long life there is none.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(30));
const LONG_LIFE: Duration = Duration::from_secs(10);

pub(super) enum State<C> {
    Stopped,
    /// A cell is to be started at this time.
    Restarting(Instant),
    Running {
        cell: C,
        since: Instant,
        /// When to see whether it is still in use. A named workspace is never idle.
        idle_check: Option<Instant>,
        /// A branch's cell whose workspace is stopped. It runs only to list or diff changes.
        review_only: bool,
    },
    /// A rebuild was cut off, and nothing restarts until that is settled.
    NeedsRepair,
    /// The workspace is gone, or the host has stopped. Every request gets this error.
    Ended(Error),
}

pub(super) struct Lifecycle<C> {
    pub state: State<C>,
    backoff: Duration,
    pub restarts: u32,
    pub last_failure: String,
}

impl<C> Lifecycle<C> {
    pub fn new() -> Self {
        Self { state: State::Stopped, backoff: Duration::ZERO, restarts: 0, last_failure: String::new() }
    }

    pub fn cell(&self) -> Option<&C> {
        if let State::Running { cell, .. } = &self.state { Some(cell) } else { None }
    }

    pub fn cell_mut(&mut self) -> Option<&mut C> {
        if let State::Running { cell, .. } = &mut self.state { Some(cell) } else { None }
    }

    pub fn ended(&self) -> Option<&Error> {
        if let State::Ended(answer) = &self.state { Some(answer) } else { None }
    }

    /// When the next restart or idle check is due.
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Restarting(at) => Some(at),
            State::Running { idle_check, .. } => idle_check,
            _ => None,
        }
    }

    /// Takes the cell out, or cancels a restart.
    pub fn stop(&mut self) -> Option<C> {
        match std::mem::replace(&mut self.state, State::Stopped) {
            State::Running { cell, .. } => return Some(cell),
            lasting @ (State::NeedsRepair | State::Ended(_)) => self.state = lasting,
            State::Stopped | State::Restarting(_) => {}
        }
        None
    }

    /// Counts the death of the running cell.
    pub fn died(&mut self, now: Instant) {
        if matches!(self.state, State::Running { since, .. } if now - since > LONG_LIFE) {
            self.backoff = Duration::ZERO;
        }
        self.restarts += 1;
    }

    pub fn restart_later(&mut self, now: Instant) {
        if matches!(self.state, State::Stopped | State::Restarting(_)) {
            self.state = State::Restarting(now + self.backoff);
            self.backoff = (self.backoff * 2).clamp(BACKOFF.0, BACKOFF.1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn running(since: Instant) -> State<()> {
        State::Running { cell: (), since, idle_check: None, review_only: false }
    }

    #[test]
    fn restarts_slow_down_until_a_cell_lives_long() {
        let (mut lifecycle, start) = (Lifecycle::new(), Instant::now());
        let waits = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 10, 11, 0].map(|lived| {
            let now = start + Duration::from_secs(lived);
            lifecycle.state = running(start);
            lifecycle.died(now);
            assert_eq!(lifecycle.stop(), Some(()));
            lifecycle.restart_later(now);
            (lifecycle.deadline().unwrap() - now).as_millis()
        });
        assert_eq!(waits, [0, 100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000, 0, 100]);
        assert_eq!((lifecycle.restarts, lifecycle.stop(), lifecycle.deadline()), (14, None, None));
    }

    #[test]
    fn nothing_restarts_beside_a_cell_before_a_repair_or_after_the_end() {
        let now = Instant::now();
        for (state, outlasts_stop) in
            [(running(now), false), (State::NeedsRepair, true), (State::Ended(Error::id_expired()), true)]
        {
            let mut lifecycle = Lifecycle { state, ..Lifecycle::new() };
            lifecycle.restart_later(now);
            assert_eq!(lifecycle.deadline(), None);
            lifecycle.stop();
            lifecycle.restart_later(now);
            assert_eq!(lifecycle.deadline().is_none(), outlasts_stop);
        }
    }
}

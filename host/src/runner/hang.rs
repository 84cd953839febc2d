//! What is done about an execd that stands still while requests are in flight.

use std::time::Duration;

use execd_proto::{Action, Code, Effect, Error, Hello, Kind};

use super::Job;
use super::job::is_recorded;
use super::relay::{Pending, Relay};
use crate::hang_watch::{HANG_TIME, PING_AFTER};

/// A shorter stop by a signal is only a delay.
const STOPPED_TIME: Duration = Duration::from_secs(4);

impl Relay {
    pub(super) fn look_for_hang(&mut self) {
        // A command may be waiting for that.
        self.network.iter().for_each(|network| network.egress.check_process());
        let is_overdue =
            |it: &Pending| works_on_files(&it.first.action) && it.first.since.elapsed() > HANG_TIME;
        let still = self.hang_watch.look(self.pending.values().any(is_overdue));
        if still >= HANG_TIME {
            tracing::warn!(pid = self.pid, "an execd hung");
            self.kill_for("hung");
        } else if still >= STOPPED_TIME && self.hang_watch.is_stopped() {
            self.fail_waiters();
        } else if still == PING_AFTER {
            // It may be waiting for a silent command.
            self.send(Job::own(Hello {}).0, None, None);
        }
    }

    /// Gives every waiting client an error. What was sent still runs, once, if execd is continued in time.
    fn fail_waiters(&mut self) {
        let pid = self.pid;
        let next = format_args!(
            "Have its owner run `kill -CONT {pid}` or restart the workspace, then repeat the id."
        );
        let why = Error::new(Code::Io, "the workspace's execd has been stopped by a signal", next);
        for Pending { first, joined, .. } in self.pending.values_mut() {
            let acts = is_recorded(&first.action) || matches!(first.action, Action::Input(_));
            let effect = if acts { Effect::Unknown } else { Effect::None };
            [first].into_iter().chain(joined).for_each(|job| job.fail_early(why.clone().with_effect(effect)));
        }
    }
}

/// Whether it waits for no command and no event, so that some thread is at work until it is answered.
fn works_on_files(action: &Action) -> bool {
    use Action::{List, Read, Realpath, Search, Stat};
    action.kind() == Kind::Change || matches!(action, Read(_) | Stat(_) | Realpath(_) | List(_) | Search(_))
}

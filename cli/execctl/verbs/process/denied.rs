//! Telling the caller which servers a command was refused, and how to get them.

use execd_proto::text::show_line;
use execd_proto::{Denial, Ending};

use crate::report;
use crate::session::Session;

/// A command that has succeeded did without them, as npm does without its check for a newer npm.
pub fn report(session: &Session, denied: &[Denial], ending: Option<&Ending>) {
    if session.json || denied.is_empty() || ending.is_some_and(Ending::succeeded) {
        return;
    }
    for denial in denied {
        report::note(show_line(&denial.to_string()));
    }
    if denied.iter().any(Denial::lacks_value) {
        return note!("next: {}", Denial::how_to_give(&session.invocation));
    }
    let flags: Vec<_> = denied.iter().filter(|it| it.grant.is_some()).map(Denial::flags).collect();
    if flags.is_empty() {
        return note!("next: {}", Denial::FINAL);
    }
    let (execctl, flags) = (&session.invocation, show_line(&flags.join(" ")));
    // Only an unnamed workspace, whose name ends in `+` and a hash, takes its policy from each call.
    if session.name.contains('+') {
        return note!("next: Pass {flags}, and run it again.");
    }
    note!("next: Ask with `{execctl} grant request {flags} --why TEXT`, then run it again.");
}

//! The host, through `execctl serve` and the real programs.

mod access;
mod bounded;
mod chaos;
mod disk;
mod embedded;
mod experimental;
mod faults;
mod leases;
mod ledger;
mod lifecycle;
mod limits;
mod model;
mod once;
mod rebuild;
mod record;
mod runsc;
mod soak;
mod store;
mod supervisor;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::harness::*;

/// A command that adds a line to `runs`, and then lasts until there is a file `go`.
fn counted() -> Exec {
    sh("echo run >> runs; until [ -e go ]; do sleep 0.01; done; echo done")
}

/// Requires an error that has this code and leaves open what the action did.
#[track_caller]
fn in_doubt<T: Debug>(result: Result<T>, code: Code) {
    let error = result.unwrap_err();
    assert!(error.is(code) && error.effect() == Effect::Unknown, "{error:?}");
}

#[track_caller]
fn await_run(tree: &Tree) {
    eventually("the command runs", || tree.has("runs") && !tree.read("runs").is_empty());
}

/// Sends [`counted`] under the id `it`, and waits until it runs.
#[track_caller]
fn start_counted(wire: &Wire, tree: &Tree) {
    wire.send("it", counted());
    await_run(tree);
}

/// A copy of execd's end of its channel.
fn borrow_channel(execd: u32) -> Option<OwnedFd> {
    let execd = pidfd_open(Pid::from_raw(execd as i32).unwrap(), PidfdFlags::empty()).unwrap();
    let channel = pidfd_getfd(execd, 3, PidfdGetfdFlags::empty());
    channel.inspect_err(|_| skip("this user cannot borrow a descriptor of execd")).ok()
}

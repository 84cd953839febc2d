//! Keeping commands within the workspace's limits on memory and processes.
//!
//! The kernel does the limiting. When memory runs out it also ends a command, but when processes run out it only
//! refuses more, and a fork bomb would then hold them all for good. So each command is watched, and the one to
//! blame is ended.

mod cgroup;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use execd_proto::Ending;
use rustix::process::{Resource, Rlimit, Signal, getrlimit};
use tokio::time::{sleep, timeout};

use self::cgroup::Cgroup;
use super::command::{Command, Phase, State};
use super::inherit::lower;
use crate::sys::{self, Image};

/// How often a command with live processes is looked at.
pub(super) const PERIOD: Duration = Duration::from_millis(100);
/// While there is no shortage, /proc is scanned for an ended command's processes only once in this many periods.
const CALM_LOOKS: u32 = 50;
/// The most processes and threads that commands get when no limit is named.
pub(super) const DEFAULT_PIDS: u32 = 16_384;
/// RLIMIT_NPROC also counts the threads that execd always has.
const OWN_THREADS: u64 = 2;
/// A shell that exits because fork failed frees this many processes at most.
const FREED_BY_EXIT: u64 = 3;

/// What limits commands, and not execd.
pub enum Bounds {
    /// Each command gets a cgroup of its own in this one, which carries the limits.
    Cgroup {
        /// A cgroup v2 directory with no process in it.
        parent: OwnedFd,
        /// Starts each name, since other execds may share the directory.
        prefix: String,
    },
    /// RLIMIT_NPROC. It counts a user's processes in a user namespace, so the workspace must have its own.
    Processes(u32),
}

/// The bounds of one command.
pub(super) enum Bound {
    Cgroup(Cgroup),
    Processes(u64),
}

impl Bounds {
    /// The limit on processes when none is named. It leaves most of what the machine can have to its other programs.
    pub fn default_pids() -> u32 {
        let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok();
        let limits = ["pid_max", "threads-max"].into_iter().filter_map(read);
        limits.map(|it: u32| it / 4).fold(DEFAULT_PIDS, u32::min)
    }

    /// The default limit without a user namespace, where RLIMIT_NPROC also counts the user's other processes.
    pub(crate) fn beside_others() -> Self {
        Self::Processes(Self::default_pids().saturating_add(machine_tasks().unwrap_or(0)))
    }

    /// Sets `image` up so that its process starts within these bounds.
    pub(super) fn impose(&self, image: &mut Image, tag: u64) -> io::Result<Bound> {
        match self {
            Self::Cgroup { parent, prefix } => {
                let cgroup = Cgroup::make(parent, format!("{prefix}{tag:x}"))?;
                image.cgroup = Some(cgroup.procs_file()?);
                Ok(Bound::Cgroup(cgroup))
            }
            Self::Processes(most) => {
                let limits = &mut image.attributes.limits;
                let callers = limits.iter().find(|(resource, _)| *resource == Resource::Nproc);
                let inherited = callers.map_or_else(|| getrlimit(Resource::Nproc), |(_, limit)| *limit);
                let most = Some(u64::from(*most) + OWN_THREADS);
                let (current, maximum) = (lower(inherited.current, most), lower(inherited.maximum, most));
                limits.push((Resource::Nproc, Rlimit { current, maximum }));
                Ok(Bound::Processes(current.unwrap_or(u64::MAX)))
            }
        }
    }
}

/// Watches a command until its last process is gone.
pub(super) async fn watch(command: Arc<Command>) {
    let Some(bound) = &command.bound else { return };
    let (mut refusals, mut calm_looks) = (0, 0);
    loop {
        let _ = timeout(PERIOD, command.until(State::is_over)).await;
        let over = command.state.borrow().is_over();
        let hoards = match bound {
            Bound::Cgroup(cgroup) if over && cgroup.remove() => return,
            Bound::Cgroup(cgroup) => {
                let now = cgroup.refusals();
                std::mem::replace(&mut refusals, now) < now && cgroup.hoards()
            }
            // Scanning /proc is slow, so it waits for the second period after the end, when the reply has been sent.
            Bound::Processes(most) if is_calm(*most) => {
                calm_looks = (calm_looks + u32::from(over)) % CALM_LOOKS;
                if calm_looks == 2 && command.tree.tasks().await == 0 {
                    return;
                }
                false
            }
            Bound::Processes(most) => match command.tree.tasks().await {
                0 if over => return,
                tasks => hoards(tasks, *most, 0),
            },
        };
        if hoards {
            end(&command, bound).await;
        }
        if over {
            sleep(PERIOD).await;
        }
    }
}

/// Adds to the ending of a command's own process whether a limit was the cause.
pub(super) async fn explain(command: &Command, ending: Ending) -> Ending {
    let Some(bound) = &command.bound else { return ending };
    let failed = !ending.succeeded();
    let (out_of_memory, refused, hoards) = match bound {
        Bound::Cgroup(cgroup) => {
            let refused = cgroup.refusals() > 0;
            (cgroup.ran_out_of_memory(), refused, refused && cgroup.hoards())
        }
        Bound::Processes(most) if is_calm(*most) => (false, false, false),
        Bound::Processes(most) => {
            let hoards = hoards(command.tree.tasks().await, *most, if failed { FREED_BY_EXIT } else { 0 });
            (false, hoards, hoards)
        }
    };
    if hoards {
        end(command, bound).await;
    }
    Ending { out_of_memory, out_of_processes: failed && refused, ..ending }
}

/// Whether the whole machine has too few processes for any command to hoard them.
fn is_calm(most: u64) -> bool {
    machine_tasks().is_some_and(|tasks| u64::from(tasks) * 2 + OWN_THREADS <= most)
}

/// How many processes and threads there are, in every namespace.
fn machine_tasks() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split(['/', ' ']).nth(4)?.parse().ok()
}

/// Whether a command has most of what RLIMIT_NPROC allows, and no more than `spare` is left.
fn hoards(tasks: u64, most: u64, spare: u64) -> bool {
    tasks * 2 > most - OWN_THREADS.min(most) && sys::has_reached_nproc(most.saturating_sub(spare))
}

async fn end(command: &Command, bound: &Bound) {
    command.update(|state| {
        state.out_of_processes = true;
        if let Phase::Ended(ending) = &mut state.phase {
            ending.out_of_processes = true;
        }
    });
    match bound {
        Bound::Cgroup(cgroup) => cgroup.kill(),
        // Stop them all first, or the survivors would fork to replace each one that is killed.
        Bound::Processes(_) => drop(command.tree.signal(&[Signal::STOP]).await),
    }
    let _ = command.end_processes(Duration::ZERO).await;
}

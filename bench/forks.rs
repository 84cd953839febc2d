//! Forks: the time to a new one's first reply, at any depth, and what idle ones take.

use std::cell::RefCell;
use std::time::Duration;

use execd_proto::{Abort, Checkpoint, CreateBranch, Exec, Stat};

use crate::branches::SHRINK;
use crate::harness::{argv, family};
use crate::host::Host;
use crate::measure::{Race, Team, row, time};
use crate::peers::wrappers;
use crate::setup::{Caller, kib, succeed, write_small};

const FILES: usize = 1000 / SHRINK;
const DEPTH: usize = if SHRINK == 1 { 50 } else { 5 };
const LIVE: usize = 1000 / SHRINK;
pub const POINT: &str = "ready";
/// Longer than a thread without work stays.
const SETTLING: Duration = Duration::from_secs(12);

pub fn start() {
    let (host, mut caller) = prepared();
    for depth in 1..DEPTH {
        fork(&mut caller, &format!("b{depth}"), &format!("b{}", depth - 1));
        work(&mut caller, depth);
    }
    let Some(bubblewrap) = wrappers::bubblewrap(&host.sandbox) else { return };
    let caller = RefCell::new(caller);
    let to_first_reply = |parent: &str| {
        let caller = &mut caller.borrow_mut();
        let took = time(|| (fork(caller, "fork", parent), caller.call(Stat::default())));
        caller.call(Abort { name: "fork".into(), list_changes: false });
        took
    };
    let deepest = format!("b{}", DEPTH - 1);
    Race::new("fork a checkpoint, to its first reply", "bubblewrap", || {
        succeed(bubblewrap().arg("/bin/true"))
    })
    .with(Team::Ours, "at depth 1", || to_first_reply("b0"))
    .with(Team::Ours, &format!("at depth {DEPTH}"), || to_first_reply(&deepest))
    .run(200);
}

pub fn idle() {
    let (host, caller) = prepared();
    weigh(&host, caller, LIVE);
}

/// Forks the checkpoint of `b0` so many times, and keeps each alive.
pub fn weigh(host: &Host, mut caller: Caller, live: usize) {
    // The first fork makes the layers that all share.
    let mut live_fork = |n| {
        fork(&mut caller, &format!("f{n}"), "b0");
        // A branch with nothing running has no process after a few seconds.
        caller.call(Exec { detach: true, ..argv(&["sleep", "3600"]) });
    };
    live_fork(0);
    let disk = || {
        let said = host.sandbox.home.sh("du -sk .local/state/execd 2>/dev/null; true");
        said.split('\t').next().unwrap().parse::<u64>().unwrap()
    };
    let before = disk();
    let took = time(|| (1..live).for_each(live_fork));
    row(&format!("make {live} forks, and start a command in each"), format_args!("{took:.1?}"));

    std::thread::sleep(SETTLING);
    let is_ours = |pid: &u32| std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it != b"sleep\n");
    let ours = family(host.process.0.id()).into_iter().filter(is_ours);
    let pss: Option<u64> = ours.map(|pid| kib(&format!("/proc/{pid}/smaps_rollup"), "Pss:")).sum();
    let each = |kib: u64| format!("{:.2} MiB", kib as f64 / 1024.0 / live as f64);
    let what = "proportional memory of each, host included";
    row(what, pss.map_or("skipped: only root can read execd's memory map".into(), each));
    row("disk of each", format_args!("{} KiB", (disk() - before) / (live as u64 - 1)));
}

/// A host whose workspace has a repository, and a connection to its branch `b0`, which has a checkpoint.
fn prepared() -> (Host, Caller) {
    let host = Host::start();
    let tree = host.sandbox.tree.mkdir("w");
    (0..FILES).for_each(|n| tree.write(format!("src/{}/{n}", n / 20), format!("{n}\n")));
    tree.commit_all();
    let mut caller = host.workspace("w");
    caller.branch = caller.call(CreateBranch { name: "b0".into(), ..CreateBranch::default() }).name;
    work(&mut caller, 0);
    (host, caller)
}

fn work(caller: &mut Caller, depth: usize) {
    caller.call(write_small(&format!("work-{depth}")));
    caller.call(Checkpoint { name: POINT.into(), delete: false });
}

/// Forks a branch's checkpoint, and has `caller` act in the fork.
fn fork(caller: &mut Caller, name: &str, parent: &str) {
    caller.branch = parent.into();
    let request = CreateBranch { name: name.into(), point: POINT.into(), ..CreateBranch::default() };
    caller.branch = caller.call(request).name;
}

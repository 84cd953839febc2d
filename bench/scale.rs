//! One host with many workspaces, idle or busy, and one workspace with many actions.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use execd_proto::Mkdir;

use crate::host::Host;
use crate::measure::{Race, Team, Times, ratio, row, time};
use crate::peers::Server;
use crate::setup::{Caller, kib};

/// A debug build only shows that the suite works.
const SHRINK: usize = if cfg!(debug_assertions) { 10 } else { 1 };
const LIVE: usize = 1000 / SHRINK / SHRINK;
const BUSY: usize = 100 / SHRINK;
const ACTIONS: usize = 1_000_000 / SHRINK / SHRINK;
/// Longer than any timer that a start leaves behind.
const IDLE: Duration = Duration::from_secs(6);
const BUSY_ROUND: Duration = Duration::from_secs(1);

/// What an agent does over and over.
fn step(caller: &mut Caller) {
    caller.write("file");
    caller.read("file");
}

pub fn idle() {
    let host = Host::start();
    let mut caller = Caller::new(host.connect());
    let mut pids = vec![host.process.0.id()];
    let kernel_before = kernel_kib();
    let took = time(|| {
        for name in (0..LIVE).map(|n| format!("w{n}")) {
            pids.push(caller.call(host.create(&name)).pid);
            caller.workspace = name;
            step(&mut caller);
            assert!(caller.run_true());
        }
    });
    row(&format!("create and use {LIVE} live workspaces"), format_args!("{took:.1?}"));

    let cpu = || pids.iter().flat_map(|&pid| cpu_by_thread(pid)).collect::<HashMap<_, _>>();
    std::thread::sleep(Duration::from_secs(1));
    let before = cpu();
    std::thread::sleep(IDLE);
    let used = cpu().iter().map(|(thread, ran)| ran - before.get(thread).unwrap_or(&0)).sum();
    assert!(before.len() > LIVE, "this kernel does not tell how long threads ran");
    row(
        &format!("their CPU and the host's, idle for {IDLE:?}"),
        format_args!("{:.1?}", Duration::from_nanos(used)),
    );

    let each = |kib: u64| format!("{:.2} MiB", kib as f64 / 1024.0 / LIVE as f64);
    let pss: Option<u64> = pids.iter().map(|pid| kib(&format!("/proc/{pid}/smaps_rollup"), "Pss:")).sum();
    let what = "proportional memory of each, host included";
    row(what, pss.map_or("skipped: only root can read execd's memory map".into(), each));
    row("growth of the kernel's memory for each", each(kernel_kib().saturating_sub(kernel_before)));

    let lonely_host = Host::start();
    let mut lonely = lonely_host.workspace("w");
    let race = Race::new("write and read in one of them", "alone on a host", || time(|| step(&mut lonely)));
    let standings = race.with(Team::Ours, "beside the idle ones", || time(|| step(&mut caller))).run(10_000);
    row(
        "  the ratio of their p99",
        format_args!("{:.2}×", ratio(standings.sides[1].2.p99(), standings.sides[0].2.p99())),
    );
}

pub fn busy() {
    let host = Host::start();
    let mut callers: Vec<_> = (0..BUSY).map(|n| host.workspace(&format!("w{n}"))).collect();
    let (mut few, mut many) = (vec![0; 2], vec![0; BUSY]);
    let mut took = [Duration::ZERO; 2];
    for _ in 0..5 {
        for (counts, took) in [&mut few, &mut many].into_iter().zip(&mut took) {
            let start = Instant::now();
            std::thread::scope(|scope| {
                for (caller, count) in callers.iter_mut().zip(counts) {
                    scope.spawn(move || {
                        while start.elapsed() < BUSY_ROUND {
                            step(caller);
                            *count += 2;
                        }
                    });
                }
            });
            *took += start.elapsed();
        }
    }
    let rate = |counts: &[u32], took: Duration| f64::from(counts.iter().sum::<u32>()) / took.as_secs_f64();
    let (two, all) = (rate(&few, took[0]), rate(&many, took[1]));
    row(
        &format!("{BUSY} busy workspaces"),
        format_args!("{all:.0} actions a second, {:.2}× two ({two:.0})", all / two),
    );
    many.sort();
    row(
        "  the least served of them",
        format_args!("{:.2}× the median", f64::from(many[0]) / f64::from(many[BUSY / 2])),
    );
}

/// The last actions of an old workspace race the first of a new one, on another host.
pub fn long_life() {
    // It is recorded as any change is, and asks nothing of the disk.
    let act = |caller: &mut Caller| time(|| caller.call(Mkdir { path: "dir".into(), ..Mkdir::default() }));
    let (old_host, new_host) = (Host::start(), Host::start());
    let mut old = old_host.workspace("w");
    let pids = [old_host.process.0.id(), old.call(execd_proto::Show { name: "w".into() }).pid];
    let resident = || pids.map(|pid| kib(&format!("/proc/{pid}/status"), "VmRSS:").unwrap());
    let (mut early, mut times) = ([0; 2], Vec::new());
    for n in 0..ACTIONS {
        times.push(act(&mut old));
        early = if n == ACTIONS / 10 { resident() } else { early };
    }
    let total: Duration = times.iter().sum();
    row(
        &format!("{ACTIONS} actions in one workspace"),
        format_args!("{total:.1?}; each {}", Times::of(times)),
    );
    row(
        "  KiB resident in the host and in execd",
        format_args!("{early:?} after a tenth, {:?} at the end", resident()),
    );
    let mut new = new_host.workspace("w");
    Race::new("one more thousand", "the first thousand", || act(&mut new))
        .with(Team::Ours, "the last", || act(&mut old))
        .run(1000);
}

/// The nanoseconds that each of a process's threads has run.
fn cpu_by_thread(pid: u32) -> impl Iterator<Item = (PathBuf, u64)> {
    std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().filter_map(|thread| {
        let times = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some((thread.path(), times.split(' ').next()?.parse().ok()?))
    })
}

/// What the whole machine's kernel holds, which no process's share counts.
fn kernel_kib() -> u64 {
    ["Slab:", "KernelStack:", "PageTables:", "Percpu:"].iter().filter_map(|it| kib("/proc/meminfo", it)).sum()
}

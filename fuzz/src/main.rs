//! Hands libFuzzer's inputs to the target that `FUZZ_TARGET` names, for `FUZZ_SECONDS`.
//!
//! libFuzzer's own limits go by the clock. These go by CPU time, and so mean the same on a busy machine.

#![no_main]

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, fs};

use execd_fuzz::{TARGETS, Target};
use rustix::process::{Signal, getpid, kill_process};
use rustix::time::{ClockId, clock_gettime};

/// An input of a few KiB that takes longer than this has found something that does not scale.
const SLOW: Duration = Duration::from_secs(1);

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = env::var("FUZZ_TARGET").expect("FUZZ_TARGET");
    TARGETS.iter().find(|(name, _)| *name == wanted).expect("no such target").1
});

static BUDGET: LazyLock<Duration> = LazyLock::new(|| {
    env::var("FUZZ_SECONDS").map_or(Duration::MAX, |it| Duration::from_secs(it.parse().expect("seconds")))
});

static INPUTS: AtomicU64 = AtomicU64::new(0);

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Of the gits that targets have run: `cutime` and `cstime` in proc_pid_stat(5), which count in hundredths.
fn childrens_time() -> Duration {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(13).take(2);
    Duration::from_millis(ticks.map(|it| it.parse::<u64>().unwrap() * 10).sum())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let start = cpu_time();
    TARGET(input);
    let end = cpu_time();
    assert!(end - start < SLOW, "the input took {:?}", end - start);
    if INPUTS.fetch_add(1, Relaxed).is_multiple_of(64) && end + childrens_time() > *BUDGET {
        // Asks libFuzzer to print its figures and exit with success.
        kill_process(getpid(), Signal::USR1).unwrap();
    }
});

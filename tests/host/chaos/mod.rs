//! Clients work and retry beside an owner who edits and commits, while connections drop and the host and each kind of
//! process that it starts are killed at random moments.
//!
//! `EXECD_CHAOS_KILLS` makes the run longer, `EXECD_CHAOS_SEED` makes it another, and `EXECD_CHAOS_JOBS` runs so many
//! rounds side by side. The seed decides what is done and how long the pauses are; where a kill lands is up to the
//! scheduler.

mod checker;
mod client;
mod owner;
mod round;
mod sabotage;
mod work;

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use self::client::Event;
use self::round::{Round, Servers};
use super::*;

/// A long run is many of these, each on a host of its own, and checked by itself.
const KILLS_A_ROUND: u64 = 50;

/// How often each kind of process was killed, and each kind of work got each kind of answer.
type Tally = BTreeMap<String, u64>;

#[test]
fn the_promises_hold_whatever_is_killed() {
    skip_unless!(installed("curl"));
    let (kills, first) = (setting("EXECD_CHAOS_KILLS", 2 * KILLS_A_ROUND), setting("EXECD_CHAOS_SEED", 1));
    let (rounds, next, began) = (kills.div_ceil(KILLS_A_ROUND), AtomicU64::new(0), Instant::now());
    let (tally, faults) = (Mutex::new(Tally::new()), Mutex::new(Vec::new()));
    let job = || {
        let servers = Servers::start();
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|it| *it < rounds) {
            let seed = first + seed;
            let mut round =
                Round::new(seed, (seed.is_multiple_of(2) && is_root()).then_some(ALICE), &servers);
            round.play(work::ALL, |killer| (0..KILLS_A_ROUND).for_each(|_| killer.kill_any()));
            let found = [checker::check(&round), round.end()].concat();
            round.count(&mut tally.lock().unwrap());
            found.iter().for_each(|fault| println!("with seed {seed}: {fault}"));
            faults.lock().unwrap().extend(found);
        }
    };
    std::thread::scope(|scope| (0..setting("EXECD_CHAOS_JOBS", 1)).for_each(|_| drop(scope.spawn(job))));
    let (tally, faults) = (tally.into_inner().unwrap(), faults.into_inner().unwrap());
    println!("{} kills in {:.0?}: {tally:#?}", rounds * KILLS_A_ROUND, began.elapsed());
    assert!(faults.is_empty(), "{} faults, each printed above", faults.len());
}

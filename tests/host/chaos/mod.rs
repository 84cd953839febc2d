//! Clients work and retry while connections drop, and execd and the host are killed at random moments.
//!
//! `EXECD_CHAOS_KILLS` makes the run longer, and `EXECD_CHAOS_SEED` makes it another. The seed decides what is done
//! and how long the pauses are; where a kill lands is up to the scheduler.

mod checker;
mod client;

use std::sync::atomic::{AtomicBool, Ordering};

use self::client::{Client, History};
use super::*;

const CLIENTS: usize = 4;
/// A long run is many of these, each on a host of its own, and checked by itself.
const KILLS_A_ROUND: u64 = 50;

#[test]
fn the_promises_hold_whatever_is_killed() {
    let (kills, seed) = (setting("EXECD_CHAOS_KILLS", 2 * KILLS_A_ROUND), setting("EXECD_CHAOS_SEED", 1));
    let mut tally = checker::Tally::new();
    let (mut number, rounds) = (0, kills.div_ceil(KILLS_A_ROUND));
    // A slow machine gets little done between kills, and goes on for longer.
    while number < rounds || tally.keys().filter(|it| it.ends_with(": done")).count() < 6 {
        assert!(number < rounds + 40, "little was done: {tally:?}");
        let rootless = (seed + number).is_multiple_of(2) && is_root();
        let faults = round(seed + number, rootless.then_some(ALICE), |_| (), &mut tally);
        assert!(faults.is_empty(), "with seed {}:\n{}", seed + number, faults.join("\n"));
        number += 1;
    }
    println!("{} kills: {tally:#?}", number * KILLS_A_ROUND);
}

/// Requires that the checker finds one of these faults, once each restart follows some sabotage.
fn found_with(sabotage: fn(&Served), faults: &[&str]) {
    let finds = |seed| {
        let found = round(seed, None, sabotage, &mut Default::default()).concat();
        faults.iter().any(|fault| found.contains(fault))
    };
    assert!((1..=20).any(finds), "the checker saw nothing");
}

#[test]
fn without_the_ledger_the_checker_finds_a_second_run() {
    found_with(
        |host| host.tamper("DELETE FROM actions WHERE scope >= 0; DELETE FROM intents"),
        &["ran twice"],
    );
}

#[test]
fn without_recovery_the_checker_finds_an_unfinished_change() {
    let lose_journals = |host: &Served| {
        for folder in host.folders() {
            let _ = fs::remove_dir_all(folder.join("journal"));
        }
    };
    found_with(lose_journals, &["is half made", "was staged and left"]);
}

/// Gives what the checker finds wrong.
fn round(seed: u64, user: Option<u32>, sabotage: fn(&Served), tally: &mut checker::Tally) -> Vec<String> {
    let mut host = Served::by(user);
    host.tree.write("log", "");
    (0..CLIENTS).for_each(|client| client::prepare(&host.tree, client));
    host.tree.commit_all();
    for setting in ["user.name", "user.email"] {
        host.tree.git(&["config", setting, "chaos"]);
    }
    host.with_workspace();

    let (socket, outside, stop) = (host.socket.clone(), host.outside.clone(), AtomicBool::new(false));
    let (mut random, mut seen) = (StdRng::seed_from_u64(seed), Vec::new());
    let histories: Vec<History> = std::thread::scope(|scope| {
        let start = |number| {
            let client = Client::new(number, random.random(), &socket, &outside);
            scope.spawn(|| client.work(|| stop.load(Ordering::Relaxed)))
        };
        let clients: Vec<_> = (0..CLIENTS).map(start).collect();
        let stopper = Stopper(&stop);
        for _ in 0..KILLS_A_ROUND {
            let cells = cells_of(&host);
            // Some kills come during recovery, and most in the midst of work.
            let longest = [5, 60, 200][random.random_range(0..3)];
            std::thread::sleep(Duration::from_micros(random.random_range(0..longest * 1000)));
            seen.extend(cells.into_iter().chain(cells_of(&host)));
            if random.random_bool(0.5) || !kill_a_cell(&host, &mut random) {
                host.kill();
                sabotage(&host);
                host.start();
            }
        }
        drop(stopper);
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });

    let mut faults = checker::check(&host, &histories.concat(), tally);
    seen.extend(cells_of(&host));
    host.kill();
    faults.extend(checker::leftovers(&host, &seen));
    faults
}

/// Stops the clients also if the killer fails.
struct Stopper<'a>(&'a AtomicBool);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The host's children: each an execd, a committer or a launcher. A pidfd cannot come to mean another process.
fn cells_of(host: &Served) -> Vec<OwnedFd> {
    let open = |pid| pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok();
    let opened: Vec<_> = children(host.pid()).into_iter().filter_map(|pid| Some((pid, open(pid)?))).collect();
    let still = children(host.pid());
    opened.into_iter().filter(|(pid, _)| still.contains(pid)).map(|(_, pidfd)| pidfd).collect()
}

fn kill_a_cell(host: &Served, random: &mut StdRng) -> bool {
    let cells = cells_of(host);
    !cells.is_empty()
        && rustix::process::pidfd_send_signal(&cells[random.random_range(0..cells.len())], Signal::KILL)
            .is_ok()
}

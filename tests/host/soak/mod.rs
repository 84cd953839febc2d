//! Clients do mixed work for a long time. Memory and the state directory stay within bounds while they work, and the
//! host and execd end up holding no more than they did early on.
//!
//! `EXECD_SOAK_ACTIONS` makes the run longer, and `EXECD_SOAK_SEED` makes it another.

mod client;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::client::Client;
use super::*;

const CLIENTS: u64 = 2;

/// What each figure may gain at rest. Any other may gain nothing.
const SLACK: &[(&str, u64)] = &[
    // The allocator's scraps. Over a million actions this is less than 3 bytes for each.
    ("host: KiB of memory", 2048),
    ("execd: KiB of memory", 2048),
    // An idle worker stays for a while, and a busy moment starts another.
    ("host: threads", 4),
    ("execd: threads", 4),
    // It is rewritten at a mebibyte past twice what it must keep.
    ("KiB of journal", 1280),
];

type Figures = BTreeMap<String, u64>;

/// What the clients have begun so far.
#[derive(Default)]
pub struct Load {
    actions: AtomicU64,
    branches: AtomicU64,
}

/// The most KiB that each figure may be at any moment, given the limits in `hello`.
fn bounds(load: &Load, limits: &Figures) -> [(&'static str, u64); 6] {
    let actions = load.actions.load(Relaxed);
    // About one action in four is a step.
    let steps = (actions / 3).min(limits["history_steps"]);
    let branches = load.branches.load(Relaxed).min(limits["undoable_commits"] + 8);
    [
        ("memory of the host", 24 << 10),
        ("memory of execd", 32 << 10),
        ("memory of the recorder", (8 << 10) + 2 * steps),
        // An id that a caller chose, and its line of the audit record, are kept.
        ("state: the store", (8 << 10) + actions / 4),
        ("state: the history", (2 << 10) + 6 * steps),
        ("state: all else", (6 << 10) + 1024 * branches),
    ]
}

#[test]
fn a_long_mixed_run_keeps_its_memory_descriptors_and_state_within_bounds() {
    let (actions, seed) = (setting("EXECD_SOAK_ACTIONS", 3000), setting("EXECD_SOAK_SEED", 1));
    let (host, load) = (Served::new(), Load::default());
    let mut clients: Vec<_> = (0..CLIENTS).map(|number| Client::new(&host, &load, number, seed)).collect();
    host.tree.commit_all();
    let policy = Some(Policy { history: true, ..Policy::default() });
    let operator = host.workspace(Create { policy, ..create("w", &host.tree) });
    let (execd, folder) = (operator.describe().pid, &host.folders()[0]);
    let measure = || at_rest(&host, execd, &folder.join("journal"));
    // The mix would take 100,000 actions to fill execd's table of finished commands.
    (0..2 * operator.limit("kept_finished_commands")).for_each(|_| clients[0].drive_a_terminal());
    let limits = Figures::from_iter(operator.call(Hello {}).unwrap().limits);
    let is_recorder = |pid: &i32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"recorder\n");
    let recorder = children(host.pid()).into_iter().find(is_recorder).unwrap() as u32;

    // For each figure, where it came nearest to its bound.
    let mut worst = BTreeMap::<_, (u64, u64)>::new();
    let mut work_until = |total: u64| {
        std::thread::scope(|scope| {
            let share = total.div_ceil(CLIENTS);
            let working =
                Vec::from_iter(clients.iter_mut().map(|it| scope.spawn(move || it.work_until(share))));
            while !working.iter().all(|it| it.is_finished()) {
                let began = Instant::now();
                let figures =
                    [[host.pid(), execd, recorder].map(memory), state_sizes(&host, folder)].concat();
                for (figure, (name, bound)) in figures.into_iter().zip(bounds(&load, &limits)) {
                    let worst = worst.entry(name).or_insert((figure, bound));
                    if figure * worst.1 > worst.0 * bound {
                        *worst = (figure, bound);
                    }
                }
                std::thread::sleep(10 * began.elapsed());
            }
        });
        clients.iter().map(|client| client.sent).sum::<u64>()
    };

    // The other caches must fill first too.
    let started = Instant::now();
    let warm_up = work_until((actions / 2).min(200_000));
    // Spare memory goes back when execd's workers stop, which takes ten seconds. A short run does not wait for that.
    let rest = || eventually("execd is at rest", || actions < 100_000 || measure()["execd: threads"] <= 2);
    rest();
    let warm = measure();
    let (sent, took) = (work_until(actions), started.elapsed());
    rest();

    // What the last actions held is let go a moment after their replies.
    let (since, mut end) = (Instant::now(), measure());
    while !grown(&warm, &end).is_empty() && since.elapsed() < PATIENCE / 4 {
        std::thread::sleep(Duration::from_millis(10));
        end = measure();
    }
    println!("{sent} actions with seed {seed} in {took:.1?}\n{:24}{warm_up:>10}{sent:>10}", "at rest, after");
    warm.iter().for_each(|(name, figure)| println!("{name:24}{figure:>10}{:>10}", end[name]));
    println!("{:24}{:>10}{:>10}", "under load, in KiB", "worst", "bound");
    worst.iter().for_each(|(name, (figure, bound))| println!("{name:24}{figure:>10}{bound:>10}"));
    assert_eq!(operator.describe().pid, execd, "execd was started again");
    assert!(worst.len() == 6 && worst.values().all(|(figure, bound)| (1..=*bound).contains(figure)));
    assert_eq!((grown(&warm, &end), end["staged files"]), (vec![], 0));
}

fn grown(warm: &Figures, end: &Figures) -> Vec<String> {
    let slack = |name| SLACK.iter().find(|it| it.0 == name).map_or(0, |it| it.1);
    warm.keys().filter(|&name| end[name] > warm[name] + slack(name)).cloned().collect()
}

/// The sum of some fields of a process's status.
fn status(pid: u32, keys: &[&str]) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let field = |key: &&str| status.lines().find_map(|line| line.strip_prefix(*key)).unwrap();
    keys.iter().map(|key| field(key).trim_end_matches("kB").trim().parse::<u64>().unwrap()).sum()
}

fn memory(pid: u32) -> u64 {
    status(pid, &["RssAnon:", "RssShmem:", "VmSwap:"])
}

/// The KiB that the store, the history of the workspace in `folder`, and all else take on disk.
fn state_sizes(host: &Served, folder: &Path) -> [u64; 3] {
    let (mut sizes, store, history) = ([0; 3], path_str(host.store()), path_str(folder.join("recorder")));
    for (path, meta) in files_under(&host.state()) {
        sizes[[&store, &history].iter().position(|it| path.starts_with(*it)).unwrap_or(2)] +=
            meta.blocks() / 2;
    }
    sizes
}

fn at_rest(host: &Served, execd: u32, journal: &Path) -> Figures {
    let mut figures = Figures::new();
    for (name, pid) in [("host", host.pid()), ("execd", execd)] {
        let mut add = |what, figure| figures.insert(format!("{name}: {what}"), figure);
        add("KiB of memory", memory(pid));
        add("threads", status(pid, &["Threads:"]));
        // A revoked grant stays in the attic until its cell stops, lest a command that has it open see under a mask.
        let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap();
        add("mounts", mounts.lines().filter(|line| !line.contains(" /.execd/attic/")).count() as u64);
        add("children", children(pid).len() as u64);
        // An execd's descriptors are closed to its own user.
        match fs::read_dir(format!("/proc/{pid}/fd")) {
            Ok(descriptors) => drop(add("descriptors", descriptors.count() as u64)),
            Err(_) => skip("its count of execd's descriptors needs root"),
        }
    }
    let journal = files_under(journal);
    let staged = files_under(&host.tree.root).into_iter().filter(|it| it.0.contains(".execd-"));
    figures.insert("journal files".into(), journal.len() as u64);
    figures.insert("KiB of journal".into(), journal.iter().map(|it| it.1.len()).sum::<u64>() >> 10);
    figures.insert("staged files".into(), staged.count() as u64);
    figures
}

/// All that can be read, while entries come and go.
fn files_under(dir: &Path) -> Vec<(String, fs::Metadata)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let Ok(meta) = entry.metadata() else { continue };
        if meta.is_dir() {
            found.extend(files_under(&entry.path()));
        }
        found.push((entry.path().display().to_string(), meta));
    }
    found
}

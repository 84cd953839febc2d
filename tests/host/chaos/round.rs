//! One round: a new host, its two workspaces, those who work in them, and the one who kills.

use super::client::{Client, Shared};
use super::owner::{self, Owner};
use super::work::Job;
use super::*;
use crate::images::rig_registry::Registry;

pub const CLIENTS: usize = 3;
/// Made up. Only the host, the network process and `Servers::api` may ever have it.
pub const SECRET: &str = "made-up-value-0123456789";

pub struct Servers {
    pub registry: Registry,
    /// Gives back the key that it was sent.
    pub api: Https,
}

impl Servers {
    pub fn start() -> Self {
        let api =
            Https::at("127.0.0.2:0", |heard, client| respond(client, "200 OK", "", heard.header("x-key")));
        Self { registry: Registry::start(), api }
    }
}

pub struct Round<'a> {
    seed: u64,
    pub host: Served,
    pub shared: Shared<'a>,
    /// What the server of the secret has heard.
    pub heard: Vec<Heard>,
    kills: Tally,
    /// Every process of the host's that was seen.
    seen: Vec<OwnedFd>,
    /// What was wrong while the host was dead.
    faults: Vec<String>,
}

pub fn with_secret() -> Option<Caller> {
    Some(Caller { secrets: [("TOKEN".into(), SECRET.into())].into(), ..Caller::default() })
}

impl<'a> Round<'a> {
    /// All clients share the workspace `w`. A rewind in place takes back everybody's work, so one client has `r` for that.
    pub fn new(seed: u64, user: Option<u32>, servers: &'a Servers) -> Self {
        let host = Served::by(user);
        let (tree, rewound) = (host.tree.clone(), host.outside.mkdir("rewound"));
        (0..CLIENTS).for_each(|client| work::prepare(&tree, client));
        work::prepare(&rewound, 0);
        [&tree, &rewound].iter().for_each(|it| it.write_each(&["log", owner::NOTES], ""));
        tree.commit_all();
        tree.sh("git config user.name chaos; git config user.email chaos; git config maintenance.auto false");
        let secrets = vec![format!("TOKEN@{}", servers.api.address)];
        let policy = Some(Policy { secrets, history: seed % 4 < 2, ..Policy::default() });
        host.workspace(Create { policy, caller: with_secret(), ..create("w", &tree) });
        let policy = Some(Policy { history: true, ..Policy::default() });
        host.workspace(Create { policy, ..create("r", &rewound) });
        let shared = Shared::new(&host, Owner::new(tree, rewound), servers);
        Self {
            seed,
            host,
            shared,
            heard: Vec::new(),
            kills: Tally::new(),
            seen: Vec::new(),
            faults: Vec::new(),
        }
    }

    /// Has the clients draw from `jobs`, and the owner work, for as long as `killing` takes.
    pub fn play(&mut self, jobs: &[Job], killing: impl FnOnce(&mut Killer)) {
        let Self { host, shared, kills, seen, faults, .. } = self;
        let (mut random, stop, shared) =
            (StdRng::seed_from_u64(self.seed), &AtomicBool::new(false), &*shared);
        std::thread::scope(|scope| {
            let _stopper = Stopper(stop);
            for number in 0..CLIENTS {
                let client = Client::new(number, random.random(), shared);
                scope.spawn(move || client.work(jobs, stop));
            }
            let seed = random.random();
            scope.spawn(move || shared.owner.work(seed, stop));
            killing(&mut Killer { host, shared, random, kills, seen, faults });
        });
        self.heard.extend(shared.servers.api.take());
        shared.servers.registry.server.take();
    }

    /// Kills the host for good, and gives what was wrong whenever it was dead.
    pub fn end(&mut self) -> Vec<String> {
        self.seen.extend(processes(&self.host).into_iter().map(|it| it.1));
        self.host.kill();
        let left = [checker::panics(&self.host), checker::leftovers(&self.host, &self.seen)].concat();
        [std::mem::take(&mut self.faults), left].concat()
    }

    pub fn count(&self, tally: &mut Tally) {
        let (events, owner) = (self.shared.events.lock().unwrap(), self.shared.owner.done.lock().unwrap());
        let answers = events.iter().filter(|it| it.is_last).map(|it| (it.summary(), 1));
        let owners = [("owner: commits", owner.commits.len()), ("owner: edits", owner.edits.len())];
        let all =
            answers.chain(owners.map(|(name, count)| (name.into(), count as u64))).chain(self.kills.clone());
        all.for_each(|(name, count)| *tally.entry(name).or_default() += count);
    }
}

/// Stops the clients also if the killer fails.
struct Stopper<'a>(&'a AtomicBool);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

pub struct Killer<'a> {
    host: &'a mut Served,
    pub shared: &'a Shared<'a>,
    random: StdRng,
    kills: &'a mut Tally,
    seen: &'a mut Vec<OwnedFd>,
    faults: &'a mut Vec<String>,
}

impl Killer<'_> {
    /// Kills the host, or one of its children. Each kind of child is as likely, so that short-lived ones are hit too.
    pub fn kill_any(&mut self) {
        self.pause();
        let all = processes(self.host);
        let kinds = std::collections::BTreeSet::from_iter(all.iter().map(|it| &it.0));
        let kind = kinds.into_iter().choose(&mut self.random).filter(|_| !self.random.random_ratio(1, 5));
        match all.iter().filter(|it| Some(&it.0) == kind).choose(&mut self.random) {
            Some((kind, pidfd)) if rustix::process::pidfd_send_signal(pidfd, Signal::KILL).is_ok() => {
                *self.kills.entry(format!("killed: {kind}")).or_default() += 1;
            }
            _ => self.restart(|_| ()),
        }
        self.seen.retain(|it| checker::outlives(it, Duration::ZERO));
        self.seen.extend(all.into_iter().map(|it| it.1));
    }

    /// Some kills come during recovery, and most in the midst of work. Counting answers, and not time, has a slow
    /// machine get as much done between kills as a fast one.
    pub fn pause(&mut self) {
        let answers = || self.shared.events.lock().unwrap().len();
        let most = *[0, 2, 4, 12].choose(&mut self.random).unwrap();
        let wanted = answers() + self.random.random_range(0..=most);
        eventually("the clients get answers", || answers() >= wanted);
        std::thread::sleep(Duration::from_micros(self.random.random_range(0..10_000)));
    }

    pub fn restart(&mut self, sabotage: fn(&Served)) {
        self.host.kill();
        *self.kills.entry("killed: host".into()).or_default() += 1;
        self.faults.extend(checker::panics(self.host));
        // A file that a living host would soon have deleted counts too.
        if self.random.random_ratio(1, 4) {
            self.faults.extend(checker::secrets_on_disk(self.host));
        }
        sabotage(self.host);
        self.host.start();
    }
}

/// The host's living children, each with its kind. A pidfd cannot come to mean another process.
fn processes(host: &Served) -> Vec<(String, OwnedFd)> {
    let open = |pid| pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok();
    let opened: Vec<_> = children(host.pid()).into_iter().filter_map(|pid| Some((pid, open(pid)?))).collect();
    let still = children(host.pid());
    let named =
        |(pid, pidfd)| Some((fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim().into(), pidfd));
    opened.into_iter().filter(|(pid, _)| still.contains(pid) && is_alive(pid)).filter_map(named).collect()
}

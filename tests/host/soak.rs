//! Clients do mixed work for a long time, and the host and execd end up holding no more than they did early on.
//!
//! `EXECD_SOAK_ACTIONS` makes the run longer, and `EXECD_SOAK_SEED` makes it another.

use super::*;

const CLIENTS: u64 = 2;
/// How many files each client works on.
const FILES: usize = 24;

/// What each figure may gain. Any other may gain nothing.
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
type Work = fn(&mut Client<'_>);

/// Each kind of work, and how often in 10,000 it is done.
const MIX: &[(u32, Work)] = &[
    (3000, |it| it.read()),
    (1800, |it| it.stat()),
    (900, |it| it.write()),
    (500, |it| it.edit()),
    (500, |it| it.patch()),
    (700, |it| it.list()),
    (300, |it| it.search()),
    (300, |it| it.make_move_and_remove()),
    (100, |it| it.upload()),
    (600, |it| it.be_refused()),
    (1080, |it| it.replay()),
    (80, |it| it.run()),
    (10, |it| it.drive_a_terminal()),
    (10, |it| it.abandon_a_command()),
    (15, |it| it.ask_git()),
    (40, |it| it.watch()),
    (58, |it| it.reconnect()),
    (2, |it| it.branch()),
    (5, |it| it.grant()),
];

#[test]
fn a_long_mixed_run_ends_with_flat_memory_and_descriptors() {
    let (actions, seed) = (setting("EXECD_SOAK_ACTIONS", 5000), setting("EXECD_SOAK_SEED", 1));
    let host = Served::new();
    let mut clients: Vec<_> = (0..CLIENTS).map(|number| Client::new(&host, number, seed)).collect();
    host.tree.commit_all();
    let operator = host.with_workspace();
    let (execd, journal) = (operator.describe().pid, host.folders()[0].join("journal"));
    let measure = || figures(&host, execd, &journal);
    // The mix would take 100,000 actions to fill execd's table of finished commands.
    (0..2 * operator.limit("kept_finished_commands")).for_each(|_| clients[0].drive_a_terminal());
    let mut work_until = |total: u64| {
        std::thread::scope(|scope| {
            for client in &mut clients {
                scope.spawn(move || client.work_until(total.div_ceil(CLIENTS)));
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
    println!("{sent} actions with seed {seed} in {took:.1?}\n{:24}{warm_up:>10}{sent:>10}", "after");
    warm.iter().for_each(|(name, figure)| println!("{name:24}{figure:>10}{:>10}", end[name]));
    assert_eq!(operator.describe().pid, execd, "execd was started again");
    assert_eq!((grown(&warm, &end), end["staged files"]), (vec![], 0));
}

fn grown(warm: &Figures, end: &Figures) -> Vec<String> {
    let slack = |name| SLACK.iter().find(|it| it.0 == name).map_or(0, |it| it.1);
    warm.keys().filter(|&name| end[name] > warm[name] + slack(name)).cloned().collect()
}

fn figures(host: &Served, execd: u32, journal: &Path) -> Figures {
    let mut figures = Figures::new();
    for (name, pid) in [("host", host.pid()), ("execd", execd)] {
        let mut add = |what, figure| figures.insert(format!("{name}: {what}"), figure);
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let status = read("status");
        let field = |key| -> u64 {
            let value = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
            value.trim_end_matches("kB").trim().parse().unwrap()
        };
        add("KiB of memory", field("RssAnon:") + field("RssShmem:") + field("VmSwap:"));
        add("threads", field("Threads:"));
        // A revoked grant stays in the attic until its cell stops, lest a command that has it open see under a mask.
        add(
            "mounts",
            read("mountinfo").lines().filter(|line| !line.contains(" /.execd/attic/")).count() as u64,
        );
        add("children", children(pid).len() as u64);
        // An execd's descriptors are closed to its own user.
        match fs::read_dir(format!("/proc/{pid}/fd")) {
            Ok(descriptors) => drop(add("descriptors", descriptors.count() as u64)),
            Err(_) => skip("its count of execd's descriptors needs root"),
        }
    }
    let journal = files_under(journal);
    let staged = files_under(&host.tree.root).into_keys().filter(|name| name.contains(".execd-"));
    figures.insert("journal files".into(), journal.len() as u64);
    figures.insert("KiB of journal".into(), journal.values().sum::<u64>() >> 10);
    figures.insert("staged files".into(), staged.count() as u64);
    figures
}

/// Each entry's path and size.
fn files_under(dir: &Path) -> Figures {
    let mut found = Figures::new();
    for entry in fs::read_dir(dir).unwrap().flatten() {
        let Ok(meta) = entry.metadata() else { continue };
        found.insert(entry.path().display().to_string(), meta.len());
        if meta.is_dir() {
            found.extend(files_under(&entry.path()));
        }
    }
    found
}

/// Works in a directory of its own, and checks each answer against what it knows to be there.
struct Client<'a> {
    host: &'a Served,
    wire: Wire,
    random: StdRng,
    dir: String,
    /// The number on each file's first line.
    versions: [u64; FILES],
    sent: u64,
    last_write: Option<(String, Write)>,
    watched: Watch,
}

fn content(version: u64) -> String {
    format!("version {version}\n{}", "Some text that never changes.\n".repeat(30))
}

impl<'a> Client<'a> {
    fn new(host: &'a Served, number: u64, seed: u64) -> Self {
        let dir = format!("own{number}");
        (0..FILES).for_each(|file| host.tree.write(format!("{dir}/{file}"), content(0)));
        let (wire, random) = (host.connect().to("w"), StdRng::seed_from_u64(seed * CLIENTS + number));
        let watched = Watch { path: dir.clone(), ..Watch::default() };
        Self { host, wire, random, dir, versions: [0; FILES], sent: 0, last_write: None, watched }
    }

    fn work_until(&mut self, total: u64) {
        // However short the run, it has every kind before the warm-up ends and after.
        MIX.iter().rev().for_each(|(_, work)| work(self));
        let draws: Vec<_> = MIX.iter().flat_map(|&(share, work)| vec![work; share as usize]).collect();
        while self.sent < total {
            draws[self.random.random_range(0..draws.len())](self);
        }
    }

    fn next_id(&mut self) -> String {
        self.sent += 1;
        format!("{}-{}", self.dir, self.sent)
    }

    #[track_caller]
    fn call<C: Call>(&mut self, action: C) -> Result<C::Result> {
        let id = self.next_id();
        self.wire.call_as(&id, action).map(|answer| answer.result)
    }

    /// Some file's path and version.
    fn pick(&mut self) -> (String, u64) {
        let file = self.random.random_range(0..FILES);
        (format!("{}/{file}", self.dir), self.versions[file])
    }

    /// Some file's path and version, which the caller is to raise by one.
    fn pick_to_change(&mut self) -> (String, u64) {
        let file = self.random.random_range(0..FILES);
        self.versions[file] += 1;
        (format!("{}/{file}", self.dir), self.versions[file] - 1)
    }

    fn read(&mut self) {
        let (path, version) = self.pick();
        assert_eq!(self.call(read(&path)).unwrap().data, content(version));
    }

    fn stat(&mut self) {
        let (path, version) = self.pick();
        assert_eq!(self.call(Stat { path, ..Stat::default() }).unwrap().size, content(version).len() as u64);
    }

    fn write(&mut self) {
        let ((path, version), id) = (self.pick_to_change(), self.next_id());
        let action = write(&path, content(version + 1));
        assert!(!self.wire.call_as(&id, action.clone()).unwrap().replayed);
        self.last_write = Some((id, action));
    }

    fn replay(&mut self) {
        let Some((id, action)) = self.last_write.clone() else { return };
        self.sent += 1;
        assert!(self.wire.call_as(&id, action).unwrap().replayed);
    }

    fn edit(&mut self) {
        let (path, version) = self.pick_to_change();
        let (old, new) = (format!("version {version}\n"), format!("version {}\n", version + 1));
        self.call(edit(&path, &old, &new)).unwrap();
    }

    fn patch(&mut self) {
        let (path, old) = self.pick_to_change();
        let hunk = format!("-version {old}\n+version {}\n Some text that never changes.\n", old + 1);
        let diff = format!("--- a/{path}\n+++ b/{path}\n@@ -1,2 +1,2 @@\n{hunk}");
        self.call(patch(diff)).unwrap();
    }

    fn list(&mut self) {
        let list = List { path: self.dir.clone(), recursive: true, ..List::default() };
        assert_eq!(self.call(list).unwrap().entries.len(), FILES);
    }

    fn search(&mut self) {
        let (_, version) = self.pick();
        let search =
            Search { pattern: format!("^version {version}$"), path: self.dir.clone(), ..Search::default() };
        let holding = self.versions.iter().filter(|&&it| it == version).count();
        assert_eq!(self.call(search).unwrap().files.len(), holding);
    }

    fn make_move_and_remove(&mut self) {
        let [from, to] = ["from", "to"].map(|name| format!("{}/{name}{}", self.dir, self.sent));
        self.call(Mkdir { path: format!("{from}/inner"), ..Mkdir::default() }).unwrap();
        self.call(rename(&from, &to)).unwrap();
        assert_eq!(self.call(Remove { path: to, recursive: true, only_if: None }).unwrap().entries, 2);
    }

    /// One upload in four is given up.
    fn upload(&mut self) {
        let (handle, chunk) = (format!("{}-{}", self.dir, self.sent), vec![b'u'; 30_000]);
        let upload = Upload { handle: handle.clone(), data: chunk.clone().into(), ..Upload::default() };
        self.call(upload.clone()).unwrap();
        if self.random.random_ratio(1, 4) {
            self.call(Upload { handle, discard: true, ..Upload::default() }).unwrap();
            return;
        }
        self.call(Upload { offset: chunk.len() as u64, ..upload }).unwrap();
        let source = Source::Upload(Uploaded { handle, hash: blake3::hash(&chunk.repeat(2)).to_string() });
        let (path, content) = (format!("{}.large", self.dir), Some(Content { source: Some(source) }));
        assert_eq!(self.call(Write { path, content, ..Write::default() }).unwrap().size, 60_000);
    }

    fn be_refused(&mut self) {
        let ((path, _), name) = (self.pick(), format!("missing{}", self.sent));
        match self.random.random_range(0..6) {
            0 => refused(self.call(read(&name)), Code::NotFound),
            1 => refused(self.call(show(&name)), Code::NotFound),
            2 => refused(self.call(rename(&name, "anywhere")), Code::NotFound),
            3 => refused(self.call(Exec::default()), Code::InvalidRequest),
            4 => refused(self.call(edit(&path, &name, "")), Code::NoMatch),
            _ => {
                self.sent += 1;
                self.wire.send_packet(&[0xff], SendFlags::empty()).unwrap();
                refused(self.wire.answer::<Read>(""), Code::InvalidRequest)
            }
        };
    }

    fn run(&mut self) {
        let (path, version) = self.pick();
        let result = self.call(Exec { argv: vec!["cat".into(), path], ..Exec::default() }).unwrap();
        assert_eq!(text(&result, false), content(version));
    }

    fn drive_a_terminal(&mut self) {
        let command = self.next_id();
        let cat = Exec { tty: true, keep_stdin: true, ..argv(&["cat"]) };
        self.wire.call_as(&command, Exec { detach: true, ..cat }).unwrap();
        self.call(Input { command: command.clone(), data: "hi\n".into(), ..Input::default() }).unwrap();
        self.call(Wait { command: command.clone(), pattern: "hi".into(), ..Wait::default() }).unwrap();
        assert!(self.call(Screen { command: command.clone() }).unwrap().text.starts_with("hi"));
        self.call(kill(&command)).unwrap();
    }

    fn abandon_a_command(&mut self) {
        let command = self.next_id();
        let sleep = argv(&["sleep", "600"]);
        let request = Request { cancel_on_disconnect: true, ..self.wire.request(&command, sleep) };
        self.wire.send_request(&request);
        self.wire.handed_on();
        self.reconnect();
        assert_eq!(self.call(Wait { command, ..Wait::default() }).unwrap().reason(), WaitReason::Ended);
    }

    fn ask_git(&mut self) {
        let paths = vec![self.dir.clone()];
        let changed = self.versions.iter().filter(|&&version| version > 0).count();
        match self.random.random_range(0..4) {
            0 => assert_eq!(self.call(RepoLog::default()).unwrap().commits.len(), 1),
            1 => {
                assert_eq!(self.call(RepoDiff { paths, ..RepoDiff::default() }).unwrap().files.len(), changed)
            }
            2 => {
                let status = self.call(RepoStatus { paths, ..RepoStatus::default() }).unwrap();
                assert_eq!(status.entries.len(), changed);
            }
            _ => {
                let git = Git { args: vec!["branch".into()], ..Git::default() };
                assert_eq!(text(&self.call(git).unwrap(), false), "* main\n");
            }
        }
    }

    fn watch(&mut self) {
        self.watched.cursor = self.call(self.watched.clone()).unwrap().cursor;
    }

    fn reconnect(&mut self) {
        self.wire = self.host.connect().to("w");
        self.call(Hello {}).unwrap();
    }

    /// Half of the branches are committed, and then undone.
    fn branch(&mut self) {
        let name = format!("{}-{}", self.dir, self.sent);
        self.call(CreateBranch { name: name.clone(), ..CreateBranch::default() }).unwrap();
        let id = self.next_id();
        let request = Request { branch: name.clone(), ..self.wire.request(&id, sh(&format!(": > {name}"))) };
        self.wire.send_request(&request);
        self.wire.answer::<Exec>(&id).unwrap();
        self.call(Changes { name: name.clone(), ..Changes::default() }).unwrap();
        if self.random.random_bool(0.5) {
            self.call(Commit { name: name.clone(), ..Commit::default() }).unwrap();
            assert!(self.host.tree.has(&name));
            self.call(Undo { name: name.clone(), force: false }).unwrap();
        }
        self.call(Abort { name: name.clone(), list_changes: false }).unwrap();
        assert!(!self.host.tree.has(&name));
    }

    /// Half of the requests are allowed, and then revoked.
    fn grant(&mut self) {
        let (request, wanted) = (self.next_id(), reading(self.host.outside.mkdir(&self.dir)));

        assert_eq!(self.wire.call_as(&request, asking(wanted)).unwrap().result.state(), GrantState::Pending);
        if self.random.random_bool(0.5) {
            self.call(AllowGrant { request: request.clone(), ..AllowGrant::default() }).unwrap();
            self.call(RevokeGrant { request, ..RevokeGrant::default() }).unwrap();
        } else {
            self.call(DenyGrant { request, ..DenyGrant::default() }).unwrap();
        }
    }
}

//! Processes that hang, and processes that only take long, on a host whose clock the test can put forward.

use std::sync::{Arc, Mutex};

use super::times::make_clock;
use super::*;
use crate::images::rig::{Layer, TestImage, noise};
use crate::images::rig_registry::Registry;

/// Short enough that the host misses none of its looks.
const STEP: u64 = 500;

/// Runs at the real pace, and some milliseconds ahead.
struct Clock {
    file: File,
    began: Instant,
    ahead: u64,
}

impl Clock {
    fn show(&self) {
        let now = self.began.elapsed().as_millis() as u64 + self.ahead;
        self.file.write_all_at(&now.to_ne_bytes(), 0).unwrap();
    }
}

struct Hurried {
    wire: Wire,
    /// Wakes the host, so that it reads its clock.
    other: Wire,
    limit: u64,
    host: Served,
    clock: Arc<Mutex<Clock>>,
}

impl Hurried {
    fn start(policy: Policy) -> Self {
        let mut host = Served::unstarted(None);
        let clock = Clock { file: make_clock(&host.outside), began: Instant::now(), ahead: 0 };
        let clock = Arc::new(Mutex::new(clock));
        let running = Arc::downgrade(&clock);
        std::thread::spawn(move || {
            while let Some(clock) = running.upgrade() {
                clock.lock().unwrap().show();
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        let [file, library] = ["clock", "clock.so"].map(|it| host.outside.path(it));
        host.start_with(host.serve().env("CLOCK", file).env("LD_PRELOAD", library));
        host.tree.commit_file("file", "text\n");
        let wire = host.workspace(Create { policy: Some(policy), ..create("w", &host.tree) });
        Self { limit: wire.limit("hang_ms") as u64, wire, other: host.connect(), host, clock }
    }

    /// Puts the clock forward until the host has found a hang, but at most by so many times the limit. Says how far.
    fn finds_a_hang(&self, limits: u64) -> Option<u64> {
        let found = || self.host.outside.read("log").matches(" hung").count();
        let (before, began) = (found(), Instant::now());
        let passed = (1..=limits * self.limit / STEP).find(|_| {
            let mut clock = self.clock.lock().unwrap();
            clock.ahead += STEP;
            clock.show();
            drop(clock);
            (0..2).for_each(|_| drop(self.other.call(Hello {}).unwrap()));
            found() > before
        });
        passed.map(|steps| steps * STEP + began.elapsed().as_millis() as u64)
    }

    #[track_caller]
    fn kills(&self, pid: u32) {
        let passed = self.finds_a_hang(20).expect("the hang is noticed");
        assert!(passed + 4 * STEP >= self.limit, "after only {passed} ms");
        eventually("it is killed", || !is_alive(pid));
    }

    fn child(&self, name: &str) -> Option<u32> {
        let is_it =
            |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it.trim() == name);
        children(self.host.pid()).into_iter().map(|pid| pid as u32).find(is_it)
    }

    /// Makes the branch `b`, which holds `new`.
    fn branch(&self) {
        self.wire.call(CreateBranch { name: "b".into(), ..CreateBranch::default() }).unwrap();
        assert_eq!(self.wire.exchange(&self.in_branch("new", write("new", "held"))).error(), None);
    }

    fn in_branch(&self, id: &str, action: impl Into<Action>) -> Request {
        Request { branch: "b".into(), ..self.wire.request(id, action) }
    }

    /// Holds those of a process's threads that `which` picks by their ids. `None` if it could hold none.
    fn hold(&self, pid: u32, which: impl Fn(u32) -> bool) -> Option<Child> {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().map(|it| it.file_name());
        let threads = threads.filter(|it| which(it.to_str().unwrap().parse().unwrap()));
        let hold = self.host.outside.compile("hold", include_str!("hold.c"));
        let (mut holder, held) = first_line(Command::new(hold).args(threads).stdout(Stdio::piped()));
        if held == "0" {
            holder.end();
        }
        (held != "0").then_some(holder)
    }
}

#[test]
fn an_execd_that_hangs_is_replaced_and_each_waiter_learns_what_it_can() {
    let it = Hurried::start(Policy::default());
    let (pid, runner) = (it.wire.describe().pid, it.host.connect().to("w"));
    runner.send("long", sh("touch begun; exec sleep 600"));
    eventually("it has begun", || it.host.tree.has("begun"));
    assert_eq!(it.finds_a_hang(3), None, "a silent command is no hang");

    let Some(mut holder) = it.hold(pid, |_| true) else { return skip("ptrace is not allowed here") };
    it.wire.send("move", rename("file", "moved"));
    it.kills(pid);
    holder.end();
    let cut_off = failed(runner.answer::<Exec>("long"), Code::OutcomeUnknown);
    assert_has(&cut_off.message, &["execd hung, and was killed"]);
    it.wire.answer::<Rename>("move").unwrap();
    assert_eq!(it.wire.sh("cat moved"), "text\n");
}

#[test]
fn an_execd_that_stays_stopped_is_replaced() {
    let it = Hurried::start(Policy::default());
    let pid = it.wire.describe().pid;
    freeze(pid);
    it.wire.send("move", rename("file", "moved"));
    it.kills(pid);
    failed(it.wire.answer::<Rename>("move"), Code::Io);
    assert!(!it.wire.call_as("move", rename("file", "moved")).unwrap().replayed);
}

#[test]
fn an_execd_whose_worker_hangs_is_replaced_though_it_answers_all_else() {
    skip_unless!(has_root());
    let it = Hurried::start(Policy::default());
    let pid = it.wire.describe().pid;
    // The search may find a new thread, if the idle one has just retired.
    eventually("the search is held", || {
        it.wire.call(search("text")).unwrap();
        let Some(mut holder) = it.hold(pid, |thread| thread != pid) else { return false };
        let id = fresh_id();
        it.wire.send(&id, search("text"));
        let has_hung = it.finds_a_hang(4).is_some();
        holder.end();
        assert_eq!(it.wire.answer::<Search>(&id).unwrap().result.files.len(), 1);
        has_hung
    });
    assert!(!is_alive(pid));
}

#[test]
fn a_committer_that_hangs_is_replaced_and_its_branch_keeps_its_work() {
    let it = Hurried::start(Policy::default());
    it.branch();
    assert_eq!(it.finds_a_hang(2), None, "an idle one is no hang");
    assert_eq!(it.wire.exchange(&it.in_branch("wake", Stat::default())).error(), None);
    let committer = it.child("committer").unwrap();
    freeze(committer);
    it.wire.send("update", UpdateBranch { name: "b".into(), markers: false });
    it.kills(committer);
    assert_eq!(refused(it.wire.answer::<UpdateBranch>("update"), Code::Busy).retry(), Retry::Later);
    it.wire.call(commit("b")).unwrap();
    assert_eq!(it.host.tree.read("new"), "held");
}

#[test]
fn a_committer_may_work_for_as_long_as_it_takes() {
    let it = Hurried::start(Policy::default());
    let busy = "exec perl -e '$SIG{USR1} = sub { exec q(cat) }; $0 = q(busy); 1 while 1'";
    it.host.tree.git(&["config", "filter.slow.clean", busy]);
    it.host.tree.sh("git config user.name A; git config user.email a@example.com");
    it.host.tree.write(".gitattributes", "new filter=slow\n");
    it.branch();
    it.wire.send("commit", Commit { as_git_branch: "landed".into(), ..commit("b") });
    let is_busy = |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"busy\n");
    let filter = || family(it.host.pid()).into_iter().find(is_busy);
    eventually("the filter runs", || filter().is_some());
    assert_eq!(it.finds_a_hang(3), None);
    eventually("it has landed", || {
        filter().into_iter().for_each(|pid| _ = try_signal(pid, Signal::USR1));
        it.host.tree.has(".git/refs/heads/landed")
    });
    it.wire.answer::<Commit>("commit").unwrap();
}

#[test]
fn a_recorder_that_hangs_is_replaced_and_the_action_then_runs_once() {
    let it = Hurried::start(Policy { history: true, ..Policy::default() });
    it.wire.call(Checkpoint { name: "start".into(), delete: false }).unwrap();
    let recorder = it.child("recorder").unwrap();
    freeze(recorder);
    it.wire.send("run", sh("echo run >> file"));
    it.kills(recorder);
    it.wire.answer::<Exec>("run").unwrap();
    assert_eq!(it.host.tree.read("file"), "text\nrun\n");
    it.wire.call(Rewind { point: "start".into(), ..Rewind::default() }).unwrap();
    assert_eq!(it.host.tree.read("file"), "text\n");
}

#[test]
fn a_network_process_that_hangs_is_replaced_and_its_connections_end() {
    skip_unless!(installed("curl"));
    let (server, silent) = (Server::start(), TcpListener::bind("127.0.0.2:0").unwrap());
    let [talks, waits] = [server.address, silent.local_addr().unwrap()].map(|it| it.to_string());
    let it = Hurried::start(Policy { allow_net: strings(&[&talks, &waits]), ..Policy::default() });
    it.wire.send("open", argv(&["curl", "-sS", &waits]));
    let _open = silent.accept().unwrap();
    assert_eq!(it.finds_a_hang(3), None, "a silent connection is no hang");

    let process = it.child("execd-net").unwrap();
    freeze(process);
    it.kills(process);
    assert_ne!(how(&it.wire.answer::<Exec>("open").unwrap().result), How::ExitCode(0));
    assert_eq!(it.wire.sh(&format!("curl -sS {talks}")), "hello");
}

#[test]
fn an_image_process_that_hangs_is_killed_and_the_pull_can_be_repeated() {
    let (it, (registry, release)) = (Hurried::start(Policy::default()), Registry::stalling());
    let name = registry.push("1", &TestImage::of(Layer::new().file("large", noise(2 << 20))));
    let pull = PullImage { name, ..PullImage::default() };
    it.wire.send("pull", pull.clone());
    eventually("it pulls", || it.child("execd-image").is_some());
    let process = it.child("execd-image").unwrap();
    freeze(process);
    it.kills(process);
    let error = refused(it.wire.answer::<PullImage>("pull"), Code::Io);
    assert!(error.message.contains("hung") && error.retry() == Retry::Later, "{error:?}");
    drop(release);
    it.wire.call(pull).unwrap();
}

//! One story of a lost workspace, a killed host, a cancelled run and a stopped host, which every client goes through.

use execd_client::own_host;
use execd_client::process::Running;
use tokio::runtime::Runtime;

use super::*;

/// A client with one connection, which it closes when it is dropped.
pub trait Driver {
    fn open(&mut self, directory: &Path);
    /// Starts a shell line in the workspace that was opened as the `nth`, under no id of the caller's.
    fn start(&mut self, nth: usize, line: &str);
    /// Waits for it, and gives `ok`, or else the error.
    fn finish(&mut self) -> String;
    /// Cancels it, as programs in that language do.
    fn cancel(&mut self);

    /// Ends the client at once, with no clean-up.
    fn die(self);

    fn run(&mut self, nth: usize, line: &str) -> String {
        self.start(nth, line);
        self.finish()
    }
}

pub fn play<D: Driver>(sandbox: &Sandbox, connect: impl Fn() -> D) {
    let (a, b) = (sandbox.outside.mkdir("a"), &sandbox.tree);
    let mut client = connect();
    client.open(&b.root);
    (0..3).for_each(|_| assert_eq!(client.run(0, "echo made up"), "ok"));
    drop(client);
    eventually("the replies to made-up ids are dropped", || recorded_replies(sandbox) == 0);

    let mut client = connect();
    client.open(&a.root);
    client.open(&b.root);
    fs::remove_dir(&a.root).unwrap();
    let killed = sandbox.host_pid().unwrap();
    signal(killed, Signal::KILL);
    eventually("the host is gone", || !is_alive(killed));
    assert_eq!(client.run(1, "echo one >> runs"), "ok");
    assert_has(&client.run(0, "true"), &["not_found"]);
    assert_eq!(client.run(1, "echo two >> runs"), "ok");
    assert_eq!(b.read("runs"), "one\ntwo\n");

    client.start(1, "touch up; exec sleep 600");
    eventually("the command runs", || b.path("up").exists());
    client.cancel();
    eventually("the command is ended", || !sandbox.ctl("ps").ok().contains("sleep 600"));

    client.start(1, "touch waiting; exec sleep 600");
    eventually("the command runs", || b.path("waiting").exists());
    let stopped = Stopped::new(sandbox.host_pid().unwrap());
    let named = ["stopped by a signal", &format!("kill -CONT {}", stopped.0)];
    assert_has(&client.finish(), &named);
    assert_has(&client.run(1, "true"), &named);
    drop(stopped);
    assert_eq!(client.run(1, "true"), "ok");

    client.start(1, "touch last; exec sleep 700");
    eventually("the command runs", || b.path("last").exists());
    client.die();
    eventually("the command is ended", || !sandbox.ctl("ps").ok().contains("sleep 700"));
}

fn recorded_replies(sandbox: &Sandbox) -> u64 {
    // A copy, since a reader of another user would leave files of its own beside the store.
    let copy = tempfile::tempdir().unwrap();
    for name in ["store.db-wal", "store.db"] {
        let _ = fs::copy(sandbox.state().join(name), copy.path().join(name));
    }
    let store = rusqlite::Connection::open(copy.path().join("store.db")).unwrap();
    let count = "SELECT count(*) FROM actions WHERE reply NOT NULL";
    store.query_row(count, [], |row| row.get(0)).unwrap_or(u64::MAX)
}

/// A process that goes on when this is dropped.
struct Stopped(u32);

impl Stopped {
    fn new(pid: u32) -> Self {
        freeze(pid);
        Self(pid)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        signal(self.0, Signal::CONT);
    }
}

/// A program that takes each of a driver's calls as a line, and answers with one.
pub struct Scripted(Child);

impl Scripted {
    pub fn new(mut program: Command) -> Self {
        Self(program.converse())
    }

    fn ask(&mut self, line: &str) -> String {
        self.0.tell(line);
        self.0.line()
    }
}

impl Drop for Scripted {
    fn drop(&mut self) {
        let ended = self.0.wait().unwrap();
        assert!(ended.success() || ended.signal() == Some(libc::SIGKILL) || std::thread::panicking());
    }
}

impl Driver for Scripted {
    fn open(&mut self, directory: &Path) {
        assert_eq!(self.ask(&format!("open {}", directory.display())), "ok");
    }

    fn start(&mut self, nth: usize, line: &str) {
        assert_eq!(self.ask(&format!("start {nth} {line}")), "ok");
    }

    fn finish(&mut self) -> String {
        self.ask("finish")
    }

    fn cancel(&mut self) {
        assert_eq!(self.ask("cancel"), "ok");
    }

    fn die(mut self) {
        self.0.kill().unwrap();
    }
}

struct Verbs<'a> {
    sandbox: &'a Sandbox,
    flags: &'a [&'a str],
    opened: Vec<PathBuf>,
    running: Option<Child>,
}

impl Driver for Verbs<'_> {
    fn open(&mut self, directory: &Path) {
        self.opened.push(directory.into());
        assert_eq!(self.run(self.opened.len() - 1, "true"), "ok");
    }

    fn start(&mut self, nth: usize, line: &str) {
        let mut execctl = super::program(self.sandbox, "execctl");
        execctl.args(self.flags).arg("-C").arg(&self.opened[nth]).args(["run", "--", "sh", "-c", line]);
        self.running = Some(execctl.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
    }

    fn finish(&mut self) -> String {
        let ran = finish(self.running.take().unwrap());
        if ran.code == Some(0) { "ok".into() } else { ran.stderr }
    }

    fn cancel(&mut self) {
        signal(self.running.as_ref().unwrap().id(), Signal::TERM);
        self.finish();
    }

    fn die(mut self) {
        // Over a stream the host would first wait half a minute for it to come back.
        let fatal = if self.flags.is_empty() { Signal::KILL } else { Signal::HUP };
        signal(self.running.as_ref().unwrap().id(), fatal);
        self.finish();
    }
}

#[test]
fn execctl_goes_through_it() {
    each_user(|sandbox| play(sandbox, || Verbs { sandbox, flags: &[], opened: Vec::new(), running: None }));
}

#[test]
fn execctl_goes_through_it_over_a_stream() {
    let (sandbox, flags) = (&Sandbox::new(None), &["--via", "env"]);
    play(sandbox, || Verbs { sandbox, flags, opened: Vec::new(), running: None });
}

#[test]
fn every_kind_of_verb_names_a_stopped_host() {
    let sandbox = Sandbox::new(None);
    sandbox.ctl("run --detach -- sleep 600").ok();
    let socket = format!("--socket {} ls", sandbox.own_socket().display());
    let _stopped = Stopped::new(sandbox.host_pid().unwrap());
    let verbs =
        ["run --timeout 2 -- true", "ls", "workspace list", "log", "gc", "shutdown", "mcp", "call", "stdio"];
    for child in verbs.into_iter().chain([&*socket]).map(|words| sandbox.spawn(words)).collect::<Vec<_>>() {
        assert_has(finish(child).refused("disconnected"), &["stopped by a signal"]);
    }
}

struct Rust {
    host: Client,
    opened: Vec<Client>,
    running: Option<(Client, String, Running)>,
    runtime: Runtime,
}

impl Driver for Rust {
    fn open(&mut self, directory: &Path) {
        self.opened.push(self.runtime.block_on(self.host.open(directory, None)).unwrap());
    }

    fn start(&mut self, nth: usize, line: &str) {
        let (client, id) = (self.opened[nth].clone(), fresh_id());
        let running = client.start(&id, sh(line), Some(Duration::ZERO));
        self.running = Some((client, id, running));
    }

    fn finish(&mut self) -> String {
        match self.runtime.block_on(self.running.take().unwrap().2.finish()) {
            Ok(answer) => format!("ok{}", text(&answer.result, true)),
            Err(error) => format!("{error:?}"),
        }
    }

    fn cancel(&mut self) {
        let (client, command, _) = self.running.take().unwrap();
        self.runtime.block_on(client.call(Kill { command, grace_ms: None })).unwrap();
    }

    fn die(self) {}
}

#[test]
fn the_rust_client_goes_through_it() {
    let sandbox = Sandbox::new(None);
    let execctl = sandbox.path_of("execctl");
    play(&sandbox, || {
        let runtime = runtime();
        let host = runtime.block_on(own_host::connect(&sandbox.state(), &execctl)).unwrap().ephemeral();
        Rust { host, opened: Vec::new(), running: None, runtime }
    });
}

//! A host in the foreground that a test can kill and start again.

use std::ops::Deref;
use std::process::ExitStatus;

use super::*;

/// Users who need no account on the machine.
pub const ALICE: u32 = 61_301;
pub const BOB: u32 = 61_302;

/// Runs a test on the current user's host and, if that is root, again on a rootless one.
pub fn each_host(test: impl Fn(&mut Served)) {
    test(&mut Served::by(None));
    if is_root() {
        println!("on a rootless host:");
        test(&mut Served::by(Some(ALICE)));
    }
}

/// `execctl serve` on a sandbox's state directory. It is killed when dropped.
pub struct Served {
    pub socket: PathBuf,
    process: Option<Child>,
    pub sandbox: Sandbox,
}

impl Served {
    pub fn new() -> Self {
        Self::by(None)
    }

    /// The current user's host, and a connection to its workspace `w`.
    pub fn ready() -> (Self, Wire) {
        let host = Self::new();
        let wire = host.with_workspace();
        (host, wire)
    }

    pub fn by(user: Option<u32>) -> Self {
        let mut host = Self::unstarted(user);
        host.start();
        host
    }

    pub fn unstarted(user: Option<u32>) -> Self {
        let sandbox = Sandbox::new(user);
        Self { socket: sandbox.outside.path("socket"), process: None, sandbox }
    }

    /// The command that serves.
    pub fn serve(&self) -> Command {
        let mut command = self.program("execctl");
        command.arg("serve").arg("--socket").arg(&self.socket);
        command
    }

    /// Requires that `execctl` with these arguments starts no host, and gives the error.
    #[track_caller]
    pub fn cannot_serve(&self, args: &[&str], code: &str) -> String {
        let mut ran = to_end(self.program("execctl").args(args));
        // Log lines may come first.
        ran.stderr.drain(..ran.stderr.find("error[").unwrap_or(0));
        ran.refused(code).into()
    }

    pub fn start(&mut self) {
        self.start_with(&mut self.serve());
    }

    /// Starts a host that dies at a step, as only a debug build does.
    pub fn start_doomed(&mut self, step: &str) {
        self.start_with(self.serve().env("EXECD_CRASH_AT", step));
    }

    /// Starts a host as the last arguments of another program.
    pub fn start_under(&mut self, wrapper: &mut Command) {
        let serve = self.serve();
        self.start_with(wrapper.arg(serve.get_program()).args(serve.get_args()));
    }

    pub fn start_with(&mut self, command: &mut Command) {
        assert!(self.process.is_none());
        let log = self.outside.path("log");
        let process = self.process.insert(command.stderr(File::create(&log).unwrap()).spawn().unwrap());
        let listening = format!("{:?}", self.socket);
        eventually("the host listens", || {
            let (ended, said) = (process.try_wait().unwrap(), fs::read_to_string(&log).unwrap());
            assert!(ended.is_none() || said.contains(&listening), "the host ended: {said}");
            said.contains(&listening)
        });
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    /// Waits for the host to end.
    #[track_caller]
    pub fn ended(&mut self) -> ExitStatus {
        eventually("the host ends", || self.process.as_mut().unwrap().try_wait().unwrap().is_some());
        self.process.take().unwrap().wait().unwrap()
    }

    pub fn kill(&mut self) {
        signal(self.pid(), Signal::KILL);
        self.ended();
    }

    pub fn kill_and_start(&mut self) {
        self.kill();
        self.start();
    }

    #[track_caller]
    pub fn terminate(&mut self) {
        signal(self.pid(), Signal::TERM);
        assert!(self.ended().success());
    }

    /// A connection of the host's own user.
    pub fn connect(&self) -> Wire {
        Wire::connect(&self.socket, self.tree.owner, &[])
    }

    pub fn connect_as(&self, user: u32) -> Wire {
        Wire::connect(&self.socket, Some(user), &[])
    }

    /// Makes the sandbox's tree the workspace `w`, and gives a connection to it.
    pub fn with_workspace(&self) -> Wire {
        self.workspace(create("w", &self.tree))
    }

    /// Makes a workspace, and gives a connection to it.
    #[track_caller]
    pub fn workspace(&self, create: Create) -> Wire {
        let wire = self.connect().to(&create.name);
        wire.call(create).unwrap();
        wire
    }

    /// The same, on a new directory of its name beside the sandbox's tree.
    #[track_caller]
    pub fn neighbour(&self, name: &str) -> Wire {
        self.workspace(create(name, &self.outside.mkdir(name)))
    }

    /// Runs execctl on this host as another user.
    pub fn ctl_as(&self, user: &Sandbox, args: &[&str]) -> Ran {
        user.program("execctl").env("EXECD_SOCKET", &self.socket).args(args).run()
    }

    /// The workspaces' private folders.
    pub fn folders(&self) -> Vec<PathBuf> {
        fs::read_dir(self.state().join("workspaces")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    pub fn store(&self) -> PathBuf {
        self.state().join("store.db")
    }

    /// Changes the store of a host that does not run.
    pub fn tamper(&self, sql: &str) {
        assert!(self.process.is_none());
        rusqlite::Connection::open(self.store()).unwrap().execute_batch(sql).unwrap();
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }
}

impl Execctl for Served {
    fn client(&self) -> Command {
        let mut execctl = self.program("execctl");
        execctl.env("EXECD_SOCKET", &self.socket);
        execctl
    }
}

impl Deref for Served {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.process.iter_mut().for_each(Child::end);
        println!("the host's log:\n{}", fs::read_to_string(self.outside.path("log")).unwrap_or_default());
    }
}

/// Runs a host that should end by itself, so that one that serves on fails the test and does not hang it.
pub fn to_end(command: &mut Command) -> Ran {
    let (mut process, since) = (command.spawn().unwrap(), Instant::now());
    eventually("it ends", || process.try_wait().unwrap().is_some() || since.elapsed() > PATIENCE / 2);
    assert!(process.try_wait().unwrap().is_some() || process.kill().is_err(), "the host serves on");
    finish(process)
}

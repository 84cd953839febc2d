//! A host in the foreground that a test can kill and start again, and a client that hides nothing.

use std::fs::{self, File};
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::*;
use crate::harness::{PATIENCE, Ran};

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
    sandbox: Sandbox,
}

impl Served {
    pub fn new() -> Self {
        Self::by(None)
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
        self.start_with(self.serve());
    }

    /// Starts a host that dies at a step, as only a debug build does.
    pub fn start_doomed(&mut self, step: &str) {
        let mut command = self.serve();
        command.env("EXECD_CRASH_AT", step);
        self.start_with(command);
    }

    pub fn start_with(&mut self, mut command: Command) {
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
        let wire = self.connect();
        wire.call(create("w", &self.tree)).unwrap();
        wire.to("w")
    }

    /// Runs execctl on this host.
    pub fn ctl(&self, args: &[&str]) -> Ran {
        self.ctl_as(self, args)
    }

    pub fn ctl_as(&self, user: &Sandbox, args: &[&str]) -> Ran {
        user.program("execctl").env("EXECD_SOCKET", &self.socket).args(args).output().unwrap().into()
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

impl Deref for Served {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
        println!("the host's log:\n{}", fs::read_to_string(self.outside.path("log")).unwrap_or_default());
    }
}

/// Runs a host that should end by itself, so that one that serves on fails the test and does not hang it.
pub fn to_end(command: &mut Command) -> Ran {
    let (mut process, since) = (command.spawn().unwrap(), Instant::now());
    eventually("it ends", || process.try_wait().unwrap().is_some() || since.elapsed() > PATIENCE / 2);
    assert!(process.try_wait().unwrap().is_some() || process.kill().is_err(), "the host serves on");
    process.wait_with_output().unwrap().into()
}

/// A blocking connection, which reads replies only when it is told to.
pub struct Wire {
    socket: OwnedFd,
    workspace: String,
    pub incarnation: String,
}

impl Wire {
    pub fn connect(path: &Path, user: Option<u32>, groups: &[u32]) -> Self {
        Self::try_connect(path, user, groups).unwrap()
    }

    pub fn try_connect(path: &Path, user: Option<u32>, groups: &[u32]) -> rustix::io::Result<Self> {
        // The kernel takes the credentials of the thread that connects.
        let connect = || {
            if let Some(user) = user {
                set_thread_groups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
                set_thread_res_gid(None, Gid::from_raw(user), None)?;
                set_thread_res_uid(None, Uid::from_raw(user), None)?;
            }
            let socket =
                net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
            net::connect(&socket, &SocketAddrUnix::new(path)?).map(|()| socket)
        };
        let socket = std::thread::scope(|scope| scope.spawn(connect).join().unwrap())?;
        for direction in [sockopt::Timeout::Recv, sockopt::Timeout::Send] {
            sockopt::set_socket_timeout(&socket, direction, Some(PATIENCE))?;
        }
        Ok(Self { socket, workspace: String::new(), incarnation: String::new() })
    }

    /// Sends later requests to this workspace.
    pub fn to(mut self, workspace: &str) -> Self {
        self.workspace = workspace.into();
        self
    }

    pub fn request(&self, id: &str, action: impl Into<Action>) -> Request {
        let (workspace, incarnation) = (self.workspace.clone(), self.incarnation.clone());
        Request { id: id.into(), workspace, incarnation, action: Some(action.into()), ..Request::default() }
    }

    pub fn send_packet(&self, packet: &[u8], flags: SendFlags) -> rustix::io::Result<()> {
        rustix::io::retry_on_intr(|| net::send(&self.socket, packet, flags | SendFlags::NOSIGNAL)).map(drop)
    }

    #[track_caller]
    pub fn send(&self, id: &str, action: impl Into<Action>) {
        self.send_request(&self.request(id, action));
    }

    #[track_caller]
    pub fn send_request(&self, request: &Request) {
        self.send_packet(&request.encode_to_vec(), SendFlags::empty()).unwrap();
    }

    #[track_caller]
    pub fn exchange(&self, request: &Request) -> Reply {
        self.send_request(request);
        self.recv().expect("the host does not hang up")
    }

    /// Makes the host's next send fail.
    pub fn stop_reading(&self) {
        net::shutdown(&self.socket, net::Shutdown::Read).unwrap();
    }

    /// The next reply, or `None` once the host has hung up.
    #[track_caller]
    pub fn recv(&self) -> Option<Reply> {
        let mut buffer = vec![0; MAX_FRAME];
        loop {
            match net::recv(&self.socket, &mut buffer[..], RecvFlags::empty()) {
                Err(Errno::INTR | Errno::CONNRESET) => {}
                received => {
                    let (length, _) = received.expect("the host answers in time");
                    return (length > 0).then(|| Reply::decode(&buffer[..length]).unwrap());
                }
            }
        }
    }

    /// The next reply, which must answer `id`.
    #[track_caller]
    pub fn answer<C: Call>(&self, id: &str) -> Result<Answer<C::Result>> {
        let reply = self.recv().expect("the host does not hang up");
        assert_eq!(reply.id, id, "{reply:?}");
        Answer::of::<C>(reply)
    }

    #[track_caller]
    pub fn call_as<C: Call>(&self, id: &str, action: C) -> Result<Answer<C::Result>> {
        self.send(id, action);
        self.answer::<C>(id)
    }

    #[track_caller]
    pub fn call<C: Call>(&self, action: C) -> Result<C::Result> {
        self.call_as(&fresh_id(), action).map(|answer| answer.result)
    }

    /// Runs a shell line that must succeed, and gives its stdout.
    #[track_caller]
    pub fn sh(&self, line: &str) -> String {
        let result = self.call(sh(line)).unwrap();
        assert_eq!(how(&result), How::ExitCode(0), "{}", text(&result, true));
        text(&result, false)
    }

    #[track_caller]
    pub fn describe(&self) -> Workspace {
        self.call(show(&self.workspace)).unwrap()
    }

    /// Waits until the workspace has been handed all that was sent. A dry run queues behind it.
    #[track_caller]
    pub fn handed_on(&self) {
        self.call(Stop { dry_run: true, ..stop(&self.workspace) }).unwrap();
    }

    #[track_caller]
    pub fn await_phase(&self, phase: Phase) -> Workspace {
        eventually(phase.as_str_name(), || self.describe().phase() == phase);
        self.describe()
    }

    pub fn names(&self) -> Vec<String> {
        self.call(ListWorkspaces::default()).unwrap().workspaces.into_iter().map(|it| it.name).collect()
    }

    pub fn limit(&self, name: &str) -> usize {
        self.call(Hello {}).unwrap().limits[name] as usize
    }

    /// All of the audit record that this user may see.
    pub fn log(&self) -> Vec<LogEntry> {
        let mut all = LogResult { more: true, ..LogResult::default() };
        while all.more {
            let page = self.call(Log { after: all.cursor, ..Log::default() }).unwrap();
            all = LogResult { entries: [all.entries, page.entries].concat(), ..page };
        }
        all.entries
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        // Another test's child may hold a copy between its fork and its exec.
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}

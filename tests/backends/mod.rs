//! One suite for every backend, and then what is particular to each. Every secret, server and process here is the
//! test's own.

mod behaviour;
mod doctor;
mod in_place;
mod landlock;
mod lone;
mod owner;
mod tools;
mod walls;

use std::ops::Deref;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use crate::cell::{SECRET, all_fail_by, as_owner, execd_pid, text};
use crate::harness::{
    Ran, Sandbox, each_user, eventually, finish, first_line, installed, is_root, parent_of, signal, skip,
    with_each_user,
};

struct Backend {
    name: &'static str,
    /// What else execctl needs in order to use it.
    flags: &'static [&'static str],
    /// The version of Landlock to make do with, if not the kernel's own.
    abi: Option<&'static str>,
    /// A program without which it is skipped.
    needs: Option<&'static str>,
}

const NAMESPACES: Backend = Backend { name: "namespaces", flags: &[], abi: None, needs: None };
const LANDLOCK: Backend = Backend { name: "landlock", ..NAMESPACES };
/// As on Debian 12.
const OLD_LANDLOCK: Backend = Backend { abi: Some("2"), ..LANDLOCK };
const RUNSC: Backend = Backend { name: "runsc", flags: &["--experimental"], abi: None, needs: Some("runsc") };
const ALL: &[Backend] = &[NAMESPACES, LANDLOCK, OLD_LANDLOCK, RUNSC];

/// A sandbox whose every call names one backend.
struct On<'a> {
    sandbox: &'a Sandbox,
    backend: &'a Backend,
}

/// Runs a test on every backend, as each user.
fn each_backend(test: impl Fn(&On)) {
    each_of(ALL, test);
}

fn each_of(backends: &[Backend], test: impl Fn(&On)) {
    for backend in backends {
        if backend.abi.is_some() && !cfg!(debug_assertions) {
            skip("a release build cannot stand in for an older kernel");
        } else if backend.needs.is_none_or(installed) {
            println!("on {} {}:", backend.name, backend.abi.unwrap_or_default());
            each_user(|sandbox| test(&On { sandbox, backend }));
        }
    }
}

impl Deref for On<'_> {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        self.sandbox
    }
}

impl On<'_> {
    /// For the few things that docs/backends.md says differ there.
    fn is_gvisor(&self) -> bool {
        self.backend.name == RUNSC.name
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut execctl = self.program("execctl");
        execctl.args(["--backend", self.backend.name]).args(self.backend.flags).args(args);
        // A host that execctl starts by itself is given no variables. This one ends with the sandbox.
        if let (Some(abi), None) = (self.backend.abi, self.host_pid()) {
            let mut serve = self.program("execctl");
            serve.arg("serve").env("EXECD_LANDLOCK_ABI", abi).stderr(Stdio::null());
            let mut host = serve.spawn().unwrap();
            std::thread::spawn(move || host.wait());
            eventually("the host listens", || self.host_pid().is_some());
        }
        execctl
    }

    fn execctl(&self, args: &[&str]) -> Ran {
        self.command(args).output().unwrap().into()
    }

    fn execctl_with(&self, stdin: &str, args: &[&str]) -> Ran {
        let mut child = self.command(args).stdin(Stdio::piped()).spawn().unwrap();
        std::io::Write::write_all(&mut child.stdin.take().unwrap(), stdin.as_bytes()).unwrap();
        finish(child)
    }

    fn sh(&self, line: &str) -> Ran {
        self.execctl(&["run", "--", "sh", "-c", line])
    }

    fn hello(&self) -> Value {
        self.execctl_with(r#"{"hello": {}}"#, &["call"]).json()["hello"].take()
    }

    /// Starts a line with stdin kept open, and gives the first line that it prints.
    fn start(&self, line: &str) -> (Child, String) {
        first_line(self.command(&["run", "--", "sh", "-c", line]).stdin(Stdio::piped()))
    }

    /// Requires that each line runs in the cell, and fails.
    #[track_caller]
    fn all_fail(&self, flags: &[&str], lines: &[&str]) {
        all_fail_by(|args| self.execctl(args), flags, lines);
    }

    /// The process that the host lists for the only workspace.
    fn execd_pid(&self) -> u32 {
        execd_pid(self).unwrap()
    }

    fn host_pid(&self) -> Option<u32> {
        use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
        let address = net::SocketAddrUnix::new(self.state().join(execd_client::own_host::SOCKET)).unwrap();
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
        net::connect(&socket, &address).ok()?;
        Some(net::sockopt::socket_peercred(socket).unwrap().pid.as_raw_pid() as u32)
    }

    /// Ends the cell, so that the next call builds another.
    fn restart(&self) {
        self.sandbox.execctl(&["shutdown"]).ok();
    }
}

/// A FIFO in the workspace, by which a test sees from outside that every process which opened it is gone.
struct Tether(std::fs::File);

impl Tether {
    /// A line that leaves processes which have left their session, their parent and their tag. One keeps
    /// the tag, so that the cell is in use.
    const LINE: &str = "exec 9> tether; sleep 300 >&- 2>&- & for i in 1 2 3; do
        (setsid prlimit --locks=0 sh -c 'trap \"\" TERM HUP; sleep 300 & echo; exec >&-; sleep 300' <&- 2>&- &)
    done | head -3 > /dev/null";

    fn new(sandbox: &Sandbox) -> Self {
        use std::os::unix::fs::OpenOptionsExt;
        assert!(sandbox.tree.command("mkfifo").arg("tether").status().unwrap().success());
        let nonblocking = rustix::fs::OFlags::NONBLOCK.bits() as i32;
        Self(
            std::fs::File::options()
                .read(true)
                .custom_flags(nonblocking)
                .open(sandbox.tree.path("tether"))
                .unwrap(),
        )
    }

    fn is_held(&self) -> bool {
        rustix::io::read(&self.0, &mut [0]) != Ok(0)
    }
}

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

use rustix::fs::{Mode, OFlags};

use crate::harness::*;

pub struct Backend {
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
pub struct On<'a> {
    sandbox: &'a Sandbox,
    backend: &'a Backend,
}

/// Runs a test on every backend, as each user.
pub fn each_backend(test: impl Fn(&On)) {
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
}

impl Execctl for On<'_> {
    fn client(&self) -> Command {
        let mut execctl = self.program("execctl");
        execctl.args(["--backend", self.backend.name]).args(self.backend.flags);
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
}

/// A FIFO in the workspace, by which a test sees from outside that every process which opened it is gone.
struct Tether(OwnedFd);

impl Tether {
    /// A line that leaves processes which have left their session, their parent and their tag. One keeps
    /// the tag, so that the cell is in use.
    const LINE: &str = "exec 9> tether; sleep 300 >&- 2>&- & for i in 1 2 3; do
        (setsid prlimit --locks=0 sh -c 'trap \"\" TERM HUP; sleep 300 & echo; exec >&-; sleep 300' <&- 2>&- &)
    done | head -3 > /dev/null";

    fn new(sandbox: &Sandbox) -> Self {
        sandbox.tree.sh("mkfifo tether");
        let flags = OFlags::NONBLOCK | OFlags::CLOEXEC;
        Self(rustix::fs::open(sandbox.tree.path("tether"), flags, Mode::empty()).unwrap())
    }

    fn is_held(&self) -> bool {
        rustix::io::read(&self.0, &mut [0]) != Ok(0)
    }
}

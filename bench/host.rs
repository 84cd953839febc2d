//! A real host with a scratch home and state, and the ways to reach it.

use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use execd_proto::Create;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::harness::{Awaited, Sandbox, at_home};
use crate::setup::Caller;

/// `execctl serve`. It is stopped when dropped.
pub struct Host {
    // Dropped first, which shuts the host down.
    pub sandbox: Sandbox,
    pub process: Awaited,
}

impl Host {
    pub fn start() -> Self {
        let sandbox = Sandbox::new(None);
        let mut serve = sandbox.program("execctl");
        let mut host =
            Self { process: Awaited(serve.arg("serve").stderr(Stdio::null()).spawn().unwrap()), sandbox };
        while host.try_connect().is_none() {
            assert_eq!(host.process.0.try_wait().unwrap(), None, "the host does not start");
            std::thread::sleep(Duration::from_millis(1));
        }
        host
    }

    fn try_connect(&self) -> Option<OwnedFd> {
        let address = SocketAddrUnix::new(self.sandbox.own_socket()).unwrap();
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
        net::connect(&socket, &address).ok().map(|()| socket)
    }

    pub fn connect(&self) -> OwnedFd {
        self.try_connect().unwrap()
    }

    /// The request that makes a workspace, on the directory of that name in the sandbox's tree.
    pub fn create(&self, name: &str) -> Create {
        let directory = self.sandbox.tree.mkdir(name).root.to_str().unwrap().into();
        Create { name: name.into(), directory, caller: self.variables(), ..Create::default() }
    }

    /// Makes a workspace, and gives a connection to it.
    pub fn workspace(&self, name: &str) -> Caller {
        let mut caller = Caller::new(self.connect());
        caller.workspace = caller.call(self.create(name)).name;
        caller
    }

    pub fn variables(&self) -> Option<execd_proto::Caller> {
        at_home(&self.sandbox.home)
    }
}

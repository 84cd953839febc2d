//! The real `execd` program with a journal, and a client that waits for each reply.

use std::io::Write as _;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use execd_client::Answer;
use execd_proto::{Action, Call, MAX_FRAME, Message, Recall, Reply, Result, fresh_id};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::harness::{PATIENCE, Sandbox};

pub struct Lone {
    socket: UnixStream,
    process: Child,
}

impl Lone {
    pub fn start(sandbox: &Sandbox) -> Self {
        Self::under(sandbox, &[])
    }

    /// Starts it as the last arguments of `wrapper`, in the workspace's parent.
    pub fn under(sandbox: &Sandbox, wrapper: &[&str]) -> Self {
        let (near, far) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
        let mut command = sandbox.outside.command("sh");
        command.args(["-c", r#"umask 022; exec "$@" 3<&0 </dev/null"#, "sh"]).args(wrapper);
        command.arg(sandbox.program("execd").get_program()).args(["--workspace", "work", "--state", "state"]);
        command.arg("--unconfined");
        let socket = UnixStream::from(near);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { socket, process: command.stdin(far).stdout(Stdio::null()).spawn().unwrap() }
    }

    /// The reply, or `None` if execd died first.
    pub fn send(&self, id: &str, action: impl Into<Action>) -> Option<Reply> {
        (&self.socket).write_all(&super::request(id, action).encode_to_vec()).ok()?;
        let mut buffer = vec![0; MAX_FRAME];
        // A read with a timeout is never restarted after a signal, such as another test's SIGCHLD.
        match rustix::io::retry_on_intr(|| rustix::io::read(&self.socket, &mut buffer[..])) {
            Err(rustix::io::Errno::AGAIN) => panic!("execd hangs"),
            Ok(0) | Err(_) => None,
            Ok(length) => Some(Reply::decode(&buffer[..length]).unwrap()),
        }
    }

    pub fn call<C: Call>(&self, action: C) -> Result<C::Result> {
        Answer::of::<C>(self.send(&fresh_id(), action).expect("a reply")).map(|answer| answer.result)
    }

    pub fn recall(&self, id: &str) -> Option<Reply> {
        let reply = self.call(Recall { id: id.into() }).unwrap().reply;
        (!reply.is_empty()).then(|| Reply::decode(reply).unwrap())
    }

    pub fn kill(mut self) {
        self.process.kill().unwrap();
    }
}

impl Drop for Lone {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let _ = self.process.wait();
    }
}

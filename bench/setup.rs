//! A real `execd` process on a socketpair, a client that adds as little as it can, and what suites ask of it.

use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use execd_client::Answer;
use execd_proto::content::Source;
use execd_proto::{Call, Content, MAX_FRAME, Message, Reply, Request, Write, fresh_id};
use rustix::net::{RecvFlags, SendFlags, SocketType};
use tempfile::TempDir;

use crate::harness::{Tree, pair};
use crate::measure::time;

/// A blocking client with one request at a time.
pub struct Caller {
    socket: OwnedFd,
    buffer: Vec<u8>,
    pub workspace: String,
    pub branch: String,
}

impl Caller {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, buffer: vec![0; MAX_FRAME], workspace: String::new(), branch: String::new() }
    }

    pub fn call<C: Call>(&mut self, action: C) -> C::Result {
        let (workspace, branch, action) = (self.workspace.clone(), self.branch.clone(), Some(action.into()));
        let request = Request { id: fresh_id(), workspace, branch, action, ..Request::default() };
        rustix::net::send(&self.socket, &request.encode_to_vec(), SendFlags::empty()).unwrap();
        let (length, _) = rustix::net::recv(&self.socket, &mut self.buffer[..], RecvFlags::empty()).unwrap();
        Answer::of::<C>(Reply::decode(&self.buffer[..length]).unwrap()).unwrap().result
    }
}

/// `execd` with a journal and its own walls, serving a scratch workspace. It ends when its socket is closed.
pub struct Execd {
    pub tree: Tree,
    pub process: Child,
    _scratch: TempDir,
}

impl Execd {
    /// Gives the process and the socket that reaches it.
    pub fn start() -> (Self, OwnedFd) {
        let scratch = tempfile::tempdir().unwrap();
        let outside = Tree { root: scratch.path().into(), owner: None };
        let (tree, state) = (outside.mkdir("work"), outside.mkdir("state"));
        let (near, far) = pair(SocketType::SEQPACKET);
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 3<&0 </dev/null"#, "sh", env!("CARGO_BIN_EXE_execd")]);
        command.arg("--workspace").arg(&tree.root).arg("--state").arg(state.root).stdin(far);
        (Self { tree, process: command.spawn().unwrap(), _scratch: scratch }, near)
    }
}

pub const SMALL: [u8; 4096] = [b'x'; 4096];

pub fn write_small(path: &str) -> Write {
    let content = Some(Content { source: Some(Source::Data(SMALL[..].into())) });
    Write { path: path.into(), content, ..Write::default() }
}

/// Times a program that must succeed. Output goes to a pipe, as grep stops at its first match if it goes to /dev/null.
pub fn succeed(command: &mut Command) -> Duration {
    time(|| {
        let output = command.stdin(Stdio::null()).output().unwrap();
        assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    })
}

/// A field of a file in /proc that counts KiB.
pub fn kib(file: &str, field: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
}

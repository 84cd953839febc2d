//! A client that hides nothing.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SocketAddrUnix, SocketFlags,
    sockopt,
};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::*;

/// A blocking connection, which reads replies only when it is told to.
pub struct Wire {
    pub socket: OwnedFd,
    /// Empty on a lone execd.
    pub workspace: String,
    pub incarnation: String,
}

impl Wire {
    pub fn new(socket: OwnedFd) -> Self {
        for direction in [sockopt::Timeout::Recv, sockopt::Timeout::Send] {
            sockopt::set_socket_timeout(&socket, direction, Some(PATIENCE)).unwrap();
        }
        Self { socket, workspace: String::new(), incarnation: String::new() }
    }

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
        std::thread::scope(|scope| scope.spawn(connect).join().unwrap()).map(Self::new)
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

    /// The reply, or `None` if the peer dies first.
    pub fn try_send(&self, id: &str, action: impl Into<Action>) -> Option<Reply> {
        self.send_packet(&self.request(id, action).encode_to_vec(), SendFlags::empty()).ok()?;
        self.recv()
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
            match net::recv(&self.socket, &mut buffer[..], RecvFlags::TRUNC) {
                Err(Errno::INTR | Errno::CONNRESET) => {}
                received => {
                    let (length, sent) = received.expect("the peer answers in time");
                    assert_eq!(length, sent, "a reply is larger than a frame");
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

pub fn pair(kind: SocketType) -> (OwnedFd, OwnedFd) {
    net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None).unwrap()
}

/// Sends a packet that carries a descriptor, and closes the sender's copy.
pub fn send_with_descriptor(socket: &OwnedFd, packet: &[u8], sent: impl AsFd) {
    let (mut space, fds) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [sent.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
    net::sendmsg(socket, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL).unwrap();
}

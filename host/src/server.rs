//! A host behind its sockets.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use execd_proto::rendezvous::Address;
use execd_proto::{Channel, Code, Error, Message, Outcome, Reply, Result};
use execd_sandbox::sys;
use execd_sandbox::user::{self, User};
use futures_util::FutureExt;
use futures_util::future::select_all;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::SocketAddrUnix;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_seqpacket::{UnixSeqpacket, UnixSeqpacketListener};

use crate::api::{self, Api};
use crate::cell::cgroup;
use crate::context::{Config, Life};
use crate::host::Host;

/// How long a host that was started on demand waits for its first client.
const FIRST_CLIENT: Duration = Duration::from_secs(5);
const USUAL_STACK: u64 = 8 << 20;

/// A host that listens.
pub struct Server {
    host: Host,
    listeners: Vec<Listener>,
}

struct Listener {
    socket: UnixSeqpacketListener,
    path: PathBuf,
    /// The file to remove when this is dropped. A service manager's socket outlasts the host.
    inode: Option<u64>,
    /// Given up for a moment when no other descriptor is left, to tell a client so.
    spare: Option<OwnedFd>,
}

/// Parts a host that was started on demand from the call that started it: its terminal, its descriptors, its
/// umask and its soft limits. Only the first lines of a `main` may call it.
pub fn detach() -> io::Result<()> {
    sys::Alone::at_start()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    // Each command gets its own caller's.
    for resource in [Resource::As, Resource::Cpu, Resource::Data, Resource::Fsize, Resource::Nproc] {
        raise_soft_limit(resource, None);
    }
    raise_soft_limit(Resource::Stack, Some(USUAL_STACK));
    sys::signals::ignore(sys::signals::Signal::SIGXFSZ);
    Ok(rustix::process::setsid().map(drop)?)
}

/// Raises a soft limit to `wanted`, or as far as it goes.
fn raise_soft_limit(resource: Resource, wanted: Option<u64>) {
    let Rlimit { current, maximum } = getrlimit(resource);
    let wanted = wanted.into_iter().chain(maximum).min();
    let _ = setrlimit(resource, Rlimit { current: current.zip(wanted).map(|(a, b)| a.max(b)), maximum });
}

impl Server {
    /// Opens a host and starts to listen.
    pub async fn bind(config: Config) -> Result<Self> {
        Self::open(config, None).await
    }

    /// The same, but a socket that systemd passed to this process takes the place of [`Config::socket`].
    pub async fn bind_or_inherit(mut config: Config) -> Result<Self> {
        let passed = sys::activated_socket().and_then(|it| it.map(Listener::inherit).transpose());
        let passed = passed.map_err(|error| {
            let next = "Give the socket unit one ListenSequentialPacket= line, with a path.";
            Error::invalid(format_args!("cannot use the socket that was passed: {error}"), next)
        })?;
        config.socket = passed.as_ref().map(|passed| passed.path.clone()).or(config.socket);
        Self::open(config, passed).await
    }

    async fn open(config: Config, passed: Option<Listener>) -> Result<Self> {
        // Each live cell takes a few descriptors.
        raise_soft_limit(Resource::Nofile, None);
        if !config.on_demand {
            cgroup::claim_cgroup();
        }
        let (api, _room) = Api::open(config)?;
        let host = Host(api);
        let own = host.0.state.socket();
        let named = host.0.config.socket.as_ref().filter(|_| host.0.host_paths.iter().all(|it| **it != own));
        // Root's host serves everyone, each with their own rights. The socket's directory can narrow that.
        let shared = host.0.config.socket.is_some() && user::privileged();
        let mut unbound: Vec<_> = [&own].into_iter().chain(named).collect();
        if let Some(passed) = &passed {
            // The last is the one that `Config::socket` names.
            unbound.pop();
            tracing::info!(socket = ?passed.path, "listening");
        }
        let mut listeners = Vec::from_iter(passed);
        for path in unbound {
            let open_to_all = shared && (named.is_none() || *path != own);
            match Listener::bind(path, if open_to_all { 0o666 } else { 0o600 }).await {
                Ok(listener) => listeners.push(listener),
                Err(error) => {
                    host.shutdown().await;
                    return Err(error);
                }
            }
            tracing::info!(socket = ?path, "listening");
        }
        Ok(Self { host, listeners })
    }

    /// Serves until `stop` completes, a client shuts the host down, or an on-demand host has nothing left to do.
    pub async fn run(mut self, stop: impl Future<Output = ()>) {
        let host = self.host.0.clone();
        let accepting =
            select_all(self.listeners.iter_mut().map(|listener| Box::pin(listener.accept(&host))));
        tokio::select! {
            _ = accepting => {}
            () = stop => {}
            () = host.reaches(Life::Draining) => {}
            () = unused(&host), if host.config.on_demand => {}
        }
        tracing::info!("stopping");
        // Whoever finds the socket gone must know that the lock is worth waiting for.
        host.state.start_leaving();
        self.listeners.clear();
        self.host.shutdown().await;
    }
}

/// Waits until an on-demand host has nothing left to do.
async fn unused(host: &Arc<Api>) {
    tokio::time::sleep(FIRST_CLIENT).await;
    loop {
        host.clients.empty().await;
        host.work.empty().await;
        api::sweep_if_due(host).await;
        if host.store.wanted_until().is_some_and(|until| until > tokio::time::Instant::now()) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        } else if host.clients.count() + host.work.count() == 0 {
            return;
        }
    }
}

impl Listener {
    async fn bind(path: &Path, mode: u32) -> Result<Self> {
        let bind = async {
            let address = Address::of(path)?;
            let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
            let refuses = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
            if is_socket && UnixSeqpacket::connect(address.path()).await.is_err_and(refuses) {
                fs::remove_file(path)?;
            }
            let socket = UnixSeqpacketListener::bind_with_backlog(address.path(), libc::SOMAXCONN)?;
            fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
            let inode = Some(path.symlink_metadata()?.ino());
            Ok(Self { socket, path: path.into(), inode, spare: spare() })
        };
        bind.await.map_err(|error: io::Error| {
            let code = if error.kind() == io::ErrorKind::AddrInUse { Code::Exists } else { Code::Io };
            let message = format_args!("cannot listen at {}: {error}", path.display());
            Error::new(code, message, "Name a free path, in a directory that exists, with --socket.")
        })
    }

    fn inherit(socket: OwnedFd) -> io::Result<Self> {
        let address = SocketAddrUnix::try_from(rustix::net::getsockname(&socket)?)?;
        // An abstract socket has no mode to keep anyone out.
        let path = address.path_bytes().ok_or_else(|| io::Error::other("it has no path"))?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        let path = OsStr::from_bytes(path).into();
        Ok(Self { socket: socket.try_into()?, path, inode: None, spare: spare() })
    }

    async fn accept(&mut self, host: &Arc<Api>) {
        loop {
            let accepted = self.socket.accept().await;
            match accepted.and_then(|socket| Ok((User::of_peer(socket.as_fd())?, socket))) {
                Ok((user, socket)) => drop(tokio::spawn(api::serve(host.clone(), socket.into(), user))),
                Err(error) if is_out_of_descriptors(&error) && self.spare.is_some() => self.turn_away(),
                Err(error) => {
                    // Most likely a shortage, which trying again at once would not cure.
                    tracing::warn!(%error, "cannot accept a client");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
            self.spare = self.spare.take().or_else(spare);
            // A stream of connections must not keep the other tasks waiting.
            tokio::task::yield_now().await;
        }
    }

    /// Refuses a client, if one is waiting: the kernel looks for a descriptor before it looks for a client.
    fn turn_away(&mut self) {
        self.spare = None;
        if let Some(Ok(socket)) = self.socket.accept().now_or_never() {
            let next = "Try again; if it lasts, have the operator stop a workspace or raise the limit on open files.";
            let refusal = Outcome::Error(Error::new(Code::Busy, "the host has too many files open", next));
            let _ = Channel::from(socket).try_send(&Reply::new(String::new(), "", refusal).encode_to_vec());
        }
    }
}

fn spare() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Another socket may have taken its path.
        if self.path.symlink_metadata().is_ok_and(|found| Some(found.ino()) == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

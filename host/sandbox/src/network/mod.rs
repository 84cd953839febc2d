//! A cell's network namespace, which has only loopback, and the sockets by which the host serves it. It is the slowest
//! namespace to make, so the launcher makes it while the cell's first process builds the filesystem.
//!
//! For programs that do not use the proxy, `routes` keep every packet on loopback, `nftables` holds each [`Syn`] until
//! the host has decided, and the `resolver`'s files lead to the cell's own name server.

mod netlink;
mod nftables;
pub(crate) mod resolver;
mod routes;
mod syn;

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, SocketAddrV6};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_policy::{Backend, NetPolicy};
use execd_proto::Result;
use nix::sys::socket::{setsockopt, sockopt};
use rustix::fs::{CWD, OFlags};
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, ipproto};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::error::Step;
use crate::order::{Report, report};
use crate::restrict::diagnose;
use crate::sys::{self, Alone};
use crate::{handshake, mount, path};

pub use self::syn::{Mark, RawSockets, Syn};

const DNS_PORT: u16 = 53;

/// A socketpair by which the launcher passes the namespace to its child. Each keeps one end after the fork.
pub(crate) struct Handover {
    launcher: OwnedFd,
    child: OwnedFd,
}

/// The descriptors of [`Report::Sockets`], which are for the host alone to keep.
pub(crate) struct Joined(Vec<OwnedFd>);

impl Handover {
    pub fn new() -> io::Result<Self> {
        handshake::pair().map(|(launcher, child)| Self { launcher, child })
    }

    /// In the launcher. The child reports any failure.
    pub fn make(self, alone: &Alone, backend: Backend) {
        let made = alone.unshare(UnshareFlags::NEWNET).map_err(diagnose::no_namespaces);
        let made = made.and_then(|()| furnish(backend));
        let fds: Vec<_> = made.iter().flat_map(|(fds, _)| fds).map(AsFd::as_fd).collect();
        let _ = handshake::send(self.launcher, &made.as_ref().map(|(_, note)| note), &fds);
    }

    /// In the child, which until then is on the launcher's network.
    pub fn join(self, notes: &mut Vec<String>) -> Result<Joined> {
        drop(self.launcher);
        let (made, mut fds) =
            handshake::recv::<Result<Option<String>>>(self.child).step("get a network namespace")?;
        notes.extend(made?);
        let namespace = fds.first().ok_or_else(handshake::lost).step("get a network namespace")?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .step("leave the network")?;
        fds.insert(1, path::open("/proc".as_ref()).step("open /proc")?);
        Ok(Joined(fds))
    }
}

impl Joined {
    pub fn report(self, channel: &OwnedFd) -> Result<()> {
        report(channel, &Report::Sockets, &Vec::from_iter(self.0.iter().map(AsFd::as_fd)))
    }
}

/// Sets up the namespace that this process is in. Gives that and its sockets, and a note if it has only the proxy.
fn furnish(backend: Backend) -> Result<(Vec<OwnedFd>, Option<String>)> {
    sys::raise_loopback().step("raise the loopback interface")?;
    let namespace = File::open("/proc/self/ns/net").step("open the network namespace")?;
    let listener = listen_for_proxy().step("listen for the proxy")?;
    let (more, note) = match (backend != Backend::Runsc).then(|| intercept(&listener)) {
        Some(Ok(sockets)) => (routes::add().map(|()| sockets).step("add the cell's routes")?, None),
        Some(Err(error)) => {
            let note = format!(
                "Only programs that follow the proxy variables reach a host. Others need nftables with \
                 `tproxy` and `log`, and CAP_NET_RAW: {error}."
            );
            (Vec::new(), Some(note))
        }
        None => (Vec::new(), None),
    };
    Ok(([namespace.into(), listener].into_iter().chain(more).collect(), note))
}

/// Gives the filter's log, the name server's socket, and the raw sockets. The filter comes last, since nothing may
/// fail once it holds SYNs.
fn intercept(listener: &OwnedFd) -> io::Result<Vec<OwnedFd>> {
    let dns = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    setsockopt(&dns, sockopt::Ipv4PacketInfo, &true)?;
    rustix::net::bind(&dns, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, DNS_PORT))?;
    // Both answer from addresses that are not the cell's.
    [listener, &dns].into_iter().try_for_each(|it| setsockopt(it, sockopt::IpTransparent, &true))?;
    let raw = |family| socket(family, SocketType::RAW, Some(ipproto::RAW));
    let (v4, v6) = (raw(AddressFamily::INET)?, raw(AddressFamily::INET6));
    Ok([nftables::install()?, dns, v4].into_iter().chain(v6.ok()).collect())
}

/// Moves the launcher into the namespace that a workspace's committers share, which has no interface that is up. It is
/// kept as a mount in `private`, so call this in the home's mount namespace, while no other launcher is at work there.
pub(crate) fn enter_empty(alone: &Alone, private: &Path) -> io::Result<()> {
    let point = private.join("no-network");
    if let Ok(kept) = path::open_at(CWD, &point, OFlags::RDONLY)
        && mount::is_mount_root(&kept)?
    {
        return Ok(move_into_link_name_space(kept.as_fd(), Some(LinkNameSpaceType::Network))?);
    }
    alone.unshare(UnshareFlags::NEWNET)?;
    // If it cannot be kept, as on a full disk, the next launcher makes another.
    let keep =
        |point| mount::attach(mount::clone(File::open("/proc/self/ns/net")?, mount::READ_ONLY, None)?, point);
    let _ = File::create(point).and_then(keep);
    Ok(())
}

/// On every address, of both families if the machine has IPv6.
fn listen_for_proxy() -> io::Result<OwnedFd> {
    let port = NetPolicy::PROXY_PORT;
    let listener = if let Ok(both) = socket(AddressFamily::INET6, SocketType::STREAM, None) {
        rustix::net::sockopt::set_ipv6_v6only(&both, false)?;
        rustix::net::bind(&both, &SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, port, 0, 0)).map(|()| both)?
    } else {
        let v4 = socket(AddressFamily::INET, SocketType::STREAM, None)?;
        rustix::net::bind(&v4, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port)).map(|()| v4)?
    };
    rustix::net::listen(&listener, libc::SOMAXCONN)?;
    Ok(listener)
}

fn socket(family: AddressFamily, kind: SocketType, protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?)
}

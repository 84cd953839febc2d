//! A cell's network namespace, which has only loopback and the proxy's listener. It is the slowest namespace to
//! make, so the launcher makes it while the cell's first process builds the filesystem.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_policy::NetPolicy;
use execd_proto::Result;
use rustix::fs::{CWD, OFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::error::Step;
use crate::order::{Report, report};
use crate::restrict::diagnose;
use crate::sys::{self, Alone};
use crate::{handshake, mount, path};

/// A socketpair by which the launcher passes the namespace to its child. Each keeps one end after the fork.
pub struct Handover {
    launcher: OwnedFd,
    child: OwnedFd,
}

/// The namespace and the proxy's listener, which are for the host alone to keep.
pub struct Joined([OwnedFd; 2]);

impl Handover {
    pub fn new() -> io::Result<Self> {
        handshake::pair().map(|(launcher, child)| Self { launcher, child })
    }

    /// In the launcher. The child reports any failure.
    pub fn make(self, alone: &Alone) {
        let made = alone.unshare(UnshareFlags::NEWNET).map_err(diagnose::no_namespaces).and_then(|()| {
            sys::raise_loopback().step("raise the loopback interface")?;
            let namespace = File::open("/proc/self/ns/net").step("open the network namespace")?;
            Ok([namespace.into(), listen_for_proxy().step("listen for the proxy")?])
        });
        let fds: Vec<_> = made.iter().flatten().map(AsFd::as_fd).collect();
        let _ = handshake::send(self.launcher, &made.as_ref().map(drop), &fds);
    }

    /// In the child, which until then is on the launcher's network.
    pub fn join(self) -> Result<Joined> {
        drop(self.launcher);
        let (made, fds) = handshake::recv::<Result<()>>(self.child).step("get a network namespace")?;
        made?;
        let [namespace, proxy] = handshake::exactly(fds).step("get a network namespace")?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .step("leave the network")?;
        Ok(Joined([namespace, proxy]))
    }
}

impl Joined {
    pub fn report(self, channel: &OwnedFd) -> Result<()> {
        report(channel, &Report::Sockets, &self.0.each_ref().map(AsFd::as_fd))
    }
}

/// Moves the launcher into the namespace that a workspace's committers share, which has no interface that is up. It is
/// kept as a mount in `private`, so call this in the home's mount namespace, while no other launcher is at work there.
pub fn enter_empty(alone: &Alone, private: &Path) -> io::Result<()> {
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

fn listen_for_proxy() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    rustix::net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, NetPolicy::PROXY_PORT))?;
    rustix::net::listen(&socket, libc::SOMAXCONN)?;
    Ok(socket)
}

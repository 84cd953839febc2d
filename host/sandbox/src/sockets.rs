//! Making sockets in a live cell, and handing them to the host.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use execd_policy::plan::{BROUGHT_IN, Backing};
use execd_policy::{CellPath, HostPath};
use execd_proto::Result;
use rustix::fs::{AtFlags, FileType, Mode};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::LinkNameSpaceType;

use crate::error::Step;
use crate::mount::mountpoints::MountPoints;
use crate::order::{BATCH, Report, report};
use crate::restrict::userns;
use crate::user::User;
use crate::{handshake, mount};

pub fn tcp(ipv6: bool, namespaces: Vec<OwnedFd>, channel: &OwnedFd) -> Result<()> {
    let make = || -> io::Result<()> {
        userns::join(namespaces, LinkNameSpaceType::Network)?;
        let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
        let socket = |_| socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK, None);
        let sockets: Vec<_> = (0..BATCH).map(socket).collect::<rustix::io::Result<_>>()?;
        handshake::send(channel, &Report::Sockets, &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    };
    make().step("make a socket")
}

/// Listens for the machine's socket at `path`, and has each of `links` lead there. The cell shows the `real` trees.
pub fn unix(
    owner: &User,
    path: &HostPath,
    links: &[CellPath],
    real: &[CellPath],
    namespaces: Vec<OwnedFd>,
    channel: &OwnedFd,
) -> Result<()> {
    userns::join(namespaces, LinkNameSpaceType::Mount).step("enter the cell")?;
    let user = &userns::cell_user(owner);
    let inside = Path::new(BROUGHT_IN).join(path.strip_prefix("/").unwrap_or(path));
    let listener = listen(&inside, user).step_on("listen at", &inside)?;
    for link in links {
        // If this cannot be made, the path under `BROUGHT_IN` still works.
        let _ = MountPoints::Live { user, real }.link(link, &inside);
    }
    report(channel, &Report::Sockets, &[listener.as_fd()])
}

/// No command can write on the way to `path`.
fn listen(path: &Path, user: &User) -> io::Result<UnixListener> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let (root, inner) = &mount::own_files(parent)?;
    let dir = MountPoints::New { root, user, within: Backing::Scratch }
        .open(&Path::new("/").join(inner).into(), FileType::Directory)?;
    // bind takes a path of at most 108 bytes, so it gets a short one, which is then renamed.
    let fresh = execd_proto::fresh_id();
    let listener =
        rustix::process::fchdir(&dir).map_err(io::Error::from).and_then(|()| UnixListener::bind(&fresh))?;
    listener.set_nonblocking(true)?;
    rustix::fs::chmodat(&dir, &fresh, Mode::from_raw_mode(0o666), AtFlags::empty())?;
    Ok(rustix::fs::renameat(&dir, &fresh, &dir, name).map(|()| listener)?)
}

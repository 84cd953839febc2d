//! Making sockets in a live cell, and handing them to the host.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use execd_policy::HostPath;
use execd_proto::Result;
use rustix::fs::{FsWord, Mode, OFlags, fstat, fstatfs};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_remount};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::{Step, mount, report, rights};
use crate::handshake;
use crate::order::{BATCH, Report};
use crate::sys::Alone;
use crate::user::User;

/// The one directory in which Landlock lets commands connect to a socket that was not made in the cell. Each is
/// beneath it, at the path that it has on the machine.
pub const BROUGHT_IN: &str = "/.execd/sockets";

const TMPFS: FsWord = 0x0102_1994;

pub fn tcp(ipv6: bool, namespaces: Vec<OwnedFd>, channel: &OwnedFd) -> Result<()> {
    let make = || -> io::Result<()> {
        rights::join_as(namespaces, LinkNameSpaceType::Network)?;
        let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
        let socket = |_| socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK, None);
        let sockets: Vec<_> = (0..BATCH).map(socket).collect::<rustix::io::Result<_>>()?;
        handshake::send(channel, &Report::Sockets, &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    };
    make().step("make a socket")
}

/// Listens for the machine's socket at `path`, and has each of `links` lead there.
pub fn unix(
    alone: &Alone,
    owner: &User,
    path: &HostPath,
    links: &[HostPath],
    namespaces: Vec<OwnedFd>,
    channel: &OwnedFd,
) -> Result<()> {
    rights::join(namespaces).step("enter the cell")?;
    // The root becomes writable in this copy of the mounts alone.
    alone.unshare(UnshareFlags::NEWNS).step("enter the cell")?;
    mount_remount("/", MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV, "")
        .step("open the root")?;

    let inside = Path::new(BROUGHT_IN).join(path.strip_prefix("/").unwrap_or(path));
    let listener = listen(&inside).step_on("listen at", &inside)?;
    for link in links {
        // This fails in a read-only mount of the machine's. The path under `BROUGHT_IN` still works.
        let _ = make_link(link, &inside, &rights::cell_user(owner));
    }
    report(channel, &Report::Sockets, &[listener.as_fd()])
}

/// Paths are safe to use here, since no command can write to any directory above `path`.
fn listen(path: &Path) -> io::Result<UnixListener> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    // bind takes a path of at most 108 bytes, so it gets a short one, which is then renamed.
    let fresh = Path::new(BROUGHT_IN).join(execd_proto::fresh_id());
    let listener = UnixListener::bind(&fresh)?;
    listener.set_nonblocking(true)?;
    rustix::fs::chmod(&fresh, Mode::from_raw_mode(0o666))?;
    std::fs::rename(&fresh, path).map(|()| listener)
}

/// Follows no symlink. It acts as the cell's user, except in the tmpfs directories that a launcher made.
fn make_link(link: &Path, target: &Path, user: &User) -> io::Result<()> {
    let (Some(parent), Some(name)) = (link.parent(), link.file_name()) else { return Ok(()) };
    let mut at = mount::open(Path::new("/"))?;
    let make_in = |dir: &OwnedFd, make: &dyn Fn() -> rustix::io::Result<()>| -> io::Result<()> {
        let (found, in_memory) = (fstat(dir)?, fstatfs(dir)?.f_type == TMPFS);
        let is_launchers = in_memory && found.st_uid == 0 && found.st_mode & 0o002 == 0;
        match if is_launchers { make() } else { user.acting(make)? } {
            Err(Errno::EXIST) => Ok(()),
            made => Ok(made?),
        }
    };
    for part in parent.iter().skip(1) {
        make_in(&at, &|| rustix::fs::mkdirat(&at, part, Mode::from_raw_mode(0o755)))?;
        at = mount::open_at(&at, part, OFlags::PATH | OFlags::DIRECTORY)?;
    }
    make_in(&at, &|| rustix::fs::symlinkat(target, &at, name))
}

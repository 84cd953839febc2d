//! Adding a granted path to a cell whose commands are running, and taking it away again.
//!
//! A tree is made ready in an attic that no command can enter, and comes into sight with one move. It goes back there
//! when it is revoked. Unmounting would part it from its masks, under the eyes of any command that has it open.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_policy::{DirectoryId, GrantedPath, HostPath, SCRATCH, SYSTEM, toolchains};
use execd_proto::{Code, Error, Result};
use rustix::fs::OFlags;
use rustix::mount::MoveMountFlags;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::mount::{self, READ_ONLY, WRITABLE};
use super::points::{Points, in_attic};
use super::rights::{self, Rights};
use super::{git, holders, survey};
use crate::handshake;
use crate::order::{Granting, Report, Revoking, real_trees};
use crate::stamps::Stamps;
use crate::sys::Alone;

/// A mount beneath the granted path that must stay in sight, such as the workspace under a grant of its parent.
/// It is moved and not copied, so that running commands and later ones share one mount.
struct Carried {
    path: HostPath,
    mount: OwnedFd,
    onto: OwnedFd,
}

/// `fds` are the home's namespaces, in which the machine's files can be reached, and the cell's mount namespace.
pub fn grant(alone: &Alone, order: &Granting, mut fds: Vec<OwnedFd>, channel: &OwnedFd) -> Result<()> {
    let cell = fds.pop().ok_or_else(|| Error::internal("the cell's namespace was lost"))?;
    let layout = || git::Layout::of(&order.policy, &mut Stamps::default());
    let shared = survey::start(alone, &order.owner, layout)?.wait()?.shared;
    let rights = Rights::take(alone, &order.owner, fds)?;
    let work = || {
        let tree = source(&order.path, &rights)?;
        if shared.as_ref().is_some_and(|dir| order.path.real.starts_with(dir)) {
            return Err(io::Error::other("it is in the workspace's git directory"));
        }
        move_into_link_name_space(cell.as_fd(), Some(LinkNameSpaceType::Mount))?;
        let kind = mount::kind(&tree)?;
        mount::attach(&tree, in_attic(kind)?.1)?;
        let carried = prepare(&tree, order, shared)?;
        let real = real_trees(&order.policy, order.earlier.iter().chain([&order.path]));
        let points = Points { user: &rights.cell, real: &real };
        let point = points.open(&order.path.real, kind)?;

        let paths = carried.iter().map(|it| it.path.clone()).collect();
        handshake::send(channel, &Report::Prepared(paths), &[tree.as_fd()])?;
        mount::attach(&tree, point)?;
        carried.iter().try_for_each(|it| mount::attach(&it.mount, &it.onto))?;
        // The real path works without it.
        let _ = order.path.alias.as_ref().map(|alias| points.link(alias, &order.path.real));
        handshake::send(channel, &Report::Mended, &[])
    };
    work().map_err(failed)
}

/// `fds` are the cell's namespaces and the grant's mount.
pub fn revoke(order: &Revoking, mut fds: Vec<OwnedFd>, channel: &OwnedFd) -> Result<()> {
    let Revoking { owner, path, carried, real } = order;
    let tree = fds.pop().ok_or_else(|| Error::internal("the grant's mount was lost"))?;
    let work = || {
        rights::join(fds)?;
        let mounts: Vec<_> = carried.iter().map(|path| mount::open(path)).collect::<io::Result<_>>()?;
        let (room, point) = in_attic(mount::kind(&tree)?)?;
        mount::attach(&tree, point)?;
        carried.iter().zip(mounts).try_for_each(|(path, top)| mount::attach(top, mount::open(path)?))?;
        let _ = Points { user: &rights::cell_user(owner), real }.remove(path);
        handshake::send(channel, &Report::Revoked(holders::of(&room, path)), &[])
    };
    work().map_err(failed)
}

fn failed(error: io::Error) -> Error {
    Error::new(Code::Io, error, "Ask for the grant again.")
}

/// A detached mount of the path, if that is still what the operator was shown.
fn source(path: &GrantedPath, rights: &Rights) -> io::Result<OwnedFd> {
    let open = || {
        let dir = mount::open(path.directory())?;
        let same = DirectoryId::of_open(&dir) == Some(path.identity);
        let name = path.real.file_name().filter(|_| !path.is_dir).unwrap_or(".".as_ref());
        let source = mount::open_at(&dir, name, OFlags::PATH)?;
        match same && (path.is_dir || mount::kind(&source)?.is_file()) {
            true => Ok(source),
            false => Err(io::Error::other("something else has taken its place")),
        }
    };
    rights.clone_owned(&rights.owner.acting(open)??, if path.read_only { READ_ONLY } else { WRITABLE })
}

/// Masks in `tree` all that the cell has its own view of, and the host's files. Gives the mounts to carry.
fn prepare(tree: &OwnedFd, order: &Granting, shared_git: Option<HostPath>) -> io::Result<Vec<Carried>> {
    let Granting { policy, host_paths, path, earlier, .. } = order;
    let beneath = |it: &&Path| it.starts_with(&path.real) && *it != &*path.real;
    let inside = |it: &Path| mount::open_at(tree, it.strip_prefix(&path.real).unwrap_or(it), OFlags::PATH);
    let is_mounted = |it: &&Path| mount::open(it).and_then(|it| mount::is_top(&it)).unwrap_or(false);

    let toolchains: Vec<_> = toolchains::candidates(policy).into_iter().map(|it| it.path).collect();
    let mut own: Vec<&Path> = SCRATCH.iter().map(Path::new).chain([&*policy.home]).collect();
    own.extend(toolchains.iter().map(|it| &**it).filter(is_mounted));
    own.extend([&*policy.root].into_iter().chain(shared_git.as_deref()));
    let earlier_writable = earlier.iter().filter(|it| !it.read_only).map(|it| &it.real);
    let wider = policy.writable.iter().chain(earlier_writable).filter(|_| path.read_only);
    let mut kept: Vec<_> = own.iter().copied().chain(wider.map(|it| &**it)).filter(beneath).collect();
    kept.sort();
    kept.dedup_by(|it, parent| it.starts_with(parent));

    let mut masked: Vec<_> =
        host_paths.iter().map(|it| &**it).chain(own.iter().copied()).filter(beneath).collect();
    masked.sort();
    masked.dedup_by(|it, parent| it.starts_with(parent));
    if !path.read_only {
        // Were a directory above a mask renamed, the next cell would mask the wrong place.
        let mut above: Vec<_> = kept.iter().chain(&masked).flat_map(|it| it.ancestors().skip(1)).collect();
        above.sort();
        above.dedup();
        for dir in above.into_iter().filter(beneath) {
            let dir = inside(dir)?;
            mount::attach(mount::clone(&dir, WRITABLE, None)?, &dir)?;
        }
    }
    for path in masked {
        match inside(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            found => mount::mask(&found?)?,
        }
    }

    let real =
        SYSTEM.iter().map(Path::new).chain(policy.readable.iter().chain(&policy.writable).map(|it| &**it));
    let mut carried = Vec::new();
    for path in kept.into_iter().filter(is_mounted) {
        let (top, onto) = (mount::open(path)?, inside(path)?);
        if own.contains(&path) && real.clone().any(|tree| path.starts_with(tree)) {
            mask_beneath(&top)?;
        }
        carried.push(Carried { path: path.to_path_buf().into(), mount: top, onto });
    }
    Ok(carried)
}

/// Keeps the real directory under a mount out of sight once that has moved. It takes Linux 6.5.
fn mask_beneath(top: &OwnedFd) -> io::Result<()> {
    let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH
        | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH
        | MoveMountFlags::MOVE_MOUNT_BENEATH;
    Ok(rustix::mount::move_mount(mount::shut_directory()?, "", top, "", how)?)
}

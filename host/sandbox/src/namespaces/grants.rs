//! Adding a granted path to a cell whose commands are running, and taking it away again.
//!
//! A tree is prepared in the attic, and comes into sight with one move_mount(2). It goes back there when it is
//! revoked. Unmounting it would drop its masks, while a command may still have it open.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use execd_policy::plan::{GrantPlan, KEPT};
use execd_policy::{CellPath, DirectoryId, GrantedPath, HostPath};
use execd_proto::{Code, Error, Result};
use rustix::fs::{FileType, OFlags};
use rustix::mount::MoveMountFlags;

use super::{enter, open_files};
use crate::error::Step;
use crate::mount::mountpoints::MountPoints;
use crate::mount::{self, READ_ONLY, WRITABLE};
use crate::order::{Granting, Report, Revoking, report};
use crate::restrict::userns::Privilege;
use crate::scan::{self, StatCache, git};
use crate::sys::Alone;
use crate::user::User;
use crate::{handshake, path, state};

pub fn grant(alone: &Alone, order: &Granting, fds: Vec<OwnedFd>, channel: &OwnedFd) -> Result<()> {
    let Granting { owner, policy, host_paths, path: granted, earlier } = order;
    policy.check_fits_image(&granted.real)?;
    let git_dir =
        scan::start(alone, owner, || git::Layout::of(policy, &mut StatCache::default()).shared)?.wait()?;
    let (cell, tree) = enter(alone, owner, fds, |privilege| source(granted, privilege).map_err(failed))?;
    let work = || {
        if git_dir.as_ref().is_some_and(|dir| granted.real.starts_with(dir)) {
            return Err(io::Error::other("it is in the workspace's git directory"));
        }
        let is_mounted =
            |it: &CellPath| path::open(it).and_then(|it| mount::is_mount_root(&it)).unwrap_or(false);
        let plan = GrantPlan::new(policy, granted, earlier, host_paths, git_dir.as_ref(), is_mounted);
        let (at, real) = (granted.real.in_cell(), policy.real_trees(earlier.iter().chain([granted])));
        cell.attic.take(&tree)?;
        let moves = prepare(&tree, &at, &plan)?;
        let points = MountPoints::Live { user: &cell.user, real: &real };
        let point = points.open(&at, path::kind(&tree)?)?;

        let moved = plan.moved.into_iter().map(|(path, _)| path).collect();
        handshake::send(channel, &Report::Prepared(moved), &[tree.as_fd()])?;
        mount::attach(&tree, point)?;
        // Moved and not copied, so that running commands and later ones share one mount.
        moves.into_iter().try_for_each(|(mount, onto)| mount::attach(mount, onto))?;
        // The real path works without it.
        let _ = granted.alias.as_ref().map(|alias| points.link(&alias.in_cell(), &at));
        handshake::send(channel, &Report::Done, &[])
    };
    work().map_err(failed)
}

/// Shows a directory of the host's state to the commands of a leased cell.
pub fn keep(
    alone: &Alone,
    owner: &User,
    directory: &HostPath,
    fds: Vec<OwnedFd>,
    channel: &OwnedFd,
) -> Result<()> {
    let (cell, tree) = enter(alone, owner, fds, |privilege| {
        let made = state::make_dir(directory, &privilege.cell);
        made.and_then(|()| mount::bind(directory, WRITABLE)).step("make the agent's directory")
    })?;
    let point =
        MountPoints::Live { user: &cell.user, real: &[] }.open(&CellPath::new(KEPT), FileType::Directory);
    point.and_then(|point| mount::attach(&tree, point)).step("mount the agent's directory")?;
    report(channel, &Report::Kept, &[tree.as_fd()])
}

pub fn revoke(alone: &Alone, order: &Revoking, mut fds: Vec<OwnedFd>, channel: &OwnedFd) -> Result<()> {
    let Revoking { owner, path, moved, real } = order;
    let tree = fds.pop().ok_or_else(|| Error::internal("the grant's mount was lost"))?;
    let (cell, ()) = enter(alone, owner, fds, |_| Ok(()))?;
    let work = || {
        let mounts: Vec<_> = moved.iter().map(|path| path::open(path)).collect::<io::Result<_>>()?;
        let in_attic = cell.attic.take(&tree)?;
        moved.iter().zip(mounts).try_for_each(|(path, mount)| mount::attach(mount, path::open(path)?))?;
        let _ = MountPoints::Live { user: &cell.user, real }.remove(path);
        handshake::send(channel, &Report::Revoked(open_files::describe(&in_attic, path)), &[])
    };
    work().map_err(failed)
}

fn failed(error: io::Error) -> Error {
    Error::new(Code::Io, error, "Ask for the grant again.")
}

/// A detached mount of the path, if that is still what the operator was shown.
fn source(path: &GrantedPath, privilege: &Privilege) -> io::Result<OwnedFd> {
    let open = || {
        let dir = path::open(path.directory())?;
        let same = DirectoryId::of_open(&dir) == Some(path.identity);
        let name = path.real.file_name().filter(|_| !path.is_dir).unwrap_or(".".as_ref());
        let source = path::open_at(&dir, name, OFlags::PATH)?;
        match same && (path.is_dir || path::kind(&source)?.is_file()) {
            true => Ok(source),
            false => Err(io::Error::other("something else has taken its place")),
        }
    };
    privilege.clone_owned(&privilege.owner.acting(open)??, if path.read_only { READ_ONLY } else { WRITABLE })
}

/// Carries out a plan in `tree`, which is to appear `at`. Gives each mount to move, with its new mount point.
fn prepare(tree: &OwnedFd, at: &CellPath, plan: &GrantPlan) -> io::Result<Vec<(OwnedFd, OwnedFd)>> {
    let inside = |it: &CellPath| path::open_at(tree, it.strip_prefix(at).unwrap_or(it), OFlags::PATH);
    for dir in &plan.pinned {
        let dir = inside(dir)?;
        mount::attach(mount::clone(&dir, WRITABLE, None)?, &dir)?;
    }
    for path in &plan.masked {
        match inside(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            found => mount::mask(&found?)?,
        }
    }
    let mut moves = Vec::new();
    for (path, mask_beneath) in &plan.moved {
        let (top, onto) = (path::open(path)?, inside(path)?);
        if *mask_beneath {
            // It takes Linux 6.5.
            let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
            let how = how | MoveMountFlags::MOVE_MOUNT_BENEATH;
            rustix::mount::move_mount(mount::empty_directory()?, "", &top, "", how)?;
        }
        moves.push((top, onto));
    }
    Ok(moves)
}

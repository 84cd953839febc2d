//! The mounts that hide a path in the workspace or make it read-only, and keep its parents from being renamed.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_policy::CellPath;
use execd_proto::Result;
use rustix::fs::{CWD, FileType, FsWord};
use rustix::mount::UnmountFlags;

use super::Cell;
use crate::error::Step;
use crate::order::Masking;
use crate::user::User;
use crate::{mount, path, sys};

pub fn apply(Masking { root, masks, lifted, .. }: &Masking, Cell { user, attic }: &Cell) -> Result<()> {
    lifted.iter().try_for_each(|path| lift(path).step_on("open up", path))?;
    let workspace = attic.find_workspace(root).step("open the workspace")?;
    let in_attic = attic.workspace().step("open the workspace")?;
    for mask in masks {
        let Ok(path) = mask.path.strip_prefix(root) else { continue };
        let apply = || {
            let Some((reached, target)) = open_nearest(&workspace, path, user)? else { return Ok(()) };
            for parent in Vec::from_iter(reached.ancestors().skip(1)).into_iter().rev().skip(1) {
                if let Some((_, dir)) = open_nearest(&in_attic, parent, user)? {
                    mount::onto_itself(&dir, true)?;
                }
            }
            match mask.hidden || reached != path {
                true if is_mask(&target)? => Ok(()),
                true => mount::mask(&target),
                false => mount::onto_itself(&target, true),
            }
        };
        match apply() {
            // It was removed meanwhile. The host will find whatever takes its place.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            applied => applied.step_on("protect", &mask.path)?,
        }
    }
    Ok(())
}

fn lift(path: &CellPath) -> io::Result<()> {
    let Ok(Some(target)) = path::open_existing(CWD, path) else { return Ok(()) };
    match (mount::is_mount_root(&target)?, path::kind(&target)?.is_dir()) {
        (false, _) => Ok(()),
        // A directory's mount stays, since it carries those on hidden and read-only paths beneath it.
        (true, true) => sys::mount_make_writable(target.as_fd()),
        (true, false) => Ok(rustix::mount::unmount(&**path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?),
    }
}

/// Opens a path, which may be a symlink, or else the directory above it that `user` cannot search. Says which.
fn open_nearest<'a>(top: &OwnedFd, path: &'a Path, user: &User) -> io::Result<Option<(&'a Path, OwnedFd)>> {
    for path in path.ancestors().filter(|it| !it.as_os_str().is_empty()) {
        match user.acting(|| path::open_existing(top, path))? {
            Err(error) if error.raw_os_error() == Some(libc::EACCES) => {}
            Err(error) if error.raw_os_error() == Some(libc::ELOOP) => return Ok(None),
            found => return Ok(found?.map(|found| (path, found))),
        }
    }
    Err(io::ErrorKind::PermissionDenied.into())
}

/// Whether [`mount::mask`] has covered it. A mode would not tell: a real directory can have mode 0 too.
fn is_mask(target: &OwnedFd) -> io::Result<bool> {
    let stat = rustix::fs::fstat(target)?;
    let is_empty = |it: rustix::fs::StatFs| it.f_type == libc::TMPFS_MAGIC as FsWord && it.f_files == 1;
    let looks_so =
        FileType::from_raw_mode(stat.st_mode).is_char_device() || is_empty(rustix::fs::fstatfs(target)?);
    Ok(looks_so && mount::is_mount_root(target)? && mount::is_read_only(target)?)
}

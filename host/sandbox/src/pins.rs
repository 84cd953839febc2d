//! Putting pins in place, in a new cell or a live one.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_policy::HostPath;
use execd_proto::Result;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::cover::SECOND_VIEW;
use super::{Step, mount};
use crate::placeholders::Placeholder;
use crate::user::User;

/// A path that is mounted on itself, so that it cannot be moved or replaced from inside.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub path: HostPath,
    pub kind: PinKind,
    /// What to make if it is missing, so that no command can make it.
    pub placeholder: Option<Placeholder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PinKind {
    /// Files can still be renamed into it and out of it, as the mount is in the workspace's second view.
    Held,
    /// Its contents stay writable.
    Fixed,
    /// Read-only.
    Sealed,
}

/// Mounts each path on itself, in the cell's mount namespace, unless that is done already. Parents come first.
pub fn apply(pins: &[Pin], root: &Path, user: &User) -> Result<()> {
    pins.iter().try_for_each(|pin| {
        apply_one(pin, root, user).or_else(|error| seal_above(pin, user, error)).step_on("protect", &pin.path)
    })
}

/// Where a directory is locked or the disk is full, all that directory is made read-only. Failing would keep out the
/// command that frees some room.
fn seal_above(pin: &Pin, user: &User, error: io::Error) -> io::Result<()> {
    if !matches!(error.raw_os_error(), Some(libc::EACCES | libc::ENOSPC | libc::EDQUOT)) {
        return Err(error);
    }
    let nearest = user.acting(|| pin.path.ancestors().skip(1).find_map(|dir| mount::open(dir).ok()))?;
    mount::onto_itself(&nearest.ok_or(error)?, true)
}

fn apply_one(pin: &Pin, root: &Path, user: &User) -> io::Result<()> {
    let (Some(parent), Some(name)) = (pin.path.parent(), pin.path.file_name()) else { return Ok(()) };
    let Some(parent) = user.acting(|| open_existing(CWD, parent))?? else { return Ok(()) };
    let open = || user.acting(|| open_existing(&parent, name.as_ref()))?;
    let target = match (open()?, pin.placeholder) {
        (None, Some(placeholder)) => match user.acting(|| make(&parent, name.as_ref(), placeholder))? {
            Ok(()) | Err(Errno::EXIST | Errno::ROFS) => open()?,
            // That stops a command too, unless it owns the directory and can change its mode.
            Err(Errno::ACCESS) if rustix::fs::fstat(&parent)?.st_uid != user.uid => None,
            Err(error) => return Err(error.into()),
        },
        (found, _) => found,
    };
    let Some(target) = target else { return Ok(()) };
    match pin.path.strip_prefix(root) {
        Ok(inner) if pin.kind == PinKind::Held => {
            let second_view = mount::open(SECOND_VIEW.as_ref())?;
            open_existing(second_view, inner)?.map_or(Ok(()), |dir| mount::onto_itself(&dir, true))
        }
        _ => mount::onto_itself(&target, pin.kind == PinKind::Sealed),
    }
}

fn make(dir: &OwnedFd, name: &Path, placeholder: Placeholder) -> rustix::io::Result<()> {
    let mode = Mode::from_raw_mode(0o644);
    match placeholder {
        Placeholder::Directory => rustix::fs::mkdirat(dir, name, Mode::from_raw_mode(0o755)),
        Placeholder::EmptyFile => rustix::fs::mknodat(dir, name, FileType::RegularFile, mode, 0),
        // The owner's git must not find it empty.
        Placeholder::CommonDir | Placeholder::Script => {
            let draft = format!("{}.lock", execd_proto::fresh_id());
            let how = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let written =
                File::from(rustix::fs::openat(dir, &draft, how, mode)?).write_all(placeholder.content());
            written
                .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
                .and_then(|()| rustix::fs::renameat(dir, &draft, dir, name))
                .inspect_err(|_| _ = rustix::fs::unlinkat(dir, &draft, AtFlags::empty()))
        }
    }
}

/// What is at a path, which may be a symlink.
fn open_existing(dir: impl AsFd, path: &Path) -> io::Result<Option<OwnedFd>> {
    match mount::open_at(dir, path, OFlags::PATH | OFlags::NOFOLLOW) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => Ok(None),
        found => found.map(Some),
    }
}

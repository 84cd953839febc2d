//! Putting pins in place, in a new cell or a live one.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_proto::Result;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{Step, mount};
use crate::cell::{Pin, PinKind};
use crate::user::User;

/// Mounts each path on itself, in the cell's mount namespace, unless that is done already.
pub fn apply(pins: &[Pin], user: &User) -> Result<()> {
    for pin in pins {
        if let Some(target) = user.acting(|| open(pin)).flatten().step_on("protect", &pin.path)? {
            mount::onto_itself(&target, pin.kind != PinKind::Fixed).step_on("protect", &pin.path)?;
        }
    }
    Ok(())
}

/// What is to be pinned, which may be a symlink, or `None` if there is nothing.
fn open(pin: &Pin) -> io::Result<Option<OwnedFd>> {
    let (Some(parent), Some(name)) = (pin.path.parent(), pin.path.file_name()) else { return Ok(None) };
    let Some(parent) = open_existing(CWD, parent)? else { return Ok(None) };
    let made = match pin.kind {
        PinKind::SealedDir => rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755)),
        PinKind::SealedFile => {
            rustix::fs::mknodat(&parent, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
        }
        PinKind::Fixed | PinKind::Sealed => Ok(()),
    };
    match made {
        Ok(()) | Err(Errno::EXIST | Errno::ROFS) => open_existing(&parent, name.as_ref()),
        // That stops a command too, unless it owns the directory and can change its mode.
        Err(Errno::ACCESS) if rustix::fs::fstat(&parent)?.st_uid != rustix::process::geteuid().as_raw() => {
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

fn open_existing(dir: impl AsFd, path: &Path) -> io::Result<Option<OwnedFd>> {
    match mount::open_at(dir, path, OFlags::PATH | OFlags::NOFOLLOW) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

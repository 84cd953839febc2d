//! A device of the machine's, as a mount that the cell's user can open.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use execd_policy::HostPath;
use execd_proto::Result;
use rustix::fs::{AtFlags, FileType, Mode, Uid, chownat, mknodat};
use rustix::mount::UnmountFlags;

use crate::error::Step;
use crate::restrict::userns::Privilege;
use crate::{mount, path};

/// `spare` is any directory, which is covered for a moment.
pub fn clone(path: &HostPath, flags: u64, spare: &Path, privilege: &Privilege) -> Result<OwnedFd> {
    let node = privilege.open(path)?;
    let tree = || {
        let found = rustix::fs::fstat(&node)?;
        if !FileType::from_raw_mode(found.st_mode).is_char_device() {
            return Err(io::Error::other("it is no longer a character device"));
        }
        if !privilege.owner.is_root() {
            return mount::clone(&node, flags, None);
        }
        // /dev cannot be idmapped, so root's stand-in gets a node of its own.
        let scratch = mount::new("tmpfs", &[], mount::DEVICES)?;
        mknodat(&scratch, "node", FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, found.st_rdev)?;
        chownat(&scratch, "node", Some(Uid::from_raw(privilege.cell.uid)), None, AtFlags::empty())?;
        // Before Linux 6.15 only an attached mount can be copied.
        mount::attach(&scratch, path::open(spare)?)?;
        let copy = mount::bind(&spare.join("node"), flags);
        rustix::mount::unmount(spare, UnmountFlags::DETACH)?;
        copy
    };
    tree().step_on("mount", path)
}

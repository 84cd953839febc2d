//! A device of the machine's, as a mount that the cell's user can open.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use execd_proto::Result;
use rustix::fs::{AtFlags, FileType, Mode, Uid};
use rustix::mount::UnmountFlags;

use super::rights::Rights;
use super::{Step, mount};

/// What every cell has.
pub const PLAIN: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// Where drivers' libraries look their device up.
pub const CATALOGUES: [&str; 5] = ["/sys/bus", "/sys/class", "/sys/dev", "/sys/devices", "/sys/module"];

/// `spare` is any directory, which is covered for a moment.
pub fn tree(path: &Path, spare: &Path, rights: &Rights) -> Result<OwnedFd> {
    let node = rights.open(path)?;
    let tree = || {
        let found = rustix::fs::fstat(&node)?;
        if !FileType::from_raw_mode(found.st_mode).is_char_device() {
            return Err(io::Error::other("it is no longer a character device"));
        }
        if !rights.owner.is_root() {
            return mount::clone(&node, mount::NODE, None);
        }
        // /dev cannot be idmapped, so root's stand-in gets a node of its own.
        let scratch = mount::new("tmpfs", &[], mount::DEVICES)?;
        rustix::fs::mknodat(
            &scratch,
            "node",
            FileType::CharacterDevice,
            Mode::RUSR | Mode::WUSR,
            found.st_rdev,
        )?;
        rustix::fs::chownat(&scratch, "node", Some(Uid::from_raw(rights.cell.uid)), None, AtFlags::empty())?;
        // Before Linux 6.15 only an attached mount can be copied.
        mount::attach(&scratch, mount::open(spare)?)?;
        let copy = mount::clone(mount::open(&spare.join("node"))?, mount::NODE, None);
        rustix::mount::unmount(spare, UnmountFlags::DETACH)?;
        copy
    };
    tree().step_on("mount", path)
}

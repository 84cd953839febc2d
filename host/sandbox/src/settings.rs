//! The mounts on the settings of agents and editors, in a live cell whose namespaces this process has entered.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use execd_proto::Result;
use rustix::fs::{CWD, OFlags};
use rustix::mount::UnmountFlags;

use super::{Step, cover, mount};
use crate::order::Remount;
use crate::sys;

pub fn apply(Remount { cover, lifted }: &Remount) -> Result<()> {
    lifted.iter().try_for_each(|path| lift(path).step_on("open up", path))?;
    cover::apply(cover)
}

fn lift(path: &Path) -> io::Result<()> {
    let Ok(target) = mount::open_at(CWD, path, OFlags::PATH | OFlags::NOFOLLOW) else { return Ok(()) };
    if !mount::is_top(&target)? {
        return Ok(());
    }
    // A directory's mount stays, since it carries those on hidden and read-only paths beneath it.
    match mount::kind(&target)?.is_dir() {
        true => sys::mount_make_writable(target.as_fd()),
        false => Ok(rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?),
    }
}

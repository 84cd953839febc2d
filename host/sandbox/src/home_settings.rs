//! Putting the copies of the owner's settings in a private home.
//!
//! They are plain files, so `npm config set` and `go env -w` work on them. A copy has the time that marks the launcher's
//! own work. Once a command has changed it, it is that workspace's, and is left alone.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use execd::committer::MOUNT_POINT_TIME;
use rustix::fs::{AtFlags, Mode, OFlags};

use crate::path;
use crate::scan::toolchains::Tools;

/// Says whether that changed anything. Call it with the rights of commands, which may have put anything in the way.
pub fn install(home: &OwnedFd, owners_home: &Path, tools: &mut Tools) -> bool {
    let mut changed = false;
    for (path, copy) in std::mem::take(&mut tools.settings) {
        match install_one(home, &path, copy.as_deref()) {
            Ok(wrote) => changed |= wrote,
            Err(_) if copy.is_none() => {}
            Err(error) => {
                tools.lacks(
                    &owners_home.join(path),
                    format_args!("is not copied into the cell: {error}"),
                    None,
                );
            }
        }
    }
    changed
}

fn install_one(home: &OwnedFd, path: &Path, copy: Option<&str>) -> io::Result<bool> {
    let old = path::open_existing(home, path)?.map(rustix::fs::fstat).transpose()?;
    if copy.map_or(old.is_none(), |text| path::holds(home, path, text.as_bytes())) {
        return Ok(false);
    }
    if old.is_some_and(|it| it.st_mtime != MOUNT_POINT_TIME) {
        return Err(io::Error::other("a command has written its own, which you can remove there"));
    }
    let (mut dir, mut names) = (home.try_clone()?, path.iter());
    let name = names.next_back().unwrap_or_default();
    for parent in names {
        let _ = rustix::fs::mkdirat(&dir, parent, Mode::from_raw_mode(0o755));
        dir = path::open_at(&dir, parent, OFlags::PATH)?;
    }
    match copy {
        Some(text) => write(&dir, name, text)?,
        None => rustix::fs::unlinkat(&dir, name, AtFlags::empty())?,
    }
    Ok(true)
}

fn write(dir: &OwnedFd, name: &OsStr, text: &str) -> io::Result<()> {
    let (draft, how) =
        (execd_proto::fresh_id(), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC);
    let mut file = File::from(rustix::fs::openat(dir, &draft, how, Mode::from_raw_mode(0o644))?);
    file.write_all(text.as_bytes())
        .and_then(|()| file.set_modified(UNIX_EPOCH + Duration::from_secs(MOUNT_POINT_TIME as u64)))
        .and_then(|()| Ok(rustix::fs::renameat(dir, &draft, dir, name)?))
        .inspect_err(|_| _ = rustix::fs::unlinkat(dir, &draft, AtFlags::empty()))
}

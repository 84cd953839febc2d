//! Writable copies of a submodule's `.git`, and with no helper of its config. Git writes both anew even if nothing in them
//! changes.
//!
//! Only the cell has them. After each command, execd puts back and reports one that says something new.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use execd::git_copies::{COPY, DIRECTORY, ORIGINAL, PATH};
use execd_policy::CellPath;
use rustix::fs::{CWD, FileType, Mode, OFlags};

use super::Cell;
use crate::mount::mountpoints::MountPoints;
use crate::{mount, path};

/// Has commands find a copy that holds `text` at `file`.
pub fn mount(file: &CellPath, text: &[u8], points: &MountPoints, cell: &Cell) -> io::Result<()> {
    let all = points.open(&CellPath::new(DIRECTORY), FileType::Directory)?;
    if !mount::is_mount_root(&all)? {
        mount::attach(mount::new("tmpfs", &[("mode", "1777"), ("size", "64m")], mount::WRITABLE)?, all)?;
    }
    let name = blake3::hash(file.as_os_str().as_bytes()).to_hex();
    let dir = Path::new(DIRECTORY).join(&name[..16]);
    cell.user.acting(|| fill(&dir, file, text))??;

    let target = cell.user.acting(|| path::open_at(CWD, file, OFlags::PATH | OFlags::NOFOLLOW))??;
    if mount::is_mount_root(&target)? {
        return Ok(());
    }
    if file.ends_with(".git") {
        return mount::attach(mount::bind(&dir.join(COPY), mount::WRITABLE)?, target);
    }
    // Git replaces a config by renaming, which no mount allows. But it follows a symlink first.
    cell.attic.mount_symlink(&dir.join(COPY), &target)
}

fn fill(dir: &Path, file: &Path, text: &[u8]) -> io::Result<()> {
    if path::holds(CWD, dir.join(ORIGINAL), text) {
        return Ok(());
    }
    // It exists already if an earlier version of the file was copied.
    let _ = rustix::fs::mkdir(dir, Mode::from_raw_mode(0o755));
    let dir = path::open(dir)?;
    let overwrite = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
    let how = overwrite | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    for (name, text) in [(PATH, file.as_os_str().as_bytes()), (COPY, text), (ORIGINAL, text)] {
        File::from(rustix::fs::openat(&dir, name, how, Mode::from_raw_mode(0o644))?).write_all(text)?;
    }
    Ok(())
}

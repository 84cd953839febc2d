//! Writable copies of a submodule's `.git` and config, which git writes anew even if nothing in them changes.
//!
//! Only the cell has them. After each command, execd puts back and reports one that says something new.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use execd::git_copies::{COPY, DIRECTORY, ORIGINAL, PATH};
use rustix::fs::{CWD, FileType, Mode, OFlags};

use crate::mount;
use crate::points::{self, Points};
use crate::survey::read_small;

/// Has commands find a copy that holds `text` at `file`.
pub fn stand_in(file: &Path, text: &[u8], points: &Points) -> io::Result<()> {
    let all = points.open(DIRECTORY.as_ref(), FileType::Directory)?;
    if !mount::is_top(&all)? {
        mount::attach(mount::new("tmpfs", &[("mode", "1777"), ("size", "64m")], mount::WRITABLE)?, all)?;
    }
    let name = blake3::hash(file.as_os_str().as_bytes()).to_hex();
    let dir = Path::new(DIRECTORY).join(&name[..16]);
    points.user.acting(|| fill(&dir, file, text))??;

    let target = points.user.acting(|| mount::open_at(CWD, file, OFlags::PATH | OFlags::NOFOLLOW))??;
    if mount::is_top(&target)? {
        return Ok(());
    }
    if file.ends_with(".git") {
        return mount::attach(mount::clone(mount::open(&dir.join(COPY))?, mount::WRITABLE, None)?, target);
    }
    // Git replaces a config by renaming, which no mount allows. But it follows a symlink first.
    let link = points::in_attic(FileType::Directory)?.0.join("link");
    rustix::fs::symlinkat(dir.join(COPY), points::writable_root()?, link.strip_prefix("/").unwrap_or(&link))?;
    let link = mount::open_at(CWD, link, OFlags::PATH | OFlags::NOFOLLOW)?;
    mount::attach(mount::clone(link, mount::READ_ONLY, None)?, target)
}

fn fill(dir: &Path, file: &Path, text: &[u8]) -> io::Result<()> {
    if read_small(&dir.join(ORIGINAL)).as_deref() == Some(text) {
        return Ok(());
    }
    // It is there if the owner has changed the file.
    let _ = rustix::fs::mkdir(dir, Mode::from_raw_mode(0o755));
    let dir = mount::open(dir)?;
    [(PATH, file.as_os_str().as_bytes()), (COPY, text), (ORIGINAL, text)]
        .into_iter()
        .try_for_each(|(name, text)| write(&dir, name, text))
}

fn write(dir: &OwnedFd, name: &str, text: &[u8]) -> io::Result<()> {
    let how = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    File::from(rustix::fs::openat(dir, name, how | OFlags::CLOEXEC, Mode::from_raw_mode(0o644))?)
        .write_all(text)
}

//! Copying part of an image's tree, to be a workspace.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use execd_policy::CellPath;
use execd_proto::Result;
use execd_proto::text::quote;
use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags};
use rustix::fs::{linkat, mkdirat, openat2, symlinkat, utimensat};
use rustix::io::Errno;

use crate::error::Step;
use crate::layer::{Entry, Kind, create, times};
use crate::walk::walk;

/// Copies what `tree` has at `path` into an empty directory. The copies share no inode with the store.
pub fn copy_out(tree: &OwnedFd, path: &CellPath, into: &OwnedFd) -> Result<()> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let top = loop {
        match openat2(tree, &**path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
            Err(Errno::NOENT) => return Ok(()),
            // A `..` met a rename somewhere on the machine.
            Err(Errno::AGAIN) => {}
            top => break top.step(format_args!("open {path}"))?,
        }
    };
    let mut directories = Vec::new();
    walk(&top, &mut |entry, file| {
        directories.extend((entry.kind() == Kind::Directory).then(|| entry.clone()));
        copy(entry, file, into).step(format_args!("copy {}", quote(&entry.path)))
    })?;
    // Last, since each new file changes its directory's time.
    directories.iter().try_for_each(|it| set_times(it, into)).step("copy a directory's time")
}

/// The paths are a walk's, so none leads through a symlink.
fn copy(entry: &Entry, content: Option<File>, into: &OwnedFd) -> io::Result<()> {
    let (path, mode) = (&entry.path[..], Mode::from_raw_mode(entry.mode));
    match (entry.kind(), content) {
        (Kind::Directory, _) if path.is_empty() => {
            let top = execd_sandbox::path::open_at(into, ".", OFlags::DIRECTORY)?;
            return Ok(rustix::fs::fchmod(top, mode)?);
        }
        (Kind::Directory, _) => return Ok(mkdirat(into, path, mode)?),
        (Kind::Symlink, _) => symlinkat(&entry.target[..], into, path)?,
        (Kind::HardLink, _) => linkat(into, &entry.target[..], into, path, AtFlags::empty())?,
        // By copy_file_range, which shares the blocks where the filesystem can.
        (_, Some(mut content)) => drop(io::copy(&mut content, &mut create(into, path, mode)?)?),
        (_, None) => return Ok(()),
    }
    set_times(entry, into)
}

fn set_times(entry: &Entry, into: &OwnedFd) -> io::Result<()> {
    let path = if entry.path.is_empty() { b"." } else { &entry.path[..] };
    Ok(utimensat(into, path, &times(entry.seconds, entry.nanos), AtFlags::SYMLINK_NOFOLLOW)?)
}

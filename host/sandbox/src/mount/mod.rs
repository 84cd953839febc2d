//! Mounts as values: made detached, given their flags, and only then attached, all by descriptor.

pub mod attic;
pub mod mountpoints;

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use execd_policy::plan::OWN;
use rustix::fs::{AtFlags, FileType, OFlags, StatVfsMountFlags, StatxAttributes, StatxFlags};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, open_tree};

use crate::path::{kind, open, open_at};
use crate::sys;

pub const DEVICES: u64 = libc::MOUNT_ATTR_NOSUID;
pub const WRITABLE: u64 = DEVICES | libc::MOUNT_ATTR_NODEV;
pub const READ_ONLY: u64 = WRITABLE | libc::MOUNT_ATTR_RDONLY;
/// Read-only keeps a node's mode and times; the device itself can still be written.
pub const NODE: u64 = DEVICES | libc::MOUNT_ATTR_RDONLY;

/// A detached copy of `source` and the mounts beneath it.
pub fn clone(source: impl AsFd, flags: u64, idmap: Option<BorrowedFd>) -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = open_tree(source, "", how | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)?;
    sys::mount_setattr(tree.as_fd(), flags, true, idmap)?;
    Ok(tree)
}

/// The same for a path, which is opened with this process's rights.
pub fn bind(source: &Path, flags: u64) -> io::Result<OwnedFd> {
    clone(open(source)?, flags, None)
}

/// A way to write in the mount whose root is `top`. If that is read-only, it is a detached copy of that one mount.
pub fn writable(top: &OwnedFd) -> io::Result<OwnedFd> {
    if !is_read_only(top)? {
        return top.try_clone();
    }
    let copy = clone_one(top)?;
    sys::mount_make_writable(copy.as_fd()).map(|()| copy)
}

/// A way to write among execd's own files, in the cell that this process is in. Gives that, and the way from there to
/// one of their paths.
pub fn own_files(path: &Path) -> io::Result<(OwnedFd, &Path)> {
    let inner = path.strip_prefix(OWN).map_err(io::Error::other)?;
    Ok((writable(&open(OWN.as_ref())?)?, inner))
}

/// A detached copy of `source`, with its flags and without the mounts beneath it.
pub fn clone_one(source: impl AsFd) -> io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(open_tree(source, "", how | OpenTreeFlags::AT_EMPTY_PATH)?)
}

/// Opens a directory as the root of a mount that is attached nowhere, and so has no `..`.
pub fn open_detached(dir: &Path, flags: u64) -> io::Result<OwnedFd> {
    open_root(&bind(dir, flags)?)
}

/// Opens a detached mount's root for reading. It stays usable when the mount's own descriptor is closed.
pub fn open_root(tree: &OwnedFd) -> io::Result<OwnedFd> {
    open_at(tree, ".", OFlags::RDONLY | OFlags::DIRECTORY)
}

pub fn is_mount_root(file: &OwnedFd) -> io::Result<bool> {
    let found = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
    Ok(found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

pub fn is_read_only(file: &OwnedFd) -> io::Result<bool> {
    Ok(rustix::fs::fstatvfs(file)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// A new, detached filesystem. An option with an empty value is a flag.
pub fn new(filesystem: &str, options: &[(&str, &str)], flags: u64) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for &(key, value) in [("source", filesystem)].iter().chain(options) {
        match value {
            "" => rustix::mount::fsconfig_set_flag(&context, key)?,
            value => rustix::mount::fsconfig_set_string(&context, key, value)?,
        }
    }
    rustix::mount::fsconfig_create(&context)?;
    let flags = MountAttrFlags::from_bits_retain(flags as u32);
    Ok(rustix::mount::fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

pub fn attach(tree: impl AsFd, onto: impl AsFd) -> io::Result<()> {
    let by_fd = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", onto, "", by_fd)?)
}

/// A detached, empty, read-only directory. It holds nothing: mode 0 only makes a look at it fail with EACCES.
pub fn empty_directory() -> io::Result<OwnedFd> {
    new("tmpfs", &[("mode", "0"), ("nr_inodes", "1")], READ_ONLY)
}

/// Covers a directory with an empty one, or a file with a /dev/null that `nodev` keeps from being opened.
pub fn mask(target: &OwnedFd) -> io::Result<()> {
    let cover = match kind(target)? {
        FileType::Directory => empty_directory()?,
        _ => bind("/dev/null".as_ref(), READ_ONLY)?,
    };
    attach(cover, target)
}

/// Mounts something on itself, so that it cannot be renamed or replaced, unless that is done already.
pub fn onto_itself(target: &OwnedFd, read_only: bool) -> io::Result<()> {
    if is_mount_root(target)? && (!read_only || is_read_only(target)?) {
        return Ok(());
    }
    attach(clone(target, if read_only { READ_ONLY } else { WRITABLE }, None)?, target)
}

/// The mount points that this process sees.
pub fn table() -> io::Result<Vec<PathBuf>> {
    Ok(points_in(&std::fs::read("/proc/self/mountinfo")?).collect())
}

fn points_in(table: &[u8]) -> impl Iterator<Item = PathBuf> {
    let lines = table.split(|byte| *byte == b'\n');
    lines.filter_map(|line| line.split(|byte| *byte == b' ').nth(4)).map(unescape)
}

/// The kernel writes white space and the backslash itself as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn mount_points_are_read_with_their_escapes() {
        let table = b"1 0 0:1 / / rw\n2 1 0:2 /x /a\\040b\\134040\\012 rw\n";
        assert!(super::points_in(table).eq(["/", "/a b\\040\n"].map(std::path::PathBuf::from)));
    }
}

//! Carries a replaced file's owner, group, ACL and user xattrs over to its replacement.
//!
//! A cell often cannot set these on a new file: a rootless user namespace maps only one user and one group. The new
//! file is then a temporary stand-in. Once the commit has landed, its content is copied into the old inode, which by
//! then has only a temporary name, and the two are exchanged again. So the path always has all of the old content or
//! all of the new.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use execd_proto::{Code, Result};
use rustix::fs::{self, Access, AtFlags, FallocateFlags, Gid, Mode, OFlags, Uid, XattrFlags};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::MODE_BITS;
use super::dirs::Dirs;
use super::stamp::LeasedEntry;
use super::step::{chmod, modified_at};
use crate::errors::{os_error, path_error};
use crate::lease;
use crate::path::{show, to_bytes};
use crate::root::{Meta, READ};
use crate::sys::{LeaseKind, start_writeback};

/// The most that Linux allows for one xattr, and for a file's list of them.
pub(super) const XATTR_BYTES: usize = 64 << 10;
pub(super) const ACL: &str = "system.posix_acl_access";
/// How long those who were reading the old content have to finish.
const READER_TIMEOUT: Duration = Duration::from_millis(50);
/// How often a stand-in that is being written to is copied again.
const ATTEMPTS: usize = 16;

/// Says that a new file stands in for the old inode. This is also the journal's format, so its tags are fixed.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Reuse {
    /// The old inode's temporary name, if it was moved aside from another path. Otherwise it is the file that the new
    /// one displaces.
    #[prost(bytes, tag = "1")]
    pub aside: Vec<u8>,
    #[prost(uint32, tag = "2")]
    pub mode: u32,
}

/// The file whose attributes a new one inherits.
pub(super) struct Predecessor<'a> {
    pub path: &'a Path,
    pub meta: Meta,
    /// Its temporary name, if it is moved aside rather than replaced.
    pub aside: Option<&'a Path>,
}

/// Gives a new file the old one's attributes, and `mode`. If that cannot be done, it returns a [`Reuse`].
pub(super) fn inherit(
    file: &File,
    old: &Predecessor,
    mode: u32,
    dirs: &mut Dirs,
) -> Result<(Meta, Option<Reuse>)> {
    let failed = |error| os_error("write", old.path, error);
    // ext4 starts writeback for a rename over a file (`auto_da_alloc`), but not for an exchange. Without it, a power
    // cut could leave neither content.
    start_writeback(file);
    let new = Meta::of(file).map_err(|errno| failed(errno.into()))?;
    let has_ids = give_ids(file, new, old.meta);
    if take_xattrs(old.path, file, dirs).map_err(failed)? && has_ids {
        return Ok((set_mode(file, mode).map_err(failed)?, None));
    }
    check_reusable(old, mode, dirs)?;
    let others_group = if new.gid == old.meta.gid { 0 } else { 0o070 };
    let built = set_mode(file, mode & !others_group).map_err(failed)?;
    Ok((Meta { mode, ..built }, Some(Reuse { aside: old.aside.map(to_bytes).unwrap_or_default(), mode })))
}

/// Gives an entry that is made anew the group of its original.
pub(super) fn give_group(staged: &Path, path: &Path, group: u32, dirs: &mut Dirs) -> Result<()> {
    let (dir, name) = dirs.parent(staged).map_err(|errno| os_error("write", path, errno))?;
    if Meta::at(&dir, name).is_ok_and(|meta| meta.gid == group)
        || fs::chownat(dir, name, None, Some(Gid::from_raw(group)), AtFlags::SYMLINK_NOFOLLOW).is_ok()
    {
        return Ok(());
    }
    let message = format_args!("cannot make {} with its group, which is not the cell's", show(path));
    let next = "Send this again with `force` (--force), and then give it its group with chgrp.";
    Err(path_error(Code::Denied, path, message, next))
}

fn give_ids(file: &File, new: Meta, old: Meta) -> bool {
    let (ids, own) = ((old.uid, old.gid), (geteuid().as_raw(), getegid().as_raw()));
    // `stat` shows every id that the user namespace does not map as the overflow id, so equal ids prove nothing. fchown
    // refuses unmapped ones.
    (ids == own && ids == (new.uid, new.gid))
        || fs::fchown(file, Some(Uid::from_raw(old.uid)), Some(Gid::from_raw(old.gid))).is_ok()
}

fn check_reusable(Predecessor { path, meta, .. }: &Predecessor, mode: u32, dirs: &mut Dirs) -> Result<()> {
    let mut may_write = || {
        dirs.parent(path).and_then(|(dir, name)| fs::accessat(dir, name, Access::WRITE_OK, AtFlags::empty()))
    };
    let why = match () {
        _ if meta.links > 1 => "it has other hard links, which would change with it",
        _ if meta.uid == geteuid().as_raw() => return Ok(()),
        _ if mode != meta.mode & MODE_BITS => "only its owner can change its mode",
        _ if may_write().is_err() => "it may not be written",
        _ => return Ok(()),
    };
    let message = format_args!("cannot replace {} and keep its owner, group and ACL: {why}", show(path));
    let next = "Have its owner make the change, or replace it outside the cell with a copy of your own.";
    Err(path_error(Code::Denied, path, message, next))
}

/// Returns the metadata that results, since some file systems ignore or refuse modes.
pub(super) fn set_mode(file: &File, mode: u32) -> io::Result<Meta> {
    match fs::fchmod(file, Mode::from_raw_mode(mode)) {
        Ok(()) | Err(Errno::PERM | Errno::OPNOTSUPP) => Ok(Meta::of(file)?),
        Err(errno) => Err(errno.into()),
    }
}

pub(super) fn has_acl(file: impl AsFd) -> bool {
    fs::fgetxattr(file, ACL, &mut [0u8; 0][..]).is_ok()
}

fn take_xattrs(from: &Path, to: &File, dirs: &mut Dirs) -> io::Result<bool> {
    let from = match dirs.open(from, READ) {
        Err(shortage @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return Err(shortage.into()),
        // A file that cannot be read can still be replaced.
        Err(_) => return Ok(true),
        Ok(from) => from,
    };
    // An ACL inherited from the directory's default must not be added to a file that already existed.
    if has_acl(to) {
        fs::fremovexattr(to, ACL)?;
    }
    copy_xattrs(from, to)
}

/// Copies user xattrs and the ACL, and returns whether it could. Other namespaces are left out: they belong to the
/// system, and `security.capability` grants privilege as set-id does.
pub fn copy_xattrs(from: impl AsFd, to: &File) -> io::Result<bool> {
    // Most files have none. A one-byte buffer gives ERANGE unless the list is empty.
    if fs::flistxattr(&from, &mut [0u8; 1][..]) != Err(Errno::RANGE) {
        return Ok(true);
    }
    let (mut names, mut value) = (vec![0; XATTR_BYTES], vec![0; XATTR_BYTES]);
    let length = fs::flistxattr(&from, &mut names[..])?;
    let names = names[..length].split(|byte| *byte == 0);
    let user = names.clone().filter(|name| name.starts_with(b"user.") && !name.starts_with(b"user.overlay."));
    // The ACL goes last, as it can take away the right to set the others.
    for name in user.chain(names.filter(|name| *name == ACL.as_bytes())) {
        let Ok(length) = fs::fgetxattr(&from, name, &mut value[..]) else { continue };
        match fs::fsetxattr(to, name, &value[..length], XattrFlags::empty()) {
            // An ACL can name users that do not exist in the cell.
            Err(Errno::OPNOTSUPP | Errno::INVAL) => return Ok(false),
            set => set?,
        }
    }
    Ok(true)
}

impl Reuse {
    /// Checks that the `old` inode can be written and has disk space for what is at `path`, while the commit can still
    /// be rolled back.
    pub fn reserve(old: &Path, path: &Path, dirs: &mut Dirs) -> rustix::io::Result<()> {
        let (file, size) = (open_to_write(old, dirs)?, dirs.stat(path)?.size);
        if size <= Meta::of(&file)?.size {
            return Ok(());
        }
        match fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, size) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
            reserved => reserved,
        }
    }

    /// Copies the `stand_in` at `path` into the `old` inode, and exchanges them. After a crash it can be run again.
    pub fn finish(&self, old: &Path, path: &Path, stand_in: u64, dirs: &mut Dirs) -> io::Result<()> {
        for _ in 0..ATTEMPTS {
            // Either this is already done, or someone has replaced the file.
            if dirs.stat(path)?.inode != stand_in {
                return Ok(());
            }
            let leased = LeasedEntry::new(path, dirs)?;
            self.fill(old, path, leased.meta, dirs)?;
            match dirs.exchange(path, old) {
                Err(Errno::OPNOTSUPP) if leased.is_at(path, dirs) => return Ok(dirs.rename(old, path, true)?),
                Err(Errno::OPNOTSUPP) => continue,
                exchanged => exchanged?,
            }
            if leased.meta.inode == stand_in && leased.is_at(old, dirs) {
                return Ok(());
            }
            dirs.exchange(path, old)?;
        }
        Err(Errno::TXTBSY.into())
    }

    fn fill(&self, old: &Path, path: &Path, new: Meta, dirs: &mut Dirs) -> io::Result<()> {
        let mut file = open_to_write(old, dirs)?;
        // Wait briefly for readers of the old content. A slower one sees it change, as with any write in place.
        let _ = lease::wait_for(&file, LeaseKind::Write, READER_TIMEOUT);
        let size = io::copy(&mut File::from(dirs.open(path, READ)?), &mut file)?;
        file.set_len(size)?;
        // Only the owner can set these. For anyone else, the write has already cleared any set-id bit.
        let _ = fs::futimens(&file, &modified_at(new.modified_ns));
        set_mode(&file, self.mode & MODE_BITS).map(drop)
    }
}

/// Opens a file for writing even if its mode is read-only, since a commit replaces those too.
fn open_to_write(path: &Path, dirs: &mut Dirs) -> rustix::io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    match dirs.open(path, flags) {
        Err(Errno::ACCESS) => {
            let mode = dirs.stat(path)?.mode;
            chmod(dirs, path, mode | 0o200)?;
            let opened = dirs.open(path, flags);
            chmod(dirs, path, mode).and(opened)
        }
        opened => opened,
    }
    .map(File::from)
}

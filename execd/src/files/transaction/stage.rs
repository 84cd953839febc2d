//! Building what is new under working names, and listing the steps that will put it in place.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use execd_proto::{FileKind, Result};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Uid, XattrFlags};
use rustix::io::Errno;

use super::copy;
use super::dirs::Dirs;
use super::plan::Plan;
use super::step::{Put, Rmdir, Set, Step, Take};
use super::{MODE_BITS, New, NewMode, Placed, Report};
use crate::files::data::Data;
use crate::files::errors::os_error;
use crate::files::path::to_bytes;
use crate::files::root::Meta;

/// The most that Linux allows for one xattr, and for a file's list of them.
const XATTR_BYTES: usize = 64 << 10;

/// What leaves goes first, innermost first; then what is put, outermost first; then times and modes, innermost
/// first, since a mode can close a directory.
pub(super) fn stage(plan: &Plan, dirs: &mut Dirs) -> Result<(Vec<Step>, Report)> {
    let (mut steps, mut last_steps, mut report) = (Vec::new(), Vec::new(), Report::default());
    plan.names.finishes.iter().try_for_each(|finish| finish.unlock(dirs))?;
    for (path, node) in plan.nodes.iter().rev() {
        let Some(old) = node.found else { continue };
        if let Some(aside) = plan.aside.get(path) {
            steps.push(take(path, aside, old));
        } else if node.is_emptied() {
            steps.push(Step::Rmdir(Rmdir { path: to_bytes(path), inode: old.inode, mode: old.mode }));
        }
    }
    for (path, node) in &plan.nodes {
        let mut meta = node.found;
        if let Some(New::Copy(pieces)) = &node.put {
            let step = copy::build(plan, path, pieces, &mut report, dirs)?;
            meta = report.at(path).copy;
            make_way(plan, path, step, &mut steps, dirs).map_err(|error| os_error("write", path, error))?;
        } else if let Some(new) = &node.put {
            let failed = |error| os_error("write", path, error);
            let (built, mut placed) = put(plan, path, new, &mut steps, dirs).map_err(failed)?;
            placed.mode = node.mode.filter(|mode| *mode != built.mode & MODE_BITS).unwrap_or(built.mode);
            report.0.insert(path.clone(), placed);
            meta = Some(built);
        }
        let Some(meta) = meta else { continue };
        let set = |old, new| Set { path: to_bytes(path), inode: meta.inode, old, new };
        let mode = node.mode.filter(|mode| *mode != meta.mode & MODE_BITS && meta.kind != FileKind::Symlink);
        last_steps.extend(mode.map(|mode| Step::Chmod(set(meta.mode.into(), mode.into()))));
        last_steps.extend(node.modified_ns.map(|ns| Step::Touch(set(meta.modified_ns, ns))));
    }
    steps.extend(last_steps.into_iter().rev());
    Ok((steps, report))
}

fn take(path: &Path, aside: &Path, old: Meta) -> Step {
    Step::Take(Take { path: to_bytes(path), aside: to_bytes(aside), inode: old.inode, is_dir: old.is_dir() })
}

/// Builds one new entry, and adds the steps that put it at `path`.
fn put(
    plan: &Plan,
    path: &Path,
    new: &New,
    steps: &mut Vec<Step>,
    dirs: &mut Dirs,
) -> io::Result<(Meta, Placed)> {
    let replaced = plan.replaced(path);
    let (mut step, mut placed) = (Put { to: to_bytes(path), ..Put::default() }, Placed::default());
    let built = if let New::Moved { from } = new {
        step.from = to_bytes(plan.aside.get(&from.path).unwrap_or(&from.path));
        step.origin = to_bytes(&from.path);
        from.found.ok_or(Errno::NOENT)?
    } else {
        step.from = to_bytes(&plan.staged[path]);
        build(plan, path, new, dirs)?
    };
    step.inode = built.inode;
    if let New::File { data, .. } = new {
        let hash = data.hash();
        step.hash = hash.as_bytes().into();
        let hard_link_split = replaced.is_some_and(|old| old.kind == FileKind::File && old.links > 1);
        placed = Placed { size: data.size(), hash: Some(hash), hard_link_split, ..placed };
    }
    make_way(plan, path, step, steps, dirs)?;
    Ok((built, placed))
}

/// Adds `step`, with a way back to what it replaces.
fn make_way(
    plan: &Plan,
    path: &Path,
    mut step: Put,
    steps: &mut Vec<Step>,
    dirs: &mut Dirs,
) -> io::Result<()> {
    let replaced = plan.replaced(path);
    step.replaces = replaced.map(|old| old.inode);
    if let (Some(old), Some(backup)) = (replaced, plan.backup.get(path)) {
        let ((dir, name), (backup_dir, backup_name)) = (dirs.parent(path)?, dirs.parent(backup)?);
        // Taking back a move over a second link would need two renames, and a crash could come between them.
        let linked = if step.origin.is_empty() {
            fs::linkat(dir, name, &backup_dir, backup_name, AtFlags::empty())
        } else {
            Err(Errno::OPNOTSUPP)
        };
        match linked {
            Ok(()) => {
                step.replaces = Some(Meta::at(backup_dir, backup_name)?.inode);
                step.backup = to_bytes(backup);
            }
            // It is another user's, or there are no hard links here. The path will be empty for a moment.
            Err(Errno::PERM | Errno::MLINK | Errno::OPNOTSUPP) => {
                steps.push(take(path, backup, old));
                step.replaces = None;
            }
            Err(Errno::XDEV) => return Err(Errno::BUSY.into()),
            Err(errno) => return Err(errno.into()),
        }
    }
    steps.push(Step::Put(step));
    Ok(())
}

fn build(plan: &Plan, path: &Path, new: &New, dirs: &mut Dirs) -> io::Result<Meta> {
    let node = &plan.nodes[path];
    let (dir, name) = dirs.parent(&plan.staged[path])?;
    match new {
        New::File { data, mode, like } => {
            let (old_path, old) = like.as_ref().map_or((path, node.found), |it| (&it.path, it.found));
            let old = old.filter(|old| old.kind == FileKind::File);
            // Until it has its mode, it must not show a private file's content to others.
            let private = old.is_some() || matches!(mode, NewMode::Exact(_));
            let file = create(&dir, name, data, if private { 0o600 } else { 0o666 })?;
            let mut meta = Meta::of(&file)?;
            if let Some(old) = old {
                inherit(&file, meta, old_path, old, dirs)?;
            }
            let wanted = mode.applied_to(old.unwrap_or(meta).mode);
            if private || wanted != meta.mode {
                meta = set_mode(&file, wanted)?;
            }
            return Ok(meta);
        }
        // It stays open to its owner until the last steps, so that it can be moved and filled.
        New::Directory => {
            fs::mkdirat(&dir, name, Mode::from_raw_mode(node.mode.unwrap_or(0o777) & 0o777 | 0o700))?
        }
        New::Symlink { target } => fs::symlinkat(&target[..], &dir, name)?,
        New::Moved { .. } | New::Copy(_) => {}
    }
    Ok(Meta::at(&dir, name)?)
}

/// Gives a new file the owner, ACL and user xattrs of an old one.
pub(super) fn inherit(
    file: &File,
    meta: Meta,
    old_path: &Path,
    old: Meta,
    dirs: &mut Dirs,
) -> io::Result<()> {
    if (old.uid, old.gid) != (meta.uid, meta.gid) {
        // Only root can give a file away, and others only to a group of their own.
        let (uid, gid) = (Some(Uid::from_raw(old.uid)), Some(Gid::from_raw(old.gid)));
        let _ = fs::fchown(file, uid, gid).or_else(|_| fs::fchown(file, None, gid));
    }
    match dirs.open(old_path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY) {
        Ok(old_file) => copy_xattrs(old_file, file),
        Err(shortage @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(shortage.into()),
        // A file that cannot be read can still be replaced.
        Err(_) => Ok(()),
    }
}

/// Gives what is then on disk, as some file systems have no modes.
pub(super) fn set_mode(file: &File, mode: u32) -> io::Result<Meta> {
    match fs::fchmod(file, Mode::from_raw_mode(mode)) {
        Ok(()) | Err(Errno::PERM | Errno::OPNOTSUPP) => Ok(Meta::of(file)?),
        Err(errno) => Err(errno.into()),
    }
}

/// Makes a file that holds `data`. An upload becomes that file without a copy, where it can.
fn create(dir: &OwnedFd, name: &OsStr, data: &Data, mode: u32) -> io::Result<File> {
    if let Data::Upload(upload) = data
        && (mode & 0o077 != 0 || fs::fchmod(&upload.file, Mode::from_raw_mode(mode)).is_ok())
        && link_unnamed(&upload.file, dir, name).is_ok()
    {
        return upload.file.try_clone();
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(dir, name, flags, Mode::from_raw_mode(mode))?);
    match data {
        Data::Bytes(bytes) => file.write_all(bytes)?,
        Data::Upload(upload) => {
            (&upload.file).rewind()?;
            io::copy(&mut &upload.file, &mut file)?;
        }
    }
    Ok(file)
}

fn link_unnamed(file: &File, dir: &OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
    // Before Linux 6.10 the first way needs a capability.
    fs::linkat(file, "", dir, name, AtFlags::EMPTY_PATH).or_else(|_| {
        fs::linkat(fs::CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), dir, name, AtFlags::SYMLINK_FOLLOW)
    })
}

/// Copies user xattrs and the ACL. Others belong to the system, and `security.capability` is as good as set-id.
fn copy_xattrs(from: impl AsFd, to: impl AsFd) -> io::Result<()> {
    // Most files have none, and only an empty list fits one byte.
    if fs::flistxattr(&from, &mut [0u8; 1][..]) != Err(Errno::RANGE) {
        return Ok(());
    }
    let (mut names, mut value) = (vec![0; XATTR_BYTES], vec![0; XATTR_BYTES]);
    let length = fs::flistxattr(&from, &mut names[..])?;
    let names = names[..length].split(|byte| *byte == 0);
    let user = names.clone().filter(|name| name.starts_with(b"user.") && !name.starts_with(b"user.overlay."));
    // The ACL goes last, as it can take away the right to set the others.
    for name in user.chain(names.filter(|name| *name == b"system.posix_acl_access")) {
        let Ok(length) = fs::fgetxattr(&from, name, &mut value[..]) else { continue };
        match fs::fsetxattr(&to, name, &value[..length], XattrFlags::empty()) {
            // An ACL can name users that do not exist in the cell.
            Ok(()) | Err(Errno::OPNOTSUPP | Errno::INVAL) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

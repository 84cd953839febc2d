//! Builds new entries under temporary names, and lists the steps that will put them in place.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use execd_proto::{FileKind, Result};
use rustix::fs::{self, AtFlags, OFlags};
use rustix::io::Errno;

use super::dirs::Dirs;
use super::inherit::{Reuse, has_acl, inherit, set_mode};
use super::plan::Plan;
use super::put::Put;
use super::step::{MoveAside, Rmdir, Set, Step};
use super::{MODE_BITS, New, Placed, Report, copy};
use crate::data::Data;
use crate::errors::os_error;
use crate::path::to_bytes;
use crate::root::Meta;
use crate::umask;

/// The steps are ordered: removals, innermost first; then puts, outermost first; then times and modes, innermost first,
/// since a new mode can make a directory inaccessible.
pub(super) fn stage(plan: &Plan, dirs: &mut Dirs) -> Result<(Vec<Step>, Report)> {
    let (mut steps, mut last_steps, mut report) = (Vec::new(), Vec::new(), Report::default());
    for (path, node) in plan.nodes.iter().rev() {
        let Some(old) = node.found else { continue };
        if let Some(aside) = plan.aside.get(path) {
            let (path, aside, expected) = (to_bytes(path), to_bytes(aside), node.expected);
            let (inode, is_dir) = (old.inode, old.is_dir());
            steps.push(Step::MoveAside(MoveAside { path, aside, inode, is_dir, expected }));
        } else if node.is_emptied() {
            steps.push(Step::Rmdir(Rmdir { path: to_bytes(path), inode: old.inode, mode: old.mode }));
        }
    }
    for (path, node) in &plan.nodes {
        let mut meta = node.found;
        if let Some(new) = &node.put {
            let (mut step, built) = match new {
                New::Copy(pieces) => {
                    (copy::build(plan, path, pieces, &mut report, dirs)?, report.at(path).copy)
                }
                _ => put(plan, path, new, &mut report, dirs).map(|(step, built)| (step, Some(built)))?,
            };
            if let (Some(old), Some(backup)) = (plan.replaced(path), plan.backup.get(path)) {
                (step.replaces, step.backup, step.expected) =
                    (Some(old.inode), to_bytes(backup), node.expected);
            }
            steps.push(Step::Put(step));
            meta = built;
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

/// Builds one new entry, and gives the step that puts it at `path`.
fn put(plan: &Plan, path: &Path, new: &New, report: &mut Report, dirs: &mut Dirs) -> Result<(Put, Meta)> {
    let (mut step, mut placed) = (Put { to: to_bytes(path), ..Put::default() }, Placed::default());
    let built;
    if let New::Moved(from) = new {
        step.from = to_bytes(plan.aside.get(&from.path).unwrap_or(&from.path));
        step.origin = to_bytes(&from.path);
        built = from.found.ok_or_else(|| os_error("move", &from.path, Errno::NOENT))?;
    } else {
        step.from = to_bytes(&plan.staged[path]);
        (built, step.reuse) = build(plan, path, new, dirs)?;
    }
    step.inode = built.inode;
    if let New::File { data, .. } = new {
        let hash = data.hash();
        step.hash = hash.as_bytes().into();
        let hard_link_split =
            plan.replaced(path).is_some_and(|old| old.kind == FileKind::File && old.links > 1);
        placed = Placed { size: data.size(), hash: Some(hash), hard_link_split, ..placed };
    }
    placed.mode = plan.nodes[path].mode.filter(|mode| *mode != built.mode & MODE_BITS).unwrap_or(built.mode);
    report.0.insert(path.into(), placed);
    Ok((step, built))
}

fn build(plan: &Plan, path: &Path, new: &New, dirs: &mut Dirs) -> Result<(Meta, Option<Reuse>)> {
    let failed = |error: io::Error| os_error("write", path, error);
    let (dir, name) = dirs.parent(&plan.staged[path]).map_err(|errno| failed(errno.into()))?;
    let made = match new {
        New::File { data, mode, like } => {
            let old = plan.predecessor(path, like.as_ref());
            // Setting the old file's xattrs needs write permission, whatever the caller's umask.
            let mask = if old.is_some() { Some(0o077) } else { plan.umask };
            let file = create(&dir, name, data, mask).map_err(failed)?;
            if let Some(old) = old {
                return inherit(&file, &old, mode.applied_to(old.meta.mode), dirs);
            }
            let meta = Meta::of(&file).map_err(|errno| failed(errno.into()))?;
            let wanted = mode.applied_to(meta.mode);
            let meta = if wanted == meta.mode { meta } else { set_mode(&file, wanted).map_err(failed)? };
            return Ok((meta, None));
        }
        // It keeps mode u+rwx until the last steps, so that it can be renamed and filled.
        New::Directory => {
            let (mode, mask) = plan.nodes[path].mode.map_or((0o777, plan.umask), |mode| (mode, Some(0)));
            umask::under(mask.map(|mask| mask & 0o077), mode & 0o777 | 0o700, |mode| {
                fs::mkdirat(&dir, name, mode)
            })
        }
        New::Symlink(target) => fs::symlinkat(&target[..], &dir, name),
        New::Moved(_) | New::Copy(_) => Ok(()),
    };
    Ok((made.and_then(|()| Meta::at(&dir, name)).map_err(|errno| failed(errno.into()))?, None))
}

/// Makes a file that holds `data`. An upload becomes that file without a copy, where it can.
fn create(dir: &OwnedFd, name: &OsStr, data: &Data, mask: Option<u32>) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let empty = || umask::under(mask, 0o666, |mode| fs::openat(dir, name, flags, mode)).map(File::from);
    let mut file = empty()?;
    let mut upload = match data {
        Data::Bytes(bytes) => return file.write_all(bytes).map(|()| file),
        Data::Upload(upload) => &upload.file,
    };
    // The upload was created in another directory, so link it only if it has the group and ACL that a new file gets
    // here.
    let wanted = Meta::of(&file)?;
    if Meta::of(upload)?.gid == wanted.gid && !has_acl(upload) && !has_acl(&file) {
        set_mode(upload, wanted.mode)?;
        fs::unlinkat(dir, name, AtFlags::empty())?;
        if link_unnamed(upload, dir, name).is_ok() {
            return upload.try_clone();
        }
        file = empty()?;
    }
    upload.rewind()?;
    io::copy(&mut upload, &mut file).map(|_| file)
}

fn link_unnamed(file: &File, dir: &OwnedFd, name: &OsStr) -> rustix::io::Result<()> {
    // Before Linux 6.10, AT_EMPTY_PATH needs CAP_DAC_READ_SEARCH.
    fs::linkat(file, "", dir, name, AtFlags::EMPTY_PATH).or_else(|_| {
        fs::linkat(fs::CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), dir, name, AtFlags::SYMLINK_FOLLOW)
    })
}

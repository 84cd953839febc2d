//! The mounts that hide a path in the workspace or make it read-only, and keep its parents where they are.
//!
//! A directory cannot be renamed while it is a mount point anywhere in the namespace. Parents are therefore
//! mounted on in a second view of the workspace, which no command can reach. In the first they stay plain
//! directories, so that a file can still be renamed from one to another.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::{fs, io};

use execd_policy::ResolvedPolicy;
use execd_proto::Result;
use rustix::fs::{FileType, Mode, OFlags};

use super::{Step, mount, overlay, rights};
use crate::order::Cover;
use crate::user::User;

/// Has mode 0, on a mount that is read-only.
const VAULT: &str = "/.execd/vault";
pub const SECOND_VIEW: &str = "/.execd/vault/workspace";

/// Readies a new cell for [`apply`] and for pins, while its root can still be written.
pub fn prepare(policy: &ResolvedPolicy) -> Result<()> {
    let all_read_only = policy.path_rules()?.seals_from("".as_ref());
    let prepare = || {
        let workspace = mount::open(&policy.root)?;
        fs::create_dir_all(SECOND_VIEW)?;
        rustix::fs::chmod(VAULT, Mode::empty())?;
        mount::attach(mount::clone(&workspace, mount::READ_ONLY, None)?, mount::open(SECOND_VIEW.as_ref())?)?;
        // This cannot wait, since execd keeps the mount that it finds here.
        if all_read_only { mount::onto_itself(&workspace, true) } else { Ok(()) }
    };
    prepare().step("prepare for hidden and read-only paths")
}

/// Carries out an order in a live cell, whose namespaces this process has entered.
pub fn apply(Cover { owner, root, overlaid, found }: &Cover) -> Result<()> {
    let user = rights::cell_user(owner);
    let workspace = mount::open(root).step("open the workspace")?;
    let second_view = mount::open(SECOND_VIEW.as_ref()).step("open the workspace")?;
    if *overlaid {
        overlay::forget_lookups(&workspace).step("refresh the branch")?;
    }
    for found in found {
        let Ok(path) = found.path.strip_prefix(root) else { continue };
        let cover = || {
            let Some((reached, target)) = net(&workspace, path, &user)? else { return Ok(()) };
            let parents: Vec<_> =
                reached.ancestors().skip(1).filter(|it| !it.as_os_str().is_empty()).collect();
            for parent in parents.into_iter().rev() {
                if let Some((_, dir)) = net(&second_view, parent, &user)? {
                    mount::onto_itself(&dir, true)?;
                }
            }
            match found.hidden || reached != path {
                true if is_mask(&target)? => Ok(()),
                true => mount::mask(&target),
                false => mount::onto_itself(&target, true),
            }
        };
        match cover() {
            // It was removed meanwhile. What takes its place will be found in turn.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            covered => covered.step_on("protect", &found.path)?,
        }
    }
    Ok(())
}

/// Opens a path, which may be a symlink, or else the locked directory that is in the way. Says which it was.
fn net<'a>(top: &OwnedFd, path: &'a Path, user: &User) -> io::Result<Option<(&'a Path, OwnedFd)>> {
    for path in path.ancestors().filter(|it| !it.as_os_str().is_empty()) {
        match user.acting(|| mount::open_at(top, path, OFlags::PATH | OFlags::NOFOLLOW))? {
            Ok(found) => return Ok(Some((path, found))),
            Err(error) => match error.raw_os_error() {
                Some(libc::EACCES) => {}
                Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP) => return Ok(None),
                _ => return Err(error),
            },
        }
    }
    Err(io::ErrorKind::PermissionDenied.into())
}

fn is_mask(target: &OwnedFd) -> io::Result<bool> {
    let mode = rustix::fs::fstat(target)?.st_mode;
    let is_shut = FileType::from_raw_mode(mode).is_char_device() || mode == FileType::Directory.as_raw_mode();
    Ok(is_shut && mount::is_top(target)? && mount::is_read_only(target)?)
}

//! An overlay on a directory of the owner's, whose changes go to the host's state.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use rustix::mount::FsPickFlags;

use super::rights::Rights;
use super::{mount, state};
use crate::order::Spec;
use crate::user;

/// A detached overlay on `real`, kept in the directory `layers`. The directory `mask` is laid over `real`.
pub fn new(
    real: &OwnedFd,
    layers: &Path,
    mask: Option<OwnedFd>,
    spec: &Spec,
    rights: &Rights,
) -> io::Result<OwnedFd> {
    // The overlay's top has the upper directory's mode and owner, so the real one's are checked here.
    rights.owner.acting(|| mount::open_at(real, ".", OFlags::RDONLY)).flatten()?;
    if !layers.join("upper").exists() {
        state::make_dir(&layers.join("upper"), &rights.cell)?;
        rustix::fs::chmod(layers.join("upper"), Mode::from_raw_mode(rustix::fs::fstat(real)?.st_mode))?;
    }
    let open_dir =
        |name| fs::create_dir_all(layers.join(name)).and_then(|()| mount::open(&layers.join(name)));
    let (upper, work) = (open_dir("upper")?, open_dir("work")?);

    let mut lowers = Vec::from_iter(mask);
    lowers.push(if rights.owner.is_root() {
        // Before Linux 6.15 a layer must be attached.
        let idmapped = rights.clone_owned(real, mount::READ_ONLY)?;
        mount::attach(&idmapped, open_dir("lower")?)?;
        idmapped
    } else {
        real.try_clone()?
    });

    // Unless it is volatile, unmounting syncs the whole disk. A volatile mount leaves a mark here, and refuses to
    // start over one. Deleting directories can wait on the disk, so that is left to the host.
    let used = layers.join("work/work");
    if used.exists() {
        fs::create_dir_all(&spec.spent)
            .and_then(|()| fs::rename(&used, spec.spent.join(execd_proto::fresh_id())))
            .or_else(|_| fs::remove_dir_all(&used))?;
    }
    let lower = lowers.iter().map(mount::by_descriptor).collect::<Vec<_>>().join(":");
    let (upper, work) = (mount::by_descriptor(&upper), mount::by_descriptor(&work));
    let mut options = vec![("lowerdir", &*lower), ("upperdir", &upper), ("workdir", &work), ("volatile", "")];
    if user::privileged() {
        // A directory that was renamed would show the base's later files under names that no glob hides.
        let redirect = if spec.policy.path_rules().is_ok_and(|it| !it.hides_any()) { "on" } else { "follow" };
        options.extend([("redirect_dir", redirect), ("index", "off"), ("metacopy", "off")]);
    } else {
        options.push(("userxattr", ""));
    }
    mount::new("overlay", &options, mount::WRITABLE)
}

/// An overlay remembers what it found under a name, or that there was nothing. Reconfiguring, even with no change,
/// makes it forget now.
pub fn forget_lookups(overlay: &OwnedFd) -> io::Result<()> {
    let context =
        rustix::mount::fspick(overlay, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
    Ok(rustix::mount::fsconfig_reconfigure(context)?)
}

//! An overlay on a directory of the owner's, whose changes go to the host's state.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::{fs, io};

use execd_policy::HostPath;
use execd_policy::plan::Lower;
use rustix::fs::{Mode, OFlags};
use rustix::mount::FsPickFlags;

use crate::order::Spec;
use crate::restrict::userns::Privilege;
use crate::{mount, path, state, user};

/// Beside an upper directory, says that it holds no redirect.
const NO_REDIRECTS: &str = "no-redirects";

/// What an overlay shows, which decides whether it gets redirects.
#[derive(Clone, Copy, PartialEq)]
pub enum Of {
    Files,
    /// With redirects the kernel makes each new directory opaque, which would hide one that the owner makes later under
    /// the same name. So a cache of packages gets none, unless its upper directory is from a time when it did.
    Cache,
    /// It gets none, and marks that its owner can read, so that its upper directory can be copied.
    Image,
}

impl Of {
    pub fn tools(is_cache: bool) -> Self {
        if is_cache { Self::Cache } else { Self::Files }
    }
}

/// A detached overlay that stands in for `real`, and is kept in the directory `layers`.
pub fn new(
    real: &OwnedFd,
    layers: &Path,
    lowers: &[Lower],
    of: Of,
    spec: &Spec,
    privilege: &Privilege,
) -> io::Result<OwnedFd> {
    // The overlay's top has the upper directory's mode and owner, so the real one's are checked here.
    if lowers.contains(&Lower::Live) {
        privilege.owner.acting(|| path::open_at(real, ".", OFlags::RDONLY)).flatten()?;
    }
    if !layers.join("upper").exists() {
        if of == Of::Cache {
            fs::create_dir_all(layers.join(NO_REDIRECTS))?;
        }
        state::make_dir(&layers.join("upper"), &privilege.cell)?;
        rustix::fs::chmod(layers.join("upper"), Mode::from_raw_mode(rustix::fs::fstat(real)?.st_mode))?;
    }
    let open_dir = |name| fs::create_dir_all(layers.join(name)).and_then(|()| path::open(&layers.join(name)));
    let (upper, work) = (open_dir("upper")?, open_dir("work")?);

    let open_lower = |lower: &Lower| match lower {
        Lower::Kept(dir) => path::open(dir),
        Lower::Live if privilege.owner.is_root() => {
            // Before Linux 6.15 a layer must be attached.
            let idmapped = privilege.clone_owned(real, mount::READ_ONLY)?;
            mount::attach(&idmapped, open_dir("lower")?).map(|()| idmapped)
        }
        Lower::Live => real.try_clone(),
    };
    let lowers = lowers.iter().map(open_lower).collect::<io::Result<Vec<_>>>()?;

    // Without `volatile`, unmounting syncs the whole disk. With it, the kernel marks the work directory and refuses
    // to use it again. Deleting that can wait on the disk, so it is moved to where the host deletes it.
    let used = layers.join("work/work");
    if used.exists() {
        fs::create_dir_all(&spec.spent)
            .and_then(|()| fs::rename(&used, spec.spent.join(execd_proto::fresh_id())))
            .or_else(|_| fs::remove_dir_all(&used))?;
    }
    let lower = lowerdir(&lowers);
    let (upper, work) = (path::by_descriptor(&upper), path::by_descriptor(&work));
    let mut options = vec![("lowerdir", &*lower), ("upperdir", &upper), ("workdir", &work), ("volatile", "")];
    if user::privileged() && of != Of::Image {
        let redirect = match () {
            _ if layers.join(NO_REDIRECTS).exists() => "nofollow",
            _ if redirects(spec) => "on",
            _ => "follow",
        };
        options.extend([("redirect_dir", redirect), ("index", "off"), ("metacopy", "off")]);
    } else {
        options.extend([("userxattr", ""), ("index", "off")]);
    }
    mount::new("overlay", &options, mount::WRITABLE)
}

/// A detached, read-only view of directories in the host's state, top first.
pub fn stack(dirs: impl Iterator<Item = HostPath>, of: Of) -> io::Result<OwnedFd> {
    let dirs = dirs.map(|dir| path::open(&dir)).collect::<io::Result<Vec<_>>>()?;
    // An overlay without an upper directory needs two lower ones.
    if let [only] = &dirs[..] {
        return mount::clone(only, mount::READ_ONLY, None);
    }
    let lower = lowerdir(&dirs);
    let marks = if user::privileged() && of != Of::Image { ("metacopy", "off") } else { ("userxattr", "") };
    mount::new("overlay", &[("lowerdir", &lower), marks], mount::READ_ONLY)
}

fn lowerdir(lowers: &[OwnedFd]) -> String {
    lowers.iter().map(path::by_descriptor).collect::<Vec<_>>().join(":")
}

/// Whether the kernel renames a lower directory by itself, by leaving a redirect. Such a directory would show the
/// base's later files under names that no glob hides.
pub fn redirects(spec: &Spec) -> bool {
    user::privileged() && spec.policy.path_rules().is_ok_and(|it| !it.hides_any())
}

/// What [`drop_cache`] takes. Only a launcher can open it, but the host can use it, as it owns the user namespace.
pub fn context(overlay: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(rustix::mount::fspick(overlay, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?)
}

/// Makes an overlay look its names up again. FSCONFIG_CMD_RECONFIGURE does that, even with no change. It takes time
/// for each cached name.
pub fn drop_cache(context: &OwnedFd) -> io::Result<()> {
    Ok(rustix::mount::fsconfig_reconfigure(context)?)
}

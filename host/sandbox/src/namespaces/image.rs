//! An image's root: an overlay on the files that were pulled, which keeps what the workspace's commands change.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};
use std::{fs, io};

use execd::committer;
use execd_policy::plan::{Access, Backing, HomeMount, LOADER, Lower};
use execd_policy::{CellPath, HostPath, Image};
use execd_proto::{Code, Error, Result, Retry};
use rustix::fs::FlockOperation;

use super::{Cell, overlay};
use crate::error::Step;
use crate::mount::mountpoints::MountPoints;
use crate::network::resolver::RESOLV_CONF;
use crate::order::Spec;
use crate::restrict::userns::Privilege;
use crate::user::User;
use crate::{mount, path, sys};

/// apt would download as a user of its own, and there is none.
const APT_CONFIG: (&str, &str) = ("etc/apt/apt.conf.d/00execd", "APT::Sandbox::User \"root\";\n");

/// Mounts the workspace's own, unless another of its cells has.
pub fn mount(spec: &Spec, image: &Image, privilege: &Privilege) -> Result<HomeMount> {
    let pulled = path::open(&image.rootfs).map_err(|error| {
        let message = format_args!("the files of the image {} are gone: {error}", image.name);
        Error::new(Code::NotFound, message, "Pull it again.").with_retry(Retry::AfterChange)
    })?;
    let view = spec.private.join("view");
    let mount = || {
        fs::create_dir_all(&view)?;
        // The launchers of the workspace's other cells do all this too.
        let lock = fs::File::open(&spec.private)?;
        rustix::fs::flock(&lock, FlockOperation::LockExclusive)?;
        if mount::is_mount_root(&path::open(&view)?)? {
            return Ok(());
        }
        seed(&spec.private, &image.rootfs, &privilege.cell)?;
        let lowers = [Lower::Kept(image.rootfs.clone())];
        let root = overlay::new(&pulled, &spec.private, &lowers, overlay::Of::Image, spec, privilege)?;
        mount::attach(root, path::open(&view)?)
    };
    mount().step("put an overlay on the image")?;
    let (from, at) = (view.into(), CellPath::new("/"));
    Ok(HomeMount { from, at, backing: Backing::Image, access: Access::Writable, is_cache: false })
}

/// Makes the upper directory, with the settings that an image leaves to whatever runs it. Commands may change them.
fn seed(layers: &Path, rootfs: &Path, user: &User) -> io::Result<()> {
    let (upper, draft) = (layers.join("upper"), layers.join("upper.new"));
    if upper.exists() {
        return Ok(());
    }
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let hosts =
        format!("127.0.0.1\tlocalhost\n127.0.1.1\t{name}\n::1\tlocalhost ip6-localhost ip6-loopback\n");
    crate::remove::tree(&draft)?;
    fs::create_dir(&draft)?;
    for (file, text) in [("etc/resolv.conf", RESOLV_CONF), ("etc/hosts", &hosts), APT_CONFIG] {
        let (file, dir) = (Path::new(file), Path::new(file).parent().unwrap_or("".as_ref()));
        if path::open(&rootfs.join(dir)).and_then(path::kind).is_ok_and(|it| it.is_dir()) {
            fs::create_dir_all(draft.join(dir))?;
            fs::write(draft.join(file), text)?;
            file.ancestors().try_for_each(|it| lchown(draft.join(it), Some(user.uid), Some(user.gid)))?;
        }
    }
    fs::rename(draft, upper)
}

/// What commands in place have changed, read-only.
pub fn open_changes(spec: &Spec) -> io::Result<OwnedFd> {
    mount::open_detached(&spec.private.join("upper"), mount::READ_ONLY)
}

/// The overlay that [`mount`] gave, for the history of a workspace in place.
pub fn open_for_recorder(spec: &Spec, image: &Image, root: &HomeMount) -> io::Result<committer::Layer> {
    Ok(committer::Layer {
        path: image.root_name().to_path_buf(),
        real: image.root_name().to_path_buf(),
        base: mount::open_detached(&image.rootfs, mount::READ_ONLY)?,
        upper: open_changes(spec)?,
        merged: mount::open_detached(&root.from, mount::WRITABLE)?,
    })
}

/// What this program was started with, each after the name by which it is looked for. An image may lack them all.
pub fn libraries() -> Vec<(PathBuf, HostPath)> {
    let named = |(file, is_loader): (PathBuf, bool)| {
        let name = if is_loader { Path::new(LOADER) } else { &file }.file_name()?;
        Some((name.into(), file.canonicalize().ok()?.into()))
    };
    sys::loaded_objects().into_iter().filter(|(file, _)| file.is_absolute()).filter_map(named).collect()
}

/// What comes before a program of the machine's on a command line in an image.
pub fn loader() -> Vec<OsString> {
    let Some(dir) = Path::new(LOADER).parent().filter(|it| it.exists()) else { return Vec::new() };
    vec![LOADER.into(), "--library-path".into(), dir.into()]
}

/// What a new cell does without if the image or the machine is in the way.
pub fn furnish(Spec { policy, .. }: &Spec, cell: &Cell) {
    // Root expects to listen on any port.
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    // Git's worktrees, and much else, know the workspace by its path on the machine.
    let (workdir, real) = (policy.workdir(), policy.real_trees([]));
    let own = (!policy.has_own_directory()).then_some((&policy.root, &policy.root));
    let aliases =
        policy.aliases.iter().filter(|(_, real)| *real != policy.home).map(|(alias, real)| (alias, real));
    for (link, target) in own.into_iter().chain(aliases) {
        let _ = MountPoints::Live { user: &cell.user, real: &real }
            .relink(&link.in_cell(), &workdir.in_cell(target));
    }
}

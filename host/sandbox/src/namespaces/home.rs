//! The private home, and the owner's toolchains under overlays that keep a cell's writes to itself.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_policy::plan::{Access, Backing, HomeMount, Lower};
use execd_proto::Result;
use rustix::fs::{CWD, FileType, FlockOperation, FsWord, Mode, OFlags};
use rustix::mount::UnmountFlags;

use super::{image, overlay};
use crate::error::Step;
use crate::mount::mountpoints::MountPoints;
use crate::order::{HomeMounted, Spec};
use crate::restrict::userns::Privilege;
use crate::scan::file_tree::{self, Node};
use crate::scan::toolchains::{Installed, Tools};
use crate::user::User;
use crate::{home_settings, mount, path, state};

const OVERLAYFS: FsWord = 0x794c_7630;
/// Among a toolchain's layers: the device and inode of the directory that its overlay lies on.
const LOWER_IDENTITY: &str = "lower-identity";
/// Holds a view for each state of a toolchain that has no overlay.
const READ_ONLY: &str = "read-only";

/// The workspace's own home and toolchains, in the launcher's mount namespace.
pub struct Home {
    /// The private home comes first. In an image there is only the root.
    pub mounts: Vec<HomeMount>,
    pub report: HomeMounted,
    /// For each toolchain that `report` names.
    pub contexts: Vec<OwnedFd>,
}

/// Mounts those that no other cell of the workspace has, and brings the rest up to date.
pub fn mount(spec: &Spec, tools: &mut Tools, privilege: &Privilege, notes: &mut Vec<String>) -> Result<Home> {
    if let Some(image) = &spec.policy.image {
        let mounts = vec![image::mount(spec, image, privilege)?];
        return Ok(Home { mounts, report: HomeMounted::default(), contexts: Vec::new() });
    }
    let dir = spec.private.join("home");
    state::make_dir(&dir, &privilege.cell).step("make the private home")?;
    // The launchers of the workspace's other cells do all this too.
    let lock = fs::File::open(&spec.private).step("lock the private home")?;
    rustix::fs::flock(&lock, FlockOperation::LockExclusive).step("lock the private home")?;
    let top = path::open(&dir).step("open the private home")?;
    let install = || home_settings::install(&top, &spec.policy.home, tools);
    let changed = privilege.cell.acting(install).step("change user")?;

    let (at, access) = (spec.policy.home.in_cell(), Access::Writable);
    let mut home = Home {
        mounts: vec![HomeMount { from: dir.into(), at, backing: Backing::Private, access, is_cache: false }],
        report: HomeMounted { changed, overlaid: Vec::new() },
        contexts: Vec::new(),
    };
    let mut left_out = Vec::new();
    for toolchain in &tools.installed {
        match privilege.open(&toolchain.real) {
            Ok(real) if home.has_room_for(&toolchain.path) => {
                home.add(toolchain, &real, spec, privilege, notes).step_on("mount", &toolchain.path)?;
            }
            _ => left_out.push(toolchain.path.clone()),
        }
    }
    left_out.iter().for_each(|path| tools.lacks(path, "is not shown, as it cannot be mounted", Some(path)));
    Ok(home)
}

impl Home {
    fn add(
        &mut self,
        toolchain: &Installed,
        real: &OwnedFd,
        spec: &Spec,
        privilege: &Privilege,
        notes: &mut Vec<String>,
    ) -> io::Result<()> {
        let layers = layers_of(spec, toolchain);
        let mut from = layers.join("view");
        fs::create_dir_all(&from)?;
        let found = rustix::fs::fstat(real)?;
        let identity = format!("{} {}", found.st_dev, found.st_ino);
        let was_mounted = mount::is_mount_root(&path::open(&from)?)?;
        if !was_mounted {
            mount_overlay(toolchain, real, &layers, spec, privilege)?;
            fs::write(layers.join(LOWER_IDENTITY), &identity)?;
        }
        let mut view = path::open(&from)?;
        // An upper directory takes only one overlay at a time, so a new real directory gets none until all cells end.
        if is_overlay(&view)? && path::holds(CWD, layers.join(LOWER_IDENTITY), identity.as_bytes()) {
            let context = overlay::context(&view)?;
            // The host then drops the caches of the branches' overlays on it.
            if was_mounted && write_mask(toolchain, &layers, privilege)? {
                overlay::drop_cache(&context)?;
                self.report.changed = true;
            }
            self.report.overlaid.push(short_name(&toolchain.path));
            self.contexts.push(context);
        } else {
            let contents = blake3::hash(&serde_json::to_vec(&(identity, &toolchain.mask))?);
            from = mount_read_only(
                toolchain,
                real,
                &layers.join(READ_ONLY).join(&contents.to_hex()[..16]),
                privilege,
            )?;
            view = path::open(&from)?;
            notes.push(not_overlaid(&toolchain.path));
        }
        let backing = if mount::is_read_only(&view)? { Backing::Real } else { Backing::Private };
        let (at, access, is_cache) = (toolchain.path.clone(), Access::Writable, toolchain.is_cache);
        self.mounts.push(HomeMount { from: from.into(), at, backing, access, is_cache });
        Ok(())
    }

    /// No mount point can be made in a toolchain that is read-only.
    fn has_room_for(&self, path: &Path) -> bool {
        let outer = self.mounts.iter().rev().find_map(|it| Some((it, path.strip_prefix(&it.at).ok()?)));
        outer
            .is_none_or(|(it, inner)| it.backing != Backing::Real || path::open(&it.from.join(inner)).is_ok())
    }

    /// The toolchains, each with the [`short_name`] of its path and of its source.
    pub fn toolchains(&self) -> impl Iterator<Item = ((String, String), &HomeMount)> {
        self.mounts.iter().skip(1).map(|it| ((short_name(&it.at), short_name(&it.from)), it))
    }
}

pub fn not_overlaid(toolchain: &Path) -> String {
    format!("{} is read-only, as it cannot be overlaid here.", toolchain.display())
}

fn layers_of(spec: &Spec, toolchain: &Installed) -> PathBuf {
    spec.private.join("toolchains").join(short_name(&toolchain.path))
}

/// A file name that stands for a path.
pub fn short_name(path: &Path) -> String {
    blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex()[..16].into()
}

/// Whether it is our overlay. A read-only one is a bind of the real directory, on a machine whose root is an overlay.
pub fn is_overlay(view: &OwnedFd) -> io::Result<bool> {
    Ok(rustix::fs::fstatfs(view)?.f_type == OVERLAYFS && !mount::is_read_only(view)?)
}

/// Writes the layer that goes over the real directory, and says whether that changed it.
fn write_mask(toolchain: &Installed, layers: &Path, privilege: &Privilege) -> io::Result<bool> {
    fs::create_dir_all(layers.join("hidden"))?;
    file_tree::sync(&path::open(&layers.join("hidden"))?, &toolchain.mask, &privilege.cell)
}

/// Mounts the overlay at `view`, or else an empty directory, which tells the next launcher not to try again.
fn mount_overlay(
    toolchain: &Installed,
    real: &OwnedFd,
    layers: &Path,
    spec: &Spec,
    privilege: &Privilege,
) -> io::Result<()> {
    // Nothing is mounted there yet, so these are the empty mount points of cells that have ended.
    let _ = fs::remove_dir_all(layers.join(READ_ONLY));
    let lowers = [Lower::Kept(layers.join("hidden").into()), Lower::Live];
    let overlay = write_mask(toolchain, layers, privilege).and_then(|_| {
        overlay::new(real, layers, &lowers, overlay::Of::tools(toolchain.is_cache), spec, privilege)
    });
    mount::attach(overlay.or_else(|_| mount::empty_directory())?, path::open(&layers.join("view"))?)
}

/// Mounts what is shown of a toolchain in `dir`, unless that is done already, and says where.
fn mount_read_only(
    toolchain: &Installed,
    real: &OwnedFd,
    dir: &Path,
    privilege: &Privilege,
) -> io::Result<PathBuf> {
    let (view, whole) = (dir.join("view"), dir.join("whole"));
    fs::create_dir_all(&view).and_then(|()| fs::create_dir_all(&whole))?;
    if mount::is_mount_root(&path::open(&view)?)? {
        return Ok(view);
    }
    // Without an idmap it shows no more than any user could read.
    let tree = privilege
        .clone_owned(real, mount::READ_ONLY)
        .or_else(|_| mount::clone(real, mount::READ_ONLY, None))?;
    if toolchain.mask.is_empty() {
        return mount::attach(tree, path::open(&view)?).map(|()| view);
    }
    // Only what is attached can be cloned in parts.
    mount::attach(&tree, path::open(&whole)?)?;
    let top = mount::new("tmpfs", &[("mode", "555")], mount::WRITABLE)?;
    mount::attach(&top, path::open(&view)?)?;
    // The next cell would take a mount that it found here for a finished one.
    show_parts(toolchain, &tree, &view, &privilege.cell)
        .inspect_err(|_| _ = rustix::mount::unmount(&view, UnmountFlags::DETACH))
        .map(|()| view)
}

/// Mounts each part of `real` that is shown in the empty directory `view`.
fn show_parts(toolchain: &Installed, real: &OwnedFd, view: &Path, user: &User) -> io::Result<()> {
    let points = MountPoints::New { root: &path::open(view)?, user, within: Backing::Scratch };
    for (path, node) in file_tree::walk("".as_ref(), &toolchain.mask) {
        let open = |kind| points.open(&Path::new("/").join(&path).into(), kind);
        match node {
            Node::Dir(_) => drop(open(FileType::Directory)?),
            Node::File(content) => fs::write(view.join(&path), content)?,
            Node::Program(content) => {
                fs::write(view.join(&path), content)?;
                rustix::fs::chmod(view.join(&path), Mode::from_raw_mode(0o755))?;
            }
            Node::Real => {
                let Ok(part) = path::open_at(real, &path, OFlags::PATH | OFlags::NOFOLLOW) else { continue };
                mount::attach(mount::clone(&part, mount::READ_ONLY, None)?, open(path::kind(&part)?)?)?;
            }
            _ => {}
        }
    }
    Ok(())
}

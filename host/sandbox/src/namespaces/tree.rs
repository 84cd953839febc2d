//! Gathers the evidence for a [`MountPlan`], and carries one out.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_policy::plan::{Access, Evidence, HomeMount, Mount, MountPlan, OWN, SYSFS, Source, WORKER};
use execd_policy::{SYSTEM, limits};
use execd_proto::{Error, Result};
use rustix::mount::UnmountFlags;

use super::{Cell, device, frozen, git_protect, image};
use crate::error::Step;
use crate::mount::attic::Attic;
use crate::mount::mountpoints::MountPoints;
use crate::order::Spec;
use crate::restrict::diagnose;
use crate::restrict::userns::Privilege;
use crate::scan::git;
use crate::user::User;
use crate::{environment, mount, path, sys};

pub fn evidence(spec: &Spec, owner: &User, git: &git::Scan, home: Vec<HomeMount>) -> Evidence {
    let system = SYSTEM.iter().map(Path::new).filter_map(|path| match path.read_link() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        target => Some((path.into(), target.ok())),
    });
    // If its file has been replaced since the host started, the link leads nowhere.
    let runnable = |path: &PathBuf| rustix::fs::stat(path).is_ok_and(|file| file.st_mode & 0o005 == 0o005);
    Evidence {
        owner: (owner.uid, owner.gid),
        system: system.collect(),
        sysfs: SYSFS.iter().map(Path::new).filter(|dir| dir.is_dir()).map(Into::into).collect(),
        tmp_bytes: limits::tmp_bytes(&spec.policy.limits),
        worker: fs::read_link("/proc/self/exe").ok().filter(runnable).map(Into::into),
        libraries: spec.policy.image.iter().flat_map(|_| image::libraries()).collect(),
        git_dir: git.layout.shared.clone(),
        host_paths: spec.host_paths.clone(),
        branch: spec.branch.as_ref().map(|branch| branch.layers.clone()),
        frozen: frozen::of(spec),
        home,
    }
}

/// Builds the tree, and makes it this process's root.
pub fn enter(plan: &MountPlan, spec: &Spec, git: &git::Scan, privilege: &Privilege) -> Result<Cell> {
    let user = User { uid: plan.ids.0, gid: plan.ids.1, ..privilege.cell.clone() };
    let trees: Vec<_> = plan.mounts.iter().map(|it| detached(it, spec, privilege)).collect::<Result<_>>()?;
    let root = trees.first().and_then(Option::as_ref).ok_or_else(|| Error::internal("a plan has no root"))?;
    // It must be attached somewhere. Covering this directory is harmless, now that every source is open.
    path::open(&spec.private).and_then(|dir| mount::attach(root, dir)).step("make the root")?;
    for (Mount { at, source, within, .. }, tree) in plan.mounts.iter().zip(&trees).skip(1) {
        let points = MountPoints::New { root, user: &user, within: *within };
        let place = || match (source, tree) {
            (Source::Symlink(target), _) => points.link(at, target),
            (_, Some(tree)) => mount::attach(tree, points.open(at, path::kind(tree)?)?),
            (_, None) => Ok(()),
        };
        place().step_on("mount", at)?;
    }
    for (Mount { at, .. }, tree) in plan.mounts.iter().zip(&trees).filter(|it| it.0.access == Access::Sealed)
    {
        let seal = |tree: &OwnedFd| sys::mount_setattr(tree.as_fd(), mount::READ_ONLY, false, None);
        tree.iter().try_for_each(seal).step_on("mount", at)?;
    }
    pivot(root).step("change the root")?;
    for path in &plan.masked {
        path::open(path).ok().map(|visible| mount::mask(&visible)).transpose().step_on("hide", path)?;
    }

    let cell = Cell { user, attic: Attic::new(&plan.workdir).step("make the attic")? };
    fs::create_dir(execd_policy::plan::BROUGHT_IN).step("make the directory of sockets")?;
    git_protect::install_settings(git, &cell)?;
    if !plan.in_image {
        add_account(&cell, &spec.policy.home).step("name the cell's user")?;
    }
    for own in [&path::open(OWN.as_ref()).step_on("open", OWN.as_ref())?, &cell.attic.0] {
        sys::mount_setattr(own.as_fd(), mount::READ_ONLY, false, None).step("seal the root")?;
    }
    Ok(cell)
}

/// The mount for one step, with its flags, not yet attached.
fn detached(step: &Mount, spec: &Spec, privilege: &Privilege) -> Result<Option<OwnedFd>> {
    let flags = match step.access {
        Access::ReadOnly => mount::READ_ONLY,
        Access::Writable | Access::Sealed => mount::WRITABLE,
        Access::Devices => mount::DEVICES,
        Access::DeviceNode => mount::NODE,
    };
    Ok(Some(match &step.source {
        Source::Symlink(_) => return Ok(None),
        // A cell works without it.
        Source::Bind(from) if step.at.as_os_str() == WORKER => return Ok(mount::bind(from, flags).ok()),
        Source::Bind(from) => mount::bind(from, flags).step_on("mount", &step.at)?,
        Source::Owned(from) => privilege.clone_path(from, flags)?,
        Source::Device(from) => device::clone(from, flags, &spec.private, privilege)?,
        Source::New(kind, options) => {
            let options: Vec<_> = options.iter().map(|(name, value)| (*name, &**value)).collect();
            let made = mount::new(kind, &options, flags);
            if *kind == "proc" { made.map_err(diagnose::no_proc)? } else { made.step_on("mount", &step.at)? }
        }
    }))
}

fn pivot(root: &OwnedFd) -> io::Result<()> {
    rustix::process::fchdir(root)?;
    // The old root lands on top of the new one, from where it is taken off.
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")?;
    // Stdin and stdout were opened on the machine's /dev.
    super::silence()
}

/// Adds the user to `/etc/passwd` and `/etc/group` where the machine's lack them. Many programs need a name.
fn add_account(Cell { user: User { uid, gid, .. }, attic }: &Cell, home: &Path) -> io::Result<()> {
    let home = home.to_str().filter(|home| !home.contains([':', '\n'])).unwrap_or("/");
    for (file, id, rest) in
        [("/etc/passwd", uid, &*format!("{gid}:execd:{home}:/bin/sh")), ("/etc/group", gid, "")]
    {
        // One that is missing or a symlink is left as it is.
        if let (Ok(target), Ok(known)) = (path::open(file.as_ref()), fs::read_to_string(file))
            && environment::entry_of(&known, *id).is_none()
        {
            let text = format!("{}\nexecd:x:{id}:{rest}\n", known.trim_end());
            attic.mount_file(text.as_bytes(), 0o644, &target)?;
        }
    }
    Ok(())
}

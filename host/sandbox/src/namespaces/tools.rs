//! Puts what a scan of the owner's tools found into a cell, new or live: single files, and toolchains that have come
//! since it was built. What cannot be placed is named, and stops nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use execd_policy::plan::HomeMount;
use execd_policy::{CellPath, SYSTEM};
use rustix::fs::{CWD, FileType, Stat, fstat};
use rustix::mount::UnmountFlags;

use super::{Cell, branch_home, home, overlay};
use crate::mount::mountpoints::MountPoints;
use crate::mount::{self, READ_ONLY, WRITABLE};
use crate::order::Spec;
use crate::path;
use crate::restrict::userns::Privilege;
use crate::scan::toolchains::{Extra, Tools};

/// What is on its way into a cell, taken while the machine's files can be reached.
pub struct Staged(Vec<(CellPath, io::Result<Part>)>);

enum Part {
    /// A detached mount, what the machine has at its path, and the context of a branch's own overlay.
    Toolchain(OwnedFd, Option<Stat>, Option<OwnedFd>),
    Program(OwnedFd),
    Text(String),
    Link(Box<Path>),
}

/// What a cell has gained.
#[derive(Default)]
pub struct Placed {
    /// The toolchains, by [`home::short_name`].
    pub toolchains: Vec<String>,
    /// What a branch's new overlays drop their caches by.
    pub contexts: Vec<OwnedFd>,
}

/// `late` are the workspace's toolchains that the cell does not have yet.
pub fn stage(tools: &mut Tools, late: &[&HomeMount], spec: &Spec, privilege: &Privilege) -> Staged {
    let toolchain = |shared: &HomeMount| {
        let real = privilege.owner.acting(|| rustix::fs::stat(&*shared.at).ok())?;
        let Some(branch) = &spec.branch else {
            return Ok(Part::Toolchain(mount::bind(&shared.from, WRITABLE)?, real, None));
        };
        Ok(match branch_home::late(shared, spec, branch, privilege) {
            Ok(own) => overlay::context(&own).map(|context| Part::Toolchain(own, real, Some(context)))?,
            Err(_) => Part::Toolchain(mount::bind(&shared.from, READ_ONLY)?, real, None),
        })
    };
    let program = |at: &CellPath| {
        let file = privilege.owner.acting(|| path::open(at))??;
        if !path::kind(&file)?.is_file() {
            return Err(io::Error::other("something else has taken its place"));
        }
        // Without an idmap it can be run if any user could run it.
        privilege.clone_owned(&file, READ_ONLY).or_else(|_| mount::clone(&file, READ_ONLY, None))
    };
    let files = std::mem::take(&mut tools.extras).into_iter().map(|(at, extra)| {
        let part = match extra {
            Extra::Program => program(&at).map(Part::Program),
            Extra::Text(text) => Ok(Part::Text(text)),
            Extra::Link(target) => Ok(Part::Link(Path::new(&target).into())),
        };
        (at, part)
    });
    Staged(late.iter().map(|it| (it.at.clone(), toolchain(it))).chain(files).collect())
}

impl Staged {
    /// Doing this again changes no mount, or the host would never find the cell up to date.
    pub fn place(self, tools: &mut Tools, spec: &Spec, cell: &Cell) -> Placed {
        let mut real = spec.policy.real_trees([]);
        real.extend(
            SYSTEM.iter().copied().map(CellPath::new).chain(spec.granted.iter().map(|it| it.in_cell())),
        );
        let (points, mut placed) = (MountPoints::Live { user: &cell.user, real: &real }, Placed::default());
        for (at, part) in self.0 {
            let done = part.and_then(|part| match part {
                Part::Toolchain(tree, machines, context) => {
                    let point = points.open(&at, FileType::Directory)?;
                    // A grant shows the real one.
                    if machines.is_some_and(|it| fstat(&point).is_ok_and(|seen| is_same(&it, &seen))) {
                        return Ok(());
                    }
                    if holds_mounts(&at, tools) {
                        return Err(io::Error::other(
                            "it would cover another mount before the cell restarts",
                        ));
                    }
                    mount::attach(tree, point)?;
                    placed.toolchains.push(home::short_name(&at));
                    placed.contexts.extend(context);
                    Ok(())
                }
                Part::Program(file) => {
                    let is_current = |seen: &OwnedFd| Ok(is_same(&fstat(&file)?, &fstat(seen)?));
                    vacate(&at, &points, is_current)?.map_or(Ok(()), |point| mount::attach(&file, point))
                }
                Part::Text(text) => {
                    let is_current = |seen: &OwnedFd| {
                        // Any mount but one from the attic is a grant of the real file.
                        let is_granted = fstat(seen)?.st_dev != fstat(&cell.attic.0)?.st_dev;
                        Ok(mount::is_mount_root(seen)?
                            && (is_granted || path::holds(CWD, &at, text.as_bytes())))
                    };
                    let point = vacate(&at, &points, is_current)?;
                    point.map_or(Ok(()), |point| cell.attic.mount_file(text.as_bytes(), 0o444, &point))
                }
                Part::Link(target) => points.relink(&at, &target),
            });
            if let Err(error) = done {
                tools.lacks(&at, format_args!("is not shown: {error}"), None);
            }
        }
        placed
    }
}

/// Whether the cell has a toolchain or a program beneath `dir`.
fn holds_mounts(dir: &Path, tools: &Tools) -> bool {
    let beneath = tools.installed.iter().filter(|it| it.path.starts_with(dir));
    beneath.filter_map(|it| path::open(&it.path).ok()).any(|it| mount::is_mount_root(&it).unwrap_or(true))
}

fn is_same(a: &Stat, b: &Stat) -> bool {
    (a.st_dev, a.st_ino) == (b.st_dev, b.st_ino)
}

/// The mount point for a file, unless the cell has that file already. An older one is taken off, since nothing can be
/// mounted on a file that has been deleted.
fn vacate(
    at: &CellPath,
    points: &MountPoints,
    is_current: impl Fn(&OwnedFd) -> io::Result<bool>,
) -> io::Result<Option<OwnedFd>> {
    let seen = points.open(at, FileType::RegularFile)?;
    if is_current(&seen)? {
        return Ok(None);
    }
    // A device is the mask of a hidden file, which a command may have moved here.
    if !path::kind(&seen)?.is_file() {
        return Err(io::Error::other("something else is at that path"));
    }
    if let Some((dir, name)) = at.parent().zip(at.file_name())
        && mount::is_mount_root(&seen)?
    {
        rustix::process::fchdir(path::open(dir)?)?;
        let unmounted = rustix::mount::unmount(name, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        rustix::process::chdir("/").and(unmounted)?;
    }
    points.open(at, FileType::RegularFile).map(Some)
}

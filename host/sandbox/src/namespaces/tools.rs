//! Puts what a scan of the owner's tools found into a cell, new or live: single files, and toolchains that have come
//! since it was built. What cannot be placed is named, and stops nothing.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use execd_policy::plan::HomeMount;
use execd_policy::{CellPath, SYSTEM};
use rustix::fs::{CWD, FileType, Stat, fstat};
use rustix::mount::UnmountFlags;

use super::home::Home;
use super::{Cell, branch_home, overlay};
use crate::mount::mountpoints::MountPoints;
use crate::mount::{self, READ_ONLY, WRITABLE};
use crate::order::Spec;
use crate::path;
use crate::restrict::userns::Privilege;
use crate::scan::toolchains::{Extra, Tools};

/// What is on its way into a cell, taken while the machine's files can be reached.
pub struct Staged(Vec<(CellPath, io::Result<Part>)>);

enum Part {
    Toolchain {
        tree: OwnedFd,
        names: (String, String),
        /// What the machine has at its path.
        real: Option<Stat>,
        /// For a branch's own overlay.
        context: Option<OwnedFd>,
    },
    Program(OwnedFd),
    File(Vec<u8>),
    Link(Box<Path>),
}

/// What a cell has gained.
#[derive(Default)]
pub struct Placed {
    /// As [`Home::toolchains`] names them.
    pub toolchains: BTreeMap<String, String>,
    /// What a branch's new overlays drop their caches by.
    pub contexts: Vec<OwnedFd>,
}

/// `home` has the workspace's toolchains, and `has` names those that the cell has, as in [`Placed`].
pub fn stage(
    tools: &mut Tools,
    home: Option<(&Home, &BTreeMap<String, String>)>,
    spec: &Spec,
    privilege: &Privilege,
) -> Staged {
    let toolchain = |shared: &HomeMount, names, is_new: bool| {
        let real = privilege.owner.acting(|| rustix::fs::stat(&*shared.at).ok())?;
        let part = |tree, context| Part::Toolchain { tree, names, real, context };
        let Some(branch) = &spec.branch else { return Ok(part(mount::bind(&shared.from, WRITABLE)?, None)) };
        Ok(match is_new.then(|| branch_home::late(shared, spec, branch, privilege)) {
            Some(Ok(own)) => overlay::context(&own).map(|context| part(own, Some(context)))?,
            _ => part(mount::bind(&shared.from, READ_ONLY)?, None),
        })
    };
    let late = home.into_iter().flat_map(|(home, has)| {
        let late = home.toolchains().filter(|((at, from), _)| has.get(at) != Some(from));
        late.map(|(names, it)| (it.at.clone(), toolchain(it, names.clone(), !has.contains_key(&names.0))))
    });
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
            Extra::File(content) => Ok(Part::File(content)),
            Extra::Link(target) => Ok(Part::Link(Path::new(&target).into())),
        };
        (at, part)
    });
    Staged(late.chain(files).collect())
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
                Part::Toolchain { tree, names, real: machines, context } => {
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
                    placed.toolchains.extend([names]);
                    placed.contexts.extend(context);
                    Ok(())
                }
                Part::Program(file) => {
                    let is_current = |seen: &OwnedFd| Ok(is_same(&fstat(&file)?, &fstat(seen)?));
                    vacate(&at, &points, is_current)?.map_or(Ok(()), |point| mount::attach(&file, point))
                }
                Part::File(content) => {
                    let is_current = |seen: &OwnedFd| {
                        // Any mount but one from the attic is a grant of the real file.
                        let is_granted = fstat(seen)?.st_dev != fstat(&cell.attic.0)?.st_dev;
                        Ok(mount::is_mount_root(seen)? && (is_granted || path::holds(CWD, &at, &content)))
                    };
                    let point = vacate(&at, &points, is_current)?;
                    point.map_or(Ok(()), |point| cell.attic.mount_file(&content, 0o444, &point))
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

/// Whether the cell has another toolchain beneath `dir`.
fn holds_mounts(dir: &Path, tools: &Tools) -> bool {
    let beneath = tools.installed.iter().filter(|it| it.path.starts_with(dir) && *it.path != *dir);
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

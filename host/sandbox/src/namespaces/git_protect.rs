//! Puts what a [`git::Scan`] found into a cell, new or live: the owner's settings, and the pins on what their own
//! git would run.

use std::io;
use std::path::Path;

use execd::committer::GIT_SETTINGS;
use execd_policy::{CellPath, HostPath, Workdir};
use execd_proto::Result;
use rustix::fs::{CWD, FileType};

use super::{Cell, git_config, git_copies};
use crate::error::Step;
use crate::mount::mountpoints::MountPoints;
use crate::order::Spec;
use crate::scan::file_tree;
use crate::scan::git::{self, Pin, PinKind};
use crate::sys::Alone;
use crate::{mount, path};

pub fn install_settings(git: &git::Scan, cell: &Cell) -> Result<()> {
    let write =
        |(own, dir): (_, &Path)| file_tree::sync_in(&own, dir.as_ref(), &git.settings.files, &cell.user);
    mount::own_files(GIT_SETTINGS.as_ref()).and_then(write).step("write git's config")?;
    redact(git.settings.redacted.iter().map(|(file, text)| (file.in_cell(), text)), cell)
}

pub fn apply(
    alone: &Alone,
    spec @ Spec { policy, .. }: &Spec,
    git::Scan { layout, settings, protection, .. }: &git::Scan,
    cell: &Cell,
) -> Result<()> {
    if protection.too_many {
        let why = io::Error::other("it has too many submodules, worktrees or included files");
        return Err(why).step("protect the repository");
    }
    let workdir = policy.workdir();
    pin(&protection.pins, &workdir, cell)?;
    let branches =
        Vec::from_iter(layout.configs().filter(|_| spec.branch.is_some() && spec.has_git_helper()));
    let others = protection.redacted.iter().filter(|(file, _)| !branches.iter().any(|it| *it == **file));
    redact(others.map(|(file, text)| (workdir.in_cell(file), text)), cell)?;
    for config in branches {
        let base = protection.redacted.iter().find(|(file, _)| **file == *config).map(|(_, text)| &text[..]);
        git_config::in_branch(alone, spec, &workdir.in_cell(&config), base, cell)?;
    }
    let mut real = policy.real_trees([]);
    real.extend(
        policy.system().iter().copied().map(CellPath::new).chain(layout.shared.iter().map(HostPath::in_cell)),
    );
    let points = MountPoints::Live { user: &cell.user, real: &real };
    for (file, text) in &protection.copies {
        // A command may have wrecked the copies, and the real file must not be left writable.
        git_copies::mount(&workdir.in_cell(&file.path), text, &points, cell)
            .or_else(|_| pin(std::slice::from_ref(file), &workdir, cell))?;
    }
    for hook in &settings.unseen_hooks {
        add_failing_hook(hook, &points, cell).step_on("stand in for", hook)?;
    }
    for (dir, dot_git) in &protection.siblings {
        keep_worktree(&workdir.in_cell(dir), &workdir.in_cell(dot_git), &real, cell)
            .step_on("protect", dir)?;
    }
    Ok(())
}

/// Mounts each path on itself, unless that is done already. Parents come first.
pub fn pin(pins: &[Pin], workdir: &Workdir, cell: &Cell) -> Result<()> {
    cell.attic.find_workspace(&workdir.at).step("open the workspace")?;
    pins.iter().try_for_each(|pin| {
        let path = workdir.in_cell(&pin.path);
        pin_one(&path, pin, &workdir.at, cell)
            .or_else(|error| seal_parent(&path, cell, error))
            .step_on("protect", &path)
    })
}

fn pin_one(path: &CellPath, pin: &Pin, root: &CellPath, cell: &Cell) -> io::Result<()> {
    let open = || {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(None) };
        let Some(parent) = path::open_existing(CWD, parent)? else { return Ok(None) };
        pin.placeholder
            .map_or_else(|| path::open_existing(&parent, name), |it| it.open(&parent, name.as_ref()))
    };
    let Some(target) = cell.user.acting(open)?? else { return Ok(()) };
    match path.strip_prefix(root) {
        Ok(inner) if pin.kind == PinKind::Parent => path::open_existing(cell.attic.workspace()?, inner)?
            .map_or(Ok(()), |dir| mount::onto_itself(&dir, true)),
        _ => mount::onto_itself(&target, pin.kind == PinKind::ReadOnly),
    }
}

/// Where a directory is locked or the disk is full, all that directory is made read-only. Failing would keep out the
/// command that frees some room.
fn seal_parent(path: &CellPath, cell: &Cell, error: io::Error) -> io::Result<()> {
    if !matches!(error.raw_os_error(), Some(libc::EACCES | libc::ENOSPC | libc::EDQUOT)) {
        return Err(error);
    }
    let nearest = cell.user.acting(|| path.ancestors().skip(1).find_map(|dir| path::open(dir).ok()))?;
    mount::onto_itself(&nearest.ok_or(error)?, true)
}

fn redact<'a>(mut files: impl Iterator<Item = (CellPath, &'a Vec<u8>)>, cell: &Cell) -> Result<()> {
    files.try_for_each(|(it, text)| git_config::show(&it, text, cell).step_on("hide", &it))
}

/// Git skips a hook that it does not find, so the cell gets one that fails.
fn add_failing_hook(hook: &CellPath, points: &MountPoints, cell: &Cell) -> io::Result<()> {
    const SCRIPT: &str = "#!/bin/sh\necho \"the hook $0 is outside the cell; show it with --allow-read ${0%/*}\" >&2\nexit 1\n";
    match points.open(hook, FileType::RegularFile) {
        // A grant may show the real one.
        Ok(point) if path::kind(&point)?.is_file() && rustix::fs::fstat(&point)?.st_size == 0 => {
            cell.attic.mount_file(SCRIPT.as_bytes(), 0o555, &point)
        }
        _ => Ok(()),
    }
}

/// Git prunes a worktree whose `.git` it does not find, so the cell gets an empty file there. Where it cannot have
/// one, that worktree's part of the repository, `dir`, is read-only.
fn keep_worktree(dir: &CellPath, dot_git: &CellPath, real: &[CellPath], cell: &Cell) -> io::Result<()> {
    let found = if real.iter().any(|tree| dot_git.starts_with(tree)) {
        cell.user.acting(|| dot_git.symlink_metadata().map(drop))?
    } else {
        let make = || MountPoints::Live { user: &cell.user, real }.open(dot_git, FileType::RegularFile);
        let point = path::open_existing(CWD, dot_git).ok().flatten().map_or_else(make, Ok);
        point.and_then(|point| mount::onto_itself(&point, true))
    };
    match (found, path::open(dir)) {
        (Err(_), Ok(dir)) => mount::onto_itself(&dir, true),
        _ => Ok(()),
    }
}

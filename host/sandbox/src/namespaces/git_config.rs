//! Takes the harmless part of what git wrote in a cell into a protected config, as [`execd::git_config`] decides it.
//!
//! The caller's git waits in its rename, and so holds git's own lock. The launcher reads each file once, a child without
//! privilege parses them, and the launcher writes what that gives back. The config is written in place, since
//! replacing it would take its mount off in every cell.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use execd::git_config::{Change, Config, MAX_BYTES, branch_file, is_config};
use execd_policy::CellPath;
use execd_proto::{Result, fresh_id};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::Cell;
use crate::error::Step;
use crate::order::{ConfigOutcome, Report, Spec, report};
use crate::scan::git::Layout;
use crate::scan::{self, StatCache};
use crate::sys::Alone;
use crate::{mount, path};

const STEP: &str = "change git's config";

/// The new texts.
#[derive(Serialize, Deserialize)]
struct Edited {
    /// Of the real config, or in a branch of the file that holds its change.
    kept: Vec<u8>,
    /// Of the copy that commands read, if they have one.
    shown: Vec<u8>,
}

/// `config` is execd's word, which a command may have taken over.
pub fn take(
    alone: &Alone,
    spec: &Spec,
    config: &CellPath,
    fds: Vec<OwnedFd>,
    channel: &OwnedFd,
) -> Result<()> {
    let layout =
        scan::start(alone, &spec.owner, || Layout::of(&spec.policy, &mut StatCache::default()))?.wait()?;
    let (cell, ()) = super::enter(alone, &spec.owner, fds, |_| Ok(()))?;
    let is_taken = may_change(spec, &layout, &spec.policy.workdir().on_host(config))?
        && edit(alone, spec, config, &cell)?;
    report(
        channel,
        &Report::Config(if is_taken { ConfigOutcome::Taken } else { ConfigOutcome::Refused }),
        &[],
    )
}

/// Whether it is a config of the workspace's repository or of a submodule, and only protected for being one.
fn may_change(Spec { policy, branch, .. }: &Spec, layout: &Layout, config: &Path) -> Result<bool> {
    let (Some(common), Some(dir)) = (&layout.common, config.parent()) else { return Ok(false) };
    let inner = match (config.strip_prefix(&policy.root), config.strip_prefix(common)) {
        _ if config.iter().any(|name| name == "..") => return Ok(false),
        (Ok(inner), in_common) if in_common.is_ok() || dir.ends_with(".git") => inner.into(),
        (Err(_), Ok(inner)) => Path::new(".git").join(inner),
        _ => return Ok(false),
    };
    let is_known = if branch.is_some() { layout.configs().any(|it| it == config) } else { is_config(config) };
    Ok(is_known && policy.path_rules()?.obstacle(&inner).is_none())
}

/// Says whether the change was taken.
fn edit(alone: &Alone, spec: &Spec, config: &CellPath, cell: &Cell) -> Result<bool> {
    let (in_branch, name) = (spec.branch.is_some(), Path::new(config.file_name().unwrap_or_default()));
    let dir = beneath_mounts(config, cell).step(STEP)?;
    let read = || {
        let kept = match in_branch {
            true => path::read_at(&dir, branch_file(name), MAX_BYTES).unwrap_or_default(),
            false => path::read_at(&dir, name, MAX_BYTES)?,
        };
        let lock = path::read_at(&dir, name.with_added_extension("lock"), MAX_BYTES)?;
        Some((kept, path::read_at(CWD, config, MAX_BYTES)?, lock))
    };
    let Some((kept, shown, lock)) = cell.user.acting(read).step(STEP)? else { return Ok(false) };
    let is_submodule = config.iter().any(|name| name == "modules") && !config.ends_with(".git/config");
    let decide = || {
        let view = Config::parse(&shown)?;
        let change = Change::between(&view, &Config::parse(&lock)?);
        let change = if is_submodule { change.without_work_tree() } else { change };
        Some(match in_branch {
            true => Edited {
                shown: change.apply(&view, name).ok()?,
                kept: Change::parse(&kept)?.then(change).text(),
            },
            false => {
                Edited { shown: change.show(&view)?, kept: change.apply(&Config::parse(&kept)?, name).ok()? }
            }
        })
    };
    let edited: Option<Edited> = scan::start(alone, &spec.owner, decide)?.wait()?;
    let Some(edited) = edited.filter(|it| it.kept.len() <= MAX_BYTES) else { return Ok(false) };
    let write = || match in_branch {
        _ if edited.kept == kept => Ok(()),
        true => replace(&dir, &branch_file(name), &edited.kept),
        false => {
            let file = path::open_at(&dir, name, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
            execd::overwrite(&file.into(), &kept, &edited.kept)
        }
    };
    cell.user.acting(write).flatten().step(STEP)?;
    if in_branch || shown != kept || cell.attic.shows_copy(config) {
        show(config, &edited.shown, cell).step(STEP)?;
    }
    Ok(true)
}

/// What a branch's commands are to find in a config: `base`, or else the file itself, with the branch's change.
pub fn in_branch(
    alone: &Alone,
    spec: &Spec,
    config: &CellPath,
    base: Option<&[u8]>,
    cell: &Cell,
) -> Result<()> {
    let kept = cell.user.acting(|| path::read_at(CWD, branch_file(config), MAX_BYTES)).step(STEP)?;
    let read_beneath = || {
        let dir = beneath_mounts(config, cell).ok()?;
        cell.user.acting(|| path::read_at(dir, config.file_name()?, MAX_BYTES)).ok()?
    };
    let is_needed = kept.is_some() || cell.attic.shows_copy(config);
    let Some(base) = base.map(Vec::from).or_else(|| is_needed.then(read_beneath)?) else { return Ok(()) };
    let changed = match kept {
        Some(kept) => {
            scan::start(alone, &spec.owner, || Change::parse(&kept)?.show(&Config::parse(&base)?))?.wait()?
        }
        None => None,
    };
    show(config, &changed.unwrap_or(base), cell).step_on("hide", config)
}

/// Has commands find `text` in a file, if the cell shows that file.
pub fn show(file: &CellPath, text: &[u8], cell: &Cell) -> io::Result<()> {
    match path::open(file) {
        Ok(target) if path::kind(&target)?.is_file() && !path::holds(CWD, file, text) => {
            cell.attic.show_copy(file, text, &target)
        }
        _ => Ok(()),
    }
}

/// The directory that a file is in, without the mounts on its entries.
fn beneath_mounts(file: &Path, cell: &Cell) -> io::Result<OwnedFd> {
    mount::clone_one(cell.user.acting(|| path::open(file.parent().unwrap_or(file)))??)
}

/// Puts a new file in the place of `name`, or with no text removes it.
fn replace(dir: &OwnedFd, name: &Path, text: &[u8]) -> io::Result<()> {
    if text.is_empty() {
        return Ok(rustix::fs::unlinkat(dir, name, AtFlags::empty())?);
    }
    let (draft, how) = (format!("{}.lock", fresh_id()), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL);
    let mut file =
        File::from(rustix::fs::openat(dir, &draft, how | OFlags::CLOEXEC, Mode::from_raw_mode(0o644))?);
    file.write_all(text)
        .and_then(|()| Ok(rustix::fs::renameat(dir, &draft, dir, name)?))
        .inspect_err(|_| _ = rustix::fs::unlinkat(dir, &draft, AtFlags::empty()))
}

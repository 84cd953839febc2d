//! Makes a commit's steps or rolls them back, in this process or after a crash, and then cleans up.
//!
//! The verdict is logged before any temporary name is removed, because recovery would need those names to work it out.

use std::collections::HashSet;
use std::path::Path;

use execd_proto::{Error, Result};
use rustix::io::{self, Errno};

use super::dirs::Dirs;
use super::inherit::Reuse;
use super::journal::{Journal, Names, Unfinished, Verdict};
use super::stamp::stamp;
use super::step::{Progress, Step};
use super::{renumber, workdir};
use crate::path::{as_path, encode, rescued_name, show, split};
use crate::root::Root;

/// Makes every step, or undoes those that were made.
pub(super) fn apply(names: &Names, steps: &[Step], journal: &mut Journal, dirs: &mut Dirs) -> Result<()> {
    let Err((made, error)) = make_all(steps, dirs) else {
        finish(names, steps, Verdict::Landed, journal, dirs);
        return Ok(());
    };
    let Some(path) = roll_back(&steps[..made], dirs) else {
        finish(names, steps, Verdict::NoEffect, journal, dirs);
        return Err(error);
    };
    finish(names, steps, Verdict::Unknown, journal, dirs);
    let why = format_args!("{}, and then {} could not be put back", error.message, show(path));
    Err(Error::outcome_unknown(why).with_detail("path", encode(path)))
}

/// On failure, returns how many steps were made.
fn make_all(steps: &[Step], dirs: &mut Dirs) -> std::result::Result<(), (usize, Error)> {
    for (index, step) in steps.iter().enumerate() {
        step.make(dirs).map_err(|error| (index + usize::from(error.made), step.explain(error.errno)))?;
    }
    confirm_all(steps, dirs).map_err(|error| (steps.len(), error))
}

/// The final checks, once every step is made. fallocate changes a file's mtime, so space is reserved after the stamps
/// are checked.
fn confirm_all(steps: &[Step], dirs: &mut Dirs) -> Result<()> {
    steps.iter().try_for_each(|step| step.confirm(dirs).map_err(|errno| step.explain(errno)))?;
    steps.iter().try_for_each(|step| match step.as_put().and_then(|put| put.reused(dirs)) {
        Some(old) => Reuse::reserve(old, step.path(), dirs).map_err(|errno| step.explain(errno)),
        None => Ok(()),
    })
}

/// Ends a commit that made no step.
pub(super) fn abandon(names: &Names, journal: &mut Journal, dirs: &mut Dirs) {
    finish(names, &[], Verdict::NoEffect, journal, dirs);
}

/// Ends a commit that a crash cut off. It can itself be cut off, and run again.
pub(super) fn recover(unfinished: Unfinished, root: &Root, journal: &mut Journal) {
    let Unfinished { names, mut steps, verdict } = unfinished;
    let dirs = &mut Dirs::new(root);
    if names.unstable_inodes || renumber::is_needed(root) {
        renumber::by_names(&mut steps, dirs);
    }
    let verdict = verdict.unwrap_or_else(|| {
        if steps.iter().all(|step| step.progress(|path| dirs.look(path)) == Ok(Progress::Made))
            && confirm_all(&steps, dirs).is_ok()
        {
            Verdict::Landed
        } else if has_lost_its_source(&steps, dirs) {
            for step in steps.iter().filter(|step| step.path().is_relative()) {
                if step.progress(|path| dirs.look(path)) == Ok(Progress::NotMade) {
                    let _ = step.make(dirs);
                }
            }
            Verdict::Unknown
        } else if let Some(path) = roll_back(&steps, dirs) {
            tracing::warn!("a change was cut off, and {} has changed since; leaving it", show(path));
            Verdict::Unknown
        } else {
            Verdict::NoEffect
        }
    });
    finish(&names, &steps, verdict, journal, dirs);
}

/// Whether these steps move something beneath the root from a place that is out of sight now, as a grant or the last
/// cell's /tmp is. Its copy may be all that is left, and so must land.
fn has_lost_its_source(steps: &[Step], dirs: &mut Dirs) -> bool {
    let is_copy =
        |step: &Step| step.as_put().is_some_and(|put| put.copy_stamp.is_some()) && step.path().is_relative();
    let is_lost = |step: &Step| {
        let Step::MoveAside(take) = step else { return false };
        step.path().is_absolute() && matches!(dirs.look(split(as_path(&take.aside)).0), Ok(None))
    };
    steps.iter().any(is_copy) && steps.iter().any(is_lost)
}

/// Undoes every step that it can, last first, and returns a path whose step could not be undone.
fn roll_back<'a>(steps: &'a [Step], dirs: &mut Dirs) -> Option<&'a Path> {
    dirs.release_spare();
    let (mut stuck, mut occupied) = (None, HashSet::new());
    for step in steps.iter().rev() {
        // If a move could not be undone, its temporary name holds the entry that it replaced, which must not go to the
        // move's origin.
        if matches!(step, Step::MoveAside(take) if occupied.contains(&take.aside)) {
            continue;
        }
        match step.progress(|path| dirs.look(path)) {
            Ok(Progress::NotMade) => {}
            Ok(Progress::Made) if step.undo(dirs).is_ok() => {}
            _ => {
                stuck = stuck.or(Some(step.path()));
                occupied.extend(step.as_put().map(|put| &put.from));
            }
        }
    }
    stuck
}

fn finish(names: &Names, steps: &[Step], verdict: Verdict, journal: &mut Journal, dirs: &mut Dirs) {
    let finished = journal.decide(verdict).and_then(|()| {
        dirs.release_spare();
        let landed = verdict == Verdict::Landed;
        if landed {
            reuse_inodes(steps, dirs);
        }
        rescue_writes(steps, landed, dirs);
        sweep(names, landed, dirs);
        journal.end()
    });
    if let Err(error) = finished {
        tracing::error!("cannot write to the journal; no more files can change until a restart: {error}");
    }
}

fn reuse_inodes(steps: &[Step], dirs: &mut Dirs) {
    for put in steps.iter().filter_map(Step::as_put) {
        let (Some(reuse), Some(old), path) = (&put.reuse, put.reused(dirs), as_path(&put.to)) else {
            continue;
        };
        if dirs.stat(old).is_ok()
            && let Err(error) = reuse.finish(old, path, put.inode, dirs)
        {
            tracing::warn!("cannot give {} its owner and group back: {error}", show(path));
        }
        check(old, dirs.purge(old));
    }
}

/// Gives a visible name to each displaced entry that someone has written to, so that the clean-up does not delete the
/// write.
fn rescue_writes(steps: &[Step], landed: bool, dirs: &mut Dirs) {
    for step in steps {
        let theirs = match step {
            _ if landed => {
                let displaced = step.displaced(dirs);
                let is_written = |(path, expected): &(&Path, u64)| {
                    dirs.stat(path).is_ok_and(|now| !now.is_dir() && stamp(now) != *expected)
                };
                displaced.filter(is_written).map(|(path, _)| path).into_iter().collect()
            }
            Step::Put(put) => put.salvage(dirs),
            _ => continue,
        };
        theirs.into_iter().for_each(|path| check(path, rescue(path, dirs)));
    }
}

fn sweep(names: &Names, landed: bool, dirs: &mut Dirs) {
    for path in names.staged.iter().chain(&names.backups).map(|it| as_path(it)) {
        check(path, dirs.purge(path));
    }
    for path in names.aside.iter().map(|it| as_path(it)) {
        let purged = if landed { dirs.purge(path) } else { Err(Errno::EXIST) };
        check(path, purged.or_else(|_| rescue(path, dirs)));
    }
    for path in names.workdirs.iter().map(|it| as_path(it)) {
        check(path, workdir::remove(path, dirs));
    }
    for path in names.pruned.iter().filter(|_| landed) {
        let _ = dirs.rmdir(as_path(path));
    }
    // Innermost first, since a new mode can make a directory inaccessible.
    names.finishes.iter().rev().for_each(|finish| finish.apply(landed, dirs));
}

/// Renames an entry that can be neither put back nor deleted to `execd-rescued-…`, where its owner can find it.
fn rescue(path: &Path, dirs: &mut Dirs) -> io::Result<()> {
    dirs.rename(path, &rescued_name(path), false)
}

fn check(path: &Path, cleared: io::Result<()>) {
    match cleared {
        Ok(()) | Err(Errno::NOENT | Errno::ROFS) => {}
        Err(errno) => tracing::warn!("cannot clear away {}: {errno}", show(path)),
    }
}

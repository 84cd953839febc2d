//! Ending a commit, forwards or backwards, in this process or after a crash.
//!
//! The verdict is written before any working name is removed, because those names are the evidence for it.

use std::path::Path;

use execd_proto::{Error, Result};
use rustix::io::Errno;

use super::dirs::Dirs;
use super::journal::{Journal, Names, Unfinished, Verdict};
use super::renumber;
use super::step::{Progress, Step};
use crate::files::path::{as_path, encode, rescued_name, show};
use crate::files::root::Root;

/// Makes every step, or takes back those that were made.
pub(super) fn land(names: &Names, steps: &[Step], journal: &mut Journal, dirs: &mut Dirs) -> Result<()> {
    for (made, step) in steps.iter().enumerate() {
        let Err(error) = step.make(dirs) else { continue };
        let Some(path) = roll_back(&steps[..made], dirs) else {
            finish(names, Verdict::NoEffect, journal, dirs);
            return Err(error);
        };
        finish(names, Verdict::Unknown, journal, dirs);
        let why = format_args!("{}, and then {} could not be put back", error.message, show(path));
        return Err(Error::outcome_unknown(why).with_detail("path", encode(path)));
    }
    finish(names, Verdict::Landed, journal, dirs);
    Ok(())
}

/// Ends a commit that made no step.
pub(super) fn abandon(names: &Names, journal: &mut Journal, dirs: &mut Dirs) {
    finish(names, Verdict::NoEffect, journal, dirs);
}

/// Ends a commit that a crash cut off. It can itself be cut off, and run again.
pub(super) fn recover(
    Unfinished { names, mut steps, verdict }: Unfinished,
    root: &Root,
    journal: &mut Journal,
) {
    let dirs = &mut Dirs::new(root);
    let verdict = verdict.unwrap_or_else(|| {
        if names.passing_inodes || renumber::is_needed(root) {
            renumber::by_names(&mut steps, dirs);
        }
        if steps.iter().all(|step| step.progress(|path| dirs.look(path)) == Ok(Progress::Made)) {
            Verdict::Landed
        } else if let Some(path) = roll_back(&steps, dirs) {
            tracing::warn!("a change was cut off, and {} has changed since; leaving it", show(path));
            Verdict::Unknown
        } else {
            Verdict::NoEffect
        }
    });
    finish(&names, verdict, journal, dirs);
}

/// Takes back all steps that it can, last first, and gives a path where it could not.
fn roll_back<'a>(steps: &'a [Step], dirs: &mut Dirs) -> Option<&'a Path> {
    dirs.release_spare();
    let mut stuck = None;
    for step in steps.iter().rev() {
        match step.progress(|path| dirs.look(path)) {
            Ok(Progress::NotMade) => {}
            Ok(Progress::Made) if step.take_back(dirs).is_ok() => {}
            _ => stuck = stuck.or(Some(step.path())),
        }
    }
    stuck
}

fn finish(names: &Names, verdict: Verdict, journal: &mut Journal, dirs: &mut Dirs) {
    let finished = journal.decide(verdict).and_then(|()| {
        sweep(names, verdict, dirs);
        journal.end()
    });
    if let Err(error) = finished {
        tracing::error!("cannot write to the journal; no more files can change until a restart: {error}");
    }
}

fn sweep(names: &Names, verdict: Verdict, dirs: &mut Dirs) {
    dirs.release_spare();
    let landed = verdict == Verdict::Landed;
    let check = |path: &Path, removed| match removed {
        Ok(()) | Err(Errno::NOENT | Errno::ROFS) => {}
        Err(errno) => tracing::warn!("cannot clear away {}: {errno}", show(path)),
    };
    for path in names.staged.iter().filter(|_| !landed).chain(&names.backups).map(|it| as_path(it)) {
        check(path, dirs.purge(path));
    }
    for path in names.aside.iter().map(|it| as_path(it)) {
        let purged = if landed { dirs.purge(path) } else { Err(Errno::EXIST) };
        // What could be neither put back nor deleted gets a name under which its owner can see it.
        check(path, purged.or_else(|_| dirs.rename(path, &rescued_name(path), false)));
    }
    for path in names.pruned.iter().filter(|_| landed) {
        let _ = dirs.rmdir(as_path(path));
    }
    // Innermost first, since a mode can close a directory.
    names.finishes.iter().rev().for_each(|finish| finish.apply(landed, dirs));
}

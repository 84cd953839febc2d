//! Finds what has changed since the last capture, and puts the contents in the store.
//!
//! A [`Survey`] compares metadata with what is known. It looks where the watch has seen a change, and on a branch only
//! where the upper layer leads. Then what differs is read.

mod found;
mod survey;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::{Path, PathBuf};

use execd_proto::Result;
use execd_tree::parallel::in_batches;
use execd_tree::snapshot::{FileState, Origin};

use self::found::{Found, keep_to_budget};
use self::survey::Survey;
use super::Site;
use super::log::{Change, Log};
use crate::committer::base::Base;
use crate::committer::capture::watch::Watch;
use crate::committer::view::now_ns;

/// A user has few inotify instances and may have many forks, so a pinned branch gets one only once its upper layer has
/// this many entries.
const WORTH_A_WATCH: usize = 256;

/// Remembers where the next capture must look.
#[derive(Default)]
pub(super) struct Tracker {
    watch: Option<Watch>,
    /// `None` for everywhere.
    dirty: Option<BTreeSet<PathBuf>>,
    last_visited: usize,
}

#[derive(Default)]
pub(super) struct Captured {
    /// Sorted.
    pub changes: Vec<Change>,
    /// What is known anew, and was changed by nobody.
    pub seen: Vec<Change>,
}

impl Tracker {
    /// Whether nothing has changed since the last capture. It is one system call.
    pub fn is_quiet(&self) -> bool {
        self.dirty.as_ref().is_some_and(BTreeSet::is_empty)
            && self.watch.as_ref().is_some_and(Watch::is_quiet)
    }

    pub fn look_everywhere(&mut self) {
        self.dirty = None;
    }

    /// A change that is not `wanted` is left for the next capture. So is a file that was written after `until_ns`, which
    /// is asked once all is read.
    pub fn capture(
        &mut self,
        site: &Site,
        log: &Log,
        wanted: impl Fn(&Change) -> bool,
        until_ns: impl FnOnce() -> Option<i64>,
    ) -> Result<Captured> {
        if self.is_quiet() {
            return Ok(Captured::default());
        }
        let wants_watch = |base: &Base| {
            (!base.view.is_pinned || self.last_visited > WORTH_A_WATCH)
                && crate::kernel::reports_upper_writes()
        };
        if self.watch.is_none() && site.base.as_deref().is_none_or(wants_watch) {
            (self.watch, self.dirty) = (Some(Watch::new()), None);
        }
        let changed = self.watch.as_ref().and_then(Watch::changed);
        let dirty = self.dirty.take().zip(changed).map(|(dirty, changed)| &dirty | &changed);
        let mut survey = Survey::run(site, log, self.watch.as_ref(), dirty.as_ref())?;
        if survey.has_shared_file && dirty.is_some() {
            survey = Survey::run(site, log, self.watch.as_ref(), None)?;
        }
        let Survey { mut found, later, visited, .. } = survey;
        (self.dirty, self.last_visited) = (Some(later), visited);

        keep_to_budget(site, log, &mut found);
        let Ok(()) = in_batches::<_, Infallible>(&mut found, |batch| {
            batch.iter_mut().for_each(|it| it.read(site));
            Ok(())
        });
        // A time in the future is a file server's, whose clock says nothing of the order.
        let too_late = until_ns().map_or(0..0, |it| it + 1..now_ns());
        let is_left = |it: &mut Found| {
            !wanted(&it.change)
                || it.now.is_some_and(|now| !now.is_dir() && too_late.contains(&now.changed_ns))
        };
        let left = found.extract_if(.., is_left).map(|it| it.change.path().to_owned());
        self.dirty.get_or_insert_default().extend(left);
        found.retain(|it| it.change.before != it.change.after);
        found.sort_by(|a, b| a.change.path().cmp(b.change.path()));
        let (seen, changed): (Vec<_>, Vec<_>) = found.into_iter().partition(Found::is_no_change);
        let seen = seen.into_iter().map(|it| Change { before: None, ..it.change }).collect();
        Ok(Captured { changes: changed.into_iter().map(|it| it.change).collect(), seen })
    }
}

impl Site {
    /// What was at a path at the last capture. `None` for a live path that the branch has not touched.
    pub(super) fn known(&self, log: &Log, path: &Path) -> Result<Option<Option<FileState>>> {
        let (None, Some(base)) = (log.head.get(path), &self.base) else {
            let pulled = || self.image_at(path)?.state(path);
            return Ok(Some(log.head.get(path).cloned().unwrap_or_else(pulled)));
        };
        Ok(base.lower(path)?.map(|origin| match origin {
            Origin::Was(was) => Some(FileState { group: None, copy_modified_ns: None, ..was }),
            Origin::Absent => None,
            Origin::Unknown => Some(FileState::default()),
        }))
    }
}

//! Reads the entries that a survey has found, and keeps as many of their contents as fit.

use std::path::Path;
use std::sync::Arc;

use execd_proto::FileKind;
use execd_tree::errors::if_exists;
use execd_tree::snapshot::{FileState, on_disk};
use execd_tree::{Meta, Root};

use crate::committer::content::{self, may_match};
use crate::committer::history::Site;
use crate::committer::history::coverage::{MAX_COVERED, SMALL_FILE, SPARE_BYTES, is_same, uncovered};
use crate::committer::history::head::stored_size;
use crate::committer::history::log::{Change, Log};
use crate::committer::repository::{Role, role};
use crate::committer::view::is_stable;
use crate::git::in_git_directory;

/// How often a file is read if it changes meanwhile.
const ATTEMPTS: usize = 3;

pub(super) struct Found {
    pub change: Change,
    pub now: Option<Meta>,
    pub is_covered: bool,
    /// What it held before is only in the live layer, or in the image.
    pub was_live: bool,
    /// It is noted, and counts as nobody's change.
    pub is_unlisted: bool,
}

/// Takes the largest files out of what is to be copied, and git's objects first, until the rest fits.
pub(super) fn keep_to_budget(site: &Site, log: &Log, found: &mut [Found]) {
    let needs = |it: &Found| {
        let new = it.now.filter(|now| it.is_covered && now.kind == FileKind::File);
        new.map_or(0, |it| on_disk(it.size)) + stored_size(it.change.before.as_ref().filter(|_| it.was_live))
    };
    if found.iter().all(|it| needs(it) == 0) {
        return;
    }
    let replaced = found.iter().filter_map(|it| log.head.get(it.change.path()));
    let staying = log.head.bytes - replaced.map(|it| stored_size(it.as_ref())).sum::<u64>();
    let free =
        rustix::fs::fstatvfs(&*site.dir).map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize));
    let mut spent = 0u64;
    let mut order = Vec::from_iter(found);
    order.sort_by_cached_key(|it| (role(it.change.path()) == Role::Object, needs(it)));
    for it in order {
        let (bytes, total) = (needs(it), spent.saturating_add(needs(it)));
        let budget = if bytes > SMALL_FILE { MAX_COVERED.bytes / 4 * 3 } else { MAX_COVERED.bytes };
        if bytes == 0 || total <= budget.saturating_sub(staying).min(free.saturating_sub(SPARE_BYTES)) {
            spent = total;
        } else {
            it.is_covered &= it.now.is_some_and(|it| it.kind != FileKind::File);
            it.change.before.iter_mut().filter(|_| it.was_live).for_each(|it| *it = FileState::default());
        }
    }
}

impl Found {
    pub(super) fn read(&mut self, site: &Site) {
        let path = &self.change.path().to_owned();
        let lower = site.image_at(path).map(|it| &it.pulled).or(site.base.as_ref().map(|it| &it.view.lower));
        if let (true, Some(lower), Some(was)) = (self.was_live, lower, &mut self.change.before)
            && was.has_content()
        {
            let is_as_noted = |it: &Meta| it.version() == was.version();
            let real = lower.stat(path).ok().filter(is_as_noted);
            let kept = real.and_then(|real| keep(site, lower, path, real, None));
            *was = kept.filter(|it| it.is_like(was)).unwrap_or_default();
        }
        let Some(mut now) = self.now else { return };
        for attempt in (1..=ATTEMPTS).filter(|_| self.is_covered) {
            self.change.after = keep(site, &site.root, path, now, self.change.before.as_ref());
            let again = match if_exists(site.root.stat(path)) {
                Ok(Some(again)) => again,
                Err(_) => break,
                // The next capture finds it gone.
                Ok(None) => return,
            };
            self.now = Some(again);
            if self.change.after.is_some() && (now.is_dir() || again.version() == now.version()) {
                break;
            }
            if attempt == ATTEMPTS || again.kind != now.kind || again.size > now.size + SMALL_FILE {
                // The start of a log that goes on growing is a state that it had. That of another file is none.
                self.change.after.take_if(|_| again.inode != now.inode);
                break;
            }
            now = again;
        }
        self.change.after.get_or_insert_with(|| uncovered(now));
    }

    /// A file's time is part of its state, since builds go by it.
    pub(super) fn is_no_change(&self) -> bool {
        let Change { before, after, .. } = &self.change;
        let has_its_time = |(before, after): (&FileState, &FileState)| {
            !after.is_file()
                || before.modified_ns == after.modified_ns
                || in_git_directory(self.change.path())
        };
        self.is_unlisted
            || (is_same(before.as_ref(), after.as_ref()) && before.iter().zip(after).all(has_its_time))
    }
}

/// Describes an entry, and sees that its content is kept. `None` if that fails.
fn keep(
    site: &Site,
    root: &Arc<Root>,
    path: &Path,
    meta: Meta,
    was: Option<&FileState>,
) -> Option<FileState> {
    let mut state = FileState::from(meta);
    // An entry with the cell's own group is put back without one, as a new one would be.
    state.group.take_if(|group| *group == rustix::process::getegid().as_raw());
    if !is_stable(state.changed_ns) {
        state.changed_ns = 0;
    }
    if !state.is_file() {
        state.content = if state.has_content() { root.read_link(path).ok()? } else { Vec::new() };
        return Some(state);
    }
    if let Some(was) = was.filter(|was| may_match(&state, Some(was), path) && !was.content.is_empty()) {
        let is_as_it_was = match root.open_to_read(path) {
            Ok(file) => content::of_file(&file, path, state.size)? == was.content,
            // Only its mode has changed. A copy-up gives it another inode.
            Err(_) => was.mode != state.mode && was.modified_ns == state.modified_ns,
        };
        if is_as_it_was {
            return Some(FileState { content: was.content.clone(), ..state });
        }
    }
    content::keep(&site.store, path, &(root.clone(), path.into()), &mut state).ok().map(|()| state)
}

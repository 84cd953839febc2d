//! Captures a branch: finds the paths at which it differs from its base.

use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, Result};
use execd_tree::snapshot::{FileState, Origin};

use super::touched::Touched;
use crate::committer::base::live::LiveNotes;
use crate::committer::base::{Base, may_hold_entries};
use crate::committer::content::{Reader, may_match};
use crate::committer::home::{is_home, stays_behind};
use crate::committer::merge::Delta;
use crate::committer::view::Budget;
use crate::git::index::is_index;

#[derive(Default)]
pub(in crate::committer) struct Scan {
    /// A directory comes right before what it holds.
    pub deltas: Vec<Delta>,
    /// What holds the same as in the base, and may have another mtime.
    pub rewritten: Vec<Delta>,
    /// The changed directories that cannot be read. They are listed without their entries, and never committed.
    pub unread: Vec<(PathBuf, Error)>,
}

impl Scan {
    /// A file is read only if its metadata cannot tell whether it changed. It looks only at `wanted` paths.
    pub fn run(
        base: &Base,
        live: &mut LiveNotes,
        reader: &Reader,
        wanted: impl Fn(&Path) -> bool,
    ) -> Result<Self> {
        let (mut scan, mut budget, mut ahead) = (Self::default(), Budget::default(), base.view.tops.clone());
        ahead.retain(|top| wanted(top));
        while let Some(dir) = ahead.pop() {
            let stays = base.view.merged.look(&dir)?.is_some_and(|it| it.is_dir());
            let listed = match live.list(base, reader, &dir, |_| true) {
                Err(error) if error.is(Code::Denied) => {
                    scan.unread.push((dir, error));
                    continue;
                }
                listed => listed?,
            };
            for (it, origin) in listed.into_iter().filter(|(it, _)| wanted(&it.path)) {
                budget.spend(&it.path)?;
                // A directory that the branch has made hides what the workspace puts in one of that name meanwhile.
                // That was not deleted.
                if stays && origin == Origin::Unknown && it.branch.is_none() && !it.in_upper {
                    continue;
                }
                if let Some(made) = it.branch.filter(|meta| is_home(&it.path) && stays_behind(meta)) {
                    ahead.extend(made.is_dir().then_some(it.path));
                    continue;
                }
                let delta = read(base, reader, it, origin);
                if delta.new.as_ref().is_some_and(FileState::is_dir) || may_hold_entries(&delta.base) {
                    ahead.push(delta.path.clone());
                }
                match (delta.base.is_like(delta.new.as_ref()), &delta.new) {
                    (false, _) => scan.deltas.push(delta),
                    (true, Some(_)) => scan.rewritten.push(delta),
                    (true, None) => {}
                }
            }
        }
        // Only a later scan needs the new records, and it will save them again.
        let _ = base.save();
        scan.deltas.sort_by(|a, b| a.path.cmp(&b.path));
        let is_listed = |dir: &PathBuf| scan.deltas.binary_search_by(|it| it.path.cmp(dir)).is_ok();
        match scan.unread.iter().find(|(dir, _)| !is_listed(dir) && !is_home(dir)) {
            Some((_, error)) => Err(error.clone()),
            None => Ok(scan),
        }
    }
}

fn read(base: &Base, reader: &Reader, it: Touched, origin: Origin) -> Delta {
    let Touched { path, branch, in_upper, .. } = it;
    // Going by the upper layer spares the overlay a lookup.
    let root = if in_upper { &base.view.upper } else { &base.view.merged };
    let mut new = branch.map(FileState::from);
    if let Some(new) = &mut new {
        // An entry with the cell's own group is copied without one, and so gets the group that it would have got in place.
        new.group.take_if(|group| *group == rustix::process::getegid().as_raw());
        if !new.is_file() || is_index(&path) || may_match(new, origin.state(), &path) {
            reader.fill(root, &path, new);
        }
    }
    Delta { source: (root.clone(), path.clone()), path, base: origin, new }
}

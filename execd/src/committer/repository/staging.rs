//! Merges an index by entry.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use execd_proto::Result;
use execd_tree::nanoseconds;
use execd_tree::path::{as_path, show};

use super::checkout::Checkout;
use super::sides::Three;
use super::{BY_HAND, Direction, Repository};
use crate::git::index::{self, Index, Staged, Stat};

/// For each side, a hash that changes only with what is staged.
pub(super) fn staged(files: &Three<Option<Vec<u8>>>) -> Three<Option<blake3::Hash>> {
    files.map(|file| file.as_deref().map(|it| index::fingerprint(it).unwrap_or_else(|| blake3::hash(it))))
}

/// Takes the entries for `path`, one for each stage, from the front.
fn take<'a>(entries: &mut &'a [Staged], path: &[u8]) -> &'a [Staged] {
    let count = entries.iter().take_while(|it| it.path == path).count();
    entries.split_off(..count).unwrap_or_default()
}

fn has(entries: &[Staged], path: &[u8]) -> bool {
    entries.binary_search_by(|it| it.path[..].cmp(path)).is_ok()
}

/// Whether another entry lies above or beneath `path`.
fn clashes(entries: &[Staged], path: &[u8]) -> bool {
    let dir = [path, b"/"].concat();
    let next = entries.get(entries.partition_point(|it| it.path < dir));
    next.is_some_and(|it| it.path.starts_with(&dir))
        || memchr::memchr_iter(b'/', path).any(|end| has(entries, &path[..end]))
}

/// Git checks a path when it is staged, and afterwards trusts the index with where to write.
fn leaves_work_tree(path: &[u8]) -> bool {
    let mut names = path.strip_suffix(b"/").unwrap_or(path).split(|byte| *byte == b'/');
    names.any(|name| matches!(name, b"" | b"." | b"..") || name.eq_ignore_ascii_case(b".git"))
}

impl Repository<'_> {
    pub(super) fn merge_index(&mut self, checkout: &Checkout) -> Result<()> {
        let (path, is_reset) = (checkout.dir.join("index"), self.reset.contains(&checkout.dir));
        if !is_reset && !self.sides.is_changed(&path) {
            return Ok(());
        }
        let files = self.sides.read(&path)?;
        let staged = staged(&files);
        if !is_reset && !staged.is_pending() {
            return Ok(());
        }
        let parsed = files.map(|file| file.as_deref().map_or(Some(Index::default()), Index::parse));
        let plain = parsed.map(|index| index.as_ref().filter(|it| !it.is_partial));
        let overrules = self.direction.is_forced() || self.direction.has_markers();
        if let Three { base: Some(Some(base)), source: Some(source), target: Some(target) } = plain {
            let base = if is_reset { target } else { base };
            let entries =
                Three { base: Some(&base.entries[..]), source: &source.entries, target: &target.entries };
            return self.merge_entries(&path, entries, target, overrules);
        }
        if staged.target_changed() && !overrules {
            self.conflict(
                &path,
                "both sides have staged changes, in an index that cannot be merged by entry",
            );
            return Ok(());
        }
        let old = parsed.target.unwrap_or_default().entries;
        for entry in parsed.source.iter().flat_map(|it| &it.entries).filter(|it| !it.path.is_empty()) {
            if !old.binary_search_by(|it| it.path.cmp(&entry.path)).is_ok_and(|at| old[at] == *entry) {
                self.admit(&path, entry);
            }
        }
        self.writes.insert(path, files.source);
        Ok(())
    }

    /// With `overrules`, the source wins a conflict.
    fn merge_entries(
        &mut self,
        file: &Path,
        all: Three<&[Staged]>,
        target: &Index,
        overrules: bool,
    ) -> Result<()> {
        let on_disk = if self.direction.is_into_branch() {
            self.git.in_branch(file)
        } else {
            self.git.in_workspace(file)
        };
        // In whole seconds, which is all that most builds of git compare.
        let written_ns = std::fs::metadata(on_disk).map_or(0, |it| nanoseconds(it.mtime(), 0));
        let (mut base, mut source, mut rest) = (all.base.unwrap_or_default(), all.source, all.target);
        let (mut merged, mut changed) = (Vec::with_capacity(rest.len()), Vec::new());
        while let Some(path) = [base, source, rest].iter().filter_map(|it| Some(&it.first()?.path[..])).min()
        {
            let entry = Three {
                base: Some(take(&mut base, path)),
                source: take(&mut source, path),
                target: take(&mut rest, path),
            };
            if !entry.is_pending() {
                // The new index is younger, so git would no longer doubt these by itself.
                let stat =
                    |it: &Staged| if it.stat.is_racy(written_ns) { it.stat.smudged() } else { it.stat };
                merged.extend(entry.target.iter().map(|it| Staged { stat: stat(it), ..it.clone() }));
                continue;
            }
            let both = if entry.target_changed() { self.merge_entry(file, &entry)? } else { None };
            if both.is_none() && entry.target_changed() && !overrules {
                let why = format_args!(
                    "both sides have staged or committed {}, with changes that conflict",
                    show(as_path(path))
                );
                self.conflict(file, why);
            }
            for entry in both.as_ref().map_or(entry.source, std::slice::from_ref) {
                self.admit(file, entry);
                merged.push(Staged { stat: Stat::default(), ..entry.clone() });
            }
            changed.push(path);
        }
        // In the middle of a merge, git itself stages a file and a directory under one name.
        let is_new_clash = |it: &[u8]| has(&merged, it) && clashes(&merged, it) && !clashes(all.source, it);
        match changed.iter().find(|it| is_new_clash(it)) {
            Some(_) if overrules => {
                return self.merge_entries(file, Three { base: Some(all.target), ..all }, target, false);
            }
            Some(path) => {
                self.conflict(
                    file,
                    format_args!("{} is staged beside a file or directory in its way", show(as_path(path))),
                );
            }
            None if changed.is_empty() => {}
            None => _ = self.writes.insert(file.into(), Some(target.write(&merged, &changed))),
        }
        Ok(())
    }

    /// Merges the content, mode and flags of an entry that both sides changed. `None` if they conflict.
    fn merge_entry(&mut self, file: &Path, entry: &Three<&[Staged]>) -> Result<Option<Staged>> {
        let Three { base: Some([base]), source: [source], target: [target] } = *entry else {
            return Ok(None);
        };
        let entry = Three { base: Some(base), source, target };
        let (modes, flags, ids) = (entry.map(|it| it.mode), entry.map(|it| it.flags), entry.map(|it| &it.id));
        let (Some(&mode), Some(&flags)) = (modes.merged(), flags.merged()) else { return Ok(None) };
        let is_file = |it: &Staged| it.mode >> 12 == 0o10 && it.stage() == 0;
        let id = match ids.merged() {
            Some(id) => Some(id.to_vec()),
            None if matches!(self.direction, Direction::Follow | Direction::Rewind { .. })
                || ![base, source, target].into_iter().all(is_file) =>
            {
                None
            }
            None => {
                let ids = [target, base, source].map(|it| hex::encode(&it.id));
                let id = self.scratch(&ids[0])?.merge_blobs(&ids)?;
                self.needed.extend(id.clone().map(|id| (id, file.into())));
                id.and_then(|id| {
                    (0..id.len()).step_by(2).map(|at| u8::from_str_radix(&id[at..at + 2], 16).ok()).collect()
                })
            }
        };
        Ok(id.map(|id| Staged { id, mode, flags, ..target.clone() }))
    }

    /// Checks an entry that is new to the target.
    fn admit(&mut self, file: &Path, entry: &Staged) {
        if leaves_work_tree(&entry.path) {
            self.refuse(
                file,
                format_args!("it stages {}, which git forbids", show(as_path(&entry.path))),
                BY_HAND,
            );
        } else if entry.needs_object() {
            self.bring(&hex::encode(&entry.id), file);
        }
    }
}

//! Merges reflogs by entry, and with them the stash, which is a reflog.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use execd_proto::Result;

use super::checkout::Checkout;
use super::layout::{Part, place};
use super::moves::crossing_name;
use super::refs::Value;
use super::sides::Three;
use super::{Direction, Repository};
use crate::git::is_object_id;

/// One line: the ref's old and new values, then who moved it, when and why.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Entry<'a> {
    /// `None` once the entry has another one before it.
    old: Option<&'a str>,
    new: &'a str,
    rest: &'a [u8],
}

pub(super) fn parse(log: &Option<Vec<u8>>) -> Vec<Entry<'_>> {
    let lines = log.as_deref().unwrap_or_default().split(|byte| *byte == b'\n');
    let entries = lines.filter_map(|line| {
        let mut words = line.splitn(3, |byte| *byte == b' ');
        let mut id = || str::from_utf8(words.next().filter(|it| is_object_id(it))?).ok();
        Some(Entry { old: Some(id()?), new: id()?, rest: words.next()? })
    });
    entries.collect()
}

/// Git warns of a gap where an entry does not start from the one before it.
pub(super) fn write(entries: &[Entry]) -> Vec<u8> {
    let (mut log, mut previous) = (Vec::new(), None);
    for Entry { old, new, rest } in entries {
        let none = "0".repeat(new.len());
        log.extend(format!("{} {new} ", old.or(previous).unwrap_or(&none)).bytes());
        log.extend(rest.iter().chain(b"\n"));
        previous = Some(*new);
    }
    log
}

/// The workspace's entries, and those that the branch added. With `drops`, those that the branch removed are left out.
pub(super) fn combine<'a>(
    logs: &Three<Vec<Entry<'a>>>,
    direction: Direction,
    drops: bool,
) -> [Vec<Entry<'a>>; 2] {
    // The same entry can recur within a second, so each is numbered among its equals.
    let numbered = logs.map(|log| {
        let mut seen = HashMap::new();
        let number = |it: &Entry<'a>| {
            (
                it.new,
                it.rest,
                *seen.entry((it.new, it.rest)).and_modify(|count| *count += 1).or_insert(0usize),
            )
        };
        log.iter().map(number).collect::<Vec<_>>()
    });
    let sets = numbered.map(|log| log.iter().collect::<BTreeSet<_>>());
    let is_old = |key| sets.base.as_ref().is_some_and(|it| it.contains(key));
    let ((ours, theirs), (our_keys, their_keys)) = (logs.by_owner(direction), numbered.by_owner(direction));
    let (in_ours, in_theirs) = sets.by_owner(direction);
    let (mut kept, mut has_gap) = (Vec::new(), false);
    for (entry, key) in theirs.iter().zip(their_keys) {
        let is_dropped = drops && is_old(key) && !in_ours.contains(key);
        kept.extend((!is_dropped).then_some(Entry { old: entry.old.filter(|_| !has_gap), ..*entry }));
        has_gap = is_dropped;
    }
    let added = ours.iter().zip(our_keys).filter(|(_, key)| !is_old(key) && !in_theirs.contains(key));
    [kept, added.map(|(entry, _)| Entry { old: None, ..*entry }).collect()]
}

fn log_of(path: &Path) -> Option<PathBuf> {
    Some(place(path)?.dir.join("logs").join(crossing_name(path)?))
}

impl Repository<'_> {
    /// Keeps each stash that neither side dropped, with the branch's new ones on top.
    pub(super) fn merge_stash(&mut self) -> Result<()> {
        let (path, log) = (self.common.join("refs/stash"), self.common.join("logs/refs/stash"));
        if !self.sides.is_changed(&log) {
            return Ok(());
        }
        let (value, files) = (self.refs.get(&path)?, self.sides.read(&log)?);
        let logs = files.map(parse);
        let top = |log: &[Entry]| log.last().map(|it| Value::Id(it.new.into()));
        let tops = logs.map(|it| top(it));
        // A stash whose log has expired is a ref like any other.
        if logs.base.is_none() || (tops.source, tops.target) != (value.source, value.target) {
            return Ok(());
        }
        let [kept, added] = combine(&logs, self.direction, true);
        added.iter().for_each(|it| self.bring(it.new, &path));
        let entries = [kept, added].concat();
        self.decided.insert(path, top(&entries));
        let merged = (!entries.is_empty()).then(|| write(&entries));
        self.changed.retain(|(it, _)| *it != log);
        self.writes.extend((merged != files.target).then_some((log, merged)));
        Ok(())
    }

    pub(super) fn merge_reflogs(&mut self, checkouts: &[Checkout]) -> Result<()> {
        let logged = |log: &Path| Some(place(log)?.dir.join(crossing_name(log)?));
        let mut paths: BTreeSet<_> = self.changed_in(Part::Reflog).into_iter().filter_map(logged).collect();
        paths.extend(self.decided.keys().filter(|it| !it.ends_with("refs/stash")).cloned());
        paths.extend(checkouts.iter().filter(|_| !self.decided.is_empty()).map(Checkout::head_path));
        let mut all = Vec::new();
        for (path, log) in paths.into_iter().filter_map(|path| log_of(&path).map(|log| (path, log))) {
            all.push((path, self.sides.read(&log)?, log));
        }
        // Entries that expire on one side stay on the other, but an undo takes back what its commit logged.
        let (direction, drops) = (self.direction, self.direction.goes_back());
        let combined: Vec<_> =
            all.iter().map(|(_, files, _)| combine(&files.map(parse), direction, drops)).collect();
        let wanted = combined.iter().flat_map(|[_, added]| added).map(|it| it.new.to_owned()).collect();
        let intact = self.intact(wanted)?;
        let line =
            format!("execd <execd> {} +0000\texecd: merge between a branch and its workspace", self.now);
        for ((path, files, log), [mut entries, mut added]) in all.iter().zip(combined) {
            let (old, value) = (self.refs.get(path)?.target, self.merged_ref(path)?);
            if value.is_none() {
                self.writes.extend((old.is_some() && files.target.is_some()).then(|| (log.clone(), None)));
                continue;
            }
            added.retain(|it| intact.contains(it.new));
            added.iter().for_each(|it| self.bring(it.new, log));
            entries.extend(added);
            let old = self.refs.resolve(old, |it| Ok(self.refs.get(it)?.target))?;
            let new = self.refs.resolve(value, |it| self.merged_ref(it))?;
            let before = write(&parse(&files.target));
            if let Some(new) = new.as_deref().filter(|new| entries.last().is_some_and(|it| it.new != *new))
                && direction != Direction::Follow
                && (Some(new) != old.as_deref() || write(&entries) != before)
            {
                entries.push(Entry { old: None, new, rest: line.as_bytes() });
            }
            let after = write(&entries);
            self.writes.extend((after != before).then(|| (log.clone(), Some(after))));
        }
        Ok(())
    }
}

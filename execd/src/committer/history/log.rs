//! The file `log`, and what its records come to. docs/architecture.md has the format.
//!
//! A record is appended once the contents that it names are in the store, and only then takes effect in memory.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use execd_proto::Message;
use execd_proto::step::Kind;
use execd_tree::path::{as_path, to_bytes};
use execd_tree::snapshot::FileState;
use execd_tree::{Meta, Root, modified_at};
use rustix::fs::{self, AtFlags, OFlags};

use super::coverage::is_same;
use super::head::{Head, stored_size, weight};
use crate::committer::base::files::open_own;
use crate::committer::base::notes::{self, SLACK};
use crate::committer::view::now_ns;

const FILE: &str = "log";
const NEXT_FILE: &str = "log.new";
const MAGIC: &[u8] = b"execd history 1\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub(super) enum By {
    Agent = 0,
    Owner = 1,
    /// In steps that were merged.
    Both = 2,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Change {
    #[prost(bytes, tag = "1")]
    pub path: Vec<u8>,
    #[prost(message, optional, tag = "2")]
    pub before: Option<FileState>,
    #[prost(message, optional, tag = "3")]
    pub after: Option<FileState>,
    #[prost(enumeration = "By", tag = "4")]
    pub by: i32,
}

/// The fields up to `checkpoint` are those of [`execd_proto::Step`].
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Step {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(enumeration = "Kind", tag = "2")]
    pub kind: i32,
    #[prost(string, tag = "3")]
    pub action: String,
    #[prost(string, tag = "4")]
    pub subject: String,
    #[prost(string, tag = "5")]
    pub ending: String,
    #[prost(int64, tag = "6")]
    pub time_ms: i64,
    #[prost(bool, tag = "7")]
    pub used_network: bool,
    #[prost(string, tag = "8")]
    pub checkpoint: String,
    /// Counts up, and is never used again.
    #[prost(uint64, tag = "9")]
    pub number: u64,
    /// Sorted by path. An open rewind has what it means to write.
    #[prost(message, repeated, tag = "10")]
    pub changes: Vec<Change>,
    /// What the branch's base held after this step, where it moved before the next.
    #[prost(message, repeated, tag = "11")]
    pub base: Vec<notes::Record>,
    /// The number of the first step that was recorded after this one's action began.
    #[prost(uint64, optional, tag = "12")]
    pub began: Option<u64>,
}

/// Its fields take effect in this order.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Record {
    /// The id of a step that is no longer open.
    #[prost(string, optional, tag = "1")]
    pub closed: Option<String>,
    #[prost(message, optional, tag = "2")]
    pub step: Option<Step>,
    /// What is now at these paths, through no step.
    #[prost(message, repeated, tag = "3")]
    pub seen: Vec<Change>,
    /// More of the last step's `base`.
    #[prost(message, repeated, tag = "4")]
    pub base: Vec<notes::Record>,
    #[prost(message, optional, tag = "5")]
    pub opened: Option<Step>,
    #[prost(bytes, repeated, tag = "6")]
    pub dropped: Vec<Vec<u8>>,
}

/// What the budget bounds.
#[derive(Default)]
pub(super) struct Usage {
    /// The first bytes of each content's key.
    counted: HashSet<u64>,
    pub bytes: u64,
    pub changes: u64,
}

pub(super) struct Log {
    file: File,
    length: u64,
    rewrite_at: u64,
    /// The file's mtime when it was opened.
    pub written_ns: i64,
    /// Oldest first.
    pub steps: Vec<Step>,
    /// Those that have begun and not ended.
    pub open: Vec<Step>,
    pub head: Head,
    /// Never captured, with all beneath them.
    pub dropped: BTreeSet<PathBuf>,
    pub usage: Usage,
}

impl Change {
    pub fn seen(path: &Path, state: Option<FileState>) -> Self {
        Self { path: to_bytes(path), after: state, ..Self::default() }
    }

    pub fn path(&self) -> &Path {
        as_path(&self.path)
    }

    /// Whether more than a time has changed.
    pub fn shows(&self) -> bool {
        !is_same(self.before.as_ref(), self.after.as_ref())
    }
}

impl Step {
    fn states(&self) -> impl Iterator<Item = &FileState> {
        let changed = self.changes.iter().flat_map(|it| it.before.iter().chain(&it.after));
        changed.chain(self.base.iter().flat_map(|it| &it.was))
    }
}

/// One change for each path that these steps changed, from before the first to after the last.
pub(super) fn sum<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Vec<Change> {
    let mut sums = BTreeMap::<&Path, Change>::new();
    for change in steps.into_iter().flat_map(|it| &it.changes) {
        let add = |sum: &mut Change| {
            sum.by = if sum.by == change.by { sum.by } else { By::Both.into() };
            sum.after.clone_from(&change.after);
        };
        sums.entry(change.path()).and_modify(add).or_insert_with(|| change.clone());
    }
    sums.into_values().filter(|it| it.before.is_some() || it.after.is_some()).collect()
}

impl Usage {
    fn count<'a>(&mut self, states: impl IntoIterator<Item = &'a FileState>) {
        for state in states {
            let key = state.content.first_chunk().filter(|_| state.is_file());
            if key.is_some_and(|key| self.counted.insert(u64::from_le_bytes(*key))) {
                self.bytes += stored_size(Some(state));
            }
        }
    }

    fn count_step(&mut self, step: &Step) {
        self.count(step.states());
        self.changes += step.changes.iter().map(|it| weight(it.path())).sum::<u64>() + step.base.len() as u64;
    }
}

impl Log {
    /// Reads up to the first incomplete record.
    pub fn open(dir: &Root, is_of_branch: bool) -> io::Result<Self> {
        let (mut file, mut stored) = (open_own(dir, FILE, OFlags::empty())?, Vec::new());
        let written_ns = Meta::of(&file)?.modified_ns;
        file.read_to_end(&mut stored)?;
        if stored.len() < MAGIC.len() && MAGIC.starts_with(&stored) {
            stored = MAGIC.into();
            file.write_all_at(MAGIC, 0)?;
        }
        let why = "the history is not of version 1; use the execd that wrote it";
        let mut rest = stored.strip_prefix(MAGIC).ok_or_else(|| io::Error::other(why))?;
        let (steps, open, dropped, usage) = Default::default();
        let head = Head::new(is_of_branch);
        let mut log = Self { file, length: 0, rewrite_at: 0, written_ns, steps, open, head, dropped, usage };
        loop {
            log.length = (stored.len() - rest.len()) as u64;
            match Record::decode_length_delimited(&mut rest) {
                Ok(record) if record != Record::default() => log.take(record),
                _ => break,
            }
        }
        // About twice what a rewrite would leave.
        log.rewrite_at = 512 * (log.head.paths + log.usage.changes + log.steps.len() as u64) + SLACK;
        if log.length < stored.len() as u64 {
            log.file.set_len(log.length)?;
        }
        Ok(log)
    }

    /// Gives the log in `dir` the present time.
    pub fn touch(dir: &Root) {
        let _ = fs::utimensat(dir, FILE, &modified_at(now_ns()), AtFlags::SYMLINK_NOFOLLOW);
    }

    pub fn append(&mut self, record: Record) -> io::Result<()> {
        if record == Record::default() {
            return Ok(());
        }
        let bytes = record.encode_length_delimited_to_vec();
        // A part of it that stayed would follow the next record, if that is shorter.
        self.file.write_all_at(&bytes, self.length).inspect_err(|_| _ = self.file.set_len(self.length))?;
        self.length += bytes.len() as u64;
        self.take(record);
        Ok(())
    }

    fn take(&mut self, Record { closed, step, seen, base, opened, dropped }: Record) {
        self.open.retain(|it| Some(&it.id) != closed.as_ref());
        if let Some(step) = step {
            step.changes.iter().for_each(|it| self.head.set(it.path(), it.after.clone()));
            self.usage.count_step(&step);
            self.steps.push(step);
        }
        self.usage.count(seen.iter().flat_map(|it| &it.after));
        seen.into_iter().for_each(|it| self.head.set(as_path(&it.path), it.after));
        if let Some(last) = self.steps.last_mut() {
            self.usage.count(base.iter().flat_map(|it| &it.was));
            self.usage.changes += base.len() as u64;
            last.base.extend(base);
        }
        self.open.extend(opened);
        self.dropped.extend(dropped.iter().map(|it| as_path(it).into()));
    }

    pub fn is_long(&self) -> bool {
        self.length > self.rewrite_at
    }

    /// Every state whose content is still needed.
    pub fn states(&self) -> impl Iterator<Item = &FileState> {
        self.head.states().chain(self.steps.iter().flat_map(Step::states))
    }

    /// Call it after taking anything out.
    pub fn recount(&mut self) {
        let mut usage = Usage::default();
        usage.count(self.head.states());
        self.steps.iter().for_each(|step| usage.count_step(step));
        self.usage = usage;
    }

    /// Replaces the file with one that says what is in memory. If that fails, the old one stays in use.
    pub fn rewrite(&mut self, dir: &Root) -> io::Result<()> {
        let mut out = io::BufWriter::new(open_own(dir, NEXT_FILE, OFlags::TRUNC)?);
        out.write_all(MAGIC)?;
        let steps = self.steps.iter().map(|it| Record { step: Some(it.clone()), ..Record::default() });
        let open = self.open.iter().map(|it| Record { opened: Some(it.clone()), ..Record::default() });
        // The steps need not have had the last word on a path that the head now lacks.
        let changed = self.steps.iter().flat_map(|it| &it.changes).filter(|it| it.after.is_some());
        let gone =
            changed.filter(|it| self.head.get(it.path()).is_none()).map(|it| Change::seen(it.path(), None));
        let seen = gone.chain(self.head.all().map(|(path, it)| Change::seen(&path, it.clone()))).collect();
        let last = Record {
            seen,
            dropped: self.dropped.iter().map(|it| to_bytes(it)).collect(),
            ..Record::default()
        };
        let mut records = steps.chain(open).chain([last]).filter(|it| *it != Record::default());
        records.try_for_each(|it| out.write_all(&it.encode_length_delimited_to_vec()))?;
        let file = out.into_inner()?;
        let length = file.metadata()?.len();
        fs::renameat(dir, NEXT_FILE, dir, FILE)?;
        (self.file, self.length, self.rewrite_at) = (file, length, 2 * length + SLACK);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_is_cut_anywhere_gives_its_whole_steps() {
        let dir = tempfile::tempdir().unwrap();
        let root = Root::open(dir.path()).unwrap();
        let (mut log, mut ends) = (Log::open(&root, false).unwrap(), Vec::new());
        for number in 1..=3 {
            let changes =
                vec![Change::seen("a".as_ref(), Some(FileState { size: number, ..FileState::default() }))];
            log.append(Record {
                step: Some(Step { number, changes, ..Step::default() }),
                ..Record::default()
            })
            .unwrap();
            ends.push(log.length);
        }
        let whole = std::fs::read(dir.path().join(FILE)).unwrap();
        for length in 0..=whole.len() {
            std::fs::write(dir.path().join(FILE), &whole[..length]).unwrap();
            let (log, count) =
                (Log::open(&root, false).unwrap(), ends.partition_point(|it| *it <= length as u64));
            let size = log.head.get("a".as_ref()).cloned().flatten().map_or(0, |it| it.size);
            assert_eq!((log.steps.len(), size), (count, count as u64));
        }
        std::fs::write(dir.path().join(FILE), "execd history 2\n").unwrap();
        assert!(Log::open(&root, false).is_err());
    }
}

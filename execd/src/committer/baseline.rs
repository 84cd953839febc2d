//! What the base held at each path when the branch first touched it. A conflict is a base that differs from this.
//!
//! Records are appended to the file `notes`, and never change. docs/architecture.md has the format.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, FileKind, Message, Result};
use execd_tree::path::{as_path, to_bytes};
use execd_tree::{Meta, Root, nanoseconds};
use rustix::fs::{self, AtFlags, Mode, OFlags, StatxFlags};

use super::compare::{Origin, may_have_changed};
use super::content::{self, FileState, Reader};
use super::view::{Budget, Pair, View, is_stable};

/// A larger file is recorded by inode, size and mtime, without a fingerprint.
pub(super) const MAX_HASHED_FILE: u64 = 16 << 20;
const HELD_INDEXES: usize = 256;

const FILE: &str = "notes";
const MAGIC: &[u8] = b"execd notes 1\n";

/// One path's origin, or the value of [`Baseline::since`].
#[derive(Clone, PartialEq, prost::Message)]
struct Record {
    #[prost(bytes, tag = "1")]
    path: Vec<u8>,
    #[prost(message, optional, tag = "2")]
    was: Option<FileState>,
    #[prost(bool, tag = "3")]
    unknown: bool,
    #[prost(int64, optional, tag = "4")]
    since: Option<i64>,
}

pub(super) struct Baseline {
    file: File,
    length: u64,
    unsaved: Vec<u8>,
    origins: HashMap<OsString, Origin>,
    budget: Budget,
    /// When the branch was first mounted. A remount must not advance it: a command may read a file before the remount,
    /// and write that stale content after it.
    pub since: i64,
    /// Directories that need not be read again until their counterpart in the upper layer changes.
    scanned: HashMap<PathBuf, ScannedDir>,
    /// The base's git indexes as they were at the start. Git replaces an index whole, so a descriptor keeps the
    /// old one, and it need be read only if the branch touches it.
    indexes: HashMap<PathBuf, (File, Meta)>,
}

struct ScannedDir {
    /// The upper directory's inode and change time.
    stamp: Option<(u64, i64)>,
    inner: Vec<PathBuf>,
}

impl Baseline {
    pub fn open(state: &Root, view: &View) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut file = File::from(fs::openat(state, FILE, flags, Mode::RUSR | Mode::WUSR)?);
        let mut stored = Vec::new();
        file.read_to_end(&mut stored)?;
        let (unsaved, origins, budget, scanned) = Default::default();
        let (since, indexes) = (i64::MAX, hold_indexes(view));
        let mut baseline = Self { file, length: 0, unsaved, origins, budget, since, scanned, indexes };
        match stored.strip_prefix(MAGIC) {
            Some(records) => baseline.length = (stored.len() - baseline.replay(records)) as u64,
            None if MAGIC.starts_with(&stored) => baseline.unsaved.extend(MAGIC),
            None => {
                return Err(io::Error::other(
                    "the branch's notes are not of version 1; use the execd that wrote them",
                ));
            }
        }
        baseline.file.set_len(baseline.length)?;
        if baseline.since == i64::MAX {
            baseline.since = view.mounted_ns;
            let record = Record { since: Some(baseline.since), ..Record::default() };
            baseline.unsaved.extend(record.encode_length_delimited_to_vec());
        }
        // A branch on a full disk can still be listed. The next save tries again.
        let _ = baseline.save();
        Ok(baseline)
    }

    /// Reads up to the first incomplete record, and returns the number of bytes left.
    fn replay(&mut self, mut records: &[u8]) -> usize {
        loop {
            let left = records.len();
            let Ok(record) = Record::decode_length_delimited(&mut records) else { return left };
            match record.since {
                Some(since) => self.since = since,
                None if record.path.is_empty() => return left,
                None => {
                    let _ = self.budget.spend(as_path(&record.path));
                    self.insert(record);
                }
            }
        }
    }

    fn insert(&mut self, Record { path, was, unknown, .. }: Record) {
        let origin = if unknown { Origin::Unknown } else { was.map_or(Origin::Absent, Origin::Was) };
        self.origins.insert(as_path(&path).into(), origin);
    }

    /// The recorded origin of a path. A path beneath a recorded non-directory is `Absent`, without a record of its own.
    pub fn get(&self, path: &Path) -> Option<&Origin> {
        let mut recorded =
            path.ancestors().enumerate().filter_map(|(up, it)| Some((up, self.origins.get(it.as_os_str())?)));
        match recorded.next()? {
            (0, origin) => Some(origin),
            (_, origin) if may_hold_entries(origin) => None,
            _ => Some(&Origin::Absent),
        }
    }

    /// A path's origin, which is recorded now if it has none.
    pub fn origin(&mut self, view: &View, reader: &Reader, pair: &Pair) -> Result<Origin> {
        if let Some(origin) = self.get(&pair.path) {
            return Ok(origin.clone());
        }
        self.budget.spend(&pair.path)?;
        let mut record =
            Record { path: to_bytes(&pair.path), was: self.held_index(&pair.path), ..Record::default() };
        if let (Some(base), None) = (pair.base, &record.was) {
            let mut was = FileState::from(base);
            record.unknown =
                may_have_changed(base, pair.branch, || born_ns(&view.base, &pair.path), self.since)
                    && !self.only_touched(view, reader, pair);
            // A deleted file is not read, so that deleting a large tree stays cheap.
            if !record.unknown
                && (base.kind == FileKind::Symlink || (pair.branch.is_some() && base.size <= MAX_HASHED_FILE))
            {
                reader.fill(&view.base, &pair.path, &mut was);
                // The file may have been written while it was read.
                record.unknown = was.has_content()
                    && view.base.look(&pair.path)?.map(|now| now.version()) != Some(base.version());
            }
            record.was = Some(was);
        }
        self.unsaved.extend(record.encode_length_delimited_to_vec());
        self.insert(record);
        Ok(self.origins[pair.path.as_os_str()].clone())
    }

    /// Whether only the ctime of the base's file has changed since the branch began, and the overlay copied the file up
    /// after that.
    fn only_touched(&self, view: &View, reader: &Reader, pair: &Pair) -> bool {
        let (Some(base), Some(branch), path) = (pair.base, pair.branch, &pair.path) else { return false };
        let content = |root: &Root, meta: Meta| {
            let mut state = FileState::from(meta);
            reader.fill(root, path, &mut state);
            Some(state.content).filter(|it| !it.is_empty())
        };
        (base.kind, base.mode, base.size) == (FileKind::File, branch.mode, branch.size)
            && base.modified_ns <= self.since
            && (1..=self.since).contains(&born_ns(&view.base, path))
            && born_ns(&view.upper, path) >= base.changed_ns
            && content(&view.base, base).is_some_and(|it| Some(it) == content(&view.upper, branch))
    }

    fn held_index(&mut self, path: &Path) -> Option<FileState> {
        let (file, meta) = self.indexes.remove(path)?;
        let content = content::of_file(&file, path, meta.size)?;
        (Meta::of(&file).ok()?.version() == meta.version()).then(|| FileState { content, ..meta.into() })
    }

    /// Records the origin of every path that the branch has touched since the last call.
    pub fn catch_up(&mut self, view: &View, reader: &Reader) -> Result<()> {
        let mut ahead = view.tops();
        while let Some(dir) = ahead.pop() {
            // An unreadable directory is skipped. Its entries are compared by their times later, and a scan reports the
            // error.
            let _ = self.scan(view, reader, dir, &mut ahead);
        }
        self.save()
    }

    fn scan(&mut self, view: &View, reader: &Reader, dir: PathBuf, ahead: &mut Vec<PathBuf>) -> Result<()> {
        let upper = view.upper.look(&dir)?.filter(Meta::is_dir);
        let stamp = upper.map(|upper| (upper.inode, upper.changed_ns));
        if let Some(scan) = self.scanned.get(&dir).filter(|scan| scan.stamp == stamp) {
            ahead.extend(scan.inner.iter().filter(|_| upper.is_some()).cloned());
            return Ok(());
        }
        let stable = upper.is_none_or(|upper| is_stable(upper.changed_ns));
        let mut inner = Vec::new();
        for pair in view.pairs(&dir, |path| self.get(path).is_none_or(may_hold_entries))? {
            if may_hold_entries(&self.origin(view, reader, &pair)?) && pair.base.is_some_and(|it| it.is_dir())
            {
                inner.push(pair.path);
            }
        }
        ahead.extend_from_slice(&inner);
        if stable {
            self.scanned.insert(dir, ScannedDir { stamp, inner });
        }
        Ok(())
    }

    /// Whether the branch made this directory before the base had one, so that it never saw the base's entries.
    pub fn made_first(&self, view: &View, dir: &Path) -> bool {
        match self.get(dir) {
            Some(Origin::Unknown) => (1..=born_ns(&view.base, dir)).contains(&born_ns(&view.upper, dir)),
            origin => origin.is_some_and(|origin| !may_hold_entries(origin)),
        }
    }

    pub fn save(&mut self) -> Result<()> {
        self.file.write_all_at(&self.unsaved, self.length).map_err(|error| {
            let message =
                format_args!("cannot record the branch's progress in execd's state directory: {error}");
            let next = "Free some space on that disk or tell the operator, then send this again.";
            Error::new(Code::Io, message, next)
        })?;
        self.length += std::mem::take(&mut self.unsaved).len() as u64;
        Ok(())
    }
}

fn may_hold_entries(origin: &Origin) -> bool {
    match origin {
        Origin::Absent => false,
        Origin::Was(was) => was.is_dir(),
        Origin::Unknown => true,
    }
}

/// When an entry was made, or zero if its file system does not say.
fn born_ns(root: &Root, path: &Path) -> i64 {
    root.open_resolved(path, OFlags::PATH | OFlags::NOFOLLOW)
        .and_then(|entry| fs::statx(entry, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME))
        .map_or(0, |it| nanoseconds(it.stx_btime.tv_sec, it.stx_btime.tv_nsec.into()))
}

fn hold_indexes(view: &View) -> HashMap<PathBuf, (File, Meta)> {
    let worktrees = view.base.children(".git/worktrees".as_ref()).unwrap_or_default();
    let paths =
        [".git".into()].into_iter().chain(worktrees).take(HELD_INDEXES).map(|dir: PathBuf| dir.join("index"));
    let hold = |path: PathBuf| {
        let file = view.base.open_to_read(&path).ok()?;
        let meta = Meta::of(&file).ok().filter(|meta| meta.kind == FileKind::File)?;
        // If the branch already has its own index, that was copied from an older version than this one.
        view.upper.look(&path).ok()?.is_none().then_some((path, (file, meta)))
    };
    paths.filter_map(hold).collect()
}

//! The file `notes`, which records how a branch's base differs from its snapshot. docs/architecture.md has the format.
//!
//! Records are appended, and a later one for a path replaces an earlier. Those that must hold only if a transaction
//! lands are written before it as a batch under its id, which is confirmed afterwards. If a crash comes between, the
//! journal's receipts tell.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use execd_proto::Message;
use execd_tree::Root;
use execd_tree::path::to_bytes;
use execd_tree::snapshot::{FileState, Origin};
use rustix::fs::{self, OFlags};

use super::files::open_own;

const FILE: &str = "notes";
const NEXT_FILE: &str = "notes.new";
const MAGIC: &[u8] = b"execd notes 1\n";
/// The file is rewritten once it has doubled and grown by this much.
pub(in crate::committer) const SLACK: u64 = 1 << 20;

/// One path's origin, unless one of the fields from `since` on says that it is something else.
#[derive(Clone, PartialEq, prost::Message)]
pub(in crate::committer) struct Record {
    #[prost(bytes, tag = "1")]
    pub path: Vec<u8>,
    #[prost(message, optional, tag = "2")]
    pub was: Option<FileState>,
    #[prost(bool, tag = "3")]
    pub unknown: bool,
    /// When the branch last saw all of the live layer.
    #[prost(int64, optional, tag = "4")]
    pub since: Option<i64>,
    /// Whether the path is the top of a live tree.
    #[prost(bool, optional, tag = "5")]
    pub live: Option<bool>,
    /// The path is a live directory whose entries all have records.
    #[prost(bool, tag = "6")]
    pub complete: bool,
    /// An update has left conflict markers in the branch.
    #[prost(bool, tag = "7")]
    pub marked: bool,
    /// Starts a batch, or with an empty id confirms it.
    #[prost(string, optional, tag = "8")]
    batch: Option<String>,
}

impl Record {
    pub fn at(path: &Path) -> Self {
        Self { path: to_bytes(path), ..Self::default() }
    }

    pub fn of(path: &Path, origin: Origin) -> Self {
        match origin {
            Origin::Was(was) => Self { was: Some(was), ..Self::at(path) },
            origin => Self { unknown: origin == Origin::Unknown, ..Self::at(path) },
        }
    }

    pub fn of_live_tree(path: &Path, is_live: bool) -> Self {
        Self { live: Some(is_live), ..Self::at(path) }
    }

    pub fn complete(path: &Path) -> Self {
        Self { complete: true, ..Self::at(path) }
    }

    pub fn seen(ns: i64) -> Self {
        Self { since: Some(ns), ..Self::default() }
    }

    pub fn marked() -> Self {
        Self { marked: true, ..Self::default() }
    }

    fn of_batch(id: &str) -> Self {
        Self { batch: Some(id.into()), ..Self::default() }
    }

    pub fn is_origin(&self) -> bool {
        self.since.is_none() && self.live.is_none() && !self.complete && !self.marked
    }

    pub fn into_origin(self) -> Origin {
        if self.unknown { Origin::Unknown } else { self.was.into() }
    }
}

pub(in crate::committer) struct Notes {
    file: File,
    /// Up to the last record that holds.
    length: u64,
    rewrite_at: u64,
    unsaved: Vec<u8>,
    /// The length of the batch that follows, if it is not yet confirmed.
    proposed: u64,
}

impl Notes {
    /// Reads up to the first incomplete record. `has_landed` tells of a transaction's id.
    pub fn open(dir: &Root, has_landed: impl Fn(&str) -> bool) -> io::Result<(Self, Vec<Record>)> {
        let (mut file, mut stored) = (open_own(dir, FILE, OFlags::empty())?, Vec::new());
        file.read_to_end(&mut stored)?;
        let (mut records, mut unsaved, mut length, mut batch) = (Vec::new(), Vec::new(), 0, None);
        match stored.strip_prefix(MAGIC) {
            Some(mut rest) => loop {
                length = stored.len() - rest.len();
                match Record::decode_length_delimited(&mut rest) {
                    Ok(Record { batch: Some(id), .. }) => {
                        batch = (!id.is_empty()).then_some((id, records.len(), length));
                    }
                    Ok(record) if record != Record::default() => records.push(record),
                    _ => break,
                }
            },
            None if MAGIC.starts_with(&stored) => unsaved.extend(MAGIC),
            None => {
                let why = "the branch's notes are not of version 1; use the execd that wrote them";
                return Err(io::Error::other(why));
            }
        }
        match batch {
            Some((id, ..)) if has_landed(&id) => unsaved = encode([&Record::of_batch("")]),
            Some((_, count, start)) => (_, length) = (records.truncate(count), start),
            None => {}
        }
        let length = length as u64;
        file.set_len(length)?;
        // What the records come to is not known here, so a long file is rewritten at the first chance.
        Ok((Self { file, length, rewrite_at: 16 * SLACK, unsaved, proposed: 0 }, records))
    }

    /// It is written by the next [`Self::save`].
    pub fn add(&mut self, record: &Record) {
        self.unsaved.extend(record.encode_length_delimited_to_vec());
    }

    /// Writes what was added, in the place of any batch that was not confirmed.
    pub fn save(&mut self) -> io::Result<()> {
        if self.proposed > 0 {
            self.file.set_len(self.length)?;
            self.proposed = 0;
        }
        self.file.write_all_at(&self.unsaved, self.length)?;
        self.length += std::mem::take(&mut self.unsaved).len() as u64;
        Ok(())
    }

    /// Writes a batch that holds only if the transaction `id` lands.
    pub fn propose(&mut self, id: &str, records: &[Record]) -> io::Result<()> {
        self.save()?;
        let bytes = encode([&Record::of_batch(id)].into_iter().chain(records));
        self.proposed = bytes.len() as u64;
        self.file.write_all_at(&bytes, self.length)
    }

    pub fn confirm(&mut self) {
        self.length += std::mem::take(&mut self.proposed);
        self.add(&Record::of_batch(""));
    }

    pub fn is_long(&self) -> bool {
        self.length > self.rewrite_at
    }

    /// Replaces the file with one that has only these records. If that fails, the old one stays in use.
    pub fn rewrite(&mut self, dir: &Root, records: &[Record]) -> io::Result<()> {
        let (mut file, bytes) =
            (open_own(dir, NEXT_FILE, OFlags::TRUNC)?, [MAGIC, &encode(records)].concat());
        file.write_all(&bytes)?;
        fs::renameat(dir, NEXT_FILE, dir, FILE)?;
        let length = bytes.len() as u64;
        *self = Self { file, length, rewrite_at: 2 * length + SLACK, unsaved: Vec::new(), proposed: 0 };
        Ok(())
    }
}

fn encode<'a>(records: impl IntoIterator<Item = &'a Record>) -> Vec<u8> {
    records.into_iter().flat_map(Message::encode_length_delimited_to_vec).collect()
}

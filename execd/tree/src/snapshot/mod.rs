//! Remembering a tree: what was at each path, and what the files held.
//!
//! A [`Snapshot`] lists the [`FileState`] of each path, and a [`Store`] keeps contents by their fingerprints. [`merge`]
//! says what becomes of one path when two trees have changed since their common [`Origin`].

mod merge;
mod state;
mod store;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use prost::Message;

pub use self::merge::{Origin, Pick, Verdict, merge};
pub use self::state::{FileState, Stamp};
pub use self::store::{Store, on_disk};
use crate::data::read_range;
use crate::path::{as_path, split, to_bytes};

const MAGIC: &[u8] = b"execd snapshot 1\n";

/// A file that describes a tree. Only its index is held in memory, and a directory is read when it is asked for.
pub struct Snapshot {
    file: File,
    dirs: HashMap<OsString, Range<u64>>,
    /// The paths that were left out, with all beneath them.
    pub left_out: BTreeSet<PathBuf>,
    /// How many paths it has.
    pub paths: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Index {
    /// The directories that have entries, in the order in which their [`Listing`]s follow.
    #[prost(bytes, repeated, tag = "1")]
    dirs: Vec<Vec<u8>>,
    #[prost(uint64, repeated, tag = "2")]
    lengths: Vec<u64>,
    #[prost(bytes, repeated, tag = "3")]
    left_out: Vec<Vec<u8>>,
    #[prost(uint64, tag = "4")]
    paths: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Listing {
    #[prost(bytes, repeated, tag = "1")]
    names: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "2")]
    states: Vec<FileState>,
}

impl Snapshot {
    /// Writes a snapshot to an empty file.
    pub fn write(
        mut file: &File,
        entries: impl IntoIterator<Item = (PathBuf, FileState)>,
        left_out: &[PathBuf],
    ) -> io::Result<()> {
        let mut listings = BTreeMap::<_, Listing>::new();
        for (path, state) in entries {
            let (dir, name) = split(&path);
            let listing = listings.entry(to_bytes(dir)).or_default();
            listing.names.push(name.as_encoded_bytes().into());
            listing.states.push(state);
        }
        let index = Index {
            dirs: listings.keys().cloned().collect(),
            lengths: listings.values().map(|it| it.encoded_len() as u64).collect(),
            left_out: left_out.iter().map(|it| to_bytes(it)).collect(),
            paths: listings.values().map(|it| it.names.len() as u64).sum(),
        };
        let mut bytes = [MAGIC, &(index.encoded_len() as u32).to_le_bytes(), &index.encode_to_vec()].concat();
        listings.values().try_for_each(|it| it.encode(&mut bytes))?;
        file.write_all(&bytes)
    }

    /// Reads a snapshot's index.
    pub fn open(file: File) -> io::Result<Self> {
        let (start, size) = (MAGIC.len() as u64 + 4, file.metadata()?.len());
        let head = read_range(&file, 0, start)?;
        let length = head.strip_prefix(MAGIC).and_then(|it| it.try_into().ok()).map(u32::from_le_bytes);
        let mut end = start + u64::from(length.ok_or_else(damaged)?);
        let index = Index::decode(&read_range(&file, start, end.min(size) - start)?[..])?;
        let place = |(dir, length): (Vec<u8>, u64)| {
            let start = end;
            end = end.saturating_add(length);
            (OsString::from_vec(dir), start..end)
        };
        let dirs = index.dirs.into_iter().zip(index.lengths).map(place).collect();
        let left_out = index.left_out.iter().map(|it| as_path(it).into()).collect();
        if end == size { Ok(Self { file, dirs, left_out, paths: index.paths }) } else { Err(damaged()) }
    }

    /// The directories that have entries.
    pub fn directories(&self) -> impl Iterator<Item = &OsStr> {
        self.dirs.keys().map(OsString::as_os_str)
    }

    /// The entries of a directory.
    pub fn children(&self, dir: &Path) -> io::Result<BTreeMap<OsString, FileState>> {
        let Some(place) = self.dirs.get(dir.as_os_str()) else { return Ok(BTreeMap::new()) };
        let listing = Listing::decode(&read_range(&self.file, place.start, place.end - place.start)?[..])?;
        Ok(listing.names.into_iter().map(OsString::from_vec).zip(listing.states).collect())
    }
}

fn damaged() -> io::Error {
    io::Error::other("the snapshot is damaged, or of another version")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_is_read_whole_or_not_at_all() {
        let (file, state) =
            (tempfile::tempfile().unwrap(), |size| FileState { size, ..FileState::default() });
        let entries = [("a", 1), ("a/b", 2), ("c", 3)].map(|(path, size)| (path.into(), state(size)));
        Snapshot::write(&file, entries, &["d/e".into()]).unwrap();
        let snapshot = Snapshot::open(file.try_clone().unwrap()).unwrap();
        let children = |dir: &str| Vec::from_iter(snapshot.children(dir.as_ref()).unwrap());
        assert_eq!(children(""), [("a".into(), state(1)), ("c".into(), state(3))]);
        assert_eq!((children("a"), children("c")), (vec![("b".into(), state(2))], vec![]));
        assert_eq!((snapshot.paths, &snapshot.left_out), (3, &["d/e".into()].into()));
        for length in (0..file.metadata().unwrap().len()).rev() {
            file.set_len(length).unwrap();
            assert!(Snapshot::open(file.try_clone().unwrap()).is_err(), "{length}");
        }
    }
}

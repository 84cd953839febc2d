//! What is at a path, in a form that can be compared and stored.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Mutex;

use execd_proto::FileKind;
use execd_tree::data::{fingerprint, read_range};
use execd_tree::parallel::lock;
use execd_tree::{MODE_BITS, Meta, Root};

use super::view::{MAX_PATHS, is_stable};
use crate::git::index;

/// The metadata and content of one entry. It is stored in the baseline and the undo data, so its tags are fixed.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct FileState {
    #[prost(enumeration = "FileKind", tag = "1")]
    pub kind: i32,
    /// Without set-id bits, which are never committed.
    #[prost(uint32, tag = "2")]
    pub mode: u32,
    #[prost(uint64, tag = "3")]
    pub size: u64,
    #[prost(int64, tag = "4")]
    pub modified_ns: i64,
    #[prost(int64, tag = "5")]
    pub changed_ns: i64,
    #[prost(uint64, tag = "6")]
    pub inode: u64,
    /// A file's fingerprint or a symlink's target. Empty if it was not read.
    #[prost(bytes, tag = "7")]
    pub content: Vec<u8>,
    /// The group that a copy must have. `None` leaves it to the kernel.
    #[prost(uint32, optional, tag = "8")]
    pub group: Option<u32>,
}

impl From<Meta> for FileState {
    fn from(Meta { kind, mode, size, modified_ns, changed_ns, inode, gid, .. }: Meta) -> Self {
        let (kind, mode) = (kind.into(), mode & MODE_BITS);
        Self { kind, mode, size, modified_ns, changed_ns, inode, content: Vec::new(), group: Some(gid) }
    }
}

impl FileState {
    pub fn is_dir(&self) -> bool {
        self.kind() == FileKind::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind() == FileKind::File
    }

    pub fn has_content(&self) -> bool {
        matches!(self.kind(), FileKind::File | FileKind::Symlink)
    }

    /// Any change to the entry changes its stamp.
    pub fn stamp(&self) -> Stamp {
        (self.inode, self.size, self.modified_ns, self.changed_ns)
    }

    /// Whether the two could have the same content, which only reading them can tell.
    pub fn may_match(&self, other: &Self, path: &Path) -> bool {
        self.kind == other.kind && (self.size == other.size || index::is_index(path))
    }
}

type Stamp = (u64, u64, i64, i64);

/// Reads contents, and caches them by path and stamp so that a second scan of a large branch is quick.
#[derive(Default)]
pub(super) struct Reader(Mutex<HashMap<(blake3::Hash, Stamp), Vec<u8>>>);

impl Reader {
    /// Fills in `state.content`. It stays empty if the file cannot be read, and empty content never compares equal.
    pub fn fill(&self, root: &Root, path: &Path, state: &mut FileState) {
        if !state.content.is_empty() {
            return;
        }
        if state.kind() == FileKind::Symlink {
            state.content = root.read_link(path).unwrap_or_default();
        }
        if !state.is_file() {
            return;
        }
        // The key includes the root, since files on two file systems can have the same stamp.
        let key = blake3::Hasher::new()
            .update(&std::ptr::from_ref(root).addr().to_le_bytes())
            .update(path.as_os_str().as_encoded_bytes())
            .finalize();
        if let Some(known) = lock(&self.0).get(&(key, state.stamp())) {
            return state.content.clone_from(known);
        }
        let (stable, file) = (is_stable(state.changed_ns), root.open_to_read(path).ok());
        state.content = file.and_then(|file| of_file(&file, path, state.size)).unwrap_or_default();
        let mut known = lock(&self.0);
        if known.len() == MAX_PATHS {
            known.clear();
        }
        if stable && !state.content.is_empty() {
            known.insert((key, state.stamp()), state.content.clone());
        }
    }
}

/// The fingerprint of a file. A git index's leaves out the stat data that `git status` refreshes.
pub(super) fn of_file(file: &File, path: &Path, size: u64) -> Option<Vec<u8>> {
    let is_index = index::is_index(path) && size <= index::MAX_INDEX;
    let staged = is_index.then(|| index::fingerprint(&read_range(file, 0, size).ok()?)).flatten();
    Some(staged.or_else(|| fingerprint(file, size, None).ok())?.as_bytes().into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn an_index_is_known_by_what_it_stages_up_to_the_limit() {
        let empty = index::fingerprint(&[&b"DIRC\0\0\0\x02"[..], &[0; 24]].concat()).unwrap();
        for (size, is_known) in [(index::MAX_INDEX, true), (index::MAX_INDEX + 1, false)] {
            // No entry, one cache that fills the file, and the checksum.
            let (file, cache) = (tempfile::tempfile().unwrap(), (size as u32 - 40).to_be_bytes());
            file.write_all_at(&[&b"DIRC\0\0\0\x02\0\0\0\0TREE"[..], &cache].concat(), 0).unwrap();
            file.set_len(size).unwrap();
            assert_eq!(of_file(&file, ".git/index".as_ref(), size).unwrap() == empty.as_bytes(), is_known);
        }
    }
}

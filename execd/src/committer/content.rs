//! Reading what files hold, so that they can be compared.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use execd_proto::FileKind;
use execd_tree::Root;
use execd_tree::data::{fingerprint, read_range};
use execd_tree::parallel::lock;
pub(super) use execd_tree::snapshot::FileState;
use execd_tree::snapshot::{Stamp, Store};

use super::view::{MAX_PATHS, is_stable};
use crate::git::index;

/// Where a file's content is.
pub(super) type Location = (Arc<Root>, PathBuf);

/// Reads contents, and caches them by path and stamp so that a second scan of a large branch is quick.
#[derive(Default)]
pub(super) struct Reader(Mutex<HashMap<(blake3::Hash, Stamp), Vec<u8>>>);

impl Reader {
    /// Fills in `state.content`. It stays empty if the file cannot be read.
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

/// Whether two entries could have the same content, which only reading them can tell.
pub(super) fn may_match(one: &FileState, other: Option<&FileState>, path: &Path) -> bool {
    // An export has no size for a symlink.
    let has_size = one.is_file() && !index::is_index(path);
    other.is_some_and(|other| one.kind == other.kind && (one.size == other.size || !has_size))
}

/// The fingerprint of a file. A git index's leaves out the stat data that `git status` refreshes.
pub(super) fn of_file(file: &File, path: &Path, size: u64) -> Option<Vec<u8>> {
    staged(file, path, size).or_else(|| Some(fingerprint(file, size, None).ok()?.as_bytes().into()))
}

/// The same, for a file whose bytes have this hash.
pub(super) fn of_copy(file: &File, path: &Path, size: u64, hash: blake3::Hash) -> Vec<u8> {
    staged(file, path, size).unwrap_or_else(|| hash.as_bytes().into())
}

fn staged(file: &File, path: &Path, size: u64) -> Option<Vec<u8>> {
    let bytes = (index::is_index(path) && size <= index::MAX_INDEX).then(|| read_range(file, 0, size))?;
    Some(index::fingerprint(&bytes.ok()?)?.as_bytes().into())
}

/// Puts the content of the file `path`, which is at `from`, in the store, and fills in its fingerprint.
pub(super) fn keep(store: &Store, path: &Path, from: &Location, state: &mut FileState) -> io::Result<()> {
    if state.is_file() {
        let (file, size) = (from.0.open_to_read(&from.1)?, state.size);
        state.content = store.keep(&file, size, |copy, hash| of_copy(copy, path, size, hash))?;
    }
    Ok(())
}

/// Copies a content that is kept at `from` into another store.
pub(super) fn keep_again(store: &Store, path: &Path, from: &Location, state: &FileState) -> io::Result<()> {
    keep(store, path, from, &mut measured(state, from))
}

/// A file with the size of its kept content. The store has one file for all indexes that stage the same, and theirs may
/// differ in size.
pub(super) fn measured(state: &FileState, (root, at): &Location) -> FileState {
    FileState { size: root.stat(at).map_or(state.size, |it| it.size), ..state.clone() }
}

/// Puts new content for `path` in the store. Describes it as a file that was written just now, and says where it is.
pub(super) fn keep_bytes(
    store: &Store,
    path: &Path,
    bytes: &[u8],
    mode: u32,
) -> io::Result<(FileState, Location)> {
    let (kind, size, modified_ns) = (FileKind::File.into(), bytes.len() as u64, super::view::now_ns());
    let content = store.keep_bytes(bytes)?;
    let location = store.locate(&content);
    let mut state = FileState { kind, mode, size, modified_ns, content, ..FileState::default() };
    // Another index may have the same fingerprint, so the location is that of these very bytes.
    if index::is_index(path) {
        keep(store, path, &location, &mut state)?;
    }
    Ok((state, location))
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

//! Reads git's index file. Its fingerprint covers what is staged, and leaves out what `git status` refreshes.

use std::path::Path;

use super::in_git_directory;

/// A larger index is compared byte by byte.
pub(crate) const MAX_INDEX: u64 = 256 << 20;

/// The extensions that only make git faster.
const CACHES: [&[u8]; 5] = [b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT"];

pub(crate) fn is_index(path: &Path) -> bool {
    path.ends_with("index") && in_git_directory(path)
}

/// A hash of the paths, modes, objects and flags in an index, or `None` if the bytes are not an index.
pub(crate) fn fingerprint(index: &[u8]) -> Option<blake3::Hash> {
    entries(index, |_| {})
}

/// One path in an index.
pub(crate) struct Entry<'a> {
    pub path: &'a [u8],
    pub id: &'a [u8],
    /// The file's mtime in seconds and its size, as of when git last found that it matched `id`.
    pub stat_data: (u32, u32),
    pub skip_worktree: bool,
}

/// Calls `tracked` with each entry, and returns the fingerprint.
pub(crate) fn entries(index: &[u8], mut tracked: impl FnMut(Entry)) -> Option<blake3::Hash> {
    // The index does not say whether its repository uses SHA-1 or SHA-256.
    [20, 32].into_iter().find_map(|id_bytes| parse(index, id_bytes, &mut tracked))
}

fn parse(index: &[u8], id_bytes: usize, mut tracked: impl FnMut(Entry)) -> Option<blake3::Hash> {
    const EXTENDED: u16 = 0x4000;
    const NAME_LENGTH: u16 = 0xfff;
    let mut rest = index.get(..index.len().checked_sub(id_bytes)?)?.strip_prefix(b"DIRC")?;
    let (version, count) = (word(&mut rest).filter(|it| (2..=4).contains(it))?, word(&mut rest)?);
    let mut hasher = blake3::Hasher::new_derive_key("execd git index 1");
    let mut name = Vec::new();
    for _ in 0..count {
        let before = rest.len();
        let (stat, id, flags) = (rest.split_off(..40)?, rest.split_off(..id_bytes)?, rest.split_off(..2)?);
        hasher.update(&stat[24..28]).update(id).update(flags);
        let flags = u16::from_be_bytes([flags[0], flags[1]]);
        let extended = rest.split_off(..if flags & EXTENDED == 0 { 0 } else { 2 })?;
        hasher.update(extended);
        // Version 4 stores a name as a prefix of the previous name, plus a suffix.
        let kept = if version == 4 { name.len().checked_sub(varint(&mut rest)?)? } else { 0 };
        let ending = rest.split_off(..=memchr::memchr(0, rest)?)?;
        hasher.update(&kept.to_le_bytes()).update(ending);
        name.truncate(kept);
        name.extend(&ending[..ending.len() - 1]);
        if name.len().min(NAME_LENGTH.into()) != usize::from(flags & NAME_LENGTH) {
            return None;
        }
        // A longer path exceeds PATH_MAX. It is skipped, since version 4 can repeat one in a few bytes, and hashing
        // each repeat would take quadratic time.
        if name.len() < NAME_LENGTH.into() {
            let stat_data = (word(&mut &stat[8..])?, word(&mut &stat[36..])?);
            let skip_worktree = extended.first().is_some_and(|it| it & 0x40 != 0);
            tracked(Entry { path: &name, id, stat_data, skip_worktree });
        }
        if version < 4 {
            let used = before - rest.len();
            rest.split_off(..used.next_multiple_of(8) - used)?;
        }
    }
    while !rest.is_empty() {
        let (name, size) = (rest.split_off(..4)?, word(&mut rest)?);
        let body = rest.split_off(..size as usize)?;
        if !CACHES.contains(&name) {
            hasher.update(name).update(&size.to_le_bytes()).update(body);
        }
    }
    Some(hasher.finalize())
}

fn word(bytes: &mut &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?))
}

fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *bytes.split_off_first()?;
        value = value.checked_add(usize::from(byte & 0x7f))?;
        if byte < 0x80 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}

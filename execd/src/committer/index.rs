//! What a git index stages, apart from what `git status` rewrites whenever it runs.

use std::path::Path;

use super::view::GIT;

/// A larger index is compared byte by byte.
pub(crate) const MAX_INDEX: u64 = 256 << 20;

/// The extensions that only make git faster.
const CACHES: [&[u8]; 5] = [b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT"];

/// Whether a path is beneath a `.git`.
pub(super) fn in_git_directory(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.iter().any(|name| name == GIT))
}

pub(super) fn is_index(path: &Path) -> bool {
    path.ends_with("index") && in_git_directory(path)
}

/// Whether a path is a store of git objects, or in one. The files in its `info` are not objects.
pub(super) fn in_object_store(path: &Path) -> bool {
    let mut inside = path.iter().skip_while(|name| *name != GIT).skip(1);
    let in_store = match inside.next() {
        Some(name) if name == "modules" => inside.any(|name| name == "objects"),
        name => name.is_some_and(|name| name == "objects"),
    };
    in_store && inside.next().is_none_or(|name| name != "info")
}

/// Identifies the paths, modes, objects and flags in an index, or gives `None` if it is not one.
pub(super) fn fingerprint(index: &[u8]) -> Option<blake3::Hash> {
    read(index, |_| {})
}

/// Gives the fingerprint, and tells `tracked` each path.
pub(super) fn read(index: &[u8], mut tracked: impl FnMut(&[u8])) -> Option<blake3::Hash> {
    entries(index, |entry| tracked(entry.path))
}

/// One path in an index.
pub(crate) struct Entry<'a> {
    pub path: &'a [u8],
    pub id: &'a [u8],
    /// The file's modification time in seconds and its size, when git last saw it match.
    pub seen: (u32, u32),
    pub skip_worktree: bool,
}

/// Gives the fingerprint, and tells `tracked` each entry.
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
        // Version 4 gives a name as a part of the one before, and an ending.
        let kept = if version == 4 { name.len().checked_sub(varint(&mut rest)?)? } else { 0 };
        let ending = rest.split_off(..=memchr::memchr(0, rest)?)?;
        hasher.update(&kept.to_le_bytes()).update(ending);
        name.truncate(kept);
        name.extend(&ending[..ending.len() - 1]);
        if name.len().min(NAME_LENGTH.into()) != usize::from(flags & NAME_LENGTH) {
            return None;
        }
        // No longer path can be reached, and version 4 could repeat one at no cost.
        if name.len() < NAME_LENGTH.into() {
            let seen = (word(&mut &stat[8..])?, word(&mut &stat[36..])?);
            let skip_worktree = extended.first().is_some_and(|it| it & 0x40 != 0);
            tracked(Entry { path: &name, id, seen, skip_worktree });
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

//! Git's index file, as gitformat-index(5) has it. Its fingerprint covers what is staged, and leaves out what
//! `git status` refreshes.

use std::path::Path;

use execd_tree::Meta;
use sha1::{Digest, Sha1};
use sha2::Sha256;

use super::in_git_directory;

/// A larger index is compared byte by byte.
pub(crate) const MAX_INDEX: u64 = 256 << 20;

/// The extensions that only make git faster.
const CACHES: [&[u8]; 5] = [b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT"];

const EXTENDED: u16 = 0x4000;
const NAME_LENGTH: u16 = 0xfff;
const NANOSECONDS: i64 = 1_000_000_000;
/// An index does not say whether its repository uses SHA-1 or SHA-256.
const ID_BYTES: [usize; 2] = [20, 32];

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
    /// Where it starts in the file.
    offset: usize,
    stat: Stat,
    #[allow(dead_code)]
    flags: u16,
    #[allow(dead_code)]
    extended: u16,
}

/// What git last saw of a file: ctime and mtime in two words each, then device, inode, mode, uid, gid and size.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Stat([u32; 10]);

impl Stat {
    /// Git takes the mode from the file only when it is staged, and ignores the device.
    fn with(self, meta: &Meta) -> Self {
        let split = |ns: i64| [ns.div_euclid(NANOSECONDS) as u32, ns.rem_euclid(NANOSECONDS) as u32];
        let ([c, c_ns], [m, m_ns]) = (split(meta.changed_ns), split(meta.modified_ns));
        let Self([.., device, _, mode, _, _, _]) = self;
        Self([c, c_ns, m, m_ns, device, meta.inode as u32, mode, meta.uid, meta.gid, meta.size as u32])
    }

    /// Whether the file could have changed again, unseen, in the tick in which the index was written.
    pub fn is_racy(&self, written_ns: i64) -> bool {
        i64::from(self.0[2]) * NANOSECONDS + i64::from(self.0[3]) >= written_ns
    }

    /// Makes git read the file. A size of 0 is git's own mark for that.
    pub fn smudged(mut self) -> Self {
        self.0[9] = 0;
        self
    }

    fn bytes(&self) -> [u8; 40] {
        std::array::from_fn(|at| self.0[at / 4].to_be_bytes()[at % 4])
    }
}

/// The index for a copy of the work tree, so that git need not read the copies. `written_ns` is the mtime of `index`.
/// `copy_of` describes the original and the copy at a path. An entry that its original does not match stays stale.
#[allow(dead_code)]
pub(crate) fn restat(
    index: &[u8],
    written_ns: i64,
    mut copy_of: impl FnMut(&[u8]) -> Option<(Meta, Meta)>,
) -> Option<Vec<u8>> {
    ID_BYTES.into_iter().find_map(|id_bytes| {
        let mut new = index.get(..index.len().checked_sub(id_bytes)?)?.to_vec();
        let refresh = |Entry { path, offset, stat, .. }: Entry| {
            let stat = match copy_of(path) {
                _ if stat.is_racy(written_ns) => stat.smudged(),
                Some((original, copy)) if stat.with(&original) == stat => stat.with(&copy),
                _ => stat.smudged(),
            };
            new[offset..][..40].copy_from_slice(&stat.bytes());
        };
        parse(index, id_bytes, refresh, |_, _| {})?;
        Some(with_checksum(new, id_bytes))
    })
}

fn with_checksum(mut index: Vec<u8>, id_bytes: usize) -> Vec<u8> {
    let sum = if id_bytes == 20 { Sha1::digest(&index).to_vec() } else { Sha256::digest(&index).to_vec() };
    index.extend(sum);
    index
}

/// Calls `tracked` with each entry, and returns the fingerprint.
pub(crate) fn entries(index: &[u8], mut tracked: impl FnMut(Entry)) -> Option<blake3::Hash> {
    ID_BYTES.into_iter().find_map(|id_bytes| {
        let mut hasher = blake3::Hasher::new_derive_key("execd git index 1");
        let mut hash = |parts: &[&[u8]]| parts.iter().for_each(|part| _ = hasher.update(part));
        parse(index, id_bytes, &mut tracked, |_, parts| hash(parts)).map(|()| hasher.finalize())
    })
}

/// Calls `tracked` with each entry. Calls `staged` with the bytes that say what is staged: those of each entry, and
/// those of each extension that is not a cache, with its name.
fn parse(
    index: &[u8],
    id_bytes: usize,
    mut tracked: impl FnMut(Entry),
    mut staged: impl FnMut(Option<&[u8]>, &[&[u8]]),
) -> Option<()> {
    let end = index.len().checked_sub(id_bytes)?;
    let mut rest = index[..end].strip_prefix(b"DIRC")?;
    let (version, count) = (word(&mut rest).filter(|it| (2..=4).contains(it))?, word(&mut rest)?);
    let mut name = Vec::new();
    for _ in 0..count {
        let before = rest.len();
        let (stat, id, flag_bytes) =
            (rest.split_off(..40)?, rest.split_off(..id_bytes)?, rest.split_off(..2)?);
        let flags = u16::from_be_bytes([flag_bytes[0], flag_bytes[1]]);
        let extended = rest.split_off(..if flags & EXTENDED == 0 { 0 } else { 2 })?;
        // Version 4 stores a name as a prefix of the previous name, plus a suffix.
        let kept = if version == 4 { name.len().checked_sub(varint(&mut rest)?)? } else { 0 };
        let ending = rest.split_off(..=memchr::memchr(0, rest)?)?;
        staged(None, &[&stat[24..28], id, flag_bytes, extended, &kept.to_le_bytes(), ending]);
        name.truncate(kept);
        name.extend(&ending[..ending.len() - 1]);
        if name.len().min(NAME_LENGTH.into()) != usize::from(flags & NAME_LENGTH) {
            return None;
        }
        // A longer path exceeds PATH_MAX. It is skipped, since version 4 can repeat one in a few bytes, and hashing
        // each repeat would take quadratic time.
        if name.len() < NAME_LENGTH.into() {
            let words = stat.as_chunks().0;
            let stat = Stat(std::array::from_fn(|at| u32::from_be_bytes(words[at])));
            let extended = extended.try_into().map_or(0, u16::from_be_bytes);
            let (stat_data, skip_worktree) = ((stat.0[2], stat.0[9]), extended & 0x4000 != 0);
            tracked(Entry {
                path: &name,
                id,
                stat_data,
                skip_worktree,
                offset: end - before,
                stat,
                flags,
                extended,
            });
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
            staged(Some(name), &[name, &size.to_le_bytes(), body]);
        }
    }
    Some(())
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

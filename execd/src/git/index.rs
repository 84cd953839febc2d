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
pub fn fingerprint(index: &[u8]) -> Option<blake3::Hash> {
    entries(index, |_| {})
}

/// One path in an index.
pub struct Entry<'a> {
    pub path: &'a [u8],
    pub id: &'a [u8],
    /// The file's mtime in seconds and its size, as of when git last found that it matched `id`.
    pub stat_data: (u32, u32),
    pub skip_worktree: bool,
    /// Where it starts in the file.
    offset: usize,
    stat: Stat,
    flags: u16,
    extended: u16,
}

/// What git last saw of a file: ctime and mtime in two words each, then device, inode, mode, uid, gid and size.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Stat([u32; 10]);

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
pub fn restat(
    index: &[u8],
    written_ns: i64,
    mut copy_of: impl FnMut(&[u8]) -> Option<(Meta, Meta)>,
) -> Option<Vec<u8>> {
    ID_BYTES.into_iter().find_map(|id_bytes| {
        let mut new = index.get(..index.len().checked_sub(id_bytes)?)?.to_vec();
        let refresh = |Entry { path, offset, stat, .. }: Entry| {
            let stat = match copy_of(path) {
                _ if stat.is_racy(written_ns) => stat.smudged(),
                // A cell may see other ids than the owner's git does.
                Some((original, copy))
                    if stat.with(&Meta { uid: stat.0[7], gid: stat.0[8], ..original }) == stat =>
                {
                    stat.with(&copy)
                }
                _ => stat.smudged(),
            };
            new[offset..][..40].copy_from_slice(&stat.bytes());
        };
        parse(index, id_bytes, refresh, |_, _| {})?;
        Some(with_checksum(new, id_bytes))
    })
}

/// A uid and a gid.
pub type Ids = [u32; 2];

/// Calls `tracked` with each entry's path, its ids and where those are. Returns the length of the checksum.
pub(crate) fn each_ids(index: &[u8], mut tracked: impl FnMut(&[u8], Ids, usize)) -> Option<usize> {
    let mut call =
        |Entry { path, stat, offset, .. }: Entry| tracked(path, [stat.0[7], stat.0[8]], offset + 28);
    ID_BYTES.into_iter().find(|id_bytes| parse(index, *id_bytes, &mut call, |_, _| {}).is_some())
}

/// Gives the entries that have the first ids the second, and leaves the checksum, whose length it returns. `None` if no
/// entry has them.
pub fn replace_ids(index: &mut [u8], [from, to]: [Ids; 2]) -> Option<usize> {
    let mut offsets = Vec::new();
    let id_bytes = each_ids(index, |_, ids, at| {
        // The first entry comes again if the other length of ids is tried.
        offsets.truncate(if at == 12 + 28 { 0 } else { offsets.len() });
        offsets.extend((ids == from).then_some(at));
    })?;
    offsets.iter().for_each(|at| index[*at..][..8].copy_from_slice(to.map(u32::to_be_bytes).as_flattened()));
    (!offsets.is_empty()).then_some(id_bytes)
}

/// An index as its entries' bytes, and each extension's name and body.
pub struct Parts<'a> {
    entries: &'a [u8],
    pub extensions: Vec<(Vec<u8>, Vec<u8>)>,
    id_bytes: usize,
}

impl<'a> Parts<'a> {
    /// Calls `tracked` with every entry.
    pub fn of(index: &'a [u8], mut tracked: impl FnMut(Entry)) -> Option<Self> {
        const MOST: usize = 16;
        let id_bytes = ID_BYTES.into_iter().find(|it| parse(index, *it, |_| {}, |_, _| {}).is_some())?;
        let (mut extensions, mut count) = (Vec::new(), 0);
        let count_one = |entry: Entry| {
            count += 1;
            tracked(entry)
        };
        parse(index, id_bytes, count_one, |name, parts| {
            extensions
                .extend(name.filter(|_| extensions.len() <= MOST).map(|it| (it.to_vec(), parts[2].to_vec())))
        })?;
        let end = index.len() - id_bytes - extensions.iter().map(|(_, body)| body.len() + 8).sum::<usize>();
        let is_whole = Some(count) == word(&mut &index[8..]) && extensions.len() <= MOST;
        is_whole.then(|| Self { entries: &index[..end], extensions, id_bytes })
    }

    /// The same entries with other extensions.
    pub fn with<'e>(&self, extensions: impl Iterator<Item = (&'e [u8], &'e [u8])>) -> Vec<u8> {
        let mut index = self.entries.to_vec();
        extensions
            .for_each(|(name, body)| index.extend([name, &(body.len() as u32).to_be_bytes(), body].concat()));
        with_checksum(index, self.id_bytes)
    }
}

/// An index that can be edited and written again.
#[derive(Default)]
pub struct Index {
    /// Sorted by path, then by stage.
    pub entries: Vec<Staged>,
    /// It is split or sparse, so its entries are not one for each file.
    pub is_partial: bool,
    version: u32,
    id_bytes: usize,
    /// The `TREE` extension, which spares git from comparing unchanged directories with HEAD.
    trees: Vec<u8>,
}

#[derive(Clone)]
pub struct Staged {
    pub path: Vec<u8>,
    pub id: Vec<u8>,
    pub mode: u32,
    /// The stage and assume-unchanged bits, above the extended flags.
    pub flags: u32,
    pub stat: Stat,
}

impl Staged {
    pub fn stage(&self) -> u32 {
        self.flags >> 28 & 3
    }

    /// Whether its repository must hold the object. A submodule's commit, or an intent to add, need not be there.
    pub fn needs_object(&self) -> bool {
        self.mode != 0o160000 && self.flags & 0x2000 == 0
    }
}

/// Stat data is not part of what is staged.
impl PartialEq for Staged {
    fn eq(&self, other: &Self) -> bool {
        (&self.path, &self.id, self.mode, self.flags) == (&other.path, &other.id, other.mode, other.flags)
    }
}

impl Index {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let version = word(&mut bytes.get(4..)?)?;
        let count = word(&mut bytes.get(8..)?)? as usize;
        ID_BYTES.into_iter().find_map(|id_bytes| {
            let (mut entries, mut path_bytes, mut is_partial, mut trees) = (Vec::new(), 0, false, Vec::new());
            let keep = |Entry { path, id, stat, flags, extended, .. }: Entry| {
                // Version 4 can repeat a long path in a few bytes.
                path_bytes += path.len() as u64;
                if path_bytes <= MAX_INDEX {
                    let flags = u32::from(flags & !(EXTENDED | NAME_LENGTH)) << 16 | u32::from(extended);
                    entries.push(Staged { path: path.into(), id: id.into(), mode: stat.0[6], flags, stat });
                }
            };
            parse(bytes, id_bytes, keep, |extension, parts| match extension {
                Some(b"TREE") => trees = parts[2].into(),
                // A reader may not ignore an extension whose name is in lower case.
                Some([first, ..]) => is_partial |= !first.is_ascii_uppercase(),
                _ => {}
            })?;
            let is_sorted = entries.is_sorted_by(|a, b| (&a.path, a.stage()) < (&b.path, b.stage()));
            (entries.len() == count && (is_sorted || is_partial)).then_some(Self {
                entries,
                is_partial,
                version,
                id_bytes,
                trees,
            })
        })
    }

    /// The file for `entries`, in the format of `self`. They differ from its own only at the paths `changed`.
    pub fn write(&self, entries: &[Staged], changed: &[&[u8]]) -> Vec<u8> {
        let id_bytes = entries.first().map_or(self.id_bytes.max(20), |it| it.id.len());
        let is_extended = |entry: &Staged| entry.flags as u16 != 0;
        let version = if self.version == 4 { 4 } else { 2 + u32::from(entries.iter().any(is_extended)) };
        let mut out = [*b"DIRC", version.to_be_bytes(), (entries.len() as u32).to_be_bytes()].concat();
        let mut previous = &[][..];
        for entry in entries {
            let (start, mut stat) = (out.len(), entry.stat);
            stat.0[6] = entry.mode;
            let extended = if is_extended(entry) { EXTENDED } else { 0 };
            out.extend(stat.bytes());
            out.extend(&entry.id);
            out.extend(((entry.flags >> 16) as u16 | extended | entry.path.len() as u16).to_be_bytes());
            if is_extended(entry) {
                out.extend((entry.flags as u16).to_be_bytes());
            }
            if version == 4 {
                let kept = previous.iter().zip(&entry.path).take_while(|(a, b)| a == b).count();
                push_varint(&mut out, previous.len() - kept);
                out.extend(&entry.path[kept..]);
                out.push(0);
                previous = &entry.path;
            } else {
                out.extend(&entry.path);
                out.resize(start + (out.len() - start + 1).next_multiple_of(8), 0);
            }
        }
        if let Some(trees) = self.trees_without(changed).filter(|it| !it.is_empty()) {
            out.extend([b"TREE", &(trees.len() as u32).to_be_bytes()[..], &trees].concat());
        }
        with_checksum(out, id_bytes)
    }

    /// The cached trees, with those above any of the sorted paths `changed` marked as unknown.
    fn trees_without(&self, changed: &[&[u8]]) -> Option<Vec<u8>> {
        let (mut rest, mut out, mut dir) = (&self.trees[..], Vec::new(), Vec::new());
        // For each open directory, the length of its path and how many subdirectories are still to come.
        let mut open: Vec<(usize, usize)> = Vec::new();
        while !rest.is_empty() {
            let name = rest.split_off(..=memchr::memchr(0, rest)?)?;
            let counts = rest.split_off(..=memchr::memchr(b'\n', rest)?)?;
            let (files, subtrees) = str::from_utf8(counts).ok()?.split_once(' ')?;
            let id = rest.split_off(..if files.starts_with('-') { 0 } else { self.id_bytes })?;
            while open.pop_if(|(_, left)| *left == 0).is_some() {}
            if let Some((length, left)) = open.last_mut() {
                *left -= 1;
                dir.truncate(*length);
                dir.extend(name[..name.len() - 1].iter().chain(b"/"));
            }
            open.push((dir.len(), subtrees.trim_end().parse().ok()?));
            let next = changed.get(changed.partition_point(|it| *it < &dir[..]));
            let is_stale = next.is_some_and(|it| it.starts_with(&dir));
            out.extend(
                if is_stale { [name, b"-1 ", subtrees.as_bytes()] } else { [name, counts, id] }.concat(),
            );
        }
        Some(out)
    }
}

pub fn with_checksum(mut index: Vec<u8>, id_bytes: usize) -> Vec<u8> {
    let sum = if id_bytes == 20 { Sha1::digest(&index).to_vec() } else { Sha256::digest(&index).to_vec() };
    index.extend(sum);
    index
}

/// Calls `tracked` with each entry, and returns the fingerprint.
pub(crate) fn entries(index: &[u8], mut tracked: impl FnMut(Entry)) -> Option<blake3::Hash> {
    ID_BYTES.into_iter().find_map(|id_bytes| {
        let mut hasher = blake3::Hasher::new_derive_key("execd git index 1");
        let hash = |extension: Option<&[u8]>, parts: &[&[u8]]| {
            if extension.is_none_or(|name| !CACHES.contains(&name)) {
                parts.iter().for_each(|part| _ = hasher.update(part));
            }
        };
        parse(index, id_bytes, &mut tracked, hash).map(|()| hasher.finalize())
    })
}

/// Calls `tracked` with each entry. Calls `raw` with the bytes of each entry but for its stat data, and with the name
/// and bytes of each extension.
fn parse(
    index: &[u8],
    id_bytes: usize,
    mut tracked: impl FnMut(Entry),
    mut raw: impl FnMut(Option<&[u8]>, &[&[u8]]),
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
        raw(None, &[&stat[24..28], id, flag_bytes, extended, &kept.to_le_bytes(), ending]);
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
        raw(Some(name), &[name, &size.to_le_bytes(), body]);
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

fn push_varint(out: &mut Vec<u8>, mut value: usize) {
    let start = out.len();
    out.push(value as u8 & 0x7f);
    while value >= 0x80 {
        value = (value >> 7) - 1;
        out.insert(start, value as u8 | 0x80);
    }
}

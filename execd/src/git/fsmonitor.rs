//! The index's `FSMN` extension, which marks the files that a file system monitor has found unchanged.
//!
//! Git does not look at a marked file until its monitor names it. A git with no monitor ignores the marks, and one with
//! another monitor starts afresh, since that does not know the token.

use super::index;

/// What the cell's monitor calls every moment.
pub const TOKEN: &str = "execd";
const NAME: &[u8] = b"FSMN";

/// `index` with exactly the `wanted` paths marked. `None` if they are marked already, or it is split or sparse.
pub(crate) fn mark(index: &[u8], wanted: impl Fn(&[u8]) -> bool) -> Option<Vec<u8>> {
    let (mut is_wanted, mut count) = (Vec::new(), 0);
    let parts = index::Parts::of(index, |entry| is_wanted.push(wanted(entry.path)))?;
    let start = [&2u32.to_be_bytes(), TOKEN.as_bytes(), b"\0"].concat();
    let known = parts.extensions.iter().find(|(name, _)| name == NAME);
    let dirty = known.and_then(|(_, body)| decode(body.strip_prefix(&*start)?.get(4..)?, is_wanted.len()));
    let is_marked = |at: usize| dirty.as_ref().is_some_and(|it| it[at / 64] >> (at % 64) & 1 == 0);
    let mut words = vec![0u64; is_wanted.len().div_ceil(64)];
    for (at, is_wanted) in is_wanted.iter().enumerate() {
        words[at / 64] |= u64::from(!is_wanted) << (at % 64);
        count += usize::from(*is_wanted && !is_marked(at));
    }
    if count == 0 || parts.extensions.iter().any(|(name, _)| !name[0].is_ascii_uppercase()) {
        return None;
    }
    let bitmap = encode(&words, is_wanted.len());
    let body = [&start[..], &(bitmap.len() as u32).to_be_bytes(), &bitmap].concat();
    // `EOIE` has a hash of the other extensions' sizes.
    let others = parts.extensions.iter().filter(|(name, _)| name != NAME && name != b"EOIE");
    Some(parts.with(others.map(|(name, body)| (&name[..], &body[..])).chain([(NAME, &body[..])])))
}

/// An EWAH bitmap with no runs: its bits, its words, one marker before all literals, and where that marker is.
fn encode(words: &[u64], bits: usize) -> Vec<u8> {
    let head = [bits as u32, words.len() as u32 + 1].into_iter().flat_map(u32::to_be_bytes);
    let words = [(words.len() as u64) << 33].into_iter().chain(words.iter().copied());
    head.chain(words.flat_map(u64::to_be_bytes)).chain([0; 4]).collect()
}

/// The words that hold the first `bits` of an EWAH bitmap.
fn decode(bitmap: &[u8], bits: usize) -> Option<Vec<u64>> {
    let (length, mut words) = (bits.div_ceil(64), Vec::new());
    let mut rest = bitmap.get(8..)?.as_chunks().0.iter().copied().map(u64::from_be_bytes);
    while let Some(marker) = rest.next().filter(|_| words.len() < length) {
        let run = ((marker >> 1) as u32 as usize).min(length);
        words.extend(std::iter::repeat_n(if marker & 1 == 0 { 0 } else { u64::MAX }, run));
        words.extend(rest.by_ref().take((marker >> 33) as usize));
    }
    words.resize(length, 0);
    Some(words)
}

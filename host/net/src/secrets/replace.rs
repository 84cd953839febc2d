//! Replacing strings in bytes that arrive in parts.

use std::cmp::Reverse;

use bytes::Bytes;
use memchr::memmem::Finder;

/// Where two strings overlap, the first to start is replaced, and of those the longest.
#[derive(Clone)]
pub struct Replacer {
    /// Each string with its replacement, longest first.
    pairs: Vec<(Finder<'static>, Vec<u8>)>,
    /// The end of what has come, which a later part may make into one of the strings.
    held: Vec<u8>,
}

impl Replacer {
    pub fn new(mut pairs: Vec<(Vec<u8>, Vec<u8>)>) -> Self {
        pairs.retain(|(from, _)| !from.is_empty());
        pairs.sort_by_cached_key(|(from, _)| (Reverse(from.len()), from.clone()));
        pairs.dedup_by(|later, first| later.0 == first.0);
        let pairs = pairs.into_iter().map(|(from, to)| (Finder::new(&from).into_owned(), to)).collect();
        Self { pairs, held: Vec::new() }
    }

    /// For bytes that have no other part.
    pub fn whole(&self, bytes: &[u8]) -> Bytes {
        self.replace(Bytes::copy_from_slice(bytes), true).0
    }

    /// Takes the next part, and gives all that can be passed on by now.
    pub fn feed(&mut self, part: Bytes, is_last: bool) -> Bytes {
        let bytes = if self.held.is_empty() { part } else { [&self.held[..], &part].concat().into() };
        let (ready, held) = self.replace(bytes, is_last);
        self.held = held;
        ready
    }

    /// Whether one of the strings is in `bytes`, in upper or lower case.
    pub fn occurs_in_any_case(&self, bytes: &[u8]) -> bool {
        let has = |from: &[u8]| bytes.windows(from.len()).any(|it| it.eq_ignore_ascii_case(from));
        self.pairs.iter().any(|(from, _)| has(from.needle()))
    }

    fn replace(&self, bytes: Bytes, is_last: bool) -> (Bytes, Vec<u8>) {
        let end_from = |at| if is_last { bytes.len() } else { self.undecided(&bytes, at) };
        let find = |from: &Finder, at: usize| Some(at + from.find(&bytes[at..])?);
        let mut starts = Vec::from_iter(self.pairs.iter().map(|(from, _)| find(from, 0)));
        let (mut replaced, mut at, mut end) = (Vec::new(), 0, end_from(0));
        loop {
            let found = starts.iter().zip(&self.pairs).filter_map(|(start, pair)| Some(((*start)?, pair)));
            let Some((start, (from, to))) = found.filter(|it| it.0 < end).min_by_key(|it| it.0) else {
                break;
            };
            replaced.extend_from_slice(&bytes[at..start]);
            replaced.extend_from_slice(to);
            at = start + from.needle().len();
            if at > end {
                end = end_from(at);
            }
            for (start, (from, _)) in starts.iter_mut().zip(&self.pairs) {
                *start = start.and_then(|start| if start < at { find(from, at) } else { Some(start) });
            }
        }
        let ready = if at == 0 { bytes.slice(..end) } else { [&replaced, &bytes[at..end]].concat().into() };
        (ready, bytes[end..].into())
    }

    /// The first place from `at` on where one of the strings may start, and not yet have ended.
    fn undecided(&self, bytes: &[u8], at: usize) -> usize {
        let first = |from: &[u8]| {
            let tail = (bytes.len() + 1).saturating_sub(from.len()).max(at);
            let mut starts = memchr::memchr_iter(from[0], &bytes[tail..]).map(|it| tail + it);
            starts.find(|&start| from.starts_with(&bytes[start..]))
        };
        self.pairs.iter().filter_map(|(from, _)| first(from.needle())).min().unwrap_or(bytes.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_result_is_the_same_wherever_the_parts_end() {
        let pairs = [("aba", "1"), ("abab", "2"), ("bb", "3")];
        let replacer = Replacer::new(pairs.map(|(from, to)| (from.into(), to.into())).into());
        assert_eq!(replacer.whole(b"abaxababbbab"), "1x23ab");
        for bits in 0..1 << 8 {
            let text = Vec::from_iter((0..8).map(|at| b"ab"[bits >> at & 1]));
            for size in 1..text.len() {
                let (mut fed, mut got) = (replacer.clone(), Vec::new());
                text.chunks(size).for_each(|it| got.extend(fed.feed(it.to_vec().into(), false)));
                got.extend(fed.feed(Bytes::new(), true));
                assert_eq!(got, replacer.whole(&text));
            }
        }
        assert_eq!(replacer.clone().feed("ab\n".into(), false), "ab\n");
    }
}

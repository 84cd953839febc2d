//! Replacing secret strings in bytes that arrive in parts.
//!
//! A command can have a server send it guesses, and watch how they arrive. So a near miss must look like any other
//! text: it decides neither what is held back for the next part, nor how long a comparison takes.

use std::cmp::Reverse;

use aho_corasick::{AhoCorasick, MatchKind};
use bytes::Bytes;
use subtle::ConstantTimeEq;

/// How much of a string's start is searched for in the quick way, whose timing could give that much away.
const START: usize = 4;
/// What is held back is rounded up to this, and so does not tell a string's length.
const HELD_STEP: usize = 64;

/// A string, and its replacement.
pub type Pair = (Vec<u8>, Vec<u8>);

/// Where two strings overlap, the first to start is replaced, and of those the longest. All are printable ASCII.
#[derive(Clone)]
pub struct Replacer {
    /// Longest first.
    pairs: Vec<Pair>,
    /// Finds the start of any of them, in one pass.
    starts: AhoCorasick,
    /// Whether a byte could be in one of the strings.
    may_hold: fn(&u8) -> bool,
    /// The end of what has come, which a later part may make into one of the strings.
    held: Vec<u8>,
}

impl Replacer {
    pub fn new(mut pairs: Vec<Pair>) -> Self {
        pairs.retain(|(from, _)| !from.is_empty());
        pairs.sort_by_cached_key(|(from, _)| (Reverse(from.len()), from.clone()));
        pairs.dedup_by(|later, first| later.0 == first.0);
        let are_tokens = pairs.iter().flat_map(|(from, _)| from).all(is_in_token);
        let may_hold = if are_tokens { is_in_token } else { |byte: &u8| (b' '..=b'~').contains(byte) };
        let starts = pairs.iter().map(|(from, _)| &from[..from.len().min(START)]);
        let starts = AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(starts);
        Self { starts: starts.expect("it fails only past 2^31 states"), pairs, may_hold, held: Vec::new() }
    }

    /// For bytes that have no other part.
    pub fn whole(&self, bytes: &[u8]) -> Bytes {
        self.replace(Bytes::copy_from_slice(bytes), bytes.len()).0
    }

    /// Takes the next part, and gives all that can be passed on by now. That is everything, if it ends a line.
    pub fn feed(&mut self, part: Bytes, is_last: bool) -> Bytes {
        let bytes = if self.held.is_empty() { part } else { [&self.held[..], &part].concat().into() };
        let longest = self.pairs.first().filter(|_| !is_last).map_or(0, |(from, _)| from.len());
        let tail = bytes.iter().rev().take(longest.next_multiple_of(HELD_STEP));
        let decided = bytes.len() - tail.take_while(|it| (self.may_hold)(it)).count();
        let (ready, held) = self.replace(bytes, decided);
        self.held = held;
        ready
    }

    /// Replaces the strings that start before `end`. Gives the result up to there, and the rest.
    fn replace(&self, bytes: Bytes, end: usize) -> (Bytes, Vec<u8>) {
        let (mut replaced, mut at) = (Vec::new(), 0);
        while let Some((start, (from, to))) = self.find(&bytes, at).filter(|(start, _)| *start < end) {
            replaced.extend_from_slice(&bytes[at..start]);
            replaced.extend_from_slice(to);
            at = start + from.len();
        }
        let end = end.max(at);
        let ready = if at == 0 { bytes.slice(..end) } else { [&replaced, &bytes[at..end]].concat().into() };
        (ready, bytes[end..].into())
    }

    /// The first string from `at` on, and where it starts.
    fn find(&self, bytes: &[u8], mut at: usize) -> Option<(usize, &Pair)> {
        loop {
            at += self.starts.find(&bytes[at..])?.start();
            let is_here = |from: &[u8]| {
                let here = bytes[at..].get(..from.len());
                here.is_some_and(|here| {
                    here.starts_with(&from[..from.len().min(START)]) && here.ct_eq(from).into()
                })
            };
            if let Some(pair) = self.pairs.iter().find(|(from, _)| is_here(from)) {
                return Some((at, pair));
            }
            at += 1;
        }
    }
}

/// Most values have no other bytes, so a stream is not held up at a space, a quote or a bracket.
fn is_in_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || br"%+-./=\_~".contains(byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replacer(pairs: &[(&str, &str)]) -> Replacer {
        Replacer::new(pairs.iter().map(|&(from, to)| (from.into(), to.into())).collect())
    }

    #[test]
    fn the_result_is_the_same_wherever_the_parts_end() {
        let replacer = replacer(&[("aba", "1"), ("abab", "2"), ("bb", "3"), ("aaaaab", "4")]);
        assert_eq!(replacer.whole(b"abaxababbbab aaaaaab"), "1x23ab a4");
        for bits in 0..1 << 8 {
            let text = Vec::from_iter((0..8).map(|at| b"ab"[bits >> at & 1])).repeat(20);
            for size in [1, 3, 7, 70] {
                let (mut fed, mut got) = (replacer.clone(), Vec::new());
                text.chunks(size).for_each(|it| got.extend(fed.feed(it.to_vec().into(), false)));
                got.extend(fed.feed(Bytes::new(), true));
                assert_eq!(got, replacer.whole(&text));
            }
        }
    }

    #[test]
    fn what_is_held_back_does_not_tell_a_good_guess_from_a_bad_one() {
        let ready = |value, part: &'static str| replacer(&[(value, "")]).feed(part.into(), false);
        assert_eq!([ready("hush-hush", "a hush-h"), ready("hush-hush", "a hush-x")], ["a ", "a "]);
        assert_eq!([ready("hush hush", "a\nhush h"), ready("hush hush", "a\nmush x")], ["a\n", "a\n"]);
        assert_eq!(ready("hush-hush", "{\"a\": 1}"), "{\"a\": 1}");
    }
}

//! A command's output: one run of bytes with offsets, of which the head and the tail are kept.

use std::collections::VecDeque;

use bytes::Bytes;
use execd_proto::Chunk;

pub(super) const HEAD_BYTES: usize = 64 << 10;
pub(super) const TAIL_BYTES: usize = 1 << 20;
pub(super) const REPLY_HEAD_BYTES: usize = 32 << 10;
pub(super) const REPLY_TAIL_BYTES: usize = 64 << 10;

/// What a chunk costs besides its bytes, in memory or in a reply. Charging it bounds a log of tiny chunks too.
pub(super) const CHUNK_COST: usize = 64;
/// Writes are joined up to this size.
const SMALL: usize = 4096;

#[derive(Default)]
pub(super) struct Log {
    head: Vec<Chunk>,
    head_cost: usize,
    tail: VecDeque<Chunk>,
    tail_cost: usize,
    len: u64,
    /// Nothing from this offset on may be dropped.
    keep_from: Option<u64>,
}

fn cost(chunk: &Chunk) -> usize {
    chunk.data.len() + CHUNK_COST
}

impl Log {
    /// With `every_byte`, nothing is dropped until it is released.
    pub fn new(every_byte: bool) -> Self {
        Self { keep_from: every_byte.then_some(0), ..Self::default() }
    }

    /// How many bytes were ever written.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Roughly the memory in use.
    pub fn cost(&self) -> usize {
        self.head_cost + self.tail_cost
    }

    /// Whether the writer must wait for a release.
    pub fn is_full(&self) -> bool {
        self.keep_from.is_some() && self.tail_cost > TAIL_BYTES + self.tail.front().map_or(0, cost)
    }

    /// Where the bytes that may not be dropped begin.
    pub fn kept_from(&self) -> Option<u64> {
        self.keep_from
    }

    /// Lets the bytes before `offset` be dropped.
    pub fn release(&mut self, offset: u64) {
        self.keep_from = self.keep_from.map(|kept| kept.max(offset));
        self.trim();
    }

    pub fn push(&mut self, stderr: bool, data: Bytes) {
        let mut chunk = Chunk { offset: self.len, stderr, data };
        self.len = chunk.end();
        let joins = |last: &mut Chunk| last.stderr == stderr && last.data.len() + chunk.data.len() <= SMALL;
        if let Some(last) = self.tail.pop_back_if(joins) {
            self.tail_cost -= cost(&last);
            chunk = Chunk { data: [last.data, chunk.data].concat().into(), ..last };
        }
        self.tail_cost += cost(&chunk);
        self.tail.push_back(chunk);
        self.trim();
    }

    /// Moves the oldest chunks out of an overfull tail: into the head while that has room, and otherwise drops them.
    fn trim(&mut self) {
        while let Some(mut oldest) = self.tail.pop_front_if(|oldest| {
            self.tail_cost - cost(oldest) >= TAIL_BYTES
                && self.keep_from.is_none_or(|kept| oldest.end() <= kept)
        }) {
            self.tail_cost -= cost(&oldest);
            if self.head_cost < HEAD_BYTES {
                // A copy, so that the rest of the chunk is freed.
                let room = oldest.data.len().min(HEAD_BYTES - self.head_cost);
                oldest.data = Bytes::copy_from_slice(&oldest.data[..room]);
                self.head_cost += cost(&oldest);
                self.head.push(oldest);
            }
        }
    }

    /// Unbroken output that costs at most `budget`, from the first byte kept at or after `offset`.
    pub fn read(&self, offset: u64, mut budget: usize) -> Vec<Chunk> {
        let head = &self.head[self.head.partition_point(|chunk| chunk.end() <= offset)..];
        let tail = self.tail.range(self.tail.partition_point(|chunk| chunk.end() <= offset)..);
        let mut read: Vec<Chunk> = Vec::new();
        for chunk in head.iter().chain(tail) {
            if budget <= CHUNK_COST || read.last().is_some_and(|last| last.end() != chunk.offset) {
                break;
            }
            let from = offset.saturating_sub(chunk.offset) as usize;
            let data = chunk.data.slice(from..chunk.data.len().min(from.saturating_add(budget - CHUNK_COST)));
            budget -= data.len() + CHUNK_COST;
            read.push(Chunk { offset: chunk.offset + from as u64, stderr: chunk.stderr, data });
        }
        read
    }

    /// The head and tail that go in a reply, and how many bytes lie between. Neither cut splits a character.
    pub fn summary(&self) -> (Vec<Chunk>, u64) {
        let mut head = joined(self.read(0, REPLY_HEAD_BYTES));
        let head_end = head.last().map_or(0, Chunk::end);
        let (mut from, mut budget) = (self.len, REPLY_TAIL_BYTES);
        for chunk in self.tail.iter().rev() {
            let fits = chunk.data.len().min(budget.saturating_sub(CHUNK_COST));
            from -= fits as u64;
            budget = budget.saturating_sub(cost(chunk));
        }
        let mut tail = joined(self.read(from.max(head_end), REPLY_TAIL_BYTES));
        if let (Some(last), Some(first)) = (head.last_mut(), tail.first_mut())
            && first.offset > head_end
        {
            last.data.truncate(whole_characters(&last.data));
            let partial = first.data.iter().take(3).take_while(|byte| is_continuation(**byte)).count();
            first.offset += first.data.split_to(partial).len() as u64;
        }
        let chunks = joined(head.into_iter().chain(tail).filter(|chunk| !chunk.data.is_empty()).collect());
        let kept: u64 = chunks.iter().map(|chunk| chunk.data.len() as u64).sum();
        (chunks, self.len - kept)
    }
}

/// Makes one chunk of each unbroken run from one stream.
fn joined(chunks: Vec<Chunk>) -> Vec<Chunk> {
    let runs = chunks.chunk_by(|a, b| a.stderr == b.stderr && a.end() == b.offset);
    runs.map(|run| match run {
        [only] => only.clone(),
        _ => Chunk { data: execd_proto::command::join(run).into(), ..run[0] },
    })
    .collect()
}

fn is_continuation(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

/// The length of `bytes` without an unfinished character at the end.
fn whole_characters(bytes: &[u8]) -> usize {
    let last = (bytes.len().saturating_sub(3)..bytes.len()).rfind(|at| !is_continuation(bytes[*at]));
    let unfinished = |at: &usize| str::from_utf8(&bytes[*at..]).is_err_and(|why| why.error_len().is_none());
    last.filter(unfinished).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use execd_proto::{ExecResult, MAX_PAYLOAD, Message};
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn whatever_is_written_memory_is_bounded_and_every_byte_is_kept_or_counted() {
        let source: Bytes = (0..3 << 20).map(|at: u32| (at % 127) as u8).collect();
        for (seed, largest, writes) in [(1, 1, 40_000), (2, 300, 15_000), (3, 100_000, 30), (4, 9000, 12)] {
            let (mut random, mut log) = (StdRng::seed_from_u64(seed), Log::new(false));
            for _ in 0..writes {
                let at = log.len() as usize;
                log.push(random.random(), source.slice(at..at + random.random_range(1..=largest)));
                assert!(log.cost() <= HEAD_BYTES + TAIL_BYTES + largest.max(SMALL) + 2 * CHUNK_COST);
            }
            let is_true = |it: &Chunk| it.data == source[it.offset as usize..it.end() as usize];
            let (mut offset, mut gaps) = (0, 0);
            while offset < log.len() {
                let chunks = log.read(offset, MAX_PAYLOAD);
                assert!(chunks.iter().all(is_true));
                gaps += u32::from(chunks[0].offset != offset);
                offset = chunks.last().unwrap().end();
            }
            assert!(gaps <= 1);

            let (output, omitted_bytes) = log.summary();
            assert!(output.iter().all(is_true));
            assert_eq!((output[0].offset, output.last().unwrap().end()), (0, log.len()));
            assert_eq!(omitted_bytes, output.windows(2).map(|it| it[1].offset - it[0].end()).sum::<u64>());
            assert!(ExecResult { output, ..Default::default() }.encoded_len() < MAX_PAYLOAD);
        }
    }

    #[test]
    fn a_log_keeps_exactly_its_head_and_its_tail() {
        let sizes = [HEAD_BYTES + 1, TAIL_BYTES - CHUNK_COST - 1];
        let kept = |last: usize| {
            let mut log = Log::new(false);
            [sizes[0], last].into_iter().for_each(|size| log.push(false, vec![0; size].into()));
            log.read(0, usize::MAX).iter().map(|chunk| chunk.data.len()).collect::<Vec<_>>()
        };
        assert_eq!(kept(sizes[1]), sizes);
        assert_eq!(kept(sizes[1] + 1), [HEAD_BYTES]);
    }

    #[test]
    fn a_summary_keeps_exactly_its_head_and_its_tail() {
        let fitting = REPLY_HEAD_BYTES + REPLY_TAIL_BYTES - 2 * CHUNK_COST;
        for omitted in [0, 1] {
            let mut log = Log::new(false);
            log.push(false, vec![0; fitting + omitted].into());
            let (chunks, counted) = log.summary();
            let first = if omitted == 0 { fitting } else { REPLY_HEAD_BYTES - CHUNK_COST };
            assert_eq!((chunks[0].data.len(), counted), (first, omitted as u64));
        }
    }

    #[test]
    fn a_log_that_keeps_every_byte_fills_until_it_is_released() {
        let mut log = Log::new(true);
        while !log.is_full() {
            log.push(false, vec![0; 50_000].into());
        }
        assert_eq!(log.read(0, usize::MAX).last().unwrap().end(), log.len());
        log.release(log.len());
        assert!(!log.is_full());
    }

    #[test]
    fn the_cuts_of_a_summary_split_no_character() {
        for shift in 0..3 {
            let mut log = Log::new(false);
            let text = ["x".repeat(shift), "€".repeat(100_000), "x".repeat(shift)].concat();
            text.as_bytes().chunks(5000).for_each(|part| log.push(false, Bytes::copy_from_slice(part)));
            let (chunks, _) = log.summary();
            assert_eq!(chunks.len(), 2);
            assert!(chunks.iter().all(|chunk| str::from_utf8(&chunk.data).is_ok()));
        }
    }
}

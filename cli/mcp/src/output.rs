//! Reading a command's output, and cutting it to an answer's budget.

use std::fmt::Write;
use std::ops::Range;
use std::sync::atomic::Ordering;

use execd_proto::Result;
use execd_proto::command::{Part, contiguous, join};
use execd_proto::{Chunk, Output};

use crate::budget;
use crate::command::Command;

impl Command {
    /// The first output without a gap in `range`, and where it starts. It comes from the reply if that has it all,
    /// or if the log is gone.
    pub async fn bytes(&self, range: Range<u64>) -> Result<(u64, Vec<u8>)> {
        let is_whole = |(part, end): (Part, u64)| part.gap_bytes == 0 && end >= range.end;
        let chunks = match self.result().and_then(|result| result.ok()) {
            Some(reply) if is_whole(contiguous(&reply.output, range.clone())) => reply.output,
            Some(reply) => self.read_log(range.clone()).await.unwrap_or(reply.output),
            None => self.read_log(range.clone()).await?,
        };
        let (part, _) = contiguous(&chunks, range.clone());
        let start = chunks.iter().find(|chunk| chunk.offset >= range.start).filter(|_| part.gap_bytes > 0);
        Ok((start.map_or(range.start, |chunk| chunk.offset), join(&part.chunks)))
    }

    /// The log's chunks from the start of `range`, until they reach its end or the log's.
    async fn read_log(&self, mut range: Range<u64>) -> Result<Vec<Chunk>> {
        let mut chunks = Vec::new();
        while !range.is_empty() {
            let output = Output { command: self.handle.clone(), offset: range.start, ..Output::default() };
            let page = self.client.call(output).await?;
            range.start = if page.next_offset > range.start { page.next_offset } else { range.end };
            chunks.extend(page.chunks);
        }
        Ok(chunks)
    }

    /// The output up to `length` that the model has not seen, or that follows `offset`.
    pub async fn excerpt(
        &self,
        offset: Option<u64>,
        length: u64,
        budget: usize,
        ended: bool,
    ) -> Result<String> {
        let from = offset.unwrap_or_else(|| self.unseen.load(Ordering::Relaxed)).min(length);
        let (mut head, mut tail) = budget::ends(from..length, budget);
        if offset.is_some() {
            (head, tail) = (from..length, length..length);
        }
        if !tail.is_empty()
            && let Some(text) = self.last_frames(from..length, budget, ended).await?
        {
            return Ok(text);
        }
        let mut text = String::new();
        let (start, first) = self.bytes_up_to(head, budget).await?;
        if start > from {
            let lost = start - from;
            let _ = writeln!(text, "[{lost} bytes were too far from the start and the end to be kept.]");
        }
        let is_all = start + first.len() as u64 == length;
        let first = match (is_all, ended) {
            (true, true) => &first,
            (true, false) => budget::whole_characters(&first),
            (false, _) if offset.is_none() => budget::without_early_frames(budget::whole_head(&first)),
            (false, _) => budget::whole_head(&first),
        };
        text += &budget::line(&budget::readable(first));
        let mut seen = start + first.len() as u64;
        if !is_all {
            let (tail_start, last) = self.bytes(tail).await?;
            let (end, last) = (tail_start + last.len() as u64, budget::whole_tail(&last));
            let (count, handle) = ((end - last.len() as u64).saturating_sub(seen), &self.handle);
            let how = format_args!("process_output {{\"handle\": \"{handle}\", \"offset\": {seen}}}");
            let _ = writeln!(text, "[{count} bytes left out. Read them with {how}.]");
            text += &budget::line(&budget::readable(last));
            seen = if offset.is_some() { seen } else { end };
        }
        self.unseen.fetch_max(seen, Ordering::Relaxed);
        Ok(text)
    }

    /// All the output in `range`, if it is too long only because of the frames of progress bars.
    async fn last_frames(&self, range: Range<u64>, budget: usize, ended: bool) -> Result<Option<String>> {
        let (start, all) = self.bytes(range.clone()).await?;
        let lines = all.iter().filter(|byte| **byte == b'\n').count();
        if all.len() as u64 != range.end - range.start || lines > budget {
            return Ok(None);
        }
        let all = if ended { &all } else { budget::whole_characters(&all) };
        let text = Some(budget::line(&budget::readable(all))).filter(|text| text.len() <= budget);
        Ok(text.inspect(|_| _ = self.unseen.fetch_max(start + all.len() as u64, Ordering::Relaxed)))
    }

    /// At most `budget` bytes, from the first that is kept in `range`.
    async fn bytes_up_to(&self, range: Range<u64>, budget: usize) -> Result<(u64, Vec<u8>)> {
        let within = |start: u64| start..range.end.min(start + budget as u64);
        match self.bytes(within(range.start)).await? {
            (start, bytes) if bytes.is_empty() && start < range.end => self.bytes(within(start)).await,
            found => Ok(found),
        }
    }
}

//! What a command leaves: its output, which comes as chunks with gaps, and its [`Ending`].

use std::fmt;
use std::ops::Range;

use regex::bytes::{Regex, RegexBuilder};

use crate::ending::How;
use crate::text::show_line;
use crate::{Chunk, Code, Ending, Error, ExecResult, Result, StoppedBy, Wait};

/// Output without a gap in it.
#[derive(Debug, Default)]
pub struct Part {
    /// How many bytes were dropped just before it.
    pub gap_bytes: u64,
    /// Maybe none.
    pub chunks: Vec<Chunk>,
}

/// The first run of `chunks` without a gap that lies in `range`, and the offset of its end.
pub fn contiguous(chunks: &[Chunk], range: Range<u64>) -> (Part, u64) {
    let (from, to) = (range.start, range.end.max(range.start));
    let within = || chunks.iter().filter(|chunk| chunk.end() > from && chunk.offset < to);
    let start = within().next().map_or(to, |first| first.offset.max(from));
    let (mut part, mut end) = (Part { gap_bytes: start - from, chunks: Vec::new() }, start);
    for chunk in within() {
        if !(chunk.offset..chunk.end()).contains(&end) {
            break;
        }
        let stop = chunk.end().min(to);
        let data = chunk.data.slice((end - chunk.offset) as usize..(stop - chunk.offset) as usize);
        part.chunks.push(Chunk { offset: end, stderr: chunk.stderr, data });
        end = stop;
    }
    (part, end)
}

/// The bytes of `chunks`, one after another.
pub fn join<'a>(chunks: impl IntoIterator<Item = &'a Chunk>) -> Vec<u8> {
    chunks.into_iter().map(|chunk| &chunk.data[..]).collect::<Vec<_>>().concat()
}

/// One stream of a result as text, with a line that counts the gap if there is one.
pub fn text(result: &ExecResult, stderr: bool) -> String {
    let runs = result.output.chunk_by(|a, b| a.end() == b.offset);
    // Decoded only once joined, since the other stream may have come between two bytes of a character.
    let runs = runs
        .map(|run| String::from_utf8_lossy(&join(run.iter().filter(|it| it.stderr == stderr))).into_owned());
    runs.collect::<Vec<_>>().join(&format!("\n[{} bytes of output omitted]\n", result.omitted_bytes))
}

impl ExecResult {
    /// Whether it holds anything from the command's arguments or output.
    pub(crate) fn quotes(&self) -> bool {
        let has_walls = |it: &Ending| !it.suspects.is_empty() || !it.walls.is_empty();
        !self.output.is_empty() || self.ending.as_ref().is_some_and(has_walls)
    }
}

impl Chunk {
    /// The offset after its last byte.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.data.len() as u64)
    }
}

impl Wait {
    /// The most bytes in a pattern. Compiling one can take several thousand times its length in memory.
    pub const MAX_PATTERN: usize = 16 << 10;

    /// Compiles a pattern as `wait` does, so that a client can check one before it starts a command.
    pub fn regex(pattern: &str) -> Result<Regex> {
        if pattern.len() > Self::MAX_PATTERN {
            let message = format_args!("the pattern is over {} bytes", Self::MAX_PATTERN);
            return Err(Error::new(Code::TooLarge, message, "Wait for a shorter part of it."));
        }
        RegexBuilder::new(pattern).multi_line(true).crlf(true).size_limit(1 << 20).build().map_err(|why| {
            let next = "Fix the pattern; put `\\` before a character that is meant literally.";
            Error::invalid(format_args!("the pattern is no regular expression: {why}"), next)
        })
    }
}

impl Ending {
    /// Whether it exited with 0.
    pub fn succeeded(&self) -> bool {
        self.how == Some(How::ExitCode(0))
    }

    /// A sentence for a model, such as `Exit code 1.`
    pub fn sentence(&self) -> String {
        match self.why_stopped() {
            Some(why) => format!("Killed, since {why}."),
            None if self.killed => "Killed on request.".into(),
            None => self.wordings().1,
        }
    }

    /// What ended its cell, as a clause, if that is why it was killed.
    pub fn why_stopped(&self) -> Option<&'static str> {
        Some(match self.stopped_by() {
            StoppedBy::Unspecified => return None,
            StoppedBy::Stop => "the workspace was stopped",
            StoppedBy::Destroy => "the workspace was destroyed",
            StoppedBy::Rebuild => "the workspace was rebuilt",
            StoppedBy::Shutdown => "the host shut down",
            StoppedBy::Decision => "its branch was committed or aborted",
        })
    }

    /// As a few words, and as a sentence.
    fn wordings(&self) -> (String, String) {
        let fixed = |words: &str, sentence: &str| (words.into(), sentence.into());
        match &self.how {
            _ if self.out_of_memory => {
                fixed("out of memory", "Killed, since the workspace ran out of memory.")
            }
            _ if self.out_of_processes => {
                fixed("out of processes", "Failed, since the workspace ran out of processes.")
            }
            Some(How::ExitCode(code)) => (format!("exit {code}"), format!("Exit code {code}.")),
            Some(How::Signal(signal)) => (format!("signal {signal}"), format!("Ended by signal {signal}.")),
            Some(How::TimedOut(_)) => fixed("timed out", "Timed out, and was killed."),
            Some(How::NotStarted(why)) => {
                fixed("not started", &format!("Could not start: {}", show_line(&why.message)))
            }
            None => fixed("ended", "Ended; its exit code was lost."),
        }
    }
}

/// A few words for `ps` and the audit log, such as `exit 1`. They hold nothing that the command chose but a number.
impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.wordings().0)
    }
}

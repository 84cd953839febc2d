//! Searching one open file, from its start or from where a page ended.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use execd_proto::{Code, Error, MAX_PAYLOAD, Result, Search, SearchCase, SearchLine, SkipReason};
use grep_matcher::{LineTerminator, Matcher};
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};

use crate::paging::framed;

pub(super) const MAX_PATTERN: usize = 16 << 10;
pub(super) const MAX_CONTEXT: u32 = 100;
/// The most that a line and its context may take in memory.
pub(super) const MAX_LINE: usize = 16 << 20;
pub(super) const MAX_SHOWN: usize = 2000;
/// The memory for a compiled pattern, and for each thread's cache of its states.
const MAX_COMPILED: usize = 10 << 20;
/// A file up to this size takes one read.
const HEAD: usize = 64 << 10;

/// Where a file's search resumes. It restarts at the last match that was sent, so that the match's context is found
/// again, and drops the lines that were already sent.
#[derive(Clone, Copy, prost::Message)]
pub(super) struct Position {
    #[prost(uint64, tag = 1)]
    offset: u64,
    /// Lines before `offset`.
    #[prost(uint64, tag = 2)]
    lines: u64,
    /// The number of the last line sent.
    #[prost(uint64, tag = 3)]
    sent: u64,
}

/// The result for one file. It stops once it has more than a page holds.
#[derive(Default)]
pub(super) struct Found {
    /// Each line, with the position to resume from if it is the first that does not fit.
    pub lines: Vec<(Position, SearchLine)>,
    pub bytes: usize,
    pub skipped: Option<SkipReason>,
}

/// A compiled request.
#[derive(Clone)]
pub(super) struct Pattern {
    matcher: RegexMatcher,
    builder: SearcherBuilder,
    pub paths_only: bool,
}

impl Pattern {
    pub fn new(request: &Search) -> Result<Self> {
        if request.pattern.len() > MAX_PATTERN {
            let message = format_args!("the pattern is over {MAX_PATTERN} bytes");
            return Err(Error::new(Code::TooLarge, message, "Search for a shorter part of it."));
        }
        if request.before.max(request.after) > MAX_CONTEXT {
            let message = format_args!("at most {MAX_CONTEXT} lines of context are given");
            return Err(Error::invalid(message, "Ask for fewer, and read the file for more."));
        }
        let case = SearchCase::try_from(request.case)
            .map_err(|_| Error::invalid("unknown value for case", "Use one that the schema names."))?;
        let matcher = RegexMatcherBuilder::new()
            .fixed_strings(request.literal)
            .case_insensitive(case == SearchCase::Insensitive)
            .case_smart(case == SearchCase::Smart)
            .word(request.word)
            .multi_line(true)
            .crlf(true)
            .line_terminator(Some(b'\n'))
            .ban_byte(Some(0))
            .size_limit(MAX_COMPILED)
            .dfa_size_limit(MAX_COMPILED)
            .build(&request.pattern)
            .map_err(|error| {
                let next = "Give a simpler pattern that fits one line, or search for it as literal text.";
                Error::invalid(format_args!("bad pattern: {error}"), next)
            })?;
        let mut builder = SearcherBuilder::new();
        builder.line_terminator(LineTerminator::byte(b'\n')).binary_detection(BinaryDetection::quit(0));
        builder.heap_limit(Some(MAX_LINE));
        if !request.paths_only {
            builder.before_context(request.before as usize).after_context(request.after as usize);
        }
        Ok(Self { matcher, builder, paths_only: request.paths_only })
    }
}

/// One thread's buffers.
pub(super) struct Grep {
    pattern: Pattern,
    searcher: Searcher,
    head: Vec<u8>,
}

impl Grep {
    pub fn new(pattern: &Pattern) -> Self {
        let searcher = pattern.builder.clone().bom_sniffing(false).build();
        Self { pattern: pattern.clone(), searcher, head: vec![0; HEAD] }
    }

    /// Searches a file of `size` bytes. A large one is given up once it is no longer `wanted`.
    pub fn search(&mut self, file: File, size: u64, position: Position, wanted: &dyn Fn() -> bool) -> Found {
        let Self { pattern, searcher, head } = self;
        let mut sink = Lines { pattern, found: Found::default(), start: position, position, seekable: true };
        if let Err(error) = scan(searcher, head, Source { file, left: size, wanted }, &mut sink) {
            let from_system = error.raw_os_error().is_some();
            sink.found.skipped =
                Some(if from_system { SkipReason::Unreadable } else { SkipReason::LongLine });
        }
        sink.found
    }
}

fn scan(searcher: &mut Searcher, head: &mut [u8], mut source: Source, sink: &mut Lines) -> io::Result<()> {
    let Pattern { matcher, builder, .. } = sink.pattern;
    let offset = sink.start.offset;
    if offset > 0 {
        source.file.seek(SeekFrom::Start(offset))?;
        source.left = source.left.saturating_sub(offset);
    }
    let length = source.read(head)?;
    let mut head = &head[..length];
    match head {
        // Offsets in decoded text say nothing about the file, so each page decodes it from the start.
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] if offset == 0 => {
            sink.seekable = false;
            return builder.build().search_reader(matcher, head.chain(source), sink);
        }
        [0xef, 0xbb, 0xbf, rest @ ..] if offset == 0 => (head, sink.start.offset) = (rest, 3),
        _ => {}
    }
    match source.left {
        0 => searcher.search_slice(matcher, head, sink),
        _ => searcher.search_reader(matcher, head.chain(source), sink),
    }
}

/// A file up to the size that it had when opened, so that one which keeps growing has an end.
struct Source<'a> {
    file: File,
    left: u64,
    wanted: &'a dyn Fn() -> bool,
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = (&self.file).take(if (self.wanted)() { self.left } else { 0 }).read(buffer)?;
        self.left -= length as u64;
        Ok(length)
    }
}

struct Lines<'a> {
    pattern: &'a Pattern,
    found: Found,
    /// Where the searcher's offsets and line numbers count from.
    start: Position,
    position: Position,
    seekable: bool,
}

impl Lines<'_> {
    /// Keeps a line, and says whether more are wanted.
    fn push(&mut self, number: Option<u64>, offset: u64, bytes: &[u8], context: bool) -> bool {
        let number = self.start.lines.saturating_add(number.unwrap_or(1));
        if number <= self.start.sent {
            return true;
        }
        let bytes = bytes.strip_suffix(b"\n").map_or(bytes, |line| line.strip_suffix(b"\r").unwrap_or(line));
        let cut = bytes.len() > MAX_SHOWN;
        let text = String::from_utf8_lossy(if cut { self.excerpt(bytes) } else { bytes }).into();
        let line = SearchLine { number, text, context, cut };
        self.found.bytes += framed(&line);
        self.found.lines.push((self.position, line));
        self.position.sent = number;
        if !context && self.seekable {
            (self.position.offset, self.position.lines) = (self.start.offset + offset, number - 1);
        }
        self.found.bytes <= MAX_PAYLOAD && !self.pattern.paths_only
    }

    /// The part of a long line around its first match, in whole characters.
    fn excerpt<'a>(&self, line: &'a [u8]) -> &'a [u8] {
        let at = self.pattern.matcher.find(line).ok().flatten().map_or(0, |found| found.start());
        let from = at.saturating_sub(MAX_SHOWN / 4).min(line.len() - MAX_SHOWN);
        let starts_char = |at: &usize| line.get(*at).is_none_or(|byte| byte & 0xc0 != 0x80);
        let to = from + MAX_SHOWN;
        &line[(from..from + 4).find(starts_char).unwrap_or(from)
            ..(to - 3..=to).rfind(starts_char).unwrap_or(to)]
    }
}

impl Sink for Lines<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, line: &SinkMatch) -> io::Result<bool> {
        Ok(self.push(line.line_number(), line.absolute_byte_offset(), line.bytes(), false))
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext) -> io::Result<bool> {
        Ok(self.push(line.line_number(), line.absolute_byte_offset(), line.bytes(), true))
    }

    fn binary_data(&mut self, _: &Searcher, _: u64) -> io::Result<bool> {
        self.found.skipped = Some(SkipReason::Binary);
        Ok(false)
    }
}

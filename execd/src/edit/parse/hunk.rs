//! One hunk: its header, where its body ends, and its lines.

use execd_proto::Result;
use execd_proto::tolerance::Kind;

use super::Reader;
use crate::edit::report::Notes;
use crate::text;

/// A hunk. Its lines stay in the patch and are read from there, so a long one costs no memory.
#[derive(Debug, Default)]
pub struct Hunk<'a> {
    /// How many lines of the old and of the new file come before it, if it says.
    pub stated: Option<[usize; 2]>,
    /// It comes after the hunk before it, as in an envelope.
    pub ordered: bool,
    /// An envelope's `@@` lines: each names a line that comes before the hunk.
    pub anchors: &'a [u8],
    /// It ends where the file does.
    pub at_end: bool,
    /// If the patch ends inside this hunk: how many more old and new lines its header promised.
    pub lacks: Option<[usize; 2]>,
    pub body: &'a [u8],
}

/// The text before a patch, or after it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Old,
    New,
}

#[derive(Clone, Copy, Debug)]
pub struct Line<'a> {
    /// The one side that has it, or `None` for context.
    pub only: Option<Side>,
    /// With its CR if it has one, and without its LF.
    pub text: &'a [u8],
    /// False before `\ No newline at end of file`.
    pub newline: bool,
}

impl<'a> Hunk<'a> {
    pub fn lines(&self) -> impl Iterator<Item = Line<'a>> + use<'a> {
        let mut reader = Reader { rest: self.body, number: 0, hunks: 0 };
        std::iter::from_fn(move || {
            let (only, text) = match reader.next()? {
                [b'-', text @ ..] => (Some(Side::Old), text),
                [b'+', text @ ..] => (Some(Side::New), text),
                [b' ', text @ ..] | text => (None, text),
            };
            Some(Line { only, text, newline: reader.take_after("\\").is_none() })
        })
    }

    pub fn side(&self, side: Side) -> impl Iterator<Item = Line<'a>> + use<'a> {
        self.lines().filter(move |line| line.only.is_none_or(|only| only == side))
    }

    pub fn changes(&self) -> bool {
        self.lines().any(|line| line.only.is_some())
    }

    pub fn adds(&self) -> bool {
        self.lines().any(|line| line.only == Some(Side::New))
    }

    /// How many lines come before its first change.
    pub fn leading_context(&self) -> usize {
        self.lines().take_while(|line| line.only.is_none()).count()
    }

    pub fn starts_with_context(&self) -> bool {
        self.lines().next().is_some_and(|line| line.only.is_none())
    }

    pub fn ends_with_context(&self) -> bool {
        self.lines().last().is_some_and(|line| line.only.is_none())
    }

    pub fn anchors(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        text::lines(self.anchors)
            .filter(|line| ranges(line).is_none())
            .map(|line| line[2..].trim_ascii())
            .map(|anchor| anchor.strip_suffix(b"@@").unwrap_or(anchor).trim_ascii())
            .filter(|anchor| !anchor.is_empty())
    }

    /// Notes if a blank context line lost its space. `line` is where the hunk starts in the patch.
    pub(super) fn note_bare_blanks(&self, line: usize, notes: &mut Notes) {
        if text::lines(self.body).any(|line| text::content(line).is_empty()) {
            let what =
                format_args!("the hunk at line {line} of the patch has blank lines without their space");
            notes.add(Kind::BlankContext, what);
        }
    }

    /// Sets `stated` from a header's line numbers. For a side with no lines, a header gives the line before the hunk.
    pub(super) fn state(&mut self, [(old, _), (new, _)]: Ranges) {
        let before = |line: usize, side| line.saturating_sub(self.side(side).next().is_some().into());
        self.stated = Some([before(old, Side::Old), before(new, Side::New)]);
    }

    /// Refuses a `\ No newline` that does not follow the last line of a side.
    pub(super) fn check_markers(&self, header: Reader) -> Result<()> {
        let misplaced = |side| self.side(side).skip_while(|line| line.newline).nth(1).is_some();
        let doubled = || {
            let marks = || text::lines(self.body).map(|line| line[0] == b'\\');
            [true].into_iter().chain(marks()).zip(marks()).any(|(before, this)| before && this)
        };
        let marked = memchr::memchr(b'\\', self.body).is_some();
        if marked && (doubled() || misplaced(Side::Old) || misplaced(Side::New)) {
            let next = "Put `\\ No newline at end of file` only after the file's last line.";
            return Err(header.invalid("starts a hunk with a misplaced `\\` line", next));
        }
        Ok(())
    }
}

/// The first line and the count of lines, of the old side and of the new.
pub(super) type Ranges = [(usize, usize); 2];

/// Reads `@@ -1,2 +3,4 @@`.
pub(super) fn ranges(header: &[u8]) -> Option<Ranges> {
    let mut words =
        header.strip_prefix(b"@@")?.split(|byte| b" @\r\n".contains(byte)).filter(|it| !it.is_empty());
    let mut range = |sign| {
        let word = str::from_utf8(words.next()?).ok()?.strip_prefix(sign)?;
        let (start, count) = word.split_once(',').unwrap_or((word, "1"));
        Some((start.parse::<u32>().ok()? as usize, count.parse::<u32>().ok()? as usize))
    };
    Some([range('-')?, range('+')?])
}

pub(super) fn is_blank(line: &[u8]) -> bool {
    matches!(line, b"" | b"\r")
}

pub(super) fn is_body(line: &[u8]) -> bool {
    is_blank(line) || b" +-\\".contains(&line[0])
}

/// Whether `---` and `+++` lines come next.
pub(super) fn at_names(mut reader: Reader) -> bool {
    reader.take_after("--- ").is_some() && reader.at("+++ ")
}

/// Whether the next lines start a file, though they could be read as a removal and an addition.
fn at_file(mut reader: Reader) -> bool {
    at_names(reader) && {
        let null = reader.by_ref().take(2).filter(|name| name[4..].starts_with(b"/dev/null")).count();
        null > 0 || reader.at("@@")
    }
}

/// Whether a mail's signature comes next, and not the removal of a line `- `.
pub(super) fn at_signature(mut reader: Reader) -> bool {
    matches!(reader.next(), Some(b"-- " | b"--"))
        && reader.peek().is_some_and(|line| !is_body(line) && !at_structure(reader))
}

fn at_structure(reader: Reader) -> bool {
    reader.at_any(&["@@", "diff ", "Index: ", "```", "~~~"])
}

/// Skips the lines that could belong to a hunk, except for trailing blank ones.
fn pass_body(reader: &mut Reader) {
    let mut ahead = *reader;
    while !at_file(ahead)
        && !at_signature(ahead)
        && let Some(line) = ahead.next().filter(|line| is_body(line))
    {
        if !is_blank(line) {
            *reader = ahead;
        }
    }
}

/// Where the body ends, if the header's counts are right.
fn counted(mut reader: Reader, [(_, mut old), (_, mut new)]: Ranges, git: bool) -> Option<Reader> {
    while old + new > 0 || reader.at("\\") {
        // Without `diff --git` lines, counts that are one too high would swallow the next file's `---` and `+++`.
        if !git && at_file(reader) {
            return None;
        }
        let (from_old, from_new) = match reader.next()? {
            [b'\\', ..] => (0, 0),
            [b'-', ..] => (1, 0),
            [b'+', ..] => (0, 1),
            line if is_body(line) => (1, 1),
            _ => return None,
        };
        (old, new) = (old.checked_sub(from_old)?, new.checked_sub(from_new)?);
    }
    let mut beyond = reader;
    pass_body(&mut beyond);
    beyond.since(reader).trim_ascii().is_empty().then_some(reader)
}

/// Reads a hunk of a unified diff, and says whether its counts were right. If both are 0, it has no body.
pub(super) fn read<'a>(reader: &mut Reader<'a>, git: bool) -> Result<(Hunk<'a>, bool)> {
    reader.count_hunk()?;
    let header = *reader;
    let ranges = reader.next().and_then(ranges);
    let start = *reader;
    let end = ranges.and_then(|ranges| counted(start, ranges, git));
    if let Some(end) = end {
        *reader = end;
    } else {
        pass_body(reader);
        // With no counts to go by, text straight after the body may be a line of it that lost its sign.
        if reader.peek().is_some_and(|line| !is_body(line)) && !at_structure(*reader) {
            return Err(unsigned(*reader));
        }
    }
    let mut hunk = Hunk { body: reader.since(start), ..Hunk::default() };
    if hunk.body.is_empty() && end.is_none() {
        return Err(header.invalid("starts a hunk that has no lines", "Add the hunk's lines, or remove it."));
    }
    hunk.check_markers(header)?;
    if let Some(ranges) = ranges {
        hunk.state(ranges);
        if end.is_none() && reader.rest.trim_ascii().is_empty() {
            let lacks = |side: Side| ranges[side as usize].1.checked_sub(hunk.side(side).count());
            hunk.lacks = lacks(Side::Old).zip(lacks(Side::New)).map(Into::into);
        }
    }
    Ok((hunk, end.is_some()))
}

pub(super) fn unsigned(reader: Reader) -> execd_proto::Error {
    reader.invalid("is in a hunk but has no sign", "Start each line of a hunk with a space, `-` or `+`.")
}

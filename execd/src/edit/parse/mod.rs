//! Parses a patch. Everything here is a pure function of its bytes and of which paths exist. No line that could be a
//! change is skipped: it is understood or refused.

mod envelope;
mod hunk;
mod names;
mod prefixes;
mod subdirectory;
mod unified;

use std::borrow::Cow;
use std::fmt::Display;

use execd_proto::tolerance::Kind;
use execd_proto::{Code, Error, Result};

use super::binary::Binary;
use super::report::Notes;
use super::{MAX_FILES, MAX_HUNKS};
use crate::text::encoding::Encoding;
use crate::text::{self, BOM};
pub use hunk::{Hunk, Line, Side};
pub use subdirectory::parse_in;

/// What a patch does to one file.
#[derive(Debug, Default)]
pub struct Section<'a> {
    pub verb: Verb,
    /// The file that results, or that is deleted.
    pub path: Vec<u8>,
    /// The file that is renamed or copied.
    pub from: Option<Vec<u8>>,
    pub old_mode: Option<Mode>,
    pub new_mode: Option<Mode>,
    pub blobs: Blobs<'a>,
    pub body: Body<'a>,
    /// A commit message comes before it, so it and what follows describe a later tree.
    pub starts_commit: bool,
    /// For each side, how many bytes of its name came before the path, as `./` does.
    pub lead: [usize; 2],
}

/// A path as a patch spells it: the length of what came before it, and the path.
pub type Name<'a> = (usize, &'a [u8]);

impl Section<'_> {
    /// The file that results, or that is deleted.
    pub fn name(&self) -> Name<'_> {
        (self.lead[self.side() as usize], &self.path)
    }

    /// The file that it starts from.
    pub fn source(&self) -> Name<'_> {
        self.from.as_deref().map_or(self.name(), |from| (self.lead[Side::Old as usize], from))
    }

    fn side(&self) -> Side {
        if self.verb == Verb::Delete { Side::Old } else { Side::New }
    }

    fn make_relative(&mut self, tree: &Tree) {
        let mut lead = self.lead;
        for (side, path) in self.paths() {
            let length = path.len() - tree.relative(path).len();
            path.drain(..length);
            lead[side as usize] += length;
        }
        self.lead = lead;
    }

    /// Its one or two paths, each with the side that names it.
    fn paths(&mut self) -> impl Iterator<Item = (Side, &mut Vec<u8>)> {
        let side = self.side();
        self.from.iter_mut().map(|from| (Side::Old, from)).chain([(side, &mut self.path)])
    }
}

/// The workspace, as far as resolving a patch's file names needs it.
pub struct Tree<'a> {
    /// The workspace's real path.
    pub root: &'a [u8],
    /// Whether anything is at a path.
    pub has: &'a dyn Fn(&[u8]) -> bool,
}

impl Tree<'_> {
    /// A name less the workspace's own path, or a leading `./`. Unlike a typed path, `ROOT//x` stays absolute.
    fn relative<'n>(&self, name: &'n [u8]) -> &'n [u8] {
        let inside = [self.root, b"."].into_iter().find_map(|dir| name.strip_prefix(dir)?.strip_prefix(b"/"));
        inside.filter(|rest| rest.first().is_some_and(|first| *first != b'/')).unwrap_or(name)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Verb {
    #[default]
    Change,
    Create,
    Delete,
    Rename,
    Copy,
}

/// What git records of a file's mode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Plain,
    Executable,
    Symlink,
}

/// The ids on git's `index` line, in hex and often abbreviated. Empty without one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Blobs<'a> {
    pub old: &'a [u8],
    pub new: &'a [u8],
}

#[derive(Debug, Default)]
pub enum Body<'a> {
    /// No content changes: the section has only headers.
    #[default]
    None,
    Text(Vec<Hunk<'a>>),
    Binary(Binary<'a>),
    /// Delete the file whatever it holds.
    Any,
}

/// Undoes what saving or pasting did to a patch: UTF-16, a BOM, CRLF, indentation.
pub fn unwrap<'a>(patch: &'a [u8], notes: &mut Notes) -> Result<Cow<'a, [u8]>> {
    let encoding = Encoding::Unnamed.or_marked(patch);
    let broken = |_| Error::invalid("the patch is not valid UTF-16", "Save it as UTF-8 and send it again.");
    let mut patch = encoding.decode(patch).map_err(broken)?;
    if encoding.converts() {
        notes.add(Kind::PatchEncoding, "the patch is in UTF-16");
    } else if patch.starts_with(BOM) {
        notes.add(Kind::PatchEncoding, "the patch starts with a byte order mark");
    }
    if patch.starts_with(BOM) {
        patch.to_mut().drain(..BOM.len());
    }
    if text::has_cr_endings(&patch) {
        notes.add(Kind::PatchEncoding, "the patch was saved with CR line endings");
        patch = text::swap(&patch, b'\r', b'\n').into();
    }

    // No tool ends a header with CR or indents it, so the first one shows what happened to every line.
    let header = text::lines(&patch)
        .find(|line| opens_patch(line))
        .or_else(|| text::lines(&patch).find(|line| opens_patch(line.trim_ascii_start())))
        .unwrap_or_default();
    let header_indent = indent_of(header);
    let is_envelope = envelope::opens(header.trim_ascii_start());
    let indent = if is_envelope { envelope::indent(&patch, header) } else { header_indent };
    let is_indented = !header_indent.is_empty() || !indent.is_empty();
    let crlf = header.ends_with(b"\r\n");
    if crlf {
        notes.add(Kind::PatchEncoding, "the patch was saved with CRLF line endings");
    }
    if is_indented {
        notes.add(Kind::Wrapping, "the patch is indented");
    }
    if !crlf && !is_indented {
        return Ok(patch);
    }
    let (mut plain, mut header) = (Vec::with_capacity(patch.len()), Some(header));
    for line in text::lines(&patch) {
        let is_header = header.take_if(|header| *header == line).is_some();
        let line = line.strip_prefix(if is_header { header_indent } else { indent }).unwrap_or(line);
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        plain.extend_from_slice(line.strip_suffix(b"\r").filter(|_| crlf).unwrap_or(line));
        plain.push(b'\n');
    }
    Ok(plain.into())
}

fn indent_of(line: &[u8]) -> &[u8] {
    &line[..line.len() - line.trim_ascii_start().len()]
}

fn opens_patch(line: &[u8]) -> bool {
    line.starts_with(b"diff --git ") || line.starts_with(b"+++ ") || envelope::opens(line)
}

/// Reads an unwrapped patch in either dialect. There is at least one section.
pub fn parse<'a>(patch: &'a [u8], tree: &Tree, notes: &mut Notes) -> Result<Vec<Section<'a>>> {
    let reader = Reader { rest: patch, number: 1, hunks: 0 };
    let mut sections = match text::lines(patch).find(|line| opens_patch(line)) {
        Some(header) if envelope::opens(header) => envelope::parse(reader, notes)?,
        _ => unified::parse(reader, tree, notes)?,
    };
    if sections.is_empty() {
        let message = match patch {
            _ if patch.trim_ascii().is_empty() => "the patch is empty",
            _ if patch.starts_with(b"\x1b[") => "the patch has colour codes in it",
            _ if patch.contains(&0) => "the patch has NUL bytes, as UTF-16 without a byte order mark does",
            _ => "the patch names no file to change",
        };
        let next = "Send a unified diff as `git diff --no-color` writes it, or a `*** Begin Patch` envelope.";
        return Err(Error::invalid(message, next));
    }
    sections.iter_mut().for_each(|section| section.make_relative(tree));
    Ok(sections)
}

/// A position in a patch. A copy looks ahead.
#[derive(Clone, Copy)]
struct Reader<'a> {
    rest: &'a [u8],
    /// Of the next line, from 1.
    number: usize,
    hunks: usize,
}

impl<'a> Iterator for Reader<'a> {
    /// A line without its LF.
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let line = text::lines(self.rest).next()?;
        self.rest = &self.rest[line.len()..];
        self.number += 1;
        Some(line.strip_suffix(b"\n").unwrap_or(line))
    }
}

impl<'a> Reader<'a> {
    fn peek(mut self) -> Option<&'a [u8]> {
        self.next()
    }

    fn at(self, prefix: &str) -> bool {
        self.rest.starts_with(prefix.as_bytes())
    }

    fn at_any(self, prefixes: &[&str]) -> bool {
        prefixes.iter().any(|prefix| self.at(prefix))
    }

    /// Takes the next line if it starts with `prefix`, and gives the rest of it.
    fn take_after(&mut self, prefix: &str) -> Option<&'a [u8]> {
        if self.at(prefix) { self.next().map(|line| &line[prefix.len()..]) } else { None }
    }

    /// All that was read since `start`.
    fn since(self, start: Self) -> &'a [u8] {
        &start.rest[..start.rest.len() - self.rest.len()]
    }

    fn count_hunk(&mut self) -> Result<()> {
        self.hunks += 1;
        if self.hunks > MAX_HUNKS { Err(too_many(MAX_HUNKS, "hunks")) } else { Ok(()) }
    }

    /// A refusal that quotes the next line.
    fn refuse(self, code: Code, what: impl Display, next: &str) -> Error {
        let line = text::excerpt(self.peek().unwrap_or_default(), 0);
        Error::new(code, format_args!("line {} of the patch {what}: {line}", self.number), next)
            .with_detail("patch_line", self.number)
    }

    fn invalid(self, what: impl Display, next: &str) -> Error {
        self.refuse(Code::InvalidRequest, what, next)
    }
}

fn push<'a>(sections: &mut Vec<Section<'a>>, section: Section<'a>) -> Result<()> {
    sections.push(section);
    if sections.len() > MAX_FILES { Err(too_many(MAX_FILES, "files")) } else { Ok(()) }
}

fn too_many(limit: usize, what: &str) -> Error {
    Error::new(Code::TooLarge, format_args!("the patch has more than {limit} {what}"), "Send it in parts.")
}

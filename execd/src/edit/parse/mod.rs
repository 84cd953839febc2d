//! Parses a patch. Everything here is a pure function of its bytes and of which paths exist. No line that could be a
//! change is skipped: it is understood or refused.

mod between;
mod envelope;
mod git;
mod hunk;
mod names;
mod prefixes;
mod subdirectory;
mod unified;
mod wrapping;

use std::fmt::Display;

use execd_proto::{Code, Error, Result};

use super::binary::Binary;
use super::report::Notes;
use super::{MAX_FILES, MAX_HUNKS};
use crate::text;
pub use hunk::{Hunk, Line, Side};
pub use subdirectory::parse_in;
pub use wrapping::unwrap;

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

fn indent_of(line: &[u8]) -> &[u8] {
    &line[..line.len() - line.trim_ascii_start().len()]
}

/// The line that tells which dialect a patch is in.
fn first_header(patch: &[u8]) -> Option<&[u8]> {
    text::lines(patch).find(|line| opens_patch(line))
}

fn opens_patch(line: &[u8]) -> bool {
    line.starts_with(b"diff --git ") || line.starts_with(b"+++ ") || envelope::opens(line)
}

/// Reads an unwrapped patch in either dialect. There is at least one section.
pub fn parse<'a>(patch: &'a [u8], tree: &Tree, notes: &mut Notes) -> Result<Vec<Section<'a>>> {
    let reader = Reader { rest: patch, number: 1, hunks: 0 };
    let mut sections = match first_header(patch) {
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

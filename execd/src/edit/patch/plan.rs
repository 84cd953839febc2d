//! Turns each of a patch's sections into a step of the draft, or finds that it is applied already.

use execd_proto::edited_file::Kind;
use execd_proto::{Code, EditedFile, Error, FileKind, Result};
use execd_tree::errors::{about, os_error};
use execd_tree::path::encode;
use execd_tree::{Entry, NewMode};
use rustix::io::Errno;

use super::content::Contents;
use super::draft::{Content, Made, Step, unwritten};
use super::targets::{self, Target};
use crate::edit::parse::{Body, Mode, Section, Verb};
use crate::edit::report::written;
use crate::text::MAX_TEXT;

/// One file's state relative to the patch.
enum State {
    /// Its step is in the draft.
    Pending,
    /// The patch only sets a mode, which the file already has.
    Unchanged,
    /// The patch is already applied to it. The error is reported if that is not so of the other files.
    Applied(Error),
    /// It is to be deleted and does not exist: either the patch is applied, or the path is wrong.
    Missing(Error),
}

/// Adds all sections to the draft in `contents`.
pub fn work_out<'a>(contents: Contents<'a>, sections: &'a [Section<'a>]) -> Result<Contents<'a>> {
    let mut plan = Plan { contents, steps: Vec::new(), is_series: false };
    refuse_if_applied(plan.add_all(sections)?)?;
    Ok(plan.contents)
}

/// Refuses a patch that is there already, in whole or in part.
fn refuse_if_applied(states: Vec<State>) -> Result<()> {
    let (mut pending, mut obstacle, mut evident) = (false, None, false);
    for state in states {
        evident |= matches!(state, State::Unchanged | State::Applied(_));
        match state {
            State::Pending => pending = true,
            State::Unchanged => {}
            State::Applied(error) | State::Missing(error) => _ = obstacle.get_or_insert(error),
        }
    }
    if evident && !pending {
        let next = "Go on without it: the files already have its changes.";
        return Err(Error::new(Code::AlreadyApplied, "the patch is already applied", next));
    }
    obstacle.map_or(Ok(()), Err)
}

struct Plan<'a> {
    contents: Contents<'a>,
    /// Of the present round.
    steps: Vec<Step<'a>>,
    /// The patch has more than one round.
    is_series: bool,
}

impl<'a> Plan<'a> {
    fn add_all(&mut self, sections: &'a [Section<'a>]) -> Result<Vec<State>> {
        let mut states = Vec::new();
        while states.len() < sections.len() {
            let round = targets::resolve(&self.contents.draft, &sections[states.len()..])?;
            self.is_series = round.len() < sections.len();
            for target in &round {
                let state = self.add(target).map_err(|error| about(&target.section.path, error));
                states.push(state.map_err(|error| self.numbered(states.len() + 1, error))?);
            }
            self.contents.draft.advance(std::mem::take(&mut self.steps));
        }
        Ok(states)
    }

    /// In a series, a path does not tell which section is meant.
    fn numbered(&self, section: usize, error: Error) -> Error {
        if !self.is_series {
            return error;
        }
        let message = format!("section {section} of the patch: {}", error.message);
        Error { message, ..error }.with_detail("section", section)
    }

    fn step(&mut self, target: &Target, made: Option<Made<'a>>, file: EditedFile) -> State {
        let removes = matches!(target.verb, Verb::Delete | Verb::Rename).then(|| target.old.clone());
        self.steps.push(Step { removes, makes: made.map(|made| (target.new.clone(), made)), file });
        State::Pending
    }

    fn add(&mut self, target: &Target<'a>) -> Result<State> {
        let Target { section, verb, old, new, taken } = target;
        self.contents.notes.path = encode(&new.path);
        if *taken {
            let exists = os_error("create", &new.path, Errno::EXIST);
            return if self.contents.is_result(target) { Ok(State::Applied(exists)) } else { Err(exists) };
        }
        if *verb == Verb::Delete {
            return self.delete(target);
        }
        if matches!(section.body, Body::None)
            && let Some(state) = self.without_reading(target)
        {
            return Ok(state);
        }
        let bytes = match self.contents.make(target) {
            Err(error) if error.is(Code::AlreadyApplied) => {
                let message = "its hunks are already applied, but the rest of the patch is not";
                let partly =
                    Error::new(Code::NoMatch, message, "Send only the changes that are still missing.");
                let whole = *verb == Verb::Change && new_mode(target).is_none();
                return if whole { Ok(State::Applied(about(&section.path, partly))) } else { Err(partly) };
            }
            made => made?,
        };
        if matches!(verb, Verb::Change | Verb::Rename) && !matches!(section.body, Body::None) {
            old.refuse_read_only()?;
        }
        let mut file = described(target, &bytes);
        let content = if target.is_symlink() {
            file.hash.clear();
            symlink(bytes)?
        } else {
            Content::File(bytes.into())
        };
        let (mode, origin) = self.attributes(target);
        Ok(self.step(target, Some(Made { name: section.name(), content, mode, origin }), file))
    }

    /// The mode of a section's result, and the file on disk whose attributes it keeps.
    fn attributes(&self, Target { section, verb, old, .. }: &Target) -> (NewMode, Option<Entry>) {
        let (mode, origin) = match self.contents.draft.made(&old.path) {
            _ if *verb == Verb::Create => (NewMode::Keep, None),
            Some(earlier) => (earlier.mode, earlier.origin.clone()),
            None => (NewMode::Keep, Some(old.clone())),
        };
        let mode = match (mode, section.new_mode.map(executable)) {
            (NewMode::Exact(earlier), Some(new)) => NewMode::Exact(new.applied_to(earlier)),
            (earlier, new) => new.unwrap_or(earlier),
        };
        if *verb != Verb::Copy {
            return (mode, origin);
        }
        let original = origin.and_then(|it| it.found).filter(|meta| meta.kind == FileKind::File);
        (original.map_or(mode, |meta| NewMode::Exact(mode.applied_to(meta.mode))), None)
    }

    fn delete(&mut self, target: &Target) -> Result<State> {
        let old = &target.old;
        if old.found.is_none() {
            return Ok(State::Missing(os_error("delete", &old.path, Errno::NOENT)));
        }
        self.contents.check_deletion(target)?;
        Ok(self.step(target, None, unwritten(old, Kind::Deleted)))
    }

    /// Plans a mode change, or the rename of a file too large for memory, without reading the file.
    fn without_reading(&mut self, target: &Target<'a>) -> Option<State> {
        let Target { section, verb, old, new, .. } = target;
        let found = old.found.filter(|meta| meta.kind == FileKind::File)?;
        let file = match (verb, new_mode(target)) {
            (Verb::Change, None) => return Some(State::Unchanged),
            // A chmod would also affect the inode's other hard links, such as one in an installer's cache.
            _ if found.links > 1 => return None,
            // A later section may need the content.
            _ if self.is_series => return None,
            (Verb::Change, Some(_)) => unwritten(new, Kind::Modified),
            (Verb::Rename, _) if found.size > MAX_TEXT => {
                EditedFile { from: encode(&old.path), ..unwritten(new, Kind::Renamed) }
            }
            _ => return None,
        };
        let (mode, origin) = (new_mode(target).map_or(NewMode::Keep, NewMode::Exact), Some(old.clone()));
        Some(self.step(
            target,
            Some(Made { name: section.name(), content: Content::Kept, mode, origin }),
            file,
        ))
    }
}

fn executable(mode: Mode) -> NewMode {
    NewMode::Executable(mode == Mode::Executable)
}

/// The mode that the patch gives an existing file, if git would see a difference.
fn new_mode(target: &Target) -> Option<u32> {
    let old = target.old.found.filter(|meta| meta.kind == FileKind::File)?.mode;
    Some(executable(target.section.new_mode?).applied_to(old)).filter(|new| (new ^ old) & 0o100 != 0)
}

fn symlink(target: Vec<u8>) -> Result<Content> {
    if target.is_empty() || target.contains(&0) {
        let message = "a symlink's target cannot be empty or have a NUL byte";
        return Err(Error::invalid(message, "Give the target as the hunk's one line."));
    }
    Ok(Content::Symlink(target.into()))
}

fn described(Target { verb, old, new, .. }: &Target, bytes: &[u8]) -> EditedFile {
    match verb {
        Verb::Rename => {
            EditedFile { from: encode(&old.path), ..written(new, Kind::Renamed, Some(old), bytes) }
        }
        Verb::Copy => EditedFile { from: encode(&old.path), ..written(new, Kind::Copied, None, bytes) },
        Verb::Create => written(new, Kind::Created, None, bytes),
        _ => written(new, Kind::Modified, Some(old), bytes),
    }
}

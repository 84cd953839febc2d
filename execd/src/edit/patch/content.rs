//! What a patch makes of one file's bytes.

use bytes::Bytes;
use execd_proto::{Code, Error, FileKind, Result};
use execd_tree::Entry;
use execd_tree::errors::not_a_file;

use super::draft::{Content, Draft};
use super::targets::Target;
use crate::edit::applied::already_applied;
use crate::edit::parse::{Body, Section, Verb};
use crate::edit::report::Notes;
use crate::edit::{Work, binary, check_size, hunks};
use crate::files::change::Change;
use crate::git::format::is_blob;
use crate::text::encoding::Encoding;
use crate::text::{self, MAX_TEXT};

/// The digits of a SHA-1 id.
const FULL_ID: usize = 40;

pub struct Contents<'a> {
    pub change: &'a Change,
    pub draft: Draft<'a>,
    /// The encoding that the request names.
    pub encoding: Encoding,
    pub(super) work: Work,
    pub notes: Notes,
}

impl Contents<'_> {
    /// The file's new bytes.
    pub fn make(&mut self, target: &Target) -> Result<Vec<u8>> {
        let old = if target.verb == Verb::Create { Bytes::new() } else { self.read(target, &target.old)? };
        let new = self.apply(target, &old)?;
        check_size(new.len())?;
        self.work.add(&new).map(|()| new)
    }

    /// Whether the destination already holds what the patch would put there.
    pub fn is_result(&mut self, target: &Target) -> bool {
        let Ok(there) = self.read(target, &target.new) else { return false };
        match (target.verb, &target.section.body) {
            (Verb::Rename, _) if target.old.found.is_some() => false,
            (Verb::Rename, Body::None) => true,
            (Verb::Rename, _) => {
                self.apply(target, &there).is_err_and(|error| error.is(Code::AlreadyApplied))
            }
            _ => self.make(target).is_ok_and(|new| new == there),
        }
    }

    /// Refuses to delete anything but the file that the patch describes.
    pub fn check_deletion(&mut self, target: &Target) -> Result<()> {
        let Target { section, old, .. } = target;
        if let Some(found) = old.found.filter(|meta| !matches!(meta.kind, FileKind::File | FileKind::Symlink))
        {
            return Err(not_a_file(&old.path, found.kind));
        }
        if matches!(section.body, Body::Any) {
            return Ok(());
        }
        let old = self.read(target, old)?;
        let is_empty = |bytes: &[u8]| {
            Encoding::Unnamed.or_marked(bytes).decode(bytes).is_ok_and(|it| text::without_bom(&it).is_empty())
        };
        match self.apply(target, &old) {
            Ok(rest) if is_empty(&rest) || is_blob(&old, section.blobs.old) => Ok(()),
            Err(error) if !error.is(Code::AlreadyApplied) => Err(error),
            _ => {
                let message = "it is to be deleted, but does not hold just what the patch removes";
                Err(Error::new(Code::NoMatch, message, "Remove all its lines in the patch, or use `remove`."))
            }
        }
    }

    fn apply(&mut self, target: &Target, old: &[u8]) -> Result<Vec<u8>> {
        // A symlink's target is a name, and not text.
        let named = if target.is_symlink() { Encoding::Utf8 } else { self.encoding };
        let Section { body, blobs, verb, .. } = target.section;
        match body {
            Body::None | Body::Any => Ok(old.into()),
            Body::Text(hunks) => hunks::apply(old, hunks, *blobs, named, &mut self.notes),
            // A binary hunk has no context, so only git's ids tie it to a file.
            Body::Binary(_) if blobs.old.len() != FULL_ID => {
                let message = "a binary hunk needs an `index` line with whole SHA-1 ids";
                Err(Error::new(Code::Unsupported, message, "Send the file with `write`."))
            }
            Body::Binary(hunk) if *verb == Verb::Create || is_blob(old, blobs.old) => {
                let new = hunk.apply(old)?;
                if *verb == Verb::Delete || is_blob(&new, blobs.new) {
                    Ok(new)
                } else {
                    Err(binary::corrupt())
                }
            }
            Body::Binary(_) if is_blob(old, blobs.new) => Err(already_applied()),
            Body::Binary(_) => {
                let message = "it is not the file that the binary hunk was made from";
                let next = "Make the diff against this file, or send it with `write`.";
                Err(Error::new(Code::NoMatch, message, next))
            }
        }
    }

    fn read(&mut self, target: &Target, entry: &Entry) -> Result<Bytes> {
        let made = self.draft.made(&entry.path).map(|made| &made.content);
        let bytes = match entry.found {
            Some(meta) if target.is_symlink() && meta.kind != FileKind::Symlink => {
                let message = "the patch is for a symlink, and this is not one";
                return Err(Error::new(Code::WrongType, message, "Use `stat` to see what is there."));
            }
            Some(meta) if meta.kind != FileKind::File && !target.is_symlink() => {
                return Err(not_a_file(&entry.path, meta.kind));
            }
            _ if let Some(Content::File(bytes) | Content::Symlink(bytes)) = made => bytes.clone(),
            Some(_) if target.is_symlink() => self.change.root().read_link(&entry.path)?.into(),
            _ => self.change.read(entry, MAX_TEXT)?,
        };
        self.work.add(&bytes).map(|()| bytes)
    }
}

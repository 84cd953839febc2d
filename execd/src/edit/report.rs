//! The lists in the reply to a patch or an edit, bounded so that it fits a frame.

use std::fmt::Display;

use execd_proto::text::show_path;
use execd_proto::tolerance::Kind;
use execd_proto::{EditedFile, MAX_PAYLOAD, Message, Tolerance, edited_file};
use execd_tree::{Entry, path};

use crate::paging::framed;

/// The share of a reply that each of its two lists may fill.
const LIST_ROOM: usize = MAX_PAYLOAD / 2;

/// The tolerances that a patch needed.
#[derive(Default)]
pub struct Notes {
    /// The file that the next notes are about, in wire encoding.
    pub path: String,
    pub list: List<Tolerance>,
}

impl Notes {
    pub fn add(&mut self, kind: Kind, what: impl Display) {
        self.push(kind, 0, 0, what);
    }

    pub fn hunk(&mut self, kind: Kind, index: usize, what: &str) {
        self.push(kind, index + 1, 0, format_args!("hunk {} {what}", index + 1));
    }

    pub fn offset(&mut self, index: usize, line: usize, offset: i64) {
        let what = format_args!("hunk {} is at line {line} (offset {offset:+})", index + 1);
        self.push(Kind::Offset, index + 1, offset.clamp(i32::MIN.into(), i32::MAX.into()) as i32, what);
    }

    fn push(&mut self, kind: Kind, hunk: usize, offset: i32, what: impl Display) {
        let path = &self.path;
        self.list.push_with(|| {
            let message =
                if path.is_empty() { what.to_string() } else { format!("{}: {what}", show_path(path)) };
            Tolerance { kind: kind.into(), message, path: path.clone(), hunk: hunk as u32, offset }
        });
    }
}

/// The first items of a list, and a count of those that did not fit.
#[derive(Default)]
pub struct List<T> {
    pub items: Vec<T>,
    pub omitted: u32,
    size: usize,
}

impl<T: Message> List<T> {
    fn push_with(&mut self, item: impl FnOnce() -> T) {
        match (self.omitted == 0).then(item).map(|item| (self.size + framed(&item), item)) {
            Some((size @ ..=LIST_ROOM, item)) => {
                self.size = size;
                self.items.push(item);
            }
            _ => self.omitted += 1,
        }
    }

    /// What is left of the reply.
    pub fn room_left(&self) -> usize {
        MAX_PAYLOAD - self.size
    }
}

impl FromIterator<EditedFile> for List<EditedFile> {
    fn from_iter<I: IntoIterator<Item = EditedFile>>(files: I) -> Self {
        let mut list = Self::default();
        files.into_iter().for_each(|file| list.push_with(|| file));
        list
    }
}

/// Describes a file that is written anew in place of `replaced`.
pub fn written(at: &Entry, kind: edited_file::Kind, replaced: Option<&Entry>, bytes: &[u8]) -> EditedFile {
    EditedFile {
        path: path::encode(&at.path),
        kind: kind.into(),
        from: String::new(),
        hash: blake3::hash(bytes).to_string(),
        hard_link_split: replaced.and_then(|old| old.found).is_some_and(|meta| meta.links > 1),
    }
}

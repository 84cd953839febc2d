//! Changing text in place.
//!
//! [`patch`] and [`edit`] each lock the workspace's files with a `Change`, compute every new file in memory, and commit
//! them all in one transaction. A patch goes through `parse` into sections of hunks; `locate` finds each hunk in its
//! file, and `splice` writes the result. These modules are pure functions of bytes.

mod applied;
mod binary;
pub(crate) mod diff;
pub(crate) mod hunks;
mod literal;
mod locate;
mod mismatch;
mod nearest;
pub(crate) mod parse;
mod patch;
mod replace;
pub(crate) mod report;
mod splice;

use std::path::PathBuf;

use execd_proto::{Code, Error, Result};
use execd_tree::errors::about;
use execd_tree::path::{any_from_bytes, names_a_directory};

pub(crate) use self::literal::edit;
pub(crate) use self::patch::patch;
use crate::text::MAX_TEXT;

const MAX_PATCH: u64 = 64 << 20;
const MAX_FILES: usize = 50_000;
const MAX_HUNKS: usize = 500_000;
const MAX_LINES: usize = 8 << 20;
/// The most bytes that one action reads and produces in all.
const MAX_WORK: u64 = 1 << 30;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("patch_bytes", MAX_PATCH),
    ("patch_files", MAX_FILES as u64),
    ("patch_hunks", MAX_HUNKS as u64),
    ("edited_file_bytes", MAX_TEXT),
    ("edited_file_lines", MAX_LINES as u64),
    ("edit_work_bytes", MAX_WORK),
];

fn too_large(what: &str, limit: u64, unit: &str) -> Error {
    let message = format_args!("{what} more than {limit} {unit}, which is the limit for a patch or an edit");
    Error::new(Code::TooLarge, message, "Use `write`, or change it with a command.")
}

fn check_size(size: usize) -> Result<()> {
    if size as u64 > MAX_TEXT { Err(too_large("it would have", MAX_TEXT, "bytes")) } else { Ok(()) }
}

fn check_lines(text: &[u8]) -> Result<()> {
    let too_many = text.len() > MAX_LINES && crate::text::count_newlines(text) > MAX_LINES;
    if too_many { Err(too_large("it has", MAX_LINES as u64, "lines")) } else { Ok(()) }
}

fn file_path(name: &[u8]) -> Result<PathBuf> {
    let path = any_from_bytes(name)?;
    if names_a_directory(&path) {
        let next = "End the path with the file's name.";
        return Err(about(name, Error::new(Code::WrongType, "only a directory's path ends so", next)));
    }
    Ok(path)
}

/// Counts the bytes that an action reads and makes, which bounds its memory and its time.
#[derive(Default)]
struct Work(u64);

impl Work {
    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.0 += bytes.len() as u64;
        if self.0 <= MAX_WORK {
            return Ok(());
        }
        let message = format_args!("the action would go through more than {MAX_WORK} bytes in all");
        Err(Error::new(Code::TooLarge, message, "Send it in parts."))
    }
}

//! The internals of the parsers, for the targets in `fuzz/`. They are no part of the API.

pub use crate::committer::fuzzing::*;
pub use crate::edit::diff::Diff;
pub use crate::edit::hunks::apply;
pub use crate::edit::parse::{Body, Hunk, Section, Side, Tree, Verb, parse, unwrap};
pub use crate::edit::report::Notes;
pub use crate::git::index::{Index, Parts, fingerprint, replace_ids, restat, with_checksum};
pub use crate::git::merge_file::{Lines, merge_file};
pub use crate::git::rules::Rules;
pub use crate::text::BOM;
pub use crate::text::encoding::Encoding;

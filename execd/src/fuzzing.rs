//! The internals of the patch engine, for the targets in `fuzz/`. They are no part of the API.

pub use crate::edit::diff::Diff;
pub use crate::edit::hunks::apply;
pub use crate::edit::parse::{Body, Hunk, Section, Side, Tree, Verb, parse, unwrap};
pub use crate::edit::report::Notes;
pub use crate::text::BOM;
pub use crate::text::encoding::Encoding;

//! What the targets in `fuzz/` reach. No part of the API.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use execd_proto::{Digest, Error, Reply, Result};

pub use crate::edit::diff::Diff;
pub use crate::edit::encoding::Encoding;
pub use crate::edit::hunks::apply;
pub use crate::edit::parse::{Body, Hunk, Section, Side, Tree, Verb, parse, unwrap};
pub use crate::edit::report::Notes;
pub use crate::edit::text::BOM;
use crate::files::root::{Follow, Root};
use crate::files::{Files, path};

/// A path that travelled, and the place beneath `root` that it leads to.
pub fn resolve(root: &Path, wire: &str) -> Result<(PathBuf, PathBuf)> {
    let path = path::decode(wire)?;
    let entry = Root::open(root).map_err(Error::internal)?.resolve(&path, Follow::All)?;
    Ok((path, entry.path))
}

/// Recovers as a start does, and gives the receipts.
pub fn recover(root: &Path, journal: OwnedFd) -> io::Result<Vec<(String, Digest, Option<Reply>)>> {
    let (_, receipts) = Files::open(root, Some(journal))?;
    Ok(receipts.into_iter().map(|it| (it.id, it.digest, it.reply)).collect())
}

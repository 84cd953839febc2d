//! What a copy is made from: an entry and all that it holds, listed before any of it is read.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Code, FileKind, Result};
use execd_tree::data::MAX_FILE;
use execd_tree::errors::{changed_meanwhile, not_a_file, path_error, too_large};
use execd_tree::path::show;
use execd_tree::{Meta, Piece, Root, Shape};

/// The most entries in one copy. Each takes memory.
pub(super) const MAX_ENTRIES: usize = 250_000;
/// So many bytes of a path count as one more entry.
const PATH_BYTES: usize = 256;

/// Resolved paths and what was there. The top is first, and a directory comes before what it holds.
pub(super) struct Listing(pub Vec<(PathBuf, Meta)>);

impl Listing {
    /// Lists up to `most` entries. `look` describes each that is beneath the top, or leaves it out.
    pub fn of(
        root: &Root,
        (top, meta): (&Path, Meta),
        most: usize,
        mut look: impl FnMut(&Path) -> Result<Option<Meta>>,
    ) -> Result<Self> {
        let (mut all, mut next, mut count) = (vec![(top.to_path_buf(), meta)], 0, 1);
        while let Some((dir, meta)) = all.get(next) {
            next += 1;
            for path in if meta.is_dir() { root.children(dir)? } else { Vec::new() } {
                let Some(meta) = look(&path)? else { continue };
                count += 1 + path.as_os_str().len() / PATH_BYTES;
                if count > most {
                    let message = format_args!("{} holds more than {most} entries", show(top));
                    return Err(path_error(Code::TooLarge, top, message, "Run `cp` or `mv` as a command."));
                }
                all.push((path, meta));
            }
        }
        Ok(Self(all))
    }

    /// The size of all its files.
    pub fn bytes(&self) -> u64 {
        let files = self.0.iter().filter(|(_, meta)| meta.kind == FileKind::File);
        files.map(|(_, meta)| meta.size).fold(0, u64::saturating_add)
    }

    /// A copy whose top is at `to`, with the same modes and times.
    pub fn pieces(&self, root: &Arc<Root>, to: &Path) -> Result<Vec<Piece>> {
        let depth = self.0.first().map_or(0, |(top, _)| top.iter().count());
        let piece = |(path, meta): &(PathBuf, Meta)| {
            let Meta { kind, size, mode, modified_ns, .. } = *meta;
            let shape = match kind {
                FileKind::File if size > MAX_FILE => return Err(too_large(path, size, MAX_FILE)),
                FileKind::File => Shape::File { root: root.clone(), path: path.clone(), size },
                FileKind::Directory => Shape::Directory,
                FileKind::Symlink => Shape::Symlink(root.read_link(path)?),
                FileKind::Fifo => Shape::Fifo,
                _ => return Err(not_a_file(path, kind)),
            };
            let path = to.iter().chain(path.iter().skip(depth)).collect();
            Ok(Piece { path, shape, mode, modified_ns, group: None })
        };
        self.0.iter().map(piece).collect()
    }

    /// Refuses if a file was rewritten before `later` was listed. One that only grew, as a log does, was copied whole
    /// as it was.
    pub fn check_not_rewritten(&self, later: &Self) -> Result<()> {
        let later: HashMap<_, _> = later.0.iter().map(|(path, meta)| (path, meta)).collect();
        let is_torn = |(path, old): &&(PathBuf, Meta)| {
            let differs = |new: &&Meta| {
                new.version() != old.version() && (new.inode != old.inode || new.size <= old.size)
            };
            old.kind == FileKind::File && later.get(path).is_some_and(differs)
        };
        self.0.iter().find(is_torn).map_or(Ok(()), |(path, _)| Err(changed_meanwhile(path)))
    }

    /// Refuses if `later` differs at all.
    pub fn check_same(&self, later: &Self) -> Result<()> {
        let facts = |(path, meta): &(PathBuf, Meta)| (path.clone(), meta.version(), meta.mode);
        let is_same = self.0.iter().map(facts).eq(later.0.iter().map(facts));
        self.0.first().filter(|_| !is_same).map_or(Ok(()), |(top, _)| Err(changed_meanwhile(top)))
    }
}

//! The ignore files that are in force in a directory.

use std::sync::Arc;

use execd_policy::globs::{Globs, Malformed};

pub(crate) const MAX_IGNORE_FILE: u64 = 256 << 10;
/// The rules that a walk or a watch holds at once. Compiled, they can take hundreds of times their length.
pub(crate) const MAX_RULE_BYTES: usize = 1 << 20;
/// What an ignore file counts for beside its rules.
const FILE_COST: usize = 64;

/// Innermost first. Each file holds a `Room`, which accounts for its memory.
pub struct Rules<Room>(Option<Arc<Layer<Room>>>);

struct Layer<Room> {
    globs: Globs,
    /// How much of a path names the directory that the file is in.
    prefix: usize,
    outer: Rules<Room>,
    room: Room,
}

impl<Room> Default for Rules<Room> {
    fn default() -> Self {
        Self(None)
    }
}

impl<Room> Clone for Rules<Room> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Room> Rules<Room> {
    /// These rules, overridden by an ignore file in `dir`. `None` if `reserve` has no room for so many bytes.
    pub fn with(&self, dir: &[u8], file: &[u8], reserve: impl FnOnce(usize) -> Option<Room>) -> Option<Self> {
        let text = String::from_utf8_lossy(file);
        let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
        let room = reserve(FILE_COST + lines.clone().map(|line| line.len() + 1).sum::<usize>())?;
        let globs = Globs::new(lines, Malformed::Skipped).ok()?;
        let prefix = dir.len() + usize::from(!matches!(dir, [] | [b'/']));
        Some(Self(Some(Arc::new(Layer { globs, prefix, outer: self.clone(), room }))))
    }

    /// Whether they ignore an entry of their directory.
    pub fn ignore(&self, path: &[u8], is_dir: bool) -> bool {
        self.layers().find_map(|layer| layer.globs.decide(path.get(layer.prefix..)?, is_dir)).unwrap_or(false)
    }

    pub fn rooms(&self) -> impl Iterator<Item = &Room> {
        self.layers().map(|layer| &layer.room)
    }

    fn layers(&self) -> impl Iterator<Item = &Layer<Room>> {
        std::iter::successors(self.0.as_deref(), |layer| layer.outer.0.as_deref())
    }
}

//! The paths that a request selects, each with everything beneath it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Result};
use execd_tree::errors::{leads_outside, path_error};
use execd_tree::path::{decode, locate, show};
use execd_tree::snapshot::FileState;

use super::changes::Change;
use super::home::is_home;
use super::merge::Delta;
use super::view::View;
use crate::git::in_git_directory;

/// An empty set selects all.
#[derive(Default)]
pub(super) struct Selection(HashSet<PathBuf>);

impl Selection {
    pub fn new(view: &View, paths: &[String]) -> Result<Self> {
        let locate = |wire: &String| {
            let path = decode(wire)?;
            locate(&view.path, &path).filter(|it| !is_home(it)).ok_or_else(|| leads_outside(&path))
        };
        let paths = paths.iter().map(locate).collect::<Result<HashSet<_>>>()?;
        Ok(Self(if paths.contains(Path::new("")) { HashSet::new() } else { paths }))
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(PathBuf::as_path)
    }

    pub fn is_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, path: &Path) -> bool {
        self.is_all() || path.ancestors().any(|it| self.0.contains(it))
    }

    /// Whether the request names this very path.
    pub fn names(&self, path: &Path) -> bool {
        self.0.contains(path)
    }

    /// Refuses a path that cannot be committed by itself, or has no change.
    pub fn check(&self, changes: &[Change]) -> Result<()> {
        for path in &self.0 {
            let refusal = |code, why: &str, next: &str| {
                path_error(code, path, format_args!("{} {why}", show(path)), next)
            };
            if in_git_directory(path) {
                let next = "Name the whole `.git`, or leave it out.";
                return Err(refusal(Code::InvalidRequest, "is only a part of git's state", next));
            }
            let next = changes.get(changes.partition_point(|it| it.path < *path));
            if !next.is_some_and(|it| it.path.starts_with(path)) {
                let next = "Name only paths that the branch's list of changes shows.";
                return Err(refusal(Code::NotFound, "has no change in the branch", next));
            }
        }
        Ok(())
    }

    /// Whether a change is selected, or is a new directory that a selected one needs.
    pub fn takes(&self, Delta { path, base, new, .. }: &Delta) -> bool {
        let is_new_dir =
            new.as_ref().is_some_and(FileState::is_dir) && !base.state().is_some_and(FileState::is_dir);
        self.covers(path) || (is_new_dir && self.0.iter().any(|it| it.starts_with(path)))
    }
}

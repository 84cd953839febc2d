//! Merges each path by itself, reading no more of a file than that needs.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use execd_proto::Result;
use execd_tree::Root;
use execd_tree::path::split;
use execd_tree::snapshot::{self, FileState, Origin, Pick, Verdict};

use super::{Delta, Fate, Item, lines};
use crate::committer::base::Base;
use crate::committer::content::{Reader, may_match};
use crate::committer::ignore::Ignore;
use crate::committer::repository::{Direction, Role, role};
use crate::git::in_git_directory;
use crate::git::merge_file::Lines;

/// The git directories that are added or deleted whole. There is no state to merge in those.
pub(super) fn whole_repositories(deltas: &[Delta]) -> BTreeSet<PathBuf> {
    let heads = deltas.iter().filter(|it| it.path.ends_with("HEAD") && in_git_directory(&it.path));
    let dirs: BTreeSet<_> = heads.map(|it| split(&it.path).0).filter(|it| role(it) == Role::File).collect();
    let comes_or_goes = |it: &&Delta| it.new.is_none() || it.base == Origin::Absent;
    deltas
        .iter()
        .filter(|it| dirs.contains(&*it.path))
        .filter(comes_or_goes)
        .map(|it| it.path.clone())
        .collect()
}

pub(super) struct Judge<'a> {
    pub base: &'a Base,
    pub reader: &'a Reader,
    pub target: &'a Arc<Root>,
    pub direction: Direction,
    pub ignore: &'a Ignore<'a>,
    pub whole: &'a BTreeSet<PathBuf>,
}

impl Judge<'_> {
    pub fn item(&self, item: &mut Item) -> Result<()> {
        let Delta { path, new, .. } = &item.delta;
        item.found = self.target.look(path)?;
        item.target = item.found.map(FileState::from);
        let is_whole = !self.whole.is_empty() && path.ancestors().any(|it| self.whole.contains(it));
        item.fate = match role(path) {
            // A lock that a killed git left would block the other side's.
            Role::Local if new.is_some() || !is_whole => Fate::Keep,
            Role::Object if new.is_some() => {
                if item.found.is_none() {
                    Fate::Take
                } else {
                    Fate::Keep
                }
            }
            // Later commits and tags may refer to it.
            Role::Object if !is_whole => Fate::Keep,
            Role::State if !is_whole => Fate::Git,
            _ => {
                self.file(item);
                return Ok(());
            }
        };
        Ok(())
    }

    fn file(&self, item: &mut Item) {
        let Delta { path, base, new, source } = &mut item.delta;
        let into_branch = self.direction.is_into_branch();
        // It is copied all the same, lest the owner's next save show at once.
        if into_branch && new.as_ref().is_some_and(|it| !it.is_dir()) && self.base.view.shows_through(path) {
            return item.fate = Fate::Take;
        }
        if let Some(target) = &mut item.target {
            match base.state().filter(|was| was.stamp() == target.stamp() && !into_branch) {
                Some(was) if !was.content.is_empty() => target.content.clone_from(&was.content),
                _ if may_match(target, base.state(), path) || may_match(target, new.as_ref(), path) => {
                    self.reader.fill(self.target, path, target)
                }
                _ => {}
            }
            new.iter_mut()
                .filter(|new| may_match(new, Some(target), path))
                .for_each(|new| self.reader.fill(&source.0, &source.1, new));
        }
        let (fate, conflict) = match snapshot::merge(base, item.target.as_ref(), new.as_ref()) {
            Verdict::Keep if self.both_wrote(item) => {
                (Fate::Take, Some("both sides wrote the same to it, and each may mean to add that"))
            }
            Verdict::Keep => (Fate::Keep, None),
            // A server that has it open would go on writing to the old file.
            Verdict::Take if into_branch && self.base.view.upper.is_being_written(&item.delta.path) => {
                (Fate::Take, Some("a command has it open for writing"))
            }
            Verdict::Take => (Fate::Take, None),
            Verdict::Conflict(why) => (Fate::Take, Some(why)),
            Verdict::Combine { mode, content: content @ Pick::Lines } => {
                match lines::merge(self.base, self.target, self.direction, &item.delta) {
                    Ok(Lines::Clean(_)) => (Fate::Combine { mode, content }, None),
                    Ok(Lines::Marked(_)) => {
                        (Fate::Combine { mode, content }, Some("both sides changed the same lines"))
                    }
                    Err(why) => (Fate::Take, Some(why)),
                }
            }
            Verdict::Combine { mode, content } => (Fate::Combine { mode, content }, None),
        };
        let is_commit = matches!(self.direction, Direction::Commit { .. }) && fate != Fate::Keep;
        let has_markers =
            || (is_commit && lines::has_markers(self.base, &item.delta)).then_some(lines::STILL_MARKED);
        (item.fate, item.conflict) = (fate, conflict.or_else(has_markers).map(String::from));
    }

    /// Whether both sides have written a live file that is now the same on both. If two runs each appended the same
    /// line, a commit would keep only one of the two.
    fn both_wrote(&self, Item { delta: Delta { path, base, .. }, target, .. }: &Item) -> bool {
        let Some(target) = target.as_ref().filter(|it| it.is_file() && it.size > 0) else { return false };
        matches!(self.direction, Direction::Commit { .. })
            && self.base.is_live(path)
            && !in_git_directory(path)
            && base
                .state()
                .map_or_else(|| self.ignore.top(path, false).is_none(), |was| !was.has_content_of(target))
    }
}

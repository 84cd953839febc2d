//! A checkout's HEAD, the commit that it names, its index and its files must go on agreeing with one another.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use execd_proto::Result;
use execd_tree::path::{as_path, show};

use super::layout::{Part, place};
use super::refs::{Value, describe, short};
use super::sides::{Files, Three};
use super::staging::staged;
use super::{BY_HAND, Direction, Repository, Role};
use crate::git::GIT;

/// The files by which git knows that an operation is in progress.
pub(super) const OPERATIONS: [(&str, &str); 7] = [
    ("rebase-merge", "a rebase"),
    ("rebase-apply", "a rebase or `git am`"),
    ("MERGE_HEAD", "a merge"),
    ("CHERRY_PICK_HEAD", "a cherry-pick"),
    ("REVERT_HEAD", "a revert"),
    ("sequencer", "a cherry-pick or revert"),
    ("BISECT_LOG", "a bisection"),
];

/// The main worktree, or a linked one.
pub(super) struct Checkout {
    /// Its git directory.
    pub dir: PathBuf,
    pub head: Three<Option<Value>>,
    pub commit: Three<Option<String>>,
}

impl Checkout {
    pub fn head_path(&self) -> PathBuf {
        self.dir.join("HEAD")
    }

    /// The git branch that each side is on.
    fn git_branch(&self) -> Three<Option<&Value>> {
        self.head.map(|head| head.as_ref().filter(|it| matches!(it, Value::Symbolic(_))))
    }

    fn source_moved(&self) -> bool {
        self.head.source_changed() || self.commit.source_changed()
    }

    fn target_moved(&self) -> bool {
        self.head.target_changed() || self.commit.target_changed()
    }

    /// Where each side is, for a message.
    fn positions(&self, direction: Direction) -> String {
        let (heads, commits) = (self.head.by_owner(direction), self.commit.by_owner(direction));
        let position = |head: &Option<Value>, commit: &Option<String>| match (head, commit) {
            (Some(name @ Value::Symbolic(_)), Some(id)) => format!("{name} at {}", short(id)),
            _ => describe(head),
        };
        let (ours, theirs) = (position(heads.0, commits.0), position(heads.1, commits.1));
        format!("{} is on {ours}, and the workspace on {theirs}", direction.other_side())
    }

    fn operation(&self, files: &Files) -> Option<&'static str> {
        let has = |name: &str| files.keys().any(|it| it.starts_with(self.dir.join(name)));
        OPERATIONS.into_iter().find(|(name, _)| has(name)).map(|(_, what)| what)
    }
}

impl Repository<'_> {
    /// The checkouts that both sides have. What lies in any other git directory is dealt with here.
    pub(super) fn checkouts(&mut self) -> Result<Vec<Checkout>> {
        let mut dirs = self.target_dirs()?;
        dirs.extend(self.changed.iter().map(|(_, it)| it.dir.to_owned()));
        let mut checkouts = Vec::new();
        for dir in dirs {
            let head = self.refs.get(&dir.join("HEAD"))?;
            if head.source.is_none() || matches!(head.target, None | Some(Value::Broken)) {
                self.merge_stray(&dir, &head)?;
                continue;
            }
            let refs = &self.refs;
            let source = refs.resolve(head.source.clone(), |it| Ok(refs.get(it)?.source))?;
            let target = refs.resolve(head.target.clone(), |it| Ok(refs.get(it)?.target))?;
            let mut is_known = head.base.is_some();
            let base = refs.resolve(head.base.clone().flatten(), |it| {
                let value = refs.get(it)?.base;
                is_known &= value.is_some();
                Ok(value.flatten())
            })?;
            let commit = Three { base: is_known.then_some(base), source, target };
            self.known.extend(commit.by_owner(self.direction).1.clone());
            checkouts.push(Checkout { dir, head, commit });
        }
        Ok(checkouts)
    }

    /// The git directories of the target's worktrees.
    fn target_dirs(&self) -> Result<BTreeSet<PathBuf>> {
        let worktrees = self.common.join("worktrees");
        let linked = self.sides.merge.target.list(&worktrees)?.into_iter().filter(|(_, is_dir)| *is_dir);
        Ok(linked.map(|(name, _)| worktrees.join(name)).chain([self.common.to_owned()]).collect())
    }

    /// Merges a directory that git does not take for a repository on one of the sides.
    fn merge_stray(&mut self, dir: &Path, head: &Three<Option<Value>>) -> Result<()> {
        let is_lost = head.source.is_none() != head.target.is_none() && head.base != Some(None);
        let (inside, rest): (Vec<_>, _) =
            std::mem::take(&mut self.changed).into_iter().partition(|(_, it)| it.dir == dir);
        self.changed = rest;
        for (path, place) in inside.into_iter().filter(|(_, it)| it.role == Role::State) {
            if !is_lost {
                self.take_whole(path, vec![path.into()])?;
            } else if place.part != Some(Part::Note) && staged(&self.sides.read(path)?).is_pending() {
                self.refuse(
                    dir,
                    "one side has removed this repository, and the other has changed it",
                    BY_HAND,
                );
                break;
            }
        }
        Ok(())
    }

    pub(super) fn merge_checkout(&mut self, checkout: &Checkout) -> Result<()> {
        let (index, is_own) = (checkout.dir.join("index"), checkout.dir == self.git.own);
        let is_changed =
            |part| self.changed.iter().any(|(_, it)| it.dir == checkout.dir && it.part == Some(part));
        let (has_reftable, has_operation) = (is_changed(Part::Reftable), is_changed(Part::Operation));
        if has_reftable {
            let (before, paths) = (self.writes.len(), self.files_of(&checkout.dir, Part::Reftable)?);
            self.take_whole(&checkout.dir.join("reftable"), paths.into_iter().collect())?;
            self.outcome.moved |= is_own && self.writes.len() > before;
        }
        let is_following = self.direction == Direction::Follow;
        let reads_index = self.sides.is_changed(&index) || (is_following && checkout.source_moved());
        let staged = reads_index.then(|| self.sides.read(&index)).transpose()?.map(|it| staged(&it));
        let moved = checkout.source_moved() || staged.as_ref().is_some_and(Three::source_changed);
        if is_own {
            self.outcome.moved |= moved;
            self.outcome.switched = checkout.git_branch().source_changed();
        }
        if (moved || has_operation) && !self.merge_operation(checkout, moved)? {
            return Ok(());
        }
        let agree = checkout.head.source == checkout.head.target
            && checkout.commit.source == checkout.commit.target
            && staged.as_ref().is_none_or(|it| it.source == it.target);
        if is_following
            && moved
            && !agree
            && (checkout.target_moved() || staged.is_some_and(|it| it.target_changed()))
        {
            let positions = checkout.positions(self.direction);
            self.conflict(
                &checkout.head_path(),
                format_args!("both have committed, staged or switched: {positions}"),
            );
            return Ok(());
        }
        self.merge_switch(checkout)
    }

    /// The files of one part of a git directory, on any side.
    fn files_of(&self, dir: &Path, part: Part) -> Result<BTreeSet<PathBuf>> {
        let is_wanted = |path: &Path| place(path).is_some_and(|it| it.dir == dir && it.part == Some(part));
        let mut paths: BTreeSet<_> =
            self.changed_in(part).into_iter().filter(|it| is_wanted(it)).map(PathBuf::from).collect();
        for side in [self.sides.merge.source, self.sides.merge.target] {
            paths.extend(self.sides.walk(side, dir, is_wanted)?.into_iter().map(|(path, _)| path));
        }
        Ok(paths)
    }

    /// An operation in progress counts on HEAD and the index staying as it left them. Returns whether it merged.
    fn merge_operation(&mut self, checkout: &Checkout, source_moved: bool) -> Result<bool> {
        let files = self.sides.read_all(self.files_of(&checkout.dir, Part::Operation)?)?;
        let going_on = files.map(|it| checkout.operation(it));
        let is_disturbed = (files.target_changed() && (source_moved || files.source_changed()))
            || (files.source_changed() && going_on.source.is_some() && checkout.target_moved());
        let is_forced = self.direction.is_forced();
        if is_disturbed && files.source != files.target && !is_forced {
            let (ours, theirs) = going_on.by_owner(self.direction);
            let who =
                theirs.map(|it| ("the workspace", it)).or(ours.map(|it| (self.direction.other_side(), it)));
            if let Some((who, what)) = who {
                let why = format_args!(
                    "{who} is in the middle of {what}, and the other side has changed git's state"
                );
                let way_on = self.direction.first_or_as("Finish or abort that");
                self.refuse(&checkout.head_path(), why, &way_on);
                return Ok(false);
            }
        }
        if files.is_pending() && (is_forced || !files.target_changed()) {
            self.writes.extend(files.into_writes());
        }
        Ok(true)
    }

    /// Where the sides are on different git branches and both have moved, merging each ref alone would leave one
    /// side's commits in the files and the index, but not in HEAD.
    fn merge_switch(&mut self, checkout: &Checkout) -> Result<()> {
        let (git_branch, direction) = (checkout.git_branch(), self.direction);
        if git_branch.source == git_branch.target || direction.is_forced() {
            return Ok(());
        }
        let [source_ref, target_ref] =
            [&checkout.head.source, &checkout.head.target].map(|it| self.refs.named_by(it));
        let differs = |path: &Option<PathBuf>, changed: fn(&Three<Option<Value>>) -> bool| -> Result<bool> {
            let value = path.as_ref().map(|it| self.refs.get(it)).transpose()?;
            Ok(value.is_some_and(|it| changed(&it) && it.source != it.target))
        };
        // One side has switched to a git branch that the other has moved.
        let is_crossed = (git_branch.source_changed() && differs(&source_ref, Three::target_changed)?)
            || (git_branch.target_changed() && differs(&target_ref, Three::source_changed)?);
        if !(is_crossed || (checkout.source_moved() && checkout.target_moved())) {
            return Ok(());
        }
        let (our_head, their_head) = checkout.head.by_owner(direction);
        let (tip, onto) = checkout.commit.by_owner(direction);
        let (ours, theirs) = git_branch.by_owner(direction);
        let (we_switched, they_switched) = (!git_branch.was(ours), !git_branch.was(theirs));
        let our_ref = self.refs.named_by(our_head);
        let our_value = our_ref.as_ref().map(|it| self.refs.get(it)).transpose()?;
        let is_new = our_value.as_ref().is_some_and(|it| it.was(&None) && it.by_owner(direction).1.is_none());
        let is_update = matches!(direction, Direction::Update { .. });
        // The work goes on where the branch chose, if that is a git branch of its own making. Else an update takes it
        // to where the owner is.
        let stays = we_switched && is_new && (is_update || !they_switched);
        let (head, path) =
            (checkout.head_path(), if stays { our_ref.clone() } else { self.refs.named_by(their_head) });
        let path = path.unwrap_or(head.clone());
        let mut replayed = Err(String::new());
        if let (Some(old), Some(tip), Some(onto)) = (&checkout.commit.base, tip, onto)
            && !is_crossed
            && (stays || (is_update && !we_switched))
        {
            replayed = self.replay_to(&path, old.as_deref(), tip, onto)?;
        }
        if let Err(why) = replayed {
            if !direction.has_markers() {
                self.conflict(&head, format_args!("{}{why}", checkout.positions(direction)));
                return Ok(());
            }
            self.set_aside(tip.as_deref());
            self.reset.insert(checkout.dir.clone());
            // If the branch moved the git branch that the owner is now on, that is kept too.
            let moved =
                Some(self.refs.get(&path)?).filter(|it| it.target_changed() && it.source != it.target);
            self.set_aside(moved.and_then(|it| it.target).as_ref().and_then(Value::id));
            self.decide(&path, onto.clone().map(Value::Id));
        }
        self.decided.entry(head).or_insert(if stays { our_head } else { their_head }.clone());
        if let (false, Some(left), Some(value)) = (we_switched, our_ref, our_value) {
            self.decide(&left, value.source);
        }
        Ok(())
    }

    /// Refuses, as git does, to move or check out a git branch under a worktree whose files would stay as they are.
    pub(super) fn guard_checkouts(&mut self) -> Result<()> {
        // A forced rewind overwrites the workspace's state, and no other worktree's.
        let is_forced = self.direction.is_forced() && !matches!(self.direction, Direction::Rewind { .. });
        if is_forced || self.direction.is_into_branch() || self.decided.is_empty() {
            return Ok(());
        }
        let mut dirs = self.target_dirs()?;
        // A bare repository has a HEAD, but nothing checked out.
        if self.common != self.git.own
            && !self.sides.merge.target.list(self.common)?.iter().any(|it| it.0 == "index")
        {
            dirs.remove(self.common);
        }
        let mut taken = Vec::new();
        for dir in &dirs {
            taken.push(self.refs.named_by(&self.merged_ref(&dir.join("HEAD"))?));
        }
        for (dir, current) in dirs.iter().zip(&taken) {
            let (head, mut held) = (self.refs.get(&dir.join("HEAD"))?, Vec::new());
            if !self.has_files_of(dir)?
                || *current != self.refs.named_by(&head.source)
                || self.was_switched_to(dir, current.as_deref())?
            {
                held.extend(current.clone());
            }
            for name in ["rebase-merge/head-name", "rebase-apply/head-name"].map(|it| dir.join(it)) {
                let rebased = self.sides.read(&name)?.target.filter(|_| !self.writes.contains_key(&name));
                held.extend(
                    self.refs.named_by(&rebased.map(|it| Value::Symbolic(as_path(it.trim_ascii()).into()))),
                );
            }
            let is_newly_shared = *current != self.refs.named_by(&head.target)
                && taken.iter().filter(|it| *it == current).count() > 1;
            let mut refused =
                current.clone().filter(|_| is_newly_shared).map(|it| (it, "another worktree".into()));
            for path in held {
                if self.merged_ref(&path)? != self.refs.get(&path)?.target {
                    refused = Some((path, format!("the worktree of {}", show(dir))));
                }
            }
            if let Some((path, by)) = refused {
                let way_on = self.direction.first_or_as("Switch that to another git branch");
                self.refuse(&path, format_args!("{by} has it checked out"), &way_on);
            }
        }
        Ok(())
    }

    /// Whether the owner has gone to `current` since the commit that is being undone. An undo knows only what its
    /// commit wrote, which need not include HEAD. But a commit that moved a checkout wrote its reflog or index, and
    /// one that made its git branch found no reflog.
    fn was_switched_to(&self, dir: &Path, current: Option<&Path>) -> Result<bool> {
        let is_changed = |name: &str| self.sides.is_changed(&dir.join(name));
        let (Direction::Undo { .. }, Some(current), false) = (self.direction, current, is_changed("HEAD"))
        else {
            return Ok(false);
        };
        let had_log = self.sides.file(self.sides.merge.source, &dir.join("logs/HEAD"))?.is_some();
        Ok(!(is_changed("logs/HEAD") || is_changed("index"))
            || (had_log && self.merged_ref(current)?.is_none()))
    }

    /// Whether the work tree of a git directory lies in the workspace, and so is merged along with it.
    fn has_files_of(&self, dir: &Path) -> Result<bool> {
        if dir == self.git.own || dir == self.common {
            return Ok(dir == self.git.own || dir != GIT);
        }
        let pointer = self.sides.file(self.sides.merge.target, &dir.join("gitdir"))?.unwrap_or_default();
        let top = execd_tree::path::locate(&self.git.branch, &dir.join(as_path(pointer.trim_ascii())));
        Ok(top.is_some() || as_path(&pointer).starts_with(&self.git.workspace))
    }
}

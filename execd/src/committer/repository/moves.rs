//! Decides where each ref goes.

use std::path::{Path, PathBuf};

use execd_proto::Result;

use super::checkout::Checkout;
use super::layout::{Part, place};
use super::refs::{Value, describe, is_ref_name, short};
use super::replay::{Attempt, Replay};
use super::sides::Three;
use super::{Direction, Repository};

/// Beneath this, an update keeps the commits that it could not replay. These refs never leave the branch.
pub(in crate::committer) const SET_ASIDE: &str = "refs/execd/set-aside";

/// The ref that a path holds or logs, from `refs/` or `HEAD` on. `None` if git would ignore it, or it never crosses.
pub(super) fn crossing_name(path: &Path) -> Option<&Path> {
    let place = place(path).filter(|it| matches!(it.part, Some(Part::Ref | Part::Reflog)))?;
    let name = place.name.strip_prefix("logs").unwrap_or(place.name);
    (name == "HEAD" || (is_ref_name(name) && !name.starts_with(SET_ASIDE))).then_some(name)
}

impl Repository<'_> {
    pub(super) fn merge_refs(&mut self, checkouts: &[Checkout]) -> Result<()> {
        let mut paths = self.refs.repacked()?;
        paths.extend(self.changed_in(Part::Ref).into_iter().map(PathBuf::from));
        for path in paths {
            let Some(name) = crossing_name(&path).filter(|_| !self.decided.contains_key(&path)) else {
                continue;
            };
            let value = self.refs.get(&path)?;
            if !value.is_pending() {
                continue;
            }
            self.known
                .extend(value.by_owner(self.direction).1.as_ref().and_then(Value::id).map(String::from));
            if !value.target_changed() {
                self.decide(&path, value.source);
            } else if name.starts_with("refs/remotes") || name.starts_with("refs/prefetch") {
                self.merge_tracking(&path, value)?;
            } else {
                self.merge_diverged(&path, name, value, checkouts)?;
            }
        }
        Ok(())
    }

    /// Settles a ref on a value that one of the sides has.
    pub(super) fn decide(&mut self, path: &Path, value: Option<Value>) {
        if let Some(Value::Id(id)) = &value {
            self.bring(id, path);
        }
        self.decided.insert(path.into(), value);
    }

    /// Both fetched. The later commit wins, and in any doubt the workspace, since the next fetch sets it right.
    fn merge_tracking(&mut self, path: &Path, value: Three<Option<Value>>) -> Result<()> {
        let (branch, workspace) = value.by_owner(self.direction);
        let is_ahead = match (self.direction, branch, workspace) {
            (
                Direction::Commit { .. } | Direction::Update { .. },
                Some(Value::Id(ours)),
                Some(Value::Id(theirs)),
            ) => self.scratch(ours)?.is_ancestor(theirs, ours)?,
            _ => false,
        };
        self.decide(path, if is_ahead { branch } else { workspace }.clone());
        Ok(())
    }

    fn merge_diverged(
        &mut self,
        path: &Path,
        name: &Path,
        value: Three<Option<Value>>,
        checkouts: &[Checkout],
    ) -> Result<()> {
        let (branch, workspace) = value.by_owner(self.direction);
        let is_on_it = |head: &Option<Value>| self.refs.named_by(head).as_deref() == Some(path);
        let was_unborn = checkouts.iter().any(|it| it.head.base.as_ref().is_some_and(is_on_it));
        let moves_with_it = |it: &&Checkout| it.head_path() == path || is_on_it(&it.head.target);
        let affected: Vec<_> = checkouts.iter().filter(moves_with_it).map(|it| it.dir.clone()).collect();
        // In a submodule, a detached HEAD is a choice of version rather than a line of work.
        let is_history = name.starts_with("refs/heads") || path == self.git.own.join("HEAD");
        let mut why = String::new();
        if let (true, Some(old), Some(Value::Id(tip)), Some(Value::Id(onto))) =
            (is_history, &value.base, branch, workspace)
            && (matches!(old, Some(Value::Id(_))) || (old.is_none() && was_unborn))
        {
            match self.replay_to(path, old.as_ref().and_then(Value::id), tip, onto)? {
                Ok(()) => return Ok(()),
                Err(reason) => why = reason,
            }
        }
        if self.direction.is_forced() {
            self.decide(path, value.source);
        } else if self.direction.has_markers() {
            self.set_aside(branch.as_ref().and_then(Value::id));
            self.reset.extend(affected);
            self.decide(path, value.source);
        } else {
            let (ours, theirs) = (describe(branch), describe(workspace));
            let who = self.direction.other_side();
            self.conflict(path, format_args!("{who} sets it to {ours}, and the workspace to {theirs}{why}"));
        }
        Ok(())
    }

    /// Sets a ref to `onto` plus the commits from `old` to `tip`. A refusal's reason is a clause to append, or empty.
    pub(super) fn replay_to(
        &mut self,
        path: &Path,
        old: Option<&str>,
        tip: &str,
        onto: &str,
    ) -> Result<Attempt<()>> {
        if self.direction == Direction::Follow || self.direction.goes_back() {
            return Ok(Err(String::new()));
        }
        let (id, count) = match (Replay { git: self.scratch(tip)?, old, tip, onto, now: self.now }).run()? {
            Ok(replayed) => replayed,
            Err(reason) => return Ok(Err(format!(": {reason}"))),
        };
        self.outcome.replayed += count;
        self.known.insert(onto.into());
        self.needed.insert(id.clone(), path.into());
        self.decided.insert(path.into(), Some(Value::Id(id)));
        Ok(Ok(()))
    }

    /// Keeps the branch's commit under a name of its own.
    pub(super) fn set_aside(&mut self, id: Option<&str>) {
        let Some(id) = id else { return };
        let name = format!("{SET_ASIDE}/{}", short(id));
        if self.decided.insert(self.common.join(&name), Some(Value::Id(id.into()))).is_none() {
            let space = if self.outcome.set_aside.is_empty() { "" } else { " " };
            self.outcome.set_aside += &format!("{space}{name}");
        }
    }
}

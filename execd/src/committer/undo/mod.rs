//! The `undo` action: merges what the workspace held before a commit back into it, with what the commit left as the base.

pub mod data;

use std::collections::HashMap;
use std::path::Path;

use execd_proto::{FileKind, Result, Undo, UndoResult};
use execd_tree::path::as_path;
use execd_tree::snapshot::{FileState, Origin};

use self::data::{Item, List, UndoData, nothing_kept};
use crate::committer::apply::{self, Retime, Write, refuse_protected};
use crate::committer::base::notes::Record;
use crate::committer::base::{Base, cannot_use};
use crate::committer::content::{self, Reader};
use crate::committer::merge::lines::refuse_conflicts;
use crate::committer::merge::{Delta, Plan};
use crate::committer::repository::Direction;
use crate::committer::service::State;
use crate::context::Context;
use crate::workspace::Workspace;

pub(in crate::committer) fn undo(
    state: &mut State,
    cx: &Context<Workspace>,
    &Undo { force, .. }: &Undo,
) -> Result<UndoResult> {
    let (base, view, reader) = (&*state.base, &state.base.view, &Reader::default());
    state.meter.start(0);
    let data = UndoData::last(&state.state_dir, &cx.shared.ledger).ok_or_else(nothing_kept)?;
    let list = data.list()?;
    let delta = |(index, Item { path, before, after }): (usize, &Item)| Delta {
        path: as_path(path).into(),
        base: after.clone().into(),
        new: before.clone(),
        source: data.old_file(index),
    };
    let deltas =
        list.changes.iter().enumerate().map(delta).filter(|it| view.workspace.reaches(&it.path)).collect();
    let mut plan = Plan::new(base, reader, deltas, Direction::Undo { force }, &state.git)?;

    // An undo may delete a hidden path, if the commit added it and it is unchanged since.
    let hidden =
        plan.items.values().filter(|it| it.is_written() && (it.conflict.is_some() || it.delta.new.is_some()));
    let hidden = hidden.map(|it| &*it.delta.path).chain(plan.git.writes.iter().map(|it| &*it.0));
    let written = plan.items.values().filter(|it| it.is_written()).map(|it| &*it.delta.path);
    let sealed =
        written.chain(plan.git.writes.iter().map(|it| &*it.0)).filter(|it| view.path_rules.seals(it));
    let protected: Vec<_> = hidden.filter(|it| view.path_rules.hides(it)).chain(sealed).collect();
    let next = "Ask the workspace's owner to undo it under a policy that leaves these paths alone.";
    refuse_protected(&protected, "nothing was undone", next)?;
    if force {
        plan.force();
    }
    let what = "nothing was undone, because the workspace has changed since the commit";
    refuse_conflicts(
        base,
        &plan,
        what,
        "Save what you need of these, then overwrite them with `force` (--force).",
    )?;

    let writes = apply::writes(base, &plan)?;
    let moved = moved_back(base, &list, &writes, reader)?;
    state.history.iter_mut().try_for_each(|history| history.remember_base(&moved))?;
    state.meter.start(writes.iter().filter(|it| it.new.is_some()).count());
    let restored = writes.iter().filter(|it| !crate::committer::home::is_home(&it.path)).count() as u64;
    let result =
        UndoResult { restored, merged: plan.merged(), earlier: data.earlier, ..UndoResult::default() };
    let transaction =
        apply::transaction(&view.workspace, &writes, &retimes(base, &list)?, force, &state.meter)?;
    let _locks = apply::lock_git(&plan, &state.state_dir)?;
    transaction.commit(&view.workspace, &mut state.journal, |_| {
        data.spend_by(&cx.id).map_err(cannot_use("record the undo"))?;
        base.propose(&cx.id, &moved)?;
        Ok(((), cx.receipt::<Undo>(&result)?))
    })?;
    // If this is not saved, the receipt confirms it.
    let _ = base.confirm(moved);
    data.discard();
    Ok(result)
}

fn retimes(base: &Base, list: &List) -> Result<Vec<Retime>> {
    let mut retimes = Vec::new();
    for Item { path, before, after } in &list.retimes {
        if let (Some(found), Some(before), Some(after)) =
            (base.view.workspace.look(as_path(path))?, before, after)
            && (found.inode, found.modified_ns) == (after.inode, after.modified_ns)
        {
            retimes.push(Retime { path: as_path(path).into(), found, modified_ns: before.modified_ns });
        }
    }
    Ok(retimes)
}

/// The records that make the undone work the branch's own again.
fn moved_back(base: &Base, list: &List, writes: &[Write], reader: &Reader) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    // A live file that was noted without being read is known by its inode, which its restored copy lacks.
    for Item { path, before, .. } in &list.changes {
        if let (Some(Origin::Was(was)), Some(before)) = (base.get(as_path(path))?, before)
            && was.has_content()
            && was.content.is_empty()
            && was.is_like(before)
        {
            records.push(Record::of(as_path(path), Origin::Was(before.clone())));
        }
    }
    if list.moved.is_empty() {
        return Ok(records);
    }

    let mut writes: HashMap<&Path, &Write> = writes.iter().map(|it| (&*it.path, it)).collect();
    // Where the branch has followed since, its base follows the undo, if it was up to date.
    let follow = |Write { path, found, new, source }: &Write, origin: &Origin| {
        let (mut now, mut new) = (found.map(FileState::from), new.clone());
        now.iter_mut().for_each(|now| reader.fill(&base.view.workspace, path, now));
        let kept = new.iter_mut().try_for_each(|new| content::keep(&base.store, path, source, new));
        (origin.is_like(now.as_ref()) && kept.is_ok()).then(|| Origin::from(new.map(unstamped)))
    };
    for Item { path, before, after } in &list.moved {
        let (path, write) = (as_path(path), writes.remove(as_path(path)));
        let now = base.get(path)?.unwrap_or(Origin::Unknown);
        let origin = match (before, write) {
            (Some(before), _) if now.is_like(after.as_ref()) && before.kind() == FileKind::Unspecified => {
                Origin::Unknown
            }
            _ if now.is_like(after.as_ref()) => before.clone().map(unstamped).into(),
            (_, Some(write)) => follow(write, &now).unwrap_or(Origin::Unknown),
            (_, None) => continue,
        };
        records.push(Record::of(path, origin));
    }
    for write in writes.into_values().filter(|it| crate::git::in_git_directory(&it.path)) {
        let followed = base.get(&write.path)?.and_then(|now| follow(write, &now));
        records.extend(followed.map(|it| Record::of(&write.path, it)));
    }
    Ok(records)
}

/// With no stamp, the workspace's entry is read when it is next captured.
fn unstamped(state: FileState) -> FileState {
    FileState { changed_ns: 0, ..state }
}

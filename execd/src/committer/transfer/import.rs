//! Merges a stream's changes into a new branch. They are the branch's own from then on, so its base does not move.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use execd_proto::*;
use execd_tree::Receipt;
use execd_tree::errors::os_error;
use execd_tree::path::show;
use execd_tree::snapshot::{FileState, Origin};
use rustix::fs::{AtFlags, unlinkat};

use super::scope::{Crossing, crossing, image_of, into_home};
use super::stream::{Carried, End, Stream, malformed};
use super::{STREAM_NAME, manifest};
use crate::committer::apply::{self, refusal, refuse_protected};
use crate::committer::base::notes::Record;
use crate::committer::base::{Base, cannot_use};
use crate::committer::content::{Location, keep_bytes};
use crate::committer::home::is_home;
use crate::committer::merge::lines::refuse_conflicts;
use crate::committer::merge::{Delta, Plan, named};
use crate::committer::repository::{self, Bundle, Direction};
use crate::committer::service::State;
use crate::committer::update::tidy;
use crate::committer::view::now_ns;
use crate::git::GIT;

const REFUSED: &str = "nothing was imported";

type Deltas = BTreeMap<PathBuf, Delta>;

pub(super) fn import(state: &mut State, checksum: &[u8]) -> Result<ImportResult> {
    let base = &state.base.clone();
    let file = state.state_dir.open_to_read(STREAM_NAME.as_ref());
    let _ = unlinkat(&*state.state_dir, STREAM_NAME, AtFlags::empty());
    let file = file.map_err(|errno| cannot_use("read the stream")(errno.into()))?;
    let Stream { entries, bundles, end } = Stream::read(&file, checksum, &base.store)?;
    drop(file);

    if end.image != image_of(&base.view) && entries.iter().any(|it| it.in_home) {
        let message = format_args!("{REFUSED}: the branch has changes to the root or home of another system");
        let next =
            "Import it into a workspace with the same image as its own, or export it without `--home`.";
        return Err(Error::new(Code::Conflict, message, next));
    }
    let mut deltas = place(base, entries)?;
    admit(state, &deltas)?;
    let look = manifest::look(base, deltas.values());
    let changes: Vec<_> = look.changes.iter().zip(manifest::ignored_tops(&look)).collect();
    let mut manifest = manifest::of(base, &changes);
    for (delta, (_, top)) in deltas.values_mut().zip(&changes) {
        fit(base, delta, top.is_some() || is_home(&delta.path))?;
    }
    for (bundle, contents) in &bundles {
        manifest.commits += unbundle(state, bundle, contents, &mut deltas)?;
    }
    let plan = land(state, deltas.into_values().collect())?;

    if end.marked {
        base.note(Record::marked());
    }
    state.live.catch_up(base, &state.reader)?;
    tidy(state);
    add_left_out(&mut manifest, end);
    Ok(ImportResult {
        branch: None,
        manifest: Some(manifest),
        merged: plan.merged(),
        kept: named(&plan.left_out),
    })
}

/// The entries as deltas of this side's paths, which must make up one tree.
fn place(base: &Base, entries: Vec<Carried>) -> Result<Deltas> {
    let (view, mut deltas) = (&base.view, Deltas::new());
    for Carried { path: name, in_home, base: origin, new } in entries {
        let path = if in_home { into_home(view, &name) } else { Some(name.clone()) };
        let path =
            path.ok_or_else(|| malformed(format_args!("{} of the home never crosses", show(&name))))?;
        let source = base.store.locate(new.as_ref().filter(|it| it.is_file()).map_or(&[], |it| &it.content));
        if let Some(twice) = deltas.insert(path.clone(), Delta { path, base: origin, new, source }) {
            return Err(malformed(format_args!("it has {} twice", show(&twice.path))));
        }
    }
    for path in deltas.values().filter(|it| it.new.is_some()).map(|it| &it.path) {
        let above = path.ancestors().skip(1).find_map(|it| deltas.get(it));
        if above.is_some_and(|it| !is_dir(it)) {
            return Err(malformed(format_args!("{} is beneath what is no directory", show(path))));
        }
    }
    // A directory that only holds changes is made where this side lacks it.
    let mut changes = Deltas::new();
    for (path, mut delta) in deltas {
        if delta.base.is_like(delta.new.as_ref()) || (is_home(&path) && view.is_top(&path)) {
            if !is_dir(&delta) || view.merged.look(&path)?.is_some() {
                continue;
            }
            delta.base = Origin::Absent;
        }
        changes.insert(path, delta);
    }
    Ok(changes)
}

fn is_dir(delta: &Delta) -> bool {
    delta.new.as_ref().is_some_and(FileState::is_dir)
}

/// Refuses what the policy protects, and what no export sends.
fn admit(state: &State, deltas: &Deltas) -> Result<()> {
    let view = &state.base.view;
    refuse_hidden_or_sealed(&state.base, deltas.keys())?;
    let is_new = |dir: &Path| view.merged.look(dir) == Ok(None) && deltas.get(dir).is_some_and(is_dir);
    let with =
        |wanted| Vec::from_iter(deltas.keys().map(|it| &**it).filter(|it| wanted == crossing(it, is_new)));
    let what =
        format!("{REFUSED}, because it would write git's own files, or a repository that is here already");
    let next =
        "Import it into a checkout that lacks that repository. If it has none, do not trust the stream.";
    let own = [with(Crossing::Never), with(Crossing::ByValue)].concat();
    refusal(&own, Code::Denied, &what, next).map_or(Ok(()), Err)?;
    let hooks = if state.protects_git { with(Crossing::Hook) } else { Vec::new() };
    let (what, next) =
        (format!("{REFUSED}, because git's hooks are read-only here"), "Import it with --allow-git-config.");
    refusal(&hooks, Code::Denied, &what, next).map_or(Ok(()), Err)
}

fn refuse_hidden_or_sealed<'a>(base: &Base, paths: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    let rules = &base.view.path_rules;
    let protected: Vec<_> = paths.map(|it| &**it).filter(|it| rules.hides(it) || rules.seals(it)).collect();
    refuse_protected(&protected, REFUSED, "Import it under a policy that lets commands write them.")
}

/// Takes out of a delta how two checkouts differ though nobody changed them: in their umasks, and in which `untracked`
/// files they have at all.
fn fit(base: &Base, Delta { path, base: origin, new, .. }: &mut Delta, untracked: bool) -> Result<()> {
    match (base.view.merged.look(path)?.map(FileState::from), &mut *origin, new.as_mut()) {
        (None, ..) if untracked => *origin = Origin::Absent,
        (Some(here), Origin::Was(was), new) if was.kind == here.kind => {
            if let Some(new) = new.filter(|it| it.kind == here.kind) {
                let changed = was.mode ^ new.mode;
                new.mode = (new.mode & changed) | (here.mode & !changed);
            }
            was.mode = here.mode;
        }
        (Some(here), Origin::Absent, Some(new))
            if new.kind == here.kind && (new.mode ^ here.mode) & 0o100 == 0 =>
        {
            new.mode = here.mode;
        }
        _ => {}
    }
    // With its own time, `make` could take an earlier build on this side for up to date.
    if let Some(new) = new {
        new.modified_ns = if untracked { new.modified_ns.clamp(0, now_ns()) } else { now_ns() };
    }
    Ok(())
}

/// Adds a bundle's objects to the branch, and its refs and index to `deltas`. Returns how many commits it has.
fn unbundle(
    state: &mut State,
    bundle: &Bundle,
    contents: &[FileState; 3],
    deltas: &mut Deltas,
) -> Result<u64> {
    let (base, git) = (state.base.clone(), state.git.within_branch());
    let contents = contents.each_ref().map(|it| base.store.locate(&it.content));
    let add_object = |path: PathBuf, source: Location| {
        let found = source.0.stat(&source.1).map_err(|errno| os_error("read", &path, errno))?;
        let new = Some(FileState { mode: 0o444, group: None, ..found.into() });
        land(state, vec![Delta { path, base: Origin::Absent, new, source }]).map(drop)
    };
    let unbundled = repository::unbundle(&git, &base.view.merged, bundle, contents, add_object)?;
    for (path, files) in unbundled.files {
        let keep =
            |bytes: Option<Vec<u8>>| bytes.map(|it| keep_bytes(&base.store, &path, &it, 0o644)).transpose();
        let [old, new] = files.map(|it| keep(it).map_err(cannot_use("keep git's state")));
        let (origin, (new, source)) = (old?.map(|it| it.0).into(), new?.unzip());
        let source = source.unwrap_or_else(|| base.store.locate(&[]));
        if deltas.insert(path.clone(), Delta { path, base: origin, new, source }).is_some() {
            return Err(malformed(format_args!("it has the state of a {GIT} twice")));
        }
    }
    Ok(unbundled.commits)
}

/// Merges deltas into the branch, as one transaction.
fn land(state: &mut State, deltas: Vec<Delta>) -> Result<Plan> {
    let State { base, reader, git, meter, branch_dir, branch_journal, .. } = state;
    let plan = Plan::new(base, reader, deltas, Direction::Import, &git.within_branch())?;
    let what = format!("{REFUSED}, because these conflict with the workspace");
    refuse_conflicts(base, &plan, &what, repository::IMPORT_WAY_ON)?;
    let writes = apply::writes(base, &plan)?;
    refuse_hidden_or_sealed(base, writes.iter().map(|it| &it.path))?;
    meter.start(writes.len());
    let transaction = apply::transaction(&plan.target, &writes, &[], false, meter)?;
    let (_locks, id) = (apply::lock_git(&plan, branch_dir)?, fresh_id());
    let receipt =
        Receipt { id: id.clone(), digest: Digest::of(&ImportBranch::default().into()), reply: None };
    transaction.commit(&plan.target, branch_journal, |_| Ok(((), receipt)))?;
    branch_journal.forget(&id);
    Ok(plan)
}

/// Takes over what the other side says that it left out, as far as that can be shown.
fn add_left_out(manifest: &mut Manifest, End { left_out, unnamed, .. }: End) {
    let plain = |it: LeftOut| {
        let (reason, change) = (it.reason(), it.change?);
        let (kind, PathChange { path, directory, folded, .. }) = (change.kind().into(), change);
        Some(manifest::left_out(
            reason,
            PathChange { path, kind, directory, folded, ..PathChange::default() },
        ))
    };
    manifest.left_out = left_out.into_iter().filter_map(plain).collect();
    manifest.unnamed = unnamed.saturating_add(manifest.unnamed + manifest::clip(&mut manifest.left_out));
}

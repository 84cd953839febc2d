//! Finds a branch's changes, by comparing each path that it has touched with the base and the baseline.

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::path_change::Kind;
use execd_proto::{Code, Error, FileKind, Result};
use execd_tree::parallel::in_batches;
use execd_tree::{Meta, Root};

use super::baseline::Baseline;
use super::compare::{Origin, Verdict, both_wrote, compare, is_unchanged};
use super::content::{FileState, Reader};
use super::refs;
use super::view::{Budget, Pair, View};
use crate::git::index::is_index;
use crate::git::{in_git_directory, in_object_store};
use crate::sensitive::{Evidence, Triggers};

pub(super) const BOTH_CHANGED: &str = "the workspace has changed it too";
const HIDDEN: &str = "the policy hides it, so no diff shows it";

/// One path that is to differ in the base.
#[derive(Clone)]
pub(super) struct Change {
    pub path: PathBuf,
    /// What the base has now.
    pub found: Option<Meta>,
    pub old: Option<FileState>,
    pub new: Option<FileState>,
    /// Where the new content is, and under which name if not `path`.
    pub source: (Arc<Root>, Option<PathBuf>),
    /// Why a commit would conflict here.
    pub conflict: Option<String>,
    /// The workspace has changed it too, and a commit merges the two.
    pub merged: bool,
    pub sensitive: Option<&'static str>,
}

/// An entry whose content stays, and whose mtime is to be set. It is not listed as a change.
pub(super) struct Retime {
    pub path: PathBuf,
    pub found: Meta,
    pub modified_ns: i64,
}

#[derive(Default)]
pub(super) struct Scan {
    /// A directory comes right before what it holds.
    pub changes: Vec<Change>,
    /// The changes to hidden paths that the base has. They are neither shown nor committed.
    pub hidden: Vec<Change>,
    pub retimes: Vec<Retime>,
    /// The changed directories that cannot be read. They are listed without their entries, and never committed.
    pub unread: Vec<(PathBuf, Error)>,
}

impl Change {
    pub fn new(
        path: PathBuf,
        found: Option<Meta>,
        new: Option<FileState>,
        source: (Arc<Root>, Option<PathBuf>),
        conflict: bool,
    ) -> Self {
        let (old, conflict) = (found.map(FileState::from), conflict.then(|| BOTH_CHANGED.into()));
        Self { path, found, old, new, source, conflict, merged: false, sensitive: None }
    }

    pub fn kind(&self) -> Kind {
        match (&self.old, &self.new) {
            (None, _) => Kind::Added,
            (_, None) => Kind::Deleted,
            _ => Kind::Modified,
        }
    }

    pub fn was_dir(&self) -> bool {
        self.old.as_ref().is_some_and(FileState::is_dir)
    }

    pub fn will_be_dir(&self) -> bool {
        self.new.as_ref().is_some_and(FileState::is_dir)
    }

    pub fn is_dir(&self) -> bool {
        if self.new.is_some() { self.will_be_dir() } else { self.was_dir() }
    }
}

impl Scan {
    /// Scans the branch. A file is read only if its metadata cannot tell whether it changed.
    pub fn run(view: &View, baseline: &mut Baseline, reader: &Reader) -> Result<Self> {
        let (mut scan, mut budget, mut ahead) = (Self::default(), Budget::default(), view.tops());
        let mut lost_parents = Vec::new();
        while let Some(dir) = ahead.pop() {
            let both_made = baseline.made_first(view, &dir);
            let stays = view.merged.look(&dir)?.is_some_and(|it| it.is_dir());
            let pairs = match view.pairs(&dir, |_| true) {
                Err(error) if error.is(Code::Denied) => {
                    scan.unread.push((dir, error));
                    continue;
                }
                pairs => pairs?,
            };
            for pair in pairs {
                budget.spend(&pair.path)?;
                let origin = baseline.origin(view, reader, &pair)?;
                // A directory that the branch created is opaque, and hides the entries of one that the base gains
                // later. They were not deleted.
                let unseen = both_made || (origin == Origin::Unknown && in_object_store(&pair.path));
                if (stays && unseen && pair.branch.is_none() && !pair.in_upper) || is_git_lock(&pair) {
                    continue;
                }
                let [base, branch] = read(view, reader, &pair, &origin);
                // Git's files hold values such as object ids, so the same write on both sides is no conflict there.
                let is_work = pair.in_upper && !in_git_directory(&pair.path);
                let verdict = match compare(&origin, base.as_ref(), branch.as_ref()) {
                    Verdict::Same if is_work && both_wrote(&origin, base.as_ref()) => Verdict::Conflict,
                    verdict => verdict,
                };
                let [was_dir, is_dir] = [pair.base, pair.branch].map(|it| it.is_some_and(|it| it.is_dir()));
                if is_dir || (was_dir && verdict != Verdict::Untouched) {
                    ahead.push(pair.path.clone());
                }
                scan.retimes.extend(retime(&pair, &origin, base.as_ref(), verdict));
                let Pair { path, base: old, in_upper, .. } = pair;
                let (source, conflict) = ((view.branch(in_upper).clone(), None), verdict != Verdict::Change);
                let change = Change::new(path, old, branch, source, conflict);
                match verdict {
                    Verdict::Change | Verdict::Conflict => scan.changes.push(change),
                    Verdict::Untouched if is_dir && !was_dir => lost_parents.push(change),
                    _ => {}
                }
            }
        }
        // Only a later scan needs the new records, and it will save them again.
        let _ = baseline.save();
        scan.sort(lost_parents);
        let is_listed = |dir: &PathBuf| scan.changes.binary_search_by(|it| it.path.cmp(dir)).is_ok();
        if let Some((_, error)) = scan.unread.iter().find(|(dir, _)| !is_listed(dir)) {
            return Err(error.clone());
        }
        let path_rules = &view.path_rules;
        // A command could also create a hidden path outside a branch, so it may be committed. No diff shows it, so it
        // is marked as sensitive.
        let added = scan.changes.iter().filter(|it| it.old.is_none() && path_rules.hides_from(&it.path));
        let added: HashSet<_> = added.map(|it| it.path.clone()).collect();
        let is_the_bases = |it: &mut Change| {
            path_rules.hides(&it.path) && !it.path.ancestors().any(|top| added.contains(top))
        };
        scan.hidden = scan.changes.extract_if(.., is_the_bases).collect();
        scan.retimes.retain(|it| !path_rules.hides(&it.path) && !path_rules.seals(&it.path));
        refs::mark_packed_conflicts(&view.base, &mut scan.changes, baseline.since);
        // Read from the base, since the branch could hide a setting.
        let triggers = Triggers::read(&view.base, &view.path).with_global_config(&view.base, &view.path);
        let exists = &|path: &Path| [&view.merged, &view.base].iter().any(|root| root.look(path) != Ok(None));
        for change in &mut scan.changes {
            let (path, new) = (&change.path, change.new.as_ref().map(FileState::kind));
            change.sensitive = match path_rules.hides(path) {
                true => added.contains(path).then_some(HIDDEN),
                false => triggers.why(&Evidence { path, new, was_dir: change.was_dir(), exists }),
            };
        }
        Ok(scan)
    }

    /// Sorts the changes. A directory that the base has deleted is added as a conflict if the branch has a change in
    /// it.
    fn sort(&mut self, mut lost_parents: Vec<Change>) {
        let changes = &mut self.changes;
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        lost_parents.retain(|dir| {
            let next = changes.get(changes.partition_point(|it| it.path < dir.path));
            next.is_some_and(|next| next.path.starts_with(&dir.path))
        });
        changes.append(&mut lost_parents);
        changes.sort_by(|a, b| a.path.cmp(&b.path));
    }

    /// Reads every new file, and returns the digest.
    pub fn read_all(&mut self, reader: &Reader) -> String {
        let Ok(()) = in_batches(&mut self.changes, |batch| {
            for Change { path, new, source, .. } in batch {
                new.iter_mut().for_each(|new| reader.fill(&source.0, path, new));
            }
            Ok::<_, Infallible>(())
        });
        digest(&self.changes)
    }
}

/// The digest of changes whose contents have been read.
pub(super) fn digest(changes: &[Change]) -> String {
    let mut hasher = blake3::Hasher::new_derive_key("execd branch changes 1");
    for change in changes {
        let (path, absent) = (change.path.as_os_str().as_encoded_bytes(), FileState::default());
        let new = change.new.as_ref().unwrap_or(&absent);
        // An unreadable file has no fingerprint, so its ctime stands in: any write changes it.
        let unread = if new.has_content() && new.content.is_empty() { new.changed_ns } else { 0 };
        let lengths = [path.len(), new.content.len()].map(|it| it as i64);
        let facts = [change.kind() as i64, new.kind.into(), new.mode.into(), unread, lengths[0], lengths[1]];
        hasher.update(facts.map(i64::to_le_bytes).as_flattened()).update(path).update(&new.content);
    }
    hasher.finalize().to_hex()[..32].into()
}

/// The base's and the branch's state of a path, with contents read where the comparison needs them.
fn read(view: &View, reader: &Reader, pair: &Pair, origin: &Origin) -> [Option<FileState>; 2] {
    let path = &pair.path;
    let (mut base, mut branch) = (pair.base.map(FileState::from), pair.branch.map(FileState::from));
    // An entry with the cell's own group is copied without one, and so gets the group that it would have got in place.
    branch
        .iter_mut()
        .for_each(|it| _ = it.group.take_if(|group| *group == rustix::process::getegid().as_raw()));
    let was = match origin {
        Origin::Was(was) if !was.content.is_empty() => Some(was),
        _ => None,
    };
    let may_match =
        |one: &FileState, other: Option<&FileState>| other.is_some_and(|other| one.may_match(other, path));
    if let Some(base) = &mut base {
        match was {
            Some(was) if was.stamp() == base.stamp() => base.content.clone_from(&was.content),
            _ if may_match(base, was) || may_match(base, branch.as_ref()) => {
                reader.fill(&view.base, path, base)
            }
            _ => {}
        }
    }
    if let Some(branch) = &mut branch
        && (!branch.is_file() || is_index(path) || may_match(branch, was) || may_match(branch, base.as_ref()))
    {
        reader.fill(view.branch(pair.in_upper), path, branch);
    }
    [base, branch]
}

/// The mtime to give an entry that is not replaced, so that build tools see the same times as in the branch.
fn retime(pair: &Pair, origin: &Origin, base: Option<&FileState>, verdict: Verdict) -> Option<Retime> {
    let (found, branch, base) = (pair.base?, pair.branch?, base?);
    let undisturbed =
        matches!(origin, Origin::Was(was) if is_unchanged(was, base) && was.modified_ns == base.modified_ns);
    let modified_ns = Some(branch.modified_ns).filter(|ns| undisturbed || *ns > found.modified_ns)?;
    // Directories always need it, as the commit itself changes their mtime. An index never gets it: git compares the
    // index's mtime with its entries' to detect racily clean files.
    let wanted = (found.is_dir() && branch.is_dir())
        || (verdict == Verdict::Same && modified_ns != found.modified_ns && !is_index(&pair.path));
    (wanted && is_ours(found)).then(|| Retime { path: pair.path.clone(), found, modified_ns })
}

/// Only its owner can set an entry's mode or time.
pub(super) fn is_ours(meta: Meta) -> bool {
    meta.uid == rustix::process::geteuid().as_raw()
}

/// A lock file that a killed git left in the branch. Committed, it would block the owner's git.
fn is_git_lock(pair: &Pair) -> bool {
    pair.base.is_none()
        && pair.branch.is_some_and(|it| it.kind == FileKind::File)
        && pair.path.extension().is_some_and(|it| it == "lock")
        && in_git_directory(&pair.path)
}

//! What a commit would land, as the review shows it and as its digest binds it.

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::path_change::Kind;
use execd_tree::Root;
use execd_tree::parallel::in_batches;
use execd_tree::path::{show, split};
use execd_tree::snapshot::{FileState, Origin};

use super::base::Base;
use super::content::{Location, Reader};
use super::home::is_home;
use super::merge::{Delta, Fate, Item, Plan};
use super::review::Files;
use crate::git_config;
use crate::sensitive::{Evidence, Triggers};

const HIDDEN: &str = "the policy hides it, so no diff shows it";

/// One path at which a branch differs from its base.
#[derive(Clone)]
pub(super) struct Change {
    pub path: PathBuf,
    pub old: Option<FileState>,
    pub new: Option<FileState>,
    /// Why a commit would conflict here.
    pub conflict: Option<String>,
    /// The workspace has changed it too, and a commit merges the two.
    pub merged: bool,
    pub sensitive: Option<&'static str>,
    /// The workspace has added it in a directory that the branch deleted. That directory's conflict names it.
    pub is_the_owners: bool,
    source: Location,
}

/// Each list is sorted by path.
pub(super) struct Changes {
    pub shown: Vec<Change>,
    /// The changes to hidden paths that the base has. They are neither shown nor committed.
    pub hidden: Vec<Change>,
    /// Those in the private home and toolchains.
    pub home: Vec<Change>,
}

impl Change {
    fn of(Item { delta, target, fate, conflict, is_implied, .. }: &Item) -> Self {
        let old = if delta.base == Origin::Unknown { target.clone() } else { delta.base.state().cloned() };
        let merged = matches!(fate, Fate::Combine { .. }) && conflict.is_none();
        let (path, new, source) = (delta.path.clone(), delta.new.clone(), delta.source.clone());
        let (conflict, is_the_owners) = (conflict.clone(), *is_implied && new.is_none());
        Self { path, old, new, conflict, merged, sensitive: None, is_the_owners, source }
    }

    /// One that is only to be shown.
    pub fn between(root: &Arc<Root>, path: &Path, old: Option<FileState>, new: Option<FileState>) -> Self {
        let (path, source) = (path.to_owned(), (root.clone(), PathBuf::new()));
        Self { path, old, new, conflict: None, merged: false, sensitive: None, is_the_owners: false, source }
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

/// As it is before any merge.
impl From<&Delta> for Change {
    fn from(Delta { path, base, new, source }: &Delta) -> Self {
        let old = if *base == Origin::Unknown { Some(FileState::default()) } else { base.state().cloned() };
        let (path, new, source) = (path.clone(), new.clone(), source.clone());
        Self { path, old, new, conflict: None, merged: false, sensitive: None, is_the_owners: false, source }
    }
}

impl Changes {
    pub fn of(base: &Base, plan: &Plan) -> Self {
        let (view, path_rules) = (&base.view, &base.view.path_rules);
        let lands = |it: &&Item| it.is_written() || (it.fate == Fate::Git && plan.changes_git());
        let mut shown: Vec<_> = plan.items.values().filter(lands).map(Change::of).collect();
        shown.retain(|it| it.old.is_some() || it.new.is_some());
        let home = shown.extract_if(.., |it| is_home(&it.path)).collect();
        for (path, why) in &plan.git.conflicts {
            // A ref that is packed has no file of its own.
            let found = shown.binary_search_by(|it| it.path.cmp(path)).ok();
            let found = found.or_else(|| shown.iter().position(|it| plan.items[&it.path].fate == Fate::Git));
            found.into_iter().for_each(|index| shown[index].conflict = Some(why.clone()));
        }

        // A command could also create a hidden path outside a branch, so it may be committed. No diff shows it, so it
        // is marked as sensitive.
        let is_added = |it: &&Change| it.old.is_none() && plan.items[&it.path].found.is_none();
        let added = shown.iter().filter(|it| path_rules.hides_from(&it.path)).filter(is_added);
        let added: HashSet<_> = added.map(|it| it.path.clone()).collect();
        let is_hidden = |it: &mut Change| {
            path_rules.hides(&it.path) && !it.path.ancestors().any(|top| added.contains(top))
        };
        let hidden = shown.extract_if(.., is_hidden).collect();
        let owners = shown.iter().filter(|it| it.is_the_owners && it.conflict.is_some());
        for path in owners.map(|it| it.path.clone()).collect::<Vec<_>>() {
            if let Ok(dir) = shown.binary_search_by(|it| it.path.as_path().cmp(split(&path).0)) {
                shown[dir].conflict.get_or_insert_with(|| format!("the workspace has added {}", show(&path)));
            }
        }
        // Read from the workspace, since the branch could hide a setting.
        let triggers =
            Triggers::read(&view.workspace, &view.path).with_global_config(&view.workspace, &view.path);
        let exists =
            &|path: &Path| [&view.merged, &view.workspace].iter().any(|root| root.look(path) != Ok(None));
        for change in &mut shown {
            let (path, new) = (&change.path, change.new.as_ref().map(FileState::kind));
            let was_dir = plan.items[path].found.is_some_and(|it| it.is_dir());
            change.sensitive = match path_rules.hides(path) {
                true => added.contains(path).then_some(HIDDEN),
                // Only its harmless keys are taken.
                false if plan.items[path].fate == Fate::Git && git_config::is_config(path) => None,
                false => triggers.why(&Evidence { path, new, was_dir, exists }),
            };
        }
        Self { shown, hidden, home }
    }

    /// Reads every new file that is not yet read, and returns the digest. The home's files are not worth reading.
    pub fn digest(&mut self, reader: &Reader) -> String {
        let Ok(()) = in_batches(&mut self.shown, |batch| {
            for Change { new, source, .. } in batch {
                new.iter_mut().for_each(|new| reader.fill(&source.0, &source.1, new));
            }
            Ok::<_, Infallible>(())
        });
        digest(self.shown.iter().chain(&self.home))
    }
}

/// What an entry that stands for these changes says of their conflicts.
pub(super) fn first_conflict(changes: &[&Change]) -> Option<String> {
    let mut conflicts = changes.iter().filter_map(|it| Some((&it.path, it.conflict.as_ref()?)));
    conflicts.next().map(|(path, why)| match conflicts.count() {
        0 => format!("{}: {why}", show(path)),
        more => format!("{} and {more} more: {why}", show(path)),
    })
}

/// The digest of changes whose contents have been read.
pub(super) fn digest<'a>(changes: impl IntoIterator<Item = &'a Change>) -> String {
    let mut hasher = blake3::Hasher::new_derive_key("execd branch changes 1");
    for change in changes {
        let (path, absent) = (change.path.as_os_str().as_encoded_bytes(), FileState::default());
        let new = change.new.as_ref().unwrap_or(&absent);
        // An unread file has no fingerprint, so its ctime stands in: any write changes it.
        let unread = if new.has_content() && new.content.is_empty() { new.changed_ns } else { 0 };
        let lengths = [path.len(), new.content.len()].map(|it| it as i64);
        let facts = [change.kind() as i64, new.kind.into(), new.mode.into(), unread, lengths[0], lengths[1]];
        hasher.update(facts.map(i64::to_le_bytes).as_flattened()).update(path).update(&new.content);
    }
    hasher.finalize().to_hex()[..32].into()
}

impl Files for Base {
    fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        match self.get(path).ok()? {
            Some(Origin::Was(was)) => self.content(path, &was, limit),
            Some(Origin::Absent) => None,
            // A commit would replace what is there now.
            Some(Origin::Unknown) | None => self.view.workspace.read(path, limit),
        }
    }
}

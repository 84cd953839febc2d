//! The refs that a branch changes. They are read from git's files, since a git run here would see only the branch.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use execd_policy::PathRules;
use execd_proto::RefChange;

use super::{Files, Look};
use crate::committer::repository::SET_ASIDE;
use crate::git::GIT;

pub const MAX_REFS: usize = 50;
/// A longer name or value is left out, so that the refs fit the first page.
const NAME_BYTES: usize = 200;
const MAX_PACKED: u64 = 64 << 20;
const PACKED: &str = "packed-refs";

pub(super) fn moved(look: &Look, path_rules: &PathRules) -> Vec<RefChange> {
    let files = look.changes.iter().filter_map(|it| it.path.strip_prefix(GIT).ok()?.to_str());
    let is_head = |name: &str| {
        name == "HEAD" || (name.starts_with("worktrees/") && name.split('/').skip(2).eq(["HEAD"]))
    };
    let mut names: BTreeSet<_> =
        files.filter(|it| *it == PACKED || it.starts_with("refs/") || is_head(it)).collect();
    if names.is_empty() {
        return Vec::new();
    }
    let is_shown = |name: &str| !path_rules.hides(&Path::new(GIT).join(name));
    let packed_text = |side| text(side, PACKED, MAX_PACKED).filter(|_| is_shown(PACKED)).unwrap_or_default();
    let texts = [&*look.base, &*look.branch].map(packed_text);
    let [old, new] = [&texts[0], &texts[1]].map(|text| packed(text));
    if names.remove(PACKED) {
        names.extend(old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name)));
    }
    names.retain(|name| !name.starts_with(SET_ASIDE));
    let change = |name: &str| RefChange {
        name: name.into(),
        old: value(&*look.base, &old, name),
        new: value(&*look.branch, &new, name),
    };
    let changed = names.into_iter().filter(|name| name.len() <= NAME_BYTES && is_shown(name)).map(change);
    changed.filter(|it| it.old != it.new).take(MAX_REFS).collect()
}

fn text(root: &dyn Files, name: &str, limit: u64) -> Option<String> {
    String::from_utf8(root.read(&Path::new(GIT).join(name), limit)?).ok()
}

fn packed(text: &str) -> BTreeMap<&str, &str> {
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    let refs = lines.filter(|(id, name)| id.len() <= NAME_BYTES && name.starts_with("refs/"));
    refs.map(|(id, name)| (name, id)).collect()
}

/// An object's id, or the name of another ref.
fn value(root: &dyn Files, packed: &BTreeMap<&str, &str>, name: &str) -> String {
    let loose = text(root, name, NAME_BYTES as u64);
    let value = loose.as_deref().or(packed.get(name).copied()).unwrap_or_default();
    value.trim().trim_start_matches("ref: ").into()
}

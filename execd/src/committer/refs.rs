//! Packed refs, which have no file of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use execd_tree::Root;

use super::scan::{BOTH_CHANGED, Change};
use crate::git::GIT;

const NAME_BYTES: usize = 200;
const MAX_PACKED: u64 = 64 << 20;
const PACKED: &str = "packed-refs";

/// Marks a new loose ref as a conflict if the owner has since set and packed the same ref. Packing deletes the loose
/// file, so comparing files alone would miss it.
pub(super) fn mark_packed_conflicts(base: &Root, changes: &mut [Change], since: i64) {
    let git = Path::new(GIT);
    if !base.look(&git.join(PACKED)).is_ok_and(|file| file.is_some_and(|it| it.changed_ns > since)) {
        return;
    }
    let packed_text = text(base, PACKED, MAX_PACKED).unwrap_or_default();
    for (name, id) in packed(&packed_text) {
        let find = |path: &Path| changes.binary_search_by(|it| it.path.as_path().cmp(path));
        // If the branch also changed the ref's reflog, comparing that file detects the conflict more precisely.
        let (Ok(index), Err(_)) = (find(&git.join(name)), find(&git.join("logs").join(name))) else {
            continue;
        };
        let change = &mut changes[index];
        if change.old.is_none() && value(&change.source.0, &BTreeMap::new(), name) != id {
            change.conflict = Some(BOTH_CHANGED.into());
        }
    }
}

/// The paths that the packed refs would have as files.
pub(super) fn packed_paths(root: &Root) -> BTreeSet<PathBuf> {
    let text = text(root, PACKED, MAX_PACKED).unwrap_or_default();
    packed(&text).into_keys().map(|name| Path::new(GIT).join(name)).collect()
}

fn text(root: &Root, name: &str, limit: u64) -> Option<String> {
    String::from_utf8(root.read(&Path::new(GIT).join(name), limit)?).ok()
}

fn packed(text: &str) -> BTreeMap<&str, &str> {
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    let refs = lines.filter(|(id, name)| id.len() <= NAME_BYTES && name.starts_with("refs/"));
    refs.map(|(id, name)| (name, id)).collect()
}

/// An object's id, or the name of another ref.
fn value(root: &Root, packed: &BTreeMap<&str, &str>, name: &str) -> String {
    let loose = text(root, name, NAME_BYTES as u64);
    let value = loose.as_deref().or(packed.get(name).copied()).unwrap_or_default();
    value.trim().trim_start_matches("ref: ").into()
}

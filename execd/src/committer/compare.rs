//! The three-way comparison of one path: its origin, the base now, and the branch. These are pure functions.

use execd_tree::Meta;

use super::content::FileState;

/// What the base held at a path when the branch started from it.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Origin {
    Absent,
    Was(FileState),
    /// The base changed before its entry was recorded.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// Both sides hold the same.
    Same,
    /// Only the base has changed.
    Untouched,
    /// Only the branch has changed.
    Change,
    Conflict,
}

pub(super) fn compare(origin: &Origin, base: Option<&FileState>, branch: Option<&FileState>) -> Verdict {
    let alike = |one: Option<&FileState>, other: Option<&FileState>| match (one, other) {
        (Some(one), Some(other)) => is_alike(one, other),
        (one, other) => one.is_none() && other.is_none(),
    };
    match (origin, base) {
        _ if alike(base, branch) => Verdict::Same,
        (Origin::Was(was), _) if alike(Some(was), branch) => Verdict::Untouched,
        (Origin::Was(was), Some(base)) if is_unchanged(was, base) => Verdict::Change,
        (Origin::Absent, None) => Verdict::Change,
        _ => Verdict::Conflict,
    }
}

/// Whether the base has also written a file that is now identical on both sides. That counts as a conflict: if both
/// appended the same line, a commit would keep only one of the two.
pub(super) fn both_wrote(origin: &Origin, base: Option<&FileState>) -> bool {
    let Some(base) = base.filter(|it| it.is_file() && it.size > 0) else { return false };
    !matches!(origin, Origin::Was(was) if is_unchanged(&FileState { mode: base.mode, ..was.clone() }, base))
}

/// Whether two entries are known to have the same type, mode and content.
fn is_alike(one: &FileState, other: &FileState) -> bool {
    (one.kind, one.mode) == (other.kind, other.mode)
        && (!one.has_content() || (!one.content.is_empty() && one.content == other.content))
}

/// Whether an entry is unchanged. Its ctime is not compared, because link(2) changes it.
pub(super) fn is_unchanged(was: &FileState, now: &FileState) -> bool {
    if was.has_content() && (was.content.is_empty() || now.content.is_empty()) {
        let facts = |it: &FileState| (it.kind, it.mode, it.inode, it.size, it.modified_ns);
        return facts(was) == facts(now);
    }
    is_alike(was, now)
}

/// Whether a base entry with no record in the baseline may have changed after `since`, judging by its times.
pub(super) fn may_have_changed(
    base: Meta,
    branch: Option<Meta>,
    born_ns: impl FnOnce() -> i64,
    since: i64,
) -> bool {
    if base.changed_ns <= since {
        return false;
    }
    let explained = if base.is_dir() {
        // Adding or removing an entry sets mtime and ctime together, and each entry is compared separately.
        base.changed_ns == base.modified_ns
    } else {
        base.links > 1 && base.modified_ns <= since && branch.is_none_or(|branch| branch.mode == base.mode)
    };
    !explained || born_ns() > since
}

//! Whether a path is changed, and whether that conflicts: pure decisions over what was seen.

use super::content::State;
use crate::files::root::Meta;

/// What the base held at a path when the branch started from it.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Origin {
    Absent,
    Was(State),
    /// The base changed before anyone looked.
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

pub(super) fn judge(origin: &Origin, base: Option<&State>, branch: Option<&State>) -> Verdict {
    let alike = |one: Option<&State>, other: Option<&State>| match (one, other) {
        (Some(one), Some(other)) => is_alike(one, other),
        (one, other) => one.is_none() && other.is_none(),
    };
    match (origin, base) {
        _ if alike(base, branch) => Verdict::Same,
        (Origin::Was(was), _) if alike(Some(was), branch) => Verdict::Untouched,
        (Origin::Was(was), Some(base)) if is_still(was, base) => Verdict::Change,
        (Origin::Absent, None) => Verdict::Change,
        _ => Verdict::Conflict,
    }
}

/// Whether both sides have written a file that they now hold alike. That is no agreement: if each appended the same
/// line, taking it for one would lose the other.
pub(super) fn both_wrote(origin: &Origin, base: Option<&State>) -> bool {
    let Some(base) = base.filter(|it| it.is_file() && it.size > 0) else { return false };
    !matches!(origin, Origin::Was(was) if is_still(&State { mode: base.mode, ..was.clone() }, base))
}

/// Whether two entries are known to have the same type, mode and content.
fn is_alike(one: &State, other: &State) -> bool {
    (one.kind, one.mode) == (other.kind, other.mode)
        && (!one.has_content() || (!one.content.is_empty() && one.content == other.content))
}

/// Whether an entry is what it was. A new link moves its change time, so that does not count.
pub(super) fn is_still(was: &State, now: &State) -> bool {
    if was.has_content() && (was.content.is_empty() || now.content.is_empty()) {
        let facts = |it: &State| (it.kind, it.mode, it.inode, it.size, it.modified_ns);
        return facts(was) == facts(now);
    }
    is_alike(was, now)
}

/// Whether a base entry, seen for the first time, may have changed after `since`.
pub(super) fn has_moved(base: Meta, branch: Option<Meta>, born_ns: impl FnOnce() -> i64, since: i64) -> bool {
    if base.changed_ns <= since {
        return false;
    }
    let explained = if base.is_dir() {
        // Entries that come and go move both times together, and are judged by themselves.
        base.changed_ns == base.modified_ns
    } else {
        base.links > 1 && base.modified_ns <= since && branch.is_none_or(|branch| branch.mode == base.mode)
    };
    !explained || born_ns() > since
}

//! A history's steps, and what a rewind did.

use execd_proto::step::Kind;
use execd_proto::text::{show_line, show_path};
use execd_proto::{ChangeList, HistoryResult, Rewind, RewindResult, Step};

use super::count;
use super::review::line;
use crate::branch::merged_lines;

/// A step's line shows this many characters of its subject.
const SUBJECT: usize = 60;
/// And this many of its changes.
const CHANGES: usize = 3;

/// The id by which to name a step.
pub fn step_id(step: &Step) -> String {
    show_line(if step.short_id.is_empty() { &step.id } else { &step.short_id })
}

/// Such as `3f9a1c2e  exec cargo update  (exit 0, used the network)  M Cargo.lock`.
pub fn step(step: &Step) -> String {
    let name = (!step.checkpoint.is_empty()).then(|| format!("[{}]", show_line(&step.checkpoint)));
    let ending = match &*step.ending {
        _ if step.kind() != Kind::Action => None,
        "" => Some("still running".into()),
        ending => Some(show_line(ending)),
    };
    let notes =
        Vec::from_iter(ending.into_iter().chain(step.used_network.then(|| "used the network".into())));
    let notes = (!notes.is_empty()).then(|| format!("({})", notes.join(", ")));
    let changes = step.changes.as_ref().map(|it| briefly(it, CHANGES)).filter(|it| !it.is_empty());
    let parts = [Some(step_id(step)), name, Some(cause(step)), notes, changes];
    Vec::from_iter(parts.into_iter().flatten()).join("  ")
}

/// What was run, or else where the changes come from.
fn cause(step: &Step) -> String {
    let (action, subject) = (show_line(&step.action), show_line(&step.subject));
    match step.kind() {
        Kind::Owner => "by the owner".into(),
        Kind::Background => "in the background".into(),
        Kind::Merged => "older steps, merged".into(),
        _ if subject.is_empty() || subject == step.checkpoint => action,
        _ => match subject.char_indices().nth(SUBJECT) {
            Some((end, _)) => format!("{action} {}…", &subject[..end]),
            None => format!("{action} {subject}"),
        },
    }
}

/// Up to `most` changes on one line, and how many more there are. Empty if nothing changed.
pub fn briefly(changes: &ChangeList, most: usize) -> String {
    let mut parts = Vec::from_iter(changes.entries.iter().take(most).map(line));
    let more = changes.more.saturating_add((changes.entries.len() - parts.len()) as u64);
    if parts.is_empty() && more > 0 {
        return count(changes.total, "path");
    }
    parts.extend((more > 0).then(|| format!("and {more} more")));
    parts.join(", ")
}

/// A line for each path that a history does not cover.
pub fn not_covered_lines(history: &HistoryResult) -> Vec<String> {
    history.not_covered.iter().map(|path| format!("not covered: {}", show_path(path))).collect()
}

/// A line for each change.
pub fn change_lines(changes: &ChangeList) -> Vec<String> {
    let more = (changes.more > 0).then(|| format!("and {} more", changes.more));
    changes.entries.iter().map(line).chain(more).collect()
}

/// What a rewind merged, and what it does not take back.
pub fn rewind_notes(rewound: &RewindResult) -> Vec<String> {
    let mut lines = merged_lines(rewound.merged.as_ref());
    let left = rewound.not_restored.iter();
    lines.extend(left.map(|it| format!("not restored: {}: {}", show_path(&it.path), show_line(&it.why))));
    let more = rewound.more_not_restored;
    lines.extend((more > 0).then(|| format!("not restored: {}", count(more, "other path"))));
    let online = |it| format!("used the network, which no rewind takes back: {}  {}", step_id(it), cause(it));
    lines.extend(rewound.used_network.iter().map(online));
    lines
}

/// Such as `rewound to c1: 2 steps, 5 paths`.
pub fn rewound(rewind: &Rewind, result: &RewindResult) -> String {
    let did = if rewind.dry_run { "would rewind" } else { "rewound" };
    let before = if rewind.before { "before " } else { "" };
    let paths = count(result.changes.as_ref().map_or(0, |it| it.total), "path");
    format!("{did} to {before}{}: {}, {paths}", show_line(&rewind.point), count(result.steps, "step"))
}

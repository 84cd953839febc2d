//! Merges a file that both sides have changed by its lines, and shows a conflict.

use std::path::Path;

use execd_proto::{Code, Error, Result};
use execd_tree::Root;
use execd_tree::path::show;

use super::{Delta, Plan};
use crate::committer::apply::refusal;
use crate::committer::base::Base;
use crate::committer::repository::Direction;
use crate::git::merge_file::{Lines, MAX_MERGED, merge_file};

/// How much of an error's details its sides may fill.
const SIDES_BYTES: usize = 6000;
const LINE_BYTES: usize = 200;
/// How many lines of one side of one conflict are shown.
const SIDE_LINES: usize = 12;
const MARKERS: [&[u8]; 2] = [b"<<<<<<< branch", b">>>>>>> workspace"];
pub(in crate::committer) const STILL_MARKED: &str = "it still has conflict markers";

/// The error says why the lines cannot be merged at all.
pub(in crate::committer) fn merge(
    base: &Base,
    target: &Root,
    direction: Direction,
    delta: &Delta,
) -> std::result::Result<Lines, &'static str> {
    let (path, (root, name)) = (&delta.path, &delta.source);
    let old = delta.base.state().and_then(|was| base.content(path, was, MAX_MERGED));
    let sides = old.as_ref().and_then(|_| target.read(path, MAX_MERGED).zip(root.read(name, MAX_MERGED)));
    let (Some(old), Some((ours, theirs))) = (old, sides) else {
        return Err("both sides changed it, and it is too large to merge or was not frozen");
    };
    let labels = match direction {
        Direction::Commit { .. } | Direction::Import => ["workspace", "branch"],
        Direction::Undo { .. } | Direction::Rewind { .. } => ["workspace", "before the commit"],
        Direction::Update { .. } | Direction::Follow => ["branch", "workspace"],
    };
    merge_file(&old, [&ours, &theirs], labels).ok_or("both sides changed it, and it is binary")
}

/// Whether a file of the branch has markers that an update left, under whichever name.
pub(in crate::committer) fn has_markers(
    base: &Base,
    Delta { path, base: origin, new, source }: &Delta,
) -> bool {
    let count = |bytes: Option<Vec<u8>>| {
        let bytes = bytes.unwrap_or_default();
        bytes.split(|byte| *byte == b'\n').filter(|line| MARKERS.contains(&line.trim_ascii_end())).count()
    };
    let before = || count(origin.state().and_then(|was| base.content(path, was, MAX_MERGED)));
    base.is_marked()
        && new.as_ref().is_some_and(|it| it.is_file())
        && Some(count(source.0.read(&source.1, 2 * MAX_MERGED))).is_some_and(|now| now > 0 && now > before())
}

/// Refuses a plan that has conflicts, and shows both sides of them.
pub(in crate::committer) fn refuse_conflicts(base: &Base, plan: &Plan, what: &str, next: &str) -> Result<()> {
    let paths: Vec<&Path> = plan.conflicts().map(|it| it.0).collect();
    let Some(error) = refusal(&paths, Code::Conflict, what, next) else { return Ok(()) };
    let sides = plan.conflicts().map(|(path, why)| {
        let merged = plan.items.get(path).map(|it| merge(base, &plan.target, plan.direction, &it.delta));
        let marked = if let Some(Ok(Lines::Marked(marked))) = merged { Some(marked) } else { None };
        (format!("{}: {why}", show(path)), marked)
    });
    Err(Error::with_detail(error, "sides", describe_conflicts(sides)))
}

/// An error's `sides`, from each conflict's heading and its lines with markers.
pub(in crate::committer) fn describe_conflicts(
    conflicts: impl Iterator<Item = (String, Option<Vec<u8>>)>,
) -> String {
    let mut sides = String::new();
    for (heading, marked) in conflicts {
        sides += &format!("{heading}\n");
        sides.extend(hunks(&marked.unwrap_or_default()).take(SIDES_BYTES));
        if sides.len() > SIDES_BYTES {
            sides.truncate(
                sides[..sides.floor_char_boundary(SIDES_BYTES)].rfind('\n').map_or(0, |end| end + 1),
            );
            break;
        }
    }
    sides.trim_end().into()
}

/// The lines between markers, and the markers.
fn hunks(marked: &[u8]) -> impl Iterator<Item = String> {
    let mut shown = None;
    marked.split(|byte| *byte == b'\n').filter_map(move |line| {
        let [starts, parts, ends] = [b"<<<<<<<", b"=======", b">>>>>>>"].map(|it| line.starts_with(it));
        let count = if starts || (shown.is_some() && (parts || ends)) { 0 } else { shown? + 1 };
        shown = (!ends).then_some(count);
        let line = String::from_utf8_lossy(&line[..line.len().min(LINE_BYTES)]);
        match count {
            ..=SIDE_LINES => Some(format!("{}\n", line.trim_end_matches('\r'))),
            _ => (count == SIDE_LINES + 1).then(|| "...\n".into()),
        }
    })
}

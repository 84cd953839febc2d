//! A branch's changes, and what its diff leaves out.

use std::fmt::Write;

use execd_proto::left_out::Reason;
use execd_proto::path_change::Kind;
use execd_proto::text::{show_line, show_path};
use execd_proto::{ChangesResult, LeftOut, PathChange, RepoFileDiff};

use super::{count, entry, stat};

/// A diff's ending names this many new ignored paths, and counts the rest.
const NEW_IGNORED: usize = 20;

/// One line a path, and for a summary one for each ref and commit.
pub fn changes(changes: &ChangesResult) -> String {
    let mut text: String = changes.changes.iter().map(|it| line(it) + "\n").collect();
    for moved in &changes.refs {
        let how = match (&*moved.old, &*moved.new) {
            ("", new) => format!("new at {}", short(new)),
            (old, "") => format!("deleted, was {}", short(old)),
            (old, new) => format!("{} -> {}", short(old), short(new)),
        };
        let _ = writeln!(text, "ref {}: {how}", show_line(&moved.name));
    }
    for commit in &changes.commits {
        let _ = writeln!(text, "commit {} {}", short(&commit.id), show_line(&commit.subject));
    }
    text
}

/// A letter and a path. A folded tree has its count, by kind if the letter does not stand for all of it.
pub(super) fn line(change: &PathChange) -> String {
    let (letter, alike) = match change.kind() {
        Kind::Added => ('A', change.folded_added),
        Kind::Deleted => ('D', change.folded_deleted),
        Kind::Modified | Kind::Unspecified => ('M', 0),
    };
    let path = entry(&change.path, change.directory);
    if change.folded == 0 {
        return format!("{letter} {path}");
    }
    let kinds = [
        (change.folded_added, "added"),
        (change.folded_modified, "changed"),
        (change.folded_deleted, "deleted"),
    ];
    let kinds: Vec<_> = kinds.iter().filter(|(n, _)| *n > 0).map(|(n, kind)| format!("{n} {kind}")).collect();
    // Of git's state, the refs and commits say more than counts of files.
    let is_plain =
        kinds.is_empty() || alike == change.folded || change.path.trim_start_matches("../") == ".git";
    let kinds = if is_plain { String::new() } else { format!(": {}", kinds.join(", ")) };
    format!("{letter} {path} ({}{kinds})", count(change.folded, "path"))
}

/// An object's id, abbreviated. A symbolic ref's target stays whole.
fn short(target: &str) -> String {
    let is_id = target.bytes().all(|byte| byte.is_ascii_hexdigit());
    show_line(target.get(..12).filter(|_| is_id).unwrap_or(target))
}

/// What the lines of [`changes`] do not say: what is sensitive, conflicts or is merged, what is hidden or handed on, and
/// the paths that a branch does not hold.
pub fn warning_lines(changes: &ChangesResult) -> Vec<String> {
    let marked = |mark: &'static str, why: fn(&PathChange) -> &str| {
        let marked = changes.changes.iter().chain(&changes.handed_on).filter(move |it| !why(it).is_empty());
        marked.map(move |it| format!("{mark}: {}: {}", entry(&it.path, it.directory), show_line(why(it))))
    };
    let hidden = count(changes.hidden, "changed path");
    let hidden =
        (changes.hidden > 0).then(|| format!("hidden: {hidden} that the policy hides, and a commit refuses"));
    marked("merge", |it| {
        if it.merged { "the workspace has changed it too, and both changes are kept" } else { "" }
    })
    .chain(marked("conflict", |it| &it.conflict))
    .chain(hidden)
    .chain(changes.handed_on.iter().map(handed_on_line))
    .chain(marked("sensitive", |it| &it.sensitive))
    .chain(changes.not_held.iter().map(|path| not_held_line(path)))
    .collect()
}

/// How much a commit lands, such as `2 paths`. What it hands on is counted only if that is all, or has a conflict.
pub fn size(ChangesResult { total, handed_on, .. }: &ChangesResult) -> String {
    let more = handed_on.iter().map(|it| it.folded.max(1)).fold(0, u64::saturating_add);
    if *total == 0 && more > 0 {
        format!("{} handed on", count(more, "path"))
    } else if handed_on.iter().any(|it| !it.conflict.is_empty()) {
        format!("{} and {more} handed on", count(*total, "path"))
    } else {
        count(*total, "path")
    }
}

/// A change to the private home or a toolchain.
pub fn handed_on_line(change: &PathChange) -> String {
    format!("handed on: {}", line(change))
}

/// The warning for a writable path that a branch does not hold.
pub fn not_held_line(path: &str) -> String {
    format!("not held: writes to {} take effect at once", show_path(path))
}

/// A line for each file of a diff, and their sum.
pub fn stats(files: &[RepoFileDiff]) -> String {
    let mut text: String = files.iter().map(|file| stat(file) + "\n").collect();
    let sum = |lines: fn(&RepoFileDiff) -> u64| files.iter().map(lines).fold(0, u64::saturating_add);
    if !files.is_empty() {
        let (changed, added, removed) =
            (count(files.len() as u64, "file"), sum(|it| it.added), sum(|it| it.removed));
        let _ = writeln!(text, "{changed} changed, +{added} -{removed}");
    }
    text
}

/// The lines that end a diff, one for each change that it does not show.
pub fn left_out(all: &[LeftOut]) -> String {
    let (mut text, mut new_ignored, mut unnamed) = (String::new(), 0, 0u64);
    for (it, change) in all.iter().filter_map(|it| Some((it, it.change.as_ref()?))) {
        if (it.reason(), change.kind()) == (Reason::Ignored, Kind::Added) {
            new_ignored += 1;
            if new_ignored > NEW_IGNORED {
                unnamed = unnamed.saturating_add(change.folded.max(1));
                continue;
            }
        }
        let what = if change.path.is_empty() { count(change.folded, "path") } else { line(change) };
        let _ = writeln!(text, "left out: {what}: {}", why(it, change));
    }
    if unnamed > 0 {
        let _ = writeln!(text, "left out: {}: ignored", count(unnamed, "more new path"));
    }
    text
}

fn why(it: &LeftOut, change: &PathChange) -> String {
    String::from(match it.reason() {
        Reason::Ignored => "ignored",
        Reason::Git => "git's state",
        Reason::Hidden => "hidden by the policy",
        Reason::TooLarge => "too large to show",
        Reason::Unreadable => "cannot be read",
        Reason::BaseGone => "its earlier content is not known, so read it whole",
        Reason::EmptyDirectory => "an empty directory",
        Reason::Special => "a FIFO or another special file",
        Reason::Mode if change.kind() == Kind::Added => return format!("mode {:03o}", it.new_mode),
        Reason::Mode => return format!("mode {:03o} -> {:03o}", it.old_mode, it.new_mode),
        Reason::Home => "handed on to the workspace's home, or its image's root",
        Reason::Unspecified => "for a reason that this version does not know",
    })
}

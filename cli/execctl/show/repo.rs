//! A repository's changed paths as text.

use execd_proto::text::show_path;
use execd_proto::{RepoChange, RepoEntry, RepoFileDiff};

/// A path's line in git's short format.
pub fn status(entry: &RepoEntry) -> String {
    let letter = |change| match change {
        RepoChange::None if entry.unstaged() == RepoChange::Untracked => '?',
        RepoChange::Modified if entry.conflicted => 'U',
        change => letter(change),
    };
    let name = name(&entry.old_path, &entry.path);
    format!("{}{} {name}", letter(entry.staged()), letter(entry.unstaged()))
}

/// A file's line in a diff's summary.
pub fn stat(file: &RepoFileDiff) -> String {
    let letter = if file.conflicted { 'U' } else { letter(file.change()) };
    let size = if file.binary { "binary".into() } else { format!("+{} -{}", file.added, file.removed) };
    format!("{letter} {} {size}", name(&file.old_path, &file.path))
}

fn letter(change: RepoChange) -> char {
    match change {
        RepoChange::None => ' ',
        RepoChange::Added => 'A',
        RepoChange::Modified => 'M',
        RepoChange::Deleted => 'D',
        RepoChange::Renamed => 'R',
        RepoChange::TypeChanged => 'T',
        RepoChange::Untracked => '?',
    }
}

fn name(old_path: &str, path: &str) -> String {
    match old_path {
        "" => show_path(path).into(),
        _ => format!("{} -> {}", show_path(old_path), show_path(path)),
    }
}

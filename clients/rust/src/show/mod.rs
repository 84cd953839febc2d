//! Results as lines of text, as `execctl` and its MCP tools show them. Commands chose these names and messages, so
//! control characters are escaped.

mod history;
mod review;
mod transfer;

use execd_proto::text::{show_line, show_path};
use execd_proto::*;

pub use self::history::*;
pub use self::review::*;
pub use self::transfer::*;

/// Such as `1 path` or `2 paths`.
pub fn count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A path, with a slash after a directory's. The slash goes inside any quotes, so the name can be given back.
pub fn entry(path: &str, directory: bool) -> String {
    let mut shown = show_path(path).into_owned();
    if directory && path != "/" {
        shown.insert(shown.len() - usize::from(shown.starts_with('"') && shown.ends_with('"')), '/');
    }
    shown
}

/// A line of a search's answer as ripgrep prints it, after a path that is ready to be shown.
pub fn found(path: &str, line: &SearchLine) -> String {
    let (mark, more) = (if line.context { '-' } else { ':' }, if line.cut { " [cut]" } else { "" });
    format!("{path}{mark}{}{mark}{}{more}", line.number, show_line(&line.text))
}

/// What was passed over. `for_ignored` says how this caller includes ignored paths.
pub fn skipped(skip: &Skipped, for_ignored: &str) -> String {
    let what = match skip.reason() {
        SkipReason::Ignored => "ignored path",
        SkipReason::Binary => "binary file",
        SkipReason::Symlink => "symlink",
        SkipReason::Special => "special file",
        SkipReason::Unreadable => "unreadable path",
        SkipReason::TooDeep => "overly deep path",
        SkipReason::LongLine => "long-lined file",
        SkipReason::IgnoreFile => "oversized ignore file",
        SkipReason::Unspecified => "path",
    };
    let example = match (skip.count, show_path(&skip.example)) {
        (_, path) if path.is_empty() => String::new(),
        (1, path) => format!(" ({path})"),
        (_, path) => format!(" ({path}, …)"),
    };
    let next = show_line(if skip.reason() == SkipReason::Ignored { for_ignored } else { &skip.next });
    format!("skipped {}{example}. {next}", count(skip.count, what))
}

/// A letter for what an edit or a patch did to a file, and its path.
pub fn edited(file: &EditedFile) -> String {
    let (path, from) = (show_path(&file.path), show_path(&file.from));
    match file.kind() {
        edited_file::Kind::Created => format!("A {path}"),
        edited_file::Kind::Deleted => format!("D {path}"),
        edited_file::Kind::Renamed => format!("R {from} -> {path}"),
        edited_file::Kind::Copied => format!("C {from} -> {path}"),
        edited_file::Kind::Modified | edited_file::Kind::Unspecified => format!("M {path}"),
    }
}

/// One sentence for each path that an ending names.
pub fn noted_paths(ending: &Ending) -> Vec<String> {
    let lists = [
        (&ending.sensitive, "changed, and counts outside the sandbox"),
        (&ending.left_behind, "was left behind by git, and may now look changed"),
    ];
    let line = |what, it: &NotedPath| format!("{} {what}: {}", show_path(&it.path), show_line(&it.why));
    let more = (ending.more_paths > 0).then(|| format!("and {} more such paths", ending.more_paths));
    lists.iter().flat_map(|(paths, what)| paths.iter().map(move |it| line(what, it))).chain(more).collect()
}

/// A wall's line, with this client's way to ask in place of the host's advice to an agent.
pub fn wall(wall: &Wall, how_to_ask: impl Fn(&Policy) -> String) -> String {
    let replaced = |wanted| {
        Some(format!("{}{}", wall.message.strip_suffix(&Policy::grant_advice(wanted))?, how_to_ask(wanted)))
    };
    show_line(wall.grant.as_ref().and_then(replaced).as_ref().unwrap_or(&wall.message))
}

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
